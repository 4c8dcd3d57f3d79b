"""Host keys: what stands for a Variable in a real dict or set, hashing and comparing as it would."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from ...variables import (
    ConstantVariable,
    ObjectVariable,
    RuntimeTextVariable,
    SetVariable,
    SymNumberVariable,
    TupleVariable,
    UserFunctionVariable,
    Variable,
)
from ...variables.snapshots import HostKey
from ...variables.sources import PINNED, called
from ...variables.values import NONE, IdVariable
from ..heap import reads
from ..heap.identity import require_known_identity
from . import attributes, calls, exceptions, folding, lists_and_sets, operators

if TYPE_CHECKING:
    from ..tracer import Tracer

NEEDS_ALL_KEYS: Any = object()
MADE_INSIDE: Any = object()


class Key(HostKey):
    """The host key for a Variable that is not a constant.

    Unless it is compared `by_identity`, comparing it traces the object's `__eq__`.
    """

    __slots__ = ("answers", "by_identity", "hash", "tracer")

    def __init__(self, tracer: Tracer, variable: Variable, hash: int, by_identity: bool) -> None:
        self.tracer, self.variable, self.hash, self.by_identity = tracer, variable, hash, by_identity
        self.answers: dict[Any, bool] | None = None

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        if type(other) is Key:
            if self.variable is other.variable:
                return True
            if self.by_identity and other.by_identity:
                return False
        answers = other.answers if type(other) is Key and other.answers is not None else self.answers
        if answers is None:
            return operators.equal(self.tracer, self.variable, key_variable(other))
        pair = id(self), id(other)
        if pair not in answers:
            answers[pair] = operators.equal(self.tracer, self.variable, key_variable(other))
        return answers[pair]


@contextlib.contextmanager
def one_search(t: Tracer, variable: Variable) -> Iterator[Any]:
    """Yield a host key that remembers its comparisons, for a lookup and then a store, as in `setdefault`.

    CPython searches only once there, so the program's `__eq__` must not be called twice.
    """
    key = host_key(t, variable)
    if type(key) is Key:
        key.answers = {}
    try:
        yield key
    finally:
        if type(key) is Key:
            key.answers = None


def host_key(t: Tracer, variable: Variable) -> Any:
    kind = type(variable)
    if kind is ConstantVariable:
        return variable.value  # type: ignore[attr-defined]
    if isinstance(variable, IdVariable):
        _note_hashed(t, variable.target)
        t.heap.ids_as_keys.append(variable)
        return Key(t, variable, hash(variable.unread[0]), False)
    if isinstance(variable, ConstantVariable):
        return variable.value
    if isinstance(variable, SymNumberVariable | RuntimeTextVariable):
        return folding.scalar(t, variable)
    if variable.cls is tuple:
        host = tuple([host_key(t, item) for item in variable.items])  # type: ignore[attr-defined]
        t.heap.tuples_as_keys[id(host)] = host, original_tuple(t, variable)
        return host
    if variable.cls is frozenset and isinstance(variable, SetVariable):
        return lists_and_sets.members_of(t, variable)
    if _goes_by_identity(t, variable):
        _note_hashed(t, variable)
        return Key(
            t,
            variable,
            object.__hash__(getattr(variable, "real", None) if variable.source else variable),
            True,
        )
    return Key(t, variable, hash_of(t, variable), False)


def _note_hashed(t: Tracer, variable: Variable) -> None:
    if isinstance(variable, ObjectVariable) and variable.source is not None:
        t.heap.hashed[id(variable)] = variable
    require_known_identity(variable)
    t.heap.identified.add(variable)


def _goes_by_identity(t: Tracer, variable: Variable) -> bool:
    hasher = attributes.lookup(t, variable.cls, "__hash__")
    if isinstance(hasher, UserFunctionVariable):
        return hasher.real is torch.Tensor.__hash__
    if not isinstance(hasher, ConstantVariable) or hasher.value is not object.__hash__:
        return False
    comparer = attributes.lookup(t, variable.cls, "__eq__")
    return isinstance(comparer, ConstantVariable) and comparer.value is object.__eq__


def hash_of(t: Tracer, variable: Variable) -> int:
    hasher = attributes.lookup(t, variable.cls, "__hash__")
    if hasher is None or operators.is_none(hasher):
        raise exceptions.error(t, TypeError, f"unhashable type: '{attributes.type_name(variable)}'")
    result = calls.call_special(t, hasher, variable)
    if not issubclass(result.cls, int):
        raise exceptions.error(t, TypeError, "__hash__ method should return an integer")
    number = int(folding.scalar(t, result))
    return (-2 if number == -1 else number) if -(2**63) <= number < 2**63 else hash(number)


def identity_hash(t: Tracer, variable: Variable) -> int:
    """Trace `object.__hash__(variable)`, which is the object's address with its low bits rotated away."""
    address = reads.address_of(t, variable)
    assert isinstance(address, ConstantVariable)
    if variable.source is None and isinstance(variable, ObjectVariable):
        t.heap.made_up_hashes |= {address.value, address.value >> 4}
    return int(address.value >> 4)


def key_variable(key: Any) -> Variable:
    kind = type(key)
    if kind is Key:
        return key.variable  # type: ignore[no-any-return]
    if kind is tuple:
        return TupleVariable(tuple, tuple(map(key_variable, key)), key)
    if kind is frozenset:
        return SetVariable(frozenset, key)
    return NONE if key is None else ConstantVariable(key)


def original_tuple(t: Tracer, variable: Any) -> Any:
    """The tuple Variable that was put in a dict or set, given the new one made when it is read back.

    Any other tuple is returned as it is.
    """
    return t.heap.tuples_as_keys.get(id(variable.host_key), (None, variable))[1]


def locate(key: Any) -> Any:
    """The real key that a host key stands for in an outside container, and its Source or value for a guard.

    Gives MADE_INSIDE for an object that the call made, which cannot be there, and NEEDS_ALL_KEYS for a key
    that must be compared with all of the container's.
    """
    kind = type(key)
    if kind is tuple or kind is frozenset:
        parts = [locate(part) for part in key]
        if any(part is NEEDS_ALL_KEYS or part is MADE_INSIDE for part in parts):
            return NEEDS_ALL_KEYS
        real = kind(part[0] for part in parts)
        if all(part[0] is part[1] for part in parts):
            return real, real
        return real, called(_pack, kind, *[part[1] for part in parts])
    if kind is not Key:
        return key, key
    variable = key.variable
    if isinstance(variable, IdVariable):
        source = variable.target.source
        return MADE_INSIDE if source is None else (variable.unread[0], called(id, source))
    if not key.by_identity:
        return NEEDS_ALL_KEYS
    if variable.source is None:
        return MADE_INSIDE
    return variable.real, variable.real if variable.source.form is PINNED else variable.source


def _pack(kind: Any, *parts: object) -> Any:
    return kind(parts)
