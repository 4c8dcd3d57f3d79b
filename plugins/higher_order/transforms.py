"""`torch.func.grad`, `grad_and_value` and `jvp`. torch's own transform runs over the body's subgraph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ... import pytree
from ...core import _torch
from ...core import plugin_api as api
from .batching import batching


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    if op is _torch.eager_transforms.grad_and_value_impl:
        return _grad_handler
    return _jvp_handler if op is torch.func.jvp else None


def _are_floats(tensors: list[Any]) -> bool:
    return bool(tensors) and all(isinstance(x, torch.Tensor) and x.is_floating_point() for x in tensors)


def _chosen(args: tuple[Any, ...], argnums: Any) -> Any:
    places = argnums if isinstance(argnums, tuple) else (argnums,)
    if not all(type(place) is int and 0 <= place < len(args) for place in places) or len({*places}) < len(
        places
    ):
        api.refuse("`grad` is given unusual `argnums`.")
    chosen = tuple(args[place] for place in places)
    if not _are_floats(pytree.tree_leaves(chosen)):
        api.refuse("`grad` is asked for the gradient of something other than real tensors.")
    return chosen


def _scalar_and_aux(func: Any, args: Any, kwargs: Any, argnums: Any, has_aux: bool, chosen: Any) -> Any:
    given = dict(zip(argnums if isinstance(argnums, tuple) else (argnums,), chosen))
    with torch.enable_grad():
        result = func(*[given.get(place, arg) for place, arg in enumerate(args)], **kwargs)
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        api.refuse("The function given to `grad` gives no pair.")
    value, aux = result if has_aux else (result, ())
    if not isinstance(value, torch.Tensor) or value.dim():
        api.refuse("The function given to `grad` gives no scalar tensor.")
    return value, aux


def _speculate(t: api.Tracer, body: Callable[..., api.Variable], tree: api.Variable, name: str) -> Any:
    """The body on the leaves of `tree`. They are torch's wrappers, so it may not ask if they require grad."""
    leaves, structure = api.flatten(t, tree)
    operands = [api.tensor_like(t, leaf, requires_grad=True, vague=True) for leaf in leaves]
    model = api.as_callable(t, lambda t, *inner: body(api.unflatten(t, structure, inner)))
    token = batching.set(True)
    try:
        subgraph = api.speculate_subgraph(t, model, operands, name=name)
    finally:
        batching.reset(token)
    if subgraph.mutates or not all(map(api.is_tensor, subgraph.outputs)):
        raise api.Unsupported("The function given to a transform writes an outer tensor, or gives no tensor.")
    return subgraph, leaves, structure


def _results_like(
    t: api.Tracer, values: list[api.Variable], inputs: list[api.Variable]
) -> list[api.Variable]:
    learns = api.grad_enabled(t) and any(api.requires_grad(t, value) for value in inputs)
    return [
        api.tensor_like(
            t, value, requires_grad=learns and api.tensor_info(t, value).dtype.is_floating_point, vague=True
        )
        for value in values
    ]


def _grad_handler(
    t: api.Tracer, func: api.Variable, argnums: api.Variable, has_aux: api.Variable, args: Any, kwargs: Any
) -> api.Variable:
    body, leaves, structure = _speculate(
        t,
        lambda chosen: api.call(t, _scalar_and_aux, func, args, kwargs, argnums, has_aux, chosen),
        api.call(t, _chosen, args, argnums),
        "grad_body",
    )
    if any(api.is_outer(body, output) for output in body.outputs):
        raise api.Unsupported("The function given to `grad` passes on an outer tensor.")
    like = _results_like(t, [*leaves, *body.outputs], [*leaves, *body.captured])
    results = api.call_higher_order(t, grad_and_value, [body, tuple(leaves), body.captured], like)
    gradients, pair = (
        api.unflatten(t, structure, results[: len(leaves)]),
        api.unflatten(t, body, results[len(leaves) :]),
    )
    return api.make_tuple(
        [
            gradients if argnums.cls is tuple else api.unpack(t, gradients)[0],
            pair if api.known_truth(t, has_aux) else api.unpack(t, pair)[0],
        ]
    )


def grad_and_value(body: Callable[..., Any], primals: Any, captured: Any) -> tuple[Any, ...]:
    def scalar(*inner: Any) -> Any:
        value, *aux = body(*inner, *captured)
        return value, aux

    everything = tuple(range(len(primals)))
    gradients, (value, aux) = torch.func.grad_and_value(scalar, everything, has_aux=True)(*primals)
    return *gradients, value, *aux


def _tangents(primals: Any, tangents: Any) -> list[Any]:
    (first, structure), (second, other) = pytree.tree_flatten(primals), pytree.tree_flatten(tangents)
    if type(primals) is not tuple or structure != other or not _are_floats(first + second):
        api.refuse("`jvp` is given primals and tangents that are not alike tuples of real tensors.")
    if any(primal.shape != tangent.shape for primal, tangent in zip(first, second)):
        api.refuse("`jvp` is given a tangent that does not fit its primal.")
    return second


def _jvp_handler(
    t: api.Tracer, func: api.Variable, primals: api.Variable, tangents: api.Variable
) -> api.Variable:
    directions = api.unpack(t, api.call(t, _tangents, primals, tangents))
    body, leaves, _ = _speculate(
        t, lambda inner: api.call(t, func, *api.unpack(t, inner)), primals, "jvp_body"
    )
    like = _results_like(t, body.outputs * 2, [*leaves, *directions, *body.captured])
    results = api.call_higher_order(t, jvp, [body, tuple(leaves), tuple(directions), body.captured], like)
    half = len(results) // 2
    return api.make_tuple([api.unflatten(t, body, results[:half]), api.unflatten(t, body, results[half:])])


def jvp(body: Callable[..., Any], primals: Any, tangents: Any, captured: Any) -> tuple[Any, ...]:
    values, slopes = torch.func.jvp(lambda *inner: tuple(body(*inner, *captured)), primals, tangents)  # type: ignore[misc]
    return *values, *slopes
