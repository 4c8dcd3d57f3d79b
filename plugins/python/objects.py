"""Models of `object`, and of built-ins that work on any object, such as `getattr`, `len` and `dir`."""

from __future__ import annotations

import builtins
import sys
import threading
import types
from typing import Any

from ...core.bytecode import frames
from ...core.bytecode.decoder import decoded
from ...core.control.stretches import Interruption
from ...core.errors import Unsupported, UnsupportedCall, refuse
from ...core.heap import reads
from ...core.heap.journal import will_mutate
from ...core.heap.writes import write_slot
from ...core.model_tables import Field, ModelTable
from ...core.protocol import attributes, calls, classes, dicts, exceptions, folding, keys, operators
from ...core.tracer import Tracer
from ...variables import (
    CellVariable,
    ClassVariable,
    ConstantVariable,
    ConstDictVariable,
    ObjectVariable,
    UserFunctionVariable,
    Variable,
)
from ...variables.values import FALSE, NONE, NOT_IMPLEMENTED, TRUE

table = ModelTable()

_NO_SPEC = ConstantVariable("")
_NO_INSTANCES = 1 << 7  # Py_TPFLAGS_DISALLOW_INSTANTIATION: `__new__` looks inherited, but is absent.


def _overrides(t: Tracer, cls: type, name: str) -> bool:
    return getattr(attributes.lookup(t, cls, name), "value", None) is not vars(object)[name]


@table.model(object.__new__)
def _new(t: Tracer, cls: Variable, /, *args: Variable, **kwargs: Variable) -> Variable:
    real = classes.subtype_to_make(t, cls, object)
    if (args or kwargs) and _overrides(t, real, "__new__"):
        raise exceptions.error(
            t, TypeError, "object.__new__() takes exactly one argument (the type to instantiate)"
        )
    if (args or kwargs) and not _overrides(t, real, "__init__"):
        raise exceptions.error(t, TypeError, f"{real.__name__}() takes no arguments")
    base = classes.native_base(real)
    if base is not object and base.__name__ != "Generic":
        folding.Bridge(t).run(object.__new__, base)
        raise UnsupportedCall(f"`{base.__name__}` is written in C, and no plugin models it.")
    abstract = cls.cls is not type and dicts.lookup(t, cls.dict, "__abstractmethods__")  # type: ignore[attr-defined]
    if abstract and operators.truth(t, abstract):
        shell = type(real.__name__, (), {})
        shell.__abstractmethods__ = folding.to_python(t, abstract)  # type: ignore[attr-defined]
        folding.Bridge(t).run(shell)
    return t.plugins.kind(real).variable(real)


@table.model(object.__init__)
def _init(t: Tracer, self: Variable, /, *args: Variable, **kwargs: Variable) -> None:
    if (args or kwargs) and self.cls.__flags__ & _NO_INSTANCES:
        raise Unsupported(f"`object.__init__` is given arguments for a {self.cls.__name__}.")
    if (args or kwargs) and (_overrides(t, self.cls, "__init__") or not _overrides(t, self.cls, "__new__")):
        owner = "object" if _overrides(t, self.cls, "__init__") else self.cls.__name__
        raise exceptions.error(
            t, TypeError, f"{owner}.__init__() takes exactly one argument (the instance to initialize)"
        )


@table.model(vars(object)["__init_subclass__"])
def _init_subclass(t: Tracer, cls: ClassVariable, /, **kwargs: Variable) -> None:
    if kwargs:
        raise exceptions.error(
            t, TypeError, f"{cls.real.__qualname__}.__init_subclass__() takes no keyword arguments"
        )


for _method in "__subclasshook__", "__lt__", "__le__", "__gt__", "__ge__":
    table.add(vars(object)[_method], lambda t, self, other, /: NOT_IMPLEMENTED)
table.add(
    object.__eq__, lambda t, self, other, /: TRUE if operators.identical(t, self, other) else NOT_IMPLEMENTED
)
table.add(object.__str__, lambda t, self, /: operators.to_text(t, self, "__repr__"))
table.add(
    types.SimpleNamespace.__new__,
    lambda t, cls, /, *args, **kwargs: ObjectVariable(classes.subtype_to_make(t, cls, types.SimpleNamespace)),
)


@table.model(object.__ne__)
def _not_equal(t: Tracer, self: Variable, other: Variable, /) -> Variable:
    result = calls.call_special(t, attributes.lookup(t, self.cls, "__eq__") or NONE, self, other)
    return result if result.cls is types.NotImplementedType else operators.to_bool(t, result, negate=True)


@table.model(object.__hash__)
def _identity_hash(t: Tracer, self: Variable, /) -> Variable:
    return ConstantVariable(
        hash(self.value) if isinstance(self, ConstantVariable) else keys.identity_hash(t, self)
    )


