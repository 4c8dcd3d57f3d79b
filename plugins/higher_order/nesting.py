"""What the tensor operations and the higher-order ops must both know of the transforms around them."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Literal

Transform = Literal["vmap", "reverse", "forward", "attention"]

# Those whose bodies are being traced. In any of them, a tensor may be one of torch's wrappers.
transforms = contextvars.ContextVar("transforms", default=frozenset[Transform]())


@contextlib.contextmanager
def under(transform: Transform) -> Iterator[None]:
    token = transforms.set(transforms.get() | {transform})
    try:
        yield
    finally:
        transforms.reset(token)
