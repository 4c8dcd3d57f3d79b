"""A report as text for a terminal."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

from ._findings import Findings, Fold, Step, Watched, count_nodes, counted, steps
from .core.errors import TraceError
from .core.locations import short_path

# What a terminal gets. The page has everything.
_MOST_GRAPH_LINES = 250
_MOST_ROWS = 20
_MOST_OBJECTS = 30
_MOST_GUARDS_EACH = 8
_WIDEST_CALL = 72


def refusal_text(found: Findings, refusal: TraceError) -> list[str]:
    places = refusal.location.in_program()[::-1] if refusal.location else []
    calls = [f"{short_path(p.file)}:{p.line}, in {p.code.co_name}: {p.text}".rstrip(": ") for p in places]
    return [
        f"{found.title} is refused: {type(refusal).__name__}",
        "",
        str(refusal),
        *_section("Calls that lead there", _at_most(calls, _MOST_ROWS) if calls[1:] else []),
        *_section(
            "Breaks",
            [f"{short_path(b.file)}:{b.line}: {b.location.text}  # {b.reason}" for b in found.breaks],
        ),
    ]


def capture_text(found: Findings) -> list[str]:
    phases = ", ".join(f"{phase} {seconds * 1000:.1f} ms" for phase, seconds in found.seconds.items())
    return [
        f"{found.title} is captured: {', '.join(found.summary)}",
        *_section("Inputs", _at_most(_columns(found.inputs), _MOST_ROWS)),
        *_section("Graph", _at_most(list(_graph_lines(found.graph)), _MOST_GRAPH_LINES)),
        *_section("Symbolic sizes", _at_most(_columns(found.sizes), _MOST_ROWS)),
        *_section("Side effects", _at_most(found.effects, _MOST_ROWS)),
        *_section("Guards", list(_guard_lines(found.guards))),
        "",
        f"Plugins: {', '.join(found.plugins) or 'none'}",
        f"Time: {phases}",
    ]


def _section(heading: str, lines: list[str]) -> list[str]:
    return ["", heading, *(f"  {line}" for line in lines)] if lines else []


def _at_most(lines: list[str], count: int) -> list[str]:
    if len(lines) <= count:
        return lines
    return [*lines[: count - 3], f"... {len(lines) - count + 1:,} more lines ...", *lines[-2:]]


def _columns(rows: list[tuple[str, str, str]]) -> list[str]:
    first, second = (max((len(row[index]) for row in rows), default=0) for index in (0, 1))
    return [f"{a:{first}}  {b:{second}}  {c}" for a, b, c in rows]


def _graph_lines(
    items: list[Step | Fold], indent: str = "", quoted: list[str] | None = None
) -> Iterator[str]:
    """The graph as lines of text, with each source line as a comment above the nodes that it makes.

    `quoted` is a one-item list with the latest such comment, so that it is not repeated.
    """
    quoted = quoted or [""]
    for item, *alike in _runs(items):
        if isinstance(item, Step):
            if place := item.location and item.location.in_user_code():
                quote = f"# {os.path.basename(place.file)}:{place.line}  {place.text[:_WIDEST_CALL]}".rstrip()
                if quote != quoted[0]:
                    quoted[0] = quote
                    yield indent + quote
            yield f"{indent + str(item):{_WIDEST_CALL}}  {item.value}".rstrip()
            continue
        yield indent + (
            f"{item.label} ({item.detail}):" if item.is_module else f"def {item.label}{item.detail}:"
        )
        yield from _graph_lines(item.items, indent + "  ", quoted)
        if alike:
            span = " to ".join(dict.fromkeys([alike[0].label, alike[-1].label]))
            yield f"{indent}{span}: {len(alike)} more like {item.label}"


def _runs(items: list[Step | Fold]) -> Iterator[list[Any]]:
    """Split `items` into runs. Neighbouring module calls with the same operations and shapes share a run."""

    def likeness(item: Step | Fold) -> object:
        if isinstance(item, Step) or not item.is_module or count_nodes(item.items) == 1:
            return id(item)
        return item.detail, [(re.sub(r"[\d_]", "", step.name), step.value) for step in steps(item.items)]

    return (list(run) for _, run in itertools.groupby(items, likeness))


def _guard_lines(groups: list[Watched]) -> Iterator[str]:
    """The guards as lines of text, grouped by object.

    Numbered siblings, such as layers, share an entry. All guards on library objects are counted in one line.
    """
    families: dict[str, list[Watched]] = {}
    for group in groups:
        if group.kind != "library":
            families.setdefault(re.sub(r"(?<=[.\[])\d+\b", "*", group.name), []).append(group)
    entries = list(families.items())
    # With too many, the objects that have no guard on a value are the ones to leave out.
    shown = {name for name, _ in sorted(entries, key=lambda entry: not entry[1][0].on_values)[:_MOST_OBJECTS]}
    for name, members in entries:
        if name in shown:
            first, count = members[0], counted(sum(map(len, members)), "guard")
            yield f"{name}: {count} on {len(members)} objects" if members[1:] else f"{first.name}: {count}"
            listed = first.on_values + (first.on_structure if len(first) <= _MOST_GUARDS_EACH else [])
            yield from (f"  {guard}" for guard in _at_most(listed, _MOST_GUARDS_EACH))
    others = [group for name, members in entries if name not in shown for group in members]
    libraries = [group for group in groups if group.kind == "library"]
    for rest, noun in (others, "more object"), (libraries, "library object"):
        if rest:
            names = ", ".join(group.name for group in sorted(rest, key=len, reverse=True)[:3])
            count = counted(sum(map(len, rest)), "guard")
            yield f"{counted(len(rest), noun)}: {count} ({names}{', ...' * (len(rest) > 3)})"
