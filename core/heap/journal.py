"""The journal: a record of mutations to Variables, so that those since a checkpoint can be listed or undone.

Whoever is about to change a Variable calls `will_mutate`. Under a checkpoint, that saves a snapshot of the
object, once. Objects made since the checkpoint need no saving, since nothing older can reach them after a
rollback.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import attrs

from ...variables import ObjectVariable, Variable
from ...variables.choices import Condition
from ...variables.snapshots import Snapshot
from ...variables.values import tick
from ..errors import SideEffect
from ..ir.graph import Node
from ..locations import Location
from . import snapshots

if TYPE_CHECKING:
    from ..tracer import Tracer


@attrs.frozen
class Event:
    """A call that is put off until the graph has run, such as a print."""

    function: Callable[..., Any]
    args: tuple[Variable, ...]
    text: str
    early: bool = False  # It must see outside state as it was before the call.
    when: tuple[Condition, ...] = ()  # Outermost first.
    is_notice: bool = False  # A warning or log line. Export emits it once, and leaves it out of the graph.


@attrs.frozen
class Rebinding:
    """Records that an item of an outside dict or list was set to new tensors, which may free the old ones."""

    container: ObjectVariable
    key: str | int
    before: Variable
    after: Variable
    nodes: Node | tuple[Node, ...]
    serial: int  # That of the first node after the write.


@attrs.frozen
class Diff:
    """The changes since a checkpoint: the present snapshots of the mutated objects, and the new events."""

    snapshots: dict[ObjectVariable, Snapshot]
    events: list[Event]


@attrs.define(eq=False)
class Checkpoint:
    floor: int
    event_count: int
    rebinding_count: int
    saved: dict[ObjectVariable, tuple[Snapshot, Location | None]] = attrs.Factory(dict)


@attrs.frozen
class Seal:
    """Marks a region being traced, such as the body of `cond`, in which side effects are refused.

    `what` names the region in errors. Objects whose creation time, `born`, is before `floor` may not change.
    """

    what: str
    floor: int


@attrs.define(eq=False)
class Journal:
    floor: int = 1  # Objects born before this are older than the last checkpoint. Outside ones always are.
    checkpoints: list[Checkpoint] = attrs.Factory(list)
    events: list[Event] = attrs.Factory(list)
    rebindings: list[Rebinding] = attrs.Factory(list)
    seal: Seal | None = None
    rolled_back: bool = False

    def checkpoint(self) -> Checkpoint:
        """Start recording mutations so that they can be undone.

        Checkpoints nest. Each is ended by one `commit` or `rollback`, the latest first.
        """
        self.floor = tick()
        self.checkpoints.append(Checkpoint(self.floor, len(self.events), len(self.rebindings)))
        return self.checkpoints[-1]

    def _close(self) -> Checkpoint:
        closed = self.checkpoints.pop()
        self.floor = self.checkpoints[-1].floor if self.checkpoints else 1
        return closed

    def save(self, t: Tracer, obj: ObjectVariable) -> None:
        if self.checkpoints and obj not in (saved := self.checkpoints[-1].saved):
            saved[obj] = snapshots.take(obj), t.location()

    def diff(self) -> Diff:
        latest = self.checkpoints[-1]
        return Diff({obj: snapshots.take(obj) for obj in latest.saved}, self.events[latest.event_count :])

    def commit(self) -> None:
        """End the latest checkpoint and keep its changes. An enclosing checkpoint can still undo them."""
        closed = self._close()
        for obj, saved in closed.saved.items() if self.checkpoints else ():
            if obj.born < self.floor:
                self.checkpoints[-1].saved.setdefault(obj, saved)

    def rollback(self, t: Tracer) -> None:
        closed, self.rolled_back = self._close(), True
        del self.events[closed.event_count :], self.rebindings[closed.rebinding_count :]
        for obj, (snapshot, _) in closed.saved.items():
            snapshots.restore(t, obj, snapshot)


def will_mutate(t: Tracer, variable: ObjectVariable) -> None:
    """Call this before each change to a Variable, so that a branch on data can undo the change."""
    journal = t.journal
    if variable.born < journal.floor:
        if variable.source is not None:
            t.heap.mutated[id(variable)] = variable
        journal.save(t, variable)


def rewrite(t: Tracer, variable: ObjectVariable, snapshot: Snapshot) -> None:
    """Set the contents of `variable` to `snapshot`, and record that in the journal like any other write."""
    will_mutate(t, variable)
    t.journal.rolled_back = True
    snapshots.restore(t, variable, snapshot)


@contextlib.contextmanager
def no_side_effects(t: Tracer, what: str, but: tuple[type, ...] = ()) -> Iterator[None]:
    """Refuse if, on leaving, any object made before entering has changed. `what` names the region."""
    journal = t.journal
    checkpoint = journal.checkpoint()
    outer, journal.seal = journal.seal, Seal(what, checkpoint.floor)
    try:
        yield
    finally:
        journal.seal = outer
        journal.commit()
    for variable, (before, location) in checkpoint.saved.items():
        if not issubclass(type(variable), but) and snapshots.has_changed(variable, before):
            error = SideEffect(f"{what} changes {label_of(variable)}, which was made outside it.")
            error.location = location
            raise error


def label_of(variable: ObjectVariable) -> str:
    return (
        f"`{variable.source}`"
        if variable.source
        else f"a {object.__getattribute__(variable, 'cls').__name__}"
    )
