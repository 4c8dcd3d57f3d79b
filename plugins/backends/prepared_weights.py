"""A candidate backend for inference that precomputes whatever depends only on the weights.

Batch norms are folded into convolutions, and weights are packed for oneDNN. The results are inputs of the
compiled code, so alike blocks still share it, and the process that compiles never sees a weight.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import attrs
import torch
from torch import fx

from ...core import _torch
from ...core.plugin_api import NeedsWeights
from .aten_graphs import functional, placeholders, views_to_reshapes, weight_places
from .tuned_inductor import has_onednn, is_large_product, is_one_row, is_static

aten = torch.ops.aten
_LEAST_BYTES = 2**14  # Of prepared weights, to be worth another compilation.


@attrs.frozen
class WithPreparedWeights:
    backend: Callable[..., Any]
    in_background: ClassVar[bool] = True

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> NeedsWeights | None:
        if not (places := weight_places(module)) or not has_onednn():
            return None
        module = functional(module, inputs)
        graph, given = module.graph, placeholders(module)
        if graph.find_nodes(op="call_function", target=aten.as_strided.default):
            return None  # It would see that convolutions have become channels-last.
        fixed = {given[place] for place in places}
        fixed = {weight for weight in fixed if not _is_looked_up(weight)}
        _use_onednn(graph, _computed_from(graph, fixed))
        _merge_repeats(graph, _computed_from(graph, fixed) - _shown_by(graph))
        constant = _computed_from(graph, fixed)
        prepared, weights = _take_out(graph, constant), [node for node in given if node in constant]
        if not _LEAST_BYTES <= _bytes_of(prepared) <= _bytes_of(weights):
            return None
        recipe = _Recipe.of(weights, [node for node in graph.nodes if node in constant], prepared)
        rest = _without(module, constant, prepared)
        left = [value for node, value in zip(given, inputs) if node not in constant]
        with _torch.DisableAutocast():
            code = self.backend(rest, [*left, *[node.meta["val"] for node in prepared]])
        return code and NeedsWeights(list(map(given.index, weights)), functools.partial(_Bound, recipe, code))


def _bytes_of(nodes: list[fx.Node]) -> int:
    return sum(node.meta["val"].nbytes for node in nodes)


def _is_looked_up(weight: fx.Node) -> bool:
    """Whether `weight` is an embedding table, which each call needs as it is, even if tied to a linear."""
    return any(user.target is aten.embedding.default for user in weight.users)


def _merge_repeats(graph: fx.Graph, constant: set[fx.Node]) -> None:
    """Merge identical nodes among `constant`, so that a weight used in a loop is prepared only once."""
    first: dict[Any, fx.Node] = {}
    for node in [node for node in graph.nodes if node in constant and node.op == "call_function"]:
        if (earlier := first.setdefault((node.target, repr((node.args, node.kwargs))), node)) is not node:
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)


def _shown_by(graph: fx.Graph) -> set[fx.Node]:
    """The graph's outputs and the nodes that they may be views of, all of which the caller may mutate."""
    shown = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node in shown and (getattr(node.target, "is_view", False) or node.target is operator.getitem):
            shown.update(node.all_input_nodes[:1])
    return shown


def _computed_from(graph: fx.Graph, weights: set[fx.Node]) -> set[fx.Node]:
    """`weights` and the nodes that depend only on them, except any that is larger than its operands."""
    constant = set(weights)
    for node in graph.nodes:
        value, operands = node.meta.get("val"), node.all_input_nodes
        if node.op == "call_function" and operands and constant.issuperset(operands):
            if isinstance(value, torch.Tensor) and is_static(value):
                if value.nbytes <= sum(operand.meta["val"].nbytes for operand in operands):
                    constant.add(node)
    return constant


def _use_onednn(graph: fx.Graph, constant: set[fx.Node]) -> None:
    views_to_reshapes(graph)
    for node in list(graph.nodes):
        if node.target is aten.convolution.default and constant.issuperset(filter(None, node.args[1:3])):
            _pack_convolution(node, constant)
        elif node.target in (aten.mm.default, aten.addmm.default) and node.args[-1] in constant:
            bias, left, right = (None, *node.args)[-3:]
            values: Any = [part and part.meta["val"] for part in (left, right, bias)]
            if not node.kwargs and is_large_product(*values) and not is_one_row(values[0]):
                packed = _before(node, _packed_for_linear, right, value=values[1].t().contiguous())
                node.target, node.args = _torch.onednn_linear, (left, packed, bias, "none", [], "")
    for result in graph.output_node().all_input_nodes:
        if (value := result.meta.get("val")) is not None and getattr(value, "ndim", 0) == 4:
            if result.op == "call_function" and value.is_contiguous():
                copy = _before(graph.output_node(), aten.contiguous.default, result, value=value)
                graph.output_node().replace_input_with(result, copy)
    graph.eliminate_dead_code()


def _pack_convolution(node: fx.Node, constant: set[fx.Node]) -> None:
    args: Any = node.args
    x, weight, bias, stride, padding, dilation, is_transposed, _, groups = args
    value = weight.meta["val"]
    if is_transposed or value.dim() != 4 or value.dtype is not torch.float32:
        return
    result: Any = node
    if len(node.users) == 1 and (norm := _statistics_of(user := next(iter(node.users)))) is not None:
        *tensors, _ = norm
        if constant.issuperset(filter(None, tensors)) and [use.args[1] for use in user.users] == [0]:
            result, mean = next(iter(user.users)), tensors[2].meta["val"]
            bias = _before(result, _folded_bias, bias, *norm, value=mean.new_empty(mean.shape))
            weight = _before(result, _folded_weight, weight, *norm, value=value)
    geometry = *[(list(part) * 2)[:2] for part in (padding, stride, dilation)], groups
    if is_static(x.meta["val"]):
        shape = list(x.meta["val"].shape)
        weight = _before(result, _packed_for_convolution, weight, *geometry, shape, value=value)
    elif value.shape[1] * groups == 1:  # With one channel, Inductor and oneDNN disagree on the layout.
        result.target, result.args = aten.convolution.default, (x, weight, bias, *args[3:])
        return
    else:  # oneDNN falls back on a very slow kernel for a weight that is packed for other sizes.
        weight = _before(result, _channels_last, weight, value=_channels_last(value))
    result.target, result.args = _torch.onednn_convolution, (x, weight, bias, *geometry, "none", [], "")


