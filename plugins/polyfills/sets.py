"""Polyfills of `repr` and pickling for sets. The other set operations are modelled in `python/sets.py`."""

from __future__ import annotations

from typing import Any

from ...core.model_tables import ModelTable
from ._common import guarded_repr, join_reprs, type_name

table = ModelTable()

# Whether repr goes through a subclass's __iter__, which changed in patch releases.
_SHOWS_ITERATION = "1" not in repr(type("Hiding", (set,), {"__iter__": lambda self: iter(())})({1}))


@table.polyfill(set.__repr__, frozenset.__repr__)
def set_repr(self: Any, /) -> str:
    name = type_name(self)
    base: Any = set if isinstance(self, set) else frozenset

    def render() -> str:
        if not base.__len__(self):
            return f"{name}()"
        display = "{" + join_reprs(list(self if _SHOWS_ITERATION else base.__iter__(self))) + "}"
        return display if type(self) is set else f"{name}({display})"

    return guarded_repr(self, f"{name}(...)", render)


@table.polyfill(set.__reduce__, frozenset.__reduce__)
def set_reduce(self: Any, /) -> tuple[Any, ...]:
    return type(self), (list(self),), self.__getstate__()
