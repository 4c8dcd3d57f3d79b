"""Bringing two images of one object to the same places, so that they can be joined place by place."""

from __future__ import annotations

import itertools
import operator
import types
from typing import TYPE_CHECKING, Any, cast

import attrs

from ...variables import (
    CellVariable,
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    ObjectVariable,
    SymNumberVariable,
    TensorVariable,
    TreeSpecVariable,
    TupleVariable,
    Variable,
)
from ...variables.choices import Cases, is_undecided
from ...variables.sources import show
from ...variables.values import ABSENT, UNREAD, UnreadConstant
from ..heap import images, reads
from ..heap.images import Image
from ..heap.journal import label_of
from ..heap.writes import Note, Noted
from ..ir.guards import DICT_HAS
from ..tensors import lists
from .matching import same_value

if TYPE_CHECKING:
    from ..bytecode.frames import Frame
    from ..tracer import Tracer


def align(t: Tracer, obj: ObjectVariable, first: Image, second: Image) -> tuple[Image, Image]:
    """The images with the same slots and keys, where that is possible. `is_like` then tells whether it was.

    A place that only one has written gets, in the other, what it holds anyway.
    """
    if first.divided is not None or second.divided is not None:
        return first, second
    outside = obj.source is not None and not is_undecided(obj)
    if outside:
        _read_what_either_needs(t, obj, first, second)
    first, second = images.net(obj, first), images.net(obj, second)
    if outside or obj.source is None:
        first, second = _with_same_slots(t, obj, first, second)
    if issubclass(type(obj), TensorVariable):
        return _with_same_meta(t, first, second)
    if (
        issubclass(type(obj), ConstDictVariable)
        and first.form == second.form
        and (outside or obj.source is None)
    ):
        return _with_same_keys(t, cast(ConstDictVariable, obj), first, second)
    return first, second


def _read_what_either_needs(t: Tracer, obj: ObjectVariable, first: Image, second: Image) -> None:
    if isinstance(obj, CellVariable) and (first.items[0] is UNREAD) is not (second.items[0] is UNREAD):
        content, obj.content = obj.content, obj.original
        reads.read_cell(t, obj)
        obj.content = obj.content if content is UNREAD else content


def _with_same_slots(t: Tracer, obj: ObjectVariable, first: Image, second: Image) -> tuple[Image, Image]:
    def kept(field: Any) -> Variable:
        if isinstance(field, Note):
            return Noted(field.default)
        original = (obj.original_slots or {}).get(field, UNREAD) if obj.source else ABSENT
        if original is UNREAD and field not in (obj.original_slots or ()):
            return reads.read_slot(t, obj, field) or ABSENT
        return original

    if list(first.slots) == list(second.slots):
        return first, second
    fields = list(first.slots | second.slots)
    one, other = (
        {field: image.slots.get(field) or kept(field) for field in fields} for image in (first, second)
    )
    return attrs.evolve(first, slots=one), attrs.evolve(second, slots=other)


def _with_same_meta(t: Tracer, first: Image, second: Image) -> tuple[Image, Image]:
    (cls, one, storage), (_, other, _) = first.form, second.form
    if first.form == second.form or (cls, storage) != second.form[::2]:
        return first, second
    if one is not None and other is not None and str(one) != str(other):
        return first, second
    form = cls, one and other and lists.widened(t, [one, other], vague=True), storage
    return attrs.evolve(first, form=form), attrs.evolve(second, form=form)


def _with_same_keys(
    t: Tracer, mapping: ConstDictVariable, first: Image, second: Image
) -> tuple[Image, Image]:
    only_writes = mapping.source is not None and not first.form[1]
    # A key that one side deletes is merely absent there. One that it puts back has another place.
    put_back = [{key for key in image.moved if image.entries[key] is not ABSENT} for image in (first, second)]
    if any(key not in other.moved for keys, other in zip(put_back, (second, first)) for key in keys):
        return first, second
    order = _interleaved(list(first.entries), list(second.entries))
    if order is None and only_writes:  # The order of writes matters only for new keys.
        old = [
            key
            for key in first.entries
            if key in second.entries and key not in first.moved and _had(t, mapping, key)
        ]
        order = _interleaved(*[[key for key in image.entries if key not in old] for image in (first, second)])
        order = order if order is None else old + order
    if order is None:
        return first, second
    read = images.original_entries(mapping) if only_writes else {}
    missing = UNREAD if only_writes else ABSENT
    one, other = (
        attrs.evolve(
            image,
            entries={key: image.entries.get(key) or read.get(key, missing) for key in order},
            moved=first.moved & second.moved,
        )
        for image in (first, second)
    )
    return one, other


