"""The switches of modes, in the one form that torch's passes turn into regions correctly.

They cut the graph at each change of grad mode first. So no autocast region may span one, and none may nest.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from ..ir import modes
from ..ir.graph import Graph, Node
from ..ir.modes import Modes
from ..lower.legalise import learns


def nest_regions(graph: Graph, outer: Modes) -> None:
    """Make the switches anew, from the modes that each node was traced in."""
    if not any(node.target in modes.SWITCHES for node in graph.walk()):
        return
    nodes, graph.nodes = [node for node in graph.nodes if node.target not in modes.SWITCHES], []
    now, entered = outer, list[Node]()

    def switch(wanted: Modes, like: Node) -> None:
        def add(target: object, *args: object) -> Node:
            inputs = [arg for arg in args if type(arg) is Node]
            graph.nodes.append(Node(graph, target, args, None, inputs, None, like.location, modes=now))  # type: ignore[arg-type]
            return graph.nodes[-1]

        while entered:
            add(modes.exit_autocast, entered.pop())
        if wanted.grad != now.grad:
            add(modes.set_grad, wanted.grad)
        innermost = {region[0]: region for region in wanted.autocast[len(outer.autocast) :]}
        entered.extend(add(modes.enter_autocast, *region) for region in innermost.values())

    for node in nodes:
        wanted = node.modes.changed(
            grad=node.modes.grad or learns(node), inference=outer.inference, attention=outer.attention
        )
        if wanted is not now and not (node.target is operator.getitem and node.pure):
            switch(wanted, node)
            now = wanted
        graph.nodes.append(node)
        for body in node.bodies:
            nest_regions(body, now)
    if now is not outer:
        switch(outer, nodes[-1])


def wrap_regions(torch_pass: Callable[..., Any], module: fx.GraphModule, signature: Any = None) -> Any:
    """One of torch's passes, on each graph alone: it would delete the bodies inside a body."""
    bodies = {}
    for name, child in list(module.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(module, name, stand_in := nn.Module())
            bodies[stand_in] = wrap_regions(torch_pass, child)[0]
    module, signature = torch_pass(module, signature)
    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            setattr(parent, name, bodies.get(child, child))
    return module, signature
