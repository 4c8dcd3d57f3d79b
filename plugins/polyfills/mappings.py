"""Polyfills of methods of dict, OrderedDict, defaultdict, their views and SimpleNamespace.

They cover the methods that call into other objects, as comparing, printing and merging do.
"""

from __future__ import annotations

import operator
from collections import OrderedDict, defaultdict
from types import SimpleNamespace
from typing import Any

from ...core.model_tables import ModelTable
from ._common import (
    MISSING,
    SINCE_3_12,
    SINCE_3_13,
    SINCE_3_15,
    complaint,
    guarded_repr,
    read_field,
    type_name,
)

table = ModelTable()

_Keys: Any = type({}.keys())
_Values: Any = type({}.values())
_Items: Any = type({}.items())
_SET_VIEWS = _Keys, _Items
_FACTORY_FIELD = vars(defaultdict)["default_factory"]
# These changed in patch releases.
_TOO_MANY = complaint(OrderedDict, 1, 2).removesuffix("2")
_MISSING_KEEPS_A_VALUE = defaultdict(int, a=1).__missing__("a") == 1


def _add_equality(base: type, equal: Any) -> None:
    def unequal(self: Any, other: Any, /) -> Any:
        answer = equal(self, other)
        return answer if answer is NotImplemented else not answer

    table.polyfill(vars(base)["__eq__"])(equal)
    table.polyfill(vars(base)["__ne__"])(unequal)


def _unordered(self: Any, other: Any, /) -> Any:
    return NotImplemented


def _add_operator(base: type, name: str, function: Any) -> None:
    """Register `function(left, right)` as an operator of `base` and its reflection, which share a C slot."""

    def reflected(self: Any, other: Any, /) -> Any:
        return function(other, self)

    table.polyfill(vars(base)[f"__{name}__"])(function)
    table.polyfill(vars(base)[f"__r{name}__"])(reflected)


def _is_dict(obj: object) -> bool:
    return issubclass(type(obj), dict)


def dict_eq(self: Any, other: Any, /) -> Any:
    if not _is_dict(other):
        return NotImplemented
    if dict.__len__(self) != dict.__len__(other):
        return False
    for key, value in list(dict.items(self)):
        twin = dict.get(other, key, MISSING)
        if twin is MISSING or not (value is twin or value == twin):
            return False
    return True


@table.polyfill(dict.__repr__)
def dict_repr(self: Any, /) -> str:
    def render() -> str:
        return "{" + ", ".join([f"{key!r}: {value!r}" for key, value in list(dict.items(self))]) + "}"

    return guarded_repr(self, "{...}", render)


def dict_or(left: Any, right: Any, /) -> Any:
    if not (_is_dict(left) and _is_dict(right)):
        return NotImplemented
    return dict_ior(dict.copy(left), right)


@table.polyfill(dict.__ior__)
def dict_ior(self: Any, other: Any, /) -> Any:
    dict.update(self, other)
    return self


@table.polyfill(vars(dict)["fromkeys"])
def dict_fromkeys(cls: Any, iterable: Any, value: Any = None, /) -> Any:
    result = cls()
    for key in iterable:
        result[key] = value
    return result


@table.polyfill(vars(OrderedDict)["fromkeys"])
def ordered_fromkeys(cls: Any, /, iterable: Any, value: Any = None) -> Any:
    return dict_fromkeys(cls, iterable, value)


@table.polyfill(OrderedDict.__init__)
def ordered_init(self: Any, /, *args: Any, **kwargs: Any) -> None:
    if len(args) > 1:
        raise TypeError(f"{_TOO_MANY}{len(args)}")
    if args or kwargs:
        ordered_update(self, *args, **kwargs)


@table.polyfill(OrderedDict.update)
def ordered_update(self: Any, /, *args: Any, **kwargs: Any) -> None:
    if len(args) > 1:
        raise TypeError(f"update() takes at most 1 positional argument ({len(args)} given)")
    if args:
        ordered_ior(self, args[0])
    for key, value in kwargs.items():
        self[key] = value


@table.polyfill(OrderedDict.__ior__)
def ordered_ior(self: Any, other: Any, /) -> Any:
    # Unlike dict, OrderedDict stores through a subclass's __setitem__.
    if type(other) is dict:
        for key, value in list(other.items()):
            self[key] = value
    elif (keys := getattr(other, "keys", MISSING)) is not MISSING:
        for key in keys():
            self[key] = other[key]
    else:
        items = getattr(other, "items", MISSING)
        for pair in other if items is MISSING else items():
            parts = iter(pair)
            if (key := next(parts, MISSING)) is MISSING:
                raise ValueError("need more than 0 values to unpack")
            if (value := next(parts, MISSING)) is MISSING:
                raise ValueError("need more than 1 value to unpack")
            if next(parts, MISSING) is not MISSING:
                raise ValueError("too many values to unpack (expected 2)")
            self[key] = value
    return self


