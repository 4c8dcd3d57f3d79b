"""The frame of real values for a driven function, and stand-in frames that make its calls look native."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NoReturn

import attrs

from .. import tracebacks
from ..bytecode.decoder import Instruction, decoded
from ..control.stretches import EMPTY
from ..locations import Location
from ..sizes.policy import Declared
from .program_state import ProgramState

_MOST_STAND_INS = 6


class _NativeCalls(threading.local):
    def __init__(self) -> None:
        self.pending: list[Callable[[], Any]] = []


_native = _NativeCalls()
# It has `_native` as a constant, since its globals and locals are the program's.
_CALL_NEXT = tracebacks.without_columns("(...).pending.pop()()").replace(co_consts=(_native,))


class FrameOwner:
    """What all LiveFrames of one function share: its decoded code, and stand-ins for its instructions."""

    def __init__(self, program: ProgramState, function: types.FunctionType) -> None:
        self.program, self.code, self._globals = program, decoded(function.__code__), function.__globals__
        self.stubs: dict[Instruction, Callable[..., Any]] = {}
        self.stand_ins: dict[Instruction, types.CodeType] = {}

    def new_stub(self, inst: Instruction) -> Callable[..., Any]:
        place = Location(self.code.real, inst.offset, None)
        return self.stubs.setdefault(inst, tracebacks.stub_for(place, self._globals))

    def new_stand_in(self, inst: Instruction, code: types.CodeType) -> types.CodeType:
        place = Location(self.code.real, inst.offset, None)
        return self.stand_ins.setdefault(inst, tracebacks.disguised(code, place))


@attrs.define(eq=False, weakref_slot=False, repr=False)
class LiveFrame:
    owner: FrameOwner
    function: Any  # The real one.
    locals: list[Any]
    stack: list[Any]
    inst: Instruction
    caller: Caller
    handled: BaseException | None = None
    is_plain: bool = False  # Until the next break, what it calls runs as plain Python too.
    steps: int = 0  # The instructions that it has run between its captures.
    gained_before: int = 0  # The program's `account.gained` when the call began.
    is_losing: bool = False  # It runs natively to the end of the loop's round, where CPython takes over.
    may_hand_over: bool = True
    shown_locals: dict[str, Any] | None = None

    def location(self) -> Location:
        return Location(self.owner.code.real, self.inst.offset, self.caller.location)

    def as_caller(self) -> Caller:
        return Caller(self.location(), self.caller.depth + 1, self.caller.declared, self)

    def do(self) -> Callable[..., Any]:
        """A function like `operator.call`, whose Python frame has this frame's name, line and globals."""
        return self.owner.stubs.get(self.inst) or self.owner.new_stub(self.inst)

    def named_locals(self) -> dict[str, Any]:
        code, found = self.owner.code, {}
        cells = {*code.real.co_cellvars, *code.real.co_freevars}
        for name, value in zip(code.names, self.locals):
            if name in cells and type(value) is types.CellType:
                value = contents_of(value)
            if value is not EMPTY:
                found[name] = value
        return found

    def builtin_locals(self) -> dict[str, Any]:
        """What `locals()` gives. Before CPython 3.13 that is one dict, which each call refreshes."""
        named = self.named_locals()
        if self.shown_locals is None or sys.version_info >= (3, 13):
            self.shown_locals = named
            self.may_hand_over &= sys.version_info >= (3, 13)
        for name in self.shown_locals.keys() & {*self.owner.code.names} - named.keys():
            del self.shown_locals[name]
        self.shown_locals.update(named)
        return self.shown_locals

    def catch(self, error: BaseException) -> bool:
        """Unwind the stack and jump to the current instruction's exception handler. False if it has none."""
        handler = self.owner.code.handler_at(self.inst.offset)
        if handler is not None:
            self.stack[handler.depth :] = [None, error] if handler.pushes_offset else [error]
            self.inst = self.owner.code.at(handler.target)
        return handler is not None


@attrs.frozen
class Caller:
    """The context of a driven call: the caller's location and frame, and the depth of nesting.

    `declared` has the Dims of the outermost call's tensors, by id.
    """

    location: Location | None
    depth: int
    declared: Declared
    frame: LiveFrame | types.FrameType | None = None


def call_beneath(
    frame: LiveFrame | types.FrameType | None, call: Callable[[], Any], shows_first: bool
) -> Any:
    """Run `call` under Python frames that imitate `frame` and its callers, with none of ours between.

    Loggers, warnings and `DataFrame.query` look up the stack for their lines and locals. A traceback keeps
    only the innermost of these frames, and only with `shows_first`.
    """
    calls, pending = [call], _native.pending
    while type(frame) is LiveFrame and len(calls) <= _MOST_STAND_INS:
        code = frame.owner.stand_ins.get(frame.inst) or frame.owner.new_stand_in(frame.inst, _CALL_NEXT)
        calls.append(functools.partial(eval, code, frame.function.__globals__, frame.named_locals()))
        frame = frame.caller.frame
    if type(frame) is types.FrameType:  # To read its locals would keep them alive.
        code = _stand_in_for(frame.f_code, frame.f_code.co_filename, frame.f_lasti)
        calls.append(functools.partial(eval, code, frame.f_globals, {}))
    depth, hidden = len(pending), len(calls) - shows_first
    pending += calls
    del calls, call
    try:
        return pending.pop()()
    except BaseException as error:
        # Each caller adds its own entry when the error comes to it.
        for _ in range(hidden):
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        raise
    finally:
        del pending[depth:]


@functools.lru_cache(maxsize=256)
def _stand_in_for(code: types.CodeType, file: str, offset: int) -> types.CodeType:
    """Code that makes the next pending call, while it appears to be `code` at `offset`.

    `file` is only part of the cache key, since code objects of different files can be equal.
    """
    return tracebacks.disguised(_CALL_NEXT, Location(code, offset, None))


def contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return EMPTY


def binder_for(code: types.CodeType) -> types.CodeType:
    """A code object with the parameters of `code`, which returns them as a dict, to bind arguments."""
    shell, flags = (lambda: locals()).__code__, code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    count = code.co_argcount + code.co_kwonlyargcount + flags.bit_count()
    return shell.replace(
        co_argcount=code.co_argcount,
        co_posonlyargcount=code.co_posonlyargcount,
        co_kwonlyargcount=code.co_kwonlyargcount,
        co_varnames=code.co_varnames[:count],
        co_nlocals=count,
        co_flags=shell.co_flags | flags,
    )


def reraise(error: BaseException) -> NoReturn:
    """Raise an error again without changing its `__context__`."""
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context


def while_handling(error: BaseException, action: Callable[..., Any], *args: Any) -> Any:
    """Do `action` with `error` as what `sys.exception()` gives."""
    traceback = error.__traceback__
    try:
        reraise(error)
    except BaseException:
        error.__traceback__ = traceback or error.__traceback__
        return action(*args)
