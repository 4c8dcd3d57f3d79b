"""Traces tensor subclasses with a `__torch_function__`, which is inlined for each operation.

Such a tensor is a *box*: a `BoxedVariable` around a plain tensor, so no other model mistakes it for one. The
graph sees only the plain tensors. A subclass that also has a `__torch_dispatch__` has no plain tensor inside:
see `core/wrapper_subclasses/dispatch.py`.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch

from ...core import _torch
from ...core import plugin_api as api
from ...core.heap.writes import changed_slots
from ...core.protocol import attributes, calls, folding
from ...core.tensors.operations import call_operation
from ...core.wrapper_subclasses import dispatch
from ...core.wrapper_subclasses.flattening import is_wrapper
from ...variables import (
    BoxedVariable,
    ClassVariable,
    ListVariable,
    ObjectVariable,
    OpaqueVariable,
    Source,
    TupleVariable,
    Variable,
)
from ...variables.choices import is_undecided
from ...variables.values import NONE
from ..higher_order.autograd_function import APPLY
from . import function_modes, operators
from .async_collectives import is_pending, turned

table = api.ModelTable()
_DISABLED = api.Note(0)  # How many regions are open in which subclasses count as plain tensors.
_METADATA = frozenset(
    "shape size dim ndim numel dtype device layout requires_grad is_floating_point is_cuda is_cpu".split()
)
_OF_THE_OBJECT = frozenset(
    """grad _grad grad_fn is_leaf _base data backward register_hook retain_grad retains_grad output_nr
    _version _cdata data_ptr __deepcopy__ __format__ __repr__""".split()
)
_COPYING = torch.tensor, torch.as_tensor, torch.asarray  # A mode sees these, and a subclass does not.


def overrides(cls: type) -> bool:
    return (
        issubclass(cls, torch.Tensor)
        and cls is not torch.Tensor
        and not issubclass(cls, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer)
        and (_has_torch_function(cls) or is_wrapper(cls) or hasattr(cls, "__tensor_flatten__"))
    )


def _has_torch_function(cls: Any) -> bool:
    return cls.__torch_function__ is not _torch.disabled_torch_function_impl


def is_subclass_tensor(value: Variable) -> bool:
    return type(value) is BoxedVariable and issubclass(value.cls, torch.Tensor)


def takes_over(t: api.Tracer, values: Sequence[Variable]) -> bool:
    return any(
        is_subclass_tensor(value) and _has_torch_function(value.cls) for value in values
    ) and is_enabled(t)


def is_switched_off(t: api.Tracer) -> bool:
    """Whether the trace has disabled `__torch_function__`, which torch's own state does not show."""
    return bool(_DISABLED.get(t))


def is_enabled(t: api.Tracer) -> bool:
    return not is_switched_off(t) and folding.scalar(t, api.query(t, _torch.is_torch_function_enabled))


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """A plain `torch.Tensor` view of a subclass tensor. Mutations and gradients reach the original."""
    if is_pending(type(tensor)):
        return turned(tensor)  # type: ignore[no-any-return]
    with _torch.DisableTorchFunctionSubclass(), torch.enable_grad():
        return tensor.as_subclass(torch.Tensor)


def _metadata(tensor: torch.Tensor, name: str, *args: Any) -> Any:
    with _torch.DisableTorchFunctionSubclass():
        member = getattr(_torch.TensorBase, name)
        return member(tensor, *args) if callable(member) else member.__get__(tensor)


def _read(t: api.Tracer, value: Any, source: Source) -> Variable:
    t.thread.intercept = _intercept
    return BoxedVariable(type(value), NONE)


def _with_class(tensor: torch.Tensor, cls: type[torch.Tensor]) -> torch.Tensor:
    tensor.__class__ = cls
    return tensor


def _recipe(t: api.Tracer, box: BoxedVariable) -> tuple[Callable[..., Any], list[Variable]]:
    if is_wrapper(box.cls) and changed_slots(box):
        raise api.Unsupported(f"The call changes a part of a {box.cls.__name__} that it has made.")
    if is_pending(box.cls):
        return turned, [box.payload]
    if is_wrapper(box.cls):
        return (lambda wrapper: wrapper), [box.payload]
    return _with_class, [box.payload, attributes.class_of(t, box)]


