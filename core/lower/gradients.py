"""Which inputs get a gradient whatever the data.

torch's operators give zeros to an input that only the path not taken uses, where Python leaves None. That
makes no difference to an input that every path uses.
"""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import attrs

from ..control.outlets import is_stand_in
from ..errors import Unsupported
from ..ir.graph import COND, WHILE_LOOP, Graph, Node
from ..ir.metadata import TensorMeta

if TYPE_CHECKING:
    from ..tracer import Tracer

# The inputs that a value depends on in every call that uses it. None for a stand-in, which no call uses.
Reached: TypeAlias = frozenset[Node] | None
# Operations whose results do not each depend on all their operands.
_LIKE_ANOTHER = frozenset({"type_as", "view_as", "expand_as", "reshape_as", "to"})
_ITEM_BY_ITEM = frozenset({"broadcast_tensors", "meshgrid", "atleast_1d", "atleast_2d", "atleast_3d"})


def always_reached(t: Tracer, root: Graph) -> frozenset[Node]:
    if not any(node.target in (COND, WHILE_LOOP) for node in root.nodes):
        return frozenset()
    if not t.options.standalone and any(node.modes.grad for node in root.walk()):
        _require_same_on_every_path(root)
    reached = zip(root.outputs, _follow(root, _each_itself(root)))
    return frozenset().union(*[found for output, found in reached if found and not _may_stand_in(output)])


def _each_itself(root: Graph) -> dict[Any, Any]:
    return {node: frozenset([node]) for node in root.inputs}


def _require_same_on_every_path(root: Graph) -> None:
    """For each result alone, since the loss may use no other. A loop of no rounds has its own check."""
    always, ever = _each_itself(root), _each_itself(root)
    _follow(root, always, join=_common, may_skip=False)
    _follow(root, ever, join=_either, may_skip=False)
    written = [part for node in root.nodes if node.writes and node.modes.grad for part in node.inputs]
    for node in *root.outputs, *written:
        if getattr(getattr(node, "value", None), "requires_grad", False) and always[node] != ever[node]:
            refusal = Unsupported(
                "A gradient of a result exists on some paths only; torch would give zeros, not None.",
                'Use backend="eager", or run under torch.no_grad().',
            )
            refusal.location = node.location
            raise refusal


def _may_stand_in(output: Node) -> bool:
    if output.target is not operator.getitem or getattr(output.args[0], "target", None) is not COND:
        return False
    sides = [body.outputs[output.args[1]] for body in output.args[0].bodies]
    return any(type(side) is Node and is_stand_in(side) for side in sides)


def _common(first: Reached, second: Reached) -> Reached:
    return second if first is None else first if second is None else first & second


def _either(first: Reached, second: Reached) -> Reached:
    return second if first is None else first if second is None else first | second


def reached_on_every_path(root: Graph, outputs: list[Node], marked: set[Node]) -> tuple[set[Node], set[Node]]:
    """Those of `marked` that a pass from `outputs` reaches whatever the data, and those that it may reach."""
    graph, history = Graph(inputs=root.inputs, nodes=root.nodes, outputs=outputs), _History(marked)
    always = _follow(graph, {node: frozenset([node]) & marked for node in root.inputs}, marked)
    return set().union(*filter(None, always)), set().union(*history.follow(graph))


