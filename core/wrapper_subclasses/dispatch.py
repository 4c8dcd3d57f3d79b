"""Tracing operations on wrapper subclasses, which have a `__torch_dispatch__` and can be flattened.

Each operation stays one node that takes the real wrapper. Its result is inferred on a wrapper of fake
tensors.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, cast

import attrs
import torch

from ... import pytree
from ...variables import (
    BoxedVariable,
    ListVariable,
    ObjectVariable,
    OpaqueVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.sources import called
from ...variables.values import NONE
from .. import _torch
from ..errors import DataDependent, UnsupportedOperation, UnsupportedValue
from ..heap import reads
from ..heap.writes import Knowledge, Note, changed_slots
from ..ir import metadata
from ..ir.graph import Node
from ..ir.guards import EQUALS
from ..lower.fx import fake_mode
from ..process.silenced_warnings import quietly
from ..protocol import attributes, folding, lists_and_sets, numbers
from ..recording import add_input, eager_only, emit
from ..sizes.fakes import make_fake
from ..tensors.graph_values import GraphValue
from ..tensors.inputs import meta_of
from ..tracer import Tracer
from .flattening import (
    fake_wrapper,
    flattened,
    is_wrapper,
    jagged_pattern,
    kind_of,
    plain_parts,
    wrapper_form,
)

_IN_PLACE = re.compile(r"(.*[^_]_|__setitem__|__i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)__)")
_NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@attrs.define(eq=False)
class _Wrappers:
    """One capture's record of its wrapper subclass tensors: their fakes, input nodes and storages."""

    mode: Any
    fakes: dict[Variable, torch.Tensor] = attrs.Factory(dict)  # By the outside box, or a new box's payload.
    inputs: dict[Variable, Node] = attrs.Factory(dict)
    jagged: list[BoxedVariable] = attrs.Factory(list)
    operands: dict[int, Variable] = attrs.Factory(dict)  # By the id of the fake that each was tried as.
    # By the storage of a fake part, which the first item keeps alive: a tensor that stands for that memory.
    memories: dict[int, tuple[torch.Tensor, Variable]] = attrs.Factory(dict)


_KNOWN = Knowledge(lambda t: _Wrappers(fake_mode(None)))


def _known(t: Tracer) -> _Wrappers:
    return _KNOWN.of(t, t.heap.notes)


def fake_of(t: Tracer, box: Any) -> Any:
    known = _known(t)
    if box.source is not None and box not in known.fakes:
        _admit(t, box)
    key = box.payload if box.source is None else box
    if key not in known.fakes:
        raise DataDependent(f"It is not known what this {box.cls.__name__} holds, after a branch or a write.")
    if box.source is None and ((box.dict and box.dict.entries) or changed_slots(box)):
        raise UnsupportedValue(
            f"The call changes a part of a {box.cls.__name__}, and computes with the whole."
        )
    return known.fakes[key]


def _node_of(t: Tracer, box: Any) -> Node:
    return _known(t).inputs[box] if box.source else cast(Node, box.payload.node)


def _admit(t: Tracer, box: BoxedVariable) -> None:
    known, name = _known(t), f"`{box.source}` is a {box.cls.__name__}"
    if not is_wrapper(box.cls) or kind_of(t.plugins, box.cls) is None:
        hint = (
            "Give it a `__tensor_flatten__`, admit it with `treetrace_tensor_kind`, or pass a plain tensor."
        )
        raise UnsupportedValue(f"{name}, which changes what operations do.", hint)
    if not hasattr(box.cls, "__tensor_flatten__"):
        eager_only(t, UnsupportedValue(f"{name}, which a compiler cannot take without `__tensor_flatten__`."))
    assert box.source is not None
    try:
        form, fake = wrapper_form(t.plugins, box.real), fake_wrapper(t.plugins, known.mode, box.real)
    except Exception as error:
        raise UnsupportedValue(f"{name}, which cannot be remade of fake tensors: {error!s:.200}") from None
    t.guards.add(called(wrapper_form, t.plugins, box.source), EQUALS, form)
    # Reading them guards which wrappers have a part in common.
    held = flattened(t.plugins, box.real)[0].items()
    parts = [attributes.get(t, box, name) for name, part in held if isinstance(part, torch.Tensor)]
    t.heap.final_checks.append(functools.partial(_require_unchanged, t, box, parts))
    known.fakes[box] = fake
    known.inputs[box] = add_input(t, box.source, box.real, metadata.Wrapped(box.cls, fake.requires_grad))
    _note_memories(t, known.inputs[box], fake, is_outside=True)
    tried = [part for part in flattened(t.plugins, fake)[0].values() if isinstance(part, torch.Tensor)]
    known.operands |= {id(part): variable for part, variable in zip(tried, parts)}
    if jagged_pattern(box.real):
        known.jagged.append(box)
        sources, reals = zip(*[(other.source, other.real) for other in known.jagged])
        t.guards.add(called(jagged_pattern, *sources), EQUALS, jagged_pattern(*reals))


