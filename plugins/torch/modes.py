"""Grad mode, autocast, inference mode, TorchFunctionModes, and the rest of torch's global state."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import attention

from ...core import _torch
from ...core import plugin_api as api
from ...core.ir import modes
from ...core.protocol import attributes, folding
from ...core.tensors import mode_switches
from ...variables import ConstantVariable, ConstDictVariable, ObjectVariable, Variable
from ...variables.values import FALSE, NONE, TRUE
from . import subclasses
from .function_modes import DefaultDevice

table = api.ModelTable()
_READERS = (
    "_get_",
    "get_",
    "_is_",
    "is_",
    "_has_",
    "_are_",
    "_len_",
    "_cuda_get",
    "_autocast_supported",
    "_accelerator_get",
    "_accelerator_is",
)


def _querying(function: Callable[..., Any]) -> Callable[..., Variable]:
    def model(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        if t.recording.modes.attention and "sdp" in function.__name__:
            raise api.Unsupported("The attention kernels are asked about inside an `sdpa_kernel` region.")
        if "_function_" in function.__name__ and (
            t.recording.function_modes or subclasses.is_switched_off(t)
        ):
            raise api.Unsupported(f"`{function.__name__}` is asked inside a region that changes its answer.")
        values = [api.to_python(t, arg) for arg in (*args, *kwargs.values())]
        folding.Bridge(t).run(function, *values)
        return api.query(t, function, *values)

    return model


def state_query(target: Any) -> Callable[..., Variable] | None:
    """The model of `target` if it is one of torch's C getters of global settings, else None.

    No setter has a model, so a guard that calls the getter before each call is enough.
    """
    if type(target) is types.BuiltinFunctionType and target.__name__.startswith(_READERS):
        if (
            getattr(_torch.C, target.__name__, None) is target
            or getattr(_torch.functorch_functions, target.__name__, None) is target
        ):
            function: Any = target
            return _querying(function)
    return None


for _function in (
    torch.cuda.is_available,
    torch.cuda.device_count,
    torch.cuda.is_bf16_supported,
    torch.cuda.is_initialized,
    torch.cuda.current_device,
    torch.cuda.get_device_capability,
    torch.cuda.get_device_name,
    torch.backends.cudnn.version,
    torch.accelerator.is_available,
):
    table.add(_function, _querying(_function))


def _properties_of(device: Any = None) -> types.SimpleNamespace:
    """`torch.cuda.get_device_properties` as a SimpleNamespace. The trace cannot read torch's C record."""
    return _as_namespace(torch.cuda.get_device_properties(device))


@functools.lru_cache(maxsize=64)
def _as_namespace(record: Any) -> types.SimpleNamespace:
    fields = {name: getattr(record, name) for name in dir(record) if not name.startswith("_")}
    return types.SimpleNamespace(**fields)


table.add(torch.cuda.get_device_properties, _querying(_properties_of))
table.add(torch.is_grad_enabled, lambda t: ConstantVariable(t.recording.modes.grad))
table.add(torch.is_inference_mode_enabled, lambda t: ConstantVariable(t.recording.modes.inference))
table.add(torch.get_default_dtype, lambda t: ConstantVariable(t.recording.modes.ambient.default_dtype))
table.add(_torch.is_torch_function_enabled, lambda t: ConstantVariable(subclasses.is_enabled(t)))
table.model(_torch.get_tracing_state)(lambda t: NONE)
table.model(_torch.is_tracing, _torch.are_functorch_transforms_active)(
    lambda t: FALSE
)  # The guard on modes sees to both.


@table.model(_torch.set_grad_enabled)
def _set_grad_enabled(t: api.Tracer, /, enabled: Variable) -> None:
    if enabled.cls is not bool:
        raise api.error(
            t,
            TypeError,
            "set_grad_enabled(): argument 'enabled' (position 1) must be "
            f"bool, not {attributes.type_name(enabled)}",
        )
    mode_switches.switch_grad(t, api.truth(t, enabled))


_ENTERED: api.Note[tuple[mode_switches.Region, ...]] = api.Note(())  # Each context manager's open regions.


def _add_region(
    cls: Any, enter: Any, arguments: tuple[str, ...], result: Callable[[Variable], Variable]
) -> None:
    @table.model(cls.__enter__)
    def enter_region(t: api.Tracer, self: ObjectVariable, /) -> Variable:
        values = [api.to_python(t, api.get_attribute(t, self, name)) for name in arguments]
        _ENTERED.set(t, (*_ENTERED.get(t, self), mode_switches.enter_region(t, enter, *values)), self)
        return result(self)

    @table.model(cls.__exit__)
    def exit_region(t: api.Tracer, self: ObjectVariable, /, *exception: Variable) -> None:
        entered = _ENTERED.get(t, self)
        if not entered:
            raise api.SideEffect(
                f"A `{cls.__name__}` region is left that was entered outside the trace.",
                "Use a `with` block.",
            )
        _ENTERED.set(t, entered[:-1], self)
        mode_switches.exit_region(t, entered[-1])


