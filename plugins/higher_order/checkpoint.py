"""Activation checkpointing. The body becomes a subgraph, which torch's own checkpoint runs twice."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ...core import _torch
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
        settings["context_fn"] = _selective_policy(t, kwargs.pop("context_fn"))
    if not api.grad_enabled(t) or api.is_standalone(t):
        return api.call(t, function, *args, **kwargs)
    reentrant = settings.get("use_reentrant") is not False
    # Only a reentrant checkpoint tells its arguments from what it closes over: it detaches them.
    tensors = [arg for arg in args if api.is_tensor(arg)] if reentrant else []
    if reentrant:
        reason = "A reentrant checkpoint needs the eager backend, and distinct positional arguments."
        refusal = api.Unsupported(reason, "Pass use_reentrant=False.")
        if kwargs or len(set(tensors)) != len(tensors):
            raise refusal
        api.eager_only(t, refusal)

    def block(t: api.Tracer, /, *operands: api.Variable) -> api.Variable:
        inner = dict(zip(tensors, operands))
        return api.call(t, function, *[inner.get(arg, arg) for arg in args], **kwargs)

    body = api.speculate_closure(t, api.as_callable(t, block), tensors, name="checkpoint_body")
    if body.mutates:
        reason = "A checkpointed block writes into a tensor, which would not happen twice once compiled."
        api.eager_only(t, api.SideEffect(reason, "Use `treetrace.trace`."))
    computed = [
        leaf
        for leaf in dict.fromkeys(body.outputs)
        if api.is_symbolic(leaf) or (api.is_tensor(leaf) and (reentrant or not api.is_outer(body, leaf)))
    ]
    api.set_outputs(t, body, computed)
    if reentrant and any(api.is_tensor(leaf) for leaf in body.outputs) and _is_nested(t, body):
        hint = "Pass use_reentrant=False."
        raise api.Unsupported("A reentrant checkpoint drops the gradients of tensors in containers.", hint)
    like = [_reentrant_result(t, leaf, tensors) for leaf in computed] if reentrant else computed
    # torch checks that its arguments are not written before the backward, but not what the block closes over.
    run = functools.partial(_run, settings, [*range(len(tensors))] if reentrant else body.places_of(args))
    op = (
        _with_policy(settings["context_fn"]) if "context_fn" in settings else _torch.tag_activation_checkpoint
    )
    results = api.call_higher_order(
        t, op, [body, *tensors, *body.captured], like, run=run, rules=api.OpRules(only_runs_its_body=True)
    )
    outer = dict(zip(computed, results))
    return api.unflatten(t, body, [outer.get(leaf, leaf) for leaf in body.outputs])


def _selective_parts(context_fn: Any) -> Any:
    if (
        not isinstance(context_fn, functools.partial)
        or context_fn.func is not create_selective_checkpoint_contexts
    ):
        api.refuse("checkpoint is given a `context_fn` that is no partial of the selective one.")
    return context_fn.args, context_fn.keywords


def _selective_policy(t: api.Tracer, context_fn: api.Variable) -> Callable[[], Any]:
    """Rebuild the `context_fn` of a selective checkpoint as a real callable.

    It only decides which activations are saved, so it may run in the graph.
    """
    args, kwargs = api.to_python(t, api.call(t, _selective_parts, context_fn))
    return functools.partial(create_selective_checkpoint_contexts, *args, **kwargs)


def _with_policy(context_fn: Callable[[], Any]) -> Callable[..., Any]:
    def selective_checkpoint(body: Any, *inputs: Any) -> Any:
        body.meta["_checkpoint_context_fn"] = context_fn  # Where torch's operator looks for it.
        return _torch.tag_activation_checkpoint(body, *inputs, use_reentrant=False)

    return selective_checkpoint


def _is_nested(t: api.Tracer, body: api.Subgraph) -> bool:
    result = api.unflatten(t, body, body.outputs)
    return (api.unpack(t, result) if result.cls is tuple else [result]) != body.outputs


def _reentrant_result(t: api.Tracer, leaf: api.Variable, tensors: list[api.Variable]) -> api.Variable:
    if not api.is_tensor(leaf):
        return leaf
    needs_grad, dtype = (
        any(api.requires_grad(t, tensor) for tensor in tensors),
        api.tensor_info(t, leaf).dtype,
    )
    return api.tensor_like(
        t, leaf, requires_grad=needs_grad and (dtype.is_floating_point or dtype.is_complex)
    )


def _run(settings: dict[str, Any], given: list[int], body: Callable[..., Any], *inputs: Any) -> Any:
    closed_over = tuple(None if place in given else value for place, value in enumerate(inputs))
    if settings.get("use_reentrant") is False:
        body = api.repeatable(body)

    def block(*operands: Any) -> Any:
        by_place = dict(zip(given, operands))
        return body(*[by_place.get(place, value) for place, value in enumerate(closed_over)])

    return checkpoint(block, *[inputs[x] for x in given], *_witnesses(settings, closed_over), **settings)


def _witnesses(settings: dict[str, Any], closed_over: tuple[Any, ...]) -> list[torch.Tensor]:
    """An empty tensor on each non-CPU device that the block closes over, as extra arguments of `checkpoint`.

    torch saves the RNG state only of the devices that its tensor arguments are on.
    """
    if settings.get("use_reentrant") is not False:  # It has been given the program's own arguments.
        return []
    devices = dict.fromkeys(value.device for value in closed_over if isinstance(value, torch.Tensor))
    return [torch.empty(0, device=device) for device in devices if device.type != "cpu"]
