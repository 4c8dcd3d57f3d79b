"""Subgraphs, and control flow that depends on values known only at run time."""

from __future__ import annotations
