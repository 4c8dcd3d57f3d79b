"""Making and seeding random generators. Each is a node, so that it keeps its place among the draws."""

from __future__ import annotations

from typing import Any

import torch

from ...core import plugin_api as api
from ...core.errors import UnsupportedCall
from ...core.heap import reads
from ...core.tables import ModelTable
from ...core.tensors.operands import Operands, call_node
from ...core.tracer import Tracer
from ...variables import OpaqueVariable, Variable

table = ModelTable()


def _node(t: Tracer, target: Any, *args: Any) -> Any:
    reason = "A random generator is made or seeded in a graph for a compiler."
    api.eager_only(t, UnsupportedCall(reason, 'Do it before the call, or use backend="eager".'))
    if t.recording.in_subgraph:
        raise UnsupportedCall("A random generator is made or seeded in a branch or the body of an op.")
    node = call_node(t, target, *args)
    node.random = True
    return node


def _seed(seed: Variable) -> Variable:
    if seed.cls is not int:
        raise UnsupportedCall(f"A seed is a {seed.cls.__name__}.", "Make it an int.")
    return seed


@table.model(torch.Generator)
def _make(t: Tracer, /, device: Variable | None = None) -> Variable:
    place = "cpu" if device is None else api.to_python(t, device)
    node = _node(t, torch.Generator, place)
    node.value = torch.Generator
    return OpaqueVariable(torch.Generator, node)


@table.model(torch.Generator.manual_seed)
def _seed_one(t: Tracer, self: Variable, seed: Variable, /) -> Variable:
    _node(t, "manual_seed", Operands(t).lower(self), _seed(seed))
    return self


@table.model(torch.manual_seed)
def _seed_all(t: Tracer, /, seed: Variable) -> Variable:
    _node(t, torch.manual_seed, _seed(seed))
    return reads.read_fixed(t, torch.default_generator)
