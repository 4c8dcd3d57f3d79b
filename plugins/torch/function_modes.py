"""TorchFunctionMode regions that the trace enters. The mode's method is inlined for each operation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...core import _torch
from ...core import plugin_api as api
from ...core.protocol import folding
from ...core.tensors import inputs
from ...variables import TensorVariable, Variable


class _Intercepted(BaseException):
    pass


class _Probe(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Intercepted(func, types, args, kwargs or {})


def as_torch_passes_it(
    t: api.Tracer, function: Any, args: Sequence[Variable], kwargs: dict[str, Variable]
) -> tuple[Any, Any, Any, Any] | None:
    """The `(func, types, args, kwargs)` that `__torch_function__` gets for this call, or None if not called.

    It asks torch, since `x + y` arrives as `Tensor.add`, and defaults may be filled in.
    """
    bridge, made = folding.Bridge(t, proxies=False), {}

    def stand_in(value: Variable) -> Any:
        if issubclass(value.cls, torch.Tensor):
            if id(value) not in made:
                meta = inputs.meta_of(t, value) if isinstance(value, TensorVariable) else None
                shape, dtype = ([1] * len(meta.shape), meta.dtype) if meta else ([1], None)
                made[id(value)] = torch.empty(shape, dtype=dtype, device="meta")
                bridge.origins[id(made[id(value)])] = made[id(value)], value
            return made[id(value)]
        if value.cls in (tuple, list):
            return value.cls(map(stand_in, api.unpack(t, value)))
        return bridge.over(value)

    real_args, real_kwargs = (
        [stand_in(arg) for arg in args],
        {name: stand_in(arg) for name, arg in kwargs.items()},
    )
    try:
        with _Probe(), contextlib.suppress(Exception):
            function(*real_args, **real_kwargs)
    except _Intercepted as seen:
        func, types, *rest = seen.args
        if type(func).__name__ == "method-wrapper":
            callee: Variable = api.get_attribute(t, api.pinned(t, func.__self__), func.__name__)
        else:
            callee = api.pinned(t, func)
        return callee, *[bridge.back(part, pin=True) for part in (tuple(types), tuple(rest[0]), rest[1])]  # type: ignore[return-value]
    return None


def dispatch(
    t: api.Tracer,
    function: Any,
    beneath: Callable[..., Variable],
    args: Sequence[Variable],
    kwargs: dict[str, Variable],
) -> Variable:
    """Trace a call through the innermost TorchFunctionMode, which is switched off while its method runs.

    If torch does not show this call to modes, the model `beneath` runs instead.
    """
    passed, modes = as_torch_passes_it(t, function, args, kwargs), t.recording.function_modes
    t.recording.function_modes = modes[:-1] if passed else ()
    try:
        result = (
            api.call_method(t, modes[-1], "__torch_function__", *passed)
            if passed
            else beneath(t, *args, **kwargs)
        )
    finally:
        t.recording.function_modes = modes
    if passed and result.cls is type(NotImplemented):
        raise api.Unsupported("A TorchFunctionMode returns NotImplemented.")
    return result


def through_modes(function: Any, model: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Any:
        if t.thread.intercept and (result := t.thread.intercept(t, function, model, args, kwargs)):
            return result
        return (
            dispatch(t, function, model, args, kwargs)
            if t.recording.function_modes
            else model(t, *args, **kwargs)
        )

    return guarded


class DefaultDevice(TorchFunctionMode):
    """The mode that `with torch.device(...)` enters: it gives tensor constructors a default `device`.

    It is traced like a mode of the user's.
    """

    constructors = frozenset(_torch.device_constructors())

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self.constructors and kwargs.get("device") is None:
            kwargs["device"] = self.device
        return func(*args, **kwargs)


def are_active(t: api.Tracer) -> bool:
    return bool(t.recording.function_modes)


@contextlib.contextmanager
def unseen(t: api.Tracer) -> Iterator[None]:
    """Switch off the trace's TorchFunctionModes, around a call that torch does not show to modes."""
    active, t.recording.function_modes = t.recording.function_modes, ()
    try:
        yield
    finally:
        t.recording.function_modes = active


def stored_items(t: api.Tracer, sequence: Variable) -> list[Variable]:
    """The items of a list or a tuple as torch's C++ reads them, without a subclass's `__iter__`."""
    base: Any = list if issubclass(sequence.cls, list) else tuple
    return api.unpack(t, sequence if sequence.cls is base else api.call(t, base.__iter__, sequence))
