"""What a capture is asked for."""

from __future__ import annotations

import attrs

from .ir.graph import Node
from .ir.metadata import TensorMeta
from .registry import PluginSet
from .sizes.policy import ShapePolicy


@attrs.frozen
class Options:
    """All that decides what a call is captured as, besides the call itself."""

    plugins: PluginSet
    policy: ShapePolicy
    eager: bool = True  # Our own executor runs the graph. Only `lower/` and outside plugins may ask.
    standalone: bool = False  # No guard function runs before the graph, so none computes numbers for it.
    exporting: bool = False
    by_cases: bool = False  # Every instruction can be undone from the start, and not only after a join.
    failures: tuple[tuple[Node, Exception], ...] = ()  # Pretend that these nodes of earlier traces raise.
    before_failure: dict[int, TensorMeta] = attrs.Factory(dict)  # What inputs were before that run, by id.
