"""The cache of captures under `compile`, for a whole call or for a stretch between two breaks."""

from __future__ import annotations

import collections
import time
from collections.abc import Sequence
from typing import Any

import attrs

from .. import _torch, costs, failures, ignored_controls, tracebacks
from ..cache import NOTHING, Cache, Found
from ..capture import Capture, Recapture, all_captures
from ..control.stretches import Interruption
from ..errors import GraphFailed, LimitExceeded, TooManyCaptures, TraceError, Unsupported
from ..ir import assertions, guards, modes
from ..locations import Location
from ..options import Options
from ..process import isolation, progress
from ..tracer import Tracer
from . import failing_under_handlers
from .break_records import totals
from .program_state import KeepsChanging, ProgramState
from .redundant_captures import covers

_NOT_OF_A_VALUE = guards.TYPE, guards.HOLDS


class BreakingCache(Cache):
    """The base of `compile`'s caches of captures. Subclasses say what to trace and how to treat a refusal."""

    is_whole_call = False

    def __init__(self, program: ProgramState, fn: Any, name: str) -> None:
        self.program, self.name = program, name
        super().__init__(fn, program.settings)

    def reset(self) -> None:
        super().reset()
        self.is_closed = False  # It makes no more captures.
        self.is_full = False  # It has hit the user's limit, so its calls are not captured in parts either.
        self.has_declined = False  # A call was not captured, since that would not pay.
        self.has_branched = False  # The trace that was last refused had met a branch on data.
        self._forbids_breaks = False  # It was refused under `error_on_graph_break`.
        self._values: dict[str, set[object]] = collections.defaultdict(set)

    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Found:
        if self.is_closed or (self.program.may_break and modes.is_intercepted()):
            return NOTHING
        if _torch.controls.forbids_capturing(tracebacks.programs_frame(1)):
            return NOTHING
        if self.captures and _torch.controls.setting("error_on_recompile"):
            why = self._why_recapture(args, kwargs)
            raise _torch.RecompileError(
                f"`error_on_recompile` is set, but `{self.name}` needs another capture: {why}."
            )
        stance = getattr(_torch.stance(), "stance", None)
        if stance == "fail_on_recompile":
            cause = self._why_recapture(args, kwargs) or "it has no capture yet"
            raise RuntimeError(
                f"The stance is 'fail_on_recompile', but `{self.name}` needs a capture: {cause}."
            )
        if stance == "eager_on_recompile" or not self._would_pay(args, kwargs):
            return NOTHING
        return super()._miss(args, kwargs)

    def _would_pay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether another capture is worth its cost. A decision against it is listed among the breaks.

        Always true under saved-tensor hooks: activation checkpointing needs the same graphs to recompute.
        """
        captures = self.captures
        if not (captures and self.program.may_break) or _torch.has_saved_tensor_hooks():
            return True
        if self.program.settings.limit_that_is_set() is not None:
            return True
        worth = max((capture._worth for capture in captures), key=lambda worth: worth.cost)
        has_operations = any(capture._computes for capture in captures)
        reason = self.program.account.why_not_to_capture(len(captures), worth, has_operations)
        if reason and has_operations and not self.has_declined and (place := self._place(args)):
            text = f"`{self.name}` {reason}: {self._why_recapture(args, kwargs)}."
            self.program.note_decision(text, place)
        self.has_declined |= bool(reason)
        return not reason

    def _place(self, args: tuple[Any, ...]) -> Location | None:
        raise NotImplementedError

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Found:
        started, why = time.perf_counter(), self._why_recapture(args, kwargs)
        self.program.listen_for_reset()
        ignored_controls.tell_of_those_in_use()
        try:
            with progress.on_a_terminal(f"treetrace is compiling `{self.name}`"):
                with isolation.isolated():
                    capture = self._search(args, kwargs, self._options(args, kwargs, why), why)
                if capture is not None:
                    self._compile(capture)
        finally:
            totals.seconds += time.perf_counter() - started
        if capture is None:
            return NOTHING
        self.program.note_capture(capture, self.name, self.is_whole_call)
        covered = [older for older in self.captures if covers(capture, older, self.fn, args, kwargs)]
        found = self._keep(capture, why)
        if capture.recapture is not None:
            _torch.controls.log("recompiles", lambda: f"`{self.name}` is captured again: {capture.recapture}")
        _torch.controls.log("graph_code", lambda: capture.graph_module.code)
        _torch.controls.log("guards", lambda: "\n".join(map(str, capture.guards)))
        for older in covered:
            self._drop(older)
        return found

    def _drop(self, capture: Capture) -> None:
        def others(captures: Sequence[Capture]) -> tuple[Capture, ...]:
            return tuple(other for other in captures if other is not capture)

        self.captures, self.by_recency = others(self.captures), others(self.by_recency)
        self.program.captures = list(others(self.program.captures))
        all_captures.discard(capture)
        if capture._tiers is not None:
            capture._tiers.retire()

    def _search(self, args: Any, kwargs: Any, options: Options, why: Recapture | None) -> Capture | None:
        raise NotImplementedError

    def _options(self, args: tuple[Any, ...], kwargs: dict[str, Any], why: Recapture | None) -> Options:
        if self.settings.dynamic is None:
            is_static, is_automatic = map(
                _torch.controls.setting, ("assume_static_by_default", "automatic_dynamic_shapes")
            )
            self.policy = attrs.evolve(
                self.policy, dynamic=is_static is False or (False if is_automatic is False else None)
            )
        options = super()._options(args, kwargs, why)
        policy = attrs.evolve(options.policy, obeys_marks=True)
        return attrs.evolve(options, policy=policy, directed=True, may_break=self.program.may_break)

    def _note_refusal(self, t: Tracer) -> None:
        self.has_branched = t.paths.forks > 0
        names, flag = _torch.controls.flag_for_breaks()
        entries = getattr(t.heap.outside.get(id(names)), "entries", {})
        self._forbids_breaks = bool(getattr(entries.get(flag), "value", names.get(flag)))

    def _require_leave_to_break(self, refusal: Unsupported) -> None:
        is_limit = isinstance(refusal, TooManyCaptures) and _torch.controls.setting(
            "fail_on_recompile_limit_hit"
        )
        is_optional = isinstance(refusal, Interruption | LimitExceeded)
        if not self.program.may_break or is_limit or (self._forbids_breaks and not is_optional):
            raise refusal

    def _require_room(self, why: Recapture | None) -> None:
        most = self.program.settings.limit_that_is_set() or self.settings.max_captures
        if len(self.captures) >= most:
            raise TooManyCaptures(f"`{self.name}` needs more than {most} captures: {why}.")

    def _attempt(self, fn: Any, args: Any, kwargs: Any, options: Options, why: Recapture | None) -> Capture:
        """Trace once and give the capture. Refuse one that is correct, but better split by a graph break."""
        self.has_branched = self._forbids_breaks = False
        capture = self._trace(fn, args, kwargs, options, self._note_refusal)
        if self.program.may_break:
            self._require_steady(capture, why)
            failing_under_handlers.require_failures_can_be_followed(capture)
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
        if len(seen) >= costs.MOST_VALUES and is_still_guarded:
            refusal = KeepsChanging(f"`{why.guard.subject}` keeps changing.")
            refusal.location = capture._sought_at
            raise refusal

    def _run(self, capture: Capture | None, values: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if capture is not None:
            account, worth = self.program.account, capture._worth
            account.gained += worth.gain
            account.operations += worth.operations
        return Cache._run(self, capture, values, args, kwargs)

    def _failed(
        self, capture: Capture, error: Exception, values: list[Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Handle an error from the running graph, if need be by running the call again as plain Python.

        That is safe if the graph has not yet mutated or drawn anything, since Python effects come after it.
        """
        node = failures.failed_at(capture, error)
        can_repeat = self.program.may_break and node is not None and not failures.has_acted(capture, node)
        if can_repeat and failures.needs_following(error, node):
            del error
            return self._plainly(args, kwargs)
        try:
            return super()._failed(capture, error, values, args, kwargs)
        except GraphFailed as refusal:
            if not self.program.may_break or isinstance(error, TraceError | assertions.CheckFailed):
                raise
            error.add_note(f"treetrace could not follow the program from this error. {refusal.reason}")
        raise error

    def _plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError
