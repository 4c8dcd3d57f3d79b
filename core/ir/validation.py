"""The ATen operators that reject some data, and how compiled code keeps their checks.

A compiler drops most such checks, and one that it keeps ends the process if it fails in a parallel loop. So
compiled code gets operands that are always valid, and gives one more result: whether the real ones were.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch

aten = torch.ops.aten
# A check gets the operands by name. It appends its conditions to the list, and replaces unsafe operands.
Check = Callable[[dict[str, Any], list[torch.Tensor]], None]
_POSITIONS = frozenset({"index", "indices", "target", "targets", "offsets", "sorter", "repeats"})
_DIVISIONS = frozenset({"floor_divide", "remainder", "fmod", "div"})


def _is_integral(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex())


def _within(index: torch.Tensor, low: Any, size: Any, conditions: list[torch.Tensor]) -> torch.Tensor:
    clamped = index.clamp(low, size - 1)
    conditions.append(clamped == index)
    return clamped


def _along_dim(operands: dict[str, Any], conditions: list[torch.Tensor]) -> None:
    tensor = operands["self"]
    size = tensor.shape[operands["dim"]] if tensor.dim() else 1
    operands["index"] = _within(operands["index"], 0, size, conditions)


def _embedding(operands: dict[str, Any], conditions: list[torch.Tensor]) -> None:
    size = operands["weight"].shape[0] if "weight" in operands else operands["num_weights"]
    operands["indices"] = _within(operands["indices"], 0, size, conditions)


def _subscript(operands: dict[str, Any], conditions: list[torch.Tensor]) -> None:
    indices, sizes = [], iter(operands["self"].shape)
    for index in operands["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        *_, size = [next(sizes) for _ in range(index.dim() if is_mask else 1)] or [0]
        indices.append(index if index is None or is_mask else _within(index, -size, size, conditions))
    operands["indices"] = indices


def _class_labels(operands: dict[str, Any], conditions: list[torch.Tensor]) -> None:
    scores, labels = operands["self"], operands["target"]
    clamped = labels.clamp(0, scores.shape[min(1, scores.dim() - 1)] - 1)
    operands["target"] = torch.where(labels == operands["ignore_index"], labels, clamped)
    conditions.append(operands["target"] == labels)


def _probabilities(operands: dict[str, Any], conditions: list[torch.Tensor]) -> None:
    conditions += [(operands[name] >= 0) & (operands[name] <= 1) for name in ("self", "target")]


def _divisor(operands: dict[str, Any], conditions: list[torch.Tensor]) -> None:
    conditions.append(operands["other"] != 0)
    operands["other"] = operands["other"].masked_fill(~conditions[-1], 1)


def _asserted(operands: dict[str, Any], conditions: list[torch.Tensor]) -> None:
    conditions.append(operands["self"] != 0)


_CHECKS: dict[str, Check] = {
    name: check
    for names, check in {
        "gather index_select index_add index_copy scatter scatter_add scatter_reduce": _along_dim,
        "embedding embedding_dense_backward": _embedding,
        "index index_put _index_put_impl": _subscript,
        "nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward": _class_labels,
        "binary_cross_entropy": _probabilities,
        "_assert_async": _asserted,
    }.items()
    for name in names.split()
}


def _unknown(operands: dict[str, Any], conditions: list[torch.Tensor]) -> None:
    """The placeholder check of an operator that takes indices but is not in `_CHECKS`. It tests nothing.

    Such a forward operator is kept from compilers. A backward one is covered by its forward's check.
    """


UNKNOWN: Check = _unknown


@functools.lru_cache(maxsize=4096)
def _signature(op: Any) -> tuple[str, list[str]]:
    schema = _torch.schema_of(op)
    name = schema.name.partition("::")[2].removesuffix("_") if op.namespace == "aten" else ""
    return name, [argument.name for argument in schema.arguments]


def check_of(op: Any, args: Any, kwargs: dict[str, Any]) -> Check | None:
    """The function that checks this ATen call's data, such as its indices. None if all data is valid."""
    name, names = _signature(op)
    if name in _CHECKS:
        return _CHECKS[name]
    if name not in _DIVISIONS and _POSITIONS.isdisjoint(names):
        return None
    operands = dict(zip(names, args)) | kwargs
    if name in _DIVISIONS:
        is_whole = name != "div" or operands.get("rounding_mode")
        is_real = isinstance(operands["self"], float) or not all(
            _is_integral(part) for part in operands.values() if isinstance(part, torch.Tensor)
        )
        return _divisor if is_whole and not is_real and _is_integral(operands.get("other")) else None
    return UNKNOWN if any(_is_integral(operands.get(key)) for key in _POSITIONS) else None


class _Validating(_torch.TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.conditions: list[torch.Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if parts := _torch.composite_kernel(op):
            with self:
                return parts(*args, **kwargs)
        check = check_of(op, args, kwargs) if isinstance(op, _torch.OpOverload) else None
        if check is None:
            return op(*args, **kwargs)
        names = _signature(op)[1]
        operands = dict(zip(names, args)) | kwargs
        check(operands, self.conditions)
        if check is _asserted:
            return None
        return op(*[operands[name] for name in names[: len(args)]], **{key: operands[key] for key in kwargs})


def begin_validation() -> Any:
    """Enter a dispatch mode that makes each operator's operands valid, and notes whether they were.

    This is the first node of a graph that a compiler traces. `end_validation` leaves the mode.
    """
    return _Validating().__enter__()


def end_validation(mode: Any) -> torch.Tensor:
    """Stop collecting conditions, and give a tensor that says whether all the data was valid."""
    mode.__exit__(None, None, None)
    flags: list[torch.Tensor] = [condition.all() for condition in mode.conditions] or [
        torch.ones((), dtype=torch.bool)
    ]
    return functools.reduce(torch.logical_and, flags)
