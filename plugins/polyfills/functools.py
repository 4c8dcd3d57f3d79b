"""Polyfills of the C functions in `functools`, `bisect`, `heapq` and `collections` that call Python code.

The standard library's own Python versions of the heap functions are not used: when a comparison
raises they lose an item, which the C ones do not.
"""

from __future__ import annotations

import bisect
import collections
import functools
import heapq
import operator
from operator import index
from typing import Any

from ...core.errors import refuse
from ...core.model_tables import ModelTable
from ._common import MISSING, SINCE_3_14, SINCE_3_15, type_name

table = ModelTable()

_size, _get, _set = list.__len__, list.__getitem__, list.__setitem__


@table.polyfill(functools.reduce)
def reduce(function: Any, iterable: Any, total: Any = MISSING, /, **options: Any) -> Any:
    if options:
        if not SINCE_3_14 or total is not MISSING or list(options) != ["initial"]:
            refuse("`reduce` is given a keyword that it does not take.")
        total = options["initial"]
    try:
        source = iter(iterable)
    except TypeError:
        raise TypeError("reduce() arg 2 must support iteration") from None
    while (item := next(source, MISSING)) is not MISSING:
        total = item if total is MISSING else function(total, item)
    if total is MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def _key_comparison(compare: Any) -> Any:
    def comparison(self: KeyWrapper, other: Any, /) -> Any:
        if type(other) is not KeyWrapper:
            raise TypeError("other argument must be K instance")
        if self.obj is MISSING or other.obj is MISSING:
            raise AttributeError("object")
        return compare(self.function(self.obj, other.obj), 0)

    return comparison


class KeyWrapper:
    """Both the key function that `cmp_to_key` returns and the keys that it makes."""

    def __init__(self, function: Any, obj: Any) -> None:
        self.function = function
        self.obj = obj

    def __call__(self, obj: Any) -> KeyWrapper:
        return KeyWrapper(self.function, obj)

    __eq__ = _key_comparison(operator.eq)
    __ne__ = _key_comparison(operator.ne)
    __lt__ = _key_comparison(operator.lt)
    __le__ = _key_comparison(operator.le)
    __gt__ = _key_comparison(operator.gt)
    __ge__ = _key_comparison(operator.ge)


@table.polyfill(functools.cmp_to_key)
def cmp_to_key(mycmp: Any) -> KeyWrapper:
    return KeyWrapper(mycmp, MISSING)


@table.polyfill(vars(collections)["_count_elements"])
def count_elements(counts: Any, iterable: Any, /) -> None:
    get = counts.get
    for item in iterable:
        counts[item] = get(item, 0) + 1


def _add_bisection(side: str) -> None:
    after_ties = side == "right"

    @table.polyfill(getattr(bisect, f"bisect_{side}"))
    def locate(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> int:
        low, high = index(lo), -1 if hi is None else index(hi)
        if low < 0:
            raise ValueError("lo cannot be negative" if SINCE_3_15 else "lo must be non-negative")
        if high == -1:
            high = len(a)
        while low < high:
            if isinstance(a, dict):
                refuse("A dict is searched with `bisect`.")
            middle = (low + high) // 2
            probe = a[middle] if key is None else key(a[middle])
            if not x < probe if after_ties else probe < x:
                low = middle + 1
            else:
                high = middle
        return low

    @table.polyfill(getattr(bisect, f"insort_{side}"))
    def insert(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> None:
        if SINCE_3_15 and (lo := index(lo)) < 0:
            raise ValueError("lo cannot be negative")
        position = locate(a, x if key is None else key(x), lo, hi, key=key)
        a.insert(position, x)


_add_bisection("left")
_add_bisection("right")


def _require_list(heap: Any, argument: str) -> None:
    if not issubclass(type(heap), list):
        raise TypeError(f"{argument} must be list, not {'None' if heap is None else type_name(heap)}")


def _outranks(heap: list[Any], first: int, second: int, largest: bool) -> bool:
    size = _size(heap)
    if largest:
        first, second = second, first
    answer = bool(_get(heap, first) < _get(heap, second))
    if _size(heap) != size:
        raise RuntimeError("list changed size during iteration")
    return answer


def _swap(heap: list[Any], first: int, second: int) -> None:
    item = _get(heap, first)
    _set(heap, first, _get(heap, second))
    _set(heap, second, item)


def _rise(heap: list[Any], position: int, top: int, largest: bool) -> None:
    while position > top and _outranks(heap, position, parent := (position - 1) // 2, largest):
        _swap(heap, position, parent)
        position = parent


def _sink(heap: list[Any], top: int, largest: bool) -> None:
    # All the way down and then back up, for the same comparisons and the same layout as in C.
    position, size = top, _size(heap)
    while (child := 2 * position + 1) < size:
        if child + 1 < size and not _outranks(heap, child, child + 1, largest):
            child += 1
        _swap(heap, position, child)
        position = child
    _rise(heap, position, top, largest)


def _replace_top(heap: list[Any], item: Any, largest: bool) -> Any:
    if not _size(heap):
        raise IndexError("index out of range")
    top = _get(heap, 0)
    _set(heap, 0, item)
    _sink(heap, 0, largest)
    return top


def _add_heap(naming: str, largest: bool) -> None:
    heapify_name, pop_name, replace_name = map(naming.format, ("heapify", "heappop", "heapreplace"))

    @table.polyfill(getattr(heapq, heapify_name))
    def heapify(heap: Any, /) -> None:
        _require_list(heap, f"{heapify_name}() argument")
        for position in range(_size(heap) // 2 - 1, -1, -1):
            _sink(heap, position, largest)

    @table.polyfill(getattr(heapq, pop_name))
    def pop(heap: Any, /) -> Any:
        _require_list(heap, f"{pop_name}() argument")
        if not _size(heap):
            raise IndexError("index out of range")
        last = list.pop(heap)
        return _replace_top(heap, last, largest) if _size(heap) else last

    @table.polyfill(getattr(heapq, replace_name))
    def replace(heap: Any, item: Any, /) -> Any:
        _require_list(heap, f"{replace_name}() argument 1")
        return _replace_top(heap, item, largest)

    push_name, push_pop_name = map(naming.format, ("heappush", "heappushpop"))

    def push(heap: Any, item: Any, /) -> None:
        _require_list(heap, f"{push_name}() argument 1")
        list.append(heap, item)
        _rise(heap, _size(heap) - 1, 0, largest)

    def push_pop(heap: Any, item: Any, /) -> Any:
        _require_list(heap, f"{push_pop_name}() argument 1")
        if _size(heap) and (item < _get(heap, 0) if largest else _get(heap, 0) < item):
            return _replace_top(heap, item, largest)
        return item

    if hasattr(heapq, push_name):
        table.polyfill(getattr(heapq, push_name))(push)
        table.polyfill(getattr(heapq, push_pop_name))(push_pop)


_add_heap("{}", largest=False)
_add_heap("{}_max" if SINCE_3_14 else "_{}_max", largest=True)  # What nsmallest and merge use.
