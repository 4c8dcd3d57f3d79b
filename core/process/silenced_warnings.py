"""Silencing this thread's warnings, and nobody else's.

`warnings.catch_warnings` would do so for all threads, and make Python forget what it has shown already.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator
from typing import Any

_FAKE_TENSORS = logging.getLogger("torch._subclasses.fake_tensor")


class _InThisThread(threading.local):
    """A pattern for a warnings filter, and a logging filter, that silence only the thread which set `match`.

    In other threads `match` runs no Python, so none is switched out while the list of filters changes.
    """

    match: Any = ().__contains__

    def filter(self, record: logging.LogRecord) -> bool:
        return "match" not in vars(self)


@contextlib.contextmanager
def quietly() -> Iterator[list[str]]:
    """Silence this thread's warnings and fake-tensor logs. Yields a list that collects the warning texts."""
    texts: list[str] = []

    def match(text: str) -> bool:
        texts.append(text)
        return True

    pattern = _InThisThread()
    pattern.match = match
    filters: Any = warnings.filters
    entry = "ignore", pattern, Warning, None, 0
    filters.insert(0, entry)
    _FAKE_TENSORS.addFilter(pattern)
    try:
        yield texts
    finally:
        del pattern.match  # Another thread may have copied the filters meanwhile.
        _FAKE_TENSORS.removeFilter(pattern)
        with contextlib.suppress(ValueError):
            filters.remove(entry)
