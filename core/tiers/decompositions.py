"""Faster decompositions of the operators for which Inductor's CPU kernels are slower than torch's own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .. import _torch

# tanh(x) / x - 1 as a polynomial in x², from the highest power. It is a minimax fit below the limit.
_TANH_TERMS = -0.00571703656, 0.020650579, -0.0537434953, 0.133314912, -0.333332839
_TANH_LIMIT = 0.625


def _tanh(x: torch.Tensor) -> Any:
    """A faster `tanh`, within two units in the last place. It is 1 where the true value rounds to 1."""
    if x.dtype is not torch.float32 or x.device.type != "cpu":
        return NotImplemented
    size, square = x.abs(), x * x
    series = square * _TANH_TERMS[0]
    for term in _TANH_TERMS[1:]:
        series = (series + term) * square
    large = 1 - 2 / ((size + size).exp() + 1)
    size = torch.where(size < _TANH_LIMIT, size + size * series, large)
    return torch.where(x == 0, x, torch.where(x < 0, -size, size))


def _is_all_true(x: torch.Tensor) -> Any:
    """Decompose `aten._is_all_true`, which `torch.distributions` calls and Inductor would not fuse."""
    return x.all()


# By the name of an ATen operator. A form gives NotImplemented where Inductor's own is to be used.
FASTER: Mapping[str, Callable[..., Any]] = {"tanh": _tanh, "_is_all_true": _is_all_true}


@contextlib.contextmanager
def in_force(forms: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Patch the decompositions `forms` into Inductor's global table for the length of the block.

    Passing a table to Inductor as an argument would keep its code from being pickled.
    """
    from unittest import mock

    table = {getattr(torch.ops.aten, name).default: form for name, form in forms.items()}
    table = {op: functools.partial(_first, form, _torch.decompositions.get(op)) for op, form in table.items()}
    with mock.patch.dict(_torch.decompositions, table):
        yield


def _first(ours: Callable[..., Any], theirs: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    result = ours(*args, **kwargs)
    return theirs(*args, **kwargs) if result is NotImplemented and theirs else result
