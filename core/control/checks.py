"""Conditions on run-time values: as predicates for the graph, as facts for the tracer, and as checks."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch

from ...variables import ConstantVariable, ObjectVariable, SymNumberVariable, TensorVariable, Variable
from ..protocol import calls, exceptions
from ..state import reads
from ..tensors import numbers, operations, shapes
from ..tensors.graph import emit
from . import subgraphs

if TYPE_CHECKING:
    from ..tracer import Tracer


class CheckFailed(Exception):
    """The data takes the path on which the program raises. `failures` finds out with what."""


def _check(condition: Any, message: str) -> None:
    if not condition:
        raise CheckFailed(message)


def _tensor_behind(t: Tracer, answer: SymNumberVariable) -> TensorVariable | None:
    """The bool tensor that `answer` was just read from. Any later, it might have been written since."""
    node, nodes = answer.node, t.graph.nodes
    return t.memo.get(("read from", answer)) if node is not None and nodes and nodes[-1] is node else None


def predicate_of(t: Tracer, answer: SymNumberVariable) -> Variable:
    tensor = _tensor_behind(t, answer)
    return tensor or (answer if answer.symbolic is not None else as_flag(t, answer, True))


def as_flag(t: Tracer, answer: Variable, wanted: bool) -> Variable:
    """A 0-d bool tensor: whether `answer` is `wanted`."""
    flag = _tensor_behind(t, answer) if isinstance(answer, SymNumberVariable) else None
    if flag is None:
        flag = calls.call(
            t, reads.read_fixed(t, torch.scalar_tensor), [answer], {"dtype": ConstantVariable(torch.bool)}
        )  # type: ignore[assignment]
    elif flag.meta.shape:
        flag = calls.call_real(t, torch.squeeze, flag)  # type: ignore[assignment]
    assert flag is not None
    return flag if wanted else calls.call_real(t, torch.logical_not, flag)


def as_flag_in(t: Tracer, subgraph: subgraphs.Subgraph, value: Variable) -> Variable:
    with subgraphs.extending(t, subgraph):
        return value if isinstance(value, TensorVariable) else as_flag(t, value, True)


def assume(t: Tracer, answer: SymNumberVariable, truth: bool) -> None:
    """Let the algebra use a fact that the graph has made sure of."""
    if answer.symbolic is not None:
        state = shapes.of(t)
        state.check_assumptions()
        torch._check(answer.symbolic if truth else torch.sym_not(answer.symbolic))
        state.checked.update(
            fact.expr for facts in state.env.deferred_runtime_asserts.values() for fact in facts
        )


def require(t: Tracer, answer: SymNumberVariable, truth: bool, exception: Variable | None = None) -> bool:
    """Make the graph check that `answer` is `truth`.

    False when tracing again because this very check failed.
    """
    message = (
        exceptions.describe(exception)
        if isinstance(exception, ObjectVariable)
        else "A check on a tensor's value failed"
    )
    if answer.symbolic is None:
        target, condition = torch.ops.aten._assert_async.msg, as_flag(t, answer, truth).node  # type: ignore[attr-defined]
    else:
        target = torch.ops.aten._assert_scalar.default
        condition = numbers.node_of(t, answer if truth else numbers.apply(t, operator.not_, answer))
    if t.options.failure is not None and t.options.failure[0] == t.node_count:
        t.injected = answer
        t.node_count += 1
        return False
    emit(t, target, condition, message).run = _check
    assume(t, answer, truth)
    return True


def read_scalar(t: Tracer, tensor: TensorVariable, cls: type) -> SymNumberVariable:
    """`tensor.item()`, which is of type `cls`."""
    operands = operations.Operands(t, None)
    number = numbers.computed(t, emit(t, "item", operands.lower(tensor), pure=cls is bool), cls)
    if cls is bool:
        t.memo["read from", number] = tensor
    return number
