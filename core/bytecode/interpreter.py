"""The dispatch loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...variables import Variable
from ...variables.values import NONE
from ..errors import LimitExceeded, TraceError
from ..limits import limits
from ..protocol import exceptions
from .decoder import HANDLED, LOAD_CONST, LOAD_FAST, POP_TOP, PUSH_NULL, RETURN_VALUE, STORE_FAST, Instruction

if TYPE_CHECKING:
    from ..tracer import Tracer
    from .frames import Frame

# Handlers jump here to leave the frame with the value on top of the stack.
LEAVE = Instruction(-1, "RETURN_VALUE", RETURN_VALUE)
STOPPED = Variable(object)


def run(t: Tracer, frame: Frame, inst: Instruction, thrown: exceptions.Raised | None = None) -> Variable:
    """Run `frame` from `inst` until it returns or yields."""
    if t.depth >= t.most_depth:
        raise LimitExceeded(f"Calls nest deeper than {t.most_depth:,} (limits.depth, or Python's own limit).")
    if t.outermost is None:
        t.outermost = frame
    frame.caller, frame.called_from, t.frame = t.frame, None, frame
    t.depth += 1
    try:
        return execute(t, frame, inst if thrown is None else _unwind(frame, thrown, None))
    except TraceError as refusal:
        if refusal.location is None:
            refusal.location = frame.location()
        raise
    finally:
        t.frame = frame.caller
        t.depth -= 1


def beneath(t: Tracer, frame: Frame, action: Callable[[], Variable]) -> Variable:
    """Do `action` as if `frame` were running it, for a model that stands for part of a function."""
    frame.caller, t.frame = t.frame, frame
    t.depth += 1
    try:
        return action()
    finally:
        t.frame = frame.caller
        t.depth -= 1


def execute(t: Tracer, frame: Frame, inst: Instruction, stop: Any = None, barrier: Any = None) -> Variable:
    """Run the current frame.

    Gives STOPPED on reaching `stop`. An exception bound for `barrier` is not handled.
    """
    stack, values, count = frame.stack, frame.locals, 0
    while True:
        try:
            while inst is not stop:
                count += 1
                op = inst.op
                if op == HANDLED:
                    frame.inst = inst
                    inst = inst.run(t, frame, stack, inst.arg) or inst.next
                    continue
                if op == LOAD_FAST:
                    value = values[inst.arg]
                    if value is None:
                        frame.inst = inst
                        raise unbound(t, frame, inst.arg)
                    stack.append(value)
                elif op == LOAD_CONST:
                    stack.append(inst.arg)
                elif op == STORE_FAST:
                    values[inst.arg] = stack.pop()
                elif op == PUSH_NULL:
                    stack.append(None)
                elif op == RETURN_VALUE:
                    t.instructions += count
                    if t.instructions > limits.instructions:
                        t.check_progress()
                    return stack.pop()  # type: ignore[no-any-return]
                elif op == POP_TOP:
                    stack.pop()
                else:
                    t.instructions, count = t.instructions + count, 0
                    t.check_progress()
                inst = inst.next
            t.instructions += count
            return STOPPED
        except exceptions.Raised as raised:
            t.instructions, count = t.instructions + count, 0
            inst = _unwind(frame, raised, barrier)


def _unwind(frame: Frame, raised: exceptions.Raised, barrier: int | None) -> Instruction:
    handler = frame.code.handler_at(frame.inst.offset)
    if handler is None or handler.target == barrier:
        raise raised.with_traceback(None)
    del frame.stack[handler.depth :]
    frame.stack += [NONE, raised.exception] if handler.pushes_offset else [raised.exception]
    return frame.code.at(handler.target)


def unbound(t: Tracer, frame: Frame, index: int) -> exceptions.Raised:
    name = frame.code.names[index]
    if index < len(frame.code.names) - len(frame.code.real.co_freevars):
        text = f"cannot access local variable '{name}' where it is not associated with a value"
        return exceptions.error(t, UnboundLocalError, text)
    text = f"cannot access free variable '{name}' where it is not associated with a value in enclosing scope"
    return exceptions.error(t, NameError, text)
