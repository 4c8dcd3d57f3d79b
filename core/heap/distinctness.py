"""Guards that distinct outside objects do not alias in later calls, where the trace relied on that."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from ...variables import ConstDictVariable, ObjectVariable
from ...variables.sources import PINNED, called
from ..ir.guards import EQUALS, NONE_OF

if TYPE_CHECKING:
    from ..tracer import Tracer

_SMALLEST_ADDRESS = 2**24


def count_distinct(*objects: object) -> int:
    return len(set(map(id, objects)))


def _could_notice(written: ObjectVariable, other: ObjectVariable) -> bool:
    """Whether the trace could have gone differently if `other` were the same object as `written`."""
    if type(written) is ConstDictVariable and type(other) is ConstDictVariable and not written.slots:
        return (
            other.complete
            or other.measured
            or bool(other.changes)
            or any(key in other.entries for key in written.changes or ())
        )
    return True


def guard_distinctness(t: Tracer) -> None:
    """Guard that the outside objects which the trace mutated or used as keys do not alias others.

    If they did, a write through one path would be seen through another, or two keys would become one.
    """
    if t.heap.mutated:
        by_type: dict[int, list[Any]] = defaultdict(list)
        for variable in t.heap.outside.values():
            by_type[id(type(variable.real))].append(variable)
        for cls in {id(type(variable.real)) for variable in t.heap.mutated.values()}:
            _guard_writes(t, [v for v in t.heap.mutated.values() if id(type(v.real)) == cls], by_type[cls])
    _guard_all_distinct(t, list(t.heap.hashed.values()))
    ids = t.heap.ids_as_keys
    if ids and any(
        test is EQUALS and type(value) is int and value >= _SMALLEST_ADDRESS
        for _, test, value in t.guards.rows
    ):
        for address in ids:
            _ = address.value  # An outside int could be one of these ids, so now the numbers matter.


def _guard_writes(t: Tracer, written: list[Any], alike: list[Any]) -> None:
    if len(written) > 8:
        return _guard_all_distinct(t, alike)
    for variable in written:
        others = [other.source for other in alike if other is not variable and _could_notice(variable, other)]
        if others:
            t.guards.add(variable.source, NONE_OF, others)


def _guard_all_distinct(t: Tracer, variables: list[Any]) -> None:
    sources = list({id(variable.real): variable.source for variable in variables}.values())
    if len(sources) > 1 and any(source.form is not PINNED for source in sources):
        t.guards.add(called(count_distinct, *sources), EQUALS, len(sources))