@table.polyfill(object.__repr__)
def _default_repr(self: Any, /) -> str:
    cls = type(self)
    name = cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"
    return f"<{name} object at {id(self):#x}>"


@table.model(object.__format__)
def _default_format(t: Tracer, self: Variable, spec: Variable, /) -> Variable:
    if folding.scalar(t, spec):
        raise exceptions.error(
            t, TypeError, f"unsupported format string passed to {attributes.type_name(self)}.__format__"
        )
    return operators.to_text(t, self, "__str__")


_CLASS = vars(object)["__class__"]


def _set_class(t: Tracer, obj: Any, cls: Variable | None) -> None:
    if not isinstance(cls, ClassVariable):
        text = (
            "can't delete __class__ attribute"
            if cls is None
            else f"__class__ must be set to a class, not '{attributes.type_name(cls)}' object"
        )
        raise exceptions.error(t, TypeError, text)
    layouts = {
        (kind.__basicsize__, kind.__dictoffset__, kind.__weakrefoffset__, classes.native_base(kind))
        for kind in (obj.cls, cls.real)
    }
    slotted = any(
        "__slots__" in vars(base) and vars(base)["__slots__"]
        for kind in (obj.cls, cls.real)
        for base in kind.__mro__
    )
    if (
        len(layouts) > 1
        or slotted
        or reads.is_immutable(obj.cls)
        or reads.is_immutable(cls.real)
        or isinstance(obj, ClassVariable)
    ):
        raise Unsupported(
            f"`__class__` is changed from {obj.cls.__name__} to {cls.real.__name__}, "
            "which may be laid out differently."
        )
    will_mutate(t, obj)
    if obj.source is not None:
        obj.slots = {_CLASS: attributes.class_of(t, obj), **(obj.slots or {})}
        write_slot(t, obj, _CLASS, cls)
    obj.cls = cls.real


table.add(_CLASS, Field(attributes.class_of, _set_class))


def _name(t: Tracer, name: Variable) -> str:
    if not issubclass(name.cls, str):
        raise exceptions.error(
            t, TypeError, f"attribute name must be string, not '{attributes.type_name(name)}'"
        )
    return folding.scalar(t, name)  # type: ignore[no-any-return]


def add_attribute_access(target: ModelTable, *owners: type) -> None:
    """Model explicit calls of `__getattribute__`, `__setattr__` and `__delattr__` of the C types `owners`."""
    for owner in owners:
        getter = attributes.native_getter(owner)

        def get(t: Tracer, self: Variable, name: Variable, /, getter: Any = getter) -> Variable:
            found: Variable | None = getter(t, attributes.class_of(t, self), self, _name(t, name))
            if found is None:
                raise attributes.missing(t, self, _name(t, name))
            return found

        def change(t: Tracer, self: Variable, name: Variable, value: Any, owner: type = owner) -> None:
            if owner is threading.local and name.cls is not str:
                raise Unsupported("An attribute of a thread-local is named by something other than a str.")
            if isinstance(self, ClassVariable) and owner is object:
                method = "__delattr__" if value is None else "__setattr__"
                raise exceptions.error(
                    t, TypeError, f"can't apply this {method} to {attributes.type_name(self)} object"
                )
            attributes.generic_set(t, self, _name(t, name), value)

        models = {
            "__getattribute__": get,
            "__setattr__": lambda t, self, name, value, /, change=change: change(t, self, name, value),
            "__delattr__": lambda t, self, name, /, change=change: change(t, self, name, None),
        }
        for name in models.keys() & vars(owner).keys():
            target.add(vars(owner)[name], models[name])


add_attribute_access(
    table,
    object,
    type,
    types.ModuleType,
    types.SimpleNamespace,
    BaseException,
    super,
    dict,
    list,
    tuple,
    set,
    int,
    float,
    str,
)


@table.model(getattr)
def _getattr(t: Tracer, obj: Variable, name: Variable, default: Variable | None = None, /) -> Variable:
    return (
        attributes.get(t, obj, _name(t, name))
        if default is None
        else attributes.find(t, obj, _name(t, name)) or default
    )


table.add(hasattr, lambda t, obj, name, /: TRUE if attributes.find(t, obj, _name(t, name)) else FALSE)
table.add(setattr, lambda t, obj, name, value, /: attributes.assign(t, obj, _name(t, name), value))
table.add(delattr, lambda t, obj, name, /: attributes.assign(t, obj, _name(t, name), None))
table.add(isinstance, lambda t, obj, cls, /: TRUE if classes.is_instance(t, obj, cls) else FALSE)
table.add(issubclass, lambda t, derived, cls, /: TRUE if classes.is_subclass(t, derived, cls) else FALSE)
table.add(callable, lambda t, obj, /: TRUE if calls.is_callable(t, obj) else FALSE)
table.add(len, lambda t, obj, /: operators.length(t, obj))
table.add(hash, lambda t, obj, /: ConstantVariable(keys.hash_of(t, obj)))
table.add(repr, lambda t, obj, /: operators.to_text(t, obj, "__repr__"))


