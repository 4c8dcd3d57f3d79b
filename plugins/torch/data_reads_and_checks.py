"""Models that read a tensor's data as Python values, such as `item`, and of `torch._check` and `sym_*`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from ...core import _torch
from ...core import plugin_api as api
from ...core.control import checks
from ...core.ir import metadata
from ...core.process.silenced_warnings import quietly
from ...core.protocol import folding, numbers, operators
from ...core.tensors import constant_tensors
from ...core.tensors.inputs import meta_of
from ...variables import ConstantVariable, TensorVariable, Variable
from .function_modes import through_modes

table = api.ModelTable()
_CHECK = _torch.check  # Looked up now, since a polyfill calls it.
Base: Any = _torch.TensorBase


def _python_type(dtype: torch.dtype) -> type:
    if dtype.is_complex:
        raise api.DataDependent(
            "A complex number is read out of a tensor.", "Read its real and imaginary parts."
        )
    return bool if dtype is torch.bool else float if dtype.is_floating_point else int


def _add_reader(method: Any, convert: Callable[[api.Tracer, TensorVariable], Variable]) -> None:
    def model(t: api.Tracer, self: TensorVariable, /) -> Variable:
        meta = meta_of(t, self)
        data = constant_tensors.data_of(t, self)
        if data is not None:
            with quietly():
                return folding.fold_constants(t, method, data)
        if method is not Base.tolist:
            # Whether it fails depends on the number of elements and the dtype, so a small tensor shows the
            # error.
            count = numbers.from_symbolic(t, metadata.numel(meta))
            one = operators.decide(
                t, operators.compare(t, operators.COMPARISONS["=="], count, ConstantVariable(1))
            )
            size = 1 if one else folding.scalar(t, count)
            with quietly():
                folding.fold_constants(
                    t,
                    method,
                    torch.zeros(
                        (), dtype=meta.dtype, device="meta" if meta.device.type == "meta" else None
                    ).expand(size),
                )
        return convert(t, self)

    table.add(method, through_modes(method, model))


def _item(t: api.Tracer, tensor: TensorVariable) -> Variable:
    return checks.read_scalar(t, tensor, _python_type(tensor.meta.dtype))


def _truth(t: api.Tracer, tensor: Any) -> Variable:
    if tensor.meta.dtype is not torch.bool:
        tensor = api.call(t, Base.ne, tensor, ConstantVariable(0))
    return _item(t, tensor)


def _converted(cls: type) -> Callable[[api.Tracer, TensorVariable], Variable]:
    def convert(t: api.Tracer, tensor: TensorVariable) -> Variable:
        number = _item(t, tensor)
        return number if number.cls is cls else numbers.apply(t, cls, number)

    return convert


def _nested_list(tensor: torch.Tensor) -> Any:
    return [_nested_list(tensor[index]) for index in range(len(tensor))] if tensor.dim() else tensor.item()


_add_reader(Base.item, _item)
_add_reader(Base.tolist, lambda t, tensor: api.call(t, _nested_list, tensor))
_add_reader(Base.__float__, _converted(float))
for _method in Base.__int__, Base.__index__:
    _add_reader(_method, _converted(int))
for _method in Base.__bool__, Base.is_nonzero, torch.is_nonzero:
    _add_reader(_method, _truth)


@table.polyfill(torch.equal, Base.equal)
def _equal(input: Any, other: Any) -> Any:
    return input.shape == other.shape and bool(torch.eq(input, other).all())


@table.polyfill(torch.allclose, Base.allclose)
def _all_close(
    input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    return bool(torch.isclose(input, other, rtol, atol, equal_nan).all())


@table.polyfill(torch.Tensor.__contains__)
def _contains(self: Any, element: Any, /) -> Any:
    if not isinstance(element, torch.Tensor | int | float | complex):
        raise RuntimeError(
            f"Tensor.__contains__ only supports Tensor or scalar, but you passed in a {type(element)}."
        )
    return bool((element == self).any())


@table.polyfill(_torch.check_with)
def _check_with(error_type: Any, cond: Any, message: Any) -> None:
    if not isinstance(cond, bool):
        raise TypeError(f"cond must be a bool, but got {type(cond)}")
    if not cond:
        default = (
            "Expected cond to be True, but got False. (Could this error message be improved? If "
            "so, please report an enhancement request to PyTorch.)"
        )
        raise error_type(default if message is None else str(message()))


@table.polyfill(_torch.check_is_size)
def _check_is_size(i: Any, message: Any = None, *, max: Any = None) -> None:
    _CHECK(i >= 0, message)
    if max is not None:
        _CHECK(i <= max, message)


@table.polyfill(_torch.assert_)
def _assert(condition: Any, message: Any) -> None:
    if not condition:
        raise AssertionError(message)


def _add_number_function(function: Any, plain: Any) -> None:
    @table.model(function)
    def model(t: api.Tracer, /, *args: Variable) -> Variable:
        if all(isinstance(arg, ConstantVariable) for arg in args):
            return folding.fold(t, function, args, {})
        return (
            numbers.apply(t, function, *args)
            if len({arg.cls for arg in args}) > 1
            else api.call(t, plain, *args)
        )


for _function, _plain in {
    torch.sym_int: int,
    torch.sym_float: float,
    torch.sym_not: operator.not_,
    torch.sym_max: max,
    torch.sym_min: min,
}.items():
    _add_number_function(_function, _plain)
