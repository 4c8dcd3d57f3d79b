"""Models of `torch.compiler`, Dynamo's decorators and profiler labels, and the refusal of TorchScript."""

from __future__ import annotations

import functools
import inspect
import os
import types
from collections.abc import Callable
from typing import Any

import torch

from ...core import _torch, ignored_controls
from ...core import plugin_api as api
from ...core.control.stretches import Interruption
from ...core.protocol import attributes, folding, imports
from ...core.signatures import underlying
from ...variables import ConstantVariable, ObjectVariable, Source, Variable
from ...variables.values import FALSE, TRUE

table = api.ModelTable()

table.add(torch.compiler.is_compiling, lambda t: TRUE)
table.add(torch.compiler.is_exporting, lambda t: ConstantVariable(t.options.exporting))


@table.model(torch.compiler.is_dynamo_compiling)
def _is_dynamo_compiling(t: api.Tracer) -> Variable:
    """The model of `is_dynamo_compiling`: False, except in torch's wrapper of `flex_attention`.

    Told False, that wrapper would hand the program's functions to Dynamo.
    """
    frame = t.thread.frame
    is_wrapper = (
        frame and _is_torchs(frame.code.real.co_filename) and "flex_attention_hop" in frame.code.real.co_names
    )
    return TRUE if is_wrapper else FALSE


_Label = torch.autograd.profiler.record_function


def _require_whole(t: api.Tracer, label: Variable) -> None:
    if label.source is not None and t.thread.reveal is not None:
        raise Interruption("A profiler's label spans a break.")


@table.model(_Label.__init__)
def _make_label(
    t: api.Tracer, self: Variable, /, name: Variable, *args: Variable, **kwargs: Variable
) -> None:
    _require_whole(t, self)
    api.set_attribute(t, self, "name", name)


@table.model(_Label.__enter__)
def _enter_label(t: api.Tracer, self: Variable, /) -> Variable:
    """The model of `record_function.__enter__`: labels the nodes that follow, except inside a subgraph.

    It adds no node of its own, which would end a piece.
    """
    _require_whole(t, self)
    if not t.recording.in_subgraph:
        name = api.get_attribute(t, self, "name")
        text = name.value if type(name) is ConstantVariable else "label"
        t.recording.labels += ((t.recording.node_count, str(text)),)
    return self


@table.model(_Label.__exit__)
def _leave_label(t: api.Tracer, self: Variable, /, *args: Variable) -> None:
    _require_whole(t, self)
    t.recording.labels = t.recording.labels[: None if t.recording.in_subgraph else -1]


table.represent(
    api.VariableKind(rebuild=lambda t, label: api.refuse("A profiler's label cannot leave the trace.")),
    _Label,
)


@table.polyfill(torch.compiler.allow_in_graph, _torch.disable_dynamo)
def _undecorated(fn: Any = None, *args: Any, **kwargs: Any) -> Any:
    return _undecorated if fn is None else fn


