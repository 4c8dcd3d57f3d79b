"""Tracing one side of a branch, or one round of a loop, and then undoing it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from ...variables import ObjectVariable, Variable
from ..errors import DataDependent
from ..heap.journal import Event
from ..ir.graph import Graph
from ..protocol import exceptions
from . import checks, subgraphs
from .path_states import Path
from .subgraphs import Subgraph

if TYPE_CHECKING:
    from ..bytecode.frames import Frame
    from ..tracer import Tracer


# For "if": (tracer, predicate, true side, false side) -> the joined `outputs` of the sides.
# For "while": (tracer, trace_round, carries) -> the final carries. The first carry is a bool tensor that
# says whether to go on, and `trace_round(carries)` gives one round as a Subgraph.
ControlFlow: TypeAlias = Callable[..., list[Variable]]


def control_flow(t: Tracer, construct: str) -> ControlFlow:
    handler = t.plugins.manager.hook.treetrace_control_flow(construct=construct)
    if handler is None:
        raise DataDependent(
            f"This `{construct}` depends on the data in a tensor, and no plugin captures those."
        )
    return handler  # type: ignore[no-any-return]


@attrs.frozen(eq=False)
class Side:
    """One traced side of a branch: its subgraph, the Paths on which it ends, and events such as a `print`.

    If it raised an exception, that is in `raised`, and it has no paths.
    """

    subgraph: Subgraph
    paths: list[Path]
    events: list[Event]
    raised: ObjectVariable | None = None
    idle: bool = False  # It ran no instruction, so it has made nothing.
    ran: bool = False  # The running graph failed in this side.


def trace_side(t: Tracer, f: Frame, subgraph: Subgraph, action: Callable[[], list[Path]]) -> Side:
    """Trace `action` into `subgraph`, then roll the frame and the heap back to their state before it.

    When a call is traced again after a graph failure, the side that holds the failed node is kept instead.
    """
    before, facts, journal = Path.here(t, f, f.inst), len(t.paths.facts), t.journal
    instructions, failed = t.thread.instructions, t.paths.failure_watch()
    journal.checkpoint()
    try:
        with subgraphs.tracing_into(t, subgraph):
            paths = action()
        diff = journal.diff()
        paths = [attrs.evolve(path, snapshots=diff.snapshots | path.snapshots) for path in paths]
        idle = t.thread.instructions == instructions and not subgraph._graph.nodes
        return Side(subgraph, paths, diff.events, idle=idle, ran=failed())
    except exceptions.Raised as raised:
        if failed():
            raise
        return Side(subgraph, [], [], raised.exception)
    finally:
        if failed():
            journal.commit()
            if not subgraph._graph.inputs:
                _dissolve(subgraph._graph)
        else:
            journal.rollback(t)
            before.enter(t, f)
            f.inst = before.at
            checks.forget_facts(t, facts)


def _dissolve(graph: Graph) -> None:
    """Move the nodes of a subgraph to the end of its parent."""
    parent = graph.parent
    assert parent is not None
    for outer, inner in graph.captured.items():
        inner.target, inner.args, inner.inputs, inner.pure = _same, (outer,), [outer], True
    for node in *graph.captured.values(), *graph.nodes:
        node.graph = parent
        parent.nodes.append(node)
        for body in node.bodies:
            body.parent = parent


def _same(value: Any) -> Any:
    return value
