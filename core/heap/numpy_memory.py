"""Tracks the memory that NumPy arrays made in the trace share with tensors and with outside arrays.

Such an array really exists while tracing, and the graph gets a copy. So a write to either is refused if the
other is still read.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs
import torch

from ...variables import TensorVariable
from ..errors import UnsupportedValue
from ..ir.metadata import Storage
from .identity import storage_of

if TYPE_CHECKING:
    from ..tracer import Tracer

_SHARING: tuple[Any, ...] = torch.as_tensor, torch.asarray, torch.from_numpy


@attrs.frozen(eq=False)
class Shared:
    array: Any
    copy: Any
    storage: Storage


def maker_of(array: Any) -> Callable[[], Any]:
    def constant_array() -> Any:
        return array.copy(order="K")

    return constant_array


def overlap(first: Any, second: Any) -> bool:
    return bool(sys.modules["numpy"].may_share_memory(first, second))


def is_borrowed(t: Tracer, array: Any) -> bool:
    """Whether `array` shares memory with the trace's copy of an outside array, and so stands for a view."""
    return any(overlap(array, copy) for copy, _ in t.heap.borrowed_arrays)


def as_outside_view(t: Tracer, array: Any) -> tuple[Callable[[Any], Any], Any] | None:
    """How to rebuild `array` as a view of an outside array: a function of the base, and the base's Variable.

    None if it stands for no such view, or for one that cannot be rebuilt.
    """
    for copy, outside in t.heap.borrowed_arrays:
        is_plain = outside.real.flags.c_contiguous and 0 not in array.strides and array.base is not None
        if is_plain and overlap(array, copy):
            start = array.__array_interface__["data"][0] - copy.__array_interface__["data"][0]
            return functools.partial(_view, array.shape, array.dtype, start, array.strides), outside
    return None


def _view(shape: Any, dtype: Any, start: int, strides: Any, base: Any) -> Any:
    return type(base)(shape, dtype, base, start, strides)


def refusal() -> UnsupportedValue:
    return UnsupportedValue(
        "The memory that a NumPy array shares is written, or leaves the trace.", "Copy it."
    )


def note_tensor(t: Tracer, function: Any, tensor: TensorVariable, array: Any, copy: Any) -> None:
    """Note that `function` has made `tensor` from `array`, so that the two may share memory."""
    is_converted = str(tensor.meta.dtype) != f"torch.{array.dtype}" or tensor.meta.device.type != "cpu"
    if min(array.strides, default=0) < 0:
        raise UnsupportedValue("A tensor is made of an array with negative strides.", "Copy the array first.")
    if function in _SHARING and not is_converted:
        if is_borrowed(t, array) or (array.strides != copy.strides and array.size > 1):
            raise refusal()
        t.heap.shared_arrays.append(shared := Shared(array, copy, tensor.storage))
        t.heap.final_checks.append(functools.partial(_require_undisturbed, t, shared))


def _require_undisturbed(t: Tracer, shared: Shared) -> None:
    others = [other for other in t.heap.shared_arrays if other is not shared and other.storage.written]
    if shared.array.tobytes() != shared.copy.tobytes() or any(
        overlap(shared.array, other.array) for other in others
    ):
        raise refusal()


def require_current(t: Tracer, array: Any) -> None:
    """Refuse to read the data of `array` now, if the graph may write to it through a tensor."""
    if any(shared.storage.written and overlap(shared.array, array) for shared in t.heap.shared_arrays):
        raise refusal()
    if t.heap.borrowed_arrays and may_be_written(t) and is_borrowed(t, array):
        raise refusal()


def may_be_written(t: Tracer) -> bool:
    """Whether the call has so far mutated an outside tensor, whose memory any outside array may share."""
    return any(getattr(storage_of(tensor), "born", 0) == 0 for _, tensor, _ in t.recording.writes)
