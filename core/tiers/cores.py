"""Splitting a piece into its *core*, which a compiler gets, and the eager graph that runs around the core.

A core that is to be checked is a pure function of its inputs. It draws nothing, and each of its results is a
new tensor. If it may fail or has a backward, it also writes nothing, but gives the new values as results. The
draws, the views and those writes are left to the graph around it. The captured graph is not changed.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs
import torch

from .. import _torch
from ..ir import modes, validation
from ..ir.graph import Graph, Node, copy_nodes, left_out, map_nodes
from ..ir.metadata import TensorMeta
from ..ir.modes import Modes
from ..locations import Location
from . import compilable, random_draws
from .cached_casts import Cast
from .gradient_flow import detaches
from .partition import Partition, is_unwatched, size_readers
from .pieces import Piece, key_of


@attrs.frozen(eq=False, slots=False)
class Core:
    graph: Graph  # Run eagerly, it is what compiled code must agree with.
    modes: Modes  # It is called in these.
    uncertain: frozenset[int]  # The inputs whose strides and requires_grad only a call shows.
    written: tuple[int, ...]  # The inputs that it writes in place.
    needs_grad: bool  # A result may have a backward.
    validates: bool
    # Copies of a norm's statistics. Plain autograd saves those, so a later write must fail its backward.
    statistics: tuple[int, ...] = ()
    hidden: tuple[int, ...] = ()  # The inputs that the program cannot see or write: draws, casts and copies.

    @functools.cached_property
    def key(self) -> Hashable:
        graph = self.graph
        facts = self.modes, self.uncertain, self.needs_grad, self.hidden
        return key_of(graph.nodes, graph.inputs, graph.outputs), *facts

    @functools.cached_property
    def uses_autograd(self) -> bool:
        return self.needs_grad or any(node.differentiates or node.bodies for node in self.graph.nodes)

    @property
    def location(self) -> Location | None:
        return next((node.location for node in self.graph.nodes if node.location), None)


@attrs.frozen
class Lowered:
    core: Core
    around: Graph  # It takes and gives what the piece does, and also takes the `casts`.
    call: Node  # In that graph, of the core. It has no target yet.
    # What each input and then each result of the core is in the piece. None for a draw or a copy.
    origins: list[Node | None]
    casts: list[Cast]
    casts_anew: bool  # It is right only if the call is in no autocast block of the caller's.


def lower(piece: Piece, cut: Partition, is_checked: bool, is_nested: bool) -> Lowered:
    return _Lowering(piece, cut, is_checked).lowered(is_nested)


def _append(graph: Graph, target: Any, *args: Any, like: Node, value: Any = None) -> Node:
    node = Node(graph, value=value)
    node.become(target, *args, like=like)
    node.pure = False
    graph.nodes.append(node)
    return node


class _Lowering:
    def __init__(self, piece: Piece, cut: Partition, is_checked: bool) -> None:
        flow = cut.flow
        self.piece, self.flow, self.casts, self.is_checked = piece, flow, cut.casts, is_checked
        self.taken_casts: dict[Cast, Node] = {}
        self.first, self.own = piece.nodes[0], set(piece.nodes)
        self.core, self.around = Graph(), Graph()
        self.inside: dict[Node, Any] = {}
        self.outside: dict[Node, Any] = {node: self.around.add_input(node.value) for node in piece.inputs}
        self.arguments: list[Node] = []
        self.origins: list[Node | None] = []
        self.grad = self.first.modes.grad  # The grad mode at the end of `around` so far.
        self.exported: dict[Node, bool] = {}  # The core's outputs, and whether a gradient may reach each.
        self.with_history: set[Node] = set()  # Those that do not only leave detached.
        last = piece.nodes[-1].serial
        for node in piece.outputs:
            needs_grad = flow.last_reached_from.get(node, -1) > last
            self._export(node, needs_grad, needs_grad or flow.last_seen_at.get(node, -1) > last)

    def _export(self, node: Node, needs_grad: bool, has_history: bool = True) -> None:
        """Make `node` an output of the core. For a view or in-place result, a checked core gives its base."""
        if node not in self.own:
            return
        if self._is_made_again(node):
            for part in node.inputs:
                self._export(part, needs_grad and node.target != "size", has_history and not detaches(node))
        elif (operand := self._written_operand(node)) is not None:
            self._export(operand, needs_grad, has_history)
        else:
            self.exported[node] = self.exported.get(node, False) or needs_grad
            self.with_history.update([node] * has_history)

    def _is_made_again(self, node: Node) -> bool:
        if not self.is_checked:
            return False
        if type(node.value) in (tuple, list):
            return True  # It is asked only of one that gives views.
        if compilable.is_item(node):
            return compilable.is_alias(node) and not node.inputs[0].writes
        return compilable.is_alias(node) or compilable.is_number(node)

    def _written_operand(self, node: Node) -> Node | None:
        """The operand that the in-place `node` mutates and returns, if any. None for an unchecked core."""
        writer = node.inputs[0] if compilable.is_item(node) else node
        if not self.is_checked or node.storage is None:
            return None
        found = [target for target in writer.writes if target.storage is node.storage]
        is_listed = len(found) > 1 and writer is not node and type(writer.args[0]) in (tuple, list)
        return writer.args[0][node.args[1]] if is_listed else next(iter(found), None)

    def lowered(self, is_nested: bool) -> Lowered:
        nodes, flow = self.piece.nodes, self.flow
        needs_grad = any(self.exported.values())
        validates = self.is_checked and any(node.validates for node in Graph(nodes=list(nodes)).walk())
        writes = [(node, target) for node in nodes for target in node.writes]
        memories = {target.memory for _, target in writes}
        written = [node for node in self.piece.inputs if node.memory in memories]
        watched = {target.memory for node, target in writes if not is_unwatched(node, target)}
        staged = written if self.is_checked and (needs_grad or validates) else []
        uses_autograd = needs_grad or any(node.differentiates or node.bodies for node in nodes)
        grad = uses_autograd and any(node.modes.grad for node in nodes) if self.is_checked else self.grad
        of_norms = {target.memory for node, target in writes if node.rules.mutates_statistics} - watched
        statistics = [node for node in staged if needs_grad and node.memory in of_norms]
        copiers = {node: _clone_with_version if node in statistics else "clone" for node in staged}

        for node in self.piece.inputs:
            # The backward must find the data as it was.
            given = self._call(copiers[node], self.outside[node]) if needs_grad and node in staged else None
            self.inside[node] = self._take(given or self.outside[node], node, None if given else node)
        casts = list(dict.fromkeys(cast for node in nodes for cast in self.casts.taken.get(node, ())))
        for cast in casts:
            given = self.around.add_input(cast.meta)
            self.taken_casts[cast] = self._take(given, given, None)
        for node in staged:
            self.inside[node] = _append(
                self.core, copiers[node], self.inside[node], like=self.first, value=node.value
            )
        self._copy_nodes(grad, keeps_switches=uses_autograd or not self.is_checked)
        self.core.outputs += [self._result(node, is_reached) for node, is_reached in self.exported.items()]
        self.core.outputs += [self.inside[node] for node in staged]
        self.origins += [*self.exported, *[None] * len(staged)]

        hidden = [self.outside[node] for node in written if node.memory not in watched and self.is_checked]
        versions = self._call(_versions_of, hidden) if hidden else None
        self._switch(grad)
        call = self._call(None, *self.arguments)
        results = [self._call(operator.getitem, call, place) for place in range(len(self.core.outputs))]
        for node, result in zip(self.exported, results):
            self.outside[node] = (
                self._call(spent, result) if node in flow.spent and node in self.with_history else result
            )
        if staged:
            self._call(_torch.foreach_copy, [self.outside[node] for node in staged], results[-len(staged) :])
        if versions is not None:
            self._call(_restore_versions, versions)
        self.grad = self.grad if self.is_checked else self._final_grad()
        self.around.outputs = list(map(self._again, self.piece.outputs))
        self._switch(self._final_grad())

        uncertain = frozenset(
            place
            for place, node in enumerate([*self.piece.inputs, *[cast.weight for cast in casts]])
            if type(node.value) is TensorMeta
            and (is_nested or node.value.path_dependent or node.memory in flow.rewritten)
        )
        in_place = tuple(self.piece.inputs.index(node) for node in written if node not in staged)
        core = Core(
            self.core,
            self.first.modes.changed(grad=grad),
            uncertain,
            in_place,
            needs_grad,
            validates,
            tuple(map(self.piece.inputs.index, statistics)),
            tuple(place for place in range(len(self.arguments)) if self.origins[place] is None),
        )
        casts_anew = not self.casts.short_lived.isdisjoint(nodes)
        return Lowered(core, self.around, call, self.origins, casts, casts_anew)

    def _call(self, target: Any, *args: Any) -> Node:
        return _append(self.around, target, *args, like=self.first)

    def _switch(self, grad: bool) -> None:
        if grad != self.grad:
            self._call(modes.set_grad, grad)
            self.grad = grad

    def _final_grad(self) -> bool:
        switches = [node.args[0] for node in self.piece.nodes if node.target is modes.set_grad]
        return bool(switches[-1] if switches else self.first.modes.grad)

    def _take(self, given: Node, like: Node, origin: Node | None) -> Node:
        """Add an input to the core, with the metadata of `like`. The graph around it passes `given`."""
        self.arguments.append(given)
        self.origins.append(origin)
        made = self.core.add_input(like.value, like.name)
        if origin is not None:
            made.is_static, made.has_static_address = like.is_static, like.has_static_address
        return made

    def _copy_nodes(self, grad: bool, keeps_switches: bool) -> None:
        if keeps_switches and grad != self.first.modes.grad:
            _append(self.core, modes.set_grad, self.first.modes.grad, like=self.first)
        for node in self.piece.nodes:
            if node.target is modes.set_grad and not keeps_switches:
                continue
            casts = {cast.weight: self.taken_casts[cast] for cast in self.casts.taken.get(node, ())}
            weights = {weight: self.inside[weight] for weight in casts}
            self.inside |= casts
            if self.is_checked and node.random and not node.differentiates:
                self.inside[node] = self._with_draw_outside(node)
            else:
                copy_nodes(Graph(nodes=[node], outputs=[node]), self.core, self.inside)
            self.inside |= weights
        if keeps_switches and self.is_checked and grad != self._final_grad():
            _append(self.core, modes.set_grad, grad, like=self.first)

    def _with_draw_outside(self, node: Node) -> Node:
        draw: Any = compilable.draw_of(node)
        readers = size_readers(self.piece.inputs)

        def size_outside(size: Any) -> Any:
            if type(size) is int:
                return size
            symbols = sorted(size.node.expr.free_symbols, key=str)
            values = []
            for place, axis in map(readers.__getitem__, symbols):
                given = self.around.inputs[place]
                values.append(given if axis is None else self._call("size", given, axis))
            return (
                values[0]
                if size.node.expr.is_Symbol
                else self._call(_formula(size.node.expr, symbols), *values)
            )

        shape = list(map(size_outside, draw.meta.shape))
        drawn = self._call(draw.make, draw.meta, shape, random_draws.order_of(draw.meta))
        given = self._take(drawn, Node(self.core, value=draw.meta), None)
        target, *args = [given if arg is ... else map_nodes(arg, self.inside.__getitem__) for arg in draw.use]
        return _append(self.core, target, *args, like=node, value=node.value)

    def _result(self, node: Node, is_reached: bool) -> Node:
        """The core's output for `node`, detached if no gradient can reach it.

        A backward would otherwise be compiled for every result that requires grad.
        """
        is_idle = node in self.flow.spent or (self.is_checked and not is_reached)
        if not (is_idle and self.flow.may_require_grad(node)):
            return self.inside[node]  # type: ignore[no-any-return]
        value = attrs.evolve(node.value, requires_grad=False, is_leaf=True)  # type: ignore[misc]
        return _append(self.core, "detach", self.inside[node], like=node, value=value)

    def _again(self, node: Node) -> Node:
        """The node for `node`'s value in the graph around the core. Views and sizes are recomputed there."""
        if node not in self.outside:
            if not self._is_made_again(node):
                return self._again(self._written_operand(node))  # type: ignore[arg-type]
            known = {part: self._again(part) for part in node.inputs}
            self._switch(node.modes.grad)
            (self.outside[node],) = copy_nodes(Graph(nodes=[node], outputs=[node]), self.around, known)
        return self.outside[node]  # type: ignore[no-any-return]


