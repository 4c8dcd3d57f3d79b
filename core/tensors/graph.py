"""The graph while tracing. Its nodes cost a tenth of fx's, which `fx.py` makes from them on demand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import attrs

from ...variables import ObjectVariable
from ..errors import GraphFailed, LimitExceeded, Unsupported
from ..limits import limits
from ..locations import Location

if TYPE_CHECKING:
    from ..tracer import Tracer


@attrs.define(eq=False, weakref_slot=False, repr=False)
class Node:
    """A call, or an input if it has no target. A string target is a method of the first argument."""

    graph: Graph
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    inputs: Any = ()  # The nodes among the arguments.
    value: Any = None  # TensorMeta, a symbolic number or its type, or a sequence of those.
    location: Location | None = None
    serial: int = -1
    modes: Any = None
    run: Callable[..., Any] | None = None  # What our own executor calls instead of the target.
    name: str | None = None
    pure: bool = False  # It may be left out if its result is unused.
    constant: bool = False  # Its result depends on no input.
    writes: tuple[Node, ...] = ()
    random: bool = False
    after_effects: bool = False  # Python effects were due when it was reached.


@attrs.define(eq=False, repr=False)
class Graph:
    parent: Graph | None = None
    name: str = "forward"
    inputs: list[Node] = attrs.Factory(list)
    captured: dict[Node, Node] = attrs.Factory(
        dict
    )  # A node of the parent, and the input that stands for it.
    nodes: list[Node] = attrs.Factory(list)
    outputs: list[Any] = attrs.Factory(list)
    numbers: dict[Any, Node] = attrs.Factory(dict)
    single_output: bool = False

    def add_input(self, value: Any, name: str | None = None) -> Node:
        node = Node(self, value=value, name=name)
        self.inputs.append(node)
        return node

    def local(self, node: Node) -> Node:
        """`node` as this graph sees it. One from an enclosing graph is lifted to an input at each level."""
        if node.graph is self:
            return node
        if self.parent is None:
            raise Unsupported("A value that was computed inside a branch is used outside it.")
        outer = self.parent.local(node)
        if outer not in self.captured:
            self.captured[outer] = Node(self, value=outer.value, name=outer.name)
        return self.captured[outer]

    @property
    def parameters(self) -> list[Node]:
        return [*self.inputs, *self.captured.values()]

    def live_nodes(self) -> list[Node]:
        needed, kept = {output for output in self.outputs if type(output) is Node}, []
        for node in reversed(self.nodes):
            if not node.pure or node in needed:
                needed.update(node.inputs)
                kept.append(node)
        return kept[::-1]

    def walk(self) -> Iterator[Node]:
        """Every call, including those of subgraphs."""
        for node in self.nodes:
            yield node
            for arg in node.args:
                if type(arg) is Graph:
                    yield from arg.walk()


def map_nodes(arg: Any, convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to each Node and Graph in an argument."""
    kind = type(arg)
    if kind is Node or kind is Graph:
        return convert(arg)
    if kind is tuple or kind is list:
        return kind([convert(part) if type(part) is Node else map_nodes(part, convert) for part in arg])
    if kind is dict:
        return {key: map_nodes(part, convert) for key, part in arg.items()}
    if kind is slice:
        return slice(*map_nodes((arg.start, arg.stop, arg.step), convert))
    return arg


def add_node(
    t: Tracer, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None, inputs: Any, value: Any
) -> Node:
    """Append a call whose arguments are already local to the current graph."""
    serial = t.node_count
    t.node_count += 1
    if serial > limits.nodes:
        raise LimitExceeded(f"The graph grew past limits.nodes ({limits.nodes:,}).")
    if t.options.failure is not None:
        _replay_failure(t, serial, target)
    node = Node(t.graph, target, args, kwargs, inputs, value, t.location(), serial, t.modes)
    if t.mutated or t.events:
        node.after_effects = True
    t.graph.nodes.append(node)
    return node


def emit(t: Tracer, target: Any, *args: Any, value: Any = None, pure: bool = False) -> Node:
    """Append a call on nodes of any enclosing graph."""
    inputs = []

    def localise(part: Any) -> Any:
        if type(part) is Node:
            part = t.graph.local(part)
            inputs.append(part)
        return part

    node = add_node(t, target, map_nodes(args, localise), None, inputs, value)
    node.pure = pure
    return node


def _replay_failure(t: Tracer, serial: int, target: Any) -> None:
    from ..protocol import exceptions
    from ..state import reads
    from .modes import SWITCHES

    assert t.options.failure is not None
    failed, error = t.options.failure
    if serial == failed:
        t.injected = exception = reads.read_fixed(t, error)
        raise exceptions.throw(t, exception)  # type: ignore[arg-type]
    if serial > failed and target not in SWITCHES and isinstance(t.injected, ObjectVariable):
        raise GraphFailed("The program handles the error and goes on computing.")
