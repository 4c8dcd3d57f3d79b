"""Generators and coroutines: suspended frames, and delegation with `yield from`."""

from __future__ import annotations

import contextlib
import types
from typing import TYPE_CHECKING

from ...variables import GeneratorVariable, ObjectVariable, Variable
from ...variables.values import NONE
from ..bytecode import interpreter
from ..errors import SideEffect, Unsupported
from ..heap import reads, snapshots
from ..heap.journal import no_side_effects, will_mutate
from ..heap.writes import write_slot
from ..locations import Location
from . import attributes, calls, exceptions, iteration, operators

if TYPE_CHECKING:
    from ..tracer import Tracer


def _noun(generator: GeneratorVariable) -> str:
    return "generator" if generator.cls is types.GeneratorType else "coroutine"


def resume(
    t: Tracer, generator: GeneratorVariable, sent: Variable = NONE, thrown: ObjectVariable | None = None
) -> tuple[Variable, bool]:
    """Run a generator to its next yield or its return. Gives the value, and whether it has finished."""
    frame = generator.frame
    if generator.running:
        raise exceptions.error(t, ValueError, f"{_noun(generator)} already executing")
    if frame is None:
        if generator.cls is types.CoroutineType:
            raise exceptions.error(t, RuntimeError, "cannot reuse already awaited coroutine")
        if thrown is not None:
            raise exceptions.rethrow(t, thrown)
        return NONE, True
    if not generator.started and not operators.is_none(sent):
        raise exceptions.error(
            t, TypeError, f"can't send non-None value to a just-started {_noun(generator)}"
        )
    will_mutate(t, generator)
    generator.steps += 1
    generator.started = generator.running = True
    t.thread.handled.append(generator.handled)
    frame.suspended = False
    if not t.journal.checkpoints:
        t.thread.unfinished.discard(generator)
    try:
        if thrown is None:
            frame.stack.append(sent)
            result = interpreter.run(t, frame, frame.inst.next)
        else:
            if not operators.is_none(generator.handled) and generator.handled is not thrown:
                write_slot(t, thrown, exceptions.CONTEXT, generator.handled)
            frame.stack.append(NONE)
            result = interpreter.run(t, frame, frame.inst, exceptions.rethrow(t, thrown))
    except exceptions.Raised as raised:
        generator.frame = None
        if not exceptions.is_a(raised, StopIteration):
            raise
        replacement = exceptions.error(t, RuntimeError, f"{_noun(generator)} raised StopIteration")
        exceptions.set_cause(t, replacement.exception, raised.exception)
        write_slot(t, replacement.exception, exceptions.CONTEXT, raised.exception)
        raise replacement from None
    finally:
        generator.running = False
        generator.handled = t.thread.handled.pop()
    if not frame.suspended:
        generator.frame = None
    elif frame.code.handler_at(frame.inst.offset):
        t.thread.unfinished.add(generator)
    return result, not frame.suspended


def delegate_of(generator: GeneratorVariable) -> Variable | None:
    frame = generator.frame
    if frame is None or generator.running or not generator.started or frame.delegation is None:
        return None
    return frame.stack[-1]  # type: ignore[no-any-return]


def send(t: Tracer, receiver: Variable, value: Variable) -> tuple[Variable, bool]:
    """Trace one step of `yield from receiver`, sending `value`. Gives the result, and whether it ended."""
    if isinstance(receiver, GeneratorVariable):
        return resume(t, receiver, value)
    try:
        if operators.is_none(value) and attributes.lookup(t, receiver.cls, "__next__"):
            return iteration.next_of(t, receiver), False
        return calls.call_method(t, receiver, "send", value), False
    except exceptions.Raised as raised:
        return _stop_value(t, raised), True


def _stop_value(t: Tracer, raised: exceptions.Raised) -> Variable:
    if not exceptions.is_a(raised, StopIteration):
        raise raised
    return reads.read_slot(t, raised.exception, StopIteration.value) or NONE


def throw(
    t: Tracer, generator: GeneratorVariable, exception: ObjectVariable, args: list[Variable]
) -> tuple[Variable, bool]:
    """Trace `generator.throw(*args)`, where `exception` is the instance that `args` describe.

    Gives the value that is yielded or returned, and whether the generator has finished.
    """
    delegate = delegate_of(generator)
    if delegate is not None and (frame := generator.frame) is not None:
        closing = issubclass(exception.cls, GeneratorExit)
        try:
            method = attributes.find(t, delegate, "close" if closing else "throw")
        except exceptions.Raised:
            if closing:
                raise Unsupported(
                    "Looking up `close` on a generator's delegate raises, which Python only reports."
                ) from None
            raise
        will_mutate(t, generator)
        generator.running = True
        try:
            if method is not None:
                answer = calls.call(t, method, [] if closing else args)
                if not closing:
                    return answer, False
        except exceptions.Raised as raised:
            if exceptions.is_a(raised, StopIteration):
                generator.running = False
                frame.inst, frame.delegation = frame.delegation or frame.inst, None
                return resume(t, generator, _stop_value(t, raised))
            exception = raised.exception
        finally:
            generator.running = False
        frame.delegation = None
    return resume(t, generator, thrown=exception)


def close(t: Tracer, generator: GeneratorVariable) -> Variable:
    if generator.frame is None:
        return NONE
    try:
        value, finished = throw(t, generator, exceptions.new_exception(GeneratorExit, ()), [])
    except exceptions.Raised as raised:
        if exceptions.is_a(raised, GeneratorExit):
            return NONE
        raise
    if not finished:
        raise exceptions.error(t, RuntimeError, f"{_noun(generator)} ignored GeneratorExit")
    return value


def close_abandoned(t: Tracer) -> None:
    """Refuse if closing a generator that the trace made and left suspended would have any effect.

    CPython closes a generator as it is dropped. The trace cannot tell when that is, so it must not matter.
    """
    for generator in list(t.thread.generators):
        for _ in snapshots.each_case(t, generator):
            if generator.frame is not None and generator.started and generator.source is None:
                t.journal.checkpoint()  # It may not have been dropped, and then it is still suspended.
                try:
                    _close_unnoticed(t, generator, generator.frame.location())
                finally:
                    t.journal.rollback(t)


def _close_unnoticed(t: Tracer, generator: GeneratorVariable, location: Location) -> None:
    nodes = t.recording.node_count
    with contextlib.suppress(SideEffect, exceptions.Raised):
        with no_side_effects(t, "Its clean-up", but=(GeneratorVariable,)):
            close(t, generator)
        if t.recording.node_count == nodes:
            return
    error = Unsupported(
        "A generator is left suspended here, and closing it has effects.", "Exhaust or close() it."
    )
    error.location = location
    raise error
