"""Backward passes that a core's compiled backward cannot run: as a new core, or by an eager rerun.

The new core recomputes the forward from the inputs. It can be compiled and differentiated like any other, to
any order.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .. import _torch
from ..ir.graph import Graph, Node, call_like, copy_nodes
from ..ir.metadata import TensorMeta
from .cores import Core


@attrs.frozen
class Pass:
    """One backward pass through a core: which results have gradients, and which inputs need them."""

    given: tuple[int, ...]
    wanted: tuple[int, ...]

    @classmethod
    def of(cls, gradients: Sequence[Any], needed: Sequence[bool]) -> Pass:
        given = tuple(place for place, gradient in enumerate(gradients) if gradient is not None)
        return cls(given, tuple(place for place, needs in enumerate(needed) if needs))


def vector_jacobian_product(outputs: Any, seeds: Any, inputs: Any, creates: bool) -> tuple[Any, ...]:
    """`torch.autograd.grad` with each gradient cloned, so that none alias. An unused input gets None."""
    found = torch.autograd.grad(outputs, inputs, seeds, create_graph=creates, allow_unused=True)
    return tuple(None if gradient is None else gradient.clone() for gradient in found)


def own_edge(tensor: torch.Tensor, creates: bool) -> torch.Tensor:
    """An alias of `tensor` with its own autograd edge, at which `autograd.grad` can stop.

    It is needed because one input may lie in the autograd history of another.
    """
    return tensor.view_as(tensor) if creates else tensor.detach().requires_grad_()


def backward_of(core: Core, given: Sequence[int], wanted: Sequence[int], creates: bool) -> Core:
    """A core that computes the gradients of the `wanted` inputs of `core`.

    It takes the same inputs, then the gradients of the `given` results. `creates` is `create_graph`.
    """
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
    return attrs.evolve(
        core, graph=graph, uncertain=frozenset(tensors), written=(), needs_grad=creates, validates=False
    )


@attrs.frozen
class History:
    """An eager forward run of a core, through which backward passes can be run as far as its inputs."""

    outputs: Sequence[Any]
    edges: dict[int, GradientEdge]

    @classmethod
    def of(cls, core: Core, eager: Any, inputs: Sequence[Any], wanted: Iterable[int]) -> History:
        # Hooks around the pass were not around the forward, and autograd misses a write to what they pack.
        with core.modes.reproduced(), _torch.without_saved_tensor_hooks():
            aliases = {place: own_edge(inputs[place], True) for place in wanted}
            # An alias gets a new `grad_fn` once its base is written, so the edges are taken now.
            edges = {place: get_gradient_edge(alias) for place, alias in aliases.items()}
            return cls(eager(*[aliases.get(place, value) for place, value in enumerate(inputs)]), edges)

    def gradients(self, one: Pass, gradients: Sequence[Any] | None) -> Sequence[Any]:
        """The gradients of the inputs that the backward pass `one` wants.

        Without `gradients`, the pass runs on zeros, only to free the saved tensors on its way.
        """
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
    """Recompute a core's forward eagerly, and give the input gradients of the last of `passes`.

    The forward runs in the core's modes, and the backward in the present ones. Earlier passes have freed some
    saved tensors, so they are repeated first, for autograd to know which.
    """
    history = History.of(core, eager, inputs, {place for one in passes for place in one.wanted})
    for one in passes[:-1]:
        history.gradients(one, None)
    return history.gradients(passes[-1], gradients)
