"""The cache of one callable's captures. A call runs one whose guards hold, or makes a new one."""

from __future__ import annotations

import contextlib
import logging
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs

from . import _torch, failures, tracing
from .capture import Capture, Recapture, all_captures, checker_of
from .control.stretches import Interruption
from .errors import LimitExceeded, TooManyCaptures, Unsupported
from .ir.graph import Graph
from .options import Options
from .process import isolation
from .registry import PluginSet
from .runtime import locks
from .runtime.checker import Checker
from .signatures import title_of
from .sizes import constraints, shape_specs
from .sizes.policy import Declared, ShapePolicy
from .tiers.schedule import Tiers
from .tiers.target import NamedBackend, Target
from .tracer import Tracer

logger = logging.getLogger("treetrace")
# The capture for a call, and its values. With none, the call is to run as plain Python.
Found: TypeAlias = tuple[Capture | None, list[Any]]
NOTHING: Found = None, []


@attrs.frozen
class Settings:
    backend: Callable[..., Any] | NamedBackend | None  # None is our own executor.
    dynamic: bool | None
    dynamic_shapes: Any
    plugins: Callable[[], PluginSet]
    max_captures: int
    fallback: bool
    _share_blocks: bool | None = None

    @property
    def share_blocks(self) -> bool | None:
        return getattr(self, "_share_blocks", None)  # A pickle without a version lacks it.

    def target(self, graph: Graph) -> Target:
        return Target.of(self.backend, False, self.share_blocks, False, graph)


def trace_as_dynamically_as_possible(
    fn: Any,
    args: Any,
    kwargs: Any,
    options: Options,
    finish: Callable[[tracing.Traced], Capture],
    on_refusal: Callable[[Tracer], None] | None = None,
) -> Capture:
    """Trace a call. If it is refused, try again with only the sizes that the user declared left symbolic."""
    policy = options.policy
    try:
        return tracing.trace_call(fn, args, kwargs, options, finish, on_refusal)
    except Unsupported as refusal:
        if isinstance(refusal, LimitExceeded | Interruption) or not policy.varies_unasked:
            raise
    static = ShapePolicy(False, policy.declared)
    return tracing.trace_call(fn, args, kwargs, attrs.evolve(options, policy=static), finish, on_refusal)


def _locks_of(capture: Capture, values: list[Any]) -> list[Any]:
    return list(dict.fromkeys([values[place] for place in capture._ir.locks]))


