"""Models of the parts of the standard library that are written in C, or that reach outside the program."""

from __future__ import annotations

from ...core.model_tables import ModelTable
from . import (
    caching,
    importing,
    introspection,
    output,
    partials,
    randomness,
    text,
    threads,
    type_expressions,
    values,
    weak_references,
)

table = ModelTable()
table.include(
    caching.table,
    importing.table,
    introspection.table,
    output.table,
    partials.table,
    randomness.table,
    text.table,
    threads.table,
    type_expressions.table,
    values.table,
    weak_references.table,
)
