"""Where a backward pass goes.

Python must know now which gradients will be None. That is learnt on fake tensors, and checked in the graph.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast

import torch

from ...core import _torch
from ...core import plugin_api as api
from ...core.custom_op_state import require_current_state
from ...core.heap.identity import require_known_identity
from ...core.ir.graph import COND, WHILE_LOOP, Graph, Node
from ...core.lower.gradient_reachability import reached_from, reached_on_every_path
from ...core.tensors.fake_run import rehearsing
from ...core.tensors.inputs import meta_of
from ...variables import TensorVariable
from ...variables.choices import is_undecided
from ...variables.values import NONE
from . import earlier_history
from .hooks import Hooks, has_changes_beside_gradients, is_quiet

_IS_LEAF = _torch.TensorBase.is_leaf.__get__
HINT = "Return the loss, and differentiate it outside."


def is_leaf(tensor: TensorVariable) -> bool:
    return tensor.meta.is_leaf and tensor.meta.requires_grad


def _is_gradient(tensor: TensorVariable) -> bool:
    """Whether a pass made this tensor, which may thus be a seed or another gradient."""
    return (
        not tensor.twins and tensor.cases is None and any(node.differentiates for node in tensor.node.inputs)
    )


def reach(
    t: api.Tracer, outputs: list[Any], wanted: Sequence[TensorVariable], keeps: bool, creates: bool
) -> tuple[set[TensorVariable], Hooks]:
    """The tensors that a backward pass gives a gradient: of `wanted`, the leaves, and the
    hooked or retained.
    """
    recording = t.recording
    marked = [*recording.retained, *[tensor for tensor, _ in recording.hooks]]
    for tensor in *outputs, *wanted, *marked:
        meta_of(t, tensor)
        if tensor in (*wanted, *marked) or not _is_gradient(tensor):
            require_known_identity(tensor)
    path = reached_from(recording.root, [output.node for output in outputs])
    if (
        recording.in_subgraph
        or recording.in_backward
        or recording.has_own_gradients
        or path & recording.spent
    ):
        reason = "A backward pass is run in a branch, twice, or with gradients that the trace cannot follow."
        raise api.UnsupportedCall(reason, HINT)
    calls = list(Graph(nodes=sorted(path, key=lambda node: node.serial)).walk())
    for target in {id(call.target): call.target for call in calls}.values():
        require_current_state(t, target)
    has_functions = _trace_own_backwards(t, calls)
    outside = _outside_tensors(t)
    names = _names_of(t, [*outside, *recording.leaves, *wanted, *marked])
    reached, fired = _tried(t, outputs, [x for x in dict.fromkeys(names.values()) if x.meta.requires_grad])
    if any(call.target in (COND, WHILE_LOOP) for call in calls):
        _require_same_on_every_path(t, outputs, names, reached, bool(has_functions or recording.hooks))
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
    ends = {tensor for tensor in reached if is_leaf(tensor) or tensor not in marked}
    recording.spent |= set() if keeps else {node for node in path if names.get(node) not in ends}
    return reached, Hooks.among(t, fired)


def _has_history(t: api.Tracer, tensor: TensorVariable) -> bool:
    is_plain = api.known_truth(t, api.query(t, _torch.is_plain_leaf, tensor))
    return not (is_plain or api.known_truth(t, api.query(t, _IS_LEAF, tensor)))


def _trace_own_backwards(t: api.Tracer, calls: list[Node]) -> bool:
    """Whether there are any, as an `autograd.Function` has."""
    checks = [check for call in calls if (check := call.rules.before_backward)]
    t.recording.in_backward = True
    try:
        for check in checks:
            check(t, has_changes_beside_gradients(t))
    finally:
        t.recording.in_backward = False
    return bool(checks)


def _outside_tensors(t: api.Tracer) -> list[TensorVariable]:
    tensors = [cast(Any, x) for x in t.heap.outside.values() if issubclass(type(x), TensorVariable)]
    return [tensor for tensor in tensors if is_undecided(tensor) or tensor.meta]


def _names_of(t: api.Tracer, tensors: Sequence[TensorVariable]) -> dict[Node, TensorVariable]:
    """An operation that gives its operand renames it, so a tensor may have had several nodes."""
    wanted = set(tensors)
    earlier = {node: tensor for tensor, node in t.recording.renamed if tensor in wanted}
    return earlier | {tensor.node: tensor for tensor in tensors}


def _require_quiet_hooks(t: api.Tracer, leaf: TensorVariable, creates: bool) -> None:
    """The hooks that a leaf has from before the call really run, ahead of its changes to Python's state."""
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


def _tried(
    t: api.Tracer, outputs: list[Any], candidates: list[TensorVariable]
) -> tuple[set[TensorVariable], list[int]]:
    """Not all that is computed from a tensor gives it a gradient, so the pass is tried on fake tensors.

    Also gives the places of the call's hooks, in the order in which they fire.
    """
    if not candidates:
        return set(), []
    fired: dict[int, Any] = {}
    try:
        with rehearsing(t, [tensor.node for tensor in (*outputs, *candidates)]) as fakes:
            roots, wanted = fakes[: len(outputs)], dict(zip(candidates, fakes[len(outputs) :]))
            for place, (tensor, _) in enumerate(t.recording.hooks):
                wanted[tensor].register_hook(functools.partial(_note, fired, place))
            seeds = list(map(torch.ones_like, roots))
            found = torch.autograd.grad(roots, [*wanted.values()], seeds, allow_unused=True)
    except Exception as error:
        raise api.UnsupportedCall(f"A backward pass fails on fake tensors: {error}", HINT) from None
    if any(gradient is None for gradient in fired.values()):
        raise api.UnsupportedCall("A hook fires with no gradient, on a result that is not used.", HINT)
    return {tensor for tensor, gradient in zip(candidates, found) if gradient is not None}, [*fired]


def _note(fired: dict[int, Any], place: int, gradient: Any) -> None:
    fired[place] = gradient


def _require_same_on_every_path(
    t: api.Tracer,
    outputs: list[Any],
    names: dict[Node, TensorVariable],
    reached: set[TensorVariable],
    runs_python: bool,
) -> None:
    """Refuse unless every path of the branches gives gradients to the same tensors as the one
    that was tried.
    """
    bounds = reached_on_every_path(t.recording.root, [output.node for output in outputs], {*names})
    if runs_python or any({names[node] for node in bound} != reached for bound in bounds):
        raise api.UnsupportedCall("Which tensors get a gradient may depend on a branch on data.", HINT)
