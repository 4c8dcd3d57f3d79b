"""Calls that wait until the graph has run, such as a print."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...variables import Variable
from ..errors import SideEffect
from ..heap.journal import Event

if TYPE_CHECKING:
    from ..tracer import Tracer


def defer(t: Tracer, text: str, function: Callable[..., Any], *args: Variable) -> None:
    """Call `function(*args)` after the graph, in every call that comes this way. `text` names the effect."""
    if t.journal.seal is not None:
        raise SideEffect(f"{t.journal.seal.what} has a side effect: {text}.", "Move it out of there.")
    t.journal.events.append(Event(function, args, text))
