"""Models of tensor operations, which are recognised by where torch defines them, not by a list."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any, cast

import torch

from ...core import _torch
from ...core import plugin_api as api
from ...core.control import checks
from ...core.custom_op_state import require_current_state
from ...core.heap import library_settings
from ...core.heap.identity import ask_which
from ...core.protocol import attributes, numbers
from ...core.protocol.operators import BINARY, COMPARISONS
from ...core.sizes import shapes
from ...core.tensors import inputs
from ...core.tensors.operands import NotAnOperand
from ...core.tensors.operations import call_operation
from ...variables import (
    ConstantVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.values import NOT_IMPLEMENTED
from ..higher_order.nesting import transforms
from . import function_modes, numpy_interop, scalar_lists

_NAMESPACES = (
    _torch.nn_functions,
    _torch.fft_functions,
    _torch.linalg_functions,
    _torch.special_functions,
    _torch.sparse_functions,
)

# These answer from metadata. Any other operation that gives a number gives it when the graph runs.
_LAYOUT_QUERIES = {"stride", "is_contiguous", "dim_order"}
_QUERIES = _LAYOUT_QUERIES | set(
    """
    size numel nelement dim ndimension element_size is_floating_point is_complex is_signed is_conj is_neg
    is_inference is_same_size get_device result_type can_cast promote_types has_names dense_dim
    broadcast_shapes is_distributed cudnn_is_acceptable _use_cudnn_rnn_flatten_weight
    _is_functional_tensor
    _has_compatible_shallow_copy_type
    """.split()
)
# These reach what a graph does not hold: memory, the autograd engine, or Python objects.
_BEYOND_A_GRAPH = set(
    """
    data_ptr storage untyped_storage _typed_storage storage_type __array__ __dlpack__ __reduce_ex__
    __setstate__ register_post_accumulate_grad_hook apply_ map_ map2_ set_ share_memory_
    is_shared is_set_to _is_view from_file frombuffer __dir__ _make_wrapper_subclass
    module_load
    """.split()
)

_OPERATORS: dict[str, tuple[Callable[..., Any], bool]] = {
    "__neg__": (operator.neg, False),
    "__invert__": (operator.invert, False),
    "__getitem__": (operator.getitem, False),
    "__setitem__": (operator.setitem, False),
    **{op.in_place or op.method: (op.function, False) for op in (*BINARY.values(), *COMPARISONS.values())},
    **{op.reflected: (op.function, True) for op in BINARY.values() if not op.in_place},
}
# Each function that Tensor has as a method, with its name there. An operator's name outranks an alias.
_METHOD_NAMES = {
    id(member): name
    for name, member in sorted(vars(torch.Tensor).items(), key=lambda item: item[0] in _OPERATORS)
    if callable(member)
}


def model_for(target: Any) -> Callable[..., Variable] | None:
    kind = type(target)
    if kind is types.BuiltinFunctionType:
        if getattr(_torch.VariableFunctions, target.__name__, None) is target or any(
            target.__self__ is space for space in _NAMESPACES
        ):
            return operation(target, target.__name__)
    elif kind is types.MethodDescriptorType or kind is types.WrapperDescriptorType:
        if target.__objclass__ is _torch.TensorBase:
            return operation(target, target.__name__, method=True)
    elif kind is types.FunctionType:
        if (
            target.__globals__.get("__name__") in _torch.patches.PYTHON_MODULES
            and "handle_torch_function" in target.__code__.co_names
        ):
            name = _METHOD_NAMES.get(id(target))
            return operation(target, name or target.__name__, method=name is not None)
    elif issubclass(kind, _torch.OpOverload | _torch.OpOverloadPacket):
        return _registered(target, str(target))
    elif kind is _torch.CustomOpDef:
        return _registered((definition := _torch.CustomOp(target)).op, definition.name)
    return None


def _registered(op: Any, name: str) -> Callable[..., Variable]:
    plain = operation(op, name)

    def model(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        require_current_state(t, op)
        return plain(t, *args, **kwargs)

    return model


def operation(function: Any, name: str, method: bool = False) -> Callable[..., Variable]:
    is_python, query = type(function) is types.FunctionType, name in _QUERIES
    symbol, reflected = _OPERATORS.get(name, (None, False)) if method else (None, False)
    by_name = name if method else function
    ordinary = not (
        is_python or query or symbol or name in _BEYOND_A_GRAPH or name.startswith(("squeeze", "retain_grad"))
    )
    takes_scalars = name in scalar_lists.NAMES

    def model(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        if t.recording.function_modes:
            return function_modes.dispatch(t, function, model, args, kwargs)
        if patched := t.recording.modes.ambient.patched:
            in_the_way = _torch.patches.used_by_torch if t.options.standalone else _torch.patches.of_tensors
            for used in in_the_way(patched)[:1]:
                reason = f"`{used}` has been replaced, and a compiler would call that in its own code."
                api.eager_only(
                    t, api.UnsupportedOperation(reason, "Undo the patch, or use `treetrace.trace`.")
                )
        if takes_scalars and (rewritten := scalar_lists.with_tensor_scalars(t, name, args)) is not None:
            return rewritten
        if not ordinary:
            if name in _BEYOND_A_GRAPH:
                raise api.UnsupportedCall(
                    f"`{name}` reaches beneath a tensor, where a graph cannot follow.",
                    "Do this outside the traced function.",
                )
            if name in _LAYOUT_QUERIES:
                if name != "dim_order" and args and _has_run_time_layout(t, function, name, args, kwargs):
                    return _ask_at_run_time(t, function, name, args, kwargs)
                require_known_layout(t, args[0])
                return _checked_answer(t, function, name, args, kwargs)
            elif name == "__getitem__" and len(args) == 2 and (selected := _select_at_run_time(t, *args)):
                return model(t, *selected) if selected[1:] else selected[0]
            elif name == "__getitem__" and transforms.get() and _are_positions(t, args[1:]):
                return call_operation(t, _gathered, args, kwargs, operator.getitem)
            elif name == "__setitem__" and len(args) == 3 and (selected := _select_at_run_time(t, *args[:2])):
                return model(t, selected[0], [*selected, ConstantVariable(...)][1], args[2])
            elif name == "retain_grad":
                t.recording.has_own_gradients |= t.recording.in_subgraph or args[0].source is not None
                t.recording.retained.append(cast(TensorVariable, args[0]))
                api.eager_only(
                    t,
                    api.UnsupportedOperation(
                        "A compiled graph keeps no gradient of an inner tensor.", "Use `treetrace.trace`."
                    ),
                )
            elif name.startswith("squeeze"):
                _decide_ones(t, args, kwargs)
            # As one node, it could call a patch that the trace does not see.
            if is_python and (t.thread.frame is None or library_settings.has_patches(t)):
                return api.call_original(t, function, *args, **kwargs)
        try:
            if method and args and (_may_override(args[0], name) or is_patched(t, name)):
                return call_operation(t, function, args, kwargs, _unbound(function), query=query)
            if symbol is not None and not kwargs and (not reflected or type(args[-1]) is not TensorVariable):
                return call_operation(t, function, args, kwargs, symbol, reflected=reflected)
            return call_operation(t, function, args, kwargs, by_name, query=query)
        except (NotAnOperand, api.DataDependent, api.UnsupportedOperation) as refusal:
            if isinstance(refusal, NotAnOperand):
                if symbol is not None and "item" not in name and _is_unrelated(t, args[-1]):
                    return NOT_IMPLEMENTED
                if (result := numpy_interop.with_tensors(t, function, name, model, args, kwargs)) is not None:
                    return result
            if not is_python:
                raise
        return api.call_original(t, function, *args, **kwargs)

    return model


def is_patched(t: api.Tracer, member: str) -> bool:
    """Whether the program has replaced `member` on Tensor or Parameter, so a node would call the patch."""
    patched = t.recording.modes.ambient.patched
    return bool(patched) and (f"Tensor.{member}" in patched or f"Parameter.{member}" in patched)


def _may_override(tensor: Variable, name: str) -> bool:
    """Whether the class or instance dict of `tensor` overrides the method `name`, as under `super()`."""
    if tensor.cls is not torch.Tensor and getattr(tensor.cls, name, None) is not getattr(
        torch.Tensor, name, None
    ):
        return True
    return tensor.source is not None and name in getattr(getattr(tensor, "real", None), "__dict__", ())


@functools.cache
def _unbound(method: Any) -> Callable[..., Any]:
    """Wrap a method of Tensor in a plain function, since fx would write it as a name that does not exist."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    call.__name__ = call.__qualname__ = f"tensor_{method.__name__}"
    return call


