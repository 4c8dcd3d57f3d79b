"""Making an activation checkpoint's later runs of a body use the same code and input layouts as its first.

A checkpoint matches the tensors that two runs save by their order alone, and compiled code saves others than
eager kernels do. By the second run the modes, the hooks and the code in force may all have changed.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any

import attrs
import torch

from .. import _torch
from .layouts import Layout, layout_of, with_layout


@attrs.frozen
class Run:
    """One run of a checkpoint's body."""

    hook: Any  # The checkpoint's pack hook for this run.
    is_first: bool
    _choices: dict[tuple[Hashable, int], Any]  # Shared by all runs, by the chooser and its turn.
    _turns: collections.Counter[Hashable] = attrs.Factory(collections.Counter)

    def choice(self, chooser: Hashable, choose: Callable[..., Any], *args: Any) -> Any:
        """What `choose(*args)` gave at this point of the first run. None if that run did not come here."""
        self._turns[chooser] += 1
        key = chooser, self._turns[chooser]
        if self.is_first:
            self._choices[key] = choose(*args)
        return self._choices.get(key)


class _Thread(threading.local):
    run: Run | None = None


_thread = _Thread()


def current() -> Run | None:
    """The run whose checkpoint gets the tensors that are saved now, if any."""
    run = _thread.run
    return run if run is not None and run.hook is _torch.checkpoints_hook() else None


def repeatable(body: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a subgraph's callable for one call of torch's non-reentrant `checkpoint`, which runs it again.

    Without this, a subgraph under that checkpoint runs eagerly.
    """
    choices: dict[tuple[Hashable, int], Any] = {}
    first: list[Layout | None] | None = None

    def run(*inputs: Any) -> Any:
        nonlocal first
        is_first = first is None
        with _torch.DisableTorchFunction():
            if first is None:
                first = [layout_of(x) if _is_dense(x) else None for x in inputs]
            else:
                inputs = tuple(with_layout(x, layout) if layout else x for x, layout in zip(inputs, first))
        outer, _thread.run = _thread.run, Run(_torch.checkpoints_hook(), is_first, choices)
        try:
            return body(*inputs)
        finally:
            _thread.run = outer

    return run


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
