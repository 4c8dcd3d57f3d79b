"""Making values that are computed in only one side of a branch, or inside a loop, usable after it.

Each Variable is kept, and its node is replaced by a new result of the branch or loop node. A run that does
not compute the value returns a dummy, the stand-in, which is never read.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import attrs
import torch

from ...variables import (
    ConstantVariable,
    ObjectVariable,
    OpaqueVariable,
    RuntimeTextVariable,
    SymNumberVariable,
    TensorVariable,
    Variable,
)
from ...variables.snapshots import Snapshot
from .. import _torch
from ..heap import snapshots
from ..heap.identity import storage_of
from ..ir import metadata
from ..ir.graph import Node
from ..ir.metadata import Storage, TensorMeta
from ..protocol import numbers
from ..recording import emit
from ..sizes import shapes
from ..tensors.inputs import new_tensor
from ..tensors.operands import call_node, lowered
from .subgraphs import Subgraph

if TYPE_CHECKING:
    from ..tracer import Tracer


@attrs.define(eq=False)
class EscapeSet:
    """Adds the values that are needed after a subgraph to its outputs, `leaves`, and rebinds their nodes."""

    t: Tracer
    subgraph: Subgraph
    began: int
    leaves: list[Variable]
    others: Sequence[Variable] = ()  # What the other side gives for the first leaves.
    _places: dict[Node, int] = attrs.Factory(dict)
    _moved: dict[Any, int] = attrs.Factory(dict)  # The Variables whose node is in the subgraph.
    _sizes: dict[Any, tuple[int, int, Any]] = attrs.Factory(dict)  # By symbol: the leaf, its axis, the size.
    _symbols: dict[Any, int] = attrs.Factory(dict)
    _formulas: list[SymNumberVariable] = attrs.Factory(list)

    def __attrs_post_init__(self) -> None:
        for index, (leaf, other) in enumerate(itertools.zip_longest(self.leaves, self.others)):
            # A result whose size depends on the side would hide the size of this one from a compiler.
            if (node := getattr(leaf, "node", None)) and (
                other is None or _sizes_of(leaf) == _sizes_of(other)
            ):
                self._places[node] = index

    def is_young(self, variable: Any) -> bool:
        """Whether `variable` may be, or hold, a value that was made in the subgraph."""
        return (
            not issubclass(type(variable), ObjectVariable | SymNumberVariable) or variable.born >= self.began
        )

    def reach(self, roots: Iterable[Any], overlay: Mapping[ObjectVariable, Snapshot]) -> list[Variable]:
        return [
            variable
            for variable in snapshots.reachable(roots, self.is_young, overlay)
            if self.is_young(variable)
        ]

    def take_out(self, variables: Iterable[Variable], changed: Iterable[Snapshot] = ()) -> None:
        for variable in variables:
            kind = type(variable)
            if issubclass(kind, TensorVariable):
                self._tensor(variable)
            elif kind is SymNumberVariable:
                self._number(cast(SymNumberVariable, variable))
            elif issubclass(kind, OpaqueVariable):
                self._move(variable, cast(OpaqueVariable, variable))
        for snapshot in changed:
            for meta in snapshot.form:
                if type(meta) is TensorMeta:
                    self._take_symbols([*meta.shape, *meta.strides])

    def _is_inside(self, node: Node | None) -> bool:
        return node is not None and node.graph is self.subgraph._graph

    def _move(
        self, variable: Variable, leaf: TensorVariable | SymNumberVariable | OpaqueVariable
    ) -> int | None:
        if not self._is_inside(leaf.node):
            return None
        self._moved[variable] = self._place(leaf)
        return self._moved[variable]

    def _place(self, leaf: Any) -> int:
        if leaf.node not in self._places:
            self._places[leaf.node] = len(self.leaves)
            self.leaves.append(leaf)
        return self._places[leaf.node]

    def _tensor(self, tensor: Any) -> None:
        node, meta = (object.__getattribute__(tensor, name) for name in ("node", "meta"))
        if not self._is_inside(node):
            return
        storage = storage_of(tensor)
        if storage is not None and storage.has_views and storage.split_at is None:
            storage.split_at = self.t.recording.node_count
        place = self._move(tensor, TensorVariable(torch.Tensor, node, meta or node.value, Storage()))
        for axis, size in enumerate(meta.shape if meta else ()):
            if type(size) is not int and self._is_inside(shapes.of(self.t).nodes.get(size.node.expr)):
                self._sizes.setdefault(size.node.expr, (cast(int, place), axis, size))
        self._take_symbols([*meta.shape, *meta.strides] if meta else [])

    def _number(self, number: SymNumberVariable) -> None:
        if number.symbolic is None:
            self._move(number, number)
        else:
            self._take_symbols([number.symbolic])
            if self._is_inside(number.node):
                self._formulas.append(number)

    def _take_symbols(self, numbers: list[Any]) -> None:
        nodes = shapes.of(self.t).nodes
        for number in numbers:
            for symbol in (
                ()
                if type(number) is int
                else _torch.own_expression(number).free_symbols | number.node.expr.free_symbols
            ):
                if symbol not in self._sizes and self._is_inside(nodes.get(symbol)):
                    self._symbols[symbol] = self._place(SymNumberVariable(int, node=nodes[symbol]))

    def rebind(self, results: Sequence[Variable]) -> None:
        """Point the escaping Variables and size symbols at `results`, the op's results for `leaves`."""
        t, symbols = self.t, shapes.of(self.t).nodes
        for variable, place in self._moved.items():
            node = variable.node = lowered(t, results[place])
            if issubclass(type(variable), TensorVariable):
                joined, node.storage = node.storage, storage_of(variable)
                if joined is not None and node.storage is not None and joined is not node.storage:
                    node.storage.also |= {joined, *joined.also}
            if type(variable) in (SymNumberVariable, RuntimeTextVariable):
                variable.recipe = None
        for symbol, place in self._symbols.items():
            symbols[symbol] = emit(
                t, operator.pos, lowered(t, results[place]), value=symbols[symbol].value, pure=True
            )
        for symbol, (place, axis, size) in self._sizes.items():
            symbols[symbol] = emit(t, "size", lowered(t, results[place]), axis, value=size, pure=True)
        for number in self._formulas:
            number.node = number.recipe = None


