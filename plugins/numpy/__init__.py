"""NumPy. A call on constants really runs at capture time, and any other is a node of the graph."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ...core.errors import UnsupportedValue
from ...core.heap import reads
from ...core.heap.arrays import is_borrowed
from ...core.hookspecs import hookimpl
from ...core.protocol import folding
from ...core.tables import Field, VariableKind
from ...core.tracer import Tracer
from ...variables import NativeVariable, Variable
from ..torch import arrays
from . import constants, running
from .purity import DESCRIPTORS, is_numpy, is_pure


def _model(function: Any, name: str) -> Callable[..., Variable]:
    folded = constants.folded(function)

    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        if not running.is_needed(t, name, [*args, *kwargs.values()]):
            try:
                return folded(t, *args, **kwargs)
            except constants.NotConstant:
                pass
        return running.call(t, function, name, args, kwargs)

    return model


def _base(t: Tracer, array: Any) -> Variable | None:
    field = sys.modules["numpy"].ndarray.base
    if array.source is not None:
        return reads.read_slot(t, array, field)
    if not isinstance(array, NativeVariable) or is_borrowed(t, array.value) or array.value.base is not None:
        raise UnsupportedValue("`base` is read from a view or a result that the call has made.")
    return folding.from_python(t, None)


def _refuse_setting(t: Tracer, array: Variable, value: Variable | None) -> None:
    raise UnsupportedValue("An attribute of one of NumPy's objects is assigned to.")


@hookimpl
def treetrace_model(target: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if target is arrays.tensor_on:
        return running.tensor_on
    if numpy is not None and target is numpy.ndarray.base:
        return Field(_base)
    if numpy is None or not is_pure(target, numpy):
        return None
    name = getattr(target, "__name__", "")
    return (
        Field(_model(target.__get__, name), _refuse_setting)
        if type(target) in DESCRIPTORS[2:]
        else _model(target, name)
    )


@hookimpl
def treetrace_variable(cls: type) -> VariableKind | None:
    if not is_numpy(cls):
        return None
    numpy = sys.modules["numpy"]
    if issubclass(cls, numpy.generic | numpy.dtype) and cls is not numpy.void:
        return VariableKind(constant=True)
    if cls in (numpy.ufunc, numpy.finfo, numpy.iinfo):
        return VariableKind(pinned=True)
    return VariableKind(native=True) if cls is numpy.ndarray else None
