"""The interpreter's main loop, which runs a frame's instructions and sends exceptions to their handlers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import attrs

from ...variables import ChoiceVariable, GeneratorVariable, Variable
from ...variables.choices import NeedsCase
from ...variables.values import NONE
from ..errors import LimitExceeded, TraceError
from ..limits import limits
from ..model_tables import Model
from ..protocol import exceptions
from .decoder import HANDLED, LOAD_CONST, LOAD_FAST, POP_TOP, PUSH_NULL, RETURN_VALUE, STORE_FAST, Instruction

if TYPE_CHECKING:
    from ..tracer import Tracer
    from .frames import Frame

# Handlers jump here to leave the frame with the value on top of the stack.
LEAVE = Instruction(-1, "RETURN_VALUE", RETURN_VALUE)


@attrs.define(eq=False)
class Thread:
    """The interpreter's state for one trace: its stack of frames, handled exceptions and generators."""

    most_depth: int
    frame: Frame | None = None
    outermost: Frame | None = None
    depth: int = 0
    instructions: int = 0
    # The exception being handled: one for each running generator.
    handled: list[Variable] = attrs.Factory(lambda: [NONE])
    callers_exception: BaseException | None = attrs.Factory(sys.exception)
    generators: list[GeneratorVariable] = attrs.Factory(list)
    unfinished: set[GeneratorVariable] = attrs.Factory(set)  # Those perhaps suspended in `try` or `with`.
    models: dict[int, tuple[Model | None, object]] = attrs.Factory(dict)  # By the id of the callable.
    reveal: Callable[[Frame], None] | None = None  # Reads the locals that a frame had at a break.
    # A hook that is offered each call of a model first, as `intercept(tracer, target, model, args, kwargs)`.
    intercept: Callable[..., Variable | None] | None = None
    plugins_used: set[str | None] = attrs.Factory(set)


def run(t: Tracer, frame: Frame, inst: Instruction, thrown: exceptions.Raised | None = None) -> Variable:
    """Run `frame` from `inst` until it returns or yields."""
    thread = t.thread
    if thread.depth >= thread.most_depth:
        reason = f"Calls nest deeper than {thread.most_depth:,} (limits.depth, or Python's own limit)."
        raise LimitExceeded(reason)
    if thread.outermost is None:
        thread.outermost = frame
    frame.caller, frame.called_from, thread.frame = thread.frame, None, frame
    thread.depth += 1
    try:
        execute(t, frame, inst if thrown is None else _unwind(frame, thrown, None))
        return frame.stack.pop()  # type: ignore[no-any-return]
    except TraceError as refusal:
        if refusal.location is None:
            refusal.location = frame.location()
        raise
    except NeedsCase as need:
        if isinstance(need.refusal, TraceError) and need.refusal.location is None:
            need.refusal.location = frame.location()
        raise
    finally:
        thread.frame = frame.caller
        thread.depth -= 1


def beneath(t: Tracer, frame: Frame, action: Callable[[], Variable]) -> Variable:
    """Call `action` with `frame` pushed on the interpreter's stack, without running the frame's code.

    This is for a model that stands for part of a function, such as `Module.__call__`.
    """
    frame.caller, t.thread.frame = t.thread.frame, frame
    t.thread.depth += 1
    try:
        return action()
    finally:
        t.thread.frame = frame.caller
        t.thread.depth -= 1


def execute(
    t: Tracer,
    frame: Frame,
    inst: Instruction,
    stops: Collection[Instruction] = (),
    barrier: int | None = None,
) -> Instruction:
    """Run `frame` from `inst` up to the next instruction in `stops`, and return that instruction.

    If the frame returns or yields first, the result is LEAVE, with the value on top of the stack. An
    exception whose handler is at offset `barrier` propagates instead of being handled.
    """
    stack, values, count, thread = frame.stack, frame.locals, 0, t.thread
    by_cases = t.paths.by_cases
    while True:
        try:
            while True:
                count += 1
                op = inst.op
                if op == HANDLED:
                    frame.inst = inst
                    if by_cases:
                        inst = t.paths.step(frame, inst)
                    else:
                        inst = inst.run(t, frame, stack, inst.arg) or inst.next
                elif op == LOAD_FAST:
                    value = values[inst.arg]
                    if value is None or (by_cases and type(value) is ChoiceVariable):
                        frame.inst = inst
                        inst = t.paths.step(frame, inst)
                    else:
                        stack.append(value)
                        inst = inst.next
                else:
                    if op == LOAD_CONST:
                        stack.append(inst.arg)
                    elif op == STORE_FAST:
                        values[inst.arg] = stack.pop()
                    elif op == PUSH_NULL:
                        stack.append(None)
                    elif op == RETURN_VALUE:
                        thread.instructions += count
                        if thread.instructions > limits.instructions:
                            t.check_progress()
                        return LEAVE
                    elif op == POP_TOP:
                        stack.pop()
                    else:
                        thread.instructions, count = thread.instructions + count, 0
                        t.check_progress()
                        if t.options.may_break:
                            t.paths.note_round(frame, inst)
                    inst = inst.next
                if stops and inst in stops:
                    thread.instructions += count
                    return inst
        except exceptions.Raised as raised:
            thread.instructions, count = thread.instructions + count, 0
            inst = _unwind(frame, raised, barrier)


def _unwind(frame: Frame, raised: exceptions.Raised, barrier: int | None) -> Instruction:
    handler = frame.code.handler_at(frame.inst.offset)
    if handler is None or handler.target == barrier:
        try:
            raise raised.with_traceback(None)
        finally:
            del raised  # A cycle through this frame would keep the call's arguments until a collection.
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
