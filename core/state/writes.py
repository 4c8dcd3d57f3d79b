"""The one log for writes.

Real objects are never touched: Variables change, and the net change is replayed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import attrs

from ...variables import (
    CellVariable,
    ConstantVariable,
    ConstDictVariable,
    GeneratorVariable,
    IteratorVariable,
    ListVariable,
    NativeVariable,
    ObjectVariable,
    SetVariable,
    Variable,
)
from ...variables.containers import Change
from ...variables.objects import tick
from ...variables.values import ABSENT, UNREAD
from ..errors import SideEffect
from ..locations import Location

if TYPE_CHECKING:
    from ..tracer import Tracer


@attrs.frozen
class Event:
    """A call that is put off until the graph has run, such as a print."""

    function: Callable[..., Any]
    args: tuple[Variable, ...]
    text: str
    early: bool = False  # It must see outside state as it was before the call.


@attrs.frozen(eq=False)
class Slot:
    """State that is not an attribute, but is read and replayed like one.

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


@attrs.define
class Scope:
    """A region that must leave older objects as it found them."""

    what: str
    touched: dict[int, tuple[ObjectVariable, list[Any], Location | None]] = attrs.Factory(dict)
    written: list[Any] = attrs.Factory(list)  # Tensors whose data is changed in place.


def will_mutate(t: Tracer, variable: ObjectVariable) -> None:
    if variable.born < t.floor:
        if variable.source is not None:
            t.mutated[id(variable)] = variable
        if t.scope is not None and id(variable) not in t.scope.touched:
            t.scope.touched[id(variable)] = variable, _state(t, variable), t.location()


def write_slot(t: Tracer, obj: ObjectVariable, field: Any, value: Variable | None) -> None:
    will_mutate(t, obj)
    if obj.slots is None:
        obj.slots = {}
    if obj.source is not None:
        t.original_slots.setdefault(id(obj), {}).setdefault(field, obj.slots.get(field, UNREAD))
    obj.slots[field] = value or ABSENT


def defer(t: Tracer, text: str, function: Callable[..., Any], *args: Variable) -> None:
    """Call `function(*args)` after the graph, in every call. `text` names the effect."""
    if t.scope is not None:
        raise SideEffect(f"{t.scope.what} has a side effect: {text}.", "Move it out of there.")
    t.events.append(Event(function, args, text))


def unchanged(before: Any, after: Any) -> bool:
    if before is after:
        return before is not UNREAD
    if type(before) is ConstantVariable is type(after):
        before, after = before.value, after.value
        return before is after or (type(before) is type(after) in (int, str) and before == after)
    return type(before) is type(after) and not isinstance(before, Variable) and bool(before == after)


def changed_slots(t: Tracer, obj: ObjectVariable) -> dict[Any, Variable]:
    slots = obj.slots or {}
    if obj.source is None:
        return {field: value for field, value in slots.items() if value is not ABSENT}
    originals = t.original_slots.get(id(obj), {})
    return {field: slots[field] for field, old in originals.items() if not unchanged(old, slots[field])}


def changed_entries(mapping: ConstDictVariable) -> Iterator[tuple[Any, Variable, Change]]:
    for key, change in (mapping.changes or {}).items():
        value = mapping.entries.get(key, ABSENT)
        if not unchanged(change.original, value) or (change.moved and value is not ABSENT):
            yield key, value, change


def changed_items(sequence: ListVariable) -> tuple[int | None, list[Variable]]:
    """How many items of an outside list stay (None for all), and what comes after them."""
    if sequence.original is None:
        return None, sequence.appended or []
    items, kept = list(sequence.items), 0
    for before, after in zip(sequence.original, items):
        if not unchanged(before, after):
            break
        kept += 1
    return None if kept == len(sequence.original) else kept, items[kept:]


def _state(t: Tracer, variable: ObjectVariable) -> list[Any]:
    """A summary of an object that stays the same under reads, and changes under writes."""
    state: list[Any] = [part for pair in changed_slots(t, variable).items() for part in pair]
    outside = variable.source is not None
    if isinstance(variable, ConstDictVariable):
        pairs = [row[:2] for row in changed_entries(variable)] if outside else variable.entries.items()
        state += [variable.reordered, *[part for pair in pairs for part in pair]]
    elif isinstance(variable, ListVariable):
        kept, rest = changed_items(variable) if outside else (None, variable.items)
        state += [kept, *rest]
    elif isinstance(variable, SetVariable):
        state.append(set(variable.members or ()) ^ set(variable.original or ()))
    elif isinstance(variable, CellVariable):
        restored = outside and (
            variable.content is variable.original or unchanged(variable.original, variable.content)
        )
        state.append(restored or variable.content)
    elif isinstance(variable, IteratorVariable | GeneratorVariable):
        state.append(variable.steps)
    elif isinstance(variable, NativeVariable):
        value = variable.value
        state.append(value.getvalue() if hasattr(value, "getvalue") else bytes(value))
    return state


def is_changed(t: Tracer, variable: ObjectVariable) -> bool:
    """Whether an outside object is left other than it was."""
    state = _state(t, variable)
    return any(isinstance(part, Variable) or (part and part is not True) for part in state) or getattr(
        variable, "reordered", False
    )


@contextlib.contextmanager
def no_side_effects(t: Tracer, what: str) -> Iterator[Scope]:
    """Refuse if, on leaving, any object made before entering has changed. `what` names the region."""
    outer = t.scope, t.floor
    scope = t.scope = Scope(what)
    t.floor = tick()
    try:
        yield scope
    finally:
        t.scope, t.floor = outer
    for variable, before, location in scope.touched.values():
        after = _state(t, variable)
        if len(before) != len(after) or not all(map(unchanged, before, after)):
            name = f"`{variable.source}`" if variable.source else f"a {variable.cls.__name__}"
            error = SideEffect(f"{what} changes {name}, which was made outside it.")
            error.location = location
            raise error
