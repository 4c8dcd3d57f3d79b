"""Frames and tracebacks that show the program, and nothing of treetrace.

Traced code has no real frames. A *stub* is a small function with the file, name and line of one of the
program's, and its frame stands in for that.
"""

from __future__ import annotations

import ast
import sys
import types
from collections.abc import Callable
from typing import Any

from .errors import debugging
from .locations import Location, is_ours


def without_columns(source: str) -> types.CodeType:
    """Compile an expression without column numbers, which a traceback would underline in the user's line."""
    tree: Any = ast.parse(source, mode="eval")
    for node in ast.walk(tree):
        if hasattr(node, "col_offset"):
            node.col_offset = node.end_col_offset = -1  # type: ignore[attr-defined]
    return compile(tree, "", "eval")


_STUB = eval(without_columns("lambda _function, /, *_args, **_kwargs: _function(*_args, **_kwargs)")).__code__


def disguised(code: types.CodeType, place: Location) -> types.CodeType:
    names = {"co_name": place.code.co_name, "co_qualname": place.code.co_qualname}
    return code.replace(co_filename=place.file, co_firstlineno=place.line, **names)  # type: ignore[arg-type]


def stub_for(place: Location, names: dict[str, Any]) -> Callable[..., Any]:
    """A function like `operator.call`, whose frame seems to be at `place` and has the globals `names`."""
    return types.FunctionType(disguised(_STUB, place), names)


def traceback_to(place: Location, rest: types.TracebackType | None = None) -> types.TracebackType | None:
    """A traceback of the program's calls that lead to `place`, followed by `rest`."""
    for step in place.in_program():
        # While a generator lives, its frame has no link to a caller, whose locals that would keep alive.
        names: dict[str, Any] = {"getframe": sys._getframe}
        frame = next(names.setdefault("generator", types.FunctionType(disguised(_FRAME, step), names)()))
        rest = types.TracebackType(rest, frame, frame.f_lasti, step.line)
    return rest


_FRAME = eval(without_columns("lambda: (yield getframe())")).__code__


def is_ours_or_generated(code: types.CodeType) -> bool:
    return is_ours(code.co_filename) or code.co_filename.startswith("<treetrace")


def hide_our_frames(error: BaseException) -> None:
    """Take our frames out of a traceback, which frees their tensors too. TREETRACE_DEBUG keeps them."""
    if debugging():
        return
    kept, entry = [], error.__traceback__
    while entry is not None:
        kept += [entry] * (not is_ours_or_generated(entry.tb_frame.f_code))
        entry = entry.tb_next
    for outer in reversed(kept):
        outer.tb_next, entry = entry, outer
    error.__traceback__ = entry


def programs_frame(level: int) -> types.FrameType | None:
    """The real frame that is `level` calls up the stack, counting from 1 and skipping treetrace's frames."""
    frame: Any = sys._getframe()
    while frame is not None and (is_ours_or_generated(frame.f_code) or (level := level - 1) > 0):
        frame = frame.f_back
    return frame  # type: ignore[no-any-return]
