"""Looks up backends by name, and lists the built-in candidates. "eager" is our executor and is not here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...core import _torch
from ...core.plugin_api import hookimpl
from ...core.tiers.inductor import Inductor


@hookimpl
def treetrace_backend(name: str) -> Callable[..., Any] | None:
    if name == "inductor":
        return Inductor()
    if name == "onnxruntime":
        from .onnx_runtime import OnnxRuntime, require_installed

        require_installed()
        return OnnxRuntime()
    return (
        _torch.backend_registry.lookup_backend(name)
        if name in _torch.backend_registry.list_backends(exclude_tags=())
        else None
    )


@hookimpl
def treetrace_candidates(
    backend: str, mode: str | None, options: dict[str, Any]
) -> dict[str, Callable[..., Any]]:
    from .onnx_runtime import OnnxRuntime, is_installed
    from .prepared_weights import WithPreparedWeights
    from .tuned_inductor import TunedInductor

    found: dict[str, Callable[..., Any]] = {}
    if backend == "inductor":
        found["Inductor with a C++ wrapper"] = TunedInductor(options)
        found["Inductor with prepared weights"] = WithPreparedWeights(TunedInductor(options))
    is_thorough = backend == "inductor" and (mode or "").startswith("max-autotune")
    if backend == "onnxruntime" or (is_thorough and is_installed()):
        found["ONNX Runtime with prepared weights"] = OnnxRuntime(takes_weights=True)
    return found
