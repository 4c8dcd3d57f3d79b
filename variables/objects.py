"""Variables for objects with an identity."""

from __future__ import annotations

import builtins
import types
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import attrs

from .choices import Cases, Condition
from .snapshots import CannotRestore, Private, Snapshot, unchanged
from .values import UNREAD, Variable, tick

if TYPE_CHECKING:
    from ..core.bytecode.decoder import Code
    from ..core.bytecode.frames import Frame
    from ..core.control.alignment import Aligner
    from ..core.ir.graph import Node
    from ..core.ir.metadata import Storage, TensorMeta
    from ..core.locations import Location
    from ..core.lower.rebuild import Builder
    from ..core.model_tables import Model
    from .dicts import ConstDictVariable

# Reads a field even of an object whose contents depend on a branch, where a plain read asks for the case.
raw_field = object.__getattribute__


@attrs.define(eq=False, weakref_slot=False, repr=False)
class ObjectVariable(Variable):
    """Any instance: its `__dict__`, and its C-level fields by descriptor. Both are read on first use.

    A subclass with more state overrides `snapshot` and `restore`, so that a branch on data can change it, and
    `create`, so that it can leave the trace. Call `will_mutate` before each change.
    """

    real: Any = attrs.field(default=None, init=False)  # The object itself, if one exists while tracing.
    dict: ConstDictVariable | None = attrs.field(default=None, init=False)
    slots: builtins.dict[Any, Variable] | None = attrs.field(default=None, init=False)
    # What an outside object held in each slot that has been written.
    original_slots: builtins.dict[Any, Variable] | None = attrs.field(default=None, init=False)
    # Zero for an outside object. "Must the journal save it?" is one comparison with this.
    born: int = attrs.field(factory=tick, init=False)
    # Set only while the object is divided: its contents in each case, or why they are lost.
    undecided: Cases[Snapshot] | Exception = attrs.field(init=False)

    links: ClassVar[tuple[str, ...]] = ("dict",)

    def known_parts(self) -> list[Any]:
        """What the object holds now, as far as the call has read or written it, except for list items."""
        return list((self.slots or {}).values())

    def snapshot(self) -> Snapshot:
        """All that can change in the object, as plain data."""
        return self.snapshot_with()

    def snapshot_with(self, *form: Any, items: Iterable[Any] = (), **more: Any) -> Snapshot:
        """A snapshot of the class and slots, plus a subclass's Variables (`items`) and data (`form`)."""
        written = self.original_slots or ()
        slots = {
            field: value
            for field, value in (self.slots or {}).items()
            if self.source is None or field in written or isinstance(field, Private)
        }
        return Snapshot((self.cls, *form), slots, items=tuple(items), **more)

    def restore(self, snapshot: Snapshot) -> None:
        """Set the object's contents from `snapshot`: an earlier one of its own, or the join of two."""
        self.cls, read = snapshot.form[0], {}
        if self.source is not None:
            known = {**(self.slots or {}), **(self.original_slots or {})}
            read = {
                field: known[field]
                for field in self.slots or ()
                if known[field] is not UNREAD and not isinstance(field, Private)
            }
            self.original_slots = {field: read.get(field, UNREAD) for field in snapshot.slots}
        self.slots = read | snapshot.slots

    def net(self, snapshot: Snapshot) -> Snapshot:
        """Normalise an outside object's snapshot: fill in what was read since, and drop no-op writes."""
        known = {**(raw_field(self, "slots") or {}), **(raw_field(self, "original_slots") or {})}
        slots = {
            field: value
            for field, value in snapshot.slots.items()
            if isinstance(field, Private) or not unchanged(known.get(field, UNREAD), value)
        }
        return attrs.evolve(snapshot, slots=slots)

    def align(self, aligner: Aligner, first: Snapshot, second: Snapshot) -> tuple[Snapshot, Snapshot]:
        """Give the snapshots of a branch's two sides the same slots and keys where possible, for a join."""
        return aligner.with_same_slots(self, first, second)

    def blank(self) -> ObjectVariable | None:
        """An empty Variable of this kind, to hold the join of two objects that a branch's sides have made.

        None if such objects cannot be merged into one.
        """
        return ObjectVariable(self.cls) if type(self) is ObjectVariable else None

    def express(self, builder: Builder) -> str:
        return builder.build(self)

    def create(self, builder: Builder) -> str:
        """An expression that makes the real object. Its slots and `__dict__` are set afterwards."""
        return builder.allocate(self)

    def fill(self, builder: Builder, name: str, when: tuple[Condition, ...]) -> None:
        """Emit the statements that put items into the rebuilt object `name`. Items may refer back to it."""

    def finish(self, builder: Builder, name: str) -> None:
        """Emit the last statements that rebuild the object `name`, such as those that fill its `__dict__`.

        This is done once for all the cases of a divided object.
        """
        builder.fill_namespace(name, self)


