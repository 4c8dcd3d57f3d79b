"""Translating torch's `ShapesSpec` and `@dynamic_spec` into our form of `dynamic_shapes`."""

from __future__ import annotations

import inspect
import re
from typing import Any

import torch

from .. import _torch, ignored_controls
from ..signatures import underlying
from .dims import Dim, Hint


def is_torchs(spec: Any) -> bool:
    module = _torch.controls.specs_module()
    if isinstance(spec, dict) and module is not None:
        return any(
            is_torchs(part) for entry in spec.values() for part in (entry if type(entry) is list else [entry])
        )
    return module is not None and type(spec).__module__ == module.__name__


def translated(fn: Any, spec: Any) -> Any:
    """`spec` in our form of `dynamic_shapes`. If it is None, the `@dynamic_spec` of `fn` is used."""
    if _torch.controls.specs_module() is None:
        return spec
    function, _ = underlying(fn)
    spec = _torch.controls.attached_spec(function) if spec is None else spec
    if not is_torchs(spec):
        return spec
    if _torch.controls.has_assumptions(spec):
        ignored_controls.tell("assumptions")
    parts = _torch.controls.parts_of_spec(
        _torch.controls.specs_module().ShapesSpec(spec) if type(spec) is dict else spec
    )
    rest = function and inspect.getfullargspec(function).varargs
    return {rest if name == "*" else name: _entry(part, False) for name, part in parts.items()}


def _entry(spec: Any, is_axis: bool) -> Any:
    kind = type(spec).__name__
    if isinstance(spec, torch.SymInt):
        if not hasattr(spec, "name"):  # A formula.
            return Hint.AUTO
        low = None if spec.min is None or spec.min <= 0 else spec.min  # type: ignore[attr-defined]
        name = re.sub(r"\W", "_", f"_{spec.node.expr}")
        return Dim(name, min=low, max=spec.max) if is_axis else Hint.AUTO(min=low, max=spec.max)  # type: ignore[attr-defined]
    if kind == "ObjectSpec":
        return ignored_controls.tell(kind)
    if not (is_torchs(spec) or type(spec) is list):
        return spec
    parts = spec if type(spec) is list else _torch.controls.parts_of_spec(spec)
    if isinstance(parts, dict):
        return {key: _entry(part, False) for key, part in parts.items()}
    return [_entry(part, kind == "TensorSpec") for part in parts]
