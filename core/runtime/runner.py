"""Running a segment whose guards have held."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..ir.segment import Segment
from .executor import Executable
from .unwinding import restored_on_error


class Runner:
    def __init__(self, segment: Segment) -> None:
        self.executable = Executable(segment.graph)
        self.compiled: Callable[..., Any] | None = None
        self.replay = segment.replay
        self._given_count = len(segment.given)
        self._switches_modes = segment.switches_modes

    def run_graph(self, values: list[Any], compiled: bool = True) -> Any:
        """`values` are those of the segment's `given` and `inputs`."""
        if self._switches_modes:
            with restored_on_error():
                return self._run(values[self._given_count :], compiled)
        return self._run(values[self._given_count :], compiled)

    def _run(self, inputs: list[Any], compiled: bool) -> Any:
        return self.compiled(*inputs) if compiled and self.compiled else self.executable.take(inputs)
