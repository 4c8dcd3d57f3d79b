"""Checking that a trace holds for its declared Dims, and suggesting the smallest fix to them if not."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from .. import _torch
from ..errors import ConstraintViolation
from ..locations import Location
from . import shape_specs, shapes
from .counterexamples import FAR, Range, counterexample
from .dims import Dim, Hint
from .shapes import Shapes

if TYPE_CHECKING:
    from ..tracer import Tracer

_LONGEST_PERIOD = 1024


class Repair:
    """Finds Dims under which the guards always hold, by narrowing ranges and deriving symbols from others."""

    def __init__(self, ranges: dict[Any, Range]) -> None:
        self.ranges = ranges
        self.all_ranges = dict(ranges)
        self.solved: dict[Any, Any] = {}

    def holds(self, fact: Any, **changed: Range) -> bool:
        """Whether `fact` is true at sample sizes from the ranges. `changed` overrides ranges by symbol name.

        ShapeEnv has already failed to prove the fact. A wrong yes is still caught by a guard or an assertion.
        """
        ranges = {symbol: changed.get(symbol.name, self.ranges[symbol]) for symbol in fact.free_symbols}
        return counterexample(fact, ranges) is None

    def satisfy(self, fact: Any) -> bool:
        """Narrow the ranges until `fact` holds. Returns whether anything had to change."""
        changed = False
        # It held for the example, even where sympy's arithmetic on floats denies that.
        while (fact := fact.xreplace(self.solved)).free_symbols and not self.holds(fact):
            changed, symbols = True, sorted(fact.free_symbols, key=list(self.ranges).index, reverse=True)
            if not any(
                fix(fact, symbol) for fix in (self._tie, self._stride, self._narrow) for symbol in symbols
            ):
                if len(symbols) == 1 or not self._narrow_all(fact, symbols):
                    self._replace(symbols[0], self.ranges[symbols[0]].example)
        return changed

    def _replace(self, symbol: Any, expression: Any) -> None:
        import sympy

        step = {symbol: sympy.sympify(expression)}
        self.solved = {known: value.xreplace(step) for known, value in self.solved.items()} | step
        del self.ranges[symbol]

    def _tie(self, fact: Any, symbol: Any) -> bool:
        """Satisfy a fact by deriving one Dim from another, as in `j = 2*k + 1`."""
        import sympy

        if (
            not isinstance(fact, sympy.Eq)
            or len(fact.free_symbols) != 2
            or not (fact.lhs - fact.rhs).is_polynomial()
        ):
            return False
        (other,) = fact.free_symbols - {symbol}
        for solution in sympy.solve(fact, symbol):
            offset, scale = solution.subs(other, 0), solution.diff(other)
            if offset.is_Integer and scale.is_Integer and scale >= 1:
                self._inherit_bounds(self.ranges[other], self.ranges[symbol], int(scale), int(offset))
                self._replace(symbol, solution)
                return True
        return False

    def _inherit_bounds(self, root: Range, derived: Range, scale: int, offset: int) -> None:
        root.low = max(root.low, -((offset - derived.low) // scale))
        if derived.high is not None:
            root.high = min(root.high or derived.high * FAR, (derived.high - offset) // scale)

    def _stride(self, fact: Any, symbol: Any) -> bool:
        """Satisfy a fact by making a Dim a multiple, as in `n = 4*_n`."""
        import sympy

        if (fact.lhs - fact.rhs).is_polynomial() if fact.is_Relational else False:
            return False
        old = self.ranges[symbol]
        numbers = {abs(int(n)) for n in fact.atoms(sympy.Integer)} - {0}
        limit = math.lcm(*numbers) if numbers else 1
        for period in (n for n in range(2, min(limit, _LONGEST_PERIOD) + 1) if limit % n == 0):
            quotient, offset = divmod(old.example, period)
            root = sympy.Symbol(f"{symbol.name}_", integer=True)
            self.ranges[root] = self.all_ranges[root] = Range(f"_{old.name}", quotient, 0, None)
            self._inherit_bounds(self.ranges[root], old, period, offset)
            if self.holds(fact.xreplace({symbol: period * root + offset})):
                self._replace(symbol, period * root + offset)
                return True
            del self.ranges[root], self.all_ranges[root]
        return False

    def _narrow(self, fact: Any, symbol: Any) -> bool:
        """Satisfy a fact by narrowing one Dim, as in `Dim("batch", max=16)`.

        Keeps the widest range around the example that works with the other symbols left alone.
        """
        full = self.ranges[symbol]

        def works(low: int, high: int | None) -> bool:
            return self.holds(fact, **{symbol.name: attrs.evolve(full, low=low, high=high)})

        if not works(full.example, full.example):
            return False
        low = _bisect(full.example, full.low, lambda n: works(n, full.example))
        high = (
            full.high
            if works(low, full.high)
            else _bisect(full.example, full.high or 2**62, lambda n: works(low, n))
        )
        if low == high:
            self._replace(symbol, low)
        full.low, full.high = low, high
        return True

    def _narrow_all(self, fact: Any, symbols: list[Any]) -> bool:
        """Satisfy a fact by narrowing all its symbols, where narrowing any one is not enough.

        Starts from the example's sizes, and widens each range in turn as far as the fact allows.
        """
        import sympy

        wide = {symbol: attrs.evolve(self.ranges[symbol]) for symbol in symbols}
        if not self.holds(fact.xreplace({symbol: sympy.Integer(wide[symbol].example) for symbol in symbols})):
            return False
        for symbol in symbols:
            self.ranges[symbol].low = self.ranges[symbol].high = wide[symbol].example
        for symbol in symbols:
            self.ranges[symbol].low, self.ranges[symbol].high = wide[symbol].low, wide[symbol].high
            self._narrow(fact.xreplace(self.solved), symbol)
        return True

    def entry(self, symbol: Any) -> Dim | int:
        """The Dim or fixed size to suggest in place of the declared Dim of `symbol`."""
        value = self.solved.get(symbol, symbol)
        if not value.free_symbols:
            return int(value)
        (root,) = value.free_symbols
        bounds, offset = self.ranges[root], int(value.subs(root, 0))
        declared = bounds.original._min if bounds.original else None
        low = bounds.low if bounds.low > max(declared or 0, 1) else declared
        return Dim(bounds.name, min=low, max=bounds.high) * int(value.diff(root)) + offset


def _bisect(good: int, limit: int, works: Callable[[int], bool]) -> int:
    """The number nearest to `limit` that works, given that `good` does."""
    while good != limit:
        middle = (good + limit + (limit > good)) // 2
        good, limit = (middle, limit) if works(middle) else (good, middle + (1 if limit < good else -1))
    return good


def enforce(
    t: Tracer, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], spec: Any, *, strict: bool
) -> None:
    """Raise `ConstraintViolation` unless the trace holds for all declared sizes.

    Unless `strict`, sizes 0 and 1 may need their own captures. A declaration can be broken in three ways: a
    guard narrows a Dim's range, a Dim had to be traced as a constant, or a `Dim.DYNAMIC` became one.
    """
    if not t.options.policy.declared:
        return
    walk, state = functools.partial(shape_specs.walk, fn, args, kwargs, spec), shapes.of(t)
    examples = _examples(walk)
    symbols = {name: _torch.own_expression(symbolic) for name, symbolic in state.named.items()}
    fixes, culprit = _narrowed(state, _promised(state, symbols, examples, strict))
    if strict:
        fixes |= {
            name: size
            for name, (dim, size) in examples.items()
            if (name in t.options.policy.fixed_dims or size == 0)
            and (dim._max is None or dim._min != dim._max)
        }
    stuck = [
        axis
        for axis in state.axes
        if axis.dim is Hint.DYNAMIC
        and (strict or (axis.size > 1 and axis.source.form is shapes.SIZE))
        and state.is_fixed(axis.expression)
    ]
    if fixes or stuck:
        raise _violation(t, walk, fixes, stuck, culprit, symbols)


def _examples(walk: Callable[[shape_specs.Visitor], Any]) -> dict[str, tuple[Dim, int]]:
    """Each declared root Dim by its name, with its value in this call."""
    examples = {}

    def note(path: str, tensor: Any, axis: int, entry: Any) -> None:
        if isinstance(entry, Dim):
            examples[entry._name] = entry.root, (tensor.shape[axis] - entry._offset) // entry._scale

    walk(note)
    return examples


def _promised(
    state: Shapes, symbols: dict[str, Any], examples: dict[str, tuple[Dim, int]], strict: bool
) -> dict[Any, Range]:
    """The range over which the capture must hold, for the symbol of each declared Dim.

    It starts at 2 where sizes 0 and 1 may have captures of their own.
    """
    ranges = {}
    for name, symbol in symbols.items():
        dim, example = examples[name]
        if strict or example > 1:
            floor = (
                2
                if example > 1 and ((dim._lenient and state.t.options.excuses_torchs_dims) or not strict)
                else min(example, 1, state.declared_floor[symbol])
            )
            ranges[symbol] = Range(
                name, example, max(int(state.declared_floor[symbol]), floor), dim._max, dim
            )
    return ranges


def _narrowed(
    state: Shapes, promised: dict[Any, Range]
) -> tuple[dict[str, Any], tuple[Any, Location | None] | None]:
    """Replacement Dims, by name, under which every guard holds; and the first guard that needed a change."""
    repair, culprit = Repair({symbol: attrs.evolve(bounds) for symbol, bounds in promised.items()}), None
    for guard, location in zip(state.env.guards, state.guard_locations):
        if guard.expr.free_symbols <= promised.keys() and repair.satisfy(guard.expr):
            culprit = culprit or (guard.expr, location)
    if culprit is None:
        return {}, None
    for symbol, bounds in repair.ranges.items():
        if symbol in promised and bounds.low == promised[symbol].low:
            bounds.low = 0  # It was only raised for the trial.
    entries = {symbol: repair.entry(symbol) for symbol in promised}
    return {
        promised[symbol].name: entry
        for symbol, entry in entries.items()
        if entry != promised[symbol].original
    }, culprit


def _violation(
    t: Tracer, walk: Any, fixes: dict[str, Any], stuck: list[Any], culprit: Any, symbols: dict[str, Any]
) -> ConstraintViolation:
    import sympy

    tensors = {row.source: real for row, real in t.guards.tensors}
    fixed = {
        (id(tensors[axis.source.base]), axis.source.key) if axis.source.base in tensors else str(axis.source)
        for axis in stuck
    }

    def rewrite(path: str, tensor: Any, axis: int, entry: Any) -> Any:
        if isinstance(entry, Dim) and entry._name in fixes:
            return fixes[entry._name] * entry._scale + entry._offset
        return Dim.STATIC if fixed & {(id(tensor), axis), path} else entry

    roots = {entry.root for entry in fixes.values() if isinstance(entry, Dim) and entry._name not in symbols}
    lines = [f"{root.name} = {root!r}" for root in sorted(roots, key=repr)]
    lines += [
        f"{name} = {entry.name if isinstance(entry, Dim) and entry._name != name else repr(entry)}"
        for name, entry in sorted(fixes.items(), key=lambda fix: getattr(fix[1], "_name", None) != fix[0])
    ]
    lines += [f"Dim.STATIC for {axis.source}, which must be {axis.size}" for axis in stuck]
    if culprit is None and stuck and t.shapes is not None:
        pairs = zip(t.shapes.env.guards, t.shapes.guard_locations)
        culprit = next(
            ((guard.expr, place) for guard, place in pairs if stuck[0].expression in guard.expr.free_symbols),
            None,
        )
        symbols = {**symbols, str(stuck[0].source): stuck[0].expression}
    reason = "The program behaves differently at sizes 0 and 1, so one graph cannot cover the declared range."
    if culprit is not None:
        named = culprit[0].xreplace(
            {symbol: sympy.Symbol(name, integer=True) for name, symbol in symbols.items()}
        )
        needs = _torch.PythonPrinter().doprint(named)
        reason = f"The program needs `{needs}`, which the declared Dims do not promise."
    error = ConstraintViolation(
        reason, "\n  ".join(["Suggested fix, also in `error.dynamic_shapes`:", *lines]), walk(rewrite)
    )
    error.location = culprit and culprit[1]
    return error
