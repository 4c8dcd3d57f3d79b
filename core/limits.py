"""Bounds on one capture, so that an endless program is refused instead of hanging."""

from __future__ import annotations

import attrs


@attrs.define
class Limits:
    """Set an attribute of `treetrace.limits` to change it for later captures."""

    instructions: int = 10_000_000
    nodes: int = 200_000
    distinct_operations: int = 20_000  # Each takes up to a millisecond to infer.
    items: int = (
        5_000_000  # In one container. A string may have ten times as many characters, an int as many bits.
    )
    depth: int = 4_000  # Of calls. `sys.getrecursionlimit()` applies too.
    branches: int = 10_000  # Branches and loops on run-time values.


limits = Limits()
