"""Polyfills of built-in functions and iterators, and of the methods of `object` and of exceptions."""

from __future__ import annotations

import copyreg
import math
import sys
from operator import index
from typing import Any

from ...core.errors import refuse
from ...core.model_tables import ModelTable
from ._common import (
    MISSING,
    SINCE_3_12,
    SINCE_3_14,
    Iterator,
    call_special,
    complaint,
    find_special,
    has_special,
    is_sequence,
    read_field,
    type_name,
)

table = ModelTable()

_JOINED_TYPES = (str, "strings", ""), (bytes, "bytes", b""), (bytearray, "bytearray", b"")
_NUMBERS = int, float, complex
_POINTER_SIZE = tuple.__itemsize__
_copyreg: Any = copyreg  # The helpers that pickling uses are not in its stubs.


@table.polyfill(all)
def all_(iterable: Any, /) -> bool:
    for item in iterable:
        if not item:
            return False
    return True


@table.polyfill(any)
def any_(iterable: Any, /) -> bool:
    for item in iterable:
        if item:
            return True
    return False


@table.polyfill(sum)
def sum_(iterable: Any, /, start: Any = 0) -> Any:
    if type(start) is not int:
        for kind, plural, empty in _JOINED_TYPES:
            if issubclass(type(start), kind):
                iter(iterable)  # A bad iterable is reported first.
                raise TypeError(f"sum() can't sum {plural} [use {empty!r}.join(seq) instead]")
    if SINCE_3_12 and type(start) in _NUMBERS:
        iterable = iter(iterable)
        start, ended = _sum_numbers(iterable, start)
        if ended:
            return start
    for item in iterable:
        start = start + item
    return start


def _sum_numbers(source: Any, total: Any) -> tuple[Any, bool]:
    """Add up the leading numbers of `source` as `sum` does from Python 3.12, with compensated float sums.

    Returns the total so far, and whether `source` is exhausted.
    """
    whole = [total]
    while type(total) is int:
        if (item := next(source, MISSING)) is MISSING:
            return total, True
        total = total + item
        if type(item) not in (int, bool):
            break
        whole.append(item)
    if type(total) is float:
        if type(whole[0]) is int and sum([abs(number) for number in whole]) > sys.maxsize:
            refuse("`sum` adds floats to very large ints.")
        error, additions = 0.0, 0
        while type(item := next(source, MISSING)) is float or issubclass(type(item), int):
            if type(item) is not float and not SINCE_3_14 and abs(index(item)) > sys.maxsize:
                refuse("`sum` adds very large ints to floats.")
            term = item if type(item) is float else int.__float__(item)
            before, total, additions = total, total + term, additions + 1
            if type(item) is float or SINCE_3_14:
                # Chosen by arithmetic: on symbolic floats, a branch would be a guard.
                first = float(abs(before) >= abs(term))
                large, small = before * first + term * (1 - first), term * first + before * (1 - first)
                error = error + ((large - total) + small)
        if additions > 1 and math.isfinite(error):
            total = total - (0.0 - error)  # In this form, a zero error keeps the sign of a zero total.
        if item is MISSING:
            return total, True
        total = total + item
    if SINCE_3_14 and type(total) is complex:
        rest = [item for item in source]
        if not all(type(item) in (*_NUMBERS, bool) for item in rest):
            refuse("`sum` adds complex numbers and other objects.")
        return sum_complex(rest, total), True
    return total, False


def sum_complex(numbers: list[Any], start: complex) -> Any:
    """Add complex numbers with the real `sum`. The tracer constant-folds this call instead of tracing it."""
    return sum(numbers, start)


