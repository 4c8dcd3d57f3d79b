"""Computing, at trace time, the data of tensors that depend on no input, such as `torch.arange(4)`.

The data is computed only if the program's Python reads it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ...variables import TensorVariable
from ..ir.graph import Node
from ..ir.metadata import TensorMeta
from ..process.silenced_warnings import quietly
from ..runtime.executor import run_node
from .real_kernels import is_off_limits_device

if TYPE_CHECKING:
    from ..tracer import Tracer

_LARGEST = 2**20


class Evaluator:
    """Runs the graph's constant nodes on real tensors, in order, so that mutations and views are right."""

    def __init__(self) -> None:
        self.values: dict[Node, Any] = {}
        self.done = 0
        self.reliable = True

    def catch_up(self, t: Tracer, nodes: list[Node]) -> None:
        for node in nodes[self.done :]:
            if node.constant and self.reliable and not self._run(t, node):
                self.reliable = not any(written in self.values for written in node.writes)
        self.done = len(nodes)

    def _run(self, t: Tracer, node: Node) -> bool:
        meta = node.value
        if isinstance(meta, TensorMeta) and (
            meta.symbolic or torch.Size(meta.shape).numel() > _LARGEST or meta.device.type == "meta"
        ):
            return False
        if isinstance(meta, TensorMeta) and is_off_limits_device(t, meta.device):
            return False
        if "empty" in str(node.target) or not all(operand in self.values for operand in node.inputs):
            return False
        try:
            with quietly(), node.modes.applied():
                self.values[node] = run_node(node, self.values.__getitem__)
        except Exception:
            return False  # It fails again when the graph runs, where that is dealt with.
        return True


def data_of(t: Tracer, tensor: TensorVariable) -> torch.Tensor | None:
    # A loop's body may write the tensor further down, after which the next round would read other data.
    if (
        t.recording.in_subgraph
        or tensor.node is None
        or not (tensor.node.constant and tensor.storage.constant)
    ):
        return None
    evaluator = t.inference.evaluator = t.inference.evaluator or Evaluator()
    evaluator.catch_up(t, t.recording.root.nodes)
    return evaluator.values.get(tensor.node) if evaluator.reliable else None
