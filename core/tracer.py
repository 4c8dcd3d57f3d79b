"""The state of one capture in progress."""

from __future__ import annotations

from ..variables import Source, Variable
from .bytecode.interpreter import Thread
from .control.paths import Paths
from .errors import LimitExceeded
from .heap.journal import Journal
from .heap.outside_state import Guards, Heap, SeekingGuards
from .ir.modes import Modes
from .limits import Budget, limits
from .locations import Location
from .options import Options
from .process import signals
from .protocol import numbers
from .recording import Recording
from .sizes.shapes import Shapes
from .tensors.inference import Inference


class Tracer:
    """The state of one trace in progress, which every model gets as its first argument.

    Plugins pass it on to `plugin_api` functions, and leave its contents alone. Each part belongs to the
    module that defines its class.
    """

    def __init__(self, options: Options, modes: Modes, recursion_limit: int) -> None:
        self.options = options
        self.plugins = options.plugins
        self.thread = Thread(min(limits.depth, recursion_limit))
        self.heap = Heap()
        self.guards = (
            SeekingGuards(sought=options.sought, locate=self.location) if options.sought else Guards()
        )
        self.journal = Journal()
        self.recording = Recording(modes)
        self.inference = Inference()
        self.paths = Paths(self)
        self.budget = Budget()
        self.shapes: Shapes | None = None  # Made on first use, since that imports sympy.

    def location(self) -> Location | None:
        frame = self.thread.frame
        return frame.location() if frame else None

    @property
    def last_location(self) -> Location | None:
        frame = self.thread.outermost
        return frame.location() if frame else None

    def symbolic_input(self, value: int | float, source: Source) -> Variable:
        """The Variable for an outside number that may differ in the next call."""
        return numbers.symbolic_input(self, value, source)

    def release(self) -> None:
        """Drop the references to the program's objects, which cycles of Variables would keep until a GC."""
        for variable in self.heap.outside.values():
            variable.real = None
        self.guards.tensors.clear()
        if self.shapes is not None:
            self.shapes.t = None  # type: ignore[assignment]
        vars(self).clear()

    def check_progress(self) -> None:
        """Deliver pending signals, and raise LimitExceeded if the trace is past its instructions or time."""
        signals.deliver()
        if self.thread.instructions > limits.instructions:
            raise LimitExceeded(f"The program ran past limits.instructions ({limits.instructions:,}).")
        if self.budget.is_spent():
            raise LimitExceeded(f"The program ran past limits.seconds ({limits.seconds:g}).")

    def check_size(self, count: int) -> None:
        if count > limits.items:
            raise LimitExceeded(f"A container, string or int grew past limits.items ({limits.items:,}).")
