"""Quick models of `nn.Module.__call__` and `__getattr__`, which are half of the bytecode that a network runs.

They make the same guarded reads as torch's code, and inline that code in any unusual case, such as a hook.
"""

from __future__ import annotations

import dis
from collections import OrderedDict
from typing import Any

import torch

from ...core import _torch
from ...core import plugin_api as api
from ...core.bytecode import frames, interpreter
from ...core.protocol import attributes, calls, dicts
from ...variables import ConstantVariable, MethodVariable, UserFunctionVariable, Variable
from ...variables.values import NONE

table = api.ModelTable()
Module: Any = torch.nn.Module

_TABLES = "_parameters", "_buffers", "_modules"
_HOOKS = "_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks"
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in _HOOKS)
_GET, _OUTER, _INNER = Module.__getattr__, _torch.module_wrapped_call_impl, _torch.module_call_impl
_REGISTER = Module.register_buffer
_BUFFER_HOOKS = _REGISTER.__globals__["_global_buffer_registration_hooks"]
_CODES = {function: function.__code__ for function in (_GET, _OUTER, _INNER, _REGISTER)}
_FORWARD_CALL = next(
    step.offset for step in dis.get_instructions(_INNER) if step.opname == "CALL_FUNCTION_EX"
)


def _original(t: api.Tracer, function: Any) -> tuple[UserFunctionVariable, bool]:
    """The function's Variable, and whether its code is still what torch gave it."""
    variable: Any = t.heap.outside.get(id(function)) or api.pinned(t, function)
    return variable, (variable.code or frames.prepare(t, variable)).real is _CODES[function]


def _get_attribute(t: api.Tracer, self: Any, name: Variable, /) -> Variable:
    function, untouched = _original(t, _GET)
    if (
        untouched
        and type(name) is ConstantVariable
        and attributes.class_of(t, self).getter is attributes.generic_get
    ):
        for key in _TABLES:
            entries: Any = self.dict and dicts.lookup(t, self.dict, key)
            if entries is None or entries.cls is not dict:
                break
            found = dicts.lookup(t, entries, name.value)
            if found is not None:
                return found
    return frames.inline(t, function, [self, name], calls.NO_KEYWORDS)


def _all_empty(t: api.Tracer, tables: Any) -> bool:
    for hooks in tables:
        if hooks is None or hooks.cls not in (OrderedDict, dict) or not dicts.is_empty(t, hooks):
            return False
    return True


def _call(t: api.Tracer, self: Variable, /, *args: Variable, **kwargs: Variable) -> Variable:
    outer, untouched = _original(t, _OUTER)
    kind = attributes.class_of(t, self)
    if untouched and attributes.getter_of(t, kind) is attributes.generic_get:
        method: Any = attributes.generic_get(t, kind, self, "_call_impl")
        if (
            attributes.generic_get(t, kind, self, "_compiled_call_impl") is NONE
            and type(method) is MethodVariable
            and method.function is t.heap.outside.get(id(_INNER))
            and method.receiver is self
            and _original(t, _INNER)[1]
            and _all_empty(t, [attributes.generic_get(t, kind, self, name) for name in _HOOKS])
            and _all_empty(t, [dicts.lookup(t, outer.globals, name) for name in _GLOBAL_HOOKS])
        ):
            inner: Any = method.function
            frame = frames.Frame(inner, inner.code, [self], [], inner.code.at(_FORWARD_CALL))
            return interpreter.beneath(
                t, frame, lambda: calls.call(t, api.get_attribute(t, self, "forward"), list(args), kwargs)
            )
    return frames.inline(t, outer, [self, *args], kwargs)


def _replaces_a_scratch_buffer(self: Any, name: Any, tensor: Any, persistent: Any = True) -> bool:
    is_scratch = not persistent and name in self._non_persistent_buffers_set and name in self._buffers
    if is_usual := is_scratch and isinstance(tensor, torch.Tensor) and not _BUFFER_HOOKS:
        self._buffers[name] = tensor
    return is_usual


@table.model(_REGISTER)
def _register_buffer(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
    """The model of `Module.register_buffer`. In an export it replaces a non-persistent buffer directly.

    torch's code calls `hasattr` on the old buffer, which an export would take for a use of that buffer.
    """
    function, untouched = _original(t, _REGISTER)
    if untouched and t.options.exporting:
        if api.known_truth(t, api.call(t, _replaces_a_scratch_buffer, *args, **kwargs)):
            return NONE
    return frames.inline(t, function, list(args), kwargs)


# Install the models only if torch's code reads the names that they expect. Otherwise it is always inlined.
if _GET.__code__.co_names[0] == "__dict__" and set(_TABLES) <= set(_GET.__code__.co_consts):
    table.add(_GET, _get_attribute)
_JIT_TEST = "_is_tracing" if "_is_tracing" in _INNER.__code__.co_names[:4] else "_get_tracing_state"
_FIRST_READS = {"torch", "_C", _JIT_TEST, "_slow_forward", "forward", *_HOOKS, *_GLOBAL_HOOKS}
if set(_INNER.__code__.co_names[: len(_FIRST_READS)]) == _FIRST_READS and _OUTER.__code__.co_names == (
    "_compiled_call_impl",
    "_call_impl",
):
    table.add(_OUTER, _call)
