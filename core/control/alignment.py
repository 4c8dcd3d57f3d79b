"""Giving two snapshots of one object the same slots and keys, so that they can be joined part by part."""

from __future__ import annotations

import operator
import types
from typing import TYPE_CHECKING, Any, cast

import attrs

from ...variables import (
    CellVariable,
    ConstantVariable,
    ConstDictVariable,
    ObjectVariable,
    SymNumberVariable,
    Variable,
)
from ...variables.choices import Cases, is_undecided
from ...variables.snapshots import Snapshot
from ...variables.sources import show
from ...variables.values import ABSENT, UNREAD, UnreadConstant
from ..heap import reads, snapshots
from ..heap.journal import label_of
from ..heap.writes import Note, Noted
from ..ir.guards import DICT_HAS
from ..ir.metadata import TensorMeta
from ..tensors import runtime_lists
from .joinable import same_value

if TYPE_CHECKING:
    from ..bytecode.frames import Frame
    from ..tracer import Tracer


def align(t: Tracer, obj: ObjectVariable, first: Snapshot, second: Snapshot) -> tuple[Snapshot, Snapshot]:
    """Both snapshots of `obj`, given the same slots and keys if possible. `Snapshot.is_like` tells if so."""
    if first.divided is not None or second.divided is not None:
        return first, second
    return type(obj).align(obj, Aligner(t), first, second)


@attrs.frozen
class Aligner:
    """The tracer's services to a Variable's `align` method: guarded reads, and common tensor metadata."""

    t: Tracer

    def is_outside(self, obj: ObjectVariable) -> bool:
        """Whether `obj` is an outside object, whose real state can be read for parts that no side wrote."""
        return obj.source is not None and not is_undecided(obj)

    def with_same_slots(
        self, obj: ObjectVariable, first: Snapshot, second: Snapshot
    ) -> tuple[Snapshot, Snapshot]:
        """Both snapshots with the same slots. One that a side has not written gets its original value."""
        first, second = snapshots.net(obj, first), snapshots.net(obj, second)
        if list(first.slots) == list(second.slots) or not (obj.source is None or self.is_outside(obj)):
            return first, second
        fields = list(first.slots | second.slots)
        one, other = (
            {field: side.slots.get(field) or self._unwritten(obj, field) for field in fields}
            for side in (first, second)
        )
        return attrs.evolve(first, slots=one), attrs.evolve(second, slots=other)

    def _unwritten(self, obj: ObjectVariable, field: Any) -> Variable:
        if isinstance(field, Note):
            return Noted(field.default)
        original = (obj.original_slots or {}).get(field, UNREAD) if obj.source else ABSENT
        if original is UNREAD and field not in (obj.original_slots or ()):
            return reads.read_slot(self.t, obj, field) or ABSENT
        return original

    def read_cell(self, cell: CellVariable) -> None:
        reads.read_cell(self.t, cell)

    def had_key(self, mapping: ConstDictVariable, key: Any) -> bool:
        if type(key) is not str or not dict.__contains__(mapping.real, key):
            return False
        self.t.guards.add(mapping.source, DICT_HAS, key)
        return True

    def common_metadata(self, first: TensorMeta, second: TensorMeta) -> TensorMeta:
        return runtime_lists.widened(self.t, [first, second], path_dependent=True)


def can_be_merged(first: Any, second: Any) -> bool:
    """Whether one new object can replace these two after a branch or a loop, if their contents match."""
    if is_undecided(first) or is_undecided(second) or type(first) is not type(second):
        return False
    return (
        first.cls is second.cls
        and isinstance(first, ObjectVariable)
        and bool(first.blank() and second.blank())
    )


def blank_like(obj: ObjectVariable) -> ObjectVariable:
    return cast(ObjectVariable, obj.blank())


def is_same_constant(first: Any, second: Any) -> bool:
    """Whether two Variables are equal constants, or the same expression of input sizes.

    An unread outside constant is compared only if it is an int or a float, since that costs a guard.
    """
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


def are_alike_lists(first: Snapshot, second: Snapshot) -> bool:
    """Whether these are snapshots of a list that agree in everything except, perhaps, their items."""
    return (
        first.divided is None is second.divided
        and first.form == second.form
        and issubclass(first.form[0], list)
        and first.slots == second.slots
    )


def is_same_snapshot(first: Snapshot, second: Snapshot) -> bool:
    one, other = first.divided, second.divided
    if isinstance(one, Cases) and isinstance(other, Cases):
        return one.test is other.test and all(
            is_same_snapshot(one.given(truth), other.given(truth)) for truth in (True, False)
        )
    fields = operator.attrgetter("form", "slots", "items", "moved", "keys", "parts")
    return one is other and fields(first) == fields(second)


def name_in(f: Frame, obj: ObjectVariable) -> str:
    """The name of `obj` for an error message: its Source, its local name in `f`, or a description."""
    local = next((name for name, value in zip(f.code.names, f.locals) if value is obj), None)
    return str(obj.source or local or label_of(obj)).removesuffix(".__dict__")


def labels_of(snapshot: Snapshot, name: str) -> list[str]:
    """A name for each part of a snapshot, such as `name.slot` or `name[0]`, for error messages."""
    return [
        *[f"{name}.{getattr(field, '__name__', 'state')}" for field in snapshot.slots],
        *[f"{name}[{show(key)}]" for key in snapshot.entries],
        *[
            name if snapshot.form[0] is types.CellType else f"{name}[{index}]"
            for index in range(len(snapshot.items))
        ],
    ]
