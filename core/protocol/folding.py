"""Constant folding: really running a pure C function while tracing.

The program's objects are passed to it as proxies that call back into the interpreter.
"""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...variables import (
    BoxedVariable,
    ClassVariable,
    ConstantVariable,
    ConstDictVariable,
    IteratorVariable,
    ListVariable,
    NativeVariable,
    ObjectVariable,
    RuntimeTextVariable,
    SetVariable,
    SliceVariable,
    SymNumberVariable,
    TupleVariable,
    Variable,
)
from ...variables.values import BY_IDENTITY, BY_VALUE, FALSE, NONE, NOT_IMPLEMENTED, TRUE
from ..errors import DataDependent, TraceError, UnsupportedValue
from ..heap import library_settings, numpy_memory, reads
from ..heap.journal import will_mutate
from . import attributes, calls, classes, dicts, exceptions, keys, lists_and_sets, numbers, result_sizes

if TYPE_CHECKING:
    from ..tracer import Tracer

_PLAIN = BY_VALUE | BY_IDENTITY
_FORWARDED = """__index__ __int__ __float__ __complex__ __bool__ __str__ __repr__ __format__ __bytes__
    __len__ __iter__ __next__ __getitem__ __contains__ __call__ __hash__ __eq__ __ne__ __lt__ __le__ __gt__
    __ge__ __round__ __trunc__ __floor__ __ceil__ __fspath__ __length_hint__""".split()
_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor".split()
_ARITHMETIC = [f"__{side}{name}__" for name in _BINARY for side in ("", "r")]
_ARITHMETIC += ["__neg__", "__pos__", "__abs__", "__invert__"]
# C functions test for these by their real type, which a proxy would not have.
_UNPROXIED = "numpy", "_io", "decimal", "datetime", "array", "re"


class _Escape(BaseException):
    """Carries a refusal, or a bug of ours, through C code that might swallow it."""


def scalar(t: Tracer, variable: Variable) -> Any:
    """The value of a number or string. A symbolic number is fixed at its present value, under a guard."""
    if isinstance(variable, BoxedVariable):
        variable = variable.payload
    if isinstance(variable, ConstantVariable):
        return variable.value
    if isinstance(variable, SymNumberVariable):
        return numbers.specialize(t, variable)
    if isinstance(variable, RuntimeTextVariable):
        if variable.recipe is not None and all(map(numbers.has_few_values, variable.recipe[1])):
            return variable.recipe[0](*[scalar(t, part) for part in variable.recipe[1]])
        raise DataDependent("This string is made from the data in a tensor, so it cannot be inspected.")
    raise UnsupportedValue(f"A constant is needed here, not a {variable.cls.__name__}.")


def fold_constants(t: Tracer, function: Callable[..., Any], *values: Any) -> Variable:
    if id(function) in result_sizes.SIZES:
        t.check_size(result_sizes.size_of_result(function, values))
    try:
        result = function(*values)
    except Exception as error:
        raise exceptions.throw(t, exceptions.from_real(t, error)) from None
    if result is True or result is False:
        return TRUE if result else FALSE
    return ConstantVariable(result) if type(result) in _PLAIN else Bridge(t).back(result)


def fold(
    t: Tracer, function: Callable[..., Any], args: Any, kwargs: calls.Keywords, pin: bool = False
) -> Variable:
    """Really call `function` now on the values of these Variables, and return the result as a Variable.

    With `pin`, the result may be an outside object, which is taken to be the same in every call.
    """
    if not kwargs and not pin and all(type(arg) is ConstantVariable for arg in args):
        return fold_constants(t, function, *[arg.value for arg in args])
    bridge = Bridge(t)
    real_args = [bridge.over(arg) for arg in args]
    result = bridge.run(function, *real_args, **{name: bridge.over(arg) for name, arg in kwargs.items()})
    if type(result) is str and any(type(real).__module__ == "numpy" for real in bridge.made.values()):
        library_settings.guard_array_text(t)
    return bridge.back(result, pin)


def pure(function: Callable[..., Any]) -> Callable[..., Variable]:
    """Make a model that really calls `function` while tracing. It must depend only on its arguments.

    It must also change nothing.
    """

    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        return fold(t, function, args, kwargs)

    return model


