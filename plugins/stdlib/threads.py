"""Models of locks, context variables and thread-locals."""

from __future__ import annotations

import _thread
import contextvars
import sys
import threading
from typing import Any

from ...core.errors import Unsupported
from ...core.heap import reads
from ...core.heap.writes import Note, Slot, write_slot
from ...core.model_tables import Field, ModelTable
from ...core.protocol import classes, exceptions, folding
from ...core.tracer import Tracer
from ...variables import (
    BoxedVariable,
    ConstantVariable,
    ObjectVariable,
    TupleVariable,
    Variable,
)
from ...variables.values import NONE, TRUE
from ..python.objects import add_attribute_access

table = ModelTable()

# How many times the trace holds a lock. The slot has no setter, so a trace must release what it acquires.
# Each call holds the real lock throughout.
_DEPTH = Slot("count of holders", lambda lock: 0)
_RLock: Any = _thread.RLock


def _depth(t: Tracer, lock: ObjectVariable) -> int:
    found = reads.read_slot(t, lock, _DEPTH)
    return folding.scalar(t, found) if found else 0


def _acquire(t: Tracer, self: ObjectVariable, /, *args: Variable, **kwargs: Variable) -> Variable:
    if args or kwargs or (_depth(t, self) and not issubclass(self.cls, _RLock)):
        raise Unsupported(
            "A lock is acquired twice, or without waiting, so the outcome depends on other threads."
        )
    if self.source is not None:
        if t.recording.in_subgraph and not issubclass(self.cls, _RLock):
            # A call that does not come this way may be made by a thread that holds the lock.
            raise Unsupported(
                "A lock is acquired under a branch on a tensor's value, or in the body of an op.",
                "Use an RLock.",
            )
        t.heap.locks[self] = None
    write_slot(t, self, _DEPTH, ConstantVariable(_depth(t, self) + 1))
    return TRUE


def _release(t: Tracer, self: ObjectVariable, /, *exception: Variable) -> None:
    if not _depth(t, self):
        raise Unsupported("A lock is released that the trace did not acquire.")
    write_slot(t, self, _DEPTH, ConstantVariable(_depth(t, self) - 1))


for _cls in _thread.LockType, _RLock:
    table.model(_cls.acquire, _cls.__enter__)(_acquire)
    table.model(_cls.release, _cls.__exit__)(_release)
    if sys.version_info >= (3, 15):  # From 3.15, `__exit__` takes exactly three arguments.
        table.add(_cls.__exit__, lambda t, self, kind, error, traceback, /: _release(t, self))
table.model(_thread.allocate_lock, threading.Lock)(lambda t: ObjectVariable(_thread.LockType))
table.add(_RLock, lambda t: ObjectVariable(_RLock))
table.add(_thread.get_ident, lambda t: reads.query(t, _thread.get_ident))
add_attribute_access(table, threading.local)
table.add(
    threading.local.__new__,
    lambda t, cls, /: ObjectVariable(classes.subtype_to_make(t, cls, threading.local)),
)


_USED = Note(False)
_UNSET = contextvars.Token.MISSING


def _put(variable: contextvars.ContextVar[Any], value: Any) -> None:
    variable.set(value)


_VALUE = Slot("value", lambda variable: contextvars.copy_context().get(variable, _UNSET), _put)


def _is_unset(value: Variable | None) -> bool:
    return value is None or value.cls is type(_UNSET)


@table.model(contextvars.ContextVar.get)
def _get(t: Tracer, self: ObjectVariable, default: Variable | None = None, /) -> Variable:
    value = reads.read_slot(t, self, _VALUE)
    if not _is_unset(value):
        return value  # type: ignore[return-value]
    found = default or reads.query(t, _own_default, self)
    if _is_unset(found):
        raise exceptions.error(t, LookupError, self)
    return found


def _own_default(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return contextvars.Context().run(variable.get)
    except LookupError:
        return _UNSET


@table.model(contextvars.ContextVar.set)
def _set(t: Tracer, self: ObjectVariable, value: Variable, /) -> Variable:
    token = BoxedVariable(
        contextvars.Token, TupleVariable(tuple, (self, reads.read_slot(t, self, _VALUE) or NONE))
    )
    write_slot(t, self, _VALUE, value)
    return token


@table.model(contextvars.ContextVar.reset)
def _reset(t: Tracer, self: ObjectVariable, token: Any, /) -> None:
    parts: Any = token.payload if type(token) is BoxedVariable and token.cls is contextvars.Token else None
    if parts is None or parts.items[0] is not self or _USED.get(t, token):
        raise Unsupported("A ContextVar is reset with a token that is used up, or from outside the trace.")
    _USED.set(t, True, token)
    write_slot(t, self, _VALUE, parts.items[1])


table.add(vars(contextvars.Token)["old_value"], Field(lambda t, token: token.payload.items[1]))
