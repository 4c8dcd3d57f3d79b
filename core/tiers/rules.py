"""What compiled code can hold: a record of rules for each op that needs any, and the general test."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import attrs
import torch

from .. import _torch
from ..ir import assertions, modes
from ..ir.graph import Node, left_out
from ..ir.metadata import TensorMeta, Wrapped
from ..lower.gradients import name_of
from . import draws, scalars


@attrs.frozen
class Rules:
    stays_eager: bool = False
    loses_its_check: bool = False  # It checks its data, but not when it is traced.
    with_scalar: Callable[[Node], scalars.Call | None] | None = None  # Its form for a float that varies.
    draw: Callable[[Node], draws.Draw | None] | None = None  # How a random one is split.
    is_cast: bool = False  # How it rounds is the program's intent.


_NONE = Rules()
# By the name of the function or method, without `_foreach_` and the marks of an in-place form.
_RULES = {
    name: rules
    for names, rules in {
        "add sub subtract": Rules(with_scalar=scalars.spell_sum),
        "mul div truediv true_divide lerp pow lt le gt ge": Rules(with_scalar=scalars.spell_last),
        "addcmul addcdiv": Rules(with_scalar=scalars.spell_product),
        "clamp clip": Rules(with_scalar=scalars.spell_clamp),
        "dropout": Rules(draw=draws.of_dropout),
        "scaled_dot_product_attention": Rules(draw=draws.of_attention),
        "rand rand_like": Rules(draw=functools.partial(draws.of_factory, "uniform_")),
        "randn randn_like": Rules(draw=functools.partial(draws.of_factory, "normal_")),
        "to type type_as half bfloat16 float double copy": Rules(is_cast=True),
        # They see where a tensor lies in its storage, or change what autograd knows of it.
        "as_strided as_strided_copy as_strided_scatter storage_offset requires_grad": Rules(True),
        "one_hot": Rules(loses_its_check=True),
        # Each is one kernel already, which a compiler would unroll or cannot take.
        "lstm gru rnn_tanh rnn_relu fused_sgd fused_adam fused_adamw fused_adagrad": Rules(True),
    }.items()
    for name in names.split()
}
_AUGMENTED = {operator.iadd: "add", operator.isub: "sub", operator.imul: "mul", operator.itruediv: "div"}
_TRACEABLE_SWITCHES = modes.set_grad, modes.enter_autocast, modes.exit_autocast


def rules_of(node: Node) -> Rules:
    name = name_of(node)
    if name.startswith("i"):
        name = next((plain for function, plain in _AUGMENTED.items() if function is node.target), name)
    return _RULES.get(name.removeprefix("_foreach").strip("_"), _NONE)


def is_size(value: Any) -> bool:
    return type(value) is int or type(value) is torch.SymInt


def _is_plain(value: Any, is_checked: bool) -> bool:
    """A check cannot see into a wrapper subclass."""
    if type(value) in (tuple, list):
        return all(part is None or _is_plain(part, is_checked) for part in value)
    if type(value) is not TensorMeta:
        return is_size(value) or (type(value) is Wrapped and not is_checked)
    return value.layout is torch.strided and value.device.type != "meta" and not (value.conj or value.neg)


def is_number(node: Node) -> bool:
    """Whether it is arithmetic on sizes, or reads one."""
    reads_data = any(type(part.value) is TensorMeta for part in node.inputs) and node.target != "size"
    return is_size(node.value) and not reads_data and node.target is not operator.getitem


def is_alias(node: Node) -> bool:
    """Whether it gives an operand or views of one, and changes nothing."""
    if (node.writes and node.is_operand is not False) or node.target is None:
        return False
    if node.target is operator.getitem and type(node.inputs[0].value) in (tuple, list):
        return node.storage is not None and any(node.storage is x.storage for x in node.inputs[0].inputs)
    return node.storage is not None and any(part.storage is node.storage for part in node.inputs)


def is_item(node: Node) -> bool:
    """Whether it takes one of several results apart from the others."""
    return (
        node.target is operator.getitem and bool(node.inputs) and type(node.inputs[0].value) in (tuple, list)
    )


def computes(node: Node) -> bool:
    gives_tensors = type(node.value) in (TensorMeta, Wrapped, tuple, list) and not (
        is_item(node) or is_alias(node)
    )
    return gives_tensors or bool(node.writes)


def spelled(node: Node) -> scalars.Call | None:
    """The call that a compiler is to get in place of the node, if it needs another."""
    rule = rules_of(node).with_scalar
    kwargs = node.kwargs or {}
    needs_one = (
        any(map(scalars.is_float, node.inputs)) or "alpha" in kwargs or type(kwargs.get("value")) is Node
    )
    return rule(node) if rule and needs_one else None


def reads_data_back(node: Node) -> bool:
    """Only a believed backend gets such a node, and only as the last of a piece."""
    return node.is_unbacked or node.target == "item"


def can_compile(node: Node, is_checked: bool, in_body: bool = False) -> bool:
    """Code that `is_checked` is run twice, so it may not draw or act on the world."""
    if node.elsewhere is left_out:
        return True
    # Fake tensors take few floats that vary, and so the node was refused for them as it stands.
    is_respelled = any(map(scalars.is_float, node.inputs)) and not in_body and spelled(node) is not None
    if (in_body and node.may_copy) or (reads_data_back(node) and (is_checked or in_body)):
        return False
    if node.only_eager or (node.elsewhere is not None and not is_respelled) or rules_of(node).stays_eager:
        return False
    if node.target in modes.SWITCHES:
        return node.target in _TRACEABLE_SWITCHES
    if is_checked and rules_of(node).loses_its_check:
        return False
    if is_checked and (node.opaque or node.has_effect or node.target is _torch.tag_activation_checkpoint):
        return False
    if "dropout" in name_of(node) and not (node.random or is_alias(node)):
        return False  # At a rate of 1 only a compiler's form draws.
    if is_checked and node.random and not node.differentiates:
        rule = rules_of(node).draw
        if in_body or rule is None or rule(node) is None:
            return False
    operands = [part for part in node.inputs if not scalars.is_float(part)]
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
