"""Polyfills for traced code's calls of treetrace's own functions and wrappers, such as `cond` and `trace`."""

from __future__ import annotations

from typing import Any

from . import _control_flow, _entry
from ._compiled import CompiledFunction, CompiledModule, compile
from ._traced import TracedFunction, TracedModule
from .core.model_tables import ModelTable
from .plugins.higher_order import cond, map, scan, while_loop

table = ModelTable()
table.polyfill(_control_flow.cond)(cond.cond)
table.polyfill(_control_flow.while_loop)(while_loop.while_loop)
table.polyfill(_control_flow.scan)(scan.scan)
table.polyfill(_control_flow.map)(map.map_rows)


@table.polyfill(
    TracedFunction.__call__, TracedModule.forward, CompiledFunction.__call__, CompiledModule.forward
)
def _call_the_original(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self.__wrapped__(*args, **kwargs)


@table.polyfill(_entry.trace, compile)
def _leave_as_it_is(fn: Any = None, **options: Any) -> Any:
    return _leave_as_it_is if fn is None else fn


@table.polyfill(TracedModule.__getattr__)
def _attribute_of_the_original(self: Any, name: str, /) -> Any:
    return getattr(self.__wrapped__, name)