def _note_memories(t: Tracer, node: Node, fake: torch.Tensor, is_outside: bool = False) -> None:
    memories = _known(t).memories
    for part in plain_parts(t.plugins, fake):
        memory = GraphValue.outside_memory() if is_outside else GraphValue(t, node).new_memory()
        memories.setdefault(_torch.storage_id(part), (part, memory))


def _require_unchanged(t: Tracer, box: BoxedVariable, parts: list[Variable]) -> None:
    refusal = UnsupportedValue(f"The call changes a part of `{box.source}`, and computes with the whole.")
    if id(box.dict) in t.heap.mutated or any(id(part) in t.heap.mutated for part in parts):
        raise refusal
    if any(field is not _torch.TensorBase.grad for field in changed_slots(box)):
        raise refusal
    if any(tensor.storage.born == 0 for _, tensor, _ in t.recording.writes):
        # A compiler is not told which other inputs the parts share memory with.
        if any(tensor in parts or tensor.source is None for _, tensor, _ in t.recording.writes):
            eager_only(t, UnsupportedValue(f"The call writes in place beside `{box.source}`, a wrapper."))


@functools.cache
def _as_target(function: Any, beneath: bool) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _torch.DisableTorchFunctionSubclass() if beneath else contextlib.nullcontext():
            return function(*args, **kwargs)

    call.__name__ = call.__qualname__ = f"wrapped_{getattr(function, '__name__', 'call')}"
    return call


def _constant(t: Tracer, value: Any) -> Any:
    """The real value of a non-tensor argument, such as a constructor's settings, fixed for all calls."""
    if issubclass(value.cls, dict | set | list):
        raise UnsupportedValue(
            f"An operation on a wrapper subclass would get a copy of a {value.cls.__name__}."
        )
    if not isinstance(value, ObjectVariable):
        return folding.to_python(t, value)
    if value.source is not None and issubclass(value.cls, enum.Enum):
        return reads.pin(t, value)
    if dataclasses.is_dataclass(value.cls):
        names = [field.name for field in dataclasses.fields(value.cls)]
        fields = {name: _constant(t, attributes.get(t, value, name)) for name in names}
        if value.source is not None:
            return reads.pin(t, value)
        if value.cls.__dataclass_params__.frozen and attributes.class_of(t, value).source:  # type: ignore[attr-defined]
            made: Any = object.__new__(value.cls)
            for name, field in fields.items():
                object.__setattr__(made, name, field)
            return made
    return folding.to_python(t, value)


class _Operands:
    """Lowers each argument of an operation on wrappers twice: for its node, and for its run on fakes."""

    def __init__(self, t: Tracer, name: str) -> None:
        self.t, self.name = t, name
        self.fakes: dict[Variable, torch.Tensor] = {}

    def both(self, value: Any) -> tuple[Any, Any]:
        t = self.t
        if type(value) is BoxedVariable and issubclass(value.cls, torch.Tensor):
            self.fakes[value] = fake_of(t, value)
            return _node_of(t, value), self.fakes[value]
        if isinstance(value, TensorVariable):
            if meta_of(t, value).symbolic or value.meta.path_dependent:
                raise DataDependent(f"`{self.name}` takes a subclass, and a tensor whose layout may vary.")
            if value not in self.fakes:
                fake = self.fakes[value] = make_fake(_known(t).mode, value.meta, faithful=True)
                _known(t).memories[_torch.storage_id(fake)] = fake, value
            return value, self.fakes[value]
        if type(value) is OpaqueVariable and value in _known(t).fakes:
            return value, _known(t).fakes[value]
        if type(value) in (TupleVariable, ListVariable) and value.cls in (tuple, list, torch.Size):
            pairs = list(map(self.both, lists_and_sets.items_of(t, value)))
            kind = list if value.cls is list else tuple
            return kind(first for first, _ in pairs), kind(second for _, second in pairs)
        return (_constant(t, value),) * 2


