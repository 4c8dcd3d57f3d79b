"""Arithmetic and tests on symbolic numbers, with exactly Python's results.

What sympy cannot do exactly, Python itself computes, in a guard or in the graph.
"""

from __future__ import annotations

import bisect
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch

from ...variables import ConstantVariable, Source, SymNumberVariable, Variable
from ...variables.choices import NeedsCase
from ...variables.sources import called
from ...variables.values import UnreadConstant
from .. import _torch
from ..errors import DataDependent
from ..ir.graph import Node
from ..ir.guards import IS, TYPE, equality_for
from ..protocol import folding
from ..sizes import shapes, size_nodes
from . import operators, result_sizes

if TYPE_CHECKING:
    from ..tracer import Tracer

_MOST_VALUES = 256
_COMPARISONS = {operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge}
_EXACT = {operator.add, operator.sub, operator.mul, operator.neg, torch.sym_max, torch.sym_min, *_COMPARISONS}
_DIVISIONS = {operator.floordiv, operator.mod}
_LOGIC: dict[Any, Any] = {
    operator.not_: torch.sym_not,
    operator.and_: operator.and_,
    operator.or_: operator.or_,
}
_NO_CHANGE_TO_AN_INT = {int, operator.pos, operator.index, math.floor, math.ceil, math.trunc, round}


def symbolic_input(t: Tracer, value: int | float, source: Source) -> SymNumberVariable:
    number = SymNumberVariable(
        type(value), value, shapes.of(t).new_int(value, source) if type(value) is int else None
    )
    number.source = source
    t.recording.symbolic_numbers.append(source)
    return number


def varying_part(t: Tracer, value: Variable) -> SymNumberVariable | None:
    """The symbolic int or float for an outside NumPy scalar that may differ between calls. Otherwise None."""
    if type(value) is not UnreadConstant or value.cls.__module__ != "numpy" or value.source is None:
        return None
    real, policy = value.unread[0], t.options.policy
    cls = {"f": float, "i": int}.get(getattr(getattr(real, "dtype", None), "kind", ""))
    if cls is None or not policy.varies or t.options.standalone or real.itemsize > 8:
        return None
    if value not in t.heap.varying_parts and not policy.number_is_symbolic(value.source, real):
        return None
    if value not in t.heap.varying_parts:
        t.heap.varying_parts[value] = symbolic_input(t, cls(real), called(cls, value.source))
        t.recording.symbolic_numbers.append(value.source)
    return t.heap.varying_parts[value]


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
    """Make the symbolic number of type `cls` that stands for the result of `node` when the graph runs."""
    number = SymNumberVariable(cls, node=node)
    node.value = cls
    if cls is int:
        state = shapes.of(t)
        node.value = number.symbolic = state.env.create_unbacked_symint()
        state.env.pending_fresh_unbacked_symbols.clear()
        state.nodes[number.symbolic.node.expr] = node
    return number


def is_settled(t: Tracer, number: SymNumberVariable) -> bool:
    """Whether an operation should be given this number as a constant."""
    if number.hint is None or number.cls is int:
        return number.symbolic is not None and not number.symbolic.node.expr.free_symbols
    # Operators take no symbolic bool.
    return number.cls is bool or number.guarded


def specialize(t: Tracer, number: SymNumberVariable) -> Any:
    """The concrete value of a symbolic number, under a guard that it stays the same.

    One that only the graph knows is traced for each of its values if they are few, and otherwise refused.
    """
    if number.cls is float and number.symbolic is not None and number.hint == 0:
        return float(cast(Any, number.symbolic)) or number.hint  # sympy's zero has no sign.
    if number.symbolic is not None and not number.symbolic.node.expr.free_symbols:
        return number.cls(number.symbolic.node.expr)
    if (number.hint is None and not is_left_to_graph(t, number)) or (
        number.cls is bool and is_left_to_graph(t, number)
    ):
        return _in_this_case(t, number)
    if number.symbolic is not None:
        return number.cls(number.symbolic)
    if not number.guarded:
        number.guarded = True
        if (
            t.options.standalone and number.recipe
        ):  # Only the ShapeEnv's guards become constraints on the Dims.
            for part in number.recipe[1]:
                folding.scalar(t, part)
        t.guards.add(
            size_nodes.source_of(t, number),
            IS if number.cls is bool else equality_for(number.hint),
            number.hint,
        )
    return number.hint


