"""Calling: a callable is modelled by a plugin, inlined, or refused."""

from __future__ import annotations

import functools
import inspect
import types
from typing import TYPE_CHECKING, Any

import torch

from ...variables import (
    BoxedVariable,
    ClassVariable,
    ConstantVariable,
    MethodVariable,
    ObjectVariable,
    TupleVariable,
    UserFunctionVariable,
    Variable,
)
from ...variables.values import NONE, UNREAD
from ..bytecode import frames, interpreter
from ..errors import NO_MODEL, UnsupportedCall
from ..heap import reads
from ..model_tables import Polyfill
from . import attributes, classes, exceptions, folding, imports, iteration

if TYPE_CHECKING:
    from ..tracer import Tracer

Keywords = dict[str, Variable]
NO_KEYWORDS: Keywords = {}  # Shared, so never changed.
_METHOD_TYPES = types.MethodDescriptorType, types.WrapperDescriptorType


def model_of(t: Tracer, target: object) -> Any:
    row = t.thread.models.get(id(target))
    if row is None:
        answer = t.plugins.model(target)
        t.thread.plugins_used.add(answer.plugin)
        row = t.thread.models[id(target)] = answer.value, target
    return row[0]


def call(t: Tracer, fn: Variable, args: list[Variable], kwargs: Keywords = NO_KEYWORDS) -> Variable:
    """Trace `fn(*args, **kwargs)`: run the callable's model, inline it, or refuse."""
    while type(fn) is MethodVariable:
        args = [fn.receiver, *args]
        fn = fn.function
    if type(fn) is UserFunctionVariable:
        if fn.model is UNREAD:
            fn.model = model_of(t, fn.real)
            if fn.model is not None:
                reads.pin(t, fn)
        if fn.model is None:
            frame = frames.make_frame(t, fn, args, kwargs)
            return interpreter.run(t, frame, frame.inst)
        return run_model(t, fn.model, fn.real, args, kwargs)
    if type(fn) is ConstantVariable and callable(fn.value) and fn.cls is not types.GenericAlias:
        return call_native(t, fn.value, args, kwargs)
    if isinstance(fn, ObjectVariable) and fn.source is not None and not isinstance(fn.real, torch.nn.Module):
        model = model_of(t, fn.real)
        if model is not None and not is_class_polyfill(model):
            return run_model(t, model, reads.pin(t, fn), args, kwargs)
    method = attributes.lookup(t, fn.cls, "__call__")
    if method is None:
        raise exceptions.error(t, TypeError, f"'{attributes.type_name(fn)}' object is not callable")
    if isinstance(fn, ClassVariable) and getattr(method, "value", None) is _TYPE_CALL:
        return classes.instantiate(t, fn, args, kwargs)
    if type(method) is UserFunctionVariable:
        return call(t, method, [fn, *args], kwargs)
    return call(t, attributes.bind(t, method, fn, attributes.class_of(t, fn)), args, kwargs)


_TYPE_CALL = vars(type)["__call__"]


def call_special(t: Tracer, method: Variable, obj: Variable, *args: Variable) -> Variable:
    """Trace a call on `obj` of a special method, such as `__len__`, that was looked up in its type."""
    if method.cls in _METHOD_TYPES:
        return call_native(t, method.value, [obj, *args], NO_KEYWORDS)  # type: ignore[attr-defined]
    if type(method) is UserFunctionVariable:
        return call(t, method, [obj, *args])
    return call(t, attributes.bind(t, method, obj, attributes.class_of(t, obj)), list(args))


def call_method(t: Tracer, obj: Variable, name: str, *args: Variable) -> Variable:
    """Trace `obj.name(*args)`."""
    return call(t, attributes.get(t, obj, name), list(args))


def call_real(t: Tracer, function: object, *args: Variable) -> Variable:
    """Trace a call to a real function, such as a helper written in Python."""
    return call(t, reads.read_fixed(t, function), list(args))


def call_module_getattr(t: Tracer, fallback: Variable, module: ObjectVariable, name: str) -> Variable:
    return imports.lazy_attribute(t, module, name) or call(t, fallback, [ConstantVariable(name)])


def call_native(t: Tracer, target: Any, args: list[Variable], kwargs: Keywords) -> Variable:
    row = t.thread.models.get(id(target))
    model = row[0] if row else model_of(t, target)
    if type(target) in _METHOD_TYPES and not (args and issubclass(args[0].cls, target.__objclass__)):
        raise wrong_receiver(t, target, args)
    if model is None:
        return _call_polyfilled_class(t, target, args, kwargs)
    return run_model(t, model, target, args, kwargs)


