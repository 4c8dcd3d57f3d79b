"""A small library that knows nothing of treetrace. `plugin.py` teaches treetrace about it."""

from collections.abc import Callable

import torch


def fixed_point(
    step: Callable[..., torch.Tensor], start: torch.Tensor, tolerance: float = 1e-6
) -> torch.Tensor:
    """Apply `step` until no element moves by more than `tolerance`."""
    return iterate(step, start, tolerance)


def iterate(step: Callable[..., torch.Tensor], x: torch.Tensor, tolerance: float) -> torch.Tensor:
    last, x = x, step(x)
    while (x - last).abs().max() > tolerance:
        last, x = x, step(x)
    return x


class Interval:
    """Bounds on a tensor."""

    def __init__(self, low: torch.Tensor, high: torch.Tensor) -> None:
        self.low, self.high = low, high
