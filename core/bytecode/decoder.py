"""Code objects as linked instructions. Each is decoded once, when it is first reached."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dis import opname
from types import CodeType
from typing import Any, TypeVar

import attrs

from ...variables import ConstantVariable, SetVariable, SliceVariable, TupleVariable, Variable
from ...variables.values import NONE
from . import versions

F = TypeVar("F", bound=Callable[..., Any])

# The interpreter's loop runs these instructions inline. All others are HANDLED, and go to a handler.
HANDLED, LOAD_FAST, LOAD_CONST, STORE_FAST, PUSH_NULL, POP_TOP, RETURN_VALUE, LOOP = range(8)
INLINE = {"LOAD_FAST": LOAD_FAST, "LOAD_CONST": LOAD_CONST, "STORE_FAST": STORE_FAST, "PUSH_NULL": PUSH_NULL}
INLINE |= {"POP_TOP": POP_TOP, "RETURN_VALUE": RETURN_VALUE, "LOOP": LOOP}
HANDLERS: dict[str, Callable[..., Any]] = {}

_MOST_CODES = 10_000
_codes: dict[int, Code] = {}


def handles(*names: str) -> Callable[[F], F]:
    """Register the decorated function as `handler(tracer, frame, stack, argument)` for these instructions.

    A handler returns the instruction to jump to, or None to go on to the next.
    """

    def register(handler: F) -> F:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


@attrs.define(eq=False, weakref_slot=False, repr=False)
class Instruction:
    offset: int
    name: str = ""
    op: int = HANDLED
    run: Any = None
    arg: Any = None
    next: Any = None

    def __repr__(self) -> str:
        return f"<{self.offset} {self.name}>"


@attrs.frozen(eq=False)
class Handler:
    """A row of a code object's exception table: a range of offsets, and where an exception in it jumps."""

    start: int
    end: int
    target: int
    depth: int
    pushes_offset: bool


def constant(value: Any) -> Variable:
    kind = type(value)
    if kind is tuple:
        return TupleVariable(tuple, tuple(map(constant, value)))
    if kind is frozenset:
        return SetVariable(frozenset, value)
    if kind is slice:
        return SliceVariable(slice, (constant(value.start), constant(value.stop), constant(value.step)))
    return NONE if value is None else ConstantVariable(value)


def _step(offset: int, name: str, arg: Any, following: Any, into: Instruction | None = None) -> Instruction:
    inst = into or Instruction(offset)
    inst.name, inst.next = name, following
    inst.arg = constant(arg) if name == "LOAD_CONST" else arg
    inst.run, inst.op = HANDLERS.get(name), INLINE.get(name, HANDLED)
    return inst


def _decode_and_retry(t: Any, frame: Any, stack: Any, inst: Instruction) -> Instruction:
    frame.code.decode(inst)
    t.thread.instructions -= 1
    return inst


