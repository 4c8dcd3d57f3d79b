"""Whether two values can be joined into one value of the graph, and the error messages if they cannot."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ...variables import ConstantVariable, TensorVariable, Variable
from ...variables.choices import is_undecided
from ...variables.sources import show
from ...variables.values import ABSENT, UNREAD
from ..errors import BranchMismatch
from ..ir.guards import bits
from ..tensors import inputs, runtime_lists

if TYPE_CHECKING:
    from ..tracer import Tracer


def same_value(first: Variable | None, second: Variable | None) -> bool:
    """Whether the two are surely one value: one Variable, or constants that are equal and print alike."""
    if first is second:
        return True
    if is_undecided(first) or is_undecided(second):
        return False
    if not (
        isinstance(first, ConstantVariable)
        and isinstance(second, ConstantVariable)
        and first.cls is second.cls
    ):
        return False
    if first.cls in (float, complex, range):
        return bool(bits(first.value) == bits(second.value))
    return bool(first.value == second.value) and (
        first.cls in (int, str) or repr(first.value) == repr(second.value)
    )


def mismatch(
    t: Tracer, what: str, path: str, first: Variable | None, second: Variable | None
) -> BranchMismatch:
    refusal = BranchMismatch(
        f"{what} give different values for `{path}`: {describe(first)} and {describe(second)}."
    )
    refusal.location = t.location()
    return refusal


def require_joinable(
    t: Tracer, first: Variable, second: Variable, what: str, path: Callable[[], str]
) -> None:
    """Refuse unless both are numbers of one type, or tensors of one dtype, rank and device."""
    for value in first, second:
        if isinstance(value, TensorVariable):
            inputs.meta_of(t, value)
    kind = runtime_lists.kind_of(t, first)
    if kind is None or kind != runtime_lists.kind_of(t, second):
        raise mismatch(t, what, path(), first, second)


def describe(value: Variable | None) -> str:
    if is_undecided(value):
        return "one of several values"
    if value is UNREAD:
        return "what it was"
    if isinstance(value, TensorVariable):
        return f"a tensor {value.meta or ''}".strip()
    if type(value) is ConstantVariable:
        return show(value.value)
    return "unbound" if value is None or value is ABSENT else f"a {value.cls.__name__}"
