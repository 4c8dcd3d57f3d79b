"""Generating the Python code that replays a trace's net changes to outside objects."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from ...variables import (
    CellVariable,
    ConstDictVariable,
    GeneratorVariable,
    IteratorVariable,
    ListVariable,
    ObjectVariable,
    SetVariable,
    Source,
    Variable,
)
from ...variables.choices import Condition, alternatives, is_open
from ...variables.snapshots import unchanged
from ...variables.sources import ITEM
from ...variables.values import ABSENT, UNREAD
from ..errors import Unsupported
from ..heap import snapshots
from ..heap.reads import is_filled
from ..heap.writes import changed_entries, changed_items, changed_slots
from ..ir.capture_ir import Effect
from ..protocol import dicts, lists_and_sets
from .rebuild import Builder

if TYPE_CHECKING:
    from ..tracer import Tracer


_IN_SOME_CALLS = ", on some data"


def _clear_slot(field: Any, obj: object) -> None:
    if is_filled(field, obj):
        field.__delete__(obj)


class Replay:
    """Writes the code that replays a trace's side effects into a Builder, and lists them as `Effect`s."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.effects: list[Effect] = []
        self._statements: list[str] = []
        self._when: tuple[Condition, ...] = ()

    def write(self) -> list[Effect]:
        builder, t = self.builder, self.builder.t
        self._events(early=True)
        for variable in list(t.heap.mutated.values()):
            for self._when in snapshots.each_case(t, variable):  # noqa: B020
                self._changes_of(variable)
        builder.flush()
        builder.lines += self._statements
        self._events(early=False)
        return self.effects

    def _events(self, early: bool) -> None:
        for event in self.builder.t.journal.events:
            if event.early is early:
                arguments = self.builder.refs(event.args)
                self.builder.flush()
                self.builder.do(event.when, self.builder.call(event.function, arguments))
                if event.text:
                    self.effects.append(Effect(event.text + _IN_SOME_CALLS * bool(event.when)))

    def _add(
        self, statement: str, action: str, target: Source | None, when: tuple[Condition, ...] = ()
    ) -> None:
        when = self._when + when
        self._statements.append(self.builder.under(when, statement))
        self.effects.append(Effect(action + _IN_SOME_CALLS * bool(when), target))

    def _changes_of(self, variable: ObjectVariable) -> None:
        builder = self.builder
        for field, value in changed_slots(variable).items():
            if value is ABSENT:
                self._add(
                    builder.call(_clear_slot, builder.literal(field), builder.ref(variable)),
                    f"del {{}}.{field.__name__}",
                    variable.source,
                )
            else:
                builder.set_slot(builder.ref(variable), variable, field, value, self._when)
                self.effects.append(Effect(f"set {{}}.{field.__name__}", variable.source))
        if isinstance(variable, ConstDictVariable):
            self._dict(variable)
        elif isinstance(variable, ListVariable):
            self._list(variable)
        elif isinstance(variable, SetVariable) and variable.original is not None:
            self._set(variable)
        elif isinstance(variable, CellVariable) and not (
            variable.content is variable.original or unchanged(variable.original, variable.content)
        ):
            cell = f"{builder.ref(variable)}.cell_contents"
            statement = f"{cell} = {builder.ref(variable.content)}" if variable.content else f"del {cell}"
            self._add(statement, "set {}", variable.source)
        elif isinstance(variable, IteratorVariable) and variable.steps:
            self._iterator(variable)
        elif isinstance(variable, GeneratorVariable) and variable.steps:
            if variable.frame is not None:
                raise Unsupported(
                    f"The generator `{variable.source}` is left half run.", "Pass a list instead."
                )
            self._add(f"{builder.ref(variable)}.close()", "finish {}", variable.source)

    def _dict(self, mapping: ConstDictVariable) -> None:
        builder = self.builder
        if mapping.reordered:
            name = builder.ref(mapping)
            rows = [mapping.store(builder, name, *pair) for pair in dicts.pairs(builder.t, mapping)]
            clear = builder.call(mapping.base.clear, name)
            return self._add("; ".join([clear, *rows]), "reorder {}", mapping.source)
        for key, entry, change in changed_entries(mapping):
            target = Source(ITEM, mapping.source, key if type(key) in (str, int) else ...)
            for when, value in alternatives(entry) if is_open(entry) else [((), entry)]:
                if (
                    value is not None
                    and value is not UNREAD
                    and (change.moved or value is not change.original)
                ):
                    statement = self._entry(mapping, key, value, change.moved)
                    self._add(statement, "del {}" if value is ABSENT else "set {}", target, when)

    def _entry(self, mapping: ConstDictVariable, key: Any, value: Variable, moved: bool) -> str:
        builder = self.builder
        if mapping.owner is not None:
            where = builder.ref(mapping.owner), builder.key(key)
            if value is ABSENT:
                return builder.call(type.__delattr__, *where)
            return builder.call(type.__setattr__, *where, builder.ref(value))
        where = builder.ref(mapping), builder.key(key)
        delete = builder.call(mapping.base.__delitem__, *where)
        remove = f"{builder.call(dict.__contains__, *where)} and {delete}"
        if value is ABSENT:
            return remove
        return f"{remove}; " * moved + mapping.store(builder, where[0], key, value)

    def _list(self, sequence: ListVariable) -> None:
        builder = self.builder
        kept, added = changed_items(sequence)
        if kept is None and not added:
            return
        name, base = builder.ref(sequence), deque if issubclass(sequence.cls, deque) else list
        if kept is None:
            self._add(
                builder.call(base.extend, name, builder.items(added)),
                "append to {}" if lists_and_sets.has_spans(sequence) else f"append {len(added)} to {{}}",
                sequence.source,
            )
        elif base is deque and sequence not in builder.t.heap.restructured:
            for index, pair in enumerate(zip(sequence.original or (), sequence.items or ())):
                if not unchanged(*pair):
                    statement = builder.call(deque.__setitem__, name, str(index), builder.ref(pair[1]))
                    self._add(statement, f"set {{}}[{index}]", sequence.source)
        elif base is deque:
            refill = builder.call(deque.extend, name, builder.items(sequence.items or ()))
            self._add(f"{builder.call(deque.clear, name)}; {refill}", "rewrite {}", sequence.source)
        else:
            self._add(
                f"list.__setitem__({name}, slice({kept}, None), {builder.items(added)})",
                f"set {{}}[{kept}:]",
                sequence.source,
            )

    def _set(self, container: SetVariable) -> None:
        builder = self.builder
        # With their types, since 1.0 may have taken the place of 1.
        before, after = (
            {(type(key), key) for key in keys} for keys in (container.original or (), container.members or ())
        )
        for method, text, members in (
            ("discard", "remove from {}", before - after),
            ("add", "add to {}", after - before),
        ):
            for _, member in members:
                self._add(
                    f"set.{method}({builder.ref(container)}, {builder.key(member)})", text, container.source
                )

    def _iterator(self, iterator: IteratorVariable) -> None:
        t = self.builder.t
        if id(iterator.walks) in t.heap.mutated:
            raise Unsupported(f"The list that the iterator `{iterator.source}` walks is changed too.")
        statement = f"[next({self.builder.ref(iterator)}, None) for _ in range({iterator.steps})]"
        self._add(statement, f"advance {{}} by {iterator.steps}", iterator.source)


def effects_of(t: Tracer) -> list[Effect]:
    """The side effects that a capture of this trace would replay after its graph."""
    return Replay(Builder(t)).write()
