"""Polyfills of the `itertools` module."""

from __future__ import annotations

import itertools
import sys
from operator import index
from typing import Any

from ...core.errors import refuse
from ...core.model_tables import ModelTable
from ._common import MISSING, SINCE_3_12, SINCE_3_13, SINCE_3_15, Iterator, has_special

table = ModelTable()

_real_tee = vars(itertools)["_tee"]
_sample = _real_tee(())
_TEE_KEEPS_A_COPYABLE = itertools.tee(_sample)[0] is _sample  # This changed in patch releases.


@table.polyfill(itertools.count)
class Count(Iterator):
    def __init__(self, start: Any = 0, step: Any = 1) -> None:
        for number in start, step:
            if not isinstance(number, (int, float, complex)):
                if not any(has_special(number, name) for name in ("__index__", "__int__", "__float__")):
                    raise TypeError("a number is required")
        self.by_one = isinstance(step, int) and index(step) == 1
        if self.by_one and isinstance(start, int):
            start, step = index(start) + 0, 1  # C counts in a machine word, which forgets a subclass.
        self.value, self.step = start, step

    def __next__(self) -> Any:
        value = self.value
        self.value = value + self.step
        return value

    def __repr__(self) -> str:
        return f"count({self.value!r})" if self.by_one else f"count({self.value!r}, {self.step!r})"


@table.polyfill(itertools.repeat)
class Repeat(Iterator):
    def __init__(self, object: Any, times: Any = MISSING) -> None:
        self.item = object
        self.left = None if times is MISSING else max(index(times), 0)

    def __next__(self) -> Any:
        if self.left is not None:
            if not self.left:
                raise StopIteration
            self.left -= 1
        return self.item

    def __length_hint__(self) -> int:
        if self.left is None:
            raise TypeError("len() of unsized object")
        return self.left

    def __repr__(self) -> str:
        return f"repeat({self.item!r})" if self.left is None else f"repeat({self.item!r}, {self.left})"


@table.polyfill(itertools.cycle)
class Cycle(Iterator):
    def __init__(self, iterable: Any, /) -> None:
        self.source = iter(iterable)
        self.seen: list[Any] = []
        self.position = -1

    def __next__(self) -> Any:
        if self.source is not None:
            item = next(self.source, MISSING)
            if item is not MISSING:
                self.seen.append(item)
                return item
            self.source = None
        if not self.seen:
            raise StopIteration
        self.position = (self.position + 1) % len(self.seen)
        return self.seen[self.position]


@table.polyfill(itertools.accumulate)
class Accumulate(Iterator):
    def __init__(self, iterable: Any, func: Any = None, *, initial: Any = None) -> None:
        self.source = iter(iterable)
        self.function, self.initial, self.total = func, initial, MISSING

    def __next__(self) -> Any:
        if self.initial is not None:
            item, self.initial = self.initial, None
        else:
            item = next(self.source)
        if self.total is not MISSING:
            item = self.total + item if self.function is None else self.function(self.total, item)
        self.total = item
        return item


@table.polyfill(itertools.chain)
class Chain(Iterator):
    def __init__(self, *iterables: Any) -> None:
        self.iterables: Any = iter(iterables)
        self.source: Any = None

    def __next__(self) -> Any:
        while self.iterables is not None:
            if self.source is None:
                try:
                    self.source = iter(next(self.iterables))
                except BaseException:
                    self.iterables = None
                    raise
            item = next(self.source, MISSING)
            if item is not MISSING:
                return item
            self.source = None
        raise StopIteration


@table.polyfill(vars(itertools.chain)["from_iterable"])
def chain_from_iterable(cls: Any, iterables: Any, /) -> Any:
    if cls is not itertools.chain:
        refuse("`from_iterable` of a subclass of `itertools.chain` cannot be traced.")
    flattened = Chain()
    flattened.iterables = iter(iterables)
    return cls(flattened)  # The extra layer only gives the result its real type.


