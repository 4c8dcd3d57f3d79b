"""A program under `compile`: its entry points, and the choice of which functions under them to drive."""

from __future__ import annotations

import functools
import inspect
import os
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch, locations, tracebacks
from ..capture import Capture, Recapture
from ..errors import TooManyCaptures, Unsupported
from ..ir import modes
from ..locations import Location
from ..options import Options
from ..signatures import title_of, underlying
from ..sizes.policy import Declared
from ..tiers.piece_graph import forget_units
from . import driver
from .caches import BreakingCache
from .driven_functions import DrivenFunction
from .live_frames import Caller, LiveFrame
from .program_state import CompileSettings, ProgramState

_MOST_DEPTH = 32  # A driven call takes several of Python's frames.
_MOST_FUNCTIONS = 2000
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_TORCHS_INSIDES = tuple(
    _TORCH + name for name in ("_", "autograd", "serialization", "utils/data", "overrides")
)
_LOOK_AT_FRAMES = frozenset({"_getframe", "currentframe", "breakpoint", "set_trace"})
_NEED_REAL_LOCALS = frozenset({"exec", "builtins"})
_NOT_PLAIN = inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TYPE_CALL = vars(type)["__call__"]
_programs: weakref.WeakSet[Program] = weakref.WeakSet()


