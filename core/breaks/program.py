"""A compiled program: its entries, the plans of the functions that have breaks, and what it has met."""

from __future__ import annotations

import functools
import inspect
import os
import types
import weakref
from collections.abc import Callable
from typing import Any

import attrs
import torch

from .. import _torch, costs, locations, tracebacks
from ..cache import Settings
from ..capture import Capture, Recapture
from ..control.stretches import Interruption
from ..errors import TooManyCaptures, TraceError, Unsupported, name_the_users_call
from ..ir import modes
from ..ir.graph import Graph
from ..locations import Location
from ..options import Options
from ..signatures import title_of, underlying
from ..sizes.policy import Declared
from ..tiers.cuts import forget_units
from ..tiers.target import Target
from . import driver
from .frames import Caller, LiveFrame
from .parts import KeepsChanging, Part
from .plans import Plan
from .records import Break, totals

_MOST_DEPTH = 32  # A driven call takes several of Python's frames.
_MOST_PLANS = 2000
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_TORCHS_INSIDES = tuple(
    _TORCH + name for name in ("_", "autograd", "serialization", "utils/data", "overrides")
)
_LOOK_AT_FRAMES = frozenset({"_getframe", "currentframe", "breakpoint", "set_trace"})
_NEED_REAL_LOCALS = frozenset({"exec", "builtins"})
_NOT_PLAIN = inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TYPE_CALL = vars(type)["__call__"]
_programs: weakref.WeakSet[Program] = weakref.WeakSet()


@attrs.frozen(kw_only=True)
class CompileSettings(Settings):
    fullgraph: bool
    arguments: dict[str, Any]  # Those of `compile` that give these settings.

    def limit_that_is_set(self) -> int | None:
        """On the captures of each part, by an argument or in torch's settings."""
        return self.arguments["max_captures"] or _torch.controls.changed_setting("recompile_limit")  # type: ignore[no-any-return]

    def target(self, graph: Graph) -> Target:
        target = Target.of(
            self.backend, self.arguments["background"], self.share_blocks, not self.fullgraph, graph
        )
        return attrs.evolve(target, plugins=self.plugins(), mode=self.arguments["mode"])


