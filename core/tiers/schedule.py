"""The tiers of one capture: it runs eagerly until it is hot, and then through the pieces that are ready."""

from __future__ import annotations

import collections
import functools
import operator
import time
import weakref
from collections.abc import Hashable, MutableMapping, Sequence
from typing import Any

import attrs
import torch

from ...variables import Source
from .. import _torch
from ..errors import TraceError
from ..ir import modes
from ..ir.graph import COND, WHILE_LOOP, Graph, Node, map_nodes
from ..ir.metadata import TensorMeta
from ..process import isolation
from ..runtime.executor import Executable
from ..runtime.runner import Runner
from ..sizes.policy import is_buffer
from . import scalars
from .building import Environment
from .code import Exposed, InvalidData
from .lowering import Lowered, lower
from .partition import Strategy, partition
from .pieces import Piece
from .target import Target
from .units import OpenCheckpoints, Unit, all_units
from .weights import picker
from .worker import worker

# A capture for an optimizer's first step, or for a size that is about to become symbolic, stays below these.
_CALLS_TO_BE_HOT, _SECONDS_TO_BE_HOT = 3, 0.2
_MOST_SCHEDULES = 4
_ALIGNMENT = 16  # In bytes.
_is_torchs_own = torch.UntypedStorage.resizable

_shared: weakref.WeakValueDictionary[Hashable, Unit] = weakref.WeakValueDictionary()
_schedules: weakref.WeakSet[Schedule] = weakref.WeakSet()


def forget_units() -> None:
    _shared.clear()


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
    """Compiled code depends on settings that a trace does not, such as the number of threads."""

    def __init__(self, runner: Runner, target: Target, first_values: list[Any], state: set[Source]) -> None:
        """`state` has the inputs that modules and optimizers keep."""
        self.runner, self.target, self.calls = runner, target, 0
        segment = runner.segment
        self.examples = dict(zip(segment.graph.inputs, first_values[len(segment.given) :]))
        for (node, value), source in zip(self.examples.items(), segment.inputs):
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
            found = Schedule(self.runner.segment.graph, attrs.evolve(self.target, waits=waits))
            self.schedules = [found, *self.schedules[: _MOST_SCHEDULES - 1]]
            if waits:
                found.begin(self.examples)
        return found

    def retire(self) -> None:
        """No call will come, so `wait` need not compile it."""
        for schedule in self.schedules:
            _schedules.discard(schedule)

    def run(self, values: list[Any]) -> Any:
        self.calls += 1
        schedule = self.schedule
        if not schedule.settings.check():
            schedule = self.schedule = self._schedule_for_now()
        if schedule.in_force is not None or schedule.tries_to_switch():
            return self.runner.run_graph(values, schedule.in_force)
        began = time.perf_counter()
        outputs = self.runner.run_graph(values)
        schedule.note_call(time.perf_counter() - began)
        return outputs