KIND = api.VariableKind(read=_read, rebuild=_recipe)


def _inside(t: api.Tracer, box: BoxedVariable) -> Variable:
    if is_wrapper(box.cls) and not is_pending(box.cls):
        return box
    if box.source is None:
        return box.payload
    plain = api.query(t, _plain, box)

    def require_unchanged() -> None:
        if id(plain) in t.heap.mutated:
            raise api.SideEffect(
                f"The call reshapes `{box.source}`, a tensor subclass, or gives it a history."
            )

    t.heap.final_checks.append(require_unchanged)
    return plain


def _boxes(t: api.Tracer, values: Sequence[Variable]) -> Iterator[BoxedVariable]:
    for value in values:
        if is_subclass_tensor(value):
            yield cast(BoxedVariable, value)
        elif type(value) in (TupleVariable, ListVariable) and not is_undecided(value):
            yield from _boxes(t, function_modes.stored_items(t, value))


def _is_torchs(target: Any) -> bool:
    target = target.__self__ if type(target) is types.MethodWrapperType else target  # The getter of a field.
    owner = getattr(target, "__objclass__", None) or getattr(target, "__self__", None) or target
    names = getattr(target, "__module__", None), getattr(owner, "__module__", None), type(target).__module__
    return any(str(name).partition(".")[0] == "torch" for name in names)


def _is_operation(target: Any) -> bool:
    is_member = any(target is member for member in vars(torch.Tensor).values())
    return is_member or type(target) is types.MethodWrapperType or operators.model_for(target) is not None


def _intercept(
    t: api.Tracer, target: Any, model: Callable[..., Any], args: Any, kwargs: Any
) -> Variable | None:
    """Trace a torch call that has a tensor subclass argument, through `__torch_function__` if that applies.

    Runs before every model once the trace has met a subclass. None means that `model` should run as usual.
    """
    if not _is_torchs(target) or id(target) in _TAKE_BOXES or not any(_boxes(t, [*args, *kwargs.values()])):
        return None
    if id(calls.model_of(t, target)) in _MODELS_OF_BOXES or (target is APPLY and _is_inert(t, args)):
        return None
    if t.recording.function_modes or not _is_operation(target):
        raise api.Unsupported(
            f"A tensor subclass is given to `{calls.name_of(target)}`, or used under a mode."
        )
    if type(target) is types.FunctionType and "handle_torch_function" not in target.__code__.co_names:
        return api.call_original(t, target, *args, **kwargs)
    if not takes_over(t, list(_boxes(t, [*args, *kwargs.values()]))):
        return _beneath(t, target, model, args, kwargs)
    if (
        all(map(_is_torchs_wrapper, _boxes(t, [*args, *kwargs.values()])))
        and _name_of(target) not in _OF_THE_OBJECT
    ):
        return dispatch.operate(t, target, _name_of(target), args, kwargs, beneath=False)
    passed = None if target in _COPYING else function_modes.as_torch_passes_it(t, target, args, kwargs)
    if passed is None:
        raise api.Unsupported(f"It is not known whether a subclass takes over `{calls.name_of(target)}`.")
    return _offer(t, *passed)


def _name_of(target: Any) -> str:
    return getattr(target.__self__ if target.__name__ == "__get__" else target, "__name__", "")


def _is_torchs_wrapper(box: Any) -> bool:
    """Whether `box` is a nested tensor, whose `__torch_function__` is traced as part of the operation."""
    return is_wrapper(box.cls) and box.cls.__module__.startswith("torch.nested.")


def _is_inert(t: api.Tracer, args: Sequence[Variable]) -> bool:
    """Whether grad mode is off, or no tensor subclass among `args` requires grad."""
    return not t.recording.modes.grad or not any(_requires_grad(t, box) for box in _boxes(t, args))


