"""Decoding and running CPython bytecode. Handlers move values; `protocol` gives them meaning."""

from __future__ import annotations
