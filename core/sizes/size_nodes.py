"""Adding the graph nodes that compute a symbolic size.

Arithmetic on sizes stays a sympy expression until an operation needs the number.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch

from ...variables import ConstantVariable, Source, SymNumberVariable, Variable
from ...variables.sources import called
from .. import _torch
from ..errors import DataDependent
from ..ir import assertions
from ..ir.graph import Node
from ..ir.metadata import TensorMeta
from ..recording import add_input, emit
from . import shapes

if TYPE_CHECKING:
    from ..tracer import Tracer

_FUNCTIONS: dict[str, Any] = {
    name: function
    for names, function in {
        "Add": operator.add,
        "Mul": operator.mul,
        "FloorDiv CleanDiv": operator.floordiv,
        "Mod PythonMod": operator.mod,
        "Pow PowByNatural FloatPow": operator.pow,
        "IntTrueDiv FloatTrueDiv": operator.truediv,
        "Max": torch.sym_max,
        "Min": torch.sym_min,
        "Abs": abs,
        "Identity": operator.pos,
        "ToFloat": torch.sym_float,
        "TruncToInt": math.trunc,
        "FloorToInt floor": math.floor,
        "CeilToInt ceiling": math.ceil,
        "RoundToInt": round,
        "Equality": operator.eq,
        "Unequality": operator.ne,
        "StrictLessThan": operator.lt,
        "LessThan": operator.le,
        "StrictGreaterThan": operator.gt,
        "GreaterThan": operator.ge,
        "And": operator.and_,
        "Or": operator.or_,
        "Not": torch.sym_not,
    }.items()
    for name in names.split()
}


def node_for(t: Tracer, expression: Any) -> Any:
    """A node, or a constant, with the value of `expression`."""
    if not expression.free_symbols:
        return (
            bool(expression)
            if expression.is_Boolean
            else int(expression)
            if expression.is_Integer
            else float(expression)
        )
    graph: Any = t.recording.graph
    while graph is not None:
        if expression in graph.numbers:
            return graph.numbers[expression]
        graph = graph.parent
    state = shapes.of(t)
    if expression in state.nodes:
        return state.nodes[expression]
    if expression in state.input_sizes and t.options.standalone:
        return _at_the_start(t, expression, "size", *state.input_sizes[expression])
    if expression.is_Symbol:
        return _symbol(t, expression)
    function = _FUNCTIONS.get(type(expression).__name__)
    if function is None:
        raise DataDependent(f"The graph cannot compute the size `{expression}`.")
    first, *rest = [node_for(t, part) for part in expression.args]
    if rest:
        node = functools.reduce(lambda left, right: _call(t, function, left, right), rest, first)
    else:
        node = _call(t, function, first)
    t.recording.graph.numbers[expression] = node
    return node


def _call(t: Tracer, function: Callable[..., Any], *operands: Any) -> Any:
    value = function(*[operand.value if type(operand) is Node else operand for operand in operands])
    return (
        emit(t, function, *operands, value=value, pure=True)
        if any(type(part) is Node for part in operands)
        else value
    )


def _at_the_start(t: Tracer, expression: Any, method: str, tensor: Node, axis: int) -> Node:
    """Insert a node that reads an input's size at the start of the graph, before anything can resize it."""
    root = t.recording.root
    node = root.numbers[expression] = Node(
        root, method, (tensor, axis), None, [tensor], cast(TensorMeta, tensor.value).shape[axis], pure=True
    )
    node.modes = t.recording.modes
    root.nodes.insert(0, node)
    t.inference.evaluator = None  # It counts the nodes that it has seen.
    return node


def _symbol(t: Tracer, symbol: Any) -> Any:
    state = shapes.of(t)
    if symbol not in state.sources:
        raise DataDependent("A size is needed that an operation works out from its data, and does not show.")
    if not t.options.standalone or str(state.sources[symbol]) in state.declared_ints:
        symbolic = state.backed[symbol]
        node = t.recording.root.numbers[symbol] = add_input(
            t, state.sources[symbol], symbolic.node.hint, symbolic
        )
        return node
    if symbol in state.derived:
        return follow_recipe(t, state.derived[symbol])
    for size in state.input_sizes:  # A derived Dim: only `scale * symbol + offset` is the size of an input.
        if size.free_symbols == {symbol}:
            offset = int(size.subs(symbol, 0))
            shifted = _call(t, operator.sub, node_for(t, size), offset)
            return _call(t, operator.floordiv, shifted, int(size.subs(symbol, 1)) - offset)
    return int(state.backed[symbol])


# Forms that also take SymInts, as a graph must when a backend traces it again.
TRACEABLE: dict[Any, Any] = {
    int: torch.sym_int,
    float: torch.sym_float,
    operator.not_: torch.sym_not,
    math.sqrt: torch.sym_sqrt,
}


def _picked(compare: Callable[..., Any], first: Any, second: Any) -> Any:
    one, other = (torch.scalar_tensor(number, dtype=torch.float64) for number in (first, second))
    return torch.where(compare(other, one), other, one).item()


def float_max(first: Any, second: Any) -> Any:
    return _picked(torch.gt, first, second)


def float_min(first: Any, second: Any) -> Any:
    return _picked(torch.lt, first, second)


# For floats from the data. `torch.sym_max` treats NaN otherwise than Python does.
_WITHOUT_A_TEST: dict[Any, Any] = {max: float_max, min: float_min}


def source_of(t: Tracer, number: SymNumberVariable) -> Source:
    if number.source is not None:
        return number.source
    if number.symbolic is not None:
        return shapes.of(t).source_of(number.symbolic.node.expr)
    assert number.recipe is not None
    function, operands = number.recipe
    parts = [
        source_of(t, part) if isinstance(part, SymNumberVariable) else cast(ConstantVariable, part).value
        for part in operands
    ]
    number.source = called(function, *parts)
    return number.source


def node_of(t: Tracer, number: Variable) -> Any:
    """A node with the value of a number, or the value itself if it is a constant."""
    if not isinstance(number, SymNumberVariable):
        return cast(ConstantVariable, number).value
    if number.node is not None:
        return number.node
    if number.recipe is not None and (t.options.standalone or number.hint is None):
        return follow_recipe(t, number)
    if number.symbolic is not None:
        node = node_for(t, number.symbolic.node.expr)
        return node if type(node) is Node else emit(t, operator.pos, node, value=node, pure=True)
    number.node = add_input(t, source_of(t, number), number.hint, number.cls)
    return number.node


def follow_recipe(t: Tracer, number: SymNumberVariable) -> Node:
    assert number.recipe is not None
    function, operands = number.recipe
    value = number.cls if number.symbolic is None else number.symbolic
    node = emit(
        t,
        (number.hint is None and _WITHOUT_A_TEST.get(function)) or TRACEABLE.get(function, function),
        *[node_of(t, part) for part in operands],
        value=value,
        pure=number.hint is not None,
    )
    node.run = function
    return node


def check_assumptions(t: Tracer) -> None:
    """Make the graph check what has been assumed about run-time values, such as that two sizes agree."""
    state = shapes.of(t)
    for assumptions in list(state.env.deferred_runtime_asserts.values()):
        for fact in [assumption.expr for assumption in assumptions]:
            if fact not in state.checked and state.is_bound(fact):
                state.checked.add(fact)
                require(t, node_for(t, fact), f"Expected {fact}")


def require(t: Tracer, condition: Any, message: str) -> None:
    """Add a run-time assertion of `condition`, which the trace has assumed."""
    emit(t, _torch.assert_scalar.default, condition, message).run = assertions.holds
