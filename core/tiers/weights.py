"""Code that has weights built in, and the tests that those are as they were.

A tensor's version misses writes through `.data`, NumPy and the storage. So memory that torch has allocated is
marked copy-on-write, which costs no copy, and which torch undoes when anything asks for a writable pointer.
A private mapping of a file, as safetensors makes, cannot be marked. There Linux says which pages are written.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import operator
import os
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import attrs
import torch

from .. import _torch
from ..process import isolation
from .checking import copy_of

_MOST_COPIES = 2  # Of one weight, in all the code of the process.
_MOST_PATIENCE = 4096
_CALLS_TO_PAY = 16  # For preparing weights.
_PRESENT, _SWAPPED, _OF_A_FILE = 0x80, 0x40, 0x20  # In the last byte of a page's entry.
_CLEAN = bytes(x for x in range(256) if x & _OF_A_FILE or not x & (_PRESENT | _SWAPPED))

Test: TypeAlias = Callable[[torch.Tensor], bool]


@attrs.frozen
class NeedsWeights:
    """What a candidate's backend gives if its code is to have weights built in.

    places: which of the graph's inputs those are. Each has `meta["is_weight"]` on its placeholder.
    prepare: it takes copies of those, and gives a callable that takes the other inputs.
        It is called for each set of weights, and again after they have changed.
    """

    places: Sequence[int]
    prepare: Callable[..., Callable[..., Any]]


class Unprepared(Exception):
    """There is no code for these weights now. Nothing has been run."""


@attrs.define(eq=False)
class _Prepared:
    code: Callable[..., Any] | None = None
    tests: list[Test] = attrs.Factory(list)
    calls: int = 0  # Since it was prepared or dropped.
    patience: int = 0

    def drop(self) -> None:
        if self.code is not None:
            self.code, self.calls = None, 0 if self.calls >= _CALLS_TO_PAY else self.fail()

    def fail(self) -> int:
        self.patience = min(_MOST_PATIENCE, 2 * self.patience + 4)
        return -self.patience


_users: dict[int, weakref.WeakSet[_Prepared]] = {}  # By the id of a storage.


class Store:
    """Called as compiled code is. Alike pieces share it, each with its own weights."""

    def __init__(self, needs: NeedsWeights, count: int, trusts_versions: bool) -> None:
        self.needs, self.trusts_versions = needs, trusts_versions
        self.weights_among = picker(list(needs.places))
        self._others_among = picker([place for place in range(count) if place not in needs.places])
        self._prepared: dict[Hashable, _Prepared] = {}

    def __call__(self, *operands: Any) -> Any:
        return self.code_for(self.weights_among(operands))(*self._others_among(operands))

    def bound_to(self, operands: Sequence[Any]) -> Callable[..., Any]:
        """For a check, whose other runs ask for writable pointers and write nothing."""
        code = self._prepare(self.weights_among(operands))
        return lambda *given: code(*self._others_among(given))

    def code_for(self, weights: Sequence[torch.Tensor]) -> Callable[..., Any]:
        key = *map(id, map(_storage_of, weights)), *map(_offset_of, weights)
        if (prepared := self._prepared.get(key)) is None:
            prepared = self._prepared[key] = _Prepared()
            for weight in weights:
                weakref.finalize(_storage_of(weight), _forget, weakref.ref(self), key).atexit = False
        if (code := prepared.code) is not None and not all(map(operator.call, prepared.tests, weights)):
            prepared.drop()
            code = None
        prepared.calls += 1
        if code is None and prepared.calls > 0 and isolation.lock.acquire(blocking=False):
            try:
                prepared.calls = 0 if self._renew(prepared, weights) else prepared.fail()
                code = prepared.code
            finally:
                isolation.lock.release()
        if code is None:
            raise Unprepared
        return code

    def _renew(self, prepared: _Prepared, weights: Sequence[torch.Tensor]) -> bool:
        """The tests begin first, so that they also show a write while the weights are read."""
        tests = [_watch(weight, prepared, self.trusts_versions) for weight in weights]
        with contextlib.suppress(Exception):
            if None not in tests:
                prepared.tests = tests  # type: ignore[assignment]
                prepared.code = self._prepare(weights)
        return prepared.code is not None

    def _prepare(self, weights: Sequence[torch.Tensor]) -> Callable[..., Any]:
        """On copies, so that the code can neither keep the weights alive nor undo their marks."""
        with torch.no_grad(), _torch.DisableAutocast():
            return self.needs.prepare(*map(copy_of, weights))

    def seconds_to_test(self, weights: Sequence[torch.Tensor]) -> float:
        """The marks cost next to nothing."""
        found = [(_FilePages.of(_storage_of(weight)), weight) for weight in weights]
        began = time.perf_counter()
        for pages, weight in found:
            if pages is not None:
                pages.are_clean(weight)
        return time.perf_counter() - began

    @property
    def is_serving(self) -> bool:
        return any(prepared.code is not None for prepared in list(self._prepared.values()))

    def clear(self) -> None:
        self._prepared = {}


def picker(places: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda items: [items[x] for x in places]


_storage_of, _offset_of = torch.Tensor.untyped_storage, torch.Tensor.storage_offset


def _forget(store: weakref.ref[Store], key: Hashable) -> None:
    if (alive := store()) is not None:
        alive._prepared.pop(key, None)


def _watch(weight: torch.Tensor, user: _Prepared, trusts_versions: bool) -> Test | None:
    """A test that the weight is from now on unchanged, if there is a sound one."""
    storage = _storage_of(weight)
    if (users := _users.get(id(storage))) is None:
        users = _users[id(storage)] = weakref.WeakSet()
        weakref.finalize(storage, _users.pop, id(storage), None).atexit = False
    users.add(user)
    test = _test_of(weight, users, trusts_versions)
    return test if sum(other.code is not None for other in users) < _MOST_COPIES else None


def _test_of(weight: torch.Tensor, users: Iterable[_Prepared], trusts_versions: bool) -> Test | None:
    storage = _storage_of(weight)
    is_marked: Test = _torch.is_copy_on_write
    if is_marked(weight) and any(other.code is not None for other in users):
        return is_marked
    # What has lent its memory to NumPy cannot be resized. To DLPack, it has another owner.
    if storage.resizable() and _torch.is_sole_owner(weight) and _torch.mark_copy_on_write(weight):
        for other in users:  # The new mark would hide a write from them.
            other.drop()
        return is_marked
    if (pages := _FilePages.of(storage)) is not None:
        return pages.are_clean
    if trusts_versions:
        version = _torch.version_of(weight)
        return lambda tensor: _torch.version_of(tensor) == version
    return None


@attrs.frozen
class _FilePages:
    """A write gives the process its own copy of a page. Until then the page follows the file."""

    address: int
    first: int
    count: int
    path: str
    stamp: Hashable

    @classmethod
    def of(cls, storage: torch.UntypedStorage) -> _FilePages | None:
        with contextlib.suppress(OSError):
            return None if storage.resizable() or not storage.nbytes() else cls._found(storage)
        return None

    @classmethod
    def _found(cls, storage: torch.UntypedStorage) -> _FilePages | None:
        start, stop = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        with open("/proc/self/maps", errors="surrogateescape") as lines:
            for line in lines:
                span, access, _, _, inode, *name = line.rstrip("\n").split(maxsplit=5)
                low, high = (int(end, 16) for end in span.split("-"))
                if low <= start < stop <= high:
                    break
            else:
                return None
        if not (access.endswith("p") and name and os.stat(name[0]).st_ino == int(inode)):
            return None
        first = start // mmap.PAGESIZE
        pages = cls(start, first, (stop - 1) // mmap.PAGESIZE + 1 - first, name[0], _stamp_of(name[0]))
        # A sandbox may report nothing. A true report shows the page that has just been read.
        is_reported = storage[0] >= 0 and pages._flags()[0] & _OF_A_FILE
        return pages if is_reported and not pages._flags().translate(None, _CLEAN) else None

    def _flags(self) -> bytes:
        return os.pread(_page_map(os.getpid()), 8 * self.count, 8 * self.first)[7::8]

    def are_clean(self, weight: torch.Tensor) -> bool:
        try:
            return (
                _storage_of(weight).data_ptr() == self.address
                and not self._flags().translate(None, _CLEAN)
                and _stamp_of(self.path) == self.stamp
            )
        except OSError:
            return False


def _stamp_of(path: str) -> Hashable:
    found = os.stat(path)
    return found.st_ino, found.st_size, found.st_ctime_ns


@functools.cache
def _page_map(process: int) -> int:
    return os.open("/proc/self/pagemap", os.O_RDONLY)