@table.model(format)
def _format(t: Tracer, obj: Variable, spec: Variable = _NO_SPEC, /) -> Variable:
    if not issubclass(spec.cls, str):
        raise exceptions.error(
            t, TypeError, f"format() argument 2 must be str, not {attributes.type_name(spec)}"
        )
    return operators.to_text(t, obj, "__format__", spec)


table.add(globals, lambda t: t.thread.frame.function.globals)


@table.model(locals)
def _locals(t: Tracer) -> Variable:
    assert t.thread.frame is not None
    if t.thread.reveal is not None and t.thread.frame.caller is None and sys.version_info < (3, 13):
        raise Interruption("`locals()` gives one dict for the whole call, which the real frame keeps.")
    return locals_of(t, t.thread.frame)


def locals_of(t: Tracer, frame: frames.Frame) -> Variable:
    if t.thread.reveal is not None:
        t.thread.reveal(frame)
    if frame.namespace is not None:
        return frame.namespace
    if t.paths.forks:
        raise Unsupported(
            "`locals()` follows a branch on a tensor's value, "
            "which drops the locals that are not read by name."
        )
    cells = {*frame.code.real.co_cellvars, *frame.code.real.co_freevars}
    values = {
        name: reads.read_cell(t, value) if name in cells and isinstance(value, CellVariable) else value
        for name, value in zip(frame.code.names, frame.locals)
    }
    if frame.snapshot is None or sys.version_info >= (3, 13):
        frame.snapshot = ConstDictVariable(dict, {})
    for name, value in values.items():
        if value is None:
            dicts.delete(t, frame.snapshot, name)
        else:
            dicts.store(t, frame.snapshot, name, value)
    return frame.snapshot


@table.model(vars)
def _vars(t: Tracer, obj: Variable | None = None, /) -> Variable:
    found = _locals(t) if obj is None else attributes.find(t, obj, "__dict__")
    if found is None:
        raise exceptions.error(t, TypeError, "vars() argument must have __dict__ attribute")
    return found


@table.model(dir)
def _dir(t: Tracer, obj: Variable | None = None, /) -> Variable:
    if obj is None:
        return calls.call_real(t, sorted, _locals(t))
    return calls.call_real(
        t, sorted, calls.call_special(t, attributes.lookup(t, obj.cls, "__dir__") or NONE, obj)
    )


@table.polyfill(type.__dir__)
def _class_names(self: Any, /) -> list[str]:
    return list({name: None for base in self.__mro__ for name in vars(base)})


@table.polyfill(object.__dir__)
def _instance_names(self: Any, /) -> list[str]:
    return list(dict.fromkeys([*getattr(self, "__dict__", ()), *_class_names(self.__class__)]))


table.polyfill(types.ModuleType.__dir__)(
    lambda self, /: vars(self)["__dir__"]() if "__dir__" in vars(self) else list(vars(self))
)


def _add_evaluation(function: Any) -> None:
    mode = function.__name__

    @table.model(function)
    def model(t: Tracer, source: Variable, names: Any = NONE, local: Any = NONE, /) -> Variable:
        assert t.thread.frame is not None
        if not (operators.is_none(names) or isinstance(names, ConstDictVariable)):
            raise Unsupported(f"`{mode}` is given globals that are not a dict.")
        if not operators.is_none(local) and attributes.lookup(t, local.cls, "__getitem__") is None:
            raise Unsupported(f"`{mode}` is given locals that are not a mapping.")
        code = folding.scalar(t, source)
        if not isinstance(code, types.CodeType):
            code = folding.Bridge(t).run(
                compile, code.lstrip() if mode == "eval" else code, "<string>", mode, 0, True
            )
        if operators.is_none(names):
            names, local = t.thread.frame.function.globals, _locals(t) if operators.is_none(local) else local
        if code.co_freevars:
            raise Unsupported(f"`{mode}` is given code with free variables.")
        provided: Any = dicts.lookup(t, names, "__builtins__")
        if provided is None:
            provided = reads.read_fixed(t, vars(builtins))
            dicts.store(t, names, "__builtins__", provided)
        provided = provided if isinstance(provided, ConstDictVariable) else reads.instance_dict(t, provided)
        result = frames.run_body(
            t,
            UserFunctionVariable(types.FunctionType, decoded(code), names, provided, [], None),
            names if operators.is_none(local) else local,
        )
        return result if mode == "eval" else NONE


_add_evaluation(eval)
_add_evaluation(exec)


@table.model(refuse)
def _refuse(t: Tracer, /, reason: Variable) -> None:
    raise Unsupported(folding.scalar(t, reason))