class Program(ProgramState):
    def __init__(self, settings: CompileSettings) -> None:
        self.entries: weakref.WeakSet[CallCache] = weakref.WeakSet()
        super().__init__(settings)

    def reset(self) -> None:
        super().reset()
        self._functions: dict[tuple[int, int], DrivenFunction | None] = {}
        for entry in self.entries:
            entry.reset()

    def listen_for_reset(self) -> None:
        _programs.add(self)
        _torch.told_of_reset[id(_programs)] = types.SimpleNamespace(reset=_reset_all)

    def driven(self, callee: Any, caller: LiveFrame | Caller) -> Any:
        kind = type(callee)
        if kind is types.BuiltinFunctionType:
            return callee
        if isinstance(caller, LiveFrame):
            if caller.is_plain or caller.caller.depth >= _MOST_DEPTH or modes.is_intercepted():
                return callee
            caller = caller.as_caller()
        if kind is types.FunctionType:
            return self._function(callee, caller)
        if kind is types.MethodType:
            inner = self.driven(callee.__func__, caller)
            return callee if inner is callee.__func__ else functools.partial(inner, callee.__self__)
        if kind is functools.partial:
            return functools.partial(self.driven(callee.func, caller), *callee.args, **callee.keywords)
        method = _special_method(kind, "__call__")
        if method is _TYPE_CALL:
            init = _special_method(callee, "__init__")
            if type(init) is types.FunctionType and self._function(init, caller) is not init:
                return functools.partial(self._construct, callee, caller)
        elif type(method) is types.FunctionType and (inner := self._function(method, caller)) is not method:
            return functools.partial(inner, callee)
        return callee

    def _function(self, function: types.FunctionType, caller: Caller) -> Any:
        if function is _torch.module_wrapped_call_impl or function is _torch.module_call_impl:
            return functools.partial(self._call_module, function, caller)
        driven = self._driven_function(function)
        if driven is None:
            return function
        # A checkpoint needs the same graphs when it runs its block again.
        if driven.driving.calls_to_skip and not (
            driven.driving.is_for_loss and _torch.has_saved_tensor_hooks()
        ):
            driven.driving.calls_to_skip = max(driven.driving.calls_to_skip - 1, 0)
            if driven.driving.is_for_loss and not driven.has_told_of_loss:
                driven.note_loss(Location(function.__code__, 0, caller.location))
            return function
        return functools.partial(driver.call, driven, function, caller)

    def _driven_function(self, function: types.FunctionType) -> DrivenFunction | None:
        key = id(function.__code__), id(function.__globals__)
        if key not in self._functions and len(self._functions) < _MOST_FUNCTIONS:
            self.marks_of(function.__code__)  # It keeps the code, and so its id.
            driven = DrivenFunction(self, function) if self._is_worth_driving(function) else None
            self._functions[key] = driven if driven and driven.can_be_stepped else None
        return self._functions.get(key)

    def _is_worth_driving(self, function: types.FunctionType) -> bool:
        code, file = function.__code__, function.__code__.co_filename
        if code.co_flags & _NOT_PLAIN or not code.co_flags & inspect.CO_OPTIMIZED:
            return False
        if (_LOOK_AT_FRAMES | _NEED_REAL_LOCALS) & {*code.co_names} or type(function.__globals__) is not dict:
            return False
        if locations.is_standard(file):  # Only a decorator leads on to the program's code.
            return "__wrapped__" in vars(function) and not inspect.isgeneratorfunction(function.__wrapped__)  # type: ignore[attr-defined]
        is_inside = file.startswith(_TORCHS_INSIDES) or locations.is_ours(file)
        return not is_inside and self.settings.plugins().model(function).value is None

    def _call_module(self, function: Any, caller: Caller, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is _torch.module_wrapped_call_impl:
            inner = module._compiled_call_impl or self.driven(module._call_impl, caller)
        elif not _torch.has_hooks(module):
            inner = self.driven(module.forward, caller)
        elif driven := self._driven_function(function):
            inner = functools.partial(driver.call, driven, function, caller, module)
        else:
            inner = functools.partial(function, module)
        return inner(*args, **kwargs)

    def _construct(self, cls: Any, caller: Caller, /, *args: Any, **kwargs: Any) -> Any:
        made = cls.__new__(cls, *args, **kwargs)
        if cls in type(made).__mro__:
            init = _special_method(type(made), "__init__").__get__(made, type(made))
            if (result := self.driven(init, caller)(*args, **kwargs)) is not None:
                raise TypeError(f"__init__() should return None, not '{type(result).__name__}'")
        return made


def _special_method(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def _are_breaks_forbidden() -> bool:
    names, flag = _torch.controls.flag_for_breaks()
    return bool(names.get(flag))


def _reset_all() -> None:
    forget_units()
    for program in list(_programs):
        program.reset()


class CallCache(BreakingCache):
    """The cache of a callable given to `compile`, which captures each call whole until one is refused.

    From then on, a call that matches no capture is driven, with graph breaks.
    """

    is_whole_call = True
    program: Program

    def __init__(self, program: Program, fn: Callable[..., Any]) -> None:
        super().__init__(program, fn, program.settings.arguments["name"] or title_of(fn))
        self.was_called = False  # Tracked for `torch.compiler.set_stance`.
        self._broke_where_forbidden = False  # Then the break is in a region that allows it again.
        self.forced: dict[object, CallCache] = {}  # By the backend that a stance forces.
        program.entries.add(self)

    def _search(self, args: Any, kwargs: Any, options: Options, why: Recapture | None) -> Capture | None:
        try:
            self._require_room(why)
            return self._attempt(self.fn, args, kwargs, options, why)
        except Unsupported as refusal:
            self._require_leave_to_break(refusal)
            self.is_closed, self._broke_where_forbidden = True, _are_breaks_forbidden()
            self.is_full = type(refusal) is TooManyCaptures and bool(
                self.program.settings.limit_that_is_set()
            )
            if not refusal._born:  # Otherwise a StretchCache finds the line.
                self.program.note_refusal(refusal, None, not self.has_branched)
            return None

    def _place(self, args: tuple[Any, ...]) -> Location | None:
        function, _ = underlying(self.fn)
        return function and Location(function.__code__, 0, None)

    def _uncaptured(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self.is_closed or self.has_declined) or self.is_full or modes.is_intercepted():
            return self._plainly(args, kwargs)
        if self.is_closed and _are_breaks_forbidden() and not self._broke_where_forbidden:
            self.program.reset()  # A new trace finds out whether the break is one that is forbidden.
            return self.call(args, kwargs)
        declared = (
            self._declared(args, kwargs)
            if self.settings.dynamic_shapes or _torch.controls.specs_module()
            else Declared()
        )
        caller = Caller(None, 0, declared, tracebacks.programs_frame(1))
        return self.program.driven(self.fn, caller)(*args, **kwargs)

    def _plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.fn(*args, **kwargs)
