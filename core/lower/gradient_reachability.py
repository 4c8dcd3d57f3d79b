"""Finding which inputs a gradient reaches, on every path through branches and loops or only on some.

torch's `cond` and `while_loop` give a zero gradient to an input that only the path not taken uses, where
Python leaves None. That makes no difference to an input that every path uses.
"""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import attrs

from .. import _torch
from ..control.escapes import is_stand_in
from ..errors import Unsupported, located
from ..ir.graph import COND, WHILE_LOOP, Graph, Node
from ..ir.metadata import TensorMeta

if TYPE_CHECKING:
    from ..tracer import Tracer

# The inputs that a value depends on in every call that uses it. None for a stand-in, which no call uses.
Reached: TypeAlias = frozenset[Node] | None


def always_reached(t: Tracer, root: Graph) -> frozenset[Node]:
    if not any(node.target in (COND, WHILE_LOOP) for node in root.nodes):
        return frozenset()
    if not t.options.standalone and any(node.modes.grad for node in root.walk()):
        _require_same_on_every_path(root)
    reached = zip(root.outputs, _History(set(root.inputs), is_sure=True).follow(root))
    return frozenset().union(*[found for output, found in reached if found and not _may_stand_in(output)])


def _require_same_on_every_path(root: Graph) -> None:
    """Refuse if a result's gradient reaches an input on some paths only.

    The path on which a loop runs zero rounds is checked elsewhere.
    """
    always, ever = (_History(set(root.inputs), is_sure, may_skip=False) for is_sure in (True, False))
    always.follow(root)
    ever.follow(root)
    for node in *root.outputs, *root.inputs:
        if always.of(node) not in (None, ever.of(node)):
            raise located(
                Unsupported(
                    "A gradient of a result exists on some paths only; torch would give zeros, not None.",
                    "Use `treetrace.trace`, or run under torch.no_grad().",
                ),
                node.location,
            )


def _may_stand_in(output: Node) -> bool:
    if output.target is not operator.getitem or getattr(output.args[0], "target", None) is not COND:
        return False
    sides = [body.outputs[output.args[1]] for body in output.args[0].bodies]
    return any(type(side) is Node and is_stand_in(side) for side in sides)


def reached_on_every_path(root: Graph, outputs: list[Node], marked: set[Node]) -> tuple[set[Node], set[Node]]:
    """The nodes of `marked` that a backward from `outputs` always reaches, and those that it may reach."""
    graph = Graph(inputs=root.inputs, nodes=root.nodes, outputs=outputs)
    always, ever = (_union(_History(marked, is_sure).follow(graph)) for is_sure in (True, False))
    return set(always), set(ever)


def history_of(root: Graph) -> list[frozenset[Node]]:
    """For each output, the inputs and outputs that its gradient may reach on any path."""
    history = _History({*root.inputs, *[output for output in root.outputs if type(output) is Node]})
    history.follow(root)
    return [history.of(value) or frozenset() for value in root.outputs]


def _union(histories: Iterable[Reached]) -> frozenset[Node]:
    return frozenset().union(*filter(None, histories))


def _aliases(node: Node) -> Iterator[Node]:
    """Yields `node`, then the node that it is a view of, and so on up to the owner of the storage."""
    found: Node | None = node
    while found is not None:
        yield found
        whole = found.inputs[0] if found.inputs and type(found.inputs[0].value) in (tuple, list) else found
        sharing = [part for part in whole.inputs if part.storage is node.storage is not None]
        found = sharing[0] if sharing else None


def is_data(node: Node) -> bool:
    return node.target is getattr and node.args[1] == "data"


def data_behind(node: Node) -> Node | None:
    """The `.data` node of which `node` is an alias, if there is one."""
    return next(filter(is_data, _aliases(node)), None)


def _autograd_base(node: Node) -> object:
    """A key shared by all views that get the autograd history of an in-place write to `node`.

    That is the storage, or the nearest alias that is cut off from it: `detach`, `.data` or a `no_grad` view.
    """
    for alias in _aliases(node):
        if alias.op_name == "detach" or is_data(alias):
            return alias
        if alias.is_operand is False and is_unlinked_view(alias):
            return alias
    return node.storage or node


