"""Rewriting a capture's graph so that each piece becomes one call of its compiled code."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Hashable, MutableMapping
from typing import Any

import attrs

from .. import _torch
from ..ir.graph import COND, WHILE_LOOP, Graph, Node, map_nodes
from ..runtime.executor import Executable
from .building import Environment
from .compiled_code import Exposed
from .cores import Lowered, lower
from .partition import Strategy, partition
from .piece_calls import PieceCall
from .pieces import Piece
from .target import Target
from .units import Unit

_shared: weakref.WeakValueDictionary[Hashable, Unit] = weakref.WeakValueDictionary()


def forget_units() -> None:
    _shared.clear()


class Cut:
    """A capture's graph with each piece replaced by one call. The constructor requests each piece's code."""

    def __init__(
        self, graph: Graph, target: Target, environment: Environment, examples: dict[Node, Any]
    ) -> None:
        self.graph, self.target, self.environment = graph, target, environment
        self.calls_of: dict[Unit, list[PieceCall]] = {}
        self._own_units: dict[Hashable, Unit] = {}
        splits_passes = target.shares_blocks and not target.waits
        strategy = Strategy(target.is_checked, target.is_checked, target.shares_blocks, splits_passes)
        graph = self._built(strategy, examples)
        variants = [variant for unit in self.calls_of if unit.core.needs_grad for variant in unit.variants]
        if not target.is_checked and any(variant.built.is_one_node for variant in variants):
            graph = self._built(attrs.evolve(strategy, follows_gradients=True), examples)
        self.executable = Executable(graph)

    @property
    def has_code(self) -> bool:
        """Whether any piece has compiled code, or will ask for some when it is called."""
        return any(unit.variants or not (unit.is_building or unit.why_eager) for unit in self.calls_of)

    def _built(self, strategy: Strategy, examples: dict[Node, Any]) -> Graph:
        self.calls_of, _earlier = {}, self.calls_of  # Its units may serve again.
        graph = self._in_pieces(self.graph, strategy)
        for unit, (first, *_) in self.calls_of.items():
            unit.begin([examples.get(node) for node in first.origins])  # type: ignore[arg-type]
        return graph

    def _in_pieces(self, graph: Graph, strategy: Strategy) -> Graph:
        """A copy of `graph` in which each piece is one `PieceCall`. Its nodes keep their serials."""
        cut = partition(graph, strategy)
        made = attrs.evolve(graph, nodes=[])
        known: dict[Node, Any] = {node: node for node in graph.parameters}
        exposure = _Exposure(graph)

        def convert(arg: Any, has_pieces: bool) -> Any:
            if type(arg) is Node:
                return known[arg]
            return self._in_pieces(arg, strategy) if has_pieces else arg

        for part in cut.parts:
            inputs = [known[node] for node in part.inputs]
            if isinstance(part, Node):
                has_pieces = _runs_its_bodies_plainly(part) and part not in cut.whole
                with_pieces = functools.partial(convert, has_pieces=has_pieces)
                args, kwargs = map_nodes((part.args, part.kwargs), with_pieces)
                known[part] = attrs.evolve(part, args=args, kwargs=kwargs, inputs=inputs)
                made.nodes.append(known[part])
                continue
            lowered = lower(part, cut, strategy.is_checked, graph is not self.graph)
            unit = self._unit_for(lowered, part)
            call = PieceCall(part, lowered, unit, exposure.of(lowered, part), graph is not self.graph)
            self.calls_of.setdefault(unit, []).append(call)
            made.nodes.append(whole := Node(graph, call, tuple(inputs), None, inputs))
            for place, node in enumerate(part.outputs):
                known[node] = Node(graph, operator.getitem, (whole, place), None, [whole], serial=node.serial)
                made.nodes.append(known[node])
        made.outputs = map_nodes(graph.outputs, known.__getitem__)
        return made

    def _unit_for(self, lowered: Lowered, piece: Piece) -> Unit:
        units: MutableMapping[Hashable, Unit] = _shared if self.target.shares_blocks else self._own_units
        owner = repr(self.environment) if self.target.shares_blocks else piece.nodes[0]
        key = lowered.core.key, self.target.key, owner
        if (unit := units.get(key)) is None:
            unit = units[key] = Unit(lowered.core, self.target, self.environment)
        return unit


def _runs_its_bodies_plainly(node: Node) -> bool:
    """Whether a node simply calls its subgraphs, so that they may contain compiled pieces.

    Some of torch's higher-order ops trace theirs. A piece detects for itself if it is under a transform.
    """
    is_known = node.target in (COND, WHILE_LOOP, _torch.tag_activation_checkpoint) or callable(
        node.standalone_form
    )
    return is_known or not isinstance(node.target, _torch.HigherOrderOperator)


class _Exposure:
    """Finds which of a piece's tensors may be mutated between its forward and its backward."""

    def __init__(self, graph: Graph) -> None:
        shown = [*graph.parameters, *[node for node in graph.outputs if type(node) is Node]]
        shown += [part for node in graph.nodes if node.opaque or node.bodies for part in (node, *node.inputs)]
        self.shown = {node.memory for node in shown}
        self.last_writes = {target.memory: node.serial for node in graph.nodes for target in node.writes}

    def of(self, lowered: Lowered, piece: Piece) -> Exposed:
        last, count = piece.nodes[-1].serial, len(lowered.core.graph.inputs)
        memories = {place: node.memory for place, node in enumerate(lowered.origins) if node is not None}
        written = [place for place, memory in memories.items() if self.last_writes.get(memory, -1) > last]
        shown = [place for place, memory in memories.items() if memory in self.shown or place in written]
        return Exposed(frozenset(shown), tuple(place for place in written if place < count))
