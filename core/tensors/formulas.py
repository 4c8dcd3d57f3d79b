"""Nodes that compute a sympy expression.

Arithmetic on sizes stays algebra until an operation needs the number.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ..errors import DataDependent
from . import inputs, numbers, shapes
from .graph import Node, emit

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
    graph: Any = t.graph
    while graph is not None:
        if expression in graph.numbers:
            return graph.numbers[expression]
        graph = graph.parent
    state = shapes.of(t)
    if expression in state.nodes:
        return state.nodes[expression]
    if expression in state.input_sizes and t.options.whole:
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
    t.graph.numbers[expression] = node
    return node


def _call(t: Tracer, function: Callable[..., Any], *operands: Any) -> Any:
    value = function(*[operand.value if type(operand) is Node else operand for operand in operands])
    return (
        emit(t, function, *operands, value=value, pure=True)
        if any(type(part) is Node for part in operands)
        else value
    )


def _at_the_start(t: Tracer, expression: Any, method: str, tensor: Node, axis: int) -> Node:
    """Read an input's size before anything can have resized it."""
    root = t.root_graph
    node = root.numbers[expression] = Node(
        root, method, (tensor, axis), None, [tensor], tensor.value.shape[axis], pure=True
    )
    node.modes = t.modes
    root.nodes.insert(0, node)
    if t.evaluator is not None:
        t.evaluator.done += 1
    return node


def _symbol(t: Tracer, symbol: Any) -> Any:
    state = shapes.of(t)
    if symbol not in state.sources:
        raise DataDependent("A size is needed that an operation works out from its data, and does not show.")
    if not t.options.whole:
        symbolic = state.backed[symbol]
        node = t.root_graph.numbers[symbol] = inputs.add_input(
            t, state.sources[symbol], symbolic.node.hint, symbolic
        )
        return node
    if symbol in state.derived:
        return numbers.follow_recipe(t, state.derived[symbol])
    for size in state.input_sizes:  # A derived Dim: only `scale * symbol + offset` is the size of an input.
        if size.free_symbols == {symbol}:
            offset = int(size.subs(symbol, 0))
            shifted = _call(t, operator.sub, node_for(t, size), offset)
            return _call(t, operator.floordiv, shifted, int(size.subs(symbol, 1)) - offset)
    return int(state.backed[symbol])
