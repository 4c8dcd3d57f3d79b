"""The table of all models and polyfills of Python's built-in functions and types."""

from __future__ import annotations

from ...core.model_tables import ModelTable
from ..polyfills import builtins, functools, itertools, mappings, operator, sequences
from ..polyfills import sets as set_polyfills
from . import (
    boundary_iterators,
    classes,
    dicts,
    exception_types,
    functions,
    iterators,
    objects,
    ranges,
    scalars,
    sequence_types,
    sets,
)

_POLYFILLS = builtins, functools, itertools, mappings, operator, sequences, set_polyfills
_MODELS = (
    scalars,
    classes,
    sequence_types,
    boundary_iterators,
    dicts,
    exception_types,
    functions,
    iterators,
    objects,
    ranges,
    sets,
)

# A later row replaces an earlier one.
table = ModelTable()
table.include(*[module.table for module in (*_POLYFILLS, *_MODELS)])
