"""The guards that a compiled graph needs besides those of its trace."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from ...variables import TensorVariable
from ...variables.sources import called
from .. import _torch
from ..ir.guards import HOLDS
from ..sizes import formulas
from ..tensors import inputs

if TYPE_CHECKING:
    from ..tracer import Tracer


def prepare_for_compiler(t: Tracer) -> None:
    """Guard what compilers assume and our own executor does not."""
    if t.shapes is not None:
        # Without an input of its own for each symbol, a hit in Inductor's disk cache drops its guards.
        for symbol in list(t.shapes.sources):
            if t.shapes.env.replace(symbol) == symbol:
                formulas.node_for(t, symbol)
    written = [
        cast(TensorVariable, v)
        for v in t.heap.outside.values()
        if issubclass(type(v), TensorVariable)
        and getattr(object.__getattribute__(v, "storage"), "written", False)
    ]
    for tensor in written if t.shapes is not None and t.shapes.sources else ():
        inputs.require_unshared(t, tensor, "is written in place by a graph with dynamic shapes")
    if written:
        inputs.guard_sharing(t)
    settings = _torch.GlobalStateGuard()
    t.guards.add(called(settings.check), HOLDS)
