"""The pass for standalone graphs: it rewrites or refuses nodes that torch's compilers would get wrong.

Tracing records only what the program does. A node's `standalone_form` holds its own rewrite or refusal.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...variables import ConstantVariable, Variable
from .. import _torch
from ..control import subgraphs
from ..errors import Unsupported, located
from ..ir import modes
from ..ir.graph import COND, WHILE_LOOP, Graph, Node, map_nodes, rewire
from ..ir.metadata import TensorMeta
from ..protocol import calls
from ..recording import adding_to, emit
from ..sizes import shapes
from ..tensors.operands import lowered

if TYPE_CHECKING:
    from ..tracer import Tracer


_NOT_TRUE = "Expected Tensor with single nonzero value, but got zero"
_WANT_OPERANDS_APART = COND, WHILE_LOOP, torch.ops.higher_order.scan, torch.ops.higher_order.map_impl


def legalise(t: Tracer) -> None:
    recording = t.recording
    if recording.eager_only is not None:
        raise recording.eager_only
    final = recording.modes
    _legalise(t, recording.root)
    recording.modes = final
    if not t.options.standalone:
        _keep_checks(recording.root)
        if _torch.releases.RELEASE < (2, 13):  # Later ones keep it outside a branch or a loop.
            _require_no_effects(recording.root.walk())
    if recording.switched_modes and any(node.target in (COND, WHILE_LOOP) for node in recording.root.nodes):
        _switch_gradients(recording.root, final.ambient.grad, final.grad)


def _keep_checks(graph: Graph) -> None:
    """Add a `keep_alive` use of each branch or loop that holds an assertion.

    A compiler drops one whose results are unused, whatever it asserts.
    """
    checks = _torch.assert_function, _torch.assert_async.msg, _torch.assert_scalar.default, keep_alive
    for node in [node for node in graph.nodes if node.bodies]:
        for body in node.bodies:
            _keep_checks(body)
        inner = [part for body in node.bodies for part in body.walk() if node.target in _WANT_OPERANDS_APART]
        _require_no_effects(inner)
        if any(part.target in checks for part in inner):
            use = Node(graph, keep_alive, (node,), None, [node], None, node.location, node.serial, node.modes)
            graph.nodes.insert(graph.nodes.index(node) + 1, use)


def _require_no_effects(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if node.has_effect:
            reason = "A compiler would drop the check that this operation makes of its result."
            raise located(Unsupported(reason, "Use its `_ex` form, or `treetrace.trace`."), node.location)


def keep_alive(results: Sequence[Any]) -> None:
    """Add an assertion that reads each result and cannot fail, so that a compiler keeps the node."""
    for result in filter(torch.is_tensor, results):
        item = result.detach().reshape(-1)[:1]
        _torch.assert_async.msg(((item == item) | (item != item)).all(), "")


def _legalise(t: Tracer, graph: Graph) -> None:
    graph.outputs = _legalise_from(t, graph, 0, graph.outputs)


def _legalise_from(t: Tracer, graph: Graph, start: int, outputs: list[Any]) -> list[Any]:
    nodes, graph.nodes[start:] = graph.nodes[start:], []
    graph.numbers = {key: node for key, node in graph.numbers.items() if node.target is None}
    replaced: dict[Node, Any] = {}
    results: dict[Node, Sequence[Variable]] = {}
    for node in nodes:
        if node.target is operator.getitem and node.args[0] in results:
            with adding_to(t, graph):
                replaced[node] = lowered(t, results[node.args[0]][node.args[1]])
            continue
        if replaced:
            rewire(node, replaced)
        for body in node.bodies:
            body.starts = dict(zip(body.inputs, node.args[2])) if node.target is WHILE_LOOP else {}
            _legalise(t, body)
        _give_a_message(node)
        if node.target in (COND, WHILE_LOOP):
            _pass_numbers_as_tensors(t, node)
        if node.target in _WANT_OPERANDS_APART:
            _pass_operands_apart(t, node)
        try:
            made = _correct(t, node)
        except Unsupported as refusal:
            refusal.location = refusal.location or node.location
            raise
        if made is None:
            graph.nodes.append(node)
        elif len(made) == 1 and type(node.value) not in (tuple, list):
            with adding_to(t, graph):
                replaced[node] = lowered(t, made[0])
        else:
            results[node] = made
    return [replaced.get(output, output) if type(output) is Node else output for output in outputs]


def _give_a_message(node: Node) -> None:
    """Rewrite an assertion node as `_assert_async.msg`, since a compiler drops those without a message."""
    if node.target in (_torch.assert_function, _torch.assert_async, _torch.assert_async.default):
        message = (*node.args[1:], (node.kwargs or {}).get("assert_msg", _NOT_TRUE))[0]
        node.target, node.args, node.kwargs = _torch.assert_async.msg, (node.inputs[0], message), None


def _pass_numbers_as_tensors(t: Tracer, node: Node) -> None:
    """Pass a `cond` or `while_loop` its float and bool operands as 0-d tensors, since torch rejects those."""
    tensors = {}
    for outer in node.args[-1]:
        kind = getattr(
            getattr(getattr(outer, "value", None), "node", None), "pytype", getattr(outer, "value", None)
        )
        if kind is bool or kind is float:
            dtype, cpu = torch.bool if kind is bool else torch.float64, torch.device("cpu")
            meta = TensorMeta((), (), dtype, cpu, False, True)
            tensors[outer] = Node(
                node.graph,
                torch.scalar_tensor,
                (outer,),
                {"dtype": dtype, "device": cpu},
                [outer],
                meta,
                node.location,
                node.serial,
                node.modes,
                pure=True,
            )
            node.graph.nodes.append(tensors[outer])
    for body in node.bodies:
        for outer in filter(body.captured.__contains__, tensors):
            inner, parameter = body.captured[outer], Node(body, value=tensors[outer].value)
            inner.become("item", parameter, like=node)
            body.captured[outer] = parameter
            body.nodes.insert(0, inner)
    pred = node.args[0]
    rewire(node, tensors)
    if type(pred) is Node:
        node.args, node.inputs = (pred, *node.args[1:]), [pred, *node.inputs]


def _pass_operands_apart(t: Tracer, node: Node) -> None:
    """Clone each operand that aliases an earlier one, since torch's control-flow operators reject aliases."""
    storages, copies = set(), {}
    for operand in node.args[-1]:
        if type(operand) is not Node or operand.storage is None:
            continue
        if operand.storage in storages:
            t.recording.modes = node.modes.changed(grad=True) if needs_grad(node) else node.modes
            with adding_to(t, node.graph):
                copies[operand] = lowered(t, calls.call_real(t, torch.clone, subgraphs.handle_of(operand)))
        storages.add(operand.storage)
    rewire(node, copies)


