"""Handles an error in a running graph, by tracing again to do what plain Python would do from there."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import attrs

from . import _torch, tracebacks
from .bytecode.decoder import decoded
from .capture import Capture
from .errors import GraphFailed, PluginError, TraceError, Unsupported
from .ir.assertions import AssumptionFailed, CheckFailed
from .ir.capture_ir import CaptureIR
from .ir.graph import Graph, Node
from .options import Options
from .runtime.executor import failed_node
from .runtime.remainder import Progress, holds, horizon_of
from .runtime.runner import Undone
from .sizes.policy import Declared
from .tracing import trace_call

_ASSUMPTION = "The data is not as the trace had to assume."


def _matters(node: Node) -> bool:
    """Whether an error at `node` cannot simply propagate: effects are due, or a handler or mode is open."""
    if node.after_effects or (node.modes is not None and not node.modes.are_ambient):
        return True
    places = node.location.outward() if node.location else ()
    return any(decoded(place.code).handler_at(place.offset) for place in places)


def failed_at(capture: Capture, error: Exception) -> Node | None:
    """The node that raised `error`. For a compiled piece that could not be rerun, its likeliest node."""
    node = None if isinstance(error, PluginError) else failed_node(error, capture._ir.graph)
    return getattr(node and node.target, "suspect", node)


def acts(node: Node, ir: CaptureIR) -> bool:
    """Whether running `node` twice would be observable: it is random or opaque, or may mutate an input."""
    return node.random or node.opaque or bool(node.writes and ir.changes_inputs)


def has_acted(capture: Capture, failed: Node) -> bool:
    """Whether a run up to the node `failed` has done something observable, such as a mutation or a draw."""
    ir, horizon = capture._ir, horizon_of(capture._ir.graph, failed)
    early_rebindings = [serial for cell in ir.rebound for serial, _ in cell.values if serial <= horizon]
    nodes = [node for node in ir.graph.walk() if node.serial <= horizon or holds(node, failed)]
    if horizon == failed.serial and not (failed.opaque or failed.writes or failed.bodies):
        nodes = [node for node in nodes if node.serial != horizon]  # It checks its data before it draws.
    # The hooks on saved tensors would be called twice, and may have raised on purpose.
    return bool(early_rebindings) or _torch.has_saved_tensor_hooks() or any(acts(node, ir) for node in nodes)


def needs_following(error: Exception, node: Node | None) -> bool:
    """Whether the call must be traced again past `error`. False if plain Python would only propagate it."""
    return node is not None and (
        isinstance(error, TraceError | CheckFailed | AssumptionFailed) or _matters(node)
    )


def handle(
    capture: Capture, error: Exception, values: list[Any], call: tuple[Any, Any], declared: Declared
) -> Any:
    """Finish a call whose graph raised `error` as plain Python would, or raise GraphFailed."""
    node = None if isinstance(error, TraceError) else failed_at(capture, error)
    if isinstance(error, AssumptionFailed) and node is None:
        _refuse(f"{_ASSUMPTION} {error}", None, None)
    if node is None or not needs_following(error, node):
        _show_where(error, node)
        raise error
    # Effects come last, so Python state is as it was before the call, and the call can be traced again.
    undone = capture._runner.undo_early_writes(values, node.serial)
    try:
        aftermath, out = _follow(capture, node, error, call, _options_for(capture, values, declared), undone)
    except GraphFailed:
        for redo in undone.redo if undone.stand_ins else ():
            redo()
        raise
    values, aftermath._first_values = aftermath._first_values or [], None
    return aftermath._runner.replay(out, values)


def _options_for(capture: Capture, values: list[Any], declared: Declared) -> Options:
    """Options for tracing a failed call again with the capture's node serials, even if sizes differ."""
    ir = capture._ir
    before = capture._options.policy
    policy = attrs.evolve(capture._next_policy(before), declared=declared, varying_items=before.varying_items)
    inputs = dict(zip(ir.inputs, values[len(ir.given) :]))
    metas = {id(inputs[row.source]): row.meta for row in ir.tensor_guards}
    return attrs.evolve(capture._options, policy=policy, before_failure=metas)


def _follow(
    capture: Capture, node: Node, error: Exception, call: tuple[Any, Any], options: Options, undone: Undone
) -> tuple[Capture, Any]:
    """Trace the call with `error` raised at `node`, and run the rest of the new graph.

    This repeats for each further error. Gives the last capture and the outputs of its graph.
    """
    progress, held = (
        Progress(dict(undone.values)),
        {str(capture._ir.given[i]) for i in capture._ir.locks},
    )
    while True:
        if isinstance(error, AssumptionFailed):
            _refuse(f"{_ASSUMPTION} {error}", node, None)
        if capture._ir.reshapes_inputs:
            _refuse("The call cannot be traced again, since it reshapes an input in place.", node, error)
        progress.changes_inputs |= capture._ir.changes_inputs
        progress.note_failure(capture._ir.graph, node, error)
        _show_where(error, node)
        options = attrs.evolve(options, failures=(*options.failures, (node, error)))
        try:
            capture = trace_call(capture._fn, *call, options, functools.partial(Capture, capture._fn))
        except Unsupported as refusal:
            _refuse(refusal.reason, node, error)
        if any(str(capture._ir.given[place]) not in held for place in capture._ir.locks):
            _refuse("What follows takes a lock that the call does not hold.", node, error)
        remainder = progress.remainder_of(capture._ir.graph)
        if remainder is None:
            _refuse(
                "What follows needs values from the failed graph, which cannot be run twice.", node, error
            )
        if _needs_a_stand_in(capture, remainder, undone):
            _refuse(
                "What follows needs a tensor that the call had replaced, and that has been freed.",
                node,
                error,
            )
        try:
            return capture, progress.run(remainder, (capture._first_values or [])[len(capture._ir.given) :])
        except TraceError:
            raise
        except Exception as again:
            following = failed_node(again, capture._ir.graph)
            if following is None or following.serial <= node.serial:
                _refuse("Another operation fails on the way out.", node, again)
            node, error = following, again


def _needs_a_stand_in(aftermath: Capture, remainder: Graph, undone: Undone) -> bool:
    values, count, used = aftermath._first_values or [], len(aftermath._ir.given), remainder.used()
    needed = [
        *values[:count],
        *[value for node, value in zip(remainder.inputs, values[count:]) if node in used],
    ]
    return any(
        id(part) in undone.stand_ins
        for value in needed
        for part in (value if type(value) is tuple else [value])
    )


def _show_where(error: Exception, node: Node | None) -> None:
    """Rewrite `error`'s traceback to show the program's calls that lead to `node`, not the executor's."""
    if node is not None and node.location is not None:
        tracebacks.hide_our_frames(error)
        error.__traceback__ = tracebacks.traceback_to(node.location, error.__traceback__)


def _refuse(reason: str, node: Node | None, error: Exception | None) -> NoReturn:
    if isinstance(error, CheckFailed):
        reason, error = f"A check on a tensor's value fails.\n{reason}", None
    elif error is not None:
        first_line = str(error).partition("\n")[0][:200]
        reason = f"An operation raised {type(error).__name__}: {first_line}\n{reason}"
    refusal = GraphFailed(reason)
    refusal.location = node.location if node else None
    raise refusal from error
