"""Checking guards without compiling them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...variables import Source
from ...variables.sources import ARGUMENTS, ATTRIBUTE, CALL, FORMULA, ITEM, KEYWORDS, ROOT
from ..ir.guards import NONE_OF, TYPE, Row, bits


class _Functions(dict[str, Callable[..., Any]]):
    """A cache that compiles an expression template, such as `{0}[{1}]`, into a function of its fields."""

    def __missing__(self, code: str) -> Callable[..., Any]:
        if len(self) > 1000:
            self.clear()
        names = [f"x{index}" for index in range(max([1, *map(int, re.findall(r"{(\d+)}", code))]) + 1)]
        text = f"lambda {'=None, '.join(names)}=None, *rest: {code.format(*names)}"
        function = self[code] = eval(text, {"bits": bits, "math": math, "torch": torch})
        return function  # type: ignore[no-any-return]


_FUNCTIONS = _Functions()


class Evaluation(dict[Source, Any]):
    """The value of each Source in one call, found on demand."""

    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.roots = {ROOT: fn, ARGUMENTS: args, KEYWORDS: kwargs}

    def first_failure(self, rows: Sequence[Row]) -> int | None:
        number = 0
        try:
            for number, (source, test, expected) in enumerate(rows):
                if test is TYPE:
                    if type(self[source]) is not expected:
                        return number
                    continue
                if type(expected) is Source:
                    expected = self[expected]
                elif test is NONE_OF:
                    expected = [self[part] for part in expected]
                if _FUNCTIONS[test.fails](self[source], expected):
                    return number
        except Exception:
            return number
        return None

    def __missing__(self, source: Source) -> Any:
        form, key = source.form, source.key
        base: Any = source.base
        if form is ITEM and type(key) is not Source:
            value = self[base][key]
        elif form is ATTRIBUTE:
            value = getattr(self[base], key)
        elif form is CALL or form is FORMULA:
            parts = [self[part] if type(part) is Source else part for part in key[1:]]
            value = (key[0] if form is CALL else _FUNCTIONS[key[0]])(*parts)
        elif form in self.roots:
            value = self.roots[form]
        else:
            value = _FUNCTIONS[form.code](base and self[base], self[key] if type(key) is Source else key)
        self[source] = value
        return value
