"""Holding the program's locks for the whole of a call: from the check of its guards to its last effect."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

_PATIENCE = 1.0  # In seconds, for a lock that the call may turn out not to need.


def _acquire_all(locks: Sequence[Any], timeout: float, taken: list[Any]) -> None:
    """Acquire all of `locks` and list them in `taken`, or acquire none if a wait exceeds `timeout`.

    The program may never hold these together, so to avoid deadlock none is held while waiting for another.
    """
    awaited = locks[0]
    while awaited.acquire(timeout=timeout):
        taken.append(awaited)
        for lock in locks:
            if lock is not taken[0]:
                if not lock.acquire(blocking=False):
                    awaited = lock
                    break
                taken.append(lock)
        else:
            return
        _release_all(taken)


def _release_all(taken: list[Any]) -> None:
    while taken:
        taken.pop().release()


@contextlib.contextmanager
def holding(locks: Sequence[Any], certain: bool) -> Iterator[set[Any]]:
    """Hold all of `locks` for the `with` block, and yield the set of those held.

    Unless the call is `certain` to need them, give up after a short wait and yield an empty set.
    """
    taken: list[Any] = []
    try:
        if locks:
            _acquire_all(locks, -1 if certain else _PATIENCE, taken)
        yield set(taken)
    finally:
        _release_all(taken)
