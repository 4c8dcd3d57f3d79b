"""Python's object protocol, written once over Variables."""

from __future__ import annotations
