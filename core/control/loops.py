"""Tracing a loop whose number of rounds depends on the data into one `while_loop` node.

The caller has made sure of at least one round. The node carries a flag for whether to continue, the
template's carries, and the values that are needed at the loop's exits. So the state after the loop is that of
the last round's exits, with their nodes replaced by the loop's results.
"""

from __future__ import annotations

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import attrs
import torch

from ...variables import (
    ChoiceVariable,
    ConstantVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.choices import Cases, alternatives, is_undecided
from ...variables.containers import Run
from ...variables.values import tick
from ..bytecode.decoder import Instruction
from ..errors import BranchMismatch, DataDependent, GraphFailed, Unsupported
from ..heap import snapshots
from ..heap.identity import make_twins, storage_of
from ..heap.journal import Event, label_of
from ..ir import metadata
from ..ir.metadata import Storage
from ..protocol import exceptions, numbers
from ..recording import emit
from ..sizes import shapes
from ..tensors import runtime_lists
from ..tensors.inputs import new_tensor
from ..tensors.operands import call_node, lowered, select
from ..tensors.operations import call_operation
from . import checks, loop_bounds, subgraphs
from .alignment import is_same_snapshot
from .branch_sides import ControlFlow, Side, control_flow, trace_side
from .escapes import EscapeSet, stand_in
from .joinable import mismatch
from .loop_carries import Carry, Leaf, Size, Template, alternative_for
from .path_states import Path
from .subgraphs import Subgraph

if TYPE_CHECKING:
    from ..bytecode.frames import Frame
    from ..tracer import Tracer


_MOST_TRIALS = 16


@attrs.define(eq=False)
class Round:
    """One trial trace of a loop's body, with the subgraph inputs that stand for the carries."""

    side: Side
    operands: dict[tuple[Carry, int | None], Variable]  # By alternative. None is for the index input.

    def back_at(self, head: Instruction) -> Path | None:
        return next((path for path in self.side.paths if path.at is head), None)


def roll(t: Tracer, f: Frame, head: Instruction, run: Callable[[Instruction], list[Path]]) -> list[Path]:
    """Trace the loop at `head`, where the frame now is, into one node. Gives the paths that leave it.

    `run(head)` traces one round.
    """
    is_counted = t.options.exporting and head.name == "FOR_ITER"
    rounds = loop_bounds.rounds_left(t, f.stack[-1]) if is_counted else None
    make_node, template = control_flow(t, "while"), Template(t, f, Path.here(t, f, head))
    outer, samples, had_events, failed = t.paths.round_began, None, False, t.paths.failure_watch()
    try:
        for trial in range(_MOST_TRIALS):
            round_ = _trace_round(t, f, template, functools.partial(run, head))
            if round_.side.ran:
                raise GraphFailed("The program handles the error inside a loop, in an unknown round.")
            again, had_events = round_.back_at(head), bool(round_.side.events)
            if again is None and not trial:
                return run(head)
            if again is None:
                raised = round_.side.raised
                ending = (
                    f"raises {exceptions.describe(raised)}" if raised else "never comes back to its start"
                )
                raise Unsupported(f"A round of this loop {ending}")
            before, samples = samples, _forms(t, template.runs)
            if not template.widen(again) and (before == samples or not template.runs):
                return _emit(t, make_node, template, round_, again, rounds)
    except exceptions.Raised:
        if failed() and trial and (had_events or _changes_state(template)):
            raise GraphFailed(
                "The error is in a loop that changes Python state, in an unknown round."
            ) from None
        raise
    finally:
        t.paths.round_began = outer
    raise BranchMismatch("What this loop carries keeps changing its form.")


def _changes_state(template: Template) -> bool:
    """Whether the loop appends to a list or mutates an outside object.

    Other carried values do not count: after a failure they are refused only if they are needed later.
    """
    return bool(template.runs) or any(obj.source is not None for obj in template.snapshots)


def _forms(t: Tracer, runs: list[Run]) -> list[set[str]]:
    """For each growing list, the types and metadata of its items as text, to compare between trials.

    Unbacked symbols lose their numbers, since each trial makes its own.
    """

    def form(item: Variable) -> str:
        leaves = [
            leaf
            for leaf in snapshots.reachable([item], lambda part: type(part) is TupleVariable)
            if not is_undecided(leaf)
        ]
        metas = [getattr(leaf, "meta", None) for leaf in leaves]
        layouts = [meta and (meta.strides, meta.requires_grad, meta.path_dependent) for meta in metas]
        return re.sub(r"\bu\d+", "u", f"{leaves}{list(map(str, metas))}{layouts}")

    return [set(map(form, run.samples)) for run in runs]


def _trace_round(t: Tracer, f: Frame, template: Template, run: Callable[[], list[Path]]) -> Round:
    subgraph = subgraphs.new_subgraph(t, "body_graph")
    operands: dict[tuple[Carry, int | None], Variable] = {}
    template.began = t.paths.round_began = tick()
    sizes: dict[Size, Any] = {}
    failed = t.paths.failure_watch()

    def value_of(carry: Carry) -> Variable | None:
        cases: list[Any] = list(carry.alternatives)
        for index, leaf in enumerate(cases):
            if type(leaf) is Leaf:
                cases[index] = operands[carry, index] = _operand(t, subgraph, leaf, sizes)
                if isinstance(cases[index], TensorVariable):
                    starts = [case for _, case in alternatives(carry.start) if type(case) is TensorVariable]
                    make_twins(cases[index], starts)
        value: Variable | None = cases[-1]
        if len(cases) > 1:
            t.paths.expect_cases()
            which = operands[carry, None] = subgraphs.add_operand(t, subgraph, ConstantVariable(0))
            refusal = mismatch(t, "Two rounds of this loop", carry.name, *cases[:2])
            for index in reversed(range(len(cases) - 1)):
                test = numbers.apply(t, operator.eq, which, ConstantVariable(index))
                value = ChoiceVariable(Cases(cast(SymNumberVariable, test), cases[index], value, refusal))
        return value

    def action() -> list[Path]:
        subgraph._graph.add_input(None)  # Whether to go on, which only the loop's node reads.
        remade = template.enter({carry: value_of(carry) for carry in template.carries()})
        contents = {obj: snapshots.take(obj) for obj in remade}
        try:
            paths = run()
        except exceptions.Raised:
            if failed():
                t.paths.require_no_work_after_failure(subgraph._graph)
            raise
        for obj, snapshot in contents.items():
            # In the first round the program has the older object, which may have other names.
            if not all(is_same_snapshot(snapshot, path.snapshot_of(obj)) for path in paths):
                raise BranchMismatch(f"A loop on a tensor's value both changes and replaces {label_of(obj)}.")
        return paths

    return Round(trace_side(t, f, subgraph, action), operands)


def _operand(t: Tracer, subgraph: Subgraph, leaf: Leaf, sizes: dict[Size, Any]) -> Variable:
    state = shapes.of(t)
    if leaf.meta is None:
        operand = subgraphs.add_operand(t, subgraph, leaf.sample)
        if isinstance(operand, SymNumberVariable) and operand.cls is int:
            state.restrict(operand.symbolic, leaf.low)
        return operand
    node, meta, shape = subgraph._graph.add_input(None), leaf.meta, list(leaf.meta.shape)
    for axis, size in leaf.sizes.items():
        if size not in sizes:
            symbol = sizes[size] = state.unbacked_size()
            state.restrict(symbol, size.low)
            state.nodes[symbol.node.expr] = emit(t, "size", node, axis, value=symbol, pure=True)
        shape[axis] = sizes[size]
    if leaf.sizes:
        meta = shapes.changed(t, meta, shape=shape, strides=metadata.contiguous_strides(shape))
    operand = new_tensor(node, meta, Storage(born=0))
    operand.ambiguous = True
    return operand


def _as_carried(
    t: Tracer, carry: Carry, index: int | None, value: Variable | None, like: Variable
) -> Variable:
    """The value to pass to one input of the loop's body when `carry` holds `value`.

    Input `index` gets `value` if it is that alternative, else a dummy. With None, it gets which one it is.
    """
    if type(value) is ChoiceVariable and isinstance(cases := value.undecided, Cases):
        sides = [_as_carried(t, carry, index, cases.given(truth), like) for truth in (True, False)]
        node = call_node(t, select, cases.test, *sides, pure=True)
        node.standalone_form = cases.refusal
        return (
            subgraphs.result_like(t, node, like)
            if not isinstance(like, TensorVariable)
            else new_tensor(node, like.meta)
        )
    present = alternative_for(t, carry, value)
    if index is None:
        return ConstantVariable(present)
    return cast(Variable, value) if present == index else stand_in(t, like)


def _described(t: Tracer, value: Variable, like: Variable) -> Variable:
    """`value` with the more general metadata of `like`, so that the loop's plugin sees matching carries."""
    if not isinstance(like, TensorVariable):
        return value
    return TensorVariable(torch.Tensor, lowered(t, value), like.meta, storage_of(value) or Storage())


def _emit(
    t: Tracer, make_node: ControlFlow, template: Template, round_: Round, again: Path, rounds: Any
) -> list[Path]:
    body, operands = round_.side.subgraph, round_.operands
    exits = [path for path in round_.side.paths if path is not again]
    if again.when is None:
        raise DataDependent("This loop never ends once it has gone round.")
    if len(exits) == 1:
        exits = [attrs.evolve(exits[0], when=None)]
    with subgraphs.extending(t, body):
        flag = checks.as_flag(t, again.when.test, again.when.truth)
        ends = [_as_carried(t, *key, key[0].end, like) for key, like in operands.items()]
    _replay_each_round(t, round_.side, template.began)
    escaping = EscapeSet(t, body, template.began, [flag, *ends])
    for path in exits:
        roots = path.values, path.when and path.when.test, *path.snapshots.values()
        escaping.take_out(escaping.reach([roots], path.snapshots), path.snapshots.values())
    extra = escaping.leaves[1 + len(ends) :]
    for leaf in extra:
        body._graph.add_input(leaf.meta if isinstance(leaf, TensorVariable) else leaf.cls)
    likes = [flag, *operands.values(), *extra]
    starts = [
        call_operation(t, torch.ones, [TupleVariable(tuple, ())], _flag_options(flag)),
        *[_as_carried(t, *key, key[0].start, like) for key, like in operands.items()],
        *[stand_in(t, leaf) for leaf in extra],
    ]
    if rounds is None and t.options.exporting:
        rounds = loop_bounds.rounds_under(t, again.passed, likes, starts, [flag, *ends])
    if rounds is not None:
        loop_bounds.note_capacities(t, body._graph, rounds, likes, starts, [flag, *ends])
    _note_copies(t, body, list(operands.values()), starts[1:], ends)
    body._graph.inputs[0].value = flag.meta
    body.operands = [_described(t, *pair) for pair in zip(starts, likes)]
    with subgraphs.extending(t, body):
        body.outputs = [_described(t, *pair) for pair in zip(escaping.leaves, likes)]
    body._paths = ["the loop's test", *[carry.name for carry, _ in operands], *["a value"] * len(extra)]
    escaping.rebind(make_node(t, lambda carries: body, list(body.operands)))
    for run in template.runs:
        run.open = False
    return exits


def _note_copies(t: Tracer, body: Subgraph, operands: list[Any], starts: list[Any], ends: list[Any]) -> None:
    """Record what each carried tensor may alias: its initial value, or the previous round's result."""
    earlier: dict[Storage, Storage] = defaultdict(Storage)
    for operand, start, end in zip(operands, starts, ends):
        if type(operand) is TensorVariable:
            subgraphs.note_copy(t, operand.storage, start)
            if subgraphs.is_made_in(body, end):
                operand.storage.may_be += (earlier[end.storage],)
            else:
                subgraphs.note_copy(t, operand.storage, end)


def _flag_options(flag: TensorVariable) -> dict[str, Variable]:
    return {"dtype": ConstantVariable(torch.bool), "device": ConstantVariable(flag.meta.device)}


def _replay_each_round(t: Tracer, side: Side, began: int) -> None:
    """Arrange for the events of every round, such as a `print`, to be replayed after the graph.

    The loop's body appends each event and its arguments to a list, and one journal event makes those calls.
    """
    if not side.events:
        return
    due = runtime_lists.new_run(t, f"has the side effect: {side.events[0].text or 'use a cache'}")
    t.paths.round_began = began
    with subgraphs.extending(t, side.subgraph):
        for event in side.events:
            conditions = [(condition.test, condition.truth) for condition in event.when]
            runtime_lists.append(t, due, (conditions, event.function, event.args))
    text = ", ".join(dict.fromkeys(event.text for event in side.events if event.text))
    t.journal.events.append(Event(_call_each, (due.items,), text and f"in each round, {text}"))


def _call_each(due: list[tuple[Any, Callable[..., Any], tuple[Any, ...]]]) -> None:
    for conditions, function, args in due:
        if all(bool(test) is truth for test, truth in conditions):
            function(*args)
