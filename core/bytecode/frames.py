"""The interpreter's frames, and the binding of a call's arguments to the locals of a new one."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from ...variables import (
    CellVariable,
    ConstDictVariable,
    MethodVariable,
    Source,
    TupleVariable,
    UserFunctionVariable,
    Variable,
)
from ...variables.sources import ATTRIBUTE, CELL, PINNED
from ...variables.values import UNREAD
from .. import _torch
from ..heap import reads
from ..ir.guards import IS
from ..locations import Location, is_library
from ..protocol import dicts, exceptions
from . import interpreter
from .decoder import Code, Instruction, decoded

if TYPE_CHECKING:
    from ..tracer import Tracer

CODE, DEFAULTS, KWDEFAULTS, NAME, QUALNAME = (
    vars(types.FunctionType)[name]
    for name in ("__code__", "__defaults__", "__kwdefaults__", "__name__", "__qualname__")
)
_MODULE_CALL = _torch.module_call_impl.__code__


@attrs.define(eq=False, weakref_slot=False, repr=False)
class Frame:
    function: UserFunctionVariable
    code: Code
    locals: list[Any]  # None where a name is unbound.
    stack: list[Any]  # None for the empty half of a call's (callable, self) pair.
    inst: Instruction
    caller: Frame | None = None
    called_from: Location | None = None
    namespace: Variable | None = None  # Of a class body.
    snapshot: ConstDictVariable | None = None  # Before 3.13, the one dict that `locals()` refreshes.
    suspended: bool = False
    delegation: Instruction | None = None  # Where a `yield from` goes on when its delegate ends.

    def location(self) -> Location:
        if self.called_from is None and self.caller is not None:
            self.called_from = self.caller.location()
        real = self.code.real
        if real is _MODULE_CALL:
            module = getattr(self.locals[0], "content", self.locals[0])
            return Location(real, self.inst.offset, self.called_from, (module.source, module.cls))
        return Location(real, self.inst.offset, self.called_from)

    def outermost_cleanup(self) -> Location | None:
        """The location, in the outermost frame that has one, of a `with` that must clean up on an error.

        Frames of libraries do not count, nor do `nullcontext` and torch's managers, which only switch modes.
        """
        found = self.caller.outermost_cleanup() if self.caller else None
        if found or (self.caller and is_library(self.code.real.co_filename)):
            return found
        offset = self.inst.offset
        while (handler := self.code.handler_at(offset)) is not None:
            offset, below = handler.target, self.stack[: handler.depth] * handler.pushes_offset
            exit_method = next(filter(None, reversed(below)), None)
            if type(exit_method) is MethodVariable and not _only_switches_modes(exit_method.receiver.cls):
                return self.location()
        return None


def _only_switches_modes(manager: type) -> bool:
    return manager is contextlib.nullcontext or manager.__module__.startswith("torch.")


def prepare(t: Tracer, function: UserFunctionVariable) -> Code:
    """Read and guard the code, globals and closure of an outside function, and return its decoded code."""
    real, source = function.real, function.source
    assert source is not None
    function.globals, function.builtins = reads.read_globals(t, real)
    if not function.globals.fixed:
        t.guards.add(Source(ATTRIBUTE, source, "__code__"), IS, real.__code__)
    if source.form is not PINNED:
        t.guards.add(Source(ATTRIBUTE, source, "__globals__"), IS, real.__globals__)
    function.closure = []
    for index, (cell, name) in enumerate(zip(real.__closure__ or (), real.__code__.co_freevars)):
        function.closure.append(reads.read(t, cell, Source(CELL, source, index, name)))  # type: ignore[arg-type]
    code = function.code = decoded(real.__code__)
    return code


def code_of(t: Tracer, function: UserFunctionVariable) -> Code:
    return function.code or prepare(t, function)


def make_frame(
    t: Tracer, function: UserFunctionVariable, args: list[Variable], kwargs: dict[str, Variable]
) -> Frame:
    code = function.code or prepare(t, function)
    if len(args) == code.plain_count and not kwargs:
        return Frame(function, code, args + code.padding, [], code.entry)
    return Frame(function, code, _bind(t, function, args, kwargs), [], code.entry)


def inline(
    t: Tracer, function: UserFunctionVariable, args: list[Variable], kwargs: dict[str, Variable]
) -> Variable:
    frame = make_frame(t, function, args, kwargs)
    return interpreter.run(t, frame, frame.inst)


def _bind(
    t: Tracer, function: UserFunctionVariable, args: list[Variable], kwargs: dict[str, Variable]
) -> list[Any]:
    code = code_of(t, function)
    count, named, given = code.argument_count, code.named_count, len(args)
    values: list[Any] = args[:count] + [None] * (count - given) + code.padding
    if code.takes_args:
        values[named] = TupleVariable(tuple, tuple(args[count:]))
    elif given > count:
        raise _bad_call(t, function, args, kwargs)
    extra = {}
    for name, value in kwargs.items():
        index = code.positions.get(name)
        if index is None and code.takes_kwargs:
            extra[name] = value
        elif index is None or values[index] is not None:
            raise _bad_call(t, function, args, kwargs)
        else:
            values[index] = value
    if code.takes_kwargs:
        values[named + code.takes_args] = ConstDictVariable(dict, extra)
    for index in range(min(given, count), named):
        if values[index] is None:
            values[index] = _default(t, function, index)
            if values[index] is None:
                raise _bad_call(t, function, args, kwargs)
    return values


def _default(t: Tracer, function: UserFunctionVariable, index: int) -> Variable | None:
    code = code_of(t, function)
    from_end = code.argument_count - index
    if from_end > 0:
        defaults = getattr(reads.read_slot(t, function, DEFAULTS), "items", ())
        return defaults[-from_end] if from_end <= len(defaults) else None
    by_name = reads.read_slot(t, function, KWDEFAULTS)
    return dicts.lookup(t, by_name, code.names[index]) if isinstance(by_name, ConstDictVariable) else None


def signature_only(code: types.CodeType, defaults: Any, kwdefaults: Any, name: str) -> Callable[..., None]:
    """A real function with the parameters of `code` and no body, so that CPython words a bad call's error."""
    flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    empty = (lambda: None).__code__
    shell = empty.replace(
        co_argcount=code.co_argcount,
        co_posonlyargcount=code.co_posonlyargcount,
        co_kwonlyargcount=code.co_kwonlyargcount,
        co_varnames=code.co_varnames,
        co_nlocals=code.co_nlocals,
        co_flags=empty.co_flags | flags,
    )
    function = types.FunctionType(shell, {}, None, defaults)
    function.__kwdefaults__, function.__qualname__ = kwdefaults, name
    return function


def _bad_call(
    t: Tracer, function: UserFunctionVariable, args: list[Variable], kwargs: dict[str, Variable]
) -> BaseException:
    code = code_of(t, function)
    defaults = getattr(reads.read_slot(t, function, DEFAULTS), "items", None)
    kwdefaults = {
        code.names[i]: None for i in range(code.argument_count, code.named_count) if _default(t, function, i)
    }
    name = getattr(reads.read_slot(t, function, QUALNAME), "value", code.real.co_qualname)
    try:
        signature_only(code.real, defaults, kwdefaults, name)(*args, **kwargs)
    except TypeError as error:
        return exceptions.error(t, TypeError, str(error))
    raise AssertionError(f"CPython accepts a call to {name} that we do not")


def new_cell(content: Variable | None) -> CellVariable:
    return CellVariable(types.CellType, content, UNREAD)


def run_body(t: Tracer, function: UserFunctionVariable, namespace: Variable) -> Variable:
    """Run a class body, or code for `exec`, whose names live in `namespace`."""
    frame = make_frame(t, function, [], {})
    frame.namespace = namespace
    return interpreter.run(t, frame, frame.inst)
