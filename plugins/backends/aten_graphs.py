"""A piece's graph as functional ATen operators, for the backends that rewrite or convert it."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from ...core import _torch


def functional(module: fx.GraphModule, inputs: list[Any]) -> fx.GraphModule:
    """The graph in functional ATen, with the casts of autocast spelled out.

    It raises if the piece mutates.
    """
    traced: fx.GraphModule = _torch.aot_export_simple(module, tuple(inputs), trace_joint=False)
    traced.graph.eliminate_dead_code()
    return traced


def placeholders(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def weight_places(module: fx.GraphModule) -> list[int]:
    return [place for place, node in enumerate(placeholders(module)) if node.meta.get("is_weight")]


def views_to_reshapes(graph: fx.Graph) -> None:
    """Turn each `view` into a `reshape`, since strides are about to change.

    The graph has no mutations, so a copy in place of a view is safe.
    """
    for node in graph.nodes:
        if node.target in (torch.ops.aten.view.default, _torch.unsafe_view.default):
            node.target = torch.ops.aten.reshape.default
