"""Bounds on one capture, so that an endless program is refused instead of hanging."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import attrs


@attrs.define
class Limits:
    """The bounds on one capture. Set an attribute of `treetrace.limits` to change it for later captures."""

    instructions: int = 10_000_000
    nodes: int = 200_000
    distinct_operations: int = 20_000  # Each takes up to a millisecond to infer.
    items: int = (
        5_000_000  # In one container. A string may have ten times as many characters, an int as many bits.
    )
    seconds: float = 45  # Of this thread's processor time, without imports and the kernels that are tried.
    depth: int = 4_000  # Of calls. `sys.getrecursionlimit()` applies too.
    branches: int = 10_000  # Branches and loops on run-time values.


limits = Limits()


@attrs.define
class Budget:
    """Measures one trace's CPU time against `limits.seconds`, to end slow work that the counts miss."""

    _began: float = attrs.Factory(time.thread_time)
    _next_look: float = 0.0

    def is_spent(self) -> bool:
        now = time.monotonic()  # Far quicker to read.
        if now < self._next_look:
            return False
        self._next_look = now + 0.05
        return time.thread_time() - self._began > limits.seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = time.thread_time()
        try:
            yield
        finally:
            self._began += time.thread_time() - began
