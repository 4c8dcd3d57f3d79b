"""Rewriting a slice or select whose symbolic index has an unknown sign, so that the graph wraps it itself.

Otherwise torch's passes settle the sign by the example, or invent sizes that a saved program cannot load.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import _torch

aten = torch.ops.aten


def is_open(index: Any) -> bool:
    return isinstance(index, torch.SymInt) and not (
        statically_known_true(index >= 0) or statically_known_true(index < 0)
    )


def _place(index: Any, size: Any) -> Any:
    is_negative = torch.sym_min(torch.sym_max(-index, 0), 1)
    return torch.sym_max(index + is_negative * size, 0)


def _slice(tensor: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    if not is_open(start) and not is_open(end):
        return NotImplemented
    start, end = (_place(index, tensor.shape[dim]) if is_open(index) else index for index in (start, end))
    return aten.slice.Tensor(tensor, dim, start, end, step)


def _select(tensor: Any, dim: int, index: Any) -> Any:
    if not is_open(index):
        return NotImplemented
    _torch.assert_scalar.default(index + tensor.shape[dim] >= 0, "An index is out of range.")
    return aten.select.int(tensor, dim, _place(index, tensor.shape[dim]))


REWRITES: dict[Any, Any] = {aten.slice.Tensor: _slice, aten.select.int: _select}
