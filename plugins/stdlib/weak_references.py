"""Models of `weakref` and `id`, whose results depend on which objects are still alive."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from ...core.errors import Unsupported, UnsupportedValue
from ...core.heap import reads, snapshots
from ...core.heap.identity import require_known_identity
from ...core.heap.writes import Knowledge, Note
from ...core.model_tables import ModelTable, VariableKind
from ...core.plugin_api import call_original
from ...core.protocol import attributes, exceptions, finalizers, operators
from ...core.tracer import Tracer
from ...variables import (
    BoxedVariable,
    GeneratorVariable,
    ObjectVariable,
    Variable,
)
from ...variables.choices import is_undecided
from ...variables.values import NONE

table = ModelTable()


_CALLBACK: Note[Variable] = Note(NONE)
_TEMPORARIES: Knowledge[set[Variable]] = Knowledge(lambda t: set())  # By class: temporaries given to `id`.


@table.model(weakref.ref)
def _new_reference(t: Tracer, target: Variable, callback: Variable = NONE, /) -> Variable:
    if not operators.is_none(callback) and target.source is None:
        raise UnsupportedValue(
            "A weak reference has a callback, and a trace cannot tell when objects die.",
            "Make it outside the traced function.",
        )
    if not target.cls.__weakrefoffset__:
        raise exceptions.error(
            t, TypeError, f"cannot create weak reference to '{attributes.type_name(target)}' object"
        )
    made = BoxedVariable(weakref.ref, target)
    _CALLBACK.set(t, callback, made)
    return made


@table.model(vars(weakref.ref)["__call__"])
def _dereference(t: Tracer, self: ObjectVariable, /) -> Variable:
    if not isinstance(self, BoxedVariable):
        target = reads.query(t, vars(weakref.ref)["__call__"], self)
    else:
        target = self.payload
    if target.source is not None and isinstance(target, ObjectVariable):
        if finalizers.has_dropped(t) and not _is_in_use(t, target):
            finalizers.require_live_weak_targets(t, target)
    elif target.source is None and isinstance(self, BoxedVariable) and not _is_in_use(t, target):
        raise Unsupported("A weak reference is followed to an object made in the trace, which may have died.")
    return target


def _weak_length(method: Any, t: Tracer, self: Variable, /) -> Variable:
    finalizers.require_live_weak_targets(t)
    return call_original(t, method, self)


for _table in weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary:
    table.add(_table.__len__, functools.partial(_weak_length, _table.__len__))


@table.model(id)
def _id(t: Tracer, obj: Variable, /) -> Variable:
    require_known_identity(obj)
    if (
        isinstance(obj, ObjectVariable)
        and obj.source is None
        and not (t.thread.frame and obj in t.thread.frame.locals)
    ):
        # It may die at once, and CPython may then give the next of its type the same address.
        if not _is_in_use(t, obj):
            temporaries = _TEMPORARIES.of(t, attributes.class_of(t, obj))
            temporaries.add(obj)
            if len(temporaries) > 1:
                raise Unsupported(
                    "`id` is taken of two temporary objects, which may or may not share an address."
                )
    return reads.address_of(t, obj)


def _is_in_use(t: Tracer, target: Variable) -> bool:
    """Whether a running frame still reaches `target` in every case, so that it is certainly alive."""
    roots: list[Variable | None] = []
    frame = t.thread.frame
    while frame is not None:
        roots, frame = [frame.function.globals, *roots, *frame.locals, *frame.stack], frame.caller
    return target in snapshots.reachable(roots, _keeps_its_parts, follows_reads=True)


def _keeps_its_parts(holder: Variable) -> bool:
    """Whether `holder` is sure to keep the objects that it refers to alive.

    A weak reference is not, nor is a value that differs by case. An iterator drops its items when it ends,
    and only for a generator does the trace know what is left.
    """
    if is_undecided(holder) or holder.cls is weakref.ref:
        return False
    return isinstance(holder, GeneratorVariable) or not hasattr(holder.cls, "__next__")


table.represent(
    VariableKind(rebuild=lambda t, self: (weakref.ref, [self.payload, _CALLBACK.get(t, self)])), weakref.ref
)
table.polyfill(weakref.ref.__hash__)(lambda self, /: hash(self()))
table.polyfill(weakref.ref.__eq__)(
    lambda self, other, /: (
        (self is other or (self() is not None and self() == other()))
        if isinstance(other, weakref.ref)
        else NotImplemented
    )
)