@table.polyfill(itertools.compress)
class Compress(Iterator):
    def __init__(self, data: Any, selectors: Any) -> None:
        self.source, self.selectors = iter(data), iter(selectors)

    def __next__(self) -> Any:
        while True:
            item = next(self.source)
            if next(self.selectors):
                return item


class _Applying(Iterator):
    """The base of the iterators that take a function and an iterable, such as `starmap` and `takewhile`."""

    def __init__(self, function: Any, iterable: Any, /) -> None:
        self.function, self.source = function, iter(iterable)


@table.polyfill(itertools.starmap)
class Starmap(_Applying):
    def __next__(self) -> Any:
        return self.function(*tuple(next(self.source)))


@table.polyfill(itertools.filterfalse)
class FilterFalse(_Applying):
    def __next__(self) -> Any:
        while True:
            item = next(self.source)
            if not (item if self.function is None else self.function(item)):
                return item


@table.polyfill(itertools.dropwhile)
class DropWhile(_Applying):
    dropping = True

    def __next__(self) -> Any:
        while True:
            item = next(self.source)
            if not (self.dropping and self.function(item)):
                self.dropping = False
                return item


@table.polyfill(itertools.takewhile)
class TakeWhile(_Applying):
    taking = True

    def __next__(self) -> Any:
        if self.taking:
            item = next(self.source)
            if self.function(item):
                return item
            self.taking = False
        raise StopIteration


@table.polyfill(itertools.groupby)
class GroupBy(Iterator):
    def __init__(self, iterable: Any, key: Any = None) -> None:
        self.source, self.function = iter(iterable), key
        self.item = self.key = self.group_key = MISSING
        self.group: Group | None = None

    def advance(self) -> None:
        item = next(self.source)
        self.key = item if self.function is None else self.function(item)
        self.item = item

    def in_group(self) -> Any:
        return self.group_key is self.key or self.group_key == self.key

    def __next__(self) -> tuple[Any, Group]:
        self.group = None
        while self.key is MISSING or (self.group_key is not MISSING and self.in_group()):
            self.advance()
        self.group_key, self.group = self.key, Group(self)
        return self.key, self.group


class Group(Iterator):
    """The iterator over one group of a `groupby`. It is empty once the next group has been requested."""

    def __init__(self, parent: GroupBy) -> None:
        self.parent = parent

    def __next__(self) -> Any:
        parent = self.parent
        if parent.group is self:
            if parent.item is MISSING:
                parent.advance()
            if parent.in_group():
                item, parent.item, parent.key = parent.item, MISSING, MISSING
                return item
        raise StopIteration


def _slice_part(value: Any, default: Any) -> Any:
    """Convert an `islice` index to an int: `default` for None, and -1, as in C, if that fails."""
    if value is None:
        return default
    try:
        number = index(value)
    except Exception:
        return -1
    return number if abs(number) <= sys.maxsize else -1


@table.polyfill(itertools.islice)
class ISlice(Iterator):
    def __init__(self, iterable: Any, first: Any, stop: Any = MISSING, step: Any = None, /) -> None:
        start, stop = (None, first) if stop is MISSING else (first, stop)
        rule = "for islice() must be None or an integer: 0 <= x <= sys.maxsize."
        self.stop = _slice_part(stop, sys.maxsize)
        if self.stop == -1:
            raise ValueError(f"Stop argument {rule}")
        self.wanted = _slice_part(start, 0)
        if self.wanted < 0 or self.stop < 0:
            raise ValueError(f"Indices {rule}")
        self.step = _slice_part(step, 1)
        if self.step < 1:
            raise ValueError("Step for islice() must be a positive integer or None.")
        self.source = iter(iterable)
        self.taken = 0

    def __next__(self) -> Any:
        if self.source is None:
            raise StopIteration
        try:
            while self.taken < self.wanted:
                next(self.source)
                self.taken += 1
            if self.taken >= self.stop:
                raise StopIteration
            item = next(self.source)
        except BaseException:
            self.source = None
            raise
        self.taken += 1
        wanted = self.wanted + self.step
        self.wanted = wanted if wanted < self.stop else self.stop
        return item


