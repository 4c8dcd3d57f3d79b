"""The records that `compile` reports: each graph break, and totals for the process."""

from __future__ import annotations

import attrs

from ..locations import Location


@attrs.frozen(repr=False)
class Break:
    """A place where a graph ends and plain Python runs. `location` is in the user's own code."""

    location: Location
    reason: str

    @property
    def file(self) -> str:
        return self.location.file

    @property
    def line(self) -> int:
        return self.location.line

    def __str__(self) -> str:
        return f"{self.location}: {self.reason}"

    __repr__ = __str__


@attrs.define
class Totals:
    """What `compile` has done in this process: graphs captured, seconds spent capturing, and breaks."""

    graphs: int = 0
    seconds: float = 0.0
    breaks: dict[tuple[str, int], Break] = attrs.Factory(dict)


totals = Totals()
