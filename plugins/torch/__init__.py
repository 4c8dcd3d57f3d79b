"""torch: its operations, tensors, modes and compiler helpers."""

from __future__ import annotations

from typing import Any

from ...core.hookspecs import hookimpl
from ...core.tables import ModelTable
from . import compiler, constructors, modes, modules, operators, scalars, tensors

table = ModelTable()
table.include(compiler.table, constructors.table, modes.table, modules.table, scalars.table, tensors.table)


@hookimpl
def treetrace_model(target: object) -> Any:
    return (
        table.treetrace_model(target)
        or compiler.model_for(target)
        or operators.model_for(target)
        or modes.state_query(target)
    )


@hookimpl
def treetrace_variable(cls: type) -> Any:
    return table.treetrace_variable(cls)
