"""Models of `Tensor.numpy`, and of tensor operations on NumPy arrays whose data is unknown while tracing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...core import _torch
from ...core import plugin_api as api
from ...core.protocol import attributes, folding
from ...core.tensors.inputs import meta_of
from ...variables import BoxedVariable, ObjectVariable, OpaqueVariable, TensorVariable, Variable
from ...variables.values import FALSE, NOT_IMPLEMENTED
from ..higher_order.nesting import transforms
from .function_modes import through_modes

table = api.ModelTable()
_COPYING = {"tensor", "new_tensor"}
_SHARING = {"as_tensor", "asarray"}
_ARITHMETIC = {"__add__", "__sub__", "__mul__", "__truediv__", "__matmul__"}


def is_made_by_graph(value: Variable) -> bool:
    """Whether `value` is a NumPy array or scalar that the graph computes.

    A `BoxedVariable` among those is from `Tensor.numpy`, and aliases the tensor that it holds.
    """
    return value.cls.__module__ == "numpy" and type(value) in (OpaqueVariable, BoxedVariable)


def is_outside_array(value: Variable) -> bool:
    is_array = value.cls.__module__ == "numpy" and value.cls.__name__ == "ndarray"
    return is_array and isinstance(value, ObjectVariable) and value.source is not None


def tensor_on(array: Any) -> Any:
    """`torch.from_numpy` of an array that the graph makes. A stub, which the NumPy plugin models."""


def _as_array(t: api.Tracer, self: Variable, /, *, force: Variable = FALSE) -> Variable:
    import numpy

    assert isinstance(self, TensorVariable)
    if api.truth(t, force):
        self = api.call(t, _forced, self)
    meta = meta_of(t, self)  # type: ignore[arg-type]
    if meta.path_dependent or transforms.get() or meta.layout is not torch.strided:
        raise api.UnsupportedValue("`numpy` is called on a tensor whose memory is not plainly its own.")
    with torch.set_grad_enabled(t.recording.modes.grad):
        like = torch.empty(0, dtype=meta.dtype, device="cpu" if meta.device.type == "cpu" else "meta")
        if meta.conj or meta.neg or like.is_meta:
            raise api.UnsupportedValue("`numpy` is called on a lazy conjugate, or on another device.")
        folding.Bridge(t).run(like.requires_grad_(meta.requires_grad).numpy)
    return BoxedVariable(numpy.ndarray, api.call_method(t, self, "detach"))


def _forced(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg()


table.add(_torch.TensorBase.numpy, through_modes(_torch.TensorBase.numpy, _as_array))


def _copied(tensor: torch.Tensor, requires_grad: bool = False, **options: Any) -> torch.Tensor:
    return torch.as_tensor(tensor, **options).clone().requires_grad_(requires_grad)


def _copied_like(like: torch.Tensor, tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    return _copied(tensor, **{"dtype": like.dtype, "device": like.device, **options})


def _of_type(cls: Any, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(cls(0).dtype)


def with_tensors(
    t: api.Tracer,
    function: Any,
    name: str,
    model: Callable[..., Variable],
    args: Sequence[Variable],
    kwargs: dict[str, Variable],
) -> Variable | None:
    """Trace a tensor operation that has a NumPy operand, by converting that to a tensor or a Python number.

    None if there is no such operand, or if the conversion could change the result.
    """
    places = [place for place, arg in enumerate(args) if is_made_by_graph(arg) or is_outside_array(arg)]
    if not places:
        return None
    given, value = list(args), args[places[0]]
    if value.cls.__name__ != "ndarray" and name not in _COPYING | _SHARING:
        if value.cls.__name__ == "bool" or name.endswith("item__") and "int" not in value.cls.__name__:
            return None
        given[places[0]] = api.call_method(t, value, "item")
        return model(t, *given, **kwargs)
    if name.startswith("__i") and f"__{name[3:]}" in _ARITHMETIC:
        return NOT_IMPLEMENTED
    array = value if value.cls.__name__ == "ndarray" else api.call_method(t, value, "__array__")
    try:
        tensor: Any = api.call(t, torch.from_numpy, array)
    except api.Raised:
        if name in _COPYING | _SHARING:
            raise
        return None
    given[places[0]] = tensor
    if name in _COPYING and places == [len(args) - 1]:
        helper = _copied if name == "tensor" else _copied_like
        return api.call(t, helper, *given, **kwargs)
    if isinstance(function, type) and len(args) == 1 and not kwargs and tensor.meta.shape:
        cls = attributes.class_of(t, Variable(function))
        return api.call(t, _of_type, cls, tensor)
    is_index = name in ("__getitem__", "__setitem__") and places[0] == 1 and bool(tensor.meta.shape)
    if name in _SHARING or is_index or (name in _ARITHMETIC and _promote_alike(t, given[0], tensor, name)):
        return model(t, *given, **kwargs)
    return None


def _promote_alike(t: api.Tracer, first: Any, second: TensorVariable, name: str) -> bool:
    """Whether torch's operator `name` on these two tensors gives what NumPy's would.

    When `second` is really an array, NumPy does the arithmetic, by its own rules of promotion.
    """
    metas = meta_of(t, first), second.meta
    if metas[0].requires_grad or metas[0].device.type != "cpu" or not all(meta.shape for meta in metas):
        return False
    dtypes = {meta.dtype for meta in metas}
    if len(dtypes) > 1 and name == "__matmul__":
        return False
    return dtypes <= {torch.float32, torch.float64} or (dtypes == {torch.int64} and name != "__truediv__")
