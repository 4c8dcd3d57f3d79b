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
    """A filter's pattern. For other threads it runs no Python, so none is switched out while filters move."""

    match: Any = ().__contains__

    def filter(self, record: logging.LogRecord) -> bool:
        return "match" not in vars(self)


@contextlib.contextmanager
def quietly() -> Iterator[list[str]]:
    """Gives a list that fills with the texts of the warnings."""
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
