"""Tracing a conditional jump whose test is known only when the graph runs.

Each side is traced under a checkpoint and rolled back, and `joins` merges their states. A side stops where
the two meet, or at the head of a loop around it. So a `break` leaves two paths: one at the loop's exit, and
one at its head. The one at the head runs another round under its condition, and is joined again, until only
one path is left. The rounds thus follow each other in the graph, and do not nest.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import attrs

from ...variables import ConstantVariable, IteratorVariable, ObjectVariable, SymNumberVariable, Variable
from ...variables.choices import Condition, is_undecided
from ...variables.values import tick
from .. import costs
from ..bytecode.code_flow import flow_of
from ..bytecode.decoder import Instruction
from ..errors import (
    BranchMismatch,
    DataDependent,
    LimitExceeded,
    SideEffect,
    Unsupported,
    UnsupportedOperation,
)
from ..heap import snapshots
from ..limits import limits
from ..protocol import calls, iteration, numbers
from ..recording import emit
from . import checks, joins, loops, subgraphs
from .branch_sides import Side, control_flow, trace_side
from .path_states import PARTED, Path, run_to

if TYPE_CHECKING:
    from ..bytecode.frames import Frame
    from ..tracer import Tracer


Action: TypeAlias = Callable[[], list[Path]]

# For a `while` that cannot be one node, but whose test on Python values may end it.
_MOST_UNROLLED = 256
_LONGEST_UNROLLED_RANGE = 2048


def jump(t: Tracer, f: Frame, test: SymNumberVariable, value: Variable) -> Instruction:
    """Trace the jump on data that frame `f` is at, as a branch or a check. Gives the next instruction."""
    inst, flow = f.inst, flow_of(f.code)
    jumps_if = "TRUE" in inst.name
    pushed = {jumps_if: [value] * inst.name.endswith("OR_POP"), not jumps_if: []}
    starts = {jumps_if: inst.arg, not jumps_if: inst.next}
    fork = Fork(t, f, _handler_at(f, inst))

    def side(truth: bool) -> list[Path]:
        f.stack += pushed[truth]
        start = starts[truth].next if starts[truth].name == "LOOP" else starts[truth]
        return [Path.here(t, f, start)] if start in fork.stops else fork.run(start)

    for truth in True, False:
        if flow.only_raises(starts[not truth]):
            exception = None
            if t.options.standalone:  # Its assertion cannot return to Python, so get the message now.
                with contextlib.suppress(Unsupported):
                    exception = fork.trace(
                        Condition(test, not truth), functools.partial(side, not truth)
                    ).raised
            taken = truth if checks.require(t, test, truth, exception) else not truth
            f.stack += pushed[taken]
            return starts[taken]  # type: ignore[no-any-return]
    t.paths.forked.add(inst)
    return fork.finish(
        fork.split(Condition(test), functools.partial(side, True), functools.partial(side, False))
    )


def by_cases(
    t: Tracer, f: Frame, test: SymNumberVariable, on_raise: Callable[[ObjectVariable], None]
) -> Instruction:
    """Trace the current instruction of `f` as a branch: once with `test` true, and once with it false."""
    fork = Fork(t, f, None, on_raise)
    again = functools.partial(fork.run, f.inst)
    return fork.finish(fork.split(Condition(test), again, again))


def _handler_at(f: Frame, inst: Instruction) -> int | None:
    handler = f.code.handler_at(inst.offset)
    return handler.target if handler else None


def _is_long_range(iterator: Variable) -> bool:
    is_range = (
        type(iterator) is IteratorVariable
        and iterator.cls is type(iter(range(0)))
        and iterator.source is None
    )
    return is_range and operator.length_hint(cast(IteratorVariable, iterator).host) > _LONGEST_UNROLLED_RANGE


def _frames_values(f: Frame) -> list[Any]:
    """The locals and stack values of `f` and all its callers, except the top of `f`'s own stack."""
    values, frame = [*f.locals, *f.stack[:-1]], f.caller
    while frame is not None:
        values, frame = [*values, *frame.locals, *frame.stack], frame.caller
    return values


