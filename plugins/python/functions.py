"""Models of functions, methods, closure cells, `staticmethod`, `classmethod` and `property`."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from ...core.bytecode import frames
from ...core.errors import Unsupported
from ...core.heap import reads
from ...core.heap.writes import Note, write_slot
from ...core.model_tables import Field, ModelTable, VariableKind
from ...core.protocol import attributes, calls, classes, dicts, exceptions, fields, folding, operators
from ...core.tracer import Tracer
from ...variables import (
    CellVariable,
    ClassVariable,
    ConstantVariable,
    ConstDictVariable,
    MethodVariable,
    ObjectVariable,
    TupleVariable,
    UserFunctionVariable,
    Variable,
)
from ...variables.values import FALSE, NONE, NOT_IMPLEMENTED, TRUE

table = ModelTable()
_FUNCTION = vars(types.FunctionType)


def _docstring(code: types.CodeType) -> Any:
    has_flag = "__annotate__" in _FUNCTION
    first = code.co_consts[0] if code.co_consts and (not has_flag or code.co_flags & 0x4000000) else None
    return first if isinstance(first, str) and not code.co_name.startswith("<") else None


def _annotations(t: Tracer, function: UserFunctionVariable) -> Variable:
    compute = "__annotate__" in _FUNCTION and reads.read_slot(t, function, _FUNCTION["__annotate__"])
    lazy = isinstance(compute, Variable) and not operators.is_none(compute)
    return calls.call(t, compute, [ConstantVariable(1)]) if lazy else ConstDictVariable(dict, {})  # type: ignore[arg-type]


# What a function made in the trace starts with, and what may be assigned instead.
_WRITABLE: dict[str, tuple[Callable[..., Variable], Any]] = {
    "__name__": (lambda t, f: ConstantVariable(f.code.real.co_name), str),
    "__qualname__": (lambda t, f: ConstantVariable(f.code.real.co_qualname), str),
    "__doc__": (lambda t, f: ConstantVariable(_docstring(f.code.real)), object),
    "__module__": (lambda t, f: dicts.lookup(t, f.globals, "__name__") or NONE, object),
    "__defaults__": (lambda t, f: NONE, tuple | None),
    "__kwdefaults__": (lambda t, f: NONE, dict | None),
    "__annotations__": (_annotations, dict),
    "__annotate__": (lambda t, f: NONE, object),
    "__type_params__": (lambda t, f: TupleVariable(tuple, ()), tuple),
}


def _add_function_field(field: Any, initial: Callable[..., Variable], accepted: Any) -> None:
    def get(t: Tracer, function: UserFunctionVariable) -> Variable:
        found = reads.read_slot(t, function, field)
        if found is None:
            found = initial(t, function)
            if isinstance(found, ConstDictVariable):
                found.born, function.slots[field] = function.born, found  # type: ignore[index]
        return found

    def set_(t: Tracer, function: UserFunctionVariable, value: Variable | None) -> None:
        if field.__name__ == "__annotations__" and operators.is_none(value or NONE):
            value = ConstDictVariable(dict, {})
        if field.__name__ == "__annotate__":
            if value is None or not (operators.is_none(value) or calls.is_callable(t, value)):
                raise exceptions.error(t, TypeError, "__annotate__ must be callable or None")
            if not operators.is_none(value) and (function.slots or {}).get(_FUNCTION["__annotations__"]):
                raise Unsupported("A function that has annotations is given another `__annotate__`.")
        if not issubclass((value or NONE).cls, accepted):
            kind = "string" if accepted is str else getattr(accepted, "__args__", [accepted])[0].__name__
            raise exceptions.error(t, TypeError, f"{field.__name__} must be set to a {kind} object")
        write_slot(t, function, field, value or NONE)
        if field.__name__ == "__annotations__" and "__annotate__" in _FUNCTION:
            write_slot(t, function, _FUNCTION["__annotate__"], NONE)

    table.add(field, Field(get, set_))


for _name, _row in _WRITABLE.items():
    if _name in _FUNCTION:
        _add_function_field(_FUNCTION[_name], *_row)


def _prepared(t: Tracer, function: UserFunctionVariable) -> UserFunctionVariable:
    if function.code is None:
        frames.prepare(t, function)
    return function


def _closure(t: Tracer, function: UserFunctionVariable) -> Variable:
    cells = _prepared(t, function).closure
    return TupleVariable(tuple, tuple(cells)) if cells else NONE


table.add(
    _FUNCTION["__code__"], Field(lambda t, function: ConstantVariable(frames.code_of(t, function).real))
)
table.add(_FUNCTION["__globals__"], Field(lambda t, function: _prepared(t, function).globals))
table.add(_FUNCTION["__builtins__"], Field(lambda t, function: _prepared(t, function).builtins))
table.add(_FUNCTION["__closure__"], Field(_closure))
table.polyfill(types.FunctionType.__repr__)(
    lambda self, /: f"<function {self.__qualname__} at {id(self):#x}>"
)


def _check_get(t: Tracer, obj: Variable, owner: Variable) -> None:
    if operators.is_none(obj) and operators.is_none(owner):
        raise exceptions.error(t, TypeError, "__get__(None, None) is invalid")


def _get(t: Tracer, self: Variable, obj: Variable, owner: Variable = NONE, /) -> Variable:
    """Model an explicit call of `__get__` on a function or a built-in descriptor."""
    _check_get(t, obj, owner)
    if self.cls is types.ClassMethodDescriptorType and not issubclass(owner.cls, type | None):
        raise Unsupported("A class method is bound to something that is not a class.")
    kind = owner if isinstance(owner, ClassVariable) else attributes.class_of(t, obj)
    if self.cls is types.ClassMethodDescriptorType or (
        self.cls in _C_CALLABLES and not operators.is_none(obj)
    ):
        real, by_class = folding.scalar(t, self), self.cls is types.ClassMethodDescriptorType
        if by_class and not issubclass(kind.real, real.__objclass__):
            text = f"descriptor '{real.__name__}' requires a subtype of '{real.__objclass__.__name__}'"
            raise exceptions.error(t, TypeError, f"{text} but received '{kind.real.__name__}'")
        if not by_class and not issubclass(obj.cls, real.__objclass__):
            raise calls.wrong_receiver(t, real, [obj])
    return attributes.bind(t, self, None if operators.is_none(obj) else obj, kind)


_C_CALLABLES: Any = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_FIELD_TYPES: Any = types.GetSetDescriptorType, types.MemberDescriptorType, attributes.TUPLE_GETTER
for _cls in types.FunctionType, *_C_CALLABLES[1:], *_FIELD_TYPES:
    table.add(_cls.__get__, _get)
for _cls in types.FunctionType, types.MethodType, types.MethodWrapperType, *_C_CALLABLES:
    table.add(
        vars(_cls)["__call__"], lambda t, self, /, *args, **kwargs: calls.call(t, self, list(args), kwargs)
    )
for _cls in _FIELD_TYPES[:2]:
    table.add(_cls.__set__, lambda t, self, obj, value, /: fields.set_(t, self.value, obj, value))
    table.add(_cls.__delete__, lambda t, self, obj, /: fields.set_(t, self.value, obj, None))
for _cls in *_C_CALLABLES, *_FIELD_TYPES[:2]:
    table.add(_cls.__repr__, lambda t, self, /: ConstantVariable(repr(folding.scalar(t, self))))
table.represent(VariableKind(constant=True, pinned=True), attributes.TUPLE_GETTER)
table.add(attributes.TUPLE_GETTER, folding.pure(attributes.TUPLE_GETTER))


@table.model(types.MethodType)
def _method(t: Tracer, function: Variable, receiver: Variable, /) -> Variable:
    if not calls.is_callable(t, function) or operators.is_none(receiver):
        raise exceptions.error(
            t,
            TypeError,
            "instance must not be None" if operators.is_none(receiver) else "first argument must be callable",
        )
    return MethodVariable(types.MethodType, function, receiver)


def _same_method(t: Tracer, self: Variable, other: Variable) -> bool:
    if isinstance(self, MethodVariable) and isinstance(other, MethodVariable):
        return operators.identical(t, self.receiver, other.receiver) and operators.equal(
            t, self.function, other.function
        )
    return operators.identical(t, self, other)


def _add_method_type(cls: Any) -> None:
    def forwarded(name: str) -> Field:
        def get(t: Tracer, self: Variable) -> Variable | None:
            if not isinstance(self, MethodVariable):
                return reads.read_fixed(t, getattr(folding.scalar(t, self), name))
            return (
                self.receiver
                if name == "__self__"
                else self.function
                if name == "__func__"
                else attributes.find(t, self.function, name) or NONE
            )

        return Field(get)

    for name in {
        "__self__",
        "__func__",
        "__name__",
        "__qualname__",
        "__doc__",
        "__module__",
        "__text_signature__",
    } & vars(cls).keys():
        table.add(vars(cls)[name], forwarded(name))
    table.add(
        cls.__eq__,
        lambda t, self, other, /: (
            ConstantVariable(_same_method(t, self, other)) if other.cls is cls else NOT_IMPLEMENTED
        ),
    )
    table.add(
        cls.__ne__,
        lambda t, self, other, /: (
            ConstantVariable(not _same_method(t, self, other)) if other.cls is cls else NOT_IMPLEMENTED
        ),
    )
    table.model(cls.__lt__, cls.__le__, cls.__gt__, cls.__ge__)(lambda t, self, other, /: NOT_IMPLEMENTED)
    table.add(cls.__hash__, _hash_method)


def _hash_method(t: Tracer, self: Variable, /) -> Variable:
    if isinstance(self, MethodVariable):
        return calls.call_real(t, _combined_hash, self.receiver, self.function)
    return ConstantVariable(hash(folding.scalar(t, self)))


def _combined_hash(receiver: object, function: object) -> int:
    return object.__hash__(receiver) ^ hash(function)


for _cls in types.MethodType, types.BuiltinMethodType, types.MethodWrapperType:
    _add_method_type(_cls)


@table.polyfill(types.MethodType.__repr__)
def _method_repr(self: Any, /) -> str:
    function = self.__func__
    name = getattr(function, "__qualname__" if hasattr(function, "__qualname__") else "__name__", None)
    return f"<bound method {name if isinstance(name, str) else '?'} of {self.__self__!r}>"


def _contents(t: Tracer, cell: CellVariable) -> Variable:
    content = reads.read_cell(t, cell)
    if content is None:
        raise exceptions.error(t, ValueError, "Cell is empty")
    return content


table.add(types.CellType.cell_contents, Field(_contents, fields.write_cell))
table.add(types.CellType, lambda t, content=None, /: frames.new_cell(content))


def _slot(t: Tracer, obj: ObjectVariable, field: Any) -> Variable:
    return reads.read_slot(t, obj, field) or NONE


_NEW_WRAPS = sys.version_info >= (3, 15)
_COPIES_ANNOTATIONS = "__annotations__" in vars(staticmethod(_slot))


def _add_wrapper(base: Any) -> None:
    function = vars(base)["__func__"]

    @table.model(base.__init__)
    def init(t: Tracer, self: ObjectVariable, wrapped: Variable, /) -> None:
        write_slot(t, self, function, wrapped)
        for name in (
            "__module__",
            "__name__",
            "__qualname__",
            "__doc__",
            *["__annotations__"] * _COPIES_ANNOTATIONS,
        ):
            if (value := attributes.find(t, wrapped, name)) is not None:
                attributes.generic_set(t, self, name, value)

    def rebuild(t: Tracer, self: ObjectVariable) -> tuple[Any, list[Variable]]:
        return _rewrapped, [ConstantVariable(base), attributes.class_of(t, self), _slot(t, self, function)]

    def new(t: Tracer, cls: Any, /, *args: Variable, **kwargs: Variable) -> Variable:
        made = ObjectVariable(classes.subtype_to_make(t, cls, base))
        if _NEW_WRAPS:
            if len(args) != 1 or kwargs:
                raise exceptions.error(t, TypeError, f"{base.__name__} expected 1 argument, got {len(args)}")
            init(t, made, args[0])
        return made

    table.add(base.__new__, new)
    table.add(vars(base)["__wrapped__"], Field(lambda t, self: _slot(t, self, function)))
    table.add(
        base.__isabstractmethod__,
        Field(
            lambda t, self: operators.to_bool(
                t, attributes.find(t, _slot(t, self, function), "__isabstractmethod__") or FALSE
            )
        ),
    )
    table.represent(VariableKind(rebuild=rebuild), base)


def _rewrapped(base: Any, cls: type, *parts: Any) -> Any:
    made = base.__new__(cls, *parts[: int(_NEW_WRAPS)])
    base.__init__(made, *parts)
    return made


_add_wrapper(staticmethod)
_add_wrapper(classmethod)
_STATIC, _BY_CLASS = vars(staticmethod)["__func__"], vars(classmethod)["__func__"]
table.add(
    vars(staticmethod)["__call__"],
    lambda t, self, /, *args, **kwargs: calls.call(t, _slot(t, self, _STATIC), list(args), kwargs),
)
_CLASSMETHOD_CHAINS = sys.version_info < (3, 13)


@table.model(staticmethod.__get__)
def _bind_nothing(t: Tracer, self: ObjectVariable, obj: Variable, owner: Variable = NONE, /) -> Variable:
    _check_get(t, obj, owner)
    return _slot(t, self, _STATIC)


@table.model(classmethod.__get__)
def _bind_class(t: Tracer, self: ObjectVariable, obj: Variable, owner: Variable = NONE, /) -> Variable:
    function, cls = (
        _slot(t, self, _BY_CLASS),
        attributes.class_of(t, obj) if operators.is_none(owner) else owner,
    )
    _check_get(t, obj, owner)
    if (
        _CLASSMETHOD_CHAINS
        and function.cls is not types.FunctionType
        and (getter := attributes.lookup(t, function.cls, "__get__"))
    ):
        return calls.call(t, getter, [function, cls, cls])
    return MethodVariable(types.MethodType, function, cls)


_ACCESSORS = property.fget, property.fset, property.fdel
_DOC_IS_GETTERS: Note[bool | None] = Note(None)
_NAME: Note[Variable | None] = Note(None)
_PROPERTY_DOC = vars(property)["__doc__"]
table.add(
    property.__new__,
    lambda t, cls, /, *args, **kwargs: ObjectVariable(classes.subtype_to_make(t, cls, property)),
)
table.represent(
    VariableKind(
        rebuild=lambda t, self: (
            _rewrapped,
            [
                ConstantVariable(property),
                attributes.class_of(t, self),
                *[_slot(t, self, field) for field in (*_ACCESSORS, _PROPERTY_DOC)],
            ],
        )
    ),
    property,
)


@table.model(property.__init__)
def _init_property(
    t: Tracer,
    self: ObjectVariable,
    /,
    fget: Variable = NONE,
    fset: Variable = NONE,
    fdel: Variable = NONE,
    doc: Variable = NONE,
) -> None:
    for field, value in zip((*_ACCESSORS, _PROPERTY_DOC), (fget, fset, fdel, doc)):
        write_slot(t, self, field, value)
    inherited = operators.is_none(doc) and not operators.is_none(fget) and attributes.find(t, fget, "__doc__")
    _DOC_IS_GETTERS.set(t, bool(inherited), self)
    if isinstance(inherited, Variable):
        write_slot(t, self, _PROPERTY_DOC, inherited) if self.cls is property else attributes.assign(
            t, self, "__doc__", inherited
        )


table.add(_PROPERTY_DOC, Field(set=lambda t, self, value: write_slot(t, self, _PROPERTY_DOC, value or NONE)))


@table.model(property.__set_name__)  # type: ignore[attr-defined]
def _name_property(t: Tracer, self: ObjectVariable, /, *args: Variable) -> None:
    if len(args) != 2:
        raise exceptions.error(
            t, TypeError, f"__set_name__() takes 2 positional arguments but {len(args)} were given"
        )
    _NAME.set(t, args[1], self)


def _use_property(t: Tracer, self: ObjectVariable, index: int, obj: Variable, *args: Variable) -> Variable:
    accessor = _slot(t, self, _ACCESSORS[index])
    if not operators.is_none(accessor):
        return calls.call(t, accessor, [obj, *args])
    # A real property that is just as empty words the error.
    empty: Any = self.real if self.source is not None else property()
    if (name := _NAME.get(t, self)) and self.source is None:
        empty.__set_name__(None, folding.scalar(t, name))
    shell = type(obj.cls.__name__, (), {"__qualname__": obj.cls.__qualname__})()
    folding.Bridge(t).run(
        getattr(property, ("__get__", "__set__", "__delete__")[index]), empty, shell, *[None] * len(args)
    )
    raise Unsupported("A property changed while it was being traced.")


@table.model(property.__get__)
def _read_property(t: Tracer, self: ObjectVariable, obj: Variable, owner: Variable = NONE, /) -> Variable:
    _check_get(t, obj, owner)
    return self if operators.is_none(obj) else _use_property(t, self, 0, obj)


table.add(property.__set__, lambda t, self, obj, value, /: _use_property(t, self, 1, obj, value) and None)
table.add(property.__delete__, lambda t, self, obj, /: _use_property(t, self, 2, obj) and None)


def _add_copier(index: int, name: str) -> None:
    @table.model(vars(property)[name])
    def copy(t: Tracer, self: ObjectVariable, function: Variable, /) -> Variable:
        parts = [_slot(t, self, field) for field in (*_ACCESSORS, _PROPERTY_DOC)]
        from_getter = _DOC_IS_GETTERS.get(t, self)
        if from_getter is None:
            from_getter = operators.identical(t, parts[3], attributes.find(t, parts[0], "__doc__") or NONE)
        parts[index] = parts[index] if operators.is_none(function) else function
        made = calls.call(t, attributes.class_of(t, self), [*parts[:3], NONE if from_getter else parts[3]])
        if (known := _NAME.get(t, self)) and isinstance(made, ObjectVariable):
            _NAME.set(t, known, made)
        return made


for _index, _name in enumerate(["getter", "setter", "deleter"]):
    _add_copier(_index, _name)


def _is_abstract(t: Tracer, self: ObjectVariable) -> Variable:
    flags = (attributes.find(t, _slot(t, self, field), "__isabstractmethod__") for field in _ACCESSORS)
    return TRUE if any(flag and operators.truth(t, flag) for flag in flags) else FALSE


table.add(property.__isabstractmethod__, Field(_is_abstract))
