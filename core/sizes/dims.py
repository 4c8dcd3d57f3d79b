"""Dims: names for sizes that may differ between calls."""

from __future__ import annotations

import enum
import functools
from typing import Any, ClassVar

import attrs

from .. import _torch


class Hint(enum.Enum):
    AUTO = "Dim.AUTO"
    DYNAMIC = "Dim.DYNAMIC"
    STATIC = "Dim.STATIC"
    SEEN_TO_CHANGE = "automatic"

    def __repr__(self) -> str:
        return self.value

    __str__ = __repr__

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return getattr, (Dim, self.name)

    def __call__(self, *, min: int | None = None, max: int | None = None) -> Bounded:
        """This hint with bounds on the size, as in `Dim.AUTO(min=2, max=8)`."""
        _check_bounds(self.value, min, max)
        return Bounded(self, min, max)


@attrs.frozen(repr=False)
class Bounded:
    hint: Hint
    min: int | None
    max: int | None

    def __repr__(self) -> str:
        return f"{self.hint}(min={self.min}, max={self.max})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(self.hint, min=self.min, max=self.max), ()


def hint_of(entry: object) -> Hint | None:
    return entry.hint if isinstance(entry, Bounded) else entry if isinstance(entry, Hint) else None


def _check_bounds(name: str, low: Any, high: Any) -> None:
    for label, bound in ("min", low), ("max", high):
        if bound is not None and (type(bound) is not int or bound < 0):
            raise ValueError(f"The {label} of the Dim {name!r} must be an int from 0 up, not {bound!r}.")
    if high is not None and high < (low or 0):
        raise ValueError(f"The Dim {name!r} has max={high} below min={low}.")


AUTOMATIC = Hint.SEEN_TO_CHANGE


@attrs.frozen(repr=False, init=False)
class Dim:
    """A size that may vary from `min` to `max`. One Dim used twice means equal sizes.

    `2 * n + 1` is a Dim derived from `n`. `Dim.AUTO` is dynamic as far as the program allows,
    `Dim.DYNAMIC` is the same but must not become a constant, and `Dim.STATIC` never varies.
    `Dim.AUTO(min=2, max=8)` adds bounds.
    """

    AUTO: ClassVar[Hint] = Hint.AUTO
    DYNAMIC: ClassVar[Hint] = Hint.DYNAMIC
    STATIC: ClassVar[Hint] = Hint.STATIC

    _name: str
    _min: int | None
    _max: int | None
    _scale: int
    _offset: int
    _lenient: bool = attrs.field(eq=False)  # One of torch's, whose ranges do not speak for 0 and 1.

    def __init__(self, name: str, *, min: int | None = None, max: int | None = None) -> None:
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"The name of a Dim must be an identifier, not {name!r}.")
        _check_bounds(name, min, max)
        self.__attrs_init__(name, min, max, 1, 0, False)

    @property
    def name(self) -> str:
        scaled = self._name if self._scale == 1 else f"{self._scale}*{self._name}"
        return f"{scaled} {'-+'[self._offset > 0]} {abs(self._offset)}" if self._offset else scaled

    @property
    def min(self) -> int:
        return (self._min or 0) * self._scale + self._offset

    @property
    def max(self) -> int | None:
        return None if self._max is None else self._max * self._scale + self._offset

    @property
    def root(self) -> Dim:
        """The Dim that this one is derived from, or itself."""
        return self._derive(1, 0)

    def _derive(self, scale: int, offset: int, lenient: bool = False) -> Dim:
        derived = object.__new__(Dim)
        derived.__attrs_init__(self._name, self._min, self._max, scale, offset, lenient or self._lenient)
        return derived

    def __add__(self, number: int) -> Dim:
        if type(number) is not int:
            raise TypeError(f"Only an int can be added to or taken from a Dim, not {number!r}.")
        return self._derive(self._scale, self._offset + number)

    def __sub__(self, number: int) -> Dim:
        return self + (-number if type(number) is int else number)

    def __mul__(self, number: int) -> Dim:
        if type(number) is not int or number < 1:
            raise TypeError(f"A Dim can only be multiplied by an int from 1 up, not {number!r}.")
        return self._derive(self._scale * number, self._offset * number)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        if (self._scale, self._offset) != (1, 0):
            return self.name
        bounds = [
            f", {label}={bound}"
            for label, bound in (("min", self._min), ("max", self._max))
            if bound is not None
        ]
        return f'Dim("{self._name}"{"".join(bounds)})'


Dim.__module__ = "treetrace"  # Pickles name it.


def dims(*names: str, min: int | None = None, max: int | None = None) -> tuple[Dim, ...]:
    """A Dim for each name, all with the same range."""
    return tuple(Dim(name, min=min, max=max) for name in names)


def adopt(entry: Any) -> Any:
    """Our equivalent of one of torch's Dims or hints. Anything else is returned as it is."""
    classes = _torch.dim_classes()
    if classes is None or not isinstance(entry, classes):
        return entry
    _, hint, static = classes
    if isinstance(entry, hint):
        ours = Hint[entry.type.name]
        return ours if entry.min is None and entry.max is None else ours(min=entry.min, max=entry.max)
    if isinstance(entry, static):
        return entry.value
    root = getattr(entry, "root", entry)
    top = None if str(root.max) == "int_oo" else int(root.max)
    offset = 0 if root is entry else int(entry.fn(0))
    scale = 1 if root is entry else int(entry.fn(1)) - offset
    return Dim(root.__name__, min=int(root.min) or None, max=top)._derive(scale, offset, lenient=not root.min)
