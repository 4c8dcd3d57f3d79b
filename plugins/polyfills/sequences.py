"""Polyfills of the methods of list, tuple and deque that compare, print or iterate over other objects."""

from __future__ import annotations

import operator
import sys
from collections import deque
from operator import index
from typing import Any

from ...core.errors import refuse
from ...core.model_tables import ModelTable
from ._common import (
    SINCE_3_12,
    SINCE_3_13,
    SINCE_3_14,
    SINCE_3_15,
    guarded_repr,
    has_special,
    is_same,
    is_written_during,
    join_reprs,
    read_field,
    type_name,
)

table = ModelTable()

_COMPARISONS = "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"


def _bound(value: Any, length: int) -> int:
    if type(value) is not int and not has_special(value, "__index__"):
        raise TypeError("slice indices must be integers or have an __index__ method")
    position = index(value)
    return position if position >= 0 else max(position + length, 0)


def _add_searches(base: Any) -> None:
    walk = base.__iter__

    @table.polyfill(base.__contains__)
    def contains(self: Any, value: Any, /) -> bool:
        for item in walk(self):
            if is_same(item, value):
                return True
        return False

    @table.polyfill(base.count)
    def count(self: Any, value: Any, /) -> int:
        total = 0
        for item in walk(self):
            if is_same(item, value):
                total += 1
        return total

    @table.polyfill(base.index)
    def find(self: Any, value: Any, start: Any = 0, stop: Any = sys.maxsize, /) -> int:
        length = base.__len__(self)
        start, stop = _bound(start, length), _bound(stop, length)
        position = 0
        for item in walk(self):
            if position >= stop:
                break
            if position >= start and is_same(item, value):
                return position
            position += 1
        if base is tuple or SINCE_3_14:
            raise ValueError(f"{base.__name__}.index(x): x not in {base.__name__}")
        raise ValueError(f"{value!r} is not in {base.__name__}")


def _add_comparison(base: Any, name: str) -> None:
    compare, size, get = getattr(operator, name), base.__len__, base.__getitem__
    is_equality = name in ("__eq__", "__ne__")
    when_unequal = name == "__ne__"
    # A tuple compares its items even when the lengths already settle the question.
    lengths_first = is_equality and base is list

    @table.polyfill(getattr(base, name))
    def comparison(self: Any, other: Any, /) -> Any:
        if not issubclass(type(other), base):
            return NotImplemented
        if lengths_first and size(self) != size(other):
            return when_unequal
        position = 0
        for left in base.__iter__(self):
            if position >= size(other):
                break
            right = get(other, position)
            if not is_same(left, right):
                if position >= size(self) or position >= size(other):  # The comparison has shortened one.
                    break
                return when_unequal if is_equality else compare(get(self, position), get(other, position))
            position += 1
        return compare(size(self), size(other))


def _add_deque_comparison(name: str) -> None:
    # Unlike a list, a deque goes through a subclass's __iter__ and always answers with a bool.
    compare = getattr(operator, name)
    is_equality = name in ("__eq__", "__ne__")

    @table.polyfill(getattr(deque, name))
    def comparison(self: Any, other: Any, /) -> Any:
        if not issubclass(type(other), deque):
            return NotImplemented
        if is_equality and (self is other or deque.__len__(self) != deque.__len__(other)):
            return compare(deque.__len__(self), deque.__len__(other))
        lefts, rights, end = iter(self), iter(other), object()
        while True:
            left, right = next(lefts, end), next(rights, end)
            if left is end or right is end:
                return compare(left is not end, right is not end)
            if not is_same(left, right):
                return bool(compare(left, right))


for _base in list, tuple, deque:
    _add_searches(_base)
for _name in _COMPARISONS:
    _add_comparison(list, _name)
    _add_comparison(tuple, _name)
    _add_deque_comparison(_name)


