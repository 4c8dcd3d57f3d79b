"""`while_loop`, and a `while` on a tensor's value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.while_loop import while_loop as torch_while_loop

from ...core import plugin_api as api
from .carries import fresh, return_plainly

WHILE_LOOP = torch.ops.higher_order.while_loop
spellings = api.ModelTable()


@spellings.polyfill(torch_while_loop)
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
    return api.unflatten(t, structure, _loop(t, flat_test, trace_round, start))


def _while_statement(
    t: api.Tracer, trace_round: Callable[..., api.Subgraph], start: list[api.Variable]
) -> list[api.Variable]:
    return _loop(t, api.as_callable(t, lambda t, flag, *rest: flag), trace_round, start)


def _loop(
    t: api.Tracer, test: api.Variable, trace_round: Callable[..., api.Subgraph], start: list[api.Variable]
) -> list[api.Variable]:
    if not api.is_eager(t):
        if any(not api.is_tensor(value) and value.cls is not int for value in start):
            raise api.Unsupported(
                "A loop carries a float or a bool, which only the eager backend can run.",
                "Keep it in a tensor.",
            )
        start = fresh(t, start)
    body, like = api.settle_carries(t, trace_round, start, "Two rounds of the loop")
    if api.is_eager(t) or not any(api.requires_grad(t, value) for value in like):
        return _emit(t, test, body, start, like)

    if not (api.is_standalone(t) or all(map(api.is_tensor, start))):
        hint = 'Keep it in a tensor, or use backend="eager".'
        raise api.Unsupported("A loop carries an int, which torch's backward cannot.", hint)
    skipping = api.as_callable(t, lambda t: api.make_tuple(start))
    one_sided = not api.gradient_sources(t, body) <= api.gradient_sources(
        t, api.speculate_subgraph(t, skipping)
    )

    # torch's backward is wrong for a loop of no rounds, and for a carry that starts without requiring grad.
    anchor = next(value for value in (*start, *body.captured) if api.requires_grad(t, value))
    start = [
        api.call(t, _depending_on, value, anchor)
        if api.requires_grad(t, end) and not api.requires_grad(t, value)
        else value
        for value, end in zip(start, like)
    ]

    def looping(t: api.Tracer) -> api.Variable:
        body, like = api.settle_carries(t, trace_round, start, "Two rounds of the loop")
        return api.make_tuple(_emit(t, test, body, start, like))

    goes_on = api.call(t, test, *start)
    if one_sided and not api.is_standalone(t):
        api.call(t, _require_a_round, goes_on)
        return api.unpack(t, looping(t))
    return api.unpack(t, api.call(t, torch.cond, goes_on, api.as_callable(t, looping), skipping))


def _require_a_round(goes_on: torch.Tensor) -> None:
    """A branch that ends in `raise` is a check, so only a call that makes no round is refused."""
    if not goes_on:
        api.refuse("The loop makes no round, and torch's backward would give zeros, not None.")
        raise AssertionError


def _depending_on(value: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
    return value + anchor.reshape(-1)[:0].sum().to(value.dtype)


def _emit(
    t: api.Tracer,
    test_fn: api.Variable,
    body: api.Subgraph,
    start: list[api.Variable],
    like: list[api.Variable],
) -> list[api.Variable]:
    test = api.speculate_subgraph(t, test_fn, like, name="cond_graph", numbers_vary=True)
    return_plainly(t, body, body.outputs, "loop")
    return_plainly(t, test, test.outputs, "loop", single=True)
    return api.call_higher_order(
        t, WHILE_LOOP, [test, body, tuple(start), api.share_captured(test, body)], like, run=_run
    )


def _run(
    test: Callable[..., Any], body: Callable[..., Any], carries: tuple[Any, ...], captured: tuple[Any, ...]
) -> Any:
    while test(*carries, *captured):
        carries = body(*carries, *captured)
    return carries
