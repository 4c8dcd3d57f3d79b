"""The captures of one part of a compiled program: a whole call, or a stretch of a frame."""

from __future__ import annotations

import builtins
import collections
import dis
import functools
import itertools
import time
from types import CodeType
from typing import TYPE_CHECKING, Any

import attrs

from .. import _torch, failures
from ..bytecode.decoder import decoded
from ..cache import NOTHING, Cache, Found
from ..capture import Capture, Recapture
from ..control.stretches import Interruption
from ..errors import GraphFailed, TooManyCaptures, TraceError, located
from ..ir import assertions, guards, modes
from ..ir.graph import Node
from ..locations import Location, is_library
from ..options import Options
from ..process import isolation, progress
from ..tiers.rules import computes
from ..tracer import Tracer
from .records import totals

if TYPE_CHECKING:
    from .program import Program

_MOST_VALUES = 4  # Of one thing, after the first, before it stops being specialised on.
_KERNEL_ERRORS = RuntimeError, IndexError, ValueError, MemoryError
_IN_A_PATTERN = "LOAD_", "BUILD_TUPLE"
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
                with isolation.isolated():
                    capture = self._search(args, kwargs, self._options(args, kwargs, why), why)
                if capture is not None:
                    self._compile(capture)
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

    def _run(self, capture: Capture | None, values: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if capture is not None:
            self.program.graph_runs += capture._computes
        return Cache._run(self, capture, values, args, kwargs)

    def _failed(
        self, capture: Capture, error: Exception, values: list[Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Effects come last, so a graph that has not yet acted is as good as not run."""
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


def _require_failures_can_be_followed(capture: Capture) -> None:
    """A graph that has acted cannot be run again plainly, and a trace often cannot follow a handler.

    So from there on, a call in the body of a `try` is made from the real frame.
    """
    has_acted = False
    for node in capture._segment.graph.walk():
        if has_acted and node.location and computes(node) | node.validates:
            places = list(node.location.outward())
            own = [places[0], *[place for place in places[1:] if not is_library(place.file)]]
            if tried := next((place for place in own if _may_catch(place, node)), node.cleanup_at):
                raise located(Interruption("An operation may fail after a write or a random draw."), tried)
        has_acted = has_acted or failures.acts(node, capture._segment)


def _may_catch(place: Location, node: Node) -> bool:
    """Whether an `except` around here may take the node's error, or a `finally` one that depends on data."""
    code, offset = decoded(place.code), place.offset
    is_check = node.run is assertions.check  # It raises what the program says.
    while (handler := code.handler_at(offset)) is not None:
        names = _caught_by(place.code).get(offset := handler.target)
        if names == [] and node.validates and not handler.pushes_offset:
            return True
        for name in names or ():
            cls = getattr(builtins, name, None)
            if (
                is_check
                or not isinstance(cls, type)
                or any(issubclass(error, cls) for error in _KERNEL_ERRORS)
            ):
                return True
    return False


@functools.lru_cache(maxsize=256)
def _caught_by(code: CodeType) -> dict[int, list[str]]:
    """The names in the `except` clauses of each handler, by its offset. A `with` or a `finally` has none."""
    found: dict[int, list[str]] = {}
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "NOT_TAKEN")]
    for index, step in enumerate(steps):
        if step.opname != "PUSH_EXC_INFO":
            continue
        names = found[step.offset] = []
        clause = index + 1
        while steps[clause].opname != "POP_TOP":
            pattern = list(
                itertools.takewhile(lambda step: step.opname.startswith(_IN_A_PATTERN), steps[clause:])
            )
            test, jump = [*steps[clause + len(pattern) : clause + len(pattern) + 2], step, step][:2]
            if test.opname not in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
                break
            names += [str(part.argval) for part in pattern if part.opname.startswith("LOAD_")]
            clause = next((at for at, other in enumerate(steps) if other.offset == jump.argval), index)
        else:
            names.append("BaseException")
    return found
