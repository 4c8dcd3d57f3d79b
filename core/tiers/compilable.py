"""Which nodes can be compiled, and which must be rewritten for a compiler first."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from ..ir import assertions, modes
from ..ir.graph import Node, left_out
from ..ir.metadata import TensorMeta, Wrapped
from . import random_draws, varying_floats

_SCALAR_FORMS: dict[str, Callable[[Node], varying_floats.Call | None]] = {
    "sum": varying_floats.spell_sum,
    "last": varying_floats.spell_last,
    "power": varying_floats.spell_last,
    "product": varying_floats.spell_product,
    "clamp": varying_floats.spell_clamp,
}
_DRAWS: dict[str, Callable[[Node], random_draws.Draw | None]] = {
    "dropout": random_draws.of_dropout,
    "attention": random_draws.of_attention,
    "uniform": functools.partial(random_draws.of_factory, "uniform_"),
    "normal": functools.partial(random_draws.of_factory, "normal_"),
}
_TRACEABLE_SWITCHES = modes.set_grad, modes.enter_autocast, modes.exit_autocast


def draw_of(node: Node) -> random_draws.Draw | None:
    """The split of a random node into an eager draw and compilable arithmetic. None if it has none."""
    return _DRAWS[kind](node) if (kind := node.rules.draw) else None


def is_size(value: Any) -> bool:
    return type(value) is int or type(value) is torch.SymInt


def _is_plain(value: Any, is_checked: bool) -> bool:
    """Whether a compiler can take a node's value: a size, an ordinary strided tensor, or a sequence.

    Code that is checked against eager gets no wrapper subclass, whose data the check cannot see.
    """
    if type(value) in (tuple, list):
        return all(part is None or _is_plain(part, is_checked) for part in value)
    if type(value) is not TensorMeta:
        return is_size(value) or (type(value) is Wrapped and not is_checked)
    return value.layout is torch.strided and value.device.type != "meta" and not (value.conj or value.neg)


def is_number(node: Node) -> bool:
    """Whether a node reads a tensor's size or does arithmetic on sizes."""
    reads_data = any(type(part.value) is TensorMeta for part in node.inputs) and node.target != "size"
    return is_size(node.value) and not reads_data and node.target is not operator.getitem


def is_alias(node: Node) -> bool:
    """Whether a node returns an operand or views of one, and mutates nothing."""
    if (node.writes and node.is_operand is not False) or node.target is None:
        return False
    if node.target is operator.getitem and type(node.inputs[0].value) in (tuple, list):
        return node.storage is not None and any(node.storage is x.storage for x in node.inputs[0].inputs)
    return node.storage is not None and any(part.storage is node.storage for part in node.inputs)


def is_item(node: Node) -> bool:
    """Whether a node is a `getitem` that picks one result out of another node's tuple or list."""
    return (
        node.target is operator.getitem and bool(node.inputs) and type(node.inputs[0].value) in (tuple, list)
    )


def computes(node: Node) -> bool:
    gives_tensors = type(node.value) in (TensorMeta, Wrapped, tuple, list) and not (
        is_item(node) or is_alias(node)
    )
    return gives_tensors or bool(node.writes)


def spelled(node: Node) -> varying_floats.Call | None:
    """A replacement call for a node with a varying float, an `alpha` or a `value`, for a compiler.

    None if the node needs no rewriting, or none is known. See `varying_floats.py`.
    """
    form, kwargs = node.rules.scalar_form, node.kwargs or {}
    needs_one = (
        any(map(varying_floats.is_float, node.inputs))
        or "alpha" in kwargs
        or type(kwargs.get("value")) is Node
    )
    return _SCALAR_FORMS[form](node) if form and needs_one else None


def reads_data_back(node: Node) -> bool:
    """Whether a node turns tensor data into a Python number or a size, as `item` and `nonzero` do.

    Only a backend whose code is not checked gets such a node, as the last of a piece.
    """
    return node.is_unbacked or node.target == "item"


def can_compile(node: Node, is_checked: bool, in_body: bool = False) -> bool:
    """Whether a node may go into a compiled piece. `in_body` says that it is in a subgraph.

    Code that `is_checked` against eager is run twice, so it may not itself draw or have side effects.
    """
    if node.standalone_form is left_out:
        return True
    # Fake kernels take few varying floats, so such a node may carry a refusal that a rewrite lifts.
    is_respelled = (
        any(map(varying_floats.is_float, node.inputs)) and not in_body and spelled(node) is not None
    )
    if (in_body and node.may_copy) or (reads_data_back(node) and (is_checked or in_body)):
        return False
    if node.only_eager or (node.standalone_form is not None and not is_respelled) or node.rules.stays_eager:
        return False
    if node.target in modes.SWITCHES:
        return node.target in _TRACEABLE_SWITCHES
    if is_checked and node.rules.loses_its_check:
        return False
    if is_checked and (node.opaque or node.has_effect or node.target is _torch.tag_activation_checkpoint):
        return False
    if node.rules.is_dropout and not (node.random or is_alias(node)):
        return False  # At a rate of 1 only a compiler's form draws.
    if is_checked and node.random and not node.differentiates and (in_body or draw_of(node) is None):
        return False
    operands = [part for part in node.inputs if not varying_floats.is_float(part)]
    if len(operands) < len(node.inputs) and not is_respelled:
        return False
    if not all(_is_plain(part.value, is_checked) for part in operands):
        return False
    if not all(can_compile(inner, is_checked, True) for body in node.bodies for inner in body.live_nodes()):
        return False
    if node.target == "item":
        return True
    if node.value is None:
        is_check = node.run is assertions.check and node.target is _torch.assert_async.msg
        return bool(node.writes) or is_check or node.opaque
    if type(node.value) is TensorMeta and node.value.requires_grad and node.value.is_leaf:
        return in_body or bool(node.writes) or is_alias(node) or is_item(node)  # No new leaf, that is.
    return _is_plain(node.value, is_checked) and (not is_size(node.value) or is_number(node) or is_item(node))
