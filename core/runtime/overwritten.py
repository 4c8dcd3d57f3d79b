"""Notices a write to a compiled graph's result whose memory its backward reads.

A compiler may give a view of a saved tensor as a tensor of its own, so that autograd's check misses it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from .. import _torch
from .unreached import is_compiled


@attrs.define(eq=False)
class WithSavedResults:
    """Calls compiled code. The first call that records gradients shows which results are at risk."""

    compiled: Callable[..., Any]
    _places: list[int] | None = None

    def __call__(self, *inputs: Any) -> Any:
        outputs = self.compiled(*inputs)
        if self._places == []:
            return outputs
        node = _own_node(inputs, outputs)
        if node is None or (saved := _torch.saved_by(node)) is None:
            return outputs
        if self._places is None:
            storages = _storages(saved) - _storages(inputs)
            self._places = [place for place, output in enumerate(outputs) if _storages([output]) & storages]
        for place in self._places:
            alias = outputs[place].detach()
            node.register_prehook(functools.partial(_require_unwritten, [alias], _torch.version_of(alias)))
        return outputs


def _own_node(inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    earlier = {getattr(value, "grad_fn", None) for value in inputs}
    nodes = [getattr(output, "grad_fn", None) for output in outputs]
    return next((node for node in nodes if is_compiled(node) and node not in earlier), None)


def _storages(values: Sequence[Any]) -> set[int]:
    return {_torch.storage_id(value) for value in values if type(value) in (torch.Tensor, torch.nn.Parameter)}


def _require_unwritten(held: list[torch.Tensor], version: int, gradients: Any) -> None:
    if held and _torch.version_of(held[0]) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            "a result of compiled code. Clone it before you write to it."
        )
    if not _torch.keeps_graph():
        held.clear()  # The memory goes when the saved tensor does.
