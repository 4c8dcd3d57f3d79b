"""The graph while it is being traced, and the one way to add to it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from ..variables import ObjectVariable, Source, TensorVariable, Variable
from .errors import LimitExceeded, Unsupported
from .ir.graph import Graph, Node, Value, map_nodes
from .ir.modes import Modes
from .limits import limits
from .locations import Location

if TYPE_CHECKING:
    from .tracer import Tracer


@attrs.define(eq=False)
class Recording:
    modes: Modes
    regions: tuple[Node, ...] = ()  # The nodes that entered the regions which are open.
    function_modes: tuple[Variable, ...] = ()
    labels: tuple[tuple[int, str], ...] = ()  # As for a Node.
    switched_modes: bool = False
    root: Graph = attrs.Factory(Graph)
    graph: Graph = attrs.Factory(lambda self: self.root, takes_self=True)  # Where nodes go now.
    node_count: int = 0
    inputs: list[tuple[Node, Source, Any]] = attrs.Factory(list)
    opaque_inputs: dict[Variable, Node] = attrs.Factory(dict)
    symbolic_numbers: list[Source] = attrs.Factory(list)
    written: list[TensorVariable] = attrs.Factory(list)  # Those whose data is changed in place, in order.
    # Every write, in subgraphs too, with the serial of the next node.
    writes: list[tuple[int, TensorVariable, Location | None]] = attrs.Factory(list)
    reshapes_inputs: bool = False
    has_doubtful_copies: bool = False  # Whether some operation copies its operand depends on a size.
    leaves: list[TensorVariable] = attrs.Factory(list)  # Those made in the trace that have required grad.
    spent: set[Node] = attrs.Factory(set)  # A backward pass has gone through these, and freed their history.
    hooks: list[tuple[TensorVariable, Variable]] = attrs.Factory(list)
    retained: list[TensorVariable] = attrs.Factory(list)  # They keep their gradients, as leaves do.
    has_own_gradients: bool = False  # Some are sparse, or are hooked or retained on one path only.
    in_backward: bool = False  # A hook is traced, which would see only some of the new gradients.
    own_backwards: list[str] = attrs.Factory(list)  # The ops of which only the forward is kept.
    layouts_seen: list[Node] = attrs.Factory(list)  # Python has asked about their strides.
    own_filters: bool = False  # The program has touched the filters of `warnings`.
    renamed: list[tuple[TensorVariable, Node]] = attrs.Factory(list)  # With the node that each had before.
    sure_of_gradient: frozenset[Node] = frozenset()  # The inputs that every path uses for some output.
    eager_only: Exception | None = None  # The refusal for a standalone graph, if no one node is the cause.
    eager_places: list[Location | None] = attrs.Factory(list)  # What is done there is kept from compilers.

    @property
    def in_subgraph(self) -> bool:
        return self.graph is not self.root

    def mark(self) -> tuple[int, int]:
        return len(self.graph.nodes), len(self.renamed)

    def drop_since(self, mark: tuple[int, int]) -> list[Node]:
        """Remove and return the nodes that the current graph has gained since `mark`."""
        graph, (nodes, renamed) = self.graph, mark
        dropped, graph.nodes[nodes:] = graph.nodes[nodes:], []
        while len(self.renamed) > renamed:
            tensor, node = self.renamed.pop()
            tensor.node = node
        graph.numbers = {key: node for key, node in graph.numbers.items() if node not in dropped}
        return dropped


def add_node(
    t: Tracer,
    target: Callable[..., Any] | str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None,
    inputs: Sequence[Node],
    value: Value,
) -> Node:
    """Append a call node to the current graph. Its argument nodes must already belong to that graph."""
    recording = t.recording
    serial = recording.node_count
    recording.node_count += 1
    if serial > limits.nodes:
        raise LimitExceeded(f"The graph grew past limits.nodes ({limits.nodes:,}).")
    if t.options.failures:
        t.paths.replay_failure(serial, target)
    node = Node(recording.graph, target, args, kwargs, inputs, value, t.location(), serial, recording.modes)
    if t.heap.mutated or t.journal.events or t.thread.unfinished:
        node.after_effects = True
    node.labels = recording.labels
    recording.graph.nodes.append(node)
    return node


def emit(
    t: Tracer, target: Callable[..., Any] | str, *args: Any, value: Value = None, pure: bool = False
) -> Node:
    """Append a call node to the current graph. Argument nodes of enclosing graphs are lifted to inputs."""
    inputs = []

    def localise(part: Any) -> Any:
        if type(part) is Node:
            part = t.recording.graph.local(part)
            inputs.append(part)
        return part

    node = add_node(t, target, map_nodes(args, localise), None, inputs, value)
    node.pure = pure
    return node


@contextlib.contextmanager
def adding_to(t: Tracer, graph: Graph) -> Iterator[None]:
    outer, t.recording.graph = t.recording.graph, graph
    try:
        yield
    finally:
        t.recording.graph = outer


def add_input(t: Tracer, source: Source, real: Any, value: Value) -> Node:
    node = t.recording.root.add_input(value)
    t.recording.inputs.append((node, source, real))
    return node


def opaque_input(t: Tracer, variable: ObjectVariable) -> Node:
    """The graph input for an outside object that operations take as it is, such as a random generator."""
    known = t.recording.opaque_inputs
    if variable not in known:
        assert variable.source is not None
        known[variable] = add_input(t, variable.source, variable.real, type(variable.real))
    return known[variable]


def eager_only(t: Tracer, refusal: Unsupported) -> None:
    """Mark the current instruction as one that only the eager backend can run correctly.

    Compilers are not given its operations. For a standalone graph, `refusal` is raised.
    """
    place = refusal.location or t.location()
    t.recording.eager_places.append(place and place.in_program()[0])
    if t.recording.eager_only is None:
        refusal.location, t.recording.eager_only = place, refusal


def mark_eager_nodes(recording: Recording) -> None:
    """Set `only_eager` on the nodes made under any of `eager_places`, or on all if a place is unknown."""
    places = {place and (id(place.code), place.offset, place.caller) for place in recording.eager_places}
    for node in recording.root.walk() if places else ():
        steps = node.location.outward() if node.location else ()
        if None in places or any((id(step.code), step.offset, step.caller) in places for step in steps):
            node.only_eager = True