@table.polyfill(list.__repr__)
def list_repr(self: list[Any], /) -> str:
    return guarded_repr(self, "[...]", lambda: f"[{join_reprs(list.__iter__(self))}]")


@table.polyfill(tuple.__repr__)
def tuple_repr(self: tuple[Any, ...], /) -> str:
    comma = "," if tuple.__len__(self) == 1 else ""
    return guarded_repr(self, "(...)", lambda: f"({join_reprs(tuple.__iter__(self))}{comma})")


@table.polyfill(vars(tuple)["__getnewargs__"])
def tuple_getnewargs(self: tuple[Any, ...], /) -> tuple[Any, ...]:
    return (tuple.__getitem__(self, slice(None)),)


@table.polyfill(list.remove)
def list_remove(self: list[Any], value: Any, /) -> None:
    position = 0
    for item in list.__iter__(self):
        if is_same(item, value):
            # A slice, because the comparison may have shortened the list.
            return list.__delitem__(self, slice(position, position + 1))
        position += 1
    raise ValueError("list.remove(x): x not in list")


@table.polyfill(list.sort)
def list_sort(self: list[Any], /, *, key: Any = None, reverse: Any = False) -> None:
    reverse = bool(reverse) if SINCE_3_12 else index(reverse)
    items = list.copy(self)
    list.clear(self)  # As in CPython, a key function or a comparison sees an empty list meanwhile.

    def sort() -> None:
        rows = [(item if key is None else key(item), item) for item in items]
        if reverse:
            rows.reverse()
        try:
            _Sorter(rows).sort()
        finally:
            items[:] = [row[1] for row in (rows[::-1] if reverse else rows)]

    try:
        is_written = is_written_during(self, sort)
        if list.__len__(self):
            raise ValueError("list modified during sort")
        if is_written:
            refuse("A list is changed while it is sorted, which CPython may or may not notice.")
    finally:
        list.__setitem__(self, slice(None), items)


