"""A compiler's branch or loop copies a tensor that Python passes on. This refuses where that would show."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from ...variables import TensorVariable
from ...variables.choices import is_undecided
from ..errors import SideEffect, Unsupported
from ..heap.identity import storage_of, twins_of
from ..ir.graph import Graph, Node
from ..ir.metadata import Storage
from ..tracer import Tracer

_HINT = 'Clone it first, or use backend="eager".'


def require_unseen_writes(t: Tracer) -> None:
    """A write to one of two tensors that may be the same would miss the other."""
    for serial, tensor, location in t.recording.doubtful_writes:
        twins = twins_of(tensor)
        if not twins or any(
            twin.source is not None or _is_used_from(t.recording.root, serial, twin) for twin in twins
        ):
            refusal = SideEffect(
                "A tensor is written in place that a branch or a loop may have passed on.", _HINT
            )
            refusal.location = location
            raise refusal


def _is_used_from(root: Graph, serial: int, tensor: TensorVariable) -> bool:
    own, storage = object.__getattribute__(tensor, "node"), storage_of(tensor)
    used = [
        *root.outputs,
        *[part for node in root.walk() if node.serial >= serial - 1 for part in node.inputs],
    ]
    return any(type(part) is Node and (part is own or part.storage is storage) for part in used)


def _memories(tensor: Any, leaving: Collection[TensorVariable]) -> Iterator[Storage | None]:
    """Those that a result may have in plain Python, but for the cases that the replay puts back."""
    yield storage_of(tensor)
    if is_undecided(tensor):
        return
    if tensor.cases is None:
        root = tensor.base or tensor
        yield from map(storage_of, twins_of(root) if root.ambiguous else ())
        return
    for case in tensor.cases.if_true, tensor.cases.if_false:
        if case.source is None and case not in leaving:
            yield from _memories(case, leaving)


def require_unshared_results(t: Tracer, leaving: Collection[TensorVariable]) -> None:
    """The caller could tell a copy from a view of an input, or of another result."""
    owners = {storage_of(tensor): storage_of(tensor) for tensor in leaving} | {
        storage_of(tensor): storage_of(tensor)
        for tensor in t.heap.outside.values()
        if issubclass(type(tensor), TensorVariable)
    }
    for tensor in leaving:
        for memory in filter(None, _memories(tensor, leaving)):
            if owners.setdefault(memory, storage_of(tensor)) is not storage_of(tensor):
                raise Unsupported(
                    "A result of a branch or a loop may share memory with an input or another result.", _HINT
                )
