"""Taking, restoring and comparing snapshots of mutable Variables, and finding the Variables that one reaches.

An object is *divided* while its contents differ between the sides of a branch. Using it directly raises
`NeedsCase`, but these functions work on it too.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, cast

import attrs

from ...variables import ObjectVariable, TensorVariable, Variable
from ...variables.choices import Cases, Condition, divided_class, is_undecided
from ...variables.objects import raw_field
from ...variables.snapshots import CannotRestore, HostKey, Private, Snapshot, Span, unchanged
from ..errors import SideEffect

if TYPE_CHECKING:
    from ..tracer import Tracer


def take(obj: ObjectVariable) -> Snapshot:
    return Snapshot(divided=obj.undecided) if is_undecided(obj) else obj.snapshot()


def restore(t: Tracer, obj: ObjectVariable, snapshot: Snapshot) -> None:
    if is_undecided(obj):
        obj.__class__ = type(obj).__bases__[-1]
        del obj.undecided
    if snapshot.divided is not None:
        obj.undecided = snapshot.divided
        obj.__class__ = divided_class(cast(Any, type(obj)))
        return
    try:
        obj.restore(snapshot)
    except CannotRestore:
        reason = f"A branch on a tensor's value changes a {obj.cls.__name__}, which cannot be undone."
        t.heap.final_checks.append(functools.partial(_raise, refusal := SideEffect(reason)))
        raise refusal from None
    for cls in t.heap.classes.values() if getattr(obj, "owner", None) is not None else ():
        if not is_undecided(cls):  # A class's namespace has changed, and so may any lookup.
            cls.lookups, cls.getter = {}, None


def _raise(refusal: Exception) -> NoReturn:
    raise refusal


def net(obj: ObjectVariable, snapshot: Snapshot) -> Snapshot:
    return snapshot if obj.source is None or snapshot.divided is not None else type(obj).net(obj, snapshot)


def has_changed(obj: ObjectVariable, before: Snapshot) -> bool:
    """Whether `obj` differs from its snapshot `before` in a way that the program could see.

    A tensor's metadata does not count, since it is not Python state.
    """
    old, new = (
        attrs.evolve(
            snapshot,
            form=snapshot.form[:1] if issubclass(type(obj), TensorVariable) else snapshot.form,
            slots={field: value for field, value in snapshot.slots.items() if not isinstance(field, Private)},
        )
        for snapshot in (net(obj, before), net(obj, take(obj)))
    )
    if old.divided is not None or new.divided is not None:
        return old.divided is not new.divided
    if old.form == new.form and len(old.items) == len(new.items):
        old, new = (
            attrs.evolve(
                snapshot,
                items=tuple(item for item, other in zip(snapshot.items, twin.items) if item != other),
            )
            for snapshot, twin in ((old, new), (new, old))
        )
    return not old.is_like(new) or not all(a is b or unchanged(a, b) for a, b in zip(old.parts, new.parts))


def each_case(t: Tracer, obj: ObjectVariable) -> Generator[tuple[Condition, ...], None, None]:
    """Set a divided object to its contents in each case in turn, and yield that case's conditions.

    The object is divided again afterwards. For any other object, yield once, with no conditions.
    """
    if not is_undecided(obj):
        yield ()
        return
    whole = take(obj)
    pending: list[tuple[tuple[Condition, ...], Snapshot]] = [((), whole)]
    try:
        while pending:
            when, snapshot = pending.pop()
            if isinstance(snapshot.divided, Exception):
                raise snapshot.divided
            if snapshot.divided is None:
                restore(t, obj, snapshot)
                yield when
            else:
                cases = snapshot.divided
                pending += [
                    ((*when, Condition(cases.test, truth)), cases.given(truth)) for truth in (False, True)
                ]
    finally:
        restore(t, obj, whole)


@functools.cache
def _links_of(kind: type) -> list[str]:
    return [name for base in kind.__mro__ for name in vars(base).get("links", ())]


def _held_by(thing: Any, snapshot: Snapshot | None = None) -> list[Any]:
    """The Variables, snapshots and other records that `thing` refers to directly.

    `snapshot`, if given, is used in place of an object's present contents.
    """
    kind: Any = type(thing)
    if issubclass(kind, Variable):
        linked = [raw_field(thing, name) for name in _links_of(kind)]
        return [*linked, snapshot or take(thing)] if issubclass(kind, ObjectVariable) else linked
    if kind is tuple or kind is list or kind is frozenset:
        return list(thing)
    if issubclass(kind, (Snapshot, Cases, Span)):
        return thing.held()  # type: ignore[no-any-return]
    return [thing.variable] if issubclass(kind, HostKey) else []


def reachable(
    roots: Iterable[Any],
    enter: Callable[[Variable], bool],
    overlay: Mapping[ObjectVariable, Snapshot] = types.MappingProxyType({}),
    follows_reads: bool = False,
) -> Iterator[Variable]:
    """Yield each Variable reachable from `roots`, looking inside only those that `enter` accepts.

    `overlay` has snapshots to use in place of objects' present contents. Of an outside object only what the
    call has written is followed, unless `follows_reads`. This never raises `NeedsCase`.
    """
    pending, seen = list(roots), {}
    while pending:
        thing = pending.pop()
        if thing is not None and id(thing) not in seen:
            seen[id(thing)] = thing
            if not issubclass(type(thing), Variable):
                pending += _held_by(thing)
                continue
            yield thing
            if enter(thing):
                pending += _held_by(thing, overlay.get(thing))
                if follows_reads and isinstance(thing, ObjectVariable):
                    pending += thing.known_parts()
