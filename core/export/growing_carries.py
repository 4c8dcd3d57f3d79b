"""Carrying a tensor that grows in a loop as a padded buffer and its lengths.

torch's `while_loop` carries only tensors of fixed shapes.
"""

from __future__ import annotations

import operator
from typing import Any, cast

import torch

from .. import _torch
from ..ir import metadata
from ..ir.graph import WHILE_LOOP, Graph, Node, call_like
from ..ir.metadata import TensorMeta
from ..lower.prune import set_arguments
from ..sizes import shapes
from ..tracer import Tracer


def padded(tensor: torch.Tensor, axes: list[int], capacities: list[int]) -> torch.Tensor:
    for axis, capacity in zip(axes, capacities):
        shape = list(tensor.shape)
        shape[axis] = capacity - shape[axis]
        tensor = torch.cat([tensor, tensor.new_zeros(shape)], axis)
    return tensor


def taken(buffer: torch.Tensor, axes: list[int], lengths: list[int]) -> torch.Tensor:
    for axis, length in zip(axes, lengths):
        buffer = buffer.index_select(axis, torch.arange(length, device=buffer.device))
    return buffer


def with_unknown_sizes(t: Tracer, meta: TensorMeta, axes: list[int]) -> TensorMeta:
    shape = [shapes.of(t).unbacked_size() if axis in axes else size for axis, size in enumerate(meta.shape)]
    return shapes.changed(t, meta, shape=shape, strides=metadata.contiguous_strides(shape))


def use_buffers(t: Tracer, graph: Graph) -> None:
    for node in list(graph.nodes):
        for body in node.bodies:
            use_buffers(t, body)
        if node.target is WHILE_LOOP and node.args[1].capacities:
            _Loop(t, node).rewrite()


class _Loop:
    def __init__(self, t: Tracer, node: Node) -> None:
        self.t, self.node, self.state = t, node, shapes.of(t)
        self.test: Graph = node.args[0]
        self.body: Graph = node.args[1]
        self.starts, self.results = list(node.args[2]), list(cast(Any, node.value))
        self.before, self.opening, self.after = list[Node](), list[Node](), list[Node]()
        self.lengths: dict[str, Node] = {}  # Sizes that the trace knows to be equal are read from one input.

    def rewrite(self) -> None:
        node, graph, used = self.node, self.node.graph, self.body.used()
        parts = [part for part in graph.nodes if part.target is operator.getitem and part.args[0] is node]
        for place, given in enumerate(list(self.body.inputs)):
            if axes := [axis for owner, axis in self.body.capacities if owner is given]:
                self._carry(place, axes, given in used, [part for part in parts if part.args[1] == place])
        self.body.nodes[:0] = self.opening
        node.value = tuple(self.results)
        set_arguments(node, self.test, self.body, tuple(self.starts))
        index = graph.nodes.index(node)
        graph.nodes[index : index + 1] = *self.before, node, *self.after

    def _call(self, nodes: list[Node], target: Any, *args: Any, value: Any) -> Node:
        is_outer = nodes is self.before or nodes is self.after
        nodes.append(
            call_like(self.node, self.node.graph if is_outer else self.body, target, *args, value=value)
        )
        return nodes[-1]

    def _size(self, nodes: list[Node], tensor: Node, axis: int) -> Node:
        return self._call(nodes, "size", tensor, axis, value=self.state.unbacked_size())

    def _require_bound(self, nodes: list[Node], length: Node, size: Any) -> None:
        """Add an assertion that `length` is at least the known lower bound of `size`.

        Lowering to ATen infers sizes anew, and learns only the facts that the graph asserts.
        """
        test = self._call(nodes, operator.ge, length, max(self.state.bounds(size)[0], 0), value=bool)
        self._call(
            nodes, _torch.assert_scalar.default, test, "A length is too small", value=None
        ).pure = False

    def _carry(self, place: int, axes: list[int], is_read: bool, parts: list[Node]) -> None:
        body, ending = self.body, self.body.nodes
        given, start, end = body.inputs[place], self.starts[place], body.outputs[place]
        meta = cast(TensorMeta, given.value)
        roomy, first = with_unknown_sizes(self.t, meta, axes), len(body.inputs)
        buffer = body.inputs[place] = Node(body, value=roomy)
        self.test.inputs[place].value = self.results[place] = roomy
        capacities = [body.capacities[given, axis] for axis in axes]
        self.starts[place] = self._call(self.before, padded, start, axes, capacities, value=roomy)
        capacities = [self._size(ending, buffer, axis) for axis in axes]
        body.outputs[place] = self._call(ending, padded, end, axes, capacities, value=roomy)
        for axis in axes:
            for graph in self.test, body:
                length = graph.add_input(self.state.unbacked_size())
            self.starts.append(self._size(self.before, start, axis))
            body.outputs.append(self._size(ending, end, axis))
            self.results.append(length.value)
            if is_read and self.lengths.setdefault(str(meta.shape[axis]), length) is length:
                self._require_bound(self.opening, length, meta.shape[axis])
        if is_read:
            given.become(
                taken, buffer, axes, [self.lengths[str(meta.shape[axis])] for axis in axes], like=self.node
            )
            self.opening.append(given)
        for part in parts:
            whole, *lengths = [
                self._call(self.after, operator.getitem, self.node, index, value=self.results[index])
                for index in (place, *range(first, first + len(axes)))
            ]
            part.become(taken, whole, axes, lengths, like=self.node)