def operate(
    t: Tracer, function: Any, name: str, args: Sequence[Variable], kwargs: dict[str, Variable], beneath: bool
) -> Variable:
    """Trace a call of `function` that takes or gives wrappers. `beneath` skips `__torch_function__`."""
    if t.recording.function_modes:
        raise UnsupportedOperation(f"`{name}` takes or gives a wrapper subclass under a TorchFunctionMode.")
    operands, target = _Operands(t, name), _as_target(function, beneath)
    given, tried = operands.both(TupleVariable(tuple, tuple(args)))
    named = {key: operands.both(value) for key, value in kwargs.items()}
    with _torch.DisableTorchFunctionSubclass():
        before = {variable: _state(t, fake) for variable, fake in operands.fakes.items()}
    try:
        with quietly(), _known(t).mode, t.recording.modes.applied():
            result = target(*tried, **{key: pair[1] for key, pair in named.items()})
    except Exception as error:
        raise UnsupportedOperation(f"`{name}` fails on a subclass of fake tensors: {error!s:.200}") from None
    with _torch.DisableTorchFunctionSubclass():
        aims = [*tried[:1]] * bool(_IN_PLACE.fullmatch(name)) + [named.get("out", (None, None))[1]]
        written = _written(t, name, operands.fakes, before, pytree.tree_leaves(aims))
        if not written and _is_answer(result):
            return folding.from_python(t, result)
        same = [variable for variable, fake in operands.fakes.items() if fake is result]
        if same and not written:
            return same[0]
        keywords = {key: pair[0] for key, pair in named.items()}
        node = GraphValue.of_call(t, target, *given, kwargs=keywords, repeatable=True, writes=written)._node
        node.random = t.recording.has_own_gradients = True  # What happens beneath it is not known.
        node.pure = isinstance(function, type) and not written
        _known(t).operands |= {id(fake): variable for variable, fake in operands.fakes.items()}
        return _described(t, name, node, result, operands.fakes)


def _state(t: Tracer, fake: torch.Tensor) -> tuple[Any, Any, bool]:
    parts = [fake, *plain_parts(t.plugins, fake)]
    layout = [(str(part.shape), str(part.stride()), part.dtype) for part in parts]
    return list(map(_torch.version_of, parts)), layout, fake.requires_grad


def _written(
    t: Tracer, name: str, fakes: dict[Variable, torch.Tensor], before: dict[Variable, Any], aims: list[Any]
) -> list[Variable]:
    """The Variables that stand for the storages which an operation mutated when it ran on fakes.

    `aims` count as mutated in any case. A change of an operand's shape, strides or dtype is refused.
    """
    known, found = _known(t), []
    for variable, fake in fakes.items():
        (versions, layout, learnt), now = before[variable], _state(t, fake)
        may_learn = type(variable) is BoxedVariable and not (variable.source or t.journal.checkpoints)
        if layout != now[1] or (learnt != now[2] and not may_learn):
            known.fakes.pop(getattr(variable, "payload", variable), None)
            raise UnsupportedOperation(f"`{name}` changes the shape or the history of an operand in place.")
        if versions != now[0] or any(aim is fake for aim in aims):
            found += [_memory_of(t, part) for part in plain_parts(t.plugins, fake)]
    if None in found:
        raise UnsupportedOperation(f"`{name}` replaces a part of a wrapper subclass in place.")
    return cast(list[Variable], found)


def _memory_of(t: Tracer, part: torch.Tensor) -> Variable | None:
    return _known(t).memories.get(_torch.storage_id(part), (None, None))[1]


def _is_answer(result: Any) -> bool:
    """Whether a result is only metadata: an int, dtype, device or layout, or a sequence of those."""
    if isinstance(result, tuple | list):
        return bool(result or type(result) is not list) and all(map(_is_answer, result))
    return isinstance(result, int | torch.dtype | torch.device | torch.layout)


