"""Python's built-in functions and types."""

from ...core.tables import ModelTable
from ..polyfills import builtins, functools, itertools, mappings, operator, sequences, sets
from . import classes, constants, containers, dicts, errors, functions, iterators, objects
from . import sets as native_sets

table = ModelTable()
table.include(
    *[module.table for module in (builtins, functools, itertools, mappings, operator, sequences, sets)]
)
table.include(
    *[
        module.table
        for module in (
            classes,
            constants,
            containers,
            dicts,
            errors,
            functions,
            iterators,
            objects,
            native_sets,
        )
    ]
)
