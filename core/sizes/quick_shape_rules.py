"""Quick shape inference for the commonest ATen operators on ordinary operands.

torch infers these through layers of Python decompositions, at about a millisecond each. A rule gives None
whenever its operands are not plainly valid and contiguous, and torch's own inference then decides.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import sympy
import torch

from .. import _torch

aten = torch.ops.aten
Rule = Callable[..., Any]
_FLOATS = torch.float32, torch.float64
_USUAL = *_FLOATS, torch.int64, torch.bool
_CPU = torch.device("cpu")


def _same(first: Any, second: Any) -> bool:
    """Whether two sizes are known to be equal without a guard."""
    if type(first) is int:
        return type(second) is int and first == second
    return type(second) is not int and first.node.expr == second.node.expr


def _strides(shape: Any) -> list[Any]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step = size if _same(1, step) else step if _same(1, size) else step * size
    return strides[::-1]


def _is_ordinary(tensor: Any, contiguous: bool = True) -> bool:
    if (
        type(tensor) is not _torch.FakeTensor
        or tensor.layout is not torch.strided
        or tensor.constant is not None
    ):
        return False
    shape: Any = tensor.shape
    if any(size == 0 if type(size) is int else not size.node.has_hint() for size in shape):
        return False
    return not contiguous or all(map(_same, tensor.stride(), _strides(shape)))


def _new(mode: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    return _torch.FakeTensor(
        mode, torch.empty_strided(shape, _strides(shape), dtype=dtype, device="meta"), device
    )


def _broadcast(shapes: list[Any]) -> list[Any] | None:
    result = list(max(shapes, key=len))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if _same(1, result[axis]):
                result[axis] = shape[axis]
            elif not (_same(1, shape[axis]) or _same(shape[axis], result[axis])):
                return None
    return result


@functools.lru_cache(maxsize=4096, typed=True)
def _result_dtype(
    func: Any, default: torch.dtype, names: tuple[str, ...], *operands: Any
) -> torch.dtype | None:
    """The result dtype of a pointwise operator, from its real kernel on one element. None if that raises.

    Each tensor among `operands` is given as its dtype and rank. The last operands are the keywords `names`.
    """
    values = [
        torch.ones([1] * part[1], dtype=part[0], device="cpu") if type(part) is tuple else part
        for part in operands
    ]
    count = len(values) - len(names)
    try:
        return func(*values[:count], **dict(zip(names, values[count:]))).dtype  # type: ignore[no-any-return]
    except Exception:
        return None


def _pointwise(mode: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    values = [*args, *kwargs.values()]
    tensors: list[Any] = [value for value in values if isinstance(value, torch.Tensor)]
    if not tensors or not all(
        _is_ordinary(tensor) and tensor.fake_device.type == "cpu" for tensor in tensors
    ):
        return None
    if not all(
        isinstance(value, torch.Tensor) or type(value) in (int, float, bool, str, type(None))
        for value in values
    ):
        return None
    shape = _broadcast([tensor.shape for tensor in tensors])
    described = [
        (value.dtype, min(value.dim(), 1)) if isinstance(value, torch.Tensor) else value for value in values
    ]
    dtype = _result_dtype(func, torch.get_default_dtype(), tuple(kwargs), *described)
    return None if shape is None or dtype is None else _new(mode, shape, dtype, tensors[0].fake_device)


def _alike(first: Any, *others: Any) -> bool:
    """Whether the operands are all float32 or all float64, on one device. `others` may include None."""
    present = [first, *[other for other in others if other is not None]]
    return first.dtype in _FLOATS and all(
        _is_ordinary(tensor, False)
        and tensor.dtype is first.dtype
        and tensor.fake_device == first.fake_device
        for tensor in present
    )


def _has_shape(shape: Any, *tensors: Any) -> bool:
    return all(
        tensor is None or (tensor.dim() == len(shape) and all(map(_same, tensor.shape, shape)))
        for tensor in tensors
    )


def _product(mode: Any, func: Any, *operands: Any) -> Any:
    *bias, left, right = operands
    rank = 3 if func is aten.bmm.default else 2
    if not _alike(*operands) or left.dim() != rank or right.dim() != rank:
        return None
    fits = _has_shape((*left.shape[:-2], left.shape[-1], right.shape[-1]), right) and _has_shape(
        right.shape[-1:], *bias
    )
    return _new(mode, (*left.shape[:-1], right.shape[-1]), left.dtype, left.fake_device) if fits else None


def _batch_norm(
    mode: Any, func: Any, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
) -> Any:
    per_channel = weight, bias, mean, variance
    if not (_is_ordinary(x) and x.dim() >= 2 and x.fake_device.type == "cpu" and _alike(x, *per_channel)):
        return None
    if not _has_shape(x.shape[1:2], *per_channel) or mean is None or variance is None:
        return None
    statistics = x.shape[1:2] if training else (0,)
    return tuple(_new(mode, shape, x.dtype, x.fake_device) for shape in (x.shape, statistics, statistics))


def _layer_norm(mode: Any, func: Any, x: Any, normalized: Any, weight: Any, bias: Any, eps: float) -> Any:
    if not (
        len(normalized) == 1 and _alike(x, weight, bias) and x.dim() and _same(x.shape[-1], normalized[0])
    ):
        return None
    shapes = x.shape, (*x.shape[:-1], 1), (*x.shape[:-1], 1)
    return (
        tuple(_new(mode, shape, x.dtype, x.fake_device) for shape in shapes)
        if _has_shape(normalized, weight, bias)
        else None
    )


def _convolution(mode: Any, func: Any, x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    strides, paddings, dilations, transposed, extra, groups = settings
    rank, numbers = x.dim() - 2, [*x.shape, *weight.shape, *strides, *paddings, *dilations, groups]
    if transposed or any(extra) or any(type(number) is not int for number in numbers):
        return None
    if not (_is_ordinary(x) and _is_ordinary(weight) and _alike(x, weight, bias) and 1 <= rank <= 2):
        return None
    if any(len(part) != rank for part in (weight.shape[2:], strides, paddings, dilations)):
        return None
    if x.fake_device.type != "cpu" or min(*strides, *dilations, groups) < 1 or min(paddings) < 0:
        return None
    sizes = [
        (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        for size, kernel, stride, padding, dilation in zip(
            x.shape[2:], weight.shape[2:], strides, paddings, dilations
        )
    ]
    channels = weight.shape[0]
    fits = x.shape[1] == weight.shape[1] * groups and channels % groups == 0 and _has_shape([channels], bias)
    return (
        _new(mode, (x.shape[0], channels, *sizes), x.dtype, x.fake_device)
        if fits and min(sizes) > 0
        else None
    )


def _embedding(mode: Any, func: Any, weight: Any, indices: Any, *for_backward: Any) -> Any:
    if not (_is_ordinary(weight) and _is_ordinary(indices) and weight.dim() == 2):
        return None
    if indices.dtype is not torch.int64 or indices.fake_device != weight.fake_device:
        return None
    return _new(mode, (*indices.shape, weight.shape[1]), weight.dtype, weight.fake_device)


def _view(mode: Any, func: Any, x: Any, *args: Any) -> Any:
    """Infer a view by its quick C++ kernel. None if a size is symbolic or the kernel raises."""
    flat = [part for arg in args for part in (arg if type(arg) is list else [arg])]
    if (
        not _is_ordinary(x, False)
        or _torch.has_symbolic_sizes(x)
        or any(type(part) not in (int, bool, type(None)) for part in flat)
    ):
        return None
    try:
        with _torch.in_kernel_invocation_manager(mode):
            return _torch.FakeTensor(mode, func(x, *args), x.fake_device)
    except Exception:
        return None


def _expression(size: Any) -> Any:
    return sympy.Integer(size) if type(size) is int else size.node.expr


def _reshaped(mode: Any, func: Any, x: Any, shape: Any) -> Any:
    """Infer `view(shape)`. With symbolic sizes, `x` must be contiguous and its numel provably unchanged."""
    if not _is_ordinary(x) or not _torch.has_symbolic_sizes(x):
        return _view(mode, func, x, shape)
    given = [size for size in shape if not _same(-1, size)]
    if len(given) < len(shape) - 1 or not all(
        size > 0 if type(size) is int else size.node.has_hint() and _expression(size).is_positive
        for size in (*given, *x.shape)
    ):
        return None
    rest = sympy.Mul(*map(_expression, x.shape)) / sympy.Mul(*map(_expression, given))
    if rest.is_Integer and (len(given) < len(shape) or rest == 1):
        missing = int(rest)
    elif len(given) < len(shape) and rest.as_numer_denom()[1] == 1:
        missing = math.prod(x.shape) // math.prod(given)
    else:
        return None
    sizes = [missing if _same(-1, size) else size for size in shape]
    with _torch.in_kernel_invocation_manager(mode):
        view = aten.as_strided.default(x, sizes, _strides(sizes), x.storage_offset())
        return _torch.FakeTensor(mode, view, x.fake_device)


def _in_place(mode: Any, func: Any, x: Any, other: Any) -> Any:
    fits = (
        isinstance(other, torch.Tensor)
        and _is_ordinary(x)
        and _alike(x, other)
        and _has_shape(x.shape, other)
    )
    return x if fits and _torch.storage_id(x) != _torch.storage_id(other) else None


def _is_on_the_cpu(device: Any = None, layout: Any = None, pin_memory: Any = None, **others: Any) -> bool:
    return device == _CPU and layout in (None, torch.strided) and not pin_memory and not others


def _arange(mode: Any, func: Any, end: Any, dtype: Any = None, **options: Any) -> Any:
    fits = type(end) is int and 0 < end < 2**31 and dtype in (None, torch.int64) and _is_on_the_cpu(**options)
    return _new(mode, (end,), torch.int64, _CPU) if fits else None


def _empty(mode: Any, func: Any, shape: Any, dtype: Any = None, **options: Any) -> Any:
    fits = len(shape) == 1 and type(shape[0]) is int and 0 <= shape[0] < 2**31 and _is_on_the_cpu(**options)
    return _new(mode, shape, dtype, _CPU) if fits and dtype in (*_FLOATS, torch.uint8) else None


def _copy(mode: Any, func: Any, x: Any, dtype: Any = None, **options: Any) -> Any:
    if options or not _is_ordinary(x) or x.dtype not in _USUAL or dtype not in (None, *_USUAL):
        return None
    return _new(mode, x.shape, dtype or x.dtype, x.fake_device)


def _mean(mode: Any, func: Any, x: Any, axes: Any, keepdim: bool = False) -> Any:
    if not (_is_ordinary(x) and _alike(x) and x.dim() and axes == [-1]):
        return None
    return _new(mode, (*x.shape[:-1], *[1] * keepdim), x.dtype, x.fake_device)


_PRODUCTS = aten.mm.default, aten.bmm.default, aten.addmm.default
_VIEWS = [aten.t.default, aten.transpose.int]
_VIEWS += [aten.permute.default, aten.expand.default, aten.unsqueeze.default]
_VIEWS += [aten.slice.Tensor, aten.select.int, aten.detach.default]
_RULES: dict[Any, Rule] = {
    aten.add_.Tensor: _in_place,
    aten.arange.default: _arange,
    aten.view.default: _reshaped,
    _torch.unsafe_view.default: _reshaped,
    aten.clone.default: _copy,
    aten.empty.memory_format: _empty,
    aten.mean.dim: _mean,
    _torch.to_copy.default: _copy,
    aten.convolution.default: _convolution,
    aten.embedding.default: _embedding,
    aten.native_batch_norm.default: _batch_norm,
    aten.native_layer_norm.default: _layer_norm,
}
_RULES.update(dict.fromkeys(_PRODUCTS, _product))
_RULES.update(dict.fromkeys(_VIEWS, _view))


@functools.lru_cache(maxsize=4096)
def _rule_for(func: Any) -> Rule | None:
    schema = _torch.schema_of(func)
    fresh = len(schema.returns) == 1 and not schema.is_mutable and schema.returns[0].alias_info is None
    # masked_fill and its like are tagged pointwise, but do not broadcast every operand alike.
    regular = func.namespace == "aten" and not any(
        word in schema.name for word in ("fill", "clone", "equal", "backward")
    )
    return _pointwise if torch.Tag.pointwise in func.tags and fresh and regular else _RULES.get(func)


def answer(mode: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    rule = _rule_for(func)
    if rule is None or (kwargs and rule not in (_pointwise, _arange, _empty, _copy)):
        return None
    return rule(mode, func, *args, **kwargs)
