"""Rewriting operations on a float that varies, such as a learning rate, so that it causes no recompiling.

A compiler takes a float as a constant, and an `alpha` or `value` only as a number. So the float becomes a 0-d
input tensor, and the operation is rewritten with operators that take one.

Each `spell_` function gets a node, and gives the call to make in its place, or None if it knows of none.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from ..ir.graph import Node
from ..ir.metadata import TensorMeta

Call: TypeAlias = tuple[Any, ...]  # A function and its arguments.
_HALVES = torch.float16, torch.bfloat16
_FOREACH: Any = {name: getattr(torch, f"_foreach_{name}") for name in ("add", "add_", "mul", "div")}


def is_float(arg: Any) -> bool:
    return type(arg) is Node and arg.value is float


def _items(arg: Any) -> Sequence[Any]:
    return arg if type(arg) in (tuple, list) else [arg]


def _metas(operands: Sequence[Any]) -> list[Any]:
    return [getattr(part, "value", None) for operand in operands for part in _items(operand)]


def _can_spell(operands: Sequence[Any], scalar: Any) -> bool:
    """Whether a 0-d tensor can stand for the float: it must be promoted, and rounded, as the number is."""
    metas = _metas(operands)
    is_scalar = all(
        type(part) in (int, float)
        or is_float(part)
        or (type(getattr(part, "value", None)) is TensorMeta and not part.value.requires_grad)
        for part in _items(scalar)
    )
    return is_scalar and all(
        type(meta) is TensorMeta
        and meta.dtype is metas[0].dtype
        and (meta.dtype in (torch.float32, torch.float64) or (meta.dtype in _HALVES and meta.shape))
        for meta in metas
    )


def _rounds_again(node: Node) -> bool:
    """Whether a rewritten node would give float32 for half-precision operands.

    The rewrite computes its product in float32, and only an in-place operation rounds that back.
    """
    return not node.writes and any(getattr(meta, "dtype", None) in _HALVES for meta in _metas(node.args[:1]))


def spell_last(node: Node) -> Call | None:
    """Rewrite a call to take its float as a tensor, where that is the last argument or the first of two."""
    args = [*node.args, *(node.kwargs or {}).values()]
    if not node.args:
        return None
    if len(args) == 2 and is_float(args[0]) and _can_spell(args[1:], args[0]):
        return with_first, node.target, args[1], args[0]
    fits = len(args) > 1 and {*(node.kwargs or ())} <= {"other", "weight", "scalar", "scalars"}
    return (with_last, node.target, *args) if fits and _can_spell(args[:-1], args[-1]) else None


def spell_sum(node: Node) -> Call | None:
    """Rewrite an `add` or `sub` to take its float as a tensor, and to multiply by `alpha` explicitly.

    A constant `alpha` is rewritten too: some releases of Inductor lose it beside a matrix product.
    """
    if [*(node.kwargs or ())] != ["alpha"]:
        return spell_last(node)
    alpha = (node.kwargs or {})["alpha"]
    fits = len(node.args) == 2 and _can_spell(node.args, alpha) and not _rounds_again(node)
    return (add_scaled, node.target, *node.args, alpha) if fits else None


def spell_product(node: Node) -> Call | None:
    """Rewrite `addcmul` or `addcdiv` as plain arithmetic, so that `value` can be a tensor."""
    args = [*node.args, *(node.kwargs or {}).values()]
    if len(node.args) < 3 or len(args) != 4 or _rounds_again(node) or "out" in (node.kwargs or ()):
        return None
    form = add_products if type(args[0]) in (tuple, list) else add_product
    divides = "div" in str(getattr(node.target, "__name__", node.target))
    return (form, divides, bool(node.writes), *args) if _can_spell(args[:3], args[3]) else None


def spell_clamp(node: Node) -> Call | None:
    low, high = [*node.args[1:], None, None][:2]
    bounds = {"min": low, "max": high} | (node.kwargs or {})
    fits = (
        node.args
        and len(bounds) == 2
        and all(_can_spell(node.args[:1], bound) for bound in bounds.values() if bound is not None)
    )
    return (clamp, node.target, node.args[0], *bounds.values()) if fits else None


def _call(target: Any, first: Any, *rest: Any) -> Any:
    return getattr(first, target)(*rest) if isinstance(target, str) else target(first, *rest)


def _wide(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


def _beside(tensor: Any, scalar: Any) -> Any:
    """Cast a tensor `scalar` to the precision in which kernels for `tensor` compute with a Python number."""
    if not isinstance(scalar, torch.Tensor):
        return scalar
    return scalar.to(torch.float64 if tensor.dtype is torch.float64 else torch.float32)


def _beside_each(tensors: Any, scalars: Any) -> list[Any]:
    if isinstance(scalars, tuple | list) or (isinstance(scalars, torch.Tensor) and scalars.dim()):
        return [_beside(tensor, scalar) for tensor, scalar in zip(tensors, scalars)]
    return [_beside(tensors[0], scalars)] * len(tensors)


def _beside_any(operand: Any, scalar: Any) -> Any:
    return _beside(operand, scalar) if isinstance(operand, torch.Tensor) else _beside_each(operand, scalar)


def with_first(target: Any, tensor: Any, scalar: Any) -> Any:
    return _call(target, _beside(tensor, scalar), tensor)


def with_last(target: Any, *operands: Any) -> Any:
    return _call(target, *operands[:-1], _beside_any(operands[0], operands[-1]))


def add_scaled(target: Any, tensor: Any, other: Any, alpha: Any) -> Any:
    if isinstance(tensor, torch.Tensor):
        return _call(target, tensor, _wide(other) * _beside(other, alpha))
    return target(tensor, _FOREACH["mul"]([*map(_wide, other)], _beside_each(other, alpha)))


def add_product(divides: bool, in_place: bool, tensor: Any, first: Any, second: Any, value: Any) -> Any:
    scaled = _wide(first) * _beside(first, value)
    change = scaled / second if divides else scaled * second
    return tensor.add_(change) if in_place else tensor + change


def add_products(divides: bool, in_place: bool, tensors: Any, firsts: Any, seconds: Any, values: Any) -> Any:
    scaled = _FOREACH["mul"]([*map(_wide, firsts)], _beside_each(firsts, values))
    changes = _FOREACH["div" if divides else "mul"](scaled, seconds)
    return _FOREACH["add_" if in_place else "add"](tensors, changes)


def clamp(target: Any, tensor: Any, *bounds: Any) -> Any:
    def as_bound(bound: Any) -> Any:
        return None if bound is None else torch.as_tensor(bound, dtype=tensor.dtype, device=tensor.device)

    return _call(target, tensor, *map(as_bound, bounds))


def unusual_float_test(nodes: Sequence[Node]) -> Callable[[float], bool]:
    """A predicate for the floats that these nodes' kernels treat differently from an equal 0-d tensor.

    Those are finite floats that overflow an operand's dtype, and ±0.5 if a node is a power.
    """
    users = [node for node in nodes if any(map(is_float, node.inputs))]
    metas = [part.value for node in users for part in node.inputs if type(part.value) is TensorMeta]
    limit = min(
        (torch.finfo(meta.dtype).max for meta in metas if meta.dtype.is_floating_point), default=math.inf
    )
    root = 0.5 if any(node.rules.scalar_form == "power" for node in users) else None
    return lambda number: limit < abs(number) < math.inf or abs(number) == root
