"""The side effects of the ATen operators that an operation runs, and which fake kernels are trusted."""

from __future__ import annotations

import enum
import functools
from typing import Any

import attrs
import torch

from .. import _torch
from ..ir import validation
from ..ir.metadata import contiguous_strides


class Trust(enum.Enum):
    """For which operands an operator's fake kernel is trusted to give the real strides and dtype."""

    ALWAYS = enum.auto()
    CONTIGUOUS = enum.auto()
    NEVER = enum.auto()


# Operators whose fake kernels are trusted without a real run. `tests/tensors/test_kernels.py` checks them.
_TRUSTED = set("mm bmm addmm _unsafe_view lift_fresh new_zeros new_ones new_full new_empty".split())
_TRUSTED_IF_CONTIGUOUS = set(
    """
    convolution native_batch_norm native_layer_norm native_group_norm embedding _softmax _log_softmax
    max_pool2d_with_indices _adaptive_avg_pool2d avg_pool2d mean sum amax any all cat stack _to_copy clone
    empty_like zeros_like ones_like full_like cumsum tril triu index_select gather masked_fill
    """.split()
)


@attrs.frozen
class _Behaviour:
    written: list[tuple[int, str]]
    sparse_flag: tuple[int, str] | None
    dropout_rate: tuple[int, str] | None
    random: bool
    trust: Trust
    is_effect: bool


@functools.lru_cache(maxsize=4096)
def _behaviour(op: Any) -> _Behaviour:
    arguments = list(enumerate(_torch.schema_of(op).arguments))
    written = [
        (index, argument.name)
        for index, argument in arguments
        # The schemas of the batch norms do not admit to updating their statistics.
        if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_")
    ]
    places = {argument.name: (index, argument.name) for index, argument in arguments}
    sparse_flag, random = (
        places.get("sparse") or places.get("sparse_grad"),
        torch.Tag.nondeterministic_seeded in op.tags,
    )
    is_effect = not (_torch.schema_of(op).returns or written or "assert" in str(op))
    return _Behaviour(written, sparse_flag, places.get("dropout_p"), random, _trust(op), is_effect)


def _trust(op: Any) -> Trust:
    schema = _torch.schema_of(op)
    name = schema.name.partition("::")[2]
    takes, gives = (
        any("Tensor" in str(part.type) for part in parts) for parts in (schema.arguments, schema.returns)
    )
    if op.is_view or name.endswith("_") or name in _TRUSTED or not (takes and gives):
        return Trust.ALWAYS
    is_regular = torch.Tag.pointwise in op.tags or name in _TRUSTED_IF_CONTIGUOUS
    return Trust.CONTIGUOUS if is_regular and not schema.is_mutable else Trust.NEVER


def _tensors(argument: Any) -> list[torch.Tensor]:
    parts = argument if isinstance(argument, list | tuple) else [argument]
    return [part for part in parts if isinstance(part, torch.Tensor)]


def _is_plainly_contiguous(tensor: torch.Tensor) -> bool:
    """Whether a tensor has contiguous strides. Compares sympy expressions, so as to add no guard."""

    def spelled(strides: Any) -> list[Any]:
        return [stride if type(stride) is int else stride.node.expr for stride in strides]

    return tensor.layout is torch.strided and spelled(tensor.stride()) == spelled(
        contiguous_strides(tensor.shape)
    )


@attrs.define
class Observation:
    written: set[int] = attrs.Factory(set)  # Storages, by id.
    random: bool = False
    foreign: bool = False
    doubtful: bool = False
    sparse_gradient: bool = False
    has_effect: bool = False  # An operator gives and writes nothing, as the checks of `linalg` do.
    validates: bool = False
    only_eager: bool = False  # Compiled code could not keep an operator's check of its data.
    reshaped: set[int] = attrs.Factory(set)  # The storages of the tensors whose metadata changes in place.

    def note(self, op: Any, args: Any, kwargs: dict[str, Any], outermost: bool) -> None:
        def given(index: int, name: str) -> Any:
            return args[index] if index < len(args) else kwargs.get(name)

        behaviour = _behaviour(op)
        self.random |= behaviour.random and (
            not behaviour.dropout_rate or bool(given(*behaviour.dropout_rate))
        )
        self.random |= op.namespace.startswith("_c10d")  # No rank may repeat a collective on its own.
        self.has_effect |= behaviour.is_effect
        if outermost:
            check = validation.check_of(op, args, kwargs)
            self.validates |= check is not None
            self.only_eager |= check is validation.UNKNOWN
            self.reshaped.update(
                map(_torch.storage_id, _tensors(args[0]) if torch.Tag.inplace_view in op.tags else ())
            )
        self.foreign |= op.namespace not in ("aten", "prim", "prims")
        self.sparse_gradient |= behaviour.sparse_flag is not None and given(*behaviour.sparse_flag) is True
        for index, name in behaviour.written:
            is_evaluating = name.startswith("running_") and any(arg is False for arg in args[3:6])
            self.written.update(map(_torch.storage_id, () if is_evaluating else _tensors(given(index, name))))
        if outermost and not self.doubtful and behaviour.trust is not Trust.ALWAYS:
            operands = [tensor for arg in (*args, *kwargs.values()) for tensor in _tensors(arg)]
            self.doubtful = behaviour.trust is Trust.NEVER or not all(map(_is_plainly_contiguous, operands))
