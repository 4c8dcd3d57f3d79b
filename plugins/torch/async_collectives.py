"""The tensor that a functional collective gives. In a trace it is a box around the finished result."""

from __future__ import annotations

from typing import Any

import torch

from ...core import _torch


def is_pending(cls: type) -> bool:
    return cls is getattr(_torch.collectives_module(), "AsyncCollectiveTensor", None)


class _Turned(torch.autograd.Function):
    """Puts the wrapper on or takes it off. torch's own ways lose the history."""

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
