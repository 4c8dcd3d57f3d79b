"""NumPy on constants: `np.sqrt(size)`, `np.prod(shape)`, small tables. It really runs, at capture time."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from ..core.errors import Unsupported
from ..core.heap import reads
from ..core.hookspecs import hookimpl
from ..core.protocol import exceptions, folding, operators
from ..core.tables import Field, VariableKind
from ..core.tracer import Tracer
from ..variables import NativeVariable, ObjectVariable, TensorVariable, TupleVariable, Variable
from ..variables.values import NOT_IMPLEMENTED
from .torch.constructors import TENSORS_ON

# What is not a function of its arguments alone.
_IMPURE = (
    "load",
    "save",
    "from",
    "gen",
    "set",
    "get_",
    "empty",
    "memmap",
    "tofile",
    "dump",
    "errstate",
    "print",
    "datetime",
)
_OPERATORS = {op.method for op in (*operators.BINARY.values(), *operators.COMPARISONS.values())}
_LARGEST_GUARDED = 2**20


def _contents(array: Any) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype.str, array.tobytes()


def _known(t: Tracer, value: Variable) -> Variable:
    """An outside array, as a read-only copy under a guard on all its data."""
    if isinstance(value, TupleVariable) and value.cls is tuple:
        return TupleVariable(tuple, tuple(_known(t, item) for item in value.items))
    if (
        value.cls is not sys.modules["numpy"].ndarray
        or not isinstance(value, ObjectVariable)
        or value.source is None
    ):
        return value
    if value.real.nbytes > _LARGEST_GUARDED or value.real.dtype.hasobject or TENSORS_ON.of(t, value):
        raise Unsupported(
            f"NumPy computes with `{value.source}`, whose data cannot be guarded.", "Make it a tensor."
        )
    folding.to_python(t, reads.query(t, _contents, value))
    copy = value.real.copy(order="K")
    copy.flags.writeable = False
    return NativeVariable(value.cls, copy)


def _folded(function: Any) -> Callable[..., Variable]:
    defers = getattr(function, "__name__", None) in _OPERATORS

    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        if defers and len(args) == 2 and isinstance(args[1], TensorVariable):
            return NOT_IMPLEMENTED  # A tensor's `__array_priority__` makes NumPy give it the operator.
        bridge = folding.Bridge(t, proxies=False)
        values, named = (
            [bridge.over(_known(t, arg)) for arg in args],
            {name: bridge.over(_known(t, arg)) for name, arg in kwargs.items()},
        )
        try:
            return bridge.back(bridge.run(function, *values, **named))
        except exceptions.Raised as raised:
            if "read-only" in exceptions.describe(raised.exception):
                raise Unsupported(
                    "NumPy writes into an array that is from outside, or that a tensor was made from."
                ) from None
            raise

    return model


def _is_numpy(thing: Any) -> bool:
    module = getattr(thing, "__module__", None)
    return (
        type(module) is str
        and module.partition(".")[0] == "numpy"
        and not module.startswith(("numpy.random", "numpy.testing"))
    )


@hookimpl
def treetrace_model(target: Any) -> Any:
    kind = type(target)
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType):
        ours = _is_numpy(target.__objclass__)
    else:
        ours = _is_numpy(
            target
            if kind in (types.FunctionType, types.BuiltinFunctionType) or isinstance(target, type)
            else kind
        )
    if (
        not ours
        or getattr(target, "__name__", "").startswith(_IMPURE)
        or not _is_numpy(target)
        and kind.__name__ == "_ArrayFunctionDispatcher"
    ):
        return None
    return Field(_folded(target.__get__)) if kind is types.GetSetDescriptorType else _folded(target)


@hookimpl
def treetrace_variable(cls: type) -> VariableKind | None:
    if not _is_numpy(cls):
        return None
    numpy = sys.modules["numpy"]
    if issubclass(cls, numpy.generic | numpy.dtype) and cls is not numpy.void:
        return VariableKind(constant=True)
    return (
        VariableKind(native=True)
        if cls in (numpy.ndarray, numpy.finfo, numpy.iinfo)
        else VariableKind(pinned=True)
        if cls is numpy.ufunc
        else None
    )
