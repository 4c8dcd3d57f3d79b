"""Handlers for control-flow instructions: jumps, loops, generators, exceptions and `with`."""

from __future__ import annotations

import dis
import inspect
import types
from typing import TYPE_CHECKING, Any

from ...variables import ClassVariable, GeneratorVariable, ObjectVariable, Variable
from ...variables.values import FALSE, NONE, TRUE
from ..errors import Unsupported
from ..heap import reads
from ..heap.writes import write_slot
from ..protocol import attributes, calls, exceptions, generators, iteration, operators
from . import exception_groups
from .decoder import Instruction, handles
from .expressions import take
from .frames import Frame
from .interpreter import LEAVE
from .loads_and_stores import Stack

if TYPE_CHECKING:
    from ..tracer import Tracer

Jump = Instruction | None


@handles("JUMP")
def jump(t: Tracer, f: Frame, stack: Stack, target: Instruction) -> Jump:
    return target


@handles("POP_JUMP_IF_FALSE")
def pop_jump_if_false(t: Tracer, f: Frame, stack: Stack, target: Instruction) -> Jump:
    value = stack.pop()
    answer = value is TRUE or (value is not FALSE and operators.decide(t, value))
    if answer is True:
        return None
    return target if answer is False else t.paths.fork(f, answer, value)


@handles("POP_JUMP_IF_TRUE")
def pop_jump_if_true(t: Tracer, f: Frame, stack: Stack, target: Instruction) -> Jump:
    value = stack.pop()
    answer = value is TRUE or (value is not FALSE and operators.decide(t, value))
    if answer is False:
        return None
    return target if answer is True else t.paths.fork(f, answer, value)


@handles("JUMP_IF_FALSE_OR_POP", "JUMP_IF_TRUE_OR_POP")
def jump_or_pop(t: Tracer, f: Frame, stack: Stack, target: Instruction) -> Jump:
    value = stack.pop()
    answer = operators.decide(t, value)
    if not isinstance(answer, bool):
        return t.paths.fork(f, answer, value)
    if answer is not (f.inst.name == "JUMP_IF_TRUE_OR_POP"):
        return None
    stack.append(value)
    return target


@handles("POP_JUMP_IF_NONE")
def pop_jump_if_none(t: Tracer, f: Frame, stack: Stack, target: Instruction) -> Jump:
    return target if stack.pop().cls is types.NoneType else None


@handles("POP_JUMP_IF_NOT_NONE")
def pop_jump_if_not_none(t: Tracer, f: Frame, stack: Stack, target: Instruction) -> Jump:
    return None if stack.pop().cls is types.NoneType else target


