"""Writes to C-level fields and to plugins' notes, and the net change of an outside object.

Real objects are never touched: Variables change, and the net change is replayed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import attrs

from ...variables import (
    CellVariable,
    ConstantVariable,
    ConstDictVariable,
    GeneratorVariable,
    IteratorVariable,
    ListVariable,
    ObjectVariable,
    SetVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.choices import is_undecided
from ...variables.containers import ListItem
from ...variables.dicts import Change
from ...variables.snapshots import Private, unchanged
from ...variables.values import ABSENT, UNREAD
from .identity import require_known_identity
from .journal import Rebinding, will_mutate

if TYPE_CHECKING:
    from ..tracer import Tracer


T = TypeVar("T")


@attrs.frozen(eq=False)
class Slot:
    """A descriptor for object state that is not an attribute, so that it is read and replayed like one.

    `get` and `set` take the real object.
    """

    __name__: str = attrs.field(alias="name")
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], Any] | None = None

    def __get__(self, obj: object, owner: object = None) -> Any:
        return self.get(obj)

    def __set__(self, obj: object, value: object) -> None:
        assert self.set is not None
        self.set(obj, value)


def write_slot(t: Tracer, obj: ObjectVariable, field: Any, value: Variable | None) -> None:
    require_known_identity(obj)
    will_mutate(t, obj)
    if obj.slots is None:
        obj.slots = {}
    if obj.source is not None:
        obj.original_slots = {field: obj.slots.get(field, UNREAD), **(obj.original_slots or {})}
    obj.slots[field] = value or ABSENT


@attrs.frozen(eq=False)
class Note(Private, Generic[T]):
    """A key under which a model keeps a value during one trace, for the whole trace or `about` one object.

    Each side of a branch on data has its own value. Every trace, and the rest after a break, starts anew.
    """

    default: T

    def get(self, t: Tracer, about: ObjectVariable | None = None) -> T:
        """The note's value at this point of the traced program, or its default if it has not been set."""
        found = ((about or t.heap.notes).slots or {}).get(self, ABSENT)
        if found is ABSENT:
            return self.default
        return cast(T, found.value if isinstance(found, Noted) else found)

    def set(self, t: Tracer, value: T, about: ObjectVariable | None = None) -> None:
        """Set the note's value on this path. Unless it is a Variable, it must be immutable and hold none."""
        obj = about or t.heap.notes
        if obj.born < t.journal.floor:
            t.journal.save(t, obj)
        obj.slots = {**(obj.slots or {}), self: value if isinstance(value, Variable) else Noted(value)}


@attrs.frozen(eq=False)
class Knowledge(Generic[T]):
    """A key under which a model stores facts about an object that hold on all paths and survive rollback."""

    initial: Callable[[Tracer], T]

    def of(self, t: Tracer, about: ObjectVariable) -> T:
        if (self, about) not in t.heap.knowledge:
            t.heap.knowledge[self, about] = self.initial(t)
        return cast(T, t.heap.knowledge[self, about])


class Noted(ConstantVariable):
    __slots__ = ()


def changed_slots(obj: ObjectVariable) -> dict[Any, Variable]:
    slots = {field: value for field, value in (obj.slots or {}).items() if not isinstance(field, Private)}
    if obj.source is None:
        return {field: value for field, value in slots.items() if value is not ABSENT}
    originals = obj.original_slots or {}
    return {
        field: value
        for field, value in slots.items()
        if field in originals and not unchanged(originals[field], value)
    }


def changed_entries(mapping: ConstDictVariable) -> Iterator[tuple[Any, Variable, Change]]:
    for key, change in (mapping.changes or {}).items():
        value = (mapping.open_entries or {}).get(key) or mapping.entries.get(key, ABSENT)
        if not unchanged(change.original, value) or (change.moved and value is not ABSENT):
            yield key, value, change


def changed_items(sequence: ListVariable) -> tuple[int | None, list[ListItem]]:
    """The net change to an outside list: how many leading items stay (None for all), and the items after."""
    if sequence.items is None:
        return None if sequence.keeps_original else 0, sequence.appended or []
    assert sequence.original is not None
    items, kept = list(sequence.items), 0
    for before, after in zip(sequence.original, items):
        if not unchanged(before, after):
            break
        kept += 1
    return None if kept == len(sequence.original) else kept, [*items[kept:]]


def effects_on_objects(t: Tracer) -> bool:
    """Whether the trace leaves a net change in any outside object."""
    for obj in t.heap.mutated.values():
        if (
            is_undecided(obj)
            or changed_slots(obj)
            or (isinstance(obj, IteratorVariable | GeneratorVariable) and obj.steps)
        ):
            return True
        if isinstance(obj, ConstDictVariable) and (obj.reordered or any(changed_entries(obj))):
            return True
        if isinstance(obj, ListVariable) and changed_items(obj) != (None, []):
            return True
        if isinstance(obj, SetVariable) and set(obj.members or ()) != set(obj.original or ()):
            return True
        if isinstance(obj, CellVariable) and not (
            obj.content is obj.original or unchanged(obj.original, obj.content)
        ):
            return True
    return False


def tensors_in(value: Variable | None) -> tuple[TensorVariable, ...]:
    """The graph tensors in `value`, if it is one or a plain tuple of only such. Otherwise an empty tuple."""
    parts = value.items if type(value) is TupleVariable and value.cls is tuple else (value,)
    plain = all(type(part) is TensorVariable and part.meta is not None for part in parts)
    return cast(tuple[TensorVariable, ...], parts) if plain else ()


def note_rebinding(
    t: Tracer, container: ObjectVariable, key: str | int, before: Variable | None, after: Variable
) -> None:
    if before is not None and not t.recording.in_subgraph and tensors_in(before) and tensors_in(after):
        nodes = tuple(tensor.node for tensor in tensors_in(after))
        value = nodes if after.cls is tuple else nodes[0]
        t.journal.rebindings.append(Rebinding(container, key, before, after, value, t.recording.node_count))
