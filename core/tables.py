"""A table of models: the simplest way to write a plugin."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from .hookspecs import hookimpl

T = TypeVar("T")


@attrs.frozen
class Polyfill:
    """Plain Python that is traced in place of a callable which cannot be."""

    replacement: Any


class ModelTable:
    """Maps callables, by identity, to their models. A table is itself a plugin."""

    def __init__(self) -> None:
        self.rows: dict[int, tuple[object, Any]] = {}

    def add(self, target: object, model: Any) -> None:
        self.rows[id(target)] = target, model

    def polyfill(self, *targets: object) -> Callable[[T], T]:
        def register(replacement: T) -> T:
            for target in targets:
                self.add(target, Polyfill(replacement))
            return replacement

        return register

    @hookimpl
    def treetrace_model(self, target: object) -> Any:
        row = self.rows.get(id(target))
        return row and row[1]
