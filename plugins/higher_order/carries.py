"""What the looping ops share: describing rows and stacks, and results that torch's operators accept."""

from __future__ import annotations

import contextvars

import torch

from ...core import plugin_api as api

batching = contextvars.ContextVar("batching", default=False)  # Whether a body of vmap is being traced.


def row_like(t: api.Tracer, tensor: api.Variable, axis: int = 0, vague: bool = False) -> api.Variable:
    """Describe one slice of `tensor`."""
    info = api.tensor_info(t, tensor)
    return api.tensor_like(
        t,
        tensor,
        info.shape[:axis] + info.shape[axis + 1 :],
        vague=vague or axis > 0 or not info.is_contiguous,
        may_be=(tensor,),
    )


def stack_like(t: api.Tracer, row: api.Variable, length: api.Variable, axis: int = 0) -> api.Variable:
    """Describe `length` tensors like `row`, stacked."""
    info = api.tensor_info(t, row)
    return api.tensor_like(
        t, row, [*info.shape[:axis], length, *info.shape[axis:]], vague=info.vague or not info.is_contiguous
    )


def fresh(t: api.Tracer, values: list[api.Variable]) -> list[api.Variable]:
    """torch's operators want values that alias nothing, and that always have the same strides."""
    return [
        api.call(t, torch.clone, value, memory_format=torch.contiguous_format)
        if api.is_tensor(value)
        else value
        for value in values
    ]


def return_plainly(
    t: api.Tracer, body: api.Subgraph, values: list[api.Variable], op: str, single: bool = False
) -> None:
    """Make `body` return `values`. For a compiler, refuse what torch's operator gets wrong."""
    if not api.is_eager(t):
        if body.mutates:
            raise api.SideEffect(
                f"The body of a {op} writes into a tensor that it did not make.",
                'Use backend="eager", or return a new tensor.',
            )
        if body.is_random and any(api.requires_grad(t, value) for value in values):
            hint = 'Use backend="eager", or run under torch.no_grad().'
            raise api.Unsupported(
                f"A {op} draws random numbers, and torch's backward would draw others.", hint
            )
        with api.extending(t, body):
            values = fresh(t, values)
    api.set_outputs(t, body, values, single=single)
