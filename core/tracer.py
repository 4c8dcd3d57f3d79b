"""The state of one capture in progress."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from ..variables import ClassVariable, ConstDictVariable, GeneratorVariable, ObjectVariable, Source, Variable
from ..variables.values import NONE
from .errors import LimitExceeded
from .limits import limits
from .locations import Location
from .registry import PluginSet
from .state import guards
from .tensors.graph import Graph, Node

if TYPE_CHECKING:
    from .bytecode.frames import Frame
    from .state.writes import Event, Scope
    from .tensors.constants import Evaluator
    from .tensors.modes import Modes
    from .tensors.policy import ShapePolicy
    from .tensors.shapes import Shapes


@attrs.frozen
class Options:
    """All that decides what a call is captured as, besides the call itself."""

    plugins: PluginSet
    policy: ShapePolicy
    eager: bool = True  # Our own executor runs the graph, so a node may bring its own way to run.
    whole: bool = False  # The graph stands alone: no guard function computes numbers for it.
    exporting: bool = False
    failure: tuple[int, BaseException] | None = None  # Pretend that the node with this serial raises.


class Tracer:
    """Handed to every model. Plugins pass it on to `plugin_api` functions and leave its contents alone."""

    def __init__(self, options: Options, modes: Modes, recursion_limit: int) -> None:
        self.options = options
        self.plugins = options.plugins
        self.plugins_used: set[str | None] = set()
        self.models: dict[int, Any] = {}

        self.frame: Frame | None = None
        self.outermost: Frame | None = None
        self.depth = 0
        self.most_depth = min(limits.depth, recursion_limit)
        self.instructions = 0
        self.handled: list[Variable] = [NONE]  # The exception being handled: one for each running generator.
        self.callers_exception = sys.exception()
        self.generators: list[GeneratorVariable] = []

        self.guards: list[guards.Row] = []
        self.outside: dict[int, ObjectVariable] = {}
        self.classes: dict[int, ClassVariable] = {}
        self.fixed_namespaces: dict[int, ConstDictVariable] = {}
        self.hashed: dict[int, ObjectVariable] = {}
        self.queries: dict[Any, Variable] = {}

        self.floor = 1  # Changing an object that was born before this is a side effect.
        self.scope: Scope | None = None
        self.mutated: dict[int, ObjectVariable] = {}
        self.original_slots: dict[int, dict[Any, Variable]] = {}
        self.events: list[Event] = []
        self.final_checks: list[Callable[[], None]] = []

        self.graph = self.root_graph = Graph()
        self.node_count = 0
        self.inputs: list[tuple[Node, Source, Any]] = []
        self.tensor_guards: list[tuple[guards.TensorRow, Any]] = []
        self.modes = modes
        self.regions: list[Node] = []
        self.switched_modes = False
        self.function_modes: list[Variable] = []
        self.shapes: Shapes | None = None
        self.evaluator: Evaluator | None = None
        self.memo: dict[Any, Any] = {}  # For symbolic shapes, which mean nothing to another capture.
        self.memo_misses = 0
        self.inference_time = 0.0
        self.branches = 0
        self.symbolic_numbers: list[Source] = []
        self.injected: Variable | None = None

    def guard_value(self, variable: Variable, value: Any) -> None:
        assert variable.source is not None
        self.guards.append((variable.source, guards.equality_for(value), value))

    def location(self) -> Location | None:
        return self.frame.location() if self.frame else None

    @property
    def last_location(self) -> Location | None:
        return self.outermost.location() if self.outermost else None

    def release(self) -> None:
        """Let go of the program's objects now.

        Variables form cycles, which would keep them until a collection.
        """
        for variable in self.outside.values():
            variable.real = None
        if self.shapes is not None:
            self.shapes.t = None  # type: ignore[assignment]
        vars(self).clear()

    def check_progress(self) -> None:
        if self.instructions > limits.instructions:
            raise LimitExceeded(f"The program ran past limits.instructions ({limits.instructions:,}).")

    def check_size(self, count: int) -> None:
        if count > limits.items:
            raise LimitExceeded(f"A container, string or int grew past limits.items ({limits.items:,}).")
