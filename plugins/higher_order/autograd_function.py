"""Models `autograd.Function.apply`. `forward` becomes a subgraph, and the real `backward` gives gradients."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Function

from ... import pytree
from ...core import _torch
from ...core import plugin_api as api
from . import late_backward, transformed_function
from .autograd_function_parts import (
    Context,
    Rules,
    UnknownNeeds,
    backward_of,
    fill,
    has_setup,
    laid_out,
    result_like,
    run_backward,
)
from .nesting import transforms

# `Function.apply` is written in Python up to torch 2.13, and in C after.
APPLY = getattr(vars(Function)["apply"], "__func__", vars(Function)["apply"])
_calling = threading.local()


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    return _handler if op is APPLY else None


def _bound(cls: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    if not has_setup(cls):
        if kwargs:
            raise TypeError("apply() takes no keyword arguments")
        return args
    bound = inspect.signature(cls.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args


def _forward(cls: Any, needs: Any, args: tuple[Any, ...]) -> Any:
    ctx = Context(needs)
    with torch.no_grad():
        if not has_setup(cls):
            result = cls.forward(ctx, *args)
        else:
            cls.setup_context(ctx, args, result := cls.forward(*args))
    return result, ctx._marks, vars(ctx)


def _without_gradients(cls: Any, needs: Any, args: tuple[Any, ...], bar: Any) -> Any:
    result, marks, _ = _forward(cls, needs, args)

    def is_marked(value: Any, mark: str) -> bool:
        return any(value is marked for marked in marks.get(mark, ()))

    def detached(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if is_marked(value, "mark_dirty"):
            return value if bar is None else value.copy_(bar(value.clone(), *args))
        if bar is not None:
            value = value.detach() if is_marked(value, "mark_non_differentiable") else bar(value, *args)
        return value.detach() if value.requires_grad or any(value is arg for arg in args) else value

    return tuple(map(detached, result)) if isinstance(result, tuple) else detached(result)


def _barred(t: api.Tracer, result: api.Variable, *operands: api.Variable) -> api.Variable:
    return api.bar_backward(t, result, operands)


def _forward_alone(t: api.Tracer, cls: api.Variable, needs: Any, args: api.Variable) -> api.Variable:
    is_exported = api.is_standalone(t) and api.known_truth(t, api.call(t, torch.compiler.is_exporting))
    bar = api.as_callable(t, _barred) if is_exported else None
    return api.call(t, _without_gradients, cls, needs, args, bar)


def _require_transformable(cls: Any, is_mapped: bool) -> None:
    if not has_setup(cls):
        api.refuse("An autograd.Function with no `setup_context` is called under a transform.")
    if is_mapped and (not cls.generate_vmap_rule or cls.vmap is not Function.vmap):
        api.refuse("An autograd.Function is called under vmap, and does not generate its rule.")


def _handler(
    t: api.Tracer, cls: api.Variable, /, *given: api.Variable, **kwargs: api.Variable
) -> api.Variable:
    bound = api.call(t, _bound, cls, *given, **kwargs)
    args = api.unpack(t, bound)
    needs = tuple(api.requires_grad(t, arg) for arg in args)
    needs_grad = api.grad_enabled(t) and any(needs)
    is_path_dependent = [need and api.tensor_info(t, arg).path_dependent for need, arg in zip(needs, args)]
    told = api.call(t, UnknownNeeds) if any(is_path_dependent) else needs
    is_dual = api.known_truth(t, api.call(t, _torch.has_dual_level))
    if around := transforms.get():
        api.call(t, _require_transformable, cls, bool(around & {"vmap", "attention"}))
        if is_dual or (needs_grad and "attention" in around):
            raise api.Unsupported(
                "An autograd.Function is called in a transform inside a dual level, or in attention."
            )
        if needs_grad or around & {"reverse", "forward"}:
            return transformed_function.call(t, cls, args, needs_grad)
    if is_dual:
        reason = "A compiler cannot take an autograd.Function under forward-mode differentiation."
        api.eager_only(t, api.Unsupported(reason, "Use `treetrace.trace`."))
    elif not needs_grad:
        return _forward_alone(t, cls, told, bound)
    if api.is_standalone(t):
        api.without_backward(t, api.to_python(t, cls).__name__)
        return _forward_alone(t, cls, told, bound)

    forward = api.speculate_closure(
        t, api.as_callable(t, lambda t: api.call(t, _forward, cls, told, bound)), name="forward_graph"
    )
    leaves, layout = laid_out(t, forward)
    returned = layout[0] if isinstance(layout[0], tuple) else (layout[0],)
    if not all(isinstance(index, int) for index in returned):
        raise api.Unsupported("An autograd.Function returns nested containers.")
    if any(issubclass(leaves[i].cls, torch.Tensor) and not api.is_tensor(leaves[i]) for i in returned):
        raise api.Unsupported("An autograd.Function returns a tensor subclass.")
    inert = layout[1].get("mark_non_differentiable", ())
    path_dependent = (any(is_path_dependent) and is_path_dependent == list(needs)) or None
    like = [
        result_like(t, leaves[index], needs_grad and index not in inert, path_dependent=path_dependent)
        for index in returned
    ]
    plan = _Plan(api.to_python(t, cls), layout, len(args), len(forward.captured))
    graphs = [forward, *[arg if api.is_tensor(arg) else None for arg in args], *forward.captured]
    kept = [api.tensor_like(t, leaf) if api.is_tensor(leaf) else leaf for leaf in leaves]
    rules = Rules(cls, needs, layout[1], layout[2], kept)
    if is_dual:
        rules.require_quiet(t, args=args)

    def with_backward(t: api.Tracer, *given: Any) -> list[api.Variable]:
        """Emit the node for a compiler, with a traced `backward` that shows the gradients' metadata."""
        backward = rules.backward(t, like)
        if any(need and not api.is_tensor(gradient) for need, gradient in zip(needs, backward.outputs)):
            reason = (
                "A Function gives None for a tensor that requires grad, and a compiler may make zeros of it."
            )
            raise api.Unsupported(reason, "Detach that tensor, or use `treetrace.trace`.")
        plan.late = functools.partial(run_backward, api.to_python(t, cls), needs)
        return api.call_higher_order(t, _applier(plan), [*given, backward, *backward.captured], like)

    def before_backward(t: api.Tracer, has_changes: bool) -> None:
        """Refuse a backward pass in this call if the Function's `backward` mutates or may see stale state.

        Such a pass runs the real `backward` before the call's changes to Python's state are replayed.
        """
        if is_dual:
            raise api.Unsupported("A backward pass goes through an autograd.Function in a dual level.")
        backward = rules.backward(t, like)
        if has_changes or backward.mutates:
            raise api.Unsupported(
                "A Function's backward writes a tensor, or might read what the call has changed."
            )
        if any(map(api.is_tensor, backward.captured)):  # A compiler makes its writes to inputs at the end.
            reason = (
                "A Function's backward reads a tensor that it is not given, in a pass of a compiled graph."
            )
            api.eager_only(t, api.Unsupported(reason, "Save it on `ctx`, or use `treetrace.trace`."))
        plan.gives = list(map(api.is_tensor, backward.outputs))

    op_rules = api.OpRules(before_backward=before_backward)
    results = api.call_higher_order(
        t, _applier(plan), graphs, like, for_compiler=with_backward, rules=op_rules
    )
    dirty = layout[1].get("mark_dirty", ())
    results = [
        api.written_in_place(t, leaves[index], result)
        if index in dirty
        else result
        if api.is_tensor(result)
        else leaves[index]
        for index, result in zip(returned, results)
    ]
    return api.make_tuple(results) if isinstance(layout[0], tuple) else results[0]


