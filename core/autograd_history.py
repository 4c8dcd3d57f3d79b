"""Finds where a traced backward pass goes, and which tensors have tangents, by running on fake tensors."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ..variables import TensorVariable
from .custom_op_state import require_current_state
from .errors import UnsupportedCall
from .heap.identity import require_known_identity
from .ir.graph import COND, WHILE_LOOP, Graph, Node
from .lower.gradient_reachability import reached_from, reached_on_every_path
from .tensors.fake_run import rehearsing
from .tensors.inputs import meta_of
from .tracer import Tracer

HINT = "Return the loss, and differentiate it outside."


class History:
    """The operations that a backward pass from `outputs` goes through.

    `watched` are the tensors whose gradients are asked for, retained or hooked.
    """

    def __init__(
        self, t: Tracer, outputs: Sequence[TensorVariable], watched: Sequence[TensorVariable]
    ) -> None:
        recording = t.recording
        for tensor in *outputs, *watched:
            meta_of(t, tensor)
            if tensor in watched or not _is_gradient(tensor):
                require_known_identity(tensor)
        self._t, self._roots = t, [output.node for output in outputs]
        self._path = reached_from(recording.root, self._roots)
        is_nested = recording.in_subgraph or recording.in_backward
        if is_nested or recording.has_own_gradients or self._path & recording.spent:
            reason = (
                "A backward pass is run in a branch, twice, or with gradients that the trace cannot follow."
            )
            raise UnsupportedCall(reason, HINT)
        self._calls = list(Graph(nodes=sorted(self._path, key=lambda node: node.serial)).walk())
        self._names: dict[Node, TensorVariable] = {}
        for target in {id(call.target): call.target for call in self._calls}.values():
            require_current_state(t, target)

    def trace_own_backwards(self, has_changes: bool) -> bool:
        """Call `before_backward` for each op with its own backward, such as an `autograd.Function`.

        Each may refuse the pass. Gives whether there was any.
        """
        checks = [check for call in self._calls if (check := call.rules.before_backward)]
        self._t.recording.in_backward = True
        try:
            for check in checks:
                check(self._t, has_changes)
        finally:
            self._t.recording.in_backward = False
        return bool(checks)

    def reached(
        self, tensors: Sequence[TensorVariable], runs_python: bool
    ) -> tuple[set[TensorVariable], list[int]]:
        """Which of `tensors` get a gradient, and the indices in `recording.hooks` of hooks in firing order.

        It refuses if that depends on a branch on data, or if a pass that `runs_python` meets one.
        """
        wanted = set(tensors)
        # An operation that gives its operand renames it, so a tensor may have had several nodes.
        self._names = {node: tensor for tensor, node in self._t.recording.renamed if tensor in wanted}
        self._names |= {tensor.node: tensor for tensor in tensors}
        reached, fired = self._tried([x for x in dict.fromkeys(self._names.values()) if x.meta.requires_grad])
        if _has_branches(self._calls):
            bounds = reached_on_every_path(self._t.recording.root, self._roots, {*self._names})
            if runs_python or any({self._names[node] for node in bound} != reached for bound in bounds):
                raise UnsupportedCall("Which tensors get a gradient may depend on a branch on data.", HINT)
        return reached, fired

    def free(self, ends: Collection[TensorVariable]) -> None:
        """Record that the pass has freed its autograd graph, except at the tensors `ends`, where it stops."""
        self._t.recording.spent |= {node for node in self._path if self._names.get(node) not in ends}

    def _tried(self, candidates: list[TensorVariable]) -> tuple[set[TensorVariable], list[int]]:
        """Run the backward pass on fake tensors. Gives the candidates with a gradient, and the hooks fired.

        The graph alone cannot tell, since not all that is computed from a tensor gives it a gradient.
        """
        if not candidates:
            return set(), []
        fired: dict[int, Any] = {}
        count = len(self._roots)
        try:
            with rehearsing(self._t, [*self._roots, *[tensor.node for tensor in candidates]]) as fakes:
                roots, wanted = fakes[:count], dict(zip(candidates, fakes[count:]))
                for place, (tensor, _) in enumerate(self._t.recording.hooks):
                    wanted[tensor].register_hook(functools.partial(_note, fired, place))
                seeds = list(map(torch.ones_like, roots))
                found = torch.autograd.grad(roots, [*wanted.values()], seeds, allow_unused=True)
        except Exception as error:
            raise UnsupportedCall(f"A backward pass fails on fake tensors: {error}", HINT) from None
        if any(gradient is None for gradient in fired.values()):
            raise UnsupportedCall("A hook fires with no gradient, on a result that is not used.", HINT)
        return {tensor for tensor, gradient in zip(candidates, found) if gradient is not None}, [*fired]


def fake_tangent(t: Tracer, tensor: TensorVariable, hint: str) -> torch.Tensor | None:
    """The forward-mode tangent of `tensor`, as a fake tensor. None if it has no tangent."""
    if _has_branches(t.recording.root.nodes):
        raise UnsupportedCall("Whether a tensor has a tangent may depend on a branch on data.", hint)
    try:
        with rehearsing(t, [tensor.node]) as (fake,):
            return forward_ad.unpack_dual(fake).tangent  # type: ignore[no-any-return]
    except Exception as error:
        raise UnsupportedCall(f"A tangent cannot be followed on fake tensors: {error}", hint) from None


def _has_branches(nodes: Sequence[Node]) -> bool:
    return any(node.target in (COND, WHILE_LOOP) for node in nodes)


def _is_gradient(tensor: TensorVariable) -> bool:
    """Whether a traced backward pass made this tensor, which may thus alias a seed or another gradient."""
    return not tensor.twins and tensor.cases is None and any(x.differentiates for x in tensor.node.inputs)


def _note(fired: dict[int, Any], place: int, gradient: Any) -> None:
    fired[place] = gradient
