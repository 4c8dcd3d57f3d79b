"""Running a frame that has graph breaks, by alternating between captures and single native instructions."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Generator
from typing import Any

import attrs

from .. import _torch, costs
from ..control.stretches import RAISED, RETURNED
from ..tracebacks import hide_our_frames
from . import handover
from .driven_functions import ENDS_A_RUN, PLAINLY, DrivenFunction
from .live_frames import Caller, LiveFrame, call_beneath, reraise, while_handling
from .native_steps import STEPS

_NO_KEYWORDS: dict[str, Any] = {}
_LEFT_TO_CPYTHON = object()


def call(
    driven: DrivenFunction, function: types.FunctionType, caller: Caller, /, *args: Any, **kwargs: Any
) -> Any:
    frame = driven.frame_for(function, caller, args, kwargs)
    del args, kwargs
    account = driven.program.account
    frame.gained_before = account.gained
    if function.__code__.co_flags & inspect.CO_GENERATOR:
        frame.caller = attrs.evolve(caller, frame=None)  # Its maker may hold it, or be gone before it runs.
        generator: Any = _generate(frame)
        generator.__name__, generator.__qualname__ = function.__name__, function.__qualname__
        return generator
    operations = account.operations
    try:
        if _resume(frame) is RETURNED:
            return frame.stack.pop()
        rest = _rest_of(frame)
    finally:
        frame.locals.clear()
        frame.shown_locals = None
        driven.driving.note_call(
            account.gained - frame.gained_before, frame.steps, account.operations - operations
        )
    return call_beneath(caller.frame, rest, shows_first=False)


def _function_of(frame: LiveFrame) -> DrivenFunction:
    return frame.owner  # type: ignore[return-value]


def _rest_of(frame: LiveFrame) -> Callable[[], Any]:
    _function_of(frame).note_loss(frame.location())
    return handover.rest_of(frame)


def _generate(frame: LiveFrame) -> Generator[Any, Any, Any]:
    thrown: list[BaseException] = []
    while (ending := _resume(frame, thrown)) is None:
        inst, stack = frame.inst, frame.stack
        try:
            if inst.name == "SEND":
                stack[-1], frame.inst = (yield from stack[-2]), inst.arg
            else:
                stack.append((yield stack.pop()))
                frame.inst = inst.next
        except BaseException as error:
            if frame.handled is not None and frame.handled is not error:
                error.__context__ = frame.handled
            thrown.append(error)
    return frame.stack.pop() if ending is RETURNED else (yield from _rest_of(frame)())


def _resume(frame: LiveFrame, thrown: list[BaseException] | None = None) -> object:
    """Run `frame` until it returns (RETURNED), yields (None) or is to be left to CPython.

    A result is left on the stack. `thrown` holds an exception to raise in the frame first. It is a list so
    that no frame in the exception's traceback still refers to it once it propagates.
    """
    thrown = [] if thrown is None else thrown
    while not thrown or frame.catch(thrown[0]):
        thrown.clear()
        try:
            ending = _run(frame)
        except BaseException as error:
            hide_our_frames(error)
            thrown.append(error)
        else:
            if ending is not RAISED:
                return ending
            thrown.append(frame.stack.pop())
            break
    frame.stack.clear()
    frame.handled = None
    reraise(thrown.pop())


def _run(frame: LiveFrame) -> object:
    driven, stack, stepping = _function_of(frame), frame.stack, False
    marks, arguments, latest = driven.marks, (frame,), -1
    while True:
        inst = frame.inst
        if inst.name in ENDS_A_RUN:
            return RETURNED if inst.name == "RETURN_VALUE" else None
        if stepping and inst.offset in marks:
            stepping = frame.is_plain = False
        if stepping or frame.is_losing:
            cache = None
        elif inst in (starts := driven.starts) and driven.marks_known == len(marks):
            cache = starts[inst]
        else:
            cache = driven.cache_at(inst)
        if cache is None:
            frame.steps += 1
            if inst.name == "LOOP" and _hands_over(frame):
                frame.inst = inst.next
                return _LEFT_TO_CPYTHON
            if frame.handled is None:
                frame.inst = STEPS[inst.name](frame, stack, inst.arg) or inst.next
            else:
                frame.inst = (
                    while_handling(frame.handled, STEPS[inst.name], frame, stack, inst.arg) or inst.next
                )
            continue
        out = cache.call(arguments, _NO_KEYWORDS)
        if inst.offset <= latest:  # It has come round a loop, though perhaps within a capture.
            frame.is_losing = _has_lost(frame) and frame.may_hand_over
        latest = inst.offset
        if out is None or (ending := out[0]) is PLAINLY:
            stepping, frame.is_plain = driven.cache_at(inst) is not None, out is not None
        elif ending.at is None:
            stack[:] = out[1:]
            return ending
        else:
            frame.inst, frame.handled, place = ending.at, out[1], 2
            for index in ending.changed:
                frame.locals[index] = out[place]
                place += 1
            stack[:] = out[place:]
        del out


def _has_lost(frame: LiveFrame) -> bool:
    driven = _function_of(frame)
    return (
        driven.driving.balance + driven.program.account.gained - frame.gained_before
        < frame.steps * costs.STEP
    )


def _hands_over(frame: LiveFrame) -> bool:
    """Whether CPython should finish this call because its breaks cost more than its graphs gain.

    It is asked at the end of a loop's round, and a handover is tried only once in a call.
    """
    if not (frame.may_hand_over and _has_lost(frame)):
        return False
    frame.may_hand_over = frame.is_losing = False
    return not _torch.has_saved_tensor_hooks() and handover.is_possible(frame)
