"""Works out which tensors and hooks a traced backward pass reaches.

The trace must know which gradients will be None. That is learnt on fake tensors, and checked in the graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from ...core import _torch
from ...core import plugin_api as api
from ...core.autograd_history import HINT, History
from ...variables import TensorVariable
from ...variables.choices import is_undecided
from ...variables.values import NONE
from . import earlier_history
from .hooks import Hooks, has_changes_beside_gradients, is_quiet

_IS_LEAF = _torch.TensorBase.is_leaf.__get__


def is_leaf(tensor: TensorVariable) -> bool:
    return tensor.meta.is_leaf and tensor.meta.requires_grad


def reach(
    t: api.Tracer, outputs: list[Any], wanted: Sequence[TensorVariable], keeps: bool, creates: bool
) -> tuple[set[TensorVariable], Hooks]:
    """The tensors that a backward pass from `outputs` gives a gradient, and the hooks that it fires.

    It considers `wanted`, the leaves, and the tensors with a hook or `retain_grad`.
    """
    recording = t.recording
    marked = [*recording.retained, *[tensor for tensor, _ in recording.hooks]]
    history = History(t, outputs, [*wanted, *marked])
    has_functions = history.trace_own_backwards(has_changes_beside_gradients(t))
    outside = _outside_tensors(t)
    runs_python = bool(has_functions or recording.hooks)
    reached, fired = history.reached([*outside, *recording.leaves, *wanted, *marked], runs_python)
    if (creates and has_functions) or ((creates or wanted) and reached & {*marked}):
        reason = "A pass with `create_graph` or `inputs` meets a hook, a retained gradient or a Function."
        raise api.UnsupportedCall(reason, HINT)
    entered = [x for x in outside if x in reached and _has_history(t, x)]
    if entered:
        if creates or any(x.source and x not in reached and not x.meta.is_leaf for x in wanted):
            raise api.UnsupportedCall(
                "A pass with `create_graph` or inner `inputs` meets an earlier history.", HINT
            )
        if any(tensor.source and [tensor] != entered for tensor in marked):
            raise api.UnsupportedCall("A hook of this call may lie in an earlier history.", HINT)
        reached |= {*earlier_history.follow(t, entered)}
    for tensor in _outside_tensors(t):
        if tensor in reached and tensor not in entered:
            _require_quiet_hooks(t, tensor, creates)
    if not keeps:
        history.free({tensor for tensor in reached if is_leaf(tensor) or tensor not in marked})
    return reached, Hooks.among(t, fired)


def _has_history(t: api.Tracer, tensor: TensorVariable) -> bool:
    is_plain = api.known_truth(t, api.query(t, _torch.is_plain_leaf, tensor))
    return not (is_plain or api.known_truth(t, api.query(t, _IS_LEAF, tensor)))


def _outside_tensors(t: api.Tracer) -> list[TensorVariable]:
    tensors = [cast(Any, x) for x in t.heap.outside.values() if issubclass(type(x), TensorVariable)]
    return [tensor for tensor in tensors if is_undecided(tensor) or tensor.meta]


def _require_quiet_hooks(t: api.Tracer, leaf: TensorVariable, creates: bool) -> None:
    """Refuse if a hook that `leaf` had before the call has side effects or may read state the call changed.

    Such hooks really run in the graph, before the call's changes to Python's state are replayed.
    """
    refusal = api.UnsupportedCall(
        f"A backward pass reaches `{leaf.source}`, whose hooks cannot be followed.", HINT
    )
    if _torch.has_node_hooks(leaf.real):
        raise refusal
    if api.known_truth(t, api.query(t, _torch.is_plain_leaf, leaf)):
        return
    api.eager_only(t, refusal)
    hooks = api.query(t, _torch.own_hooks, leaf)
    if hooks is NONE or creates or not all(is_quiet(t, leaf, hook) for hook in api.unpack(t, hooks)):
        raise refusal
