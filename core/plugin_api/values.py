"""The plugin functions that make and inspect Variables, and trace calls and attribute access on them."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ...variables import (
    BoxedVariable,
    ListVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    UserFunctionVariable,
    Variable,
)
from ...variables.values import TRUE
from .. import plugin_checks
from ..bytecode import frames
from ..heap import reads
from ..heap.reads import query
from ..heap.writes import write_slot
from ..protocol import attributes, calls, finalizers, operators
from ..protocol.folding import from_python
from ..tracer import Tracer


def is_symbolic(value: Variable) -> bool:
    """Whether this is a number that differs between calls."""
    return isinstance(value, SymNumberVariable)


def depends_on_data(value: Variable) -> bool:
    """Whether this is a number that only the running graph knows."""
    return isinstance(value, SymNumberVariable) and value.hint is None


def as_callable(t: Tracer, model: Callable[..., Variable]) -> Variable:
    """A Variable that runs `model` when the program, or `speculate_subgraph`, calls it."""
    function = UserFunctionVariable(types.FunctionType, model=plugin_checks.checked_callback(model))
    function.real = model
    return function


def pinned(t: Tracer, value: object) -> Variable:
    """The Variable of a real object that is the same one in every call. What is read from it is guarded."""
    return reads.read_fixed(t, value)


def known_truth(t: Tracer, value: Variable) -> bool | None:
    """The truth of a value, under a guard if need be. None if only the running graph can tell."""
    if isinstance(value, TensorVariable):
        return None
    answer = operators.decide(t, value)
    return answer if isinstance(answer, bool) else None


def call(t: Tracer, fn: Variable | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Variable:
    """Trace a call. The callable may be a real one, and arguments may be plain constants."""

    def variable(value: Any) -> Variable:
        return value if isinstance(value, Variable) else from_python(t, value)

    callee = fn if isinstance(fn, Variable) else reads.read_fixed(t, fn)
    return calls.call(
        t, callee, list(map(variable, args)), {name: variable(arg) for name, arg in kwargs.items()}
    )


def call_original(
    t: Tracer, function: Callable[..., Any], /, *args: Variable, **kwargs: Variable
) -> Variable:
    """Trace a Python function's own code, bypassing its model: for the cases that a model leaves alone."""
    variable = reads.read_fixed(t, function)
    if not isinstance(variable, UserFunctionVariable):
        raise TypeError(f"call_original takes a function that is written in Python, not {function!r}.")
    return frames.inline(t, variable, list(args), kwargs)


def get_slot(t: Tracer, obj: Any, descriptor: Any) -> Variable | None:
    """Read the C-level attribute `descriptor` of `obj`, for use in a `Field`. None if it is unset."""
    return reads.read_slot(t, obj, descriptor)


def set_slot(t: Tracer, obj: Any, descriptor: Any, value: Variable | None) -> None:
    """Set the C-level attribute `descriptor` of `obj`, or with None delete it.

    If `obj` comes from outside, each call replays the change.
    """
    checked_variables("set_slot", [] if value is None else [value])
    if obj.source is not None:
        finalizers.note_dropped_slot(t, obj, descriptor)
    write_slot(t, obj, descriptor, value)


def get_attribute(t: Tracer, obj: Variable, name: str) -> Variable:
    """`getattr(obj, name)`, guarded if `obj` comes from outside."""
    return attributes.get(t, obj, name)


def set_attribute(t: Tracer, obj: Variable, name: str, value: Variable) -> None:
    """`setattr(obj, name, value)`. If `obj` comes from outside, each call replays it."""
    attributes.assign(t, obj, name, *checked_variables("set_attribute", [value]))


def guard(t: Tracer, condition: Callable[..., object], *args: Any) -> bool:
    """Evaluate `condition(*args)`, and add a guard that later calls give the same truth.

    `condition` must only read. It gets constants, and for outside Variables the real values as they are when
    the call begins.
    """
    return query(t, _truth_of(condition), *args) is TRUE


def _truth_of(condition: Callable[..., object]) -> Callable[..., bool]:
    def as_bool(*args: Any) -> bool:
        return bool(condition(*args))

    as_bool.__name__ = getattr(condition, "__name__", "condition")
    return as_bool


def checked_variables(function: str, items: Iterable[Variable]) -> list[Variable]:
    found = list(items)
    for item in found:
        if not isinstance(item, Variable):
            raise TypeError(f"{function} takes Variables, not {item!r}. Convert it with from_python.")
    return found


def make_tuple(items: Sequence[Variable]) -> Variable:
    """A new tuple of these Variables."""
    return TupleVariable(tuple, tuple(checked_variables("make_tuple", items)))


def make_list(items: Sequence[Variable]) -> Variable:
    """A new list of these Variables."""
    return ListVariable(list, checked_variables("make_list", items))


def make_dict(t: Tracer, entries: Mapping[Any, Variable]) -> Variable:
    """A new dict of these Variables. The keys are Variables or constants."""
    names = [key if isinstance(key, Variable) else from_python(t, key) for key in entries]
    pairs = zip(names, checked_variables("make_dict", entries.values()))
    return call(t, dict, make_list([make_tuple(pair) for pair in pairs]))


def box(cls: type, contents: Variable) -> Variable:
    """A Variable for a new object of the C class `cls`, whose state is `contents`.

    Only the models of its methods can use it. They get the state back with `unbox`.
    """
    return BoxedVariable(cls, TupleVariable(tuple, tuple(checked_variables("box", [contents]))))


def unbox(value: Variable) -> Variable | None:
    """The contents of what `box` made. None for an object from outside."""
    payload = value.payload if isinstance(value, BoxedVariable) and value.source is None else None
    return payload.items[0] if isinstance(payload, TupleVariable) else None
