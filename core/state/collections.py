"""The storage of lists, deques and sets."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from ...variables import ListVariable, SetVariable, Source, TupleVariable, Variable
from ...variables.sources import ITEM, Form, called
from ..errors import Unsupported
from ..protocol import keys
from . import reads
from .guards import EQUALS, IS, LENGTH
from .writes import will_mutate

if TYPE_CHECKING:
    from ..tracer import Tracer

_CONTENTS = Form("[*{1}.__iter__({0})]", "{0}")


def _read_contents(t: Tracer, container: ListVariable | SetVariable, base: Any) -> list[Variable]:
    values, source = [*base.__iter__(container.real)], container.source
    if container.cls is not list:
        source = Source(_CONTENTS, source, base)
    t.guards.append((source, LENGTH, len(values)))  # type: ignore[arg-type]
    return [reads.read(t, value, Source(ITEM, source, index)) for index, value in enumerate(values)]


def items_of(t: Tracer, sequence: ListVariable | TupleVariable) -> Any:
    """The real list, tuple or deque of Variables that a sequence keeps."""
    if sequence.items is None:
        if issubclass(sequence.cls, deque):
            bound = deque.maxlen.__get__(sequence.real)
            t.guards.append((called(deque.maxlen.__get__, sequence.source), EQUALS, bound))
            sequence.original = _read_contents(t, sequence, deque)
            sequence.items = deque(sequence.original, bound)
        else:
            sequence.original = _read_contents(t, sequence, list)
            sequence.items = sequence.original + (sequence.appended or [])
    return sequence.items


def items_to_change(t: Tracer, sequence: ListVariable) -> Any:
    items = items_of(t, sequence)
    will_mutate(t, sequence)
    return items


def append(t: Tracer, sequence: ListVariable, item: Variable) -> None:
    if sequence.born < t.floor:
        will_mutate(t, sequence)
    if sequence.items is not None:
        sequence.items.append(item)
    elif sequence.appended is None:
        sequence.appended = [item]
    else:
        sequence.appended.append(item)


def is_untouched(sequence: ListVariable | TupleVariable) -> bool:
    """Whether this is an outside list that can still be read one item at a time."""
    return sequence.items is None and sequence.cls is list and not sequence.appended


def set_base(cls: type) -> Any:
    return set if issubclass(cls, set) else frozenset


def members_of(t: Tracer, container: SetVariable) -> Any:
    """The real set of host keys that a set keeps."""
    if container.members is None:
        base = set_base(container.cls)
        container.original = [keys.host_key(t, member) for member in _read_contents(t, container, base)]
        container.members = base(container.original)
    return container.members


def members_in_order(t: Tracer, container: SetVariable) -> Any:
    """Something that iterates as the set would. An outside set's order depends on its history."""
    members = members_of(t, container)
    if container.original is None or list(members) == container.original:
        return members
    if id(container) not in t.mutated:
        return container.original
    if len(members) > 1:
        reason = f"The order of the set `{container.source}` is unknown once the trace has changed it."
        raise Unsupported(reason, "Use a dict or a list where the order matters.")
    return members


def has_member(t: Tracer, container: SetVariable, key: Any) -> bool:
    if container.members is None:
        located = keys.locate(key)
        if located is not keys.NEEDS_ALL_KEYS:
            if located is keys.MADE_INSIDE:
                return False
            test = set_base(container.cls).__contains__
            answer: bool = test(container.real, located[0])
            t.guards.append((called(test, container.source, located[1]), IS, answer))
            return answer
    return key in members_of(t, container)
