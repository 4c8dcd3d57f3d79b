"""Checks on global settings that torch's and NumPy's own Python reads: print options and patched operations.

That code really runs, before the call's side effects are replayed, so it would miss the call's changes.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from ...variables import ConstantVariable
from .._torch import patches
from ..errors import SideEffect
from . import reads

if TYPE_CHECKING:
    from ..tracer import Tracer


def _has_written(t: Tracer, objects: Iterable[object]) -> bool:
    return any(id(t.heap.outside.get(id(real))) in t.heap.mutated for real in objects)


def has_patches(t: Tracer) -> bool:
    """Whether one of torch's operations has been monkey-patched, before the traced call or during it."""
    return bool(t.recording.modes.ambient.patched) or _has_written(t, patches.NAMESPACES)


def require_current(t: Tracer, what: str) -> None:
    if t.heap.mutated and _has_written(t, [*patches.print_settings(), *patches.NAMESPACES]):
        reason = f"{what} after the call has set print options or patched torch, and would not see that."
        raise SideEffect(reason, "Make the change outside.")


def _print_options() -> str:
    return repr(sys.modules["numpy"].get_printoptions())


def guard_array_text(t: Tracer) -> None:
    """Guard NumPy's print options, since an array has been turned into text."""
    require_current(t, "An array is turned into text")
    _ = cast(ConstantVariable, reads.query(t, _print_options)).value  # Looking at it is what guards it.
