"""Finding what a loop on data carries between rounds: each local, item or attribute that a round changes.

A `Template` is the state at the loop's head, with a `Carry` wherever rounds differ. It starts as the state
before the loop, and is widened by what each trial round ends with, until a round ends with an instance of it.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, cast

import attrs

from ...variables import (
    CellVariable,
    ChoiceVariable,
    ConstantVariable,
    ObjectVariable,
    SliceVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.choices import alternatives, is_undecided
from ...variables.containers import Run
from ...variables.snapshots import Snapshot
from ...variables.values import ABSENT, UNREAD
from ..errors import BranchMismatch, DataDependent, SideEffect
from ..heap import snapshots
from ..ir import metadata
from ..ir.metadata import TensorMeta
from ..sizes import shapes
from ..tensors import runtime_lists
from .alignment import (
    align,
    are_alike_lists,
    blank_like,
    can_be_merged,
    is_same_constant,
    is_same_snapshot,
    labels_of,
    name_in,
)
from .joinable import mismatch
from .path_states import Path, is_live, name_at

if TYPE_CHECKING:
    from ..bytecode.frames import Frame
    from ..tracer import Tracer


_WHAT = "Two rounds of this loop"
_MOST_ALTERNATIVES = 8


@attrs.define(eq=False)
class Size:
    """A tensor size that changes between a loop's rounds. Axes that share a `Size` are always equal."""

    low: float


@attrs.define(eq=False)
class Leaf:
    """Describes a tensor, number or string that a loop carries as an input of its body."""

    kind: object
    sample: Variable
    meta: TensorMeta | None = None
    sizes: dict[int, Size] = attrs.Factory(dict)
    low: float = -math.inf  # For an int.


@attrs.define(eq=False)
class Carry:
    """A local, item or attribute whose value changes between a loop's rounds.

    It holds one of `alternatives`. If there are several, the loop also carries the index of the present one.
    """

    start: Variable | None
    alternatives: list[Leaf | Variable | None]
    name: str
    end: Variable | None = None


@attrs.define(eq=False)
class Remade:
    """A local, item or attribute to which each round of a loop assigns a new object like `first`."""

    first: ObjectVariable
    snapshot: Snapshot  # Its parts are templates.
    namespace: Any = None


