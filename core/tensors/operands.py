"""Lowering Variables to the arguments of a node. No other module does so."""

from __future__ import annotations

import itertools
import math
import re
import types
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

import attrs
import torch

from ...variables import (
    BoxedVariable,
    ClassVariable,
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    NativeVariable,
    ObjectVariable,
    OpaqueVariable,
    RuntimeTextVariable,
    SliceVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.containers import Either, ListItem, Run
from ...variables.values import UnreadConstant
from ..errors import DataDependent, UnsupportedValue
from ..heap import library_settings, numpy_memory, reads
from ..ir.graph import Node
from ..protocol import dicts, folding, keys, lists_and_sets, numbers, operators, symbolic_text
from ..recording import add_node, eager_only, emit, opaque_input
from ..sizes import size_nodes
from . import inputs

if TYPE_CHECKING:
    from ..tracer import Tracer

_MOST_CASES = 32
_KEEP_DTYPES = re.compile("tensor|asarray|item|^new$", re.IGNORECASE)


class NotAnOperand(UnsupportedValue):
    """A tensor operation is passed a value that cannot be an argument of a node."""


@attrs.define(eq=False)
class RunTimeOperand(Exception):
    """Raised when an operation's argument is a list whose length is known only when the graph runs."""

    sequence: ListVariable


def is_long_or_unknown(sequence: ListVariable) -> bool:
    """Whether a list of data-dependent length is grown by a loop, or has too many cases to trace each."""

    def count(parts: Iterable[ListItem]) -> float:
        cases: float = 1
        for part in parts:
            if type(part) is Run:
                return math.inf
            if type(part) is Either:
                cases *= count(part.if_true) + count(part.if_false)
        return cases

    return sequence.items is None and count(sequence.appended or ()) > _MOST_CASES


def _takes_any_scalar(function: Any, cls: type) -> bool:
    """Whether `function` treats a NumPy scalar of class `cls` like a Python number of the same value."""
    if cls.__module__ != "numpy" or function is None:
        return False
    name = getattr(function, "__name__", "")
    is_python = type(function) is types.FunctionType and not name.startswith("__")
    return not _KEEP_DTYPES.search(name) and (issubclass(cls, float) or not is_python)


class Operands:
    """Lowers arguments to nodes and constants, and builds the memo's key in the same pass."""

    __slots__ = ("arrays", "fixed", "floats", "graph", "inputs", "key", "numbers", "symbolic", "t", "tensors")

    def __init__(self, t: Tracer, function: Any = None) -> None:
        self.t, self.graph = t, t.recording.graph
        self.key: list[Any] = [function, t.recording.modes]
        self.tensors: dict[Node, TensorVariable] = {}
        self.numbers: list[SymNumberVariable] = []
        self.inputs: list[Node] = []
        self.symbolic = False
        self.floats: dict[Node, float | None] = {}
        self.arrays: list[tuple[Any, Any]] = []  # Those of NumPy, each with a copy of it as it is now.
        self.fixed: dict[Variable, Any] = {}  # Run-time numbers whose value in this case has been needed.

    def lower(self, value: Any) -> Any:
        kind, t = type(value), self.t
        if kind is TensorVariable:
            meta = value.meta or inputs.meta_of(t, value)
            node = value.node if value.node.graph is self.graph else self.graph.local(value.node)
            if node in self.tensors:
                self.key.append(list(self.tensors).index(node))
            else:
                self.tensors[node] = value
                self.inputs.append(node)
                self.key.append(meta)
                self.symbolic |= meta.symbolic
            return node
        if kind is UnreadConstant and _takes_any_scalar(self.key[0], value.cls):
            if (number := numbers.varying_part(t, value)) is not None:
                return self._number(number)
        if kind is ConstantVariable or isinstance(value, ConstantVariable):
            self.key += value.cls, value.value
            return value.value
        if kind is TupleVariable or kind is ListVariable:
            if value.items is None and is_long_or_unknown(value):
                return self._run_time_list(value)
            items = lists_and_sets.items_of(t, value)
            self.key += value.cls if value.cls is torch.Size else kind, len(items)
            lowered = [self.lower(item) for item in items]
            if value.cls is torch.Size and not any(type(item) is Node for item in lowered):
                return torch.Size(lowered)
            return tuple(lowered) if kind is TupleVariable else lowered
        if kind is SliceVariable:
            self.key.append(slice)
            bounds = [
                operators.index(t, part) if type(part) is TensorVariable else part for part in value.parts
            ]
            return slice(*map(self.lower, bounds))
        if kind is SymNumberVariable:
            return self._number(value)
        return self._other(value)

    def _number(self, number: SymNumberVariable) -> Any:
        t = self.t
        if numbers.is_settled(t, number):
            return self.lower(ConstantVariable(numbers.specialize(t, number)))
        node = t.recording.graph.local(size_nodes.node_of(t, number))
        self.key.append(number.cls if number.symbolic is None else (number.symbolic.node.expr,))
        self.inputs.append(node)
        self.numbers.append(number)
        if node.value is float:
            self.floats[node] = number.hint
        self.symbolic = True
        return node

    def _node(self, node: Node) -> Node:
        self.inputs.append(self.graph.local(node))
        return self.inputs[-1]

    def _run_time_list(self, sequence: ListVariable) -> Node:
        raise RunTimeOperand(sequence)

    def _other(self, value: Any) -> Any:
        t = self.t
        if isinstance(value, BoxedVariable) and issubclass(value.cls, reads.BOXED):
            return self.lower(value.payload)
        if isinstance(value, ClassVariable) and value.source is not None:
            self.key.append(value.real)
            return value.real
        if isinstance(value, ConstDictVariable) and all(type(key) is str for key in dicts.complete(t, value)):
            self.key += dict, *value.entries
            return {key: self.lower(item) for key, item in dicts.pairs(t, value)}
        if isinstance(value, NativeVariable) and hasattr(value.value, "__array_interface__"):
            numpy_memory.require_current(t, value.value)
            array = value.value.copy(order="K")
            self.arrays.append((value.value, array))
            self.key += array.shape, array.strides, array.dtype.str
            node = emit(t, numpy_memory.maker_of(array), value=array)
            node.constant = True
        elif type(value) is OpaqueVariable and value.cls is torch.Generator:
            self.key.append(value.cls)
            node = self.graph.local(value.node)
        elif (
            isinstance(value, ObjectVariable)
            and value.source is not None
            and issubclass(value.cls, torch.Generator)
        ):
            self.key.append(value.cls)
            reason = f"A graph for a compiler cannot take the generator `{value.source}`."
            eager_only(t, UnsupportedValue(reason, "Draw outside, or use `treetrace.trace`."))
            node = t.recording.graph.local(opaque_input(t, value))
        else:
            raise NotAnOperand(f"A {value.cls.__name__} is passed to a tensor operation.")
        self.inputs.append(node)
        return node


class AnyOperands(Operands):
    """Lowers the arguments of a node that skips inference: also subgraphs, text and outside objects.

    Plain containers may hold the Variables. The node might mutate a tensor, so that stops being constant.
    """

    __slots__ = ()

    def lower(self, value: Any) -> Any:
        result = super().lower(value)
        if type(value) is TensorVariable:
            value.storage.constant = False
        return result

    def _number(self, number: SymNumberVariable) -> Any:
        return self._node(size_nodes.node_of(self.t, number))

    def _run_time_list(self, sequence: ListVariable) -> Node:
        return self._node(self.joined(lists_and_sets.parts_of_list(self.t, sequence)))

    def _other(self, value: Any) -> Any:
        t = self.t
        if type(value) in (tuple, list):
            return type(value)(map(self.lower, value))
        if type(value) is dict:
            return {key: self.lower(part) for key, part in value.items()}
        if type(node := getattr(value, "_node", value)) is Node:  # Also that of a GraphValue.
            return self._node(node)
        if not isinstance(value, Variable):
            return getattr(value, "_graph", value)  # A Subgraph, or a constant.
        if isinstance(value, OpaqueVariable):
            return self._node(value.node)
        if (
            (type(value) is ObjectVariable or issubclass(value.cls, torch.Tensor))
            and value.source is not None
            and not t.plugins.kind(value.cls).pinned
        ):
            eager_only(
                t, UnsupportedValue(f"A graph for a compiler cannot take the object `{value.source}`.")
            )
            return self._node(opaque_input(t, cast(ObjectVariable, value)))
        if isinstance(value, ConstDictVariable) and value.cls is dict:
            return {
                folding.to_python(t, keys.key_variable(key)): self.lower(item)
                for key, item in dicts.pairs(t, value)
            }
        return folding.to_python(t, value)

    def joined(self, parts: Iterable[ListItem]) -> Node:
        """Add a node that builds a real list from `parts`, including spans of data-dependent length."""
        spans: list[Any] = []
        for part in parts:
            if type(part) is Either:
                sides = self.joined(part.if_true), self.joined(part.if_false)
                spans.append(call_node(self.t, select, part.test, *sides, pure=True, lowering=type(self)))
            else:
                spans.append(part.items if type(part) is Run else [part])
        node = call_node(self.t, concatenated, *spans, pure=True, lowering=type(self))
        node.standalone_form = DataDependent(
            "The length of a list depends on the data.", RUN_TIME_LIST_ADVICE
        )
        return node


RUN_TIME_LIST_ADVICE = "Use `treetrace.trace`, or write into a tensor of fixed size."


def select(test: bool, if_true: Any, if_false: Any) -> Any:
    return if_true if test else if_false


def concatenated(*spans: list[Any]) -> list[Any]:
    return list(itertools.chain.from_iterable(spans))


def call_node(
    t: Tracer,
    target: Callable[..., Any] | str,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    pure: bool = False,
    lowering: type[AnyOperands] = AnyOperands,
) -> Node:
    """Append a node that calls `target` on the lowered arguments, without inferring its result."""
    operands = lowering(t)
    positional, named = operands.lower(args), operands.lower(dict(kwargs or {}))
    node = add_node(t, target, positional, named, operands.inputs, None)
    node.pure = pure
    return node


def lowered(t: Tracer, value: Variable) -> Any:
    """The node or constant for a tensor, number or constant Variable, to use as an output of the graph."""
    return AnyOperands(t).lower(value)


def runtime_text(t: Tracer, function: Callable[..., str], *args: Variable) -> RuntimeTextVariable:
    """A string that `function` makes from run-time values when the graph runs."""
    library_settings.require_current(t, "A value is turned into text")

    def unfixed(part: Variable) -> Variable:
        if (
            type(part) is TupleVariable
            and part.cls is tuple
            and any(map(symbolic_text.is_derived, part.items))
        ):
            return TupleVariable(tuple, tuple(map(unfixed, part.items)))
        recipe = symbolic_text.is_derived(part) and symbolic_text.recipe_of(part)
        return runtime_text(t, recipe[0], *recipe[1]) if recipe else part

    args = tuple(map(unfixed, args))
    node = call_node(t, function, *args, pure=True)
    node.value = str
    node.standalone_form = DataDependent(
        "A string is made from the data in a tensor, which only the eager backend can do."
    )
    return RuntimeTextVariable(str, node, (function, args))
