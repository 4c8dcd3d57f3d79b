"""NumPy on constants: `np.sqrt(size)`, `np.prod(shape)`, small tables. It really runs, at capture time."""

from __future__ import annotations

import io
import operator
import re
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

from ..core.errors import Unsupported
from ..core.heap import arrays, reads
from ..core.hookspecs import hookimpl
from ..core.process.quiet import quietly
from ..core.protocol import calls, exceptions, folding, numbers, operators
from ..core.sizes import formulas
from ..core.tables import Field, VariableKind
from ..core.tracer import Tracer
from ..variables import (
    ConstantVariable,
    NativeVariable,
    ObjectVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ..variables.sources import called
from ..variables.values import NOT_IMPLEMENTED, UnreadConstant
from .torch.constructors import TENSORS_ON

# What is known to be a function of its arguments alone. Ufuncs and scalar types are too.
_PURE_FUNCTIONS = set(
    """
    array asarray asanyarray ascontiguousarray asfortranarray copy zeros ones full zeros_like ones_like
    full_like eye identity tri arange linspace logspace geomspace meshgrid indices diag diagflat diagonal
    tril triu vander tril_indices triu_indices diag_indices unravel_index ravel_multi_index ix_ shape ndim
    size isscalar iterable reshape ravel transpose permute_dims matrix_transpose swapaxes moveaxis rollaxis
    squeeze expand_dims atleast_1d atleast_2d atleast_3d broadcast_to broadcast_arrays broadcast_shapes
    concatenate concat stack unstack hstack vstack dstack column_stack block split array_split hsplit vsplit
    dsplit tile repeat pad flip fliplr flipud roll rot90 append insert delete resize trim_zeros unique sort
    argsort lexsort partition argpartition searchsorted digitize bincount histogram where select choose
    compress extract take take_along_axis put put_along_axis putmask place copyto fill_diagonal nonzero
    flatnonzero argwhere count_nonzero sum prod cumsum cumprod cumulative_sum cumulative_prod mean average
    median std var min max amin amax ptp argmin argmax all any percentile quantile nansum nanprod nanmean
    nanmedian nanstd nanvar nanmin nanmax nanargmin nanargmax nancumsum nan_to_num clip round around fix
    diff ediff1d gradient trapezoid interp convolve correlate cov corrcoef dot vdot inner outer tensordot
    einsum kron cross trace real imag angle unwrap sinc i0 hanning hamming blackman bartlett kaiser polyval
    polyfit isclose allclose array_equal array_equiv isin intersect1d union1d setdiff1d setxor1d isreal
    iscomplex isrealobj iscomplexobj isposinf isneginf packbits unpackbits astype dtype finfo iinfo
    result_type promote_types can_cast issubdtype isdtype min_scalar_type binary_repr base_repr
    """.split()
)
_PURE_MODULES = "numpy.linalg", "numpy.fft"
# Of arrays, scalars, dtypes and ufuncs, besides the names above and Python's special methods.
_PURE_MEMBERS = set(
    """
    T mT item tolist tobytes flatten fill view conj conjugate strides itemsize nbytes device kind name char
    type str reduce accumulate reduceat at is_integer as_integer_ratio bit_count
    """.split()
)
_SPECIAL = re.compile(
    r"__(r|i)?(add|sub|mul|matmul|truediv|floordiv|mod|divmod|pow|lshift|rshift|and|or|xor)__"
    r"|__(lt|le|eq|ne|gt|ge|neg|pos|abs|invert|bool|int|float|complex|index|round|trunc|floor|ceil|hash)__"
    r"|__(len|iter|contains|getitem|setitem|call|copy|deepcopy|name|class_getitem)__"
)
_DESCRIPTORS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
_TEXTS = "__repr__", "__str__", "__format__"  # These depend on the print options.
_FLOATING_ERRORS = {"divide": "divide", "overflow": "over", "underflow": "under", "invalid": "invalid"}
_OPERATORS = {op.method for op in (*operators.BINARY.values(), *operators.COMPARISONS.values())}
_LARGEST_GUARDED = 2**20
_ARITHMETIC = {
    f"__{'r' * is_reflected}{name}__": (getattr(operator, name), is_reflected)
    for name in ("add", "sub", "mul", "truediv")
    for is_reflected in (False, True)
}


def _contents(array: Any) -> tuple[Any, ...]:
    return array.shape, array.strides, str(array.dtype), array.tobytes()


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
    if any(tensor.source is not None for _, tensor, _ in t.recording.writes):
        raise Unsupported(
            f"NumPy reads `{value.source}` after a write to a tensor, which may be on its memory."
        )
    folding.to_python(t, reads.query(t, _contents, value))
    copy = value.real.copy(order="K")
    copy.flags.writeable = False
    t.heap.borrowed_arrays.append((copy, value))
    return NativeVariable(value.cls, copy)


def _folded(function: Any) -> Callable[..., Variable]:
    name = getattr(function, "__name__", None)
    defers = name in _OPERATORS

    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        if defers and len(args) == 2 and isinstance(args[1], TensorVariable):
            return NOT_IMPLEMENTED  # A tensor's `__array_priority__` makes NumPy give it the operator.
        if name in _ARITHMETIC and len(args) == 2 and (result := _varying_result(t, name, *args)):
            return result
        bridge, first = folding.Bridge(t, proxies=False), len(t.heap.borrowed_arrays)
        values, named = (
            [bridge.over(_known(t, arg)) for arg in args],
            {key: bridge.over(_known(t, arg)) for key, arg in kwargs.items()},
        )
        if name in _TEXTS:
            folding.to_python(t, reads.query(t, _print_options))
        log = io.StringIO()
        try:
            with quietly() as warned, sys.modules["numpy"].errstate(all="log", call=log):
                result = bridge.run(function, *values, **named)
        except exceptions.Raised as raised:
            if re.search("read-only|output array|own its data|resize", exceptions.describe(raised.exception)):
                raise Unsupported("NumPy writes into an array that is from outside.") from None
            raise
        for copy, outside in t.heap.borrowed_arrays[first:]:
            if (copy.shape, copy.tobytes()) != (outside.real.shape, outside.real.tobytes()):
                raise Unsupported("NumPy writes into an array that is from outside.")
            if copy.strides != outside.real.strides and _sees_layout(name, result, copy):
                raise Unsupported(f"NumPy depends on the layout of `{outside.source}`, which is not dense.")
            if result is copy:
                return outside
        if warned:
            raise Unsupported(f"NumPy warns, which only one call would show: {warned[0]}")
        for line in log.getvalue().splitlines():
            _report(t, line.removeprefix("Warning: "))
        return bridge.back(result)

    return model


def _varying_result(t: Tracer, name: Any, own: Variable, other: Variable) -> Variable | None:
    """Arithmetic on a float64 that varies. While it is finite, Python's floats give the same bits."""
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
    except exceptions.Raised:
        return None
    if not isinstance(result, SymNumberVariable) or not operators.truth(
        t, numbers.apply(t, _is_ordinary, result)
    ):
        return None
    scalar = UnreadConstant(
        float64(result.hint), called(float64, formulas.source_of(t, result)), t.guards.fix_value
    )
    t.heap.varying_parts[scalar] = result
    return scalar


def _is_ordinary(number: float) -> bool:
    """Whether NumPy would have nothing to say about getting it."""
    return sys.float_info.min < abs(number) < sys.float_info.max


def _sees_layout(name: object, result: Any, copy: Any) -> bool:
    return name == "strides" or result is copy or (name != "__getitem__" and arrays.overlap(result, copy))


def _print_options() -> str:
    return repr(sys.modules["numpy"].get_printoptions())


def _error_mode(kind: str) -> str:
    return str(sys.modules["numpy"].geterr()[kind])


def _report(t: Tracer, text: str) -> None:
    """Treat a floating-point error as the caller's `errstate` says."""
    mode = folding.scalar(t, reads.query(t, _error_mode, _FLOATING_ERRORS[text.partition(" ")[0]]))
    if mode == "raise":
        raise exceptions.error(t, FloatingPointError, text)
    if mode == "warn":
        calls.call_real(t, warnings.warn, ConstantVariable(text), reads.class_variable(t, RuntimeWarning))
    elif mode != "ignore":
        raise Unsupported(f"NumPy's errstate is {mode!r} for this error: {text}.")


def _is_numpy(thing: Any) -> bool:
    module = getattr(thing, "__module__", None)
    return type(module) is str and module.partition(".")[0] == "numpy"


def _is_pure(target: Any, numpy: Any) -> bool:
    kind = type(target)
    if kind in _DESCRIPTORS:
        owners = numpy.ndarray, numpy.generic, numpy.dtype, numpy.ufunc
        name = target.__name__
        is_listed = (
            name in _PURE_FUNCTIONS or name in _PURE_MEMBERS or name in _TEXTS or _SPECIAL.fullmatch(name)
        )
        return bool(is_listed) and issubclass(target.__objclass__, owners)
    if kind is numpy.ufunc:
        return not all("O" in signature for signature in target.types)  # `frompyfunc` makes those.
    if not _is_numpy(
        target if kind in (types.FunctionType, types.BuiltinFunctionType) or issubclass(kind, type) else kind
    ):
        return False
    if issubclass(kind, type) and issubclass(target, numpy.number | numpy.bool_):
        return True
    name = getattr(target, "__name__", "")
    if name in _PURE_FUNCTIONS and vars(numpy).get(name) is target:
        return True
    spaces = [] if issubclass(kind, type) else [sys.modules.get(module) for module in _PURE_MODULES]
    return any(vars(space).get(name) is target for space in spaces if space is not None)


@hookimpl
def treetrace_model(target: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy is None or not _is_pure(target, numpy):
        return None
    return Field(_folded(target.__get__)) if type(target) in _DESCRIPTORS[2:] else _folded(target)


@hookimpl
def treetrace_variable(cls: type) -> VariableKind | None:
    if not _is_numpy(cls):
        return None
    numpy = sys.modules["numpy"]
    if issubclass(cls, numpy.generic | numpy.dtype) and cls is not numpy.void:
        return VariableKind(constant=True)
    if cls in (numpy.ufunc, numpy.finfo, numpy.iinfo):
        return VariableKind(pinned=True)
    return VariableKind(native=True) if cls is numpy.ndarray else None
