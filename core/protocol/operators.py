"""Operators with reflection, comparison, identity, truth, subscripts and conversion to text."""

from __future__ import annotations

import operator
import types
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs
import torch

from ...variables import (
    ClassVariable,
    ConstantVariable,
    ConstDictVariable,
    ObjectVariable,
    RuntimeTextVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    UnknownVariable,
    Variable,
)
from ...variables.choices import NeedsCase
from ...variables.sources import PINNED, called
from ...variables.values import FALSE, TRUE, IdVariable
from ..errors import DataDependent, Unsupported
from ..heap import reads
from ..heap.identity import is_made_after, require_known_identity
from ..ir.guards import IS, IS_NOT
from . import attributes, calls, classes, dicts, exceptions, folding, iteration, keys, numbers, symbolic_text

if TYPE_CHECKING:
    from ..tracer import Tracer


@attrs.frozen
class Operator:
    symbol: str
    function: Callable[..., Any]
    method: str
    reflected: str
    in_place: str | None = None


_ARITHMETIC = {
    "+": "add",
    "&": "and",
    "//": "floordiv",
    "<<": "lshift",
    "@": "matmul",
    "*": "mul",
    "%": "mod",
}
_ARITHMETIC |= {"|": "or", "**": "pow", ">>": "rshift", "-": "sub", "/": "truediv", "^": "xor"}
BINARY = {
    symbol + "=" * in_place: Operator(
        "** or pow()" if (symbol, in_place) == ("**", False) else symbol + "=" * in_place,
        getattr(operator, f"__{'i' * in_place}{name}__"),
        f"__{name}__",
        f"__r{name}__",
        f"__i{name}__" if in_place else None,
    )
    for in_place in (False, True)
    for symbol, name in _ARITHMETIC.items()
}
DIVMOD = Operator("divmod()", divmod, "__divmod__", "__rdivmod__")
COMPARISONS = {
    symbol: Operator(symbol, getattr(operator, name), f"__{name}__", f"__{mirror}__")
    for symbol, name, mirror in map(
        str.split, ("< lt gt", "<= le ge", "== eq eq", "!= ne ne", "> gt lt", ">= ge le")
    )
}
_EQ, _NE = COMPARISONS["=="], COMPARISONS["!="]
# CPython tries these only after both operands' numeric methods.
_SEQUENCE_METHODS = {
    id(vars(cls)[name])
    for cls in (list, tuple, str, bytes, bytearray, deque)
    for name in ("__add__", "__mul__", "__rmul__", "__iadd__", "__imul__")
    if name in vars(cls)
}
_PLAIN_TUPLES = tuple, torch.Size
_SINGLETON_TYPES = types.NoneType, bool


def is_none(value: Variable) -> bool:
    return value.cls is types.NoneType


def _answers(result: Variable) -> bool:
    return result.cls is not types.NotImplementedType


def _same_method(first: Variable | None, second: Variable | None) -> bool:
    return first is second or (
        type(first) is ConstantVariable is type(second) and first.value is second.value
    )


def _is_subtype(t: Tracer, right: Variable, left: Variable) -> bool:
    return classes.inherits(t, attributes.class_of(t, right), attributes.class_of(t, left))


def binary(t: Tracer, op: Operator, left: Variable, right: Variable) -> Variable:
    if type(left) is ConstantVariable is type(right):
        return folding.fold_constants(t, op.function, left.value, right.value)
    attempts = [(attributes.lookup(t, left.cls, op.method), left, right)]
    if left.cls is not right.cls:
        reflected = attributes.lookup(t, right.cls, op.reflected)
        first = _is_subtype(t, right, left) and not _same_method(
            reflected, attributes.lookup(t, left.cls, op.reflected)
        )
        attempts.insert(0 if first else 1, (reflected, right, left))
    if op.in_place:
        attempts.insert(0, (attributes.lookup(t, left.cls, op.in_place), left, right))
    last_resort = None
    for attempt in attempts:
        method, obj, other = attempt
        if type(method) is ConstantVariable and id(method.value) in _SEQUENCE_METHODS:
            last_resort = last_resort or attempt
        elif method is not None and _answers(result := calls.call_special(t, method, obj, other)):
            return result
    if last_resort is not None:
        method, obj, other = last_resort
        if op.method == "__mul__" and attributes.lookup(t, other.cls, "__index__") is None:
            text = f"can't multiply sequence by non-int of type '{attributes.type_name(other)}'"
            raise exceptions.error(t, TypeError, text)
        return calls.call_special(t, method, obj, other)  # type: ignore[arg-type]
    names = f"'{attributes.type_name(left)}' and '{attributes.type_name(right)}'"
    raise exceptions.error(t, TypeError, f"unsupported operand type(s) for {op.symbol}: {names}")


