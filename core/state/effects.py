"""The net changes to outside objects, as Python that replays them."""

from __future__ import annotations

from collections import deque
from typing import Any

import attrs

from ...variables import (
    CellVariable,
    ConstDictVariable,
    IteratorVariable,
    ListVariable,
    ObjectVariable,
    SetVariable,
    Source,
)
from ...variables.sources import ITEM
from ...variables.values import ABSENT
from ..errors import Unsupported
from . import dicts
from .reads import is_filled
from .rebuild import Builder, dict_base
from .writes import changed_entries, changed_items, changed_slots, unchanged


@attrs.frozen(repr=False)
class Effect:
    """Something that each call does besides computing its result. It prints in the program's own names."""

    _action: str
    _target: Source | None = None

    def __str__(self) -> str:
        return self._action if self._target is None else self._action.format(self._target)

    __repr__ = __str__


def _clear_slot(field: Any, obj: object) -> None:
    if is_filled(field, obj):
        field.__delete__(obj)


class Replay:
    """Writes the effects of a trace into a Builder, and lists them."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.effects: list[Effect] = []
        self._statements: list[str] = []

    def write(self) -> list[Effect]:
        builder, t = self.builder, self.builder.t
        self._events(early=True)
        for variable in list(t.mutated.values()):
            self._changes_of(variable)
        builder.flush()
        builder.lines += self._statements
        self._events(early=False)
        return self.effects

    def _events(self, early: bool) -> None:
        for event in self.builder.t.events:
            if event.early is early:
                arguments = self.builder.refs(event.args)
                self.builder.flush()
                self.builder.lines.append(self.builder.call(event.function, arguments))
                if event.text:
                    self.effects.append(Effect(event.text))

    def _add(self, statement: str, action: str, target: Source | None) -> None:
        self._statements.append(statement)
        self.effects.append(Effect(action, target))

    def _changes_of(self, variable: ObjectVariable) -> None:
        builder = self.builder
        for field, value in changed_slots(builder.t, variable).items():
            if value is ABSENT:
                self._add(
                    builder.call(_clear_slot, builder.literal(field), builder.ref(variable)),
                    f"del {{}}.{field.__name__}",
                    variable.source,
                )
            else:
                builder.set_slot(builder.ref(variable), variable, field, value)
                self.effects.append(Effect(f"set {{}}.{field.__name__}", variable.source))
        if isinstance(variable, ConstDictVariable):
            self._dict(variable)
        elif isinstance(variable, ListVariable):
            self._list(variable)
        elif isinstance(variable, SetVariable) and variable.original is not None:
            self._set(variable)
        elif isinstance(variable, CellVariable) and not unchanged(variable.original, variable.content):
            cell = f"{builder.ref(variable)}.cell_contents"
            statement = f"{cell} = {builder.ref(variable.content)}" if variable.content else f"del {cell}"
            self._add(statement, "set {}", variable.source)
        elif isinstance(variable, IteratorVariable) and variable.steps:
            self._iterator(variable)

    def _dict(self, mapping: ConstDictVariable) -> None:
        builder, base = self.builder, dict_base(mapping)
        if mapping.reordered:
            name = builder.ref(mapping)
            rows = [builder.store(name, mapping, *pair) for pair in dicts.pairs(builder.t, mapping)]
            return self._add("; ".join([builder.call(base.clear, name), *rows]), "reorder {}", mapping.source)
        for key, value, change in changed_entries(mapping):
            target = Source(ITEM, mapping.source, key if type(key) in (str, int) else ...)
            if mapping.owner is not None:
                method: Any = type.__delattr__ if value is ABSENT else type.__setattr__
                arguments = (
                    builder.ref(mapping.owner),
                    builder.key(key),
                    *([] if value is ABSENT else [builder.ref(value)]),
                )
                statement = builder.call(method, *arguments)
            else:
                name = builder.ref(mapping)
                remove = (
                    f"{builder.call(dict.__contains__, name, builder.key(key))} and "
                    f"{builder.call(base.__delitem__, name, builder.key(key))}"
                )
                steps = [remove] * change.moved + (
                    [] if value is ABSENT else [builder.store(name, mapping, key, value)]
                )
                statement = "; ".join(steps)
            self._add(statement, "del {}" if value is ABSENT else "set {}", target)

    def _list(self, sequence: ListVariable) -> None:
        builder = self.builder
        kept, added = changed_items(sequence)
        if kept is None and not added:
            return
        name, base = builder.ref(sequence), deque if issubclass(sequence.cls, deque) else list
        if kept is None:
            self._add(
                builder.call(base.extend, name, f"[{builder.refs(added)}]"),
                f"append {len(added)} to {{}}",
                sequence.source,
            )
        elif base is deque:
            refill = builder.call(deque.extend, name, f"[{builder.refs(sequence.items)}]")
            self._add(f"{builder.call(deque.clear, name)}; {refill}", "rewrite {}", sequence.source)
        else:
            self._add(
                f"list.__setitem__({name}, slice({kept}, None), [{builder.refs(added)}])",
                f"set {{}}[{kept}:]",
                sequence.source,
            )

    def _set(self, container: SetVariable) -> None:
        builder = self.builder
        # With their types, since 1.0 may have taken the place of 1.
        before, after = (
            {(type(key), key) for key in keys} for keys in (container.original or (), container.members)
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
        if id(t.queries.get(("walked", iterator))) in t.mutated:
            raise Unsupported(f"The list that the iterator `{iterator.source}` walks is changed too.")
        statement = f"for _ in range({iterator.steps}): next({self.builder.ref(iterator)}, None)"
        self._add(statement, f"advance {{}} by {iterator.steps}", iterator.source)
