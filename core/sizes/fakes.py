"""Fake tensors made from metadata, and the mode that runs operations on them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch
from ..ir.metadata import TensorMeta
from .aten_effects import Observation

_ROOMY_STORAGE = 2**48


class _Computed(torch.autograd.Function):
    """Gives a tensor a `grad_fn` in place, without changing its strides."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, cause: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor


with torch.inference_mode(False):
    _CAUSE = torch.empty((), device="cpu", requires_grad=True)


def with_history(tensor: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        return _Computed.apply(tensor, _CAUSE)  # type: ignore[no-any-return]


def make_fake(mode: Any, meta: TensorMeta, faithful: bool = False) -> torch.Tensor:
    """A new fake tensor with the metadata `meta`.

    A `faithful` one costs more: a non-leaf gets a `grad_fn`, and the storage is large, as a view's may be.
    """

    switch = meta.inference != torch.is_inference_mode_enabled()
    with torch.inference_mode(meta.inference) if switch else contextlib.nullcontext():
        if meta.layout is not torch.strided:
            with mode:
                dense = torch.empty(meta.shape, dtype=meta.dtype, device=meta.device)
                return dense.to_sparse(layout=meta.layout).requires_grad_(meta.requires_grad)
        data = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device="meta")
        if faithful and not meta.symbolic:
            data.untyped_storage().resize_(_ROOMY_STORAGE)
        set_flags(data, meta)
        computed = faithful and not meta.is_leaf
        fake = _torch.FakeTensor(mode, data.requires_grad_(meta.requires_grad and not computed), meta.device)
        return with_history(fake) if computed else fake


def rewrapped(tensor: Any, convert: Callable[[torch.Tensor], Any], kind: Any = None) -> torch.Tensor:
    """A wrapper subclass like `tensor`, with `convert` applied to each inner tensor."""
    names, context = kind.flatten(tensor) if kind else tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    parts = {name: convert(part) if isinstance(part, torch.Tensor) else part for name, part in parts.items()}
    unflatten = kind.unflatten if kind else type(tensor).__tensor_unflatten__
    return unflatten(parts, context, tensor.shape, tensor.stride())  # type: ignore[no-any-return]


def set_flags(tensor: torch.Tensor, meta: TensorMeta) -> None:
    if meta.conj or meta.neg:
        _torch.set_conj(tensor, meta.conj)
        _torch.set_neg(tensor, meta.neg)


@functools.cache
def observing_mode() -> Any:
    """Our subclass of `FakeTensorMode`.

    It is defined at the first tensor operation, since importing torch's class takes a second.
    """

    from . import quick_shape_rules

    class ObservingMode(_torch.FakeTensorMode):  # type: ignore[misc]
        """A fake mode that records the mutations, randomness and other effects of the ATen operators run."""

        seen: Observation | None = None
        depth = 0  # Above 0, an operator is part of another's fake implementation.
        quick = True

        @contextlib.contextmanager
        def observed(self) -> Iterator[Observation]:
            self.seen = Observation()
            try:
                with self:
                    yield self.seen
            finally:
                self.seen = None

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is torch.ops.prim.device.default and not self.in_kernel_invocation:
                return getattr(args[0], "fake_device", None) or self.dispatch(func, types, args, kwargs)
            kwargs = kwargs or {}
            if self.seen is not None and isinstance(func, _torch.OpOverload):
                if not self.depth and (parts := _torch.composite_kernel(func)):
                    with self:
                        return parts(*args, **kwargs)
                self.seen.note(func, args, kwargs, outermost=not self.depth)
                if self.quick and (result := quick_shape_rules.answer(self, func, args, kwargs)) is not None:
                    return result
            self.depth += 1
            try:
                return self._ask_torch(func, types, args, kwargs)
            finally:
                self.depth -= 1

        def _ask_torch(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
            if func is _torch.pack_padded_sequence.default:
                raise NotImplementedError("torch's fake kernel gives the batch sizes a wrong dtype")
            if getattr(func, "overloadpacket", None) is torch.ops.aten.squeeze_ and _torch.has_symbolic_sizes(
                args[0]
            ):
                raise NotImplementedError("torch's kernel ends the process on symbolic sizes")
            if func is torch.ops.aten.convolution.default and self.shape_env is not None:
                with self.shape_env.suppress_guards():  # It asks about sizes only to choose among kernels.
                    return self.dispatch(func, types, args, kwargs)
            if func is torch.ops.aten.slice.Tensor and _torch.releases.RELEASE < (2, 13):
                # Where it may not guard, it takes the length for one that depends on the data.
                with _torch.symbolic_config.patch(backed_size_oblivious=False):
                    return self.dispatch(func, types, args, kwargs)
            return self.dispatch(func, types, args, kwargs)

    return ObservingMode
