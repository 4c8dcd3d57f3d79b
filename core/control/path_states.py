"""The saved state of one control-flow path through a frame, kept while another path is traced."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs

from ...variables import CellVariable, ObjectVariable, Variable
from ...variables.choices import Condition
from ...variables.snapshots import Snapshot
from ..bytecode import interpreter
from ..bytecode.code_flow import flow_of
from ..bytecode.decoder import Instruction
from ..bytecode.interpreter import LEAVE
from ..errors import DataDependent, LimitExceeded, Unsupported
from ..heap import snapshots
from ..heap.journal import rewrite
from ..ir.graph import Node
from ..ir.modes import Modes
from ..protocol import exceptions

if TYPE_CHECKING:
    from ..bytecode.frames import Frame
    from ..tracer import Tracer


# The pseudo-instruction at which a Region stops when it has ended on several paths, which it then holds.
PARTED = Instruction(-1, "PARTED")


@attrs.frozen(eq=False)
class Path:
    """A frame's state on one control-flow path: its instruction, values, modes and changed objects.

    It applies to the calls in which the condition `when` holds.
    """

    at: Instruction
    values: tuple[Any, ...]  # The locals, the exception being handled, and the stack.
    modes: tuple[Modes, tuple[Node, ...], tuple[Variable, ...]]
    # Of the objects that differ on this path.
    snapshots: dict[ObjectVariable, Snapshot] = attrs.Factory(dict)
    when: Condition | None = None
    passed: tuple[Condition, ...] = ()  # Tests that every call on this path has passed.

    @classmethod
    def here(cls, t: Tracer, f: Frame, at: Instruction) -> Path:
        recording = t.recording
        values = *f.locals, t.thread.handled[-1], *f.stack
        return cls(at, values, (recording.modes, recording.regions, recording.function_modes))

    def enter(self, t: Tracer, f: Frame) -> None:
        count, recording = len(f.locals), t.recording
        f.locals[:], t.thread.handled[-1], f.stack[:] = (
            self.values[:count],
            self.values[count],
            self.values[count + 1 :],
        )
        recording.modes, recording.regions, recording.function_modes = self.modes
        for obj, snapshot in self.snapshots.items():
            rewrite(t, obj, snapshot)

    def snapshot_of(self, obj: ObjectVariable) -> Snapshot:
        return self.snapshots.get(obj) or snapshots.take(obj)


@attrs.define(eq=False)
class Region:
    """The part of a frame that is being traced as one side of a branch, or as one round of a loop."""

    stops: frozenset[Instruction]
    paths: list[Path] = attrs.Factory(list)


def is_live(f: Frame, at: Instruction, index: int) -> bool:
    """Whether `Path.values[index]` may be read from `at` on. A cell always may be, by other frames."""
    if index >= len(f.locals) or type(f.locals[index]) is CellVariable:
        return True
    return at is not LEAVE and bool(flow_of(f.code).live_at(at) >> index & 1)


def name_at(f: Frame, at: Instruction, index: int) -> str:
    if index < len(f.locals):
        return f.code.names[index]
    return "the returned value" if at is LEAVE else "the expression"


def run_to(
    t: Tracer, f: Frame, start: Instruction, stops: frozenset[Instruction], barrier: int | None
) -> list[Path]:
    """Trace frame `f` from `start` until one of `stops` or its return. Gives the Paths that it ends on."""
    thread, regions, inst = t.thread, t.paths.regions, f.inst
    if thread.depth >= thread.most_depth:
        raise LimitExceeded(f"Branches nest deeper than {thread.most_depth:,}.")
    before, outer, region = list(f.locals), regions.get(f), Region(stops | {PARTED})
    thread.depth, regions[f] = thread.depth + 1, region
    try:
        end = interpreter.execute(t, f, start, region.stops, barrier)
    except Unsupported as refusal:
        refusal.location = refusal.location or f.location()
        raise
    except exceptions.Raised:
        inst = f.inst  # Its handler is that of the place it has got to, not that of the branch.
        raise
    finally:
        thread.depth, f.inst = thread.depth - 1, inst
        regions.pop(f) if outer is None else regions.update({f: outer})
    if f.suspended:
        f.suspended = False
        raise Yields("Whether this generator yields depends on the data in a tensor.")
    if end is PARTED:
        return region.paths
    if end is LEAVE:
        del f.stack[:-1]
    for index, value in enumerate(f.locals):
        if value is not before[index] and not is_live(f, end, index):
            f.locals[index] = None
    return [Path.here(t, f, end)]


class Yields(DataDependent):
    """The refusal for a generator that yields inside a branch on data in its own frame."""
