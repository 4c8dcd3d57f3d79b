"""Estimates of result size for C functions that can make a huge result from small arguments, such as `pow`.

Such a call cannot be interrupted, so its size is checked first. Sizes are in the unit of `limits.items`.
"""

from __future__ import annotations

import math
import operator
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

_CHARACTERS_PER_ITEM = 10
_WIDTH = re.compile(r"(?:%|\{[^{}]*:)[^\w%{}]*[<>^=]?0?\.?(\d{7,18})")
_TEXTS = str, bytes, bytearray


def _power(base: Any, exponent: Any = 1, modulus: Any = None) -> int:
    is_whole = isinstance(base, int) and isinstance(exponent, int) and modulus is None
    return (abs(base).bit_length() - 1) * exponent if is_whole and base else 0


def _shifted(number: Any, places: Any) -> int:
    return places if isinstance(number, int) and isinstance(places, int) and number else 0


def _repeated(first: Any, second: Any) -> int:
    text, count = (second, first) if isinstance(second, _TEXTS) else (first, second)
    is_valid = isinstance(text, _TEXTS) and type(count) is int and count <= sys.maxsize
    return len(text) * count // _CHARACTERS_PER_ITEM if is_valid else 0


def _factorial(count: Any) -> int:
    return count * count.bit_length() if type(count) is int else 0


def _choices(total: Any, chosen: Any = None) -> int:
    return chosen * total.bit_length() if type(total) is int is type(chosen) else _factorial(total)


def _combinations(total: Any, chosen: Any) -> int:
    return _choices(total, min(chosen, total - chosen)) if type(total) is int is type(chosen) else 0


def _filled(*args: Any) -> int:
    return max([arg for arg in args if type(arg) is int], default=0) // _CHARACTERS_PER_ITEM


def _interpolated(template: Any, *args: Any) -> int:
    return _filled(*map(int, _WIDTH.findall(template))) if type(template) is str else 0


def _formatted(value: Any, spec: Any = "") -> int:
    return _interpolated(f"{{:{spec}") if type(spec) is str else 0


_RULES: list[tuple[Callable[..., int], list[Any]]] = [
    (_power, [pow, operator.pow, operator.ipow, int.__pow__]),
    (_shifted, [operator.lshift, operator.ilshift, int.__lshift__]),
    (
        _repeated,
        [
            operator.mul,
            operator.imul,
            *[vars(cls)[name] for cls in _TEXTS for name in ("__mul__", "__rmul__")],
        ],
    ),
    (_factorial, [math.factorial]),
    (_choices, [math.perm]),
    (_combinations, [math.comb]),
    (_filled, [bytes, bytearray]),
    (
        _filled,
        [vars(cls)[name] for cls in _TEXTS for name in ("ljust", "rjust", "center", "zfill", "expandtabs")],
    ),
    (lambda number, *args: _filled(*args), [int.to_bytes]),
    (_interpolated, [operator.mod, operator.imod, str.__mod__, str.format]),
    (_formatted, [str.__format__, int.__format__, float.__format__]),
]
SIZES = {id(function): rule for rule, functions in _RULES for function in functions}


def size_of_result(function: Any, args: Sequence[Any]) -> int:
    """Estimate the size of `function(*args)` without calling it, in the unit of `limits.items`.

    Gives 0 if the result is in proportion to the arguments, or if the function will reject them.
    """
    try:
        return SIZES[id(function)](*args)
    except TypeError:
        return 0
