"""Models of a tensor's attributes, and of methods such as `size` and `__iter__` that are not just a node."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import torch

from ...core import _torch
from ...core import plugin_api as api
from ...core.heap.identity import ask_which, make_twins, require_known_identity
from ...core.ir import metadata
from ...core.protocol import keys, numbers, operators
from ...core.tensors import operations
from ...core.tensors.inputs import meta_of
from ...core.tensors.operations import call_operation
from ...variables import (
    ConstantVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.values import NONE
from ..python.ranges import counting
from . import grad_nodes, subclasses
from .function_modes import through_modes
from .operators import is_patched, operation, require_known_layout

table = api.ModelTable()
Base: Any = _torch.TensorBase
Tensor: Any = torch.Tensor


def _add_field(name: str, get: Callable[..., Any] | None, set_: Callable[..., None] | None = None) -> None:
    field = vars(Base)[name]

    def set_plain(t: api.Tracer, tensor: Variable, value: Variable | None) -> None:
        if name == "grad" and value is NONE and not isinstance(tensor, TensorVariable):
            return subclasses.clear_grad(t, tensor)
        if not isinstance(tensor, TensorVariable):
            raise api.Unsupported(f"`{name}` of a tensor subclass is assigned to.")
        cast(Any, set_)(t, tensor, value)

    table.add(field, api.Field(get and through_modes(field.__get__, get), set_ and set_plain))


def _add_method(method: Any, model: Callable[..., Any]) -> None:
    table.add(method, through_modes(method, model))


def shape_of(t: api.Tracer, tensor: TensorVariable) -> TupleVariable:
    meta = tensor.meta or meta_of(t, tensor)
    if meta.symbolic:
        return TupleVariable(torch.Size, tuple([numbers.from_symbolic(t, size) for size in meta.shape]))
    return TupleVariable(torch.Size, tuple(map(ConstantVariable, meta.shape)))


_FROM_META: dict[str, Callable[[Any], Any]] = {
    "dtype": lambda meta: meta.dtype,
    "device": lambda meta: meta.device,
    "layout": lambda meta: meta.layout,
    "ndim": lambda meta: len(meta.shape),
    "itemsize": lambda meta: meta.dtype.itemsize,
    "is_sparse": lambda meta: meta.layout is torch.sparse_coo,
    "is_sparse_csr": lambda meta: meta.layout is torch.sparse_csr,
    **{f"is_{kind}": lambda meta: False for kind in ("nested", "quantized", "mkldnn")},
    **{
        f"is_{device}": lambda meta, device=device: meta.device.type == device
        for device in "cpu cuda meta mps xpu xla mtia ipu maia vulkan".split()
    },
}
for _name, _read in _FROM_META.items():
    _add_field(_name, lambda t, tensor, read=_read: ConstantVariable(read(tensor.meta or meta_of(t, tensor))))
_add_field("shape", shape_of)
_add_field("nbytes", lambda t, tensor: api.call(t, _byte_count, tensor))


def _view_by_name(name: str, t: api.Tracer, tensor: TensorVariable) -> Variable:
    if is_patched(t, name):
        return call_operation(t, vars(Base)[name].__get__, [tensor], {})
    return call_operation(t, getattr, [tensor, ConstantVariable(name)], {})


for _name in "T", "mT", "H", "mH", "real", "imag":
    _add_field(_name, functools.partial(_view_by_name, _name))


def _byte_count(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


_any_size = operation(Base.size, "size", method=True)


@table.model(Base.size)
def _size(t: api.Tracer, self: TensorVariable, /, *args: Variable, **kwargs: Variable) -> Variable:
    if not (kwargs or t.recording.function_modes):
        shape = meta_of(t, self).shape
        if not args:
            return shape_of(t, self)
        if (
            len(args) == 1
            and type(args[0]) is ConstantVariable
            and args[0].cls is int
            and -len(shape) <= args[0].value < len(shape)
        ):
            return numbers.from_symbolic(t, shape[args[0].value])
    return _any_size(t, self, *args, **kwargs)


_add_method(Base.dim, lambda t, self, /: ConstantVariable(len(meta_of(t, self).shape)))


def _autograd_flag(t: api.Tracer, tensor: TensorVariable, name: str) -> Variable:
    """Read `requires_grad` or `is_leaf` of `tensor`: a constant, or a node if it may differ between runs."""
    meta = meta_of(t, tensor)
    if not (meta.path_dependent and meta.requires_grad):
        return ConstantVariable(getattr(meta, name))
    reason = "Whether this tensor requires grad is only known when the graph runs."
    if tensor.cases is not None:
        ask_which(tensor, reason)
    refusal = api.DataDependent(reason, "Use `treetrace.trace`.")
    return api.GraphValue.of_call(t, getattr, tensor, name, pure=True, refusal=refusal).as_number(bool)


def _from_outside(t: api.Tracer, tensor: TensorVariable) -> bool:
    """Whether `tensor` is an outside tensor whose autograd state the call has not changed."""
    return (
        tensor.source is not None
        and meta_of(t, tensor).requires_grad == tensor.real.requires_grad
        and id(tensor) not in t.heap.mutated
    )


def _is_leaf(t: api.Tracer, tensor: TensorVariable) -> Variable:
    if _from_outside(t, tensor):
        return api.query(t, Base.is_leaf.__get__, tensor)
    if tensor.ambiguous and meta_of(t, tensor).requires_grad:
        require_known_identity(tensor)
    return _autograd_flag(t, tensor, "is_leaf")


def _grad_fn(t: api.Tracer, tensor: TensorVariable) -> Variable:
    return api.call(t, _unless_leaf, _is_leaf(t, tensor), grad_nodes.node_of(t, tensor))


def _unless_leaf(is_leaf: bool, node: Any) -> Any:
    return None if is_leaf else node


def _base(t: api.Tracer, tensor: TensorVariable) -> Variable:
    if tensor.source is not None:
        return api.query(t, Base._base.__get__, tensor)
    require_known_identity(tensor)
    require_known_layout(t, tensor)
    outer = tensor.base and tensor.base.source and _base(t, tensor.base)
    return outer if isinstance(outer, TensorVariable) else tensor.base or NONE


def _set_requires_grad(t: api.Tracer, tensor: TensorVariable, value: Variable | None) -> None:
    api.call_method(t, tensor, "requires_grad_", value or NONE)


def _require_between_passes(t: api.Tracer) -> None:
    if t.recording.in_backward:
        raise api.Unsupported("A hook uses `.grad` in the middle of a backward pass.")


def _grad(t: api.Tracer, tensor: TensorVariable) -> Variable:
    _require_between_passes(t)
    return api.get_slot(t, tensor, Base.grad) or NONE


def _set_grad(t: api.Tracer, tensor: TensorVariable, value: Variable | None) -> None:
    _require_between_passes(t)
    if isinstance(value, TensorVariable):
        mine, theirs = meta_of(t, tensor), meta_of(t, value)
        if (str(mine), mine.device) != (str(theirs), theirs.device) or value is tensor:
            raise api.Unsupported(f"A tensor {mine} is given the gradient {theirs}.")
    elif value is not None and not operators.is_none(value):
        raise api.error(
            t,
            TypeError,
            f"assigned grad expected to be a Tensor or None but got grad of type {value.cls.__name__}",
        )
    api.set_slot(t, tensor, Base.grad, value or NONE)


def _set_data(t: api.Tracer, tensor: TensorVariable, value: Variable | None) -> None:
    if value is tensor:
        return
    refusal = api.Unsupported(
        "`.data` is assigned to.", "Write in place instead: `with torch.no_grad(): x.copy_(y)`."
    )
    if not isinstance(value, TensorVariable) or t.recording.in_subgraph:
        raise refusal
    api.eager_only(t, refusal)
    old, new = meta_of(t, tensor), meta_of(t, value)
    if old.device.type != new.device.type or old.layout is not new.layout:
        raise api.Unsupported("`.data` is given a tensor of another kind.")
    operations.replace_data(t, tensor, value)


_add_field(
    "requires_grad",
    lambda t, tensor: _autograd_flag(t, tensor, "requires_grad"),
    _set_requires_grad,
)
_add_field("is_leaf", _is_leaf)
_add_field("grad_fn", _grad_fn)
_add_field("_base", _base)
_add_field("grad", _grad, _set_grad)
_add_field("_grad", _grad, _set_grad)
_add_field("data", functools.partial(_view_by_name, "data"), _set_data)
table.add(Tensor.__hash__, lambda t, self, /: ConstantVariable(keys.identity_hash(t, self) << 4))

_any_type = operation(Base.type, "type", method=True)


@table.model(Base.type)
def _type(t: api.Tracer, self: TensorVariable, /, *args: Variable, **kwargs: Variable) -> Variable:
    """The model of `Tensor.type`. Without an argument it names the legacy type of the tensor."""
    if args or kwargs:
        return _any_type(t, self, *args, **kwargs)
    meta = meta_of(t, self)
    if meta.layout in metadata.COMPRESSED:
        raise api.UnsupportedValue("The legacy type of a compressed tensor is asked for.")
    name = torch.empty(0, dtype=meta.dtype).type().rpartition(".")[2]
    parts: Any = (
        "torch",
        meta.device.type != "cpu" and meta.device.type,
        meta.layout is not torch.strided and "sparse",
        name,
    )
    return ConstantVariable(".".join(filter(None, parts)))


_any_contiguous = operation(Base.contiguous, "contiguous", method=True)


@table.model(Base.contiguous)
def _contiguous(t: api.Tracer, self: TensorVariable, /, *args: Variable, **kwargs: Variable) -> Variable:
    result = _any_contiguous(t, self, *args, **kwargs)
    if isinstance(result, TensorVariable) and result is not self and meta_of(t, self).path_dependent:
        make_twins(result, [self])  # Whether it is a copy depends on the data.
    return result


@table.model(Tensor.__len__)
def _length(t: api.Tracer, self: TensorVariable, /) -> Variable:
    shape = meta_of(t, self).shape
    if not shape:
        raise api.error(t, TypeError, "len() of a 0-d tensor")
    return numbers.from_symbolic(t, shape[0])


def _rows(tensor: torch.Tensor) -> Any:
    return counting(iter(()), 0, tensor.shape[0], 1, functools.partial(tensor.select, 0))


@table.model(Tensor.__iter__)
def _iterate(t: api.Tracer, self: TensorVariable, /) -> Variable:
    length: Any = next(iter(meta_of(t, self).shape), 0)
    if numbers.is_unknown(t, numbers.from_symbolic(t, length)):
        return api.call(t, _rows, self)
    return api.call_original(t, Tensor.__iter__, self)


def _add_text(method: Any, function: Callable[..., str]) -> None:
    def model(t: api.Tracer, self: TensorVariable, /, *args: Variable) -> Variable:
        return api.runtime_text(t, method if is_patched(t, method.__name__) else function, self, *args)

    table.add(method, model)


_add_text(Tensor.__repr__, repr)
_add_text(Tensor.__format__, format)
