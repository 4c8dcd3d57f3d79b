"""One pass of the interpreter over one call."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from ..variables import Source, Variable, sources
from ..variables.choices import NeedsCase
from .bytecode import expressions, generics, loads_and_stores, patterns, statements  # noqa: F401  (For their handlers.)
from .control.stretches import Stretch
from .errors import (
    DataDependent,
    LimitExceeded,
    SideEffect,
    TraceError,
    Unsupported,
    UnsupportedCall,
    name_the_users_call,
    our_faults,
)
from .heap import reads
from .ir import modes
from .ir.guards import LENGTH, NAMES
from .options import Options
from .process import isolation
from .protocol import calls, exceptions, generators
from .signatures import argument_names, root_name
from .sizes.shapes import Restart
from .tensors import mode_switches
from .tracer import Tracer

T = TypeVar("T")


@attrs.frozen
class Traced:
    """A call that has been interpreted. If it `raised`, `result` is the exception."""

    tracer: Tracer
    args: list[Variable]
    kwargs: dict[str, Variable]
    result: Variable
    raised: bool = False
    seconds: float = 0.0


def trace_call(
    fn: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Options,
    finish: Callable[[Traced], T],
    on_refusal: Callable[[Tracer], None] | None = None,
) -> T:
    """Interpret `fn(*args, **kwargs)`, and return what `finish` makes of the trace before it is released."""
    with isolation.isolated():
        while True:
            t = Tracer(options, mode_switches.current_modes(), isolation.real_recursion_limit())
            try:
                with our_faults():
                    traced = _interpret(t, fn, args, kwargs)
                return finish(traced)
            except Restart as restart:
                options = attrs.evolve(options, policy=restart.policy)
            except NeedsCase as need:
                if options.by_cases or not isinstance(need.refusal, DataDependent):
                    raise _located(need.refusal, t, on_refusal) from None
                options = attrs.evolve(options, by_cases=True)
            except RecursionError:
                raise LimitExceeded("Objects or calls nest too deeply to follow.") from None
            except TraceError as refusal:
                _located(refusal, t, on_refusal)
                raise
            finally:
                t.release()


def _located(refusal: Exception, t: Tracer, on_refusal: Callable[[Tracer], None] | None) -> Exception:
    if isinstance(refusal, TraceError):
        refusal.location = refusal.location or t.last_location
        if type(refusal) is UnsupportedCall:
            name_the_users_call(refusal)
    if on_refusal is not None:
        on_refusal(t)
    return refusal


def _interpret(t: Tracer, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    started = time.perf_counter()
    if t.options.by_cases:
        t.paths.expect_cases()
    t.guards.add(sources.called(modes.torch_modes), modes.SAME_MODES, tuple(t.recording.modes.ambient))
    traced = Traced(t, [], {}, fn.interpret(t, *args)) if type(fn) is Stretch else _call(t, fn, args, kwargs)
    generators.close_abandoned(t)
    if t.recording.regions or t.recording.function_modes:
        refusal = SideEffect(
            "An autocast, inference or TorchFunctionMode region is still open at the end.",
            "Use a `with` block.",
        )
        refusal.location = t.recording.regions[0].location if t.recording.regions else None
        raise refusal
    for check in t.heap.final_checks:
        check()
    if t.paths.failures_met != len(t.options.failures):
        raise Unsupported("The call cannot be traced again to find out what becomes of the error.")
    return attrs.evolve(traced, seconds=time.perf_counter() - started)


def _call(t: Tracer, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    positional, keywords = Source(sources.ARGUMENTS), Source(sources.KEYWORDS)
    t.guards.add(positional, LENGTH, len(args))
    t.guards.add(keywords, NAMES, list(kwargs))
    function = reads.read(t, fn, Source(sources.ROOT, label=root_name(fn)))
    labels = argument_names(fn, len(args))
    given = [reads.read(t, arg, Source(sources.ITEM, positional, i, labels[i])) for i, arg in enumerate(args)]
    named = {
        name: reads.read(t, arg, Source(sources.ITEM, keywords, name, name)) for name, arg in kwargs.items()
    }
    try:
        return Traced(t, given, named, calls.call(t, function, list(given), dict(named)))
    except exceptions.Raised as escaped:
        return Traced(t, given, named, escaped.exception, raised=True)
