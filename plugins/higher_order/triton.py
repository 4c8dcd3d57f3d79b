"""The plugin hooks for Triton, and the model that makes a `triton_op` one node. No kernel runs in tracing."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ...core import _torch
from ...core import plugin_api as api
from . import triton_launch
from .triton_launch import inside_op, lineage

# Triton is optional and slow to import, so its classes are known by name.
_LAUNCHERS = {
    ("triton.runtime.jit", "JITFunction.run"),
    ("triton.runtime.interpreter", "InterpretedFunction.run"),
    ("triton.runtime.autotuner", "Autotuner.run"),
}
_PINNED = {
    ("triton.runtime.jit", "KernelInterface"),
    ("triton.runtime.autotuner", "Config"),
    ("triton.language.core", "dtype"),
    ("triton.language.core", "constexpr"),
}


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    definition = _definition(op)
    return None if definition is None else functools.partial(_call_op, _torch.CustomOp(definition).name)


@api.hookimpl
def treetrace_model(target: object) -> api.Model | None:
    if target is torch.library.wrap_triton:
        return _wrap_triton
    place = (target.__module__, target.__qualname__) if inspect.isfunction(target) else None
    if place == (triton_launch.DESCRIPTORS, "TensorDescriptor.__post_init__"):
        return triton_launch.check_descriptor
    return triton_launch.launch if place in _LAUNCHERS else None


@api.hookimpl
def treetrace_variable(cls: type) -> api.VariableKind | None:
    if cls is triton_launch.CompiledKernel:
        return api.VariableKind(rebuild=lambda t, variable: api.refuse(triton_launch.RESULT_USED))
    return api.VariableKind(pinned=True) if lineage(cls) & _PINNED else None


def _definition(op: Any) -> _torch.CustomOpDef | None:
    """The `CustomOpDef` behind `op` (an overload, a packet or itself) if `triton_op` made it, else None."""
    if type(op) in (_torch.OpOverloadPacket, _torch.OpOverload):
        op = _torch.OPDEFS.get(_torch.qualified_name(op))
    body = _torch.CustomOp(op).body if type(op) is _torch.CustomOpDef else None
    return op if getattr(body, "__globals__", {}).get("__name__") == "torch._library.triton" else None


def _call_op(name: str, t: api.Tracer, /, *args: api.Variable, **kwargs: api.Variable) -> api.Variable:
    definition = _torch.CustomOp(_torch.OPDEFS[name])
    op, fn = definition.op, inspect.getclosurevars(definition.body).nonlocals["fn"]
    if definition.fake is not fn:  # Its author has said what it gives.
        return api.tensor_operation(op)(t, *args, **kwargs)
    for device in definition.autocast_devices:
        if api.known_truth(t, api.call(t, torch.is_autocast_enabled, device)):
            raise api.Unsupported(
                f"`{name}` has its own autocast rule.", "Give it a fake with register_fake."
            )

    parameters = {parameter.name: parameter for parameter in _torch.schema_of(op).arguments}
    given = {**dict(zip(parameters, args)), **kwargs}
    if len(given) != len(args) + len(kwargs) or given.keys() - parameters.keys():
        raise api.error(
            t, RuntimeError, f"{name}() was given arguments that do not fit {_torch.schema_of(op)}"
        )
    received = {key: _as_received(t, parameters[key], value) for key, value in given.items()}
    token = inside_op.set(True)
    try:
        plain = api.as_callable(t, lambda t: api.call(t, fn, **received))
        run_body = api.as_callable(t, lambda t: api.call(t, _without_gradients, plain))
        body = api.speculate_subgraph(t, run_body, name=name)
    finally:
        inside_op.reset(token)

    leaves = {key: api.flatten(t, value)[0] for key, value in given.items()}
    declared = [key for key in given if parameters[key].alias_info and parameters[key].alias_info.is_write]
    if body.mutates and not declared:
        raise api.SideEffect(
            f"`{name}` writes into a tensor that it did not make.", "Name it in mutates_args."
        )
    needs_grad = api.grad_enabled(t) and any(
        api.requires_grad(t, leaf) for key in given for leaf in leaves[key]
    )
    # With several results, `setup_context` may mark some of them as having no gradient.
    unsure = needs_grad and definition.setup_context is not None and len(body.outputs) > 1
    like = [_result_like(t, leaf, needs_grad, unsure) for leaf in body.outputs]
    written = [leaf for key in declared for leaf in leaves[key]]
    return api.call_opaque(t, op, args, kwargs, returns=api.unflatten(t, body, like), writes=written)


def _without_gradients(fn: Callable[[], Any]) -> Any:
    with torch.no_grad():
        return fn()


def _as_received(t: api.Tracer, parameter: Any, value: api.Variable) -> api.Variable:
    """Convert an argument to the type that the op's schema names, as the dispatcher would."""
    if issubclass(value.cls, tuple):
        return api.call(t, list, value)
    if value.cls in (int, bool) and str(parameter.type) in ("float", "Optional[float]"):
        return api.call(t, float, value)
    return value


def _result_like(t: api.Tracer, leaf: api.Variable, needs_grad: bool, unsure: bool) -> api.Variable:
    if not api.is_tensor(leaf):
        return leaf
    dtype = api.tensor_info(t, leaf).dtype
    needs_grad = needs_grad and (dtype.is_floating_point or dtype.is_complex)
    return api.tensor_like(t, leaf, requires_grad=needs_grad, path_dependent=(needs_grad and unsure) or None)


def _wrap_triton(t: api.Tracer, kernel: api.Variable, /) -> api.Variable:
    if not {name for _, name in lineage(kernel.cls)} & {"JITFunction", "InterpretedFunction", "Autotuner"}:
        text = "wrap_triton only works on functions annotated with triton.jit or triton.autotune"
        raise api.error(t, RuntimeError, text)
    return kernel
