"""Tracing an instruction that may meet a value which differs between the sides of an earlier branch.

The instruction runs under a checkpoint. If it raises `NeedsCase`, it is undone, and the frame forks on the
test of that earlier branch. In each side the test is a known fact, so the value is replaced by its case.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import attrs

from ...variables import (
    ConstantVariable,
    MethodVariable,
    ObjectVariable,
    SliceVariable,
    SymNumberVariable,
    TensorVariable,
    Variable,
)
from ...variables.choices import NeedsCase, is_undecided
from ..bytecode.decoder import Instruction
from ..errors import DataDependent
from ..heap import snapshots
from ..heap.journal import rewrite
from ..ir import assertions
from ..ir.graph import Node
from ..protocol import numbers
from ..sizes import shapes
from ..tensors.operands import call_node
from . import branches, checks
from .path_states import Path, Yields

if TYPE_CHECKING:
    from ..bytecode.frames import Frame
    from ..tracer import Tracer


def step(t: Tracer, f: Frame, inst: Instruction) -> Instruction:
    """Run `inst` and give the next instruction. If it raises `NeedsCase`, undo it and run it per case."""
    journal, paths = t.journal, t.paths
    while True:
        t.check_progress()
        before, mark, facts = Path.here(t, f, inst), t.recording.mark(), len(paths.facts)
        began = journal.checkpoint().floor
        paths.steps.append(began)
        try:
            following: Instruction = inst.run(t, f, f.stack, inst.arg) or inst.next
        except NeedsCase as asked:
            need = asked.with_traceback(None)
        except BaseException:
            journal.commit()
            raise
        else:
            journal.commit()
            return following
        finally:
            paths.steps.pop()
        journal.rollback(t)
        before.enter(t, f)
        f.inst, t.inference.evaluator = inst, None
        checks.forget_facts(t, facts)
        dropped = t.recording.drop_since(mark)
        tensor = getattr(need.test, "read_from", None)
        lost = not _outlives(t, need.test, began, dropped)
        if lost and tensor is not None and tensor.born < began and not dropped[:-1]:
            return _read_ahead(t, f, inst, tensor, need.test.cls)
        # The facts about sizes that a dropped assertion has added cannot be taken back.
        if lost or any(node.run in (assertions.holds, assertions.check) for node in dropped):
            raise need.refusal
        if need.comparison is not None or need.test not in paths.facts:
            return _fork(t, f, need)
        if need.subject is None or not _resolve(t, f, need.subject, paths.facts[need.test]):
            raise need.refusal


def _outlives(t: Tracer, number: Any, began: int, dropped: list[Node]) -> bool:
    """Whether the graph can still compute `number` after an instruction's nodes have been `dropped`."""
    if number.born < began or getattr(number, "symbolic", None) is None or number.node is not None:
        return bool(number.born < began)
    state, expression = shapes.of(t), number.symbolic.node.expr
    return state.is_bound(expression) and all(
        state.nodes.get(symbol) not in dropped for symbol in expression.free_symbols
    )


def _read_ahead(t: Tracer, f: Frame, inst: Instruction, tensor: TensorVariable, cls: type) -> Instruction:
    """Read `tensor.item()` first and then run `inst` again, so that `inst` can fork on that number."""
    key = tensor, inst, len(t.recording.written)
    if key in t.paths.read_ahead:
        raise DataDependent(f"Python needs this {cls.__name__} now, but it depends on the data in a tensor.")
    t.paths.read_ahead[key] = checks.read_scalar(t, tensor, cls)
    try:
        return step(t, f, inst)
    finally:
        del t.paths.read_ahead[key]


def _fork(t: Tracer, f: Frame, need: NeedsCase) -> Instruction:
    """Trace the current instruction once for each outcome of the test that `need` asks about.

    If a side raises or yields, `need` is passed on to an enclosing instruction, where one can fork instead.
    """
    test, can_pass_on = need.test, bool(t.paths.steps) and t.paths.steps[-1] > need.test.born
    if need.ends_loop:
        if f.inst.name != "FOR_ITER":
            raise need
        t.paths.endless.add(f.stack[-1])
    if need.comparison is not None:
        test = _compared(t, need.test, *need.comparison)
        t.paths.comparisons[need.test, *need.comparison] = test

    def on_raise(exception: ObjectVariable) -> None:
        # A caller may catch it.
        if can_pass_on and not need.ends_loop and not issubclass(exception.cls, NameError):
            raise need

    try:
        return branches.by_cases(t, f, test, on_raise)
    except Yields:
        if can_pass_on:
            raise need from None
        raise


def _compared(
    t: Tracer, value: Variable, function: Callable[[Any, Any], Any], constant: Any
) -> SymNumberVariable:
    if isinstance(value, SymNumberVariable):
        return cast(SymNumberVariable, numbers.apply(t, function, value, ConstantVariable(constant)))
    return numbers.computed(t, call_node(t, function, value, constant, pure=True), bool)


def _resolve(t: Tracer, f: Frame, subject: Any, truth: bool) -> bool:
    """Replace `subject` by its case for `truth` in all that frame `f` reaches. False if it is not found."""
    t.paths.resolved.append(subject)
    if issubclass(type(subject), ObjectVariable) and is_undecided(subject):
        rewrite(t, subject, subject.undecided.given(truth))
        return True
    case = (subject.undecided if is_undecided(subject) else subject.cases).given(truth)

    def replaced(part: Any) -> Any:
        if type(part) is MethodVariable and subject in (part.function, part.receiver):
            return MethodVariable(part.cls, replaced(part.function), replaced(part.receiver))
        if type(part) is SliceVariable and subject in part.parts:
            return SliceVariable(slice, tuple(map(replaced, part.parts)))
        return case if part is subject else part

    def may_hold(variable: Variable) -> bool:
        return not is_undecided(variable) and (variable.source is None or id(variable) in t.heap.mutated)

    here = Path.here(t, f, f.inst)
    values = tuple(map(replaced, here.values))
    found = values != here.values
    attrs.evolve(here, values=values).enter(t, f)
    roots = (
        values,
        f.function,
        f.namespace,
        t.heap.notes,
        *t.heap.mutated.values(),
        *t.heap.classes.values(),
        *t.heap.private,
    )
    for holder in list(snapshots.reachable(roots, may_hold)):
        t.check_progress()
        if may_hold(holder) and isinstance(holder, ObjectVariable):
            snapshot = snapshots.take(holder)
            parts = list(map(replaced, snapshot.parts))
            if parts != snapshot.parts:
                rewrite(t, holder, snapshot.with_parts(parts))
                found = True
    return found
