"""Symbolic sizes: which sizes are dynamic, their algebra, and fake tensors with such sizes."""

from __future__ import annotations
