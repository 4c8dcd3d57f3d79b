"""Variables for containers. Each keeps its contents in a real container, which gives it Python's rules."""

from __future__ import annotations

from typing import Any

import attrs

from .objects import ObjectVariable
from .values import Variable


@attrs.define(eq=False, weakref_slot=False, repr=False)
class TupleVariable(ObjectVariable):
    items: tuple[Variable, ...]


@attrs.define(eq=False, weakref_slot=False, repr=False)
class ListVariable(ObjectVariable):
    """A list or a deque.

    An outside one has no `items` until they are needed; appending does not need them.
    """

    items: Any
    original: list[Variable] | None = None
    appended: list[Variable] | None = None


@attrs.define(eq=False, weakref_slot=False)
class Change:
    """What an outside dict held under a key that has been written."""

    original: Variable
    moved: bool = False


@attrs.define(eq=False, weakref_slot=False, repr=False)
class ConstDictVariable(ObjectVariable):
    """A dict, or the namespace of an instance, class or module. Its keys are known while tracing.

    Until an outside dict is `complete`, `entries` holds only the keys that were asked for.
    """

    entries: dict[Any, Variable]
    complete: bool = True
    changes: dict[Any, Change] | None = None
    owner: ObjectVariable | None = None  # The class whose namespace this is.
    measured: bool = False  # Its length was read.
    reordered: bool = False
    fixed: bool = False  # It cannot change, so reading it needs no guard.


@attrs.define(eq=False, weakref_slot=False, repr=False)
class SetVariable(ObjectVariable):
    """A set or frozenset. An outside one has no `members` until they are needed."""

    members: Any
    original: list[Any] | None = None


@attrs.define(eq=False, weakref_slot=False, repr=False)
class ViewVariable(ObjectVariable):
    """The keys, values or items of a dict, or a read-only proxy of a mapping."""

    mapping: Any
