"""Reads of an input that the graph writes.

A compiled backward may compute from an input again what it has not saved. It would find the later data, or
make the write's change a second time. So such a read gets a copy that the compiler cannot see through.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from .. import _torch
from ..errors import Unsupported
from ..ir.graph import Graph, Node, call_like
from ..ir.metadata import TensorMeta
from .compilers import sees_offsets
from .legalise import learns, rewire

_AUGMENTED = {"imul": "mul_", "itruediv": "div_", "idiv": "div_", "ipow": "pow_", "imod": "remainder_"}


@functools.cache
def _operator() -> Any:
    schema = "(Tensor tensor) -> Tensor"
    op = torch.library.custom_op("treetrace::snapshot", lambda x: x.clone(), mutates_args=(), schema=schema)
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, gradient: gradient)
    return torch.ops.treetrace.snapshot.default


def _memory(node: Node) -> object:
    return node.storage or node


def read_snapshots(graph: Graph, values: dict[Node, Any]) -> None:
    """`values` has the real inputs, some of which may share memory."""
    ends = [*graph.outputs, *[node for node in graph.nodes if node.writes and node.modes.grad]]
    if not any(getattr(getattr(end, "value", None), "requires_grad", False) for end in ends):
        return
    tensors = [node for node in graph.inputs if type(node.value) is TensorMeta]
    outside = {_memory(node): _torch.storage_id(values[node]) for node in tensors}
    writes = [(_memory(target), place) for place, node in enumerate(graph.nodes) for target in node.writes]
    last_writes = {outside[memory]: place for memory, place in writes if memory in outside}
    if not last_writes:
        return
    items = [node for node in graph.nodes if node.target is operator.getitem and type(node.args[0]) is Node]
    views = {(node.args[0], node.storage) for node in items if type(node.args[0].value) is not TensorMeta}
    nodes, graph.nodes = graph.nodes, []
    # No backward reads what comes after it, such as an optimizer's work.
    last_learner = max((place for place, node in enumerate(nodes) if is_recorded(node)), default=-1)
    for place, node in enumerate(nodes):
        own = {_memory(node), *map(_memory, node.writes), *_given_back(node)}
        computes = type(node.value) in (TensorMeta, tuple, list) and not node.differentiates
        copies = {
            part: _snapshot(node, part)
            for part in (node.inputs if computes else ())
            if (memory := _memory(part)) in outside
            and outside[memory] in last_writes
            and (place < last_writes[outside[memory]] or place <= last_learner)
            and type(part.value) is TensorMeta
            and memory not in own
            and (node, memory) not in views
        }
        if copies and sees_offsets(Graph(nodes=[node])):
            reason = "An `as_strided` operation reads an input that the call writes."
            raise Unsupported(reason, 'Use backend="eager".')
        rewire(node, copies)
        graph.nodes += copies.values()
        if _is_differentiable_update(node) and _memory(node.writes[0]) in outside:
            graph.nodes += _update_a_snapshot(node)
        graph.nodes.append(node)


def is_recorded(node: Node) -> bool:
    """By autograd."""
    values = [part.value for part in (node, *node.inputs)] if node.modes.grad else []
    return learns(node) or any(getattr(value, "requires_grad", False) for value in values)


def _snapshot(reader: Node, tensor: Node) -> Node:
    return call_like(reader, reader.graph, _operator(), tensor, value=tensor.value)


def _given_back(node: Node) -> Iterator[object]:
    """The memory of the operands that a subgraph's result may be a view of."""
    for body in node.bodies:
        results = {_memory(output) for output in body.outputs if type(output) is Node}
        yield from (_memory(outer) for outer, inner in body.captured.items() if _memory(inner) in results)
        if any(_memory(inner) in results for inner in body.inputs):
            yield from map(_memory, node.inputs)


def _is_differentiable_update(node: Node) -> bool:
    """Such as `x.sin_()`, whose own backward needs the data from before it."""
    if not (node.writes and node.modes.grad and type(node.value) is TensorMeta and node.value.requires_grad):
        return False
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    name = _AUGMENTED.get(name.strip("_"), name)
    first = node.args[0] if node.args else (node.kwargs or {}).get("input")
    packet = getattr(torch.ops.aten, name, None) if list(node.writes) == [first] else None
    tags = [
        tag for overload in (packet.overloads() if packet else ()) for tag in getattr(packet, overload).tags
    ]
    return torch.Tag.pointwise in tags


def _update_a_snapshot(node: Node) -> list[Node]:
    """The nodes that do so. `node` becomes the copying back."""
    target = node.writes[0]
    copy, update = _snapshot(node, target), attrs.evolve(node, storage=None)
    rewire(update, {target: copy})
    node.target, node.run, node.args, node.kwargs = "copy_", None, (target, update), None
    node.inputs = [target, update]
    return [copy, update]
