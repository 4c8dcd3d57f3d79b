"""Records NumPy calls on run-time data as nodes. The graph calls NumPy itself, so its rules hold exactly.

The metadata of a result is inferred on made-up arrays, and checked as the graph runs.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from ...core import plugin_api as api
from ...core.heap import numpy_memory
from ...core.process.silenced_warnings import quietly
from ...core.protocol import folding, numbers
from ...core.sizes import shapes
from ...variables import (
    BoxedVariable,
    ListVariable,
    NativeVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.values import NONE, NOT_IMPLEMENTED
from ..torch.numpy_interop import is_made_by_graph, is_outside_array
from . import on_constants
from .array_metadata import TRIALS, Form, check_array_form, form_of, number_for
from .purity import TEXTS

_OF_THE_FORM = set(
    "shape ndim size dtype strides itemsize nbytes device __len__ isscalar iscomplexobj".split()
)
# The shape or type of these results depends on the data, which trials on made-up data need not show.
_OF_THE_DATA = {"eig", "eigvals", "lstsq", "polyfit", "__hash__"}
_CONVERTERS = "array", "asarray", "asanyarray", "ascontiguousarray"
_MOST_ITEMS = 4096
_HINT = "Use tensors, or `treetrace.trace`."


@attrs.frozen
class _Array:
    form: Form
    memory: Variable


_ARRAYS: api.Knowledge[dict[Variable, _Array]] = api.Knowledge(lambda t: {})


def _parts(t: api.Tracer, values: Sequence[Variable]) -> Iterator[Variable]:
    for value in values:
        if value.cls in (tuple, list):
            yield from _parts(t, api.unpack(t, value))
        else:
            yield value


def is_needed(t: api.Tracer, name: str, values: Sequence[Variable]) -> bool:
    """Whether the NumPy call `name` must be a node, since these arguments cannot be taken as constants."""
    if name in _CONVERTERS and values and isinstance(values[0], TensorVariable):
        return True
    return any(
        is_made_by_graph(part)
        or (is_outside_array(part) and (name in _OF_THE_FORM or not on_constants.is_guardable(t, part)))
        or (type(part) is SymNumberVariable and part.hint is None and not numbers.has_few_values(part))
        for part in _parts(t, values)
    )


def _array(t: api.Tracer, value: Any) -> _Array:
    known = _ARRAYS.of(t, t.heap.notes)
    if value in known:
        return known[value]
    if value.source is not None:
        form = api.to_python(t, api.query(t, form_of, value))
        known[value] = _Array(form, api.GraphValue.outside_memory())
    elif type(value) is BoxedVariable:
        meta: Any = value.payload.meta  # type: ignore[attr-defined]
        shape, strides = (tuple(map(shapes.fixed_if_backed, sizes)) for sizes in (meta.shape, meta.strides))
        if not all(type(size) is int for size in (*shape, *strides)):
            raise api.DataDependent(
                "NumPy is given an array whose shape depends on the data.", "Use tensors."
            )
        like = torch.empty_strided(shape, strides, dtype=meta.dtype, device="cpu").numpy()
        return _Array(form_of(like), value.payload)
    else:
        raise api.DataDependent("NumPy is given an array that a branch or a loop has chosen.", "Use tensors.")
    return known[value]


def _call(t: api.Tracer, function: Any, *args: Any, **options: Any) -> api.GraphValue:
    refusal = api.UnsupportedOperation("NumPy computes with data that varies, as no compiler can.", _HINT)
    return api.GraphValue.of_call(t, function, *args, repeatable=True, refusal=refusal, **options)


def _in_graph(t: api.Tracer, value: Any) -> api.GraphValue:
    if type(value) is BoxedVariable and value.source is None:
        return _call(t, "numpy", value.payload, pure=True)
    return api.GraphValue.of(t, value)


@attrs.define
class _Trial:
    """One run of a NumPy function on made-up operands, to learn the metadata and aliasing of its result."""

    t: api.Tracer
    number: int
    may_write: bool
    samples: dict[Variable, Any] = attrs.Factory(dict)
    result: Any = None

    def operand(self, value: Any) -> Any:
        if value.cls in (tuple, list):
            return value.cls(map(self.operand, api.unpack(self.t, value)))
        if value not in self.samples:
            if is_made_by_graph(value) or is_outside_array(value):
                made = _array(self.t, value).form.sample(self.number, len(self.samples))
            elif type(value) is SymNumberVariable:
                made = value.cls(number_for(self.number, len(self.samples)))
            elif isinstance(value, NativeVariable) and hasattr(value.value, "flags"):
                numpy_memory.require_current(self.t, value.value)
                made = value.value.copy(order="K")
            else:
                return api.to_python(self.t, value)
            if type(made).__name__ == "ndarray":
                made.flags.writeable = self.may_write and not isinstance(value, NativeVariable)
            self.samples[value] = made
        return self.samples[value]

    def run(self, function: Any, args: Sequence[Variable], kwargs: dict[str, Variable]) -> Exception | None:
        given, named = list(map(self.operand, args)), {key: self.operand(arg) for key, arg in kwargs.items()}
        forms = list(map(form_of, self.samples.values()))
        try:
            with quietly(), sys.modules["numpy"].errstate(all="ignore"):
                self.result = function(*given, **named)
        except Exception as error:
            return error
        if forms != list(map(form_of, self.samples.values())):
            raise api.UnsupportedOperation("NumPy reshapes an array in place.", "Use `reshape`.")
        return None


def _try(t: api.Tracer, function: Any, name: str, args: Any, kwargs: Any) -> _Trial:
    """Run `function` on several sets of made-up data, and return a trial that passed.

    Refuses if the results' metadata differ. Read-only operands come first, so that a mutation is noticed.
    """
    for may_write in (True,) if name == "at" else (False, True):
        trials = [_Trial(t, number, may_write) for number in TRIALS]
        errors = [trial.run(function, args, kwargs) for trial in trials]
        if passed := [trial for trial, error in zip(trials, errors) if error is None]:
            is_open = len(passed) == 1 and passed[0].number == 0 and _is_empty(passed[0].result)
            if name in _OF_THE_DATA or is_open or len({form_of(trial.result) for trial in passed}) > 1:
                raise api.DataDependent(
                    f"The shape or type of what NumPy's `{name}` gives depends on the data."
                )
            return passed[-1]
    raise api.UnsupportedOperation(f"NumPy's `{name}` fails on made-up data: {errors[-1]!s:.200}")


def _is_empty(result: Any) -> bool:
    return getattr(result, "size", None) == 0


def _lowered(t: api.Tracer, value: Any) -> Any:
    if value.cls in (tuple, list):
        return value.cls(_lowered(t, item) for item in api.unpack(t, value))
    if is_made_by_graph(value) or is_outside_array(value):
        return _in_graph(t, value)
    if isinstance(value, NativeVariable) and hasattr(value.value, "flags"):
        return api.GraphValue.of_call(t, numpy_memory.maker_of(value.value.copy(order="K")), pure=True)
    return value if type(value) is SymNumberVariable else api.to_python(t, value)


@functools.cache
def _as_target(function: Any, name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__name__ = call.__qualname__ = f"numpy_{name}"
    return call


class _Rows:
    def __init__(self, array: Any) -> None:
        self.array, self.places = array, iter(range(len(array)))

    def __iter__(self) -> _Rows:
        return self

    def __next__(self) -> Any:
        return self.array[next(self.places)]

    def __length_hint__(self) -> int:
        return operator.length_hint(self.places)


def call(
    t: api.Tracer, function: Any, name: str, args: Sequence[Variable], kwargs: dict[str, Variable]
) -> Variable:
    if name in _CONVERTERS and args and isinstance(args[0], TensorVariable):
        args = [api.call_method(t, args[0], "numpy"), *args[1:]]
    if name in on_constants.OPERATORS and len(args) == 2 and issubclass(args[1].cls, torch.Tensor):
        return NOT_IMPLEMENTED
    if name == "__iter__" and _array(t, args[0]).form.shape:
        return BoxedVariable(type(iter(sys.modules["numpy"].empty(0))), api.call(t, _Rows, args[0]))
    if name in TEXTS:
        return api.runtime_text(t, function, _in_graph(t, args[0]).as_object(args[0].cls), *args[1:])
    trial = _try(t, function, name, args, kwargs)
    if name in _OF_THE_FORM or trial.result is NotImplemented:
        return api.from_python(t, trial.result) if name in _OF_THE_FORM else NOT_IMPLEMENTED
    same = [value for value, sample in trial.samples.items() if sample is trial.result]
    if same and not trial.may_write and type(trial.result).__name__ == "ndarray":
        return same[0]
    given, named = [_lowered(t, arg) for arg in args], {key: _lowered(t, arg) for key, arg in kwargs.items()}
    if trial.may_write and name == "at" and isinstance(args[1], NativeVariable):
        raise numpy_memory.refusal()
    arrays = [value for value in trial.samples if is_made_by_graph(value) or is_outside_array(value)]
    written = [_array(t, value).memory for value in arrays if trial.may_write]
    made = _call(t, _as_target(function, name), *given, kwargs=named, writes=written)
    _call(t, check_array_form, made, form_of(trial.result))
    return _described(t, name, made, trial.result, trial)


def _described(t: api.Tracer, name: str, value: api.GraphValue, result: Any, trial: _Trial) -> Variable:
    numpy = sys.modules["numpy"]
    if result is None:
        return NONE
    if type(result) in (int, float, bool):
        return value.as_number(type(result))
    if isinstance(result, tuple | list) and len(result) <= _MOST_ITEMS and not type(result).__dictoffset__:
        items = [_described(t, name, value.item(place), item, trial) for place, item in enumerate(result)]
        return (
            ListVariable(list, items) if type(result) is list else TupleVariable(type(result), tuple(items))
        )
    if type(result) is not numpy.ndarray and not isinstance(result, numpy.number | numpy.bool_):
        raise api.UnsupportedValue(
            f"NumPy's `{name}` gives a {type(result).__name__} that depends on the data."
        )
    arrays = {given: sample for given, sample in trial.samples.items() if type(sample) is numpy.ndarray}
    bases = [x for x, sample in arrays.items() if sample is result or numpy_memory.overlap(sample, result)]
    if bases and arrays[bases[0]] is result:
        return bases[0]
    if any(isinstance(base, NativeVariable) for base in bases):
        raise numpy_memory.refusal()
    made = value.as_object(type(result))
    memory = _array(t, bases[0]).memory if bases else value.new_memory()
    _ARRAYS.of(t, t.heap.notes)[made] = _Array(form_of(result), memory)
    return made


def tensor_on(t: api.Tracer, array: Any, /) -> Variable:
    if type(array) is BoxedVariable:
        return api.call_method(t, array.payload, "detach")
    known = _array(t, array)
    with quietly():
        like = folding.Bridge(t).run(torch.from_numpy, known.form.sample(0, 0))
    return _call(t, torch.from_numpy, array).as_tensor(like, known.memory)
