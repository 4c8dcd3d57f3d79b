"""When the graph fails at run time: doing what plain Python would have done from there."""

from __future__ import annotations

from typing import Any, NoReturn

import attrs
import torch

from . import _torch
from .bytecode.decoder import decoded
from .capture import Capture
from .errors import GraphFailed, TraceError, Unsupported
from .ir import assertions
from .ir.assertions import AssumptionFailed, CheckFailed
from .ir.graph import Node
from .runtime.executor import failed_node, live_values
from .runtime.runner import Undone
from .tracing import Traced, trace_call

_ASSUMPTION = "Sizes that come from the data do not agree as the trace had to assume."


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
    if isinstance(error, AssumptionFailed) and node is None:
        _refuse(_ASSUMPTION, None, None)
    if node is None or not (isinstance(error, CheckFailed | AssumptionFailed) or _matters(node)):
        raise error
    # Effects come last, so Python state is as it was before the call, and the call can be traced again.
    undone = capture._runner.undo_early_writes(values, node.serial)
    try:
        if isinstance(error, AssumptionFailed):
            _refuse(_ASSUMPTION, node, None)
        aftermath, grad = _trace_again(capture, node, error, call, declared)
        out = _outputs(capture, aftermath, node, error, undone)
    except GraphFailed:
        for redo in undone.redo if undone.stand_ins else ():
            redo()
        raise
    except CheckFailed as again:  # The way out has a branch of its own that ends in a raise.
        out = again
    if isinstance(out, CheckFailed):
        return handle(aftermath, out, aftermath._first_values or [], call, declared)
    torch.set_grad_enabled(grad)
    return aftermath._runner.replay(out, aftermath._first_values or [])


def _trace_again(
    capture: Capture, node: Node, error: Exception, call: tuple[Any, Any], declared: dict[Any, Any]
) -> tuple[Capture, bool]:
    """The call with `error` raised at `node`, and the grad mode that it ends in."""
    policy = attrs.evolve(capture._options.policy, declared=declared)
    earlier = capture._options.failure
    checks = (*capture._options.failed_checks, earlier[0]) if earlier else ()
    options = attrs.evolve(
        capture._options, policy=policy, failure=(node.serial, error), failed_checks=checks
    )

    def finish(traced: Traced) -> tuple[Capture, bool]:
        return Capture(capture._fn, traced), traced.tracer.recording.modes.grad

    try:
        return trace_call(capture._fn, *call, options, finish)
    except Unsupported as refusal:
        _refuse(refusal.reason, node, error)


def _outputs(capture: Capture, aftermath: Capture, node: Node, error: Exception, undone: Undone) -> Any:
    """What the way out needs of its graph: left over from the failed run, or else computed again."""
    graph = aftermath._segment.graph
    left = live_values(error, capture._segment.graph) | undone.values if capture._options.eager else {}
    given = (aftermath._first_values or [])[: len(aftermath._segment.given)]
    if any(
        id(part) in undone.stand_ins
        for value in given
        for part in (value if type(value) is tuple else [value])
    ):
        _refuse(
            "What follows needs a tensor that the call had replaced, and that has been freed.", node, error
        )
    is_left = all(output.serial < node.serial and output.serial in left for output in graph.outputs)
    if is_left and not any(
        later.serial > node.serial and (later.writes or later.run is assertions.check)
        for later in graph.walk()
    ):
        return [left[output.serial] for output in graph.outputs]
    if undone.stand_ins or not _can_run_twice(capture, node.serial):
        _refuse("What follows needs values from the failed graph, which cannot be run twice.", node, error)
    try:
        return aftermath._runner.run_graph(aftermath._first_values or [])
    except Exception as again:
        if isinstance(again, CheckFailed) and isinstance(error, CheckFailed):
            raise
        _refuse("Another operation fails on the way out.", node, again)


def _locate(capture: Capture, error: Exception, values: list[Any]) -> Exception:
    """Compiled code does not say which node failed. Our own executor does, if it can have a turn."""
    if _can_run_twice(capture, float("inf")):
        try:
            capture._runner.run_graph(values, compiled=False)
        except Exception as located:
            return located
        raise error
    checks = _torch.assert_async.msg, _torch.assert_scalar.default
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
