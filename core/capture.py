"""A finished capture: the graph, its guards and its effects, and how a call runs through them."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch

from ..variables import Source
from ..variables.choices import is_undecided
from .costs import Worth
from .errors import our_faults
from .ir.capture_ir import Effect
from .ir.guards import EQUALS, SAME_BITS, Guard
from .ir.metadata import TensorMeta, Wrapped
from .locations import Location
from .lower.captures import ir_of
from .lower.fx import Lowering, fake_mode
from .runtime.checker import Checker
from .runtime.guard_code import is_trivial
from .runtime.runner import Runner
from .signatures import title_of
from .sizes.policy import VARIED, Declared, ShapePolicy
from .tracer import Tracer
from .tracing import Traced

if TYPE_CHECKING:
    from .tiers.schedule import Tiers

_SHARE_FOR_WRITING = 0.025  # Of a capture's time: what each later call spends on writing guard code.

all_captures: weakref.WeakSet[Capture] = weakref.WeakSet()  # Those in a cache that compute a tensor.


@attrs.frozen
class Stats:
    """The figures of one capture: counts, which do not depend on the machine, and each phase's seconds."""

    instructions: int
    nodes: int
    guards: int
    memo_misses: int
    seconds: dict[str, float]


@attrs.frozen
class Recapture:
    """Why an earlier capture did not fit a call: the guard that failed, and the old and new values."""

    guard: Guard
    old: str
    new: str
    location: Location | None = None  # Where the program needs it.

    def __str__(self) -> str:
        change = f"`{self.guard.subject}` changed from {self.old} to {self.new}"
        if str(self.guard) != self.guard.subject and (len(self.old) <= 30 or self.old not in str(self.guard)):
            change += f" (the guard: {self.guard})"
        return f"{change}, which {self.location.in_user_code()} needs" if self.location else change


def _gives_tensors(value: object) -> bool:
    return (
        any(map(_gives_tensors, value))
        if isinstance(value, tuple | list)
        else type(value) in (TensorMeta, Wrapped)
    )


def _kept_by_modules_and_optimizers(t: Tracer, inputs: Sequence[Source]) -> set[Source]:
    known: list[Any] = [x for x in t.heap.outside.values() if not is_undecided(x) and x.dict is not None]

    def namespaces(cls: type) -> set[Source | None]:
        return {x.dict.source for x in known if issubclass(x.cls, cls)}

    modules, optimizers = namespaces(torch.nn.Module), namespaces(torch.optim.Optimizer)
    return {x for x in inputs if x.base in modules or (optimizers and not optimizers.isdisjoint(x.inward()))}


class Capture:
    """One traced call: its graph, guards and effects. It serves every call for which its guards hold."""

    recapture: Recapture | None = None
    """Why an earlier capture of the same traced function did not serve; None for the first."""

    effects: tuple[Effect, ...]
    """What each call does besides computing its result."""

    stats: Stats

    def __init__(
        self, fn: Any, traced: Traced, flat_result: bool = False, also: list[Any] | None = None
    ) -> None:
        started, t = time.perf_counter(), traced.tracer
        with our_faults():
            ir, values = ir_of(traced, flat_result, also)
        self.effects = ir.effects
        self._fn, self._born, self._title = fn, started, title_of(fn)
        self._ir = ir
        self._options = attrs.evolve(
            t.options, sought=None, policy=attrs.evolve(t.options.policy, declared=Declared())
        )
        self._shapes, self._state = t.shapes, _kept_by_modules_and_optimizers(t, ir.inputs)
        self._sought_at: Location | None = getattr(t.guards, "found", None)
        self._computes = any(_gives_tensors(node.value) or node.writes for node in ir.graph.nodes)
        self._symbolic_numbers = t.recording.symbolic_numbers
        self._plugins = sorted(filter(None, t.thread.plugins_used))
        self._runner = Runner(ir)
        self._run_graph: Callable[[list[Any]], Any] = self._runner.run_graph
        self._tiers: Tiers | None = None
        self._checker = checker_of(t, [*ir.given, *ir.inputs], ir.changed)
        self._module: torch.fx.GraphModule | None = None
        self._first_values: list[Any] | None = values  # This call's, held only until it has run.
        seconds = {"interpret": traced.seconds - t.inference.seconds, "infer": t.inference.seconds}
        seconds["finish"] = time.perf_counter() - started
        self._checker.seconds_to_write = max(
            Checker.seconds_to_write, sum(seconds.values()) * _SHARE_FOR_WRITING
        )
        guards = len(self._checker.rows) + len(ir.tensor_guards)
        self.stats = Stats(t.thread.instructions, t.recording.node_count, guards, t.inference.misses, seconds)

    @functools.cached_property
    def _worth(self) -> Worth:
        values = [node.value for node in self._ir.graph.walk() if node.writes or _gives_tensors(node.value)]
        sizes = [value.typical_bytes if type(value) is TensorMeta else 0 for value in values]
        return Worth.of(self.stats.instructions, self.stats.guards, self.stats.memo_misses, sizes)

    @property
    def tier(self) -> str:
        """The highest tier in which any piece of it runs: "eager", "compiled" or "tuned"."""
        units = self._tiers.schedule.calls_of if self._tiers and self._tiers.schedule.in_force else ()
        if any(unit.is_tuned for unit in units):
            return "tuned"
        return "compiled" if any(unit.is_compiled for unit in units) else "eager"

    @property
    def graph_module(self) -> torch.fx.GraphModule:
        """The graph as an fx GraphModule, which is built when first asked for."""
        if self._module is None:
            self._module = self._flat_module()
        return self._module

    def _flat_module(self) -> torch.fx.GraphModule:
        for node, source in zip(self._ir.graph.inputs, self._ir.inputs):
            node.name = str(source).removeprefix("self.")
        return Lowering(fake_mode(self._shapes)).module(self._ir.graph)

    @functools.cached_property
    def guards(self) -> tuple[Guard, ...]:
        """The conditions under which this capture is right."""
        rows: list[Any] = [row for row in self._checker.rows if not is_trivial(row)]
        return tuple({str(guard): guard for guard in map(Guard, [*rows, *self._checker.tensors])}.values())

    def check(self, /, *args: Any, **kwargs: Any) -> bool:
        """Whether the guards hold for this call."""
        return type(self._checker.fetch(self._fn, args, kwargs)) is list

    def flat_inputs(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        """The flat graph's inputs for this call, in order."""
        values = self._checker.fetch(self._fn, args, kwargs)
        if type(values) is not list:
            raise ValueError(f"This capture does not fit the call: {self._why_not(values, args, kwargs)}")
        return values[len(self._ir.given) :]

    def _why_not(self, failed: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recapture:
        return Recapture(*self._checker.explain(failed, self._fn, args, kwargs))

    def _next_policy(self, policy: ShapePolicy) -> ShapePolicy:
        seen = [
            (source, value)
            for source, test, value in self._checker.rows
            if test in (EQUALS, SAME_BITS)
            and (type(value) in (int, float) or hasattr(type(value), "is_integer"))
        ]
        return policy.having_seen(
            [*seen, *[(source, VARIED) for source in self._symbolic_numbers]], self._checker.tensors
        )

    def __repr__(self) -> str:
        return f"<Capture: {self.stats.nodes} nodes, {self.stats.guards} guards, {len(self.effects)} effects>"


def checker_of(t: Tracer, inputs: Sequence[Source] = (), changed: frozenset[Source] = frozenset()) -> Checker:
    """A Checker for the guards that a trace has recorded so far."""
    return Checker(t.guards.rows, t.guards.tensors, inputs, changed, t.shapes)
