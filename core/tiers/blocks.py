"""Finding repeated calls, such as layers, among consecutive nodes, so that each kind is compiled once."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Hashable, Iterable

import attrs

from ..ir import modes
from ..ir.graph import Node
from ..ir.metadata import TensorMeta
from ..locations import Location
from .pieces import Piece, Spans

# A piece costs a compiler as much as some nodes do, and each crossing costs every call some microseconds.
_SMALLEST_BLOCK = 4
_LEAST_SAVING = 16  # In nodes, for one kind of block, and for each further piece that it leaves.
_MOST_LEFT = 0.5  # The share of the nodes that is still compiled.


def blocks_in(spans: Spans, run: range) -> dict[range, Piece]:
    """The longest repeated calls in `run`, as pieces by their node ranges. Empty if too little is saved."""
    by_length = collections.defaultdict(list)
    for span in _calls(spans.nodes, run):
        by_length[len(span)].append(span)
    chosen, taken = dict[range, Piece](), bytearray(b"x" * run.start + b"\0" * len(run))
    for _, candidates in sorted(by_length.items(), reverse=True):
        alike: dict[Hashable, dict[range, Piece]] = collections.defaultdict(dict)
        free_from = 0
        for span in sorted(candidates, key=lambda span: span.start) if len(candidates) > 1 else ():
            if span.start >= free_from and not any(taken[span.start : span.stop]):
                piece = spans.piece(span)
                if _can_stand_alone(piece):
                    alike[piece.work][span], free_from = piece, span.stop
        for found in (group for same in alike.values() for group in _with_common_outputs(same)):
            size, after = next(iter(found.values())).size, bytearray(taken)
            for span in found:
                after[span.start : span.stop] = b"x" * len(span)
            more_pieces = max(1, _gaps(after) - _gaps(taken))
            if size >= _SMALLEST_BLOCK and (len(found) - 1) * size >= _LEAST_SAVING * more_pieces:
                chosen, taken = chosen | found, after
    distinct = {piece.key: piece for piece in chosen.values()}.values()
    saved = sum(piece.size for piece in chosen.values()) - sum(piece.size for piece in distinct)
    return chosen if saved >= (1 - _MOST_LEFT) * spans.piece(run).size else {}


def _calls(nodes: list[Node], run: range) -> set[range]:
    """The range of nodes of each Python function call within `run`, and of each op that has a body."""
    spans: dict[Location | Node, range] = {}
    for place in run:
        node = nodes[place]
        whole = node.args[0] if node.target is operator.getitem and type(node.args[0]) is Node else node
        callers = itertools.islice(node.location.outward(), 1, None) if node.location else ()
        for call in *callers, *[whole] * bool(whole.bodies):
            spans[call] = range(spans[call].start if call in spans else place, place + 1)
    return set(spans.values())


def _gaps(taken: bytearray) -> int:
    """The number of runs of consecutive nodes that no block has taken."""
    return (b"x" + taken).count(b"x\0")


def _with_common_outputs(pieces: dict[range, Piece]) -> Iterable[dict[range, Piece]]:
    """Group pieces with the same operations by key, after adding outputs so that more of them match.

    The last layer often has fewer outputs than the others. An added output must not require grad.
    """
    places = [{place for place, node in enumerate(p.nodes) if node in p.outputs} for p in pieces.values()]
    wanted, groups = set().union(*places), collections.defaultdict[Hashable, dict[range, Piece]](dict)
    for (span, piece), own in zip(pieces.items(), places):
        more = [piece.nodes[place].value for place in wanted - own]
        if more and all(type(value) is TensorMeta and not value.requires_grad for value in more):
            piece = attrs.evolve(piece, outputs=[piece.nodes[place] for place in sorted(wanted)])
        groups[piece.key][span] = piece
    return groups.values()


def _can_stand_alone(piece: Piece) -> bool:
    """Whether a block can be a piece of its own.

    No autocast region may cross its edge, and each input that it mutates must be an unaliased graph input.
    """
    written = {target.memory for node in piece.nodes for target in node.writes}
    memories = [node.memory for node in piece.inputs]
    return not any(
        node.target is modes.enter_autocast for node in (*piece.inputs, *piece.outputs)
    ) and not any(
        memory in written and (node.target is not None or memories.count(memory) > 1)
        for node, memory in zip(piece.inputs, memories)
    )
