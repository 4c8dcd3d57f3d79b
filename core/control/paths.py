"""`Paths`: the tracer's state for control flow on data, and the interpreter's entry to `control/`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import attrs

from ...variables import ObjectVariable, SymNumberVariable, TensorVariable, Variable
from ...variables.containers import Run
from .. import costs
from ..bytecode.decoder import Instruction
from ..errors import GraphFailed, LimitExceeded
from ..heap import reads
from ..ir import assertions
from ..ir.graph import Graph
from ..ir.metadata import TensorMeta
from ..locations import Location
from ..protocol import exceptions
from ..tensors import runtime_lists
from . import branches, cases
from .path_states import Region

if TYPE_CHECKING:
    from ..bytecode.frames import Frame
    from ..tracer import Tracer


@attrs.define(eq=False)
class _Rounds:
    """Statistics of one unrolled loop, from which `compile` decides whether to stop unrolling it.

    A round counts as `alike` if it uses only graph inputs that earlier rounds have used.
    """

    end: int  # The number of nodes in the root graph after the latest round.
    idle_since: int  # In instructions: the end of the latest round that computed a tensor.
    inputs: set[object] = attrs.Factory(set)
    first_node: int | None = None  # Of the latest alike rounds.
    alike: int = 0


@attrs.define(eq=False)
class Paths:
    t: Tracer
    # Not empty once a value may ask for its case. It is a list so that running frames see it change.
    by_cases: list[bool] = attrs.Factory(list)
    facts: dict[SymNumberVariable, bool] = attrs.Factory(dict)  # What holds on the path being traced.
    comparisons: dict[tuple[Any, ...], SymNumberVariable] = attrs.Factory(dict)  # The latest test of each.
    steps: list[int] = attrs.Factory(list)  # When each instruction that can be undone began.
    resolved: list[Variable] = attrs.Factory(list)  # What has been replaced by its case.
    regions: dict[Frame, Region] = attrs.Factory(dict)  # For a frame that is within a branch.
    forks: int = 0
    forked: set[Instruction] = attrs.Factory(set)
    endless: set[Variable] = attrs.Factory(set)  # Iterators whose length only the graph knows.
    # Numbers read from a tensor before the instruction that needs their case. The int counts the writes.
    read_ahead: dict[tuple[TensorVariable, Instruction | None, int], SymNumberVariable] = attrs.Factory(dict)
    round_began: int = 0
    rounds: dict[tuple[Frame, Instruction], _Rounds] = attrs.Factory(dict)
    failures_met: int = 0  # How many of the failures being replayed have been reached.

    def expect_cases(self) -> None:
        self.by_cases[:] = [True]

    def fork(self, f: Frame, test: SymNumberVariable, value: Variable) -> Instruction:
        return branches.jump(self.t, f, test, value)

    def step(self, f: Frame, inst: Instruction) -> Instruction:
        return (self.t.options.stepper or cases.step)(self.t, f, inst)

    def note_round(self, f: Frame, back: Instruction) -> None:
        """Count a round of a loop, and refuse if the loop is better not unrolled any further."""
        recording, nodes, now = self.t.recording, self.t.recording.root.nodes, self.t.thread.instructions
        rounds = self.rounds.get((f, back)) or self.rounds.setdefault((f, back), _Rounds(len(nodes), now))
        known, added = len(rounds.inputs), nodes[rounds.end :]
        rounds.inputs.update(x for node in added for x in node.inputs if x.target is None)
        rounds.end, rounds.alike = len(nodes), rounds.alike + 1
        if rounds.first_node is None or len(rounds.inputs) > known or recording.in_subgraph:
            rounds.first_node, rounds.alike = recording.node_count, 0
        if recording.in_subgraph or any(node.writes or type(node.value) is TensorMeta for node in added):
            rounds.idle_since = now
        repeated = recording.node_count - rounds.first_node
        if reason := costs.why_to_end_a_loop(rounds.alike, repeated, now - rounds.idle_since):
            f.inst = back
            raise LimitExceeded(reason)

    def append(self, run: Run, item: Variable) -> None:
        run.samples.append(item)
        runtime_lists.append(self.t, run, item)

    def failure_watch(self) -> Callable[[], bool]:
        """A function that tells whether tracing has since reached a node that failed in the running graph."""
        before = self.failures_met
        return lambda: self.failures_met != before

    def failure_at(self, serial: int, target: object) -> Exception | None:
        """The error that the next node raised when the graph ran, or None.

        There is one only when the call is traced again to follow that failure.
        """
        for node, error in self.t.options.failures[self.failures_met :][:1]:
            if node.serial == serial:
                if _identify(node.target, node.location) != _identify(target, self.t.location()):
                    raise GraphFailed("The call takes another way when it is traced again.")
                self.failures_met += 1
                return error
        return None

    def replay_failure(self, serial: int, target: object) -> None:
        if (error := self.failure_at(serial, target)) is not None:
            raise exceptions.throw(self.t, cast(ObjectVariable, reads.read_fixed(self.t, error)))

    def require_no_work_after_failure(self, body: Graph) -> None:
        """Raise `GraphFailed` if `body` mutates, draws random numbers or asserts after the failed node.

        A body that an error has left is not run again, so the work of its handlers would be lost.
        """
        failed = self.t.options.failures[self.failures_met - 1][0].serial
        for node in body.walk():
            if node.serial > failed and (node.writes or node.random or node.run is assertions.check):
                raise GraphFailed("The program handles the error inside a loop, or the body of an op.")


def _identify(target: object, location: Location | None) -> object:
    places = location.outward() if location else ()
    return getattr(target, "__name__", target), [(place.code.co_name, place.offset) for place in places]