@table.polyfill(math.prod)
def prod(iterable: Any, /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


def _extremum(name: str) -> Any:
    largest = name == "max"
    when_empty = complaint(max if largest else min, ())

    def extremum(*args: Any, key: Any = None, default: Any = MISSING) -> Any:
        if len(args) == 1:
            args = args[0]
        elif not args:
            raise TypeError(f"{name} expected at least 1 argument, got 0")
        elif default is not MISSING:
            raise TypeError(f"Cannot specify a default for {name}() with multiple positional arguments")
        best, best_rank = default, MISSING
        for item in args:
            rank = item if key is None else key(item)
            if best_rank is MISSING or (rank > best_rank if largest else rank < best_rank):
                best, best_rank = item, rank
        if best is MISSING:
            raise ValueError(when_empty)
        return best

    extremum.__qualname__ = name  # Errors about arguments quote it.
    return extremum


table.polyfill(min)(_extremum("min"))
table.polyfill(max)(_extremum("max"))


@table.polyfill(sorted)
def sorted_(iterable: Any, /, **options: Any) -> list[Any]:
    items = list(iterable)
    items.sort(**options)
    return items


@table.polyfill(enumerate)
class Enumerate(Iterator):
    def __init__(self, iterable: Any, start: Any = 0) -> None:
        self.last = index(start) - 1
        self.source = iter(iterable)

    def __next__(self) -> tuple[int, Any]:
        item = next(self.source)
        self.last = position = self.last + 1
        return position, item


@table.polyfill(zip)
class Zip(Iterator):
    name = "zip"

    def __init__(self, *iterables: Any, strict: Any = False) -> None:
        self.strict = bool(strict)
        self.sources = [iter(iterable) for iterable in iterables]

    def __next__(self) -> tuple[Any, ...]:
        row = []
        try:
            for source in self.sources:
                row.append(next(source))
        except StopIteration:
            if not self.strict:
                raise
        else:
            if row:
                return tuple(row)
        # Raised outside the `except`, so that the error does not get the StopIteration as its context.
        if row:
            raise _uneven(self.name, len(row), "shorter")
        for position in range(1, len(self.sources)):
            if next(self.sources[position], MISSING) is not MISSING:
                raise _uneven(self.name, position, "longer")
        raise StopIteration


def _uneven(name: str, position: int, how: str) -> ValueError:
    others = "argument 1" if position == 1 else f"arguments 1-{position}"
    return ValueError(f"{name}() argument {position + 1} is {how} than {others}")


@table.polyfill(map)
class Map(Iterator):
    def __init__(self, function: Any = None, iterable: Any = MISSING, /, *more: Any, **options: Any) -> None:
        if options and not (SINCE_3_14 and list(options) == ["strict"]):
            if SINCE_3_14:
                refuse("`map` is given an unknown keyword.")
            raise TypeError("map() takes no keyword arguments")
        strict = bool(options and options["strict"])
        if iterable is MISSING:
            raise TypeError("map() must have at least two arguments.")
        self.function = function
        self.source = iter(iterable)
        self.more = more and [iter(other) for other in more]
        self.rows = None
        if strict and more:
            self.rows = Zip(strict=True)
            self.rows.name, self.rows.sources = "map", [self.source, *self.more]

    def __next__(self) -> Any:
        if self.more:
            if self.rows is not None:
                return self.function(*next(self.rows))
            return self.function(next(self.source), *[next(source) for source in self.more])
        return self.function(next(self.source))


@table.polyfill(filter)
class Filter(Iterator):
    def __init__(self, function: Any, iterable: Any, /) -> None:
        self.function = function
        self.source = iter(iterable)

    def __next__(self) -> Any:
        function = self.function
        while True:
            item = next(self.source)
            if item if function is None else function(item):
                return item


@table.polyfill(reversed.__new__)
def reversed_new(cls: type, seq: Any, /) -> Any:
    method = find_special(seq, "__reversed__")
    if method is None or (method is MISSING and not is_sequence(seq)):
        raise TypeError(f"'{type_name(seq)}' object is not reversible")
    if method is not MISSING:
        return call_special(method, seq)
    if cls is not reversed:
        refuse("A subclass of `reversed` cannot be instantiated in a trace.")
    return ReversedSequence(seq)


class ReversedSequence(Iterator):
    """The iterator that `reversed(seq)` gives for a sequence with only `__len__` and `__getitem__`."""

    def __init__(self, seq: Any) -> None:
        self.seq = seq
        self.left = len(seq)

    def __next__(self) -> Any:
        left = self.left
        if left:
            self.left = 0  # Any exception ends the iteration for good.
            try:
                item = self.seq[left - 1]
            except (IndexError, StopIteration):
                pass
            else:
                self.left = left - 1
                return item
        self.seq = MISSING
        raise StopIteration

    def __length_hint__(self) -> int:
        return 0 if self.seq is MISSING or len(self.seq) < self.left else self.left


class SequenceIterator(Iterator):
    """The iterator that `iter(seq)` gives for an object with `__getitem__` but no `__iter__`."""

    def __init__(self, seq: Any) -> None:
        self.seq = seq
        self.position = 0

    def __next__(self) -> Any:
        if self.seq is not MISSING:
            try:
                item = self.seq[self.position]
            except (IndexError, StopIteration):
                self.seq = MISSING
            else:
                self.position += 1
                return item
        raise StopIteration

    def __length_hint__(self) -> Any:
        if self.seq is MISSING:
            return 0
        if not has_special(self.seq, "__len__"):
            return NotImplemented
        return max(len(self.seq) - self.position, 0)


class CallableIterator(Iterator):
    """The iterator that `iter(fn, sentinel)` gives: it calls `fn` until that returns `sentinel`."""

    def __init__(self, fn: Any, sentinel: Any) -> None:
        if not callable(fn):
            raise TypeError("iter(v, w): v must be callable")
        self.fn = fn
        self.sentinel = sentinel

    def __next__(self) -> Any:
        if self.fn is not MISSING:
            try:
                item = self.fn()
            except StopIteration:
                pass
            else:
                if self.fn is not MISSING and not (self.sentinel is item or self.sentinel == item):
                    return item
            self.fn = MISSING
        raise StopIteration


@table.polyfill(object.__reduce__)
def object_reduce(self: Any, /) -> Any:
    return _copyreg._reduce_ex(self, 0)


@table.polyfill(object.__reduce_ex__)
def object_reduce_ex(self: Any, protocol: Any, /) -> Any:
    protocol = index(protocol)
    kind: Any = type(self)
    if kind.__reduce__ is not object.__reduce__:
        return self.__reduce__()
    if protocol < 2:
        return _copyreg._reduce_ex(self, protocol)
    args, kwargs = _new_arguments(self)
    is_list, is_dict = issubclass(kind, list), issubclass(kind, dict)
    if kind.__getstate__ is object.__getstate__ and args is None and not is_list and not is_dict:
        _require_python_state(kind)
    state = self.__getstate__()
    contents = iter(self) if is_list else None, iter(self.items()) if is_dict else None
    if kwargs:
        return _copyreg.__newobj_ex__, (kind, args, kwargs), state, *contents
    return _copyreg.__newobj__, (kind, *(args or ())), state, *contents


def _new_arguments(obj: Any) -> tuple[Any, Any]:
    method = find_special(obj, "__getnewargs_ex__")
    if method is not MISSING:
        pair = _expect(call_special(method, obj), tuple, "__getnewargs_ex__ should return")
        if len(pair) != 2:
            raise ValueError(f"__getnewargs_ex__ should return a tuple of length 2, not {len(pair)}")
        rule = "item of the tuple returned by __getnewargs_ex__ must be"
        return _expect(pair[0], tuple, f"first {rule}"), _expect(pair[1], dict, f"second {rule}")
    method = find_special(obj, "__getnewargs__")
    if method is not MISSING:
        return _expect(call_special(method, obj), tuple, "__getnewargs__ should return"), None
    return None, None


def _expect(value: Any, kind: type, rule: str) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{rule} a {kind.__name__}, not '{type_name(value)}'")
    return value


def _require_python_state(kind: type) -> None:
    """Raise pickle's TypeError if instances of `kind` hold state in C, beyond their slots and `__dict__`.

    Such state shows as an instance size that the Python attributes do not account for.
    """
    pointers = len(_slot_names(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    if kind.__itemsize__ or kind.__basicsize__ > object.__basicsize__ + pointers * _POINTER_SIZE:
        raise TypeError(f"cannot pickle '{kind.__name__}' object")


def _slot_names(kind: type) -> list[str]:
    # copyreg has a function for this, but it caches its answer on the class: a side effect.
    cached = kind.__dict__.get("__slotnames__", MISSING)
    if cached is not MISSING:
        if not isinstance(cached, list):
            refuse("`__slotnames__` is not a list.")
        return list(cached)
    names = []
    for base in kind.__mro__:
        declared = base.__dict__.get("__slots__", ())
        for name in (declared,) if isinstance(declared, str) else declared:
            if name.startswith("__") and not name.endswith("__") and base.__name__.lstrip("_"):
                names.append(f"_{base.__name__.lstrip('_')}{name}")
            elif name not in ("__dict__", "__weakref__"):
                names.append(name)
    return names


@table.polyfill(object.__getstate__)
def object_getstate(self: Any, /) -> Any:
    state = None
    if type(self).__dictoffset__:
        state = object.__getattribute__(self, "__dict__") or None
    slots = {}
    for name in _slot_names(type(self)):
        value = getattr(self, name, MISSING)
        if value is not MISSING:
            slots[name] = value
    return (state, slots) if slots else state


@table.polyfill(BaseException.__str__)
def exception_str(self: BaseException, /) -> str:
    args = read_field(BaseException, self, "args")
    return str(args[0] if len(args) == 1 else args) if args else ""


@table.polyfill(KeyError.__str__)
def key_error_str(self: KeyError, /) -> str:
    args = read_field(BaseException, self, "args")
    return repr(args[0]) if len(args) == 1 else exception_str(self)


@table.polyfill(BaseException.__repr__)
def exception_repr(self: BaseException, /) -> str:
    args = read_field(BaseException, self, "args")
    return type_name(self) + (f"({args[0]!r})" if len(args) == 1 else repr(args))


@table.polyfill(BaseException.__reduce__)
def exception_reduce(self: BaseException, /) -> tuple[Any, ...]:
    recipe = type(self), read_field(BaseException, self, "args")
    return (*recipe, self.__dict__) if self.__dict__ else recipe


@table.polyfill(BaseException.__setstate__)
def exception_setstate(self: BaseException, state: Any, /) -> None:
    if state is not None:
        if not isinstance(state, dict):
            raise TypeError("state is not a dictionary")
        for name, value in dict.items(state):
            setattr(self, name, value)


@table.polyfill(BaseException.add_note)
def exception_add_note(self: BaseException, note: Any, /) -> None:
    if SINCE_3_14 and not isinstance(note, str):
        raise TypeError(f"add_note() argument must be str, not {'None' if note is None else type_name(note)}")
    _expect(note, str, "note must be")
    if not hasattr(self, "__notes__"):
        self.__notes__ = []
    notes = self.__notes__
    if not isinstance(notes, list):
        raise TypeError("Cannot add note: __notes__ is not a list")
    list.append(notes, note)
