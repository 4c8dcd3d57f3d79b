"""What a guard can test. While tracing, guards are only rows of data; `guard_code` compiles them."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import torch

from ...variables import Source
from ...variables.sources import show


@attrs.frozen(eq=False)
class Test:
    """A kind of guard. `fails` is Python that is true when it fails, and `text` is how it is shown.

    In both, `{0}` is the value and `{1}` the expected one. For a value that sums up several settings,
    `facets(source, value)` gives the name and state of each.
    """

    fails: str
    text: str
    facets: Callable[[Source, Any], dict[str, str]] | None = None
    by_equality: bool = False  # An equal object may stand for the expected one.


TYPE = Test("type({0}) is not {1}", "type({0}) is {1}")
IS = Test("{0} is not {1}", "{0} is {1}")
IS_NOT = Test("{0} is {1}", "{0} is not {1}")
EQUALS = Test("{0} != {1}", "{0} == {1}", by_equality=True)
SAME_BITS = Test("bits({0}) != bits({1})", "{0} == {1}")
ALIKE = Test("{0} is not {1} and bits({0}) != bits({1})", "{0} == {1}")
LENGTH = Test("len({0}) != {1}", "len({0}) == {1}", by_equality=True)
KEYS = Test("[*{0}] != {1} or [*map(type, {0})].count(str) != len({1})", "list({0}) == {1}", by_equality=True)
NAMES = Test("[*{0}] != {1}", "list({0}) == {1}", by_equality=True)  # Of keyword arguments.
HAS = Test("{1} not in {0}", "{1} in {0}", by_equality=True)
LACKS = Test("{1} in {0}", "{1} not in {0}", by_equality=True)
DICT_HAS = Test("not dict.__contains__({0}, {1})", "{1} in {0}")
DICT_LACKS = Test("dict.__contains__({0}, {1})", "{1} not in {0}")
EMPTY = Test("{0}", "{0} is empty")
NOT_EMPTY = Test("not {0}", "{0} is not empty")
HOLDS = Test("not ({0})", "{0}")
NONE_OF = Test("id({0}) in map(id, {1})", "{0} is none of {1}")

Row: TypeAlias = tuple[Source, Test, Any]
_ADDRESS = re.compile(" at 0x[0-9a-f]+")


@attrs.frozen(eq=False)
class TensorRow:
    """The metadata that an input must have. None stands for a size or stride that is symbolic."""

    source: Source
    cls: type
    meta: Any
    sizes: tuple[int | None, ...]
    strides: tuple[int | None, ...]

    def __str__(self) -> str:
        sizes, strides = (
            ", ".join("*" if n is None else str(n) for n in ns) for ns in (self.sizes, self.strides)
        )
        dtype = str(self.meta.dtype).removeprefix("torch.")
        grad = ", requires grad" if self.meta.requires_grad else ""
        return f"{self.source} is {dtype}[{sizes}] on {self.meta.device}, strides ({strides}){grad}"


@attrs.frozen(eq=False, repr=False)
class Guard:
    """One condition under which a capture is valid. It prints with the program's own variable names."""

    _row: Row | TensorRow
    _facet: str | None = None  # Of a test with `facets`: the name of the one that has changed.

    @property
    def subject(self) -> str:
        """The name of the value that is tested."""
        return self._facet or str(self._source)

    @property
    def _source(self) -> Source:
        return self._row.source if isinstance(self._row, TensorRow) else self._row[0]

    def __str__(self) -> str:
        if isinstance(self._row, TensorRow):
            return str(self._row)
        source, test, expected = self._row
        if test.facets is None:
            return test.text.format(source, show(expected))
        facets = test.facets(source, expected).items()
        return ", ".join(f"{name} is {state}" for name, state in facets if self._facet in (None, name))

    __repr__ = __str__


def bits(value: Any) -> Any:
    """A key for comparing constants exactly.

    It tells 0.0 from -0.0 and Decimal("1.0") from Decimal("1.00"), and finds NaN equal to NaN.
    """
    if type(value) is range:
        return value.start, value.stop, value.step
    if hasattr(value, "tobytes"):
        return value.tobytes()
    if type(value) in (float, complex):
        return struct.pack("dd", value.real, value.imag)
    return value, _ADDRESS.sub("", f"{value!r} {value}")


def equality_for(value: Any) -> Test:
    kind = type(value)
    if kind is int or kind is str or (kind is float and value and value == value):
        return EQUALS
    if kind in (float, complex, range) or hasattr(kind, "tobytes"):
        return SAME_BITS
    return EQUALS if kind in (bool, bytes, torch.device) else ALIKE