def ordered_or(left: Any, right: Any, /) -> Any:
    if not (_is_dict(left) and _is_dict(right)):
        return NotImplemented
    kind = type(left if issubclass(type(left), OrderedDict) else right)
    return ordered_ior(kind(left), right)


@table.polyfill(OrderedDict.setdefault)
def ordered_setdefault(self: Any, /, key: Any, default: Any = None) -> Any:
    if key in self:
        return self[key]
    self[key] = default
    return default


@table.polyfill(OrderedDict.copy)
def ordered_copy(self: Any, /) -> Any:
    copy = type(self)()
    for key in list(OrderedDict.__iter__(self)):
        copy[key] = self[key]
    return copy


def ordered_eq(self: Any, other: Any, /) -> Any:
    answer = dict_eq(self, other)
    if answer is True and issubclass(type(other), OrderedDict):
        return list(OrderedDict.__iter__(self)) == list(OrderedDict.__iter__(other))
    return answer


@table.polyfill(OrderedDict.__repr__)
def ordered_repr(self: Any, /) -> str:
    if not dict.__len__(self):
        return f"{type_name(self)}()"
    if SINCE_3_12:
        return guarded_repr(self, "...", lambda: f"{type_name(self)}({dict.copy(self)!r})")
    return guarded_repr(self, "...", lambda: f"{type_name(self)}({list(self.items())!r})")


@table.polyfill(OrderedDict.__reduce__)
def ordered_reduce(self: Any, /) -> tuple[Any, ...]:
    return type(self), (), self.__getstate__(), None, iter(self.items())


def _factory(mapping: Any) -> Any:
    return read_field(defaultdict, mapping, "default_factory")


@table.polyfill(defaultdict.__init__)
def default_init(self: Any, factory: Any = None, /, *args: Any, **kwargs: Any) -> None:
    if factory is not None and not callable(factory):
        raise TypeError("first argument must be callable or None")
    if type(self).default_factory is _FACTORY_FIELD:
        object.__setattr__(self, "default_factory", factory)
    else:
        _FACTORY_FIELD.__set__(self, factory)
    dict.__init__(self, *args, **kwargs)


@table.polyfill(defaultdict.__missing__)
def default_missing(self: Any, key: Any, /) -> Any:
    factory = _factory(self)
    if factory is None:
        raise KeyError(key)
    if _MISSING_KEEPS_A_VALUE:
        return dict.setdefault(self, key, factory())
    self[key] = value = factory()
    return value


@table.polyfill(defaultdict.copy, defaultdict.__copy__)
def default_copy(self: Any, /) -> Any:
    return type(self)(_factory(self), self)


@table.polyfill(defaultdict.__repr__)
def default_repr(self: Any, /) -> str:
    contents, factory = dict_repr(self), _factory(self)
    return f"{type_name(self)}({guarded_repr(factory, '...', lambda: repr(factory))}, {contents})"


def default_or(left: Any, right: Any, /) -> Any:
    if not (_is_dict(left) and _is_dict(right)):
        return NotImplemented
    model = left if issubclass(type(left), defaultdict) else right
    return dict_ior(type(model)(_factory(model), left), right)


@table.polyfill(defaultdict.__reduce__)
def default_reduce(self: Any, /) -> tuple[Any, ...]:
    factory = _factory(self)
    return type(self), () if factory is None else (factory,), None, None, iter(self.items())


@table.polyfill(_Keys.__repr__, _Values.__repr__, _Items.__repr__)
def view_repr(self: Any, /) -> str:
    return guarded_repr(self, "...", lambda: f"{type_name(self)}({list(self)!r})")


class _ItemIndex:
    """Implements `pair in view` for a dict's items view.

    It copies the view into a plain dict, since going through `view.mapping` would call a subclass's methods.
    """

    def __init__(self, view: Any) -> None:
        self.contents = dict(view)

    def __contains__(self, pair: Any) -> bool:
        if not issubclass(type(pair), tuple) or tuple.__len__(pair) != 2:
            return False
        key, value = tuple.__iter__(pair)
        found = self.contents.get(key, MISSING)
        return found is not MISSING and (found is value or bool(found == value))


def _searchable(container: Any) -> Any:
    return _ItemIndex(container) if isinstance(container, _Items) else container


@table.polyfill(_Items.__contains__)
def items_contains(self: Any, pair: Any, /) -> bool:
    return pair in _ItemIndex(self)


