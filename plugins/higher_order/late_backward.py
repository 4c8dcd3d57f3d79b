"""Runs an `autograd.Function`'s own `backward` as plain Python inside a compiled backward pass.

That `backward` may read state or settings, and a compiler would build in their values from the forward.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...core import plugin_api as api

# A backward may come after its capture has been dropped, so these are kept.
_backwards: list[Callable[..., Sequence[Any]]] = []


def _run(key: int, tensors: list[torch.Tensor], like: list[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.empty_like(form).copy_(found) for form, found in zip(like, _backwards[key](*tensors))]


@functools.cache
def _operator() -> Any:
    schema = "(int key, Tensor[] tensors, Tensor[] like) -> Tensor[]"
    op = torch.library.custom_op("treetrace::late_backward", _run, mutates_args=(), schema=schema)
    op.register_fake(lambda key, tensors, like: list(map(torch.empty_like, like)))
    return op


def call(backward: Callable[..., Sequence[Any]], tensors: list[torch.Tensor], expected: Sequence[Any]) -> Any:
    """Run `backward(*tensors)` as one opaque custom op, whose gradients have the metadata of `expected`."""
    present = [gradient is not None for gradient in expected]

    def those_expected(*real: torch.Tensor) -> list[Any]:
        pairs = list(zip(backward(*real), present))
        if any((gradient is not None) != wanted for gradient, wanted in pairs):
            raise api.Unsupported(
                "A Function's backward gives None for other inputs than when it was compiled."
            )
        return [gradient for gradient, wanted in pairs if wanted]

    _backwards.append(those_expected)
    like = [
        torch.empty(part.shape, dtype=part.dtype, device=part.device) for part in expected if part is not None
    ]
    found = iter(_operator()(len(_backwards) - 1, tensors, like))
    return tuple(next(found) if wanted else None for wanted in present)
