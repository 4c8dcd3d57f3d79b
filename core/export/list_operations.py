"""The tensor operations that stand for a list of run-time length. Each is the target of one node."""

from __future__ import annotations

from typing import Any

import torch

from .. import _torch
from .growing_carries import taken


def data(item: torch.Tensor, axis: int | None, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The rows that a list's item is stored as: its slices along `axis`, or with None the item as one row."""
    return item[None] if axis is None else item.movedim(axis, 0)


def number(item: float, axis: None, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.scalar_tensor(item, dtype=dtype, device=device)[None]


def size(item: Any, axis: int | None, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return number(1 if axis is None else item.shape[axis], None, dtype, device)


def blank(shape: list[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def add(length: torch.Tensor, rows: torch.Tensor, buffer: torch.Tensor | None) -> None:
    if buffer is not None:
        buffer.index_copy_(0, torch.arange(rows.shape[0], device=buffer.device) + length, rows)
    length.add_(rows.shape[0])


def chosen(test: bool, if_true: torch.Tensor, if_false: torch.Tensor) -> torch.Tensor:
    count = torch.scalar_tensor(test, dtype=torch.int64)
    lengths: Any = (count * if_true.shape[0]).item(), ((1 - count) * if_false.shape[0]).item()
    return torch.cat([taken(rows, [0], [length]) for rows, length in zip((if_true, if_false), lengths)])


def require_some(rows: torch.Tensor) -> None:
    has_some = torch.scalar_tensor(rows.shape[0], dtype=torch.int64) > 0
    _torch.assert_async(has_some, "expected a non-empty list of Tensors")


def joined(rows: torch.Tensor, axis: int) -> torch.Tensor:
    return rows.movedim(0, axis).clone(memory_format=torch.contiguous_format)


def item(rows: torch.Tensor, sizes: torch.Tensor | None, index: int, axis: int) -> torch.Tensor:
    place = torch.scalar_tensor(index, dtype=torch.int64)[None]
    if sizes is None:
        return rows[place.to(rows.device)][0]
    count, end = sizes[place], sizes.cumsum(0)[place]
    places = torch.arange(count.item(), device=sizes.device) + (end - count)
    return joined(rows.index_select(0, places.to(rows.device)), axis)
