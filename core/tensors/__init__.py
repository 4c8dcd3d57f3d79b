"""Tracing tensor operations: lowering their operands, and inferring their results."""

from __future__ import annotations
