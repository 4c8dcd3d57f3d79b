"""Where pickles without a version look for these classes."""

from ..sizes.dims import Dim, Hint

__all__ = ["Dim", "Hint"]
