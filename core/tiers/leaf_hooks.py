"""Hooks on the weights and other leaves that compiled code takes.

Plain autograd runs a leaf's hooks as soon as its gradient is complete, between the backward's operations. A
compiled backward has no such moment, so a piece runs eagerly while one of its leaves has a hook. A hook that
is set after the call comes too late for that, and is left to `order_and_watch`.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import attrs
import torch
from torch.utils.hooks import RemovableHandle

from .. import _torch
from ..ir.metadata import extent_of
from .written_inputs import Snapshot

_MOST_REMEMBERED = 2**16
_FIRST = 2**64 - 1  # The sequence number of every AccumulateGrad node. The engine runs the highest first.
_WRITTEN_BY_A_HOOK = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: "
    "a hook has written an input of compiled code. Set the hook before the compiled call begins."
)


class _Unhooked:
    """The ids of tensors that are known to have no hook, which holds until a hook is set anywhere."""

    ids: set[int] = set()  # noqa: RUF012
    since = 0


def hooks_set_so_far() -> int:
    return RemovableHandle.next_id


def are_known_unhooked(tensors: Sequence[torch.Tensor]) -> bool:
    return _Unhooked.since == RemovableHandle.next_id and _Unhooked.ids.issuperset(map(id, tensors))


def any_is_hooked(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a leaf among `tensors` has a Python hook, on itself or on its AccumulateGrad node."""
    known = _Unhooked.ids
    if _Unhooked.since != RemovableHandle.next_id or len(known) > _MOST_REMEMBERED:
        known.clear()
    with _torch.DisableTorchFunction():
        leaves = [tensor for tensor in tensors if id(tensor) not in known and tensor.is_leaf]
        is_hooked = not all(map(_torch.is_plain_leaf, leaves)) or any(map(_torch.has_node_hooks, leaves))
    known.update(() if is_hooked else map(id, tensors))
    _Unhooked.since = RemovableHandle.next_id  # Looking at a node sets hooks too.
    return is_hooked


@attrs.frozen
class Timeline:
    """When plain autograd completes the gradient of each input of a core, and when it reads each."""

    arrivals: list[int] = attrs.Factory(list)  # The places of the inputs, in order.
    reads: dict[int, list[int]] = attrs.Factory(dict)  # By place: how many arrivals come before each read.

    @classmethod
    def of_the_next_pass(cls, inputs: Sequence[Any], outputs: list[Any]) -> Timeline:
        timeline = cls()
        by_storage = collections.defaultdict(list)
        for place, value in enumerate(inputs):
            if torch.is_tensor(value):
                by_storage[_torch.storage_id(value)].append(place)

        def read(places: list[int], gradients: object) -> None:
            for place in places:
                timeline.reads.setdefault(place, []).append(len(timeline.arrivals))

        for node, saved in _torch.saved_by_node(outputs):
            places = [at for x in saved for at in by_storage[_torch.storage_id(x)] if _overlap(x, inputs[at])]
            if places:
                node.register_prehook(functools.partial(read, places))
        for place, value in enumerate(inputs):
            if getattr(value, "requires_grad", False):
                value.register_hook(lambda _, place=place: timeline.arrivals.append(place))
        return timeline


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    starts, stops = zip(extent_of(first), extent_of(second))
    return bool(max(starts) < min(stops))


def order_and_watch(
    nodes: dict[int, Any], copies: Container[Any], saved: Sequence[tuple[list[int], torch.Tensor]]
) -> None:
    """Make the running pass call hooks in plain autograd's order, and raise if one writes a tensor too early.

    `nodes` get the gradients of a piece's inputs, by their turn in its `Timeline`. Some are the nodes of
    `copies`, which stand before an input's own. Each `saved` input comes with the turn after each read.
    """
    ends = {turn: node.next_functions[0][0] if node in copies else node for turn, node in nodes.items()}
    leaves = {turn: end.variable for turn, end in ends.items() if hasattr(end, "variable")}
    if not any_is_hooked(list(leaves.values())):
        return
    first = min(turn for turn, leaf in leaves.items() if any_is_hooked([leaf]))
    last, undo = max(nodes), contextlib.ExitStack()
    last_reads = [(max((turn for turn in turns if turn <= last), default=0), x) for turns, x in saved]
    unread = [(turn, Snapshot.of(x)) for turn, x in last_reads if turn > first]
    # The engine alone holds the watch, and drops it even if the pass fails.
    watch = _Watch(unread, undo)
    weakref.finalize(watch, undo.close)
    _torch.after_the_pass(functools.partial(watch.arrive, None))  # `autograd.grad` may stop short of a node.
    for turn, node in nodes.items():
        if turn in leaves:
            _torch.set_sequence_number(node, _FIRST - turn)
            undo.callback(_torch.set_sequence_number, ends[turn], _FIRST)
            undo.enter_context(_torch.register_first_hook(leaves[turn], _arrival(watch, turn)))
        else:  # It runs after every leaf that the piece has completed.
            undo.enter_context(node.register_prehook(_arrival(watch, None)))


@attrs.define(eq=False)
class _Watch:
    unread: list[tuple[int, Snapshot]]
    undo: contextlib.ExitStack

    def arrive(self, now: int | None) -> None:
        """Compare the inputs that plain autograd has read by `now`, or all. Hooks may then write them."""
        read = [snapshot for turn, snapshot in self.unread if now is None or turn <= now]
        self.unread = [pair for pair in self.unread if now is not None and pair[0] > now]
        is_written = any(snapshot.shows_a_write() for snapshot in read)
        if now is None or is_written:  # A traceback keeps the watch alive.
            self.undo.close()
        if is_written:
            raise RuntimeError(_WRITTEN_BY_A_HOOK)


def _arrival(watch: _Watch, turn: int | None) -> Callable[[Any], None]:
    held = weakref.ref(watch)
    return lambda gradient: alive.arrive(turn) if (alive := held()) else None
