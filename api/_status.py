"""`wait`, which waits for compiling, and `status`, which reports each capture's tier."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import attrs

from ._traced import TracedFunction, TracedModule
from .core.breaks.break_records import Break, totals
from .core.capture import Capture, all_captures
from .core.control.stretches import Stretch
from .core.locations import Location
from .core.tiers import schedule


def wait(timeout: float | None = None) -> bool:
    """Compile all that has been captured, hot or not, and wait. True if that finishes within `timeout`.

    Each piece is checked, and put in force, by its next call. `timeout` is in seconds.
    """
    if timeout is not None and (type(timeout) not in (int, float) or math.isnan(timeout)):
        raise TypeError(f"`timeout` must be a number of seconds or None, not {timeout!r}.")
    return schedule.wait(timeout)


@attrs.frozen
class CaptureStatus:
    name: str
    tier: str
    why: str
    calls: int | None  # They are counted only if there is a compiler.
    gain: float | None  # How many times faster its compiled pieces have been measured to be.
    cause: str

    @classmethod
    def of(cls, capture: Capture) -> CaptureStatus:
        tiers, name, fn = capture._tiers, capture._title, capture._fn
        if type(fn) is Stretch:
            name += f":{Location(fn.code.real, fn.start.offset, None).line}"
        cause = str(capture.recapture or "the first call")
        if tiers is None:
            return cls(name, "eager", "there is nothing for a compiler", None, None, cause)
        return cls(
            name, capture.tier, tiers.schedule.explanation(), tiers.calls, tiers.schedule.gain(), cause
        )


@attrs.frozen(repr=False)
class Status:
    """What `treetrace.status` gives. It prints as a table."""

    captures: list[CaptureStatus]
    breaks: list[Break]

    def __str__(self) -> str:
        rows = [("capture", "tier", "calls", "gain", "why", "cause")] * bool(self.captures)
        for found in self.captures:
            figures = (
                "" if found.calls is None else str(found.calls),
                f"{found.gain:.2f}x" if found.gain else "",
            )
            rows.append((found.name, found.tier, *figures, found.why, found.cause))
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] or ["no captures"]
        return "\n".join([*lines, *[f"break at {found}" for found in self.breaks]])

    __repr__ = __str__


def status(compiled: Any = None) -> Status:
    """Report the breaks and each capture's tier, calls and speedup, for one wrapper or the whole process."""
    if compiled is None:
        return _status(sorted(all_captures, key=lambda capture: capture._born), totals.breaks.values())
    wrappers = compiled, getattr(compiled, "_compiled_call_impl", None), getattr(compiled, "__func__", None)
    for wrapper in wrappers:
        if issubclass(type(wrapper), TracedFunction | TracedModule):
            program = getattr(wrapper._treetrace, "program", None)  # type: ignore[union-attr]
            return _status(wrapper.captures, program.breaks.values() if program else ())  # type: ignore[union-attr]
    raise TypeError(f"`status` takes what `compile` or `trace` has given, not a {type(compiled).__name__}.")


def _status(captures: Iterable[Capture], breaks: Iterable[Break]) -> Status:
    return Status(list(map(CaptureStatus.of, captures)), list(breaks))
