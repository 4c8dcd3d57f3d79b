"""The model of `switch`, where torch has it: nested `cond`s that each halve the list of branches."""

from __future__ import annotations

from typing import Any

import torch

from ...core import _torch
from ...core import plugin_api as api


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    is_switch = issubclass(type(op), _torch.HigherOrderOperator) and op.name() == "switch"  # type: ignore[attr-defined]
    return _handler if is_switch else None


def _handler(t: api.Tracer, index: api.Variable, branches: api.Variable, operands: api.Variable) -> Any:
    return api.call(t, _checked, index, branches, operands)


def _checked(index: Any, branches: Any, operands: Any) -> Any:
    place = int(index)
    if not 0 <= place < len(branches):
        raise AssertionError(f"switch index {place} out of range for {len(branches)} branches")
    return _chosen(place, 0, branches, operands)


def _chosen(place: int, first: int, branches: Any, operands: Any) -> Any:
    if len(branches) == 1:
        return branches[0](*operands)
    half = len(branches) // 2
    return torch.cond(
        place < first + half,
        lambda *given: _chosen(place, first, branches[:half], given),
        lambda *given: _chosen(place, first + half, branches[half:], given),
        operands,
    )
