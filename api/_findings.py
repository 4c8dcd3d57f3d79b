"""What `explain` finds, as plain records."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from .core.breaks.break_records import Break
from .core.locations import Location


@attrs.frozen
class Step:
    """One node of the graph, as a report shows it. One without a name is the graph's `return` or `raise`."""

    name: str
    call: str
    value: str = ""
    location: Location | None = None

    def __str__(self) -> str:
        return f"{self.name} = {self.call}" if self.name else self.call


@attrs.frozen
class Fold:
    """A collapsible group in a report's graph: the steps of one module call, or of one subgraph."""

    label: str
    detail: str  # The module's class, or the subgraph's parameters.
    is_module: bool
    items: list[Step | Fold] = attrs.Factory(list)


@attrs.frozen
class Watched:
    """The guards on one object, as text. Those on values come first: they are the likeliest to fail."""

    name: str
    kind: str
    on_values: list[str] = attrs.Factory(list)
    on_structure: list[str] = attrs.Factory(list)

    def __len__(self) -> int:
        return len(self.on_values) + len(self.on_structure)


@attrs.frozen
class Findings:
    """All that a report shows, as text and source locations."""

    title: str
    graph: list[Step | Fold] = attrs.Factory(list)
    inputs: list[tuple[str, str, str]] = attrs.Factory(list)  # Name, value, origin.
    guards: list[Watched] = attrs.Factory(list)
    effects: list[str] = attrs.Factory(list)
    sizes: list[tuple[str, str, str]] = attrs.Factory(list)  # Name, range, origin.
    plugins: list[str] = attrs.Factory(list)
    seconds: dict[str, float] = attrs.Factory(dict)
    breaks: list[Break] = attrs.Factory(list)

    @property
    def summary(self) -> list[str]:
        return [
            counted(count_nodes(self.graph), "node"),
            counted(len(self.inputs), "input"),
            counted(sum(map(len, self.guards)), "guard"),
            counted(len(self.effects), "side effect"),
        ]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def steps(items: list[Step | Fold]) -> Iterator[Step]:
    for item in items:
        yield from steps(item.items) if isinstance(item, Fold) else (item,)


def count_nodes(items: list[Step | Fold]) -> int:
    return sum(bool(step.name) for step in steps(items))
