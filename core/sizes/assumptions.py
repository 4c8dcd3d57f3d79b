"""With `branch_on_sizes`: what a side of a branch knows about the sizes of the inputs.

The example's own sizes may not take that side, and a ShapeEnv cannot assume facts that they contradict. So
tests of sizes are answered here, for a witness: other sizes that do take the side. Each answer becomes a
guard that applies only in that side.
"""

from __future__ import annotations

import bisect
import operator
from typing import Any

import attrs

from .. import _torch
from .counterexamples import FAR, Range, counterexample


@attrs.define(eq=False)
class Assumptions:
    env: Any
    facts: tuple[Any, ...] = ()
    _history: list[tuple[int, tuple[Any, ...]]] = attrs.Factory(lambda: [(-1, ())])
    _found: dict[Any, dict[Any, int] | None] = attrs.Factory(dict)

    def change(self, facts: tuple[Any, ...], serial: int) -> None:
        """Assume `facts` about sizes, starting at the node with this serial."""
        if facts != self.facts:
            self.facts = facts
            self._history.append((serial, facts))

    def go_back_to(self, serial: int) -> None:
        """Restore the facts that were assumed when the node with this serial was made."""
        place = bisect.bisect_right(self._history, serial, key=operator.itemgetter(0))
        self.facts = self._history[place - 1][1]

    def is_backed(self, expression: Any) -> bool:
        return bool(expression.free_symbols <= self.env.backed_var_to_val.keys())

    def bear_on(self, expression: Any) -> bool:
        symbols = expression.free_symbols
        return self.is_backed(expression) and any(
            symbols & self._now(fact).free_symbols for fact in self.facts
        )

    def leave_open(self, test: Any) -> bool:
        """Whether the assumed facts allow both sizes that make `test` true and sizes that make it false."""
        return self.allow(test) and self.allow(~test)

    def allow(self, test: Any) -> bool:
        return self._witness(test) is not None

    def make_equal(self, condition: Any, first: Any, second: Any) -> bool:
        """Whether two symbolic ints or bools are equal wherever `condition` holds. If so, guards on that."""
        import sympy

        one, other = sympy.sympify(first), sympy.sympify(second)
        same = sympy.Eq(one, other) if isinstance(one, sympy.Expr) else (one & other) | (~one & ~other)
        if self.allow(condition & ~same):
            return False
        _torch.add_guard(self.env, ~sympy.And(condition, *self.facts) | same)
        return True

    def answer(self, expression: Any) -> tuple[Any, Any]:
        """The value of a size expression in the current side of the branch, and the guard that ensures it."""
        import sympy

        example = self.env.backed_var_to_val
        premise = sympy.And(*map(self._now, self.facts))
        witness = {} if premise.xreplace(example) is sympy.true else self._witness(sympy.true) or {}
        value = expression.xreplace(example | {symbol: sympy.Integer(n) for symbol, n in witness.items()})
        if value is sympy.true or value is sympy.false:
            return value, ~premise | (expression if value else ~expression)
        return value, ~premise | sympy.Eq(expression, value)

    def _now(self, fact: Any) -> Any:
        return self.env.replace(fact)

    def _witness(self, test: Any) -> dict[Any, int] | None:
        import sympy

        wanted = sympy.And(*map(self._now, (test, *self.facts)))
        guards = [self._now(guard.expr) for guard in self.env.guards if guard.expr.is_Relational]
        wanted = sympy.And(wanted, *[guard for guard in guards if guard.free_symbols <= wanted.free_symbols])
        if wanted not in self._found:
            self._found[wanted] = counterexample(~wanted, {s: self._range(s) for s in wanted.free_symbols})
        return self._found[wanted]

    def _range(self, symbol: Any) -> Range:
        bounds, example = self.env.var_to_range[symbol], int(self.env.backed_var_to_val[symbol])
        low = int(bounds.lower) if bounds.lower.is_Integer else -FAR
        return Range(symbol.name, example, low, int(bounds.upper) if bounds.upper.is_Integer else None)
