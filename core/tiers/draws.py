"""Random operations as a draw and arithmetic on it.

The draw is made before the compiled code, by the kernel that plain Python uses. So a seed gives the same
numbers in every tier, and compiled code is a function of its inputs, which can be checked and run again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch

from ..ir.graph import Node
from ..ir.metadata import TensorMeta, general_hint_of, strides_in_order


@attrs.frozen
class Draw:
    """`make(meta, shape, order)` gives a tensor like `meta`. `use` is the call that stands for the node.

    In it, the place of the drawn tensor is taken by `...`.
    """

    meta: TensorMeta
    make: Callable[..., torch.Tensor]
    use: tuple[Any, ...]


def order_of(meta: TensorMeta) -> list[int] | None:
    """Its axes as they lie in memory, which is the order of the draws. None if that is unknown."""
    strides: list[Any] = list(map(general_hint_of, meta.strides))
    if meta.vague or None in strides or 0 in strides:
        return None
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _empty(meta: TensorMeta, shape: Any, order: list[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides_in_order(shape, order), dtype=dtype, device=meta.device)


def _mask(rate: float, dtype: torch.dtype, meta: TensorMeta, shape: Any, order: list[int]) -> torch.Tensor:
    if meta.device.type == "cpu":
        return _empty(meta, shape, order, torch.bool).bernoulli_(1 - rate)
    return torch.native_dropout(_empty(meta, shape, order, dtype), rate, True)[1]


def _filled(method: str, meta: TensorMeta, shape: Any, order: list[int]) -> torch.Tensor:
    return getattr(_empty(meta, shape, order, meta.dtype), method)()  # type: ignore[no-any-return]


def masked(tensor: torch.Tensor, mask: torch.Tensor, rate: float) -> torch.Tensor:
    return tensor * (mask.to(tensor.dtype) / (1 - rate))


def of_dropout(node: Node) -> Draw | None:
    meta, given = node.value, dict(zip(("input", "p", "train"), node.args)) | (node.kwargs or {})
    rate = given.get("p", 0.5)
    if given.get("train", given.get("training", True)) is not True:
        return None
    if type(meta) is not TensorMeta or node.writes or type(rate) is not float or not 0 < rate < 1:
        return None
    mask = attrs.evolve(meta, dtype=torch.bool, requires_grad=False, is_leaf=True)
    return Draw(mask, functools.partial(_mask, rate, meta.dtype), (masked, given["input"], ..., rate))


def of_factory(method: str, node: Node) -> Draw | None:
    """For one that fills a new tensor as `method` does."""
    if type(node.value) is not TensorMeta or node.writes or node.value.requires_grad:
        return None
    return Draw(node.value, functools.partial(_filled, method), (torch.clone, ...))
