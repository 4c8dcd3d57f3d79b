"""Trails: the position of a walk in a tree, kept cheaply and turned into a path only for an error."""

from __future__ import annotations

from typing import Any

from ._registry import require_node

# None at the root. Below it: the parent's trail, the parent, and a position among its children.
Trail = tuple[Any, Any, int] | None


def describe(trail: Trail) -> str:
    """Spell the position that `trail` leads to as an expression, like `tree['a'][0]`."""
    steps = []
    while trail is not None:
        trail, parent, index = trail
        with_keys = require_node(type(parent)).flatten_with_keys_fn
        steps.append(f"[<child {index}>]" if with_keys is None else str(list(with_keys(parent)[0])[index][0]))
    return "tree" + "".join(reversed(steps))


def reject_cycle(trail: Trail) -> None:
    """Raise for the first container on the trail that lies inside itself, if there is one."""
    steps = []
    while trail is not None:
        trail, container, _ = trail
        steps.append((container, trail))
    seen: dict[int, Trail] = {}
    for container, place in reversed(steps):
        if id(container) in seen:
            raise ValueError(f"The tree has a cycle: {describe(place)} is {describe(seen[id(container)])}.")
        seen[id(container)] = place