class _Sorter:
    """Sorts (key, item) rows with the very comparisons that CPython's powersort makes.

    Any stable sort would do for a total order. With NaNs or sets among the keys, the result
    depends on which pairs are compared.
    """

    LONG_STREAK = 7

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows
        self.patience = self.LONG_STREAK  # Wins in a row by one run before a merge starts to gallop.

    def sort(self) -> None:
        length = len(self.rows)
        shift = 0
        while length >> shift >= 64:
            shift += 1
        shortest_run, carried = -(-length >> shift), 0
        edges = [0]  # Of the runs that are sorted but not merged.
        depths: list[int] = []  # Of each inner edge, in a balanced tree of merges.
        while edges[-1] < length:
            start = edges[-1]
            if SINCE_3_15:  # It is rounded up or down in turn, so that the runs add up to the length.
                shortest_run, carried = divmod(carried + length, 1 << shift)
            stop = self.make_run(start, min(start + shortest_run, length))
            if start:
                left, right, depth = edges[-2] + start, start + stop, 0
                while (left << depth) // length == (right << depth) // length:
                    depth += 1
                while depths and depths[-1] > depth:
                    depths.pop()
                    self.merge_at(edges, -2)
                depths.append(depth)
            edges.append(stop)
        while len(edges) > 2:
            earlier = len(edges) > 3 and edges[-3] - edges[-4] < edges[-1] - edges[-2]
            self.merge_at(edges, -3 if earlier else -2)

    def make_run(self, start: int, at_least: int) -> int:
        """Make a sorted run from `start`, and return its end.

        Takes the rows that are already in order, and extends them up to `at_least` by binary insertion.
        """
        rows, stop, length = self.rows, start + 1, len(self.rows)
        if SINCE_3_13:
            stop = self.find_run(start)
        elif stop < length:
            falling = bool(rows[stop][0] < rows[start][0])
            stop += 1
            while stop < length and bool(rows[stop][0] < rows[stop - 1][0]) is falling:
                stop += 1
            if falling:
                rows[start:stop] = rows[start:stop][::-1]
        while stop < at_least:
            key, low, high = rows[stop][0], start, stop
            while low < high:
                middle = (low + high) // 2
                if key < rows[middle][0]:
                    high = middle
                else:
                    low = middle + 1
            rows.insert(low, rows.pop(stop))
            stop += 1
        return stop

    def find_run(self, start: int) -> int:
        """Find the ordered run at `start` as Python 3.13 and later do, make it ascending, and return its end.

        A descending run may hold ties, and may continue as an ascending one once it is reversed.
        """
        rows = self.rows
        stop = self.rise(start + 1)
        if stop == len(rows) or (stop > start + 1 and rows[start][0] < rows[stop - 1][0]):
            return stop
        self.turn(start, stop)
        ties, stop = stop, stop + 1  # Ties are turned twice, which keeps their order.
        while stop < len(rows):
            if rows[stop][0] < rows[stop - 1][0]:
                self.turn(ties, stop)
                ties = stop
            elif rows[stop - 1][0] < rows[stop][0]:
                break
            stop += 1
        self.turn(ties, stop)
        self.turn(start, stop)
        return self.rise(stop)

    def rise(self, stop: int) -> int:
        rows = self.rows
        while stop < len(rows) and not rows[stop][0] < rows[stop - 1][0]:
            stop += 1
        return stop

    def turn(self, start: int, stop: int) -> None:
        if stop > start + 1:
            self.rows[start:stop] = self.rows[start:stop][::-1]

    def merge_at(self, edges: list[int], at: int) -> None:
        """Merge the two runs that meet at `edges[at]`."""
        rows, start, stop = self.rows, edges[at - 1], edges[at + 1]
        middle = edges.pop(at)
        start += _gallop(rows[middle][0], rows[start:middle], True, after_ties=True)
        if start == middle:
            return
        stop = middle + _gallop(rows[middle - 1][0], rows[middle:stop], False, after_ties=False)
        if stop == middle:
            return
        first, second = rows[start:middle], rows[middle:stop]
        forward = len(first) <= len(second)
        merged: list[Any] = []
        try:
            self.interleave(first, second, merged, forward)
            first, second = second, first
        finally:
            rows[start:stop] = merged + first + second if forward else first + second + merged[::-1]

    def interleave(self, first: list[Any], second: list[Any], merged: list[Any], forward: bool) -> None:
        """Merge two sorted runs by moving their rows to `merged`, from the front if `forward`, else the back.

        Stops once all that is left of `second` sorts before all that is left of `first`.
        """
        end, short, long = (0, first, second) if forward else (-1, second, first)

        def move(run: list[Any], count: int) -> bool:
            for _ in range(count):
                merged.append(run.pop(end))
            return not long or len(short) <= 1

        if move(long, 1):
            return
        while True:
            streak, leader = 0, None
            while streak < self.patience:
                run = long if second[end][0] < first[end][0] else short
                streak, leader = streak + 1 if run is leader else 1, run
                if move(run, 1):
                    return
            self.patience += 1
            streak = self.LONG_STREAK
            while streak >= self.LONG_STREAK:
                self.patience, streak = max(self.patience - 1, 1), 0
                for run, rival in (first, second), (second, first):
                    place = _gallop(rival[end][0], run, forward, after_ties=run is first)
                    count = place if forward else len(run) - place
                    streak = max(streak, count)
                    if move(run, count) or move(rival, 1):
                        return
            self.patience += 1


def _gallop(key: Any, run: list[Any], forward: bool, *, after_ties: bool) -> int:
    """Find where `key` belongs in the sorted `run`, by doubling steps from one end and then bisection."""

    def is_past(position: int) -> bool:
        return not key < run[position][0] if after_ties else bool(run[position][0] < key)

    passed, reach, length = 0, 0, len(run)
    while reach < length and is_past(reach if forward else length - 1 - reach) is forward:
        passed, reach = reach + 1, 2 * reach + 1
    reach = min(reach, length)
    low, high = (passed, reach) if forward else (length - reach, length - passed)
    while low < high:
        middle = (low + high) // 2
        if is_past(middle):
            low = middle + 1
        else:
            high = middle
    return low


