"""Making a backward pass raise at an op with a custom backward, which an exported program cannot hold."""

from __future__ import annotations

import torch

from ..ir.assertions import lacking_backward
from ..ir.graph import Graph
from .input_strides import graphs_in


def make_passes_raise(root: Graph) -> None:
    for graph in graphs_in(root):
        written: set[object] = set()
        for node in reversed(graph.nodes):
            if node.target is lacking_backward:
                # The result may be a view, which a later write must go through.
                node.target = _barred_in_place if node.storage in written else _barred
            written.update(*[part.storage.memories() for part in node.writes if part.storage])


def _barred(result: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
    """A copy of `result` that depends on `operands` for autograd, and raises if it is differentiated.

    `aten.copy` has no derivative and no decomposition. It uses only the metadata of its first argument, so
    that argument can lead autograd to the operands, and a compiler drops it all.
    """
    result = result.detach()
    form = torch.empty_like(result)
    for operand in operands:
        nothing = (operand.real if operand.is_complex() else operand)[None][:0]
        form = torch.ops.aten.copy.default(form, nothing.to(form.device, torch.float32).sum())
    return torch.ops.aten.copy.default(form, result)  # type: ignore[no-any-return]


def _barred_in_place(result: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
    return result.detach().copy_(_barred(result, *operands))
