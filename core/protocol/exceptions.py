"""The traced program's own exceptions. They are Variables, and travel through our code inside `Raised`."""

from __future__ import annotations

import sys
import types
from typing import TYPE_CHECKING, Any

from ...variables import (
    ClassVariable,
    ConstantVariable,
    ObjectVariable,
    TracebackVariable,
    TupleVariable,
    Variable,
)
from ...variables.sources import called
from ...variables.values import FALSE, NONE, TRUE
from ..heap import reads
from ..heap.writes import write_slot
from . import attributes, calls, classes, dicts, folding, operators, symbolic_text

if TYPE_CHECKING:
    from ..tracer import Tracer

ARGS, CAUSE, CONTEXT, SUPPRESS, TRACEBACK = (
    vars(BaseException)[name]
    for name in ("args", "__cause__", "__context__", "__suppress_context__", "__traceback__")
)


class Raised(BaseException):
    """The real exception that carries an exception of the traced program, a Variable, through the tracer.

    It is no `Exception`, so that no handler of ours catches it by mistake.
    """

    def __init__(self, exception: ObjectVariable) -> None:
        self.exception = exception


def new_exception(cls: type, args: tuple[Variable, ...]) -> ObjectVariable:
    exception = ObjectVariable(cls)
    exception.slots = {
        ARGS: TupleVariable(tuple, args),
        CAUSE: NONE,
        CONTEXT: NONE,
        SUPPRESS: FALSE,
        TRACEBACK: NONE,
    }
    return exception


def error(t: Tracer, cls: type[BaseException], *args: str | Variable, **fields: Variable) -> Raised:
    """An exception for a model to raise in the traced program: `raise error(t, ValueError, "why")`."""
    exception = new_exception(
        cls, tuple(ConstantVariable(arg) if isinstance(arg, str) else arg for arg in args)
    )
    for name, value in fields.items():
        write_slot(t, exception, getattr(cls, name), value)
    return throw(t, exception)


def stop_iteration(t: Tracer, value: Variable = NONE) -> Raised:
    return error(t, StopIteration, *([] if operators.is_none(value) else [value]), value=value)


def special_fields(cls: type) -> list[Any]:
    """The descriptors of what a built-in exception keeps besides its arguments, such as `errno`."""
    return [
        field
        for base in cls.__mro__[:-2]
        if reads.is_immutable(base)
        for field in vars(base).values()
        if type(field) is types.MemberDescriptorType
    ]


def from_real(t: Tracer, real: BaseException, bridge: folding.Bridge | None = None) -> ObjectVariable:
    """The Variable for a copy of an exception that a real function raised on the program's behalf."""
    bridge = bridge or folding.Bridge(t)
    exception = new_exception(type(real), tuple(bridge.back(arg, pin=True) for arg in real.args))
    for field in special_fields(type(real)):
        value = field.__get__(real) if reads.is_filled(field, real) else None
        if value is not None and not (field.__name__ == "obj" and bridge.is_foreign(value)):
            write_slot(t, exception, field, bridge.back(value, pin=True))
    for name, value in vars(real).items():
        dicts.store(t, reads.instance_dict(t, exception), name, bridge.back(value, pin=True))  # type: ignore[arg-type]
    return exception


def current(t: Tracer) -> Variable:
    """Trace `sys.exception()`, which may give one that the caller of the traced function is handling."""
    for exception in reversed(t.thread.handled):
        if exception.cls is not types.NoneType:
            return exception
    if (sys.exception,) not in t.heap.queries:
        t.heap.queries[sys.exception,] = reads.read(t, t.thread.callers_exception, called(sys.exception))
    return t.heap.queries[sys.exception,]


def throw(t: Tracer, exception: ObjectVariable) -> Raised:
    """Trace `raise exception`: set its `__context__` and traceback, and return the `Raised` to raise."""
    context = current(t)
    if context is not NONE and context is not exception:
        link: Any = context
        seen = set()
        while isinstance(link, ObjectVariable) and id(link) not in seen:
            seen.add(id(link))
            following = reads.read_slot(t, link, CONTEXT)
            if following is exception:
                write_slot(t, link, CONTEXT, NONE)
            link = following
        write_slot(t, exception, CONTEXT, context)
    return rethrow(t, exception)


def rethrow(t: Tracer, exception: ObjectVariable) -> Raised:
    if exception.slots is None:
        exception.slots = {}
    # Not journaled: an outside exception gets its traceback when the replay raises it.
    exception.slots[TRACEBACK] = TracebackVariable(types.TracebackType, t.location())
    return Raised(exception)


def instantiate(t: Tracer, value: Variable, complaint: str) -> ObjectVariable:
    """The exception instance that `raise value` raises, which calls `value` if it is a class.

    `complaint` is the TypeError's message if `value` is no exception.
    """
    if isinstance(value, ClassVariable) and issubclass(value.real, BaseException):
        made = calls.call(t, value, [])
        if not issubclass(made.cls, BaseException):
            text = (
                f"calling {value.real!r} should have returned an instance of BaseException, not {made.cls!r}"
            )
            raise error(t, TypeError, text)
        value = made
    if not issubclass(value.cls, BaseException):
        raise error(t, TypeError, complaint)
    assert isinstance(value, ObjectVariable)
    return value


def set_cause(t: Tracer, exception: ObjectVariable, cause: Variable) -> None:
    write_slot(t, exception, CAUSE, cause)
    write_slot(t, exception, SUPPRESS, TRUE)


def is_a(raised: Raised, cls: type | tuple[type, ...]) -> bool:
    """Whether the program's exception in `raised` is an instance of the built-in class or classes `cls`."""
    return issubclass(raised.exception.cls, cls)


def matches(t: Tracer, exception: Variable, pattern: Variable) -> bool:
    options = pattern.items if isinstance(pattern, TupleVariable) else (pattern,)
    for option in options:
        if not (isinstance(option, ClassVariable) and issubclass(option.real, BaseException)):
            raise error(
                t, TypeError, "catching classes that do not inherit from BaseException is not allowed"
            )
    mro = classes.mro_of(t, attributes.class_of(t, exception))
    return any(option in mro for option in options)


def describe(exception: ObjectVariable) -> str:
    args = getattr((exception.slots or {}).get(ARGS), "items", ())
    text = ", ".join(map(symbolic_text.with_blanks, args))
    return f"{exception.cls.__name__}: {text}".rstrip(": ")
