"""A run of a graph's nodes as a graph of its own, with a key that two runs share only if they do the same."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import torch

from ..ir.graph import Graph, Node, copy_nodes
from ..ir.metadata import TensorMeta

_BY_VALUE = (
    bool,
    int,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


@attrs.frozen(eq=False, slots=False)
class Piece:
    nodes: Sequence[Node]
    inputs: list[Node]
    outputs: list[Any]

    @functools.cached_property
    def key(self) -> tuple[Hashable, ...]:
        return _key(self.nodes, self.inputs, self.outputs)

    @property
    def work(self) -> Hashable:
        """The key without the outputs."""
        return self.key[:-1]

    @property
    def size(self) -> int:
        return sum(1 for _ in Graph(nodes=list(self.nodes)).walk())

    def graph(self) -> Graph:
        made = Graph()
        known = {
            node: attrs.evolve(node, graph=made, target=None, args=(), inputs=(), name=None)
            for node in self.inputs
        }
        made.inputs = list(known.values())
        made.outputs = copy_nodes(Graph(nodes=list(self.nodes), outputs=self.outputs), made, known)
        return made


def _key(nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Any]) -> tuple[Hashable, ...]:
    places = {node: place for place, node in enumerate([*inputs, *nodes])}

    def spell(arg: Any) -> Any:
        kind = type(arg)
        if kind is Node:
            return places[arg]
        if kind is Graph:
            return arg.single_output, _key(arg.live_nodes(), arg.parameters, arg.outputs)
        if kind in (tuple, list, torch.Size):
            return kind, *map(spell, arg)
        if kind is dict or kind is slice:
            return kind, spell(list(arg.items()) if kind is dict else (arg.start, arg.stop, arg.step))
        if kind is float or kind is complex:
            return kind, repr(arg)
        return kind, arg if kind in _BY_VALUE else _Same(arg)

    # A parameter differs from another tensor in what a compiler may assume of it.
    given = tuple((_described(node.value), node.is_static) for node in inputs)
    calls = tuple((spell(node.target), spell(node.args), spell(node.kwargs), node.modes) for node in nodes)
    return given, calls, spell(list(outputs))


def _described(value: Any) -> Hashable:
    if type(value) is TensorMeta:
        return str(value.shape), str(value.strides), *attrs.astuple(value, recurse=False)[2:]
    return str(value)


@attrs.frozen(eq=False)
class _Same:
    """Equal to another only if both hold the very same object."""

    held: object

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and other.held is self.held

    def __hash__(self) -> int:
        return id(self.held)
