"""What `compile` tells of itself."""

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
    """The counts of graphs, seconds and breaks in the whole process."""

    graphs: int = 0
    seconds: float = 0.0
    breaks: dict[tuple[str, int], Break] = attrs.Factory(dict)


totals = Totals()
