"""Variables for immutable values."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import attrs

from .sources import Source

if TYPE_CHECKING:
    import torch

    from ..core.ir.graph import Node
    from ..core.lower.rebuild import Builder
    from .choices import Cases
    from .objects import TensorVariable

    Symbolic: TypeAlias = torch.SymInt | torch.SymBool | torch.SymFloat


tick = itertools.count(1).__next__


@attrs.define(eq=False, weakref_slot=False, repr=False)
class Variable:
    """A value of the traced program. It has a Source exactly when it was read from outside."""

    cls: type
    source: Source | None = attrs.field(default=None, init=False)

    # The fields that hold other Variables and never change. Those of the base classes are added.
    links: ClassVar[tuple[str, ...]] = ()

    def express(self, builder: Builder) -> str:
        """A Python expression for the real value, once the graph has run."""
        raise NotImplementedError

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

    def express(self, builder: Builder) -> str:
        return builder.constant(self.value)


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
    """The int `id(target)`, guarded only when its value is read. Comparing or keying by ids reads none."""

    __slots__ = ("target",)
    links = ("target",)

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

    def express(self, builder: Builder) -> str:
        return f"id({builder.ref(self.target)})"


@attrs.define(eq=False, weakref_slot=False, repr=False)
class SymNumberVariable(Variable):
    """An int, float or bool that differs between calls.

    With a `hint` it is known when a call starts, so a guard can test it. Without, the graph computes it.
    """

    hint: int | float | None = None
    symbolic: Symbolic | None = None  # Floats have none: algebra on them is not exact.
    recipe: tuple[Callable[..., Any], tuple[Variable, ...]] | None = None
    node: Node | None = None
    cases: Cases[Variable] | None = None  # The two numbers that a branch chose between.
    read_from: TensorVariable | None = None
    guarded: bool = False  # A guard holds it to its hint.
    born: int = attrs.field(factory=tick, init=False)

    links = ("cases",)

    def express(self, builder: Builder) -> str:
        return builder.number(self)

    @property
    def expression(self) -> Any:
        assert self.symbolic is not None
        return self.symbolic.node.expr


@attrs.define(eq=False, weakref_slot=False, repr=False)
class OpaqueVariable(Variable):
    """A Python object that only the running graph has."""

    node: Node
    born: int = attrs.field(factory=tick, init=False)
    # If a model knows the attributes: gives one of the box around this, or None for one that it lacks.
    attribute: Callable[[Any, str], Variable | None] | None = attrs.field(default=None, init=False)

    def express(self, builder: Builder) -> str:
        return builder.output(self.node)


@attrs.define(eq=False, weakref_slot=False, repr=False)
class RuntimeTextVariable(OpaqueVariable):
    """A string that the graph computes, such as a formatted tensor. It can be joined, printed or returned."""

    recipe: tuple[Callable[..., str], tuple[Variable, ...]] | None = None


@attrs.define(eq=False, weakref_slot=False, repr=False)
class SliceVariable(Variable):
    parts: tuple[Variable, Variable, Variable]

    links = ("parts",)

    def express(self, builder: Builder) -> str:
        return f"slice({builder.refs(self.parts)})"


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
