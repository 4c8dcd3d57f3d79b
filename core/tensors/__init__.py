"""Tensor operations: their operands, and what they give."""

from __future__ import annotations
