"""The hooks. treetrace loads this module through the entry point in pyproject.toml."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from treetrace import plugin_api as api

from . import Interval, fixed_point, iterate


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    return _handler if op is fixed_point else None


def _handler(t: api.Tracer, step: api.Variable, start: api.Variable, tolerance: Any = 1e-6) -> api.Variable:
    if not api.is_eager(t):  # An export cannot hold our node. Inlined, the loop becomes a while_loop.
        return api.call(t, iterate, step, start, tolerance)

    def trace_round(carries: list[api.Variable]) -> api.Subgraph:
        body = api.speculate_subgraph(t, step, carries, name="step")
        api.require_same_structure(t, api.flatten(t, start)[1], body, "The input and the result of `step`")
        return body

    body, like = api.settle_carries(t, trace_round, [start], "Two rounds of fixed_point")
    return api.call_higher_order(t, fixed_point_op, [body, start, tolerance, body.captured], like)[0]


def fixed_point_op(body: Any, start: torch.Tensor, tolerance: float, captured: Any) -> tuple[torch.Tensor]:
    """What the node calls. `body` takes its operand and then what it captured, and gives a tuple."""
    return (iterate(lambda x: body(x, *captured)[0], start, tolerance),)


@api.hookimpl
def treetrace_model(target: object) -> api.Model | None:
    return api.pure(zlib.crc32) if target is zlib.crc32 else None


@api.hookimpl
def treetrace_pytree_node(cls: type) -> api.NodeDef | None:
    if cls is not Interval:
        return None
    return api.NodeDef(Interval, lambda node: ([node.low, node.high], None), lambda ends, _: Interval(*ends))


@api.hookimpl
def treetrace_backend(name: str) -> Callable[..., Any] | None:
    return _finite if name == "finite" else None


def _finite(graph_module: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    """Runs the graph node by node, and names the first that gives an infinity or a NaN."""

    class Checking(torch.fx.Interpreter):
        def run_node(self, node: torch.fx.Node) -> Any:
            value = super().run_node(node)
            if isinstance(value, torch.Tensor) and not value.isfinite().all():
                raise FloatingPointError(f"{node.name} is not finite")
            return value

    return lambda *inputs: Checking(graph_module).run(*inputs)
