"""Models that make and seed random generators. Each call is a node, so it stays in order with the draws."""

from __future__ import annotations

from typing import Any

import torch

from ...core import plugin_api as api
from . import function_modes

table = api.ModelTable()


def _node(t: api.Tracer, op: Any, *args: Any, returns: api.Variable | None = None) -> api.Variable:
    reason = "A random generator is made or seeded in a graph for a compiler."
    api.eager_only(t, api.UnsupportedCall(reason, "Do it before the call, or use `treetrace.trace`."))
    if api.in_subgraph(t):
        raise api.UnsupportedCall("A random generator is made or seeded in a branch or the body of an op.")
    with function_modes.unseen(t):
        return api.call_opaque(t, op, args, returns=returns, random=True)


def _seed(seed: api.Variable) -> api.Variable:
    if seed.cls is not int:
        raise api.UnsupportedCall(f"A seed is a {seed.cls.__name__}.", "Make it an int.")
    return seed


def manual_seed(generator: torch.Generator, seed: int) -> None:
    torch.Generator.manual_seed(generator, seed)


@table.model(torch.Generator)
def _make(t: api.Tracer, /, device: api.Variable | None = None) -> api.Variable:
    place = "cpu" if device is None else api.to_python(t, device)
    return _node(t, torch.Generator, place, returns=api.opaque_like(torch.Generator))


@table.model(torch.Generator.manual_seed)
def _seed_one(t: api.Tracer, self: api.Variable, seed: api.Variable, /) -> api.Variable:
    _node(t, manual_seed, self, _seed(seed))
    return self


@table.model(torch.manual_seed)
def _seed_all(t: api.Tracer, /, seed: api.Variable) -> api.Variable:
    _node(t, torch.manual_seed, _seed(seed))
    return api.pinned(t, torch.default_generator)
