"""Strings formatted from symbolic numbers. The numbers are specialized only if the program reads the text."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import attrs
import torch

from ...variables import ConstantVariable, RuntimeTextVariable, SymNumberVariable, TupleVariable, Variable
from ...variables.sources import called
from ...variables.values import UnreadConstant
from ..heap import reads
from ..ir.guards import TYPE
from ..sizes import shapes, size_nodes
from . import folding, result_sizes

if TYPE_CHECKING:
    from ..tracer import Tracer

_LONGEST = 1000


@attrs.frozen
class _FixParts:
    t: Tracer
    parts: list[Variable]
    recipe: tuple[Callable[..., str], Sequence[Variable]]

    def __call__(self, text: Variable, value: Any) -> None:
        for part in self.parts:
            folding.scalar(self.t, part)


def _is_pending(part: Variable) -> bool:
    if type(part) is SymNumberVariable:
        return part.hint is not None
    return type(part) is UnreadConstant and type(part.unread[1]) is _FixParts


def is_derived(part: Variable) -> bool:
    return type(part) is UnreadConstant and _is_pending(part)


def recipe_of(text: Variable) -> tuple[Callable[..., str], Sequence[Variable]] | None:
    """The function and arguments that make a string from numbers that may differ between calls, or None."""
    if is_derived(text):
        return cast(Any, text).unread[1].recipe  # type: ignore[no-any-return]
    return text.recipe if type(text) is RuntimeTextVariable else None


def with_blanks(text: Variable) -> str:
    """The text of a string, with "..." for each part that differs between calls."""
    function, args = recipe_of(text) or (None, ())
    if function is str.join:
        return with_blanks(args[0]).join(map(with_blanks, cast(TupleVariable, args[1]).items))
    is_known = function is None and type(text) in (ConstantVariable, UnreadConstant)
    return str(reads.current_value(text)) if is_known else "..."


def _as_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _is_group(part: Variable) -> bool:
    return type(part) is TupleVariable and part.cls in (tuple, torch.Size)


def _leaves(parts: Sequence[Any]) -> Iterator[Variable]:
    for part in parts:
        yield from _leaves(part.items) if _is_group(part) else [part]


def lazily(t: Tracer, function: Callable[..., str], args: Sequence[Variable]) -> Variable | None:
    """The string `function(*args)`, which specializes its symbolic numbers only once the program reads it.

    Like an outside string, it has a Source. None if `args` hold no such number, or it cannot be put off.
    """
    parts = list(_leaves(args))
    if not any(map(_is_pending, parts)) or (t.shapes is not None and shapes.of(t).assumptions.facts):
        return None
    if not all(
        _is_pending(part) or (isinstance(part, ConstantVariable) and part.cls in (str, int, float))
        for part in parts
    ):
        return None

    def spelled(spell: Callable[[Any], Any], call: Callable[..., Any]) -> list[Any]:
        def one(part: Any) -> Any:
            if _is_group(part):
                return call(part.cls, call(_as_tuple, *map(one, part.items)))
            return spell(part) if _is_pending(part) else part.value

        return list(map(one, args))

    values = spelled(reads.current_value, operator.call)
    if id(function) in result_sizes.SIZES and result_sizes.size_of_result(function, values) > _LONGEST:
        return None
    try:
        text = function(*values)
    except Exception:
        return None
    if type(text) is not str or len(text) > _LONGEST:
        return None
    paths = spelled(
        lambda part: size_nodes.source_of(t, part) if type(part) is SymNumberVariable else part.source,
        called,
    )
    source = called(function, *paths)
    t.guards.add(
        source, TYPE, str
    )  # Evaluating it also fails the guard on a number that does not fit the format.
    return UnreadConstant(text, source, _FixParts(t, parts, (function, args)))
