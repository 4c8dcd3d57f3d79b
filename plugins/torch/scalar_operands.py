"""Arithmetic on a float that varies, such as a learning rate, in a form that a compiler need not repeat.

A compiler takes a float as a constant, and an `alpha` or `value` only as a number. So the float becomes an
input tensor, and the operation is spelled with those that take one.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from ...core.heap import reads
from ...core.protocol import calls, collections, numbers
from ...core.sizes import formulas
from ...core.tensors.inputs import as_tensor, meta_of, tensor_of_float
from ...core.tracer import Tracer
from ...variables import ListVariable, SymNumberVariable, TensorVariable, TupleVariable, Variable
from ...variables.values import NONE
from . import fused

# Gives None if the call is to stay as it is.
Rewrite: TypeAlias = Callable[[Tracer, Sequence[Variable], dict[str, Variable]], Variable | None]
_NAME = re.compile(
    r"(?P<each>_foreach_)?(?:__[ir]?)?"
    r"(?P<stem>add|sub|mul|div|truediv|true_divide|lerp|addcmul|addcdiv|pow|lt|le|gt|ge)(?P<end>_*)"
)
_HALVES = torch.float16, torch.bfloat16
_FOREACH: Any = {name: getattr(torch, f"_foreach_{name}") for name in ("add", "add_", "mul", "div")}


def rewrite_for(function: Any, name: str) -> Rewrite | None:
    if name in fused.FORMS:
        return functools.partial(_unfused, fused.FORMS[name])
    match = _NAME.fullmatch(name)
    if match is None or (match["stem"] == "pow" and (match["each"] or name not in ("pow", "__rpow__"))):
        return None
    each, stem, in_place = bool(match["each"]), match["stem"], match["end"] == "_"

    def rewrite(t: Tracer, args: Sequence[Variable], kwargs: dict[str, Variable]) -> Variable | None:
        # torch's optimizers pass a list of tensors there, while they are compiled, which no kernel takes.
        if t.options.policy.float_operands and not (each and len(args) == 4 and _holds_tensors(t, args[3])):
            return None
        given = [*args, *kwargs.values()]
        form: tuple[Any, ...]
        is_product = stem in ("addcmul", "addcdiv") or "alpha" in kwargs
        if is_product and not in_place and args and any(_is_half(t, part) for part in _items(t, args[0])):
            return None  # The product is kept in float32, which only a write in place rounds again.
        if stem == "lerp" and len(given) == 3 and given[2].cls is float and numbers.is_unknown(t, given[2]):
            weight = calls.call_real(t, as_tensor, given[2])  # Inductor would compare the number with 0.5.
            return _on_tensors(t, (_with_all_last if each else _with_last, function), given[:2], weight, each)
        if stem in ("addcmul", "addcdiv"):
            if len(args) < 3 or len(given) != 4 or not {*kwargs} <= {"value", "scalars"}:
                return None
            operands, form = given[:3], (_add_products if each else _add_product, stem == "addcdiv", in_place)
        elif len(args) == 2 and [*kwargs] == ["alpha"]:
            operands, form = given[:2], (_add_all_scaled if each else _add_scaled, function)
        elif len(args) == (3 if stem == "lerp" else 2) and not kwargs:
            if not each and stem != "lerp" and _varies(args[0]):
                return _on_tensors(t, (_with_first, function), given[1:], given[0], each)
            if name == "pow" or not any(map(_varies, _items(t, given[-1]))):
                return None  # A constant exponent, such as 0.5, has kernels of its own.
            operands, form = given[:-1], (_with_all_last if each else _with_last, function)
        else:
            return None
        return _on_tensors(t, form, operands, given[-1], each)

    return rewrite


def _unfused(form: Any, t: Tracer, args: Sequence[Variable], kwargs: dict[str, Variable]) -> Variable | None:
    if t.options.policy.float_operands:
        return None
    calls.call(t, reads.read_fixed(t, fused.update), [reads.read_fixed(t, form), *args], kwargs)
    return NONE


def _is_half(t: Tracer, value: Variable) -> bool:
    return type(value) is TensorVariable and meta_of(t, value).dtype in _HALVES


def _holds_tensors(t: Tracer, value: Variable) -> bool:
    return type(value) is ListVariable and any(type(item) is TensorVariable for item in _items(t, value))


def _varies(value: Variable) -> bool:
    return type(value) is SymNumberVariable and type(value.hint) is float and not value.guarded


def _items(t: Tracer, value: Variable) -> Sequence[Variable]:
    return collections.items_of(t, value) if isinstance(value, ListVariable | TupleVariable) else [value]


def _on_tensors(
    t: Tracer, form: tuple[Any, ...], operands: list[Variable], scalar: Variable, each: bool
) -> Variable | None:
    """Only where a tensor with no axes is promoted as a number is."""
    scalars = _items(t, scalar)
    if not any(_varies(part) or type(part) is TensorVariable for part in scalars):
        return None
    columns = [_items(t, operand) for operand in operands]
    if any(isinstance(operand, ListVariable | TupleVariable) is not each for operand in operands):
        return None
    is_column = isinstance(scalar, ListVariable | TupleVariable)
    if len({*map(len, columns), *[len(scalars)] * is_column}) != 1 or is_column > each:
        return None
    if not all(_is_real(t, row, form[0] is _add_scaled) for row in zip(*columns)):
        return None
    shapes = [(), (len(columns[0]),)] if each and not is_column else [()]
    for part in scalars:
        if type(part) is TensorVariable:
            if (meta := meta_of(t, part)).requires_grad or meta.dtype.is_complex or meta.shape not in shapes:
                return None
        elif not _varies(part):
            return None
    tensors = [part if type(part) is TensorVariable else _tensor_of(t, part) for part in scalars]
    settings = [reads.read_fixed(t, part) for part in form[1:]]
    return calls.call_real(
        t, form[0], *settings, *operands, ListVariable(list, tensors) if is_column else tensors[0]
    )


def _is_real(t: Tracer, row: Sequence[Variable], may_mix: bool) -> bool:
    metas = [meta_of(t, part) for part in row if type(part) is TensorVariable]
    return len(metas) == len(row) and all(
        (meta.dtype is metas[0].dtype or (may_mix and all(part.shape for part in metas)))
        and meta.layout is torch.strided
        and (meta.dtype in (torch.float32, torch.float64) or (meta.dtype in _HALVES and meta.shape))
        for meta in metas
    )


def _tensor_of(t: Tracer, number: Any) -> Variable:
    return tensor_of_float(t, number.hint, formulas.source_of(t, number))


def _beside(tensor: Any, scalar: Any) -> Any:
    """In the precision in which a kernel takes a number."""
    return scalar.to(torch.float64 if tensor.dtype is torch.float64 else torch.float32)


def _beside_each(tensors: Any, scalars: Any) -> list[Any]:
    if not isinstance(scalars, torch.Tensor) or scalars.dim():
        return [_beside(tensor, scalar) for tensor, scalar in zip(tensors, scalars)]
    one_of_each = {tensor.dtype: tensor for tensor in tensors}
    by_dtype = {dtype: _beside(tensor, scalars) for dtype, tensor in one_of_each.items()}
    return [by_dtype[tensor.dtype] for tensor in tensors]


def _with_first(function: Any, tensor: Any, scalar: Any) -> Any:
    return function(_beside(tensor, scalar), tensor)


def _with_last(function: Any, *operands: Any) -> Any:
    return function(*operands[:-1], _beside(operands[0], operands[-1]))


def _with_all_last(function: Any, *operands: Any) -> Any:
    return function(*operands[:-1], _beside_each(operands[0], operands[-1]))


def _add_scaled(function: Any, tensor: Any, other: Any, alpha: Any) -> Any:
    other = fused.wide(other.to(torch.promote_types(tensor.dtype, other.dtype)))
    return function(tensor, other * _beside(other, alpha))


def _add_all_scaled(function: Any, tensors: Any, others: Any, alpha: Any) -> Any:
    return function(tensors, _FOREACH["mul"]([*map(fused.wide, others)], _beside_each(others, alpha)))


def _add_product(divides: bool, in_place: bool, tensor: Any, first: Any, second: Any, value: Any) -> Any:
    scaled = fused.wide(first) * _beside(first, value)
    change = scaled / second if divides else scaled * second
    return tensor.add_(change) if in_place else tensor + change


def _add_products(divides: bool, in_place: bool, tensors: Any, firsts: Any, seconds: Any, values: Any) -> Any:
    scaled = _FOREACH["mul"]([*map(fused.wide, firsts)], _beside_each(firsts, values))
    changes = _FOREACH["div" if divides else "mul"](scaled, seconds)
    return _FOREACH["add_" if in_place else "add"](tensors, changes)
