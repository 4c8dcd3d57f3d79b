"""Models of set and frozenset. Methods run on real sets of host keys, which gives CPython's own order."""

from __future__ import annotations

import types
from typing import Any

from ...core.model_tables import ModelTable
from ...core.protocol import calls, classes, dicts, exceptions, iteration, lists_and_sets
from ...core.protocol.keys import Key, hash_of, host_key, key_variable
from ...core.protocol.lists_and_sets import members_of, members_to_change
from ...core.tracer import Tracer
from ...variables import ConstantVariable, ConstDictVariable, SetVariable, Variable
from ...variables.values import NOT_IMPLEMENTED
from .sequence_types import on_host

table = ModelTable()

_OPERATORS = [f"__{prefix}{name}__" for name in ("and", "or", "sub", "xor") for prefix in ("", "r")]
_OPERATORS += ["__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"]
_METHODS = "union intersection difference symmetric_difference issubset issuperset isdisjoint copy".split()
_UPDATES = "update intersection_update difference_update symmetric_difference_update clear".split()


def _host(t: Tracer, iterable: Variable) -> Any:
    if isinstance(iterable, SetVariable):
        return members_of(t, iterable)
    if isinstance(iterable, ConstDictVariable) and iterable.cls is dict:
        return dict.fromkeys(dicts.complete(t, iterable))
    return (host_key(t, item) for item in iteration.iterate(t, iterable))


def _member(t: Tracer, item: Variable) -> Any:
    """The host key to look for `item` in a set. As in CPython, an unhashable set counts as a frozenset."""
    if isinstance(item, SetVariable) and issubclass(item.cls, set):
        try:
            return host_key(t, item)
        except exceptions.Raised as raised:
            if not exceptions.is_a(raised, TypeError):
                raise
        return frozenset(members_of(t, item))
    return host_key(t, item)


_ADDS = "update", "__ior__"


def _add_method(base: type, name: str, changes: bool = False) -> None:
    descriptor = vars(base)[name]

    @table.model(descriptor)
    def model(t: Tracer, self: SetVariable, /, *others: Variable) -> Variable | None:
        if name.startswith("__") and not all(isinstance(other, SetVariable) for other in others):
            return NOT_IMPLEMENTED
        if name in ("copy", "clear") and others:
            raise exceptions.error(
                t, TypeError, f"{base.__name__}.{name}() takes no arguments ({len(others)} given)"
            )
        operands = [_host(t, other) for other in others]
        members = members_to_change(t, self, name not in _ADDS) if changes else members_of(t, self)
        result = on_host(t, descriptor, members, *operands)
        if isinstance(result, set | frozenset):
            return (
                self
                if result is members and (changes or self.cls is base)
                else SetVariable(type(result), result)
            )
        return ConstantVariable(result)


for _base in set, frozenset:
    for _name in *_OPERATORS, *_METHODS:
        _add_method(_base, _name)
    table.add(_base.__len__, lambda t, self, /: ConstantVariable(len(members_of(t, self))))
    table.add(
        _base.__contains__,
        lambda t, self, item, /: ConstantVariable(lists_and_sets.has_member(t, self, _member(t, item))),
    )
    table.add(
        _base.__iter__,
        lambda t, self, /: iteration.over(
            type(iter(set())), self, lists_and_sets.members_in_order(t, self), key_variable
        ),
    )
    table.add(
        vars(_base)["__class_getitem__"],
        lambda t, cls, item, /: calls.call_real(t, types.GenericAlias, cls, item),
    )
for _name in *_UPDATES, "__iand__", "__ior__", "__isub__", "__ixor__":
    _add_method(set, _name, changes=True)


def _change(t: Tracer, self: SetVariable, method: Any, *args: Any) -> Any:
    return on_host(t, method, members_to_change(t, self, method is not set.add), *args)


table.add(set.add, lambda t, self, item, /: _change(t, self, set.add, host_key(t, item)))
table.add(set.discard, lambda t, self, item, /: _change(t, self, set.discard, _member(t, item)))
table.add(
    set.__new__, lambda t, cls, /, *args, **kwargs: SetVariable(classes.subtype_to_make(t, cls, set), set())
)


@table.model(set.remove)
def _remove(t: Tracer, self: SetVariable, item: Variable, /) -> None:
    key, members = _member(t, item), members_to_change(t, self, True)
    try:
        members.remove(key)
    except KeyError as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
            raise  # Not the set's error: treetrace's own code raised it, in a method of a host key.
        raise exceptions.error(t, KeyError, item) from None


@table.model(set.pop)
def _pop(t: Tracer, self: SetVariable, /) -> Variable:
    order = lists_and_sets.members_in_order(t, self)
    if order is not self.members:
        _change(t, self, set.remove, order[0])
        return key_variable(order[0])
    return key_variable(_change(t, self, set.pop))


@table.model(set.__init__)
def _init(t: Tracer, self: SetVariable, iterable: Variable | None = None, /) -> None:
    _change(t, self, set.__init__, () if iterable is None else _host(t, iterable))


@table.model(frozenset.__new__)
def _new_frozen(t: Tracer, cls: Variable, iterable: Variable | None = None, /) -> Variable:
    real = classes.subtype_to_make(t, cls, frozenset)
    if real is frozenset and iterable is not None and iterable.cls is frozenset:
        return iterable
    return SetVariable(real, frozenset(() if iterable is None else _host(t, iterable)))


@table.model(frozenset.__hash__)
def _hash(t: Tracer, self: SetVariable, /) -> Variable:
    items = map(key_variable, members_of(t, self))
    return ConstantVariable(hash(frozenset(Key(t, item, hash_of(t, item), True) for item in items)))