def _sizes_of(leaf: Variable) -> str:
    return str(getattr(leaf, "meta", None))


def stand_in(t: Tracer, leaf: Variable) -> Variable:
    """A dummy value of the same kind as `leaf`, in the current graph. It is free on the eager backend."""
    if isinstance(leaf, OpaqueVariable):
        is_empty_at_first = issubclass(leaf.cls, str | list)
        return type(leaf)(leaf.cls, emit(t, leaf.cls if is_empty_at_first else type(None), pure=True))
    if not isinstance(leaf, TensorVariable):
        return ConstantVariable(leaf.cls())
    meta, state = leaf.meta, shapes.of(t)
    # torch's operators take a size of 0 or 1 for a special case.
    shape = [size if type(size) is int or state.is_bound(size.node.expr) else 2 for size in meta.shape]
    sizes = [numbers.from_symbolic(t, size) for size in shape]
    node = call_node(t, torch.zeros, sizes, kwargs={"dtype": meta.dtype, "device": meta.device}, pure=True)
    node.run, node.only_eager = _nothing, True
    plain = {"requires_grad": False, "is_leaf": True, "path_dependent": False}
    return new_tensor(
        node, shapes.changed(t, meta, shape=shape, strides=metadata.contiguous_strides(shape), **plain)
    )


def _nothing(sizes: list[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return _empty(len(sizes))


@functools.cache
def _empty(rank: int) -> torch.Tensor:
    return torch.empty([0] * rank, device="cpu")


def is_stand_in(node: Node) -> bool:
    return node.run is _nothing
