"""Asserting the metadata of an exported program's inputs, and finding where strides or copies matter.

A program has no guards, so it asserts the dtype, device and rank of each input. Most operations give the same
values for any strides, so those are asserted only for the inputs where they could change a result.
"""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx

from .. import _torch
from ..ir import metadata
from ..ir.graph import Graph, Node
from ..ir.metadata import TensorMeta
from ..tracer import Tracer

aten = torch.ops.aten


def graphs_in(root: Graph) -> list[Graph]:
    return [root, *[body for node in root.walk() for body in node.bodies]]


def _copies_by_layout(node: Node) -> bool:
    return node.rules.may_copy and (not node.rules.is_cast or "memory_format" in (node.kwargs or ()))


def _memories(node: Node) -> Iterable[object]:
    return node.storage.memories() if node.storage else [node]


def _told_from_copies(graph: Graph, may_copy: Callable[[Node], bool]) -> Iterator[Node]:
    """The nodes that `may_copy` or alias their operand, where a later mutation shows which they did."""
    doubtful = [(place, node) for place, node in enumerate(graph.nodes) if node.inputs and may_copy(node)]
    if not doubtful or not any(node.writes for node in graph.nodes):
        return
    leaders: dict[object, object] = {}

    def leader(memory: object) -> object:
        while memory in leaders:
            memory = leaders[memory]
        return memory

    def group(node: Node) -> object:
        return leader(node.memory)

    links = [(node, memory) for node in graph.nodes for memory in _memories(node)]
    links += [(node, node.inputs[0].memory) for _, node in doubtful]
    for node, memory in links:
        if group(node) is not leader(memory):
            leaders[group(node)] = leader(memory)
    last_write = {group(part): place for place, node in enumerate(graph.nodes) for part in node.writes}
    last_use: dict[Any, float] = {part: at for at, node in enumerate(graph.nodes) for part in node.inputs}
    last_use |= {part: math.inf for part in (*graph.parameters, *graph.outputs) if type(part) is Node}
    lives = collections.defaultdict(list)
    for born, node in enumerate([*graph.parameters, *graph.nodes], -len(graph.parameters)):
        lives[group(node)].append((born, last_use.get(node, born)))
    for place, node in doubtful:
        if last_write.get(group(node), -1) > place:
            # Once an operation has given its operand, the uses of the two cannot be told apart.
            if node.is_operand or any(born < place < end for born, end in lives[group(node)]):
                yield node


def bypass_written_dropouts(root: Graph) -> None:
    """Replace an inactive dropout by an alias where a later mutation would tell a copy from its input.

    `run_decompositions` would turn the dropout into a copy.
    """
    for graph in graphs_in(root):
        for node in list(_told_from_copies(graph, _gives_its_operand)):
            if node.rules.is_dropout:
                node.kwargs = None
                node.become(aten.alias.default, node.inputs[0], like=node)


def _gives_its_operand(node: Node) -> bool:
    is_inactive = (
        node.rules.is_dropout and node.storage is not None and node.storage is node.inputs[0].storage
    )
    return (is_inactive and not node.writes and not node.is_operand) or _copies_by_layout(node)


def with_telling_strides(t: Tracer) -> set[Node]:
    """The nodes, including inputs, whose strides could affect the values that the program computes."""
    root, pending = t.recording.root, list(t.recording.layouts_seen)
    callers = {body: node for node in root.walk() for body in node.bodies}
    for graph in (root, *callers):
        pending += [node.inputs[0] for node in _told_from_copies(graph, _copies_by_layout)]
        pending += [node.inputs[0] for node in graph.nodes if node.rules.reads_storage]
    found = set()
    while pending:
        if (node := pending.pop()) in found or not isinstance(node.value, TensorMeta | tuple | list):
            continue
        found.add(node)
        if node.target is None and node.graph is not root:
            outer = [outer for outer, inner in node.graph.captured.items() if inner is node]
            pending += outer or (callers[node.graph].inputs if node.graph in callers else root.inputs)
        elif node.is_operand or not node.rules.has_fresh_strides:
            pending += node.inputs
    return found


def assert_input(add: Callable[..., fx.Node], tensor: fx.Node, with_strides: bool) -> None:
    """Add nodes that assert an input's dtype, device, layout, rank and, if `with_strides`, strides.

    `add(target, *args, **kwargs)` appends a node. In torch 2.13 the fake kernel of the assertion rejects any
    sizes and strides, and `run_decompositions` drops a test that the example decides. So the assertion is
    made on a permuted view, which fails for another rank.
    """
    value, view = tensor.meta["val"], tensor
    if value.layout is torch.strided and not hasattr(value, "__tensor_flatten__"):
        order, is_dense = list(range(value.dim())), False
        if with_strides:
            meta = TensorMeta(*metadata.fields_of(value))
            order.sort(key=lambda axis: (-_example(meta.strides[axis]), _example(meta.shape[axis]) == 1))
            is_dense = _assert_strides(add, tensor, order)
        view = add(aten.permute.default, tensor, order)
        view = add(aten.view.default, view, [-1]) if is_dense else view
    named = {"dtype": value.dtype, "device": value.device, "layout": value.layout}
    add(_torch.assert_tensor_metadata.default, view, **named)


def _example(number: Any) -> int:
    return number if type(number) is int else int(number.node.hint)


def _assert_strides(add: Callable[..., fx.Node], tensor: fx.Node, order: list[int]) -> bool:
    """Assert that `tensor` has the example's strides. Gives whether it is dense, with its axes in `order`."""
    value, is_dense = tensor.meta["val"], True
    step: Any = 1  # The stride of the next axis, if it follows on from the last.
    for axis in reversed(order):
        size, stride = value.shape[axis], value.stride(axis)
        if type(size) is int and size == 1:
            continue
        actual = add(aten.sym_stride.int, tensor, axis)
        follows = _example(stride) == _example(step.meta["val"] if isinstance(step, fx.Node) else step)
        is_dense &= follows
        if follows or type(stride) is int:
            holds = add(operator.eq, actual, step if follows else stride)
        else:  # It has a symbol of its own, which the program reads, and takes not to follow on.
            holds = add(operator.ne, actual, step)
        message = f"`{tensor.name}` must have the strides of the example, on which the program depends"
        add(_torch.assert_scalar.default, holds, message)
        if axis != order[0]:
            step = add(operator.mul, actual, add(aten.sym_size.int, tensor, axis))
    return is_dense
