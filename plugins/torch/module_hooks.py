"""Models of modules' full backward hooks. The graph sets up torch's `BackwardHook`, and runs no hook yet."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.hooks import BackwardHook

from ...core import plugin_api as api
from ...variables import ObjectVariable, Variable
from ...variables.values import NONE

table = api.ModelTable()


class _Hooked:
    def __init__(self, module: Any, hooks: Any, pre_hooks: Any) -> None:
        self.real = _make(module, hooks, pre_hooks)

    def setup_input_hook(self, args: Any) -> Any:
        return self._through("setup_input_hook", args)

    def setup_output_hook(self, args: Any) -> Any:
        if isinstance(args, tuple):
            return self._through("setup_output_hook", args)
        return self._through("setup_output_hook", (args,))[0]

    def _through(self, method: str, args: Any) -> Any:
        tensors = tuple(arg if isinstance(arg, torch.Tensor) else None for arg in args)
        needing_grad = tuple(tensor is not None and tensor.requires_grad for tensor in tensors)
        views = _set_up(self.real, method, tensors, needing_grad if torch.is_grad_enabled() else ())
        if not views:
            return args
        merged = [arg if view is None else view for arg, view in zip(args, views)]
        return tuple(merged) if type(args) is tuple else type(args)(*merged)


table.add(BackwardHook, lambda t, /, *args: api.call(t, _Hooked, *args))


@table.model(BackwardHook.setup_input_hook, BackwardHook.setup_output_hook)
def _after_a_break(t: api.Tracer, /, *args: Variable) -> Variable:
    raise api.UnsupportedCall("A module's backward hook is set up across a break.")


def _make(module: Any, hooks: Any, pre_hooks: Any) -> BackwardHook:
    return BackwardHook(module, hooks, pre_hooks)


def _set_up(real: BackwardHook, method: str, tensors: Any, needing_grad: tuple[bool, ...]) -> Any:
    views = getattr(real, method)(tensors)
    return views if any(needing_grad) else ()


def _by_reference(t: api.Tracer, value: Variable) -> Any:
    if not isinstance(value, ObjectVariable):
        return value
    if value.source is None:
        raise api.UnsupportedCall("A module or its backward hook is made in the call.", "Make it outside.")
    return api.GraphValue.of(t, value)


@table.model(_make)
def _make_node(t: api.Tracer, module: Variable, *lists: Variable) -> Variable:
    api.eager_only(
        t, api.UnsupportedCall("A compiled graph runs no backward hook.", "Use `treetrace.trace`.")
    )
    hooks = [[_by_reference(t, hook) for hook in api.unpack(t, given)] for given in lists]
    return api.call_opaque(
        t, _make, [_by_reference(t, module), *hooks], returns=api.opaque_like(BackwardHook)
    )


@table.model(_set_up)
def _set_up_node(
    t: api.Tracer, real: Variable, method: Variable, tensors: Any, needing_grad: Variable
) -> Variable:
    flags = api.to_python(t, needing_grad)
    like = [
        tensor if tensor is NONE else api.tensor_like(t, tensor, requires_grad=flag)
        for tensor, flag in zip(tensors.items, flags if any(flags) else ())
    ]
    t.recording.has_own_gradients |= any(flags)
    args = [real, method, tensors, needing_grad]
    return api.call_opaque(t, _set_up, args, returns=api.make_tuple(like), views=tensors.items)
