"""The metadata of NumPy arrays, and made-up arrays with that metadata for inferring a call's result."""

from __future__ import annotations

import math
import sys
from typing import Any

import attrs

from ...core import plugin_api as api

_LARGEST_SAMPLE = 2**28
TRIALS = range(3)


@attrs.frozen
class Form:
    """The class, dtype, shape and strides of an array. A NumPy scalar has no strides."""

    cls: type
    dtype: Any
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None

    def sample(self, trial: int, place: int) -> Any:
        """Make up a value with this metadata: zeros in trial 0, ones in trial 1, else mixed values.

        The mixed values differ with `place`, the position of the operand.
        """
        numpy = sys.modules["numpy"]
        if self.dtype.kind not in "biufc":
            raise api.UnsupportedValue(
                f"NumPy computes with data of the dtype {self.dtype} as the graph runs."
            )
        if self.strides is None:
            return self.cls(number_for(trial, place))
        reaches = [stride * (size - 1) for size, stride in zip(self.shape, self.strides) if size]
        span = sum(map(abs, reaches)) + self.dtype.itemsize
        if max(span, math.prod(self.shape)) > _LARGEST_SAMPLE:
            raise api.UnsupportedValue("NumPy computes with a very large array.", "Make it a tensor.")
        start = -sum(reach for reach in reaches if reach < 0)
        array = numpy.ndarray(self.shape, self.dtype, numpy.zeros(span, "uint8"), start, self.strides)
        mixed = numpy.random.default_rng(place).random(self.shape) if trial > 1 else trial
        array[...] = mixed if trial <= 1 or self.dtype.kind in "fc" else numpy.floor(mixed * 3)
        return array


def number_for(trial: int, place: int) -> int:
    return trial if trial <= 1 else 2 + place


def form_of(value: Any) -> Any:
    """The `Form` of a NumPy array or scalar. A tuple or list gives its type and its items' forms.

    Any other value gives its type.
    """
    numpy = sys.modules["numpy"]
    if isinstance(value, numpy.ndarray):
        return Form(type(value), value.dtype, value.shape, value.strides)
    if isinstance(value, numpy.generic):
        return Form(type(value), value.dtype)
    return (type(value), *map(form_of, value)) if isinstance(value, tuple | list) else type(value)


def check_array_form(value: Any, form: Any) -> None:
    api.holds(form_of(value) == form, "The shape or dtype of NumPy's result depends on the data.")
