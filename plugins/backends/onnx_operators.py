"""Which operators ONNX Runtime computes as torch does, also on data that no check has seen.

Many differ only at the edges: `log1p` near 0, a remainder of large floats, a division of large integers.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from ...core.errors import Unsupported

aten = torch.ops.aten
_OF_ANY_DTYPE = set(
    """
    _assert_tensor_metadata _to_copy _unsafe_view abs add alias all any arange bitwise_and bitwise_not
    bitwise_or cat clone constant_pad_nd copy detach embedding eq expand flip full full_like gather ge gt
    index index_select le lift_fresh_copy logical_and logical_not logical_or lt masked_fill mul ne neg
    new_full new_ones new_zeros ones ones_like permute repeat reshape rsub scalar_tensor select slice split
    split_with_sizes squeeze stack sub sym_numel sym_size t transpose tril triu unbind unsqueeze view where
    zeros zeros_like
    """.split()
)
_OF_FLOATS = set(
    """
    _adaptive_avg_pool2d _log_softmax _native_batch_norm_legit_no_training _softmax addmm avg_pool2d baddbmm
    bmm convolution cos cumsum div erf exp gelu leaky_relu linalg_vector_norm log mean mm native_batch_norm
    native_group_norm native_layer_norm pow reciprocal relu rsqrt sigmoid silu sin sqrt sum tanh
    """.split()
)
# These may give a number for a NaN.
_LOSING_NAN = set(
    """
    amax amin clamp clamp_max clamp_min hardsigmoid hardswish hardtanh max_pool2d_with_indices maximum minimum
    """.split()
)
# These give NaN where torch gives zeros, for a row that is all masked.
_MAKING_NAN = {"_safe_softmax", "_scaled_dot_product_flash_attention_for_cpu"}


def add_nan_alarm(module: fx.GraphModule) -> None:
    """Append a graph output that is NaN if an operator met a NaN that ONNX Runtime treats unlike torch.

    Refuses the graph if any operator may differ from torch's in another way.
    """
    graph, watched = module.graph, list[fx.Node]()
    for node in graph.nodes:
        if (name := getattr(getattr(node.target, "overloadpacket", None), "__name__", None)) is None:
            continue
        floats = [part for part in node.all_input_nodes if _is_float(part)]
        if not _is_exact(node, name, bool(floats)):
            raise Unsupported(f"Its `{name}` may differ from torch's.")
        if name in _MAKING_NAN:
            firsts = [user for user in node.users if user.target is operator.getitem and not user.args[1]]
            watched += [node] if _is_float(node) else firsts
        watched += floats * (name in _LOSING_NAN)
    output = graph.output_node()
    with graph.inserting_before(output):
        total = graph.call_function(aten.scalar_tensor.default, (0.0,))
        for node in dict.fromkeys(watched):
            total = graph.call_function(
                aten.add.Tensor, (total, graph.call_function(aten.sum.default, (node,)))
            )
    results: Any = output.args[0]
    output.args = ((*results, total),)


def _is_exact(node: fx.Node, name: str, takes_floats: bool) -> bool:
    if name == "_to_copy" and takes_floats:  # A float beyond an integer's range goes its own way.
        return _is_float(node) or node.meta["val"].dtype is torch.bool
    if name in ("sum", "cumsum", "clamp") and not takes_floats:
        return bool(name != "sum" or node.all_input_nodes[0].meta["val"].dtype is torch.bool)
    is_for_floats = name in _OF_FLOATS or name in _LOSING_NAN or name in _MAKING_NAN
    return name in _OF_ANY_DTYPE or (is_for_floats and takes_floats and not node.kwargs.get("rounding_mode"))


def _is_float(node: fx.Node) -> bool:
    return isinstance(value := node.meta.get("val"), torch.Tensor) and value.is_floating_point()
