"""When a capture is compiled: it runs eagerly until it is hot, and then uses the pieces that are ready."""

from __future__ import annotations

import collections
import math
import time
import weakref
from typing import Any

import attrs
import torch

from ...variables import Source
from .. import _torch
from ..ir.graph import Graph, Node
from ..ir.metadata import TensorMeta
from ..process import isolation
from ..runtime.executor import Executable
from ..runtime.runner import Runner
from ..sizes.policy import is_buffer
from .building import Environment
from .piece_calls import PieceCall
from .piece_graph import Cut
from .target import Target
from .units import Unit, all_units
from .worker import worker

# A capture for an optimizer's first step, or for a size that is about to become symbolic, stays below these.
_CALLS_TO_BE_HOT, _SECONDS_TO_BE_HOT = 3, 0.2
_MOST_SCHEDULES = 4
_ALIGNMENT = 16  # In bytes.
_SECONDS_TO_CROSS = 2e-5, 1e-4  # From one piece to the next: without a backward, and with one.
_LEAST_SHARE_OF_CROSSING = 0.03
_MOST_NODES_WHOLE = 4000
_MOST_CALLS_BETWEEN_LOOKS = 256

_schedules: weakref.WeakSet[Schedule] = weakref.WeakSet()


def wait(timeout: float | None) -> bool:
    with isolation.lock:
        for schedule in sorted(_schedules, key=lambda schedule: -schedule.seconds):
            schedule.begin()
        for unit in list(all_units):
            unit.begin()
            for contest in list(unit.contests.values()):
                contest.begin()
    return worker.wait(timeout)


class Tiers:
    """Runs one capture's graph, eagerly or compiled, with a `Schedule` for each set of global settings.

    Compiled code depends on settings that a trace does not, such as the number of threads.
    """

    def __init__(self, runner: Runner, target: Target, first_values: list[Any], state: set[Source]) -> None:
        """Mark which inputs are static. `state` has the Sources of those that modules and optimizers keep."""
        self.runner, self.target, self.calls = runner, target, 0
        ir = runner.ir
        self.examples = dict(zip(ir.graph.inputs, first_values[len(ir.given) :]))
        for (node, value), source in zip(self.examples.items(), ir.inputs):
            node.is_static = isinstance(value, torch.nn.Parameter) or is_buffer(source)
            is_kept = node.is_static or source in state or _torch.controls.has_marked_address(value)
            # Inductor looks at the alignment of a static input only once, and alike blocks share their code.
            minds_alignment = type(node.value) is TensorMeta and not (target.is_checked and value.is_cpu)
            node.has_static_address = is_kept and not (
                minds_alignment and value.layout is torch.strided and value.data_ptr() % _ALIGNMENT
            )
            node.name = str(source).removeprefix("self.")
        self.schedules: list[Schedule] = []
        self.schedule = self._schedule_for_now()
        self.examples = {}

    def _schedule_for_now(self) -> Schedule:
        found = next((schedule for schedule in self.schedules if schedule.settings.check()), None)
        if found is None:
            waits = self.target.waits or torch.are_deterministic_algorithms_enabled()
            found = Schedule(self.runner.ir.graph, attrs.evolve(self.target, waits=waits))
            self.schedules = [found, *self.schedules[: _MOST_SCHEDULES - 1]]
            if waits:
                found.begin(self.examples)
        return found

    def retire(self) -> None:
        """Note that the capture will not be called again, so that `wait` does not compile it."""
        for schedule in self.schedules:
            _schedules.discard(schedule)

    def run(self, values: list[Any]) -> Any:
        self.calls += 1
        schedule = self.schedule
        # A checkpoint's second run may need another capture, and only eager graphs all save the same tensors.
        schedule.is_checkpointed = _torch.checkpoints_hook() is not None
        if schedule.is_checkpointed:
            return self.runner.run_graph(values)
        if not schedule.settings.check():
            schedule = self.schedule = self._schedule_for_now()
        if schedule.in_force is not None or schedule.tries_to_switch():
            schedule.calls += 1
            if schedule.calls >= schedule.next_look:
                schedule.look()
            return self.runner.run_graph(values, schedule.whole_in_force or schedule.in_force)
        began = time.perf_counter()
        outputs = self.runner.run_graph(values)
        schedule.note_call(time.perf_counter() - began)
        return outputs


