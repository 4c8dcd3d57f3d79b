"""Models of `iter`, `next`, the built-in iterators, and generators."""

from __future__ import annotations

import itertools
import operator
import re
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

from ...core.errors import Unsupported, UnsupportedValue
from ...core.model_tables import Field, ModelTable
from ...core.protocol import attributes, calls, exceptions, generators, iteration, operators
from ...core.tracer import Tracer
from ...variables import (
    BoxedVariable,
    ClassVariable,
    ConstantVariable,
    GeneratorVariable,
    IteratorVariable,
    ObjectVariable,
    TupleVariable,
    Variable,
)
from ...variables.values import NONE
from ..polyfills.builtins import CallableIterator, SequenceIterator

table = ModelTable()


_BY_CALL, _BY_INDEX = type(iter(int, 0)), type(iter(type("Indexed", (), {"__getitem__": id})()))
table.polyfill(_BY_INDEX)(SequenceIterator)
# The payload of such an iterator is not always a SequenceIterator, so `__iter__` has a model of its own.
table.add(_BY_INDEX.__iter__, lambda t, self, /: self)


@table.model(iter)
def _iter(t: Tracer, obj: Variable, sentinel: Variable | None = None, /) -> Variable:
    if sentinel is not None:
        return BoxedVariable(_BY_CALL, calls.call_real(t, CallableIterator, obj, sentinel))
    if attributes.lookup(t, obj.cls, "__iter__") is None and attributes.lookup(t, obj.cls, "__getitem__"):
        return BoxedVariable(_BY_INDEX, calls.call_real(t, SequenceIterator, obj))
    return iteration.get_iterator(t, obj)


@table.model(next)
def _next(t: Tracer, iterator: Variable, default: Variable | None = None, /) -> Variable:
    return iteration.next_of(t, iterator) if default is None else iteration.advance(t, iterator) or default


def _step(t: Tracer, self: Variable, /) -> Variable:
    if isinstance(self, BoxedVariable):
        return iteration.next_of(t, self.payload)
    if not isinstance(self, IteratorVariable):
        raise UnsupportedValue(
            f"The {self.cls.__name__} `{self.source}` was made outside the trace.", "Pass a list instead."
        )
    item = iteration.advance(t, self)
    if item is None:
        raise exceptions.stop_iteration(t)
    return item


def _length_hint(t: Tracer, self: Variable, /) -> Variable:
    if not isinstance(self, IteratorVariable):
        raise UnsupportedValue(f"The length of this {self.cls.__name__} is not known while tracing.")
    if self.walks is not None:
        iteration.find_place(t, self)
    return ConstantVariable(operator.length_hint(self.host))


_SAMPLES: list[Any] = [[], (), "", "é", b"", bytearray(), range(0), range(2**70), set(), deque()]
_SAMPLES += [getattr(cls(), part)() for cls in (dict, OrderedDict) for part in ("keys", "values", "items")]
_TYPES: set[Any] = {type(iter(sample)) for sample in _SAMPLES} | {type(re.finditer("", ""))}
_TYPES |= {type(reversed(sample)) for sample in _SAMPLES if hasattr(sample, "__reversed__")}
for _cls in _TYPES:
    table.add(_cls.__iter__, lambda t, self, /: self)
    table.add(_cls.__next__, _step)
    if hasattr(_cls, "__length_hint__"):
        table.add(_cls.__length_hint__, _length_hint)


for _cls in itertools.count, enumerate:
    table.add(_cls.__iter__, lambda t, self, /: self)
    table.add(_cls.__next__, _step)


def _own(generator: Variable) -> GeneratorVariable:
    if not isinstance(generator, GeneratorVariable):
        raise UnsupportedValue(
            f"The generator `{generator.source}` was started outside the trace.", "Pass a list instead."
        )
    return generator


def _yielded(t: Tracer, step: tuple[Variable, bool]) -> Variable:
    if step[1]:
        raise exceptions.stop_iteration(t, step[0])
    return step[0]


@table.model(types.GeneratorType.__next__)
def _generator_next(t: Tracer, self: Variable, /) -> Variable:
    return _yielded(t, generators.resume(t, _own(self)))


@table.model(types.GeneratorType.send, types.CoroutineType.send)
def _send(t: Tracer, self: Variable, value: Variable, /) -> Variable:
    return _yielded(t, generators.resume(t, _own(self), value))


@table.model(types.GeneratorType.throw, types.CoroutineType.throw)
def _throw(
    t: Tracer, self: Variable, kind: Variable, value: Variable = NONE, traceback: Variable = NONE, /
) -> Variable:
    if traceback.cls not in (types.NoneType, types.TracebackType):
        raise exceptions.error(t, TypeError, "throw() third argument must be a traceback object")
    exception = kind
    if isinstance(kind, ClassVariable) and issubclass(kind.real, BaseException):
        arguments = (
            []
            if operators.is_none(value)
            else list(value.items)
            if isinstance(value, TupleVariable)
            else [value]
        )
        exception = value if issubclass(value.cls, kind.real) else calls.call(t, kind, arguments)
    elif issubclass(kind.cls, BaseException) and not operators.is_none(value):
        raise exceptions.error(t, TypeError, "instance exception may not have a separate value")
    is_class = isinstance(kind, ClassVariable) and issubclass(kind.real, BaseException)
    if is_class and not issubclass(exception.cls, BaseException):
        raise Unsupported("An exception class makes something that is not an exception.")
    if not (isinstance(exception, ObjectVariable) and issubclass(exception.cls, BaseException)):
        text = "exceptions must be classes or instances deriving from BaseException"
        raise exceptions.error(t, TypeError, f"{text}, not {attributes.type_name(kind)}")
    given = [kind] if value is NONE and traceback is NONE else [kind, value, traceback]
    return _yielded(t, generators.throw(t, _own(self), exception, given))


@table.model(types.GeneratorType.close, types.CoroutineType.close)
def _close(t: Tracer, self: Variable, /) -> Variable:
    value = generators.close(t, _own(self))
    return value if _CLOSE_RETURNS else NONE


_CLOSE_RETURNS = sys.version_info >= (3, 13)
table.add(types.GeneratorType.__iter__, lambda t, self, /: self)


def _add_generator_fields(cls: Any, prefix: str, delegate: str) -> None:
    getters: dict[str, Callable[[GeneratorVariable], Any]] = {
        "running": lambda self: self.running,
        "suspended": lambda self: self.frame is not None and self.started and not self.running,
        "code": lambda self: self.code,
    }
    for name, getter in getters.items():
        table.add(
            vars(cls)[f"{prefix}_{name}"],
            Field(lambda t, self, getter=getter: ConstantVariable(getter(_own(self)))),
        )
    table.add(
        vars(cls)[f"{prefix}_{delegate}"], Field(lambda t, self: generators.delegate_of(_own(self)) or NONE)
    )
    table.add(
        vars(cls)[f"{prefix}_frame"],
        Field(lambda t, self: ObjectVariable(types.FrameType) if _own(self).frame else NONE),
    )


_add_generator_fields(types.GeneratorType, "gi", "yieldfrom")
_add_generator_fields(types.CoroutineType, "cr", "await")
