"""Helpers shared by the polyfills. They are traced along with the polyfill that calls them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, Self

MISSING: Any = object()
SINCE_3_12, SINCE_3_13, SINCE_3_14, SINCE_3_15 = (sys.version_info >= (3, minor) for minor in range(12, 16))

_PLAIN_METHODS = (FunctionType, MethodDescriptorType, WrapperDescriptorType)

# Empty again once the outermost repr returns, so a trace records no effect on it.
_being_shown: list[object] = []


class Iterator:
    """The base class of the iterator polyfills.

    These are classes, not generators: a bad argument must fail at once, and iteration must be able to
    continue after an exception.
    """

    def __iter__(self) -> Self:
        return self


def complaint(function: Callable[..., Any], *args: Any) -> str:
    """The message of the exception that `function(*args)` raises, or "" if the call succeeds.

    For use at import time, to learn error wording that varies between Python releases.
    """
    try:
        function(*args)
    except Exception as error:
        return str(error)
    return ""


def type_name(obj: object) -> str:
    return type(obj).__name__


def find_special(obj: object, name: str) -> Any:
    """Find `name` in the type of `obj`. Unlike getattr on the type, this does not see the metaclass."""
    for base in type(obj).__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def has_special(obj: object, name: str) -> bool:
    return find_special(obj, name) is not MISSING


def call_special(method: Any, obj: object) -> Any:
    """Call a special method from `find_special` on `obj`, binding it first if it is a descriptor."""
    if isinstance(method, _PLAIN_METHODS):
        return method(obj)
    if has_special(method, "__get__"):
        method = method.__get__(obj, type(obj))
    return method()


def is_sequence(obj: object) -> bool:
    return not isinstance(obj, dict) and has_special(obj, "__getitem__")


def read_field(base: type, obj: object, name: str) -> Any:
    """Read a field of the C type `base`, even where a subclass hides it."""
    field = getattr(base, name)
    if getattr(type(obj), name) is field:
        return object.__getattribute__(obj, name)
    return field.__get__(obj)


def guarded_repr(obj: object, placeholder: str, render: Callable[[], str]) -> str:
    """Return `render()`, or `placeholder` if a repr of `obj` is already in progress, as in a cycle."""
    for outer in _being_shown:
        if outer is obj:
            return placeholder
    _being_shown.append(obj)
    try:
        return render()
    finally:
        _being_shown.pop()


def join_reprs(items: Any) -> str:
    return ", ".join([repr(item) for item in items])


def is_written_during(container: Any, action: Callable[[], None]) -> bool:
    """Call `action`, and return whether it mutated `container`.

    Only the tracer can tell, so a model replaces this function. Outside a trace it returns False.
    """
    action()
    return False


def is_same(first: Any, second: Any) -> Any:
    """Compare two items as containers do: by identity, then with `==`.

    Ints skip the identity test, which would specialize a symbolic int to its value.
    """
    return (type(first) is not int and first is second) or first == second
