"""Backends by name: all that `torch.compile` knows. "eager" never gets here, since it is our own executor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core import _torch
from ..core.plugin_api import hookimpl
from ..core.tiers.inductor import Inductor


@hookimpl
def treetrace_backend(name: str) -> Callable[..., Any] | None:
    if name == "inductor":
        return Inductor()
    return (
        _torch.backend_registry.lookup_backend(name)
        if name in _torch.backend_registry.list_backends(exclude_tags=())
        else None
    )
