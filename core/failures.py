"""When the graph fails at run time: doing what plain Python would have done from there."""

from __future__ import annotations

from typing import Any, NoReturn

import attrs
import torch

from .bytecode.decoder import decoded
from .capture import Capture
from .errors import GraphFailed, TraceError, Unsupported
from .ir.assertions import AssumptionFailed, CheckFailed
from .ir.graph import Node
from .runtime.executor import failed_node
from .tracing import Traced, trace_call


def _matters(node: Node) -> bool:
    """Whether the program does more about an error at `node` than pass it on."""
    places = node.location.outward() if node.location else ()
    return node.after_effects or any(decoded(place.code).handler_at(place.offset) for place in places)


def _can_run_twice(capture: Capture, until: float) -> bool:
    return not any(
        node.serial < until and (node.writes or node.random) for node in capture._segment.graph.walk()
    )


def handle(
    capture: Capture, error: Exception, values: list[Any], call: tuple[Any, Any], declared: dict[Any, Any]
) -> Any:
    """Raise `error` after the effects that were due before it, or refuse if the program would have gone
    on.
    """
    if isinstance(error, TraceError):
        raise error
    if capture._runner.compiled is not None:
        error = _locate(capture, error, values)
        if isinstance(error, TraceError):
            raise error
    node = failed_node(error, capture._segment.graph)
    if isinstance(error, AssumptionFailed):
        _refuse("Sizes that come from the data do not agree as the trace had to assume.", node, None)
    if node is None or not (isinstance(error, CheckFailed) or _matters(node)):
        raise error

    # Python state is as it was before the call, because effects come last. So the call can be traced again.
    policy = attrs.evolve(capture._options.policy, declared=declared)
    options = attrs.evolve(capture._options, policy=policy, failure=(node.serial, error))

    def finish(traced: Traced) -> tuple[Capture, bool]:
        return Capture(capture._fn, traced), traced.tracer.recording.modes.grad

    try:
        aftermath, grad = trace_call(capture._fn, *call, options, finish)
    except Unsupported as refusal:
        _refuse(refusal.reason, node, error)
    values, out = aftermath._first_values or [], ()
    if aftermath._segment.graph.outputs or any(
        later.serial > node.serial and later.writes for later in aftermath._segment.graph.walk()
    ):
        if not _can_run_twice(capture, node.serial):
            _refuse(
                "What follows needs values from the failed graph, which cannot be run twice.", node, error
            )
        try:
            out = aftermath._runner.run_graph(values)
        except Exception as again:
            _refuse("Another operation fails on the way out.", node, again)
    torch.set_grad_enabled(grad)
    return aftermath._runner.replay(out, values)


def _locate(capture: Capture, error: Exception, values: list[Any]) -> Exception:
    """Compiled code does not say which node failed. Our own executor does, if it can have a turn."""
    if _can_run_twice(capture, float("inf")):
        try:
            capture._runner.run_graph(values, compiled=False)
        except Exception as located:
            return located
        raise error
    checks = torch.ops.aten._assert_async.msg, torch.ops.aten._assert_scalar.default
    for node in capture._segment.graph.walk():
        if node.target in checks or _matters(node):
            _refuse("The compiled graph does not say where, so what follows is unknown.", node, error)
    raise error


def _refuse(reason: str, node: Node | None, error: Exception | None) -> NoReturn:
    if isinstance(error, CheckFailed):
        reason, error = f"A check on a tensor's value fails.\n{reason}", None
    elif error is not None:
        first_line = str(error).partition("\n")[0][:200]
        reason = f"An operation raised {type(error).__name__}: {first_line}\n{reason}"
    refusal = GraphFailed(reason)
    refusal.location = node.location if node else None
    raise refusal from error