def run_model(t: Tracer, model: Any, target: Any, args: list[Variable], kwargs: Keywords) -> Variable:
    if t.thread.intercept is not None:

        def beneath(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
            return run_model(t, model, target, list(args), kwargs)

        if (result := t.thread.intercept(t, target, beneath, args, kwargs)) is not None:
            return result
    if type(model) is Polyfill:
        if type(target) is type(model.replacement) is types.FunctionType and _is_narrower(
            model.replacement, target, len(args), *kwargs
        ):
            raise _wrong_arguments(t, target, args, kwargs)
        return call(t, reads.read_fixed(t, model.replacement), args, kwargs)
    try:
        return (model(t, *args, **kwargs) if kwargs else model(t, *args)) or NONE
    except TypeError as mismatch:
        if mismatch.__traceback__ is not None and mismatch.__traceback__.tb_next is not None:
            raise
    raise _wrong_arguments(t, target, args, kwargs)


@functools.lru_cache(512)
def _is_narrower(replacement: Any, original: Any, count: int, /, *names: str) -> bool:
    """Whether `original` accepts `count` positional arguments and these keywords, and its polyfill does not.

    That happens when a new release has added a parameter.
    """

    def takes(function: Any) -> bool:
        try:
            inspect.signature(function, follow_wrapped=False).bind(*range(count), **dict.fromkeys(names))
        except TypeError:
            return False
        return True

    return not takes(replacement) and takes(original)


def wrong_receiver(t: Tracer, target: Any, args: list[Variable]) -> exceptions.Raised:
    name, owner = target.__name__, target.__objclass__.__name__
    if not args:
        return exceptions.error(t, TypeError, f"unbound method {owner}.{name}() needs an argument")
    given = attributes.type_name(args[0])
    text = f"descriptor '{name}' for '{owner}' objects doesn't apply to a '{given}' object"
    return exceptions.error(t, TypeError, text)


def _wrong_arguments(t: Tracer, target: Any, args: list[Variable], kwargs: Keywords) -> BaseException:
    """The exception to raise when a call's arguments do not fit the model of `target`.

    It is the program's TypeError if the real callable rejects them too, and otherwise a refusal.
    """
    dummies: list[Any] = [None] * len(args)
    try:
        if isinstance(target, types.FunctionType):
            frames.signature_only(
                target.__code__, target.__defaults__, target.__kwdefaults__, target.__qualname__
            )(*dummies, **kwargs)
        elif getattr(getattr(target, "__objclass__", target), "__module__", None) in _PROBED_MODULES:
            if type(target) in _METHOD_TYPES:
                dummies[0] = _sample_of(target.__objclass__)
            target(*dummies, **dict.fromkeys(kwargs))
    except TypeError as real:
        if "argument" in str(real) and "None" not in str(real):
            return exceptions.error(t, TypeError, str(real))
    except Exception:
        pass  # The real callable accepts the arguments, so only the model rejects them.
    return UnsupportedCall(f"The model of `{name_of(target)}` does not take these arguments.")


_PROBED_MODULES = "builtins", "collections", "_operator", "math"


def _sample_of(cls: type) -> object:
    return (_ for _ in ()) if cls is types.GeneratorType else object if cls is type else cls.__new__(cls)  # type: ignore[call-overload]


def is_class_polyfill(model: Any) -> bool:
    return type(model) is Polyfill and isinstance(model.replacement, type)


def _call_polyfilled_class(t: Tracer, target: Any, args: list[Variable], kwargs: Keywords) -> Variable:
    """Call a C method that has no model through the polyfill of its class, or refuse if there is none.

    An instance of the polyfill class holds the object's state. A struct sequence's `__new__` is handled here
    too.
    """
    name = getattr(target, "__name__", None)
    owner = target.__self__ if name == "__new__" else getattr(target, "__objclass__", None)
    model: Any = model_of(t, owner) if isinstance(owner, type) else None
    obj = args[0] if args else None
    if name == "__new__" and _is_record(owner) and getattr(obj, "real", None) is owner:
        if len(args) == 2 and not kwargs:
            return _new_record(t, owner, args[1])
    if is_class_polyfill(model):
        if name == "__new__" and isinstance(obj, ClassVariable):
            if kwargs and isinstance(attributes.lookup(t, obj.real, "__init__"), UserFunctionVariable):
                raise UnsupportedCall(
                    f"A subclass of `{name_of(owner)}` takes keywords in its own `__init__`."
                )
            return BoxedVariable(obj.real, call(t, reads.read_fixed(t, model.replacement), args[1:], kwargs))
        if isinstance(obj, BoxedVariable) and hasattr(model.replacement, str(name)):
            if getattr(model.replacement, str(name)) is not getattr(object, str(name), None):
                result = call(t, attributes.get(t, obj.payload, str(name)), args[1:], kwargs)
                return obj if result is obj.payload else result
    subject = name_of(target)
    if name == "__call__" and obj is not None and obj.source is not None:
        subject = str(obj.source)
    raise UnsupportedCall(f"`{subject}` {NO_MODEL}")


def _is_record(cls: Any) -> bool:
    """Whether `cls` is a struct sequence with no hidden fields, such as `torch.return_types.max`."""
    names = vars(cls) if isinstance(cls, type) and issubclass(cls, tuple) else {}
    return bool(names.get("n_fields", -1) == names.get("n_sequence_fields"))


def _new_record(t: Tracer, cls: Any, sequence: Variable) -> Variable:
    items = tuple(iteration.unpack(t, sequence)) if iteration.is_iterable(t, sequence) else None
    folding.Bridge(t).run(cls, items and [None] * len(items))  # The real class checks their number.
    return TupleVariable(cls, items or ())


def name_of(target: Any) -> str:
    name = getattr(target, "__qualname__", None) or getattr(target, "__name__", type(target).__name__)
    module = getattr(target, "__module__", None)
    return f"{module}.{name}" if module and module != "builtins" else str(name)


def is_callable(t: Tracer, obj: Variable) -> bool:
    return attributes.lookup(t, obj.cls, "__call__") is not None
