"""Wraps and unwraps `AsyncCollectiveTensor`, the result of a functional collective.

In a trace it is a `BoxedVariable` around the finished result.
"""

from __future__ import annotations

from typing import Any

import torch

from ...core import _torch


def is_pending(cls: type) -> bool:
    return cls is getattr(_torch.collectives_module(), "AsyncCollectiveTensor", None)


class _Turned(torch.autograd.Function):
    """Wraps a tensor in an `AsyncCollectiveTensor`, or waits for one and unwraps it.

    Unlike torch's own ways to do so, this keeps the autograd history.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Any:
        if is_pending(type(tensor)):
            return tensor.trigger_wait().detach()
        return _torch.collectives_module().AsyncCollectiveTensor(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def turned(tensor: torch.Tensor) -> Any:
    with torch.enable_grad():
        return _Turned.apply(tensor)
