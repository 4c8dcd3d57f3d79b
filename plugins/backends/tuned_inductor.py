"""A candidate backend: Inductor with a C++ wrapper, and with other kernels for large matrix products.

Whether oneDNN or the BLAS library is faster depends on the processor, so this competes with plain Inductor.
"""

from __future__ import annotations

import contextlib
from typing import Any, ClassVar

import attrs
import torch
from torch import fx

from ...core import _torch
from ...core.tiers import decompositions
from ...core.tiers.inductor import Inductor

_LARGE_MATRIX = 2**17  # In elements. A call of oneDNN costs some 20 µs more than one of the BLAS library.
_STREAMS = 4
# The capture's guards have fixed the sizes, and a packed weight has no strides to assert.
_OPTIONS = {"cpp_wrapper": True, "size_asserts": False, "alignment_asserts": False}


@attrs.frozen
class TunedInductor:
    options: dict[str, Any]
    in_background: ClassVar[bool] = True

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        if not all(x.device.type == "cpu" for x in inputs if isinstance(x, torch.Tensor)):
            return None
        forms: Any = {**decompositions.FASTER, "mm": _mm, "addmm": _addmm}
        lowerings = _torch.onednn_linear_on_any_weight() if has_onednn() else contextlib.nullcontext()
        with lowerings, _torch.scalars_outside_loops():
            return Inductor(_OPTIONS | self.options, forms)(module, inputs)


def has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def is_static(tensor: torch.Tensor) -> bool:
    return all(type(n) is int for n in (*tensor.shape, *tensor.stride()))


def is_large_product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> bool:
    return (
        right.dtype is torch.float32
        and right.device.type == "cpu"
        and is_static(right)
        and right.numel() >= _LARGE_MATRIX
        and (bias is None or (is_static(bias) and bias.shape == right.shape[1:]))
    )


def is_one_row(matrix: torch.Tensor) -> bool:
    return type(matrix.shape[0]) is int and matrix.shape[0] == 1


def _mm(left: torch.Tensor, right: torch.Tensor) -> Any:
    return _addmm(None, left, right)


def _addmm(bias: torch.Tensor | None, left: torch.Tensor, right: torch.Tensor, **scales: Any) -> Any:
    if scales or not is_large_product(left, right, bias) or not (weight := right.t()).is_contiguous():
        return NotImplemented
    if not is_one_row(left):
        return _torch.onednn_linear(left, weight, bias, "none", [], "") if has_onednn() else NotImplemented
    # Memory bounds this product, and one core reads several distant rows at once faster than one.
    rows = weight.shape[0] // _STREAMS
    parts = [(part * left).sum(1) for part in weight.split(rows or 1)]
    product = torch.cat(parts)[None]
    return product if bias is None else product + bias