@table.polyfill(deque.__repr__)
def deque_repr(self: deque[Any], /) -> str:
    maxlen = read_field(deque, self, "maxlen")
    limit = "" if maxlen is None else f", maxlen={maxlen}"
    return guarded_repr(self, "[...]", lambda: f"{type_name(self)}({list(self)!r}{limit})")


@table.polyfill(deque.remove)
def deque_remove(self: deque[Any], value: Any, /) -> None:
    items = deque.__iter__(self)
    item = next(items, None)
    for position in range(deque.__len__(self)):
        found = item is value or bool(item == value)
        try:
            item = next(items, None)
        except RuntimeError:
            raise IndexError("deque mutated during iteration") from None
        if found:
            return deque.__delitem__(self, position)
    raise ValueError("deque.remove(x): x not in deque" if SINCE_3_14 else f"{value!r} is not in deque")


@table.polyfill(deque.extend)
def deque_extend(self: deque[Any], iterable: Any, /) -> None:
    for item in list(self) if iterable is self else iterable:
        deque.append(self, item)


@table.polyfill(deque.extendleft)
def deque_extendleft(self: deque[Any], iterable: Any, /) -> None:
    for item in list(self) if iterable is self else iterable:
        deque.appendleft(self, item)


@table.polyfill(deque.rotate)
def deque_rotate(self: deque[Any], steps: Any = 1, /) -> None:
    steps, length = index(steps), deque.__len__(self)
    if length > 1:
        steps = (steps + length // 2) % length - length // 2  # The shorter way round.
        for _ in range(steps):
            deque.appendleft(self, deque.pop(self))
        for _ in range(-steps):
            deque.append(self, deque.popleft(self))


@table.polyfill(deque.copy, deque.__copy__)
def deque_copy(self: deque[Any], /) -> deque[Any]:
    maxlen = read_field(deque, self, "maxlen")
    copy = type(self)(self) if maxlen is None else type(self)(self, maxlen)
    if not isinstance(copy, deque):
        raise TypeError(f"{type_name(self)}() must return a deque, not {type_name(copy)}")
    return copy


@table.polyfill(deque.__iadd__)
def deque_iadd(self: deque[Any], other: Any, /) -> deque[Any]:
    deque_extend(self, other)
    return self


@table.polyfill(deque.__add__)
def deque_add(self: deque[Any], other: Any, /) -> deque[Any]:
    if not issubclass(type(other), deque):
        raise TypeError(f'can only concatenate deque (not "{type_name(other)}") to deque')
    return deque_iadd(deque_copy(self), other)


@table.polyfill(deque.__imul__)
def deque_imul(self: deque[Any], times: Any, /) -> deque[Any]:
    times, maxlen = index(times), read_field(deque, self, "maxlen")
    if times <= 0:
        deque.clear(self)
    elif times > 1 and deque.__len__(self):
        # C reads a lone item directly, without a subclass's __iter__.
        items = list(self) if deque.__len__(self) > 1 else [deque.__getitem__(self, 0)]
        if maxlen is not None:
            times = min(times, maxlen // deque.__len__(self) + 1)  # More would only evict equal items.
        deque_extend(self, items * (times - 1))
    return self


@table.polyfill(deque.__mul__, vars(deque)["__rmul__"])
def deque_mul(self: deque[Any], times: Any, /) -> deque[Any]:
    times = index(times)
    return deque_imul(deque_copy(self), times)


@table.polyfill(deque.__reduce__)
def deque_reduce(self: deque[Any], /) -> tuple[Any, ...]:
    maxlen = read_field(deque, self, "maxlen")
    return type(self), () if maxlen is None else ((), maxlen), self.__getstate__(), iter(self)
