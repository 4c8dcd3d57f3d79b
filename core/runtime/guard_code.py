"""Compiles guards into flat Python that reads each Source once, and returns the call's inputs if all hold.

Generating that code costs many times what a check does, so the writers are generators, which can be paused.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from ...variables import Source
from ...variables.sources import ATTRIBUTE, CALL, FORMULA, PINNED
from ..ir.guards import IS, Row, bits
from .codegen import Writer

TENSORS_DIFFER = -1
# A guard check. It gives a list of the inputs, or the number of the row that fails, or TENSORS_DIFFER.
Fetch = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_ROWS_IN_A_STEP = 64
T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]


class GuardWriter(Writer):
    most_lines = 200  # In one function. A longer check has several, which hand their values on in a list.

    def __init__(self) -> None:
        super().__init__(bits=bits, math=math, torch=torch)
        self.locals: dict[Source, str] = {}
        self.row_of_line: list[int] = []
        self._conditions: set[str] = set()
        self._expressions: dict[str, str] = {}
        self._parts: list[Callable[..., Any]] = []
        self._handed_on = 0
        self._named: list[Source] = []  # Those that this function has read.

    def value(self, source: Source) -> str:
        """An expression for the value at `source`. The first request emits the lines that read it."""
        pending = [source]
        while pending:
            step = pending[-1]
            missing = (
                [] if step in self.locals else [part for part in step.operands() if part not in self.locals]
            )
            if missing:
                pending += missing
            elif pending.pop() not in self.locals:
                self._read(step, self._expression(step))
        return self.locals[source]

    def _read(self, source: Source, expression: str) -> None:
        if expression.isidentifier():
            self.locals[source] = expression
            return
        if expression not in self._expressions:
            name = self._expressions[expression] = f"v{self._handed_on + len(self._expressions)}"
            self.lines.append(f" {name} = {expression}")
        self.locals[source] = self._expressions[expression]
        self._named.append(source)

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
        if type(expected) is Source or test.by_equality:
            against = self.operand(expected)
        elif type(expected) is list:
            against = f"({''.join(self.value(part) + ',' for part in expected)})"
        else:
            against = self.literal(expected)
        return test.fails.format(self.value(source), against)

    def write(
        self, rows: Sequence[Row], check_tensors: Any, tensors: Sequence[Source], inputs: Sequence[Source]
    ) -> Steps[Fetch]:
        for number, row in enumerate(rows):
            if self.needs(row):
                yield from self._check(number, row)
            if not number % _ROWS_IN_A_STEP or len(self.lines) >= self.most_lines:
                yield from self._pause()
        if tensors:
            packed = yield from self._pack(tensors)
            self.lines.append(f" if not {self.literal(check_tensors)}({packed}): return {TENSORS_DIFFER}")
        packed = yield from self._pack(inputs)  # This may begin a new function, with new `lines`.
        self.lines.append(f" return [{packed}]")
        opening = yield from self.opening(tensors)
        if self._parts:
            opening += " v = []", f" for part in {self.literal(self._parts)}:"
            opening.append("  if (ended := part(fn, args, kwargs, v)) is not None: return ended")
        self.lines[:0], self.row_of_line[:0] = opening, [0] * len(opening)
        return self._function("fn, args, kwargs")

    def needs(self, row: Row) -> bool:
        return not is_trivial(row)

    def opening(self, tensors: Sequence[Source]) -> Steps[list[str]]:
        """The lines that the generated check runs before all others. Only a subclass has any."""
        yield
        return []

    def constant(self, source: Source) -> list[Any]:
        """`[value]` if the value at `source` is known to be the same object in every call, otherwise `[]`."""
        return []

    def _check(self, number: int, row: Row) -> Steps[None]:
        source = row[0]
        if (
            source.form is CALL
            and len(operands := source.operands()) == len(source.key) - 1 > self.most_lines
        ):
            self._read(source, f"{self.literal(source.key[0])}({(yield from self._pack(operands))})")
        condition = self.failure(row)
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.lines.append(f" if {condition}: return {number}")
        self.row_of_line += [number] * (len(self.lines) - len(self.row_of_line))

    def _pack(self, wanted: Sequence[Source]) -> Steps[str]:
        """Emit reads of the `wanted` Sources, and return their values as the text of an argument list."""
        parts: list[Source | list[Any]] = []
        for count, source in enumerate(wanted):
            if not (known := self.constant(source)):
                self.value(source)
                parts.append(source)
            elif parts and isinstance(parts[-1], list):
                parts[-1] += known
            else:
                parts.append(known)
            if not count % _ROWS_IN_A_STEP or len(self.lines) >= self.most_lines:
                yield from self._pause()
        if len(parts) <= self.most_lines:
            return ", ".join(f"*{self.literal(x)}" if isinstance(x, list) else self.locals[x] for x in parts)
        for part in parts:
            if not isinstance(part, list) and not self.locals[part].startswith("v"):
                self._read(part, f"({self.locals[part]})")
        self._end_function()
        constants, places = list[Any](), list[int]()
        for part in parts:
            first = self._handed_on + len(constants)
            places += (
                range(first, first + len(part)) if isinstance(part, list) else [int(self.locals[part][2:-1])]
            )
            constants += part if isinstance(part, list) else ()
        pick = self.literal(operator.itemgetter(*places))
        return f"*{pick}(v[:{self._handed_on}] + {self.literal(constants)})"

    def _pause(self) -> Steps[None]:
        if len(self.lines) >= self.most_lines:
            self._end_function()
        yield

    def _end_function(self) -> None:
        self.lines.append(f" v += [{', '.join(self._expressions.values())}]")
        self._parts.append(self._function("fn, args, kwargs, v"))
        for source in set(self._named):
            self.locals[source] = f"v[{self.locals[source][1:]}]"
        self._handed_on += len(self._expressions)
        self.lines, self.row_of_line, self._named, self._expressions, self._conditions = [], [], [], {}, set()

    def _function(self, parameters: str) -> Callable[..., Any]:
        # A path that no longer exists is a failed guard like any other.
        rows = self.literal(
            [*self.row_of_line, *[TENSORS_DIFFER] * (len(self.lines) - len(self.row_of_line))]
        )
        self.lines = ["try:", *self.lines, "except Exception as error:"]
        self.lines.append(f" return {rows}[error.__traceback__.tb_lineno - 3]")
        return self.compile("guards", parameters)


def is_trivial(row: Row) -> bool:
    return row[1] is IS and row[0].form is PINNED and type(row[2]) is not Source
