"""Tracks which transforms, such as `vmap` or `grad`, enclose the code that is being traced."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Literal

Transform = Literal["vmap", "reverse", "forward", "attention"]

# The transforms whose bodies are being traced. In any of them, a tensor may be one of torch's wrappers.
transforms = contextvars.ContextVar("transforms", default=frozenset[Transform]())


@contextlib.contextmanager
def under(transform: Transform) -> Iterator[None]:
    token = transforms.set(transforms.get() | {transform})
    try:
        yield
    finally:
        transforms.reset(token)
