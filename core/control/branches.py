"""A jump that only the running graph can decide.

The frame is forked and joined here; a plugin makes the node.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from ...variables import (
    CellVariable,
    IteratorVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.objects import tick
from ...variables.values import FALSE, UNREAD
from ..bytecode import interpreter
from ..bytecode.decoder import Instruction
from ..bytecode.flow import flow_of
from ..errors import BranchMismatch, DataDependent, LimitExceeded, Unsupported
from ..limits import limits
from ..protocol import exceptions
from ..state.writes import will_mutate
from . import checks, joins, subgraphs
from .subgraphs import Subgraph

if TYPE_CHECKING:
    from ..bytecode.frames import Frame
    from ..tracer import Tracer

# For "if": (tracer, predicate, true side, false side) -> the joined `outputs` of the sides.
# For "while": (tracer, trace_round, carries) -> the final carries. The first carry is a bool tensor that
# says whether to go on, and `trace_round(carries)` traces one round into a Subgraph.
ControlFlow: TypeAlias = Callable[..., list[Variable]]


@attrs.frozen
class Loop:
    """A loop whose round is being traced. The frame's last local says whether another round follows."""

    test: Instruction
    exit: Instruction
    goes_on_if: bool


@attrs.frozen
class Side:
    start: Instruction
    truth: bool
    pushed: tuple[Variable, ...]


@attrs.define
class State:
    """A frame's values. Its own cells count as locals, since they are how a comprehension sees those."""

    locals: list[Any]
    stack: list[Any]
    contents: dict[CellVariable, Any]

    @classmethod
    def of(cls, f: Frame) -> State:
        shared = {id(cell) for cell in f.function.closure or ()}
        cells = [
            value
            for value in f.locals
            if isinstance(value, CellVariable) and value.source is None and id(value) not in shared
        ]
        return cls(list(f.locals), list(f.stack), {cell: cell.content for cell in cells})

    def restore(self, t: Tracer, f: Frame) -> None:
        f.locals[:], f.stack[:] = self.locals, self.stack
        for cell, content in self.contents.items():
            if cell.content is not content:
                will_mutate(t, cell)
                cell.content = content


@attrs.frozen
class Ending:
    subgraph: Subgraph
    state: State | None = None
    returned: Variable | None = None
    raised: bool = False


def _hook(t: Tracer, construct: str) -> ControlFlow:
    handler = t.plugins.manager.hook.treetrace_control_flow(construct=construct)
    if handler is None:
        raise DataDependent(
            f"This `{construct}` depends on the data in a tensor, and no plugin captures those."
        )
    return handler  # type: ignore[no-any-return]


def fork(t: Tracer, f: Frame, answer: SymNumberVariable, value: Variable) -> Instruction:
    """Deal with the conditional jump that `f` is at, and return the instruction to go on from."""
    inst, flow, loop = f.inst, flow_of(f.code), f.loop
    if loop is not None and loop.test is inst:
        f.locals[-1] = checks.as_flag(t, answer, loop.goes_on_if)
        return loop.exit  # type: ignore[no-any-return]
    t.branches += 1
    if t.branches > limits.branches:
        raise LimitExceeded(
            f"The program has more than limits.branches ({limits.branches:,}) branches on tensor values."
        )
    jumps_if = "TRUE" in inst.name
    taken, fallen = (
        Side(inst.arg, jumps_if, (value,) * inst.name.endswith("OR_POP")),
        Side(inst.next, not jumps_if, ()),
    )
    for failing, passing in (taken, fallen), (fallen, taken):
        if flow.only_raises(failing.start):
            return _check(t, f, answer, passing, failing)

    meeting = flow.meeting_point(inst)
    walls = [inst, meeting, loop and loop.test, *flow.enclosing_for_loops(inst)]
    repeating = [side for side in (taken, fallen) if inst in flow.reachable([side.start], walls)]
    if len(repeating) == 1:
        return _loop(t, f, answer, repeating[0], fallen if repeating[0] is taken else taken)
    if repeating:
        hint = "Give the loop one test, at its top."
        raise DataDependent("Both sides of this branch loop back to it without meeting first.", hint)
    if loop is not None and loop.test in flow.reachable([taken.start, fallen.start], [meeting]):
        meeting = loop.exit
    return _conditional(t, f, answer, *((taken, fallen) if jumps_if else (fallen, taken)), meeting)


def _check(t: Tracer, f: Frame, answer: SymNumberVariable, passing: Side, failing: Side) -> Instruction:
    message = None
    if not t.options.eager and t.options.whole:
        with contextlib.suppress(Unsupported):
            message = _speculate(t, f, answer, failing, None).returned
    side = passing if checks.require(t, answer, passing.truth, message) else failing
    f.stack += side.pushed
    return side.start


