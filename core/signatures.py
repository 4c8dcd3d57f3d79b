"""The names of a callable's parameters, found without running any of its code."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

import torch


def underlying(fn: Any) -> tuple[types.FunctionType | None, int]:
    """The Python function beneath a wrapper, method, partial or module, and how many parameters are bound."""
    bound = 0
    for _ in range(100):
        if isinstance(fn, types.FunctionType):
            if "__wrapped__" not in vars(fn):
                return fn, bound
            fn = vars(fn)["__wrapped__"]
        elif type(fn) is types.MethodType:
            fn, bound = fn.__func__, bound + 1
        elif isinstance(fn, functools.partial):
            fn, bound = fn.func, bound + len(fn.args)
        elif isinstance(fn, type) or fn is None:
            break
        elif "__wrapped__" in (
            own := inspect.getattr_static(fn, "__dict__", None)
            and object.__getattribute__(fn, "__dict__")
            or {}
        ):
            fn = own["__wrapped__"]
        else:
            name = "forward" if isinstance(fn, torch.nn.Module) else "__call__"
            fn, bound = (
                (own[name], bound)
                if name in own
                else (inspect.getattr_static(type(fn), name, None), bound + 1)
            )
            if not isinstance(fn, types.FunctionType | types.MethodType | functools.partial):
                break
    return None, 0


def argument_names(fn: Any, count: int) -> list[str]:
    function, bound = underlying(fn)
    names, rest = [], "args"
    if function is not None:
        code = function.__code__
        names = list(code.co_varnames[bound : code.co_argcount])
        if code.co_flags & inspect.CO_VARARGS:
            rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
    return names[:count] + [f"{rest}[{index}]" for index in range(count - len(names))]


def root_name(fn: Any) -> str:
    if isinstance(fn, types.FunctionType | types.MethodType):
        return fn.__name__ if fn.__name__.isidentifier() else "fn"
    return "self" if isinstance(fn, torch.nn.Module) else "fn"


def in_order(fn: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments in the order of the parameters."""
    function, _ = underlying(fn)
    names = list(inspect.signature(function).parameters) if function else []
    return {name: kwargs[name] for name in names if name in kwargs} | kwargs


def title_of(fn: Any) -> str:
    """What to call `fn` in a message."""
    owner = fn.__self__ if type(fn) is types.MethodType else fn
    if isinstance(owner, torch.nn.Module) and (owner is fn or fn.__name__ in ("forward", "_call_impl")):
        return type(owner).__name__
    function, _ = underlying(fn)
    return function.__name__ if function else getattr(fn, "__name__", type(fn).__name__)
