"""Python's math functions on symbolic numbers, rewritten in operations that `torch.export.save` can write."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import _torch
from ..sizes.size_nodes import float_max, float_min

_OPERATORS = "eq ne le ge lt gt neg mul add sub floordiv mod pow truediv and_ or_ lshift rshift"
SAVED = {
    *[getattr(operator, name) for name in _OPERATORS.split()],
    *[getattr(torch, f"sym_{name}") for name in "int float max min not sqrt".split()],
    math.trunc,
}
_ON_INTS = "neg mul add sub floordiv mod pow truediv lshift rshift".split()


def operand_of(function: Any, value: Any) -> Any:
    """A bool as the int that arithmetic takes it for. torch's own conversion asks for its value."""
    is_converted = type(value) in (bool, torch.SymBool) and function.__name__ in _ON_INTS
    return torch.sym_ite(value, 1, 0) if is_converted else value


def _on_tensors(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda *numbers: function(*[torch.scalar_tensor(n, dtype=torch.float64) for n in numbers]).item()


def _checked(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap a tensor function to assert that finite inputs give a finite result, since `math` would raise."""

    def checked(*numbers: torch.Tensor) -> torch.Tensor:
        result = function(*numbers)
        is_fine = result.isfinite() | ~torch.stack(numbers).isfinite().all()
        _torch.assert_async(is_fine, f"math domain error or overflow in {function.__name__}")
        return result

    return checked


def log(number: torch.Tensor, base: torch.Tensor | None = None) -> torch.Tensor:
    return number.log() if base is None else number.log() / base.log()


def _to_int(name: str, from_positive: Callable[[Any], Any], least: float = 0) -> Callable[[Any], Any]:
    """A function that rounds a symbolic number to an int as `torch.<name>` does.

    For a number known to be at least `least` it uses `from_positive`, which stays symbolic and so keeps what
    is known of a size. Any other number goes through a tensor.
    """
    general = _on_tensors(lambda number: getattr(torch, name)(number).long())
    return lambda number: (from_positive if statically_known_true(number >= least) else general)(number)


def _ceil(number: Any) -> Any:
    """`ceil` of a positive number, using only `trunc`.

    1 - fraction truncates to 1 only if the fraction is 0, or too small to matter.
    """
    whole = math.trunc(number)
    return whole + 1 - math.trunc(1 - (number - whole))


def _round(number: Any) -> Any:
    """`round` of a non-negative number, using only `trunc`. A half goes to the even neighbour."""
    whole = math.trunc(number)
    twice = 2 * (number - whole)
    from_half, up_to_half = math.trunc(twice), math.trunc(2 - twice)
    return whole + from_half * (1 - up_to_half * (1 - whole % 2))


SPELLED: dict[str, Callable[..., Any]] = {
    **{
        name: _on_tensors(_checked(getattr(torch, name)))
        for name in "exp log2 log10 log1p sin cos tan tanh pow".split()
    },
    **{name: _on_tensors(getattr(torch, name)) for name in ("isnan", "isinf", "isfinite")},
    "log": _on_tensors(_checked(log)),
    "float_max": float_max,
    "float_min": float_min,
    "fabs": _on_tensors(torch.abs),
    "abs": lambda n: torch.sym_max(n, -n) if isinstance(n, torch.SymInt) else _on_tensors(torch.abs)(n),
    "floor": _to_int("floor", math.trunc),
    "ceil": _to_int("ceil", _ceil, least=2.0**-50),
    "round": _to_int("round", _round),
}
