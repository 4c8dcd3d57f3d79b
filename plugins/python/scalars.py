"""Models of numbers, strings, `math` and `operator`. Constants are folded; symbolic numbers stay symbolic."""

from __future__ import annotations

import builtins
import cmath
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from ...core.errors import Unsupported
from ...core.heap import reads
from ...core.model_tables import ModelTable, VariableKind
from ...core.protocol import (
    attributes,
    calls,
    classes,
    exceptions,
    folding,
    iteration,
    numbers,
    operators,
    symbolic_text,
)
from ...core.tensors.operands import runtime_text
from ...core.tracer import Tracer
from ...variables import (
    BoxedVariable,
    ConstantVariable,
    NativeVariable,
    ObjectVariable,
    OpaqueVariable,
    RuntimeTextVariable,
    SliceVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.values import NONE, NOT_IMPLEMENTED
from ..polyfills._common import SINCE_3_14
from ..polyfills.builtins import sum_complex
from ..polyfills.builtins import table as polyfills

table = ModelTable()

_CALLABLES = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.BuiltinFunctionType,
)
_COMPARISONS = {op.method for op in operators.COMPARISONS.values()}
_GENERIC = "__getattribute__", "__new__", "__setattr__", "__delattr__", "__init_subclass__", "__sizeof__"


def fold_methods(target: ModelTable, *classes: type) -> None:
    """Model every C method of these types as a pure function."""
    for cls in classes:
        for name, member in vars(cls).items():
            member = member.__func__ if type(member) is staticmethod else member
            if type(member) in _CALLABLES and name not in _GENERIC:
                target.add(
                    member,
                    _fold_class_method(cls, name)
                    if type(member) is types.ClassMethodDescriptorType
                    else _fold_method(member),
                )


def _fold_method(member: Any) -> Callable[..., Variable]:
    owner, compares = getattr(member, "__objclass__", None), member.__name__ in _COMPARISONS
    if owner not in reads.BOXED or not (compares or member.__name__ == "__hash__"):
        return folding.pure(member)

    def model(t: Tracer, /, *args: Variable) -> Variable:
        """Constant-fold a comparison or hash of a built-in value, such as an int or a str.

        These read only the underlying value, so an instance of a subclass is unwrapped and needs no proxy.
        """
        operands = [
            arg.payload if isinstance(arg, BoxedVariable) and issubclass(arg.cls, reads.BOXED) else arg
            for arg in args
        ]
        if (
            compares
            and len(args) == 2
            and isinstance(operands[1], ObjectVariable)
            and not isinstance(operands[1], NativeVariable)
        ):
            return NOT_IMPLEMENTED
        return folding.fold(t, member, operands, {})

    return model


def _fold_class_method(owner: type, name: str) -> Callable[..., Variable]:
    def model(t: Tracer, cls: Any, /, *args: Variable, **kwargs: Variable) -> Variable:
        result = folding.fold(t, getattr(owner, name), args, kwargs)
        return result if cls.real is owner else calls.call(t, cls, [result])

    return model


def fold_functions(target: ModelTable, *functions: Any) -> None:
    for function in functions:
        target.add(function, folding.pure(function))


fold_methods(
    table, int, bool, float, complex, str, bytes, bytearray, range, slice, types.NoneType, types.EllipsisType
)
fold_methods(table, types.NotImplementedType, types.CodeType, types.GenericAlias, types.UnionType)
fold_functions(table, chr, ord, hex, oct, bin, ascii, bytearray, complex, bytes, compile, sum_complex)
fold_functions(
    table,
    *[
        function
        for module in (math, cmath)
        for function in vars(module).values()
        if type(function) is types.BuiltinFunctionType
    ],
)
del table.rows[id(math.prod)]
CALLABLE_ALIAS: Any = type(Callable[[], None])
table.represent(VariableKind(constant=True), CALLABLE_ALIAS, types.GenericAlias, types.UnionType)
table.represent(VariableKind(native=True), bytearray)


def _plain(value: Variable) -> Variable:
    return value.payload if isinstance(value, BoxedVariable) else value


def _is_run_time_scalar(value: Variable) -> bool:
    return type(value) is OpaqueVariable and hasattr(value.cls, "__float__")


def _is_run_time_float(value: Variable) -> bool:
    return _is_run_time_scalar(value) and hasattr(value.cls, "as_integer_ratio")


def _add_binary(cls: type, name: str, function: Callable[..., Any], reflected: bool) -> None:
    accepted = {bool: (int,), int: (int,), float: (int, float)}[cls]
    descriptor = vars(cls)[name]

    @table.model(descriptor)
    def model(t: Tracer, self: Variable, other: Variable, modulus: Variable = NONE, /) -> Variable:
        if modulus is NONE and not issubclass(other.cls, accepted):
            return NOT_IMPLEMENTED
        operands = _plain(self), _plain(other)
        if modulus is NONE and any(type(operand) is SymNumberVariable for operand in operands):
            return numbers.apply(t, function, *(operands[::-1] if reflected else operands))
        return folding.fold(t, descriptor, [*operands, *[modulus] * (modulus is not NONE)], {})