def _correct(t: Tracer, node: Node) -> Sequence[Variable] | None:
    if node.standalone_form is None:
        return None
    if isinstance(node.standalone_form, Exception):
        raise node.standalone_form
    graph, first = node.graph, t.recording.node_count
    start, with_grad = len(graph.nodes), t.recording.switched_modes and needs_grad(node)
    t.recording.modes = node.modes.changed(grad=True) if with_grad else node.modes
    args, kwargs = map_nodes(
        (node.args, node.kwargs or {}),
        lambda part: subgraphs.handle_of(part) if type(part) is Node else subgraphs.view_of(part),
    )
    correct, node.standalone_form = node.standalone_form, None
    with adding_to(t, graph):
        _read_sizes_again(t, node)
        made = correct(t, *args, **kwargs)
    added = Graph(nodes=[*graph.nodes[start:], node])
    ready = {*graph.nodes, *graph.parameters}
    if any(part not in ready for new in graph.nodes[start:] for part in new.inputs):
        raise Unsupported(
            "The backward of this call reads a tensor that is computed after it.", "Use `treetrace.trace`."
        )
    if any(new.standalone_form for new in graph.nodes[start:]):  # It has used other ops that need this pass.
        assert made is not None
        made = _legalise_tail(t, graph, start, made)
        added.nodes[:-1] = graph.nodes[start:]
    for new in added.walk():
        if new.serial >= first:  # A failure there is one of the node that it stands for.
            new.serial, new.location, new.after_effects = node.serial, node.location, node.after_effects
    return made


def _read_sizes_again(t: Tracer, node: Node) -> None:
    """Bind the unbacked sizes of the operands of `node` to new `size` nodes in the current graph.

    The node that gave such a size while tracing may have been pruned, or be in another graph.
    """
    for operand in node.inputs if t.shapes is not None and t.shapes.has_unbacked else ():
        for axis, size in enumerate(operand.value.shape if type(operand.value) is TensorMeta else ()):
            if type(size) is not int and size.node.expr.is_Symbol and not size.node.has_hint():
                shapes.of(t).nodes[size.node.expr] = emit(t, "size", operand, axis, value=size, pure=True)


def _legalise_tail(t: Tracer, graph: Graph, start: int, results: Sequence[Variable]) -> list[Variable]:
    with adding_to(t, graph):
        outputs = _legalise_from(t, graph, start, [lowered(t, result) for result in results])
    return [subgraphs.handle_of(out) if type(out) is Node else ConstantVariable(out) for out in outputs]


def needs_grad(node: Node) -> bool:
    """Whether `node` is a branch or loop with a result that requires grad, in any grad mode at its start."""
    results = node.value if node.target in (COND, WHILE_LOOP) and isinstance(node.value, tuple) else ()
    return not node.modes.inference and any(getattr(value, "requires_grad", False) for value in results)


def _switch_gradients(graph: Graph, first: bool, last: bool) -> None:
    """Regenerate the nodes that switch grad mode, from the mode that each node was traced in.

    A side of a branch may end in another grad mode than it began in, which torch's operators cannot follow.
    `first` and `last` are the modes in which `graph` begins and must end.
    """
    nodes, graph.nodes = [node for node in graph.nodes if node.target is not modes.set_grad], []
    now: bool | None = first
    for node in *nodes, None:
        wanted = last if node is None else node.modes.grad or needs_grad(node)
        if wanted != now and (node is None or node.target is not operator.getitem or not node.pure):
            like = node or next(reversed(nodes), Node(graph))
            graph.nodes.append(
                Node(graph, modes.set_grad, (wanted,), location=like.location, modes=like.modes)
            )
            now = wanted
        if node is not None:
            graph.nodes.append(node)
            for body in node.bodies if node.target in (COND, WHILE_LOOP) else ():
                _switch_gradients(body, wanted, wanted)
            now = None if node.target in (modes.enter_inference, modes.exit_inference) else now
