"""The light graph that tracing builds. A node costs a tenth of fx's, which `lower/fx.py` makes on demand."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import torch

from ...variables import Variable
from ..errors import Unsupported
from ..locations import Location
from .metadata import Storage, TensorMeta, Wrapped
from .modes import Modes
from .rules import OpRules, name_of, rules_for

COND = torch.ops.higher_order.cond
WHILE_LOOP = torch.ops.higher_order.while_loop

Symbolic: TypeAlias = torch.SymInt | torch.SymBool | torch.SymFloat
# What is known of a result: its metadata, its symbol or its type. A constant stands for itself.
Value: TypeAlias = "TensorMeta | Wrapped | Symbolic | type | Sequence[Value] | float | None"


@attrs.define(eq=False, weakref_slot=False, repr=False)
class Node:
    """A call in a graph, or an input if it has no target. A string target names a method of `args[0]`."""

    graph: Graph
    target: Callable[..., Any] | str | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    inputs: Sequence[Node] = ()  # The nodes among the arguments.
    value: Value = None
    location: Location | None = None
    serial: int = -1
    modes: Modes = attrs.field(default=None)  # An input has none.
    run: Callable[..., Any] | None = None  # What our own executor calls instead of the target.
    name: str | None = None
    pure: bool = False  # It may be left out if its result is unused.
    constant: bool = False  # Its result depends on no input.
    is_static: bool = False  # An input that is a parameter or a buffer.
    has_static_address: bool = False  # An input that CUDA graphs need not copy.
    labels: tuple[tuple[int, str], ...] = ()  # The profiler's ranges around it, each with its own number.
    writes: Sequence[Node] = ()
    random: bool = False
    has_effect: bool = False  # An operator beneath it gives nothing, and may raise.
    differentiates: bool = False  # It runs a backward pass through the nodes before it.
    frees: bool = False  # That backward pass frees their autograd graph.
    validates: bool = False  # It raises on some data, such as an index out of range.
    cleanup_at: Location | None = None  # If it validates: an enclosing `with` that is not torch's.
    opaque: bool = False  # It runs code that may act on the world, such as a custom op or a collective.
    only_eager: bool = False  # No compiler can be given it.
    is_unbacked: bool = False  # Its result, or the shape of that, is a number that only the data decides.
    may_copy: bool = False  # Whether it gives a copy or a view depends on which sizes are 0 or 1.
    storage: Storage | None = None  # Set if another node may give the same memory.
    is_operand: bool | None = None  # If it aliases an operand: True for that tensor, False for a view.
    after_effects: bool = False  # Python effects were due when it was reached.
    # For a standalone graph: the refusal that it gets, or what emits its form of the node. Compilers skip it.
    standalone_form: Exception | Callable[..., Sequence[Variable] | None] | None = None
    own_rules: OpRules | None = None  # From the plugin that has added it.

    @property
    def rules(self) -> OpRules:
        return self.own_rules or rules_for(self.target)

    @property
    def op_name(self) -> str:
        return name_of(self.target)

    @property
    def function(self) -> Callable[..., Any]:
        """The target as something to call with the arguments."""
        target = self.target
        assert target is not None
        if isinstance(target, str):
            return lambda obj, /, *args, **kwargs: getattr(obj, target)(*args, **kwargs)
        return target

    def become(self, target: Callable[..., Any] | str, *args: Any, like: Node) -> None:
        """Turn this node into a pure call of `target` with `like`'s location and modes. Its users stay."""
        self.target, self.args, self.pure, self.own_rules = target, args, True, None
        self.inputs = found = list[Node]()
        map_nodes(args, found.append)
        self.modes, self.location, self.serial = like.modes, like.location, like.serial

    @property
    def memory(self) -> object:
        """A key that is the same for all nodes whose results may be aliases."""
        return self.storage or self

    @property
    def bodies(self) -> list[Graph]:
        return [arg for arg in self.args if type(arg) is Graph]


