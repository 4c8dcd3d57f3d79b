"""`torch.autograd.Function`. Its forward becomes a subgraph, and its own backward gives the gradients."""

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
from . import late_backward
from .batching import batching

# It is written in Python up to torch 2.13, and in C after.
APPLY = getattr(vars(Function)["apply"], "__func__", vars(Function)["apply"])
_calling = threading.local()


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    return _handler if op is APPLY else None


class Context:
    """Stands in for `ctx` while tracing. What is put on it is put on the real one when the graph runs."""

    __slots__ = ("__dict__", "_marks", "needs_input_grad", "saved_tensors")
    saved_tensors: tuple[Any, ...]

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._marks: dict[str, Any] = {}

    def save_for_backward(self, *tensors: Any) -> None:
        self._marks["save_for_backward"] = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        self._marks["mark_dirty"] = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._marks["mark_non_differentiable"] = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._marks["set_materialize_grads"] = (value,)

    def save_for_forward(self, *tensors: Any) -> None:
        self._marks["save_for_forward"] = tensors


def _bound(cls: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    if cls.setup_context is Function.setup_context:
        if kwargs:
            raise TypeError("apply() takes no keyword arguments")
        return args
    bound = inspect.signature(cls.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args


def _forward(cls: Any, needs: tuple[bool, ...], args: tuple[Any, ...]) -> Any:
    ctx = Context(needs)
    with torch.no_grad():
        if cls.setup_context is Function.setup_context:
            result = cls.forward(ctx, *args)
        else:
            cls.setup_context(ctx, args, result := cls.forward(*args))
    return result, ctx._marks, vars(ctx)


def _without_gradients(cls: Any, needs: tuple[bool, ...], args: tuple[Any, ...]) -> Any:
    result, marks, _ = _forward(cls, needs, args)

    def detached(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or any(
            value is dirty for dirty in marks.get("mark_dirty", ())
        ):
            return value
        return value.detach() if value.requires_grad or any(value is arg for arg in args) else value

    return tuple(map(detached, result)) if isinstance(result, tuple) else detached(result)


def _backward(cls: Any, needs: tuple[bool, ...], marks: Any, stored: Any, gradients: Any) -> Any:
    ctx = Context(needs)
    ctx.saved_tensors = marks.get("save_for_backward", ())
    vars(ctx).update(stored)
    with torch.no_grad():
        result = cls.backward(ctx, *gradients)
    return result if isinstance(result, tuple) else (result,)


def _handler(
    t: api.Tracer, cls: api.Variable, /, *given: api.Variable, **kwargs: api.Variable
) -> api.Variable:
    bound = api.call(t, _bound, cls, *given, **kwargs)
    args = api.unpack(t, bound)
    needs = tuple(api.requires_grad(t, arg) for arg in args)
    learns = api.grad_enabled(t) and any(needs)
    if batching.get() and (learns or not api.known_truth(t, api.get_attribute(t, cls, "generate_vmap_rule"))):
        raise api.Unsupported("An autograd.Function is called under vmap.")
    if api.known_truth(t, api.call(t, _torch.has_dual_level)):
        raise api.Unsupported("An autograd.Function is called under forward-mode differentiation.")
    if not learns:
        return api.call(t, _without_gradients, cls, needs, bound)
    if api.is_standalone(t):
        api.without_backward(t, api.to_python(t, cls).__name__)
        return api.call(t, _without_gradients, cls, needs, bound)

    forward = api.speculate_closure(
        t, api.as_callable(t, lambda t: api.call(t, _forward, cls, needs, bound)), name="forward_graph"
    )
    leaves = list(dict.fromkeys(forward.outputs))
    # What `forward` puts on `ctx` must be the very object, since `backward` may change it or see it changed.
    shared = [api.is_outer(forward, leaf) and issubclass(leaf.cls, list | dict | set) for leaf in leaves]
    api.set_outputs(
        t, forward, [api.by_reference(t, leaf) if outer else leaf for leaf, outer in zip(leaves, shared)]
    )
    layout = api.to_python(
        t, api.unflatten(t, forward, [api.from_python(t, leaves.index(leaf)) for leaf in forward.outputs])
    )
    returned = layout[0] if isinstance(layout[0], tuple) else (layout[0],)
    if not all(isinstance(index, int) for index in returned):
        raise api.Unsupported("An autograd.Function returns nested containers.")
    if any(issubclass(leaves[i].cls, torch.Tensor) and not api.is_tensor(leaves[i]) for i in returned):
        raise api.Unsupported("An autograd.Function returns a tensor subclass.")
    inert = layout[1].get("mark_non_differentiable", ())
    like = [_result_like(t, leaves[index], index not in inert) for index in returned]
    plan = _Plan(api.to_python(t, cls), layout, len(args), len(forward.captured))
    graphs = [forward, *[arg if api.is_tensor(arg) else None for arg in args], *forward.captured]
    kept = [api.tensor_like(t, leaf) if api.is_tensor(leaf) else leaf for leaf in leaves]

    def with_backward(t: api.Tracer, *given: Any) -> list[api.Variable]:
        """A compiler traces the backward once, ahead of its time."""
        backward: list[Any] = []
        if api.reads_state(t, lambda: backward.extend(_trace_backward(t, plan, cls, needs, kept, like))):
            plan.late = functools.partial(_backward, api.to_python(t, cls), needs)
        return api.call_higher_order(t, _applier(plan), [*given, *backward], like)

    def before_backward(t: api.Tracer, has_changes: bool) -> None:
        """A pass in this call runs the real backward, before any of the call's changes to Python's state."""
        backward: list[Any] = []
        reads = api.reads_state(t, lambda: backward.extend(_trace_backward(t, plan, cls, needs, kept, like)))
        if (reads and has_changes) or backward[0].mutates:
            raise api.Unsupported("A Function's backward writes a tensor, or reads what the call may change.")
        plan.gives = list(map(api.is_tensor, backward[0].outputs))

    op: Any = _applier(plan)
    op.before_backward = before_backward
    results = api.call_higher_order(t, op, graphs, like, for_compiler=with_backward)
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


def _result_like(t: api.Tracer, leaf: api.Variable, differentiable: bool) -> api.Variable:
    if not api.is_tensor(leaf):
        return leaf
    dtype = api.tensor_info(t, leaf).dtype
    return api.tensor_like(
        t, leaf, requires_grad=differentiable and (dtype.is_floating_point or dtype.is_complex)
    )


def _as_stored(t: api.Tracer, leaf: api.Variable) -> api.Variable:
    """What `forward` has put on `ctx` no longer depends on where it came from."""
    if api.is_tensor(leaf):
        return api.tensor_like(t, leaf)
    is_plain = leaf.cls in (int, float, str) and not api.is_symbolic(leaf)
    return api.from_python(t, api.to_python(t, leaf)) if is_plain else leaf


def _trace_backward(
    t: api.Tracer,
    plan: _Plan,
    cls: api.Variable,
    needs: tuple[bool, ...],
    leaves: list[api.Variable],
    like: list[api.Variable],
) -> list[Any]:
    if plan.layout[1].keys() - {"save_for_backward", "mark_non_differentiable"}:
        raise api.Unsupported(
            "An autograd.Function marks tensors dirty or leaves gradients unmaterialised.",
            'Use backend="eager".',
        )
    state, structure = api.flatten(t, api.from_python(t, plan.layout[1:]))
    kept = [leaves[api.to_python(t, index)] for index in state]
    marks, stored = api.unpack(t, api.unflatten(t, structure, [_as_stored(t, leaf) for leaf in kept]))
    gradients = [
        api.tensor_like(t, leaf, requires_grad=False, vague=True)
        if api.is_tensor(leaf)
        else api.from_python(t, None)
        for leaf in like
    ]
    backward = api.speculate_subgraph(
        t,
        api.as_callable(t, lambda t, *rest: api.call(t, _backward, cls, needs, *rest)),
        [marks, stored, api.make_tuple(gradients)],
        name="backward_graph",
    )
    api.set_outputs(t, backward, backward.outputs)
    return [backward, *backward.captured]


_TENSOR = object()


def _fixed(leaf: Any) -> Any:
    return leaf.node.pytype(leaf) if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool) else leaf


def _run_late(backward: Callable[..., Any], leaves: list[Any], structure: Any, *tensors: torch.Tensor) -> Any:
    rest = iter(tensors)
    filled = [next(rest) if leaf is _TENSOR else leaf for leaf in leaves]
    return backward(*structure.unflatten(filled[: structure.num_leaves]), filled[structure.num_leaves :])


class _Plan:
    """How the outputs of a forward subgraph map to results and to `ctx`, and the Function that runs it."""

    def __init__(self, cls: Any, layout: Any, argument_count: int, captured_count: int) -> None:
        self.layout, self.argument_count, self.captured_count = layout, argument_count, captured_count

        self.late: Callable[..., Any] | None = None  # The real backward, if a compiled one must call it.
        self.gives: list[bool] = []  # Which gradients are not None, for a pass that is only rehearsed.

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
            for method, values in marks.items():
                getattr(ctx, method)(*values)
            vars(ctx).update(stored)
            return result

        def backward(ctx: Any, *gradients: Any) -> Any:
            if ctx._rehearsed_with is not None:
                given = zip(ctx._rehearsed_with, self.gives, ctx.needs_input_grad)
                return tuple(
                    torch.zeros_like(arg) if gives and needs else None for arg, gives, needs in given
                )
            if ctx._traced_backward is None:
                return cls.backward(ctx, *gradients)
            tensors = [*ctx.saved_tensors, *[gradient for gradient in gradients if gradient is not None]]
            traced = ctx._traced_backward(*tensors)
            if self.late is None:
                return traced
            kept, structure = ctx._kept
            leaves = [*map(_fixed, kept), *[None if gradient is None else _TENSOR for gradient in gradients]]
            return late_backward.call(
                functools.partial(_run_late, self.late, leaves, structure), tensors, traced
            )

        self.function: Any = type(
            cls.__name__, (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        )


def _applier(plan: _Plan) -> Callable[..., Any]:
    def autograd_function(forward: Callable[..., Any], *rest: Any) -> Any:
        args, rest = rest[: plan.argument_count], rest[plan.argument_count :]
        captured, backward = rest[: plan.captured_count], rest[plan.captured_count :]
        # Extra arguments would shift `needs_input_grad`, so the graphs reach `forward` by the side.
        _calling.graphs = (
            lambda: forward(*captured),
            (lambda *inputs: backward[0](*inputs, *backward[1:])) if backward else None,
        )
        result = plan.function.apply(*args)
        return result if isinstance(result, tuple) else (result,)

    return autograd_function
