"""Conditions on run-time values: as branch predicates, as facts that the tracer assumes, as assertions."""

from __future__ import annotations

import contextlib
import operator
from typing import TYPE_CHECKING, Any, cast

import torch

from ...variables import ConstantVariable, ObjectVariable, SymNumberVariable, TensorVariable, Variable
from ...variables.choices import Condition
from .. import _torch
from ..ir import assertions
from ..protocol import exceptions, numbers
from ..recording import emit
from ..sizes import shapes, size_nodes
from ..tensors.operands import Operands
from ..tensors.operations import call_operation

if TYPE_CHECKING:
    from ..tracer import Tracer


def _tensor_behind(t: Tracer, answer: SymNumberVariable) -> TensorVariable | None:
    """The tensor that the latest node read `answer` from, or None. After more nodes it may be mutated."""
    node, nodes = answer.node, t.recording.graph.nodes
    return answer.read_from if node is not None and nodes and nodes[-1] is node else None


def predicate_of(t: Tracer, answer: SymNumberVariable) -> Variable:
    tensor = _tensor_behind(t, answer)
    return tensor or answer


def as_flag(t: Tracer, answer: SymNumberVariable, wanted: bool) -> TensorVariable:
    """A 0-d bool tensor that holds `answer == wanted`."""
    flag: Any = _tensor_behind(t, answer)
    if flag is None:
        options = {"dtype": ConstantVariable(torch.bool), "device": ConstantVariable(torch.device("cpu"))}
        flag = call_operation(t, torch.scalar_tensor, [answer], dict(options))
    elif flag.meta.shape:
        flag = call_operation(t, torch.squeeze, [flag], {})
    return cast(TensorVariable, flag if wanted else call_operation(t, torch.logical_not, [flag], {}))


def assume(t: Tracer, answer: SymNumberVariable, truth: bool) -> None:
    """Record that `answer` is `truth` on the path being traced, and tell the algebra of symbolic sizes.

    The graph must make sure of the fact, by a branch or an assertion.
    """
    t.paths.facts[answer] = truth
    if answer.cases is not None:  # If only one of its cases can have this truth, that is the case.
        for side in True, False:
            other, case = answer.cases.given(not side), answer.cases.given(side)
            if isinstance(other, ConstantVariable) and bool(other.value) is not truth:
                for implied, known in (answer.cases.test, side), (case, truth):
                    if isinstance(implied, SymNumberVariable) and implied not in t.paths.facts:
                        assume(t, implied, known)
    if numbers.is_left_to_graph(t, answer):
        sizes, fact = shapes.of(t).assumptions, answer.expression
        sizes.change((*sizes.facts, fact if truth else ~fact), t.recording.node_count)
    elif answer.symbolic is not None:
        state = shapes.of(t)
        size_nodes.check_assumptions(t)
        # `check` raises if the fact cannot hold. No call then takes this path, so nothing is lost.
        with contextlib.suppress(RuntimeError, AssertionError):
            _torch.check(answer.symbolic if truth else torch.sym_not(answer.symbolic))
        state.checked.update(
            fact.expr for facts in state.env.deferred_runtime_asserts.values() for fact in facts
        )


def forget_facts(t: Tracer, count: int) -> None:
    """Forget all but the first `count` facts of the path that is being traced."""
    while len(t.paths.facts) > count:
        t.paths.facts.popitem()


def as_bool(t: Tracer, condition: Condition) -> Variable:
    if condition.truth:
        return condition.test
    answer = numbers.apply(t, operator.not_, condition.test)
    if node := getattr(answer, "node", None):
        node.pure = True
    return answer


def require(t: Tracer, answer: SymNumberVariable, truth: bool, exception: Variable | None = None) -> bool:
    """Add a node that asserts that `answer` is `truth`, and give True.

    Gives False, and assumes the opposite, when the call is traced again because this very assertion failed.
    """
    message = (
        exceptions.describe(exception)
        if isinstance(exception, ObjectVariable)
        else "A check on a tensor's value failed"
    )
    if answer.symbolic is None:
        target, condition = _torch.assert_async.msg, as_flag(t, answer, truth).node
    else:
        target = _torch.assert_scalar.default
        condition = size_nodes.node_of(t, answer if truth else numbers.apply(t, operator.not_, answer))
    if t.paths.failure_at(t.recording.node_count, target) is not None:
        t.recording.node_count += 1
        assume(t, answer, not truth)
        return False
    node = emit(t, target, condition, message)
    node.run, node.validates = assertions.check, True
    assume(t, answer, truth)
    return True


def read_scalar(t: Tracer, tensor: TensorVariable, cls: type) -> SymNumberVariable:
    """The Variable for `tensor.item()`, a run-time number of type `cls`."""
    frame = t.thread.frame
    number = t.paths.read_ahead.get((tensor, frame.inst if frame else None, len(t.recording.written)))
    if number is None:
        number = numbers.computed(t, emit(t, "item", Operands(t).lower(tensor), pure=cls is bool), cls)
        number.read_from = tensor
    return number
