"""An object's contents at one moment, as plain data, and the one walk over a Variable's parts.

The image of an outside object holds only what the trace has written. What the trace has read stays true, so
restoring an image keeps that.
"""

from __future__ import annotations

import copy
import functools
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeGuard, cast

import attrs

from ...variables import (
    BoxedVariable,
    CellVariable,
    ChoiceVariable,
    ClassVariable,
    ConstantVariable,
    ConstDictVariable,
    GeneratorVariable,
    IteratorVariable,
    ListVariable,
    MethodVariable,
    NativeVariable,
    ObjectVariable,
    SetVariable,
    SliceVariable,
    SuperVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    UserFunctionVariable,
    Variable,
    ViewVariable,
)
from ...variables.choices import Cases, Condition, divided_class, is_undecided
from ...variables.containers import Change, Either, Run
from ...variables.values import ABSENT, UNREAD, IdVariable
from ..errors import SideEffect

if TYPE_CHECKING:
    from ..tracer import Tracer


class Private:
    """Marks a slot that no real object has."""

    __slots__ = ()


@attrs.frozen(eq=False)
class Image:
    """Two images of one `form`, with the same keys and length, differ only in their Variables."""

    form: tuple[Any, ...] = ()
    slots: dict[Any, Variable] = attrs.Factory(dict)
    entries: dict[Any, Variable] = attrs.Factory(dict)
    items: tuple[Any, ...] = ()  # Variables, None for an empty place, or the stretches of a list.
    moved: frozenset[Any] = frozenset()  # The keys of an outside dict that have lost their place.
    divided: Cases[Image] | Exception | None = None  # If so, it has nothing else.

    @property
    def parts(self) -> list[Any]:
        return [*self.slots.values(), *self.entries.values(), *self.items]

    @property
    def keys(self) -> list[Any]:
        return list(map(typed, self.entries))

    def with_parts(self, parts: Iterable[Any]) -> Image:
        rest = iter(parts)
        slots, entries = dict(zip(self.slots, rest)), dict(zip(self.entries, rest))
        return attrs.evolve(self, slots=slots, entries=entries, items=tuple(rest))

    def is_like(self, other: Image) -> bool:
        return (
            self.divided is None is other.divided
            and (self.form, self.moved, len(self.items)) == (other.form, other.moved, len(other.items))
            and (list(self.slots), self.keys) == (list(other.slots), other.keys)
            and not any(type(item) in (Either, Run) for item in (*self.items, *other.items))
        )


@attrs.frozen
class Position:
    """How far an iterator has come."""

    steps: int
    # Over a list: the next index, or nothing once it has ended.
    index: tuple[int, ...] | None = None
    # Over what cannot change: a copy that is never advanced.
    host: Iterator[Any] | None = attrs.field(default=None, eq=False)


@attrs.frozen
class Parked:
    """Stands for the host of an iterator over a list, until it has found its place in the new storage."""

    index: tuple[int, ...]

    def __iter__(self) -> Parked:
        return self

    def __next__(self) -> NoReturn:
        raise StopIteration


def position_of(iterator: IteratorVariable) -> Position:
    host, walks = iterator.host, iterator.walks
    if walks is None:
        return Position(iterator.steps, host=copy.copy(host))
    if not issubclass(object.__getattribute__(walks, "cls"), list):
        return Position(iterator.steps)
    return Position(iterator.steps, host.index if isinstance(host, Parked) else tuple(host.__reduce__()[2:]))  # type: ignore[arg-type]


def typed(key: Any) -> Any:
    """Equal only for keys that a program cannot tell apart, unlike 1 and True."""
    kind = type(key)
    if kind is tuple or kind is frozenset:
        return kind(map(typed, key))
    if issubclass(kind, HostKey | Variable):
        return key if issubclass(kind, Variable) else key.variable
    return key if kind is str else (kind, key, repr(key))


def unchanged(before: Any, after: Any) -> bool:
    if before is after:
        return before is not UNREAD
    if type(before) is ConstantVariable is type(after):
        before, after = before.value, after.value
        return before is after or (type(before) is type(after) in (int, str) and before == after)
    return False


