"""Running the graph so far on fake tensors, for what only their autograd history can tell."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .. import _torch
from ..ir.graph import Node
from ..ir.metadata import TensorMeta
from ..ir.modes import enter_dual_level, exit_dual_level
from ..process.quiet import quietly
from ..runtime.executor import Executable, run_node
from ..runtime.unwinding import restored_on_error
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
def rehearsing(t: Tracer, wanted: list[Node]) -> Iterator[list[Any]]:
    """Gives the fake values of `wanted`, with the fake mode on."""
    root, state = t.recording.root, shapes.of(t)
    needed, nodes = set(wanted), []
    for node in reversed(root.nodes):
        if node in needed or node.writes or node.target in (enter_dual_level, exit_dual_level):
            needed.update(node.inputs)
            nodes.append(node)
    with quietly(), state.inferring(), restored_on_error():
        values = {
            node: make_fake(state.mode, node.value)
            if type(node.value) is TensorMeta
            else state.stand_in(node)
            for node in root.inputs
            if node in needed
        }

        def fetch(arg: Any) -> Any:
            return values[arg] if type(arg) is Node else Executable(arg)

        with state.mode, _leaving_dual_level():
            for node in reversed(nodes):
                with node.modes.applied():
                    values[node] = run_node(node, fetch)
            yield [values[node] for node in wanted]
