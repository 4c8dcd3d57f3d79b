"""Models of the parts of the standard library that are written in C, or that reach outside the program."""

from __future__ import annotations

from ...core.model_tables import ModelTable
from . import caching, introspection, output, partials, randomness, text, threads, values

table = ModelTable()
table.include(
    caching.table,
    introspection.table,
    output.table,
    partials.table,
    randomness.table,
    text.table,
    threads.table,
    values.table,
)
