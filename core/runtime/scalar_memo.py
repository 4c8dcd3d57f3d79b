"""Memoizes arithmetic on 0-dim CPU tensors, which a graph often repeats with equal values.

An optimizer works out its corrections anew for each weight. In a trace it does that on tensors, where plain
Python uses floats, and a kernel takes a hundred times as long for it.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..ir.graph import Graph, Node
from ..ir.metadata import TensorMeta
from ..ir.modes import enter_dual_level

_ARITHMETIC = operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.neg
_LEAST_REPEATS, _MOST_REMEMBERED = 4, 64


def _is_scalar(arg: Any) -> bool:
    if type(arg) is not Node:
        return type(arg) in (int, float)
    meta = arg.value
    if type(meta) is not TensorMeta:
        return meta is float
    is_plain = meta.layout is torch.strided and not (meta.shape or meta.requires_grad or meta.path_dependent)
    return is_plain and meta.device.type == "cpu" and meta.dtype.is_floating_point


def remembering_calls(graph: Graph) -> dict[Node, Callable[..., Any]]:
    """Find arithmetic on 0-d tensors that the graph repeats, as an optimizer does for each parameter.

    Gives each such node a caching function to call instead. Cached results are shared, so a node whose
    result may be mutated or returned is left out.
    """
    groups: dict[tuple[Any, ...], list[Node]] = collections.defaultdict(list)
    for node in graph.nodes:
        if (
            type(node.value) is TensorMeta
            and not node.value.shape
            and any(node.target is x for x in _ARITHMETIC)
        ):
            modes = node.modes.ambient
            is_watched = modes.intercepted or modes.function_modes or modes.forward_ad or modes.patched
            if not (is_watched or node.run or node.storage) and all(map(_is_scalar, (node, *node.args))):
                kinds = [
                    getattr(arg.value, "dtype", float) if type(arg) is Node else type(arg)
                    for arg in node.args
                ]
                groups[node.target, node.modes, tuple(kinds)].append(node)
    repeated = [nodes for nodes in groups.values() if len(nodes) >= _LEAST_REPEATS]
    if not repeated or any(node.target is enter_dual_level for node in graph.nodes):
        return {}
    shown = {node for node in graph.outputs if type(node) is Node}
    for node in graph.nodes:
        only_reads = node.rules.only_reads and not node.opaque
        shown.update(node.writes if only_reads else node.inputs)
    calls: dict[Node, Callable[..., Any]] = {}
    for nodes in repeated:
        calls |= dict.fromkeys([node for node in nodes if node not in shown], _remembering(nodes[0].function))
    return calls


def _remembering(function: Callable[..., Any]) -> Callable[..., Any]:
    known: dict[tuple[Any, ...], Any] = {}

    def call(*args: Any) -> Any:
        key = tuple([arg if type(arg) is float or type(arg) is int else arg.item() for arg in args])
        if (result := known.get(key)) is None:
            result = function(*args)
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            if 0 not in key:  # As keys, 0.0 and -0.0 would be confused.
                known[key] = result
        return result

    return call
