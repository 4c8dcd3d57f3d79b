"""Giving a backward pass each tensor in the layout that the call had.

Code is traced and compiled for one layout, and a kernel would misread another. Yet `module.to`, any other
assignment to `.data`, or a saved-tensor hook can change it before the pass, and no version counts that.
"""

from __future__ import annotations

from typing import TypeAlias

import torch

Layout: TypeAlias = tuple[torch.dtype, torch.device, torch.Size, tuple[int, ...]]


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def with_layout(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """`tensor`, or a copy if only its strides differ from `layout`. Any other difference raises."""
    if (now := layout_of(tensor)) == layout:
        return tensor
    if change := next((f"from {old} to {new}" for old, new in zip(layout[:3], now) if old != new), None):
        raise RuntimeError(
            f"A tensor that the backward pass needs has changed {change} since the call, through `.data` "
            "or a saved-tensor hook. Convert it after the pass."
        )
    strides = layout[3]
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]  # A stride of 0 repeats one.
    return tensor.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(tensor.shape)
