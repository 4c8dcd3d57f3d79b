"""Running the graph traced so far on fake tensors, to inspect the autograd graph that it builds."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .. import _torch
from ..ir.graph import COND, WHILE_LOOP, Node, map_nodes
from ..ir.metadata import TensorMeta
from ..ir.modes import enter_dual_level, exit_dual_level
from ..process.silenced_warnings import quietly
from ..runtime.executor import Executable, run_node
from ..runtime.mode_restoring import restored_on_error
from ..sizes import shapes
from ..sizes.fakes import make_fake

if TYPE_CHECKING:
    from ..tracer import Tracer


@contextlib.contextmanager
def _leaving_dual_level() -> Iterator[None]:
    had_level = _torch.has_dual_level()
    yield
    if not had_level:
        exit_dual_level(0)


@contextlib.contextmanager
def _remembering(mode: Any) -> Iterator[None]:
    """Turn on the fake mode's own cache. `rehearsing` bypasses our memo, and each layer repeats operators."""
    before, mode.cache_enabled = mode.cache_enabled, True
    try:
        yield
    finally:
        mode.cache_enabled = before


@contextlib.contextmanager
def rehearsing(t: Tracer, wanted: list[Node], before: int | None = None) -> Iterator[list[Any]]:
    """Run the graph so far on fake tensors, and yield the values of `wanted` with the fake mode still on.

    Nodes from index `before` on are not run. A branch takes its first side, and a loop runs one round.
    """
    root, state = t.recording.root, shapes.of(t)
    nodes = _needed(root.nodes[:before], wanted)
    used = {*wanted, *[part for node in nodes for part in node.inputs]}
    with quietly(), state.inferring(), restored_on_error():
        values = {
            node: make_fake(state.mode, node.value)
            if type(node.value) is TensorMeta
            else state.stand_in(node)
            for node in root.inputs
            if node in used
        }
        with state.mode, _remembering(state.mode), _leaving_dual_level():
            _run(nodes, values)
            yield [values[node] for node in wanted]


def history(tensor: Any) -> set[object]:
    """The autograd nodes behind a fake tensor, and the ids of its leaves."""
    found, pending = set[object]([id(tensor)]), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found |= {node, id(getattr(node, "variable", None))}
            pending += [following for following, _ in node.next_functions]
    return found


def _needed(among: list[Node], wanted: list[Any]) -> list[Node]:
    needed, nodes = {node for node in wanted if type(node) is Node}, []
    for node in reversed(among):
        if node in needed or node.writes or node.target in (enter_dual_level, exit_dual_level):
            needed.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def _run(nodes: list[Node], values: dict[Node, Any]) -> None:
    def fetch(arg: Any) -> Any:
        return values[arg] if type(arg) is Node else Executable(arg)

    for node in nodes:
        if node.target in (COND, WHILE_LOOP) and node.run is None:
            body, given = node.args[1], map_nodes(node.args[3 if node.target is COND else 2 :], fetch)
            inner = dict(zip(body.parameters, itertools.chain(*given)))
            _run(_needed(body.nodes, body.outputs), inner)
            values[node] = map_nodes(tuple(body.outputs), inner.__getitem__)
        else:
            with node.modes.applied():
                values[node] = run_node(node, fetch)
