"""Makes a `while_loop` node for a call of `while_loop`, and for a `while` on a tensor's value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...core import _torch
from ...core import plugin_api as api
from .op_helpers import fresh, packed, return_fresh, unpacked

WHILE_LOOP = torch.ops.higher_order.while_loop
spellings = api.ModelTable()


@spellings.polyfill(_torch.torch_while_loop)
def while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    if not isinstance(carried_inputs, tuple | list):
        raise RuntimeError(
            f"The carries of while_loop must be a tuple or a list, not a {type(carried_inputs).__name__}."
        )
    return WHILE_LOOP(cond_fn, body_fn, tuple(carried_inputs), ())


@api.hookimpl
def treetrace_model(target: object) -> Any:
    return spellings.treetrace_model(target)


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    return _handler if op is WHILE_LOOP else None


@api.hookimpl
def treetrace_control_flow(construct: str) -> api.ControlFlow | None:
    return _while_statement if construct == "while" else None


def _as_tuple(body: Any, extra: Any) -> Any:
    def round_(*carries: Any) -> Any:
        result = body(*carries, *extra)
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    return round_


def _as_flag(test: Any, extra: Any) -> Any:
    def flag(*carries: Any) -> Any:
        answer = test(*carries, *extra)
        return (
            answer.reshape(()).bool()
            if isinstance(answer, torch.Tensor)
            else torch.scalar_tensor(answer, dtype=torch.bool)
        )

    return flag


def _handler(
    t: api.Tracer, cond_fn: api.Variable, body_fn: api.Variable, carried: api.Variable, extra: api.Variable
) -> api.Variable:
    start, structure = api.flatten(t, api.make_tuple(api.unpack(t, carried)))
    if not all(api.is_tensor(leaf) or leaf.cls in (int, float, bool) for leaf in start):
        raise api.UnsupportedValue(
            "while_loop carries something other than tensors and numbers.", "Close over what does not change."
        )

    test, body = (api.call(t, wrap, fn, extra) for wrap, fn in ((_as_flag, cond_fn), (_as_tuple, body_fn)))

    def operands(carries: list[api.Variable]) -> list[api.Variable]:
        return api.unpack(t, api.unflatten(t, structure, carries))

    def trace_round(carries: list[api.Variable]) -> api.Subgraph:
        subgraph = api.speculate_subgraph(t, body, operands(carries), name="body_graph", numbers_vary=True)
        api.require_same_structure(t, structure, subgraph, "The inputs and the results of while_loop's body")
        return subgraph

    flat_test = api.as_callable(t, lambda t, *carries: api.call(t, test, *operands(list(carries))))
    return api.unflatten(t, structure, _loop(t, flat_test, trace_round, start, may_skip=True))


def _while_statement(
    t: api.Tracer, trace_round: Callable[..., api.Subgraph], start: list[api.Variable]
) -> list[api.Variable]:
    return _loop(t, api.as_callable(t, lambda t, flag, *rest: flag), trace_round, start, may_skip=False)


def _loop(
    t: api.Tracer,
    test_fn: api.Variable,
    trace_round: Callable[..., api.Subgraph],
    start: list[api.Variable],
    may_skip: bool,
) -> list[api.Variable]:
    body, like = api.settle_carries(t, trace_round, start, "Two rounds of the loop")
    test = api.speculate_subgraph(t, test_fn, like, name="cond_graph", numbers_vary=True)
    api.set_outputs(t, body, body.outputs)
    api.set_outputs(t, test, test.outputs, single=True)
    args = [test, body, tuple(start), api.share_captured(test, body)]
    return api.call_higher_order(
        t, WHILE_LOOP, args, like, for_compiler=functools.partial(_for_compiler, may_skip)
    )


def _for_compiler(
    may_skip: bool, t: api.Tracer, test: api.Subgraph, body: api.Subgraph, first: Any, captured: Any
) -> list[api.Variable]:
    """Rebuild the loop for a compiler: retrace its subgraphs on carries that torch's `while_loop` accepts."""
    kinds = body.operands
    needs_grad = api.grad_enabled(t) and any(api.requires_grad(t, value) for value in kinds)
    return_fresh(t, body, "loop")
    return_fresh(t, test, "loop", single=True)
    for before, after in zip(kinds, body.outputs):
        infos = [api.tensor_info(t, value) for value in (before, after) if api.is_tensor(value)]
        if infos and not all(
            infos[0].same_size(infos[1], axis, guard=True) for axis in range(len(infos[0].shape))
        ):
            hint = "Keep its shape fixed, by padding, or use `treetrace.trace`."
            if api.is_standalone(t):
                hint = "For `export`, limit the rounds or the length, and add a fixed amount in each round."
            raise api.BranchMismatch(
                f"Two rounds of a loop give a tensor the shapes {infos[0]} and {infos[1]}.", hint
            )

    def pack(values: Sequence[Any]) -> list[api.Variable]:
        return [api.call(t, packed, value, False) for value in values]

    def unpack(values: Sequence[api.Variable]) -> list[api.Variable]:
        return [unpacked(t, *pair) for pair in zip(values, kinds)]

    def goes_on(t: api.Tracer, *carries: api.Variable) -> api.Variable:
        return api.inline(t, test, unpack(carries))[0]

    def round_(t: api.Tracer, *carries: api.Variable) -> api.Variable:
        return api.make_tuple(pack(api.inline(t, body, unpack(carries))))

    def looping(t: api.Tracer) -> api.Variable:
        new_test, new_body = (
            api.speculate_subgraph(t, api.as_callable(t, model), start, name=name)
            for model, name in ((goes_on, "cond_graph"), (round_, "body_graph"))
        )
        api.set_outputs(t, new_test, new_test.outputs, single=True)
        args = [new_test, new_body, tuple(start), api.share_captured(new_test, new_body)]
        return api.make_tuple(
            api.call_higher_order(t, WHILE_LOOP, args, [api.tensor_like(t, value) for value in start])
        )

    def detached(values: Sequence[api.Variable]) -> list[api.Variable]:
        """Detach the carries that need no grad.

        If one result of torch's `while_loop` requires grad, all of them do.
        """
        return [
            value if api.requires_grad(t, kind) else api.call(t, torch.detach, value)
            for value, kind in zip(values, kinds)
        ]

    start = fresh(t, pack(first))
    if not needs_grad:
        return unpack(api.unpack(t, looping(t)))
    # torch's backward is wrong for a carry that starts without requiring grad, and for a loop of no rounds.
    reached = api.gradient_sources(
        t, api.speculate_subgraph(t, api.as_callable(t, lambda t: api.make_tuple(start)))
    )
    anchor = next(value for value in (*start, *captured) if api.requires_grad(t, value))
    start = [
        api.call(t, _depending_on, value, anchor)
        if api.requires_grad(t, kind) and not api.requires_grad(t, value)
        else value
        for value, kind in zip(start, kinds)
    ]
    if may_skip:
        enters = goes_on(t, *start)
        if api.gradient_sources(t, body) <= reached or api.is_standalone(t):
            skipping = api.as_callable(t, lambda t: api.make_tuple(start))
            return unpack(
                detached(
                    api.unpack(t, api.call(t, torch.cond, enters, api.as_callable(t, looping), skipping))
                )
            )
        api.call_opaque(t, _torch.assert_async.msg, [enters, _NO_ROUND], run=_require_a_round)
    return unpack(detached(api.unpack(t, looping(t))))


_NO_ROUND = "The loop makes no round, and torch's backward would give zeros, not None."


def _require_a_round(enters: torch.Tensor, reason: str) -> None:
    if not enters:
        raise api.Unsupported(reason, "Use `treetrace.trace`.")


def _depending_on(value: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
    return value + anchor.reshape(-1)[:0].sum().to(value.dtype)
