"""Making a compiled backward read its inputs where plain autograd does, and nowhere else.

A compiler moves work between the forward and the backward to save memory. But a weight or a batch may be
written between them. Plain autograd then has the activations as they were, and the inputs as they are.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .. import _torch

aten = torch.ops.aten
# torch has no exact negation for other dtypes. That of a complex number loses the sign of a zero.
_NEGATIONS = {
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.float32, torch.float64], aten.neg.default),
    **dict.fromkeys([torch.bool, torch.uint8, torch.int8], aten.bitwise_not.default),
    **dict.fromkeys([torch.int16, torch.int32, torch.int64], aten.bitwise_not.default),
}
_CLONE = torch.ops.prims.clone.default  # Inductor neither drops it nor fuses it.
_VIEW = torch.ops.prims.view_of.default  # Inductor keeps it until it makes kernels.
_ASSERTION = _torch.assert_tensor_metadata.default  # Without a size or a dtype, it tests nothing.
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
        of_weights = [part for part in read if places[bases[part]] in weights]
        if _is_a_view(node) or isinstance(read[0].meta.get("val"), list | tuple):
            bases[node] = bases[read[0]]
        elif "recompute" in node.meta or isinstance(node.meta.get("val"), torch.SymInt):
            continue  # A checkpoint reads its inputs again in plain Python too, and a size reads no data.
        elif copied := [part for part in _only_copied_by(node) if part in read]:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            for part in copied:
                with graph.inserting_before(node):
                    node.replace_input_with(part, _saved_copy(graph, part))
        elif _can_read_copies(node, read) and all(_is_cheaper_to_copy(bases[x], node) for x in of_weights):
            for part in read:
                with graph.inserting_before(node):
                    copy = _of_a_copy(part, bases) if part in of_weights else _saved_copy(graph, part)
                node.replace_input_with(part, copy)
        else:
            _never_recompute(node, read)
    # Inductor lays out a recomputed tensor as it likes, even beneath `as_strided`, which a group norm uses.
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if node.meta.get("partitioner_tag") == "is_forward":
            node.all_input_nodes[0].meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    _keep_in_the_forward(graph)
    _leave_reads_to_the_backward(graph, bases)
    _leave_masks_to_the_backward(graph)
    joint.recompile()
    return joint


def _is_a_view(node: fx.Node) -> bool:
    """`_unsafe_view` aliases its operand too, though its schema does not say so."""
    return bool(getattr(node.target, "is_view", False)) or node.target is aten._unsafe_view.default


def _can_read_copies(user: fx.Node, operands: list[fx.Node]) -> bool:
    """Whether `user` can take copies of the `operands`, which a compiler would fuse into it."""
    if not torch.is_tensor(user.meta["val"]) or not (_is_pointwise(user) or user.target in _CASTS):
        return False
    return all(part.meta["val"].dtype in _NEGATIONS and not _is_expanded(part) for part in operands)


def _is_expanded(node: fx.Node) -> bool:
    """Whether `node` has a stride of zero. A copy of it is dense, and would give a result other strides."""
    return any(type(stride) is int and stride == 0 for stride in node.meta["val"].stride())


def _never_recompute(node: fx.Node, operands: list[fx.Node]) -> None:
    """Mark `node`, and add nodes that keep the mark from being lost as Inductor rewrites the graph."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if not torch.is_tensor(node.meta.get("val")):
        return
    users, is_arithmetic = set(node.users), _is_pointwise(node) and node.target is not aten.clone.default
    with node.graph.inserting_before(node.next):
        if is_arithmetic and any(_have_one_shape(node, part) for part in operands):
            # Inductor may drop `node`, as it does a product with ones. The copy stays.
            node.replace_all_uses_with(_saved_copy(node.graph, node), users.__contains__)
        else:
            # A pattern, such as attention, absorbs no node that has another user. The clone is dead code.
            _applied(node.graph, _CLONE, node)


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _only_copied_by(user: fx.Node) -> list[fx.Node]:
    """The unexpanded operands that a compiler may put in the place of `user`, or of a split of it."""
    operands = user.all_input_nodes if user.target is aten.cat.default else []
    if (place := _COPIES.get(getattr(user.target, "overloadpacket", None))) is not None:
        operands = [x for x in user.all_input_nodes if x is user.args[place] and _have_one_shape(user, x)]
    return [part for part in operands if not _is_expanded(part)]