class Cache:
    def __init__(self, fn: Any, settings: Settings) -> None:
        self.fn = fn
        self.settings = settings
        self.current_plugins = settings.plugins
        self.reset()

    def reset(self) -> None:
        self.captures: tuple[Capture, ...] = ()  # Replaced, never changed, so that calls need no lock.
        self.by_recency: tuple[Capture, ...] = ()
        self.policy = ShapePolicy(self.settings.dynamic)
        self._unlearnt: Capture | None = None  # The policy is yet to take in its sizes and numbers.
        self.plugins: PluginSet | None = None
        self.refused: tuple[Checker, ...] = ()  # With `fallback`, the guards that led to each refusal.
        self.warned = False
        self.recent_locks: list[Any] = []  # Those that the last call held.

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.recent_locks:
            return self._call_holding(self.recent_locks, False, args, kwargs)
        capture, values = self._find(args, kwargs)
        if capture is not None and capture._ir.locks:
            return self._call_holding(_locks_of(capture, values), True, args, kwargs)
        return self._run(capture, values, args, kwargs)

    def _call_holding(
        self, wanted: list[Any], certain: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run the call while holding the locks that its capture takes, starting with the guess `wanted`.

        Guards say which locks are needed, but are only reliable under those, so it repeats until they agree.
        """
        while True:
            with locks.holding(wanted, certain) as held:
                capture, values = self._find(args, kwargs)
                wanted = self.recent_locks = _locks_of(capture, values) if capture else []
                if held == set(wanted):
                    return self._run(capture, values, args, kwargs)
            certain = True

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Found:
        for capture in self.by_recency if self.plugins is self.current_plugins() else ():
            values = capture._checker.fetch(self.fn, args, kwargs)
            if type(values) is list:
                if capture is not self.by_recency[0]:
                    self.by_recency = capture, *[other for other in self.by_recency if other is not capture]
                return capture, values
        return self._miss(args, kwargs)

    def _run(
        self, capture: Capture | None, values: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if capture is None:
            return self._uncaptured(args, kwargs)
        try:
            out = capture._run_graph(values)
        except Exception as error:
            failure = error
        else:
            return capture._runner.replay(out, values)
        try:
            return self._failed(capture, failure, values, args, kwargs)
        finally:
            del failure

    def _uncaptured(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.fn(*args, **kwargs)

    def _failed(
        self, capture: Capture, error: Exception, values: list[Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        is_watched = _torch.is_checkpointing_selectively()
        with _torch.without_dispatch_modes() if is_watched else contextlib.nullcontext():
            return failures.handle(capture, error, values, (args, kwargs), self._declared(args, kwargs))

    def _declared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Declared:
        return shape_specs.declare(self.fn, args, kwargs, self.settings.dynamic_shapes)

    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Found:
        if self.settings.backend is None and _torch.is_checkpointing_selectively():
            # Its modes change no result. They must see the graph's operations, and nothing else.
            with _torch.without_dispatch_modes():
                return self._find(args, kwargs)
        if self.refused and self.plugins is self.current_plugins():
            if len(self.refused) >= self.settings.max_captures or any(
                type(checker.fetch(self.fn, args, kwargs)) is list for checker in self.refused
            ):
                return NOTHING
        known = self.captures
        with isolation.lock:
            if self.plugins is not self.current_plugins():
                self.reset()
                self.plugins = self.current_plugins()
            for capture in self.captures if self.captures is not known else ():  # Another thread was first.
                if type(values := capture._checker.fetch(self.fn, args, kwargs)) is list:
                    return capture, values
            return self._capture(args, kwargs)

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Found:
        why, refused = self._why_recapture(args, kwargs), list[Checker]()

        def note(t: Tracer) -> None:
            refused.append(checker_of(t))

        try:
            if len(self.captures) >= self.settings.max_captures:
                raise TooManyCaptures(
                    f"`{title_of(self.fn)}` needs more than {self.settings.max_captures} captures: {why}."
                )
            options = self._options(args, kwargs, why)
            capture = self._trace(self.fn, args, kwargs, options, note if self.settings.fallback else None)
            self._compile(capture)
        except Unsupported as error:
            if not self.settings.fallback:
                raise
            if not self.warned:
                message = f"treetrace runs `{title_of(self.fn)}` as plain Python. {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=6)
            self.warned, self.refused = True, (*self.refused, *refused[-1:])
            return NOTHING
        return self._keep(capture, why)

    def _options(self, args: tuple[Any, ...], kwargs: dict[str, Any], why: Recapture | None) -> Options:
        if self._unlearnt is not None:
            latest, self._unlearnt = self._unlearnt, None
            least = latest._options.policy.least_size
            self.policy = latest._next_policy(
                attrs.evolve(self.policy, least_size=min(least, self.policy.least_size))
            )
        assert self.plugins is not None
        policy = attrs.evolve(self.policy, declared=self._declared(args, kwargs))
        return Options(self.plugins, policy, sought=why.guard if why else None)

    def _trace(
        self, fn: Any, args: Any, kwargs: Any, options: Options, on_refusal: Callable[[Tracer], None] | None
    ) -> Capture:
        def finish(traced: tracing.Traced) -> Capture:
            if fn is self.fn:
                spec = self.settings.dynamic_shapes
                constraints.enforce(traced.tracer, fn, args, kwargs, spec, strict=False)
            return Capture(fn, traced)

        return trace_as_dynamically_as_possible(fn, args, kwargs, options, finish, on_refusal)

    def _compile(self, capture: Capture) -> None:
        if self.settings.backend is not None and capture._computes:
            started = time.perf_counter()
            capture._tiers = Tiers(
                capture._runner,
                self.settings.target(capture._ir.graph),
                capture._first_values or [],
                capture._state,
            )
            capture._run_graph = capture._tiers.run
            capture.stats.seconds["compile"] = time.perf_counter() - started

    def _keep(self, capture: Capture, why: Recapture | None) -> Found:
        values, capture._first_values = capture._first_values or [], None
        if why is not None:
            capture.recapture = attrs.evolve(why, location=capture._sought_at)
            logger.info("Recaptured `%s`: %s", title_of(self.fn), capture.recapture)
        assert self.plugins is not None
        self.plugins.manager.hook.treetrace_captured(capture=capture)
        self._unlearnt = capture
        all_captures.update([capture] * capture._computes)
        self.captures, self.by_recency = (*self.captures, capture), (capture, *self.by_recency)
        return capture, values

    def _why_recapture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recapture | None:
        """Why no capture fits this call: the failed guard of the nearest one. None if no guard fails."""
        failures = [(capture, capture._checker.fetch(self.fn, args, kwargs)) for capture in self.by_recency]
        ranked = [
            (capture._checker.distance(failed, self.fn, args, kwargs), place, capture, failed)
            for place, (capture, failed) in enumerate(failures)
            if type(failed) is int
        ]
        *_, nearest, failed = min(ranked, default=(None, 0))
        return nearest._why_not(failed, args, kwargs) if nearest else None
