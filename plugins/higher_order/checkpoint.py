"""Activation checkpointing. The body becomes a subgraph, which torch's own checkpoint runs twice."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils.checkpoint import checkpoint

from ...core import plugin_api as api

_SETTINGS = "use_reentrant", "preserve_rng_state", "determinism_check", "debug", "early_stop"


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    return _handler if op is checkpoint else None


def _handler(
    t: api.Tracer, function: api.Variable, /, *args: api.Variable, **kwargs: api.Variable
) -> api.Variable:
    settings = {name: api.to_python(t, kwargs.pop(name)) for name in _SETTINGS if name in kwargs}
    if "context_fn" in kwargs:
        raise api.Unsupported("checkpoint is given a `context_fn`.")
    if not api.grad_enabled(t) or api.is_standalone(t):
        return api.call(t, function, *args, **kwargs)
    reentrant = settings.get("use_reentrant") is not False
    tensors = [arg for arg in args if api.is_tensor(arg)]
    if reentrant and (
        kwargs
        or not api.is_eager(t)
        or len(tensors)
        != len([leaf for leaf in api.flatten(t, api.make_tuple(args))[0] if api.is_tensor(leaf)])
    ):
        raise api.Unsupported(
            "A reentrant checkpoint needs the eager backend, and tensors as plain positional arguments.",
            "Pass use_reentrant=False.",
        )
    body = api.speculate_subgraph(t, function, args, kwargs, name="checkpoint_body")
    like = [leaf for leaf in body.outputs if api.is_tensor(leaf) or api.is_symbolic(leaf)]
    if reentrant:
        learns = any(api.requires_grad(t, tensor) for tensor in tensors)
        like = [
            api.tensor_like(
                t, leaf, requires_grad=learns and api.tensor_info(t, leaf).dtype.is_floating_point
            )
            if api.is_tensor(leaf)
            else leaf
            for leaf in like
        ]
    if body.mutates and not api.is_eager(t):
        raise api.SideEffect(
            "A checkpointed block writes into a tensor, which would not happen twice once compiled.",
            'Use backend="eager".',
        )
    run = functools.partial(_run, settings, len(body.operands))
    results = iter(
        api.call_higher_order(
            t, tag_activation_checkpoint, [body, *body.operands, *body.captured], like, run=run
        )
    )
    return api.unflatten(
        t,
        body,
        [next(results) if api.is_tensor(leaf) or api.is_symbolic(leaf) else leaf for leaf in body.outputs],
    )


def _run(settings: dict[str, Any], count: int, body: Callable[..., Any], *inputs: Any) -> Any:
    return checkpoint(lambda *operands: body(*operands, *inputs[count:]), *inputs[:count], **settings)
