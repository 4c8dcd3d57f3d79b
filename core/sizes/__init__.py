"""Symbolic sizes: which are dynamic, their algebra, and fake tensors that have them."""

from __future__ import annotations
