"""`Piece`: consecutive nodes of a graph, with a key that is equal only for pieces that compute the same."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import torch

from ..ir.graph import Graph, Node
from ..ir.metadata import TensorMeta, Wrapped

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
    outputs: list[Node]

    @functools.cached_property
    def key(self) -> tuple[Hashable, ...]:
        return key_of(self.nodes, self.inputs, self.outputs)

    @property
    def work(self) -> Hashable:
        """A key of the piece's inputs and operations, which ignores which nodes are its outputs."""
        return self.key[:-1]

    @property
    def size(self) -> int:
        return sum(1 for _ in Graph(nodes=list(self.nodes)).walk())


class Spans:
    """The live nodes of a graph, from which pieces are taken by position."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.live_nodes()
        self.last_uses = {part: place for place, node in enumerate(self.nodes) for part in node.inputs}
        self.last_uses |= {output: len(self.nodes) for output in graph.outputs if type(output) is Node}

    def piece(self, span: range) -> Piece:
        nodes = self.nodes[span.start : span.stop]
        own = set(nodes)
        taken = [part for node in nodes for part in node.inputs if part not in own]
        given = [node for node in nodes if self.last_uses.get(node, -1) >= span.stop]
        return Piece(nodes, list(dict.fromkeys(taken)), given)


def key_of(nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Any]) -> tuple[Hashable, ...]:
    places = {node: place for place, node in enumerate([*inputs, *nodes])}

    def spell(arg: Any) -> Any:
        kind = type(arg)
        if kind is Node:
            return places[arg]
        if kind is Graph:
            return arg.single_output, key_of(arg.live_nodes(), arg.parameters, arg.outputs)
        if kind in (tuple, list, torch.Size):
            return kind, *map(spell, arg)
        if kind is dict or kind is slice:
            return kind, spell(list(arg.items()) if kind is dict else (arg.start, arg.stop, arg.step))
        if kind is float or kind is complex:
            return kind, repr(arg)
        return kind, arg if kind in _BY_VALUE else _Same(arg)

    # A parameter differs from another tensor in what a compiler may assume of it.
    given = tuple((_described(node.value), node.is_static, node.has_static_address) for node in inputs)
    calls = tuple((spell(node.target), spell(node.args), spell(node.kwargs), node.modes) for node in nodes)
    return given, calls, spell(list(outputs))


def _described(value: Any) -> Hashable:
    """A node's metadata as part of a piece's key.

    Each symbolic size becomes None, since compiled code has symbols of its own.
    """
    if type(value) is TensorMeta:
        sizes = tuple(size if type(size) is int else None for size in (*value.shape, *value.strides))
        return sizes, value.dtype, value.device, value.requires_grad, value.inference, value.path_dependent
    if type(value) is Wrapped:
        return _Same(value)
    return value if type(value) is int else type(value).__name__


@attrs.frozen(eq=False)
class _Same:
    """Wraps an object so that it is compared and hashed by identity."""

    held: object

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and other.held is self.held

    def __hash__(self) -> int:
        return id(self.held)