class Schedule:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.settings, self.environment = _torch.GlobalStateGuard(), Environment.now()
        self.calls, self.seconds = 0, 0.0
        self.calls_of: dict[Unit, list[PieceCall]] = {}
        self.in_pieces: Executable | None = None
        self.in_force: Executable | None = None
        self._checkpoints = OpenCheckpoints()
        self._own_units: dict[Hashable, Unit] = {}
        _schedules.add(self)

    def note_call(self, seconds: float) -> None:
        self.seconds += seconds * bool(self.calls)  # The first is slow for reasons of its own.
        self.calls += 1
        if self.in_pieces is None and self.calls >= _CALLS_TO_BE_HOT and self.seconds >= _SECONDS_TO_BE_HOT:
            self.begin()

    def tries_to_switch(self) -> bool:
        if self._checkpoints.allow_a_switch() and self.in_pieces is not None:
            worker.look()
            if any(unit.variants or not (unit.is_building or unit.why_eager) for unit in self.calls_of):
                self.in_force = self.in_pieces
        return self.in_force is not None

    def explanation(self) -> str:
        """Why the capture is in the tier that it is in."""
        if self.in_pieces is None:
            return "it is not hot yet"
        counts = collections.Counter[str]()
        for unit, calls in self.calls_of.items():
            counts[unit.state(is_called=self.in_force is not None)] += len(calls)
        if len(counts) > 1:
            return ", ".join(
                f"{count} of {counts.total()} pieces: {state}" for state, count in counts.items()
            )
        return next(iter(counts), "no compiler can take any of it")

    def gain(self) -> float | None:
        """Over the pieces whose code is in force."""
        timed = [pair for unit, calls in self.calls_of.items() for _ in calls if (pair := unit.seconds)]
        return sum(pair[0] for pair in timed) / sum(pair[1] for pair in timed) if timed else None

    def begin(self, examples: dict[Node, Any] | None = None) -> None:
        """Cut the graph, and ask for the code of each piece."""
        with isolation.lock:
            if self.in_pieces is not None:
                return
            target = self.target
            strategy = Strategy(target.is_checked, target.is_checked, target.shares_blocks)
            graph = self._built(strategy, examples or {})
            variants = [variant for unit in self.calls_of if unit.core.learns for variant in unit.variants]
            if not target.is_checked and any(variant.built.is_one_node for variant in variants):
                graph = self._built(attrs.evolve(strategy, follows_gradients=True), examples or {})
            self.in_pieces = Executable(graph)
            self.in_force = self.in_pieces if target.waits and self.calls_of else None

    def _built(self, strategy: Strategy, examples: dict[Node, Any]) -> Graph:
        self.calls_of, _earlier = {}, self.calls_of  # Its units may serve again.
        graph = self._in_pieces(self.graph, strategy)
        for unit, (first, *_) in self.calls_of.items():
            unit.begin([examples.get(node) for node in first.origins])  # type: ignore[arg-type]
        return graph

    def _in_pieces(self, graph: Graph, strategy: Strategy) -> Graph:
        """A graph that does the same, in which each piece is one call. Its nodes keep their serials."""
        cut = partition(graph, strategy)
        made = attrs.evolve(graph, nodes=[])
        known: dict[Node, Any] = {node: node for node in graph.parameters}
        exposure = _Exposure(graph)

        def convert(arg: Any, has_pieces: bool) -> Any:
            if type(arg) is Node:
                return known[arg]
            return self._in_pieces(arg, strategy) if has_pieces else arg

        for part in cut.parts:
            inputs = [known[node] for node in part.inputs]
            if isinstance(part, Node):
                has_pieces = _runs_its_bodies_plainly(part) and part not in cut.whole
                with_pieces = functools.partial(convert, has_pieces=has_pieces)
                args, kwargs = map_nodes((part.args, part.kwargs), with_pieces)
                known[part] = attrs.evolve(part, args=args, kwargs=kwargs, inputs=inputs)
                made.nodes.append(known[part])
                continue
            lowered = lower(part, cut.flow, strategy.is_checked, graph is not self.graph)
            unit = self._unit_for(lowered, part)
            call = PieceCall(part, lowered, unit, exposure.of(lowered, part), graph is not self.graph)
            self.calls_of.setdefault(unit, []).append(call)
            made.nodes.append(whole := Node(graph, call, tuple(inputs), None, inputs))
            for place, node in enumerate(part.outputs):
                known[node] = Node(graph, operator.getitem, (whole, place), None, [whole], serial=node.serial)
                made.nodes.append(known[node])
        made.outputs = map_nodes(graph.outputs, known.__getitem__)
        return made

    def _unit_for(self, lowered: Lowered, piece: Piece) -> Unit:
        units: MutableMapping[Hashable, Unit] = _shared if self.target.shares_blocks else self._own_units
        owner = repr(self.environment) if self.target.shares_blocks else piece.nodes[0]
        key = lowered.core.key, self.target.key, owner
        if (unit := units.get(key)) is None:
            unit = units[key] = Unit(lowered.core, self.target, self.environment)
        return unit


def _runs_its_bodies_plainly(node: Node) -> bool:
    """Some of torch's operators trace theirs. A piece finds out for itself if it is under a transform."""
    is_known = node.target in (COND, WHILE_LOOP, _torch.tag_activation_checkpoint) or callable(node.elsewhere)
    return is_known or not isinstance(node.target, _torch.HigherOrderOperator)


class _Exposure:
    """Which memory something may write between a piece's forward and its backward."""

    def __init__(self, graph: Graph) -> None:
        shown = [*graph.parameters, *[node for node in graph.outputs if type(node) is Node]]
        shown += [part for node in graph.nodes if node.opaque or node.bodies for part in (node, *node.inputs)]
        self.shown = {node.memory for node in shown}
        self.last_writes = {target.memory: node.serial for node in graph.nodes for target in node.writes}

    def of(self, lowered: Lowered, piece: Piece) -> Exposed:
        last, count = piece.nodes[-1].serial, len(lowered.core.graph.inputs)
        memories = {place: node.memory for place, node in enumerate(lowered.origins) if node is not None}
        written = [place for place, memory in memories.items() if self.last_writes.get(memory, -1) > last]
        shown = [place for place, memory in memories.items() if memory in self.shown or place in written]
        return Exposed(frozenset(shown), tuple(place for place in written if place < count))


