"""Flattening a wrapper subclass into its inner tensors and context, to guard it and to make a fake of it."""

from __future__ import annotations

import dataclasses
from typing import Any

import attrs
import torch

from .. import _torch
from ..ir import metadata
from ..model_tables import TensorKind
from ..registry import PluginSet
from ..sizes.fakes import make_fake, rewrapped


def is_wrapper(cls: Any) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and cls is not _torch.FakeTensor


def kind_of(plugins: PluginSet, cls: Any) -> TensorKind | None:
    if hasattr(cls, "__tensor_flatten__"):
        return TensorKind(cls.__tensor_flatten__, cls.__tensor_unflatten__)
    return plugins.tensor_kind(cls)


def flattened(plugins: PluginSet, tensor: Any) -> tuple[dict[str, Any], Any]:
    """A wrapper's inner parts by name, and its context. Some parts are not tensors, as a DTensor's mesh."""
    kind = kind_of(plugins, type(tensor))
    if kind is None:
        raise TypeError(f"a {type(tensor).__name__} cannot be flattened")
    names, context = kind.flatten(tensor)
    return {name: getattr(tensor, name) for name in names}, context


@attrs.frozen(eq=False)
class _Same:
    held: object

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and other.held is self.held


def _snapshot(context: Any) -> Any:
    """A copy of a wrapper's context to guard on. Later mutations leave it alone; 1 and 1.0 differ."""
    if isinstance(context, tuple | list):
        return type(context), *map(_snapshot, context)
    if isinstance(context, dict):
        return type(context), *[(key, _snapshot(value)) for key, value in context.items()]
    if dataclasses.is_dataclass(context) and not isinstance(context, type) and hasattr(context, "__dict__"):
        return type(context), *[
            _snapshot(getattr(context, f.name)) for f in dataclasses.fields(context) if f.compare
        ]
    return type(context), repr(context) if type(context) in (float, set) else context


def jagged_pattern(*tensors: torch.Tensor) -> list[int]:
    """For each jagged size of these nested tensors, the index of the first jagged size that is the same."""
    with _torch.DisableTorchFunctionSubclass():
        sizes = [str(size) for tensor in tensors for size in tensor.shape if type(size) is not int]
    return list(map(sizes.index, sizes))


def wrapper_form(plugins: PluginSet, tensor: Any) -> Any:
    """What a wrapper's guard compares: its class, metadata and context, and the same for each part.

    A jagged size is a new object for each batch, so it is left out.
    """
    if not isinstance(tensor, torch.Tensor):
        return _Same(tensor)
    with _torch.DisableTorchFunctionSubclass():
        shape, strides, *rest = metadata.fields_of(tensor)
        own = [[n if type(n) is int else None for n in numbers] for numbers in (shape, strides)], rest
        if not is_wrapper(type(tensor)):
            return own
        parts, context = flattened(plugins, tensor)
        return (
            type(tensor),
            own,
            _snapshot(context),
            {name: wrapper_form(plugins, parts[name]) for name in parts},
        )


def plain_parts(plugins: PluginSet, tensor: Any) -> list[torch.Tensor]:
    """The plain tensors that hold a wrapper's data, through nested wrappers. A plain tensor gives itself."""
    if not is_wrapper(type(tensor)):
        return [tensor]
    parts = [part for part in flattened(plugins, tensor)[0].values() if isinstance(part, torch.Tensor)]
    return [plain for part in parts for plain in plain_parts(plugins, part)]


def fake_wrapper(plugins: PluginSet, mode: Any, tensor: torch.Tensor) -> torch.Tensor:
    if not is_wrapper(type(tensor)):
        return make_fake(mode, metadata.intern_static(metadata.fields_of(tensor)), faithful=True)
    if hasattr(tensor, "__tensor_flatten__"):
        return mode.from_tensor(tensor)  # type: ignore[no-any-return]
    kind = kind_of(plugins, type(tensor))
    with mode, _torch.DisableTorchFunctionSubclass():
        fake = rewrapped(tensor, lambda part: fake_wrapper(plugins, mode, part), kind)
        return fake.requires_grad_(tensor.requires_grad)
