"""Which sizes and numbers of a call are symbolic."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs
import torch

from ...variables import Source, TensorVariable, sources
from .. import _torch
from .dims import AUTOMATIC, Bounded, Dim, Hint, hint_of

VARIED: Any = object()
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
class ShapePolicy:
    """`numbers` and `sizes` hold what earlier captures saw, by the name of its Source."""

    dynamic: bool | None = False
    declared: Declared = Declared()
    numbers: dict[str, Any] = attrs.Factory(dict)
    sizes: dict[str, tuple[int | None, ...]] = attrs.Factory(dict)
    fixed_dims: frozenset[str] = frozenset()  # Declared, but 0 or 1 in this call, where the program differs.
    float_inputs: bool = True  # Whether a float may be symbolic at all.
    obeys_marks: bool = False  # Those of `mark_dynamic` and its kin.
    varies: bool = attrs.field(init=False)

    @varies.default
    def _anything_varies(self) -> bool:
        return bool(self.dynamic or self.declared or self.numbers or self.sizes or self.obeys_marks)

    @property
    def varies_unasked(self) -> bool:
        return bool(self.dynamic or self.numbers or self.sizes)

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

    def dynamic_axes(self, tensor: TensorVariable) -> dict[int, Dim | Hint | Bounded]:
        shape = tensor.real.shape
        declared = self.declared.axes.get(id(tensor.real)) or (None,) * len(shape)
        if issubclass(tensor.cls, torch.nn.Parameter):
            before = shape
        elif self.dynamic and not is_buffer(tensor.source):
            before = (None,) * len(shape)
        else:
            before = self.sizes.get(str(tensor.source), shape) if self.sizes else shape
        if self.obeys_marks and (marks := _torch.marked_axes(tensor.real)):
            before = tuple(
                marks.get(axis, size)
                for axis, size in enumerate(before if len(before) == len(shape) else shape)
            )
        axes: dict[int, Dim | Hint | Bounded] = {}
        for axis, (size, dim) in enumerate(zip(shape, declared)):
            if dim is None and len(before) == len(shape) and before[axis] != size and size > 1:
                axes[axis] = AUTOMATIC
            elif dim is not None and hint_of(dim) is not Hint.STATIC:
                axes[axis] = dim
        return axes

    def having_seen(self, numbers: Iterable[tuple[Source, Any]], tensors: Iterable[Any]) -> ShapePolicy:
        """The policy for the capture after one that saw these."""
        if self.dynamic is False:
            return self
        values, sizes = dict(self.numbers), dict(self.sizes)
        for source, value in numbers:
            before = values.setdefault(str(source), value)
            if before is not value and (type(before) is not type(value) or before != value):
                values[str(source)] = (
                    VARIED if VARIED in (before, value) or type(before) is type(value) else value
                )
        for row in tensors:
            if not issubclass(row.cls, torch.nn.Parameter):
                known = sizes.get(str(row.source), row.sizes)
                merged = tuple(a if a == b else None for a, b in zip(known, row.sizes))
                sizes[str(row.source)] = merged if len(known) == len(row.sizes) else row.sizes
        return attrs.evolve(self, numbers=values, sizes=sizes)


def is_in_arguments(source: Source) -> bool:
    return source.root.form in (sources.ARGUMENTS, sources.KEYWORDS)


def _is_passed_in(source: Source) -> bool:
    """Whether a number is an argument, or is inside one's containers. Settings on objects rarely change."""
    return is_in_arguments(source) and not any(step.form in _ATTRIBUTES for step in source.inward())


def is_buffer(source: Source | None) -> bool:
    table = source.base if source else None
    return table is not None and type(table.key) is str and table.key == "_buffers"