def _checked_answer(
    t: api.Tracer, function: Any, name: str, args: tuple[Variable, ...], kwargs: dict[str, Variable]
) -> Variable:
    """Answer a query on strides or contiguity from metadata, and check it in the graph for a computed tensor.

    The layout of such a tensor is only inferred. A compiler makes the layout that it infers.
    """
    answer = call_operation(t, function, args, kwargs, name, query=True)
    if args[0].source is None:
        api.check_in_graph(t, _check_answer, name, answer, *args, **kwargs)
    return answer


def _check_answer(name: str, answer: Any, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> None:
    api.holds(getattr(tensor, name)(*args, **kwargs) == answer, f"`{name}` was inferred wrongly.")


def _select_at_run_time(t: api.Tracer, tensor: Variable, index: Variable) -> list[Variable] | None:
    """Apply the first run-time int in `index` with `torch.select`, the only form that fake tensors take.

    Returns the selected tensor and the rest of the index, if any is left. None if there is no such int.
    """
    parts = list(index.items) if type(index) is TupleVariable else [index]
    for place, part in enumerate(parts):
        if type(part) is TensorVariable and _stands_for_an_int(t, part):
            part = checks.read_scalar(t, part, int)
        if type(part) is SymNumberVariable and part.cls is int and not numbers.is_settled(t, part):
            from_end = any(other.cls is types.EllipsisType for other in parts[:place])
            passed = parts[place + 1 :] if from_end else parts[:place]
            axes = sum(_axes_taken(t, other) for other in passed)
            selected = call_operation(
                t, torch.select, [tensor, ConstantVariable(-1 - axes if from_end else axes), part], {}
            )
            cast(TensorVariable, selected).node.run = _select_as_indexing
            rest = (*parts[:place], *parts[place + 1 :])
            return [selected, TupleVariable(tuple, rest)] if rest else [selected]
    return None


def _stands_for_an_int(t: api.Tracer, index: TensorVariable) -> bool:
    """Whether `index` is a 0-d integer tensor whose run-time value indexing uses as an int, giving a view.

    Under vmap, indexing gathers instead.
    """
    meta = inputs.meta_of(t, index)
    if transforms.get() or index.storage.constant:
        return False
    is_integer = meta.dtype in (torch.int8, torch.int16, torch.int32, torch.int64)
    return is_integer and not meta.shape and meta.device.type != "meta"


def _are_positions(t: api.Tracer, indices: tuple[Variable, ...]) -> bool:
    parts = [part for index in indices for part in (index.items if type(index) is TupleVariable else [index])]
    return bool(parts) and all(
        type(part) is TensorVariable and inputs.meta_of(t, part).dtype in (torch.int32, torch.int64)
        for part in parts
    )


def _gathered(tensor: torch.Tensor, index: Any) -> Any:
    """Index `tensor` by integer tensors with `aten.index`, as indexing does under vmap, with no `item()`."""
    return torch.ops.aten.index(tensor, list(index) if isinstance(index, tuple) else [index])


def _select_as_indexing(tensor: torch.Tensor, axis: int, index: int) -> torch.Tensor:
    """`tensor.select(axis, index)` written as indexing, since the two word their IndexError differently."""
    before = (slice(None),) * (axis % tensor.dim())
    return tensor[before + (index,)]


def _axes_taken(t: api.Tracer, index: Variable) -> int:
    if isinstance(index, TensorVariable) and inputs.meta_of(t, index).dtype in (torch.bool, torch.uint8):
        return len(index.meta.shape)
    if not (isinstance(index, TensorVariable) or index.cls in (int, slice, bool, types.NoneType)):
        raise api.DataDependent("An index has a run-time int beside a list.", "Make the list a tensor.")
    return int(index.cls not in (bool, types.NoneType))


def _is_unrelated(t: api.Tracer, other: Variable) -> bool:
    """Whether torch's argument parser would reject `other`, so that an operator returns NotImplemented."""
    claims = "__torch_function__", "__array__", "__index__", "__float__"
    return not issubclass(other.cls, list | tuple) and not any(
        attributes.lookup(t, other.cls, name) for name in claims
    )


def _has_run_time_layout(
    t: api.Tracer, function: Any, name: str, args: tuple[Variable, ...], kwargs: dict[str, Variable]
) -> bool:
    tensor = args[0]
    if not isinstance(tensor, TensorVariable):
        return False
    meta = inputs.meta_of(t, tensor)
    if meta.path_dependent or not (meta.symbolic and shapes.of(t).may_be_thin(meta, by_data=True)):
        return meta.path_dependent
    if name == "stride":
        return tensor.ambiguous  # It may be a tensor that was found to need no copy.
    return getattr(call_operation(t, function, args, kwargs, name, query=True), "value", None) is not True


def _ask_at_run_time(
    t: api.Tracer, function: Any, name: str, args: tuple[Variable, ...], kwargs: dict[str, Variable]
) -> Variable:
    """Add a node that asks a tensor for its `stride` or `is_contiguous`, where that depends on the data."""
    like = call_operation(t, function, args, kwargs, name, query=True)
    refusal = api.DataDependent(
        "The strides of this tensor depend on the data.", "Call .contiguous() without asking first."
    )
    answer = api.GraphValue.of_call(t, name, *args, kwargs=kwargs, pure=True, refusal=refusal)
    if like.cls is bool:
        return answer.as_number(bool)
    parts = list(map(answer.item, range(len(like.items)))) if isinstance(like, TupleVariable) else [answer]
    strides: list[Any] = [part.as_number(int) for part in parts]
    for stride in strides:
        shapes.of(t).restrict(stride.symbolic, 0)
    return TupleVariable(tuple, tuple(strides)) if like.cls is tuple else strides[0]


def require_known_layout(t: api.Tracer, tensor: Variable) -> None:
    if isinstance(tensor, TensorVariable):
        meta = inputs.meta_of(t, tensor)
        if meta.path_dependent:
            ask_which(
                tensor,
                "The strides of this tensor depend on the data.",
                "Call .contiguous() without asking first.",
            )
        if meta.symbolic:
            shapes.of(t).require_honest_strides(meta)


def _decide_ones(t: api.Tracer, args: tuple[Variable, ...], kwargs: dict[str, Variable]) -> None:
    """Guard whether each symbolic size that `squeeze` may drop is 1, or refuse if that cannot be known.

    `squeeze` is the one operation whose rank depends on a size being 1.
    """
    tensor = args[0] if args else kwargs.get("input")
    if not isinstance(tensor, TensorVariable) or not inputs.meta_of(t, tensor).symbolic:
        return
    given = [*args[1:], *[value for name, value in kwargs.items() if name == "dim"]]
    axes = [axis for value in given for axis in getattr(value, "items", None) or [value]]
    rank = len(tensor.meta.shape)
    wanted = {axis.value % rank for axis in axes if isinstance(axis, ConstantVariable) and axis.cls is int}
    for axis, size in enumerate(tensor.meta.shape):
        if type(size) is not int and (axis in wanted or len(wanted) != len(axes) or not axes):
            if not size.node.has_hint():
                if _torch.static_value(size.node.shape_env, (size == 1).node.expr) is None:
                    raise api.DataDependent(
                        "`squeeze` meets a size that depends on the data, and may be 1.",
                        "Name the axes to drop.",
                    )
            elif size == 1 and size.node.expr.free_symbols and shapes.of(t).assumptions.facts:
                raise api.DataDependent(
                    "`squeeze` meets a size that is 1 in this branch alone.", "Index it with 0."
                )
