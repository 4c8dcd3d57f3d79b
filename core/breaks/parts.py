"""The captures of one part of a compiled program: a whole call, or a stretch of a frame."""

from __future__ import annotations

import collections
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from .. import _torch, failures
from ..bytecode.decoder import decoded
from ..bytecode.flow import flow_of
from ..cache import NOTHING, Cache, Found
from ..capture import Capture, Recapture
from ..control.stretches import Interruption
from ..errors import GraphFailed, PluginError, TooManyCaptures, TraceError, Unsupported
from ..ir import assertions, guards, modes
from ..locations import Location
from ..options import Options
from ..process import progress
from ..tracer import Tracer
from .records import totals

if TYPE_CHECKING:
    from .program import Program

_MOST_VALUES = 4  # Of one thing, after the first, before it stops being specialised on.
_LONGEST_PATTERN = 8  # In instructions, of what follows `except`.
_NOT_OF_A_VALUE = guards.TYPE, guards.HOLDS


class KeepsChanging(TooManyCaptures):
    """The instruction at its location is better run as plain Python than captured for each value."""

    _is_targets = True


class Part(Cache):
    """A subclass says how it is traced, and what becomes of a refusal."""

    def __init__(self, program: Program, fn: Any, name: str) -> None:
        self.program, self.name = program, name
        super().__init__(fn, program.settings)

    def reset(self) -> None:
        super().reset()
        self.is_closed = False  # It makes no more captures.
        self.has_branched = False  # The trace that was last refused had met a branch on data.
        self._values: dict[str, set[object]] = collections.defaultdict(set)

    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Found:
        if self.is_closed or (self.program.may_break and modes.is_intercepted()):
            return NOTHING
        stance = getattr(_torch.stance(), "stance", None)
        if stance == "fail_on_recompile":
            why = self._why_recapture(args, kwargs) or "it has no capture yet"
            raise RuntimeError(
                f"The stance is 'fail_on_recompile', but `{self.name}` needs a capture: {why}."
            )
        return NOTHING if stance == "eager_on_recompile" else super()._miss(args, kwargs)

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Found:
        started, why = time.perf_counter(), self._why_recapture(args, kwargs)
        self.program.listen_for_reset()
        try:
            with progress.on_a_terminal(f"treetrace is compiling `{self.name}`"):
                capture = self._search(args, kwargs, self._options(args, kwargs, why), why)
        finally:
            totals.seconds += time.perf_counter() - started
        if capture is None:
            return NOTHING
        self.program.note_capture(capture, self)
        return self._keep(capture, why)

    def _search(self, args: Any, kwargs: Any, options: Options, why: Recapture | None) -> Capture | None:
        raise NotImplementedError

    def _options(self, args: tuple[Any, ...], kwargs: dict[str, Any], why: Recapture | None) -> Options:
        options = super()._options(args, kwargs, why)
        policy = attrs.evolve(options.policy, obeys_marks=True)
        return attrs.evolve(options, policy=policy, directed=True, may_break=self.program.may_break)

    def _note_refusal(self, t: Tracer) -> None:
        self.has_branched = t.paths.forks > 0

    def _require_room(self, why: Recapture | None) -> None:
        if len(self.captures) >= self.settings.max_captures:
            raise TooManyCaptures(
                f"`{self.name}` needs more than {self.settings.max_captures} captures: {why}."
            )

    def _attempt(self, fn: Any, args: Any, kwargs: Any, options: Options, why: Recapture | None) -> Capture:
        """Trace, and refuse what is better split."""
        self.has_branched = False
        capture = self._trace(fn, args, kwargs, options, self._note_refusal)
        if self.program.may_break:
            self._require_steady(capture, why)
            _require_failures_can_be_followed(capture)
        return capture

    def _require_steady(self, capture: Capture, why: Recapture | None) -> None:
        row = why and why.guard._row
        if why is None or not isinstance(row, tuple) or row[1] in _NOT_OF_A_VALUE:
            return
        seen = self._values[why.guard.subject]
        seen.add(len(self.captures) if row[1] is guards.IS and why.new.startswith("<") else why.new)
        is_still_guarded = any(
            str(new[0]) == why.guard.subject for new in capture._checker.rows if new[1] is row[1]
        )
        if len(seen) >= _MOST_VALUES and is_still_guarded:
            refusal = KeepsChanging(f"`{why.guard.subject}` keeps changing.")
            refusal.location = capture._sought_at
            raise refusal

    def _compiled(self, capture: Capture, again: Callable[[], Capture]) -> Capture:
        """What a compiler cannot take is traced `again`, for our own executor."""
        try:
            if capture._computes:
                self._compile(capture)
        except Unsupported as refusal:
            if not self.program.may_break:
                raise
            warnings.warn(f"treetrace runs a graph of `{self.name}` eagerly. {refusal.reason}", stacklevel=1)
            return again()
        return capture

    def _run(self, capture: Capture | None, values: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if capture is not None:
            self.program.graph_runs += capture._computes
        return Cache._run(self, capture, values, args, kwargs)

    def _failed(
        self, capture: Capture, error: Exception, values: list[Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Effects come last, so a graph that has changed nothing is as good as not run."""
        if isinstance(error, PluginError):
            raise error
        segment, may_break = capture._segment, self.program.may_break
        can_repeat = may_break and not (
            segment.changes_inputs or segment.rebound or _torch.has_saved_tensor_hooks()
        )
        draws = capture._runner.compiled is None and any(node.random for node in segment.graph.walk())
        if can_repeat and not draws and failures.needs_following(capture, error):
            return self._plainly(args, kwargs)
        try:
            return super()._failed(capture, error, values, args, kwargs)
        except GraphFailed as refusal:
            if not may_break or (not can_repeat and isinstance(error, TraceError | assertions.CheckFailed)):
                raise
            error.add_note(f"treetrace could not follow the program from this error. {refusal.reason}")
        if can_repeat:
            return self._plainly(args, kwargs)
        raise error

    def _plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def _require_failures_can_be_followed(capture: Capture) -> None:
    """A graph that has written or drawn cannot be run again plainly, so it ends before what may fail."""
    segment, has_shown = capture._segment, False
    for node in segment.graph.walk():
        is_check = node.run is assertions.check and segment.changes_inputs and not capture._options.eager
        # AOTAutograd may save an input for the backward, and then overwrite it.
        is_risky = (
            not capture._options.eager
            and node.modes.grad
            and any(
                target.target is None and getattr(target.value, "requires_grad", False)
                for target in node.writes
            )
        )
        if is_check or is_risky or (has_shown and node.location and _is_tried(node.location)):
            refusal = Interruption("An operation may fail after a write or a random draw.")
            refusal.location = node.location
            raise refusal
        has_shown |= (node.random and capture._options.eager) or bool(node.writes and segment.changes_inputs)


def _is_tried(place: Location) -> bool:
    """Whether an operation is written in the body of a `try` that has an `except`."""
    code = decoded(place.code)
    handler = code.handler_at(place.offset)
    if handler is None:
        return False
    following = sorted(
        (inst.offset, inst.name) for inst in flow_of(code).order if inst.offset > handler.target
    )
    names = [name for _, name in following[:_LONGEST_PATTERN]]
    return "CHECK_EXC_MATCH" in names or names[:1] == ["POP_TOP"]
