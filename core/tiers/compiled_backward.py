"""The backward of a core as a core of its own, for the passes that its compiled backward cannot serve.

It runs the forward again from the inputs. It can be compiled and differentiated like any other, to any order.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch

from ..ir.graph import Graph, Node, call_like, copy_nodes
from ..ir.metadata import TensorMeta
from .lowering import Core


@attrs.frozen
class Pass:
    """The results of a core that a backward pass has gradients for, and the inputs that it wants them for."""

    given: tuple[int, ...]
    wanted: tuple[int, ...]

    @classmethod
    def of(cls, gradients: Sequence[Any], needed: Sequence[bool]) -> Pass:
        given = tuple(place for place, gradient in enumerate(gradients) if gradient is not None)
        return cls(given, tuple(place for place, needs in enumerate(needed) if needs))


def vector_jacobian_product(outputs: Any, seeds: Any, inputs: Any, creates: bool) -> tuple[Any, ...]:
    """None for an input that these outputs do not depend on. No two results are one tensor."""
    found = torch.autograd.grad(outputs, inputs, seeds, create_graph=creates, allow_unused=True)
    return tuple(None if gradient is None else gradient.clone() for gradient in found)


def own_edge(tensor: torch.Tensor, creates: bool) -> torch.Tensor:
    """An alias at which a pass can stop. One input may lie in the history of another."""
    return tensor.view_as(tensor) if creates else tensor.detach().requires_grad_()


def backward_of(core: Core, given: Sequence[int], wanted: Sequence[int], creates: bool) -> Core:
    """From the inputs and the gradients of the `given` results, to the gradients of the `wanted` inputs."""
    graph, like = Graph(), Node(core.graph, modes=core.modes)
    known: dict[Node, Any] = {node: attrs.evolve(node, graph=graph) for node in core.graph.inputs}
    seeds = [Node(graph, value=core.graph.outputs[place].value) for place in given]
    graph.inputs = [*known.values(), *seeds]

    def call(target: Any, *args: Any) -> Node:
        graph.nodes.append(call_like(like, graph, target, *args, value=None))
        return graph.nodes[-1]

    edges = [core.graph.inputs[place] for place in wanted]
    known |= {node: call(own_edge, known[node], creates) for node in edges}
    outputs = copy_nodes(core.graph, graph, known)
    operands = [outputs[place] for place in given], seeds, [known[node] for node in edges]
    found = call(vector_jacobian_product, *operands, creates)
    found.differentiates = True
    graph.outputs = [call(operator.getitem, found, place) for place in range(len(edges))]
    for output, edge in zip(graph.outputs, edges):
        output.value = edge.value
    tensors = [place for place, node in enumerate(graph.inputs) if type(node.value) is TensorMeta]
    return Core(graph, core.modes, frozenset(tensors), (), creates, validates=False)


@attrs.frozen
class History:
    """A run of a core's eager graph, for passes that stop at its inputs."""

    outputs: Sequence[Any]
    edges: dict[int, torch.Tensor]

    @classmethod
    def of(cls, core: Core, eager: Any, inputs: Sequence[Any], wanted: Iterable[int]) -> History:
        with core.modes.reproduced():
            edges = {place: own_edge(inputs[place], True) for place in wanted}
            return cls(eager(*[edges.get(place, value) for place, value in enumerate(inputs)]), edges)

    def gradients(self, one: Pass, gradients: Sequence[Any] | None) -> Sequence[Any]:
        """Without `gradients`, the pass only frees what it goes through."""
        outputs = self.outputs
        given = [place for place in one.given if outputs[place].requires_grad]
        if not (given and one.wanted):
            return [None] * len(one.wanted)
        return torch.autograd.grad(
            [outputs[place] for place in given],
            [self.edges[place] for place in one.wanted],
            [gradients[place] if gradients else torch.zeros_like(outputs[place]) for place in given],
            create_graph=bool(gradients) and torch.is_grad_enabled(),
            allow_unused=True,
        )


def rerun_eagerly(
    core: Core, eager: Any, inputs: Sequence[Any], gradients: Sequence[Any], passes: Sequence[Pass]
) -> Any:
    """The forward goes in its own modes, and the backward in those of the last pass.

    The passes before that have freed parts of the history. They are made again, so that autograd knows which.
    """
    history = History.of(core, eager, inputs, {place for one in passes for place in one.wanted})
    for one in passes[:-1]:
        history.gradients(one, None)
    return history.gradients(passes[-1], gradients)
