"""Splitting a random operation into an eager draw of random numbers and compilable arithmetic on them.

The draw is made before the compiled code, by the kernel that plain Python uses. So a seed gives the same
numbers in every tier, and compiled code is a function of its inputs, which can be checked and run again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch

from .. import _torch
from ..ir.graph import Node
from ..ir.metadata import TensorMeta, contiguous_strides, general_hint_of, strides_in_order


@attrs.frozen
class Draw:
    """A random operation split in two: `make(meta, shape, order)` draws a tensor like `meta` eagerly.

    `use` is the function and arguments that replace the node, with `...` in place of the drawn tensor.
    """

    meta: TensorMeta
    make: Callable[..., torch.Tensor]
    use: tuple[Any, ...]


def order_of(meta: TensorMeta) -> list[int] | None:
    """A tensor's axes by falling stride, the order in which random kernels fill it. None if unknown."""
    strides: list[Any] = list(map(general_hint_of, meta.strides))
    if meta.path_dependent or None in strides or 0 in strides:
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


def attention(
    query: Any, key: Any, value: Any, bias: Any, is_causal: bool, scale: Any, kept: Any, rate: float
) -> Any:
    if bias is not None and bias.dtype is torch.bool:
        bias = torch.zeros_like(bias, dtype=query.dtype).masked_fill(~bias, -torch.inf)
    _, weights = _torch.math_attention(query, key, value, bias, 0.0, is_causal, scale=scale)
    return masked(weights, kept, rate) @ value


@functools.cache
def _attention_draws_as_dropout() -> bool:
    """Whether CPU attention with dropout uses the math backend, which draws as plain dropout does.

    So far no fused CPU kernel has dropout.
    """
    with _torch.without_dispatch_modes():
        example = torch.ones(1, 1, 2, 8, device="cpu", dtype=torch.float32)
        choice = _torch.choose_attention(example, example, example, dropout_p=0.5)
    return bool(choice == torch.nn.attention.SDPBackend.MATH.value)


def of_attention(node: Node) -> Draw | None:
    names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
    meta, given = node.value, dict(zip(names, node.args)) | (node.kwargs or {})
    rate = given.get("dropout_p")
    if type(meta) is not TensorMeta or type(rate) is not float or not 0 < rate < 1 or given.get("enable_gqa"):
        return None
    is_plain = meta.device.type == "cpu" and meta.dtype.itemsize >= 4 and node.modes.are_plain
    if not is_plain or not _attention_draws_as_dropout():
        return None
    query, key, value = (given[name] for name in names[:3])
    if any(str(part.value.shape[:-2]) != str(meta.shape[:-2]) for part in (query, key, value)):
        return None
    shape = *meta.shape[:-1], key.value.shape[-2]
    kept = TensorMeta(
        shape,
        contiguous_strides(shape),
        torch.bool,
        meta.device,
        False,
        True,
        inference=meta.inference,
        symbolic=meta.symbolic or key.value.symbolic,
    )
    options = given.get("attn_mask"), given.get("is_causal", False), given.get("scale")
    return Draw(
        kept, functools.partial(_mask, rate, meta.dtype), (attention, query, key, value, *options, ..., rate)
    )


def of_factory(method: str, node: Node) -> Draw | None:
    """The `Draw` for a factory such as `rand`, which fills a new tensor as the in-place `method` does."""
    if type(node.value) is not TensorMeta or node.writes or node.value.requires_grad:
        return None
    return Draw(node.value, functools.partial(_filled, method), (torch.clone, ...))