@table.polyfill(itertools.pairwise)
class Pairwise(Iterator):
    def __init__(self, iterable: Any, /) -> None:
        self.source = iter(iterable)
        self.last = MISSING
        self.running = False

    def __next__(self) -> tuple[Any, Any]:
        if self.source is None:
            raise StopIteration
        if self.running:
            refuse("A `pairwise` is advanced by its own source.")
        self.running = True
        try:
            first = next(self.source) if self.last is MISSING else self.last
            self.last = next(self.source)
        except BaseException:
            self.source = None
            raise
        self.running = False
        return first, self.last


@table.polyfill(itertools.zip_longest)
class ZipLongest(Iterator):
    def __init__(self, *iterables: Any, fillvalue: Any = None) -> None:
        self.sources = [iter(iterable) for iterable in iterables]
        self.fill, self.active = fillvalue, len(iterables)

    def __next__(self) -> tuple[Any, ...]:
        row: list[Any] = []
        while self.active:
            source = self.sources[len(row)]
            try:
                item = self.fill if source is None else next(source, MISSING)
            except BaseException:
                self.active = 0
                raise
            if item is MISSING:
                item, self.sources[len(row)] = self.fill, None
                self.active -= 1
            row.append(item)
            if self.active and len(row) == len(self.sources):
                return tuple(row)
        raise StopIteration


class Batched(Iterator):
    def __init__(self, iterable: Any, n: Any, *, strict: Any = MISSING) -> None:
        if strict is not MISSING and not SINCE_3_13:
            raise TypeError("batched() takes at most 2 arguments (3 given)")
        self.size = index(n)
        self.strict = strict is not MISSING and bool(strict)
        if self.size < 1:
            raise ValueError("n must be at least one")
        self.source = iter(iterable)

    def __next__(self) -> tuple[Any, ...]:
        batch: list[Any] = []
        try:
            while self.source is not None and len(batch) < self.size:
                if (item := next(self.source, MISSING)) is MISSING:
                    break
                batch.append(item)
            if not batch:
                raise StopIteration
            if self.strict and len(batch) < self.size:
                raise ValueError("batched(): incomplete batch")
        except BaseException:
            self.source = None
            raise
        return tuple(batch)


if SINCE_3_12:
    table.polyfill(vars(itertools)["batched"])(Batched)


