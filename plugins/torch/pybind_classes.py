"""The classes that torch defines with pybind11: how their methods bind, and their enums."""

from __future__ import annotations

import functools
import types
from typing import Any

from ...core import _torch
from ...core import plugin_api as api

table = api.ModelTable()
_OF_AN_ENUM = "__eq__", "__ne__", "__hash__", "__int__", "__index__", "__repr__", "__str__", "name", "value"


def c_functions(cls: type, *names: str) -> list[Any]:
    """The C functions behind the methods and properties `names`, for those that `cls` itself defines."""
    members = [
        vars(cls)[name] for name in names if not isinstance(vars(cls).get(name), functools.partial | None)
    ]
    return [getattr(member, "fget", None) or getattr(member, "__func__", member) for member in members]


_METHOD: Any = type(vars(_torch.DispatchKey)["__int__"])


@table.model(_METHOD.__get__)
def _bind_method(t: api.Tracer, method: Any, obj: api.Variable, owner: Any = None, /) -> api.Variable:
    function = api.query(t, getattr, method, "__func__")
    return function if obj.cls is types.NoneType else api.call(t, types.MethodType, function, obj)


def kind_for(cls: type) -> api.VariableKind | None:
    """If `cls` is a pybind11 enum, treat its members as constants and register its methods as pure."""
    if type(cls).__name__ != "pybind11_type" or "__entries" not in vars(cls):
        return None
    for function in c_functions(cls, *_OF_AN_ENUM):
        table.add(function, api.pure(function))
    return api.VariableKind(constant=True, pinned=True)