def _described(
    t: Tracer, name: str, node: Node, result: Any, operands: dict[Variable, torch.Tensor]
) -> Variable:
    if same := [variable for variable, fake in operands.items() if fake is result]:
        return same[0]
    if id(result) in _known(t).operands:
        return _known(t).operands[id(result)]
    if result is None:
        return NONE
    if isinstance(result, tuple | list):
        parts = [emit(t, operator.getitem, node, place, pure=True) for place in range(len(result))]
        items = [_described(t, name, part, item, operands) for part, item in zip(parts, result)]
        node.value = tuple(part.value for part in parts)
        return (
            ListVariable(list, items) if type(result) is list else TupleVariable(type(result), tuple(items))
        )
    if _is_answer(result):
        return folding.from_python(t, result)
    if (
        type(result) is torch.SymInt and result.node.is_nested_int()
    ):  # Only operations can take a jagged size.
        _known(t).fakes[size := OpaqueVariable(torch.SymInt, node)] = result  # type: ignore[assignment]
        return size
    if type(result) in _NUMBERS:
        return numbers.computed(t, node, _NUMBERS[type(result)])
    if isinstance(result, _torch.FakeTensor):
        if _torch.has_symbolic_sizes(result):
            raise DataDependent(f"The shape of what `{name}` gives depends on the data in a subclass.")
        return GraphValue(t, node).as_tensor(result, _memory_of(t, result))
    if not isinstance(result, torch.Tensor) or not is_wrapper(type(result)):
        raise UnsupportedOperation(f"`{name}` of a wrapper subclass gives what a graph cannot hold.")
    if kind_of(t.plugins, type(result)) is None:
        raise UnsupportedOperation(f"`{name}` gives a {type(result).__name__}, which cannot be flattened.")
    node.value = metadata.Wrapped(type(result), result.requires_grad)
    payload = OpaqueVariable(type(result), node)
    payload.attribute, _known(t).fakes[payload] = functools.partial(_attribute, t), result
    _note_memories(t, node, result)
    return BoxedVariable(type(result), payload)


@functools.cache
def _note_for(name: str) -> Note[Any]:
    return Note(None)


def _attribute(t: Tracer, box: Any, name: str) -> Variable | None:
    """Read an attribute of a wrapper that the graph creates. None if the instance has no such attribute.

    Only its flattened parts and context are sure to match those of the fake, so any other is refused.
    """
    fake: Any
    fake, note = _known(t).fakes.get(box.payload), _note_for(name)
    if note.get(t, box) is not None:
        return cast(Variable, note.get(t, box))
    is_slot = type(field := getattr(box.cls, name, None)).__name__ == "member_descriptor"
    if fake is not None and not (reads.is_filled(field, fake) if is_slot else name in vars(fake)):
        return None
    parts, context = flattened(t.plugins, fake_of(t, box))
    value = getattr(fake, name)
    if isinstance(parts.get(name), torch.Tensor):
        with _torch.DisableTorchFunctionSubclass():
            found = _described(t, name, emit(t, getattr, box.payload.node, name, pure=True), value, {})
    elif name in parts or (_holds(context, value) and not isinstance(value, dict | set)):
        found = folding.Bridge(t).back(value, pin=True)
        t.heap.final_checks.append(functools.partial(_require_as_it_was, t, found, value, name))
    else:
        raise UnsupportedValue(f"`{name}` is read from a {box.cls.__name__} that only the running graph has.")
    note.set(t, found, box)
    return found


def _holds(context: Any, value: Any) -> bool:
    inside = context.values() if type(context) is dict else context if type(context) in (tuple, list) else ()
    return context is value or any(_holds(part, value) for part in inside)


def _require_as_it_was(t: Tracer, setting: Any, value: Any, name: str) -> None:
    if setting.source is not None:
        is_changed = id(setting) in t.heap.mutated or id(getattr(setting, "dict", None)) in t.heap.mutated
    else:
        is_changed = setting.cls is list and folding.to_python(t, setting) != value
    if is_changed:
        raise UnsupportedValue(f"The call changes `{name}` of a wrapper subclass that it has made.")
