"""NumPy. A call on constants really runs at capture time, and any other is a node of the graph."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ...core import plugin_api as api
from ...core.heap import numpy_memory
from ...variables import NativeVariable, Variable
from ..torch import numpy_interop
from . import in_graph, on_constants
from .array_metadata import Form
from .purity import DESCRIPTORS, is_numpy, is_pure


def _model(function: Any, name: str) -> Callable[..., Variable]:
    folded = on_constants.folded(function)

    def model(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        if not in_graph.is_needed(t, name, [*args, *kwargs.values()]):
            try:
                return folded(t, *args, **kwargs)
            except on_constants.NotConstant:
                pass
        return in_graph.call(t, function, name, args, kwargs)

    return model


def _base(t: api.Tracer, array: Any) -> Variable | None:
    field = sys.modules["numpy"].ndarray.base
    if array.source is not None:
        return api.get_slot(t, array, field)
    is_own = isinstance(array, NativeVariable) and array.value.base is None
    if not is_own or numpy_memory.is_borrowed(t, array.value):
        raise api.UnsupportedValue("`base` is read from a view or a result that the call has made.")
    return api.from_python(t, None)


def _refuse_setting(t: api.Tracer, array: Variable, value: Variable | None) -> None:
    raise api.UnsupportedValue("An attribute of one of NumPy's objects is assigned to.")


@api.hookimpl
def treetrace_model(target: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if target is numpy_interop.tensor_on:
        return in_graph.tensor_on
    if numpy is not None and target is numpy.ndarray.base:
        return api.Field(_base)
    if numpy is None or not is_pure(target, numpy):
        return None
    name = getattr(target, "__name__", "")
    return (
        api.Field(_model(target.__get__, name), _refuse_setting)
        if type(target) in DESCRIPTORS[2:]
        else _model(target, name)
    )


@api.hookimpl
def treetrace_variable(cls: type) -> api.VariableKind | None:
    if not is_numpy(cls):
        return api.VariableKind(constant=True) if cls is Form else None
    numpy = sys.modules["numpy"]
    if issubclass(cls, numpy.generic | numpy.dtype) and cls is not numpy.void:
        return api.VariableKind(constant=True)
    if cls in (numpy.ufunc, numpy.finfo, numpy.iinfo):
        return api.VariableKind(pinned=True)
    return api.VariableKind(native=True) if cls is numpy.ndarray else None