def capture(obj: ObjectVariable) -> Image:
    if is_undecided(obj):
        return Image(divided=obj.undecided)
    written = obj.original_slots or ()
    slots = {
        field: value
        for field, value in (obj.slots or {}).items()
        if obj.source is None or field in written or isinstance(field, Private)
    }
    form: tuple[Any, ...] = ()
    items: Iterable[Any] = ()
    if isinstance(obj, ConstDictVariable):
        return _capture_dict(obj, slots)
    if isinstance(obj, ListVariable):
        extends = obj.items is None and obj.keeps_original and obj.source is not None
        form = extends, getattr(obj.items, "maxlen", None)
        items = obj.appended or () if obj.items is None else obj.items
    elif isinstance(obj, TupleVariable):
        items = obj.items  # They change only from a choice to its case.
    elif isinstance(obj, SetVariable):
        form = (None if obj.members is None else Members(obj.members),)
    elif isinstance(obj, CellVariable):
        items = (obj.content,)
    elif isinstance(obj, IteratorVariable):
        form = (position_of(obj),)
    elif isinstance(obj, GeneratorVariable):
        frame = obj.frame
        form, items = (frame, obj.started, obj.running), (obj.handled,)
        if frame is not None and not obj.running:
            form, items = (*form, frame.inst, frame.delegation), (obj.handled, *frame.locals, *frame.stack)
    elif isinstance(obj, TensorVariable):
        form = obj.meta, obj.storage
    elif isinstance(obj, NativeVariable):
        form = (_native_state(obj.value),)
    return Image((obj.cls, *form), slots, {}, tuple(items))


class Members:
    """The members of a set, in order. Those of two sets are equal only if their types agree too."""

    def __init__(self, members: Iterable[Any]) -> None:
        self.keys = list(members)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Members) and self._typed() == other._typed()

    def _typed(self) -> set[Any]:
        return set(map(typed, self.keys))


def _native_state(value: Any) -> Any:
    return (value.closed or (value.getvalue(), value.tell())) if hasattr(value, "getvalue") else bytes(value)


def _capture_dict(mapping: ConstDictVariable, slots: dict[Any, Variable]) -> Image:
    values, changes = {**mapping.entries, **(mapping.open_entries or {})}, mapping.changes or {}
    if mapping.source is None or mapping.reordered:
        return Image((mapping.cls, mapping.reordered), slots, {key: values[key] for key in mapping.entries})
    moved = frozenset(key for key, change in changes.items() if change.moved)
    return Image((mapping.cls, False), slots, {key: values.get(key, ABSENT) for key in changes}, moved=moved)


def restore(t: Tracer, obj: ObjectVariable, image: Image) -> None:
    """Containers get new storage. Their iterators notice that, and find their place in it."""
    if is_undecided(obj):
        obj.__class__ = type(obj).__bases__[-1]
        del obj.undecided
    if image.divided is not None:
        obj.undecided = image.divided
        obj.__class__ = divided_class(cast(Any, type(obj)))
        return
    obj.cls, *form = image.form
    _restore_slots(obj, image.slots)
    if isinstance(obj, ConstDictVariable):
        _restore_dict(t, obj, image)
    elif isinstance(obj, ListVariable):
        extends, bound = form
        obj.items, obj.appended, obj.keeps_original = None, list(image.items), extends
        if not extends and not any(type(item) in (Either, Run) for item in image.items):
            obj.items = deque(image.items, bound) if issubclass(obj.cls, deque) else list(image.items)
            obj.appended = None
    elif isinstance(obj, TupleVariable):
        obj.items = image.items
    elif isinstance(obj, SetVariable):
        keys = form[0].keys if form[0] else obj.original
        if obj.members is not None and keys is not None and Members(keys) != Members(obj.members):
            obj.members, obj.shuffled = set(keys), True
    elif isinstance(obj, CellVariable):
        obj.content = obj.original if image.items[0] is UNREAD else image.items[0]
    elif isinstance(obj, IteratorVariable):
        obj.steps, obj.storage = form[0].steps, None
        if form[0].index is not None or form[0].host is not None:
            obj.host = copy.copy(form[0].host) if form[0].index is None else Parked(form[0].index)
    elif isinstance(obj, GeneratorVariable):
        frame, obj.started, obj.running, *place = form
        obj.frame, (obj.handled, *values) = frame, image.items
        if place:
            frame.inst, frame.delegation = place
            frame.locals[:], frame.stack[:] = values[: len(frame.locals)], values[len(frame.locals) :]
    elif isinstance(obj, TensorVariable):
        if form[1] is not None:  # Otherwise it had not been used yet.
            obj.meta, obj.storage = form
    elif isinstance(obj, NativeVariable) and _native_state(obj.value) != form[0]:
        refusal = SideEffect(
            f"A branch on a tensor's value changes a {obj.cls.__name__}, which cannot be undone."
        )
        t.heap.final_checks.append(functools.partial(_raise, refusal))
        raise refusal


