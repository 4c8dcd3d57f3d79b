"""Which releases of torch treetrace has been tested with, and what it says about the others."""

from __future__ import annotations

import warnings

import torch

OLDEST, NEWEST = (2, 10), (2, 16)
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
_TESTED = "treetrace is tested with torch {}.{} to {}.{}".format(*OLDEST, *NEWEST)


def warn_if_untested() -> None:
    if not OLDEST <= RELEASE <= NEWEST:
        warnings.warn(f"{_TESTED}, but this is {torch.__version__}.", RuntimeWarning, stacklevel=2)


def gone(name: str) -> ImportError:
    return ImportError(f"treetrace needs `{name}`, which torch {torch.__version__} lacks. {_TESTED}.")
