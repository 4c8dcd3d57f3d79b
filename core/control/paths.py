"""The tracer's part for control flow on data, and the door through which the interpreter reaches it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import attrs

from ...variables import ObjectVariable, SymNumberVariable, TensorVariable, Variable
from ...variables.containers import Run
from ..bytecode.decoder import Instruction
from ..errors import GraphFailed
from ..heap import reads
from ..ir import modes
from ..protocol import exceptions
from ..tensors import lists
from . import branches, cases
from .states import Region

if TYPE_CHECKING:
    from ..bytecode.frames import Frame
    from ..tracer import Tracer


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
    injected: Variable | None = None  # The failure being replayed, once it has been reached.

    @property
    def failed_at(self) -> float:
        """The serial of the node whose failure is being replayed."""
        failure = self.t.options.failure
        return failure[0] if failure else math.inf

    def expect_cases(self) -> None:
        self.by_cases[:] = [True]

    def fork(self, f: Frame, test: SymNumberVariable, value: Variable) -> Instruction:
        return branches.jump(self.t, f, test, value)

    def step(self, f: Frame, inst: Instruction) -> Instruction:
        return cases.step(self.t, f, inst)

    def append(self, run: Run, item: Variable) -> None:
        run.samples.append(item)
        lists.append(self.t, run, item)

    def failure_watch(self) -> Callable[[], bool]:
        """A function that says whether the failure being replayed has been reached since now."""
        before = self.injected
        return lambda: self.injected is not before

    def replay_failure(self, serial: int, target: object) -> None:
        """Called for each node while a call is traced again to find out what becomes of an error."""
        assert self.t.options.failure is not None
        failed, error = self.t.options.failure
        if serial == failed:
            self.injected = exception = reads.read_fixed(self.t, error)
            raise exceptions.throw(self.t, cast(ObjectVariable, exception))
        if serial > failed and target not in modes.SWITCHES and isinstance(self.injected, ObjectVariable):
            raise GraphFailed("The program handles the error and goes on computing.")