class _Buffer:
    """The state that the copies of a `tee` share: the source iterator, and every item read from it so far."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.items: list[Any] = []
        self.reading = False

    def read(self) -> None:
        if self.reading:
            raise RuntimeError("cannot re-enter the tee iterator")
        self.reading = True
        try:
            self.items.append(next(self.source))
        finally:
            self.reading = False


class _Cursor(Iterator):
    def __init__(self, buffer: _Buffer, position: int) -> None:
        self.buffer, self.position = buffer, position

    def __next__(self) -> Any:
        if self.position == len(self.buffer.items):
            self.buffer.read()
        self.position += 1
        return self.buffer.items[self.position - 1]

    def __copy__(self) -> _Cursor:
        return _Cursor(self.buffer, self.position)


@table.polyfill(_real_tee)
class Tee(Iterator):
    # A copy must have the real tee type too, so `__copy__` passes its position to that type as a _Cursor.
    def __init__(self, iterable: Any, /) -> None:
        source = iter(iterable)
        copyable = type(source) in (_Cursor, _real_tee)
        self.cursor = source.__copy__() if copyable else _Cursor(_Buffer(source), 0)

    def __next__(self) -> Any:
        return next(self.cursor)

    def __copy__(self) -> Any:
        return _real_tee(self.cursor.__copy__())


@table.polyfill(itertools.tee)
def tee(iterable: Any, n: Any = 2, /) -> tuple[Any, ...]:
    n = index(n)
    if n < 0:
        raise ValueError("n cannot be negative" if SINCE_3_15 else "n must be >= 0")
    if not n:
        return ()
    first = iter(iterable)
    if not (_TEE_KEEPS_A_COPYABLE and hasattr(first, "__copy__")):
        first = _real_tee(first)
    return first, *[first.__copy__() for _ in range(n - 1)]


class _Selections(Iterator):
    """The base of `product`, `combinations` and `permutations`: yields tuples of one item from each pool.

    Tuples come in lexicographic order of the items' indices. A subclass overrides `first_open` to say which
    indices may follow those already chosen.
    """

    def __init__(self, pools: list[tuple[Any, ...]], possible: bool) -> None:
        self.pools, self.done = pools, not possible
        self.chosen: list[int] | None = None

    def first_open(self, chosen: list[int], start: int) -> int | None:
        """The lowest index from `start` on in the next pool that may follow the indices `chosen`, or None."""
        return start if start < len(self.pools[len(chosen)]) else None

    def __next__(self) -> tuple[Any, ...]:
        chosen, position = self.chosen, None
        if chosen is None:
            chosen = self.chosen = []
        else:
            while chosen and position is None:
                position = self.first_open(chosen, chosen.pop() + 1)
            if position is None:
                self.done = True
            else:
                chosen.append(position)
        if self.done:
            raise StopIteration
        while len(chosen) < len(self.pools):
            chosen.append(self.first_open(chosen, 0) or 0)
        return tuple([self.pools[place][chosen[place]] for place in range(len(chosen))])


def _non_negative(r: int) -> int:
    if r < 0:
        raise ValueError("r must be non-negative")
    return r


def _size_of_selection(r: Any) -> int:
    size = index(r)
    if SINCE_3_15 and size < 0:
        raise ValueError("r cannot be negative")
    return size


@table.polyfill(itertools.product)
class Product(_Selections):
    def __init__(self, *iterables: Any, repeat: Any = 1) -> None:
        repeat = index(repeat)
        if repeat < 0:
            raise ValueError("repeat argument cannot be negative")
        pools = [tuple(iterable) for iterable in iterables] * repeat if repeat else []
        super().__init__(pools, all(pools))


@table.polyfill(itertools.combinations)
class Combinations(_Selections):
    def __init__(self, iterable: Any, r: Any) -> None:
        r, pool = _size_of_selection(r), tuple(iterable)
        super().__init__([pool] * _non_negative(r), r <= len(pool))

    def first_open(self, chosen: list[int], start: int) -> int | None:
        if chosen and start <= chosen[-1]:
            start = chosen[-1] + 1
        return start if start + len(self.pools) - len(chosen) <= len(self.pools[0]) else None


@table.polyfill(itertools.combinations_with_replacement)
class CombinationsWithReplacement(_Selections):
    def __init__(self, iterable: Any, r: Any) -> None:
        r, pool = _size_of_selection(r), tuple(iterable)
        super().__init__([pool] * _non_negative(r), bool(pool) or not r)

    def first_open(self, chosen: list[int], start: int) -> int | None:
        return super().first_open(chosen, chosen[-1] if chosen and start < chosen[-1] else start)


@table.polyfill(itertools.permutations)
class Permutations(_Selections):
    def __init__(self, iterable: Any, r: Any = None) -> None:
        pool = tuple(iterable)
        if r is None:
            r = len(pool)
        elif not isinstance(r, int):
            raise TypeError("Expected int as r")
        super().__init__([pool] * _non_negative(r), r <= len(pool))

    def first_open(self, chosen: list[int], start: int) -> int | None:
        while start in chosen:
            start += 1
        return super().first_open(chosen, start)
