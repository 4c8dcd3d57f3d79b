"""Gradients of a compiled graph of which the caller uses only some results.

AOTAutograd's one backward takes zeros for the rest. So it gives zeros where Python leaves None, and may make
NaN of a zero and an infinite slope. A hook on its node puts the first right, and refuses the second.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from .. import _torch
from ..errors import GraphFailed
from .unreached import hide_none, is_compiled, meets_a_function, skip_if_given_nothing

_HINT = 'Return only what the loss needs, detach the rest, or use backend="eager".'
_INNER = "A compiled graph cannot give the gradient of a result that it uses itself."


@attrs.define
class _Passed:
    """Notices a pass that ends at such a result, as `autograd.grad` does, and so misses a part of it."""

    is_awaited: bool = False

    def expect(self, gradient: Any) -> None:
        self.is_awaited = True
        _torch.execution_engine.queue_callback(self._check)

    def _check(self) -> None:
        if self.is_awaited:
            raise GraphFailed(_INNER, _HINT)


@attrs.frozen
class History:
    """What a gradient from one output may reach, by place."""

    inputs: frozenset[int]
    outputs: frozenset[int]


@attrs.define(eq=False)
class WithUnusedResults:
    """Calls compiled code. `histories` has the outputs that require grad."""

    compiled: Callable[..., Any]
    histories: dict[int, History]
    expects_overflow: bool
    _edges: list[frozenset[int]] | None = None  # For each gradient that the node gives, the inputs it is for.

    def __call__(self, *inputs: Any) -> Any:
        before = [_edge_of(value) for value in inputs] if self._edges is None else []
        outputs = self.compiled(*inputs)
        node, slots = None, {}
        for place in self.histories:
            found, slot = _compiled_edge(outputs[place], inputs)
            if found is not None:
                node, slots[place] = found, slot
        if node is not None:
            if self._edges is None:
                self._edges = _places_of(node, before)
                _prepare_backward(node)
            inner = {
                place for history in self.histories.values() for place in history.outputs if place in slots
            }
            held = {place: weakref.ref(outputs[place]) for place in inner}
            watch = _Passed()
            for place in inner:
                outputs[place].register_hook(watch.expect)
            node.register_hook(functools.partial(self._correct, slots, held, watch))
        elif self._edges is None and torch.is_grad_enabled():
            self.histories, self._edges = {}, []  # The backend left each operator its own node.
        return outputs

    def _correct(
        self, slots: dict[int, int], held: dict[int, Any], watch: _Passed, gradients: Any, incoming: Any
    ) -> Any:
        watch.is_awaited = False
        given = {slot for slot, gradient in enumerate(incoming) if gradient is not None}
        if not given <= set(slots.values()):  # Some come through an input that was written in place.
            return None
        node = _torch.current_autograd_node()
        if not vars(node).pop("is_unreached", False) and not given:
            self._require_same_for_any_result(node)
        used = [self.histories[place] for place, slot in slots.items() if slot in given]
        reached = frozenset().union(*[history.inputs for history in used])
        passed = frozenset().union(*[history.outputs for history in used])
        for place in passed & held.keys():
            if (output := held[place]()) is not None and _torch.awaits_gradient(output):
                raise GraphFailed(_INNER, _HINT)
        idle = [
            self.histories[place]
            for place, slot in slots.items()
            if slot not in given and place not in passed
        ]
        exposed = reached & frozenset().union(*[history.inputs for history in idle])
        pairs = list(zip(gradients, self._edges or ()))
        doubtful = [gradient for gradient, places in pairs if places & exposed and not self.expects_overflow]
        if _has_nan(doubtful) and _is_finite(incoming):
            raise GraphFailed(
                "A gradient is NaN, and a result that the loss does not use may be the cause.", _HINT
            )
        kept = tuple(None if places and not places & reached else gradient for gradient, places in pairs)
        if not any(map(operator.is_not, kept, gradients)):
            return None
        edges = zip(node.next_functions, kept)
        hide_none(
            [following for (following, _), gradient in edges if gradient is None], is_unreached=bool(given)
        )
        return kept

    def _require_same_for_any_result(self, node: Any) -> None:
        """The pass has brought only None, so nothing tells through which result it came."""
        common = frozenset.intersection(*[history.inputs for history in self.histories.values()])
        edges = zip(node.next_functions, self._edges or ())
        if meets_a_function(following for (following, _), places in edges if not places & common):
            raise GraphFailed(
                "A result gets None as its gradient, and a Function lies behind only some.", _HINT
            )


@attrs.define(eq=False)
class WithOneResult:
    """Calls compiled code of which only the output at `place` requires grad."""

    compiled: Callable[..., Any]
    place: int
    _is_new: bool = True

    def __call__(self, *inputs: Any) -> Any:
        outputs = self.compiled(*inputs)
        if self._is_new:
            self._is_new = False
            if (node := _compiled_edge(outputs[self.place], inputs)[0]) is not None:
                _prepare_backward(node)
        return outputs


def ready_for_none(compiled: Callable[..., Any], place: int, /, *inputs: Any) -> Any:
    """Calls a whole graph with one such output, to which a Function of the caller's may give no gradient."""
    outputs = compiled(*inputs)
    if (node := _compiled_edge(outputs[place], ())[0]) is not None:
        node.register_prehook(skip_if_given_nothing)
    return outputs


def _prepare_backward(node: Any) -> None:
    _torch.allow_repeated_backward(node)
    _torch.resolve_lazy_gradients(node)


def _edge_of(value: Any) -> object:
    is_computed = isinstance(value, torch.Tensor) and value.grad_fn is not None
    return (value.grad_fn, value.output_nr) if is_computed else id(value)


def _places_of(node: Any, inputs: list[object]) -> list[frozenset[int]]:
    places: dict[object, frozenset[int]] = {}
    for place, edge in enumerate(inputs):
        places[edge] = places.get(edge, frozenset()) | {place}
    edges = [id(edge[0].variable) if hasattr(edge[0], "variable") else edge for edge in node.next_functions]
    return [places.get(edge, frozenset()) for edge in edges]


def _compiled_edge(output: torch.Tensor, inputs: Sequence[Any]) -> tuple[Any, int]:
    """The node and the slot behind an output. One that is a view is made outside the node."""
    base = _torch.base_of(output)
    if base is not None and output.grad_fn is not None and not is_compiled(output.grad_fn):
        output = base
    node = output.grad_fn
    if not is_compiled(node) or any(getattr(value, "grad_fn", None) is node for value in inputs):
        return None, 0
    return node, output.output_nr


def _has_nan(gradients: list[Any]) -> bool:
    sums = [part.sum().isnan() for part in gradients if part is not None]
    return any(map(bool, sums))


def _is_finite(gradients: Any) -> bool:
    return all(bool(part.isfinite().all()) for part in gradients if part is not None)


class _Spent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, cause: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise RuntimeError("Trying to backward through the graph a second time.")


def spent(tensor: torch.Tensor) -> torch.Tensor:
    """Give a tensor the kind of history that a backward pass leaves behind."""
    with torch.enable_grad():
        return _Spent.apply(tensor.data, torch.empty((), requires_grad=True))  # type: ignore[no-any-return]
