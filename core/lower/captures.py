"""From a finished trace to its CaptureIR."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...variables import TensorVariable
from ..heap import distinctness, numpy_memory
from ..heap.identity import is_doubtful, storage_of
from ..ir.capture_ir import CaptureIR, Effect
from ..recording import mark_eager_nodes
from ..tracing import Traced
from . import alias_checks, body_mutations, gradient_reachability
from .early_rebindings import early_rebindings
from .effects import Replay
from .legalise import legalise
from .prune import prune
from .rebuild import Builder

if TYPE_CHECKING:
    from ..tracer import Tracer


def fit_graph(t: Tracer, outputs: list[Any]) -> list[Any]:
    """Run the passes that fit the graph to the executor or a compiler. Gives the rewritten `outputs`."""
    root = t.recording.root
    root.outputs = outputs
    if t.paths.forks or not t.options.eager:
        prune(root)
    if t.options.eager:
        mark_eager_nodes(t.recording)
        return root.outputs
    alias_checks.require_no_writes_to_aliases(t)
    if t.paths.forks and not t.options.standalone:
        body_mutations.hand_back(t, root)
    if not (t.options.exporting and any(node.differentiates for node in root.nodes)):
        gradient_reachability.require_reachable(root)
    t.recording.sure_of_gradient = gradient_reachability.always_reached(t, root)
    legalise(t)
    return root.outputs


def ir_of(
    traced: Traced, flat_result: bool = False, also: list[Any] | None = None
) -> tuple[CaptureIR, list[Any]]:
    """The `CaptureIR` of a finished trace, and this call's values for the IR's `given` and `inputs`.

    The nodes in `also` are kept alive like outputs, and the list is updated in place with their replacements.
    """
    t, recording = traced.tracer, traced.tracer.recording
    builder = Builder(t, flat_result)
    result, effects = builder.ref(traced.result), Replay(builder).write()
    if recording.modes.grad != recording.modes.ambient.grad:
        effects.append(Effect(f"turn gradients {'on' if recording.modes.grad else 'off'}"))
    builder.lines.append(f"{'raise' if traced.raised else 'return'} {result}")
    outputs, count = fit_graph(t, [*builder.outputs, *(also or ())]), len(builder.outputs)
    recording.root.outputs = outputs[:count]
    if also:
        also[:] = outputs[count:]
    distinctness.guard_distinctness(t)
    rebound = early_rebindings(t, builder) if t.options.eager and not t.options.failures else []
    locks = [builder.place_of(lock) for lock in t.heap.locks]
    ir = CaptureIR(
        list(t.guards.rows),
        [row for row, _ in t.guards.tensors],
        [source for source, _ in builder.given],
        [source for _, source, _ in recording.inputs],
        recording.root,
        tuple(effects),
        builder.compile("replay", "out, given"),
        recording.switched_modes,
        frozenset(variable.source for variable in t.heap.mutated.values() if variable.source),
        rebound,
        locks,
        _may_change_inputs(t),
        recording.reshapes_inputs,
    )
    return ir, [value for *_, value in (*builder.given, *recording.inputs)]


def _may_change_inputs(t: Tracer) -> bool:
    tensors = [variable for variable in t.heap.outside.values() if issubclass(type(variable), TensorVariable)]
    return (
        any(is_doubtful(tensor) for _, tensor, _ in t.recording.writes)
        or numpy_memory.may_be_written(t)
        or any(node.writes for node in t.recording.root.walk() if node.bodies)
        or any(
            id(tensor) in t.heap.mutated or getattr(storage_of(tensor), "written", False)
            for tensor in tensors
        )
    )
