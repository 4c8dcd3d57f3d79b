"""Models of what a program asks about the interpreter: its frames, `sys` and `inspect`."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from ...core.errors import Unsupported
from ...core.heap import reads
from ...core.model_tables import Field, ModelTable
from ...core.process import isolation
from ...core.protocol import folding
from ...core.tracer import Tracer
from ...variables import (
    ConstantVariable,
    FrameVariable,
    Variable,
)
from ..python.objects import locals_of
from ..python.sequence_types import position

table = ModelTable()
table.add(sys.getrecursionlimit, lambda t: reads.query(t, isolation.real_recursion_limit))
table.add(sys.getfilesystemencoding, folding.pure(sys.getfilesystemencoding))


_inspect: Any = inspect
if hasattr(inspect, "_shadowed_dict_from_weakref_mro_tuple"):
    # `getattr_static` caches by weak references, whose hashes no guard can follow. This skips the cache.
    _uncached = _inspect._shadowed_dict_from_weakref_mro_tuple.__wrapped__
    table.polyfill(_inspect._shadowed_dict)(
        lambda klass: _uncached(*[lambda base=base: base for base in _inspect._static_getmro(klass)])
    )


def _frame_at(t: Tracer, frame: Any, depth: int) -> Variable:
    while frame is not None and (frame.function.globals.fixed or (depth := depth - 1) >= 0):
        frame = frame.caller
    if frame is None:
        raise Unsupported("The program looks at the frames of its caller.")
    return FrameVariable(types.FrameType, frame)


table.add(
    sys._getframe, lambda t, depth=None, /: _frame_at(t, t.thread.frame, position(t, depth) if depth else 0)
)
if hasattr(sys, "_getframemodulename"):
    table.polyfill(sys._getframemodulename)(lambda depth=0: sys._getframe(depth).f_globals.get("__name__"))
_FRAME_FIELDS: dict[str, Callable[..., Variable]] = {
    "f_globals": lambda t, frame: frame.function.globals,
    "f_code": lambda t, frame: ConstantVariable(frame.code.real),
    "f_lineno": lambda t, frame: ConstantVariable(frame.location().line),
    "f_back": lambda t, frame: _caller_of(t, frame),
}


if sys.version_info < (3, 13):  # Later it is a live view, through which a frame can be changed.
    _FRAME_FIELDS["f_locals"] = locals_of


def _caller_of(t: Tracer, frame: Any) -> Variable:
    if frame.code.real.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
        raise Unsupported("The program looks at the caller of a generator's frame.")
    return _frame_at(t, frame, 1)


def _own_frame(frame: Any) -> Any:
    if not isinstance(frame, FrameVariable):
        raise Unsupported("The program looks into a frame that is not running.")
    return frame.frame


for _name, _getter in _FRAME_FIELDS.items():
    table.add(
        vars(types.FrameType)[_name], Field(lambda t, frame, getter=_getter: getter(t, _own_frame(frame)))
    )