class Fork:
    """Traces the sides of one branch on data in frame `f`, and joins them.

    An exception bound for the handler at offset `barrier` ends its side, and makes the branch an assertion.
    """

    def __init__(
        self,
        t: Tracer,
        f: Frame,
        barrier: int | None,
        on_raise: Callable[[ObjectVariable], None] | None = None,
    ) -> None:
        self.t, self.f, self.barrier, self.on_raise = t, f, barrier, on_raise
        if t.thread.reveal is not None:
            t.thread.reveal(f)
        self.flow, self.region = flow_of(f.code), t.paths.regions.get(f)
        self.began = tick()
        self.outer = self.region.stops if self.region else frozenset()
        self.heads = self.flow.heads_around(f.inst)
        self.meeting = self.flow.meeting_point(f.inst)
        self.stops = self.outer | frozenset(filter(None, [self.meeting, *self.heads]))

    def run(self, start: Instruction) -> list[Path]:
        return run_to(self.t, self.f, start, self.stops, self.barrier)

    def trace(self, condition: Condition, action: Action) -> Side:
        t = self.t
        subgraph = subgraphs.new_subgraph(t, f"{str(condition.truth).lower()}_graph")

        def assuming() -> list[Path]:
            checks.assume(t, condition.test, condition.truth)
            return action()

        return trace_side(t, self.f, subgraph, assuming)

    def split(self, condition: Condition, action: Action, otherwise: Action) -> list[Path]:
        """Trace `action` where `condition` holds and `otherwise` where it does not, as one branch node."""
        t, test = self.t, condition.test
        t.paths.forks += 1
        if t.paths.forks > limits.branches:
            reason = (
                f"The program has more than limits.branches ({limits.branches:,}) branches on tensor values."
            )
            raise LimitExceeded(reason)
        if t.options.may_break and t.paths.forks > costs.MOST_BRANCHES:
            raise DataDependent("There are too many branches on tensor values to be worth one graph.")
        actions = {condition.truth: action, not condition.truth: otherwise}
        if isinstance(known := numbers.decide(t, test), bool):
            return actions[known]()
        make_node, predicate = control_flow(t, "if"), checks.predicate_of(t, test)
        began, resolved, sides = tick(), len(t.paths.resolved), []
        for truth in True, False:
            sides.append(self.trace(Condition(test, truth), actions[truth]))
            if sides[-1].ran:
                return sides[-1].paths
            if (exception := sides[-1].raised) is not None:
                if self.on_raise is not None:
                    self.on_raise(exception)
                passes = checks.require(t, test, not truth, exception if t.options.standalone else None)
                return actions[passes is not truth]()
        join = joins.Join(t, self.f, test, sides, began, self.began, t.paths.resolved[resolved:])
        return join.finish(functools.partial(make_node, t, predicate))

    def finish(self, paths: list[Path]) -> Instruction:
        """Trace the paths further until they merge into one, and give the instruction to continue from.

        Gives `PARTED` if several remain, each stopped where an enclosing branch will join it.
        """
        t, f = self.t, self.f
        places = [place for place in (*self.heads, self.meeting) if place not in self.outer]
        unrolled: dict[Instruction, tuple[Unsupported, int]] = {}
        while len(paths) > 1 and (
            path := next((p for place in places for p in paths if p.at is place), None)
        ):
            inner = self.heads[: self.heads.index(path.at)] if path.at in self.heads else self.heads[:0]
            self.stops = self.stops.difference(inner).union(self.outer)
            self.barrier, self.on_raise = _handler_at(f, path.at), None
            if path.at in unrolled:
                refusal, rounds = unrolled[path.at]
                if not rounds:
                    raise refusal
                unrolled[path.at] = refusal, rounds - 1
            elif self._is_open_ended(path):
                failed = t.paths.failure_watch()
                try:
                    paths = self._advance(paths, path, functools.partial(self._roll, path.at))
                    continue
                except (BranchMismatch, DataDependent, SideEffect, UnsupportedOperation) as refusal:
                    counted = path.at.name == "FOR_ITER" and _is_long_range(path.values[-1])
                    if failed() or t.options.may_break or (self._ends_only_on_data(path.at) and not counted):
                        raise
                    unrolled[path.at] = refusal, limits.branches if counted else _MOST_UNROLLED
            paths = self._advance(paths, path, functools.partial(self.run, path.at))
        if len(paths) > 1:
            assert self.region is not None
            self.region.paths = paths
            return PARTED
        paths[0].enter(t, f)
        return paths[0].at

    def _advance(self, paths: list[Path], path: Path, action: Action) -> list[Path]:
        others = [other for other in paths if other is not path]
        if len(others) == 1:
            others = [attrs.evolve(others[0], when=None)]

        def go_on() -> list[Path]:
            path.enter(self.t, self.f)
            return action()

        assert path.when is not None
        return self.split(path.when, go_on, lambda: others)

    def _is_open_ended(self, path: Path) -> bool:
        """Whether `path` is at the head of a loop whose rounds cannot be counted now, or are too many."""
        if path.at not in self.heads or path.at.name != "FOR_ITER":
            return path.at in self.heads
        iterator = path.values[-1]
        return not is_undecided(iterator) and (
            iterator in self.t.paths.endless or iterator.cls is itertools.count or _is_long_range(iterator)
        )

    def _roll(self, head: Instruction) -> list[Path]:
        t, f = self.t, self.f
        if head.name == "FOR_ITER" and _is_long_range(iterator := f.stack[-1]):
            if iterator in snapshots.reachable(
                [_frames_values(f), *t.heap.mutated.values()], lambda holder: True
            ):
                raise DataDependent("A loop with very many rounds shares its iterator with other code.")
            _, (whole,), *place = iterator.host.__reduce__()
            rest = whole[(place or [0])[0] or 0 :]
            start = numbers.computed(t, emit(t, operator.pos, rest.start, pure=True), int)
            counted = calls.call_real(
                t, range, start, ConstantVariable(rest.stop), ConstantVariable(rest.step)
            )
            f.stack[-1] = iteration.get_iterator(t, counted)
        return loops.roll(t, f, head, self.run)

    def _ends_only_on_data(self, head: Instruction) -> bool:
        return all(inst in self.t.paths.forked or inst is head for inst in self.flow.exits_of(head))