class PieceCall:
    """One piece of one graph. If its compiled code fails, its original nodes raise the true error."""

    def __init__(self, piece: Piece, lowered: Lowered, unit: Unit, exposed: Exposed, is_nested: bool) -> None:
        nodes = list(piece.nodes)
        self.unit, self.origins = unit, lowered.origins[: len(lowered.core.graph.inputs)]
        self.original = Executable(Graph(inputs=piece.inputs, nodes=nodes, outputs=piece.outputs))
        lowered.call.target = functools.partial(unit.call, exposed)
        self.around = Executable(lowered.around)
        self.grad, self.is_nested = nodes[0].modes.grad, is_nested
        # The forward of an autograd.Function begins by setting the mode.
        self.minds_grad = nodes[0].target is not modes.set_grad or unit.core.uses_autograd
        memories = {target.memory for node in nodes for target in node.writes}
        self.tensors = [place for place, node in enumerate(piece.inputs) if type(node.value) is TensorMeta]
        self.written = dict.fromkeys(
            place for place in self.tensors if piece.inputs[place].memory in memories
        )
        self._picks = picker([*self.written]), picker([x for x in self.tensors if x not in self.written])
        self.floats = [place for place, node in enumerate(piece.inputs) if scalars.is_float(node)]
        self._is_unusual = scalars.test_for_unusual(nodes)
        drawing = [node for node in Graph(nodes=nodes).walk() if node.random and not node.differentiates]
        acts = any(node.opaque for node in Graph(nodes=nodes).walk())
        self.can_repeat = not (unit.core.written or acts or (drawing and not unit.target.is_checked))
        # A draw is made ahead of the operations that come before it, and so of their errors.
        is_early = drawing and unit.target.is_checked and any(node.validates for node in nodes)
        self.rewinds = bool(is_early) and all(node.value.device.type == "cpu" for node in drawing)  # type: ignore[union-attr]
        # Where an error is taken to come from, if the piece cannot be run again.
        self.suspect = max(nodes, key=lambda node: (node.validates or node.has_effect, node.opaque))

    def __call__(self, *inputs: Any) -> Any:
        if not (
            self.unit.is_settled
            or (self.unit.is_building and self.unit.is_waiting())
            or (self.written and self._overlap(inputs))
            or (self.floats and any(self._is_unusual(inputs[place]) for place in self.floats))
            or (self.is_nested and self._is_watched())
        ):
            state = torch.get_rng_state() if self.rewinds else None
            try:
                return self.around.take(list(inputs))
            except Exception as error:
                # A hook on saved tensors may raise on purpose, as a checkpoint's does to stop early.
                is_hooks = _torch.has_saved_tensor_hooks() and not isinstance(error, InvalidData)
                if is_hooks or not self.can_repeat or isinstance(error, TraceError):
                    raise
                is_backends = None if self.unit.target.is_checked else error
            modes.set_grad(self.grad)
            if state is not None:
                torch.set_rng_state(state)
            if is_backends is not None:
                self.original.take(list(inputs))
                raise is_backends  # The backend's own code may fail on purpose.
        return self.original.take(list(inputs))

    def _is_watched(self) -> bool:
        """Whether the op that this is the body of runs it otherwise than it was traced."""
        is_in_another_mode = self.minds_grad and torch.is_grad_enabled() != self.grad
        return is_in_another_mode or modes.is_intercepted() or _torch.has_dual_level()

    def _overlap(self, inputs: Sequence[Any]) -> bool:
        """Compiled code takes it that what it writes shares memory with no other input."""
        written, read = (list(map(torch.Tensor.untyped_storage, pick(inputs))) for pick in self._picks)
        distinct = set(map(id, written))
        # Memory that NumPy has seen cannot be resized, and may lie beneath several storages.
        if (
            len(distinct) == len(written)
            and distinct.isdisjoint(map(id, read))
            and all(map(_is_torchs_own, written))
        ):
            return False
        extents = sorted((*_extent(inputs[place]), place in self.written) for place in self.tensors)
        end = written_end = 0
        for start, stop, is_written in extents:
            if start < stop and start < (end if is_written else written_end):
                return True
            end, written_end = max(end, stop), max(written_end, stop * is_written)
        return False


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel())