def _statistics_of(node: fx.Node) -> tuple[Any, ...] | None:
    """The scale, shift, mean, variance and epsilon of `node` if it is an eval-mode batch norm, else None."""
    is_norm = "batch_norm" in str(node.target) and len(node.args) in (7, 8) and not node.kwargs
    is_training = len(node.args) == 8 and node.args[5]
    return (*node.args[1:5], node.args[-1]) if is_norm and not is_training else None


def _before(node: fx.Node, function: Callable[..., Any], *args: Any, value: torch.Tensor) -> fx.Node:
    with node.graph.inserting_before(node):
        made = node.graph.call_function(function, args)
    made.meta["val"] = value.detach()
    return made


def _factor(scale: Any, variance: torch.Tensor, epsilon: float) -> Any:
    return (variance + epsilon).rsqrt() * (1 if scale is None else scale)


def _folded_weight(weight: Any, scale: Any, shift: Any, mean: Any, variance: Any, epsilon: float) -> Any:
    return weight * _factor(scale, variance, epsilon)[:, None, None, None]


def _folded_bias(bias: Any, scale: Any, shift: Any, mean: Any, variance: Any, epsilon: float) -> Any:
    centred = -mean if bias is None else bias - mean
    return centred * _factor(scale, variance, epsilon) + (0 if shift is None else shift)


def _channels_last(weight: torch.Tensor) -> torch.Tensor:
    return weight.clone(memory_format=torch.channels_last)


def _packed_for_convolution(weight: torch.Tensor, *geometry: Any) -> Any:
    return _torch.onednn_pack_convolution(weight.contiguous(), *geometry)


def _packed_for_linear(right: torch.Tensor) -> Any:
    return _torch.onednn_pack_linear(right.t().contiguous(), None)


def _take_out(graph: fx.Graph, constant: set[fx.Node]) -> list[fx.Node]:
    """Choose the nodes of `constant` whose values are precomputed and passed to the rest of the graph.

    Removes from `constant` what should not be precomputed: weights that each call reads anyway, views
    and outputs. Returns no nodes if that would leave a weight to be packed in each call.
    """
    shown = _shown_by(graph)
    while True:
        kept = [node for node in graph.nodes if node in constant and not constant.issuperset(node.users)]
        idle = [
            node
            for node in graph.nodes
            if node in constant
            and (
                not (node.users and constant.issuperset(node.all_input_nodes))
                or (node in kept and (node.op == "placeholder" or getattr(node.target, "is_view", False)))
                or node in shown
            )
        ]
        if any(node.target in (_packed_for_convolution, _packed_for_linear) for node in idle):
            return []
        if not idle:
            return kept
        constant.difference_update(idle)


def _without(module: fx.GraphModule, constant: set[fx.Node], prepared: list[fx.Node]) -> fx.GraphModule:
    """A copy of `module` without the `constant` nodes, which takes `prepared` after its remaining inputs."""
    graph, known = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in [*[node for node in placeholders(module) if node not in constant], *prepared]:
        known[node] = graph.placeholder(f"input_{len(known)}")
    for node in module.graph.nodes:
        if node not in known and node not in constant:
            known[node] = graph.node_copy(node, known.__getitem__)
    rest = fx.GraphModule(module, graph)
    for name, tensor in list(rest.named_buffers()):  # AOTAutograd would make inputs of these constants.
        delattr(rest, name)
        setattr(rest, name, tensor)
    return rest


@attrs.frozen
class _Earlier:
    place: int


@attrs.frozen
class _Recipe:
    """A picklable list of the calls that prepare the weights. An fx graph would be retraced on unpickling."""

    calls: list[tuple[Any, Any, Any]]
    results: list[int]

    @classmethod
    def of(cls, weights: list[fx.Node], nodes: list[fx.Node], results: list[fx.Node]) -> _Recipe:
        places: dict[fx.Node, Any] = {node: _Earlier(place) for place, node in enumerate(nodes)}

        def plain(arguments: Any) -> Any:
            return fx.node.map_arg(arguments, places.__getitem__)

        calls = [(node.target, plain(node.args), plain(node.kwargs)) for node in nodes[len(weights) :]]
        return cls(calls, list(map(nodes.index, results)))

    def follow(self, *weights: torch.Tensor) -> list[torch.Tensor]:
        values = list(weights)
        for function, *arguments in self.calls:
            args, kwargs = fx.node.map_aggregate(
                arguments, lambda part: values[part.place] if isinstance(part, _Earlier) else part
            )
            values.append(function(*args, **kwargs))
        return [values[place] for place in self.results]


class _Bound:
    def __init__(self, recipe: _Recipe, code: Callable[..., Any], /, *weights: torch.Tensor) -> None:
        self.code, self.prepared = code, recipe.follow(*weights)
        self.bare: Callable[[list[Any]], Any] | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self.bare is not None:
            return self.bare([*inputs, *self.prepared])
        with _torch.DisableAutocast():
            outputs, self.bare = _torch.call_and_unwrap(self.code, [*inputs, *self.prepared])
        return outputs
