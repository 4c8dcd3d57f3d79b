"""`CaptureIR`: a traced and lowered call as plain data, with all that running it needs, and no tracer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from ...variables import Source
from .graph import Graph, Node
from .guards import Row, TensorRow


@attrs.frozen(repr=False)
class Effect:
    """One side effect that each call replays. It prints with the program's own variable names."""

    _action: str
    _target: Source | None = None

    def __str__(self) -> str:
        return self._action if self._target is None else self._action.format(self._target)

    __repr__ = __str__


@attrs.frozen(eq=False)
class Rebound:
    """An item of an outside dict or list that the executor rebinds mid-graph, to free its large tensors."""

    container: int  # Its place in `given`.
    key: str | int
    store: Callable[[Any, Any, Any], None]
    inputs: int | tuple[int, ...]  # Where the tensor or tuple that it holds at first is in `inputs`.
    values: list[tuple[int, Node | tuple[Node, ...]]]  # Each new value, after the next node's serial.


@attrs.frozen(eq=False)
class CaptureIR:
    """A capture as plain data.

    If the guards hold, `replay(graph(*inputs), given)` does what the program does.
    """

    guards: list[Row]
    tensor_guards: list[TensorRow]
    given: list[Source]  # Outside values that the replay needs, as they were before the call.
    inputs: list[Source]
    graph: Graph
    effects: tuple[Effect, ...]
    replay: Callable[[Any, list[Any]], Any]  # It makes the effects, and builds the result.
    switches_modes: bool
    changed: frozenset[Source]  # The outside objects that a call may change.
    rebound: list[Rebound]
    locks: list[int]  # The places in `given` of the locks that a call holds.
    changes_inputs: bool  # In place, perhaps.
    reshapes_inputs: bool
