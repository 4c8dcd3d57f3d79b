"""Letting CPython finish a driven call natively, from the head of a loop.

A copy of the function's code starts with a jump to a few added instructions. They fill in the locals and the
stack, and jump to the loop. No other instruction moves, so lines and handlers stay right.
"""

from __future__ import annotations

import dis
import itertools
import types
from collections.abc import Callable
from typing import Any

from ..bytecode import versions
from ..bytecode.code_flow import flow_of
from ..control.stretches import EMPTY
from .live_frames import LiveFrame

_BEFORE_THE_START = "MAKE_CELL", "COPY_FREE_VARS", "RETURN_GENERATOR", "POP_TOP", "RESUME", "EXTENDED_ARG"
_A_WORD_ON_THE_SAME_LINE = bytes([0xE8, 0])  # An entry of the table of lines.


def _encoded(name: str, argument: int, prefixes: int = 2) -> bytes:
    words = [(dis.EXTENDED_ARG, argument >> 8 * place & 255) for place in range(prefixes, 0, -1)]
    words += [(dis.opmap[name], argument & 255), *[(0, 0)] * versions.cache_words(name)]
    return bytes(byte for word in words for byte in word)


def _first_jump(code: types.CodeType) -> tuple[int, bytes]:
    """The offset and bytes of the jump from the start of `code` to the instructions added at its end.

    It follows RESUME, which marks a frame as begun.
    """
    instructions = list(dis.get_instructions(code))
    made = next((inst.offset for inst in instructions if inst.opname == "RETURN_GENERATOR"), 0)
    start = 2 + next(inst.offset for inst in instructions if inst.opname == "RESUME" and inst.offset >= made)
    start += 2 * versions.cache_words("RESUME")
    prefixes = len(code.co_code).bit_length() // 10 + len(code.co_code).bit_length() // 18
    distance = (len(code.co_code) - start) // 2 - 1 - prefixes
    return start, _encoded("JUMP_FORWARD", distance, prefixes)


def _iterators(frame: LiveFrame) -> list[int]:
    return [place for place, value in enumerate(frame.stack) if hasattr(type(value), "__next__")]


def is_possible(frame: LiveFrame) -> bool:
    """Whether CPython can take over `frame` at its backward jump.

    CPython does not check the stack that it is given, so any doubt means no.
    """
    code, stack, head = frame.owner.code, frame.stack, frame.inst.next
    start, jump = _first_jump(code.real)
    instructions = list(dis.get_instructions(code.real))
    landings = [inst.argval for inst in instructions if "JUMP_BACKWARD" in inst.opname]
    if frame.handled is not None or head not in map(code.at, landings) or min(landings) < start + len(jump):
        return False
    if any(inst.opname not in _BEFORE_THE_START for inst in instructions if inst.offset < start):
        return False
    if versions.VERSION < (3, 13):  # There, we keep a method and its empty slot the other way round.
        return not any(callable(first) and second is EMPTY for first, second in itertools.pairwise(stack))
    loops = sum(inst.name == "FOR_ITER" for inst in flow_of(code).heads_around(head))
    places = _iterators(frame)
    is_clear = len(places) == loops and all(place and stack[place - 1] is EMPTY for place in places)
    return is_clear or not versions.HAS_INDEX_SLOT


def rest_of(frame: LiveFrame) -> Callable[[], Any]:
    """A function that finishes the call in CPython. It empties `frame`, so that values are freed on time."""
    code, function = frame.owner.code.real, frame.function
    body, constants, stack = bytearray(code.co_code), list(code.co_consts), frame.stack

    def push(value: Any) -> bytes:
        if value is EMPTY:
            return _encoded("PUSH_NULL", 0, 0)
        constants.append(map(list.pop, [[value]]))
        return _encoded("LOAD_CONST", len(constants) - 1) + _encoded("UNPACK_SEQUENCE", 1)

    # CPython has the empty slot of an iterator above it, and we have it beneath.
    for place in _iterators(frame) if versions.HAS_INDEX_SLOT else ():
        stack[place - 1 : place + 1] = stack[place], EMPTY
    start, jump = _first_jump(code)
    body[start : start + len(jump)] = jump
    for index, value in enumerate(frame.locals):
        body += push(value) + _encoded("STORE_FAST", index)
    body += b"".join(map(push, stack))
    back = len(_encoded("JUMP_BACKWARD_NO_INTERRUPT", 0))
    body += _encoded("JUMP_BACKWARD_NO_INTERRUPT", (len(body) + back - frame.inst.offset) // 2)
    frame.locals.clear()
    stack.clear()
    lines = code.co_linetable + _A_WORD_ON_THE_SAME_LINE * ((len(body) - len(code.co_code)) // 2)
    made = code.replace(
        co_code=bytes(body),
        co_consts=tuple(constants),
        co_stacksize=code.co_stacksize + 1,
        co_linetable=lines,
    )
    rest = types.FunctionType(
        made, function.__globals__, None, (None,) * code.co_argcount, function.__closure__
    )
    rest.__kwdefaults__ = dict.fromkeys(code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount])
    return rest
