"""With `branch_on_sizes`: what a side of a branch knows about the sizes of the inputs.

The example's own sizes may be outside that, and a ShapeEnv cannot be told what they contradict. So questions
are answered here, for a witness that fits, and each answer is a guard that holds only in that side.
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
        """Assume these facts from the node with this serial on."""
        if facts != self.facts:
            self.facts = facts
            self._history.append((serial, facts))

    def go_back_to(self, serial: int) -> None:
        """Assume again what held when a node was made."""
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
        """Whether there are sizes here for which it is true, and others for which it is false."""
        return self.allow(test) and self.allow(~test)

    def allow(self, test: Any) -> bool:
        return self._witness(test) is not None

    def make_equal(self, condition: Any, first: Any, second: Any) -> bool:
        """Whether two ints or bools are equal wherever `condition` holds. If so, that becomes a guard."""
        import sympy

        one, other = sympy.sympify(first), sympy.sympify(second)
        same = sympy.Eq(one, other) if isinstance(one, sympy.Expr) else (one & other) | (~one & ~other)
        if self.allow(condition & ~same):
            return False
        _torch.add_guard(self.env, ~sympy.And(condition, *self.facts) | same)
        return True

    def answer(self, expression: Any) -> tuple[Any, Any]:
        """The value of an expression in this side, and the guard that makes it right."""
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
