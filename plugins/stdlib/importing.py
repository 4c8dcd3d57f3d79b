"""Models of `importlib` and `__import__`."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util

from ...core.errors import Unsupported
from ...core.heap import reads
from ...core.model_tables import ModelTable
from ...core.protocol import folding, imports
from ...core.tracer import Tracer
from ...variables import (
    ObjectVariable,
    Variable,
)
from ...variables.values import NONE

table = ModelTable()


def _has_spec(name: str) -> bool | None:
    try:
        return importlib.util.find_spec(name) is not None
    except Exception:
        return None


@table.model(importlib.util.find_spec)
def _find_spec(t: Tracer, /, name: Variable) -> Variable:
    found = folding.scalar(t, reads.query(t, _has_spec, folding.scalar(t, name)))
    if found is None:
        raise Unsupported(f"Looking for the module {folding.scalar(t, name)!r} raises.")
    return ObjectVariable(importlib.machinery.ModuleSpec) if found else NONE


def _installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


table.add(_installed_version, lambda t, name: reads.query(t, _installed_version, folding.scalar(t, name)))


@table.polyfill(importlib.metadata.version)
def _version(distribution_name: str) -> str:
    found = _installed_version(distribution_name)
    if found is None:
        raise importlib.metadata.PackageNotFoundError(distribution_name)
    return found


@table.model(importlib.import_module)
def _import_module(t: Tracer, /, name: Variable, package: Variable = NONE) -> Variable:
    absolute = folding.Bridge(t).run(
        importlib.util.resolve_name, folding.scalar(t, name), folding.scalar(t, package)
    )
    return imports.import_module(t, absolute, None, ("__name__",), 0)


@table.model(__import__)
def _import(
    t: Tracer, /, name: Variable, globals: Variable = NONE, locals: Variable = NONE, fromlist: Variable = NONE
) -> Variable:
    return imports.import_module(t, folding.scalar(t, name), None, folding.to_python(t, fromlist), 0)
