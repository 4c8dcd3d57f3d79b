"""A compiler's branch or loop copies a tensor that Python passes on. This refuses where that would show."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, cast

from ...variables import ChoiceVariable, TensorVariable, Variable
from ...variables.choices import Condition, is_undecided
from ..errors import SideEffect, Unsupported
from ..heap import images
from ..heap.identity import storage_of
from ..ir.graph import Graph, Node
from ..ir.metadata import Storage
from ..tracer import Tracer

_HINT = 'Clone it first, or use backend="eager".'


def require_unseen_writes(t: Tracer) -> None:
    """A write to one of two tensors that may share memory would miss the other."""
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
        is_relaid = written.has_views and getattr(object.__getattribute__(tensor, "meta"), "vague", True)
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


def _memories(
    tensor: Any, leaving: Collection[TensorVariable], when: frozenset[Condition] = frozenset()
) -> Iterator[tuple[Storage, frozenset[Condition]]]:
    """Those that a result may have in plain Python, and when, but for the cases that the replay puts back."""
    storage, cases = storage_of(tensor), None if is_undecided(tensor) else tensor.cases
    if storage is not None:
        yield from ((memory, when) for memory in ([storage] if cases else storage.memories()))
    if cases is None:
        return
    for truth in True, False:
        if (case := cases.given(truth)).source is None and case not in leaving:
            yield from _memories(case, leaving, when | {Condition(cases.test, truth)})


def _reached_if(roots: list[Any], condition: Condition) -> set[Variable]:
    def is_settled(value: Any) -> bool:
        return type(value) is ChoiceVariable and getattr(value.undecided, "test", None) is condition.test

    found: set[Variable] = set()
    while roots:
        new: list[Any] = [
            part for part in images.reachable(roots, lambda part: not is_settled(part)) if part not in found
        ]
        found.update(new)
        roots = [part.undecided.given(condition.truth) for part in new if is_settled(part)]
    return found


def _never_both(roots: list[Any], first: Variable, second: Variable) -> bool:
    """Whether the two leave the trace only in different cases of one test."""
    choices: list[Any] = [
        part for part in images.reachable(roots, lambda part: True) if type(part) is ChoiceVariable
    ]
    tests = dict.fromkeys(filter(None, [getattr(choice.undecided, "test", None) for choice in choices]))
    return first.source is None and any(
        not any({first, second} <= _reached_if(roots, Condition(test, truth)) for truth in (True, False))
        for test in tests
    )


def require_unshared_results(t: Tracer, result: Variable, leaving: Collection[TensorVariable]) -> None:
    """The caller could tell a copy from a view of an input, or of another result."""
    roots = [result, *t.heap.mutated.values(), *[event.args for event in t.journal.events]]
    owners: dict[Storage, list[tuple[Variable, frozenset[Condition]]]] = defaultdict(list)
    for tensor in dict.fromkeys([*_outside(t), *leaving]):
        for memory, when in _memories(tensor, leaving):
            is_split = memory.split_at is not None and memory is storage_of(tensor)
            for owner, its_when in owners[memory]:
                is_apart = owner is not tensor and (is_split or storage_of(owner) is not storage_of(tensor))
                is_apart = is_apart and not any(~condition in its_when for condition in when)
                if is_apart and not _never_both(roots, owner, tensor):
                    reason = "A result of a branch, loop or reshape may share memory with an input or result."
                    raise Unsupported(reason, _HINT)
            owners[memory].append((tensor, when))
