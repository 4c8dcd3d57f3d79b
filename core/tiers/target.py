"""`Target`: a backend, with whether its code is checked, built in the background and shared by blocks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from .. import _torch
from ..errors import TraceError, Unsupported
from ..ir.graph import Graph
from ..ir.metadata import TensorMeta
from ..registry import PluginSet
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
    is_checked: bool  # Its code is compared with eager. Otherwise it compiles at once, and is trusted.
    waits: bool
    shares_blocks: bool
    may_fall_back: bool  # If the backend fails, the graph runs eagerly.
    plugins: PluginSet | None = None  # Those that are asked for candidates.
    mode: str | None = None
    is_tuned: bool = False  # It is for a graph whose blocks have been compiled apart already.

    @classmethod
    def of(
        cls, given: Any, background: bool, share_blocks: bool | None, may_break: bool, graph: Graph
    ) -> Target:
        is_named = isinstance(given, NamedBackend)
        backend = given.compile if is_named else given
        name = given.name if is_named else str(getattr(given, "__name__", given))
        has_tiers = bool(getattr(backend, "wants_tiers", False))
        is_checked = has_tiers or (is_named and name == "aot_eager")
        binds = name == "cudagraphs" or (
            type(backend) is Inductor and _torch.uses_cuda_graphs(backend.config)
        )
        if binds and type(backend) is Inductor and _is_on_the_cpu(graph):
            backend, binds = Inductor(backend.config | {"triton.cudagraphs": False}), False
        shares = (is_checked if share_blocks is None else share_blocks) and not binds
        waits = binds or not (has_tiers and background)
        return cls(backend, name, is_named, is_checked, waits, shares, is_checked or may_break)

    @property
    def key(self) -> tuple[Any, ...]:
        """A key that is equal for targets that may share compiled code.

        It may have the backend's id, which stays unique because a unit keeps its target alive.
        """
        backend = self.backend if self.has_safer_settings else id(self.backend)
        return backend, self.waits, self.may_fall_back, self.plugins, self.mode

    @property
    def has_safer_settings(self) -> bool:
        return type(self.backend) is Inductor

    def safer_backend(self) -> Callable[..., Any]:
        assert type(self.backend) is Inductor
        return self.backend.with_safer_settings()

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.backend.config) if type(self.backend) is Inductor else {}

    @property
    def is_freezing(self) -> bool:
        return _torch.is_freezing(self.options)

    def candidates(self) -> dict[str, Callable[..., Any]]:
        if self.plugins is None:
            return {}
        hook = self.plugins.manager.hook.treetrace_candidates
        answers = hook(backend=self.name, mode=self.mode, options=self.options)
        return {name: backend for answer in reversed(answers) for name, backend in answer.items()}

    def raises(self, error: Exception) -> bool:
        """Whether a backend's compile error propagates unchanged, as that of the user's own callable does."""
        if self.is_checked or (self.may_fall_back and isinstance(error, Unsupported)):
            return False
        return isinstance(error, TraceError) or not (
            self.is_named or _torch.controls.setting("suppress_errors")
        )


def _is_on_the_cpu(graph: Graph) -> bool:
    values = [node.value for node in (*graph.parameters, *graph.walk())]
    return all(value.device.type == "cpu" for value in values if type(value) is TensorMeta)
