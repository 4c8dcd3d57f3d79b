"""Whether a new capture makes an older one redundant. A wrong yes only costs a recapture."""

from __future__ import annotations

from typing import Any

import torch

from ..capture import Capture
from ..ir.guards import EQUALS, HOLDS, SAME_BITS, TensorRow
from ..runtime.guard_walk import Evaluation


def covers(newer: Capture, older: Capture, fn: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether `newer` is more general than `older` and serves its calls too, so that `older` can go.

    The test: the present call, given the sizes and numbers of `older`, must pass the guards of both.
    """
    rows = {str(row.source): row for row in older._checker.tensors}
    pairs = [(row, rows.get(str(row.source))) for row in newer._checker.tensors]
    if _generality(newer) <= _generality(older) or not all(old and _takes_in(new, old) for new, old in pairs):
        return False
    numbers = {str(source): source for source in newer._symbolic_numbers}
    fixed = {
        source: value
        for source, test, value in older._checker.rows
        if test in (EQUALS, SAME_BITS) and type(value) in (int, float) and str(source) in numbers
    }
    theirs, ours = Evaluation(fn, args, kwargs), Evaluation(fn, args, kwargs)
    theirs.update(fixed)
    if theirs.first_failure([row for row in older._checker.rows if row[1] is not HOLDS]) is not None:
        return False
    ours.update({numbers[str(source)]: value for source, value in fixed.items()})
    for new, old in pairs:
        if old is not None and None in new.sizes:
            ours[new.source] = torch.empty_strided(old.meta.shape, old.meta.strides, device="meta")
    return ours.first_failure([row for row in newer._checker.rows if row[1] is HOLDS]) is None


def _generality(capture: Capture) -> tuple[int, ...]:
    symbols = sum(row.sizes.count(None) for row in capture._checker.tensors) + len(capture._symbolic_numbers)
    distinct = len(capture._shapes.sources) if capture._shapes else 0
    return symbols, -capture._options.policy.least_size, distinct


def _takes_in(new: TensorRow, old: TensorRow) -> bool:
    kinds = [
        (row.cls, len(row.sizes), row.meta.dtype, row.meta.device, row.meta.requires_grad, row.meta.inference)
        for row in (new, old)
    ]
    pairs = zip((*new.sizes, *new.strides), (*old.sizes, *old.strides))
    return kinds[0] == kinds[1] and all(ours is None or ours == theirs for ours, theirs in pairs)
