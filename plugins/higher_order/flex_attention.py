"""The model of `flex_attention`. `score_mod` and `mask_mod` are traced on scalars, and torch batches them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from ...core import plugin_api as api
from .nesting import under


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    module = sys.modules.get("torch.nn.attention.flex_attention")
    return _handler if module is not None and op is vars(module).get("flex_attention_hop") else None


def _scalar(t: api.Tracer, like: api.Variable, dtype: torch.dtype) -> api.Variable:
    made = api.call(t, torch.empty, (), dtype=dtype, device=api.tensor_info(t, like).device)
    return api.tensor_like(t, made)


def _results(query: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
    rows, exact = query.shape[:3], torch.promote_types(query.dtype, torch.float32)
    return query.new_empty((*rows, value.shape[-1])), *[query.new_empty(rows, dtype=exact)] * 2


def _handler(
    t: api.Tracer,
    query: api.Variable,
    key: api.Variable,
    value: api.Variable,
    score_mod: api.Variable,
    block_mask: api.Variable,
    scale: api.Variable,
    kernel_options: api.Variable,
) -> api.Variable:
    *blocks, mask_mod = api.unpack(t, block_mask)
    places = [_scalar(t, query, torch.int32) for _ in range(4)]
    score = _scalar(t, query, api.tensor_info(t, query).dtype)
    with under("attention"):
        scoring = api.speculate_subgraph(t, score_mod, [score, *places], name="score_mod")
        masking = api.speculate_subgraph(t, mask_mod, places, name="mask_mod")
    for body in scoring, masking:
        if body.mutates or len(body.outputs) != 1 or not api.is_tensor(body.outputs[0]):
            raise api.Unsupported("A function given to flex_attention writes a tensor, or gives no tensor.")
        api.set_outputs(t, body, body.outputs, single=True)
    inputs = query, key, value, *scoring.captured
    needs_grad = api.grad_enabled(t) and any(api.requires_grad(t, tensor) for tensor in inputs)
    like = [
        api.tensor_like(t, result, requires_grad=needs_grad, path_dependent=True)
        for result in api.unpack(t, api.call(t, _results, query, value))
    ]
    args = [scoring, masking, (query, key, value), tuple(blocks), scale, api.to_python(t, kernel_options)]
    return api.make_tuple(
        api.call_higher_order(t, flex_attention, [*args, scoring.captured, masking.captured], like)
    )


def flex_attention(
    score: Callable[..., Any],
    mask: Callable[..., Any],
    tensors: Any,
    blocks: Any,
    scale: float,
    options: Any,
    *captured: Any,
) -> Any:
    op = torch.ops.higher_order.flex_attention
    return op(*tensors, score, (*blocks, mask), scale, dict(options), *map(tuple, captured))
