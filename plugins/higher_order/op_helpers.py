"""Helpers for higher-order ops: metadata of slices and stacks, and outputs that torch's operators accept."""

from __future__ import annotations

from typing import Any

import torch

from ...core import plugin_api as api


def row_like(
    t: api.Tracer, tensor: api.Variable, axis: int = 0, path_dependent: bool = False
) -> api.Variable:
    """A Variable with the metadata of one slice of `tensor` along `axis`."""
    info = api.tensor_info(t, tensor)
    return api.tensor_like(
        t,
        tensor,
        info.shape[:axis] + info.shape[axis + 1 :],
        path_dependent=path_dependent or axis > 0 or not info.is_contiguous,
        may_be=(tensor,),
    )


def stack_like(t: api.Tracer, row: api.Variable, length: api.Variable, axis: int = 0) -> api.Variable:
    """A Variable with the metadata of `length` tensors like `row`, stacked along `axis`."""
    info = api.tensor_info(t, row)
    return api.tensor_like(
        t,
        row,
        [*info.shape[:axis], length, *info.shape[axis:]],
        path_dependent=info.path_dependent or not info.is_contiguous,
    )


def fresh(t: api.Tracer, values: list[api.Variable]) -> list[api.Variable]:
    """Contiguous clones of the tensors in `values`: torch's operators want no aliases, and fixed strides."""
    return [
        api.call(t, torch.clone, value, memory_format=torch.contiguous_format)
        if api.is_tensor(value)
        else value
        for value in values
    ]


def return_fresh(t: api.Tracer, body: api.Subgraph, op: str, single: bool = False) -> None:
    """Make `body` return contiguous clones, as torch's higher-order operators require.

    Refuses what those get wrong: mutation of an outer tensor, and random draws where gradients are needed.
    """
    if body.mutates:
        raise api.SideEffect(
            f"The body of a {op} writes into a tensor that it did not make.",
            "Use `treetrace.trace`, or return a new tensor.",
        )
    if body.is_random and any(api.requires_grad(t, value) for value in body.outputs):
        hint = "Use `treetrace.trace`, or run under torch.no_grad()."
        raise api.Unsupported(f"A {op} draws random numbers, and torch's backward would draw others.", hint)
    with api.extending(t, body):
        body.outputs = fresh(t, body.outputs)
    api.set_outputs(t, body, body.outputs, single=single)


def packed(value: Any, as_floats: bool) -> Any:
    """Turn a Python number into a tensor. With `as_floats`, store ints and bools in a float tensor's bits.

    torch's higher-order operators take no Python float or bool, and their backward takes only float tensors.
    """
    if not isinstance(value, torch.Tensor):
        value = torch.scalar_tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
    if as_floats and not (value.is_floating_point() or value.is_complex()):
        return value.long().view(torch.float64)  # The bits are only copied, so none is lost.
    return value


def _unpacked(value: torch.Tensor, kind: Any) -> Any:
    if value.is_floating_point() and kind is not float:
        value = value.detach().view(torch.int64)
    if isinstance(kind, torch.dtype):
        return value.to(kind)
    return value.detach().item() == 1 if kind is bool else value.detach().item()


def unpacked(t: api.Tracer, value: api.Variable, original: api.Variable) -> api.Variable:
    """Undo `packed`: convert `value` back to the Python type or the dtype of `original`."""
    if not api.is_tensor(original):
        return api.call(t, _unpacked, value, original.cls)
    dtype = api.tensor_info(t, original).dtype
    return value if dtype is api.tensor_info(t, value).dtype else api.call(t, _unpacked, value, dtype)
