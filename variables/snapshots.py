"""The contents of a mutable object at one moment, as plain data.

The tracer takes a snapshot before a side of a branch changes an object, restores it afterwards, and joins
the snapshots of the two sides. That of an outside object holds only what the trace has written: what the
trace has read stays true, so restoring keeps it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs

from .choices import Cases
from .values import UNREAD, ConstantVariable, Variable


class Private:
    """The key of a slot that only the tracer uses, and that no real object has."""

    __slots__ = ()


class HostKey:
    """The base of the hashable objects that stand for a Variable as a key of a real dict or set."""

    __slots__ = ("variable",)
    variable: Variable


class Span:
    """The base of the placeholders for a run of list items whose number only the running graph knows."""

    __slots__ = ()

    def held(self) -> list[Any]:
        raise NotImplementedError


class CannotRestore(Exception):
    """An object has changed in a way that cannot be undone."""


@attrs.frozen(eq=False)
class Snapshot:
    """The contents of a mutable Variable at one moment.

    Two snapshots with equal `form`, keys and length differ only in their Variables, and can be joined.
    """

    form: tuple[Any, ...] = ()  # The class, and then any state that is not a Variable.
    slots: dict[Any, Variable] = attrs.Factory(dict)
    entries: dict[Any, Variable] = attrs.Factory(dict)
    items: tuple[Any, ...] = ()  # Variables, None for an empty place, or the spans of a list.
    moved: frozenset[Any] = frozenset()  # The keys of an outside dict that have lost their place.
    divided: Cases[Snapshot] | Exception | None = None  # One for each side of a branch, and nothing else.

    @property
    def parts(self) -> list[Any]:
        return [*self.slots.values(), *self.entries.values(), *self.items]

    @property
    def keys(self) -> list[Any]:
        return list(map(typed, self.entries))

    def with_parts(self, parts: Iterable[Any]) -> Snapshot:
        rest = iter(parts)
        slots, entries = dict(zip(self.slots, rest)), dict(zip(self.entries, rest))
        return attrs.evolve(self, slots=slots, entries=entries, items=tuple(rest))

    def is_like(self, other: Snapshot) -> bool:
        return (
            self.divided is None is other.divided
            and (self.form, self.moved, len(self.items)) == (other.form, other.moved, len(other.items))
            and (list(self.slots), self.keys) == (list(other.slots), other.keys)
            and not has_spans((*self.items, *other.items))
        )

    def held(self) -> list[Any]:
        members = [key for part in self.form if type(part) is Members for key in part.keys]
        return [self.divided, *self.parts, *self.entries, *members]


class Members:
    """A set's members in iteration order. Equality ignores the order, but compares types: 1 is not True."""

    def __init__(self, members: Iterable[Any]) -> None:
        self.keys = list(members)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Members) and set(map(typed, self.keys)) == set(map(typed, other.keys))


def has_spans(items: Iterable[Any]) -> bool:
    return any(issubclass(type(item), Span) for item in items)


def typed(key: Any) -> Any:
    """A dict or set key with its type and repr added, so that equal keys such as 1 and True differ."""
    kind = type(key)
    if kind is tuple or kind is frozenset:
        return kind(map(typed, key))
    if issubclass(kind, HostKey | Variable):
        return key if issubclass(kind, Variable) else key.variable
    return key if kind is str else (kind, key, repr(key))


def unchanged(before: Any, after: Any) -> bool:
    """Whether writing `after` over `before` is known to make no difference."""
    if before is after:
        return before is not UNREAD
    if type(before) is ConstantVariable is type(after):
        before, after = before.value, after.value
        return before is after or (type(before) is type(after) in (int, str) and before == after)
    return False
