"""Variables for tuples, lists and sets. Each keeps its contents in a real container, and so acts as one."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from .choices import Cases, Condition
from .objects import ObjectVariable, raw_field
from .snapshots import Members, Snapshot, Span, has_spans
from .values import OpaqueVariable, SymNumberVariable, Variable

if TYPE_CHECKING:
    from ..core.lower.rebuild import Builder


@attrs.define(eq=False, weakref_slot=False, repr=False)
class TupleVariable(ObjectVariable):
    items: tuple[Variable, ...]
    host_key: tuple[Any, ...] | None = None  # If it came out of a dict or a set.
    # The older tuples that it may be, or the refusal for asking.
    cases: Cases[Variable] | Exception | None = None

    links = ("cases",)

    def snapshot(self) -> Snapshot:
        return self.snapshot_with(items=self.items)  # They change only from a choice to its case.

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self.items = snapshot.items

    def blank(self) -> ObjectVariable:
        return TupleVariable(self.cls, ())

    def express(self, builder: Builder) -> str:
        if isinstance(self.cases, Cases) and builder.keeps_identities:
            return builder.build(self, builder.choose(self.cases))
        return builder.build(self)

    def create(self, builder: Builder) -> str:
        items = f"({builder.refs(self.items)})"
        return items if self.cls is tuple else builder.allocate(self, items)


@attrs.frozen
class Either(Span):
    """A span of a list whose items are `if_true` or `if_false`, depending on a branch on data."""

    test: SymNumberVariable
    if_true: tuple[ListItem, ...]
    if_false: tuple[ListItem, ...]
    refusal: Exception = attrs.field(eq=False)

    def held(self) -> list[Any]:
        return [self.test, self.if_true, self.if_false]


@attrs.define(eq=False)
class Run(Span):
    """A span of a list whose items a loop on data appends. They are a real list when the graph runs."""

    items: OpaqueVariable
    samples: list[Variable] = attrs.Factory(list)  # One for each append in the loop's round.
    open: bool = True  # The round is being traced.

    def held(self) -> list[Any]:
        return [self.items]


ListItem: TypeAlias = Variable | Either | Run


@attrs.define(eq=False, weakref_slot=False, repr=False)
class ListVariable(ObjectVariable):
    """A list or a deque.

    `items` is None for an outside one until they are needed, and for one whose length depends on the data.
    Appending works without them: the contents are then the `original` items, if it `keeps_original`, followed
    by the `appended` parts.
    """

    items: list[Variable] | deque[Variable] | None
    original: list[Variable] | None = None
    appended: list[ListItem] | None = None
    keeps_original: bool = True

    def snapshot(self) -> Snapshot:
        only_appended = self.items is None and self.keeps_original and self.source is not None
        items = self.appended or () if self.items is None else self.items
        return self.snapshot_with(only_appended, getattr(self.items, "maxlen", None), items=items)

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        _, only_appended, maxlen = snapshot.form
        self.items, self.appended, self.keeps_original = None, list(snapshot.items), only_appended
        if not only_appended and not has_spans(snapshot.items):
            self.items = (
                deque(snapshot.items, maxlen) if issubclass(self.cls, deque) else list(snapshot.items)
            )
            self.appended = None

    def net(self, snapshot: Snapshot) -> Snapshot:
        snapshot, original = ObjectVariable.net(self, snapshot), raw_field(self, "original")
        cls, only_appended, _ = snapshot.form
        if original is None or not only_appended:
            return snapshot
        maxlen = getattr(self.real, "maxlen", None) if issubclass(cls, deque) else None
        return attrs.evolve(snapshot, form=(cls, False, maxlen), items=(*original, *snapshot.items))

    def blank(self) -> ObjectVariable:
        return ListVariable(self.cls, None)

    def create(self, builder: Builder) -> str:
        return "[]" if self.cls is list else builder.allocate(self)

    def fill(self, builder: Builder, name: str, when: tuple[Condition, ...]) -> None:
        items = builder.items_of(self)
        if isinstance(self.items, deque):
            builder.do(when, builder.call(deque.__init__, name, items, builder.literal(self.items.maxlen)))
        elif items != "[]":
            builder.do(when, f"list.extend({name}, {items})")


@attrs.define(eq=False, weakref_slot=False, repr=False)
class SetVariable(ObjectVariable):
    """A set or frozenset. An outside one has no `members` until they are needed."""

    members: set[Any] | frozenset[Any] | None
    original: list[Any] | None = None
    shuffled: bool = False  # It is a copy, which need not iterate as the real set does.

    def snapshot(self) -> Snapshot:
        return self.snapshot_with(None if self.members is None else Members(self.members))

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        keys = snapshot.form[1].keys if snapshot.form[1] else self.original
        if self.members is not None and keys is not None and Members(keys) != Members(self.members):
            self.members, self.shuffled = set(keys), True

    def net(self, snapshot: Snapshot) -> Snapshot:
        snapshot, original = ObjectVariable.net(self, snapshot), raw_field(self, "original")
        if original is None or snapshot.form[1] is not None:
            return snapshot
        return attrs.evolve(snapshot, form=(snapshot.form[0], Members(original)))

    def create(self, builder: Builder) -> str:
        if not issubclass(self.cls, frozenset):
            return builder.allocate(self)
        members = f"[{', '.join(map(builder.key, builder.members_of(self)))}]"
        builder.flush()
        return builder.allocate(self, members)

    def finish(self, builder: Builder, name: str) -> None:
        if not issubclass(raw_field(self, "cls"), frozenset):
            builder.fill_hashed_later(name, self)
        builder.fill_namespace(name, self)

    def insertions(self, builder: Builder, name: str, when: tuple[Condition, ...]) -> dict[Any, list[str]]:
        """For each member, the generated statements that add it to the rebuilt set called `name`."""
        members = builder.members_of(self, in_order=True)
        rows = [(key, builder.under(when, f"set.add({name}, {builder.key(key)})")) for key in members]
        return {key if type(key) is str else id(key): [row] for key, row in rows}  # No `__eq__` may run.
