"""Telling rounding differences from wrong results, by measuring how far rounding can move each number.

The eager graph is run again with noise of the size of a rounding error on every value. Where the program is
badly conditioned, or a comparison is nearly a tie, the results then scatter as those of correct code may.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch
from ..ir.graph import Graph, Node, map_nodes
from ..runtime.executor import Executable, run_node

_ULPS_AT_ONCE = 4  # A difference this small is accepted without noisy runs.
_TIMES_THE_SCATTER = 8
_MORE_FOR_LONG_SUMS = 4  # The error of one, as in a softmax, moves a whole row the same way. Noise does not.
_SAMPLE = 1024


def is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _noise_of(value: torch.Tensor) -> float:
    """The relative size of the noise to add to `value`: its dtype's epsilon times a count of roundings.

    A sum of n terms loses about √n roundings. A half-precision sum accumulates in float32, and loses one.
    """
    roundings = 1 if value.dtype.itemsize < 4 else max(16, math.isqrt(max(value.shape, default=1)))
    return float(torch.finfo(value.dtype).eps) * roundings


def widened(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor.float() if tensor.is_floating_point() and tensor.dtype.itemsize < 4 else tensor


def _typical(magnitudes: torch.Tensor) -> torch.Tensor:
    """The median of a sample of the nonzero, finite `magnitudes`. Sparsity and huge masks do not sway it."""
    sample = magnitudes.reshape(-1)[:: magnitudes.numel() // _SAMPLE | 1]
    sample = sample[(sample > 0) & sample.isfinite()]
    return sample.median() if sample.numel() else magnitudes.new_zeros(())


def distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """The elementwise absolute difference; for integers and bools, 1 where they differ.

    It is zero where both are the same infinity or NaN, and infinite where only one is.
    """
    first, second = widened(first), widened(second)
    is_same = (first == second) | (first.isnan() & second.isnan())
    if not is_inexact(first):
        return (~is_same).float()
    return (first - second).abs().nan_to_num(torch.inf, torch.inf).masked_fill(is_same, 0)


def is_close(want: torch.Tensor, got: torch.Tensor, scatter: torch.Tensor | None = None) -> bool:
    if want.dtype.itemsize > 1 and torch.equal(want, got):
        return True
    apart = distance(want, got)
    if not is_inexact(want):
        return bool((apart <= (0 if scatter is None else scatter)).all())
    size = widened(want).abs().nan_to_num(0, 0)
    allowed = (
        (size + _typical(size))
        * (_ULPS_AT_ONCE if want.dtype.itemsize > 2 else 1)
        * torch.finfo(want.dtype).eps
    )
    if scatter is not None:
        times = _TIMES_THE_SCATTER * (_MORE_FOR_LONG_SUMS if want.dtype.itemsize > 2 else 1)
        allowed = allowed + (scatter + _typical(scatter)) * times
    return bool((apart <= allowed).all())


class Noisy:
    """Calling it runs a graph with noise on its inputs and on what each operation computes."""

    def __init__(self, graph: Graph, generator: torch.Generator) -> None:
        self.graph, self.generator = graph, generator

    def shaken(self, value: Any) -> Any:
        if not is_inexact(value) or value.dtype.itemsize < 2:
            return value
        noise = torch.rand(value.shape, generator=self.generator, device="cpu").to(value.device) * 2 - 1
        wide = value.float() if value.dtype.itemsize < 4 else value
        shaken = (wide * (1 + noise.to(wide.dtype) * _noise_of(value))).to(value.dtype)
        return torch.empty_like(value).copy_(shaken)

    def shake_in_place(self, value: Any) -> None:
        if is_inexact(value) and 0 not in value.stride():
            value.data.copy_(self.shaken(value.detach()))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        values: dict[Node, Any] = dict(zip(self.graph.parameters, inputs))
        last_users = {part: node for node in self.graph.nodes for part in node.inputs}
        last_users |= dict.fromkeys(self.graph.outputs)

        def fetch(arg: Any) -> Any:
            return values[arg] if type(arg) is Node else Executable(arg)

        for node in self.graph.nodes:
            result = values[node] = run_node(node, fetch)
            if not node.rules.is_cast:
                for target in node.writes:
                    self.shake_in_place(values[target])
                if is_inexact(result) and _is_new(result, [values[part] for part in node.inputs]):
                    values[node] = self.shaken(result)
            for part in node.inputs:
                if last_users[part] is node:
                    values.pop(part, None)
        return map_nodes(self.graph.outputs, fetch)  # type: ignore[no-any-return]


def _is_new(result: torch.Tensor, operands: list[Any]) -> bool:
    """Whether `result` has memory of its own, and is no alias of an operand.

    An item of a tuple counts as new, unless it is a view or has been written in place.
    """
    memories = {_torch.storage_id(part) for part in operands if isinstance(part, torch.Tensor)}
    is_item = any(isinstance(part, tuple | list) for part in operands)
    is_shared = is_item and (_torch.is_view(result) or _torch.version_of(result) or result.is_inference())
    return _torch.storage_id(result) not in memories and not is_shared
