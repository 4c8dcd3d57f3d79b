"""Upper bounds on a loop's rounds and on its growing tensors, for which export allocates buffers."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ...variables import BoxedVariable, ConstantVariable, SymNumberVariable, TensorVariable, Variable
from ...variables.choices import Condition
from .. import _torch
from ..ir.graph import Graph
from ..protocol import calls, folding
from ..recording import emit
from ..sizes import shapes, size_nodes

if TYPE_CHECKING:
    from ..tracer import Tracer

_STAND_IN = 2  # The size that a stand-in has on an axis of unknown size.


def rounds_left(t: Tracer, iterator: Variable) -> Any:
    """An expression for the most rounds left in a `for` loop over `iterator`, or None if unknown.

    It counts the last round, which finds no item.
    """
    if type(iterator) is not BoxedVariable or not hasattr(iterator.payload.cls, "__length_hint__"):
        return None
    count = calls.call_method(t, iterator.payload, "__length_hint__")
    return (
        _expression(count.symbolic if isinstance(count, SymNumberVariable) else folding.scalar(t, count)) + 1
    )


def rounds_under(
    t: Tracer, passed: Sequence[Condition], likes: Sequence[Any], starts: Sequence[Any], ends: Sequence[Any]
) -> Any:
    """A bound on the rounds of a loop that runs only while a rising size or int is under a limit, or None."""
    state = shapes.of(t)
    rising = {
        size: first
        for size, first, last in _carried_numbers(likes, starts, ends)
        if not state.is_bound(size) and all((case - size).is_positive for case in _cases(state, last))
    }
    for test, truth in ((condition.test, condition.truth) for condition in passed):
        fact = None if test.symbolic is None else test.expression if truth else ~test.expression
        for size, first in rising.items() if hasattr(fact, "gts") else ():
            rooms = [case + size - first for case in _cases(state, fact.gts - fact.lts)]  # type: ignore[union-attr]
            if all(map(state.is_bound, rooms)):
                return _torch.SymbolicMax(0, *rooms) + 2
    return None


def _carried_numbers(likes: Sequence[Any], starts: Sequence[Any], ends: Sequence[Any]) -> Iterator[Any]:
    """Yields three expressions for each carried size or int: entering a round, initial, and leaving it."""
    for three in zip(likes, starts, ends):
        if _is_tensor(three[0]):
            yield from zip(*[map(_expression, value.meta.shape) for value in three])
        elif three[0].cls is int:
            numbers = [x.value if isinstance(x, ConstantVariable) else x.symbolic for x in three]
            yield from [map(_expression, numbers)] * all(number is not None for number in numbers)


def note_capacities(
    t: Tracer, body: Graph, rounds: Any, likes: Sequence[Any], starts: Sequence[Any], ends: Sequence[Any]
) -> None:
    """Record on a loop's `body` its most rounds, and an upper bound for each carried size that varies.

    `likes` describe the inputs of `body`, and `starts` are their initial values. `ends` are the next values
    of the first inputs, which are the only ones that a round reads.
    """
    state, largest = shapes.of(t), dict[Any, Any]()
    body.most_rounds = emit(t, operator.pos, size_nodes.node_for(t, rounds))
    for size, first, last in _carried_numbers(likes, starts, ends):
        if not state.is_bound(size):
            largest[size] = _after(state, rounds, size, first, last)
    largest = {size: bound for size, bound in largest.items() if bound is not None}
    for node, like in zip(body.inputs, likes):
        for axis, size in enumerate(map(_expression, like.meta.shape) if _is_tensor(like) else ()):
            bounds = [case.xreplace(largest) for case in _cases(state, size) if _never_falls(case, largest)]
            if (
                not state.is_bound(size)
                and len(bounds) == len(_cases(state, size))
                and all(map(state.is_bound, bounds))
            ):
                capacity = size_nodes.node_for(t, _torch.SymbolicMax(_STAND_IN, *bounds))
                body.capacities[node, axis] = emit(t, operator.pos, capacity)


def _is_tensor(value: Variable) -> bool:
    return isinstance(value, TensorVariable)


def _expression(size: Any) -> Any:
    import sympy

    return sympy.Integer(size) if type(size) is int else size.node.expr


def _cases(state: shapes.Shapes, size: Any) -> list[Any]:
    """The expressions that `size` may equal, one for each way through the branches within a round."""
    for symbol in size.free_symbols:
        if symbol in state.joined and not state.is_bound(symbol):
            sides = [size.xreplace({symbol: _expression(side)}) for side in state.joined[symbol]]
            return list(dict.fromkeys(itertools.chain(*[_cases(state, side) for side in sides])))
    return [size]


def _after(state: shapes.Shapes, rounds: Any, size: Any, first: Any, last: Any) -> Any:
    """An upper bound on a carried `size` after `rounds` rounds, or None.

    There is one if each round adds a fixed amount to the size, or sets it to a fixed value.
    """
    levels, steps = [first], [0]
    for case in _cases(state, last):
        if state.is_bound(case):
            levels.append(case)
        elif state.is_bound(case - size):
            steps.append(case - size)
        else:
            return None
    return _torch.SymbolicMax(*levels) + rounds * _torch.SymbolicMax(*steps)


def _never_falls(size: Any, symbols: dict[Any, Any]) -> bool:
    """Whether `size` never falls as these symbols grow."""
    polynomial = size.as_poly(*moving) if (moving := size.free_symbols & symbols.keys()) else None
    return not moving or (
        polynomial is not None
        and all(part.is_nonnegative for powers, part in polynomial.terms() if any(powers))
    )
