"""Reads of an input that the graph writes later.

A compiled backward may compute from an input again what it has not saved, and would find the later data.
So such a read gets a copy that the compiler cannot see through.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from ..ir.graph import Graph, Node, call_like
from ..ir.metadata import TensorMeta
from .legalise import rewire


@functools.cache
def _operator() -> Any:
    schema = "(Tensor tensor) -> Tensor"
    op = torch.library.custom_op("treetrace::snapshot", lambda x: x.clone(), mutates_args=(), schema=schema)
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, gradient: gradient)
    return torch.ops.treetrace.snapshot.default


def _memory(node: Node) -> object:
    return node.storage or node


def read_snapshots(graph: Graph) -> None:
    if not any(getattr(getattr(output, "value", None), "requires_grad", False) for output in graph.outputs):
        return
    outside = {_memory(node) for node in graph.inputs if type(node.value) is TensorMeta}
    writes = [(_memory(target), place) for place, node in enumerate(graph.nodes) for target in node.writes]
    last_writes = {memory: place for memory, place in writes if memory in outside}
    if not last_writes:
        return
    items = [node for node in graph.nodes if node.target is operator.getitem and type(node.args[0]) is Node]
    views = {(node.args[0], node.storage) for node in items if type(node.args[0].value) is not TensorMeta}
    nodes, graph.nodes = graph.nodes, []
    for place, node in enumerate(nodes):
        own = {_memory(node), *map(_memory, node.writes)}
        computes = type(node.value) in (TensorMeta, tuple, list)
        copies = {
            part: call_like(node, graph, _operator(), part, value=part.value)
            for part in (node.inputs if computes else ())
            if place < last_writes.get(memory := _memory(part), -1)
            and type(part.value) is TensorMeta
            and memory not in own
            and (node, memory) not in views
        }
        rewire(node, copies)
        graph.nodes += [*copies.values(), node]
