"""torch's value types, and the ways to make a tensor that are not plain operations."""

from __future__ import annotations

import math
from typing import Any

import torch

from ...core import _torch
from ...core import plugin_api as api
from ...core.protocol import attributes, calls, folding, operators
from ...core.tensors import operations
from ...core.tensors.operations import call_operation
from ...variables import (
    ClassVariable,
    ObjectVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.values import FALSE, NONE
from ..python.scalars import fold_functions, fold_methods
from . import numpy_interop, subclasses
from .operators import operation

table = api.ModelTable()

table.represent(
    api.VariableKind(constant=True, pinned=True),
    torch.dtype,
    torch.layout,
    torch.memory_format,
    torch.qscheme,
)
table.represent(api.VariableKind(constant=True), torch.device, torch.finfo, torch.iinfo)
table.represent(
    api.VariableKind(pinned=True),
    _torch.OperatorBase,
    _torch.OpOverloadPacket,
    _torch.CustomOpDef,
)
fold_methods(table, torch.dtype, torch.layout, torch.memory_format, torch.device, torch.finfo, torch.iinfo)
fold_functions(table, torch.device, torch.finfo, torch.iinfo)
table.add(_torch.log_api_usage_once, lambda t, event, /: None)


@table.model(_torch.parse_to)
def _parse_to(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
    if args and isinstance(args[0], TensorVariable):
        args = api.get_attribute(t, args[0], "device"), api.get_attribute(t, args[0], "dtype"), *args[1:]
    return folding.fold(t, _torch.parse_to, args, kwargs)


@table.model(torch.Size)
def _size(t: api.Tracer, sizes: Variable | None = None, /) -> Variable:
    items = api.unpack(t, sizes) if sizes else []
    for index, item in enumerate(items):
        if attributes.lookup(t, item.cls, "__index__") is None:
            raise api.error(
                t,
                TypeError,
                f"torch.Size() takes an iterable of 'int' (item {index} is '{attributes.type_name(item)}')",
            )
    return TupleVariable(torch.Size, tuple([operators.index(t, item) for item in items]))


@table.model(torch.Size.__getitem__)
def _size_item(t: api.Tracer, self: TupleVariable, index: Variable, /) -> Variable:
    found = calls.call_native(t, tuple.__getitem__, [self, index], {})
    return TupleVariable(torch.Size, found.items) if isinstance(found, TupleVariable) else found


table.polyfill(torch.Size.numel)(lambda self, /: math.prod(self))
table.polyfill(torch.Size.__add__)(
    lambda self, other, /: torch.Size((*self, *other)) if isinstance(other, tuple) else NotImplemented
)
table.polyfill(torch.Size.__radd__)(
    lambda self, other, /: torch.Size((*other, *self)) if isinstance(other, tuple) else NotImplemented
)
table.polyfill(torch.Size.__mul__, torch.Size.__rmul__)(
    lambda self, count, /: torch.Size(tuple(self) * count)
)
table.polyfill(torch.Size.__repr__)(lambda self, /: f"torch.Size({list(self)})")
table.polyfill(torch.Size.__reduce__)(lambda self, /: (torch.Size, (tuple(self),)))
for _name in {"__hash__", *[op.method for op in operators.COMPARISONS.values()]} & vars(torch.Size).keys():
    table.add(vars(torch.Size)[_name], lambda t, /, *args, name=_name: api.call(t, vars(tuple)[name], *args))


def _leaves(data: Variable) -> list[Variable]:
    items = getattr(data, "items", None) if data.cls in (list, tuple, torch.Size) else None
    return [data] if items is None else [leaf for item in items for leaf in _leaves(item)]


def from_numbers(data: Any, **options: Any) -> torch.Tensor:
    """Build a tensor from nested numbers like `torch.tensor`, but keep symbolic ints symbolic."""
    return _torch.tensor_by_steps(data, **options)  # type: ignore[no-any-return]


def _add_tensor_maker(function: Any) -> None:
    plain = operation(function, function.__name__)

    @table.model(function)
    def model(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        leaves = _leaves(args[0]) if len(args) == 1 and not t.recording.function_modes else []
        is_symbolic = any(type(leaf) is SymNumberVariable and leaf.cls is int for leaf in leaves)
        if (
            not is_symbolic
            or kwargs.keys() - {"dtype", "device"}
            or any(leaf.cls not in (int, float) for leaf in leaves)
        ):
            return plain(t, *args, **kwargs)
        try:
            made: Any = call_operation(t, from_numbers, args, kwargs)
        except (api.Unsupported, api.Raised):
            return plain(t, *args, **kwargs)
        made.node.run = function
        return made  # type: ignore[no-any-return]


_add_tensor_maker(torch.tensor)
_add_tensor_maker(torch.as_tensor)

_LEGACY_TYPES: list[Any] = [cls for cls in _torch.tensor_classes if not cls.is_sparse]
for _cls in torch.Tensor, *_LEGACY_TYPES:
    table.add(_cls, operation(_cls, _cls.__name__))


@table.model(type(torch.FloatTensor).__instancecheck__)
def _is_of_legacy_type(t: api.Tracer, cls: ClassVariable, obj: Variable, /) -> Variable:
    if not isinstance(obj, TensorVariable):
        return FALSE
    return api.from_python(
        t,
        folding.scalar(t, api.call_method(t, obj, "type")) == f"{cls.real.__module__}.{cls.real.__name__}",
    )


@table.polyfill(torch.autograd.Variable)
def _variable(data: Any = None, requires_grad: bool = False, volatile: bool = False) -> Any:
    if data is not None and not isinstance(data, torch.Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(data).__name__}")
    made = torch.empty(0) if data is None else data.detach()
    return made.requires_grad_() if requires_grad else made


if _torch.has("is_fake_tensor"):
    table.add(_torch.is_fake_tensor, lambda t, tensor: api.from_python(t, False))


@table.model(_torch.make_subclass)
def _make_subclass(
    t: api.Tracer, cls: ClassVariable, data: Variable, require_grad: Variable = FALSE, /
) -> Variable:
    if cls.real is not torch.nn.Parameter:
        return _leaf_of_class(t, cls, data, require_grad)
    made = api.call_method(t, data, "detach")
    assert isinstance(made, TensorVariable)
    made.node.run = _parameter
    if api.truth(t, require_grad):
        reason = "A Parameter is made inside the function, which only the eager backend can do."
        api.eager_only(t, api.Unsupported(reason, "Make it in __init__."))
        api.call_method(t, made, "requires_grad_")
    made.cls = torch.nn.Parameter
    return made


def _leaf_of_class(t: api.Tracer, cls: ClassVariable, data: Variable, needs_grad: Variable) -> Variable:
    if api.truth(t, needs_grad):
        raise api.Unsupported(f"A {cls.real.__name__} that requires grad is made.", "Make it outside.")
    return subclasses.as_subclass(t, api.call_method(t, data, "detach"), cls)


def _parameter(data: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(data.detach(), requires_grad=False)


# For each outside NumPy array: the tensors that alias it.
TENSORS_ON: api.Knowledge[list[Variable]] = api.Knowledge(lambda t: [])
_from_inside_array = operation(torch.from_numpy, "from_numpy")


@table.model(torch.from_numpy)
def _from_numpy(t: api.Tracer, array: Variable, /) -> Variable:
    if numpy_interop.is_made_by_graph(array) and array.cls.__name__ == "ndarray":
        return api.call(t, numpy_interop.tensor_on, array)
    if not isinstance(array, ObjectVariable) or array.source is None:
        return (
            api.call(t, torch.as_tensor, array)
            if array.cls.__name__ == "ndarray"
            else _from_inside_array(t, array)
        )
    if array.cls.__name__ != "ndarray":
        raise api.error(t, TypeError, f"expected np.ndarray (got {attributes.type_name(array)})")
    TENSORS_ON.of(t, array).append(tensor := api.query(t, torch.from_numpy, array))
    return api.call_method(t, tensor, "detach")


def _settings(lazy: torch.Tensor) -> tuple[Any, ...]:
    return lazy.dtype, lazy.device, lazy.requires_grad


@table.model(torch.nn.UninitializedParameter.materialize)
def _materialize(
    t: api.Tracer, self: TensorVariable, /, shape: Variable, device: Variable = NONE, dtype: Variable = NONE
) -> None:
    """The model of `UninitializedParameter.materialize`, which gives a lazy parameter its shape.

    The real parameter gets it when the graph runs, like any other mutation of a tensor.
    """
    refusal = api.Unsupported("A lazy parameter is materialised.", "Run the module once before tracing it.")
    if self.source is None or t.recording.in_subgraph:
        raise refusal
    api.eager_only(t, refusal)
    own_dtype, own_device, requires_grad = api.unpack(t, api.query(t, _settings, self))
    options = {
        "dtype": own_dtype if operators.is_none(dtype) else dtype,
        "device": own_device if operators.is_none(device) else device,
    }
    like: Any = api.call(t, torch.empty, shape, **options)
    operations.materialize(t, self, like, api.truth(t, requires_grad))
    self.cls = self.cls.cls_to_become  # type: ignore[attr-defined]


def _add_result_type(cls: Any) -> None:
    @table.model(cls)
    def model(t: api.Tracer, sequence: Variable, /) -> Variable:
        items = api.unpack(t, sequence)
        folding.Bridge(t).run(cls, [None] * len(items))
        return TupleVariable(cls, tuple(items))

    table.polyfill(cls.__repr__)(_result_repr)


def _result_repr(self: Any, /) -> str:
    fields = ",\n".join([f"{name}={item!r}" for name, item in zip(self.__match_args__, self)])
    return f"torch.return_types.{type(self).__name__}(\n{fields})"


for _cls in torch.return_types.all_return_types:
    _add_result_type(_cls)