@table.model(torch.compiler.disable)
def _disable(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
    if t.options.directed and t.thread.frame and not _is_torchs(t.thread.frame.code.real.co_filename):
        raise api.Unsupported("`torch.compiler.disable` is called.", "Remove the call.")
    return api.call(t, _undecorated, *args, **kwargs)


def _find_operator(t: api.Tracer, self: ObjectVariable, name: Variable, /) -> Variable:
    """The model of `__getattr__` on `torch.ops`, its namespaces and its overload packets.

    torch looks operators up in C, and caches them as attributes.
    """
    found = imports.cached_attribute(t, self, folding.scalar(t, name))
    if found is None:
        raise attributes.missing(t, self, folding.scalar(t, name))
    return found


table.model(
    type(torch.ops).__getattr__, type(torch.ops.aten).__getattr__, _torch.OpOverloadPacket.__getattr__
)(_find_operator)

_NO_EFFECT = {"mark_static_address", "mark_static", "maybe_mark_dynamic", "mark_dynamic"}
_WRAPPER_MODULES = {"torch._compile", "torch._dynamo.eval_frame", "torch._dynamo.external_utils"}


def model_for(target: Any) -> Callable[..., Any] | None:
    if type(target) is types.FunctionType:
        own, module = vars(target), target.__globals__.get("__name__")
        if module == "torch._dynamo.mutation_guard" and target.__name__ == "tag":
            return lambda t, /, *args: None  # Once Dynamo has run, it keeps a note of every new module.
        if module == "torch._dynamo.decorators":
            if target.__name__ in ("graph_break", "skip_frame"):
                return _graph_break
            if target.__qualname__ in ("override_cudagraphs", "CudagraphOverrideContextManager.__enter__"):
                ignored_controls.tell("override_cudagraphs")
            if target.__name__ in _NO_EFFECT:
                return lambda t, /, *args, **kwargs: None
            if target.__name__ in ("disable", "allow_in_graph"):
                return table.treetrace_model(getattr(torch.compiler, target.__name__))  # type: ignore[no-any-return]
        if module in _WRAPPER_MODULES and target.__code__.co_qualname.startswith(
            "wrap_dunder_call_ctx_manager."
        ):
            names = inspect.getclosurevars(target).nonlocals
            if hasattr(names.get("self"), "config_patch"):  # It only changes Dynamo's settings.
                return _through_wrapper(names["func"], False)
        if module in _WRAPPER_MODULES and "__wrapped__" in own:
            is_disabled = (
                module == "torch._dynamo.eval_frame"
                or target.__code__.co_name == "nonrecursive_disable_wrapper"
            )
            inner = own.get("_torchdynamo_orig_callable", own["__wrapped__"])
            return _through_wrapper(inner, is_disabled and bool(own.get("_torchdynamo_disable")))
        if module == "torch.fx.traceback" and "annotate" in target.__qualname__.split("."):
            ignored_controls.tell("annotate")
        is_marked = own.get("_torchdynamo_disable") or own.get("_dynamo_forbidden")
        if is_marked and "__wrapped__" not in own and not _is_torchs(target.__code__.co_filename):
            return functools.partial(_skipped, target)
    elif type(target).__name__ == "_lru_cache_wrapper":
        own = vars(target)
    else:
        return None
    return _constant_result(target) if own.get("_dynamo_marked_constant") else None


def _is_torchs(file: str) -> bool:
    """Whether `file` is part of torch, whose own `disable` and `graph_break` are meant only for Dynamo."""
    return file.startswith(os.path.join(os.path.dirname(torch.__file__), ""))


def _graph_break(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> None:
    if t.options.directed and t.thread.frame and not _is_torchs(t.thread.frame.code.real.co_filename):
        raise api.Unsupported("`graph_break` is called.", "Remove the call.")


def _skipped(function: Any, t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
    if t.options.directed:
        raise api.Unsupported(
            f"`{function.__name__}` is marked with `skip` or `forbid_in_graph`.", "Remove the mark."
        )
    return api.call_original(t, function, *args, **kwargs)


@table.model(torch.compiler.cudagraph_mark_step_begin)
def _mark_step(t: api.Tracer, /) -> None:
    """The model of `cudagraph_mark_step_begin`.

    The mark must come before the operations that follow, so it is a node and not a replayed effect.
    """
    if not t.options.standalone:
        api.GraphValue.of_call(t, torch.compiler.cudagraph_mark_step_begin)


def _through_wrapper(inner: Any, is_disabled: bool) -> Callable[..., Variable]:
    def model(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        code = getattr(underlying(inner)[0], "__code__", None)
        if (
            is_disabled
            and t.options.directed
            and not (code and _is_torchs(code.co_filename) and type(inner) is types.FunctionType)
        ):
            name = getattr(inner, "__name__", "It")
            raise api.Unsupported(f"`{name}` is marked with `torch.compiler.disable`.", "Remove the mark.")
        return api.call(t, inner, *args, **kwargs)

    return model


def _constant_result(function: Any) -> Callable[..., Variable]:
    """Make the model of a function marked `assume_constant_result`, which runs it once, at capture time.

    If its arguments are not constants, the function is traced instead.
    """

    def model(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        bridge = folding.Bridge(t, proxies=False)
        try:
            values, named = (
                [bridge.over(arg) for arg in args],
                {name: bridge.over(arg) for name, arg in kwargs.items()},
            )
        except api.UnsupportedValue:
            if type(function) is types.FunctionType:
                return api.call_original(t, function, *args, **kwargs)
            return api.call(t, api.get_attribute(t, api.pinned(t, function), "__call__"), *args, **kwargs)
        return bridge.back(bridge.run(function, *values, **named), pin=True)

    return model


def _read_script(t: api.Tracer, value: Any, source: Source) -> Variable:
    reason = f"`{source}` is TorchScript, which has no bytecode to trace."
    raise api.UnsupportedValue(reason, "Trace the module or function from before it was scripted.")


table.represent(
    api.VariableKind(read=_read_script), torch.jit.ScriptModule, _torch.ScriptFunction, _torch.ScriptMethod
)


def _refuse(reason: str, hint: str, *targets: Any) -> None:
    """Register a model that refuses calls of `targets` with `reason` and `hint`.

    This names the feature, where inlining would stop at some C function deep inside it.
    """

    @table.model(*targets)
    def model(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        raise api.UnsupportedCall(reason, hint)


_refuse(
    "The random generator is given a state inside the traced function.",
    "Do it before the call.",
    torch.seed,
    torch.set_rng_state,
)