class Bridge:
    """Turns Variables into real values (`over`) and results into Variables (`back`), for one real call."""

    def __init__(self, t: Tracer, *, proxies: bool = True) -> None:
        self.t = t
        self.proxies = proxies
        self.made: dict[int, Any] = {}
        self.origins: dict[int, tuple[Any, Any]] = {}

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if id(function) in result_sizes.SIZES:
            self.t.check_size(result_sizes.size_of_result(function, args))
        try:
            return function(*args, **kwargs)
        except _Escape as escape:
            raise escape.args[0] from None
        except (TraceError, RecursionError, MemoryError):
            raise
        except Exception as error:
            origin = self.origins.get(id(error))
            raise (
                origin[1] if origin else exceptions.throw(self.t, exceptions.from_real(self.t, error, self))
            ) from None

    def over(self, variable: Variable) -> Any:
        if isinstance(variable, ConstantVariable | SymNumberVariable | RuntimeTextVariable):
            return scalar(self.t, variable)
        if isinstance(variable, SliceVariable):
            return slice(*map(self.over, variable.parts))
        if id(variable) not in self.made:
            self._note(variable, self._make(variable))  # type: ignore[arg-type]
        return self.made[id(variable)]

    def _note(self, variable: Variable, real: Any) -> Any:
        self.made[id(variable)] = real
        self.origins[id(real)] = real, variable
        return real

    def _make(self, variable: ObjectVariable) -> Any:
        t, cls = self.t, variable.cls
        if isinstance(variable, NativeVariable):
            if isinstance(variable.value, bytearray) or cls.__module__ in ("_io", "numpy"):
                will_mutate(t, variable)
            if cls.__module__ == "numpy":
                numpy_memory.require_current(t, variable.value)
            return variable.value
        if isinstance(variable, ClassVariable) and (cls is type or not self.proxies):
            return variable.real
        if variable.source is not None and t.plugins.kind(cls).pinned and not self.proxies:
            return variable.real
        if t.plugins.kind(cls).native:
            raise UnsupportedValue(
                f"C code is given the {cls.__name__} `{variable.source}`, whose state is not guarded."
            )
        if cls is range and isinstance(variable, BoxedVariable):  # Its ends are run-time numbers.
            return range(*self.over(variable.payload))
        base = classes.native_base(cls)
        exact = cls is base and isinstance(
            variable, TupleVariable | ListVariable | ConstDictVariable | SetVariable
        )
        if not exact and (
            not self.proxies or base in (bytearray, memoryview) or base.__module__ in _UNPROXIED
        ):
            raise UnsupportedValue(f"A constant is needed here, not a {cls.__name__}.")
        if isinstance(variable, TupleVariable):
            items = [self.over(item) for item in variable.items]
            return cls(items) if exact else tuple.__new__(self._proxy_class(variable, tuple), items)
        if isinstance(variable, SetVariable):
            base = lists_and_sets.set_base(cls)
            members = [
                self.over(keys.key_variable(key)) for key in lists_and_sets.members_in_order(t, variable)
            ]
            return cls(members) if exact else self._proxy_class(variable, base)(members)
        if isinstance(variable, ListVariable):
            base = list if issubclass(cls, list) else deque
            made = self._note(variable, (base if exact else self._proxy_class(variable, base))())
            base.extend(made, [self.over(item) for item in lists_and_sets.items_of(t, variable)])
            return made
        if isinstance(variable, ConstDictVariable):
            made = self._note(variable, {} if cls is dict else self._proxy_class(variable, dict)())
            for key, value in dicts.pairs(t, variable):
                dict.__setitem__(made, self.over(keys.key_variable(key)), self.over(value))
            return made
        if isinstance(variable, BoxedVariable) and base in reads.BOXED:
            return base.__new__(self._proxy_class(variable, base), scalar(t, variable))
        base = BaseException if issubclass(cls, BaseException) else object
        return self._proxy_class(variable, Exception if issubclass(cls, Exception) else base)()

    def _proxy_class(self, variable: Variable, base: type) -> Any:
        t = self.t

        def forwarder(method: Variable) -> Callable[..., Any]:
            return lambda _, *args: self._call_back(
                lambda: calls.call_special(t, method, variable, *map(self.back, args))
            )

        def calculate(name: str, *args: Any) -> Variable:
            if (method := attributes.lookup(t, variable.cls, name)) is None and not args:
                raise exceptions.error(t, TypeError, f"bad operand type: '{attributes.type_name(variable)}'")
            if method is None:
                return NOT_IMPLEMENTED
            return calls.call_special(t, method, variable, *map(self.back, args))

        def operator(name: str) -> Callable[..., Any]:
            """Make the proxy's method for the operator `name`, which calls back into the interpreter.

            It looks the method up on the Variable only when it is called, since each lookup adds a guard.
            """
            return lambda _, *args: self._call_back(lambda: calculate(name, *args))

        body: dict[str, Any] = {
            **{name: operator(name) for name in _ARITHMETIC},
            "__getattr__": lambda _, name: self._call_back(lambda: attributes.get(t, variable, name)),
            "__getattribute__": lambda proxy, name: (
                type(proxy).__getattr__(proxy, name)
                if name in _SHADOWED
                else object.__getattribute__(proxy, name)
            ),
        }
        for name in _FORWARDED:
            method = attributes.lookup(t, variable.cls, name)
            inherited = isinstance(method, ConstantVariable) and method.value is getattr(base, name, None)
            if method is not None and (not inherited or base is object or name in ("__repr__", "__hash__")):
                body[name] = None if method.cls is types.NoneType else forwarder(method)
        return type(attributes.type_name(variable), (base,), body)

    def _call_back(self, action: Callable[[], Variable]) -> Any:
        try:
            return self.over(action())
        except exceptions.Raised as raised:
            # C code tells exceptions apart by their built-in class.
            base: Any = classes.native_base(raised.exception.cls)
            if not issubclass(base, Exception) or issubclass(base, BaseExceptionGroup):
                raise
            real = base.__new__(base)
            self.origins[id(real)] = real, raised
            raise real from None
        except Exception as error:
            raise _Escape(error) from None

    def is_foreign(self, value: Any) -> bool:
        return id(value) not in self.origins and type(value) not in _PLAIN

    def back(self, value: Any, pin: bool = False) -> Variable:
        t, cls = self.t, type(value)
        if cls in _PLAIN:
            return NONE if value is None else ConstantVariable(value)
        if id(value) in self.origins:
            return self.origins[id(value)][1]  # type: ignore[no-any-return]
        if isinstance(value, type):
            return reads.class_variable(t, value)
        if isinstance(value, tuple) and not cls.__dictoffset__:
            return TupleVariable(cls, tuple([self.back(item, pin) for item in value]))
        if cls is list:
            t.check_size(len(value))
            return ListVariable(list, [self.back(item, pin) for item in value])
        if cls is dict:
            return ConstDictVariable(
                dict, {self._key(key, pin): self.back(item, pin) for key, item in value.items()}
            )
        if cls is set or cls is frozenset:
            plain = all(type(member) in _PLAIN for member in value)
            return SetVariable(cls, value if plain else cls([self._key(member, pin) for member in value]))
        if cls is slice:
            return SliceVariable(
                slice, (self.back(value.start), self.back(value.stop), self.back(value.step))
            )
        kind = t.plugins.kind(cls)
        if kind.constant:
            return ConstantVariable(value)
        if kind.native:
            return NativeVariable(cls, value)
        if cls.__module__ == "builtins" and cls.__name__.endswith("iterator"):
            return IteratorVariable(
                cls, iter(list(value)) if cls.__name__ == "callable_iterator" else value, self.back
            )
        if pin or kind.pinned:
            return reads.read_fixed(t, value)
        raise UnsupportedValue(f"A C function returns a {cls.__name__}, which cannot be represented.")

    def _key(self, value: Any, pin: bool) -> Any:
        return keys.host_key(self.t, self.back(value, pin))


_SHADOWED = "__class__", "__doc__", "__module__", "__dict__", "args"


def to_python(t: Tracer, variable: Variable) -> Any:
    """The real value of a constant, or of containers of constants. Anything else is refused."""
    if isinstance(variable, ClassVariable) and variable.source is None:
        reason = f"The class `{variable.real.__name__}` is needed for real, but it is made in the trace."
        raise UnsupportedValue(reason, "Define it outside the traced function.")
    return Bridge(t, proxies=False).over(variable)


def from_python(t: Tracer, value: Any) -> Variable:
    """The Variable for a constant, or for new containers of constants."""
    return Bridge(t).back(value)
