"""The captures of one callable, and the path of a call through them."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from typing import Any

import attrs

from . import failures, tracing
from .backends import compile_capture
from .capture import Capture, Recapture
from .errors import LimitExceeded, TooManyCaptures, TraceError, Unsupported
from .lower.compilers import prepare_for_compiler
from .options import Options
from .process import isolation
from .registry import PluginSet
from .runtime import locks
from .signatures import root_name
from .sizes import constraints, specs
from .sizes.policy import ShapePolicy

logger = logging.getLogger("treetrace")


@attrs.frozen
class NamedBackend:
    """A backend that was asked for by name, which is how it is pickled."""

    name: str
    compile: Callable[..., Any]

    def __call__(self, graph_module: Any, example_inputs: list[Any]) -> Any:
        try:
            return self.compile(graph_module, example_inputs)
        except TraceError:
            raise
        except Exception as error:
            reason = f"The backend {self.name!r} cannot compile this graph: {type(error).__name__}: {error}"
            raise Unsupported(reason, 'Use backend="eager".') from error


@attrs.frozen
class Settings:
    backend: Callable[..., Any] | None  # None is our own executor.
    dynamic: bool | None
    dynamic_shapes: Any
    plugins: Callable[[], PluginSet]
    max_captures: int
    fallback: bool

    def first_policy(self) -> ShapePolicy:
        """A compiler takes a float as a constant."""
        return ShapePolicy(self.dynamic, float_operands=self.backend is None)


def trace_as_dynamically_as_possible(
    fn: Any, args: Any, kwargs: Any, options: Options, finish: Callable[[tracing.Traced], Capture]
) -> Capture:
    """What nobody declared dynamic need not be, so a refusal is followed by a try without it."""
    policy = options.policy
    try:
        return tracing.trace_call(fn, args, kwargs, options, finish)
    except Unsupported as refusal:
        if isinstance(refusal, LimitExceeded) or not (policy.dynamic or policy.numbers or policy.sizes):
            raise
    return tracing.trace_call(
        fn,
        args,
        kwargs,
        attrs.evolve(
            options, policy=ShapePolicy(False, policy.declared, float_operands=policy.float_operands)
        ),
        finish,
    )


def _locks_of(capture: Capture, values: list[Any]) -> list[Any]:
    return list(dict.fromkeys([values[place] for place in capture._segment.locks]))


class Cache:
    def __init__(self, fn: Any, settings: Settings) -> None:
        self.fn = fn
        self.settings = settings
        self.current_plugins = settings.plugins
        self.reset()

    def reset(self) -> None:
        self.captures: tuple[Capture, ...] = ()  # Replaced, never changed, so that calls need no lock.
        self.by_recency: tuple[Capture, ...] = ()
        self.policy = self.settings.first_policy()
        self.plugins: PluginSet | None = None
        self.refused = False
        self.recent_locks: list[Any] = []  # Those that the last call held.

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.recent_locks:
            return self._call_holding(self.recent_locks, False, args, kwargs)
        capture, values = self._find(args, kwargs)
        if capture is not None and capture._segment.locks:
            return self._call_holding(_locks_of(capture, values), True, args, kwargs)
        return self._run(capture, values, args, kwargs)

    def _call_holding(
        self, wanted: list[Any], certain: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Only guards say which locks a call takes, and only under those locks do guards hold for sure."""
        while True:
            with locks.holding(wanted, certain) as held:
                capture, values = self._find(args, kwargs)
                wanted = self.recent_locks = _locks_of(capture, values) if capture else []
                if held == set(wanted):
                    return self._run(capture, values, args, kwargs)
            certain = True

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Capture | None, list[Any]]:
        """The capture for this call, and its values. None means that it is to run as plain Python."""
        for capture in self.by_recency if self.plugins is self.current_plugins() else ():
            values = capture._checker.fetch(self.fn, args, kwargs)
            if type(values) is list:
                if capture is not self.by_recency[0]:
                    self.by_recency = capture, *[other for other in self.by_recency if other is not capture]
                return capture, values
        return self._miss(args, kwargs) or (None, [])

    def _run(
        self, capture: Capture | None, values: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if capture is None:
            return self.fn(*args, **kwargs)
        try:
            out = capture._runner.run_graph(values)
        except Exception as error:
            failure = error
        else:
            return capture._runner.replay(out, values)
        try:
            return failures.handle(
                capture, failure, values, (args, kwargs), self._declared(args, kwargs).declared
            )
        finally:
            del failure

    def _declared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ShapePolicy:
        declared = specs.declare(self.fn, args, kwargs, self.settings.dynamic_shapes)
        return attrs.evolve(self.policy, declared=declared)

    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Capture, list[Any]] | None:
        """Capture this call. None means that it is to run as plain Python."""
        if self.refused and self.plugins is self.current_plugins():
            return None
        known = self.captures
        with isolation.lock:
            if self.plugins is not self.current_plugins():
                self.reset()
                self.plugins = self.current_plugins()
            for capture in self.captures if self.captures is not known else ():  # Another thread was first.
                if type(values := capture._checker.fetch(self.fn, args, kwargs)) is list:
                    return capture, values
            try:
                return self._capture(args, kwargs)
            except Unsupported as error:
                if not self.settings.fallback:
                    raise
                self.refused = True
                warnings.warn(
                    f"treetrace runs `{root_name(self.fn)}` as plain Python. {error}",
                    RuntimeWarning,
                    stacklevel=5,
                )
                return None

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Capture, list[Any]]:
        settings, why = self.settings, self._why_recapture(args, kwargs)
        if self.captures:
            self.policy = self.captures[-1]._next_policy(self.policy)
        policy = self._declared(args, kwargs)
        if len(self.captures) >= settings.max_captures:
            raise TooManyCaptures(
                f"`{root_name(self.fn)}` needs more than {settings.max_captures} captures: {why}."
            )
        assert self.plugins is not None
        options = Options(self.plugins, policy, eager=settings.backend is None)

        def finish(traced: tracing.Traced) -> Capture:
            constraints.enforce(traced.tracer, self.fn, args, kwargs, settings.dynamic_shapes, strict=False)
            if settings.backend is not None:
                prepare_for_compiler(traced.tracer)
            return Capture(self.fn, traced)

        capture = trace_as_dynamically_as_possible(self.fn, args, kwargs, options, finish)
        values, capture._first_values = capture._first_values or [], None
        if settings.backend is not None:
            compile_capture(capture, settings.backend, values[len(capture._segment.given) :])
        capture.recapture = why
        if why is not None:
            logger.info("Recaptured `%s`: %s", root_name(self.fn), why)
        self.plugins.manager.hook.treetrace_captured(capture=capture)
        self.captures, self.by_recency = (*self.captures, capture), (capture, *self.by_recency)
        return capture, values

    def _why_recapture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recapture | None:
        if not self.captures:
            return None
        latest = self.by_recency[0]
        failed = latest._checker.fetch(self.fn, args, kwargs)
        return latest._why_not(failed, args, kwargs) if type(failed) is int else None