def compare(t: Tracer, op: Operator, left: Variable, right: Variable) -> Variable:
    if type(left) is ConstantVariable is type(right):
        return folding.fold_constants(t, op.function, left.value, right.value)
    if type(left) is IdVariable is type(right) and (op is _EQ or op is _NE):
        return TRUE if identical(t, left.target, right.target) is (op is _EQ) else FALSE
    attempts = [(op.method, left, right), (op.reflected, right, left)]
    if left.cls is not right.cls and _is_subtype(t, right, left):
        attempts.reverse()
    for name, obj, other in attempts:
        method = attributes.lookup(t, obj.cls, name)
        if method is not None and method.cls is property:
            raise Unsupported(f"`{name}` is a property, whose errors CPython would hide.")
        if method is not None and _answers(result := calls.call_special(t, method, obj, other)):
            return result
    if op is _EQ or op is _NE:
        return TRUE if identical(t, left, right) is (op is _EQ) else FALSE
    names = f"'{attributes.type_name(left)}' and '{attributes.type_name(right)}'"
    raise exceptions.error(t, TypeError, f"'{op.symbol}' not supported between instances of {names}")


def equal(t: Tracer, left: Variable, right: Variable) -> bool:
    """Whether two Variables are equal as containers test it: `left is right or left == right`."""
    return left is right or truth(t, compare(t, _EQ, left, right))


def identical(t: Tracer, left: Variable, right: Variable) -> bool:
    """Trace `left is right`, and guard the answer where it depends on outside objects."""
    if left is right:
        return True
    if (
        UnknownVariable in (type(left), type(right))
        and isinstance(left, ObjectVariable)
        and isinstance(right, ObjectVariable)
    ):
        require_known_identity(left if type(left) is UnknownVariable else right)
    if left.cls is not right.cls and not (type(left) is TensorVariable is type(right)):
        return False
    if isinstance(left, ObjectVariable) and isinstance(right, ObjectVariable):
        if getattr(left, "same_as", None) or getattr(right, "same_as", None):
            return identical(t, *[getattr(side, "same_as", None) or side for side in (left, right)])
        if is_made_after(left, right) or is_made_after(right, left):
            return False
        require_known_identity(left)
        require_known_identity(right)
        if isinstance(left, TupleVariable) and left.cls is tuple and not left.items and not right.items:  # type: ignore[attr-defined]
            return True
        if left.cls is tuple:
            first, second = keys.original_tuple(t, left), keys.original_tuple(t, right)
            if first is not left or second is not right:
                return identical(t, first, second)
        if left.source is None or right.source is None:
            return False
        answer = left.real is right.real
        if left.source.form is not PINNED or right.source.form is not PINNED:
            t.guards.add(left.source, IS if answer else IS_NOT, right.source)
        return answer
    if not isinstance(left, ConstantVariable | SymNumberVariable):
        return False
    first, second = folding.scalar(t, left), folding.scalar(t, right)
    if (
        left.cls not in _SINGLETON_TYPES
        and (left.source or right.source)
        and (first == second or first != first)
    ):
        t.guards.add(called(operator.is_, left.source or first, right.source or second), IS, first is second)
    return first is second


