"""Replacing a list whose length only the running graph knows by tensors, for export.

The items are stored as the rows of a tensor, and for each use of the list a `Layout` says which rows an item
adds. Nodes for the rows are put beside those for the list. A use that cannot be rewritten keeps the list
alive, and so is refused.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from typing import Any, cast

import attrs
import torch

from ..ir import metadata
from ..ir.graph import COND, WHILE_LOOP, Graph, Node, call_like, copy_nodes
from ..ir.metadata import TensorMeta
from ..lower.prune import prune
from ..recording import adding_to
from ..sizes import shapes, size_nodes
from ..tensors.operands import concatenated, select
from ..tensors.outcomes import check_form
from ..tensors.runtime_lists import RealList
from ..tracer import Tracer
from . import list_operations
from .growing_carries import taken, with_unknown_sizes

_CONCATENATE = torch.cat, torch.concat, torch.concatenate
_CPU = torch.device("cpu")


class _Unfit(Exception):
    pass


@attrs.frozen
class Layout:
    rows_of: Callable[..., torch.Tensor]  # Given an item, `axis`, `dtype` and `device`.
    axis: int | None = None
    dtype: torch.dtype = torch.int64
    device: torch.device = _CPU
    needs_grad: bool = False
    others: tuple[Any, ...] = attrs.field(default=(), eq=str)  # The sizes of a row.


def _layout(rows_of: Any, axis: int | None, meta: TensorMeta, without: int | None) -> Layout:
    others = tuple(size for place, size in enumerate(meta.shape) if place != without)
    if not all(map(_is_known, others)):
        raise _Unfit
    return Layout(rows_of, axis, meta.dtype, meta.device, meta.requires_grad, others)


def _is_known(size: Any) -> bool:
    return type(size) is int or size.node.has_hint()


def use_rows(t: Tracer, root: Graph) -> None:
    uses = [
        node for node in root.walk() if node.args and getattr(node.args[0], "target", None) is concatenated
    ]
    lists = _Lists(t, root)
    for node in uses:  # In this order, those within a loop are rewritten before it is copied.
        with contextlib.suppress(_Unfit):
            lists.rewrite(node)
    for node in root.walk():
        node.pure |= node.target is RealList or node.target == "append"
    prune(root)


class _Lists:
    def __init__(self, t: Tracer, root: Graph) -> None:
        self.t, self.done = t, dict[tuple[Node, Layout], Node]()
        self.owners = {body: node for node in root.walk() for body in node.bodies}
        self.written: dict[object, int] = {}  # The serial of the last write to each memory.
        for node in root.walk():
            for target in node.writes:
                self.written |= dict.fromkeys(_memories(target), node.serial)

    def rewrite(self, use: Node) -> None:
        given, meta = use.args[0], cast(Any, use.value)
        if use.target is len:
            use.become("size", self._of(given, Layout(list_operations.size)), 0, like=use)
        elif use.target is operator.getitem and type(meta) is TensorMeta:
            self._index(use, meta)
        elif use.target in (*_CONCATENATE, torch.stack, torch.tensor):
            named = use.kwargs or {}
            axis = (*use.args[1:], named.get("dim", named.get("axis", 0)))[0]
            if type(axis) is not int or named.keys() & {"out", "requires_grad"}:
                raise _Unfit
            axis %= len(meta.shape)
            rows_of = list_operations.number if use.target is torch.tensor else list_operations.data
            layout = _layout(rows_of, axis if use.target in _CONCATENATE else None, meta, axis)
            if rows_of is list_operations.data and not any(
                type(part) is not Node and part for part in given.args
            ):
                counted = self._of(given, layout if layout.axis is None else Layout(list_operations.size))
                _call(use, list_operations.require_some, counted, value=None).pure = False
            use.become(list_operations.joined, self._of(given, layout), axis, like=use)
            use.kwargs = None
            use.graph.nodes = [
                n for n in use.graph.nodes if n.target is not check_form or n.args[0] is not use
            ]

    def _index(self, use: Node, meta: TensorMeta) -> None:
        given, index = use.args
        self._require_unwritten(use, use)
        axis = next((axis for axis, size in enumerate(meta.shape) if not _is_known(size)), None)
        data = self._of(given, _layout(list_operations.data, axis, meta, axis))
        sizes = None if axis is None else self._of(given, Layout(list_operations.size, axis))
        use.become(list_operations.item, data, sizes, index, axis, like=use)

    def _require_unwritten(self, tensor: Node, reader: Node) -> None:
        """Give up the rewrite if `tensor` is mutated after `reader`, or in a loop's next round.

        The list's rows are a copy, which would miss that mutation.
        """
        memories = _memories(tensor)
        is_outer = any(memories & _memories(parameter) for parameter in reader.graph.parameters)
        serials = [self.written[memory] for memory in memories & self.written.keys()]
        if serials and (max(serials) > reader.serial or (is_outer and reader.target == "append")):
            raise _Unfit

    def _of(self, node: Node, layout: Layout) -> Node:
        if (node, layout) not in self.done:
            self.done[node, layout] = self._convert(node, layout)
        return self.done[node, layout]

    def _convert(self, node: Node, layout: Layout) -> Node:
        meta = self._described(layout)
        if node.target is concatenated:
            parts: list[Node] = []
            for part in node.args:
                parts += (
                    [self._of(part, layout)]
                    if type(part) is Node
                    else [self._rows(node, x, layout) for x in part]
                )
            return _call(node, torch.cat, parts, value=meta) if parts else self._blank(node, 0, layout)
        if node.target is select:
            return _call(
                node,
                list_operations.chosen,
                node.args[0],
                *[self._of(x, layout) for x in node.args[1:]],
                value=meta,
            )
        if node.target is RealList:
            return self._filled(node, layout)
        if node.target is operator.getitem and node.args[0].target is COND:
            branch, place = node.args
            sides = [self._of(body.outputs[place], layout) for body in branch.bodies]
            for body, side in zip(branch.bodies, sides):
                body.outputs.append(side)
            branch.value = (*branch.value, meta)
            return _call(node, operator.getitem, branch, len(branch.value) - 1, value=meta)
        for outer, inner in list(node.graph.captured.items()):
            if inner is node and not _appends(self.owners[node.graph], outer):
                return self._lifted(self._of(outer, layout), node.graph)
        raise _Unfit

    def _described(self, layout: Layout) -> TensorMeta:
        shape, needs_grad = (0, *layout.others), layout.needs_grad
        meta = TensorMeta(shape, (), layout.dtype, layout.device, needs_grad, not needs_grad)
        return with_unknown_sizes(self.t, meta, [0])

    def _rows(self, before: Node, item: Any, layout: Layout) -> Node:
        is_tensor = isinstance(getattr(item, "value", None), TensorMeta)
        if layout.rows_of is (list_operations.number if is_tensor else list_operations.data) or isinstance(
            item, tuple | list
        ):
            raise _Unfit
        if is_tensor:
            self._require_unwritten(item, before)
        return _call(
            before,
            layout.rows_of,
            item,
            layout.axis,
            layout.dtype,
            layout.device,
            value=self._described(layout),
        )

    def _blank(self, before: Node, count: Any, layout: Layout) -> Node:
        graph = before.graph
        root = self.t.recording.root
        root.numbers = {key: node for key, node in root.numbers.items() if node.target is None}
        later, root.nodes = root.nodes, []
        with adding_to(self.t, root):  # They follow from the sizes of inputs, so they can come first.
            sizes = [n if type(n) is int else size_nodes.node_for(self.t, n.node.expr) for n in layout.others]
        root.nodes += later
        sizes = [self._lifted(size, graph) if type(size) is Node else size for size in sizes]
        meta = self._described(attrs.evolve(layout, needs_grad=False))
        return _call(before, list_operations.blank, [count, *sizes], layout.dtype, layout.device, value=meta)

    def _lifted(self, node: Node, graph: Graph) -> Node:
        """The input of subgraph `graph` for the outer `node`, passed in through each enclosing op."""
        if node.graph is graph:
            return node
        owner = self.owners[graph]
        outer = self._lifted(node, owner.graph)
        if owner.target not in (COND, WHILE_LOOP):
            raise _Unfit
        if outer not in graph.captured:
            for body in owner.bodies:
                body.local(outer)
            owner.args, owner.inputs = (*owner.args[:-1], (*owner.args[-1], outer)), [*owner.inputs, outer]
        return graph.captured[outer]

    def _filled(self, run: Node, layout: Layout) -> Node:
        """The node for the tensor of rows that replaces `run`, a list that one loop appends to."""
        loop = next(
            (node for node in run.graph.nodes if node.target is WHILE_LOOP and _appends(node, run)), None
        )
        if loop is None:
            return self._blank(run, 0, layout)
        buffer = self._blank(loop, self._capacity(loop, run, layout), layout)
        length = self._count(loop, run, layout, buffer)
        count = call_like(loop, run.graph, "item", length, value=shapes.of(self.t).unbacked_size())
        result = call_like(loop, run.graph, taken, buffer, [0], [count], value=self._described(layout))
        place = run.graph.nodes.index(loop) + 1
        run.graph.nodes[place:place] = count, result
        return result

    def _count(self, loop: Node, run: Node, layout: Layout, buffer: Node | None) -> Node:
        """Make the appends to `run` count their rows in a new 0-d tensor, and give its node.

        They also write the rows into `buffer`, if there is one.
        """
        kind = torch.int64, layout.device
        length = _call(
            loop, list_operations.blank, [], *kind, value=metadata.intern_static(((), (), *kind, False, True))
        )
        for append in _appends(loop, run):
            graph = append.graph
            counter, into = (part and self._lifted(part, graph) for part in (length, buffer))
            write = _call(
                append,
                list_operations.add,
                counter,
                self._rows(append, append.args[1], layout),
                into,
                value=None,
            )
            write.pure, write.writes = False, tuple(filter(None, (counter, into)))
            while graph is not loop.graph:
                graph.mutates, graph = True, self.owners[graph].graph
        return length

    def _capacity(self, loop: Node, run: Node, layout: Layout) -> Node:
        body, size = loop.args[1], shapes.of(self.t).unbacked_size()
        is_single = layout.rows_of is not list_operations.data or layout.axis is None
        counts = [1 if is_single else node.args[1].value.shape[layout.axis] for node in _appends(loop, run)]
        is_flat = all(node.target is not WHILE_LOOP for node in body.walk())
        if body.most_rounds is not None and is_flat and all(type(count) is int for count in counts):
            return _call(loop, operator.mul, body.most_rounds, sum(counts), value=size)
        copy = self._rehearsal(loop)
        length = self._count(copy, run, layout, None)
        for node in copy.args[1].walk():
            if node.target == "append":
                node.become(operator.pos, 0, like=node)
        return _call(loop, "item", length, value=size)

    def _rehearsal(self, loop: Node) -> Node:
        """Insert a copy of `loop` before it, which runs only to count the rows that the buffer needs."""
        if loop.random or loop.writes:
            raise _Unfit
        graph = loop.graph
        (copy,) = copy_nodes(
            Graph(nodes=[loop], outputs=[loop]), Graph(), {part: part for part in loop.inputs}
        )
        copy.graph = graph
        graph.nodes.insert(graph.nodes.index(loop), copy)
        for node in Graph(nodes=[copy]).walk():
            if node.target is list_operations.add:
                node.pure, node.writes = True, ()
            for body in node.bodies:
                self.owners[body], body.parent = node, node.graph
        return cast(Node, copy)


def _memories(node: Node) -> set[object]:
    outers = [_memories(outer) for outer, inner in node.graph.captured.items() if inner is node]
    return {node, *(node.storage.memories() if node.storage else ())}.union(*outers)


def _call(before: Node, target: Any, *args: Any, value: Any) -> Node:
    node, nodes = call_like(before, before.graph, target, *args, value=value), before.graph.nodes
    nodes.insert(nodes.index(before), node)
    return node


def _appends(node: Node, run: Node) -> list[Node]:
    if node.target == "append":
        return [node] * (node.args[0] is run)
    return [
        found
        for body in node.bodies
        if run in body.captured
        for inner in body.nodes
        for found in _appends(inner, body.captured[run])
    ]
