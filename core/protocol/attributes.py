"""Getting and setting attributes, along the real MRO and with descriptors, as CPython does."""

from __future__ import annotations

import collections
import threading
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...variables import (
    BoxedVariable,
    ClassVariable,
    ConstantVariable,
    MethodVariable,
    ObjectVariable,
    OpaqueVariable,
    SuperVariable,
    TensorVariable,
    TupleVariable,
    UserFunctionVariable,
    Variable,
)
from ...variables.values import ABSENT, NONE, UNREAD
from ..errors import UnsupportedCall
from ..heap import reads
from ..heap.identity import require_known_identity, twins_of
from . import calls, classes, dicts, exceptions, fields, imports

if TYPE_CHECKING:
    from ..tracer import Tracer

TUPLE_GETTER: type = type(vars(collections.namedtuple("Pair", "first"))["first"])
_FIELDS = frozenset({types.GetSetDescriptorType, types.MemberDescriptorType, TUPLE_GETTER})
_BOUND_TYPES: dict[type, type] = {
    types.MethodDescriptorType: types.BuiltinMethodType,
    types.WrapperDescriptorType: types.MethodWrapperType,
}
# C types of these modules either use the generic lookup or are in _GETTERS.
_KNOWN_MODULES = {
    "builtins",
    "collections",
    "itertools",
    "functools",
    "operator",
    "types",
    "_thread",
    "re",
    "_io",
}
_KNOWN_MODULES |= {"_contextvars", "_random", "_collections", "decimal", "datetime", "torch", "numpy"}


def class_of(t: Tracer, obj: Variable) -> ClassVariable:
    return t.heap.classes.get(id(obj.cls)) or reads.class_variable(t, obj.cls)


def type_name(obj: Variable) -> str:
    """The name by which CPython's messages call the type of `obj`."""
    cls = obj.cls
    qualified = reads.is_immutable(cls) and cls.__module__ != "builtins"
    return f"{cls.__module__}.{cls.__name__}" if qualified else cls.__name__


def lookup(t: Tracer, cls: type, name: str) -> Variable | None:
    """Find `name` along the MRO of `cls`."""
    kind = t.heap.classes.get(id(cls)) or reads.class_variable(t, cls)
    found = kind.lookups.get(name, UNREAD)
    return _search(t, kind, name) if found is UNREAD else found


def _search(t: Tracer, kind: ClassVariable, name: str) -> Variable | None:
    found = None
    for base in kind.mro or classes.mro_of(t, kind):
        found = dicts.lookup(t, base.dict, name)  # type: ignore[arg-type]
        if found is not None:
            break
    kind.lookups[name] = found
    return found


def bind(t: Tracer, found: Variable, obj: Variable | None, owner: ClassVariable) -> Variable:
    """Apply the descriptor protocol's `__get__` to the class attribute `found`.

    `obj` is the instance, or None for access through the class `owner`.
    """
    kind = type(found)
    if kind is UserFunctionVariable:
        return found if obj is None else MethodVariable(types.MethodType, found, obj)
    cls = found.cls
    if kind is ConstantVariable:
        descriptor = found.value  # type: ignore[attr-defined]
        if cls is types.ClassMethodDescriptorType:
            return MethodVariable(types.BuiltinMethodType, found, owner)
        if obj is None:
            return found
        if cls in _BOUND_TYPES:
            return MethodVariable(_BOUND_TYPES[cls], found, obj)
        if cls is TUPLE_GETTER and isinstance(obj, TupleVariable):
            index: int = descriptor.__reduce__()[1][0]
            if index >= len(obj.items):
                raise exceptions.error(t, IndexError, "tuple index out of range")
            return obj.items[index]
        if cls is TUPLE_GETTER:
            raise UnsupportedCall("A field of a named tuple is read from something that is not a tuple.")
        if cls in _FIELDS:
            if descriptor.__name__ == "__dict__" and type(obj) is ObjectVariable and obj.dict is not None:
                return obj.dict
            return fields.get(t, descriptor, obj)
        if not hasattr(cls, "__get__"):
            return found
    getter = lookup(t, cls, "__get__")
    return found if getter is None else calls.call(t, getter, [found, obj or NONE, owner])


def _is_data_descriptor(t: Tracer, found: Variable) -> bool:
    cls = found.cls
    if type(found) is ConstantVariable:
        return cls in _FIELDS
    if cls is property:
        return True
    if cls is types.FunctionType or lookup(t, cls, "__get__") is None:
        return False
    return lookup(t, cls, "__set__") is not None or lookup(t, cls, "__delete__") is not None


