"""Which sizes and numbers of a call are symbolic."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import attrs
import torch

from ...variables import Source, TensorVariable, sources
from .. import _torch
from ..errors import BadShapeSpec
from .dims import Bounded, Dim, Hint, hint_of

VARIED: Any = object()
_NO_MARKS = _torch.controls.Marks(set(), set(), set(), {})
_ATTRIBUTES = (
    sources.INSTANCE_DICT,
    sources.RAW_INSTANCE_DICT,
    sources.CLASS_DICT,
    sources.FIELD,
    sources.CALL,
)


@attrs.frozen
class Declared:
    """What `dynamic_shapes` says about the arguments of one call."""

    axes: dict[int, tuple[Any, ...]] = attrs.Factory(dict)  # By the id of a tensor.
    numbers: dict[str, Hint | Bounded] = attrs.Factory(dict)  # By the name of its Source.

    def __bool__(self) -> bool:
        return bool(self.axes or self.numbers)


@attrs.frozen
class Varying:
    """Marks an axis as symbolic though `dynamic_shapes` does not declare it, as when its size has changed."""

    # Its sizes so far, if they have changed. Axes with one history share a symbol.
    history: tuple[int, ...] | None = None
    is_unbacked: bool = False  # By a mark: even compiled code must take any size.


@attrs.frozen
class ShapePolicy:
    """Decides which sizes and numbers a capture treats as symbolic.

    `numbers` and `shapes` hold what earlier captures saw, by the Source's name and, for a tensor, its rank.
    """

    dynamic: bool | None = False
    declared: Declared = Declared()
    numbers: dict[str, Any] = attrs.Factory(dict)
    shapes: dict[tuple[str, int], tuple[tuple[int, ...], ...]] = attrs.Factory(dict)
    varying_items: frozenset[tuple[str, int, int]] = frozenset()  # What varies in one item may in the rest.
    least_size: int = 2  # Of varying axes. To cover 1 or 0 takes more care, so that waits until it is needed.
    fixed_dims: frozenset[str] = frozenset()  # Declared, but 0 or 1 in this call, where the program differs.
    float_inputs: bool = True  # Whether a float may be symbolic at all.
    obeys_marks: bool = False  # Whether `mark_dynamic`, `mark_static` and the like apply.
    varies: bool = attrs.field(init=False)

    @varies.default
    def _anything_varies(self) -> bool:
        return bool(self.dynamic or self.declared or self.numbers or self.shapes or self.obeys_marks)

    @property
    def varies_unasked(self) -> bool:
        return bool(self.dynamic or self.numbers or self.shapes)

    def declared_for(self, number: Source) -> Hint | Bounded | None:
        is_argument = self.declared.numbers and is_in_arguments(number)
        return self.declared.numbers.get(str(number)) if is_argument else None

    def number_is_symbolic(self, source: Source, value: Any) -> bool:
        if (entry := self.declared_for(source)) is not None:
            return hint_of(entry) is not Hint.STATIC and (self.float_inputs or type(value) is int)
        if self.numbers:
            before = self.numbers.get(str(source), value)
            if before is VARIED or (type(before) is type(value) and before != value and value == value):
                return True
        return bool(self.dynamic) and _is_passed_in(source)

    def dynamic_axes(self, tensor: TensorVariable) -> dict[int, Dim | Hint | Bounded | Varying]:
        shape, is_weight = tensor.real.shape, issubclass(tensor.cls, torch.nn.Parameter)
        declared = self.declared.axes.get(id(tensor.real)) or (None,) * len(shape)
        marks = (self.obeys_marks and _torch.controls.Marks.of(tensor.real)) or _NO_MARKS
        is_dynamic = self.dynamic and not is_weight and not is_buffer(tensor.source)
        name = str(tensor.source) if self.shapes and not is_weight else ""
        earlier = self.shapes.get((name, len(shape)), ())
        axes: dict[int, Dim | Hint | Bounded | Varying] = {}
        for axis, (size, dim) in enumerate(zip(shape, declared)):
            history = *[before[axis] for before in earlier], size
            if dim is not None:
                axes |= {} if hint_of(dim) is Hint.STATIC else {axis: dim}
            elif axis in marks.static:
                continue
            elif axis in marks.ranges:
                axes[axis] = _within(marks.ranges[axis], size, f"Axis {axis} of `{tensor.source}`")
            elif axis in marks.unbacked:
                axes[axis] = Varying(is_unbacked=True)
            elif len(set(history)) > 1:
                axes[axis] = Varying(history)
            elif (is_dynamic or axis in marks.dynamic) and size > 1:
                axes[axis] = Varying()
            elif self.varying_items and (_siblings(name), len(shape), axis) in self.varying_items:
                axes[axis] = Varying()
        return axes

    def having_seen(self, numbers: Iterable[tuple[Source, Any]], tensors: Iterable[Any]) -> ShapePolicy:
        """The policy for the next capture, with the numbers and tensor shapes of this capture added."""
        if self.dynamic is False:
            return self
        values, shapes, items = dict(self.numbers), dict(self.shapes), set(self.varying_items)
        for source, value in numbers:
            before = values.setdefault(str(source), value)
            if before is not value and (type(before) is not type(value) or before != value):
                values[str(source)] = (
                    VARIED if VARIED in (before, value) or type(before) is type(value) else value
                )
        for row in tensors:
            if not issubclass(row.cls, torch.nn.Parameter):
                name, rank = str(row.source), len(row.sizes)
                seen = shapes[name, rank] = *shapes.get((name, rank), ()), tuple(row.meta.shape)
                for axis, sizes in enumerate(zip(*seen)) if _siblings(name) != name else ():
                    items.update([(_siblings(name), rank, axis)] * (len(set(sizes)) > 1))
        return attrs.evolve(self, numbers=values, shapes=shapes, varying_items=frozenset(items))


def _within(bounds: tuple[int | None, int | None], size: int, what: str) -> Bounded:
    low, high = bounds
    if size < (low or 0) or (high is not None and size > high):
        raise BadShapeSpec(f"{what} has the size {size}, but is marked with min={low} and max={high}.")
    return Hint.AUTO(min=low, max=high)


def _siblings(name: str) -> str:
    return re.sub(r"\[\d+]", "[]", name)


def is_in_arguments(source: Source) -> bool:
    return source.root.form in (sources.ARGUMENTS, sources.KEYWORDS)


def _is_passed_in(source: Source) -> bool:
    """Whether a number is an argument or an item in one, and not an attribute. Attributes rarely change."""
    return is_in_arguments(source) and not any(step.form in _ATTRIBUTES for step in source.inward())


def is_buffer(source: Source | None) -> bool:
    table = source.base if source else None
    return table is not None and type(table.key) is str and table.key == "_buffers"