@attrs.frozen
class _History:
    """Finds the `marked` nodes that each value's gradient may reach, or with `is_sure`, always reaches."""

    marked: set[Node]
    is_sure: bool = False
    may_skip: bool = True  # Whether a loop of no rounds counts as a path.
    known: dict[Node, Any] = attrs.Factory(dict)  # A list has the history of each result.
    writes: dict[object, list[tuple[int, frozenset[Node]]]] = attrs.Factory(dict)  # By base, with serials.

    def of(self, value: Any) -> Reached:
        if type(value) is not Node:
            return frozenset()
        own = self.known.get(value, frozenset())
        if own is None or (self.is_sure and is_stand_in(value)):
            return None
        found = _union(own) if type(own) is list else own
        needs_grad = getattr(value.value, "requires_grad", True)
        # One that was detached after a write has none of the history of that.
        writes = self.writes.get(_autograd_base(value), ()) if self.writes else ()
        found = found.union(*[history for serial, history in writes if needs_grad or serial > value.serial])
        return found | {value} if needs_grad and value in self.marked else found

    def follow(self, graph: Graph) -> list[Reached]:
        known = self.known
        known |= {inner: self.of(outer) for outer, inner in graph.captured.items()}
        for node in graph.nodes:
            reached = self._reached(node)
            if getattr(node.value, "requires_grad", type(node.value) in (tuple, list)):
                known[node] = reached
            if node.writes and node.op_name != "detach_" and _records(node):
                self._note_writes(node, reached)
        return list(map(self.of, graph.outputs))

    def _note_writes(self, node: Node, reached: Any) -> None:
        histories = reached if type(reached) is list else [reached]
        is_by_item = type(reached) is list and node.op_name.startswith("_foreach_")
        pairs = (
            zip(_written_list(node), histories) if is_by_item else zip(node.writes, repeat(_union(histories)))
        )
        for target, history in pairs:
            if history:
                self.writes.setdefault(_autograd_base(target), []).append((node.serial, history))

    def _through(self, body: Graph, carries: Sequence[Reached] = ()) -> list[Reached]:
        self.known.update(zip(body.inputs, carries))
        if not self.is_sure:
            return self.follow(body)
        own_writes = {base: list(found) for base, found in self.writes.items()}  # Other paths lack them.
        return attrs.evolve(self, writes=own_writes).follow(body)

    def _join(self, first: Reached, second: Reached) -> Reached:
        if first is None or second is None:
            return second if first is None else first
        return first & second if self.is_sure else first | second

    def _reached(self, node: Node) -> Any:
        name = node.op_name
        if node.is_operand is False and not _records(node):
            return frozenset()
        if node.target is operator.getitem and type(self.known.get(node.args[0])) is list:
            return self.known[node.args[0]][node.args[1]]
        if node.target is COND and node.run is None and not any(body.inputs for body in node.bodies):
            return list(map(self._join, *map(self._through, node.bodies)))
        if node.target is WHILE_LOOP:
            body, before, carries = node.args[1], None, list(map(self.of, node.args[2]))
            carries = carries if self.may_skip else self._through(body, carries)
            while carries != before:
                before, carries = carries, list(map(self._join, carries, self._through(body, carries)))
            return carries
        if _only_runs_its_body(node):
            return self.follow(node.args[0])
        if items := _item_operands(node):
            return list(map(self.of, items))
        if not _records(node):
            gives_operand = node.writes or node.is_operand or not self.is_sure
            return self.of(node.args[0]) if node.args and gives_operand else frozenset()
        if name.startswith("_foreach_") and type(node.value) in (tuple, list):
            given, count = [*node.args, *(node.kwargs or {}).values()], len(cast(Any, node.value))
            columns = [arg if type(arg) in (tuple, list) else [arg] * count for arg in given]
            return [_union(map(self.of, row)) for row in zip(*columns)]
        found = _union(map(self.of, differentiable_inputs(node)))
        is_doubtful = self.is_sure and len(found) > 1 and is_mixing(node)
        return frozenset() if is_doubtful else found