def _add_view_comparison(name: str) -> None:
    negated = name == "__ne__"
    sizes_allow = getattr(operator, "__eq__" if negated else name)
    self_is_larger = name in ("__gt__", "__ge__")

    @table.polyfill(getattr(_Keys, name), getattr(_Items, name))
    def comparison(self: Any, other: Any, /) -> Any:
        if not issubclass(type(other), (set, frozenset, _Keys, _Items)):
            return NotImplemented
        if not sizes_allow(len(self), len(other)):
            return negated
        part, whole = (other, _searchable(self)) if self_is_larger else (self, _searchable(other))
        for item in part:
            if item not in whole:
                return negated
        return not negated


@table.polyfill(_Keys.isdisjoint, _Items.isdisjoint)
def view_isdisjoint(self: Any, other: Any, /) -> bool:
    if self is other:
        return not len(self)
    if (type(other) in (set, frozenset) or isinstance(other, _SET_VIEWS)) and len(other) > len(self):
        self, other = other, self
    searched = _searchable(self)
    for item in other:
        if item in searched:
            return False
    return True


def _to_set(iterable: Any) -> set[Any]:
    # A set made from a dict is sized in advance, which shows in its order.
    return set(dict.fromkeys(iterable) if type(iterable) is _Keys else iterable)


def view_sub(left: Any, right: Any, /) -> set[Any]:
    result = _to_set(left)
    result.difference_update(right)
    return result


def view_or(left: Any, right: Any, /) -> set[Any]:
    result = _to_set(left)
    result.update(right)
    return result


def view_and(left: Any, right: Any, /) -> Any:
    view, other = (left, right) if isinstance(left, _SET_VIEWS) else (right, left)
    if type(other) is set and len(view) <= len(other):
        return other.intersection(view)
    if isinstance(other, _SET_VIEWS) and len(other) > len(view):
        view, other = other, view
    searched = _searchable(view)
    return {item for item in other if item in searched}


def view_xor(left: Any, right: Any, /) -> set[Any]:
    if not (isinstance(left, _Items) and isinstance(right, _Items)):
        result = _to_set(left)
        result.symmetric_difference_update(right)
        return result
    # Shared pairs are never hashed, so their values need not be hashable.
    result, unmatched = set(), _ItemIndex(left)
    for pair in right:
        if pair in unmatched:
            del unmatched.contents[pair[0]]
        else:
            result.add(pair)
    result.update(unmatched.contents.items())
    return result


@table.polyfill(SimpleNamespace.__init__)
def namespace_init(self: Any, /, *args: Any, **kwargs: Any) -> None:
    if args and not SINCE_3_13:
        raise TypeError("no positional arguments expected")
    if len(args) > 1:
        raise TypeError(f"{type_name(self)} expected at most 1 argument, got {len(args)}")
    if args:
        fields = dict(args[0])
        if not all(isinstance(name, str) for name in fields):
            raise TypeError("keywords must be strings")
        self.__dict__.update(fields)
    self.__dict__.update(kwargs)


@table.polyfill(SimpleNamespace.__repr__)
def namespace_repr(self: Any, /) -> str:
    name = "namespace" if type(self) is SimpleNamespace else type_name(self)

    def render() -> str:
        fields = [f"{k}={v!r}" for k, v in list(self.__dict__.items()) if isinstance(k, str) and k]
        return f"{name}({', '.join(fields)})"

    return guarded_repr(self, f"{name}(...)", render)


def namespace_eq(self: Any, other: Any, /) -> Any:
    if not issubclass(type(other), SimpleNamespace):
        return NotImplemented
    return dict_eq(self.__dict__, other.__dict__)


def _add_namespace_ordering(name: str) -> None:
    compare = getattr(operator, name)

    @table.polyfill(vars(SimpleNamespace)[name])
    def ordering(self: Any, other: Any, /) -> Any:
        # C hands the comparison to the two dicts, so it is their error that is raised.
        if SINCE_3_15 or not issubclass(type(other), SimpleNamespace):
            return NotImplemented
        return compare(self.__dict__, other.__dict__)


@table.polyfill(SimpleNamespace.__reduce__)
def namespace_reduce(self: Any, /) -> tuple[Any, ...]:
    return type(self), (), self.__dict__


_base: type
for _base, _equal in (dict, dict_eq), (OrderedDict, ordered_eq), (SimpleNamespace, namespace_eq):
    _add_equality(_base, _equal)
for _name in "__lt__", "__le__", "__gt__", "__ge__":
    table.polyfill(vars(dict)[_name], vars(OrderedDict)[_name])(_unordered)
    _add_namespace_ordering(_name)
for _base, _union in (dict, dict_or), (OrderedDict, ordered_or), (defaultdict, default_or):
    _add_operator(_base, "or", _union)
for _name in "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__":
    _add_view_comparison(_name)
for _name, _function in ("sub", view_sub), ("or", view_or), ("and", view_and), ("xor", view_xor):
    for _base in _SET_VIEWS:
        _add_operator(_base, _name, _function)