def _follow(
    graph: Graph,
    known: dict[Any, Any],
    marked: Collection[Node] = (),
    join: Callable[[Reached, Reached], Reached] = _common,
    may_skip: bool = True,
) -> list[Reached]:
    """What each output depends on, given that of the inputs. The `marked` nodes count as inputs do."""
    known |= {inner: known[outer] for outer, inner in graph.captured.items()}

    def of(value: Any) -> Any:
        learns = type(value) is Node and getattr(
            value.value, "requires_grad", type(value.value) in (tuple, list)
        )
        return None if type(value) is Node and is_stand_in(value) else known[value] if learns else frozenset()

    def through(body: Graph, carries: Sequence[Reached] = ()) -> list[Reached]:
        known.update(zip(body.inputs, carries))
        return _follow(body, known, (), join, may_skip)

    for node in graph.nodes:
        if node.target is COND and node.run is None and not any(body.inputs for body in node.bodies):
            known[node] = list(map(join, *map(through, node.bodies)))
        elif node.target is WHILE_LOOP:
            body, before, carries = node.args[1], None, list(map(of, node.args[2]))
            carries = carries if may_skip else through(body, carries)
            while carries != before:
                before, carries = carries, list(map(join, carries, through(body, carries)))
            known[node] = carries
        elif node.target is operator.getitem and type(known.get(node.args[0])) is list:
            known[node] = known[node.args[0]][node.args[1]]
        else:
            is_like = getattr(node.target, "__name__", node.target) in _LIKE_ANOTHER
            known[node] = frozenset().union(*filter(None, map(of, node.inputs[: 1 if is_like else None])))
        if node in marked and known[node] is not None:
            known[node] |= {node}
    return list(map(of, graph.outputs))


def history_of(root: Graph, of: Sequence[Any] | None = None) -> list[frozenset[Node]]:
    """For each output, or each of `of`, the inputs and outputs that its gradient may reach on any path."""
    history = _History({*root.inputs, *[output for output in root.outputs if type(output) is Node]})
    history.follow(root)
    return list(map(history.of, root.outputs if of is None else of))


@attrs.frozen
class _History:
    marked: set[Node]
    known: dict[Node, Any] = attrs.Factory(dict)  # A list has the history of each result.
    writes: dict[object, list[tuple[int, frozenset[Node]]]] = attrs.Factory(dict)  # By storage, with serials.

    def of(self, value: Any) -> frozenset[Node]:
        if type(value) is not Node:
            return frozenset()
        own = self.known.get(value, frozenset())
        found = frozenset().union(*own) if type(own) is list else own
        learns = getattr(value.value, "requires_grad", True)
        # One that was detached after a write has none of the history of that.
        writes = self.writes.get(value.storage or value, ())
        found = found.union(*[history for serial, history in writes if learns or serial > value.serial])
        return found | {value} if learns and value in self.marked else found

    def follow(self, graph: Graph) -> list[frozenset[Node]]:
        known = self.known
        known |= {inner: self.of(outer) for outer, inner in graph.captured.items()}
        for node in graph.nodes:
            reached = self._reached(node)
            if getattr(node.value, "requires_grad", type(node.value) in (tuple, list)):
                known[node] = reached
            for target in node.writes if node.target != "detach_" else ():
                written = frozenset().union(*reached) if type(reached) is list else reached
                self.writes.setdefault(target.storage or target, []).append((node.serial, written))
        return list(map(self.of, graph.outputs))

    def _reached(self, node: Node) -> Any:
        name = str(getattr(node.target, "__name__", node.target))
        if node.target is operator.getitem and type(self.known.get(node.args[0])) is list:
            return self.known[node.args[0]][node.args[1]]
        if node.target is COND and node.run is None and not any(body.inputs for body in node.bodies):
            return list(map(operator.or_, *map(self.follow, node.bodies)))
        if node.target is WHILE_LOOP:
            body, before, carries = node.args[1], None, list(map(self.of, node.args[2]))
            while carries != before:
                self.known.update(zip(body.inputs, carries))
                before, carries = carries, list(map(operator.or_, carries, self.follow(body)))
            return carries
        if not (node.modes is None or node.modes.grad or node.bodies or node.differentiates):
            return self.of(node.args[0]) if node.args else frozenset()  # It may give its operand.
        if (
            name in _ITEM_BY_ITEM
            and type(node.value) in (tuple, list)
            and len(node.inputs) == len(cast(Any, node.value))
        ):
            return list(map(self.of, node.inputs))
        if name.startswith("_foreach_") and type(node.value) in (tuple, list):
            columns = [arg if type(arg) in (tuple, list) else [arg] * len(node.args[0]) for arg in node.args]
            return [frozenset().union(*map(self.of, row)) for row in zip(*columns)]
        return frozenset().union(*map(self.of, node.args[:1] if name in _LIKE_ANOTHER else node.inputs))