@attrs.define(eq=False, weakref_slot=False, repr=False)
class BoxedVariable(ObjectVariable):
    """An object around another value: the int in an IntEnum member, or the state of a polyfilled class."""

    payload: Variable

    links = ("payload",)

    def create(self, builder: Builder) -> str:
        if type(self) is BoxedVariable and isinstance(self.payload, TensorVariable):
            return f"{builder.ref(self.payload)}.numpy()"  # Any other box around one has a recipe.
        return builder.allocate_around(self)


@attrs.define(eq=False, weakref_slot=False, repr=False)
class NativeVariable(ObjectVariable):
    """A self-contained C object that the trace made and owns, such as a bytearray. Its methods really run."""

    value: Any

    def _state(self) -> Any:
        value = self.value
        return (
            (value.closed or (value.getvalue(), value.tell())) if hasattr(value, "getvalue") else bytes(value)
        )

    def snapshot(self) -> Snapshot:
        return self.snapshot_with(self._state())

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        if self._state() != snapshot.form[1]:
            raise CannotRestore

    def create(self, builder: Builder) -> str:
        return builder.copy_of(self.value)


@attrs.define(eq=False, weakref_slot=False, repr=False)
class ClassVariable(ObjectVariable):
    """A class. For one made in the trace, `real` is an empty stand-in with the same name and layout."""

    mro: list[ClassVariable] | None = None
    bases: list[ClassVariable] | None = None
    lookups: dict[str, Variable | None] = attrs.Factory(dict)
    getter: Callable[..., Variable | None] | None = None
    stand_in: type | None = None  # For an outside class that one made in the trace derives from.

    links = ("bases",)

    def create(self, builder: Builder) -> str:
        builder.require_plain_class(self)
        own = vars(self.real)
        layout = {name: own[name] for name in ("__slots__", "__module__") if name in own}
        layout["__qualname__"] = self.real.__qualname__
        name, bases = builder.literal(self.real.__name__), f"({builder.refs(self.bases)})"
        return builder.call(type.__new__, builder.class_of(self), name, bases, builder.literal(layout))

    def finish(self, builder: Builder, name: str) -> None:
        for key, value in builder.pairs(raw_field(self, "dict")):
            if key not in vars(self.real) or value.cls not in _LAYOUT_FIELDS:
                builder.do((), builder.call(type.__setattr__, name, builder.key(key), builder.ref(value)))


_LAYOUT_FIELDS = types.GetSetDescriptorType, types.MemberDescriptorType  # `type.__new__` has made them.


