"""Classes: their MRO, making instances, subclass checks, and making a class inside a trace."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

import torch

from ...variables import (
    CellVariable,
    ClassVariable,
    ConstantVariable,
    ConstDictVariable,
    ObjectVariable,
    Source,
    SuperVariable,
    TensorVariable,
    TupleVariable,
    UnknownVariable,
    UserFunctionVariable,
    Variable,
)
from ...variables.sources import ATTRIBUTE
from ...variables.values import NONE
from ..errors import Unsupported, UnsupportedValue
from ..heap import reads
from ..heap.identity import require_known_class
from ..heap.journal import will_mutate
from ..ir.guards import IS
from . import attributes, calls, dicts, exceptions, folding, operators

if TYPE_CHECKING:
    from ..tracer import Tracer

_real_mro = vars(type)["__mro__"].__get__
_real_bases = vars(type)["__bases__"].__get__


def mro_of(t: Tracer, cls: ClassVariable) -> list[ClassVariable]:
    if cls.mro is None:
        real = _real_mro(cls.real)
        if cls.dict is not None and not cls.dict.fixed:
            t.guards.add(Source(ATTRIBUTE, cls.source, "__mro__"), IS, real)
        cls.mro = [reads.class_variable(t, base) for base in real]
    return cls.mro


def bases_of(t: Tracer, cls: ClassVariable) -> list[ClassVariable]:
    if cls.bases is None:
        mro_of(t, cls)  # Assigning __bases__ makes a new MRO, so that guard covers both.
        cls.bases = [reads.class_variable(t, base) for base in _real_bases(cls.real)]
    return cls.bases


def inherits(t: Tracer, cls: ClassVariable, base: ClassVariable) -> bool:
    return cls is base or base in (cls.mro or mro_of(t, cls))


def is_written_in_c(cls: type) -> bool:
    return reads.is_immutable(cls) or isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def native_base(cls: type) -> type:
    """The nearest base of `cls` that is written in C, which decides how instances are laid out."""
    while not is_written_in_c(cls):
        cls = cls.__base__  # type: ignore[assignment]
    return cls


def instantiate(t: Tracer, cls: ClassVariable, args: list[Variable], kwargs: calls.Keywords) -> Variable:
    """Trace `cls(*args, **kwargs)` as `type.__call__` does it: `__new__`, and then `__init__`."""
    obj = calls.call(t, attributes.get(t, cls, "__new__"), [cls, *args], kwargs)
    kind = attributes.class_of(t, obj)
    if inherits(t, kind, cls):
        init = attributes.lookup(t, obj.cls, "__init__")
        assert init is not None
        if getattr(init, "value", None) is not object.__init__:
            result = calls.call(t, attributes.bind(t, init, obj, kind), args, kwargs)
            if not operators.is_none(result):
                text = f"__init__() should return None, not '{attributes.type_name(result)}'"
                raise exceptions.error(t, TypeError, text)
    return obj


def subtype_to_make(t: Tracer, cls: Variable, base: type) -> type:
    """Check the first argument of `base.__new__`, and return it as a real type."""
    if not isinstance(cls, ClassVariable):
        text = f"{base.__name__}.__new__(X): X is not a type object ({attributes.type_name(cls)})"
        raise exceptions.error(t, TypeError, text)
    name = cls.real.__name__
    if not issubclass(cls.real, base):
        text = f"{base.__name__}.__new__({name}): {name} is not a subtype of {base.__name__}"
        raise exceptions.error(t, TypeError, text)
    if cls.real is not base and native_base(cls.real) is bool:
        raise exceptions.error(t, TypeError, "int.__new__(bool) is not safe, use bool.__new__()")
    if cls.real is not base and isinstance(attributes.lookup(t, cls.real, "__del__"), UserFunctionVariable):
        reason = f"`{name}` has a `__del__`, and a trace cannot tell when its instances die."
        raise UnsupportedValue(reason, "Make the object outside the traced function.")
    return cls.real  # type: ignore[no-any-return]


def is_instance(t: Tracer, obj: Variable, cls: Variable) -> bool:
    if type(obj) is UnknownVariable:
        raise obj.refusal
    if isinstance(cls, ClassVariable):
        if obj.cls is cls.real:
            return True
        if type(obj) is TensorVariable and obj.ambiguous and issubclass(cls.real, torch.Tensor):
            require_known_class(obj)
        if cls.cls is type:
            return plain_instance_check(t, cls, obj)
    return _check(t, obj, cls, "__instancecheck__", is_instance)


def is_subclass(t: Tracer, derived: Variable, cls: Variable) -> bool:
    if type(derived) is UnknownVariable:
        raise derived.refusal
    if cls.cls is type and isinstance(cls, ClassVariable) and isinstance(derived, ClassVariable):
        return inherits(t, derived, cls)
    return _check(t, derived, cls, "__subclasscheck__", is_subclass)


def _check(t: Tracer, subject: Variable, cls: Variable, name: str, again: Any) -> bool:
    if type(cls) is UnknownVariable:
        raise cls.refusal
    if cls.cls is types.UnionType:
        cls = attributes.get(t, cls, "__args__")
    if isinstance(cls, TupleVariable):
        return any(again(t, subject, option) for option in cls.items)
    method = attributes.lookup(t, cls.cls, name)
    if method is not None:
        return operators.truth(t, calls.call_special(t, method, cls, subject))
    if attributes.find(t, cls, "__bases__") is not None:
        raise Unsupported("An object that is not a class poses as one, with `__bases__`.")
    if again is is_instance:
        raise exceptions.error(
            t, TypeError, "isinstance() arg 2 must be a type, a tuple of types, or a union"
        )
    require_class(t, subject)
    raise exceptions.error(t, TypeError, "issubclass() arg 2 must be a class, a tuple of classes, or a union")


def require_class(t: Tracer, derived: Variable) -> ClassVariable:
    if isinstance(derived, ClassVariable):
        return derived
    if attributes.find(t, derived, "__bases__") is not None:
        raise Unsupported("An object that is not a class poses as one, with `__bases__`.")
    raise exceptions.error(t, TypeError, "issubclass() arg 1 must be a class")


def plain_instance_check(t: Tracer, cls: ClassVariable, obj: Variable) -> bool:
    kind = attributes.class_of(t, obj)
    if inherits(t, kind, cls):
        return True
    if not isinstance(obj, ObjectVariable) or kind.dict.fixed:  # type: ignore[union-attr]
        return False
    claimed = attributes.find(t, obj, "__class__")
    return isinstance(claimed, ClassVariable) and claimed is not kind and inherits(t, claimed, cls)


def make_super(t: Tracer, start: Variable, receiver: Variable) -> SuperVariable:
    if not isinstance(start, ClassVariable):
        raise exceptions.error(
            t, TypeError, f"super() argument 1 must be a type, not {attributes.type_name(start)}"
        )
    if isinstance(receiver, ClassVariable) and inherits(t, receiver, start):
        return SuperVariable(super, start, receiver, receiver)
    kind: Variable | None = attributes.class_of(t, receiver)
    if not inherits(t, kind, start):  # type: ignore[arg-type]
        kind = attributes.find(t, receiver, "__class__")
    if not (isinstance(kind, ClassVariable) and inherits(t, kind, start)):
        raise exceptions.error(t, TypeError, "super(type, obj): obj must be an instance or subtype of type")
    return SuperVariable(super, start, receiver, kind)


def winning_metaclass(t: Tracer, meta: ClassVariable, bases: tuple[Variable, ...]) -> ClassVariable:
    for base in bases:
        other = attributes.class_of(t, base)
        if inherits(t, other, meta):
            meta = other
        elif not inherits(t, meta, other):
            text = "metaclass conflict: the metaclass of a derived class must be a (non-strict) subclass"
            raise exceptions.error(t, TypeError, f"{text} of the metaclasses of all its bases")
    return meta


def _stand_in(t: Tracer, cls: ClassVariable) -> type:
    """A real class with the layout and ancestry of `cls`, but none of its code."""
    if cls.source is None or is_written_in_c(cls.real):
        return cls.real  # type: ignore[no-any-return]
    if cls.stand_in is None:
        slots = {name: value for name, value in vars(cls.real).items() if name == "__slots__"}
        cls.stand_in = type(cls.real.__name__, tuple(_stand_in(t, base) for base in bases_of(t, cls)), slots)
        t.heap.classes[id(cls.stand_in)] = cls
    return cls.stand_in


def make_class(
    t: Tracer,
    meta: ClassVariable,
    name: str,
    bases: list[ClassVariable],
    body: ConstDictVariable,
    kwargs: calls.Keywords,
) -> ClassVariable:
    """Trace `type.__new__`: make the Variable for a class that the traced program defines.

    CPython itself works out the MRO and the slots, on stand-ins for the bases that have none of their code.
    """
    if getattr(attributes.lookup(t, meta.real, "mro"), "value", None) is not vars(type)["mro"]:
        raise Unsupported(f"The metaclass of `{name}` computes its own MRO.")
    entries = dict(dicts.pairs(t, body))
    cell = entries.pop("__classcell__", None)
    dict_cell = entries.pop("__classdictcell__", None)
    if "__module__" not in entries and t.thread.frame is not None:
        entries["__module__"] = dicts.lookup(t, t.thread.frame.function.globals, "__name__") or NONE
    bridge = folding.Bridge(t)
    layout = {
        key: bridge.over(entries[key])
        for key in ("__slots__", "__qualname__", "__module__")
        if key in entries
    }
    real: Any = bridge.run(type, name, tuple(_stand_in(t, base) for base in bases), layout)
    entries.pop("__qualname__", None)
    for key, value in vars(real).items():
        if type(value) is types.MemberDescriptorType and key in entries:
            raise exceptions.error(t, ValueError, f"{key!r} in __slots__ conflicts with class variable")
        if key not in entries:
            entries[key] = reads.read_fixed(t, value)
    if "__eq__" in entries:
        entries.setdefault("__hash__", NONE)
    for key, wrapper in (
        ("__new__", staticmethod),
        ("__init_subclass__", classmethod),
        ("__class_getitem__", classmethod),
    ):
        if isinstance(entries.get(key), UserFunctionVariable):
            entries[key] = calls.call_real(t, wrapper, entries[key])

    cls = t.heap.classes[id(real)] = ClassVariable(meta.real)
    cls.real, cls.dict = real, ConstDictVariable(dict, entries, owner=cls)
    cls.mro = [reads.class_variable(t, base) for base in real.__mro__]
    cls.bases = bases or [reads.class_variable(t, object)]
    if isinstance(dict_cell, CellVariable):
        dict_cell.content = cls.dict
    if isinstance(cell, CellVariable):
        will_mutate(t, cell)
        cell.content = cls
    elif cell is not None:
        raise exceptions.error(t, TypeError, f"__classcell__ must be a nonlocal cell, not {cell.cls!r}")
    _announce(t, cls, kwargs)
    return cls


def _announce(t: Tracer, cls: ClassVariable, kwargs: calls.Keywords) -> None:
    for key, value in list(cls.dict.entries.items()):  # type: ignore[union-attr]
        hook = attributes.lookup(t, value.cls, "__set_name__") if isinstance(value, ObjectVariable) else None
        if hook is not None:
            try:
                calls.call_special(t, hook, value, cls, ConstantVariable(key))
            except exceptions.Raised:
                raise Unsupported(
                    f"`__set_name__` of `{key}` raises, which each Python reports in its own way."
                ) from None
    calls.call(t, attributes.get(t, SuperVariable(super, cls, cls, cls), "__init_subclass__"), [], kwargs)
