"""Letting CPython finish a call that we have begun, from the head of a loop.

A copy of the function's code starts with a jump to a few added instructions. They fill in the locals and the
stack, and jump to the loop. No other instruction moves, so lines and handlers stay right.
"""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Callable
from typing import Any

from ..bytecode import versions
from ..control.stretches import EMPTY
from .frames import LiveFrame


def _encoded(name: str, argument: int, prefixes: int = 2) -> bytes:
    words = [(dis.EXTENDED_ARG, argument >> 8 * place & 255) for place in range(prefixes, 0, -1)]
    words += [(dis.opmap[name], argument & 255), *[(0, 0)] * versions.cache_words(name)]
    return bytes(byte for word in words for byte in word)


def _first_jump(code: types.CodeType) -> tuple[int, bytes]:
    """Its offset and its bytes. It comes after RESUME, without which a frame counts as not begun."""
    start = 2 + next(inst.offset for inst in dis.get_instructions(code) if inst.opname == "RESUME")
    start += 2 * versions.cache_words("RESUME")
    prefixes = len(code.co_code).bit_length() // 10 + len(code.co_code).bit_length() // 18
    distance = (len(code.co_code) - start) // 2 - 1 - prefixes
    return start, _encoded("JUMP_FORWARD", distance, prefixes)


def is_possible(frame: LiveFrame) -> bool:
    """Our stack is CPython's while it holds only the iterators of loops and the exits of `with` blocks."""
    code = frame.plan.code.real
    if frame.handled is not None or code.co_flags & inspect.CO_GENERATOR:
        return False
    start, jump = _first_jump(code)
    # An outer loop may lead further back than this one.
    is_free = all(
        inst.argval >= start + len(jump)
        for inst in dis.get_instructions(code)
        if "JUMP_BACKWARD" in inst.opname
    )
    return is_free and all(
        value is EMPTY or hasattr(type(value), "__next__") != callable(value) for value in frame.stack
    )


def rest_of(frame: LiveFrame) -> Callable[[], Any]:
    """It takes the frame's values. They are held by the new frame alone, and so die when they would."""
    code, function = frame.plan.code.real, frame.function
    body, constants, stack = bytearray(code.co_code), list(code.co_consts), frame.stack

    def push(value: Any) -> bytes:
        if value is EMPTY:
            return _encoded("PUSH_NULL", 0, 0)
        constants.append(map(list.pop, [[value]]))
        return _encoded("LOAD_CONST", len(constants) - 1) + _encoded("UNPACK_SEQUENCE", 1)

    # CPython has the empty slot of an iterator above it, and we have it beneath.
    iterators = [place for place, value in enumerate(stack) if hasattr(type(value), "__next__")]
    for place in iterators if versions.HAS_INDEX_SLOT else ():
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
    made = code.replace(co_code=bytes(body), co_consts=tuple(constants), co_stacksize=code.co_stacksize + 1)
    rest = types.FunctionType(
        made, function.__globals__, None, (None,) * code.co_argcount, function.__closure__
    )
    rest.__kwdefaults__ = dict.fromkeys(code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount])
    return rest
