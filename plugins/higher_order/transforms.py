"""Models of `torch.func.grad`, `jvp` and `vjp`. torch's own transform runs over the body's subgraph.

`jacrev`, `jacfwd` and `hessian` need no model: torch writes them in Python on top of these and `vmap`.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch

from ... import pytree
from ...core import _torch
from ...core import plugin_api as api
from .nesting import Transform, under
from .transformed_function import runs_rules


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    handlers: dict[str, api.Model] = {
        "grad_and_value_impl": _grad_handler,
        "_jvp_with_argnums": _jvp_handler,
        "_vjp_with_argnums": _vjp_handler,
    }
    return next(
        (model for name, model in handlers.items() if op is getattr(_torch.eager_transforms, name)), None
    )


def _are_floats(tensors: list[Any]) -> bool:
    return bool(tensors) and all(isinstance(x, torch.Tensor) and x.is_floating_point() for x in tensors)


def _chosen(args: tuple[Any, ...], argnums: Any) -> Any:
    places = argnums if isinstance(argnums, tuple) else (argnums,)
    are_places = all(type(place) is int and 0 <= place < len(args) for place in places)
    if not are_places or len({*places}) < len(places):
        api.refuse("A transform is given unusual `argnums`.")
    chosen = tuple(args[place] for place in places)
    if not _are_floats(pytree.tree_leaves(chosen)):
        api.refuse("A transform is asked for the derivative by something other than real tensors.")
    return chosen


def _with_chosen(args: tuple[Any, ...], argnums: Any, chosen: Any) -> list[Any]:
    given = dict(zip(argnums if isinstance(argnums, tuple) else (argnums,), chosen))
    return [given.get(place, arg) for place, arg in enumerate(args)]


def _pair(result: Any, has_aux: bool) -> Any:
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        api.refuse("The function given to a transform gives no pair.")
    return result if has_aux else (result, ())


def _scalar_and_aux(func: Any, args: Any, kwargs: Any, argnums: Any, has_aux: bool, chosen: Any) -> Any:
    with torch.enable_grad():
        value, aux = _pair(func(*_with_chosen(args, argnums, chosen), **kwargs), has_aux)
    if not isinstance(value, torch.Tensor) or value.dim():
        api.refuse("The function given to `grad` gives no scalar tensor.")
    return value, aux


def _speculate(
    t: api.Tracer, body: Callable[..., api.Variable], tree: api.Variable, name: str, way: Transform
) -> Any:
    """Trace `body` into a subgraph on the leaves of `tree`. Returns it, the leaves and their structure.

    At run time the body gets torch's wrappers of the leaves, so their `requires_grad` is path-dependent.
    """
    leaves, structure = api.flatten(t, tree)
    operands = [api.tensor_like(t, leaf, requires_grad=True, path_dependent=True) for leaf in leaves]
    model = api.as_callable(t, lambda t, *inner: body(api.unflatten(t, structure, inner)))
    with under(way):
        subgraph = api.speculate_subgraph(t, model, operands, name=name)
    if subgraph.mutates or not all(map(api.is_tensor, subgraph.outputs)):
        raise api.Unsupported("The function given to a transform writes an outer tensor, or gives no tensor.")
    if any(api.is_outer(subgraph, output) for output in subgraph.outputs):
        raise api.Unsupported("The function given to a transform passes on an outer tensor.")
    return subgraph, leaves, structure


def _results_like(
    t: api.Tracer, body: api.Subgraph, values: list[api.Variable], given: list[api.Variable]
) -> list[api.Variable]:
    needs_grad = api.grad_enabled(t) and any(
        api.requires_grad(t, value) for value in (*given, *body.captured)
    )
    return [
        api.tensor_like(
            t,
            value,
            requires_grad=needs_grad and api.tensor_info(t, value).dtype.is_floating_point,
            path_dependent=True,
            may_be=given if value in body.outputs and not api.is_fresh(body, value) else (),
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
        "reverse",
    )
    like = _results_like(t, body, [*leaves, *body.outputs], leaves)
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
    if structure != other or not _are_floats(first + second):
        api.refuse("`jvp` or a `vjp` is given directions that are not like its real tensors.")
    if any(primal.shape != tangent.shape for primal, tangent in zip(first, second)):
        api.refuse("`jvp` or a `vjp` is given a direction that does not fit its tensor.")
    return second


def _varied(primals: Any, argnums: Any) -> Any:
    if type(primals) is not tuple:
        api.refuse("The primals of `jvp` are no tuple.")
    return _chosen(primals, tuple(range(len(primals))) if argnums is None else argnums)


def _outputs_and_aux(func: Any, primals: Any, argnums: Any, has_aux: bool, varied: Any) -> Any:
    result = func(*(varied if argnums is None else _with_chosen(primals, argnums, varied)))
    outputs, aux = _pair(result, has_aux)
    if not _are_floats(pytree.tree_leaves(outputs)):
        api.refuse("The function given to `jvp` or `vjp` gives something other than real tensors.")
    return outputs, aux


def _count_outputs(t: api.Tracer, body: api.Subgraph) -> int:
    """The number of outputs before the auxiliary ones."""
    return len(api.flatten(t, api.unpack(t, api.unflatten(t, body, body.outputs))[0])[0])


def _jvp_handler(
    t: api.Tracer,
    func: api.Variable,
    primals: api.Variable,
    tangents: api.Variable,
    argnums: api.Variable,
    *,
    has_aux: api.Variable,
    strict: api.Variable | None = None,
) -> api.Variable:
    varied = api.call(t, _varied, primals, argnums)
    directions = api.unpack(t, api.call(t, _tangents, varied, tangents))
    body, leaves, _ = _speculate(
        t,
        lambda inner: api.call(t, _outputs_and_aux, func, primals, argnums, has_aux, inner),
        varied,
        "jvp_body",
        "forward",
    )
    count, given = _count_outputs(t, body), [*leaves, *directions]
    like = _results_like(t, body, [*body.outputs, *body.outputs[:count]], given)
    is_strict = strict is not None and bool(api.known_truth(t, strict))
    args = [body, tuple(leaves), tuple(directions), body.captured, count, is_strict]
    results, total = api.call_higher_order(t, jvp, args, like), len(body.outputs)
    values, aux = api.unpack(t, api.unflatten(t, body, results[:total]))
    slopes = api.unflatten(t, api.flatten(t, values)[1], results[total:])
    return api.make_tuple([values, slopes, aux][: 2 + bool(api.known_truth(t, has_aux))])


def _split(body: Callable[..., Any], captured: Any, count: int) -> Callable[..., Any]:
    def outputs_and_aux(*inner: Any) -> Any:
        results = tuple(body(*inner, *captured))
        return results[:count], results[count:]

    return outputs_and_aux


def jvp(
    body: Callable[..., Any], primals: Any, tangents: Any, captured: Any, count: int, strict: bool
) -> tuple[Any, ...]:
    function = _split(body, captured, count)
    values, slopes, aux = torch.func.jvp(function, primals, tangents, strict=strict, has_aux=True)  # type: ignore[misc]
    return *values, *aux, *slopes


def _with_gradients(*args: Any) -> Any:
    with torch.enable_grad():
        return _outputs_and_aux(*args)


def _vjp_handler(
    t: api.Tracer,
    func: api.Variable,
    /,
    *args: api.Variable,
    has_aux: api.Variable,
    argnums: api.Variable | None = None,
) -> api.Variable:
    primals, places = api.make_tuple(args), argnums or api.from_python(t, None)
    body, leaves, structure = _speculate(
        t,
        lambda inner: api.call(t, _with_gradients, func, primals, places, has_aux, inner),
        api.call(t, _varied, primals, places),
        "vjp_body",
        "reverse",
    )
    like = _results_like(t, body, body.outputs, leaves)
    *results, pullback = api.call_higher_order(
        t,
        vjp,
        [body, tuple(leaves), body.captured, _count_outputs(t, body)],
        [*like, api.opaque_like(types.FunctionType)],
    )
    values, aux = api.unpack(t, api.unflatten(t, body, results))
    (outputs, shape), sources = api.flatten(t, values), (*leaves, *body.captured)
    gradient_forms = [api.tensor_like(t, leaf) for leaf in leaves]

    def pull(
        t: api.Tracer, cotangents: api.Variable, retain_graph: api.Variable, create_graph: api.Variable
    ) -> api.Variable:
        if runs_rules.get(t) and api.has_changes(t):
            raise api.Unsupported("A Function's backward might read what the call has changed since `vjp`.")
        given = api.unpack(t, api.call(t, _tangents, api.unflatten(t, shape, outputs), cotangents))
        keeps, creates = api.to_python(t, retain_graph), api.to_python(t, create_graph)
        needs_grad = api.grad_enabled(t) if creates is None else creates
        needs_grad = needs_grad and any(api.requires_grad(t, value) for value in (*sources, *given))
        like = [
            api.tensor_like(t, form, requires_grad=bool(needs_grad), path_dependent=True, may_be=given)
            for form in gradient_forms
        ]
        found = api.call_higher_order(t, pull_back, [pullback, tuple(given), keeps, creates, sources], like)
        gradients = api.unflatten(t, structure, found)
        return api.unpack(t, gradients)[0] if places.cls is int else gradients

    return api.make_tuple(
        [values, api.call(t, _as_function, api.as_callable(t, pull)), aux][
            : 2 + bool(api.known_truth(t, has_aux))
        ]
    )


def _as_function(pull: Any) -> Any:
    def wrapper(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        return pull(cotangents, retain_graph, create_graph)

    return wrapper


def vjp(body: Callable[..., Any], primals: Any, captured: Any, count: int) -> tuple[Any, ...]:
    values, pullback, aux = torch.func.vjp(_split(body, captured, count), *primals, has_aux=True)  # type: ignore[misc]
    return *values, *aux, pullback


def pull_back(pullback: Any, cotangents: Any, keeps: bool, creates: bool | None, sources: Any) -> Any:
    """Call the function that `torch.func.vjp` returned on `cotangents`, as a node of the graph.

    `sources` is unused. It only shows the passes over the graph which values the gradients depend on.
    """
    return pullback(tuple(cotangents), keeps, creates)