def unary(t: Tracer, name: str, symbol: str, operand: Variable) -> Variable:
    method = attributes.lookup(t, operand.cls, name)
    if method is None:
        raise exceptions.error(
            t, TypeError, f"bad operand type for {symbol}: '{attributes.type_name(operand)}'"
        )
    return calls.call_special(t, method, operand)


def decide(t: Tracer, value: Variable) -> bool | SymNumberVariable:
    """The truth of `value` as a bool, or as a symbolic bool if only the running graph can tell."""
    kind = type(value)
    if kind is ConstantVariable:
        try:
            return bool(value.value)  # type: ignore[attr-defined]
        except TypeError as error:  # From 3.14, for NotImplemented.
            raise exceptions.throw(t, exceptions.from_real(t, error)) from None
    if kind is ConstDictVariable and (value.cls is dict or value.cls is OrderedDict):
        return not dicts.is_empty(t, value)  # type: ignore[arg-type]
    if isinstance(value, SymNumberVariable):
        return numbers.decide(t, value)
    method = attributes.lookup(t, value.cls, "__bool__")
    if method is None:
        return attributes.lookup(t, value.cls, "__len__") is None or decide(t, length(t, value))
    if is_none(method):
        raise exceptions.error(
            t, TypeError, f"'{attributes.type_name(value)}' cannot be interpreted as a boolean"
        )
    result = calls.call_special(t, method, value)
    if result.cls is not bool:
        raise exceptions.error(
            t, TypeError, f"__bool__ should return bool, returned {attributes.type_name(result)}"
        )
    return decide(t, result)


def truth(t: Tracer, value: Variable) -> bool:
    """`bool(value)`. If that depends on data, the instruction is traced again for each case."""
    answer = decide(t, value)
    if isinstance(answer, bool):
        return answer
    refusal = DataDependent("A truth value is needed here, but it depends on the data in a tensor.")
    raise NeedsCase(answer, refusal) if answer is value or answer.symbolic is not None else refusal


def to_bool(t: Tracer, value: Variable, negate: bool = False) -> Variable:
    answer = decide(t, value)
    if isinstance(answer, bool):
        return FALSE if answer is negate else TRUE
    return numbers.apply(t, operator.not_, answer) if negate else answer


def length(t: Tracer, obj: Variable) -> Variable:
    method = attributes.lookup(t, obj.cls, "__len__")
    if method is None:
        raise exceptions.error(t, TypeError, f"object of type '{attributes.type_name(obj)}' has no len()")
    result = calls.call_special(t, method, obj)
    if type(method) is ConstantVariable or isinstance(obj, TensorVariable):
        return result
    result = index(t, result)
    if truth(t, compare(t, COMPARISONS["<"], result, ConstantVariable(0))):
        raise exceptions.error(t, ValueError, "__len__() should return >= 0")
    if isinstance(result, ConstantVariable) and result.value >= 2**63:
        raise exceptions.error(t, OverflowError, "cannot fit 'int' into an index-sized integer")
    return result


def index(t: Tracer, value: Variable) -> Variable:
    """Trace `operator.index(value)`. The result is exactly an int, and may be symbolic."""
    if value.cls is int:
        return value
    if not issubclass(value.cls, int):
        method = attributes.lookup(t, value.cls, "__index__")
        if method is None:
            text = f"'{attributes.type_name(value)}' object cannot be interpreted as an integer"
            raise exceptions.error(t, TypeError, text)
        value = calls.call_special(t, method, value)
        if not issubclass(value.cls, int):
            raise exceptions.error(
                t, TypeError, f"__index__ returned non-int (type {attributes.type_name(value)})"
            )
        if value.cls is not int and not isinstance(value, SymNumberVariable):
            text = (
                f"__index__ returned non-int (type {attributes.type_name(value)}).  The ability to return "
                "an instance of a strict subclass of int is deprecated, and may be removed in a future "
                "version of Python."
            )
            calls.call_real(
                t, warnings.warn, ConstantVariable(text), reads.class_variable(t, DeprecationWarning)
            )
    if isinstance(value, SymNumberVariable):
        return value if value.cls is int else numbers.apply(t, int, value)
    return ConstantVariable(int(folding.scalar(t, value)))


