"""Traces an `autograd.Function` that is called under a `torch.func` transform.

torch calls `forward` once and `setup_context` for each transform, each time with other wrappers of the
tensors. So they are two subgraphs, which take the tensors as operands.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Function

from ... import pytree
from ...core import plugin_api as api
from .autograd_function_parts import Context, Rules, UnknownNeeds, fill, laid_out, result_like
from .nesting import transforms

# Whether a transform of this trace really runs a Function's `backward`.
runs_rules: api.Note[Any] = api.Note(None)


def _forward(cls: Any, args: tuple[Any, ...]) -> Any:
    with torch.no_grad():
        result = cls.forward(*args)
    parts = result if type(result) is tuple else (result,)
    if not all(isinstance(part, torch.Tensor) for part in parts):
        api.refuse("An autograd.Function under a transform gives something other than tensors.")
    return result


def _setup(cls: Any, args: tuple[Any, ...], result: Any) -> Any:
    ctx = Context(UnknownNeeds())
    with torch.no_grad():
        cls.setup_context(ctx, args, result)
    return ctx._marks, vars(ctx)


def call(t: api.Tracer, cls: api.Variable, args: list[api.Variable], needs_grad: bool) -> api.Variable:
    reason = "A compiler cannot take an autograd.Function under a `torch.func` transform."
    api.eager_only(t, api.Unsupported(reason, "Use `treetrace.trace`."))
    tensors = list(dict.fromkeys(filter(api.is_tensor, args)))
    others = api.flatten(t, api.make_tuple([arg for arg in args if arg not in tensors]))[0]
    if any(issubclass(leaf.cls, torch.Tensor) for leaf in others):
        raise api.Unsupported(
            "An autograd.Function under a transform is given a subclass, or nested tensors."
        )
    # Which operands require grad differs between the levels of the transforms.
    operands = [result_like(t, tensor, True, path_dependent=True, may_be=[tensor]) for tensor in tensors]

    def with_operands(inner: tuple[api.Variable, ...]) -> api.Variable:
        return api.make_tuple([inner[tensors.index(arg)] if arg in tensors else arg for arg in args])

    def run_forward(t: api.Tracer, *inner: api.Variable) -> api.Variable:
        return api.call(t, _forward, cls, with_operands(inner))

    def run_setup(t: api.Tracer, *inner: api.Variable) -> api.Variable:
        return api.call(
            t, _setup, cls, with_operands(inner), api.unflatten(t, forward, inner[len(tensors) :])
        )

    forward = api.speculate_closure(t, api.as_callable(t, run_forward), operands, name="forward_graph")
    if not all(map(api.is_tensor, forward.outputs)) or len({*forward.outputs}) < len(forward.outputs):
        raise api.Unsupported("An autograd.Function under a transform gives a subclass, or one tensor twice.")

    def results_like(needs_grad: bool) -> list[api.Variable]:
        return [
            result_like(
                t,
                out,
                needs_grad,
                path_dependent=True,
                may_be=() if api.is_fresh(forward, out) else [*tensors, out],
            )
            for out in forward.outputs
        ]

    given = [*operands, *results_like(True)]
    setup = api.speculate_closure(t, api.as_callable(t, run_setup), given, name="setup_graph")
    leaves, (marks, stored) = laid_out(t, setup)
    if forward.mutates or setup.mutates or "mark_dirty" in marks:
        raise api.Unsupported("An autograd.Function under a transform writes a tensor that it did not make.")
    if any(api.is_outer(setup, leaf) and issubclass(leaf.cls, list | dict | set) for leaf in leaves):
        raise api.Unsupported("An autograd.Function under a transform keeps an outer container on `ctx`.")
    Rules(cls, tuple(api.requires_grad(t, arg) for arg in args), marks, stored, leaves).require_quiet(
        t, results=given[len(tensors) :], args=args if "forward" in transforms.get() else None
    )
    runs_rules.set(t, api.from_python(t, True))
    is_single = api.is_tensor(api.unflatten(t, forward, forward.outputs))
    op = _applier(
        api.to_python(t, cls), [args.index(tensor) for tensor in tensors], (marks, stored), is_single
    )
    passed = tuple(arg if arg in tensors else None for arg in args)
    arguments = [forward, setup, passed, forward.captured, setup.captured]
    rules = api.OpRules(before_backward=_refuse_backward)
    results = api.call_higher_order(t, op, arguments, results_like(needs_grad), rules=rules)
    return api.unflatten(t, forward, results)


def _applier(cls: Any, places: list[int], layout: Any, is_single: bool) -> Callable[..., Any]:
    def transformed_function(forward: Any, setup: Any, args: Any, for_forward: Any, for_setup: Any) -> Any:
        def run_forward(*inputs: Any) -> Any:
            results = tuple(forward(*[inputs[place] for place in places], *for_forward))
            return results[0] if is_single else results

        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            leaves = setup(
                *[inputs[place] for place in places], *([output] if is_single else output), *for_setup
            )
            fill(ctx, *pytree.tree_map(leaves.__getitem__, layout))

        members = {"forward": run_forward, "setup_context": setup_context}
        members |= {name: getattr(cls, name) for name in ("vjp", "jvp")}
        members["backward"] = (
            cls.backward if cls.backward is Function.backward else lambda *given: cls.backward(*given)
        )
        function: Any = type(
            cls.__name__,
            (Function,),
            {name: staticmethod(member) for name, member in members.items()}
            | {"generate_vmap_rule": cls.generate_vmap_rule},
        )
        result = function.apply(*args)
        return (result,) if is_single else result

    return transformed_function


def _refuse_backward(t: api.Tracer, has_changes: bool) -> None:
    raise api.Unsupported("A backward pass goes through an autograd.Function under a transform.")
