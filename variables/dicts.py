"""Variables for dicts, namespaces and their views."""

from __future__ import annotations

import itertools
import types
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import attrs

from .choices import ChoiceVariable, Condition, alternatives, is_open, is_undecided
from .objects import ObjectVariable
from .snapshots import Snapshot, typed, unchanged
from .values import ABSENT, UNREAD, Variable

if TYPE_CHECKING:
    from ..core.control.alignment import Aligner
    from ..core.lower.rebuild import Builder


@attrs.define(eq=False, weakref_slot=False)
class Change:
    """A write to one key of an outside dict: the original value, and whether the key lost its position."""

    original: Variable
    moved: bool = False


@attrs.define(eq=False, weakref_slot=False, repr=False)
class ConstDictVariable(ObjectVariable):
    """A dict, or the namespace of an instance, class or module. Its keys are known while tracing.

    Until an outside dict is `complete`, `entries` holds only the keys that were asked for.
    """

    entries: dict[Any, Variable]
    complete: bool = True
    changes: dict[Any, Change] | None = None
    owner: ObjectVariable | None = None  # The class whose namespace this is.
    measured: bool = False  # Its length was read.
    reordered: bool = False
    fixed: bool = False  # It cannot change, so reading it needs no guard.
    holder: ObjectVariable | None = None  # The object that cannot be given another `__dict__` than this.
    # Entries that a branch may have left absent or unread. They are UNREAD in `entries`.
    open_entries: dict[Any, ChoiceVariable] | None = None

    @property
    def base(self) -> Any:
        """`OrderedDict` or `dict`: the built-in class whose methods store into this dict."""
        return OrderedDict if issubclass(self.cls, OrderedDict) else dict

    def original_entries(self) -> dict[Any, Variable]:
        """What an outside dict is known to have held, or lacked, before the call."""
        known = {**self.entries, **{key: change.original for key, change in (self.changes or {}).items()}}
        return {key: value for key, value in known.items() if value is not UNREAD}

    def known_parts(self) -> list[Any]:
        return [*super().known_parts(), *self.entries.values()]

    def snapshot(self) -> Snapshot:
        values, changes = {**self.entries, **(self.open_entries or {})}, self.changes or {}
        if self.source is None or self.reordered:
            return self.snapshot_with(self.reordered, entries={key: values[key] for key in self.entries})
        moved = frozenset(key for key, change in changes.items() if change.moved)
        return self.snapshot_with(
            False, entries={key: values.get(key, ABSENT) for key in changes}, moved=moved
        )

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self.open_entries = {key: value for key, value in snapshot.entries.items() if is_open(value)} or None
        unwritten = ABSENT if self.source is None or snapshot.form[1] else UNREAD
        written = {
            key: UNREAD if is_open(value) else value
            for key, value in snapshot.entries.items()
            if value is not unwritten
        }
        if self.source is None:
            self.entries = type(self.entries)(written)
            return
        read, self.reordered = self.original_entries(), snapshot.form[1]
        self.changes = {
            key: Change(read.get(key, UNREAD), key in snapshot.moved or value is ABSENT)
            for key, value in written.items()
        }
        # The keys have been guarded, but their order is simpler to read again than to keep.
        self.measured = self.measured or self.complete
        self.complete = self.reordered
        self.entries = OrderedDict(written) if self.reordered else read | written

    def net(self, snapshot: Snapshot) -> Snapshot:
        snapshot = ObjectVariable.net(self, snapshot)
        if snapshot.form[1] or is_undecided(self):
            return snapshot
        read = self.original_entries()
        entries = {
            key: value
            for key, value in snapshot.entries.items()
            if not unchanged(read.get(key, UNREAD), value) or (key in snapshot.moved and value is not ABSENT)
        }
        return attrs.evolve(snapshot, entries=entries, moved=snapshot.moved & entries.keys())

    def align(self, aligner: Aligner, first: Snapshot, second: Snapshot) -> tuple[Snapshot, Snapshot]:
        """Give the snapshots of a branch's two sides the same keys, where their orders allow that.

        A key that only one side has written gets, in the other, the value that it holds there anyway.
        """
        both = first, second = aligner.with_same_slots(self, first, second)
        if first.form != second.form or not (self.source is None or aligner.is_outside(self)):
            return both
        # A key that one side deletes is merely absent there. One that it puts back has another place.
        put_back = [{key for key in side.moved if side.entries[key] is not ABSENT} for side in both]
        if not (put_back[0] <= second.moved and put_back[1] <= first.moved):
            return both
        only_writes = self.source is not None and not first.form[1]
        order = _interleaved(list(first.entries), list(second.entries))
        if order is None and only_writes:  # The order of writes matters only for new keys.
            shared = [key for key in first.entries if key in second.entries and key not in first.moved]
            old = [key for key in shared if aligner.had_key(self, key)]
            order = _interleaved(*[[key for key in side.entries if key not in old] for side in both])
            order = order if order is None else old + order
        if order is None:
            return both
        read, missing = (self.original_entries(), UNREAD) if only_writes else ({}, ABSENT)
        one, other = (
            attrs.evolve(
                side,
                entries={key: side.entries.get(key) or read.get(key, missing) for key in order},
                moved=first.moved & second.moved,
            )
            for side in both
        )
        return one, other

    def blank(self) -> ObjectVariable | None:
        return None if self.owner else ConstDictVariable(self.cls, type(self.entries)())

    def express(self, builder: Builder) -> str:
        return builder.build(self) if self.holder is None else f"{builder.ref(self.holder)}.__dict__"

    def create(self, builder: Builder) -> str:
        return "{}" if self.cls is dict else builder.allocate(self)

    def finish(self, builder: Builder, name: str) -> None:
        builder.fill_hashed_later(name, self)
        builder.fill_namespace(name, self)

    def insertions(self, builder: Builder, name: str, when: tuple[Condition, ...]) -> dict[Any, list[str]]:
        """For each key, the generated statements that store it in the rebuilt dict called `name`."""
        return {
            key: [
                builder.under(when + case, self.store(builder, name, key, value))
                for case, value in (alternatives(entry) if is_open(entry) else [((), entry)])
                if value is not None and value is not ABSENT
            ]
            for key, entry in self.snapshot().entries.items()
        }

    def store(self, builder: Builder, name: str, key: Any, value: Variable) -> str:
        if self.cls is dict:
            return f"{name}[{builder.key(key)}] = {builder.ref(value)}"
        return builder.call(self.base.__setitem__, name, builder.key(key), builder.ref(value))


def _interleaved(first: list[Any], second: list[Any]) -> list[Any] | None:
    """Merge two lists of keys in an order that agrees with both. None if there is no such order."""
    if first == second:
        return first if list(map(typed, first)) == list(map(typed, second)) else None
    shared = set(first) & set(second)
    ours, theirs = ([typed(key) for key in keys if key in shared] for keys in (first, second))
    if ours != theirs:
        return None
    order: list[Any] = []
    rest = iter(second)
    for key in first:
        if key in shared:
            order += itertools.takewhile(lambda other: other not in shared, rest)
        order.append(key)
    return [*order, *rest]


@attrs.define(eq=False, weakref_slot=False, repr=False)
class ViewVariable(ObjectVariable):
    """The keys, values or items of a dict, or a read-only proxy of a mapping."""

    mapping: Variable

    links = ("mapping",)

    def create(self, builder: Builder) -> str:
        if self.cls is types.MappingProxyType:
            return builder.call(self.cls, builder.ref(self.mapping))
        family, _, part = self.cls.__name__.partition("_")
        return builder.call(
            getattr(dict if family == "dict" else OrderedDict, part), builder.ref(self.mapping)
        )