def _had(t: Tracer, mapping: ConstDictVariable, key: Any) -> bool:
    if type(key) is not str or not dict.__contains__(mapping.real, key):
        return False
    t.guards.add(mapping.source, DICT_HAS, key)
    return True


def _interleaved(first: list[Any], second: list[Any]) -> list[Any] | None:
    """The keys of both, in an order that agrees with each. None if there is none."""
    if first == second:
        return first if list(map(images.typed, first)) == list(map(images.typed, second)) else None
    shared = set(first) & set(second)
    ours, theirs = ([images.typed(key) for key in keys if key in shared] for keys in (first, second))
    if ours != theirs:
        return None
    order: list[Any] = []
    rest = iter(second)
    for key in first:
        if key in shared:
            order += itertools.takewhile(lambda other: other not in shared, rest)
        order.append(key)
    return [*order, *rest]


def can_be_merged(first: Variable, second: Variable) -> bool:
    """Whether one new object can stand for these two, if their contents are alike."""
    if (
        is_undecided(first)
        or is_undecided(second)
        or type(first) is not type(second)
        or first.cls is not second.cls
    ):
        return False
    return type(first) in (
        TupleVariable,
        ListVariable,
        ConstDictVariable,
        ObjectVariable,
        TreeSpecVariable,
    ) and not any(getattr(value, "owner", None) for value in (first, second))


def blank_like(obj: ObjectVariable) -> ObjectVariable:
    """A new object of the same kind, for `images.restore` to fill."""
    if isinstance(obj, ConstDictVariable):
        return ConstDictVariable(obj.cls, type(obj.entries)())
    if isinstance(obj, TupleVariable | ListVariable):
        return TupleVariable(obj.cls, ()) if isinstance(obj, TupleVariable) else ListVariable(obj.cls, None)
    return type(obj)(obj.cls)


def is_same_constant(first: Any, second: Any) -> bool:
    """Comparing an outside constant that nothing has read would cost a guard on its value."""
    if type(first) is SymNumberVariable is type(second) and first.hint is not None is not second.hint:
        return first.symbolic is not None and str(first.symbolic) == str(second.symbolic)
    if type(first) is UnreadConstant or type(second) is UnreadConstant:  # A number would be read anyway.
        return (
            same_value(first, second)
            if all(
                type(value) in (ConstantVariable, UnreadConstant) and value.cls in (int, float)
                for value in (first, second)
            )
            else False
        )
    return type(first) is type(second) in (ConstantVariable, Noted) and same_value(first, second)


def differ_in_length(first: Image, second: Image) -> bool:
    """Whether these are images of a list, and agree in all but their items."""
    return (
        first.divided is None is second.divided
        and first.form == second.form
        and issubclass(first.form[0], list)
        and first.slots == second.slots
    )


def is_same_image(first: Image, second: Image) -> bool:
    one, other = first.divided, second.divided
    if isinstance(one, Cases) and isinstance(other, Cases):
        return one.test is other.test and all(
            is_same_image(one.given(truth), other.given(truth)) for truth in (True, False)
        )
    fields = operator.attrgetter("form", "slots", "items", "moved", "keys", "parts")
    return one is other and fields(first) == fields(second)


def name_in(f: Frame, obj: ObjectVariable) -> str:
    """What an error calls an object."""
    local = next((name for name, value in zip(f.code.names, f.locals) if value is obj), None)
    return str(obj.source or local or label_of(obj)).removesuffix(".__dict__")


def labels_of(image: Image, name: str) -> list[str]:
    """What an error calls each part of an image."""
    return [
        *[f"{name}.{getattr(field, '__name__', 'state')}" for field in image.slots],
        *[f"{name}[{show(key)}]" for key in image.entries],
        *[
            name if image.form[0] is types.CellType else f"{name}[{index}]"
            for index in range(len(image.items))
        ],
    ]
