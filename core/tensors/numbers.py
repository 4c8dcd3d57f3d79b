"""Symbolic numbers. They behave as Python's do: what sympy cannot do exactly, Python itself computes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ...variables import ConstantVariable, RuntimeTextVariable, Source, SymNumberVariable, Variable
from ...variables.sources import called
from ..errors import DataDependent
from ..protocol import folding
from ..state.guards import IS, TYPE, equality_for
from . import formulas, inputs, operations, shapes
from .graph import Node, add_node, emit

if TYPE_CHECKING:
    from ..tracer import Tracer

_COMPARISONS = {operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge}
_EXACT = {operator.add, operator.sub, operator.mul, operator.neg, torch.sym_max, torch.sym_min, *_COMPARISONS}
_DIVISIONS = {operator.floordiv, operator.mod}
_LOGIC: dict[Any, Any] = {
    operator.not_: torch.sym_not,
    operator.and_: operator.and_,
    operator.or_: operator.or_,
}
_NO_CHANGE_TO_AN_INT = {int, operator.pos, operator.index, math.floor, math.ceil, math.trunc, round}
# Forms that also take SymInts, as a graph must when a backend traces it again.
_TRACEABLE: dict[Any, Any] = {
    int: torch.sym_int,
    float: torch.sym_float,
    operator.not_: torch.sym_not,
    math.sqrt: torch.sym_sqrt,
}


def symbolic_input(t: Tracer, value: int | float, source: Source) -> SymNumberVariable:
    number = SymNumberVariable(
        type(value), value, shapes.of(t).new_symbol(value, source) if type(value) is int else None
    )
    number.source = source
    t.symbolic_numbers.append(source)
    return number


def from_symbolic(t: Tracer, value: Any) -> Variable:
    """The Variable for an int, a SymInt or the like."""
    if not isinstance(value, torch.SymInt | torch.SymBool | torch.SymFloat):
        return ConstantVariable(value)
    cls, expression = value.node.pytype, value.node.expr
    if not expression.free_symbols:
        return ConstantVariable(cls(expression))
    hint = value.node.hint
    return SymNumberVariable(cls, None if hint is None else cls(hint), value)


def computed(t: Tracer, node: Node, cls: type) -> SymNumberVariable:
    """The number that `node` gives when the graph runs."""
    number = SymNumberVariable(cls, node=node)
    node.value = cls
    if cls is int:
        state = shapes.of(t)
        node.value = number.symbolic = state.env.create_unbacked_symint()
        state.env.pending_fresh_unbacked_symbols.clear()
        state.nodes[number.symbolic.node.expr] = node
    return number


def source_of(t: Tracer, number: SymNumberVariable) -> Source:
    if number.source is not None:
        return number.source
    if number.symbolic is not None:
        return shapes.of(t).source_of(number.symbolic.node.expr)
    assert number.recipe is not None
    function, operands = number.recipe
    parts = [
        source_of(t, part) if isinstance(part, SymNumberVariable) else folding.scalar(t, part)
        for part in operands
    ]
    number.source = called(function, *parts)
    return number.source


def node_of(t: Tracer, number: Variable) -> Any:
    """A node with the value of a number, or the value itself if it is a constant."""
    if not isinstance(number, SymNumberVariable):
        return folding.scalar(t, number)
    if number.node is not None:
        return number.node
    if number.recipe is not None and (t.options.whole or number.hint is None):
        return follow_recipe(t, number)
    if number.symbolic is not None:
        node = formulas.node_for(t, number.symbolic.node.expr)
        return node if type(node) is Node else emit(t, operator.pos, node, value=node, pure=True)
    number.node = inputs.add_input(t, source_of(t, number), number.hint, number.cls)
    return number.node


def follow_recipe(t: Tracer, number: SymNumberVariable) -> Node:
    assert number.recipe is not None
    function, operands = number.recipe
    value = number.cls if number.symbolic is None else number.symbolic
    node = emit(
        t,
        _TRACEABLE.get(function, function),
        *[node_of(t, part) for part in operands],
        value=value,
        pure=number.hint is not None,
    )
    node.run = function
    return node


def is_settled(t: Tracer, number: SymNumberVariable) -> bool:
    """Whether an operation should be given this number as a constant."""
    if number.hint is None:
        return number.symbolic is not None and not number.symbolic.node.expr.free_symbols
    if number.cls is int:
        return not number.symbolic.node.expr.free_symbols
    # Compilers take a float as a constant, and operators take no symbolic bool.
    return number.cls is bool or ("settled", number) in t.memo or not (t.options.eager or t.options.whole)


def specialize(t: Tracer, number: SymNumberVariable) -> Any:
    """The present value of a number, under a guard that it stays so."""
    if number.symbolic is not None and not number.symbolic.node.expr.free_symbols:
        return number.cls(number.symbolic.node.expr)
    if number.hint is None:
        raise DataDependent(
            f"Python needs this {number.cls.__name__} now, but it depends on the data in a tensor."
        )
    if number.symbolic is not None:
        return number.cls(number.symbolic)
    if t.memo.setdefault(("settled", number), len(t.guards)) == len(t.guards):
        if t.options.whole and number.recipe:  # Only the ShapeEnv's guards become constraints on the Dims.
            for part in number.recipe[1]:
                folding.scalar(t, part)
        t.guards.append(
            (source_of(t, number), IS if number.cls is bool else equality_for(number.hint), number.hint)
        )
    return number.hint


def decide(t: Tracer, number: SymNumberVariable) -> bool | SymNumberVariable:
    truth = number if number.cls is bool else apply(t, operator.ne, number, ConstantVariable(0))
    if not isinstance(truth, SymNumberVariable):
        return bool(folding.scalar(t, truth))
    if truth.hint is not None:
        return bool(specialize(t, truth))
    if truth.symbolic is not None:
        known = truth.symbolic.node.shape_env._maybe_evaluate_static(truth.symbolic.node.expr)
        if known is not None:
            return bool(known)
    return truth


def _algebra(t: Tracer, function: Any, operands: tuple[Any, ...]) -> Any:
    """The result as a SymInt or SymBool, where sympy gives exactly what Python would."""
    values = [part.symbolic if isinstance(part, SymNumberVariable) else part.value for part in operands]
    kinds = {part.cls for part in operands}
    if any(value is None for value in values):
        return None
    if kinds == {bool} and function in _LOGIC:
        return _LOGIC[function](*values)
    if kinds == {int}:
        if function in _EXACT:
            return function(*values)
        if function in _NO_CHANGE_TO_AN_INT and len(values) == 1:
            return values[0]
        if function is operator.pow and type(values[1]) is int and 0 <= values[1] <= 8:
            return function(*values)
        if function in _DIVISIONS and getattr(operands[1], "hint", 0) is not None and values[1] != 0:
            return function(*values)
    if (
        t.options.exporting
        and bool not in kinds
        and all(getattr(part, "hint", 0) is not None for part in operands)
    ):
        # An exported program has no guard function to compute in, so here torch's float algebra is used.
        try:
            result = _TRACEABLE.get(function, function)(*values)
        except (TypeError, ArithmeticError, ValueError):
            return None
        return result if isinstance(result, torch.SymInt | torch.SymFloat | torch.SymBool) else None
    return None


def apply(t: Tracer, function: Callable[..., Any], *operands: Variable) -> Variable:
    """`function(*operands)`, for a pure function of numbers."""
    parts: Any = tuple(
        part if isinstance(part, SymNumberVariable) else ConstantVariable(folding.scalar(t, part))
        for part in operands
    )
    symbols = [part for part in parts if isinstance(part, SymNumberVariable)]
    if symbols and (result := _algebra(t, function, parts)) is not None:
        number = from_symbolic(t, result)
        if isinstance(number, SymNumberVariable) and (
            number.cls is float or any(part.cls is float for part in parts)
        ):
            number.recipe = function, parts
        return number
    if any(part.hint is None for part in symbols):
        return _at_run_time(t, function, parts)
    try:
        hint = function(*[part.hint if isinstance(part, SymNumberVariable) else part.value for part in parts])
    except Exception:
        hint = None
    if not symbols or type(hint) not in (int, float, bool):
        return folding.fold(t, function, [ConstantVariable(folding.scalar(t, part)) for part in parts], {})
    number = SymNumberVariable(type(hint), hint, recipe=(function, parts))
    source = source_of(t, number)
    t.guards.append((source, TYPE, number.cls))  # Evaluating it also fails the guard on a division by zero.
    if number.cls is int:
        state = shapes.of(t)
        number.symbolic = state.new_symbol(hint, source)
        state.derived[number.symbolic.node.expr] = number
    return number


def _at_run_time(t: Tracer, function: Callable[..., Any], parts: tuple[Any, ...]) -> Variable:
    unknown = DataDependent(
        f"The type of `{function.__name__}` of these numbers depends on the data in a tensor."
    )
    if (
        function is operator.pow
        and parts[0].cls is not float
        and parts[1].cls is int
        and isinstance(parts[1], SymNumberVariable)
    ):
        raise unknown
    try:
        cls = type(
            function(*[part.cls(1) if isinstance(part, SymNumberVariable) else part.value for part in parts])
        )
    except Exception:
        raise unknown from None
    if cls not in (int, float, bool):
        raise unknown
    number = computed(t, follow_recipe(t, SymNumberVariable(cls, recipe=(function, parts))), cls)
    number.recipe = function, parts
    return number


def runtime_text(t: Tracer, function: Callable[..., str], *args: Variable) -> Variable:
    """A string that `function` makes from run-time values when the graph runs."""
    operands = operations.Operands(t, function)
    lowered = []
    for arg in args:
        if isinstance(arg, RuntimeTextVariable):
            operands.inputs.append(t.graph.local(arg.node))
        lowered.append(operands.inputs[-1] if isinstance(arg, RuntimeTextVariable) else operands.lower(arg))
    if not (t.options.eager or t.scope):
        raise DataDependent(
            "A string is made from the data in a tensor, which only the eager backend can do."
        )
    node = add_node(t, function, tuple(lowered), None, operands.inputs, str)
    node.pure = True
    return RuntimeTextVariable(str, node)
