"""Instructions of the `match` statement."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...variables import ClassVariable, ConstantVariable, ObjectVariable, TupleVariable, Variable
from ...variables.sources import called
from ...variables.values import FALSE, NONE, TRUE
from ..errors import Unsupported
from ..heap import reads
from ..ir.guards import EQUALS
from ..protocol import attributes, calls, classes, exceptions, keys, operators
from .decoder import handles
from .expressions import take
from .frames import Frame
from .loads_and_stores import Stack

if TYPE_CHECKING:
    from ..tracer import Tracer

_SEQUENCE, _MAPPING, _MATCHES_ITSELF = 1 << 5, 1 << 6, 1 << 22


def _collection_flags(cls: type) -> int:
    return cls.__flags__ & (_SEQUENCE | _MAPPING)


def _kind_of_collection(t: Tracer, subject: Variable) -> int:
    for base in classes.mro_of(t, attributes.class_of(t, subject)):
        if base.source is None:
            continue
        flags = _collection_flags(base.real)
        if not reads.is_immutable(base.real):
            t.guards.add(called(_collection_flags, base.real), EQUALS, flags)
        if flags:
            return flags
    return 0


@handles("MATCH_SEQUENCE")
def match_sequence(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    stack.append(TRUE if _kind_of_collection(t, stack[-1]) == _SEQUENCE else FALSE)


@handles("MATCH_MAPPING")
def match_mapping(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    stack.append(TRUE if _kind_of_collection(t, stack[-1]) == _MAPPING else FALSE)


@handles("GET_LEN")
def get_len(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    stack.append(operators.length(t, stack[-1]))


@handles("MATCH_KEYS")
def match_keys(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    subject, wanted = stack[-2:]
    missing, seen, values = ObjectVariable(object), set(), []
    for key in wanted.items:
        if keys.host_key(t, key) in seen:
            shown: Any = operators.to_text(t, key, "__repr__")
            raise exceptions.error(t, ValueError, f"mapping pattern checks duplicate key ({shown.value})")
        seen.add(keys.host_key(t, key))
        values.append(calls.call_method(t, subject, "get", key, missing))
        if values[-1] is missing:
            return stack.append(NONE)
    stack.append(TupleVariable(tuple, tuple(values)))


@handles("MATCH_CLASS")
def match_class(t: Tracer, f: Frame, stack: Stack, count: int) -> None:
    subject, cls, keywords = take(stack, 3)
    if not isinstance(cls, ClassVariable):
        raise exceptions.error(t, TypeError, "called match pattern must be a type")
    stack.append(NONE)
    if not classes.is_instance(t, subject, cls):
        return
    values: list[Variable] = []
    seen = set()
    for name in [*_positional_names(t, cls, count), *keywords.items]:
        if name is None:
            values.append(subject)
            continue
        if name.cls is not str:
            text = f"__match_args__ elements must be strings (got {attributes.type_name(name)})"
            raise exceptions.error(t, TypeError, text)
        if not isinstance(name, ConstantVariable):
            raise Unsupported("`__match_args__` holds a string that is not a constant.")
        if name.value in seen:
            text = f"{cls.real.__name__}() got multiple sub-patterns for attribute {name.value!r}"
            raise exceptions.error(t, TypeError, text)
        seen.add(name.value)
        value = attributes.find(t, subject, name.value)
        if value is None:
            return
        values.append(value)
    stack[-1] = TupleVariable(tuple, tuple(values))


def _positional_names(t: Tracer, cls: ClassVariable, count: int) -> list[Variable | None]:
    """The attribute name that each positional sub-pattern of `case cls(...)` matches.

    None stands for the subject itself, as in `case int(x)`.
    """
    declared: Any = attributes.find(t, cls, "__match_args__") if count else None
    name = cls.real.__name__
    if declared is not None and declared.cls is not tuple:
        raise exceptions.error(
            t, TypeError, f"{name}.__match_args__ must be a tuple (got {attributes.type_name(declared)})"
        )
    names = list(declared.items) if declared else [None] * bool(cls.real.__flags__ & _MATCHES_ITSELF)
    if len(names) < count:
        text = (
            f"{name}() accepts {len(names)} positional sub-pattern{'s' * (len(names) != 1)} ({count} given)"
        )
        raise exceptions.error(t, TypeError, text)
    return names[:count]