def differentiable_inputs(node: Node) -> Sequence[Node]:
    return node.inputs[:1] if node.rules.differentiable == "first" else node.inputs


def _written_list(node: Node) -> Any:
    return node.args[0] if node.args else cast(Any, node.kwargs)["self"]


def is_mixing(node: Node) -> bool:
    """Whether it is unknown which operands each result of `node` depends on, as for `vmap` or `grad`."""
    is_torchs = isinstance(node.target, _torch.HigherOrderOperator)
    is_known = is_torchs or _only_runs_its_body(node) or node.rules.before_backward is not None
    return node.differentiates or (bool(node.bodies) and not is_known)


def _item_operands(node: Node) -> Sequence[Node]:
    """The operands of `node`, if its i-th result depends only on its i-th operand. Otherwise empty."""
    if node.rules.differentiable != "pairwise" or type(node.value) not in (tuple, list) or not node.args:
        return ()
    operands = node.args[0] if type(node.args[0]) in (tuple, list) else node.args
    return operands if len(operands) == len(cast(Any, node.value)) else ()


def _only_runs_its_body(node: Node) -> bool:
    return bool(
        node.bodies
        and node.rules.only_runs_its_body
        and not node.args[0].inputs
        and len(node.args[0].outputs) == len(cast(Any, node.value))
    )


def _records(node: Node) -> bool:
    """Whether autograd may record this node's operation."""
    return bool(node.modes is None or node.modes.grad or node.bodies or node.differentiates)


def is_unlinked_view(node: Node) -> bool:
    """Whether `node` is a view made under `no_grad`: it requires grad, but passes none to its base."""
    is_linked = node.modes.grad or node.writes or node.bodies or node.is_operand
    return getattr(node.value, "requires_grad", False) and not is_linked


def require_reachable(root: Graph) -> None:
    """Refuse an output that requires grad only through a leaf tensor which the graph itself creates.

    A compiler tracks only the gradients of inputs.
    """
    if not any(
        getattr(node.value, "requires_grad", False)
        and cast(TensorMeta, node.value).is_leaf
        and node.modes.grad
        for node in root.nodes
    ):
        return
    needing_grad = {node for node in root.inputs if getattr(node.value, "requires_grad", False)}
    for output, reached in zip(root.outputs, history_of(root)):
        if getattr(getattr(output, "value", None), "requires_grad", False) and not reached & needing_grad:
            raise located(
                Unsupported(
                    "A result requires grad only through a tensor that is made in the call.",
                    "Make that outside, or use `treetrace.trace`.",
                ),
                output.location,
            )


def reached_from(root: Graph, outputs: list[Node]) -> set[Node]:
    """The nodes that a backward pass from `outputs` goes through."""
    writers = collections.defaultdict(list)
    for node in root.nodes:
        for target in node.writes if node.modes.grad and not node.differentiates else ():
            writers[_autograd_base(target)].append(node)
    found, pending = set[Node](), [(output, math.inf) for output in outputs]
    while pending:
        node, used_at = pending.pop()
        of_its_base = writers.get(_autograd_base(node), ()) if writers else ()
        later = [(writer, used_at) for writer in of_its_base if writer.serial < used_at]
        pending += [pair for pair in later if pair[0] not in found and pair[0] is not node]
        if node in found or not (
            node.writes or getattr(node.value, "requires_grad", type(node.value) in (tuple, list))
        ):
            continue
        found.add(node)
        pending += [(part, node.serial) for part in _differentiated(node)]
    return found


def _differentiated(node: Node) -> Sequence[Node]:
    name = node.op_name
    if node.target is None or (name == "requires_grad_" and cast(TensorMeta, node.value).is_leaf):
        return ()
    whole = node.args[0] if node.target is operator.getitem and type(node.args[0]) is Node else None
    if whole is not None and (items := _item_operands(whole)):
        return [items[node.args[1]]]
    return differentiable_inputs(node)
