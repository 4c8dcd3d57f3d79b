"""`torch.compiler` and the decorators that were written for other tracers."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch

from ...core import _torch
from ...core.bytecode import frames
from ...core.errors import UnsupportedCall, UnsupportedValue
from ...core.heap import reads
from ...core.protocol import attributes, calls, folding, imports
from ...core.tables import ModelTable, VariableKind
from ...core.tracer import Tracer
from ...variables import ConstantVariable, ObjectVariable, Source, Variable
from ...variables.values import FALSE, TRUE

table = ModelTable()

table.add(torch.compiler.is_compiling, lambda t: TRUE)
table.add(torch.compiler.is_dynamo_compiling, lambda t: FALSE)
table.add(torch.compiler.is_exporting, lambda t: ConstantVariable(t.options.exporting))

# A profiler sees the graph's operations, but not the labels around them.
table.add(torch.autograd.profiler.record_function.__init__, lambda t, self, /, *args, **kwargs: None)
table.add(torch.autograd.profiler.record_function.__enter__, lambda t, self, /: self)
table.add(torch.autograd.profiler.record_function.__exit__, lambda t, self, /, *exception: None)


@table.polyfill(torch.compiler.disable, torch.compiler.allow_in_graph, _torch.disable_dynamo)
def _undecorated(fn: Any = None, *args: Any, **kwargs: Any) -> Any:
    return _undecorated if fn is None else fn


def _find_operator(t: Tracer, self: ObjectVariable, name: Variable, /) -> Variable:
    """`torch.ops` looks operators up in C, and keeps them as attributes."""
    found = imports.cached_attribute(t, self, folding.scalar(t, name))
    if found is None:
        raise attributes.missing(t, self, folding.scalar(t, name))
    return found


table.model(
    type(torch.ops).__getattr__, type(torch.ops.aten).__getattr__, _torch.OpOverloadPacket.__getattr__
)(_find_operator)

_NO_EFFECT = {"mark_static_address", "mark_static", "maybe_mark_dynamic", "graph_break"}
_WRAPPER_MODULES = {"torch._compile", "torch._dynamo.eval_frame", "torch._dynamo.external_utils"}


def model_for(target: Any) -> Callable[..., Any] | None:
    if type(target) is types.FunctionType:
        own, module = vars(target), target.__globals__.get("__name__")
        if module == "torch._dynamo.mutation_guard" and target.__name__ == "tag":
            return lambda t, /, *args: None  # Once Dynamo has run, it keeps a note of every new module.
        if module == "torch._dynamo.decorators":
            if target.__name__ in _NO_EFFECT:
                return lambda t, /, *args, **kwargs: None
            if target.__name__ in ("disable", "allow_in_graph"):
                return table.treetrace_model(torch.compiler.disable)  # type: ignore[no-any-return]
        if module in _WRAPPER_MODULES and "__wrapped__" in own:
            return _through_wrapper(own.get("_torchdynamo_orig_callable", own["__wrapped__"]))
    elif type(target).__name__ == "_lru_cache_wrapper":
        own = vars(target)
    else:
        return None
    return _constant_result(target) if own.get("_dynamo_marked_constant") else None


def _through_wrapper(inner: Any) -> Callable[..., Variable]:
    return lambda t, /, *args, **kwargs: calls.call(t, reads.read_fixed(t, inner), list(args), kwargs)


def _constant_result(function: Any) -> Callable[..., Variable]:
    """`assume_constant_result`: the user has promised that it may run once, now."""

    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        bridge = folding.Bridge(t, proxies=False)
        try:
            values, named = (
                [bridge.over(arg) for arg in args],
                {name: bridge.over(arg) for name, arg in kwargs.items()},
            )
        except UnsupportedValue:
            plain: Any = reads.read_fixed(t, function)
            if type(function) is types.FunctionType:
                return frames.inline(t, plain, list(args), kwargs)
            return calls.call(t, attributes.get(t, plain, "__call__"), list(args), kwargs)
        return bridge.back(bridge.run(function, *values, **named), pin=True)

    return model


def _read_script(t: Tracer, value: Any, source: Source) -> Variable:
    reason = f"`{source}` is TorchScript, which has no bytecode to trace."
    raise UnsupportedValue(reason, "Trace the module or function from before it was scripted.")


table.represent(
    VariableKind(read=_read_script), torch.jit.ScriptModule, _torch.ScriptFunction, _torch.ScriptMethod
)


def _refuse(reason: str, hint: str, *targets: Any) -> None:
    """Name the feature, where inlining would stop at some C function deep inside it."""

    @table.model(*targets)
    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        raise UnsupportedCall(reason, hint)


_transforms: Any = _torch.eager_transforms
_refuse(
    "A torch.func transform other than vmap is used.",
    "Return the loss, and differentiate it outside.",
    *[
        getattr(_transforms, name)
        for name in (
            "grad_impl",
            "grad_and_value_impl",
            "vjp",
            "jvp",
            "_vjp_with_argnums",
            "_jvp_with_argnums",
        )
    ],
)
_refuse(
    "A module has a full backward hook.",
    "Remove the hook, or register it on a module around the traced one.",
    torch.utils.hooks.BackwardHook,
)
_refuse(
    "The random generator is seeded or set inside the traced function.",
    "Seed it before the call.",
    torch.manual_seed,
    torch.seed,
    torch.set_rng_state,
)
