"""Noticing that an input was written through `.data` or NumPy, which bumps no version counter.

Plain autograd keeps its activations from before such a write. A pass that recomputes them would use others,
so it first checks that the compiled forward still gives what it saved.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import torch

from . import rounding

_ROUNDINGS = 4  # The least scatter. A kernel rounds differently with another number of threads.
_SAMPLE = 256


def with_checksums(saved: Sequence[torch.Tensor], activations: Collection[int]) -> list[torch.Tensor]:
    """`saved` with a checksum in place of each of the `activations`, so that their memory can be freed."""
    return [_checksum(x) if place in activations else x for place, x in enumerate(saved)]


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Some of a tensor's elements, and a total of all. A total alone is the same for every softmax."""
    count = tensor.numel()
    sample = tensor.take(torch.arange(0, count, count // _SAMPLE | 1, device=tensor.device))
    total = rounding.widened(tensor).abs().mean() if rounding.is_inexact(tensor) else tensor.sum()
    return torch.cat([sample, total[None]])


def is_repeated(saved: Sequence[torch.Tensor], forward: Callable[[], Sequence[torch.Tensor]]) -> bool:
    """Whether `forward` gives the `saved` tensors again, as nearly as its kernels repeat themselves."""
    second = forward()
    doubtful = [
        place
        for place, (old, new) in enumerate(zip(saved, second))
        if old.data_ptr() != new.data_ptr() and not rounding.is_close(old, new)
    ]
    if not doubtful:
        return True
    third = forward()  # Kernels with atomic sums, as on a GPU, round differently each time.
    scatter = {place: rounding.distance(second[place], third[place]) for place in doubtful}
    is_noisy = any(apart.any() for apart in scatter.values())
    return all(
        rounding.is_close(saved[place], second[place], apart + _least_scatter(saved[place]))
        if rounding.is_inexact(saved[place])
        else is_noisy  # Noise may flip a mask or an index.
        for place, apart in scatter.items()
    )


def holds_values(saved: torch.Tensor) -> bool:
    """Whether a saved tensor is surely initialized. Bytes may be a workspace, and a lone integer a seed."""
    return rounding.is_inexact(saved) or (saved.dim() > 0 and saved.dtype not in (torch.uint8, torch.uint64))


def _least_scatter(tensor: torch.Tensor) -> torch.Tensor:
    wide = rounding.widened(tensor)
    return wide.abs().nan_to_num(0, 0) * (_ROUNDINGS * torch.finfo(wide.dtype).eps)
