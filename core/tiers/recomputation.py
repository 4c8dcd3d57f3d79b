"""Keeping a compiled backward from recomputing activations from its inputs.

A compiler saves memory that way. But a weight or a batch may be written between the forward and the backward,
and plain autograd then still has the activations as they were.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .. import _torch

aten = torch.ops.aten
# A complex negation is not exact: torch subtracts from zero, which loses the sign of a zero.
_NEGATIONS = {
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.float32, torch.float64], aten.neg.default),
    **dict.fromkeys([torch.bool, torch.uint8, torch.int8], aten.bitwise_not.default),
    **dict.fromkeys([torch.int16, torch.int32, torch.int64], aten.bitwise_not.default),
}
_CASTS = torch.ops.prims.convert_element_type.default, _torch.to_copy.default
# Operations that may only copy an operand, with its index. A compiler then drops them, and saves the operand.
_COPIES: dict[object, int] = {
    aten.clone: 0,
    aten.repeat: 0,
    aten.constant_pad_nd: 0,
    aten.copy: 1,
    aten.slice_scatter: 1,
}
_SMALL_WEIGHT = 2**14  # In elements.


def without_inputs(
    writable: Container[int], weights: Container[int], joint: fx.GraphModule, inputs: Any
) -> fx.GraphModule:
    """Mark AOTAutograd's joint graph so that the backward recomputes no activation from an input.

    `writable` has the index of each tensor that the program could write, and `weights` that of each weight.
    """
    graph = joint.graph
    places = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder"))}
    # Each input, and each view of one, with the input that it is of.
    bases = {node: node for node, place in places.items() if place in writable}
    for node in list(graph.nodes):
        read = [part for part in node.all_input_nodes if part in bases]
        if not read or node.op != "call_function" or node.meta.get("partitioner_tag") != "is_forward":
            continue
        read = [part for part in read if _may_only_copy(node, part)] or read
        of_weights = [part for part in read if places[bases[part]] in weights]
        if getattr(node.target, "is_view", False) or isinstance(read[0].meta.get("val"), list | tuple):
            bases[node] = bases[read[0]]
        elif "recompute" in node.meta or isinstance(node.meta.get("val"), torch.SymInt):
            continue  # A checkpoint reads its inputs again in plain Python too, and a size reads no data.
        elif _can_read_copies(node, read) and all(_is_cheaper_to_copy(x, bases[x], node) for x in of_weights):
            for part in read:
                with graph.inserting_before(node):
                    copy = _of_a_copy(part, bases) if part in of_weights else _saved_copy(graph, part)
                node.replace_input_with(part, copy)
        else:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    # Inductor lays out a recomputed tensor as it likes, even beneath `as_strided`, which a group norm uses.
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if node.meta.get("partitioner_tag") == "is_forward":
            node.all_input_nodes[0].meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    _leave_masks_to_the_backward(graph)
    joint.recompile()
    return joint


def _can_read_copies(user: fx.Node, operands: list[fx.Node]) -> bool:
    """Whether `user` can take copies of the `operands`, which a compiler would fuse into it."""
    is_pointwise = torch.Tag.pointwise in getattr(user.target, "tags", ()) or user.target in _CASTS
    if not torch.is_tensor(user.meta["val"]) or not (is_pointwise or _may_only_copy(user, operands[0])):
        return False
    values = [part.meta["val"] for part in operands]
    # A copy of an expanded tensor is dense, and would give the result other strides.
    is_expanded = any(type(stride) is int and stride == 0 for value in values for stride in value.stride())
    return not is_expanded and all(value.dtype in _NEGATIONS for value in values)


def _may_only_copy(user: fx.Node, operand: fx.Node) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    place = _COPIES.get(getattr(user.target, "overloadpacket", None))
    if place is None or user.args[place] is not operand:
        return False
    return statically_known_true(sym_eq(operand.meta["val"].shape, user.meta["val"].shape))


def _is_cheaper_to_copy(view: fx.Node, weight: fx.Node, user: fx.Node) -> bool:
    """Whether to save a copy of `weight`, such as a norm's, and not what `user` makes of its `view`."""
    value, result = weight.meta["val"], user.meta["val"]
    if type(value.numel()) is not int or value.dtype not in _NEGATIONS:
        return False
    is_smaller = value.numel() < (result.numel() if type(result.numel()) is int else _SMALL_WEIGHT)
    return value.is_contiguous() and (is_smaller or _may_only_copy(user, view))


def _of_a_copy(view: fx.Node, bases: dict[fx.Node, fx.Node]) -> fx.Node:
    """The same view, of a saved copy of its weight."""
    if bases[view] is view:
        return _saved_copy(view.graph, view)
    return view.graph.node_copy(view, lambda part: _of_a_copy(part, bases) if part in bases else part)


def _saved_copy(graph: fx.Graph, source: fx.Node) -> fx.Node:
    """Add nodes that copy `source`, so that the backward saves the copy if it needs the values.

    A compiler would drop a `clone`. Two negations are as exact, and are fused into their neighbours.
    """
    made, negate = source, _NEGATIONS[source.meta["val"].dtype]
    for is_saved in True, False:
        value = made.meta["val"]
        made = graph.call_function(negate, (made,))
        with value.fake_mode:
            made.meta = {"val": negate(value), "partitioner_tag": "is_forward"}
        if is_saved:
            made.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return made


def _leave_masks_to_the_backward(graph: fx.Graph) -> None:
    """Have the backward recompute the mask of a `relu` whose result is an output, and not save it.

    Plain autograd saves that result, as we do, so storing a mask too would only be slow.
    """
    results = set(graph.output_node().all_input_nodes)
    for node in graph.find_nodes(op="call_function", target=aten.le.Scalar):
        source = node.all_input_nodes[0]
        while source not in results and getattr(source.target, "is_view", False):
            source = source.all_input_nodes[0]
        if source in results and node.meta.get("partitioner_tag") == "is_backward":
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
