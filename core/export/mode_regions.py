"""Turning switches of grad mode and autocast into the regions of an exported program, with torch's passes.

Those passes first cut the graph at each change of grad mode. So no autocast region may span such a change,
and none may nest.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from ..ir import modes
from ..ir.graph import Graph, Node
from ..ir.modes import Modes
from ..lower.legalise import needs_grad


def nest_regions(graph: Graph, outer: Modes) -> None:
    """Regenerate the nodes that switch grad mode and autocast, from the modes each node was traced in."""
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
            grad=node.modes.grad or needs_grad(node), inference=outer.inference, attention=outer.attention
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
    """Apply `torch_pass` to `module` and each subgraph separately. Gives the new module and signature.

    Subgraphs are hidden from the pass, which would delete those nested in another, and overlook the mode
    switch of a region that holds one.
    """
    bodies = {}
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(body := getattr(module, node.target), fx.GraphModule):
            bodies[node.target] = wrap_regions(torch_pass, body)[0]
            delattr(module, node.target)
            _replace(node, "call_function", _body, node.target)
    module, signature = torch_pass(module, signature)
    for owner in [part for part in module.modules() if isinstance(part, fx.GraphModule)]:
        _restore_users(owner.graph)
        for node in owner.graph.find_nodes(op="call_function", target=_body):
            body, name = bodies[node.args[0]], node.args[0]
            while hasattr(owner, name):
                name += "_"
            setattr(owner, name, body)
            _replace(node, "get_attr", name)
        owner.recompile()
    return module, signature


def _restore_users(graph: fx.Graph) -> None:
    """Rebuild `Node.users` in `graph` after one of torch's region passes.

    Where the nodes between two mode switches have one result, the pass forgets its users among them.
    """
    for node in graph.nodes:
        for operand in node.all_input_nodes:
            operand.users.setdefault(node)


def _body(name: str) -> None:
    """A placeholder target that hides the subgraph in the module's attribute `name` from torch's pass."""


def _replace(node: fx.Node, op: str, target: Any, *args: Any) -> None:
    with node.graph.inserting_before(node):
        made = node.graph.create_node(op, target, args, name=node.name)
    node.replace_all_uses_with(made, propagate_meta=True)
    node.graph.erase_node(node)