def _raise(refusal: Exception) -> NoReturn:
    raise refusal


def _restore_slots(obj: ObjectVariable, written: dict[Any, Variable]) -> None:
    slots = {}
    if obj.source is not None:
        originals = obj.original_slots or {}
        reads = {field: originals.get(field, value) for field, value in (obj.slots or {}).items()}
        slots = {
            field: value
            for field, value in reads.items()
            if value is not UNREAD and not isinstance(field, Private)
        }
        obj.original_slots = {field: slots.get(field, UNREAD) for field in written}
    obj.slots = slots | written


def is_open(value: Variable | None) -> TypeGuard[ChoiceVariable]:
    """Whether an entry with this value may be absent or unread, so that only its case can answer for it."""
    return type(value) is ChoiceVariable and bool(value.possible)


def original_entries(mapping: ConstDictVariable) -> dict[Any, Variable]:
    """What an outside dict is known to have held, or lacked, before the call."""
    known = {**mapping.entries, **{key: change.original for key, change in (mapping.changes or {}).items()}}
    return {key: value for key, value in known.items() if value is not UNREAD}


def _restore_dict(t: Tracer, mapping: ConstDictVariable, image: Image) -> None:
    mapping.open_entries = {key: value for key, value in image.entries.items() if is_open(value)} or None
    unwritten = ABSENT if mapping.source is None or image.form[1] else UNREAD
    written = {
        key: UNREAD if is_open(value) else value
        for key, value in image.entries.items()
        if value is not unwritten
    }
    if mapping.source is None:
        mapping.entries = type(mapping.entries)(written)
    else:
        read, mapping.reordered = original_entries(mapping), image.form[1]
        mapping.changes = {
            key: Change(read.get(key, UNREAD), key in image.moved or value is ABSENT)
            for key, value in written.items()
        }
        # The keys have been guarded, but their order is simpler to read again than to keep.
        mapping.measured = mapping.measured or mapping.complete
        mapping.complete = mapping.reordered
        mapping.entries = OrderedDict(written) if mapping.reordered else read | written
    for cls in t.heap.classes.values() if mapping.owner is not None else ():
        if not is_undecided(cls):
            cls.lookups, cls.getter = {}, None


def net(obj: ObjectVariable, image: Image) -> Image:
    """An outside object's image with what has been read since, and without writes that change nothing."""
    if obj.source is None or image.divided is not None:
        return image
    field = functools.partial(object.__getattribute__, obj)
    originals = {**(field("slots") or {}), **(field("original_slots") or {})}
    slots = {
        name: value
        for name, value in image.slots.items()
        if isinstance(name, Private) or not unchanged(originals.get(name, UNREAD), value)
    }
    image, kind = attrs.evolve(image, slots=slots), type(obj)
    if issubclass(kind, ConstDictVariable) and not image.form[1] and not is_undecided(obj):
        read = original_entries(cast(ConstDictVariable, obj))
        entries = {
            key: value
            for key, value in image.entries.items()
            if not unchanged(read.get(key, UNREAD), value) or (key in image.moved and value is not ABSENT)
        }
        return attrs.evolve(image, entries=entries, moved=image.moved & entries.keys())
    if issubclass(kind, ListVariable) and field("original") is not None and image.form[1]:
        bound = getattr(obj.real, "maxlen", None) if issubclass(image.form[0], deque) else None
        return attrs.evolve(
            image, form=(image.form[0], False, bound), items=(*field("original"), *image.items)
        )
    if issubclass(kind, SetVariable) and field("original") is not None and image.form[1] is None:
        return attrs.evolve(image, form=(image.form[0], Members(field("original"))))
    if issubclass(kind, CellVariable) and image.items[0] is UNREAD:
        return attrs.evolve(image, items=(field("original"),))
    return image