def _requires_grad(t: api.Tracer, box: Any) -> Any:
    if box.source is not None:
        return folding.scalar(t, api.query(t, _metadata, box, "requires_grad"))
    return (
        dispatch.fake_of(t, box) if type(box.payload) is OpaqueVariable else box.payload.meta
    ).requires_grad


def _offer(t: api.Tracer, function: Variable, _: Variable, args: Any, kwargs: Any) -> Variable:
    """Call the `__torch_function__` of each subclass among the arguments until one handles `function`.

    The order is torch's: from left to right, but a subclass before its base.
    """
    owners: list[BoxedVariable] = []
    for box in _boxes(t, [*args.items, *kwargs.entries.values()]):
        if _has_torch_function(box.cls) and all(owner.cls is not box.cls for owner in owners):
            bases = [place for place, owner in enumerate(owners) if issubclass(box.cls, owner.cls)]
            owners.insert(bases[0] if bases else len(owners), box)
    classes = TupleVariable(tuple, tuple(attributes.class_of(t, owner) for owner in owners))
    for owner in owners:
        result = api.call_method(
            t, owner, "__torch_function__", function, classes, args, *[kwargs] * bool(kwargs.entries)
        )
        if result.cls is not type(NotImplemented):
            return result
    raise api.Unsupported("Each `__torch_function__` returns NotImplemented.")


def _beneath(t: api.Tracer, target: Any, model: Callable[..., Any], args: Any, kwargs: Any) -> Variable:
    """Run an operation on the plain tensors inside its subclass arguments, without `__torch_function__`.

    A result that is one of those plain tensors is given back as its subclass tensor.
    """
    name = _name_of(target)
    if args and is_subclass_tensor(args[0]) and args[0].source is not None and not kwargs:
        is_jagged = name in ("shape", "size") and _metadata(args[0].real, "is_nested")
        if name in _METADATA and hasattr(_torch.TensorBase, name) and not is_jagged:
            return api.query(t, _metadata, args[0], name, *[folding.scalar(t, arg) for arg in args[1:]])
        if name in ("grad", "is_leaf"):
            t.heap.final_checks.append(functools.partial(_require_no_backward, t))
            return grad_of(t, args[0]) if name == "grad" else api.query(t, _metadata, args[0], name)
    if name in _OF_THE_OBJECT:
        raise api.Unsupported(f"`{name}` is used on a tensor subclass.")
    boxes: dict[Variable, Variable] = {}

    def plain(value: Any) -> Any:
        if is_subclass_tensor(value):
            boxes[inner := _inside(t, value)] = value
            return inner
        if type(value) in (TupleVariable, ListVariable) and any(_boxes(t, [value])):
            items = list(map(plain, function_modes.stored_items(t, value)))
            return (
                ListVariable(list, items)
                if type(value) is ListVariable
                else TupleVariable(tuple, tuple(items))
            )
        return value

    args, kwargs = list(map(plain, args)), {key: plain(value) for key, value in kwargs.items()}
    if any(map(is_subclass_tensor, boxes)):
        result = dispatch.operate(t, target, name, args, kwargs, beneath=True)
    else:
        result = model(t, *args, **kwargs) or NONE
    if type(result) is TupleVariable and result.cls is tuple:
        return TupleVariable(tuple, tuple(boxes.get(item, item) for item in result.items))
    if not boxes.keys().isdisjoint(getattr(result, "twins", ())):
        raise api.DataDependent(f"Whether `{name}` gives this tensor subclass or a copy depends on the data.")
    return boxes.get(result, result)


def grad_of(t: api.Tracer, box: BoxedVariable) -> Variable:
    return api.get_slot(t, box, _torch.TensorBase.grad) or NONE


def _require_no_backward(t: api.Tracer) -> None:
    if any(node.differentiates for node in t.recording.root.nodes):
        raise api.Unsupported("The call has a backward pass, and uses `.grad` of a tensor subclass.")


