"""Models of list, tuple and deque.

A method runs on a real container that holds Variables, so its error messages are CPython's own.
"""

from __future__ import annotations

import operator
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

from ...core.errors import DataDependent, Unsupported
from ...core.heap import reads
from ...core.heap.writes import note_rebinding
from ...core.model_tables import Field, ModelTable
from ...core.protocol import (
    attributes,
    calls,
    classes,
    exceptions,
    folding,
    iteration,
    keys,
    lists_and_sets,
    numbers,
    operators,
)
from ...core.protocol.lists_and_sets import items_of, items_to_change
from ...core.tensors import inputs, runtime_lists
from ...core.tensors.operands import is_long_or_unknown
from ...core.tracer import Tracer
from ...variables import (
    ConstantVariable,
    ListVariable,
    ObjectVariable,
    SliceVariable,
    Source,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.sources import ITEM, called
from ...variables.values import NONE
from ..polyfills import sequences
from ..polyfills._common import Iterator, complaint, is_written_during
from .ranges import by_index

table = ModelTable()


def on_host(t: Tracer, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
            raise  # Not the container's error: treetrace's own code raised it, in a method of a host key.
        raise exceptions.error(
            t, type(error), *[arg if type(arg) is str else keys.key_variable(arg) for arg in error.args]
        ) from None


def position(t: Tracer, index: Variable) -> Any:
    return (
        index.value
        if type(index) is ConstantVariable and index.cls is int
        else folding.scalar(t, operators.index(t, index))
    )


def _subscript(t: Tracer, base: type, index: Variable) -> Any:
    if isinstance(index, SliceVariable) and base is not deque:
        for part in index.parts:
            if not operators.is_none(part) and attributes.lookup(t, part.cls, "__index__") is None:
                raise exceptions.error(
                    t, TypeError, "slice indices must be integers or None or have an __index__ method"
                )
        return slice(*[None if operators.is_none(part) else position(t, part) for part in index.parts])
    if index.cls is not int and attributes.lookup(t, index.cls, "__index__") is None:
        name = attributes.type_name(index)
        text = (
            f"sequence index must be integer, not '{name}'"
            if base is deque
            else f"{base.__name__} indices must be integers or slices, not {name}"
        )
        raise exceptions.error(t, TypeError, text)
    return position(t, index)


def _has_run_time_length(t: Tracer, sequence: Any) -> bool:
    return sequence.items is None and is_long_or_unknown(sequence)


def _each_position(t: Tracer, index: SymNumberVariable, length: int) -> Variable:
    """Turn a data-dependent index into a constant, by forking the trace on its value.

    There is one case for each valid index, and one for out of range at each end.
    """
    refusal = DataDependent("Which item of a Python sequence is taken depends on the data in a tensor.")
    return ConstantVariable(numbers.one_of(t, index, -length - 1, length, refusal))


def _made(base: type, items: Any) -> Variable:
    return TupleVariable(tuple, items) if base is tuple else ListVariable(list, items)


def _repeats(t: Tracer, self: Any, count: Variable) -> int:
    times: int = position(t, count)
    if len(items_of(t, self)) * times < sys.maxsize // 8:
        t.check_size(len(self.items) * times)
    elif times <= sys.maxsize:
        raise exceptions.error(t, MemoryError)
    return times


def _add_reading(base: Any) -> None:
    forward = type(iter(base()))

    @table.model(base.__len__)
    def length(t: Tracer, self: Any, /) -> Variable:
        if lists_and_sets.is_untouched(self):
            return reads.read(t, len(self.real), called(len, self.source))
        return (
            runtime_lists.length(t, self)
            if _has_run_time_length(t, self)
            else ConstantVariable(len(items_of(t, self)))
        )

    @table.model(base.__iter__)
    def iterate(t: Tracer, self: Any, /) -> Variable:
        if _has_run_time_length(t, self):
            return calls.call_real(t, by_index, self)
        return iteration.over(forward, self, items_of(t, self))

    @table.model(base.__getitem__)
    def get(t: Tracer, self: Any, index: Variable, /) -> Variable:
        if index.cls is int and _has_run_time_length(t, self):
            return runtime_lists.item_at(t, self, index)
        if type(index) is TensorVariable and not inputs.meta_of(t, index).dtype.is_floating_point:
            index = operators.index(t, index)
        if (
            isinstance(index, SymNumberVariable)
            and index.cls is int
            and index.hint is None
            and index.cases is None
        ):
            index = _each_position(t, index, len(items_of(t, self)))
        where = _subscript(t, base, index)
        if type(where) is slice:
            items = on_host(t, base.__getitem__, items_of(t, self), where)
            return self if items is self.items and self.cls is tuple else _made(base, items)
        if (
            self.items is None
            and lists_and_sets.is_untouched(self)
            and -len(self.real) <= where < len(self.real)
        ):
            return reads.read(t, self.real[where], Source(ITEM, self.source, where))
        return on_host(t, base.__getitem__, items_of(t, self), where)  # type: ignore[no-any-return]

    table.add(
        vars(base)["__class_getitem__"],
        lambda t, cls, item, /: calls.call_real(t, types.GenericAlias, cls, item),
    )
    if base is not tuple:
        backward = type(reversed(base()))
        table.add(
            base.__reversed__,
            lambda t, self, /: iteration.over(backward, self, items_of(t, self), backward=True),
        )


def _add_arithmetic(base: Any) -> None:
    @table.model(base.__add__)
    def add(t: Tracer, self: Any, other: Any, /) -> Variable:
        if not issubclass(other.cls, base):
            name = base.__name__
            raise exceptions.error(
                t, TypeError, f'can only concatenate {name} (not "{attributes.type_name(other)}") to {name}'
            )
        t.check_size(len(items_of(t, self)) + len(items_of(t, other)))
        return _made(base, self.items + other.items)

    @table.model(base.__mul__, base.__rmul__)
    def multiply(t: Tracer, self: Any, count: Variable, /) -> Variable:
        times = _repeats(t, self, count)
        return (
            self
            if times == 1 and self.cls is tuple
            else _made(base, on_host(t, base.__mul__, self.items, times))
        )


def _add_changing(base: Any) -> None:
    @table.model(base.__new__)
    def new(t: Tracer, cls: Variable, /, *args: Variable, **kwargs: Variable) -> Variable:
        return ListVariable(classes.subtype_to_make(t, cls, base), base())

    @table.model(base.__setitem__)
    def set_item(t: Tracer, self: ListVariable, index: Variable, value: Any, /) -> None:
        where = _subscript(t, base, index)
        if type(where) is slice:
            if not iteration.is_iterable(t, value):
                raise exceptions.error(
                    t,
                    TypeError,
                    "can only assign an iterable"
                    if where.step in (None, 1)
                    else "must assign iterable to extended slice",
                )
            value = iteration.unpack(t, value)
        elif (
            base is list
            and self.source is not None
            and -len(items := items_of(t, self)) <= where < len(items)
        ):
            note_rebinding(t, self, where % len(items), items[where], value)
        on_host(t, base.__setitem__, items_to_change(t, self, only_assigns=True), where, value)

    @table.model(base.__delitem__)
    def delete_item(t: Tracer, self: ListVariable, index: Variable, /) -> None:
        where = _subscript(t, base, index)
        on_host(t, base.__delitem__, items_to_change(t, self), where)

    @table.model(base.insert)
    def insert(t: Tracer, self: ListVariable, index: Variable, item: Variable, /) -> None:
        where = position(t, index)
        on_host(t, base.insert, items_to_change(t, self), where, item)

    table.add(base.clear, lambda t, self, /: items_to_change(t, self).clear())
    table.add(base.reverse, lambda t, self, /: items_to_change(t, self).reverse())


for _base in list, tuple, deque:
    _add_reading(_base)
for _base in list, tuple:
    _add_arithmetic(_base)
for _base in list, deque:
    _add_changing(_base)


def _asks_length(build: type) -> bool:
    """Whether `build(iterable)` asks for the length of `iterable`, which varies between releases."""
    probe = type("Probe", (), {"__iter__": lambda self: iter(()), "__len__": lambda self: -1})
    return bool(complaint(build, probe()))


_ASKS_LENGTH: dict[type, bool] = {base: _asks_length(base) for base in (list, tuple)}


def _sized_up(t: Tracer, base: type, iterable: Variable) -> Variable:
    """Ask `iterable` for its length as `list` or `tuple` would, and return the object to iterate over.

    CPython asks for the length to preallocate, which is observable if that method is written in Python.
    """
    if not _ASKS_LENGTH[base] or isinstance(iterable, TensorVariable | ConstantVariable):
        return iterable
    method = attributes.lookup(t, iterable.cls, "__len__") or attributes.lookup(
        t, iterable.cls, "__length_hint__"
    )
    if not isinstance(method, ObjectVariable):
        return iterable
    iterator = iteration.get_iterator(t, iterable)
    calls.call_real(t, operator.length_hint, iterable)
    return calls.call_real(t, _Rest, iterator) if type(iterator) is ObjectVariable else iterator


class _Rest(Iterator):
    """Wraps an iterator, so that iterating over it does not call its `__iter__` a second time."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __next__(self) -> Any:
        return next(self.source)


@table.model(list)
def _list(t: Tracer, iterable: Variable | None = None, /) -> Variable:
    return ListVariable(list, [] if iterable is None else iteration.unpack(t, _sized_up(t, list, iterable)))


@table.model(tuple)
def _tuple(t: Tracer, iterable: Variable | None = None, /) -> Variable:
    return (
        TupleVariable(tuple, ()) if iterable is None else iteration.as_tuple(t, _sized_up(t, tuple, iterable))
    )


@table.model(tuple.__new__)
def _new_tuple(t: Tracer, cls: Variable, iterable: Variable | None = None, /, **kwargs: Variable) -> Variable:
    real = classes.subtype_to_make(t, cls, tuple)
    if kwargs and getattr(attributes.lookup(t, real, "__init__"), "value", None) is object.__init__:
        raise exceptions.error(t, TypeError, "tuple() takes no keyword arguments")
    return TupleVariable(real, () if iterable is None else tuple(iteration.unpack(t, iterable)))


@table.model(tuple.__hash__)
def _hash_tuple(t: Tracer, self: TupleVariable, /) -> Variable:
    return ConstantVariable(
        hash(tuple([keys.Key(t, item, keys.hash_of(t, item), True) for item in self.items]))
    )


@table.model(list.__init__)
def _init_list(
    t: Tracer, self: ListVariable, iterable: Variable | None = None, /, **kwargs: Variable
) -> None:
    if kwargs and getattr(attributes.lookup(t, self.cls, "__new__"), "value", None) is list.__new__:
        raise exceptions.error(t, TypeError, "list() takes no keyword arguments")
    items_to_change(t, self).clear()
    if iterable is not None:
        _extend(t, self, iterable)


table.add(list.append, lists_and_sets.append)
table.add(list.copy, lambda t, self, /: ListVariable(list, list(items_of(t, self))))


@table.model(list.extend)
def _extend(t: Tracer, self: ListVariable, iterable: Variable, /) -> None:
    items = (
        list(items_of(t, self)) if iterable is self else iteration.iterate(t, _sized_up(t, list, iterable))
    )
    for item in items:
        lists_and_sets.append(t, self, item)
    t.check_size(len(self.items or ()))


@table.model(list.__iadd__)
def _add_in_place(t: Tracer, self: ListVariable, iterable: Variable, /) -> Variable:
    _extend(t, self, iterable)
    return self


@table.model(list.__imul__)
def _multiply_in_place(t: Tracer, self: ListVariable, count: Variable, /) -> Variable:
    times = _repeats(t, self, count)
    on_host(t, list.__imul__, items_to_change(t, self), times)
    return self


@table.model(list.pop)
def _pop(t: Tracer, self: ListVariable, index: Variable | None = None, /) -> Variable:
    where = -1 if index is None else position(t, index)
    return on_host(t, list.pop, items_to_change(t, self), where)  # type: ignore[no-any-return]


@table.model(deque.__init__)
def _init_deque(
    t: Tracer, self: ListVariable, /, iterable: Variable | None = None, maxlen: Variable = NONE
) -> None:
    if not (operators.is_none(maxlen) or issubclass(maxlen.cls, int)):
        raise exceptions.error(t, TypeError, "an integer is required")
    bound = folding.scalar(t, maxlen)
    if self.source is not None and bound != items_of(t, self).maxlen:
        raise Unsupported("An outside deque is given another maxlen.")
    on_host(t, deque.__init__, items_to_change(t, self), (), bound)
    if iterable is not None:
        calls.call_real(t, deque.extend, self, iterable)


table.add(deque.append, lambda t, self, item, /: items_to_change(t, self).append(item))
table.add(deque.appendleft, lambda t, self, item, /: items_to_change(t, self).appendleft(item))
table.add(deque.pop, lambda t, self, /: on_host(t, deque.pop, items_to_change(t, self)))
table.add(deque.popleft, lambda t, self, /: on_host(t, deque.popleft, items_to_change(t, self)))
table.add(deque.maxlen, Field(lambda t, self: ConstantVariable(items_of(t, self).maxlen)))
for _index, _name in enumerate(["start", "stop", "step"]):
    table.add(vars(slice)[_name], Field(lambda t, self, index=_index: self.parts[index]))


@table.model(is_written_during)
def _is_written_during(t: Tracer, container: ListVariable, action: Variable, /) -> Variable:
    checkpoint = t.journal.checkpoint()
    try:
        calls.call(t, action, [])
    finally:
        t.journal.commit()
    return ConstantVariable(container in checkpoint.saved)


def _add_repr(base: type) -> None:
    general = sequences.table.rows[id(base.__repr__)][1]

    @table.model(base.__repr__)
    def model(t: Tracer, self: Any, /) -> Variable:
        """Model `repr` of a list or tuple, folding it if all items are constants.

        The polyfill, which handles the rest, spends dozens of instructions on each item.
        """
        if all(type(item) is ConstantVariable for item in items_of(t, self)):
            return folding.fold_constants(t, repr, base(item.value for item in self.items))
        return calls.run_model(t, general, base.__repr__, [self], {})


_add_repr(list)
_add_repr(tuple)
