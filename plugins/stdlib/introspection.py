"""Models of `sys`, frames, `importlib`, `typing`, `weakref` and `id`."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

from ...core.errors import Unsupported, UnsupportedValue
from ...core.heap import reads, snapshots
from ...core.heap.identity import require_known_identity
from ...core.heap.writes import Knowledge, Note
from ...core.model_tables import Field, ModelTable, VariableKind
from ...core.plugin_api import call_original
from ...core.process import isolation
from ...core.protocol import attributes, exceptions, finalizers, folding, imports, operators
from ...core.tracer import Tracer
from ...variables import (
    BoxedVariable,
    ConstantVariable,
    FrameVariable,
    ObjectVariable,
    Variable,
)
from ...variables.choices import is_undecided
from ...variables.values import NONE
from ..python.objects import locals_of
from ..python.sequence_types import position

table = ModelTable()
_typing: Any = typing

table.add(sys.getrecursionlimit, lambda t: reads.query(t, isolation.real_recursion_limit))
table.add(sys.getfilesystemencoding, folding.pure(sys.getfilesystemencoding))


def _has_spec(name: str) -> bool | None:
    try:
        return importlib.util.find_spec(name) is not None
    except Exception:
        return None


@table.model(importlib.util.find_spec)
def _find_spec(t: Tracer, /, name: Variable) -> Variable:
    found = folding.scalar(t, reads.query(t, _has_spec, folding.scalar(t, name)))
    if found is None:
        raise Unsupported(f"Looking for the module {folding.scalar(t, name)!r} raises.")
    return ObjectVariable(importlib.machinery.ModuleSpec) if found else NONE


def _installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


table.add(_installed_version, lambda t, name: reads.query(t, _installed_version, folding.scalar(t, name)))


@table.polyfill(importlib.metadata.version)
def _version(distribution_name: str) -> str:
    found = _installed_version(distribution_name)
    if found is None:
        raise importlib.metadata.PackageNotFoundError(distribution_name)
    return found


@table.model(importlib.import_module)
def _import_module(t: Tracer, /, name: Variable, package: Variable = NONE) -> Variable:
    absolute = folding.Bridge(t).run(
        importlib.util.resolve_name, folding.scalar(t, name), folding.scalar(t, package)
    )
    return imports.import_module(t, absolute, None, ("__name__",), 0)


@table.model(__import__)
def _import(
    t: Tracer, /, name: Variable, globals: Variable = NONE, locals: Variable = NONE, fromlist: Variable = NONE
) -> Variable:
    return imports.import_module(t, folding.scalar(t, name), None, folding.to_python(t, fromlist), 0)


_inspect: Any = inspect
if hasattr(inspect, "_shadowed_dict_from_weakref_mro_tuple"):
    # `getattr_static` caches by weak references, whose hashes no guard can follow. This skips the cache.
    _uncached = _inspect._shadowed_dict_from_weakref_mro_tuple.__wrapped__
    table.polyfill(_inspect._shadowed_dict)(
        lambda klass: _uncached(*[lambda base=base: base for base in _inspect._static_getmro(klass)])
    )


def _frame_at(t: Tracer, frame: Any, depth: int) -> Variable:
    while frame is not None and (frame.function.globals.fixed or (depth := depth - 1) >= 0):
        frame = frame.caller
    if frame is None:
        raise Unsupported("The program looks at the frames of its caller.")
    return FrameVariable(types.FrameType, frame)


table.add(
    sys._getframe, lambda t, depth=None, /: _frame_at(t, t.thread.frame, position(t, depth) if depth else 0)
)
if hasattr(sys, "_getframemodulename"):
    table.polyfill(sys._getframemodulename)(lambda depth=0: sys._getframe(depth).f_globals.get("__name__"))
_FRAME_FIELDS: dict[str, Callable[..., Variable]] = {
    "f_globals": lambda t, frame: frame.function.globals,
    "f_code": lambda t, frame: ConstantVariable(frame.code.real),
    "f_lineno": lambda t, frame: ConstantVariable(frame.location().line),
    "f_back": lambda t, frame: _caller_of(t, frame),
}


if sys.version_info < (3, 13):  # Later it is a live view, through which a frame can be changed.
    _FRAME_FIELDS["f_locals"] = locals_of


def _caller_of(t: Tracer, frame: Any) -> Variable:
    if frame.code.real.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
        raise Unsupported("The program looks at the caller of a generator's frame.")
    return _frame_at(t, frame, 1)


def _own_frame(frame: Any) -> Any:
    if not isinstance(frame, FrameVariable):
        raise Unsupported("The program looks into a frame that is not running.")
    return frame.frame


for _name, _getter in _FRAME_FIELDS.items():
    table.add(
        vars(types.FrameType)[_name], Field(lambda t, frame, getter=_getter: getter(t, _own_frame(frame)))
    )


def _add_type_expression(function: Any) -> None:
    """Model a `typing` operation, such as `Optional[int]` or `TypeVar("T")`, by really running it.

    It gets no proxies: annotations are made of constants and classes, and `typing` keeps them in its caches.
    """

    @table.model(function)
    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        if type(function) is types.ClassMethodDescriptorType and args:
            folding.to_python(t, args[0])  # It refuses a class of the trace's, whose stand-in is not generic.
        bridge = folding.Bridge(t, proxies=False)
        return bridge.back(
            bridge.run(
                function, *map(bridge.over, args), **{name: bridge.over(arg) for name, arg in kwargs.items()}
            ),
            pin=True,
        )


_FORMS = [cls for cls in vars(typing).values() if isinstance(cls, type) and issubclass(cls, _typing._Final)]
table.represent(
    VariableKind(pinned=True), *_FORMS, typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple, typing.NewType
)
for _cls in *_FORMS, typing.TypeVar, typing.Generic, typing.Annotated, typing.Union:
    for _name in "__getitem__", "__class_getitem__", "__or__", "__ror__":
        if isinstance(_cls, type) and _name in vars(_cls):
            _add_type_expression(getattr(vars(_cls)[_name], "__func__", vars(_cls)[_name]))
for _cls in typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple:
    _add_type_expression(_cls)
table.add(_typing._idfunc, lambda t, value, /: value) if hasattr(typing, "_idfunc") else None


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
        if not any(root is target for root in _held_by_frames(t)):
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
    return target in snapshots.reachable(_held_by_frames(t), _keeps_its_parts)


def _held_by_frames(t: Tracer) -> list[Variable | None]:
    roots: list[Variable | None] = []
    frame = t.thread.frame
    while frame is not None:
        roots, frame = [*roots, *frame.locals, *frame.stack], frame.caller
    return roots


def _keeps_its_parts(holder: Variable) -> bool:
    """Whether `holder` is sure to keep the objects that it refers to alive.

    A weak reference is not, nor is a value that differs by case. An iterator drops its items when it ends.
    """
    return not is_undecided(holder) and holder.cls is not weakref.ref and not hasattr(holder.cls, "__next__")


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


if hasattr(typing, "_generic_init_subclass"):  # From 3.12 the method is C that only calls this.
    table.polyfill(vars(typing.Generic)["__init_subclass__"])(_typing._generic_init_subclass)