class Code:
    def __init__(self, real: CodeType) -> None:
        self.real = real
        self.bytes = real.co_code
        self.instructions: dict[int, Instruction] = {}
        self.handlers: list[Handler] | None = None
        self.flow: Any = None
        cells = [name for name in real.co_cellvars if name not in real.co_varnames]
        self.names = (*real.co_varnames, *cells, *real.co_freevars)
        self.argument_count = real.co_argcount
        self.named_count = real.co_argcount + real.co_kwonlyargcount
        self.takes_args = bool(real.co_flags & inspect.CO_VARARGS)
        self.takes_kwargs = bool(real.co_flags & inspect.CO_VARKEYWORDS)
        self.positions = {
            self.names[index]: index for index in range(real.co_posonlyargcount, self.named_count)
        }
        plain = not (self.takes_args or self.takes_kwargs or real.co_kwonlyargcount)
        self.plain_count = real.co_argcount if plain else -1
        self.padding: list[Any] = [None] * (len(self.names) - real.co_argcount)
        self.entry = self.at(0)

    def _read(self, offset: int) -> tuple[str, int, int]:
        """The name of the opcode at `offset`, its argument, and the offset of the next opcode."""
        data, argument = self.bytes, 0
        while True:
            name, argument = opname[data[offset]], argument << 8 | data[offset + 1]
            offset += 2
            if name != "EXTENDED_ARG":
                break
        while offset < len(data) and not data[offset]:
            offset += 2
        return name, argument, offset

    def at(self, offset: int) -> Instruction:
        """The Instruction at `offset`, past any no-ops and forward jumps. It may not be decoded yet.

        Offsets that lead to the same place give the same object.
        """
        inst = self.instructions.get(offset)
        if inst is None:
            name = opname[self.bytes[offset]] if offset < len(self.bytes) else ""
            if name in versions.SKIPPED or name == "JUMP_FORWARD":
                _, distance, following = self._read(offset)
                inst = self.at(following + 2 * distance * (name == "JUMP_FORWARD"))
            else:
                inst = Instruction(offset, "", HANDLED, _decode_and_retry)
                inst.arg = inst
            self.instructions[offset] = inst
        return inst

    def decode(self, inst: Instruction) -> Instruction:
        if inst.name:
            return inst
        offset = inst.offset
        name, argument, following = self._read(offset)
        if name in versions.JUMPS:
            steps = [self._jump(offset, name, argument, following)]
        elif name in versions.SKIPPED:
            steps = [("JUMP", self.at(following))]
        elif name == "PUSH_NULL" and versions.HAS_INDEX_SLOT and self._iterates_at(following):
            steps = versions.NULL_BENEATH
        else:
            steps = versions.translate(self, name, argument)
        if name == "KW_NAMES":
            while name != "CALL":
                name, argument, following = self._read(following)
            steps.append(("CALL_KW", argument))
        after = self.at(following)
        for step in reversed(steps[1:]):
            after = _step(offset, step[0], step[1], after)
        return _step(offset, steps[0][0], steps[0][1], after, inst)

    def _iterates_at(self, offset: int) -> bool:
        name, _, following = self._read(offset)
        return name == "FOR_ITER" or (name.startswith("LOAD_CO") and self._read(following)[0] == "SEND")

    def _jump(self, offset: int, name: str, distance: int, following: int) -> tuple[str, Any]:
        if "BACKWARD" in name:
            return versions.JUMPS[name], _step(offset, "LOOP", None, self.at(following - 2 * distance))
        landing = following + 2 * distance
        for _ in range(versions.LOOP_CLEAN_UP if name == "FOR_ITER" else 0):
            landing = self._read(landing)[2]
        target = self.at(landing)
        if name == "FOR_ITER" and versions.HAS_INDEX_SLOT:
            target = _step(offset, "POP_TOP", None, target)
        if name == "SEND":
            target = target if versions.SEND_JUMPS_TO_END_SEND else _step(offset, "END_SEND", None, target)
            target = _step(
                offset, "LOOP", None, target
            )  # A generator resumes after the instruction it is at.
        return versions.JUMPS[name], target

    def handler_at(self, offset: int) -> Handler | None:
        if self.handlers is None:
            numbers, number = [], 0
            for byte in self.real.co_exceptiontable:
                number = number << 6 | byte & 63
                if not byte & 64:
                    numbers.append(number)
                    number = 0
            rows = zip(*[iter(numbers)] * 4)
            self.handlers = [
                Handler(2 * at, 2 * (at + size), 2 * to, flags >> 1, bool(flags & 1))
                for at, size, to, flags in rows
            ]
        return next((handler for handler in self.handlers if handler.start <= offset < handler.end), None)


def decoded(real: CodeType) -> Code:
    code = _codes.get(id(real))
    if code is None:
        if len(_codes) >= _MOST_CODES:
            _codes.clear()
        code = _codes[id(real)] = Code(real)
    return code
