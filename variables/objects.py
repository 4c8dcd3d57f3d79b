"""Variables for objects with an identity."""

from __future__ import annotations

import builtins
import types
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any

import attrs

from .values import UNREAD, Variable, tick

if TYPE_CHECKING:
    from ..core.bytecode.decoder import Code
    from ..core.bytecode.frames import Frame
    from ..core.heap.images import Image
    from ..core.ir.graph import Node
    from ..core.ir.metadata import Storage, TensorMeta
    from ..core.locations import Location
    from ..core.tables import Model
    from .choices import Cases
    from .containers import ConstDictVariable


@attrs.define(eq=False, weakref_slot=False, repr=False)
class ObjectVariable(Variable):
    """Any instance: its `__dict__`, and its C-level fields by descriptor. Both are read on first use."""

    real: Any = attrs.field(default=None, init=False)  # The object itself, if one exists while tracing.
    dict: ConstDictVariable | None = attrs.field(default=None, init=False)
    slots: builtins.dict[Any, Variable] | None = attrs.field(default=None, init=False)
    # What an outside object held in each slot that has been written.
    original_slots: builtins.dict[Any, Variable] | None = attrs.field(default=None, init=False)
    # Zero for an outside object. "Must the journal save it?" is one comparison with this.
    born: int = attrs.field(factory=tick, init=False)
    # Set only while the object is divided: its contents in each case, or why they are lost.
    undecided: Cases[Image] | Exception = attrs.field(init=False)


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
    """The structure of a pytree, which `plugins.specs` compares and hashes without interpreting.

    Its state is in its slots, as for any object. An outside one that holds only plain data has them all
    filled when it is read, under one guard.
    """


@attrs.define(eq=False, weakref_slot=False, repr=False)
class ClassVariable(ObjectVariable):
    """A class. For one made in the trace, `real` is an empty stand-in with the same name and layout."""

    mro: list[ClassVariable] | None = None
    bases: list[ClassVariable] | None = None
    lookups: dict[str, Variable | None] = attrs.Factory(dict)
    getter: Callable[..., Variable | None] | None = None
    stand_in: type | None = None  # For an outside class that one made in the trace derives from.


@attrs.define(eq=False, weakref_slot=False, repr=False)
class CellVariable(ObjectVariable):
    content: Variable | None = None
    original: Variable | None = UNREAD


@attrs.define(eq=False, weakref_slot=False, repr=False)
class UserFunctionVariable(ObjectVariable):
    """A Python function. For an outside one these fields are filled by its first call."""

    code: Code | None = None
    globals: ConstDictVariable = attrs.field(default=None)
    builtins: ConstDictVariable = attrs.field(default=None)
    closure: Sequence[CellVariable] = ()
    model: Model | Variable | None = UNREAD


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
    walks: ObjectVariable | None = None  # The container, if it can change.
    storage: Sized | None = None  # What `host` runs over. A rollback gives the container another.
    first_contents: tuple[Any, ...] = ()  # Of a dict, set or deque, which may not change meanwhile.
    backward: bool = False


@attrs.define(eq=False, weakref_slot=False, repr=False)
class GeneratorVariable(ObjectVariable):
    """A generator or coroutine: a suspended frame, or none once it has finished."""

    frame: Frame | None
    handled: Variable
    code: types.CodeType
    started: bool = False
    running: bool = False
    steps: int = 0


@attrs.define(eq=False, weakref_slot=False, repr=False)
class TensorVariable(ObjectVariable):
    """A tensor. An outside one has no node or metadata until it is used."""

    node: Node = attrs.field(default=None)
    meta: TensorMeta = attrs.field(default=None)
    storage: Storage = attrs.field(default=None)
    base: TensorVariable | None = None
    ambiguous: bool = False  # At run time it may or may not be the same object as another.
    twins: tuple[TensorVariable, ...] = ()  # Those that it may be, and those that may be it.
    cases: Cases[Variable] | None = None  # For an ambiguous one that a branch chose.
    same_as: TensorVariable | None = None  # For an ambiguous one that is this tensor, with a node of its own.


@attrs.define(eq=False, weakref_slot=False, repr=False)
class FrameVariable(ObjectVariable):
    frame: Frame


@attrs.define(eq=False, weakref_slot=False, repr=False)
class TracebackVariable(ObjectVariable):
    location: Location | None


@attrs.define(eq=False, weakref_slot=False, repr=False)
class UnknownVariable(ObjectVariable):
    """An object of which only that it exists is known, such as a `grad_fn`.

    Its `cls` is a placeholder, whose `__class__` also answers for `type`.
    """

    refusal: Exception
