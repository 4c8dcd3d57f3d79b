"""NumPy. A call on constants really runs at capture time, and any other is a node of the graph."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ...core.hookspecs import hookimpl
from ...core.tables import Field, VariableKind
from ...core.tracer import Tracer
from ...variables import Variable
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


@hookimpl
def treetrace_model(target: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if target is arrays.tensor_on:
        return running.tensor_on
    if numpy is None or not is_pure(target, numpy):
        return None
    name = getattr(target, "__name__", "")
    return Field(_model(target.__get__, name)) if type(target) in DESCRIPTORS[2:] else _model(target, name)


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
