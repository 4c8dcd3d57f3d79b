"""Polyfills of the parts of `operator` that are more than one Python operator, such as `attrgetter`."""

from __future__ import annotations

import operator
from collections import deque
from typing import Any

from ...core.model_tables import ModelTable
from ._common import (
    MISSING,
    SINCE_3_15,
    call_special,
    find_special,
    guarded_repr,
    has_special,
    is_sequence,
    join_reprs,
    type_name,
)

table = ModelTable()

# These concatenate without giving the right operand a turn, which `+` would.
_CONCATENATIONS = tuple(vars(kind)["__add__"] for kind in (list, tuple, str, bytes, bytearray, deque))
_EXTENSIONS = tuple(vars(kind)["__iadd__"] for kind in (list, bytearray, deque))


def _show(getter: object, name: str, args: Any, kwargs: dict[str, Any]) -> str:
    def render() -> str:
        parts = [join_reprs(args), *[f"{key}={value!r}" for key, value in kwargs.items()]]
        return f"operator.{name}({', '.join(parts)})"

    return guarded_repr(getter, f"operator.{name}(...)", render)


@table.polyfill(operator.attrgetter)
class AttrGetter:
    def __init__(self, *names: Any) -> None:
        if not names:
            raise TypeError("attrgetter expected 1 argument, got 0")
        for name in names:
            if not isinstance(name, str):
                raise TypeError("attribute name must be a string")
        self.names = names
        self.paths = [str.split(name, ".") for name in names]

    def __call__(self, obj: Any, /) -> Any:
        values = []
        for path in self.paths:
            value = obj
            for name in path:
                value = getattr(value, name)
            values.append(value)
        return values[0] if len(values) == 1 else tuple(values)

    def __repr__(self) -> str:
        return _show(self, "attrgetter", self.names, {})

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.attrgetter, self.names


@table.polyfill(operator.itemgetter)
class ItemGetter:
    def __init__(self, *keys: Any) -> None:
        if not keys:
            raise TypeError("itemgetter expected 1 argument, got 0")
        self.keys = keys

    def __call__(self, obj: Any, /) -> Any:
        keys = self.keys
        return obj[keys[0]] if len(keys) == 1 else tuple([obj[key] for key in keys])

    def __repr__(self) -> str:
        return _show(self, "itemgetter", self.keys, {})

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter, self.keys


@table.polyfill(operator.methodcaller)
class MethodCaller:
    def __init__(self, name: Any = MISSING, /, *args: Any, **kwargs: Any) -> None:
        if name is MISSING:
            raise TypeError("methodcaller needs at least one argument, the method name")
        if not isinstance(name, str):
            raise TypeError("method name must be a string")
        self.name, self.args, self.kwargs = name, args, kwargs

    def __call__(self, obj: Any, /) -> Any:
        return getattr(obj, self.name)(*self.args, **self.kwargs)

    def __repr__(self) -> str:
        return _show(self, "methodcaller", (self.name, *self.args), self.kwargs)


@table.polyfill(operator.call)
def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _matches(iterable: Any, value: Any, *, first_only: bool) -> list[int]:
    try:
        source = iter(iterable)
    except TypeError:
        raise TypeError(f"argument of type '{type_name(iterable)}' is not iterable") from None
    positions, position = [], 0
    while (item := next(source, MISSING)) is not MISSING:
        if item is value or item == value:
            positions.append(position)
            if first_only:
                break
        position += 1
    return positions


@table.polyfill(operator.countOf)
def count_of(iterable: Any, value: Any, /) -> int:
    return len(_matches(iterable, value, first_only=False))


@table.polyfill(operator.indexOf)
def index_of(iterable: Any, value: Any, /) -> int:
    positions = _matches(iterable, value, first_only=True)
    if not positions:
        raise ValueError("sequence.index(x): x not in sequence")
    return positions[0]


@table.polyfill(operator.length_hint)
def length_hint(obj: Any, default: Any = 0, /) -> int:
    fallback = operator.index(default)
    if has_special(obj, "__len__"):
        try:
            return len(obj)
        except TypeError:
            pass
    method = find_special(obj, "__length_hint__")
    try:
        hint = NotImplemented if method is MISSING else call_special(method, obj)
    except TypeError:
        return fallback
    if hint is NotImplemented:
        return fallback
    if SINCE_3_15 and (not isinstance(hint, int) or hint < 0):
        name = f"{type(obj).__module__}.{type(obj).__qualname__}".removeprefix("__main__.")
        if isinstance(hint, int):
            raise ValueError(f"{name}.__length_hint__() must return a non-negative int")
        raise TypeError(f"{name}.__length_hint__() must return an int, not {type_name(hint)}")
    if not isinstance(hint, int):
        raise TypeError(f"__length_hint__ must be an integer, not {type_name(hint)}")
    if hint < 0:
        raise ValueError("__length_hint__() should return >= 0")
    return operator.index(hint) + 0  # A bool becomes an int.


def _require_sequences(left: Any, right: Any) -> None:
    if not (is_sequence(left) and is_sequence(right)):
        raise TypeError(f"'{type_name(left)}' object can't be concatenated")


@table.polyfill(operator.concat)
def concat(left: Any, right: Any, /) -> Any:
    if (method := find_special(left, "__add__")) in _CONCATENATIONS:
        return method(left, right)
    _require_sequences(left, right)
    return left + right


@table.polyfill(operator.iconcat)
def iconcat(left: Any, right: Any, /) -> Any:
    if (method := find_special(left, "__iadd__")) in _EXTENSIONS:
        return method(left, right)
    if (method := find_special(left, "__add__")) in _CONCATENATIONS:
        return method(left, right)
    _require_sequences(left, right)
    left += right
    return left
