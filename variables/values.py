"""Variables for immutable values."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import attrs

from .sources import Source


@attrs.define(eq=False, weakref_slot=False, repr=False)
class Variable:
    """A value of the traced program. It has a Source exactly when it was read from outside."""

    cls: type
    source: Source | None = attrs.field(default=None, init=False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.cls.__name__})"


@attrs.define(eq=False, weakref_slot=False, repr=False, init=False)
class ConstantVariable(Variable):
    """A value that is known now and can never change: a number, a string, a dtype, a C function."""

    value: Any
    unread: tuple[Any, Callable[[Variable, Any], None]]

    def __init__(self, value: Any) -> None:
        self.cls = type(value)
        self.source = None
        self.value = value


class UnreadConstant(ConstantVariable):
    """An outside constant whose value nothing has looked at, so that only its type is guarded."""

    __slots__ = ()

    def __init__(self, value: Any, source: Source, guard: Callable[[Variable, Any], None]) -> None:
        self.cls = type(value)
        self.source = source
        self.unread = value, guard

    @property
    def value(self) -> Any:
        value, guard = self.unread
        guard(self, value)
        self.__class__ = ConstantVariable  # type: ignore[assignment]
        self.value = value  # type: ignore[misc]
        del self.unread
        return value


class IdVariable(ConstantVariable):
    """`id(target)`. Comparing ids or using one as a key does not need the number itself."""

    __slots__ = ("target",)

    def __init__(self, target: Variable, address: int, guard: Callable[[Variable, Any], None]) -> None:
        self.cls = int
        self.source = None
        self.target = target
        self.unread = address, guard

    @property
    def value(self) -> Any:
        address, guard = self.unread
        guard(self.target, address)
        return address


@attrs.define(eq=False, weakref_slot=False, repr=False)
class SymNumberVariable(Variable):
    """An int, float or bool that differs between calls.

    With a `hint` it is known when a call starts, so a guard can test it. Without, the graph computes it.
    """

    hint: Any = None
    symbolic: Any = None  # A SymInt or SymBool. Floats have none: algebra on them is not exact.
    recipe: tuple[Callable[..., Any], tuple[Variable, ...]] | None = None
    node: Any = None


@attrs.define(eq=False, weakref_slot=False, repr=False)
class RuntimeTextVariable(Variable):
    """A string that the graph computes, such as a formatted tensor. It can be joined, printed or returned."""

    node: Any


@attrs.define(eq=False, weakref_slot=False, repr=False)
class SliceVariable(Variable):
    parts: tuple[Variable, Variable, Variable]


NONE = ConstantVariable(None)
TRUE = ConstantVariable(True)
FALSE = ConstantVariable(False)
NOT_IMPLEMENTED = ConstantVariable(NotImplemented)

# What a container may hold in place of a Variable.
ABSENT = Variable(object)
UNREAD = Variable(object)

# The types that are always constants, by how a guard compares them.
BY_VALUE = frozenset({int, float, str, bytes, complex, range})
BY_IDENTITY = frozenset(
    {
        *(type(None), bool, type(...), type(NotImplemented), types.CodeType, types.BuiltinFunctionType),
        *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
        *(types.GetSetDescriptorType, types.MemberDescriptorType),
    }
)
