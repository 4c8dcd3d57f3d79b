"""Turning a finished trace into what the executor or a compiler runs: a graph, and code for its effects."""

from __future__ import annotations