def has_changed(obj: ObjectVariable, before: Image) -> bool:
    """Whether the program could tell `obj` from what it was. A tensor's metadata is not Python state."""
    old, new = (
        attrs.evolve(
            image,
            form=image.form[:1] if issubclass(type(obj), TensorVariable) else image.form,
            slots={field: value for field, value in image.slots.items() if not isinstance(field, Private)},
        )
        for image in (net(obj, before), net(obj, capture(obj)))
    )
    if old.divided is not None or new.divided is not None:
        return old.divided is not new.divided
    if old.form == new.form and len(old.items) == len(new.items):
        old, new = (
            attrs.evolve(
                image, items=tuple(item for item, other in zip(image.items, twin.items) if item != other)
            )
            for image, twin in ((old, new), (new, old))
        )
    return not old.is_like(new) or not all(a is b or unchanged(a, b) for a, b in zip(old.parts, new.parts))


def each_case(t: Tracer, obj: ObjectVariable) -> Generator[tuple[Condition, ...], None, None]:
    """Give a divided object each of its contents in turn, with their conditions. Any other has one turn."""
    if not is_undecided(obj):
        yield ()
        return
    whole = capture(obj)
    pending: list[tuple[tuple[Condition, ...], Image]] = [((), whole)]
    try:
        while pending:
            when, image = pending.pop()
            if isinstance(image.divided, Exception):
                raise image.divided
            if image.divided is None:
                restore(t, obj, image)
                yield when
            else:
                cases = image.divided
                pending += [
                    ((*when, Condition(cases.test, truth)), cases.given(truth)) for truth in (False, True)
                ]
    finally:
        restore(t, obj, whole)


# The fields that never change once they are set, and hold Variables.
_LINKS: dict[type, tuple[str, ...]] = {
    ObjectVariable: ("dict",),
    SliceVariable: ("parts",),
    BoxedVariable: ("payload",),
    ClassVariable: ("bases",),
    UserFunctionVariable: ("closure", "globals"),
    MethodVariable: ("function", "receiver"),
    SuperVariable: ("receiver",),
    ViewVariable: ("mapping",),
    IteratorVariable: ("walks", "storage"),
    TupleVariable: ("cases",),
    IdVariable: ("target",),
    SymNumberVariable: ("cases",),
    TensorVariable: ("cases",),
}


@functools.cache
def _links_of(kind: type) -> list[str]:
    return [name for base in kind.__mro__ for name in _LINKS.get(base, ())]


def parts_of(thing: Any, image: Image | None = None) -> list[Any]:
    """What `thing` holds: Variables, and records that hold more. `image` stands for an object's contents."""
    kind: Any = type(thing)
    if kind is Image:
        members = [key for part in thing.form if type(part) is Members for key in part.keys]
        return [thing.divided, *thing.parts, *thing.entries, *members]
    if kind is Cases or kind is Either:
        return [thing.test, thing.if_true, thing.if_false]
    if kind is Run:
        return [thing.items]
    if kind is ChoiceVariable:
        return [thing.undecided]
    if kind is tuple or kind is list or kind is frozenset:
        return list(thing)
    if not issubclass(kind, Variable):
        return [thing.variable] if issubclass(kind, HostKey) else []
    parts = [object.__getattribute__(thing, name) for name in _links_of(kind)]
    return [*parts, image or capture(thing)] if issubclass(kind, ObjectVariable) else parts


class HostKey:
    """Stands for a Variable in a real dict or set."""

    __slots__ = ("variable",)
    variable: Variable


def reachable(
    roots: Iterable[Any],
    enter: Callable[[Variable], bool],
    overlay: Mapping[ObjectVariable, Image] = types.MappingProxyType({}),
) -> Iterator[Variable]:
    """Each Variable that `roots` lead to, through those that `enter` accepts. It asks for no case."""
    pending, seen = list(roots), {}
    while pending:
        thing = pending.pop()
        if thing is not None and id(thing) not in seen:
            seen[id(thing)] = thing
            if not issubclass(type(thing), Variable):
                pending += parts_of(thing)
                continue
            yield thing
            if enter(thing):
                pending += parts_of(thing, overlay.get(thing))
