"""Which inputs get a gradient whatever the data.

torch's operators give zeros to an input that only the path not taken uses, where Python leaves None. That
makes no difference to an input that every path uses.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from ..control.outlets import is_stand_in
from ..errors import Unsupported
from ..ir.graph import COND, WHILE_LOOP, Graph, Node
from ..ir.metadata import TensorMeta

if TYPE_CHECKING:
    from ..tracer import Tracer

# The inputs that a value depends on in every call that uses it. None for a stand-in, which no call uses.
Reached: TypeAlias = frozenset[Node] | None


def always_reached(t: Tracer, root: Graph) -> frozenset[Node]:
    if not any(node.target in (COND, WHILE_LOOP) for node in root.nodes):
        return frozenset()
    known: dict[Any, Any] = {node: frozenset([node]) for node in root.inputs}
    reached = list(zip(root.outputs, _follow(root, known)))
    if not t.options.standalone and not any(node.target is WHILE_LOOP for node in root.walk()):
        for output, found in reached:
            if found == frozenset() and getattr(output.value, "requires_grad", False):
                reason = "A result requires grad on some paths only; torch's cond would give zeros, not None."
                refusal = Unsupported(reason, 'Use backend="eager", or run under torch.no_grad().')
                refusal.location = output.location
                raise refusal
    return frozenset().union(*[found for output, found in reached if found and not _may_stand_in(output)])


def _may_stand_in(output: Node) -> bool:
    if output.target is not operator.getitem or getattr(output.args[0], "target", None) is not COND:
        return False
    sides = [body.outputs[output.args[1]] for body in output.args[0].bodies]
    return any(type(side) is Node and is_stand_in(side) for side in sides)


def _common(first: Reached, second: Reached) -> Reached:
    return second if first is None else first if second is None else first & second


def _follow(graph: Graph, known: dict[Any, Any]) -> list[Reached]:
    """What each output depends on, given that of the inputs."""
    known |= {inner: known[outer] for outer, inner in graph.captured.items()}

    def of(value: Any) -> Any:
        learns = type(value) is Node and getattr(
            value.value, "requires_grad", type(value.value) in (tuple, list)
        )
        return None if type(value) is Node and is_stand_in(value) else known[value] if learns else frozenset()

    for node in graph.nodes:
        if node.target is COND and node.run is None and not any(body.inputs for body in node.bodies):
            known[node] = list(map(_common, *[_follow(body, known) for body in node.bodies]))
        elif node.target is WHILE_LOOP:
            body, before, carries = node.args[1], None, list(map(of, node.args[2]))
            while carries != before:
                known |= dict(zip(body.inputs, carries))
                before, carries = carries, list(map(_common, carries, _follow(body, known)))
            known[node] = carries
        elif node.target is operator.getitem and type(known.get(node.args[0])) is list:
            known[node] = known[node.args[0]][node.args[1]]
        else:
            known[node] = frozenset().union(*filter(None, map(of, node.inputs)))
    return list(map(of, graph.outputs))


def history_of(root: Graph) -> list[frozenset[Node]]:
    """For each output, the inputs and outputs that a gradient from it may reach on any path."""
    marked = {*root.inputs, *[output for output in root.outputs if type(output) is Node]}
    known: dict[object, frozenset[Node]] = {}  # By node, and by storage for what has been written into it.

    def of(value: Any) -> frozenset[Node]:
        if type(value) is not Node:
            return frozenset()
        written = known.get(value.storage, frozenset()) if value.storage else frozenset()
        learns = getattr(value.value, "requires_grad", True)
        found = known.get(value, frozenset()) | written
        return found | {value} if learns and value in marked else found

    for node in root.nodes:
        reached = (
            frozenset().union(*map(of, node.inputs))
            if node.modes is None or node.modes.grad or node.bodies
            else frozenset()
        )
        if getattr(node.value, "requires_grad", type(node.value) in (tuple, list)):
            known[node] = reached
        for target in node.writes:
            known[target.storage or target] = known.get(target.storage or target, frozenset()) | reached
    return list(map(of, root.outputs))


def require_reachable(root: Graph) -> None:
    """A compiler tracks only the gradients of inputs, and not of a leaf that the graph makes."""
    if not any(
        getattr(node.value, "requires_grad", False)
        and cast(TensorMeta, node.value).is_leaf
        and node.modes.grad
        for node in root.nodes
    ):
        return
    learning = {node for node in root.inputs if getattr(node.value, "requires_grad", False)}
    for output, reached in zip(root.outputs, history_of(root)):
        if getattr(getattr(output, "value", None), "requires_grad", False) and not reached & learning:
            refusal = Unsupported(
                "A result requires grad only through a tensor that is made in the call.",
                'Make that outside, or use backend="eager".',
            )
            refusal.location = output.location
            raise refusal