def _private_copy(value: Any) -> Any:
    """Each side gets its own position in a `for` loop, so that one may go on while the other breaks."""
    if isinstance(value, IteratorVariable) and value.private:
        with contextlib.suppress(TypeError):
            return IteratorVariable(value.cls, copy.copy(value.host), value.convert, value.steps, True)
    return value


def _run_until(t: Tracer, f: Frame, start: Instruction, stop: Instruction | None) -> Variable | None:
    """Run part of the current frame. Gives what it returns, or None on reaching `stop`."""
    if t.depth >= t.most_depth:
        raise LimitExceeded(f"Branches nest deeper than {t.most_depth:,}.")
    inst, handler = f.inst, f.code.handler_at(f.inst.offset)
    t.depth += 1
    try:
        result = interpreter.execute(t, f, start, stop, handler and handler.target)
    except Unsupported as refusal:
        refusal.location = refusal.location or f.location()
        raise
    finally:
        t.depth -= 1
        f.inst = inst
    if f.suspended:
        raise DataDependent("Whether this generator yields depends on the data in a tensor.")
    return None if result is interpreter.STOPPED else result


def _speculate(
    t: Tracer, f: Frame, answer: SymNumberVariable, side: Side, stop: Instruction | None
) -> Ending:
    before, handled = State.of(f), t.handled[-1]
    subgraph = subgraphs.new_subgraph(t, f"{str(side.truth).lower()}_graph")
    try:
        with subgraphs.tracing_into(t, subgraph, "A branch on a tensor's value"):
            checks.assume(t, answer, side.truth)
            f.stack[:] = [*map(_private_copy, f.stack), *side.pushed]
            try:
                returned = _run_until(t, f, side.start, stop)
                ending = Ending(subgraph, State.of(f), returned)
            except exceptions.Raised as raised:
                if t.injected is not None:
                    raise
                ending = Ending(subgraph, None, raised.exception, raised=True)
            before.restore(t, f)
    finally:
        if t.injected is None:
            before.restore(t, f)
            t.handled[-1] = handled
    return ending


def _conditional(
    t: Tracer, f: Frame, answer: SymNumberVariable, true: Side, false: Side, meeting: Instruction | None
) -> Instruction:
    born, predicate, endings = tick(), checks.predicate_of(t, answer), []
    for side, other in (true, false), (false, true):
        endings.append(_speculate(t, f, answer, side, meeting))
        if endings[-1].raised:
            return _check(t, f, answer, other, side)
    first, second = endings
    assert first.state is not None and second.state is not None
    if (first.returned is None) is not (second.returned is None):
        if f.loop is not None:
            raise DataDependent("A loop on a tensor's value is left by `return`.", "Leave it with `break`.")
        return _conditional(t, f, answer, true, false, None)

    join = joins.Join(t, "The two sides of this branch", born)
    join.names = {
        (id(a), id(b)): name
        for name, a, b in zip(f.code.names, first.state.locals, second.state.locals)
        if a and b
    }
    plans: list[Any] = [join.plan(first.returned, second.returned, "the returned value")]
    if first.returned is None:
        assert meeting is not None
        live = flow_of(f.code).live_at(meeting)
        if f.loop is not None:
            live |= 1 << len(f.locals) - 1 | (
                flow_of(f.code).live_at(f.loop.test) if meeting is f.loop.exit else 0
            )
        for index, (a, b) in enumerate(zip(first.state.locals, second.state.locals)):
            name = f.code.names[index] if index < len(f.code.names) else "the loop's test"
            a, b = (
                checks.as_flag_in(t, ending.subgraph, value) if index >= len(f.code.names) else value
                for ending, value in ((first, a), (second, b))
            )
            plans.append(join.plan(a, b, name) if live >> index & 1 or a is b else lambda joined: None)
        plans += [join.plan(a, b, "the expression") for a, b in zip(first.state.stack, second.state.stack)]
    cells = {
        cell: _plan_cell(f, join, cell, a, second.state.contents.get(cell))
        for cell, a in first.state.contents.items()
        if cell.born < born
    }

    for ending, leaves in zip(endings, zip(*join.leaves) if join.leaves else ((), ())):
        ending.subgraph.outputs, ending.subgraph._paths = list(leaves), join.paths
    joined = _hook(t, "if")(t, predicate, first.subgraph, second.subgraph)
    returned, *values = [plan(joined) for plan in plans]
    contents = {cell: plan(joined) for cell, plan in cells.items()}
    if returned is not None:
        State(f.locals, [returned], contents).restore(t, f)
        return interpreter.LEAVE
    State(values[: len(f.locals)], values[len(f.locals) :], contents).restore(t, f)
    return meeting  # type: ignore[return-value]