def _have_one_shape(first: fx.Node, second: fx.Node) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    return statically_known_true(sym_eq(first.meta["val"].shape, second.meta["val"].shape))


def _is_cheaper_to_copy(weight: fx.Node, user: fx.Node) -> bool:
    """Whether to save a copy of `weight`, such as a norm's, and not what `user` makes of it."""
    value, result = weight.meta["val"], user.meta["val"]
    if type(value.numel()) is not int or value.dtype not in _NEGATIONS:
        return False
    is_smaller = value.numel() < (result.numel() if type(result.numel()) is int else _SMALL_WEIGHT)
    return bool(is_smaller and value.is_contiguous())


def _of_a_copy(view: fx.Node, bases: dict[fx.Node, fx.Node]) -> fx.Node:
    """The same view, of a saved copy of its weight."""
    if bases[view] is view:
        return _saved_copy(view.graph, view)
    return view.graph.node_copy(view, lambda part: _of_a_copy(part, bases) if part in bases else part)


def _saved_copy(graph: fx.Graph, source: fx.Node) -> fx.Node:
    """Add nodes that copy `source`, so that the backward saves the copy if it needs the values.

    Inductor would drop ATen's `clone`. Two negations are as exact, and are fused into their neighbours.
    """
    negate = _NEGATIONS.get(source.meta["val"].dtype)
    saved = _applied(graph, negate or _CLONE, source)
    saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return _applied(graph, negate, saved) if negate else saved


def _applied(graph: fx.Graph, target: Any, operand: fx.Node) -> fx.Node:
    made, value = graph.call_function(target, (operand,)), operand.meta["val"]
    with value.fake_mode:
        made.meta = {"val": target(value), "partitioner_tag": "is_forward"}
    return made


def _keep_in_the_forward(graph: fx.Graph) -> None:
    """Pin the saved values that only the backward uses, such as a pool's indices, to the forward.

    The partitioner ignores the mark on a node that is dead in the forward. An assertion keeps it alive.
    """
    alive = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node.meta.get("partitioner_tag") != "is_forward":
            continue
        marked = node.all_input_nodes[0] if node.target is operator.getitem else node
        if not alive.isdisjoint(node.users):
            alive.add(node)
        elif marked.meta.get("recompute") is CheckpointPolicy.MUST_SAVE and torch.is_tensor(node.meta["val"]):
            alive.add(node)
            with graph.inserting_after(node):
                graph.call_function(_ASSERTION, (node,)).meta = {"val": None, "partitioner_tag": "is_forward"}


def _leave_reads_to_the_backward(graph: fx.Graph, inputs: Iterable[fx.Node]) -> None:
    """Keep what the backward computes from `inputs` from moving to the forward, or merging with its nodes."""
    for source in inputs:
        for user in list(source.users) if torch.is_tensor(source.meta.get("val")) else ():
            is_size = isinstance(user.meta.get("val"), torch.SymInt)
            if user.meta.get("partitioner_tag") == "is_backward" and not is_size:
                with graph.inserting_before(user):
                    view = _applied(graph, _VIEW, source)
                view.meta["partitioner_tag"] = "must_be_in_backward"
                user.replace_input_with(source, view)


def _leave_masks_to_the_backward(graph: fx.Graph) -> None:
    """Have the backward recompute the mask of a `relu` whose result is an output, and not save it.

    Plain autograd saves that result, as we do, so storing a mask too would only be slow.
    """
    results = set(graph.output_node().all_input_nodes)
    for node in graph.find_nodes(op="call_function", target=aten.le.Scalar):
        source = node.all_input_nodes[0]
        while source not in results and _is_a_view(source):
            source = source.all_input_nodes[0]
        if source in results and node.meta.get("partitioner_tag") == "is_backward":
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
