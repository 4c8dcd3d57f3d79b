"""The call of one piece in a graph, and when its original nodes run in place of compiled code."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch
from ..errors import TraceError
from ..ir import modes
from ..ir.graph import Graph, Node
from ..ir.metadata import TensorMeta, extent_of
from ..runtime import reruns
from ..runtime.executor import Executable
from . import cached_casts, leaf_hooks, varying_floats
from .built_in_weights import picker
from .compiled_code import Exposed, InvalidData
from .cores import Lowered
from .pieces import Piece
from .units import Unit

_is_torchs_own = torch.UntypedStorage.resizable


class PieceCall:
    """The callable that replaces one piece in a graph. It runs compiled code, or else the original nodes.

    If the compiled code fails, the original nodes are run to raise the true error.
    """

    def __init__(self, piece: Piece, lowered: Lowered, unit: Unit, exposed: Exposed, is_nested: bool) -> None:
        nodes = list(piece.nodes)
        self.unit, self.origins = unit, lowered.origins[: len(lowered.core.graph.inputs)]
        self.original = Executable(Graph(inputs=piece.inputs, nodes=nodes, outputs=piece.outputs))
        lowered.call.target = functools.partial(unit.call, exposed)
        self.around = Executable(lowered.around)
        self.grad, self.is_nested = nodes[0].modes.grad, is_nested
        # The forward of an autograd.Function begins by setting the mode.
        self.minds_grad = nodes[0].target is not modes.set_grad or unit.core.uses_autograd
        # Compiled code saves other tensors than autograd does, and a hook may count or compress them.
        self.minds_hooks = unit.core.uses_autograd and unit.target.is_checked
        memories = {target.memory for node in nodes for target in node.writes}
        self.tensors = [place for place, node in enumerate(piece.inputs) if type(node.value) is TensorMeta]
        self.written = dict.fromkeys(
            place for place in self.tensors if piece.inputs[place].memory in memories
        )
        self._picks = picker([*self.written]), picker([x for x in self.tensors if x not in self.written])
        leaves = [place for place in self.tensors if _may_be_a_learning_leaf(piece.inputs[place], is_nested)]
        self.learns = bool(leaves) and unit.core.needs_grad and unit.target.is_checked
        self._pick_leaves, self.is_hooked = picker(leaves), False
        self.casts = lowered.casts
        self._pick_weights = picker([piece.inputs.index(cast.weight) for cast in self.casts])
        self.own_blocks = len(nodes[0].modes.autocast) if lowered.casts_anew else None
        self.floats = [place for place, node in enumerate(piece.inputs) if varying_floats.is_float(node)]
        self._is_unusual = varying_floats.unusual_float_test(nodes)
        drawing = [node for node in Graph(nodes=nodes).walk() if node.random and not node.differentiates]
        acts = any(node.opaque for node in Graph(nodes=nodes).walk())
        self.can_repeat = not (unit.core.written or acts or (drawing and not unit.target.is_checked))
        # A draw is made ahead of the operations that come before it, and so of their errors.
        is_early = drawing and unit.target.is_checked and any(node.validates for node in nodes)
        self.rewinds = bool(is_early) and all(node.value.device.type == "cpu" for node in drawing)  # type: ignore[union-attr]
        # Where an error is taken to come from, if the piece cannot be run again.
        self.suspect = max(nodes, key=lambda node: (node.validates or node.has_effect, node.opaque))

    def __call__(self, *inputs: Any) -> Any:
        if (run := reruns.current()) is None:
            is_hooked = self.minds_hooks and _torch.has_saved_tensor_hooks()
            may_run_code = not is_hooked and self._may_run_code(inputs)
        elif (may_run_code := run.choice(self, self._may_run_code, inputs)) and modes.is_intercepted():
            # The pass has modes that the first run had not. They see this piece when its backward reruns it.
            with _torch.without_dispatch_modes(), _torch.without_transforms(), _torch.DisableTorchFunction():
                return self._run_code(inputs)
        return self._run_code(inputs) if may_run_code else self.original.take(list(inputs))

    def _may_run_code(self, inputs: Sequence[Any]) -> bool:
        return not (
            self.unit.is_settled
            or (self.unit.is_building and self.unit.is_waiting())
            or (self.written and (self._overlap(inputs) or _may_be_stopped_early()))
            or (self.floats and any(self._is_unusual(inputs[place]) for place in self.floats))
            or (self.is_nested and self._is_run_otherwise())
            or (self.learns and self._has_hooked_leaf(inputs))
            or (self.own_blocks is not None and cached_casts.open_blocks() > self.own_blocks)
        )

    def _run_code(self, inputs: Sequence[Any]) -> Any:
        casts = self.casts and cached_casts.from_the_cache(self.casts, self._pick_weights(inputs))
        if casts is not None:
            state = torch.get_rng_state() if self.rewinds else None
            try:
                return self.around.take([*inputs, *casts])
            except Exception as error:
                # A hook on saved tensors may raise on purpose, as a checkpoint's does to stop early.
                is_hooks = _torch.has_saved_tensor_hooks() and not isinstance(error, InvalidData)
                if is_hooks or not self.can_repeat or isinstance(error, TraceError):
                    raise
                is_backends = None if self.unit.target.is_checked else error
            modes.set_grad(self.grad)
            if state is not None:
                torch.set_rng_state(state)
            if is_backends is not None:
                self.original.take(list(inputs))
                raise is_backends  # The backend's own code may fail on purpose.
        return self.original.take(list(inputs))

    def _has_hooked_leaf(self, inputs: Sequence[Any]) -> bool:
        leaves = self._pick_leaves(inputs)
        if self.is_hooked or not leaf_hooks.are_known_unhooked(leaves):
            began, self.is_hooked = time.perf_counter(), leaf_hooks.any_is_hooked(leaves)
            if not self.is_hooked:
                self.unit.charge(began)
        return self.is_hooked

    def _is_run_otherwise(self) -> bool:
        """Whether this piece, in a higher-order op's body, runs in other modes than it was traced in.

        That is another grad mode, a dispatch mode, a transform or forward-mode AD.
        """
        is_in_another_mode = self.minds_grad and torch.is_grad_enabled() != self.grad
        return is_in_another_mode or modes.is_intercepted() or _torch.has_dual_level()

    def _overlap(self, inputs: Sequence[Any]) -> bool:
        """Whether a mutated input overlaps another input in memory. Compiled code assumes none does."""
        written, read = (list(map(torch.Tensor.untyped_storage, pick(inputs))) for pick in self._picks)
        distinct = set(map(id, written))
        # Memory that NumPy has seen cannot be resized, and may lie beneath several storages.
        if (
            len(distinct) == len(written)
            and distinct.isdisjoint(map(id, read))
            and all(map(_is_torchs_own, written))
        ):
            return False
        extents = sorted((*extent_of(inputs[place]), place in self.written) for place in self.tensors)
        end = written_end = 0
        for start, stop, is_written in extents:
            if start < stop and start < (end if is_written else written_end):
                return True
            end, written_end = max(end, stop), max(written_end, stop * is_written)
        return False


def _may_be_a_learning_leaf(node: Node, is_nested: bool) -> bool:
    meta: Any = node.value
    return bool(is_nested or meta.path_dependent or (meta.requires_grad and meta.is_leaf))


def _may_be_stopped_early() -> bool:
    """Whether a checkpoint may stop this call part way when it reruns it, so that only some writes repeat."""
    return _torch.checkpoints_hook() is not None
