"""Refusing mutations that would go wrong because torch's `cond` and `while_loop` copy what Python aliases.

A mutation of one of two such tensors would miss the other.
"""

from __future__ import annotations

import math
from typing import cast

from ...variables import TensorVariable, Variable
from ..errors import SideEffect
from ..heap.identity import storage_of
from ..ir.graph import Graph, Node
from ..ir.metadata import Storage
from ..tracer import Tracer

_HINT = "Clone it first, or use `treetrace.trace`."


def require_no_writes_to_aliases(t: Tracer) -> None:
    """Refuse a mutation of a tensor that may have a live alias in Python, but a copy once compiled."""
    root = t.recording.root
    if not t.recording.writes or not (
        t.recording.has_doubtful_copies or any(node.bodies for node in root.nodes)
    ):
        return
    last_uses = _last_uses(t, root)
    copies = {storage: storage.memories() for storage in last_uses if storage.may_be}
    for serial, tensor, location in t.recording.writes:
        written = cast(Storage, storage_of(tensor))
        memories = written.memories()
        others = memories | {copy for copy, theirs in copies.items() if theirs & memories}
        # A copy is contiguous, so what is a view of it need not be one of the tensor itself.
        is_relaid = written.has_views and getattr(
            object.__getattribute__(tensor, "meta"), "path_dependent", True
        )
        if is_relaid or any(
            (other is not written and other.since < serial <= last_uses.get(other, -1) + 1)
            or (other in memories and other.split_at is not None and other.split_at < serial)
            for other in others
        ):
            refusal = SideEffect(
                "A tensor is written in place that a branch, a loop or a reshape may have passed on.", _HINT
            )
            refusal.location = location
            raise refusal


def _outside(t: Tracer) -> list[Variable]:
    return [value for value in t.heap.outside.values() if issubclass(type(value), TensorVariable)]


def _last_uses(t: Tracer, root: Graph) -> dict[Storage, float]:
    uses = [(part.storage, node.serial) for node in root.walk() for part in node.inputs]
    kept = [output.storage for output in root.outputs if type(output) is Node] + [
        *map(storage_of, _outside(t))
    ]
    found: dict[Storage, float] = {}
    for storage, serial in *uses, *[(storage, math.inf) for storage in kept]:
        for used in (storage, *storage.also) if storage else ():
            found[used] = serial
    return found
