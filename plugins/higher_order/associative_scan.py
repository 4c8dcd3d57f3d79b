"""The model of pointwise `associative_scan`. Its generic mode is traced as plain Python around `vmap`."""

from __future__ import annotations

from typing import Any

from ...core import _torch
from ...core import plugin_api as api
from .op_helpers import return_fresh, row_like


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    return _handler if op is _torch.associative_scan_op else None


def _handler(
    t: api.Tracer, combine_fn: api.Variable, xs: api.Variable, additional_inputs: api.Variable
) -> api.Variable:
    leaves = api.unpack(t, xs)
    if api.unpack(t, additional_inputs):
        raise api.UnsupportedValue("associative_scan is given additional inputs.", "Close over them.")
    rows = [row_like(t, leaf, path_dependent=True) for leaf in leaves * 2]
    body = api.speculate_subgraph(t, combine_fn, rows, name="combine_graph")
    forms = [
        [str(api.tensor_info(t, part)) for part in parts] for parts in (body.outputs, rows[: len(leaves)])
    ]
    if forms[0] != forms[1]:
        raise api.BranchMismatch(f"associative_scan's function gives {forms[0]} for {forms[1]}.")
    if body.mutates:
        raise api.SideEffect("associative_scan's function writes into a tensor that it did not make.")
    needs_grad = api.grad_enabled(t) and any(api.requires_grad(t, part) for part in (*leaves, *body.captured))
    like = [
        api.tensor_like(t, leaf, requires_grad=needs_grad, path_dependent=True, may_be=[leaf])
        for leaf in leaves
    ]
    args = [body, leaves, body.captured]
    results = api.call_higher_order(t, _torch.associative_scan_op, args, like, for_compiler=_for_compiler)
    return api.unflatten(t, body, results)


def _for_compiler(t: api.Tracer, body: api.Subgraph, *operands: Any) -> None:
    return_fresh(t, body, "associative_scan")
