"""The types that plugin hooks return, and `ModelTable`, the simplest way to write a plugin."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs

from ..variables import ObjectVariable, Variable
from .hookspecs import hookimpl

T = TypeVar("T")
# The sets of plugins that are told when a table changes an answer which they may have remembered.
readers: weakref.WeakSet[Any] = weakref.WeakSet()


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

    `constant`: they are immutable. A capture serves those that are equal and print alike.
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
    """Maps callables and types, by identity, to their models. A table is itself a plugin.

    Errors call it by its `name`, or by the line that made it. A changed entry holds from the next call.
    """

    name: str | None = None
    _origin = ""
    _was_asked = False

    def __init__(self, name: str | None = None) -> None:
        maker = sys._getframe(1)
        self._origin = f"{maker.f_code.co_filename}:{maker.f_lineno}"
        if name is not None:
            self.name = name
        self.rows: dict[int, tuple[object, Any]] = {}
        self.kinds: dict[int, tuple[type, VariableKind]] = {}

    def add(self, target: object, model: Any) -> None:
        """Make `model` the model of `target`."""
        is_new = self.rows.get(id(target), (None, None))[1] is not model
        self.rows[id(target)] = target, model
        for reader in list(readers) if self._was_asked and is_new else ():
            reader.model_changed(target)

    def model(self, *targets: object) -> Callable[[T], T]:
        """A decorator that adds a function as the model of each target."""

        def register(model: T) -> T:
            for target in targets:
                self.add(target, model)
            return model

        return register

    def polyfill(self, *targets: object) -> Callable[[T], T]:
        """A decorator that adds a function as the `Polyfill` of each target."""

        def register(replacement: T) -> T:
            self.model(*targets)(Polyfill(replacement))
            return replacement

        return register

    def represent(self, kind: VariableKind, *classes: type) -> None:
        """Use `kind` for these classes and their subclasses. A constant or native kind is not inherited."""
        for cls in classes:
            is_new = self.kinds.get(id(cls)) != (cls, kind)
            self.kinds[id(cls)] = cls, kind
            for reader in list(readers) if self._was_asked and is_new else ():
                reader.kind_changed(cls)

    def include(self, *tables: ModelTable) -> None:
        """Add the entries that these tables have now."""
        for table in tables:
            for target, model in table.rows.values():
                self.add(target, model)
            for cls, kind in table.kinds.values():
                self.represent(kind, cls)

    @hookimpl
    def treetrace_model(self, target: object) -> Any:
        """The model that this table has for `target`, or None."""
        self._was_asked, row = True, self.rows.get(id(target))
        return row and row[1]

    @hookimpl
    def treetrace_variable(self, cls: type) -> VariableKind | None:
        """The VariableKind that this table has for `cls`, or that `cls` inherits, or None."""
        self._was_asked = True
        for base in type.__getattribute__(cls, "__mro__"):
            row = self.kinds.get(id(base))
            if row and (base is cls or not (row[1].constant or row[1].native)):
                return row[1]
        return None
