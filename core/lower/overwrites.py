"""Writes that autograd does not notice, to a tensor that it has saved.

It misses them if the write or the read goes through `.data`, or if a norm updates its running statistics.
Its backward then reads the new data, and a compiled one the old.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from .. import _torch
from ..errors import Unsupported, located
from ..ir.graph import Graph, Node
from ..ir.metadata import TensorMeta
from ..tensors.rehearsal import history, rehearsing
from .gradients import data_behind, is_data, name_of, reached_from
from .snapshots import is_recorded

if TYPE_CHECKING:
    from ..tracer import Tracer

_REASON = "A tensor that a backward pass will read is written in a way that autograd does not notice."
_HINT = 'Write it after the pass, give the earlier operation a clone, or use backend="eager".'


class _Memories:
    """Names the memory of a node. Two inputs may have the same."""

    def __init__(self, t: Tracer) -> None:
        tensors = [(node, real) for node, _, real in t.recording.inputs if type(node.value) is TensorMeta]
        self.outside = {node.storage or node: _torch.storage_id(real) for node, real in tensors}

    def of(self, node: Node) -> object:
        return self.outside.get(node.storage or node, node.storage or node)

    def is_updated_by_norm(self, memory: object, node: Node) -> bool:
        is_norm = node.writes and any(name in name_of(node) for name in ("batch_norm", "instance_norm"))
        return bool(is_norm) and memory in map(self.of, node.writes)


def require_saved_data_kept(t: Tracer, root: Graph) -> None:
    if not t.recording.writes:
        return
    memories = _Memories(t)
    unwatched = {memories.of(node.args[0]) for node in root.walk() if is_data(node)}
    users: dict[object, list[Node]] | None = None
    for place, writer in enumerate(root.nodes):
        users = None if writer.differentiates else users
        for node in writer, *[inner for body in writer.bodies for inner in body.walk()]:
            for target in () if node.differentiates else node.writes:
                if (memory := memories.of(target)) in unwatched or memories.is_updated_by_norm(memory, node):
                    users = _awaiting_backward(root, place, memories) if users is None else users
                    earlier = [user for user in users.get(memory, ()) if user.serial < writer.serial]
                    if _is_saved(t, memory, earlier, place, memories):
                        raise located(Unsupported(_REASON, _HINT), (data_behind(target) or node).location)


def _awaiting_backward(root: Graph, place: int, memories: _Memories) -> dict[object, list[Node]]:
    """The operations that a pass after `place` may go through, by the memory that they read or give."""
    passes = [(at, node) for at, node in enumerate(root.nodes) if node.differentiates and node.args[2:]]
    later = [output for at, node in passes if at > place for output in node.args[0]]
    freed = [node for at, node in passes if at < place and node.frees]
    left = reached_from(root, [end for end in (*root.outputs, *root.inputs) if type(end) is Node])
    users = collections.defaultdict[object, list[Node]](list)
    for node in reached_from(root, later) | (left - reached_from(root, freed)):
        for memory in (
            set(map(memories.of, (node, *node.inputs))) if node.target and is_recorded(node) else ()
        ):
            # A norm saves the statistics that it updates, but its backward does not read them.
            if not memories.is_updated_by_norm(memory, node):
                users[memory].append(node)
    return users


def _is_saved(t: Tracer, memory: object, users: list[Node], place: int, memories: _Memories) -> bool:
    # Of the operations with bodies, only a Function shows what it has saved.
    if not users or any(node.bodies and not hasattr(node.target, "before_backward") for node in users):
        return bool(users)
    parts = [part for node in users for part in (node, *node.inputs) if memories.of(part) == memory]
    try:
        with rehearsing(t, [*parts, *users], before=place) as fakes:
            steps = set().union(*map(history, _tensors(fakes[len(parts) :])))
            if any(type(step).__name__ == "CopySlices" for step in steps):
                return True  # It hides what a write to a view has saved.
            saved = {_torch.storage_id(tensor) for step in steps for tensor in _tensors(_kept_by(step))}
            return not saved.isdisjoint(map(_torch.storage_id, _tensors(fakes[: len(parts)])))
    except Exception:
        return True


def _kept_by(step: Any) -> list[Any]:
    if hasattr(step, "saved_tensors"):  # It is a Function's `ctx`.
        return [
            step.saved_tensors,
            *[value for name, value in vars(step).items() if "_rehearsed" not in name],
        ]
    return [getattr(step, name) for name in dir(step) if name.startswith("_saved_")]


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list | dict):
            yield from _tensors(value.values() if isinstance(value, dict) else value)