def _formula(expression: Any, symbols: Sequence[Any]) -> Callable[..., int]:
    text = f"lambda {', '.join(map(str, symbols))}: {_torch.PythonPrinter().doprint(expression)}"
    return eval(text, {"math": math, "torch": torch})  # type: ignore[no-any-return]


def _clone_with_version(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that shares the version counter of `tensor`, so that autograd notices a write to either."""
    made = tensor.detach()
    made.data = made.clone()
    return made


def _versions_of(tensors: list[torch.Tensor]) -> Any:
    return _torch.preserved_versions(tuple(tensor for tensor in tensors if not tensor.is_inference()))


def _restore_versions(versions: Any) -> None:
    versions.__exit__()


class _Spent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, cause: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise RuntimeError("Trying to backward through the graph a second time.")


def spent(tensor: torch.Tensor) -> torch.Tensor:
    """An alias of `tensor` whose backward raises, as if an earlier pass had freed its autograd graph."""
    with torch.enable_grad():
        return _Spent.apply(tensor.data, torch.empty((), requires_grad=True))  # type: ignore[no-any-return]


def for_compiler(core: Core) -> Graph:
    """A copy of the core's graph for a compiler, in which varying floats are 0-d tensors.

    If the core `validates`, one more result says whether its data was valid.
    """
    graph = Graph()
    known: dict[Node, Any] = {node: attrs.evolve(node, graph=graph) for node in core.graph.inputs}
    graph.inputs = list(known.values())
    like = Node(graph, modes=core.modes)
    mode = _append(graph, validation.begin_validation, like=like) if core.validates else None
    for node in core.graph.nodes:
        call = ("clone", *node.args) if node.target is _clone_with_version else compilable.spelled(node)
        if call:
            target, *args = map_nodes(call, known.__getitem__)
            known[node] = _append(graph, target, *args, like=node, value=node.value)
        elif node.standalone_form is not left_out:
            copy_nodes(Graph(nodes=[node], outputs=[node]), graph, known)
    graph.outputs = map_nodes(core.graph.outputs, known.__getitem__)
    if mode is not None:
        graph.outputs.append(_append(graph, validation.end_validation, mode, like=like))
    return graph
