"""torch: its operations, tensors, modes and compiler helpers."""

from __future__ import annotations

from typing import Any

from ...core import plugin_api as api
from . import (
    autograd,
    compiler_api,
    constructors,
    copying,
    cuda_refusals,
    data_reads_and_checks,
    forward_mode,
    grad_nodes,
    hooks,
    modes,
    module_hooks,
    modules,
    numpy_interop,
    operators,
    pybind_classes,
    random_generators,
    recurrent,
    subclasses,
    tensors,
)

table = api.ModelTable()
table.include(subclasses.table)
table.include(
    numpy_interop.table,
    autograd.table,
    compiler_api.table,
    constructors.table,
    copying.table,
    cuda_refusals.table,
    forward_mode.table,
    random_generators.table,
    grad_nodes.table,
    hooks.table,
    modes.table,
    module_hooks.table,
    modules.table,
    recurrent.table,
    data_reads_and_checks.table,
    tensors.table,
)


@api.hookimpl
def treetrace_model(target: object) -> Any:
    return (
        table.treetrace_model(target)
        or pybind_classes.table.treetrace_model(target)
        or compiler_api.model_for(target)
        or operators.model_for(target)
        or subclasses.model_for(target)
        or modes.state_query(target)
    )


@api.hookimpl
def treetrace_variable(cls: type) -> Any:
    return (
        subclasses.KIND
        if subclasses.overrides(cls)
        else table.treetrace_variable(cls) or pybind_classes.kind_for(cls)
    )
