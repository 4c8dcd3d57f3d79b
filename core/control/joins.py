"""Matching the values that two paths give, down to the leaves in which they differ."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from ...variables import (
    ConstantVariable,
    ConstDictVariable,
    IteratorVariable,
    ListVariable,
    ObjectVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ..errors import BranchMismatch
from ..protocol import classes
from ..state.guards import bits
from ..tensors import inputs
from .subgraphs import NUMBER_TYPES, describe, is_dynamic

if TYPE_CHECKING:
    from ..tracer import Tracer

Plan = Callable[[list[Variable]], Any]


def same_value(first: Variable | None, second: Variable | None) -> bool:
    if first is second:
        return True
    if not (
        isinstance(first, ConstantVariable)
        and isinstance(second, ConstantVariable)
        and first.cls is second.cls
    ):
        return False
    return (
        bits(first.value) == bits(second.value)
        if first.cls in (float, complex)
        else bool(first.value == second.value)
    )


def mismatch(
    t: Tracer, what: str, path: str, first: Variable | None, second: Variable | None
) -> BranchMismatch:
    return BranchMismatch(
        f"{what} give different values for `{path}`: {describe(t, first)} and {describe(t, second)}."
    )


def require_joinable(
    t: Tracer, first: Variable, second: Variable, what: str, path: Callable[[], str]
) -> None:
    """Refuse unless both are numbers of one type, or tensors of one dtype, rank and device."""
    if isinstance(first, TensorVariable) and isinstance(second, TensorVariable):
        kinds = [
            (meta.dtype, meta.device, len(meta.shape), meta.layout)
            for meta in (inputs.meta_of(t, first), inputs.meta_of(t, second))
        ]
        if kinds[0] == kinds[1]:
            return
    elif first.cls is second.cls and first.cls in NUMBER_TYPES:
        return
    raise mismatch(t, what, path(), first, second)


@attrs.define
class Join:
    """Objects made since `born` are joined part by part. Older ones must be the very same on both sides."""

    t: Tracer
    what: str
    born: int
    leaves: list[tuple[Variable, Variable]] = attrs.Factory(list)
    paths: list[str] = attrs.Factory(list)
    # Newer compilers copy a short `return` into both sides, so a local may be met only as part of that.
    names: dict[tuple[int, int], str] = attrs.Factory(dict)
    _partners: dict[int, tuple[Any, Plan]] = attrs.Factory(dict)

    def plan(self, first: Any, second: Any, path: str) -> Plan:
        """A function that builds the joined value from the joined leaves."""
        path = self.names.get((id(first), id(second)), path)
        if same_value(first, second):
            return lambda joined: first
        if first is None or second is None:
            raise mismatch(self.t, self.what, path, first, second)
        if is_dynamic(first) or is_dynamic(second) or first.cls is second.cls is bool:
            require_joinable(self.t, first, second, self.what, lambda: path)
            if (first, second) not in self.leaves:
                self.leaves.append((first, second))
                self.paths.append(path)
            index = self.leaves.index((first, second))
            return lambda joined: joined[index]
        if first.cls is second.cls and isinstance(first, ObjectVariable):
            partner, plan = self._partners.get(id(first)) or self._partners.get(id(second)) or (None, None)
            if plan is None:
                return self._container(first, second, path)
            if partner == (first, second):
                return plan
        raise mismatch(self.t, self.what, path, first, second)

    def _container(self, first: Any, second: Any, path: str) -> Plan:
        if (
            isinstance(first, IteratorVariable)
            and first.private
            and second.private
            and first.steps == second.steps
        ):
            return lambda joined: first
        fresh = min(first.born, second.born) >= self.born
        if (
            isinstance(first, TupleVariable)
            and len(first.items) == len(second.items)
            and not (first.dict or second.dict)
        ):
            parts = [
                self.plan(a, b, f"{path}[{i}]") for i, (a, b) in enumerate(zip(first.items, second.items))
            ]
            return lambda joined: TupleVariable(first.cls, tuple(part(joined) for part in parts))
        plain = type(first) in (ListVariable, ConstDictVariable, ObjectVariable)
        if not (
            fresh
            and plain
            and classes.native_base(first.cls).__module__
            in ("builtins", "collections", types.SimpleNamespace.__module__)
        ):
            raise mismatch(self.t, self.what, path, first, second)
        filled: list[tuple[Any, Any, Plan]] = []

        def build(joined: list[Variable]) -> Any:
            while filled:  # The first side's object becomes the joined one.
                table, key, part = filled.pop()
                table[key] = part(joined)
            return first

        self._partners[id(first)] = self._partners[id(second)] = (first, second), build
        for ours, theirs in zip(_tables(first), _tables(second)):
            names = [
                list(table) if isinstance(table, dict) else list(range(len(table)))
                for table in (ours, theirs)
            ]
            if names[0] != names[1]:
                raise BranchMismatch(f"{self.what} give `{path}` different parts: {names[0]} and {names[1]}.")
            filled += [(ours, key, self.plan(ours[key], theirs[key], f"{path}[{key!r}]")) for key in names[0]]
        return build


def _tables(variable: Any) -> list[Any]:
    contents = variable.entries if isinstance(variable, ConstDictVariable) else getattr(variable, "items", ())
    return [contents, variable.dict.entries if variable.dict else {}, variable.slots or {}]
