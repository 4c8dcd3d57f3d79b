"""Working out, for each node, which of the graph's results send gradients through it.

Compiled code is one autograd node. That matches eager only if a backward pass needs all of it or none, and if
the program can see no tensor inside it. So nodes are compiled together only if the gradients of the same
results and eager nodes reach them.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Collection
from typing import Any

import attrs
import torch

from .. import _torch
from ..ir.graph import Graph, Node
from ..ir.metadata import TensorMeta, Wrapped, hint_of
from ..lower.gradient_reachability import differentiable_inputs, is_data, reached_from
from ..runtime.executor import run_node
from .compilable import is_alias, is_item, is_size


def _requires_grad(value: object) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_requires_grad, value))
    return isinstance(value, TensorMeta | Wrapped) and value.requires_grad


@attrs.frozen
class Flow:
    reached_by: dict[Node, int]  # A bit for each visible tensor and eager node that sends it a gradient.
    spent: set[Node]  # A compiled pass has gone through these, and freed their history.
    # Memory that gains a history in place. What a node says of its requires_grad may be out of date.
    rewritten: set[object]
    last_reached_from: dict[Node, float]  # The serial of the latest node that sends it a gradient.
    bits: dict[Node, int]  # Of the tensors that can be seen: results, and the operands of eager nodes.
    last_seen_at: dict[Node, float]  # The serial of the latest node that takes it with its history.

    def may_require_grad(self, node: Node) -> bool:
        return _requires_grad(node.value) or node.memory in self.rewritten

    def is_recorded(self, node: Node) -> bool:
        """Whether autograd may record `node`: grad mode may be on, and an operand may require grad."""
        is_on = node.modes.grad or bool(node.bodies)
        return is_on and any(map(self.may_require_grad, node.inputs)) and not detaches(node)


def detaches(node: Node) -> bool:
    return node.op_name == "detach" or is_data(node)


def history_of_pass(graph: Graph, node: Node) -> set[Node]:
    """The nodes and leaves that `node`, a traced backward call, sends gradients through."""
    return {
        part
        for part in reached_from(graph, list(node.args[0] if node.args else ()))
        if part.serial < node.serial
    }


def flow_of(graph: Graph, nodes: list[Node], eager: Collection[Node]) -> Flow:
    flow = Flow(collections.defaultdict(int), set(), set(), {}, {}, {})
    for node in nodes:
        flow.last_seen_at.update(dict.fromkeys(() if detaches(node) else node.inputs, node.serial))
        if (
            node.writes
            and not (node.differentiates or node.rules.mutates_statistics)
            and flow.is_recorded(node)
        ):
            flow.rewritten.update(target.memory for target in node.writes)
        if node.frees and node not in eager:
            history = history_of_pass(graph, node)
            flow.spent.update(part for part in history if part.target and not _is_leaf(part))
    by_memory: dict[object, int] = collections.defaultdict(int)
    new_bits = (1 << place for place in itertools.count())

    def reach(node: Node, results: int, serial: float) -> None:
        if results and flow.may_require_grad(node) and node not in flow.spent:
            flow.reached_by[node] |= results
            flow.last_reached_from.setdefault(node, serial)
            by_memory[node.memory] |= results

    def start_at(node: Node) -> None:
        if node not in flow.bits:
            flow.bits[node] = next(new_bits)
        reach(node, flow.bits[node], math.inf)

    for node in graph.outputs:
        if type(node) is Node:
            flow.last_seen_at[node] = math.inf
            start_at(node)
    for node in graph.parameters:
        if node.memory in flow.rewritten:
            start_at(node)
    for node in reversed(nodes):
        if node in eager and _shows_operands(node):
            for part in node.inputs:
                if not (node.differentiates and _is_leaf(part)):
                    start_at(part)
        if node in flow.spent or not (flow.is_recorded(node) or node.differentiates or is_item(node)):
            if node.is_operand and flow.reached_by[node]:  # It gives its operand, whatever the grad mode.
                reach(
                    next(x for x in node.inputs if x.memory is node.memory),
                    flow.reached_by[node],
                    node.serial,
                )
            flow.reached_by[node] *= bool(node.is_operand)
            continue
        for target in () if node.differentiates else node.writes:
            flow.reached_by[node] |= by_memory[target.memory]
        # Were its operand made in one piece with another branch, a pass for that branch would run it too.
        if node in eager and flow.reached_by[node] and not (is_alias(node) or is_item(node)):
            flow.reached_by[node] |= next(new_bits)
        for part in differentiable_inputs(node):
            reach(part, flow.reached_by[node], node.serial)
    return flow


def _is_leaf(node: Node) -> bool:
    return getattr(node.value, "is_leaf", False)


def _shows_operands(node: Node) -> bool:
    """Whether an eager node may start or end a backward pass at an operand, or show Python its history."""
    gives_tensors = type(node.value) in (TensorMeta, Wrapped, tuple, list)
    is_reading = node.target in ("item", "size", "tolist") or node.validates or node.writes
    return node.differentiates or not (gives_tensors or is_reading) or node.op_name == "retain_grad"


def decides_a_cut(node: Node, flow: Flow) -> bool:
    """Whether a node counts in cutting the graph by gradient flow: gradients reach it, and it computes.

    A view does not count: if it leaves a piece it is remade outside, so it can be in any piece.
    """
    is_passed_on = node.is_operand and not (node.writes and flow.is_recorded(node))
    return bool(flow.reached_by[node]) and not (is_alias(node) or is_item(node) or is_passed_on)


def _tried_without_data(node: Node) -> Any:
    """Run a node on meta tensors, so that its result's `grad_fn` shows what is saved. None if that fails."""

    def example(arg: Any) -> Any:
        if type(arg.value) is not TensorMeta:
            return hint_of(arg.value) if is_size(arg.value) else 0.5
        shape: Any = list(map(hint_of, arg.value.shape))
        made = torch.empty(shape, dtype=arg.value.dtype, device="meta", requires_grad=arg.value.requires_grad)
        return made.clone()

    if node.opaque or node.bodies or node.random or type(node.value) is not TensorMeta:
        return None
    try:
        with torch.inference_mode(False), torch.enable_grad(), _torch.without_saved_tensor_hooks():
            return run_node(node, example)
    except Exception:
        return None


def saves_its_result(node: Node) -> bool:
    """Whether autograd saves a node's result for its backward, as it does for `tanh`."""
    result = _tried_without_data(node)
    return result is not None and _torch.storage_id(result) in _torch.saved_storages([result])


def is_freed_by_a_pass(graph: Graph, node: Node) -> bool:
    """Whether the autograd history of `node` surely has a saved tensor, so that a second backward raises."""
    history = sorted(reached_from(graph, [node]), key=lambda part: -part.serial)
    return any(_torch.saved_storages([_tried_without_data(part)]) for part in history if part.target)
