"""Sets up the process for tracing: signals held, the collector off, and a higher recursion limit.

These settings are process-wide, so a lock lets only one capture run at a time.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from .. import _torch
from . import signals

_HOST_FRAMES_PER_CALL = 16

lock: Any = threading.RLock()


@attrs.frozen
class _Settings:
    recursion_limit: int
    collecting: bool

    def restore(self) -> None:
        sys.setrecursionlimit(self.recursion_limit)
        if self.collecting:
            gc.enable()


_saved: list[_Settings] = []


def real_recursion_limit() -> int:
    return _saved[0].recursion_limit if _saved else sys.getrecursionlimit()


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Ignore the caller's saved-tensor hooks, such as a checkpoint's, which are meant for real tensors."""
    before = _torch.ignore_saved_tensor_hooks(True)
    try:
        yield
    finally:
        _torch.ignore_saved_tensor_hooks(before)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    with lock, signals.held_back(), without_saved_tensor_hooks():
        _saved.append(_Settings(sys.getrecursionlimit(), gc.isenabled()))
        try:
            sys.setrecursionlimit(sys.getrecursionlimit() + _HOST_FRAMES_PER_CALL * real_recursion_limit())
            gc.disable()  # Almost nothing made here is garbage before the end.
            yield
        finally:
            if len(_saved) == 1:
                # Cycles made here, all still young, would keep the program's objects alive past their time.
                gc.collect(0)
            _saved[-1].restore()
            _saved.pop()


def _forget_another_threads_capture() -> None:
    """After a fork, free the lock and settings of a capture whose thread does not exist in the child."""
    if not lock._is_owned():
        lock._at_fork_reinit()
        signals.stop_holding()
        while _saved:
            _saved.pop().restore()


def _renew_thread_pool() -> None:
    """After a fork, renew torch's thread pool at once, if this is a CUDA build with no GPU.

    There, fake tensors make autograd start threads for eight made-up devices. In a child, those would race
    to renew the pool, which can end the process.
    """
    if torch.backends.cuda.is_built() and not torch.cuda.device_count():
        torch.set_num_threads(torch.get_num_threads())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_another_threads_capture)
    os.register_at_fork(after_in_child=_renew_thread_pool)


@contextlib.contextmanager
def with_the_callers_collector() -> Iterator[None]:
    """Restore the program's garbage-collector setting around an import that runs during a capture.

    If the import changes that setting or the recursion limit, the change outlasts the capture.
    """
    raised = sys.getrecursionlimit()
    if _saved[0].collecting:
        gc.enable()
    try:
        yield
    finally:
        now = sys.getrecursionlimit()
        _saved[0] = _Settings(_saved[0].recursion_limit if now == raised else now, gc.isenabled())
        gc.disable()
        sys.setrecursionlimit(max(now, raised))
