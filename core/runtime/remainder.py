"""Running the rest of a graph after one of its nodes has failed, without repeating any side effect."""

from __future__ import annotations

import itertools
from typing import Any

import attrs

from ..ir import modes
from ..ir.graph import COND, Graph, Node
from .executor import Executable, live_values
from .mode_restoring import restored_on_error


@attrs.define
class Progress:
    """What the failed runs of one call have done so far: the values computed, and the effects made.

    Nodes are named by their serials, on which all traces of the call agree.
    """

    values: dict[int, Any]
    changes_inputs: bool = False
    failed_at: int = -1
    last_write: int = -1
    has_acted: bool = False  # A run has drawn random numbers, or run code that may have side effects.

    def note_failure(self, graph: Graph, failed: Node, error: Exception) -> None:
        self.values |= {node.serial: value for node, value in live_values(error).items() if node.serial >= 0}
        self.failed_at = failed.serial
        horizon = horizon_of(graph, failed)
        for node in graph.walk():
            if node.serial <= horizon:
                self.last_write = max(self.last_write, node.serial if node.writes else -1)
                self.has_acted |= node.random or node.opaque

    def remainder_of(self, graph: Graph) -> Graph | None:
        """The graph that is left to run: the nodes after the failure, and earlier ones whose values are lost.

        None if running those again would be visible, as with a mutation or a random draw.
        """
        found = self._select(graph)
        if found is None and not self.has_acted and not (self.changes_inputs and self.last_write >= 0):
            self.values = {}
            return graph
        return found

    def _select(self, graph: Graph) -> Graph | None:
        needed, taken, nodes = {output for output in graph.outputs if type(output) is Node}, [], []
        switching = {
            node
            for node, following in itertools.pairwise(node for node in graph.nodes if node.serial >= 0)
            if node.bodies and following.modes is not node.modes
        }
        for node in reversed(graph.nodes):
            is_due = node.serial > self.failed_at or node.target in modes.SWITCHES
            if not is_due and node not in needed and node not in switching:
                continue
            # Two traces may keep different results of a branch or a loop, so only their items are alike.
            if not is_due and node.serial in self.values and not node.bodies:
                taken.append(node)
            elif is_due or node.serial < 0 or self._can_repeat(node, taken):
                nodes.append(node)
                needed.update(node.inputs)
            else:
                return None
        return Graph(inputs=[*graph.inputs, *taken], nodes=nodes[::-1], outputs=graph.outputs)

    def _can_repeat(self, node: Node, later: list[Node]) -> bool:
        """Whether `node`, which ran before the failure, can be run again with no visible difference.

        `later` has the nodes whose values are reused from the failed run. They may share its storage, or
        depend on its autograd history.
        """
        splits_history = _needs_grad(node.value) and any(_needs_grad(other.value) for other in later)
        return node.serial > self.last_write and not (_acts(node) or node.storage or splits_history)

    def run(self, remainder: Graph, inputs: list[Any]) -> Any:
        taken = [self.values[node.serial] for node in remainder.inputs[len(inputs) :]]
        with restored_on_error():
            return Executable(remainder).take([*inputs, *taken])


def holds(node: Node, inner: Node) -> bool:
    """Whether `inner` is in one of the subgraphs of `node`, at any depth."""
    return any(part.serial == inner.serial for body in node.bodies for part in body.walk())


def horizon_of(graph: Graph, failed: Node) -> int:
    """The highest serial of a node that may have run before `failed` raised.

    In a loop that is past `failed`, since earlier iterations have run the whole body.
    """
    loops = [node for node in graph.walk() if node.target is not COND and holds(node, failed)]
    return max(node.serial for node in (failed, *loops))


def _acts(node: Node) -> bool:
    return any(part.random or part.opaque for part in Graph(nodes=[node]).walk())


def _needs_grad(value: Any) -> bool:
    return (
        any(map(_needs_grad, value))
        if isinstance(value, tuple | list)
        else getattr(value, "requires_grad", False)
    )
