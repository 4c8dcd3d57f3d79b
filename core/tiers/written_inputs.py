"""Whether a backward pass is still right after the program has written to an input of compiled code.

Plain autograd keeps its activations from before the write, and a pass that recomputes them would use others.
A version counter shows a mutation. A write through `.data` or NumPy bumps none, and shows only in the values.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import torch

from .. import _torch
from . import rounding

Versions: TypeAlias = Sequence[tuple[torch.Tensor, int]]  # Each tensor, with its version in the forward.
Tensors: TypeAlias = Sequence[torch.Tensor]
OVERWRITTEN = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: "
    "an input of compiled code, which this kind of pass needs as it was. "
    'Write it after the pass, or compile with backend="eager".'
)
_ROUNDINGS = 4  # The least scatter. A kernel rounds differently with another number of threads.
_SAMPLE = 256


def written_among(versions: Versions) -> list[torch.Tensor]:
    return [tensor for tensor, version in versions if _torch.version_of(tensor) != version]


def is_replaced(tensor: torch.Tensor, alias: torch.Tensor) -> bool:
    """Whether an assignment to `.data` has given `tensor` other values than its earlier `alias` has."""
    return _place_of(tensor) != _place_of(alias) and _differ(tensor, alias)


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    with _apart_from_the_pass():
        return first.shape != second.shape or bool(rounding.distance(first, second.to(first)).any())


def _place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return _torch.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


@contextlib.contextmanager
def at_versions(versions: Versions) -> Iterator[None]:
    """Set the version counters back for a while, so that autograd sees no mutation."""
    with _torch.preserved_versions(tuple(tensor for tensor, _ in versions)):
        _torch.set_versions(*zip(*versions))
        yield


@attrs.frozen
class Witnesses:
    """The indices of the tensors that a compiled forward saves and whose values show a write to an input."""

    inputs: Sequence[int] = ()  # Inputs and their views, which are held anyway.
    activations: Sequence[int] = ()

    @classmethod
    def among(cls, saved: Tensors, inputs: Tensors) -> Witnesses:
        held = set(map(_torch.storage_id, inputs))
        storages = {index: _torch.storage_id(x) for index, x in enumerate(saved) if _holds_values(x)}
        return cls(
            [index for index, storage in storages.items() if storage in held],
            [index for index, storage in storages.items() if storage not in held],
        )

    def _values(self, saved: Tensors) -> Tensors:
        return [saved[index] for index in (*self.inputs, *self.activations)]

    def checksums(self, saved: Tensors) -> Tensors:
        """The witnesses with a checksum in place of each activation, so that its memory can be freed."""
        with _apart_from_the_pass():
            return [*[saved[x] for x in self.inputs], *[_checksum(saved[x]) for x in self.activations]]

    def match(self, saved: Tensors, forward: Callable[[], Tensors]) -> bool:
        """Whether `forward` saves the same values again."""
        with _apart_from_the_pass():
            return is_repeated(self._values(saved), lambda: self._values(forward()))

    def match_checksums(self, checksums: Tensors, forward: Callable[[], Tensors]) -> bool:
        with _apart_from_the_pass():
            return is_repeated(checksums, lambda: self.checksums(forward()))


@attrs.frozen
class Snapshot:
    """A tensor's version and values, to show a later write to it, in place or through `.data`."""

    tensor: torch.Tensor
    version: int
    values: torch.Tensor

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Snapshot:
        with _apart_from_the_pass():
            return cls(tensor, _torch.version_of(tensor), tensor.clone())

    def shows_a_write(self) -> bool:
        if not self.tensor.untyped_storage().nbytes():  # As FSDP leaves a weight that it has used.
            return False
        return _torch.version_of(self.tensor) != self.version or _differ(self.tensor, self.values)


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Some of a tensor's elements, and a total of all. A total alone is the same for every softmax."""
    count, tensor = tensor.numel(), rounding.widened(tensor)
    sample = tensor.take(torch.arange(0, count, count // _SAMPLE | 1, device=tensor.device))
    total = tensor.abs().mean() if rounding.is_inexact(tensor) else tensor.sum()
    return torch.cat([sample, total[None]])


def is_repeated(first: Tensors, run: Callable[[], Tensors]) -> bool:
    """Whether `run` gives the `first` tensors again, as nearly as its kernels repeat themselves."""
    second = run()
    doubtful = [
        place
        for place, (old, new) in enumerate(zip(first, second))
        if old.data_ptr() != new.data_ptr() and not rounding.is_close(old, new)
    ]
    if not doubtful:
        return True
    third = run()  # Kernels with atomic sums, as on a GPU, round differently each time.
    scatter = {place: rounding.distance(second[place], third[place]) for place in doubtful}
    is_noisy = any(apart.any() for apart in scatter.values())
    return all(
        rounding.is_close(first[place], second[place], apart + _least_scatter(first[place]))
        if rounding.is_inexact(first[place])
        else is_noisy  # Noise may flip a mask or an index.
        for place, apart in scatter.items()
    )


def _holds_values(saved: torch.Tensor) -> bool:
    """Whether a saved tensor is surely initialized. Bytes may be a workspace, and a lone integer a seed."""
    return rounding.is_inexact(saved) or (saved.dim() > 0 and saved.dtype not in (torch.uint8, torch.uint64))


def _least_scatter(tensor: torch.Tensor) -> torch.Tensor:
    wide = rounding.widened(tensor)
    return wide.abs().nan_to_num(0, 0) * (_ROUNDINGS * torch.finfo(wide.dtype).eps)


@contextlib.contextmanager
def _apart_from_the_pass() -> Iterator[None]:
    """Hide our own tensor work from autograd, and from the modes and transforms that a pass runs under."""
    with (
        _torch.DisableTorchDispatch(),
        _torch.DisableFuncTorch(),
        _torch.DisableTorchFunction(),
        torch.no_grad(),
    ):
        yield