@attrs.define(eq=False, repr=False)
class Graph:
    parent: Graph | None = None
    name: str = "forward"
    inputs: list[Node] = attrs.Factory(list)
    # A node of the parent, and the input that stands for it.
    captured: dict[Node, Node] = attrs.Factory(dict)
    nodes: list[Node] = attrs.Factory(list)
    outputs: list[Any] = attrs.Factory(list)
    numbers: dict[Any, Node] = attrs.Factory(dict)
    single_output: bool = False
    starts: dict[Node, Any] = attrs.Factory(dict)  # In a loop's body: what each input is in the first round.
    mutates: bool = False  # It writes into a tensor that it did not make.
    # In a loop's body, where known: the most rounds, and the largest size of each axis of an input.
    most_rounds: Node | None = None
    capacities: dict[tuple[Node, int], Node] = attrs.Factory(dict)

    def add_input(self, value: Value, name: str | None = None) -> Node:
        node = Node(self, value=value, name=name)
        self.inputs.append(node)
        return node

    def local(self, node: Node) -> Node:
        """This graph's node for `node`. One from an enclosing graph is lifted to an input at each level."""
        if node.graph is self:
            return node
        if self.parent is None:
            raise Unsupported("A value that was computed inside a branch is used outside it.")
        outer = self.parent.local(node)
        if outer not in self.captured:
            self.captured[outer] = Node(self, value=outer.value, name=outer.name, storage=outer.storage)
        return self.captured[outer]

    def sees(self, node: Node) -> bool:
        """Whether `node` is in this graph, or in one that encloses it."""
        graph: Graph | None = self
        while graph is not None and graph is not node.graph:
            graph = graph.parent
        return graph is not None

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

    def used(self) -> set[Node]:
        """The nodes and parameters that a node or an output reads."""
        return {part for node in self.nodes for part in node.inputs} | {
            part for part in self.outputs if type(part) is Node
        }

    def walk(self) -> Iterator[Node]:
        """Every call, including those of subgraphs."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


def call_like(like: Node, graph: Graph, target: Callable[..., Any] | str, *args: Any, value: Value) -> Node:
    """A new pure call node for `graph`, with the location, modes and serial of `like`. It is not appended."""
    node = Node(graph, value=value)
    node.become(target, *args, like=like)
    return node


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


def copy_nodes(source: Graph, target: Graph, known: dict[Node, Any]) -> list[Any]:
    """Append a copy of each live node of `source` to `target`, and give the copied outputs.

    `known` maps the parameters of `source` to their values in `target`, and gains each copied node.
    """

    def convert(arg: Any) -> Any:
        if type(arg) is Node:
            return known[arg]
        body = Graph(target, arg.name, single_output=arg.single_output, mutates=arg.mutates)
        inner = {node: attrs.evolve(node, graph=body) for node in arg.parameters}
        body.inputs = [inner[node] for node in arg.inputs]
        body.captured = {known[outer]: inner[node] for outer, node in arg.captured.items()}
        body.outputs = copy_nodes(arg, body, inner)
        return body

    def nodes(originals: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(known[node] for node in originals if type(known.get(node)) is Node)

    for node in source.live_nodes():
        args, kwargs = map_nodes((node.args, node.kwargs), convert)
        known[node] = attrs.evolve(
            node, graph=target, args=args, kwargs=kwargs, inputs=nodes(node.inputs), writes=nodes(node.writes)
        )
        target.nodes.append(known[node])
    return [known[output] if type(output) is Node else output for output in source.outputs]


def rewire(node: Node, replaced: dict[Node, Any]) -> None:
    node.args, node.kwargs = map_nodes((node.args, node.kwargs), lambda part: replaced.get(part, part))
    node.inputs, node.writes = (
        [replaced.get(part, part) for part in parts] for parts in (node.inputs, node.writes)
    )
    for body in node.bodies:
        body.captured = {replaced.get(outer, outer): inner for outer, inner in body.captured.items()}


def left_out(*args: Any, **kwargs: Any) -> tuple[()]:
    """The `standalone_form` of a check that only our executor runs. Other graphs drop the node."""
    return ()
