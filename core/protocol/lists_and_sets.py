"""Reading and mutating the contents of list, deque and set Variables. Outside ones are read on first use."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast

from ...variables import ListVariable, SetVariable, Source, TupleVariable, Variable
from ...variables.choices import NeedsCase
from ...variables.containers import Either, ListItem, Run
from ...variables.sources import Form, called
from ..errors import DataDependent, Unsupported
from ..heap import reads
from ..heap.journal import label_of, will_mutate
from ..ir.guards import EQUALS, IS, LENGTH
from ..protocol import finalizers, keys

if TYPE_CHECKING:
    from ..tracer import Tracer

_CONTENTS = Form("[*{1}.__iter__({0})]", "{0}")


def _read_contents(t: Tracer, container: ListVariable | SetVariable, base: Any) -> list[Variable]:
    t.check_size(base.__len__(container.real))
    values, source = [*base.__iter__(container.real)], container.source
    if container.cls is not list:
        source = Source(_CONTENTS, source, base)
    t.guards.add(source, LENGTH, len(values))
    return reads.read_items(t, values, cast(Source, source))


def items_of(t: Tracer, sequence: ListVariable | TupleVariable) -> Any:
    """The real list, tuple or deque that holds a sequence's item Variables, read from outside if need be."""
    if sequence.items is None:
        if issubclass(sequence.cls, deque):
            bound = deque.maxlen.__get__(sequence.real)
            t.guards.add(called(deque.maxlen.__get__, sequence.source), EQUALS, bound)
            sequence.items = deque(_original_items(t, sequence, deque), bound)
        else:
            items = list(_in_this_case(t, parts_of_list(t, sequence)))
            if has_spans(sequence):
                will_mutate(t, sequence)
            sequence.items, sequence.appended = items, None
    return sequence.items


def _original_items(t: Tracer, sequence: ListVariable, base: type) -> list[Variable]:
    if sequence.original is None:
        sequence.original = _read_contents(t, sequence, base)
    return sequence.original


def has_spans(sequence: ListVariable) -> bool:
    """Whether the length of a list depends on a branch or loop on tensor data."""
    return sequence.items is None and any(type(part) in (Either, Run) for part in sequence.appended or ())


def parts_of_list(t: Tracer, sequence: ListVariable) -> list[ListItem]:
    if sequence.items is not None:
        return list(sequence.items)
    kept = _original_items(t, sequence, list) if sequence.keeps_original and sequence.source else []
    return [*kept, *(sequence.appended or ())]


def _in_this_case(t: Tracer, parts: Iterable[ListItem]) -> Iterator[Variable]:
    for part in parts:
        if type(part) is Run:
            hint = "Stack it, index it, loop over it or return it."
            raise DataDependent("The length of this list depends on a loop on a tensor's value.", hint)
        if type(part) is not Either:
            yield cast(Variable, part)
        elif part.test not in t.paths.facts:
            raise NeedsCase(part.test, part.refusal)
        else:
            yield from _in_this_case(t, part.if_true if t.paths.facts[part.test] else part.if_false)


def items_to_change(t: Tracer, sequence: ListVariable, only_assigns: bool = False) -> Any:
    """Record that `sequence` is about to be mutated, and return the real list or deque of its items.

    `only_assigns` says that the write just replaces an item, the one kind that a deque's iterators ignore.
    """
    items = items_of(t, sequence)
    if sequence.source is not None:
        if id(sequence) not in t.heap.mutated:
            finalizers.will_drop_items(t, sequence)
        if not only_assigns:
            t.heap.restructured.add(sequence)
    will_mutate(t, sequence)
    return items


def append(t: Tracer, sequence: ListVariable, item: Variable) -> None:
    if sequence.born < t.journal.floor:
        will_mutate(t, sequence)
    if sequence.items is not None:
        sequence.items.append(item)
    elif sequence.appended and type(last := sequence.appended[-1]) is Run and last.open:
        t.paths.append(last, item)
    else:
        sequence.appended = sequence.appended or []
        sequence.appended.append(item)


def is_untouched(sequence: ListVariable | TupleVariable) -> bool:
    """Whether this is an outside list that can still be read one item at a time."""
    return (
        sequence.items is None
        and sequence.cls is list
        and not sequence.appended
        and sequence.original is None
    )


def set_base(cls: type) -> Any:
    return set if issubclass(cls, set) else frozenset


def members_of(t: Tracer, container: SetVariable) -> Any:
    """The real set of host keys that holds a set Variable's members, read from outside if need be."""
    if container.members is None:
        base = set_base(container.cls)
        container.original = [keys.host_key(t, member) for member in _read_contents(t, container, base)]
        container.members = base(container.original)
    return container.members


def members_to_change(t: Tracer, container: SetVariable, may_drop: bool) -> Any:
    members = members_of(t, container)
    if may_drop and container.source is not None:
        finalizers.will_drop_items(t, container)
    will_mutate(t, container)
    return members


def members_in_order(t: Tracer, container: SetVariable) -> Any:
    """The host keys of a set's members, in the order in which the real set would iterate.

    An outside set's order depends on its history, so this may refuse once the trace has changed the set.
    """
    members = members_of(t, container)
    if container.original is None and not container.shuffled or list(members) == container.original:
        return members
    if container.original is not None and id(container) not in t.heap.mutated:
        return container.original
    if len(members) > 1:
        reason = f"The order of {label_of(container)} is unknown once the trace has changed it."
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
            t.guards.add(called(test, container.source, located[1]), IS, answer)
            return answer
    return key in members_of(t, container)
