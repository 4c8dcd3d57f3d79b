"""Testing a sympy fact about sizes on many sample values, where the algebra cannot prove it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import attrs
import torch

from .. import _torch
from .dims import Dim

FAR = 2**20  # Stands for "no bound".
_POINTS = 4000


@attrs.define
class Range:
    """The bounds of one size symbol, with its name and its value in the example."""

    name: str
    example: int
    low: int
    high: int | None
    original: Dim | None = None

    def points(self, near: set[int], count: int) -> list[int]:
        top = max(FAR, 4 * max(near, default=0)) if self.high is None else self.high
        first = max(self.low, -count // 2)
        spread = [self.low, *range(first, first + count), *range(top - 2, top + 1), self.example]
        near = near | {-n for n in near}
        return sorted(
            n for n in {*spread, *[n + step for n in near for step in (-1, 0, 1)]} if self.low <= n <= top
        )


def counterexample(fact: Any, ranges: dict[Any, Range]) -> dict[Any, int] | None:
    """Values of its symbols for which `fact` is false, if any is found."""
    import sympy

    symbols = sorted(fact.free_symbols, key=str)
    if not symbols:
        return None if fact else {}
    test, near = _as_function(fact, symbols), {abs(int(n)) for n in fact.atoms(sympy.Integer)}
    if len(near) < 8:
        near |= {n // m for n in near for m in near if m} | {n * m for n in near for m in near}
    count = max(4, min(300, int(_POINTS ** (1 / len(symbols)))))
    points = itertools.product(*[ranges[symbol].points(near, count) for symbol in symbols])
    found = next((point for point in itertools.islice(points, 50 * _POINTS) if not test(*point)), None)
    return None if found is None else dict(zip(symbols, found))


def _as_function(fact: Any, symbols: list[Any]) -> Callable[..., bool]:
    test = eval(
        f"lambda {', '.join(map(str, symbols))}: {_torch.PythonPrinter().doprint(fact)}",
        {"math": math, "torch": torch},
    )

    def safely(*values: int) -> bool:
        try:
            return bool(test(*values))
        except ArithmeticError:
            return False

    return safely
