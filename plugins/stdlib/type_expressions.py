"""Models of `typing`: expressions such as `Optional[int]`, and generic classes."""

from __future__ import annotations

import types
import typing
from typing import Any

from ...core.model_tables import ModelTable, VariableKind
from ...core.protocol import folding
from ...core.tracer import Tracer
from ...variables import (
    Variable,
)

table = ModelTable()
_typing: Any = typing


def _add_type_expression(function: Any) -> None:
    """Model a `typing` operation, such as `Optional[int]` or `TypeVar("T")`, by really running it.

    It gets no proxies: annotations are made of constants and classes, and `typing` keeps them in its caches.
    """

    @table.model(function)
    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        if type(function) is types.ClassMethodDescriptorType and args:
            folding.to_python(t, args[0])  # It refuses a class of the trace's, whose stand-in is not generic.
        bridge = folding.Bridge(t, proxies=False)
        return bridge.back(
            bridge.run(
                function, *map(bridge.over, args), **{name: bridge.over(arg) for name, arg in kwargs.items()}
            ),
            pin=True,
        )


_FORMS = [cls for cls in vars(typing).values() if isinstance(cls, type) and issubclass(cls, _typing._Final)]
table.represent(
    VariableKind(pinned=True), *_FORMS, typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple, typing.NewType
)
for _cls in *_FORMS, typing.TypeVar, typing.Generic, typing.Annotated, typing.Union:
    for _name in "__getitem__", "__class_getitem__", "__or__", "__ror__":
        if isinstance(_cls, type) and _name in vars(_cls):
            _add_type_expression(getattr(vars(_cls)[_name], "__func__", vars(_cls)[_name]))
for _cls in typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple:
    _add_type_expression(_cls)
table.add(_typing._idfunc, lambda t, value, /: value) if hasattr(typing, "_idfunc") else None


if hasattr(typing, "_generic_init_subclass"):  # From 3.12 the method is C that only calls this.
    table.polyfill(vars(typing.Generic)["__init_subclass__"])(_typing._generic_init_subclass)
