"""Garbage-collector helpers: dropping caches before each full collection, and pausing collection."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

_OLDEST_GENERATION = 2


def before_full_collections(release: Callable[[], None]) -> None:
    def callback(phase: str, info: dict[str, Any]) -> None:
        if phase == "start" and info["generation"] == _OLDEST_GENERATION:
            release()

    gc.callbacks.append(callback)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Pause the garbage collector, for imports that would set off a full collection of a large process."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