@handles("GET_ITER")
def get_iter(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    stack[-1] = iteration.get_iterator(t, stack[-1])


@handles("FOR_ITER")
def for_iter(t: Tracer, f: Frame, stack: Stack, end: Instruction) -> Jump:
    item = iteration.advance(t, stack[-1])
    if item is None:
        stack.pop()
        return end
    stack.append(item)
    return None


@handles("RETURN_GENERATOR")
def return_generator(t: Tracer, f: Frame, stack: Stack, _: None) -> Jump:
    real = f.code.real
    if real.co_flags & inspect.CO_ASYNC_GENERATOR:
        raise Unsupported("An async generator cannot be traced.")
    generator = GeneratorVariable(
        types.CoroutineType if real.co_flags & inspect.CO_COROUTINE else types.GeneratorType, f, NONE, real
    )
    if real.co_exceptiontable:  # Without a handler, closing it runs nothing.
        t.thread.generators.append(generator)
    stack.append(generator)
    return LEAVE


@handles("YIELD_VALUE")
def yield_value(t: Tracer, f: Frame, stack: Stack, _: None) -> Jump:
    f.suspended = True
    return LEAVE


@handles("GET_YIELD_FROM_ITER")
def get_yield_from_iter(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    if not isinstance(stack[-1], GeneratorVariable):
        stack[-1] = iteration.get_iterator(t, stack[-1])


@handles("SEND")
def send(t: Tracer, f: Frame, stack: Stack, end: Instruction) -> Jump:
    f.delegation = None
    stack[-1], finished = generators.send(t, stack[-2], stack[-1])
    if finished:
        return end
    f.delegation = end
    return None


@handles("END_SEND")
def end_send(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    del stack[-2]


@handles("CLEANUP_THROW")
def cleanup_throw(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    exception = stack[-1]
    if not issubclass(exception.cls, StopIteration):
        raise exceptions.Raised(exception)
    stack[-3:] = NONE, attributes.get(t, exception, "value")


def _special(t: Tracer, obj: Variable, name: str, complaint: str) -> Variable:
    method = attributes.lookup(t, obj.cls, name)
    if method is None:
        raise exceptions.error(t, TypeError, complaint.format(attributes.type_name(obj)))
    return attributes.bind(t, method, obj, attributes.class_of(t, obj))


@handles("GET_AWAITABLE")
def get_awaitable(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    value = stack[-1]
    if not (isinstance(value, GeneratorVariable) and value.code.co_flags & _AWAITABLE):
        stack[-1] = calls.call(
            t, _special(t, value, "__await__", "object {} can't be used in 'await' expression"), []
        )


_AWAITABLE = inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE


@handles("GET_AITER")
def get_aiter(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    complaint = "'async for' requires an object with __aiter__ method, got {}"
    stack[-1] = calls.call(t, _special(t, stack[-1], "__aiter__", complaint), [])


@handles("GET_ANEXT")
def get_anext(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    complaint = "'async for' requires an iterator with __anext__ method, got {}"
    stack.append(calls.call(t, _special(t, stack[-1], "__anext__", complaint), []))
    get_awaitable(t, f, stack, None)


@handles("END_ASYNC_FOR")
def end_async_for(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    if not issubclass(stack[-1].cls, StopAsyncIteration):
        raise exceptions.Raised(stack[-1])
    del stack[-2:]


@handles("RAISE_VARARGS")
def raise_varargs(t: Tracer, f: Frame, stack: Stack, count: int) -> None:
    if not count:
        active = exceptions.current(t)
        if not isinstance(active, ObjectVariable):
            raise exceptions.error(t, RuntimeError, "No active exception to reraise")
        raise exceptions.Raised(active)
    value, *cause = take(stack, count)
    exception = exceptions.instantiate(t, value, "exceptions must derive from BaseException")
    if cause:
        complaint = "exception causes must derive from BaseException"
        exceptions.set_cause(
            t,
            exception,
            NONE if operators.is_none(cause[0]) else exceptions.instantiate(t, cause[0], complaint),
        )
    raise exceptions.throw(t, exception)


@handles("RERAISE")
def reraise(t: Tracer, f: Frame, stack: Stack, _: int) -> None:
    raise exceptions.Raised(stack.pop())


@handles("PUSH_EXC_INFO")
def push_exc_info(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    stack.insert(-1, t.thread.handled[-1])
    t.thread.handled[-1] = stack[-1]


@handles("POP_EXCEPT")
def pop_except(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    t.thread.handled[-1] = stack.pop()


@handles("CHECK_EXC_MATCH")
def check_exc_match(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    stack[-1] = TRUE if exceptions.matches(t, stack[-2], stack[-1]) else FALSE


@handles("CHECK_EG_MATCH")
def check_eg_match(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    exception, pattern = take(stack, 2)
    whole = exceptions.matches(t, exception, pattern)
    for option in getattr(pattern, "items", [pattern]):
        if isinstance(option, ClassVariable) and issubclass(option.real, BaseExceptionGroup):
            raise exceptions.error(
                t, TypeError, "catching ExceptionGroups with except* is not allowed. Use except instead."
            )
    split: Any = calls.call_real(
        t, exception_groups.split_for_clause, exception, pattern, TRUE if whole else FALSE
    )
    match, rest = split.items
    stack += rest, match
    if not operators.is_none(match):
        t.thread.handled[-1] = match


@handles("PREP_RERAISE_STAR")
def prep_reraise_star(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    original, leftovers = take(stack, 2)
    result = calls.call_real(t, exception_groups.left_to_raise, original, leftovers)
    if isinstance(result, ObjectVariable) and reads.read_slot(t, result, exceptions.TRACEBACK) is NONE:
        write_slot(t, result, exceptions.TRACEBACK, reads.read_slot(t, original, exceptions.TRACEBACK))
    stack.append(result)


def _context_method(t: Tracer, manager: Variable, name: str) -> Variable:
    kind = "asynchronous context" if name.startswith("__a") else "context"
    missed = f" (missed {name} method)" if "exit" in name or _NAMES_MISSING_ENTER else ""
    return _special(t, manager, name, f"'{{}}' object does not support the {kind} manager protocol{missed}")


_NAMES_MISSING_ENTER = "LOAD_SPECIAL" in dis.opmap


@handles("BEFORE_WITH")
def before_with(t: Tracer, f: Frame, stack: Stack, names: tuple[str, str]) -> None:
    enter, stack[-1] = (_context_method(t, stack[-1], name) for name in names)
    stack.append(calls.call(t, enter, []))


@handles("LOAD_SPECIAL")
def load_special(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    stack[-1:] = _context_method(t, stack[-1], name), None


@handles("WITH_EXCEPT_START")
def with_except_start(t: Tracer, f: Frame, stack: Stack, depth: int) -> None:
    exception = stack[-1]
    traceback = reads.read_slot(t, exception, exceptions.TRACEBACK) or NONE
    stack.append(calls.call(t, stack[-depth], [attributes.class_of(t, exception), exception, traceback]))
