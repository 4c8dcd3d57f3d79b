"""Which of NumPy's callables depend on their arguments alone."""

from __future__ import annotations

import re
import sys
import types
from typing import Any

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
    r"|__(len|iter|contains|getitem|setitem|call|copy|deepcopy|name|class_getitem|array)__"
)
DESCRIPTORS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
TEXTS = "__repr__", "__str__", "__format__"  # These depend on the print options.


def is_numpy(thing: Any) -> bool:
    module = getattr(thing, "__module__", None)
    return type(module) is str and module.partition(".")[0] == "numpy"


def is_pure(target: Any, numpy: Any) -> bool:
    kind = type(target)
    if kind in DESCRIPTORS:
        owners = numpy.ndarray, numpy.generic, numpy.dtype, numpy.ufunc
        name = target.__name__
        is_listed = (
            name in _PURE_FUNCTIONS or name in _PURE_MEMBERS or name in TEXTS or _SPECIAL.fullmatch(name)
        )
        return bool(is_listed) and issubclass(target.__objclass__, owners)
    if kind is numpy.ufunc:
        return not all("O" in signature for signature in target.types)  # `frompyfunc` makes those.
    if not is_numpy(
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