_TENSOR = object()


def _fixed(leaf: Any) -> Any:
    return leaf.node.pytype(leaf) if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool) else leaf


def _run_late(backward: Callable[..., Any], leaves: list[Any], structure: Any, *tensors: torch.Tensor) -> Any:
    rest = iter(tensors)
    filled = [next(rest) if leaf is _TENSOR else leaf for leaf in leaves]
    return backward(*structure.unflatten(filled[: structure.num_leaves]), filled[structure.num_leaves :])


class _Plan:
    """Builds the `autograd.Function` that runs a forward subgraph.

    `layout` says which of the subgraph's outputs are results, and which go on `ctx`.
    """

    def __init__(self, cls: Any, layout: Any, argument_count: int, captured_count: int) -> None:
        self.layout, self.argument_count, self.captured_count = layout, argument_count, captured_count

        self.late: Any = None  # The real backward, for a compiled one to call.
        self.gives: list[bool] = []  # Which gradients are not None, for a pass on fake tensors.

        def forward(ctx: Any, *args: Any) -> Any:
            run, ctx._traced_backward = _calling.graphs
            del _calling.graphs
            leaves = run()
            is_rehearsed = ctx._traced_backward is None and _torch.FakeTensor in map(type, args)
            ctx._rehearsed_with = args if is_rehearsed else None
            result, marks, stored = pytree.tree_map(leaves.__getitem__, layout)
            if ctx._traced_backward is not None:
                kept, structure = pytree.tree_flatten((marks, stored))
                ctx._kept = [_TENSOR if isinstance(leaf, torch.Tensor) else leaf for leaf in kept], structure
                ctx.save_for_backward(
                    *[leaf for leaf in pytree.tree_leaves((marks, stored)) if isinstance(leaf, torch.Tensor)]
                )
                marks.pop("save_for_backward", None)
            fill(ctx, marks, stored)
            ctx._rehearsed_result = (
                pytree.tree_map_only(torch.Tensor, torch.zeros_like, result) if is_rehearsed else None
            )
            return result

        def backward(ctx: Any, *gradients: Any) -> Any:
            if ctx._rehearsed_with is not None:
                given = zip(ctx._rehearsed_with, self.gives, ctx.needs_input_grad)
                return tuple(
                    torch.zeros_like(arg) if gives and needs else None for arg, gives, needs in given
                )
            if ctx._traced_backward is None:
                return backward_of(cls)(ctx, *gradients)
            tensors = [*ctx.saved_tensors, *[gradient for gradient in gradients if gradient is not None]]
            traced = ctx._traced_backward(*tensors)
            kept, structure = ctx._kept
            leaves = [*map(_fixed, kept), *[None if gradient is None else _TENSOR for gradient in gradients]]
            return late_backward.call(
                functools.partial(_run_late, self.late, leaves, structure), tensors, traced
            )

        def jvp(ctx: Any, *tangents: Any) -> Any:
            if ctx._rehearsed_with is None or cls.jvp is Function.jvp:
                return cls.jvp(ctx, *tangents)
            return pytree.tree_map(_some_tangent, ctx._rehearsed_result)

        members = {member.__name__: staticmethod(member) for member in (forward, backward, jvp)}
        self.function: Any = type(cls.__name__, (Function,), members)


def _some_tangent(zeros: Any) -> Any:
    is_inexact = isinstance(zeros, torch.Tensor) and (zeros.is_floating_point() or zeros.is_complex())
    return zeros.requires_grad_(torch.is_grad_enabled()) if is_inexact else None


def _applier(plan: _Plan) -> Callable[..., Any]:
    def autograd_function(forward: Callable[..., Any], *rest: Any) -> Any:
        args, rest = rest[: plan.argument_count], rest[plan.argument_count :]
        captured, backward = rest[: plan.captured_count], rest[plan.captured_count :]
        # Extra arguments would shift `needs_input_grad`, so the graphs reach `forward` in a thread-local.
        _calling.graphs = (
            lambda: forward(*captured),
            (lambda *inputs: backward[0](*inputs, *backward[1:])) if backward else None,
        )
        result = plan.function.apply(*args)
        return result if isinstance(result, tuple) else (result,)

    return autograd_function
