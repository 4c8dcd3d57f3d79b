"""Keeping a compiled backward from recomputing activations from the weights.

A compiler saves memory that way. But a weight may be written between the forward and the backward, and plain
autograd then still has the activations as they were.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

_NEGATE = torch.ops.aten.neg.default
_SMALL_WEIGHT = 2**14  # In elements.


def without_weights(places: Collection[int], joint: fx.GraphModule, inputs: Any) -> fx.GraphModule:
    """Mark AOTAutograd's joint graph so that the backward recomputes no activation from a weight.

    `places` are the indices of the inputs that are weights.
    """
    graph = joint.graph
    # Each weight, and each view of one, with the input that it is of.
    weights = {node: node for place, node in enumerate(graph.find_nodes(op="placeholder")) if place in places}
    for node in list(graph.nodes):
        read = [part for part in node.all_input_nodes if part in weights]
        if not read or node.op != "call_function" or node.meta.get("partitioner_tag") != "is_forward":
            continue
        if getattr(node.target, "is_view", False) or isinstance(read[0].meta.get("val"), list | tuple):
            weights[node] = weights[read[0]]
        elif "recompute" in node.meta:  # A checkpoint reads the weights again in plain Python too.
            continue
        elif all(_is_cheaper_to_copy(weights[weight], node) for weight in read):
            for weight in read:
                with graph.inserting_before(node):
                    node.replace_input_with(weight, _of_a_copy(weight, weights))
        else:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    # Inductor lays out a recomputed tensor as it likes, even beneath `as_strided`, which a group norm uses.
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default):
        if node.meta.get("partitioner_tag") == "is_forward":
            node.all_input_nodes[0].meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    _leave_masks_to_the_backward(graph)
    joint.recompile()
    return joint


def _is_cheaper_to_copy(weight: fx.Node, user: fx.Node) -> bool:
    """Whether to save a copy of `weight`, such as a norm's, and not what the pointwise `user` makes of it."""
    value, result = weight.meta["val"], user.meta["val"]
    is_pointwise = torch.Tag.pointwise in getattr(user.target, "tags", ()) and torch.is_tensor(result)
    if not (is_pointwise and value.is_floating_point() and type(value.numel()) is int):
        return False
    is_smaller = value.numel() < (result.numel() if type(result.numel()) is int else _SMALL_WEIGHT)
    return value.is_contiguous() and (is_smaller or user.target is torch.ops.aten.clone.default)


def _of_a_copy(view: fx.Node, weights: dict[fx.Node, fx.Node]) -> fx.Node:
    """The same view, of a saved copy of its weight."""
    if weights[view] is view:
        return _saved_copy(view.graph, view)
    return view.graph.node_copy(view, lambda part: _of_a_copy(part, weights) if part in weights else part)


def _saved_copy(graph: fx.Graph, weight: fx.Node) -> fx.Node:
    """Add nodes that copy `weight`, so that the backward saves the copy.

    A compiler would drop a `clone`. Two negations are as exact, and are fused into their neighbours.
    """
    made = weight
    for is_saved in True, False:
        value = made.meta["val"]
        made = graph.call_function(_NEGATE, (made,))
        with value.fake_mode:
            made.meta = {"val": _NEGATE(value), "partitioner_tag": "is_forward"}
        if is_saved:
            made.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return made


def _leave_masks_to_the_backward(graph: fx.Graph) -> None:
    """Have the backward recompute the mask of a `relu` whose result is an output, and not save it.

    Plain autograd saves that result, as we do, so storing a mask too would only be slow.
    """
    results = set(graph.output_node().all_input_nodes)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.le.Scalar):
        source = node.all_input_nodes[0]
        while source not in results and getattr(source.target, "is_view", False):
            source = source.all_input_nodes[0]
        if source in results and node.meta.get("partitioner_tag") == "is_backward":
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
