"""Hooks on the weights and other leaves that compiled code takes.

Plain autograd runs a leaf's hooks as soon as its gradient is complete, between the backward's operations. A
compiled backward has no such moment, so a piece runs eagerly while one of its leaves has a hook. A hook that
is set after the call comes too late for that, and is left to `order_and_watch`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .. import _torch
from .written_inputs import Fingerprint

_MOST_REMEMBERED = 2**16
_FIRST = 2**64 - 1  # The sequence number of every AccumulateGrad node. The engine runs the highest first.
_WRITTEN_BY_A_HOOK = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: "
    "a hook that was set after the call has written an input of compiled code. Set the hook before the call."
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


def order_and_watch(nodes: Sequence[Any], casts: Sequence[Any], saved: Sequence[torch.Tensor]) -> None:
    """Make the running pass call hooks in plain autograd's order, and raise if one writes a tensor too early.

    `nodes` get the gradients of a piece's inputs, in that order. Some are autocast's `casts` of weights.
    Plain autograd may read a `saved` input until its own gradient arrives, and would then see a write that
    the compiled backward has missed.
    """
    ends = {node: node.next_functions[0][0] if node in casts else node for node in nodes}
    leaves = {node: end.variable for node, end in ends.items() if hasattr(end, "variable")}
    if not any_is_hooked(list(leaves.values())):
        return
    unread = {id(tensor): Fingerprint.of(tensor) for tensor in saved}
    for rank, (node, leaf) in enumerate(leaves.items()):
        _torch.set_sequence_number(node, _FIRST - rank)
        _on_arrival(ends[node], [unread.pop(id(leaf))] if id(leaf) in unread else [])
    _torch.after_the_pass(functools.partial(_verify, list(unread.values())))


def _on_arrival(node: Any, fingerprints: list[Fingerprint]) -> None:
    this_pass = _torch.current_pass()

    def arrive(gradient: torch.Tensor) -> None:
        handle.remove()
        _torch.set_sequence_number(node, _FIRST)
        if _torch.current_pass() == this_pass:  # One that has failed leaves its hooks behind.
            _verify(fingerprints)

    handle = _torch.register_first_hook(node.variable, arrive)


def _verify(fingerprints: list[Fingerprint]) -> None:
    if any(fingerprint.shows_a_write() for fingerprint in fingerprints):
        raise RuntimeError(_WRITTEN_BY_A_HOOK)