def require_written_inputs_reached(root: Graph) -> None:
    """One backward serves an input that is written in place too, and would give zeros through it."""
    targets = {
        target.storage or target
        for node in root.nodes
        if node.modes.grad and not node.differentiates
        for target in node.writes
    }
    written = [node for node in root.inputs if (node.storage or node) in targets]
    learning = [
        output for output in root.outputs if getattr(getattr(output, "value", None), "requires_grad", False)
    ]
    if written and learning:
        sources = {node for node in root.inputs if getattr(node.value, "requires_grad", False)}
        histories = history_of(root, [*written, *learning])
        behind = frozenset().union(*histories[: len(written)]) & sources
        if not all(behind <= history for history in histories[len(written) :]):
            refusal = Unsupported(
                "An input with gradients is written in place, and a result does not depend on it.",
                'Return a new tensor, or use backend="eager".',
            )
            refusal.location = next(node.location for node in root.nodes if node.writes and node.modes.grad)
            raise refusal


def is_unlinked_view(node: Node) -> bool:
    """One that is made under `no_grad` requires grad, but passes none on."""
    return getattr(node.value, "requires_grad", False) and not (node.modes.grad or node.writes or node.bodies)


def require_no_unlinked_result(root: Graph) -> None:
    """A compiler makes a view of an input again outside its graph, in the caller's grad mode."""
    for output in root.outputs:
        chain = [output] if type(output) is Node and output.storage is not None else []
        while chain and chain[-1].inputs and chain[-1].storage in (output.storage, None):
            chain.append(chain[-1].inputs[0])
        if not chain or chain[-1].target is not None or chain[-1].storage is not output.storage:
            continue
        if any(is_unlinked_view(view) and view.modes.ambient.grad for view in chain[:-1]):
            refusal = Unsupported(
                "A view of a tensor that requires grad is made under `no_grad`, and leaves the call.",
                'Detach it, or use backend="eager".',
            )
            refusal.location = output.location
            raise refusal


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


def reached_from(root: Graph, outputs: list[Node]) -> set[Node]:
    """The nodes that a backward pass from `outputs` goes through."""
    writers = collections.defaultdict(list)
    for node in root.nodes:
        for target in node.writes if node.modes.grad and not node.differentiates else ():
            writers[target.storage or target].append(node)
    found, pending = set[Node](), [(output, math.inf) for output in outputs]
    while pending:
        node, used_at = pending.pop()
        later = [
            (writer, used_at) for writer in writers.get(node.storage or node, ()) if writer.serial < used_at
        ]
        pending += [pair for pair in later if pair[0] not in found and pair[0] is not node]
        if node in found or not (
            node.writes or getattr(node.value, "requires_grad", type(node.value) in (tuple, list))
        ):
            continue
        found.add(node)
        pending += [(part, node.serial) for part in _differentiated(node)]
    return found


def _differentiated(node: Node) -> Sequence[Node]:
    name = str(getattr(node.target, "__name__", node.target))
    if node.target is None or (name == "requires_grad_" and cast(TensorMeta, node.value).is_leaf):
        return ()
    whole = node.args[0] if node.target is operator.getitem and type(node.args[0]) is Node else None
    if whole is not None and type(whole.value) in (tuple, list):
        parent = str(getattr(whole.target, "__name__", whole.target))
        if parent in _ITEM_BY_ITEM and len(whole.inputs) == len(whole.value):  # type: ignore[arg-type]
            return [whole.inputs[node.args[1]]]
    return node.inputs[:1] if name in _LIKE_ANOTHER else node.inputs