class Schedule:
    """Counts a graph's calls under one set of global settings, and decides when and how it is compiled.

    At first, repeated blocks share their code. If they are small and stay hot, the graph is compiled whole.
    """

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.settings, self.environment = _torch.GlobalStateGuard(), Environment.now()
        self.calls, self.seconds = 0, 0.0
        self.cut: Cut | None = None
        self.in_force: Executable | None = None
        self.whole_in_force: Executable | None = None
        self.next_look: float = math.inf if target.waits or not target.shares_blocks else 0
        self._whole: Cut | None = None
        self.is_checkpointed = False  # Its latest call was made inside an activation checkpoint.
        _schedules.add(self)

    @property
    def calls_of(self) -> dict[Unit, list[PieceCall]]:
        cut = self._whole if self.whole_in_force else self.cut
        return cut.calls_of if cut else {}

    def note_call(self, seconds: float) -> None:
        self.seconds += seconds * bool(self.calls)  # The first is slow for reasons of its own.
        self.calls += 1
        if self.cut is None and self.calls >= _CALLS_TO_BE_HOT and self.seconds >= _SECONDS_TO_BE_HOT:
            self.begin()

    def tries_to_switch(self) -> bool:
        if self.cut is not None:
            worker.look()
            if self.cut.has_code:
                self.in_force = self.cut.executable
        return self.in_force is not None

    def explanation(self) -> str:
        """Why the capture is in the tier that it is in."""
        if self.is_checkpointed:
            return "eager while it is called inside a checkpoint; compile the code that calls `checkpoint`"
        if self.cut is None:
            return "it is not hot yet"
        counts = collections.Counter[str]()
        for unit, calls in self.calls_of.items():
            state = unit.state(is_called=self.in_force is not None)
            counts.update("eager while a weight has a hook" if call.is_hooked else state for call in calls)
        if len(counts) > 1:
            return ", ".join(
                f"{count} of {counts.total()} pieces: {state}" for state, count in counts.items()
            )
        return next(iter(counts), "no compiler can take any of it")

    def gain(self) -> float | None:
        """The measured speedup over eager, summed over the pieces whose code is in force. None if untimed."""
        timed = [pair for unit, calls in self.calls_of.items() for _ in calls if (pair := unit.seconds)]
        return sum(pair[0] for pair in timed) / sum(pair[1] for pair in timed) if timed else None

    def begin(self, examples: dict[Node, Any] | None = None) -> None:
        with isolation.lock:
            if self.cut is None:
                self.cut = Cut(self.graph, self.target, self.environment, examples or {})
                self.in_force = self.cut.executable if self.target.waits and self.calls_of else None
            elif self.in_force is not None and self.next_look < math.inf:
                self._begin_whole()
                self.next_look = 0

    def look(self) -> None:
        """Start compiling the graph whole if that pays, and switch to that code once it is ready.

        It is called now and then while compiled pieces are in force.
        """
        self.next_look = self.calls + 1 + min(self.calls // 16, _MOST_CALLS_BETWEEN_LOOKS)
        if self._whole is None:
            if not worker.pending and isolation.lock.acquire(blocking=False):
                try:
                    self._begin_whole()
                finally:
                    isolation.lock.release()
            return
        worker.look()
        if any(unit.has_failed for unit in self._whole.calls_of):
            self.whole_in_force, self._whole, self.next_look = None, None, math.inf
        elif not any(unit.is_building for unit in self._whole.calls_of):
            self.whole_in_force = self._whole.executable

    def _begin_whole(self) -> None:
        """Compile the graph whole, if that pays, with the backend that won for the commonest block."""
        block = max(self.calls_of, key=lambda unit: len(self.calls_of[unit]), default=None)
        if self._whole is not None or block is None or len(self.calls_of[block]) < 2 or not block.seconds:
            return
        needs_grad = block.core.needs_grad
        is_worth_it = (
            not _torch.forbids_recompiling()
            and block.seconds[1] * _LEAST_SHARE_OF_CROSSING < _SECONDS_TO_CROSS[needs_grad]
            and len(self.graph.nodes) <= _MOST_NODES_WHOLE
            # Its gradients would no longer arrive layer by layer.
            and not (needs_grad and torch.distributed.is_available() and torch.distributed.is_initialized())
        )
        contest = max(block.contests.values(), key=lambda contest: contest.calls, default=None)
        if is_worth_it and contest and contest.is_decided and not (contest.winner and contest.winner.store):
            backend = contest.winner.backend if contest.winner else self.target.backend
            target = attrs.evolve(self.target, backend=backend, shares_blocks=False, is_tuned=True)
            self._whole = Cut(self.graph, target, self.environment, {})
