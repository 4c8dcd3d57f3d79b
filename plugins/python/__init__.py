"""The table of all models and polyfills of Python's built-in functions and types."""

from __future__ import annotations

from ...core.tables import ModelTable
from ..polyfills import builtins, functools, itertools, mappings, operator, sequences
from ..polyfills import sets as set_polyfills
from . import (
    classes,
    constants,
    containers,
    dicts,
    errors,
    functions,
    iterators,
    objects,
    outside_iterators,
    ranges,
    sets,
)

_POLYFILLS = builtins, functools, itertools, mappings, operator, sequences, set_polyfills
_MODELS = (
    constants,
    classes,
    containers,
    outside_iterators,
    dicts,
    errors,
    functions,
    iterators,
    objects,
    ranges,
    sets,
)

# A later row replaces an earlier one.
table = ModelTable()
table.include(*[module.table for module in (*_POLYFILLS, *_MODELS)])
