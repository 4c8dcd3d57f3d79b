"""Dropping unused pure nodes, and the results of branches and loops that nothing uses.

A branch is traced to return all that a later instruction might need. What none has used would hold memory,
and would trouble a compiler.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

from ..ir.graph import COND, WHILE_LOOP, Graph, Node, Value, map_nodes


def prune(graph: Graph) -> None:
    needed = {output for output in graph.outputs if type(output) is Node}
    parts: dict[Node, list[Node]] = defaultdict(list)  # The items of each result that are needed.
    kept = []
    for node in reversed(graph.nodes):
        if node.pure and node not in needed:
            continue
        if node.target is operator.getitem:
            parts[node.args[0]].append(node)
        if node.target is COND and node.run is None:
            if not _prune_branch(node, parts[node][::-1]):
                continue
        elif node.target is WHILE_LOOP and node.run is None:
            _prune_loop(node, parts[node])
        else:
            for body in node.bodies:
                prune(body)
        needed.update(node.inputs)
        kept.append(node)
    graph.nodes = kept[::-1]


def set_arguments(node: Node, *args: Any) -> None:
    """Set a branch or loop node's arguments to `args`, plus a tuple of the outer values its bodies use."""
    bodies, used = node.bodies, set().union(*map(Graph.used, node.bodies))
    shared = [outer for outer in bodies[0].captured if any(body.captured[outer] in used for body in bodies)]
    for body in bodies:
        body.captured = {outer: body.captured[outer] for outer in shared}
    node.args, node.inputs = (*args, tuple(shared)), []
    map_nodes(node.args, lambda part: node.inputs.append(part) if type(part) is Node else None)  # type: ignore[attr-defined]


def _keep_results(node: Node, parts: list[Node], places: list[int]) -> None:
    node.value = tuple(cast(Sequence[Value], node.value)[place] for place in places)
    for part in parts:
        part.args = node, places.index(part.args[1])


def _is_plain(node: Node) -> bool:
    """Whether the last argument of a branch or loop node is exactly the outer values each body captures."""
    return all(tuple(body.captured) == tuple(node.args[-1]) for body in node.bodies)


def _prune_branch(node: Node, parts: list[Node]) -> bool:
    """Drop the unused results of a `cond`. False if nothing is left of it."""
    if _is_plain(node) and not any(body.inputs for body in node.bodies):
        places = sorted({part.args[1] for part in parts})
        _keep_results(node, parts, places)
        for body in node.bodies:
            body.outputs = [body.outputs[place] for place in places]
            prune(body)
        set_arguments(node, *node.args[:-1])
    return bool(parts) or any(body.nodes for body in node.bodies)


def _prune_loop(node: Node, parts: list[Node]) -> None:
    test, body, start, _ = node.args
    prune(test)
    prune(body)
    if not _is_plain(node):
        return
    read, asked = test.used() | body.used(), {part.args[1] for part in parts}
    places = [
        place
        for place, pair in enumerate(zip(test.inputs, body.inputs))
        if place in asked or read & set(pair)
    ]
    _keep_results(node, parts, places)
    body.outputs = [body.outputs[place] for place in places]
    for graph in test, body:
        graph.inputs = [graph.inputs[place] for place in places]
    prune(body)
    set_arguments(node, test, body, tuple(start[place] for place in places))
