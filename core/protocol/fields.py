"""Attributes that C implements: `__slots__`, and the members and getters of built-in types."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

from ...variables import (
    BoxedVariable,
    CellVariable,
    ClassVariable,
    ConstantVariable,
    ConstDictVariable,
    NativeVariable,
    ObjectVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
    ViewVariable,
)
from ...variables.values import NONE
from .. import _torch
from ..errors import SideEffect, UnsupportedCall
from ..heap import reads
from ..heap.journal import will_mutate
from ..heap.writes import write_slot
from ..model_tables import Field
from . import attributes, calls, classes, exceptions, finalizers, folding

if TYPE_CHECKING:
    from ..tracer import Tracer


def _check_owner(t: Tracer, field: Any, obj: Variable) -> None:
    owner = field.__objclass__
    if owner is not obj.cls and not classes.inherits(
        t, attributes.class_of(t, obj), reads.class_variable(t, owner)
    ):
        text = f"descriptor '{field.__name__}' for '{owner.__name__}' objects doesn't apply to a"
        raise exceptions.error(t, TypeError, f"{text} '{attributes.type_name(obj)}' object")


def _is_python_slot(field: Any) -> bool:
    return type(field) is types.MemberDescriptorType and "__slots__" in vars(field.__objclass__)


def _is_of_a_tensor(field: Any, obj: Variable) -> bool:
    """Whether `field` is being read from a tensor, or is one of `TensorBase`'s own.

    Operations change such a field, so its value from the start of the call cannot be used.
    """
    return isinstance(obj, TensorVariable) or field.__objclass__ is _torch.TensorBase


def _refuse(field: Any, verb: str) -> UnsupportedCall:
    return UnsupportedCall(
        f"`{field.__objclass__.__qualname__}.{field.__name__}` is {verb} by C code that has no model."
    )


def get(t: Tracer, field: Any, obj: Variable) -> Variable:
    _check_owner(t, field, obj)
    model = calls.model_of(t, field)
    found: Variable | None
    if isinstance(model, Field) and model.get is not None:
        found = model.get(t, obj)
    elif field.__name__ == "__dict__" and attributes.is_run_time_object(obj):
        raise _refuse(field, "read")
    elif field.__name__ == "__dict__" and isinstance(obj, ObjectVariable):
        found = reads.instance_dict(t, obj)
        if isinstance(obj, ClassVariable) and found is not None:
            found = ViewVariable(types.MappingProxyType, found)
    elif _is_python_slot(field) and isinstance(obj, ObjectVariable):
        found = reads.read_slot(t, obj, field) or attributes.of_run_time_object(obj, field.__name__)
    elif (
        isinstance(obj, ConstantVariable | SymNumberVariable | NativeVariable)
        or field.__objclass__ in reads.BOXED
    ):
        found = folding.fold(t, field.__get__, [obj], {}, pin=isinstance(obj, ConstantVariable))
    elif isinstance(obj, TupleVariable) and field.__name__ in getattr(obj.cls, "__match_args__", ()):
        found = obj.items[obj.cls.__match_args__.index(field.__name__)]  # type: ignore[attr-defined]
    elif isinstance(obj, ObjectVariable) and not _is_of_a_tensor(field, obj):
        found = reads.read_slot(t, obj, field)
        if found is None and obj.source is None and model is None:
            if not issubclass(obj.cls, BaseException):
                raise _refuse(field, "read")
            found = NONE if type(field) is types.MemberDescriptorType else None
    else:
        raise _refuse(field, "read")
    if found is None:
        raise attributes.missing(t, obj, field.__name__)
    return found


def set_(t: Tracer, field: Any, obj: Variable, value: Variable | None) -> None:
    _check_owner(t, field, obj)
    model = calls.model_of(t, field)
    if isinstance(model, Field) and model.set is not None:
        model.set(t, obj, value)
    elif isinstance(obj, ConstantVariable | SymNumberVariable):
        raise read_only(t, field)
    elif not isinstance(obj, ObjectVariable):
        raise _refuse(field, "set")
    elif field.__name__ == "__dict__" and not isinstance(obj, ClassVariable) and value is not None:
        if not isinstance(value, ConstDictVariable):
            text = f"__dict__ must be set to a dictionary, not a '{attributes.type_name(value)}'"
            raise exceptions.error(t, TypeError, text)
        if t.recording.in_subgraph and obj.born < t.journal.floor:
            raise SideEffect("An object is given another `__dict__` under a branch, or in the body of an op.")
        write_slot(t, obj, field, value)
        obj.dict = value
    elif _is_python_slot(field):
        if obj.source is not None and field not in (obj.original_slots or ()):
            finalizers.will_drop_from(t, obj, field)
        if value is None and reads.read_slot(t, obj, field) is None:
            raise exceptions.error(t, AttributeError, field.__name__)
        write_slot(t, obj, field, value)
    elif isinstance(obj, BoxedVariable | TupleVariable) and not isinstance(obj, ClassVariable):
        raise read_only(t, field)
    else:
        raise _refuse(field, "set")


def read_only(t: Tracer, field: Any) -> exceptions.Raised:
    if type(field) is types.MemberDescriptorType:
        return exceptions.error(t, AttributeError, "readonly attribute")
    text = f"attribute '{field.__name__}' of '{field.__objclass__.__name__}' objects is not writable"
    return exceptions.error(t, AttributeError, text)


def write_cell(t: Tracer, cell: CellVariable, value: Variable | None) -> None:
    if cell.source is not None and id(cell) not in t.heap.mutated:
        finalizers.will_drop_from(t, cell, types.CellType.cell_contents)
    will_mutate(t, cell)
    cell.content = value