class Template:
    def __init__(self, t: Tracer, f: Frame, start: Path) -> None:
        self.t, self.f, self.start = t, f, start
        self.values = list(start.values)
        self.snapshots: dict[ObjectVariable, Snapshot] = {}
        self.runs: list[Run] = []
        self.widened = False
        self.began = 0  # When the latest round began.
        self._end = start
        self._seen: dict[Any, Any] = {}
        self._ends: dict[Size, str] = {}
        self._sizes: dict[tuple[object, ...], Size] = {}

    def carries(self) -> list[Carry]:
        found: dict[Any, None] = {}
        pending = [*self.values, *[part for snapshot in self.snapshots.values() for part in snapshot.parts]][
            ::-1
        ]
        while pending:
            part = pending.pop()
            if type(part) in (Carry, Remade) and part not in found:
                found[part] = None
                pending += [part.namespace, *part.snapshot.parts[::-1]] if type(part) is Remade else []
        return [part for part in found if type(part) is Carry]

    def enter(self, values: dict[Carry, Variable | None]) -> list[ObjectVariable]:
        """Set the frame and heap to this template, with `values` for its carries. Gives the new objects."""
        made: dict[Any, Any] = dict(values)

        def instance(part: Any) -> Any:
            if type(part) is Remade and part not in made:
                obj = made[part] = blank_like(part.first)
                obj.dict = instance(part.namespace)
                if isinstance(obj, TupleVariable) and obj.cls is tuple:
                    obj.cases = DataDependent("Which object this tuple is depends on the rounds of a loop.")
                snapshots.restore(self.t, obj, filled(part.snapshot))
            return made[part] if type(part) in (Carry, Remade) else part

        def filled(snapshot: Snapshot) -> Snapshot:
            return snapshot.with_parts(list(map(instance, snapshot.parts)))

        changed = {obj: filled(snapshot) for obj, snapshot in self.snapshots.items()}
        attrs.evolve(self.start, values=tuple(map(instance, self.values)), snapshots=changed).enter(
            self.t, self.f
        )
        return [obj for part, obj in made.items() if type(part) is Remade]

    def widen(self, end: Path) -> bool:
        """Generalise the template to cover `end`, the state after a round. False if it already did."""
        if end.modes != self.start.modes:
            raise SideEffect("A loop on a tensor's value leaves grad mode or autocast changed.")
        self.widened, self._end, self._seen, self._ends = False, end, {}, {}
        self._sizes = {}
        for index, value in enumerate(end.values):
            if is_live(self.f, end.at, index):
                self.values[index] = self._place(self.values[index], value, name_at(self.f, end.at, index))
        for obj, snapshot in end.snapshots.items():
            if obj.born < self.began:
                self.snapshots[obj] = self._contents(
                    obj, self.snapshots.get(obj) or snapshots.take(obj), snapshot
                )
        return self.widened

    def _lost(self, refusal: BranchMismatch) -> BranchMismatch:
        """Note that a value cannot be carried round the loop. That is refused only if it is read again."""
        self.widened, refusal.location = True, self.t.location()
        self.t.paths.expect_cases()
        return refusal

    def _place(self, template: Any, end: Any, name: str) -> Any:
        if type(template) is ChoiceVariable and isinstance(template.undecided, Exception):
            return template
        if type(template) not in (Carry, Remade) and (template is end or is_same_constant(template, end)):
            return template
        key = template, end
        if key not in self._seen:
            # Places that held one value have parted, so each needs a carry of its own.
            if type(template) in (Carry, Remade) and any(known is template for known, _ in self._seen):
                template, self.widened = _copied(template), True
            self._seen[key] = None
            widen = (
                self._object if type(template) is Remade or self._is_remade(template, end) else self._carry
            )
            self._seen[key] = widen(template, end, name) or ChoiceVariable(
                self._lost(self._mismatch(template, end, name))
            )
        return self._seen[key] or ChoiceVariable(self._lost(self._mismatch(template, end, name)))

    def _mismatch(self, template: Any, end: Any, name: str) -> BranchMismatch:
        first = (
            template.start
            if type(template) is Carry
            else template.first
            if type(template) is Remade
            else template
        )
        return mismatch(self.t, _WHAT, name, first, end)

    def _is_remade(self, first: Any, end: Any) -> bool:
        if not all(issubclass(type(value), ObjectVariable) for value in (first, end)) or not can_be_merged(
            first, end
        ):
            return False
        return first.cls is tuple or (first.source is None and end.born >= self.began)

    def _object(self, template: Any, end: Any, name: str) -> Remade | None:
        if type(template) is not Remade:
            template, self.widened = Remade(template, snapshots.take(template), template.dict), True
        if not self._is_remade(template.first, end) or (template.namespace is None) is not (end.dict is None):
            return None
        first, last = align(self.t, blank_like(end), template.snapshot, self._end.snapshot_of(end))
        if not first.is_like(last):
            return None
        template.snapshot = self._zipped(first, last, name)
        template.namespace = self._place(template.namespace, end.dict, name)
        return None if is_undecided(template.namespace) else cast(Remade, template)

    def _zipped(self, template: Snapshot, end: Snapshot, name: str) -> Snapshot:
        labels = labels_of(template, name)
        return template.with_parts(list(map(self._place, template.parts, end.parts, labels)))

    def _contents(self, obj: ObjectVariable, template: Snapshot, end: Snapshot) -> Snapshot:
        if isinstance(template.divided, Exception) or is_same_snapshot(template, end):
            return template
        name = name_in(self.f, obj)
        first, last = align(self.t, obj, template, end)
        if first.is_like(last):
            self.widened |= issubclass(type(obj), TensorVariable) and first.form != template.form
            zipped = self._zipped(first, last, name)
            loose = [*zipped.slots.values(), *(zipped.items if issubclass(type(obj), CellVariable) else ())]
            if not any(
                type(part) is Carry and {None, ABSENT, UNREAD} & set(part.alternatives) for part in loose
            ):
                return zipped
        elif are_alike_lists(first, last) and last.items[: len(first.items)] == first.items:
            if len(last.items) == len(first.items):
                return first
            self.runs.append(runtime_lists.new_run(self.t, f"appends to `{name}`"))
            self.widened = True
            return attrs.evolve(first, items=(*first.items, self.runs[-1]))
        return Snapshot(
            divided=self._lost(BranchMismatch(f"{_WHAT} leave `{name}` with contents that are not alike."))
        )

    def _carry(self, template: Any, end: Any, name: str) -> Carry | None:
        carry = template if type(template) is Carry else Carry(template, [], name)
        carry.end = end
        for value in [end] if carry is template else [template, end]:
            for _, case in alternatives(value):
                if not self._admit(carry, case):
                    return None
        return carry if len(carry.alternatives) <= _MOST_ALTERNATIVES else None

    def _admit(self, carry: Carry, case: Any) -> bool:
        index = alternative_for(self.t, carry, case)
        if index is None:
            kind, self.widened = runtime_lists.kind_of(self.t, case), True
            if kind is None and case is not None:
                young = issubclass(type(case), ObjectVariable) and case.born >= self.began
                if young or type(case) in (ChoiceVariable, SliceVariable):
                    return False
            carry.alternatives.append(case if kind is None else self._new_leaf(kind, case))
        elif type(leaf := carry.alternatives[index]) is Leaf:
            self._widen_leaf(leaf, case)
        return True

    def _new_leaf(self, kind: object, case: Variable) -> Leaf:
        leaf = Leaf(kind, case, getattr(case, "meta", None), low=self._low(case))
        for axis, size in enumerate(leaf.meta.shape if leaf.meta else ()):
            if type(size) is not int and not shapes.of(self.t).is_bound(size.node.expr):
                leaf.sizes[axis] = Size(0)
        return leaf

    def _low(self, number: Any) -> float:
        if isinstance(number, Variable):
            if number.cls is not int:
                return -math.inf
            number = number.value if isinstance(number, ConstantVariable) else number.symbolic  # type: ignore[attr-defined]
        return shapes.of(self.t).bounds(number)[0]

    def _widen_leaf(self, leaf: Leaf, case: Any) -> None:
        if leaf.meta is None:
            if self._low(case) < leaf.low:
                leaf.low, self.widened = 0 if self._low(case) >= 0 else -math.inf, True
            return
        old, new = leaf.meta, case.meta
        for axis, (before, after) in enumerate(zip(old.shape, new.shape)):
            size = leaf.sizes.get(axis)
            if size is None and _is_same_size(before, after):
                continue
            if size is None or self._ends.setdefault(size, str(after)) != str(after):
                fresh = Size(max(self._low(before), 0) if size is None else size.low)
                size = leaf.sizes[axis] = self._sizes.setdefault((size or str(before), str(after)), fresh)
                self.widened = True
            if self._low(after) < size.low and size.low:
                size.low, self.widened = 0, True
        dense = all(str(meta.strides) == str(metadata.contiguous_strides(meta.shape)) for meta in (old, new))
        same_layout = dense or (not leaf.sizes and str(old.strides) == str(new.strides))
        path_dependent = (
            old.path_dependent
            or new.path_dependent
            or not same_layout
            or old.requires_grad != new.requires_grad
        )
        needs_grad = old.requires_grad or new.requires_grad
        leaf.meta = shapes.changed(
            self.t,
            old,
            path_dependent=path_dependent,
            requires_grad=needs_grad,
            is_leaf=old.is_leaf and new.is_leaf,
        )
        self.widened |= leaf.meta is not old


def _is_same_size(first: Any, second: Any) -> bool:
    """Whether two sizes are equal. Backed sizes need only agree in this call, which adds a guard."""
    backed = all(type(size) is int or size.node.has_hint() for size in (first, second))
    return str(first) == str(second) or (backed and bool(first == second))


def _copied(template: Any) -> Any:
    if type(template) is Carry:
        kinds = [
            attrs.evolve(kind, sizes=dict(kind.sizes)) if type(kind) is Leaf else kind
            for kind in template.alternatives
        ]
        return Carry(template.start, kinds, template.name)
    return attrs.evolve(template)


def alternative_for(t: Tracer, carry: Carry, case: Variable | None) -> int | None:
    kind = runtime_lists.kind_of(t, case)
    for index, known in enumerate(carry.alternatives):
        if known.kind == kind if type(known) is Leaf else known is case or is_same_constant(known, case):
            return index
    return None
