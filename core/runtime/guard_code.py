"""Guards as one flat function that walks each path once, and returns the call's inputs if all hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...variables import Source
from ...variables.sources import ATTRIBUTE, CALL, FORMULA, ITEM, PINNED
from ..ir.guards import EQUALS, HAS, IS, KEYS, LACKS, LENGTH, NAMES, NONE_OF, Row, bits
from .codegen import Writer

TENSORS_DIFFER = -1
# It gives a list of the inputs, or the number of the row that fails.
Fetch = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_BY_EQUALITY = EQUALS, HAS, LACKS, LENGTH, KEYS, NAMES


class GuardWriter(Writer):
    def __init__(self) -> None:
        super().__init__(bits=bits, math=math, torch=torch)
        self.locals: dict[Source, str] = {}
        self._conditions: set[str] = set()
        self.row_of_line: list[int] = []
        self._expressions: dict[str, str] = {}

    def value(self, source: Source) -> str:
        """The name of a local that holds the value at `source`, which is read here if it has not been."""
        pending = [source]
        while pending:
            step = pending[-1]
            missing = (
                [] if step in self.locals else [part for part in step.operands() if part not in self.locals]
            )
            if missing:
                pending += missing
            elif pending.pop() not in self.locals:
                self.locals[step] = self._read(self._expression(step))
        return self.locals[source]

    def _read(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        if expression not in self._expressions:
            name = self._expressions[expression] = f"v{len(self._expressions)}"
            self.lines.append(f" {name} = {expression}")
        return self._expressions[expression]

    def operand(self, part: Any) -> str:
        return self.value(part) if type(part) is Source else self.equal(part)

    def _expression(self, source: Source) -> str:
        form, key = source.form, source.key
        if form is CALL:
            arguments = [
                self.locals[part] if type(part) is Source else self.literal(part) for part in key[1:]
            ]
            return f"{self.literal(key[0])}({', '.join(arguments)})"
        if form is FORMULA:
            return str(key[0].format(*map(self.operand, key[1:])))
        return form.code.format(
            source.base and self.locals[source.base], key if form is ATTRIBUTE else self.operand(key)
        )

    def failure(self, row: Row) -> str:
        source, test, expected = row
        if type(expected) is Source or test in _BY_EQUALITY:
            against = self.operand(expected)
        elif type(expected) is list:
            against = f"({''.join(self.value(part) + ',' for part in expected)})"
        else:
            against = self.literal(expected)
        return test.fails.format(self.value(source), against)

    def check(self, rows: Sequence[Row], numbers: Sequence[int] | None = None) -> None:
        written = self._conditions
        for number, row in zip(numbers or range(len(rows)), rows):
            if not is_trivial(row):
                condition = self.failure(row)
                if condition not in written:
                    written.add(condition)
                    self.lines.append(f" if {condition}: return {number}")
                self.row_of_line += [number] * (len(self.lines) - len(self.row_of_line))

    def check_tensors(self, check: Any, tensors: Sequence[Source]) -> None:
        if tensors:
            self.lines.append(
                f" if not {self.literal(check)}({self.pack(tensors)[1:-1]}): return {TENSORS_DIFFER}"
            )

    def pack(self, sources: Sequence[Source]) -> str:
        return f"[{', '.join([self.value(source) for source in sources])}]"

    def finish(self, result: str) -> Fetch:
        # A path that no longer exists is a failed guard like any other.
        rows = self.literal(
            [*self.row_of_line, *[TENSORS_DIFFER] * (len(self.lines) + 1 - len(self.row_of_line))]
        )
        self.lines = ["try:", *self.lines, f" return {result}", "except Exception as error:"]
        self.lines.append(f" return {rows}[error.__traceback__.tb_lineno - 3]")
        return self.compile("guards", "fn, args, kwargs")


def is_trivial(row: Row) -> bool:
    return row[1] is IS and row[0].form is PINNED and type(row[2]) is not Source


class Evaluation(dict[Source, Any]):
    """The value of each Source in one call, found on demand."""

    _compiled: dict[str, Callable[..., Any]] = {}

    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.roots = {"fn": fn, "args": args, "kwargs": kwargs}

    def run(self, code: str, *values: Any) -> Any:
        function = self._compiled.get(code)
        if function is None:
            if len(self._compiled) > 1000:
                self._compiled.clear()
            body = code.format(*[f"_[{index}]" for index in range(len(values))])
            function = self._compiled[code] = eval(f"lambda *_: {body}", GuardWriter().namespace)
        return function(*values)

    def fails(self, row: Row) -> Any:
        source, test, expected = row
        if test is NONE_OF:
            expected = [self[part] for part in expected]
        return self.run(test.fails, self[source], self[expected] if type(expected) is Source else expected)

    def __missing__(self, source: Source) -> Any:
        form, key = source.form, source.key
        if form is CALL or form is FORMULA:
            parts = [self[part] if type(part) is Source else part for part in key[1:]]
            value = key[0](*parts) if form is CALL else self.run(key[0], *parts)
        elif form is ITEM and type(key) is not Source:
            value = self[source.base][key]  # type: ignore[index]
        elif form.code in self.roots:
            value = self.roots[form.code]
        elif form is ATTRIBUTE:
            value = getattr(self[source.base], key)  # type: ignore[index]
        else:
            value = self.run(
                form.code, source.base and self[source.base], self[key] if type(key) is Source else key
            )
        self[source] = value
        return value
