"""Writes that autograd does not notice: through `.data`, or of a norm's running statistics.

If it has saved the tensor, its backward reads the new data. A compiled one would read the old.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from .. import _torch
from ..errors import Unsupported, located
from ..ir.graph import Graph, Node
from ..tensors.rehearsal import history, rehearsing
from .gradients import data_behind, name_of, reached_from

if TYPE_CHECKING:
    from ..tracer import Tracer

_REASON = "A tensor that a backward pass will read is written through `.data`, or by a batch norm."
_HINT = 'Write it after the pass, give the earlier operation a clone, or use backend="eager".'


def require_saved_data_kept(t: Tracer, root: Graph) -> None:
    users: dict[object, list[Node]] | None = None
    for place, writer in enumerate(root.nodes):
        users = None if writer.differentiates else users
        for node in writer, *[inner for body in writer.bodies for inner in body.walk()]:
            for target, culprit in _unnoticed_writes(node):
                users = _awaiting_backward(root, place) if users is None else users
                earlier = [
                    user
                    for user in users.get(target.storage or target, ())
                    if user.serial < writer.serial and not _updates_statistics(user, target)
                ]
                if earlier and _is_saved(t, target, earlier, place):
                    raise located(Unsupported(_REASON, _HINT), culprit.location)


def _unnoticed_writes(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each target, with the node that `compile` had best run as plain Python."""
    for target in node.writes:
        if data := data_behind(target):
            yield data, data
        elif _updates_statistics(node, target):
            yield target, node


def _updates_statistics(node: Node, target: Node) -> bool:
    """Such an operation saves them, but its backward does not read them."""
    return target in node.writes and any(name in name_of(node) for name in ("batch_norm", "instance_norm"))


def _awaiting_backward(root: Graph, place: int) -> dict[object, list[Node]]:
    """The operations that a pass after `place` may go through, by the memory that they read or give."""
    passes = [(at, node.args) for at, node in enumerate(root.nodes) if node.differentiates and node.args[3:]]
    later = [output for at, args in passes if at > place for output in args[0]]
    freed = [output for at, args in passes if at < place and not args[3] for output in args[0]]
    results = reached_from(root, [output for output in root.outputs if type(output) is Node])
    users = collections.defaultdict[object, list[Node]](list)
    for node in reached_from(root, later) | (results - reached_from(root, freed)):
        for part in (node, *node.inputs) if node.target is not None else ():
            users[part.storage or part].append(node)
    return users


def _is_saved(t: Tracer, target: Node, users: list[Node], place: int) -> bool:
    if target.graph is not t.recording.root or any(node.bodies for node in users):
        return True
    try:
        with rehearsing(t, [target, *users], before=place) as (written, *results):
            saved = [tensor for result in _tensors(results) for tensor in _saved_behind(result)]
            return _torch.storage_id(written) in map(_torch.storage_id, saved)
    except Exception:
        return True


def _saved_behind(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    for step in history(tensor):
        names = [name for name in dir(step) if name.lstrip("_").startswith("saved_")]
        yield from _tensors([getattr(step, name) for name in names if name != "saved_variables"])


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)
