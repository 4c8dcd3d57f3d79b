"""Variables for iterators and generators."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable, Iterator, Sized
from typing import TYPE_CHECKING, Any, NoReturn

import attrs

from .objects import ObjectVariable, raw_field
from .snapshots import Snapshot
from .values import Variable

if TYPE_CHECKING:
    from ..core.bytecode.frames import Frame


@attrs.frozen
class Position:
    """How far an iterator has advanced, as its snapshot stores that."""

    steps: int
    # Over a list: the next index, or nothing once it has ended.
    index: tuple[int, ...] | None = None
    # Over what cannot change: a copy that is never advanced.
    host: Iterator[Any] | None = attrs.field(default=None, eq=False)


@attrs.frozen
class Parked:
    """A placeholder for a list iterator's `host` after a rollback. It keeps the index for the next step."""

    index: tuple[int, ...]

    def __iter__(self) -> Parked:
        return self

    def __next__(self) -> NoReturn:
        raise StopIteration


@attrs.define(eq=False, weakref_slot=False, repr=False)
class IteratorVariable(ObjectVariable):
    """A built-in iterator. `host` is a real iterator over the contents of a container's Variable."""

    host: Iterator[Any]
    convert: Callable[[Any], Variable] | None = None
    steps: int = 0
    walks: ObjectVariable | None = None  # The container, if it can change.
    storage: Sized | None = None  # What `host` runs over. A rollback gives the container another.
    first_contents: tuple[Any, ...] = ()  # Of a dict, set or deque, which may not change meanwhile.
    backward: bool = False

    links = "walks", "storage"

    def position(self) -> Position:
        host = self.host
        if self.walks is None:
            return Position(self.steps, host=copy.copy(host))
        if not issubclass(raw_field(self.walks, "cls"), list):
            return Position(self.steps)
        return Position(self.steps, host.index if isinstance(host, Parked) else tuple(host.__reduce__()[2:]))  # type: ignore[arg-type]

    def snapshot(self) -> Snapshot:
        return self.snapshot_with(self.position())

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to the snapshot's position.

        A rollback gives the container new storage too, so the next step attaches the iterator to that.
        """
        super().restore(snapshot)
        position = snapshot.form[1]
        self.steps, self.storage = position.steps, None
        if position.index is not None or position.host is not None:
            self.host = copy.copy(position.host) if position.index is None else Parked(position.index)


@attrs.define(eq=False, weakref_slot=False, repr=False)
class GeneratorVariable(ObjectVariable):
    """A generator or coroutine: a suspended frame, or none once it has finished."""

    frame: Frame | None
    handled: Variable
    code: types.CodeType
    started: bool = False
    running: bool = False
    steps: int = 0

    def snapshot(self) -> Snapshot:
        frame = self.frame
        if frame is None or self.running:
            return self.snapshot_with(frame, self.started, self.running, items=[self.handled])
        values = self.handled, *frame.locals, *frame.stack
        return self.snapshot_with(frame, self.started, False, frame.inst, frame.delegation, items=values)

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        _, frame, self.started, self.running, *place = snapshot.form
        self.frame, (self.handled, *values) = frame, snapshot.items
        if place:
            frame.inst, frame.delegation = place
            frame.locals[:], frame.stack[:] = values[: len(frame.locals)], values[len(frame.locals) :]
