"""Tracing lists whose length is known only when the graph runs: their length, items and appends."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch

from ...variables import (
    ConstantVariable,
    ListVariable,
    ObjectVariable,
    OpaqueVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.choices import is_undecided
from ...variables.containers import Either, ListItem, Run
from ...variables.snapshots import Snapshot
from ..errors import DataDependent
from ..heap.identity import make_twins
from ..heap.journal import rewrite
from ..ir import metadata
from ..ir.graph import Node
from ..ir.metadata import TensorMeta
from ..protocol import lists_and_sets, numbers
from ..recording import emit, opaque_input
from ..sizes import shapes
from . import inputs
from .inputs import new_tensor
from .operands import RUN_TIME_LIST_ADVICE, AnyOperands, call_node

if TYPE_CHECKING:
    from ..tracer import Tracer


def widened(t: Tracer, metas: Sequence[TensorMeta], path_dependent: bool = False) -> TensorMeta:
    """Metadata that covers all `metas`, of one dtype and rank. Sizes that differ become unbacked symbols."""
    state, first = shapes.of(t), metas[0]
    shape = list(first.shape)
    for axis, size in enumerate(shape):
        known = type(size) is int or state.is_bound(size.node.expr)
        if not known or any(str(meta.shape[axis]) != str(size) for meta in metas):
            shape[axis] = state.unbacked_size()
    dense = all(str(meta.strides) == str(metadata.contiguous_strides(meta.shape)) for meta in metas)
    alike = all(str(meta.strides) == str(first.strides) for meta in metas) and str(shape) == str(
        list(first.shape)
    )
    needs_grad = any(meta.requires_grad for meta in metas)
    return shapes.changed(
        t,
        first,
        shape=shape,
        strides=first.strides if alike else metadata.contiguous_strides(shape),
        requires_grad=needs_grad,
        is_leaf=all(meta.is_leaf for meta in metas),
        path_dependent=path_dependent
        or not (dense or alike)
        or any(meta.path_dependent or meta.requires_grad != needs_grad for meta in metas),
    )


def kind_of(t: Tracer, value: Variable | None) -> object:
    """A key that two values must share for one graph value to hold either. None if no graph value can.

    For a tensor it is the dtype, device, rank and layout; for a number or an opaque value, the class.
    """
    if value is None or is_undecided(value):
        return None
    if isinstance(value, TensorVariable):
        if value.meta is None and (value.source is None or not inputs.is_plain(value)):
            return None
        meta = inputs.meta_of(t, value)
        return meta.dtype, meta.device, len(meta.shape), meta.layout
    return value.cls if value.cls in (int, float, bool) or isinstance(value, OpaqueVariable) else None


def _samples(parts: Iterable[ListItem]) -> Iterator[Variable]:
    for part in parts:
        if type(part) is Either:
            yield from _samples((*part.if_true, *part.if_false))
        else:
            yield from part.samples if type(part) is Run else [cast(Variable, part)]


def item_like(t: Tracer, sequence: ListVariable, node: Node) -> Variable:
    """A Variable for `node`, which gives some item of `sequence`. Its metadata covers all the items."""
    item = _like(t, list(dict.fromkeys(_samples(lists_and_sets.parts_of_list(t, sequence)))), node)
    if item is None:
        lists_and_sets.items_of(t, sequence)  # Unlike items can only go by cases.
        raise DataDependent("The length of this list depends on the data, and its items are not alike.")
    return item


def _like(t: Tracer, samples: list[Any], node: Node) -> Variable | None:
    if not samples or any(map(is_undecided, samples)):
        return None
    first = samples[0]
    if all(sample.cls is tuple and len(sample.items) == len(first.items) for sample in samples):
        parts = [
            _like(t, list(column), emit(t, operator.getitem, node, index, pure=True))
            for index, column in enumerate(zip(*[sample.items for sample in samples]))
        ]
        return None if None in parts else TupleVariable(tuple, tuple(filter(None, parts)))
    kinds = {kind_of(t, sample) for sample in samples}
    if len(kinds) > 1 or None in kinds:
        return None
    if isinstance(first, OpaqueVariable):
        return type(first)(first.cls, node)
    if not isinstance(first, TensorVariable):
        return numbers.computed(t, node, first.cls)
    item = new_tensor(node, shapes.of(t).bind_sizes(node, widened(t, [sample.meta for sample in samples])))
    make_twins(item, samples)
    return item


def length(t: Tracer, sequence: ListVariable) -> Variable:
    count = numbers.computed(t, call_node(t, len, sequence), int)
    parts = lists_and_sets.parts_of_list(t, sequence)
    shapes.of(t).restrict(count.symbolic, sum(type(part) not in (Either, Run) for part in parts))
    return count


def item_at(t: Tracer, sequence: ListVariable, index: Variable) -> Variable:
    """Trace `sequence[index]`. If no span of unknown length is crossed, gives the item's own Variable."""
    if isinstance(index, ConstantVariable):
        parts = lists_and_sets.parts_of_list(t, sequence)
        passed = parts[: index.value + 1] if index.value >= 0 else parts[index.value :]
        if not any(type(part) in (Either, Run) for part in passed):
            return cast(Variable, parts[index.value])
    return item_like(t, sequence, call_node(t, operator.getitem, sequence, index))


class _Stored(AnyOperands):
    """Lowers the items of a list that the graph hands back to Python. An outside object goes by reference."""

    __slots__ = ()

    def lower(self, value: Any) -> Any:
        if not isinstance(value, ObjectVariable) or isinstance(value, TensorVariable) or value.cls is tuple:
            return super().lower(value)
        if value.source is not None:
            return self._node(opaque_input(self.t, value))
        if value.cls is torch.Size:
            return self._node(call_node(self.t, torch.Size, value, pure=True))
        refusal = DataDependent(
            f"A {value.cls.__name__} that a loop on data hands on must be new, and not used again.",
            "Use a tuple.",
        )
        if value.cls not in (list, dict) or value.born < self.t.paths.round_began:
            raise refusal
        result = super().lower(value)
        rewrite(
            self.t, value, Snapshot(divided=refusal)
        )  # The graph makes a copy, which a later use would miss.
        return result


class RealList(list[Any]):
    """A list that the running graph appends to. It is a subclass so that pytrees treat it as a leaf."""


def new_run(t: Tracer, what: str) -> Run:
    node = emit(t, RealList)
    node.standalone_form = DataDependent(f"A loop on a tensor's value {what}.", RUN_TIME_LIST_ADVICE)
    return Run(OpaqueVariable(RealList, node))


def append(t: Tracer, run: Run, item: Any) -> None:
    call_node(t, "append", run.items, item, lowering=_Stored)