def _add_unary(cls: type, name: str, function: Callable[..., Any]) -> None:
    descriptor = vars(cls)[name]

    @table.model(descriptor)
    def model(t: Tracer, self: Variable, /, *args: Variable) -> Variable:
        if (
            function is format
            and type(self) is BoxedVariable
            and len(args) == 1
            and issubclass(args[0].cls, str)
        ):
            if not folding.scalar(t, args[0]):
                return operators.to_text(t, self, "__str__")
        if type(self) is not SymNumberVariable:
            return folding.fold(t, descriptor, [_plain(self), *args], {})
        if function in (repr, format):
            return _text_of(t, function, self, *args)
        return operators.to_bool(t, self) if function is bool else numbers.apply(t, function, self, *args)


def _text_of(t: Tracer, function: Callable[..., str], number: SymNumberVariable, *args: Variable) -> Variable:
    if number.hint is None:
        return runtime_text(t, function, number, *args)
    method = vars(number.cls).get(f"__{function.__name__}__") or vars(int)[f"__{function.__name__}__"]
    return symbolic_text.lazily(t, method, [number, *args]) or folding.fold(t, function, [number, *args], {})


_UNARY: dict[str, Any] = {
    "neg": operator.neg,
    "pos": operator.pos,
    "abs": abs,
    "invert": operator.invert,
    "bool": bool,
    "int": int,
    "index": int,
}
_UNARY |= {
    "float": float,
    "round": round,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "repr": repr,
    "format": format,
}
for _cls in bool, int, float:
    for _op in *operators.BINARY.values(), *operators.COMPARISONS.values():
        if _op.method in vars(_cls) and not _op.in_place:
            _add_binary(_cls, _op.method, _op.function, False)
            if _op.symbol not in operators.COMPARISONS:
                _add_binary(_cls, _op.reflected, _op.function, True)
    for _name, _function in _UNARY.items():
        if f"__{_name}__" in vars(_cls):
            _add_unary(_cls, f"__{_name}__", _function)


@table.model(int.__divmod__, float.__divmod__)
def _divmod(t: Tracer, self: Variable, other: Variable, /) -> Variable:
    if not issubclass(other.cls, (int, float) if issubclass(self.cls, float) else int):
        return NOT_IMPLEMENTED
    if SymNumberVariable not in (type(self), type(other)):
        return folding.fold(t, divmod, [_plain(self), _plain(other)], {})
    return iteration.as_tuple(t, calls.call_real(t, _quotient_and_remainder, _plain(self), _plain(other)))


def _quotient_and_remainder(a: Any, b: Any) -> tuple[Any, Any]:
    return a // b, a % b


def _add_math(function: Callable[..., Any]) -> None:
    method = f"__{function.__name__}__"

    @table.model(function)
    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        if (
            len(args) == 1
            and isinstance(args[0], ObjectVariable)
            and (found := attributes.lookup(t, args[0].cls, method))
        ):
            return calls.call_special(t, found, args[0])
        operands = [
            calls.call_real(t, float, arg)
            if isinstance(arg, TensorVariable) or _is_run_time_float(arg)
            else arg
            for arg in args
        ]
        if not kwargs and all(arg.cls in (int, float, bool) for arg in operands):
            return numbers.apply(t, function, *operands)
        return folding.fold(t, function, args, kwargs)


_FOLLOWED = """floor ceil trunc sqrt exp log log2 log10 log1p sin cos tan tanh pow fabs isnan isinf isfinite
    gcd""".split()
for _name in _FOLLOWED:
    _add_math(getattr(math, _name))


def _add_extremum(name: str, function: Callable[..., Any]) -> None:
    real = getattr(builtins, name)
    general = polyfills.rows[id(real)][1]

    @table.model(real)
    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        if len(args) == 2 and not kwargs and args[0].cls is args[1].cls and args[0].cls in (int, float):
            return numbers.apply(
                t, function if args[0].cls is int and SymNumberVariable in map(type, args) else real, *args
            )
        return calls.run_model(t, general, real, list(args), kwargs)


_add_extremum("min", torch.sym_min)
_add_extremum("max", torch.sym_max)


