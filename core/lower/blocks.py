"""Cutting a graph where alike calls begin and end, so that a compiler works through each kind once."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch

from ..ir import modes
from ..ir.graph import Graph, Node
from ..ir.metadata import TensorMeta
from ..locations import Location
from .gradients import is_unlinked_view
from .pieces import Piece

# A piece costs a compiler as much as some nodes do, and each crossing costs every call some microseconds.
_SMALLEST_BLOCK = 4
_LEAST_SAVING = 16  # In nodes, for one kind of block, and for each further piece that it leaves.
_MOST_LEFT = 0.5  # The share of the nodes that is still compiled.


def cut(graph: Graph, sizes: Sequence[Node]) -> list[Piece | Node] | None:
    """The graph as pieces, and nodes between them that are not worth compiling. None if that does not pay.

    Every piece takes the `sizes`, which are the inputs for the graph's symbols.
    """
    cutter = _Cutter(graph, sizes)
    blocks, parts, done = cutter.blocks(), list[Piece | Node](), 0
    if not blocks or any(node.differentiates for node in graph.nodes) or _has_unlinked_view(cutter.nodes):
        return None
    for span in [*sorted(blocks, key=lambda span: span.start), range(len(cutter.nodes), len(cutter.nodes))]:
        parts += cutter.between(range(done, span.start))
        parts += [blocks[span]] if span else []
        done = span.stop
    pieces = [part for part in parts if isinstance(part, Piece)]
    distinct = {piece.key: piece for piece in pieces}.values()
    pays = sum(piece.size for piece in distinct) <= _MOST_LEFT * sum(piece.size for piece in pieces)
    return parts if pays and all(map(_can_stand_alone, pieces)) else None


class _Cutter:
    def __init__(self, graph: Graph, sizes: Sequence[Node]) -> None:
        self.nodes, self.sizes = graph.live_nodes(), sizes
        self.last_uses = {part: place for place, node in enumerate(self.nodes) for part in node.inputs}
        self.last_uses |= {output: len(self.nodes) for output in graph.outputs if type(output) is Node}

    def piece(self, span: range) -> Piece:
        nodes = self.nodes[span.start : span.stop]
        own = set(nodes)
        taken = [part for node in nodes for part in node.inputs if part not in own]
        given = [node for node in nodes if self.last_uses.get(node, -1) >= span.stop]
        return Piece(nodes, list(dict.fromkeys([*taken, *self.sizes])), given)

    def _calls(self) -> set[range]:
        """The nodes of each call of a function, and of each op that has a body."""
        spans: dict[Location | Node, range] = {}
        for place, node in enumerate(self.nodes):
            whole = node.args[0] if node.target is operator.getitem and type(node.args[0]) is Node else node
            callers = itertools.islice(node.location.outward(), 1, None) if node.location else ()
            for call in *callers, *[whole] * bool(whole.bodies):
                spans[call] = range(spans[call].start if call in spans else place, place + 1)
        return set(spans.values())

    def blocks(self) -> dict[range, Piece]:
        """The longest calls that are alike."""
        by_length = collections.defaultdict(list)
        for span in self._calls():
            by_length[len(span)].append(span)
        chosen, taken = dict[range, Piece](), bytearray(len(self.nodes))
        for _, spans in sorted(by_length.items(), reverse=True):
            alike: dict[Hashable, dict[range, Piece]] = collections.defaultdict(dict)
            free_from = 0
            for span in sorted(spans, key=lambda span: span.start) if len(spans) > 1 else ():
                if (
                    span.start >= free_from
                    and not any(taken[span.start : span.stop])
                    and self._is_closed(span)
                ):
                    piece, free_from = self.piece(span), span.stop
                    alike[piece.work][span] = piece
            for found in (group for same in alike.values() for group in _with_common_outputs(same)):
                size, after = next(iter(found.values())).size, bytearray(taken)
                for span in found:
                    after[span.start : span.stop] = b"x" * len(span)
                more_pieces = max(1, _gaps(after) - _gaps(taken))
                if size >= _SMALLEST_BLOCK and (len(found) - 1) * size >= _LEAST_SAVING * more_pieces:
                    chosen, taken = chosen | found, after
        return chosen

    def _is_closed(self, span: range) -> bool:
        """Whether it leaves torch's modes as it finds them."""
        nodes = self.nodes[span.start : span.stop]
        switches = [node for node in nodes if node.target in modes.SWITCHES]
        if not switches:
            return True
        is_last = span.stop == len(self.nodes)
        return (
            (is_last or self.nodes[span.stop].modes is nodes[0].modes)
            and nodes[0].modes.are_ambient
            and all(
                self.last_uses.get(node, -1) < span.stop and set(node.inputs) <= set(switches)
                for node in switches
            )
        )

    def between(self, span: range) -> Iterator[Piece | Node]:
        """Switches of modes that reach over a block stay outside the pieces, and so do mere views."""
        runs = [span]
        if not self._is_closed(span):
            groups = itertools.groupby(span, lambda place: self.nodes[place].target in modes.SWITCHES)
            runs = [range(places[0], places[-1] + 1) for places in (list(group) for _, group in groups)]
        for run in runs:
            nodes = self.nodes[run.start : run.stop]
            yield from [self.piece(run)] if any(map(_computes, nodes)) else nodes


def _gaps(taken: bytearray) -> int:
    """How many runs of nodes lie outside the blocks."""
    return (b"x" + taken).count(b"x\0")


def _with_common_outputs(pieces: dict[range, Piece]) -> Iterable[dict[range, Piece]]:
    """Groups with one key. The last layer often gives less than the others, and may as well give as much.

    Only a tensor that requires grad must not leave unused.
    """
    places = [{place for place, node in enumerate(p.nodes) if node in p.outputs} for p in pieces.values()]
    wanted, groups = set().union(*places), collections.defaultdict[Hashable, dict[range, Piece]](dict)
    for (span, piece), own in zip(pieces.items(), places):
        more = [piece.nodes[place].value for place in wanted - own]
        if more and all(type(value) is TensorMeta and not value.requires_grad for value in more):
            piece = attrs.evolve(piece, outputs=[piece.nodes[place] for place in sorted(wanted)])
        groups[piece.key][span] = piece
    return groups.values()


def _has_unlinked_view(nodes: Sequence[Node]) -> bool:
    """If it left a piece, it would be made again with a history."""
    return any(map(is_unlinked_view, nodes)) and any(node.modes.grad and _computes(node) for node in nodes)


def _computes(node: Node) -> bool:
    is_view = node.storage is not None and any(part.storage is node.storage for part in node.inputs)
    is_new = isinstance(node.value, TensorMeta) and not is_view and node.target is not operator.getitem
    return is_new or bool(node.writes or node.bodies) or isinstance(node.value, tuple | list)


def _can_stand_alone(piece: Piece) -> bool:
    """A compiler must know what crosses exactly, and takes it that what it writes is shared with nothing."""
    written = {target.storage or target for node in piece.nodes for target in node.writes}
    memories = [node.storage or node for node in piece.inputs]
    return all(_is_certain(node.value) for node in (*piece.inputs, *piece.outputs)) and not any(
        memory in written and (node.target is not None or memories.count(memory) > 1)
        for node, memory in zip(piece.inputs, memories)
    )


def _is_certain(value: Any) -> bool:
    if type(value) is TensorMeta:
        return not value.vague and value.layout is torch.strided and all(map(_is_certain, value.shape))
    return type(value) is int or (type(value) is torch.SymInt and value.node.has_hint())
