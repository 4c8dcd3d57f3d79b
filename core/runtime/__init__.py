"""What a cached call runs: the guard check and the graph's executor. Nothing here depends on the tracer."""

from __future__ import annotations
