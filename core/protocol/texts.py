"""Text that is made from symbolic numbers. It fixes them only if the program looks at it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from ...variables import ConstantVariable, SymNumberVariable, TupleVariable, Variable
from ...variables.sources import called
from ...variables.values import UnreadConstant
from ..heap import reads
from ..ir.guards import TYPE
from ..sizes import formulas, shapes
from . import folding, growth

if TYPE_CHECKING:
    from ..tracer import Tracer

_LONGEST = 1000


@attrs.frozen
class _FixParts:
    t: Tracer
    parts: list[Variable]

    def __call__(self, text: Variable, value: Any) -> None:
        for part in self.parts:
            folding.scalar(self.t, part)


def _is_pending(part: Variable) -> bool:
    if type(part) is SymNumberVariable:
        return part.hint is not None
    return type(part) is UnreadConstant and type(part.unread[1]) is _FixParts


def is_derived(part: Variable) -> bool:
    return type(part) is UnreadConstant and _is_pending(part)


def _as_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def lazily(t: Tracer, function: Callable[..., str], args: Sequence[Variable]) -> Variable | None:
    """`function(*args)` as if it were an outside string. None unless the numbers in it would be fixed."""
    groups = [arg.items if type(arg) is TupleVariable and arg.cls is tuple else None for arg in args]
    parts = [part for arg, items in zip(args, groups) for part in ([arg] if items is None else items)]
    if not any(map(_is_pending, parts)) or (t.shapes is not None and shapes.of(t).assumptions.facts):
        return None
    if not all(
        _is_pending(part) or (isinstance(part, ConstantVariable) and part.cls in (str, int, float))
        for part in parts
    ):
        return None

    def spelled(spell: Callable[[Any], Any], group: Callable[..., Any]) -> list[Any]:
        def one(part: Any) -> Any:
            return spell(part) if _is_pending(part) else part.value

        return [one(arg) if items is None else group(*map(one, items)) for arg, items in zip(args, groups)]

    values = spelled(reads.current_value, _as_tuple)
    if id(function) in growth.SIZES and growth.size_of_result(function, values) > _LONGEST:
        return None
    try:
        text = function(*values)
    except Exception:
        return None
    if type(text) is not str or len(text) > _LONGEST:
        return None
    paths = spelled(
        lambda part: formulas.source_of(t, part) if type(part) is SymNumberVariable else part.source,
        lambda *items: called(_as_tuple, *items),
    )
    source = called(function, *paths)
    t.guards.add(
        source, TYPE, str
    )  # Evaluating it also fails the guard on a number that does not fit the format.
    return UnreadConstant(text, source, _FixParts(t, parts))
