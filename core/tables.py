"""What plugins answer with, and a table of such answers: the simplest way to write a plugin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs

from ..variables import ObjectVariable, Variable
from .hookspecs import hookimpl

T = TypeVar("T")


@attrs.frozen
class Polyfill:
    """Plain Python that is traced in place of a callable which cannot be."""

    replacement: Any


@attrs.frozen
class Field:
    """The model of a C-level attribute.

    `get(tracer, obj)`; `set(tracer, obj, value)`, with None to delete.
    """

    get: Callable[..., Variable | None] | None = None
    set: Callable[..., None] | None = None


Model: TypeAlias = Callable[..., Variable | None] | Polyfill | Field


@attrs.frozen
class VariableKind:
    """How the instances of a type enter and leave a trace.

    `constant`: they are immutable and compared with `==`.
    `pinned`: a capture is for one particular instance, which it keeps alive.
    `native`: those that the trace makes really exist, and leave it as copies.
    `read(tracer, value, source)`: makes the Variable for an outside instance.
    `rebuild(tracer, variable)`: gives a callable, and Variables to call it with, that make an instance.
    `convert(instance)`: turns a rebuilt stand-in into what the caller should get.
    """

    constant: bool = False
    pinned: bool = False
    native: bool = False
    variable: type[ObjectVariable] = ObjectVariable
    read: Callable[..., Variable] | None = None
    rebuild: Callable[..., tuple[Callable[..., Any], list[Variable]]] | None = None
    convert: Callable[[Any], Any] | None = None


@attrs.frozen
class TensorKind:
    """How to take apart a tensor subclass with a `__torch_dispatch__`, and how to put one together.

    `flatten(tensor)`: the names of the attributes that hold its tensors, and a context to compare with `==`.
    `unflatten(parts, context, shape, strides)`: a tensor of the class, from a dict of such attributes.
    """

    flatten: Callable[[Any], tuple[Sequence[str], Any]]
    unflatten: Callable[..., Any]


class ModelTable:
    """Maps callables and types, by identity, to their models. A table is itself a plugin."""

    def __init__(self) -> None:
        self.rows: dict[int, tuple[object, Any]] = {}
        self.kinds: dict[int, tuple[type, VariableKind]] = {}

    def add(self, target: object, model: Any) -> None:
        self.rows[id(target)] = target, model

    def model(self, *targets: object) -> Callable[[T], T]:
        def register(model: T) -> T:
            for target in targets:
                self.add(target, model)
            return model

        return register

    def polyfill(self, *targets: object) -> Callable[[T], T]:
        def register(replacement: T) -> T:
            self.model(*targets)(Polyfill(replacement))
            return replacement

        return register

    def represent(self, kind: VariableKind, *classes: type) -> None:
        """Use `kind` for these classes and their subclasses. A constant kind is not inherited."""
        self.kinds.update({id(cls): (cls, kind) for cls in classes})

    def include(self, *tables: ModelTable) -> None:
        for table in tables:
            self.rows.update(table.rows)
            self.kinds.update(table.kinds)

    @hookimpl
    def treetrace_model(self, target: object) -> Any:
        row = self.rows.get(id(target))
        return row and row[1]

    @hookimpl
    def treetrace_variable(self, cls: type) -> VariableKind | None:
        for base in type.__getattribute__(cls, "__mro__"):
            row = self.kinds.get(id(base))
            if row and (base is cls or not (row[1].constant or row[1].native)):
                return row[1]
        return None