@attrs.define(eq=False, weakref_slot=False, repr=False)
class CellVariable(ObjectVariable):
    content: Variable | None = None
    original: Variable | None = UNREAD

    def snapshot(self) -> Snapshot:
        return self.snapshot_with(items=[self.content])

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self.content = self.original if snapshot.items[0] is UNREAD else snapshot.items[0]

    def net(self, snapshot: Snapshot) -> Snapshot:
        items = (raw_field(self, "original"),) if snapshot.items[0] is UNREAD else snapshot.items
        return attrs.evolve(ObjectVariable.net(self, snapshot), items=items)

    def align(self, aligner: Aligner, first: Snapshot, second: Snapshot) -> tuple[Snapshot, Snapshot]:
        if aligner.is_outside(self) and (first.items[0] is UNREAD) is not (second.items[0] is UNREAD):
            content, self.content = self.content, self.original
            aligner.read_cell(self)
            self.content = self.content if content is UNREAD else content
        return aligner.with_same_slots(self, first, second)

    def fill(self, builder: Builder, name: str, when: tuple[Condition, ...]) -> None:
        if self.content is not None:
            builder.do(when, f"{name}.cell_contents = {builder.ref(self.content)}")


@attrs.define(eq=False, weakref_slot=False, repr=False)
class UserFunctionVariable(ObjectVariable):
    """A Python function. For an outside one these fields are filled by its first call."""

    code: Code | None = None
    globals: ConstDictVariable = attrs.field(default=None)
    builtins: ConstDictVariable = attrs.field(default=None)
    closure: Sequence[CellVariable] = ()
    model: Model | Variable | None = UNREAD

    links = "closure", "globals"

    def create(self, builder: Builder) -> str:
        code, closure = builder.code_of(self), f"({builder.refs(self.closure)}) or None"
        return builder.call(types.FunctionType, code, builder.ref(self.globals), "None, None", closure)


@attrs.define(eq=False, weakref_slot=False, repr=False)
class MethodVariable(ObjectVariable):
    function: Variable
    receiver: Variable

    links = "function", "receiver"

    def create(self, builder: Builder) -> str:
        function, receiver = builder.ref(self.function), builder.ref(self.receiver)
        if self.cls is types.MethodType:
            return builder.call(self.cls, function, receiver)
        if self.function.cls is types.ClassMethodDescriptorType:
            return f"{function}.__get__(None, {receiver})"
        return f"{function}.__get__({receiver}, type({receiver}))"  # Some crash CPython without the type.


_Class = ClassVariable  # attrs would take an annotation that starts with "ClassVar" for one.


@attrs.define(eq=False, weakref_slot=False, repr=False)
class SuperVariable(ObjectVariable):
    start: _Class
    receiver: Variable
    receiver_class: _Class

    links = ("receiver",)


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

    links = ("cases",)

    def snapshot(self) -> Snapshot:
        return self.snapshot_with(self.meta, self.storage)

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        if snapshot.form[2] is not None:  # Otherwise it had not been used yet.
            _, self.meta, self.storage = snapshot.form

    def align(self, aligner: Aligner, first: Snapshot, second: Snapshot) -> tuple[Snapshot, Snapshot]:
        first, second = aligner.with_same_slots(self, first, second)
        (cls, one, storage), (_, other, _) = first.form, second.form
        if first.form == second.form or (cls, storage) != second.form[::2]:
            return first, second
        if one is not None and other is not None and str(one) != str(other):
            return first, second
        form = cls, one and other and aligner.common_metadata(one, other), storage
        return attrs.evolve(first, form=form), attrs.evolve(second, form=form)

    def express(self, builder: Builder) -> str:
        return builder.build(self, builder.output(self.node))


@attrs.define(eq=False, weakref_slot=False, repr=False)
class FrameVariable(ObjectVariable):
    frame: Frame


@attrs.define(eq=False, weakref_slot=False, repr=False)
class TracebackVariable(ObjectVariable):
    location: Location | None


@attrs.define(eq=False, weakref_slot=False, repr=False)
class UnknownVariable(ObjectVariable):
    """An object of which the trace knows only that it exists, such as a `grad_fn`.

    Its `cls` is a placeholder, whose `__class__` is also what `type` gives. It cannot leave the trace.
    """

    refusal: Exception

    def express(self, builder: Builder) -> str:
        raise self.refusal
