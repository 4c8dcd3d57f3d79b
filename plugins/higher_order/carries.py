"""What the looping ops share: describing carries, rows and stacks, and results that torch's operators accept."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ...core import plugin_api as api


def settle(
    t: api.Tracer,
    trace_round: Callable[[list[api.Variable]], api.Subgraph],
    start: list[api.Variable],
    what: str,
) -> tuple[api.Subgraph, list[api.Variable]]:
    """Trace a round until its first outputs are like its inputs. Gives the round, and what the carries are like."""
    like = list(start)
    while True:
        body, settled = trace_round(like), True
        for index, (before, after) in enumerate(zip(like, body.outputs)):
            api.require_joinable(
                t, before, after, what, lambda index=index, body=body: api.output_path(t, body, index)
            )  # type: ignore[misc]
            if not api.is_tensor(before):
                continue
            old, new = api.tensor_info(t, before), api.tensor_info(t, after)
            if not all(old.same_size(new, axis, guard=True) for axis in range(len(old.shape))):
                raise api.BranchMismatch(
                    f"{what} give `{api.output_path(t, body, index)}` the shapes {old} and {new}.",
                    "Keep its shape fixed, by padding.",
                )
            if not (old.vague or old.same_layout(new)) or (new.requires_grad and not old.requires_grad):
                like[index], settled = (
                    api.tensor_like(
                        t, before, requires_grad=old.requires_grad or new.requires_grad, vague=True
                    ),
                    False,
                )
        if settled:
            return body, [
                api.tensor_like(t, value, may_be=(first,)) if api.is_tensor(value) else value
                for value, first in zip(like, start)
            ]


def row_like(t: api.Tracer, tensor: api.Variable, axis: int = 0) -> api.Variable:
    """Describe one slice of `tensor`."""
    info = api.tensor_info(t, tensor)
    return api.tensor_like(
        t,
        tensor,
        info.shape[:axis] + info.shape[axis + 1 :],
        vague=axis > 0 or not info.is_contiguous,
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
    """Make `body` return `values`. Unless the eager backend runs it, refuse what torch's operator gets wrong."""
    if not api.is_eager(t):
        if body.mutates:
            raise api.SideEffect(
                f"The body of a {op} writes into a tensor that it did not make, which only the eager backend can run."
            )
        if body.is_random and any(api.requires_grad(t, value) for value in values):
            hint = 'Use backend="eager", or run under torch.no_grad().'
            raise api.Unsupported(
                f"The body of a {op} draws random numbers, and torch's backward would draw others.", hint
            )
        with api.extending(t, body):
            values = fresh(t, values)
    api.set_outputs(t, body, values, single=single)
