"""Python's functions of numbers, in terms of the few that `torch.export.save` can write."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

_OPERATORS = "eq ne le ge lt gt neg mul add sub floordiv mod pow truediv and_ or_ lshift rshift"
SAVED = {
    *[getattr(operator, name) for name in _OPERATORS.split()],
    *[getattr(torch, f"sym_{name}") for name in "int float max min not sqrt".split()],
    math.trunc,
}


def _on_tensors(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda *numbers: function(*[torch.scalar_tensor(n, dtype=torch.float64) for n in numbers]).item()


def _to_int(name: str, from_positive: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The algebra can follow `from_positive`, and so keeps what it knows of a size."""
    general = _on_tensors(lambda number: getattr(torch, name)(number).long())
    return lambda number: from_positive(number) if statically_known_true(number >= 0) else general(number)


def _ceil(number: Any) -> Any:
    whole = math.trunc(number)
    return whole + 1 - math.trunc(1 - (number - whole))


def _round(number: Any) -> Any:
    """A half goes to the even neighbour."""
    nearest = math.trunc(number + 0.5)
    return nearest - nearest % 2 * math.trunc(nearest - number + 0.5)


SPELLED: dict[str, Callable[..., Any]] = {
    **{
        name: _on_tensors(getattr(torch, name))
        for name in "exp log log2 log10 log1p sin cos tan tanh pow isnan isinf isfinite".split()
    },
    "fabs": _on_tensors(torch.abs),
    "abs": lambda n: torch.sym_max(n, -n) if isinstance(n, torch.SymInt) else _on_tensors(torch.abs)(n),
    "floor": _to_int("floor", math.trunc),
    "ceil": _to_int("ceil", _ceil),
    "round": _to_int("round", _round),
}
