"""Calls that wait until the graph has run, such as a print."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from ...variables import ObjectVariable, TensorVariable, Variable
from ..errors import LimitExceeded, SideEffect
from ..heap import snapshots
from ..heap.identity import storage_of
from ..heap.journal import Event
from ..limits import limits

if TYPE_CHECKING:
    from ..tracer import Tracer


def defer(
    t: Tracer, text: str, function: Callable[..., Any], *args: Variable, is_notice: bool = False
) -> None:
    """Have `function(*args)` called after the graph, in every call that takes this path.

    `text` names the side effect in messages.
    """
    if t.journal.seal is not None:
        raise SideEffect(f"{t.journal.seal.what} has a side effect: {text}.", "Move it out of there.")
    if len(t.journal.events) > limits.nodes:
        raise LimitExceeded(f"The program has more side effects than limits.nodes ({limits.nodes:,}).")
    t.journal.events.append(Event(function, args, text, is_notice=is_notice))


def require_as_it_is_now(t: Tracer, value: Variable, what: str) -> None:
    """Refuse if `value`, which a deferred call will read, changes in the rest of the trace."""
    parts = [
        part
        for part in snapshots.reachable([value], lambda part: True)
        if issubclass(type(part), ObjectVariable)
    ]
    before = [(part, snapshots.take(cast(ObjectVariable, part))) for part in parts]
    storages = [storage_of(part) for part in parts if issubclass(type(part), TensorVariable)]
    writes, location = len(t.recording.written), t.location()

    def check() -> None:
        written = [storage_of(tensor) for tensor in t.recording.written[writes:]]
        # An outside object may hold anything, and two inputs may share memory.
        is_open = any(part.source is not None for part in parts)
        if (written and (is_open or any(storage in storages for storage in written))) or any(
            snapshots.has_changed(cast(ObjectVariable, part), snapshot) for part, snapshot in before
        ):
            refusal = SideEffect(f"{what} may change before it is written out.", "Pass its text, or a copy.")
            refusal.location = location
            raise refusal

    t.heap.final_checks.append(check)
