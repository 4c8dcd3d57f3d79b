"""The plugin for pytrees.

Pytree functions are inlined like any other Python. This adds only the models of tree specs, the lookup of
node types that plugins define, and the polyfills of optree.
"""

from __future__ import annotations

import functools
from typing import Any

from ..core.heap import reads
from ..core.hookspecs import hookimpl
from ..core.ir.guards import EQUALS
from ..core.model_tables import ModelTable, VariableKind
from ..core.protocol import folding
from ..core.tracer import Tracer
from ..pytree import _registry
from ..variables import ClassVariable, Source, Variable
from ..variables.values import NONE
from . import tree_specs

table = ModelTable()
table.include(tree_specs.table)


@table.model(_registry.plugin_node)
def _plugin_node(t: Tracer, cls: ClassVariable, /) -> Variable:
    """Ask the plugins how to flatten instances of `cls`, and return their pytree node definition or None.

    No guard is needed: when the plugins change, everything is captured again.
    """
    return NONE if cls.source is None else reads.read_fixed(t, t.plugins.pytree_node(cls.real))


@functools.cache
def _optree_table() -> ModelTable:
    import optree

    from .polyfills import optree as polyfills

    def read(t: Tracer, real: Any, source: Source) -> Variable:
        t.guards.add(source, EQUALS, real)
        return reads.read_fixed(t, polyfills.from_real(real))

    result = ModelTable()
    result.include(polyfills.table)
    result.represent(VariableKind(read=read), optree.PyTreeSpec)
    result.represent(VariableKind(convert=polyfills.to_real), polyfills.Spec)
    result.represent(VariableKind(constant=True, pinned=True), optree.PyTreeKind)
    for reader in polyfills.STATE_READERS:
        result.add(
            reader,
            lambda t, /, *args, reader=reader, **kwargs: reads.query(
                t, reader, *[folding.to_python(t, arg) for arg in (*args, *kwargs.values())]
            ),
        )
    return result


def _is_from_optree(thing: Any) -> bool:
    module = (
        getattr(thing, "__module__", None)
        if isinstance(thing, type) or type(thing).__module__ == "builtins"
        else None
    )
    return type(module) is str and (
        module.partition(".")[0] == "optree" or module.endswith("polyfills.optree")
    )


@hookimpl
def treetrace_model(target: object) -> Any:
    return (_optree_table() if _is_from_optree(target) else table).treetrace_model(target)


@hookimpl
def treetrace_variable(cls: type) -> VariableKind | None:
    return (_optree_table() if _is_from_optree(cls) else table).treetrace_variable(cls)
