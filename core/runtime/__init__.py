"""What a cached call runs. Nothing here knows the tracer."""

from __future__ import annotations
