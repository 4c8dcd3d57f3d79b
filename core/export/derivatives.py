"""Exporting a derivative that the program computes itself, as with `torch.autograd.grad`.

Each node is lowered to ATen on its own, but a derivative needs the autograd history of the nodes before it.
So they are gathered into one node.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ..errors import Unsupported
from ..ir.graph import Graph, Node, call_like, copy_nodes
from ..ir.metadata import TensorMeta
from ..ir.modes import SWITCHES, enter_dual_level, exit_dual_level
from ..lower.gradient_reachability import reached_from


def gather(graph: Graph) -> None:
    spans: list[range] = []
    for place, node in enumerate(graph.nodes):
        if (first := _first_needed(graph, node, place)) is not None:
            while spans and spans[-1].stop > first:
                first = min(first, spans.pop().start)
            spans.append(range(first, _end_of_results(graph, place)))
    for span in reversed(spans):
        graph.nodes[span.start : span.stop] = _as_one(graph, span)


def _first_needed(graph: Graph, node: Node, place: int) -> int | None:
    """The index of the first node whose autograd history `node` needs, or None if it needs none."""
    before = graph.nodes[:place] if node.differentiates or node.target is exit_dual_level else ()
    if node.target is exit_dual_level:
        return max(index for index, other in enumerate(before) if other.target is enter_dual_level)
    if node.differentiates and node.target is not enter_dual_level:
        history, varied = reached_from(graph, list(node.args[0])), set(node.args[2])
        wanted = (
            index for index, other in enumerate(before) if other in history and varied & {*other.inputs}
        )
        return next(wanted, place)
    pullbacks = [part.args[0] for part in node.inputs if part.value is types.FunctionType]
    return min(map(graph.nodes.index, pullbacks), default=None)


def _end_of_results(graph: Graph, place: int) -> int:
    end = place + 1
    while end < len(graph.nodes) and graph.nodes[end].target is operator.getitem and graph.nodes[end].pure:
        end += 1
    return end


def _as_one(graph: Graph, span: range) -> list[Node]:
    nodes, like = graph.nodes[span.start : span.stop], graph.nodes[span.start]
    needed = Graph(nodes=graph.nodes[span.stop :], outputs=graph.outputs).used()
    own = set(nodes)
    taken = list(dict.fromkeys(part for node in nodes for part in node.inputs if part not in own))
    given = [node for node in nodes if node in needed and node.target not in SWITCHES]
    written = {target.storage or target for node in nodes for target in node.writes}
    if any((node.storage or node) in written and _needs_grad(node) for node in taken):
        refusal = Unsupported("A tensor with a history is written in place, and then differentiated.")
        refusal.location = nodes[-1].location
        raise refusal
    body = Graph(graph, "derivative")
    known = {node: body.add_input(node.value) for node in taken}
    body.outputs = copy_nodes(Graph(nodes=nodes, outputs=list(given)), body, known)
    varied = {part for node in nodes if node.differentiates and node.args for part in node.args[2]}
    needing_grad = tuple(place for place, node in enumerate(taken) if node in varied)
    whole = call_like(
        like, graph, differentiating, body, needing_grad, *taken, value=tuple(x.value for x in given)
    )
    whole.inputs, whole.pure, whole.location = taken, False, nodes[-1].location
    whole.writes = [node for node in taken if (node.storage or node) in written]
    made = [whole]
    for place, node in enumerate(given):
        node.kwargs, node.run, node.standalone_form, node.writes, node.differentiates = (
            None,
            None,
            None,
            (),
            False,
        )
        if type(node.value) is TensorMeta and not node.modes.grad:
            made.append(call_like(like, graph, operator.getitem, whole, place, value=node.value))
            node.become("detach", made[-1], like=like)
        else:
            node.become(operator.getitem, whole, place, like=like)
        made.append(node)
    return [*made, *[node for node in nodes if node.target in SWITCHES]]


def _needs_grad(node: Node) -> bool:
    return getattr(node.value, "requires_grad", False)


def differentiating(body: Callable[..., Any], needing_grad: tuple[int, ...], *operands: Any) -> Any:
    for place in needing_grad:
        torch.Tensor.requires_grad_(operands[place])
    return body(*operands)


def mark_detaches(nodes: list[Node]) -> None:
    """Make the nodes that cut off autograd history run as `detach` followed by `alias`.

    Below autograd only a detach shows such a cut. The alias tells the program's detaches from autograd's own.
    """
    for node in nodes:
        name = getattr(node.target, "__name__", node.target)
        if name == "detach" or (node.target is getattr and node.args[1] == "data"):
            node.run = lambda tensor, *_: _detached(tensor)
        elif node.target is operator.getitem and _creates_no_graph(node.args[0]):
            node.run = lambda gradients, place: _detached(gradients[place])


def _detached(tensor: torch.Tensor) -> Any:
    return torch.ops.aten.alias.default(tensor.detach())


def _creates_no_graph(node: Any) -> bool:
    if type(node) is not Node or not node.args:
        return False
    if node.differentiates:
        return not node.args[4]
    is_pullback = (
        getattr(node.args[0], "value", None) is types.FunctionType and node.target is not operator.getitem
    )
    return is_pullback and not (node.modes.grad if node.args[3] is None else node.args[3])


def with_saved_results_attached(graph: fx.Graph) -> fx.Graph:
    """Remove from `graph` the pairs of `detach` nodes with which autograd saves and unpacks a result.

    They would cut off a second derivative.
    """
    detach = torch.ops.aten.detach.default
    for saved in graph.find_nodes(op="call_function", target=detach):
        if saved.users and all(user.target is detach for user in saved.users):
            for user in list(saved.users):
                user.replace_all_uses_with(saved.all_input_nodes[0])
                graph.erase_node(user)
            graph.erase_node(saved)
    return graph
