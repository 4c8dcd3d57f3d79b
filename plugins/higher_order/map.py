"""The model of torch's higher-order `map`, which applies one subgraph to each slice along the first axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ... import pytree
from ...core import _torch
from ...core import plugin_api as api
from .op_helpers import return_fresh, row_like, stack_like

MAP = torch.ops.higher_order.map_impl
spellings = api.ModelTable()


@spellings.polyfill(_torch.torch_map)
def map_rows(f: Any, xs: Any, *args: Any) -> Any:
    leaves = pytree.tree_leaves(xs)
    if not leaves or not all(isinstance(leaf, torch.Tensor) and leaf.ndim for leaf in leaves):
        raise RuntimeError("Every leaf of map's xs must be a tensor with at least one axis.")
    if any(leaf.shape[0] != leaves[0].shape[0] or leaf.shape[0] == 0 for leaf in leaves):
        raise RuntimeError("The leaves of map's xs must have one size, above 0, along the first axis.")
    return MAP(f, (xs,), args)


@api.hookimpl
def treetrace_model(target: object) -> Any:
    return spellings.treetrace_model(target)


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    return _handler if op is MAP else None


def _handler(t: api.Tracer, f: api.Variable, xs: api.Variable, args: api.Variable) -> api.Variable:
    rows, structure = api.flatten(t, xs)
    row = api.unpack(t, api.unflatten(t, structure, [row_like(t, leaf) for leaf in rows]))
    body = api.speculate_subgraph(
        t,
        api.as_callable(t, lambda t, *row: api.call(t, f, *row, *api.unpack(t, args))),
        row,
        name="body_graph",
    )
    if not all(map(api.is_tensor, body.outputs)):
        raise api.UnsupportedValue("A result of map's function is not a tensor.")
    api.set_outputs(t, body, body.outputs)
    like = [stack_like(t, output, api.tensor_info(t, rows[0]).shape[0]) for output in body.outputs]
    return api.unflatten(
        t,
        body,
        api.call_higher_order(
            t, MAP, [body, rows, list(body.captured)], like, run=_run, for_compiler=_for_compiler
        ),
    )


def _for_compiler(t: api.Tracer, body: api.Subgraph, *operands: Any) -> None:
    return_fresh(t, body, "map")


def _run(body: Callable[..., Any], xs: list[torch.Tensor], captured: list[Any]) -> Any:
    return tuple(map(torch.stack, zip(*[body(*row, *captured) for row in zip(*[x.unbind() for x in xs])])))