def _plan_cell(f: Frame, join: joins.Join, cell: CellVariable, first: Any, second: Any) -> joins.Plan:
    """It is not known whether a cell is read again, so one that cannot be joined is refused only then."""
    try:
        if UNREAD not in (first, second):
            return join.plan(first, second, f.code.names[f.locals.index(cell)])
    except BranchMismatch as refusal:
        refusal.location, cell.real = f.location(), refusal
    return lambda joined: UNREAD


def _leaves(value: Any) -> list[Variable]:
    if isinstance(value, TupleVariable):
        return [leaf for item in value.items for leaf in _leaves(item)]
    return (
        [value]
        if isinstance(value, TensorVariable) or (value is not None and value.cls in subgraphs.NUMBER_TYPES)
        else []
    )


def _refilled(value: Any, leaves: Any) -> Any:
    if isinstance(value, TupleVariable):
        return TupleVariable(value.cls, tuple(_refilled(item, leaves) for item in value.items))
    return next(leaves) if _leaves(value) else value


def _require_same_form(t: Tracer, before: Any, after: Any, name: str) -> None:
    what = "Two rounds of this loop"
    if (
        isinstance(before, TupleVariable)
        and after is not None
        and after.cls is before.cls
        and len(after.items) == len(before.items)
    ):
        for index, pair in enumerate(zip(before.items, after.items)):
            _require_same_form(t, *pair, f"{name}[{index}]")
    elif _leaves(before) and not isinstance(before, TupleVariable) and after is not None:
        joins.require_joinable(t, before, after, what, lambda: name)
    elif not joins.same_value(before, after):
        raise joins.mismatch(t, what, name, before, after)


def _loop(t: Tracer, f: Frame, answer: SymNumberVariable, body: Side, leaving: Side) -> Instruction:
    """A test at the bottom of a round: the value that it will test next is carried along with the locals."""
    flow, test, before = flow_of(f.code), f.inst, State.of(f)
    inside = flow.reachable([body.start], [test, leaving.start])
    live = flow.live_at(test)
    stored = sorted(
        {
            inst.arg
            for inst in inside
            if (inst.name == "STORE_FAST" and live >> inst.arg & 1)
            or (inst.name == "STORE_DEREF" and f.locals[inst.arg] in before.contents)
        }
    )

    def get(index: int) -> Any:
        return f.locals[index].content if f.locals[index] in before.contents else f.locals[index]

    def put(leaves: list[Variable]) -> None:
        rest = iter(leaves)
        for index, value in zip(stored, start):
            if f.locals[index] in before.contents:
                will_mutate(t, f.locals[index])
                f.locals[index].content = _refilled(value, rest)
            else:
                f.locals[index] = _refilled(value, rest)

    def trace_round(carries: list[Variable]) -> Subgraph:
        subgraph, outer = subgraphs.new_subgraph(t, "body_graph"), f.loop
        subgraph._paths = [
            "the loop's test",
            *[f.code.names[index] for index, value in zip(stored, start) for _ in _leaves(value)],
        ]
        with subgraphs.tracing_into(t, subgraph, "A loop on a tensor's value"):
            put([subgraphs.add_operand(t, subgraph, carry, loops=True) for carry in carries][1:])
            f.locals.append(FALSE)
            f.loop = Loop(test, leaving.start, body.truth)
            try:
                if _run_until(t, f, body.start, leaving.start) is not None:
                    raise DataDependent(
                        "A loop on a tensor's value is left by `return`.", "Leave it with `break`."
                    )
            except exceptions.Raised as raised:
                if t.injected is not None:
                    raise
                raise Unsupported(
                    f"A round of this loop raises {exceptions.describe(raised.exception)}"
                ) from None
            finally:
                f.loop = outer
                flag = f.locals.pop()
            for index, value in zip(stored, start):
                _require_same_form(t, value, get(index), f.code.names[index])
            subgraph.outputs = [
                checks.as_flag_in(t, subgraph, flag),
                *[leaf for index in stored for leaf in _leaves(get(index))],
            ]
            before.restore(t, f)
        return subgraph

    start = [get(index) for index in stored]
    first = checks.as_flag(t, answer, body.truth)
    put(_hook(t, "while")(t, trace_round, [first, *[leaf for value in start for leaf in _leaves(value)]])[1:])
    return leaving.start
