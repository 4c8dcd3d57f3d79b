"""Runs NumPy calls on constants at capture time: `np.sqrt(size)`, `np.prod(shape)`, small tables."""

from __future__ import annotations

import io
import operator
import re
import sys
import warnings
import zlib
from collections.abc import Callable
from typing import Any

from ...core import plugin_api as api
from ...core.heap import library_settings, numpy_memory
from ...core.process.silenced_warnings import quietly
from ...core.protocol import exceptions, folding, numbers, operators
from ...core.sizes import size_nodes
from ...variables import (
    ConstantVariable,
    ListVariable,
    NativeVariable,
    ObjectVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.sources import called
from ...variables.values import NOT_IMPLEMENTED, UnreadConstant
from ..torch.constructors import TENSORS_ON
from .purity import TEXTS

_FLOATING_ERRORS = {"divide": "divide", "overflow": "over", "underflow": "under", "invalid": "invalid"}
OPERATORS = {op.method for op in (*operators.BINARY.values(), *operators.COMPARISONS.values())}
_READ_ONLY_VIEWS = "diag", "diagonal", "broadcast_to"
_LARGEST_GUARDED = 2**20
_ARITHMETIC = {
    f"__{'r' * is_reflected}{name}__": (getattr(operator, name), is_reflected)
    for name in ("add", "sub", "mul", "truediv")
    for is_reflected in (False, True)
}


class NotConstant(api.Unsupported):
    """An argument is not known while tracing, so only the running graph can make this call."""


def _contents(array: Any) -> tuple[Any, ...]:
    return array.shape, array.strides, str(array.dtype), array.tobytes()


def _checksum(array: Any) -> int:
    return zlib.crc32(array.tobytes())


def is_guardable(t: api.Tracer, array: Any) -> bool:
    """Whether an outside array can be taken as a constant: it is small, unwritten and has not varied."""
    if array.real.nbytes > _LARGEST_GUARDED or array.real.dtype.hasobject or TENSORS_ON.of(t, array):
        return False
    varies = t.options.policy.number_is_symbolic(called(_checksum, array.source), _checksum(array.real))
    return not (varies or numpy_memory.may_be_written(t))


def _known(t: api.Tracer, value: Variable) -> Variable:
    """Replace each outside array in `value` by a read-only copy, under a guard on all its data."""
    if value.cls is list and any(item.cls.__name__ == "ndarray" for item in api.unpack(t, value)):
        return ListVariable(list, [_known(t, item) for item in api.unpack(t, value)])
    if isinstance(value, TupleVariable) and value.cls is tuple:
        return TupleVariable(tuple, tuple(_known(t, item) for item in value.items))
    if (
        value.cls is not sys.modules["numpy"].ndarray
        or not isinstance(value, ObjectVariable)
        or value.source is None
    ):
        return value
    if not is_guardable(t, value):
        raise api.Unsupported(
            f"NumPy computes with `{value.source}`, whose data cannot be guarded.", "Make it a tensor."
        )
    api.to_python(t, api.query(t, _checksum, value))  # The next capture sees from it that data varies.
    api.to_python(t, api.query(t, _contents, value))
    copy = value.real.copy(order="K")
    copy.flags.writeable = False
    t.heap.borrowed_arrays.append((copy, value))
    return NativeVariable(value.cls, copy)


def folded(function: Any) -> Callable[..., Variable]:
    name = getattr(function, "__name__", None)
    defers = name in OPERATORS

    def model(t: api.Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        if defers and len(args) == 2 and isinstance(args[1], TensorVariable):
            return NOT_IMPLEMENTED  # A tensor's `__array_priority__` makes NumPy give it the operator.
        if name in _ARITHMETIC and len(args) == 2 and (result := _varying_result(t, name, *args)):
            return result
        bridge, first = folding.Bridge(t, proxies=False), len(t.heap.borrowed_arrays)
        values, named = (
            [bridge.over(_known(t, arg)) for arg in args],
            {key: bridge.over(_known(t, arg)) for key, arg in kwargs.items()},
        )
        if name in TEXTS:
            library_settings.guard_array_text(t)
        log = io.StringIO()
        try:
            with quietly() as warned, sys.modules["numpy"].errstate(all="log", call=log):
                result = bridge.run(function, *values, **named)
        except api.Raised as raised:
            if re.search("read-only|output array|own its data|resize", exceptions.describe(raised.exception)):
                raise NotConstant("NumPy writes into an array that is from outside.") from None
            raise
        for copy, outside in t.heap.borrowed_arrays[first:]:
            if (copy.shape, copy.tobytes()) != (outside.real.shape, outside.real.tobytes()):
                raise NotConstant("NumPy writes into an array that is from outside.")
            if copy.strides != outside.real.strides and _sees_layout(name, result, copy):
                raise api.Unsupported(
                    f"NumPy depends on the layout of `{outside.source}`, which is not dense."
                )
            if name in _READ_ONLY_VIEWS and numpy_memory.overlap(result, copy):
                raise NotConstant("NumPy gives a read-only view of an array that is from outside.")
            if result is copy:
                return outside
        if warned:
            raise api.Unsupported(f"NumPy warns, which only one call would show: {warned[0]}")
        for line in log.getvalue().splitlines():
            _report(t, line.removeprefix("Warning: "))
        return bridge.back(result)

    return model


def _varying_result(t: api.Tracer, name: Any, own: Variable, other: Variable) -> Variable | None:
    """Do `+ - * /` on a NumPy float64 that varies between calls symbolically. None if that is not possible.

    While the result is finite, Python's floats give the same bits.
    """
    float64 = sys.modules["numpy"].float64
    if own.cls is not float64 or other.cls not in (float64, float, int):
        return None
    parts = [numbers.varying_part(t, part) or part for part in (own, other)]
    known = [part for part in parts if isinstance(part, SymNumberVariable) and part.hint is not None]
    if not known or any(type(part) is SymNumberVariable and part not in known for part in parts):
        return None
    operands = [part if part in known else ConstantVariable(float(folding.scalar(t, part))) for part in parts]
    function, is_reflected = _ARITHMETIC[name]
    try:
        result = numbers.apply(t, function, *(operands[::-1] if is_reflected else operands))
    except api.Raised:
        return None
    if not isinstance(result, SymNumberVariable) or not api.truth(t, numbers.apply(t, _is_ordinary, result)):
        return None
    scalar = UnreadConstant(
        float64(result.hint), called(float64, size_nodes.source_of(t, result)), t.guards.fix_value
    )
    t.heap.varying_parts[scalar] = result
    return scalar


def _is_ordinary(number: float) -> bool:
    """Whether `number` is finite, nonzero and normal, so NumPy reports no floating-point error for it."""
    return sys.float_info.min < abs(number) < sys.float_info.max


def _sees_layout(name: object, result: Any, copy: Any) -> bool:
    return (
        name == "strides" or result is copy or (name != "__getitem__" and numpy_memory.overlap(result, copy))
    )


def _error_mode(kind: str) -> str:
    return str(sys.modules["numpy"].geterr()[kind])


def _report(t: api.Tracer, text: str) -> None:
    """Raise, warn of or ignore NumPy's floating-point error `text`, as the caller's `errstate` says."""
    mode = folding.scalar(t, api.query(t, _error_mode, _FLOATING_ERRORS[text.partition(" ")[0]]))
    if mode == "raise":
        raise api.error(t, FloatingPointError, text)
    if mode == "warn":
        api.call(t, warnings.warn, ConstantVariable(text), api.pinned(t, RuntimeWarning))
    elif mode != "ignore":
        raise api.Unsupported(f"NumPy's errstate is {mode!r} for this error: {text}.")
