"""Operations on wrapper subclasses, which have a `__torch_dispatch__` and a `__tensor_flatten__`.

Each stays one node that takes the real wrapper. What it gives is learnt on a wrapper of fake tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import torch

from ... import pytree
from ...core import _torch
from ...core.errors import DataDependent, UnsupportedOperation, UnsupportedValue
from ...core.heap.writes import Knowledge
from ...core.ir import metadata
from ...core.ir.graph import Node
from ...core.ir.guards import EQUALS
from ...core.lower.fx import fake_mode
from ...core.process.quiet import quietly
from ...core.protocol import attributes, collections, folding
from ...core.recording import add_input
from ...core.sizes.fakes import make_fake
from ...core.tensors.inputs import meta_of, new_tensor
from ...core.tensors.operands import call_node
from ...core.tracer import Tracer
from ...variables import BoxedVariable, ListVariable, OpaqueVariable, TensorVariable, TupleVariable, Variable
from ...variables.sources import called

_MODE: Knowledge[Any] = Knowledge(lambda t: fake_mode(None))
_FAKES: Knowledge[list[tuple[Node, torch.Tensor]]] = Knowledge(lambda t: [])  # None or one, for each box.


def is_wrapper(cls: Any) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _form(tensor: Any) -> Any:
    """A jagged size is an object of its own for each batch, so it is left out."""
    with _torch.DisableTorchFunctionSubclass():
        shape, strides, *rest = metadata.fields_of(tensor)
        own = [[n if type(n) is int else None for n in numbers] for numbers in (shape, strides)], rest
        if not is_wrapper(type(tensor)):
            return own
        names, context = tensor.__tensor_flatten__()
        return type(tensor), own, context, {name: _form(getattr(tensor, name)) for name in names}


def _memories(tensor: Any) -> set[int]:
    if not is_wrapper(type(tensor)) or isinstance(tensor, _torch.FakeTensor):
        return {_torch.storage_id(tensor)}
    return set().union(*[_memories(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]])


def _known(t: Tracer, box: BoxedVariable) -> tuple[Node, torch.Tensor]:
    known = _FAKES.of(t, box)
    if not known:
        if not hasattr(box.cls, "__tensor_flatten__"):
            reason = f"`{box.source}` is a {box.cls.__name__}, which changes what operations do."
            raise UnsupportedValue(reason, "Give it a `__tensor_flatten__`, or pass a plain tensor.")
        assert box.source is not None
        t.guards.add(called(_form, box.source), EQUALS, _form(box.real))
        # Reading them guards which wrappers have a part in common.
        parts = [attributes.get(t, box, name) for name in box.real.__tensor_flatten__()[0]]
        t.heap.final_checks.append(functools.partial(_require_unchanged, t, box, parts))
        fake = _MODE.of(t, t.heap.notes).from_tensor(box.real)
        known.append(
            (add_input(t, box.source, box.real, metadata.Wrapped(box.cls, fake.requires_grad)), fake)
        )
    return known[0]


def _require_unchanged(t: Tracer, box: BoxedVariable, parts: list[Variable]) -> None:
    if id(box.dict) in t.heap.mutated or any(tensor in parts for _, tensor, _ in t.recording.writes):
        raise UnsupportedValue(f"The call changes a part of `{box.source}`, and computes with the whole.")


@functools.cache
def _beneath_torch_function(function: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _torch.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    call.__name__ = call.__qualname__ = f"wrapped_{getattr(function, '__name__', 'call')}"
    return call


def operate(
    t: Tracer, function: Any, name: str, args: list[Variable], kwargs: dict[str, Variable]
) -> Variable:
    """`function(*args, **kwargs)`, where all other subclasses have been replaced by plain tensors."""
    mode, fakes = _MODE.of(t, t.heap.notes), dict[Variable, torch.Tensor]()

    def both(value: Any) -> tuple[Any, Any]:
        """As an argument of the node, and of the trial."""
        if type(value) is BoxedVariable and issubclass(value.cls, torch.Tensor):
            node, fakes[value] = _known(t, value)
            return node, fakes[value]
        if isinstance(value, TensorVariable):
            if meta_of(t, value).symbolic or value.meta.vague:
                raise DataDependent(f"`{name}` takes a tensor subclass, and a tensor whose layout may vary.")
            return value, fakes.setdefault(value, make_fake(mode, value.meta, faithful=True))
        if type(value) in (TupleVariable, ListVariable):
            pairs, kind = (
                list(map(both, collections.items_of(t, value))),
                list if value.cls is list else tuple,
            )
            return kind(first for first, _ in pairs), kind(second for _, second in pairs)
        return (folding.to_python(t, value),) * 2

    given, tried = both(TupleVariable(tuple, tuple(args)))
    named = {key: both(value) for key, value in kwargs.items()}
    target = _beneath_torch_function(function)
    with _torch.DisableTorchFunctionSubclass():
        versions = list(map(_torch.version_of, fakes.values()))
        try:
            with quietly(), mode, t.recording.modes.applied():
                result = function(*tried, **{key: pair[1] for key, pair in named.items()})
        except Exception as error:
            raise UnsupportedOperation(
                f"`{name}` fails on a subclass of fake tensors: {error!s:.200}"
            ) from None
        if versions != list(map(_torch.version_of, fakes.values())) or name.rstrip("_") + "_" == name:
            raise UnsupportedOperation(f"`{name}` changes a wrapper subclass in place.")
        if not isinstance(result, torch.Tensor):
            return _answer(t, name, result)
        if same := [variable for variable, fake in fakes.items() if fake is result]:
            return same[0]
        node = call_node(t, target, *given, kwargs={key: pair[0] for key, pair in named.items()})
        node.random = t.recording.has_own_gradients = True  # What happens beneath it is not known.
        return _described(t, name, node, result, fakes)


def _answer(t: Tracer, name: str, result: Any) -> Variable:
    kinds = int, bool, torch.dtype, torch.device, torch.layout
    if not all(
        isinstance(leaf, kinds)
        for leaf in pytree.tree_leaves(list(result) if isinstance(result, tuple) else result)
    ):
        raise UnsupportedOperation(f"`{name}` of a wrapper subclass gives what a graph cannot hold.")
    return folding.from_python(t, result)


def _described(
    t: Tracer, name: str, node: Node, result: Any, operands: dict[Variable, torch.Tensor]
) -> Variable:
    is_plain = isinstance(result, _torch.FakeTensor)
    plain = [fake for variable, fake in operands.items() if is_plain or isinstance(variable, TensorVariable)]
    if any(_memories(result) & _memories(fake) for fake in plain):
        raise UnsupportedOperation(f"`{name}` shares memory between a wrapper subclass and a plain tensor.")
    if not is_plain:
        node.value = metadata.Wrapped(type(result), result.requires_grad)
        box = BoxedVariable(type(result), OpaqueVariable(type(result), node))
        _FAKES.of(t, box).append((node, result))
        return box
    if _torch.has_symbolic_sizes(result):
        raise DataDependent(f"The shape of what `{name}` gives depends on the data in a subclass.")
    return cast(Variable, new_tensor(node, metadata.intern_static(metadata.fields_of(result))))