_add_region(
    torch.autocast,
    modes.enter_autocast,
    ("device", "fast_dtype", "_enabled", "_cache_enabled"),
    lambda self: self,
)
_add_region(torch.inference_mode, modes.enter_inference, ("mode",), lambda self: NONE)


class _SdpaKernel:
    def __init__(self, backends: Any, set_priority: bool = False) -> None:
        self.backends = tuple(backends) if isinstance(backends, list) else (backends,)
        self.set_priority = set_priority

    def __enter__(self) -> Any: ...

    def __exit__(self, *exception: Any) -> None: ...


@table.model(attention.sdpa_kernel)
def _sdpa_kernel(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
    if not t.options.exporting:  # There, each attention becomes the operators of its kernel.
        reason = "`sdpa_kernel` is entered inside a graph for a compiler."
        api.eager_only(t, api.Unsupported(reason, "Enter it around the call."))
    return api.call(t, _SdpaKernel, *args, **kwargs)


table.represent(api.VariableKind(constant=True, pinned=True), attention.SDPBackend, _torch.DispatchModeKey)
_add_region(
    _SdpaKernel,
    modes.AttentionKernels,
    ("backends", "set_priority"),
    lambda self: ConstDictVariable(dict, {}),
)


def _add_autocast_query(function: Any, position: int, fixed_device: str | None) -> None:
    @table.model(function)
    def model(t: api.Tracer, /, device_type: Variable | None = None) -> Variable:
        device = folding.scalar(t, device_type) if device_type else fixed_device
        for region in reversed(t.recording.modes.autocast):
            if device is None or region[0] == device:
                return ConstantVariable(region[position])
        return _querying(function)(t, *([device_type] if device_type else []))


_add_autocast_query(torch.is_autocast_enabled, 2, "cuda")
_add_autocast_query(torch.is_autocast_cpu_enabled, 2, "cpu")
_add_autocast_query(torch.get_autocast_dtype, 1, None)
_add_autocast_query(torch.get_autocast_cpu_dtype, 1, "cpu")
_add_autocast_query(torch.get_autocast_gpu_dtype, 1, "cuda")
_add_autocast_query(torch.is_autocast_cache_enabled, 3, None)
table.polyfill(_torch.is_any_autocast_enabled)(
    lambda: any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda", "mps", "xpu"))
)


@table.model(_torch.push_on_torch_function_stack)
def _push_mode(t: api.Tracer, mode: Variable, /) -> None:
    if folding.scalar(t, api.query(t, _torch.is_torch_function_all_disabled)):
        raise api.Unsupported("A TorchFunctionMode is entered while `__torch_function__` is switched off.")
    t.recording.function_modes = (*t.recording.function_modes, mode)


@table.model(_torch.pop_torch_function_stack)
def _pop_mode(t: api.Tracer) -> Variable:
    if not t.recording.function_modes:
        raise api.Unsupported("A TorchFunctionMode is left that was entered outside the trace.")
    mode, t.recording.function_modes = t.recording.function_modes[-1], t.recording.function_modes[:-1]
    return mode


table.add(torch.device.__enter__, lambda t, self, /: _push_mode(t, api.call(t, DefaultDevice, self)) or self)
table.add(torch.device.__exit__, lambda t, self, /, *exception: _pop_mode(t) and None)
table.add(
    _torch.len_torch_function_stack,
    lambda t: ConstantVariable(
        len(t.recording.modes.ambient.function_modes or ()) + len(t.recording.function_modes)
    ),
)
table.add(
    _torch.is_torch_function_mode_enabled,
    lambda t: ConstantVariable(bool(t.recording.modes.ambient.function_modes or t.recording.function_modes)),
)


@table.model(torch.get_default_device)
def _default_device(t: api.Tracer) -> Variable:
    devices = [mode for mode in t.recording.function_modes if mode.cls is DefaultDevice]
    return api.get_attribute(t, devices[-1], "device") if devices else api.query(t, torch.get_default_device)


def _overrides_torch(t: api.Tracer, /, *args: Variable) -> Variable:
    """The model of `has_torch_function`: whether a tensor subclass among `args` overrides torch's functions.

    Inlined library code asks this, and needs nothing special for plain tensors. Other overriders are refused.
    """
    if subclasses.takes_over(t, args):
        return TRUE
    for arg in args:
        if not issubclass(arg.cls, torch.Tensor) and attributes.lookup(t, arg.cls, "__torch_function__"):
            raise api.Unsupported(
                f"A {arg.cls.__name__} takes over torch's functions with `__torch_function__`."
            )
    if any(mode.cls is not DefaultDevice for mode in t.recording.function_modes):
        raise api.Unsupported(
            "Under a TorchFunctionMode, a function that is not one of "
            "torch's operations asks to be overridden."
        )
    return FALSE


table.model(_torch.has_torch_function_unary, _torch.has_torch_function_variadic)(_overrides_torch)
table.add(_torch.has_torch_function, lambda t, items, /: _overrides_torch(t, *api.unpack(t, items)))
