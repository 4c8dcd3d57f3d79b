"""Where pickles without a version look for these classes."""

from __future__ import annotations

from ..sizes.dims import Dim, Hint

__all__ = ["Dim", "Hint"]
