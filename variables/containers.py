"""Variables for containers. Each keeps its contents in a real container, which gives it Python's rules."""

from __future__ import annotations

from collections import deque
from typing import Any, TypeAlias

import attrs

from .choices import Cases, ChoiceVariable
from .objects import ObjectVariable
from .values import OpaqueVariable, SymNumberVariable, Variable


@attrs.define(eq=False, weakref_slot=False, repr=False)
class TupleVariable(ObjectVariable):
    items: tuple[Variable, ...]
    host_key: tuple[Any, ...] | None = None  # If it came out of a dict or a set.
    # The older tuples that it may be, or the refusal for asking.
    cases: Cases[Variable] | Exception | None = None


@attrs.frozen
class Either:
    """A stretch of a list whose items depend on a branch."""

    test: SymNumberVariable
    if_true: tuple[Part, ...]
    if_false: tuple[Part, ...]
    refusal: Exception = attrs.field(eq=False)


@attrs.define(eq=False)
class Run:
    """A stretch of a list that a loop on data fills: a real list when the graph runs."""

    items: OpaqueVariable
    samples: list[Variable] = attrs.Factory(list)  # One for each append in the loop's round.
    open: bool = True  # The round is being traced.


Part: TypeAlias = Variable | Either | Run


@attrs.define(eq=False, weakref_slot=False, repr=False)
class ListVariable(ObjectVariable):
    """A list or a deque.

    An outside one has no `items` until they are needed, and nor has one whose length depends on the data.
    Appending does not need them: the list is then its `original` items, if it `keeps_original`, and the
    `appended` parts.
    """

    items: list[Variable] | deque[Variable] | None
    original: list[Variable] | None = None
    appended: list[Part] | None = None
    keeps_original: bool = True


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
    holder: ObjectVariable | None = None  # The object that cannot be given another `__dict__` than this.
    # Entries that a branch may have left absent or unread. They are UNREAD in `entries`.
    open_entries: dict[Any, ChoiceVariable] | None = None


@attrs.define(eq=False, weakref_slot=False, repr=False)
class SetVariable(ObjectVariable):
    """A set or frozenset. An outside one has no `members` until they are needed."""

    members: set[Any] | frozenset[Any] | None
    original: list[Any] | None = None
    shuffled: bool = False  # It is a copy, which need not iterate as the real set does.


@attrs.define(eq=False, weakref_slot=False, repr=False)
class ViewVariable(ObjectVariable):
    """The keys, values or items of a dict, or a read-only proxy of a mapping."""

    mapping: Variable
