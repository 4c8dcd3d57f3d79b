"""Choosing the attribute and item assignments that the eager backend makes during the graph, not after it.

Effects come last, so a rebound KV cache would hold its old and new tensors at once. Where those are large,
the graph makes the assignment itself, at its place in the program. The replay then repeats the last one.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch

from ...variables import ConstDictVariable, ListVariable, ObjectVariable, Variable
from ...variables.values import ABSENT, UNREAD
from ..heap.journal import Rebinding
from ..heap.writes import tensors_in
from ..ir.capture_ir import Rebound
from .rebuild import Builder

if TYPE_CHECKING:
    from ..tracer import Tracer


_LARGE = 2**18  # In bytes.


def early_rebindings(t: Tracer, builder: Builder) -> list[Rebound]:
    by_place: dict[tuple[ObjectVariable, str | int], list[Rebinding]] = defaultdict(list)
    for write in t.journal.rebindings:
        by_place[write.container, write.key].append(write)
    inputs = {id(real): index for index, (_, _, real) in enumerate(t.recording.inputs)} if by_place else {}
    found = []
    for (container, key), writes in by_place.items():
        first, in_order = writes[0].before, all(a.after is b.before for a, b in itertools.pairwise(writes))
        if not in_order or not _is_worth_it(first) or not _is_replaced(container, key, first):
            continue
        places = tuple(inputs[id(tensor.real)] for tensor in tensors_in(first))
        store = container.base.__setitem__ if isinstance(container, ConstDictVariable) else list.__setitem__
        values = [(write.serial, write.nodes) for write in writes]
        found.append(
            Rebound(
                builder.place_of(container), key, store, places if first.cls is tuple else places[0], values
            )
        )
    return found


def _is_worth_it(value: Variable) -> bool:
    """Whether `value` holds a large or dynamically sized input tensor, which is worth freeing early.

    All its tensors must be plain, so that a second trace after a failure can use stand-ins for them.
    """
    tensors = tensors_in(value)
    plain = all(
        tensor.source is not None
        and tensor.cls is torch.Tensor
        and not (tensor.dict or tensor.slots)
        and tensor.meta.layout is torch.strided
        for tensor in tensors
    )
    return plain and any(tensor.meta.symbolic or tensor.real.nbytes >= _LARGE for tensor in tensors)


def _is_replaced(container: ObjectVariable, key: Any, original: Variable) -> bool:
    """Whether `container[key]` held `original` before the call, and holds another value on every path."""
    if type(container) is ConstDictVariable:
        change, now = (container.changes or {}).get(key), container.entries.get(key, ABSENT)
        return (
            change is not None
            and change.original is original
            and not change.moved
            and now not in (original, UNREAD, ABSENT)
        )
    if type(container) is ListVariable and container.items is not None and container.original is not None:
        return container.original[key : key + 1] == [original] != list(container.items)[key : key + 1]
    return False