class Program:
    def __init__(self, settings: CompileSettings) -> None:
        self.settings, self.may_break = settings, not settings.fullgraph
        self.entries: weakref.WeakSet[Entry] = weakref.WeakSet()
        self.reset()

    def reset(self) -> None:
        self.captures: list[Capture] = []
        self.account = costs.Account()
        self.breaks: dict[tuple[str, int], Break] = {}
        self._quiet: set[tuple[str, int]] = set()  # Lines whose breaks only follow from others.
        self._plans: dict[tuple[int, int], Plan | None] = {}
        self._marks: dict[int, tuple[types.CodeType, set[int]]] = {}
        for entry in self.entries:
            entry.reset()

    def listen_for_reset(self) -> None:
        _programs.add(self)
        _torch.told_of_reset[id(_programs)] = types.SimpleNamespace(reset=_reset_all)

    def marks_of(self, code: types.CodeType) -> set[int]:
        """The offsets of the instructions that are run as plain Python."""
        return self._marks.setdefault(id(code), (code, set()))[1]

    def note_capture(self, capture: Capture, part: Part) -> None:
        totals.graphs += capture._computes
        capture._title = part.name
        if capture._computes or type(part) is Entry:
            self.captures.append(capture)

    def note_refusal(
        self, refusal: Unsupported, above: Location | None, is_certain: bool, is_consequence: bool = False
    ) -> None:
        """If it `is_certain`, it does not come of tracing both sides of a branch, so each callee has it."""
        places = list(refusal.location.outward()) if refusal.location else []
        for place in places:
            if is_certain or isinstance(refusal, KeepsChanging):
                self.marks_of(place.code).add(place.offset)
        if places and is_consequence:
            self._quiet.add((places[-1].file, places[-1].line))
        elif places and type(refusal) is not Interruption:
            self.note_break(refusal, places[0], above)

    def note_break(self, refusal: TraceError, place: Location, above: Location | None) -> None:
        places = list(place.outward())
        if (places[-1].file, places[-1].line) in self._quiet and places[0].in_program()[0] is not places[-1]:
            if all(locations.is_library(inner.file) for inner in places[:-1]):
                return
        for inner in reversed(places):
            above = attrs.evolve(inner, caller=above)
        assert above is not None
        refusal.location, user = above, above.in_user_code()
        if (key := (user.file, user.line)) not in self.breaks and key not in self._quiet:
            name_the_users_call(refusal)
            self._list(key, Break(user, refusal.reason))

    def note_decision(self, reason: str, place: Location) -> None:
        """It is listed beside any break on the same line."""
        user = place.in_user_code()
        self._list((user.file, -user.line), Break(user, reason))

    def _list(self, key: tuple[str, int], found: Break) -> None:
        self.breaks[key] = totals.breaks[key] = found
        _torch.controls.log("graph_breaks", lambda: f"Graph break at {found}")

    def driven(self, callee: Any, caller: LiveFrame | Caller) -> Any:
        """What to call in place of `callee`, so that tracing goes on inside it."""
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
        plan = self._plan_for(function)
        if plan is None:
            return function
        # A checkpoint needs the same graphs when it runs its block again.
        if plan.driving.calls_to_skip and not (plan.driving.is_for_loss and _torch.has_saved_tensor_hooks()):
            plan.driving.calls_to_skip = max(plan.driving.calls_to_skip - 1, 0)
            if plan.driving.is_for_loss and not plan.has_told_of_loss:
                plan.note_loss(Location(function.__code__, 0, caller.location))
            return function
        return functools.partial(driver.call, plan, function, caller)

    def _plan_for(self, function: types.FunctionType) -> Plan | None:
        key = id(function.__code__), id(function.__globals__)
        if key not in self._plans and len(self._plans) < _MOST_PLANS:
            self.marks_of(function.__code__)  # It keeps the code, and so its id.
            plan = Plan(self, function) if self._is_worth_driving(function) else None
            self._plans[key] = plan if plan and plan.can_be_stepped else None
        return self._plans.get(key)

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
        elif plan := self._plan_for(function):
            inner = functools.partial(driver.call, plan, function, caller, module)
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


def _reset_all() -> None:
    forget_units()
    for program in list(_programs):
        program.reset()


class Entry(Part):
    """A callable that is captured whole until a call is refused. Such calls are driven from then on."""

    def __init__(self, program: Program, fn: Callable[..., Any]) -> None:
        super().__init__(program, fn, program.settings.arguments["name"] or title_of(fn))
        self.was_called = False  # Under a stance.
        self.forced: dict[object, Entry] = {}  # By the backend that a stance forces.
        program.entries.add(self)

    def _search(self, args: Any, kwargs: Any, options: Options, why: Recapture | None) -> Capture | None:
        try:
            self._require_room(why)
            return self._attempt(self.fn, args, kwargs, options, why)
        except Unsupported as refusal:
            self._require_leave_to_break(refusal)
            self.is_closed = True
            self.is_full = type(refusal) is TooManyCaptures and bool(
                self.program.settings.limit_that_is_set()
            )
            if not refusal._born:  # Otherwise a Site finds the line.
                self.program.note_refusal(refusal, None, not self.has_branched)
            return None

    def _place(self, args: tuple[Any, ...]) -> Location | None:
        function, _ = underlying(self.fn)
        return function and Location(function.__code__, 0, None)

    def _uncaptured(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self.is_closed or self.has_declined) or self.is_full or modes.is_intercepted():
            return self._plainly(args, kwargs)
        declared = (
            self._declared(args, kwargs)
            if self.settings.dynamic_shapes or _torch.controls.specs_module()
            else Declared()
        )
        caller = Caller(None, 0, declared, tracebacks.programs_frame(1))
        return self.program.driven(self.fn, caller)(*args, **kwargs)

    def _plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.fn(*args, **kwargs)
