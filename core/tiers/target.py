"""A backend, and how it is to be used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from .. import _torch
from ..errors import TraceError, Unsupported
from ..ir.graph import Graph
from .inductor import Inductor


@attrs.frozen
class NamedBackend:
    """A backend that was asked for by name, which is how it is pickled."""

    name: str
    compile: Callable[..., Any]


@attrs.frozen(eq=False)
class Target:
    backend: Callable[..., Any]
    name: str
    is_named: bool
    is_checked: bool  # Otherwise it is asked at once, and believed.
    waits: bool
    shares_blocks: bool
    may_fall_back: bool  # If the backend fails, the graph runs eagerly.

    @classmethod
    def of(cls, given: Any, background: bool, share_blocks: bool | None, may_break: bool) -> Target:
        is_named = isinstance(given, NamedBackend)
        backend = given.compile if is_named else given
        name = given.name if is_named else str(getattr(given, "__name__", given))
        has_tiers = bool(getattr(backend, "wants_tiers", False))
        is_checked = has_tiers or (is_named and name == "aot_eager")
        binds = name == "cudagraphs" or (
            type(backend) is Inductor and _torch.binds_to_parameters(backend.config)
        )
        shares = (is_checked if share_blocks is None else share_blocks) and not binds
        waits = binds or not (has_tiers and background)
        return cls(backend, name, is_named, is_checked, waits, shares, is_checked or may_break)

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for targets that may share code. A unit holds its target, and so the backend with this id."""
        return self.backend if self.has_safer_settings else id(self.backend), self.waits, self.may_fall_back

    @property
    def has_safer_settings(self) -> bool:
        return type(self.backend) is Inductor

    @property
    def uses_the_worker(self) -> bool:
        return type(self.backend) is Inductor and not self.waits

    def backend_for(self, graph: Graph, is_safer: bool) -> Callable[..., Any]:
        return self.backend.prepared_for(graph, is_safer) if type(self.backend) is Inductor else self.backend

    def raises(self, error: Exception) -> bool:
        """Whether a backend's error goes to the caller as it is. That of the user's own callable does."""
        if self.is_checked or (self.may_fall_back and isinstance(error, Unsupported)):
            return False
        return isinstance(error, TraceError) or not (
            self.is_named or _torch.controls.setting("suppress_errors")
        )