def generic_get(t: Tracer, kind: ClassVariable, obj: Any, name: str) -> Variable | None:
    """Trace `object.__getattribute__(obj, name)`, with None for a missing attribute. `kind` is the class."""
    found = kind.lookups.get(name, UNREAD)
    if found is UNREAD:
        found = _search(t, kind, name)
    if found is not None and type(found) is not UserFunctionVariable and _is_data_descriptor(t, found):
        return bind(t, found, obj, kind)
    if isinstance(obj, ObjectVariable):
        namespace = obj.dict
        if namespace is None and obj.source is not None:
            namespace = reads.instance_dict(t, obj)
        if namespace is not None:
            value = namespace.entries.get(name, UNREAD)
            if value is UNREAD:
                value = dicts.lookup(t, namespace, name)  # type: ignore[assignment]
            if value is not None and value is not ABSENT:
                return value
    if type(obj) is BoxedVariable and (own := of_run_time_object(obj, name)) is not None:
        return own
    if found is None and type(obj) is OpaqueVariable and obj.cls.__dictoffset__:
        raise UnsupportedCall(f"`{name}` is read from a {obj.cls.__name__} that only the running graph has.")
    if found is None and type(obj) is TensorVariable and obj.ambiguous:
        for twin in twins_of(obj):
            if not twin.ambiguous and generic_get(t, class_of(t, twin), twin, name):
                require_known_identity(obj)
    return found and bind(t, found, obj, kind)


def is_run_time_object(obj: Variable) -> bool:
    return type(obj) is BoxedVariable and isinstance(obj.payload, OpaqueVariable) and not obj.source


def of_run_time_object(obj: Any, name: str) -> Variable | None:
    """The attribute `name` that an object made by the running graph gets there, not from the traced program.

    None if `obj` is no such object, or has no such attribute of its own.
    """
    if not is_run_time_object(obj):
        return None
    if obj.payload.attribute is None and not callable(getattr(obj.cls, name, None)):
        raise UnsupportedCall(f"`{name}` is read from a {obj.cls.__name__} that only the running graph has.")
    return obj.payload.attribute and obj.payload.attribute(obj, name)  # type: ignore[no-any-return]


def _class_get(t: Tracer, meta: ClassVariable, cls: ClassVariable, name: str) -> Variable | None:
    from_meta = lookup(t, meta.real, name)
    if from_meta is not None and _is_data_descriptor(t, from_meta):
        return bind(t, from_meta, cls, meta)
    found = lookup(t, cls.real, name)
    if found is not None:
        return bind(t, found, None, cls)
    return from_meta and bind(t, from_meta, cls, meta)


def _module_get(t: Tracer, kind: ClassVariable, module: ObjectVariable, name: str) -> Variable | None:
    if reads.LAZY_IMPORT and module.source is not None and (namespace := reads.instance_dict(t, module)):
        imports.finish_lazy_import(t, namespace, name)
    found = generic_get(t, kind, module, name)
    if found is None and reads.LAZY_IMPORT:
        found = imports.lazy_submodule(t, module, name)
    if found is None and module.dict is not None:
        fallback = dicts.lookup(t, module.dict, "__getattr__")
        if fallback is not None:
            return calls.call_module_getattr(t, fallback, module, name)
    return found


def _super_get(t: Tracer, kind: ClassVariable, proxy: SuperVariable, name: str) -> Variable | None:
    if type(proxy) is not SuperVariable:
        raise UnsupportedCall("A `super` object was made outside the trace.", "Pass the object itself.")
    if name != "__class__":
        owner = proxy.receiver_class
        mro = classes.mro_of(t, owner)
        for base in mro[mro.index(proxy.start) + 1 :] if proxy.start in mro else ():
            found = dicts.lookup(t, base.dict, name)  # type: ignore[arg-type]
            if found is not None:
                return bind(t, found, None if proxy.receiver is owner else proxy.receiver, owner)
    return generic_get(t, kind, proxy, name)


def _method_get(t: Tracer, kind: ClassVariable, method: MethodVariable, name: str) -> Variable | None:
    found = lookup(t, method.cls, name)
    return get(t, method.function, name) if found is None else bind(t, found, method, kind)


def _constant_get(t: Tracer, kind: ClassVariable, alias: ConstantVariable, name: str) -> Variable | None:
    return reads.read_fixed(t, getattr(alias.value, name)) if hasattr(alias.value, name) else None


def _local_get(t: Tracer, kind: ClassVariable, local: ObjectVariable, name: str) -> Variable | None:
    return reads.instance_dict(t, local) if name == "__dict__" else generic_get(t, kind, local, name)


def _custom_get(t: Tracer, kind: ClassVariable, obj: Variable, name: str) -> Variable | None:
    method = lookup(t, kind.real, "__getattribute__")
    assert method is not None
    return calls.call_special(t, method, obj, ConstantVariable(name))


_GETTERS: dict[type, Callable[..., Variable | None]] = {
    type: _class_get,
    types.ModuleType: _module_get,
    super: _super_get,
    types.MethodType: _method_get,
    types.GenericAlias: _constant_get,
    types.UnionType: _constant_get,
    threading.local: _local_get,
}


def native_getter(owner: type) -> Callable[..., Variable | None]:
    """The function that models `__getattribute__` of the C type `owner`. An unknown type is refused."""
    if owner.__name__ == "pybind11_type":
        return _class_get
    if owner not in _GETTERS and owner.__module__ not in _KNOWN_MODULES:
        raise UnsupportedCall(f"`{owner.__qualname__}` looks up its attributes in C.")
    return _GETTERS.get(owner, generic_get)