def is_left_to_graph(t: Tracer, number: Variable) -> bool:
    """Whether `number` follows from input sizes and `branch_on_sizes` is on.

    Python's tests of such a number become branches in the graph, not guards.
    """
    if not t.options.branch_on_sizes or type(number) is not SymNumberVariable or number.symbolic is None:
        return False
    expression = number.symbolic.node.expr
    return bool(expression.free_symbols) and shapes.of(t).assumptions.is_backed(expression)


def is_unknown(t: Tracer, number: Variable) -> bool:
    """Whether `number` is symbolic and has no value for tracing to use, so that the graph must compute it."""
    return isinstance(number, SymNumberVariable) and (number.hint is None or is_left_to_graph(t, number))


def has_few_values(number: Variable) -> bool:
    """Whether a number that the graph computes is known to be one of a few, so that each can be traced."""
    if not isinstance(number, SymNumberVariable):
        return isinstance(number, ConstantVariable)
    if number.cls is bool or number.cases is not None or number.hint is not None:
        return True
    if number.cls is not int or number.symbolic is None:
        return False
    known = number.symbolic.node.shape_env.bound_sympy(number.symbolic.node.expr)
    return bool(known.upper - known.lower < _MOST_VALUES)


def _in_this_case(t: Tracer, number: SymNumberVariable) -> Any:
    refusal = DataDependent(
        f"Python needs this {number.cls.__name__} now, but it depends on the data in a tensor."
    )
    if not has_few_values(number):
        raise refusal
    if number.cls is bool:
        answer = decide(t, number)
        if isinstance(answer, bool):
            return answer
        raise NeedsCase(answer, refusal)
    if number.cases is None:
        low, high = shapes.of(t).bounds(number.symbolic)
        return one_of(t, number, int(low), int(high), refusal)
    if number.cases.test not in t.paths.facts:
        raise NeedsCase(number.cases.test, refusal)
    return folding.scalar(t, number.cases.given(t.paths.facts[number.cases.test]))


def one_of(t: Tracer, number: SymNumberVariable, low: int, high: int, refusal: Exception) -> int:
    """The value of a run-time int from `low` to `high` on this path, by a binary search that splits cases.

    A value out of bounds counts as the nearer bound.
    """
    while low < high:
        middle = (low + high) // 2
        below = operators.decide(t, apply(t, operator.le, number, ConstantVariable(middle)))
        if not isinstance(below, bool):
            raise NeedsCase(number, refusal, comparison=(operator.le, middle))
        low, high = (low, middle) if below else (middle + 1, high)
    return low


def which_of(t: Tracer, value: Variable, constants: Sequence[Any], refusal: Exception) -> int | None:
    """The index of a run-time int or string among the sorted `constants` on this path, or None.

    It is a binary search, in which each undecided comparison splits tracing into cases.
    """

    def holds(function: Callable[[Any, Any], Any], constant: Any) -> bool:
        test = t.paths.comparisons.get((value, function, constant))
        known = t.paths.facts.get(test) if test else None
        if known is None and isinstance(value, SymNumberVariable):
            answer = operators.decide(t, apply(t, function, value, ConstantVariable(constant)))
            known = answer if isinstance(answer, bool) else None
        if known is None:
            raise NeedsCase(value, refusal, comparison=(function, constant))
        return known

    place = bisect.bisect_left(
        constants, True, hi=max(len(constants) - 1, 0), key=functools.partial(holds, operator.le)
    )
    return place if constants and holds(operator.eq, constants[place]) else None


def decide(t: Tracer, number: SymNumberVariable) -> bool | SymNumberVariable:
    truth = number if number.cls is bool else apply(t, operator.ne, number, ConstantVariable(0))
    if not isinstance(truth, SymNumberVariable):
        return bool(folding.scalar(t, truth))
    if is_left_to_graph(t, truth) and truth not in t.paths.facts:
        if not shapes.of(t).assumptions.leave_open(truth.expression):
            return bool(truth.symbolic)
        return truth if truth.hint is None else SymNumberVariable(bool, None, truth.symbolic)
    if truth.hint is not None:
        return bool(specialize(t, truth))
    if truth in t.paths.facts:
        return t.paths.facts[truth]
    if number.cases is not None and number.cases.test in t.paths.facts:
        return operators.decide(t, number.cases.given(t.paths.facts[number.cases.test]))
    if truth.symbolic is not None:
        known = _torch.static_value(truth.symbolic.node.shape_env, truth.symbolic.node.expr)
        if known is not None:
            return bool(known)
    return truth