def _add_conversion(cls: type, method: str) -> None:
    def convert(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        if len(args) == 1 and not kwargs:
            if args[0].cls is cls:
                return args[0]
            if (number := numbers.varying_part(t, args[0])) is not None:
                return convert(t, number)
            if isinstance(args[0], SymNumberVariable | TensorVariable) or _is_run_time_scalar(args[0]):
                return calls.call_method(t, args[0], method)
        return folding.fold(t, cls, args, kwargs)

    table.add(cls, convert)


_add_conversion(int, "__int__")
_add_conversion(float, "__float__")


@table.model(str)
def _str(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
    return (
        operators.to_text(t, args[0], "__str__")
        if len(args) == 1 and not kwargs
        else folding.fold(t, str, args, kwargs)
    )


@table.model(bool)
def _bool(t: Tracer, value: Variable = NONE, /) -> Variable:
    return operators.to_bool(t, value)


def _add_subclassing(base: type) -> None:
    @table.model(base.__new__)
    def new(t: Tracer, cls: Variable, /, *args: Variable, **kwargs: Variable) -> Variable:
        real = classes.subtype_to_make(t, cls, base)
        value = calls.call(t, attributes.class_of(t, ConstantVariable(base())), list(args), kwargs)
        return value if real is base else BoxedVariable(real, ConstantVariable(folding.scalar(t, value)))


for _base in int, float, str, bytes, complex:
    _add_subclassing(_base)


def _add_text_operation(name: str, function: Callable[..., str]) -> None:
    """Model a method of `str` that also works on strings which the graph computes."""
    descriptor = vars(str)[name]

    @table.model(descriptor)
    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        parts = [part for arg in args for part in (arg.items if arg.cls is tuple else [arg])]  # type: ignore[attr-defined]
        late = any(
            type(part) in (RuntimeTextVariable, TensorVariable) or getattr(part, "hint", 0) is None
            for part in parts
        )
        if late and not kwargs and (name != "__add__" or args[1].cls is str):
            return runtime_text(t, function, *args)
        pending = None if kwargs else symbolic_text.lazily(t, descriptor, args)
        return pending or folding.fold(t, descriptor, args, kwargs)


for _name in "__add__", "__mod__", "format", "__format__":
    _add_text_operation(_name, vars(str)[_name])


@table.model(str.join)
def _join(t: Tracer, self: Variable, iterable: Variable, /) -> Variable:
    if not iteration.is_iterable(t, iterable):
        raise exceptions.error(t, TypeError, "can only join an iterable")
    parts = iteration.as_tuple(t, iterable)
    if any(type(part) is RuntimeTextVariable for part in (self, *parts.items)):
        if all(issubclass(part.cls, str) for part in parts.items):
            return runtime_text(t, str.join, self, TupleVariable(tuple, tuple(map(_plain, parts.items))))
    return symbolic_text.lazily(t, str.join, [self, parts]) or folding.fold(t, str.join, [self, parts], {})


@table.model(slice)
def _slice(t: Tracer, first: Variable, stop: Variable | None = None, step: Variable = NONE, /) -> Variable:
    return SliceVariable(slice, (NONE, first, step) if stop is None else (first, stop, step))


def _add_operator(op: operators.Operator, apply: Callable[..., Variable]) -> None:
    table.add(op.function, lambda t, left, right, /: apply(t, op, left, right))


for _op in *operators.BINARY.values(), operators.DIVMOD:
    _add_operator(_op, operators.binary)
for _op in operators.COMPARISONS.values():
    _add_operator(_op, operators.compare)


def _add_unary_operator(name: str, symbol: str, *functions: Any) -> None:
    table.model(*functions)(lambda t, operand, /: operators.unary(t, name, symbol, operand))


_add_unary_operator("__neg__", "unary -", operator.neg)
_add_unary_operator("__pos__", "unary +", operator.pos)
_add_unary_operator("__invert__", "unary ~", operator.invert, operator.inv)
_add_unary_operator("__abs__", "abs()", operator.abs, abs)
table.add(operator.index, lambda t, value, /: operators.index(t, value))
table.add(operator.truth, lambda t, value, /: operators.to_bool(t, value))
table.add(operator.not_, lambda t, value, /: operators.to_bool(t, value, negate=True))
table.add(operator.is_, lambda t, left, right, /: ConstantVariable(operators.identical(t, left, right)))
table.add(
    operator.is_not, lambda t, left, right, /: ConstantVariable(not operators.identical(t, left, right))
)
table.add(operator.contains, lambda t, container, item, /: operators.contains(t, container, item))
table.add(operator.getitem, lambda t, obj, key, /: operators.get_item(t, obj, key))
table.add(operator.setitem, lambda t, obj, key, value, /: operators.set_item(t, obj, key, value))
table.add(operator.delitem, lambda t, obj, key, /: operators.set_item(t, obj, key, None))


@table.model(pow)
def _pow(t: Tracer, /, base: Variable, exp: Variable, mod: Variable = NONE) -> Variable:
    if operators.is_none(mod):
        return operators.binary(t, operators.BINARY["**"], base, exp)
    if SINCE_3_14 and isinstance(attributes.lookup(t, exp.cls, "__rpow__"), ObjectVariable):
        raise Unsupported("`pow` is given a modulus, and an exponent that has its own `__rpow__`.")
    if type(base) in (ObjectVariable, BoxedVariable) and (
        method := attributes.lookup(t, base.cls, "__pow__")
    ):
        if (result := calls.call_special(t, method, base, exp, mod)).cls is not types.NotImplementedType:
            return result
    return folding.fold(t, pow, [base, exp, mod], {})


@table.model(round)
def _round(t: Tracer, /, number: Variable, ndigits: Variable = NONE) -> Variable:
    method = attributes.lookup(t, number.cls, "__round__")
    if method is None:
        raise exceptions.error(
            t, TypeError, f"type {attributes.type_name(number)} doesn't define __round__ method"
        )
    return calls.call_special(t, method, number, *([] if operators.is_none(ndigits) else [ndigits]))