def get_item(t: Tracer, obj: Any, key: Any) -> Variable:
    if (
        type(key) is ConstantVariable
    ):  # The commonest cases skip the method lookup, and give what the models would.
        if obj.cls is dict and (found := dicts.lookup(t, obj, key.value)) is not None:
            return found
        if obj.cls in _PLAIN_TUPLES and key.cls is int and -len(obj.items) <= key.value < len(obj.items):
            return obj.items[key.value]  # type: ignore[no-any-return]
    method = attributes.lookup(t, obj.cls, "__getitem__")
    if method is not None:
        return calls.call_special(t, method, obj, key)
    if not isinstance(obj, ClassVariable):
        raise exceptions.error(t, TypeError, f"'{attributes.type_name(obj)}' object is not subscriptable")
    if obj.real is type:
        return calls.call_real(t, types.GenericAlias, obj, key)
    method = attributes.find(t, obj, "__class_getitem__")
    if method is None or is_none(method):
        raise exceptions.error(t, TypeError, f"type '{obj.real.__name__}' is not subscriptable")
    return calls.call(t, method, [key])


def set_item(t: Tracer, obj: Variable, key: Variable, value: Variable | None) -> None:
    """Trace `obj[key] = value`, or `del obj[key]` if `value` is None."""
    wanted, other = ("__setitem__", "__delitem__") if value else ("__delitem__", "__setitem__")
    method = attributes.lookup(t, obj.cls, wanted)
    if method is not None:
        calls.call_special(t, method, obj, key, *([value] if value else []))
    elif attributes.lookup(t, obj.cls, other) is not None:
        raise exceptions.error(t, AttributeError, wanted)
    else:
        action = "does not support item assignment" if value else "doesn't support item deletion"
        raise exceptions.error(t, TypeError, f"'{attributes.type_name(obj)}' object {action}")


def contains(t: Tracer, container: Any, item: Variable) -> Variable:
    if type(item) is ConstantVariable:
        if container.cls is dict:
            return TRUE if dicts.contains(t, container, item.value) else FALSE
        if container.cls is tuple and all([type(part) is ConstantVariable for part in container.items]):
            return TRUE if item.value in [part.value for part in container.items] else FALSE
    method = attributes.lookup(t, container.cls, "__contains__")
    name = attributes.type_name
    if method is not None:
        if is_none(method):
            raise exceptions.error(t, TypeError, f"'{name(container)}' object is not a container")
        return to_bool(t, calls.call_special(t, method, container, item))
    try:
        iterator = iteration.get_iterator(t, container)
    except exceptions.Raised as raised:
        if exceptions.is_a(raised, TypeError):
            raise exceptions.error(
                t, TypeError, f"argument of type '{name(container)}' is not iterable"
            ) from None
        raise
    while (found := iteration.advance(t, iterator)) is not None:
        if identical(t, found, item) or equal(t, found, item):
            return TRUE
    return FALSE


def to_text(t: Tracer, obj: Variable, name: str, *args: Variable) -> Variable:
    """Trace `str`, `repr` or `format` of `obj`. `name` is the special method, such as `__repr__`."""
    if obj.cls is str and (name == "__str__" or (args and getattr(args[0], "value", None) == "")):
        return obj
    method = attributes.lookup(t, obj.cls, name)
    assert method is not None
    result = calls.call_special(t, method, obj, *args)
    if not issubclass(result.cls, str):
        complaint = "must return a str, not {}" if args else "returned non-string (type {})"
        raise exceptions.error(t, TypeError, f"{name} {complaint.format(attributes.type_name(result))}")
    return result


def concatenate(t: Tracer, parts: list[Variable]) -> Variable:
    if any(type(part) is RuntimeTextVariable or symbolic_text.is_derived(part) for part in parts):
        return calls.call_real(t, str.join, ConstantVariable(""), TupleVariable(tuple, tuple(parts)))
    return ConstantVariable("".join([folding.scalar(t, part) for part in parts]))
