"""What is known about a tensor without its data."""

from __future__ import annotations

import math
from typing import Any

import attrs
import torch

from ...variables.values import tick

COMPRESSED = torch.sparse_csr, torch.sparse_csc
_MOST_METAS = 50_000
_static: dict[tuple[Any, ...], TensorMeta] = {}


def hint_of(size: Any) -> int | None:
    """The value of a size in the call that was traced. None if only the data decides it."""
    return size if type(size) is int else size.node.hint


def general_hint_of(size: Any) -> int | None:
    """Like `hint_of`, but with 2 for each symbol that is 0 or 1 now and may be more in other calls.

    Sizes of 0 and 1 would hide the differences between strides.
    """
    if (hint := hint_of(size)) is None or type(size) is int:
        return hint
    env, expression = size.node.shape_env, size.node.expr
    values = {symbol: env.backed_var_to_val.get(symbol, 2) for symbol in expression.free_symbols}
    thin = [symbol for symbol in values if symbol in env.thin and values[symbol] < 2]
    return size.node.pytype(expression.xreplace(values | dict.fromkeys(thin, 2))) if thin else hint


@attrs.frozen(eq=False)
class TensorMeta:
    """A tensor's shape, strides, dtype, device and flags. Sizes and strides are ints or SymInts.

    Instances are interned, so that the keys of the inference memo hash by identity.
    """

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool
    layout: torch.layout = torch.strided
    conj: bool = False
    neg: bool = False
    inference: bool = False
    path_dependent: bool = False  # Its strides and requires_grad are those of one branch out of several.
    symbolic: bool = False

    @property
    def typical_bytes(self) -> int:
        """A tensor's bytes in the call that was traced. A size that only the data decides counts as 1."""
        return (
            math.prod(1 if (n := hint_of(size)) is None else n for size in self.shape) * self.dtype.itemsize
        )

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


@attrs.frozen(eq=False)
class Wrapped:
    """A node's value for a `__torch_dispatch__` wrapper subclass: only its class and autograd flags."""

    cls: type
    requires_grad: bool
    is_leaf: bool = False


@attrs.define(eq=False, weakref_slot=False)
class Storage:
    """The alias set of traced tensors: those that may share memory have the same Storage."""

    constant: bool = False
    views: list[tuple[Any, bool]] | None = (
        None  # Those with no history, each with the grad mode it was made in.
    )
    written: bool = False
    has_views: bool = False
    born: int = attrs.field(factory=tick)  # When it was made. Zero if a subgraph may be given it.
    # A compiler's branch or loop gives copies. This is one, made before the node with serial `since`.
    may_be: tuple[Storage, ...] = ()
    since: int = -1
    split_at: int | None = None  # From this serial on, some tensors with this storage are such copies.
    # Those of a branch's results that have the same node as such a tensor.
    also: frozenset[Storage] = frozenset()

    def memories(self) -> set[Storage]:
        """This storage and all that it may alias in plain Python, as the result of a branch or loop."""
        found, pending = {self}, [self]
        while pending:
            for other in set(pending.pop().may_be) - found:
                found.add(other)
                pending.append(other)
        return found


def intern_static(fields: tuple[Any, ...]) -> TensorMeta:
    meta = _static.get(fields)
    if meta is None:
        if len(_static) >= _MOST_METAS:
            _static.clear()
        meta = _static[fields] = TensorMeta(*fields)
    return meta


def fields_of(tensor: torch.Tensor, path_dependent: bool = False) -> tuple[Any, ...]:
    layout = tensor.layout
    strides = tensor.stride() if layout is torch.strided else ()
    flags = tensor.is_conj(), tensor.is_neg(), tensor.is_inference(), path_dependent
    return (
        tuple(tensor.shape),
        strides,
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        tensor.is_leaf,
        layout,
        *flags,
    )


def contiguous_strides(shape: Any) -> tuple[Any, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step = step * (max(size, 1) if type(size) is int else size)
    return tuple(reversed(strides))


def numel(meta: TensorMeta) -> Any:
    return math.prod(meta.shape)


def strides_in_order(shape: Any, order: list[int]) -> tuple[Any, ...]:
    """The strides of a dense tensor whose axes lie in memory in this order, the outermost first."""
    strides = dict(zip(order, contiguous_strides([shape[axis] for axis in order])))
    return tuple(strides[axis] for axis in range(len(shape)))


def order_of(meta: TensorMeta) -> list[int]:
    """The axes in the order in which they lie in memory. The strides must be static."""
    return sorted(range(len(meta.shape)), key=lambda axis: (-meta.strides[axis], meta.shape[axis] == 1))


def span_of(tensor: torch.Tensor) -> int:
    """How many elements of storage a tensor spans, from its first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return last + 1 if tensor.numel() else 0


def extent_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses at which a tensor's memory starts and stops."""
    return tensor.data_ptr(), tensor.data_ptr() + span_of(tensor) * tensor.element_size()
