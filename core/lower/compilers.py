"""The guards that a compiled graph needs besides those of its trace."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import torch

from ...variables import TensorVariable
from ...variables.sources import called
from .. import _torch
from ..errors import Unsupported
from ..heap.identity import storage_of
from ..ir.graph import Graph, Node
from ..ir.guards import EQUALS, HOLDS, IS
from ..sizes import formulas
from ..tensors import inputs
from ..tensors.regions import current_modes

if TYPE_CHECKING:
    from ..tracer import Tracer


_SEE_OFFSETS = {"storage_offset", "as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"}


def _offsets(*tensors: torch.Tensor) -> list[Any]:
    return [tensor.storage_offset() for tensor in tensors]


def sees_offsets(graph: Graph) -> bool:
    return any(getattr(node.target, "__name__", node.target) in _SEE_OFFSETS for node in graph.walk())


def _pass_floats_as_tensors(t: Tracer) -> None:
    """A compiler takes a float or a bool that it is given as a constant."""
    recording, start = t.recording, Node(t.recording.root, modes=current_modes())
    for node, source, value in list(recording.inputs):
        if node.value is bool:
            t.guards.add(source, IS, value)
        elif node.value is float:
            tensor = inputs.tensor_of_float(t, value, source)
            recording.inputs[:] = [entry for entry in recording.inputs if entry[0] is not node]
            recording.root.inputs.remove(node)
            node.become("item", tensor.node, like=start)
            recording.root.nodes.insert(0, node)


def prepare_for_compiler(t: Tracer) -> None:
    """Guard what compilers assume and our own executor does not."""
    if t.shapes is not None:
        # Without an input of its own for each symbol, a hit in Inductor's disk cache drops its guards.
        for symbol in list(t.shapes.sources):
            if t.shapes.env.replace(symbol) == symbol:
                formulas.node_for(t, symbol)
    _pass_floats_as_tensors(t)
    written = [
        cast(TensorVariable, v)
        for v in t.heap.outside.values()
        if issubclass(type(v), TensorVariable) and getattr(storage_of(v), "written", False)
    ]
    for tensor in written if t.shapes is not None and t.shapes.sources else ():
        inputs.require_unshared(t, tensor, "is written in place by a graph with dynamic shapes")
    if written:
        inputs.guard_sharing(t)
    if sees_offsets(t.recording.root):
        rows = t.guards.tensors
        t.guards.add(
            called(_offsets, *[row.source for row, _ in rows]), EQUALS, _offsets(*[real for _, real in rows])
        )
    if t.recording.modes.ambient.forward_ad:
        raise Unsupported(
            "A compiled graph is called under forward-mode differentiation.", 'Use backend="eager".'
        )
    settings = _torch.GlobalStateGuard()
    t.guards.add(called(settings.check), HOLDS)