def _algebra(t: Tracer, function: Any, operands: tuple[Any, ...]) -> Any:
    """`function(*operands)` as a SymInt or SymBool, or None where sympy would not give Python's exact result.

    When exporting, it may also be a SymFloat.
    """
    values: list[Any] = [
        part.symbolic if isinstance(part, SymNumberVariable) else part.value for part in operands
    ]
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
            number, divisor = values
            if divisor > 0:
                return function(number, divisor)
            # torch's simplifications hold only for a positive divisor.
            return -number // -divisor if function is operator.floordiv else -(-number % -divisor)
    # The rest of `math` would fix a symbol by asking for its float.
    is_known = (
        function.__module__ != "math" or function in size_nodes.TRACEABLE or function in _NO_CHANGE_TO_AN_INT
    )
    if (
        t.options.exporting
        and is_known
        and not (function is round and len(values) > 1)  # A SymInt ignores the digits.
        and not (function in _DIVISIONS and float in kinds)  # sympy takes the result for a whole number.
        and bool not in kinds
        and all(getattr(part, "hint", 0) is not None for part in operands)
    ):
        # An exported program has no guard function to compute in, so here torch's float algebra is used.
        try:
            result = size_nodes.TRACEABLE.get(function, function)(*map(_sealed, values))
        except (TypeError, ArithmeticError, ValueError):
            return None
        if isinstance(result, torch.SymFloat) and not result.node.expr.free_symbols:
            return None  # sympy's zero has no sign.
        return result if isinstance(result, torch.SymInt | torch.SymFloat | torch.SymBool) else None
    return None


def _sealed(value: Any) -> Any:
    """Divide a SymFloat sum or product by 1.0, so that sympy cannot regroup it and change its rounding.

    sympy leaves a division alone. Any other value is returned as it is.
    """
    is_open = isinstance(value, torch.SymFloat) and (value.node.expr.is_Add or value.node.expr.is_Mul)
    return value / 1.0 if is_open else value


def apply(t: Tracer, function: Callable[..., Any], *operands: Variable) -> Variable:
    """Trace `function(*operands)`, for a pure function of numbers, keeping the result symbolic if it can."""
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
    if any(part.hint is None or t.options.branch_on_sizes for part in symbols):
        return _at_run_time(t, function, parts)
    values = [part.hint if isinstance(part, SymNumberVariable) else part.value for part in parts]
    if id(function) in result_sizes.SIZES:
        t.check_size(result_sizes.size_of_result(function, values))
    try:
        hint = function(*values)
    except Exception:
        hint = None
    if not symbols or type(hint) not in (int, float, bool):
        return folding.fold(t, function, [ConstantVariable(folding.scalar(t, part)) for part in parts], {})
    number = SymNumberVariable(type(hint), hint, recipe=(function, parts))
    source = size_nodes.source_of(t, number)
    if number.cls is float:  # An optimizer works out the same for each parameter, and needs it only once.
        key = function, *[part.source if part in symbols else (part.cls, repr(part.value)) for part in parts]
        number.source = t.heap.floats.setdefault(key, source) if None not in key else source
        if number.source is not source:
            return number
    t.guards.add(source, TYPE, number.cls)  # Evaluating it also fails the guard on a division by zero.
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
    if function is operator.pow and _may_be_complex(*parts):
        is_real = apply(t, operator.not_, apply(t, operator.lt, parts[0], ConstantVariable(0)))
        size_nodes.require(t, size_nodes.node_of(t, is_real), "The base of a fractional power is negative")
    number = computed(t, size_nodes.follow_recipe(t, SymNumberVariable(cls, recipe=(function, parts))), cls)
    number.recipe = function, parts
    return number


def _may_be_complex(base: Variable, exponent: Variable) -> bool:
    is_whole = exponent.cls is not float or (
        isinstance(exponent, ConstantVariable) and exponent.value.is_integer()
    )
    return not is_whole and not (isinstance(base, ConstantVariable) and base.value >= 0)
