"""Models of DTensor and `AsyncCollectiveTensor`, the wrapper subclasses of `torch.distributed`."""

from __future__ import annotations

import functools
import sys
from typing import Any

from ...core import _torch
from ...core import plugin_api as api
from ...core.protocol import folding
from ...core.wrapper_subclasses.dispatch import fake_of
from ..torch.pybind_classes import c_functions
from ..torch.subclasses import boxed, taking_boxes, wrapper_operation

_PLACEMENTS = "Shard", "Replicate", "Partial", "_StridedShard"
_OF_A_PLACEMENT = "is_shard is_replicate is_partial dim split_factor reduce_op __eq__".split()


def _placement_classes() -> list[type]:
    module = sys.modules.get("torch.distributed.tensor.placement_types")
    return [vars(module)[name] for name in _PLACEMENTS] if module else []


def kind_for(cls: type) -> api.VariableKind | None:
    if cls.__name__ == "DeviceMesh" and cls.__module__ == "torch.distributed.device_mesh":
        return api.VariableKind(pinned=True)
    return api.VariableKind(constant=True) if any(cls is known for known in _placement_classes()) else None


@taking_boxes
def _placements(t: api.Tracer, tensor: api.Variable, /) -> api.Variable:
    return folding.Bridge(t).back(fake_of(t, tensor).placements, pin=True)


@taking_boxes
def _mesh(t: api.Tracer, tensor: api.Variable, /) -> api.Variable:
    return api.pinned(t, fake_of(t, tensor).device_mesh)


def _on_a_named_mesh(function: Any) -> api.Model:
    """Make a model of `function` that refuses a call without an explicit `device_mesh`.

    The default mesh, which a `with` block sets, is seen by no guard.
    """
    operation = wrapper_operation(function)

    @taking_boxes
    def model(t: api.Tracer, /, *args: api.Variable, **kwargs: api.Variable) -> api.Variable:
        mesh = kwargs.get("device_mesh", args[1] if args[1:] else None)
        if mesh is None or mesh.cls is type(None):
            raise api.Unsupported("`DTensor.from_local` is given no mesh.", "Pass `device_mesh`.")
        return operation(t, *args, **kwargs)

    return model


@functools.cache
def _dtensor_table() -> api.ModelTable:
    table, cls = api.ModelTable(), sys.modules["torch.distributed.tensor"].DTensor
    for function in cls.to_local, cls.redistribute, cls.full_tensor:
        table.add(function, wrapper_operation(function))
    table.add(cls.from_local, _on_a_named_mesh(cls.from_local))
    table.add(cls.placements.fget, _placements)
    table.add(cls.device_mesh.fget, _mesh)
    for placement in _placement_classes():
        table.add(placement, api.pure(placement))
        for base in placement.__mro__[1:-2]:
            for function in c_functions(base, *_OF_A_PLACEMENT):
                table.add(function, api.pure(function))
    return table


def _wrap_result(t: api.Tracer, tensor: api.Variable, /) -> api.Variable:
    done = api.call(t, _torch.functional_collectives.wait_tensor, tensor)
    return boxed(t, _torch.collectives_module().AsyncCollectiveTensor, done)


@taking_boxes
def _wait(t: api.Tracer, self: Any, /) -> api.Variable:
    if self.source is None:
        return self.payload  # type: ignore[no-any-return]
    return api.call(t, _torch.functional_collectives.wait_tensor, api.get_attribute(t, self, "elem"))


def _refuse_part(t: api.Tracer, self: Any, /) -> api.Variable:
    raise api.Unsupported("The state of a collective's result is looked at.", "Call its `wait`.")


def model_for(target: Any) -> Any:
    if _torch.wraps_collective_results(target):
        return _wrap_result
    if pending := getattr(_torch.collectives_module(), "AsyncCollectiveTensor", None):
        if target is pending.wait or target is pending.trigger_wait:
            return _wait
        if target is pending.completed:
            return api.Field(_refuse_part)
        if target is pending.elem:
            return api.Field(lambda t, self: api.get_slot(t, self, target) or self.payload)
    is_loaded = hasattr(sys.modules.get("torch.distributed.tensor"), "DTensor")
    return _dtensor_table().treetrace_model(target) if is_loaded else None
