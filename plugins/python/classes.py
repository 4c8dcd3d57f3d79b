"""Models of `type`, `super`, the class statement, and abstract base classes."""

from __future__ import annotations

import _abc  # type: ignore[import-not-found, unused-ignore]
import builtins
import types
from inspect import TPFLAGS_IS_ABSTRACT
from typing import Any, cast

from ...core.bytecode import frames
from ...core.errors import Unsupported
from ...core.heap import reads
from ...core.heap.identity import require_known_class
from ...core.model_tables import Field, ModelTable
from ...core.protocol import attributes, calls, classes, dicts, exceptions, folding, iteration, operators
from ...core.tracer import Tracer
from ...variables import (
    CellVariable,
    ClassVariable,
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    SuperVariable,
    TupleVariable,
    UnknownVariable,
    UserFunctionVariable,
    Variable,
)
from ...variables.values import FALSE, NONE, TRUE
from .scalars import CALLABLE_ALIAS

table = ModelTable()
_TYPE = vars(type)


@table.model(type)
def _type(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
    if len(args) == 1 and not kwargs:
        if isinstance(args[0], UnknownVariable):
            return attributes.get(t, args[0], "__class__")
        require_known_class(args[0])
        return attributes.class_of(t, args[0])
    if len(args) != 3:
        raise exceptions.error(
            t,
            TypeError,
            "type() takes no keyword arguments" if len(args) == 1 else "type() takes 1 or 3 arguments",
        )
    return classes.instantiate(t, reads.class_variable(t, type), list(args), kwargs)


@table.model(type.__new__)
def _new_class(
    t: Tracer, meta: Any, name: Variable, bases: Variable, body: Variable, /, **kwargs: Variable
) -> Variable:
    classes.subtype_to_make(t, meta, type)
    for index, (value, kind) in enumerate([(name, str), (bases, tuple), (body, dict)], 1):
        if not issubclass(value.cls, kind):
            raise exceptions.error(
                t,
                TypeError,
                f"type.__new__() argument {index} must be {kind.__name__}, not {attributes.type_name(value)}",
            )
    assert isinstance(bases, TupleVariable) and isinstance(body, ConstDictVariable)
    winner = classes.winning_metaclass(t, meta, bases.items)
    if (
        winner is not meta
        and getattr(attributes.lookup(t, winner.real, "__new__"), "value", None) is not type.__new__
    ):
        return calls.call(t, attributes.get(t, winner, "__new__"), [winner, name, bases, body], kwargs)
    if not all(isinstance(base, ClassVariable) for base in bases.items):
        raise exceptions.error(t, TypeError, "bases must be types")
    return classes.make_class(t, winner, folding.scalar(t, name), list(bases.items), body, kwargs)  # type: ignore[arg-type]


@table.model(type.__init__)
def _init_class(t: Tracer, cls: Variable, /, *args: Variable, **kwargs: Variable) -> None:
    if len(args) not in (1, 3) or (kwargs and len(args) == 1):
        raise exceptions.error(t, TypeError, "type.__init__() takes 1 or 3 arguments")


table.add(
    _TYPE["__call__"], lambda t, cls, /, *args, **kwargs: classes.instantiate(t, cls, list(args), kwargs)
)
table.add(_TYPE["__prepare__"], lambda t, meta, /, *args, **kwargs: ConstDictVariable(dict, {}))
table.add(
    _TYPE["__instancecheck__"],
    lambda t, cls, obj, /: TRUE if classes.plain_instance_check(t, cls, obj) else FALSE,
)
table.add(
    _TYPE["__subclasscheck__"],
    lambda t, cls, other, /: TRUE if classes.inherits(t, classes.require_class(t, other), cls) else FALSE,
)
table.add(_TYPE["mro"], lambda t, cls, /: ListVariable(list, list(classes.mro_of(t, cls))))
table.add(_TYPE["__mro__"], Field(lambda t, cls: TupleVariable(tuple, tuple(classes.mro_of(t, cls)))))
table.add(_TYPE["__bases__"], Field(lambda t, cls: TupleVariable(tuple, tuple(classes.bases_of(t, cls)))))


def _real_classes(function: Any) -> Any:
    def model(t: Tracer, /, *args: Variable) -> Variable:
        bridge = folding.Bridge(t, proxies=False)
        return bridge.back(bridge.run(function, *map(bridge.over, args)), pin=True)

    return model


# Their results keep the arguments, so these must not be given proxies.
for _function in (
    types.GenericAlias,
    CALLABLE_ALIAS,
    _TYPE["__or__"],
    _TYPE["__ror__"],
    *[
        vars(cls)[name]
        for cls in (types.UnionType, types.GenericAlias)
        for name in ("__or__", "__ror__", "__getitem__")
    ],
):
    table.add(_function, _real_classes(_function))


@table.model(type.__subclasses__)
def _subclasses(t: Tracer, cls: Variable, /) -> Variable:
    if any(known.source is None for known in t.heap.classes.values()) or cls.source is None:
        raise Unsupported("`__subclasses__` is asked of a builtin class, or after the call has made a class.")
    return calls.call_real(t, list, reads.query(t, type.__subclasses__, cls))


@table.polyfill(type.__repr__)
def _class_repr(cls: Any, /) -> str:
    module = cls.__module__
    return (
        f"<class '{module}.{cls.__qualname__}'>"
        if isinstance(module, str) and module != "builtins"
        else f"<class '{cls.__name__}'>"
    )


def _add_real_field(field: Any) -> None:
    """Model an attribute of `type`, such as `__name__` or `__basicsize__`, by reading it from the real class.

    This also serves a class made in the trace, whose real stand-in class has the right name and layout.
    """

    def get(t: Tracer, cls: ClassVariable) -> Variable | None:
        if cls.source is None or cls.dict.fixed:  # type: ignore[union-attr]
            return reads.read_fixed(t, field.__get__(cls.real))
        return reads.read_slot(t, cls, field)

    def set_(t: Tracer, cls: ClassVariable, value: Variable | None) -> None:
        if cls.source is not None or value is None or t.recording.in_subgraph:
            raise Unsupported(f"`{field.__name__}` of the class `{cls.real.__name__}` is changed.")
        folding.Bridge(t).run(field.__set__, cls.real, folding.to_python(t, value))

    table.add(field, Field(get, set_))


for _name in "name qualname base basicsize itemsize dictoffset weakrefoffset flags text_signature".split():
    _add_real_field(_TYPE[f"__{_name}__"])


_real_flags = table.rows[id(_TYPE["__flags__"])][1].get


def _flags(t: Tracer, cls: Any) -> Variable:
    """The `__flags__` of a class, with the abstract bit worked out from its traced `__abstractmethods__`.

    Setting `__abstractmethods__` sets that bit, but the trace's writes do not reach the real class.
    """
    flags: Variable = _real_flags(t, cls)
    if cls.source is not None and "__abstractmethods__" not in (cls.dict.changes or ()):
        return flags
    abstract = operators.truth(t, dicts.lookup(t, cls.dict, "__abstractmethods__") or NONE)
    return ConstantVariable(folding.scalar(t, flags) & ~TPFLAGS_IS_ABSTRACT | abstract * TPFLAGS_IS_ABSTRACT)


table.add(_TYPE["__flags__"], Field(_flags))


def _add_stored_field(name: str) -> None:
    """Model an attribute, such as `__doc__`, that a class keeps in its own dict."""

    def get(t: Tracer, cls: Any) -> Variable | None:
        if cls.source is not None and reads.is_immutable(cls.real):
            return (
                reads.read_fixed(t, _TYPE[name].__get__(cls.real))
                if reads.is_filled(_TYPE[name], cls.real)
                else None
            )
        found = dicts.lookup(t, cls.dict, name)
        if found is None and name == "__annotations__":
            if "__annotate__" in _TYPE:
                return _lazy_annotations(t, cls)
            dicts.store(t, cls.dict, name, found := ConstDictVariable(dict, {}))
        if found is None and name == "__type_params__":
            return TupleVariable(tuple, ())
        return attributes.bind(t, found or NONE, None, cls) if name == "__doc__" else found

    def set_(t: Tracer, cls: Any, value: Variable | None) -> None:
        if reads.is_immutable(cls.real) or (
            value is None
            and name != "__abstractmethods__"
            and not (name == "__annotations__" and dicts.contains(t, cls.dict, name))
        ):
            raise Unsupported(f"`{name}` of the class `{cls.real.__name__}` cannot be changed in this way.")
        if value is not None:
            if name == "__abstractmethods__":
                operators.truth(t, value)  # CPython keeps the answer in a flag.
            dicts.store(t, cls.dict, name, value)
        elif not dicts.delete(t, cls.dict, name):
            raise exceptions.error(t, AttributeError, name)

    if name in _TYPE:
        table.add(_TYPE[name], Field(get, set_))


def _lazy_annotations(t: Tracer, cls: Any) -> Variable:
    cached, compute = (
        dicts.lookup(t, cls.dict, name) for name in ("__annotations_cache__", "__annotate_func__")
    )
    if cached is None and (compute is None or operators.is_none(compute)):
        return ConstDictVariable(dict, {})
    return cached or calls.call(t, compute, [ConstantVariable(1)])  # type: ignore[arg-type]


for _name in "__module__", "__doc__", "__annotations__", "__abstractmethods__", "__type_params__":
    _add_stored_field(_name)
if "__annotate__" in _TYPE:
    table.add(
        _TYPE["__annotate__"], Field(lambda t, cls: dicts.lookup(t, cls.dict, "__annotate_func__") or NONE)
    )


@table.model(builtins.__build_class__)
def _build_class(
    t: Tracer, body: UserFunctionVariable, name: Variable, /, *given: Variable, **kwargs: Variable
) -> Variable:
    original, resolved = TupleVariable(tuple, given), []
    for base in given:
        entries = None if isinstance(base, ClassVariable) else attributes.find(t, base, "__mro_entries__")
        resolved += [base] if entries is None else iteration.unpack(t, calls.call(t, entries, [original]))
    bases = TupleVariable(tuple, tuple(resolved))
    meta = kwargs.pop("metaclass", None) or (
        attributes.class_of(t, resolved[0]) if resolved else reads.class_variable(t, type)
    )
    if isinstance(meta, ClassVariable):
        meta = classes.winning_metaclass(t, meta, bases.items)
    prepare = attributes.find(t, meta, "__prepare__")
    namespace = (
        ConstDictVariable(dict, {}) if prepare is None else calls.call(t, prepare, [name, bases], kwargs)
    )
    if attributes.lookup(t, namespace.cls, "__getitem__") is None:
        raise exceptions.error(
            t, TypeError, f"__prepare__() must return a mapping, not {attributes.type_name(namespace)}"
        )
    cell = frames.run_body(t, body, namespace)
    if bases.items != given:
        operators.set_item(t, namespace, ConstantVariable("__orig_bases__"), original)
    cls = calls.call(t, meta, [name, bases, namespace], kwargs)
    if isinstance(cls, ClassVariable) and isinstance(cell, CellVariable) and cell.content is not cls:
        problem = "not set" if cell.content is None else "set to another class"
        text = f"__class__ {problem} defining {folding.scalar(t, name)!r}."
        text += " Was __classcell__ propagated to type.__new__?"
        raise exceptions.error(t, RuntimeError if cell.content is None else TypeError, text)
    return cls


@table.model(super)
def _super(t: Tracer, start: Variable | None = None, receiver: Variable | None = None, /) -> Variable:
    frame = t.thread.frame
    if start is None and frame is not None:
        code = frame.code
        if not code.argument_count:
            raise exceptions.error(t, RuntimeError, "super(): no arguments")
        receiver = frame.locals[0]
        if isinstance(receiver, CellVariable) and code.names[0] in code.real.co_cellvars:
            receiver = reads.read_cell(t, receiver)
        if receiver is None or "__class__" not in code.real.co_freevars:
            raise exceptions.error(
                t,
                RuntimeError,
                "super(): arg[0] deleted" if receiver is None else "super(): __class__ cell not found",
            )
        start = reads.read_cell(t, frame.function.closure[code.real.co_freevars.index("__class__")])
        if not isinstance(start, ClassVariable):
            raise exceptions.error(
                t,
                RuntimeError,
                "super(): empty __class__ cell"
                if start is None
                else f"super(): __class__ is not a type ({start.cls.__name__})",
            )
    if start is None or (receiver is None and isinstance(start, ClassVariable)):
        raise Unsupported("`super` is called without an object.")
    return classes.make_super(t, start, receiver or NONE)


for _name, _part in (
    ("__thisclass__", "start"),
    ("__self__", "receiver"),
    ("__self_class__", "receiver_class"),
):
    table.add(
        vars(super)[_name],
        Field(lambda t, self, part=_part: getattr(self, part) if isinstance(self, SuperVariable) else None),
    )


@table.model(_abc._abc_init)
def _abc_init(t: Tracer, cls: Any, /) -> None:
    dicts.store(t, cls.dict, "__abstractmethods__", calls.call_real(t, _abstract_names, cls))
    dicts.store(t, cls.dict, "_abc_impl", ListVariable(list, []))  # The classes that are registered with it.
    if dicts.contains(t, cls.dict, "__abc_tpflags__"):
        raise Unsupported("A class declares itself a collection with `__abc_tpflags__`.")


def _abstract_names(cls: Any) -> frozenset[str]:
    names = {name for name, value in list(vars(cls).items()) if getattr(value, "__isabstractmethod__", False)}
    inherited = [name for base in cls.__bases__ for name in getattr(base, "__abstractmethods__", ())]
    return frozenset(
        names
        | {name for name in inherited if getattr(getattr(cls, name, None), "__isabstractmethod__", False)}
    )


@table.model(_abc._abc_register)
def _abc_register(t: Tracer, cls: Any, other: Variable, /) -> Variable:
    if cls.source is not None:
        raise Unsupported(
            f"A class is registered with `{cls.real.__name__}`, which was made outside the trace."
        )
    if not isinstance(other, ClassVariable):
        raise exceptions.error(t, TypeError, "Can only register classes")
    if classes.is_subclass(t, other, cls):
        return other
    if classes.is_subclass(t, cls, other):
        raise exceptions.error(t, RuntimeError, "Refusing to create an inheritance cycle")
    calls.call_method(t, cls.dict.entries["_abc_impl"], "append", other)
    return other


@table.model(_abc._abc_instancecheck)
def _abc_instance_check(t: Tracer, cls: ClassVariable, obj: Variable, /) -> Variable:
    claimed, kind = attributes.get(t, obj, "__class__"), attributes.class_of(t, obj)
    found = operators.truth(t, calls.call_method(t, cls, "__subclasscheck__", claimed))
    return (
        TRUE
        if found
        or (claimed is not kind and operators.truth(t, calls.call_method(t, cls, "__subclasscheck__", kind)))
        else FALSE
    )


def _has_own_hook(t: Tracer, cls: ClassVariable) -> bool:
    hook = attributes.lookup(t, cls.real, "__subclasshook__")
    function = hook and (attributes.find(t, hook, "__func__") or hook)
    module = (
        getattr(getattr(function, "real", None), "__module__", "")
        if isinstance(function, UserFunctionVariable)
        else "abc"
    )
    return module not in ("abc", "collections.abc", "contextlib", "os")


@table.model(_abc._abc_subclasscheck)
def _abc_subclass_check(t: Tracer, cls: ClassVariable, other: Variable, /) -> Variable:
    """Model `issubclass(other, cls)` for an abstract base class `cls`.

    ABC registries are in C. So if both classes are outside ones and `cls` has no custom `__subclasshook__`,
    the real check is run, and a guard repeats it before every call.
    """
    if not isinstance(other, ClassVariable):
        raise exceptions.error(t, TypeError, "issubclass() arg 1 must be a class")
    if getattr(attributes.get(t, cls, "__subclasses__"), "cls", None) is not types.BuiltinMethodType:
        raise Unsupported(f"The abstract class `{cls.real.__name__}` has its own `__subclasses__`.")
    is_outside = cls.source is not None
    if is_outside and other.source is not None and not _has_own_hook(t, cls):
        return reads.query(t, _abc._abc_subclasscheck, cls, other)
    verdict = calls.call_method(t, cls, "__subclasshook__", other)
    if verdict.cls not in (bool, types.NotImplementedType):
        raise exceptions.error(
            t, AssertionError, "__subclasshook__ must return either False, True, or NotImplemented"
        )
    if verdict.cls is bool or classes.inherits(t, other, cls):
        return verdict if verdict.cls is bool else TRUE
    kin: list[Variable] = [
        child
        for child in list(t.heap.classes.values())
        if child.source is None and cls in (child.bases or ())
    ]
    if is_outside:
        kin += iteration.unpack(t, reads.query(t, _registered, cls))
    else:
        kin += getattr(cast(ConstDictVariable, cls.dict).entries.get("_abc_impl"), "items", ())
    return TRUE if any(classes.is_subclass(t, other, item) for item in dict.fromkeys(kin)) else FALSE


def _registered(cls: type) -> tuple[type, ...]:
    family = [cls]
    for kin in family:
        family += type.__subclasses__(kin)
    return tuple(
        ref() for kin in family for ref in sorted(_abc._get_dump(kin)[0], key=id) if ref() is not None
    )


@table.polyfill(vars(types.GenericAlias)["__call__"])
def _call_alias(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    made = self.__origin__(*args, **kwargs)
    try:
        made.__orig_class__ = self
    except (AttributeError, TypeError):
        pass
    return made
