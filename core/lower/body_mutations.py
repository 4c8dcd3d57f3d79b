"""Removing mutations of outer tensors from the bodies of `cond` and `while_loop`, where torch forbids them.

The body mutates a clone and returns it, and that is copied into the outer tensor afterwards.
"""

from __future__ import annotations

import operator
from typing import Any, cast

from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...variables import TensorVariable
from ..heap.identity import storage_of
from ..ir import metadata
from ..ir.graph import COND, WHILE_LOOP, Graph, Node, call_like
from ..ir.metadata import TensorMeta
from ..sizes import shapes
from ..tensors import inputs
from ..tracer import Tracer
from .prune import set_arguments


def hand_back(t: Tracer, graph: Graph) -> None:
    """Rewrite each branch and loop in `graph` to return the outer tensors' new values, not mutate them.

    A body that cannot be rewritten keeps its `mutates` flag, and is refused later.
    """
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        graph.nodes.append(node)
        if node.target in (COND, WHILE_LOOP):
            for body in node.bodies:
                hand_back(t, body)
            written = _written(node) if any(body.mutates for body in node.bodies) else None
            if written is not None and (t.options.exporting or _is_update(node, written)):
                for outer, writes in written.items():
                    _require_unshared(t, outer)
                    _hand_back(t, node, outer, writes)
                for body in node.bodies:
                    body.mutates = False
                node.writes = ()


def _is_update(node: Node, written: dict[Node, list[Node]]) -> bool:
    """Whether `node` is a `cond` whose sides both mutate each `written` tensor, with grad mode off.

    Then autograd cannot tell the rewrite: no write has a history, and each version counter rises either way.
    """
    return node.target is COND and all(
        {write.graph for write in writes} == {*node.bodies} and not any(write.modes.grad for write in writes)
        for writes in written.values()
    )


def _memory(node: Node) -> object:
    return node.storage or node


def _written(node: Node) -> dict[Node, list[Node]] | None:
    """Maps each outer tensor that the bodies of `node` mutate to the nodes that mutate it.

    None if mutating a clone instead could change the result, as when the tensor has an alias.
    """
    written: dict[Node, list[Node]] = {}
    for body in node.bodies:
        outers = {_memory(inner): outer for outer, inner in body.captured.items()}
        for write in body.nodes:
            for target in write.writes:
                memories = target.storage.memories() if target.storage else {target}
                if _memory(target) in outers and (node.target is COND or body is node.args[1]):
                    written.setdefault(outers[_memory(target)], []).append(write)
                elif memories & {*outers, *map(_memory, body.inputs)} or _is_passed_on(target):
                    return None
    operands = [_memory(part) for part in dict.fromkeys(node.inputs) if isinstance(part.value, TensorMeta)]
    starts = node.args[2] if node.target is WHILE_LOOP else ()
    is_apart = all(operands.count(_memory(outer)) == 1 and outer not in starts for outer in written)
    return written if is_apart and all(map(_is_dense, written)) else None


def _is_dense(node: Node) -> bool:
    """Whether a node's tensor has no gaps or overlap. Then a clone has its strides, and so the same views."""
    meta = cast(TensorMeta, node.value)
    count = metadata.numel(meta)
    if str(meta.strides) == str(metadata.contiguous_strides(meta.shape)) or meta.path_dependent:
        return True
    if statically_known_true(count == 0):
        return True
    axes = [(stride, size) for size, stride in zip(meta.shape, meta.strides) if str(size) != "1"]
    step = 1
    while place := [x for x, (stride, _) in enumerate(axes) if statically_known_true(stride == step)]:
        step = step * axes.pop(place[0])[1]
    return not axes


def _is_passed_on(node: Node) -> bool:
    return node.storage is not None and bool(node.storage.may_be)


def _require_unshared(t: Tracer, node: Node) -> None:
    for tensor in t.heap.outside.values():
        if type(tensor) is TensorVariable and tensor.meta is not None:
            if tensor.node is node or storage_of(tensor) is node.storage:
                inputs.require_unshared(t, tensor, "is written in a branch or a loop")


def _hand_back(t: Tracer, node: Node, outer: Node, writes: list[Node]) -> None:
    before = cast(TensorMeta, outer.value)
    recorded = [write for write in writes if write.modes.grad]
    needs_grad = before.requires_grad or any(
        getattr(part.value, "requires_grad", False) for write in recorded for part in write.inputs
    )
    meta = shapes.changed(t, before, requires_grad=needs_grad, is_leaf=not needs_grad)
    for body in node.bodies:
        copy, parameter = body.captured[outer], Node(body, value=meta)
        copy.become("clone", parameter, like=node)
        body.nodes.insert(0, copy)
        if node.target is COND:
            body.captured[outer] = parameter
        else:
            del body.captured[outer]
            body.inputs.append(parameter)
        if not body.single_output:
            body.nodes.append(last := call_like(node, body, "clone", copy, value=meta))
            body.outputs.append(last)
    if node.target is WHILE_LOOP:
        set_arguments(node, *node.args[:2], (*node.args[2], outer))
    results = node.value = (*cast(tuple[Any, ...], node.value), meta)
    result = call_like(node, node.graph, operator.getitem, node, len(results) - 1, value=meta)
    write = call_like(node, node.graph, "copy_", outer, result, value=meta)
    write.pure, write.writes, write.modes = False, (outer,), node.modes.changed(grad=bool(recorded))
    node.graph.nodes += result, write
