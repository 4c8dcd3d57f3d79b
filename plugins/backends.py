"""Backends by name: all that `torch.compile` knows. "eager" never gets here, since it is our own executor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.hookspecs import hookimpl


@hookimpl
def treetrace_backend(name: str) -> Callable[..., Any] | None:
    from torch._dynamo.backends import registry

    return registry.lookup_backend(name) if name in registry.list_backends(exclude_tags=()) else None
