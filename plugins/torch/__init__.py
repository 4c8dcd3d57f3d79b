"""torch: its operations, tensors, modes and compiler helpers."""

from __future__ import annotations

from typing import Any

from ...core.plugin_api import ModelTable, hookimpl
from . import (
    arrays,
    autograd,
    bindings,
    compiler,
    constructors,
    copying,
    devices,
    forward_mode,
    generators,
    grad_nodes,
    hooks,
    modes,
    module_hooks,
    modules,
    operators,
    recurrent,
    scalars,
    subclasses,
    tensors,
)

table = ModelTable()
table.include(subclasses.table)
table.include(
    arrays.table,
    autograd.table,
    compiler.table,
    constructors.table,
    copying.table,
    devices.table,
    forward_mode.table,
    generators.table,
    grad_nodes.table,
    hooks.table,
    modes.table,
    module_hooks.table,
    modules.table,
    recurrent.table,
    scalars.table,
    tensors.table,
)


@hookimpl
def treetrace_model(target: object) -> Any:
    return (
        table.treetrace_model(target)
        or bindings.table.treetrace_model(target)
        or compiler.model_for(target)
        or operators.model_for(target)
        or subclasses.model_for(target)
        or modes.state_query(target)
    )


@hookimpl
def treetrace_variable(cls: type) -> Any:
    return (
        subclasses.KIND
        if subclasses.overrides(cls)
        else table.treetrace_variable(cls) or bindings.kind_for(cls)
    )
