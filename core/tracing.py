"""One pass of the interpreter over one call."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import attrs

from ..variables import Source, Variable, sources
from .bytecode import expressions, names, patterns, statements  # noqa: F401  (They register the handlers.)
from .errors import LimitExceeded, SideEffect, TraceError, Unsupported
from .protocol import calls, exceptions, generators
from .signatures import argument_names, root_name
from .state import aliases, reads
from .state.guards import EQUALS, LENGTH, NAMES
from .tensors import modes
from .tensors.shapes import Restart
from .tracer import Options, Tracer

T = TypeVar("T")

_HOST_FRAMES_PER_CALL = 16
# Capturing changes process-wide settings (the recursion limit, warning filters), so one runs at a time.
lock = threading.RLock()
_recursion_limits: list[int] = []


@attrs.frozen
class Traced:
    """A call that has been interpreted. If it `raised`, `result` is the exception."""

    tracer: Tracer
    args: list[Variable]
    kwargs: dict[str, Variable]
    result: Variable
    raised: bool
    seconds: float


@contextlib.contextmanager
def _room_to_work() -> Iterator[None]:
    with lock:
        limit, collecting = sys.getrecursionlimit(), gc.isenabled()
        _recursion_limits.append(limit)
        sys.setrecursionlimit(limit + _HOST_FRAMES_PER_CALL * _recursion_limits[0])
        gc.disable()  # Almost nothing made here is garbage before the end.
        try:
            yield
        finally:
            sys.setrecursionlimit(_recursion_limits.pop())
            if collecting:
                gc.enable()


def real_recursion_limit() -> int:
    return _recursion_limits[0] if _recursion_limits else sys.getrecursionlimit()


def trace_call(
    fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options, finish: Callable[[Traced], T]
) -> T:
    """Interpret `fn(*args, **kwargs)`, and let `finish` take what it needs before the Variables are
    dropped.
    """
    with _room_to_work():
        while True:
            t = Tracer(options, modes.current_modes(), real_recursion_limit())
            try:
                return finish(_interpret(t, fn, args, kwargs))
            except Restart as restart:
                options = attrs.evolve(options, policy=restart.policy)
            except RecursionError:
                raise LimitExceeded("Objects or calls nest too deeply to follow.") from None
            except TraceError as refusal:
                refusal.location = refusal.location or t.last_location
                raise
            finally:
                t.release()


def _interpret(t: Tracer, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    started, start_modes = time.perf_counter(), t.modes
    positional, keywords = Source(sources.ARGUMENTS), Source(sources.KEYWORDS)
    t.guards += (positional, LENGTH, len(args)), (keywords, NAMES, list(kwargs))
    t.guards.append((sources.called(modes.torch_modes), EQUALS, start_modes.ambient))
    function = reads.read(t, fn, Source(sources.ROOT, label=root_name(fn)))
    labels = argument_names(fn, len(args))
    arg_variables = [
        reads.read(t, arg, Source(sources.ITEM, positional, i, labels[i])) for i, arg in enumerate(args)
    ]
    kwarg_variables = {
        name: reads.read(t, arg, Source(sources.ITEM, keywords, name, name)) for name, arg in kwargs.items()
    }
    try:
        result, raised = calls.call(t, function, list(arg_variables), dict(kwarg_variables)), False
    except exceptions.Raised as escaped:
        result, raised = escaped.exception, True
    generators.close_abandoned(t)
    if t.regions or t.function_modes:
        raise SideEffect(
            "An autocast, inference or TorchFunctionMode region is still open at the end.",
            "Use a `with` block.",
        )
    for check in t.final_checks:
        check()
    aliases.guard_distinctness(t)
    if t.options.failure is not None and t.injected is None:
        raise Unsupported("The call cannot be traced again to find out what becomes of the error.")
    return Traced(t, arg_variables, kwarg_variables, result, raised, time.perf_counter() - started)