def _slot_owner(method: Any, name: str, cls: type) -> Any:
    """The C base of `cls` that defines `method`, if that is its own slot wrapper for `name`.

    None for any other method, as in `__setattr__ = dict.__setitem__`.
    """
    if method.cls is types.WrapperDescriptorType and method.value.__name__ == name:
        owner = method.value.__objclass__
        return owner if type.__subclasscheck__(owner, cls) else None
    return None


def getter_of(t: Tracer, kind: ClassVariable) -> Any:
    """The function that looks up attributes for instances of a class."""
    if kind.getter is not None:
        return kind.getter
    method = lookup(t, kind.real, "__getattribute__")
    if owner := _slot_owner(method, "__getattribute__", kind.real):
        kind.getter = native_getter(owner)
    else:
        kind.getter = _custom_get
    return kind.getter


def get(t: Tracer, obj: Variable, name: str, required: bool = True) -> Variable:
    """Trace `obj.name`.

    Unless `required`, a failed lookup gives ABSENT, which is cheaper than raising. An AttributeError from a
    property or `__getattr__` is still raised.
    """
    kind = t.heap.classes.get(id(obj.cls)) or reads.class_variable(t, obj.cls)
    try:
        found: Variable | None = (kind.getter or getter_of(t, kind))(t, kind, obj, name)
        if found is not None:
            return found
    except exceptions.Raised as raised:
        if not exceptions.is_a(raised, AttributeError) or lookup(t, obj.cls, "__getattr__") is None:
            raise
    fallback = lookup(t, obj.cls, "__getattr__")
    if fallback is not None:
        return calls.call_special(t, fallback, obj, ConstantVariable(name))
    if required:
        raise missing(t, obj, name)
    return ABSENT


def find(t: Tracer, obj: Variable, name: str) -> Variable | None:
    """`obj.name`, or None where that raises AttributeError."""
    try:
        found = get(t, obj, name, False)
    except exceptions.Raised as raised:
        if exceptions.is_a(raised, AttributeError):
            return None
        raise
    return None if found is ABSENT else found


def missing(t: Tracer, obj: Variable, name: str) -> exceptions.Raised:
    subject = f"'{type_name(obj)}' object"
    if isinstance(obj, ClassVariable):
        subject = f"type object '{obj.real.__name__}'"
    elif isinstance(obj, ObjectVariable) and isinstance(obj.real, types.ModuleType):
        subject = f"module '{obj.real.__name__}'"
    text = f"{subject} has no attribute '{name}'"
    return exceptions.error(t, AttributeError, text, name=ConstantVariable(name), obj=obj)


def assign(t: Tracer, obj: Variable, name: str, value: Variable | None) -> None:
    """Trace `obj.name = value`, or `del obj.name` if `value` is None."""
    slot = "__delattr__" if value is None else "__setattr__"
    method = lookup(t, obj.cls, slot)
    assert method is not None
    if owner := _slot_owner(method, slot, obj.cls):
        native_getter(owner)
        generic_set(t, obj, name, value)
    else:
        calls.call_special(t, method, obj, ConstantVariable(name), *([value] if value else []))


def generic_set(t: Tracer, obj: Variable, name: str, value: Variable | None) -> None:
    if isinstance(obj, ClassVariable) and reads.is_immutable(obj.real):
        text = f"cannot set {name!r} attribute of immutable type '{obj.real.__name__}'"
        raise exceptions.error(t, TypeError, text)
    if value is None and is_run_time_object(obj):
        raise UnsupportedCall(f"`{name}` is deleted from a {obj.cls.__name__} that the running graph makes.")
    found = lookup(t, obj.cls, name)
    if found is not None and _set_through(t, found, obj, value):
        return
    namespace = reads.instance_dict(t, obj) if isinstance(obj, ObjectVariable) else None
    if namespace is None and found is not None:
        raise exceptions.error(
            t, AttributeError, f"'{type_name(obj)}' object attribute '{name}' is read-only"
        )
    if namespace is not None and value is not None:
        dicts.store(t, namespace, name, value)
    elif namespace is None or not dicts.delete(t, namespace, name):
        raise missing(t, obj, name)


def _set_through(t: Tracer, descriptor: Variable, obj: Variable, value: Variable | None) -> bool:
    if type(descriptor) is ConstantVariable:
        if descriptor.cls is TUPLE_GETTER:
            raise exceptions.error(t, AttributeError, f"can't {'set' if value else 'delete'} attribute")
        if descriptor.cls in _FIELDS:
            fields.set_(t, descriptor.value, obj, value)
        return descriptor.cls in _FIELDS
    wanted, other = ("__set__", "__delete__") if value else ("__delete__", "__set__")
    method = lookup(t, descriptor.cls, wanted)
    if method is not None:
        calls.call_special(t, method, descriptor, obj, *([value] if value else []))
    elif lookup(t, descriptor.cls, other) is not None:
        raise exceptions.error(t, AttributeError, wanted)
    return method is not None
