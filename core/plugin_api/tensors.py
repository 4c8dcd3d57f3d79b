"""The plugin functions for tensors: reading metadata, and recording operations that run on fake tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from ...variables import (
    TensorVariable,
    Variable,
)
from ..errors import (
    Unsupported,
    UnsupportedValue,
)
from ..ir import metadata
from ..ir.assertions import lacking_backward
from ..ir.metadata import TensorMeta
from ..ir.rules import OpRules
from ..protocol import numbers
from ..tensors import inputs, operations
from ..tracer import Tracer


@attrs.frozen
class TensorInfo:
    """A tensor's metadata. The sizes are Variables, since they may be symbolic."""

    shape: tuple[Variable, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    _meta: TensorMeta

    @property
    def path_dependent(self) -> bool:
        """Whether the strides and `requires_grad` depend on which side of a branch on data runs."""
        return self._meta.path_dependent

    @property
    def is_contiguous(self) -> bool:
        return not self.path_dependent and str(self._meta.strides) == str(
            metadata.contiguous_strides(self._meta.shape)
        )

    def same_size(self, other: TensorInfo, axis: int, guard: bool = False) -> bool:
        """Whether the two tensors are known to have the same size on `axis`.

        With `guard`, being equal in this call is enough, and a guard is added.
        """
        mine, theirs = self._meta.shape[axis], other._meta.shape[axis]
        backed = all(type(size) is int or size.node.has_hint() for size in (mine, theirs))
        return str(mine) == str(theirs) or (guard and backed and bool(mine == theirs))

    def same_layout(self, other: TensorInfo) -> bool:
        """Whether the two are known to agree on strides and `requires_grad`."""
        return (
            not other.path_dependent
            and str(self._meta.strides) == str(other._meta.strides)
            and self.requires_grad == other.requires_grad
        )

    def __str__(self) -> str:
        return str(self._meta)


def tensor_info(t: Tracer, tensor: Variable) -> TensorInfo:
    """The metadata of a tensor. Anything else is refused."""
    if not isinstance(tensor, TensorVariable):
        raise UnsupportedValue(f"A tensor is needed here, not a {tensor.cls.__name__}.")
    meta = inputs.meta_of(t, tensor)
    return TensorInfo(
        tuple(numbers.from_symbolic(t, size) for size in meta.shape),
        meta.dtype,
        meta.device,
        meta.requires_grad,
        meta,
    )


def is_tensor(value: Variable) -> bool:
    """Whether this is a tensor. Asking reads none of its metadata."""
    return isinstance(value, TensorVariable)


def requires_grad(t: Tracer, value: Variable) -> bool:
    """Whether this is a tensor that may require grad."""
    return isinstance(value, TensorVariable) and inputs.meta_of(t, value).requires_grad


def written_in_place(t: Tracer, tensor: Variable, result: Variable) -> Variable:
    """Declare that an op's `result` is `tensor` itself, which it has changed. Returns `tensor`."""
    assert isinstance(tensor, TensorVariable) and isinstance(result, TensorVariable)
    operations.set_meta(t, tensor, result.meta)
    tensor.storage.constant = False
    return tensor


def tensor_operation(function: Callable[..., Any], rules: OpRules | None = None) -> Callable[..., Variable]:
    """The model that makes a call to `function` one node. The function must work on fake tensors."""

    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        return operations.call_operation(t, function, args, kwargs, rules=rules)

    return model


def without_backward(t: Tracer, name: str) -> None:
    """Declare that a standalone graph lacks the backward of an op. `export` warns, and `capture` refuses."""
    if not t.options.exporting:
        reason = f"`{name}` has its own backward, which a standalone graph cannot hold."
        raise Unsupported(reason, "Capture under torch.no_grad().")
    t.recording.own_backwards.append(f"`{name}`")


def bar_backward(t: Tracer, result: Variable, operands: Sequence[Variable]) -> Variable:
    """In an export, wrap `result` so that a backward pass through it to any of `operands` raises.

    An exported program may be given inputs that require grad, whether or not the example's did.
    """

    def is_inexact(value: Variable) -> bool:
        if not isinstance(value, TensorVariable):
            return False
        meta = inputs.meta_of(t, value)
        return meta.layout is torch.strided and (meta.dtype.is_floating_point or meta.dtype.is_complex)

    modes = t.recording.modes
    is_switched_off = modes.ambient.grad and not modes.grad
    needing_grad = list(filter(is_inexact, operands)) if t.options.exporting and not is_switched_off else []
    if not (needing_grad and is_inexact(result)):
        return result
    return operations.call_operation(t, lacking_backward, [result, *needing_grad], {})
