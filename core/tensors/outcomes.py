"""Plain records of a call of a tensor operation, and of its inferred results and effects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import torch

from .. import _torch
from ..errors import Unsupported
from ..ir import assertions
from ..ir.graph import Node, map_nodes
from ..ir.metadata import TensorMeta


@attrs.frozen
class Result:
    """The metadata of one result tensor of an operation, and which operand it is or aliases, if any."""

    meta: TensorMeta
    same_as: int | None = None
    shares_with: int | None = None
    is_view: bool = False
    order: list[int] | None = (
        None  # The real memory order of its axes, if fake tensors, and so compilers, have another.
    )

    @classmethod
    def of(cls, tensor: torch.Tensor, meta: TensorMeta, operands: list[torch.Tensor]) -> Result:
        storage = _torch.storage_id(tensor)
        same = (index for index, operand in enumerate(operands) if operand is tensor)
        shared = (index for index, operand in enumerate(operands) if _torch.storage_id(operand) == storage)
        return cls(meta, next(same, None), next(shared, None), _torch.is_view(tensor))


@attrs.frozen
class Several:
    cls: type
    items: tuple[Any, ...]


@attrs.frozen
class Outcome:
    result: Any  # A Result, a constant, a symbolic number, or a sequence of those.
    updates: tuple[tuple[int, TensorMeta], ...] = ()
    writes: tuple[int, ...] = ()
    random: bool = False
    repeatable: bool = True  # False if it makes sizes that only the data decides.
    foreign: bool = False  # A custom op takes part, whose body is the user's code.
    doubtful: bool = attrs.field(default=False, eq=False)  # The real kernel may differ from fake tensors.
    eager_only: Unsupported | None = attrs.field(default=None, eq=False)
    sparse_gradient: bool = False
    has_effect: bool = False
    validates: bool = attrs.field(default=False, eq=False)
    only_eager: bool = attrs.field(default=False, eq=False)
    by_interval: bool = False  # It holds while each float stays in its interval.
    # If it was learnt by trial, the graph must check it, and a compiler gets this refusal.
    sampled: Exception | None = attrs.field(default=None, eq=False)


@attrs.frozen
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: dict[Node, TensorMeta]
    name: str
    floats: dict[Node, float | None]  # Those that are not constants, with their values if this call has them.
    is_symbolic: bool  # Whether a size or an int argument is symbolic.

    def run(self, tensors: list[torch.Tensor], other: Callable[[Any], Any]) -> Any:
        values = dict(zip(self.tensors, tensors))
        args, kwargs = map_nodes(
            (self.args, self.kwargs), lambda node: values[node] if node in values else other(node)
        )
        return self.function(*args, **kwargs)


def essence(value: Any) -> Any:
    """An outcome or metadata as nested tuples to compare, without the strides of axes of size 1.

    Those strides mean nothing, and torch's own kernels disagree on them.
    """
    if isinstance(value, TensorMeta):
        return attrs.astuple(
            attrs.evolve(
                value,
                strides=tuple(
                    stride
                    for size, stride in zip(value.shape, value.strides)
                    if size > 1 and 0 not in value.shape
                ),
            )
        )
    if isinstance(value, Exception):
        return repr(value)
    parts = attrs.astuple(value, recurse=False) if attrs.has(type(value)) else value
    return tuple(map(essence, parts)) if isinstance(parts, tuple) else value


def form_of(result: Any) -> Any:
    """The dtypes, static sizes and types of an inferred result, for `check_form` to assert at run time."""
    if isinstance(result, Several):
        return [form_of(item) for item in result.items]
    if isinstance(result, Result):
        return result.meta.dtype, *[size if type(size) is int else None for size in result.meta.shape]
    return type(result)


def check_form(result: Any, form: Any) -> None:
    if isinstance(form, list):
        assertions.holds(len(result) == len(form))
        for pair in zip(result, form):
            check_form(*pair)
    elif isinstance(form, tuple):
        dtype, *sizes = form
        assertions.holds(result.dtype is dtype and result.dim() == len(sizes))
        assertions.holds(all(size in (None, actual) for size, actual in zip(sizes, result.shape)))
    else:
        assertions.holds(type(result) is form)


def in_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """A copy of `tensor` with its axes in this memory order. It gives compiled code the real strides."""
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
