"""Variables for objects with an identity."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import attrs

from .values import UNREAD, Variable

if TYPE_CHECKING:
    from .containers import ConstDictVariable

tick = itertools.count(1).__next__


@attrs.define(eq=False, weakref_slot=False, repr=False)
class ObjectVariable(Variable):
    """Any instance: its `__dict__`, and its C-level fields by descriptor. Both are read on first use."""

    real: Any = attrs.field(default=None, init=False)
    dict: ConstDictVariable | None = attrs.field(default=None, init=False)
    slots: builtins.dict[Any, Variable] | None = attrs.field(default=None, init=False)
    # Zero for an outside object. "May this branch change it?" is one comparison with this.
    born: int = attrs.field(factory=tick, init=False)


@attrs.define(eq=False, weakref_slot=False, repr=False)
class BoxedVariable(ObjectVariable):
    """An object around another value: the int in an IntEnum member, or the state of a polyfilled class."""

    payload: Variable


@attrs.define(eq=False, weakref_slot=False, repr=False)
class NativeVariable(ObjectVariable):
    """A self-contained C object that the trace made and owns, such as a bytearray. Its methods really run."""

    value: Any


@attrs.define(eq=False, weakref_slot=False, repr=False)
class TreeSpecVariable(ObjectVariable):
    """The structure of a pytree."""


@attrs.define(eq=False, weakref_slot=False, repr=False)
class ClassVariable(ObjectVariable):
    """A class. For one made in the trace, `real` is an empty stand-in with the same name and layout."""

    mro: list[ClassVariable] | None = None
    bases: list[ClassVariable] | None = None
    lookups: dict[str, Variable | None] = attrs.Factory(dict)
    getter: Any = None


@attrs.define(eq=False, weakref_slot=False, repr=False)
class CellVariable(ObjectVariable):
    content: Variable | None = None
    original: Variable | None = UNREAD


@attrs.define(eq=False, weakref_slot=False, repr=False)
class UserFunctionVariable(ObjectVariable):
    """A Python function. For an outside one these fields are filled by its first call."""

    code: Any = None
    globals: Any = None
    builtins: Any = None
    closure: list[CellVariable] | None = None
    model: Any = UNREAD


@attrs.define(eq=False, weakref_slot=False, repr=False)
class MethodVariable(ObjectVariable):
    function: Variable
    receiver: Variable


_Class = ClassVariable  # attrs would take an annotation that starts with "ClassVar" for one.


@attrs.define(eq=False, weakref_slot=False, repr=False)
class SuperVariable(ObjectVariable):
    start: _Class
    receiver: Variable
    receiver_class: _Class


@attrs.define(eq=False, weakref_slot=False, repr=False)
class IteratorVariable(ObjectVariable):
    """A built-in iterator: the real one, over the storage of a container's Variable."""

    host: Iterator[Any]
    convert: Callable[[Any], Variable] | None = None
    steps: int = 0
    private: bool = False  # Only a `for` loop holds it.


@attrs.define(eq=False, weakref_slot=False, repr=False)
class GeneratorVariable(ObjectVariable):
    """A generator or coroutine: a suspended frame, or none once it has finished."""

    frame: Any
    handled: Variable
    started: bool = False
    running: bool = False
    steps: int = 0


@attrs.define(eq=False, weakref_slot=False, repr=False)
class TensorVariable(ObjectVariable):
    """A tensor. An outside one has no node or metadata until it is used."""

    node: Any = None
    meta: Any = None
    storage: Any = None
    base: TensorVariable | None = None
    ambiguous: bool = False  # At run time it may or may not be the same object as another.