def clear_grad(t: api.Tracer, box: Any) -> None:
    if takes_over(t, [box]) or box.source is None:
        raise api.Unsupported("`grad` of a tensor subclass is assigned to.")
    t.heap.final_checks.append(functools.partial(_require_no_backward, t))
    api.set_slot(t, box, _torch.TensorBase.grad, NONE)


_MODELS_OF_BOXES: dict[int, object] = {}


def taking_boxes(model: Callable[..., Variable]) -> Callable[..., Variable]:
    """Mark `model` as taking tensor subclass arguments as they are, with no `__torch_function__` dispatch."""
    _MODELS_OF_BOXES[id(model)] = model
    return model


def wrapper_operation(function: Any) -> Callable[..., Variable]:
    """Make the model of a function that takes or returns wrapper subclasses, and can run on fake ones."""

    @taking_boxes
    def model(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        t.thread.intercept = _intercept
        return dispatch.operate(t, function, function.__name__, args, kwargs, beneath=False)

    return model


def model_for(target: Any) -> Callable[..., Variable] | None:
    """The model of the constructor of a wrapper subclass, which is traced as one operation. Else None."""
    is_class = isinstance(target, type) and issubclass(target, torch.Tensor) and is_wrapper(target)
    is_known = is_class and hasattr(target, "__tensor_flatten__") and not is_pending(target)
    return wrapper_operation(target) if is_known else None


@table.model(_torch.TensorBase.__new__)
@taking_boxes
def _new(t: api.Tracer, cls: Any, /, *args: Variable, **kwargs: Variable) -> Variable:
    if (
        len(args) == 1
        and not kwargs
        and issubclass(args[0].cls, torch.Tensor)
        and not is_subclass_tensor(args[0])
    ):
        return as_subclass(t, args[0], cls)
    made = api.call(t, torch.Tensor, *args, **kwargs)
    return as_subclass(t, made, cls)


@table.model(_torch.TensorBase.as_subclass)
@taking_boxes
def as_subclass(t: api.Tracer, self: Variable, /, cls: Variable) -> Variable:
    if not isinstance(cls, ClassVariable) or not issubclass(cls.real, torch.Tensor):
        raise api.error(t, TypeError, "cls must be a subclass of Tensor")
    is_plain = cls.real is torch.Tensor
    if not is_plain and not (overrides(cls.real) and not is_wrapper(cls.real)):
        raise api.Unsupported(f"A tensor of the subclass {cls.real.__name__} is made.", "Use a plain tensor.")
    inner = _inside(t, cast(BoxedVariable, self)) if is_subclass_tensor(self) else self
    if is_subclass_tensor(inner):
        raise api.Unsupported("A wrapper subclass is given another class.")
    alias = call_operation(t, torch.ops.aten.alias.default, [inner], {})
    return alias if is_plain else boxed(t, cls.real, alias)


def boxed(t: api.Tracer, cls: type, tensor: Variable) -> Variable:
    t.thread.intercept = _intercept
    return BoxedVariable(cls, tensor)


def _switch(step: int, t: api.Tracer, self: ObjectVariable, /, *exception: Variable) -> None:
    if self.source is not None or t.recording.function_modes:
        raise api.Unsupported("`__torch_function__` is switched off by an outside object, or under a mode.")
    _DISABLED.set(t, _DISABLED.get(t) + step)
    t.heap.final_checks.append(functools.partial(_require_closed, t))


def _require_closed(t: api.Tracer) -> None:
    if _DISABLED.get(t):
        raise api.SideEffect("`__torch_function__` is still switched off at the end.", "Use a `with` block.")


_Disabling: Any = _torch.DisableTorchFunctionSubclass
table.add(_Disabling, lambda t: ObjectVariable(_Disabling))
table.add(_Disabling.__enter__, functools.partial(_switch, 1))
table.add(_Disabling.__exit__, functools.partial(_switch, -1))
_TAKE_BOXES = frozenset(
    map(
        id,
        [
            *(_torch.has_torch_function, _torch.has_torch_function_unary, _torch.has_torch_function_variadic),
            _torch.module_wrapped_call_impl,
        ],
    )
)
