"""Cutting a graph into the pieces that are compiled. The nodes between them stay eager.

The order of the nodes never changes, so a piece can always be run as the nodes that it was cut from.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator

import attrs

from .. import _torch
from ..ir import assertions, modes
from ..ir.graph import Graph, Node, map_nodes
from ..ir.metadata import TensorMeta, general_hint_of, hint_of, strides_in_order
from ..lower.gradient_reachability import data_behind
from . import blocks, compilable, random_draws
from .cached_casts import Casts, casts_in
from .gradient_flow import (
    Flow,
    decides_a_cut,
    detaches,
    flow_of,
    history_of_pass,
    is_freed_by_a_pass,
    saves_its_result,
)
from .pieces import Piece, Spans

# In bytes. A write of more than the first is worth a cut, and a check copies what a piece writes.
_LARGE_WRITE, _MOST_WRITTEN = 2**16, 2**26


@attrs.frozen
class Strategy:
    is_checked: bool  # Its pieces must be functions of their inputs, which may be run twice.
    follows_gradients: bool  # The compiler makes one node of autograd for a piece.
    shares_blocks: bool
    splits_passes: bool = False  # If that lets blocks be shared, autograd itself runs a backward pass.


@attrs.frozen
class Partition:
    parts: list[Piece | Node]
    flow: Flow
    whole: set[Node]  # Their bodies stay eager too.
    casts: Casts


def partition(graph: Graph, strategy: Strategy) -> Partition:
    cutter = _Cutter(graph, strategy)
    while True:
        runs = cutter.runs()
        if not cutter.give_up_on_split_passes(runs):
            break
    if strategy.splits_passes and cutter.histories and not cutter.blocks:
        return partition(graph, attrs.evolve(strategy, splits_passes=False))
    pieces = {run.start: cutter.blocks.get(run) or cutter.spans.piece(run) for run in runs}
    counts = {start: sum(map(_work_in, piece.nodes)) for start, piece in pieces.items()}
    # One operation gains nothing from a compiler, but a graph that is no more than that is still given to it.
    least = 2 if strategy.is_checked and sum(counts.values()) > 1 and max(counts.values()) > 1 else 1
    parts, place = list[Piece | Node](), 0
    while place < len(cutter.nodes):
        is_piece = counts.get(place, 0) >= least
        parts.append(pieces[place] if is_piece else cutter.nodes[place])
        place += len(pieces[place].nodes) if is_piece else 1
    return Partition(parts, cutter.flow, cutter.whole, cutter.casts)


def _work_in(node: Node) -> int:
    return 2 if node.bodies or node.differentiates else compilable.computes(node)


def bytes_of(node: Node) -> float:
    if type(node.value) is not TensorMeta:
        return math.inf
    sizes = [hint_of(size) for size in node.value.shape]
    return math.prod(math.inf if size is None else size for size in sizes) * node.value.dtype.itemsize


def is_unwatched(writer: Node, target: Node) -> bool:
    """Whether autograd misses `writer`'s mutation of `target`: through `.data`, or of a norm's statistics."""
    return data_behind(target) is not None or writer.rules.mutates_statistics


class _Cutter:
    def __init__(self, graph: Graph, strategy: Strategy) -> None:
        self.graph, self.strategy, self.spans = graph, strategy, Spans(graph)
        self.nodes = self.spans.nodes
        self.places = {node: place for place, node in enumerate(self.nodes)}
        self.histories = {node: history_of_pass(graph, node) for node in self.nodes if node.differentiates}
        self.blocks: dict[range, Piece] = {}
        self.eager = {*self._unfit(), *(self.histories if strategy.splits_passes else ())}
        self.casts = casts_in(graph, self.nodes) if strategy.is_checked else Casts()
        self.eager.update(self.casts.eager)
        # The history of such a pass begins at casts that are made outside its piece.
        self.eager.update(x for x, history in self.histories.items() if history & self.casts.taken.keys())
        self.flow = flow_of(graph, self.nodes, self.eager)
        self.with_history = {
            x.memory for x in (*graph.parameters, *self.nodes) if self.flow.may_require_grad(x)
        }
        self.whole = set(self._reading_overwritten_data() if strategy.follows_gradients else ())
        if strategy.follows_gradients:
            self.eager.update(self._with_results_apart(), self.whole)
            # A compiler would trace a custom op's backward once, and build in the state that it reads.
            self.eager.update(x for x in self.nodes if x.opaque and self.flow.is_recorded(x))
            self.eager.update(self._giving_history_to_detached_tensors())
            self.eager.update(self._with_second_derivatives_that_show(), self._with_two_backwards())

    def _unfit(self) -> Iterator[Node]:
        is_checked, is_dual = self.strategy.is_checked, False
        acts = any(node.writes or node.random or node.opaque for node in self.nodes)
        written = {target.memory for node in self.graph.walk() for target in node.writes}
        shown = {node.memory for node in self.graph.outputs if type(node) is Node}
        shown.update(x.memory for node in self.nodes if node.opaque or node.bodies for x in node.inputs)
        for node in self.nodes:
            if node.may_copy and (not is_checked or node.memory in shown or _is_among(node, written)):
                yield node
            is_dual = node.target is modes.enter_dual_level or (
                is_dual and node.target is not modes.exit_dual_level
            )
            if is_dual or node.modes.ambient.forward_ad or not compilable.can_compile(node, is_checked):
                yield node
            elif (
                node.run is assertions.check and acts and not is_checked
            ):  # Its piece could not be run again.
                yield node

    def _giving_history_to_detached_tensors(self) -> Iterator[Node]:
        """The nodes that mutate a detached tensor's memory and so give it a `grad_fn`. They stay eager.

        An alias that leaves a piece is remade outside it, and so would lack that history.
        """
        detached = {node.memory for node in self.nodes if detaches(node)}
        for node in self.nodes:
            if any(target.memory in detached for target in node.writes) and self.flow.is_recorded(node):
                yield from [node] * (not node.differentiates and not _is_norm(node))

    def _with_results_apart(self) -> Iterator[Node]:
        """The nodes with several results, of which a backward pass may need one and not another."""
        reached = collections.defaultdict(set)
        for node in self.nodes:
            if compilable.is_item(node) and not compilable.is_alias(node) and self.flow.reached_by[node]:
                reached[node.inputs[0]].add(self.flow.reached_by[node])
        yield from (node for node, sets in reached.items() if len(sets) > 1)

    def _with_second_derivatives_that_show(self) -> Iterator[Node]:
        """The nodes that save their result for the backward, where the program can see or hook that result.

        They stay eager: a second derivative goes through the saved result, and a hook may meet it there.
        """
        hooked = [
            part for node in self.eager if node.value is None or node.differentiates for part in node.inputs
        ]
        shown = {node.memory for node in (*self.graph.outputs, *hooked) if type(node) is Node}
        for node in self.nodes if self.strategy.is_checked else ():
            if node.memory in shown and decides_a_cut(node, self.flow) and saves_its_result(node):
                yield node

    def _with_two_backwards(self) -> Iterator[Node]:
        """The operations whose traced backward would differ after the program wrote to their operand."""
        shown = {x.memory for x in (*self.graph.parameters, *self.graph.outputs) if type(x) is Node}
        for node in self.nodes if self.strategy.is_checked else ():
            inner = [part for body in node.bodies for part in body.walk()]
            if any(map(_has_two_backwards, [node, *inner])) and self.flow.is_recorded(node):
                yield from [node] * any(part.memory in shown for part in node.inputs)

    def _reading_overwritten_data(self) -> Iterator[Node]:
        """The nodes whose backward may read data that is overwritten without autograd noticing.

        Such a write goes through `.data` or to a norm's statistics, later in this call or in the next.
        If it comes later in this call, the node that writes is yielded too.
        """
        readers: dict[object, list[Node]] = collections.defaultdict(list)
        writers: dict[object, list[Node]] = collections.defaultdict(list)
        for node in self.nodes:
            unwatched = [target.memory for target in node.writes if is_unwatched(node, target)]
            for memory in unwatched:
                writers[memory].append(node)
            if self.flow.is_recorded(node) and not compilable.is_alias(node):
                for memory in {part.memory for part in (node, *node.inputs)}.difference(unwatched):
                    readers[memory].append(node)
        lasting = {node.memory for node in self.graph.parameters}
        for memory, nodes in writers.items():
            for node, reader in itertools.product(nodes, readers[memory]):
                if reader.serial < node.serial and not self._is_passed(reader, node.serial):
                    yield from (reader, node)
                elif memory in lasting and not self._is_passed(reader, math.inf):
                    yield reader

    def _is_passed(self, node: Node, serial: float) -> bool:
        """Whether no backward pass can go through `node` after the node with this serial."""
        passes = [last for last, history in self.histories.items() if node in history]
        if any(last.serial > serial for last in passes):
            return False
        return any(last.frees for last in passes) or not self.flow.reached_by[node]

    def _span_of_pass(self, node: Node) -> range:
        inner = [self.places[part] for part in self.histories[node] if not self._is_source(part)]
        return range(min(inner, default=self.places[node]), self.places[node] + 1)

    def _is_source(self, node: Node) -> bool:
        return node not in self.places or (node in self.eager and getattr(node.value, "is_leaf", False))

    def give_up_on_split_passes(self, runs: list[range]) -> bool:
        """Make eager each traced backward call that cannot be compiled with its forward. True if any was.

        A compiled backward call needs its whole autograd history in its own piece.
        """
        split = []
        for node, history in self.histories.items():
            span = self._span_of_pass(node)
            run = next((run for run in runs if span.start in run and span[-1] in run), None)
            has_earlier = any(self._is_source(x) and not getattr(x.value, "is_leaf", False) for x in history)
            is_read = run is not None and any(
                self.flow.reached_by[user] and not self.flow.spent.isdisjoint(user.inputs)
                for user in self.nodes[run.start : run.stop]
            )
            leaving = history.intersection(self.spans.piece(run).outputs) if run and node.frees else ()
            is_read |= not all(is_freed_by_a_pass(self.graph, x) for x in leaving if x in self.flow.spent)
            split += [node] * (node not in self.eager and (run is None or has_earlier or is_read))
        self.eager.update(split)
        return bool(split)

    def runs(self) -> list[range]:
        self.eager.update(
            [node for node in self.nodes if compilable.is_item(node) and node.inputs[0] in self.eager]
        )
        self.flow = flow_of(self.graph, self.nodes, self.eager)
        cuts = set(self._gradient_cuts()) if self.strategy.follows_gradients else set()
        cuts.update(self._after_reading_back())
        self.blocks = self._alike_blocks(cuts) if self.strategy.shares_blocks else {}
        cuts.update(edge for span in self.blocks for edge in (span.start, span.stop))
        apart: set[Node] = set()
        while True:
            runs = self._between(cuts, self.eager | apart)
            count = len(cuts) + len(apart)
            for run in runs:
                apart.update(self._open_regions(run))
            if count == len(cuts) + len(apart) and self.strategy.is_checked:
                for run in runs:
                    while run:
                        run = self._isolate_writes(run, cuts, apart)
            if count == len(cuts) + len(apart):
                return runs

    def _alike_blocks(self, cuts: set[int]) -> dict[range, Piece]:
        """Find repeated blocks between the eager nodes and `cuts`.

        If there are none, try again, letting blocks span the program's own launches of Triton kernels.
        """

        def within(eager: set[Node]) -> dict[range, Piece]:
            runs = self._between(cuts, eager)
            runs = [run for run in runs if not any(self.nodes[place].differentiates for place in run)]
            return {span: piece for run in runs for span, piece in blocks.blocks_in(self.spans, run).items()}

        launches = {node for node in self.eager if node.target is _torch.triton_kernel_wrapper_mutation}
        return within(self.eager) or (within(self.eager - launches) if launches else {})

    def _after_reading_back(self) -> Iterator[int]:
        has_read = False
        for place, node in enumerate(self.nodes):
            if not compilable.is_item(node):
                yield from [place] * has_read
                has_read = compilable.reads_data_back(node)

    def _between(self, cuts: set[int], eager: set[Node]) -> list[range]:
        runs, start = [], 0
        for place, node in enumerate([*self.nodes, None]):
            whole = node.inputs[0] if node is not None and compilable.is_item(node) else node
            is_eager = whole is None or whole in eager
            if is_eager or (place in cuts and whole is node):
                runs.append(range(start, place))
                start = place + is_eager
        return [run for run in runs if run]

    def _gradient_cuts(self) -> Iterator[int]:
        """The node indices at which to cut, because another set of results sends gradients from there on.

        A view that the program can see is remade outside its piece, so there is also a cut before its use.
        """
        before, shown_views = 0, set[Node]()
        for place, node in enumerate(self.nodes):
            uses_a_view = not shown_views.isdisjoint(node.inputs)
            if node in self.eager:
                before, shown_views = 0, set()
            elif node.frees:
                before = -1  # What follows must see that the history is spent.
            elif decides_a_cut(node, self.flow):
                if uses_a_view or before not in (0, self.flow.reached_by[node]):
                    shown_views = set()
                    yield place
                before = self.flow.reached_by[node]
            elif self.flow.reached_by[node] and (
                uses_a_view or (node in self.flow.bits and not node.is_operand)
            ):
                shown_views.add(node)

    def _open_regions(self, run: range) -> Iterator[Node]:
        """The nodes of `run` that must stay eager because the piece lacks something that they need.

        These are autocast switches whose other end is outside it, and draws of unknown shape or strides.
        """
        piece = self.spans.piece(run)
        sizes = size_readers(piece.inputs)
        for node in piece.nodes:
            if node.target is modes.exit_autocast and node.inputs[0] in piece.inputs:
                yield node
            elif node.target is modes.enter_autocast and node in piece.outputs:
                yield node
            elif self.strategy.is_checked and node.random and not node.differentiates:
                meta = compilable.draw_of(node).meta  # type: ignore[union-attr]
                symbols = [size.node.expr.free_symbols for size in meta.shape if type(size) is not int]
                if random_draws.order_of(meta) is None or not set().union(*symbols) <= sizes.keys():
                    yield node

    def _isolate_writes(self, run: range, cuts: set[int], apart: set[Node]) -> range:
        """Add the first cut or eager node that the mutations in `run` need, and give the range left to scan.

        A *careful* piece, one that may fail or has a backward, writes to copies of its inputs. Mutations for
        which that would be costly or wrong are kept out of such a piece.
        """
        made, written, watched, total = set[object](), set[object](), set[object](), 0.0
        is_careful = needs_the_real_inputs = has_passed = False
        passes = [node for node in self.nodes[run.start : run.stop] if node.differentiates]
        # A copy of one of these would have other strides.
        with_gaps = {
            x.memory
            for x in self.spans.piece(run).inputs
            if type(x.value) is TensorMeta and not _is_dense(x.value)
        }
        in_a_pass = set(itertools.chain(*[self._span_of_pass(node)[1:] for node in passes]))
        for place in run:
            node = self.nodes[place]
            sizes = {target.memory: bytes_of(target) for target in node.writes if target.memory not in made}
            needs_care = node.validates or decides_a_cut(node, self.flow)
            cannot_be_copied = not (self.with_history.isdisjoint(sizes) and with_gaps.isdisjoint(sizes))
            # What follows a pass is an optimizer's work: many writes, however small.
            is_real = cannot_be_copied or any(size > _LARGE_WRITE or has_passed for size in sizes.values())
            gains_history = not node.differentiates and self.flow.is_recorded(node) and not _is_norm(node)
            # Autograd would save the copy, and miss a later write to the input itself.
            read = {part.memory for part in node.inputs}
            copies = read.difference(sizes) & written
            if node.rules.mutates_statistics:  # Only a copy that norms alone write has the input's version.
                copies |= read & watched
            saves_a_copy = bool(copies) and decides_a_cut(node, self.flow)
            is_full = total > _MOST_WRITTEN and not written.issuperset(sizes)
            if (sizes and gains_history) or (
                cannot_be_copied if place in in_a_pass else is_real and needs_care
            ):
                apart.add(node)
                return range(place + 1, run.stop)
            if saves_a_copy and place in in_a_pass:
                saved = written.intersection(part.memory for part in node.inputs)
                earlier = self.nodes[run.start : place]
                apart.update(x for x in earlier if any(target.memory in saved for target in x.writes))
                return range(0)
            is_mixed = (is_real and is_careful) or (needs_care and needs_the_real_inputs)
            can_cut = place not in in_a_pass and place != run.start and not compilable.is_item(node)
            if can_cut and (is_mixed or saves_a_copy or is_full):
                cuts.add(place)
                return range(place, run.stop)
            total += sum(size for memory, size in sizes.items() if memory not in written)
            written.update(sizes)
            watched.update(x.memory for x in node.writes if x.memory in sizes and not is_unwatched(node, x))
            is_careful |= needs_care
            needs_the_real_inputs |= is_real
            has_passed |= node.differentiates
            if not (node.writes or compilable.is_alias(node) or node.is_operand):
                made.add(node.memory)
        return range(0)


def _has_two_backwards(node: Node) -> bool:
    if node.rules.two_backwards != "unary":
        return node.rules.two_backwards == "always"
    operands = list[Node]()
    map_nodes((node.args, node.kwargs), lambda x: operands.append(x) if type(x.value) is TensorMeta else None)
    return len(operands) == (len(node.value) if isinstance(node.value, tuple | list) else 1)


def _is_dense(meta: TensorMeta) -> bool:
    if (order := random_draws.order_of(meta)) is None:
        return False
    shape, strides = (list(map(general_hint_of, numbers)) for numbers in (meta.shape, meta.strides))
    dense = strides_in_order(shape, order) if None not in shape else ()
    return bool(dense or not shape) and all(a == b or n == 1 for a, b, n in zip(strides, dense, shape))


def _is_among(node: Node, memories: set[object]) -> bool:
    """Whether `node` or its first operand may alias one of the storages in `memories`."""
    pending, seen = [node.memory, node.inputs[0].memory], set[object]()
    while pending:
        seen.add(memory := pending.pop())
        pending += [other for other in getattr(memory, "may_be", ()) if other not in seen]
    return any(memory in seen or seen.intersection(getattr(memory, "may_be", ())) for memory in memories)


def _is_norm(node: Node) -> bool:
    return all(is_unwatched(node, target) and data_behind(target) is None for target in node.writes)


def size_readers(inputs: list[Node]) -> dict[object, tuple[int, int | None]]:
    """Maps each symbolic size among `inputs` to (input index, axis). The axis is None for a SymInt input."""
    found: dict[object, tuple[int, int | None]] = {}
    for place, node in enumerate(inputs):
        sizes = enumerate(node.value.shape) if type(node.value) is TensorMeta else [(None, node.value)]
        for axis, size in sizes:
            if compilable.is_size(size) and type(size) is not int:
                found.setdefault(size.node.expr, (place, axis))  # type: ignore[union-attr]
    return found
