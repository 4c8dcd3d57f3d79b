"""Python's iteration protocol on Variables: getting iterators, advancing them, and unpacking iterables."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from ...variables import (
    ConstantVariable,
    ConstDictVariable,
    GeneratorVariable,
    IteratorVariable,
    ListVariable,
    ObjectVariable,
    SetVariable,
    TupleVariable,
    Variable,
    ViewVariable,
)
from ...variables.iterators import Parked
from ...variables.snapshots import typed
from ..errors import Unsupported
from ..heap.journal import will_mutate
from . import attributes, calls, dicts, exceptions, generators, lists_and_sets, operators

if TYPE_CHECKING:
    from ..tracer import Tracer

_END = object()

_ITEMS: dict[type, type] = {cls: type(cls().items()) for cls in (dict, OrderedDict)}


def get_iterator(t: Tracer, obj: Variable) -> Variable:
    method = attributes.lookup(t, obj.cls, "__iter__")
    if method is None and attributes.lookup(t, obj.cls, "__getitem__") and not issubclass(obj.cls, dict):
        return calls.call_real(t, iter, obj)
    if method is None or operators.is_none(method):
        raise exceptions.error(t, TypeError, f"'{attributes.type_name(obj)}' object is not iterable")
    iterator = calls.call_special(t, method, obj)
    if type(iterator) is not IteratorVariable and attributes.lookup(t, iterator.cls, "__next__") is None:
        text = f"iter() returned non-iterator of type '{attributes.type_name(iterator)}'"
        raise exceptions.error(t, TypeError, text)
    return iterator


def advance(t: Tracer, iterator: Variable) -> Variable | None:
    """The next item, or None at the end."""
    if type(iterator) is IteratorVariable:
        if iterator.born < t.journal.floor:
            will_mutate(t, iterator)
        if t.journal.rolled_back and iterator.walks is not None:
            find_place(t, iterator)
        iterator.steps += 1
        try:
            item: Any = next(iterator.host, _END)
        except RuntimeError as changed:
            raise exceptions.error(t, RuntimeError, str(changed)) from None
        if item is _END:
            return None
        return iterator.convert(item) if iterator.convert else item
    try:
        if type(iterator) is GeneratorVariable:
            item, finished = generators.resume(t, iterator)
            return None if finished else item
        return next_of(t, iterator)
    except exceptions.Raised as raised:
        if exceptions.is_a(raised, StopIteration):
            return None
        raise


def over(
    cls: type, container: ObjectVariable, storage: Any, convert: Any = None, backward: bool = False
) -> IteratorVariable:
    """Make an iterator Variable of type `cls` over `storage`, the real collection inside `container`.

    `convert`, if given, turns each stored item into the Variable to yield.
    """
    host = reversed(storage) if backward else iter(storage)
    if isinstance(storage, tuple | frozenset):
        return IteratorVariable(cls, host, convert, storage=storage)
    contents = () if isinstance(container, ListVariable) and type(storage) is list else tuple(storage)
    return IteratorVariable(cls, host, convert, 0, container, storage, contents, backward)


def find_place(t: Tracer, iterator: IteratorVariable) -> None:
    """Move `iterator` to the same place in its container's storage, which a rollback may have replaced."""
    container, index = iterator.walks, iterator.position().index
    if index == ():  # It has ended, and stays so.
        return
    if isinstance(container, ListVariable):
        storage = lists_and_sets.items_of(t, container)
    elif isinstance(container, SetVariable):
        storage = lists_and_sets.members_in_order(t, container)
    else:
        storage = dicts.complete(t, cast(ConstDictVariable, container))
    if storage is iterator.storage:
        return
    host: Any = reversed(storage) if iterator.backward else iter(storage)
    if index is not None:
        host.__setstate__(*index)
        host = host if index[0] < len(storage) + (not iterator.backward) else Parked(())
    elif iterator.steps > len(iterator.first_contents):
        host = iter(())
    elif list(map(typed, storage)) != list(map(typed, iterator.first_contents)):
        raise Unsupported("A container changes under a branch on a tensor's value, while it is iterated.")
    else:
        next(itertools.islice(host, iterator.steps, iterator.steps), None)
    iterator.host, iterator.storage = host, storage


def next_of(t: Tracer, iterator: Variable) -> Variable:
    method = attributes.lookup(t, iterator.cls, "__next__")
    if method is None:
        raise exceptions.error(t, TypeError, f"'{attributes.type_name(iterator)}' object is not an iterator")
    return calls.call_special(t, method, iterator)


def iterate(t: Tracer, obj: Variable) -> Iterator[Variable]:
    iterator = get_iterator(t, obj)
    if isinstance(obj, ConstantVariable) and obj.cls is range:
        t.check_size(len(obj.value[: 2**62]))
    while (item := advance(t, iterator)) is not None:
        yield item


def unpack(t: Tracer, obj: Variable) -> list[Variable]:
    """All the items of an iterable, in a new list."""
    if obj.cls is tuple or obj.cls is list:
        return list(lists_and_sets.items_of(t, obj))  # type: ignore[arg-type]
    if (
        type(obj) is ViewVariable
        and obj.cls is _ITEMS.get(obj.mapping.cls)
        and (pairs := dicts.numbered_pairs(t, obj.mapping))
    ):
        return [TupleVariable(tuple, pair) for pair in pairs]
    return list(iterate(t, obj))


def as_tuple(t: Tracer, obj: Variable) -> TupleVariable:
    return obj if obj.cls is tuple else TupleVariable(tuple, tuple(unpack(t, obj)))  # type: ignore[return-value]


def is_iterable(t: Tracer, obj: Variable) -> bool:
    return bool(attributes.lookup(t, obj.cls, "__iter__") or attributes.lookup(t, obj.cls, "__getitem__"))
