"""Reading and mutating the entries of dict Variables, including namespaces such as globals.

Keys here are host keys, as `protocol.keys` makes them.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ...variables import (
    ChoiceVariable,
    ConstantVariable,
    ConstDictVariable,
    ObjectVariable,
    RuntimeTextVariable,
    Source,
    SymNumberVariable,
    Variable,
)
from ...variables.choices import ask_for_case, is_undecided
from ...variables.dicts import Change
from ...variables.sources import DICT_ITEM, ITEM, Form, called
from ...variables.values import ABSENT, UNREAD
from ..errors import DataDependent
from ..heap import reads
from ..heap.journal import will_mutate
from ..heap.writes import note_rebinding
from ..ir.guards import DICT_HAS, DICT_LACKS, EMPTY, HAS, KEYS, LACKS, LENGTH, NOT_EMPTY
from ..protocol import keys
from ..sizes import size_nodes
from . import finalizers, numbers

if TYPE_CHECKING:
    from ..tracer import Tracer

_PAIRS = Form("[*{1}.items({0})]", "list({0}.items())")
_KEYS = Form("{1}.keys({0})", "{0}")
_raw_get = dict.get
_MOST_NUMBERED = 1000


def lookup(t: Tracer, mapping: ConstDictVariable, key: Any) -> Variable | None:
    found = mapping.entries.get(key)
    if found is None:
        return None if mapping.complete else _read_entry(t, mapping, key)
    if found is ABSENT:
        return None
    return _read_entry(t, mapping, key) if found is UNREAD else found


def key_to_find(t: Tracer, mapping: ConstDictVariable, key: Variable) -> Any:
    """The host key with which to look `key` up in `mapping`.

    For an int or string that only the running graph knows, tracing splits into a case for each key it may be.
    """
    if type(key) is SymNumberVariable and _is_guarded_absent(t, mapping, key):
        return _no_key(t)
    at_run_time = type(key) is RuntimeTextVariable or (
        type(key) is SymNumberVariable and key.cls is int and not numbers.has_few_values(key)
    )
    if not at_run_time or not all(type(known) in (int, str) for known in complete(t, mapping)):
        return keys.host_key(t, key)
    candidates: list[Any] = [known for known in mapping.entries if type(known) is key.cls]
    candidates.sort()
    refusal = DataDependent("Which entry of a dict is taken depends on the data in a tensor.")
    place = numbers.which_of(t, key, candidates, refusal)
    return _no_key(t) if place is None else candidates[place]


def _no_key(t: Tracer) -> keys.Key:
    return keys.Key(t, ObjectVariable(object), 0, by_identity=True)


def _is_guarded_absent(t: Tracer, mapping: ConstDictVariable, key: SymNumberVariable) -> bool:
    """Whether an outside dict lacks the symbolic int `key`. If so, guard only that, and not the int's value.

    So all the ints that the dict lacks share a capture, such as the steps between two milestones.
    """
    if type(key.hint) is not int or t.options.standalone or mapping.source is None or mapping.fixed:
        return False
    if id(mapping) in t.heap.mutated or any(type(known) is not int for known in dict.keys(mapping.real)):
        return False
    if is_absent := not dict.__contains__(mapping.real, key.hint):
        t.guards.add(mapping.source, DICT_LACKS, size_nodes.source_of(t, key))
    return is_absent


def contains(t: Tracer, mapping: ConstDictVariable, key: Any) -> bool:
    found = mapping.entries.get(key)
    if found is None:
        return not mapping.complete and _read_entry(t, mapping, key, value_too=False) is not None
    if mapping.open_entries and key in mapping.open_entries:
        ask_for_case(mapping.open_entries[key])
    return found is not ABSENT


def _read_entry(t: Tracer, mapping: ConstDictVariable, key: Any, value_too: bool = True) -> Variable | None:
    if mapping.open_entries and key in mapping.open_entries:
        ask_for_case(mapping.open_entries[key])
    real_key = path = key
    if type(key) is not str:
        located = keys.locate(key)
        if located is keys.NEEDS_ALL_KEYS:
            found = complete(t, mapping).get(key)
            if found is UNREAD:  # The key stands for a plain one, by which the entry can be read.
                return _read_entry(
                    t,
                    mapping,
                    next(known for known in mapping.entries if hash(known) == hash(key) and known == key),
                )
            return found
        if located is keys.MADE_INSIDE:
            return None
        real_key, path = located
    value = _raw_get(mapping.real, real_key, ABSENT)
    source: Any = mapping.source
    plain = mapping.cls is dict or mapping.cls is OrderedDict
    if value is ABSENT:
        mapping.entries[key] = ABSENT
        if not mapping.fixed:
            t.guards.add(source, LACKS if plain else DICT_LACKS, path)
        return None
    if mapping.fixed:
        found = reads.read_fixed(t, value)
    elif value_too:
        found = reads.read(t, value, Source(ITEM if plain else DICT_ITEM, source, path))
    else:
        t.guards.add(source, HAS if plain else DICT_HAS, path)
        found = UNREAD
    mapping.entries[key] = found
    return found


def complete(t: Tracer, mapping: ConstDictVariable) -> Mapping[Any, Variable]:
    """Read and guard all the keys of `mapping`, and return its entries in order.

    Values may still be UNREAD. Only this module may change the result.
    """
    if mapping.open_entries:
        ask_for_case(next(iter(mapping.open_entries.values())))
    if mapping.complete:
        return mapping.entries
    base: Any = OrderedDict if issubclass(mapping.cls, OrderedDict) else dict
    t.check_size(dict.__len__(mapping.real))
    real_keys, known, entries = [*base.keys(mapping.real)], mapping.entries, base()
    if all(type(key) is str for key in real_keys):
        t.guards.add(Source(_KEYS, mapping.source, base), KEYS, real_keys)
        for key in real_keys:
            entries[key] = UNREAD
    else:
        pairs = Source(_PAIRS, mapping.source, base)
        t.guards.add(pairs, LENGTH, len(real_keys))
        for index, (key, value) in enumerate([*base.items(mapping.real)]):
            t.check_progress()
            pair = Source(ITEM, pairs, index)
            host_key = keys.host_key(t, reads.read(t, key, Source(ITEM, pair, 0)))
            by_key = type(host_key) is not keys.Key and type(host_key) is not tuple
            entries[host_key] = UNREAD if by_key else reads.read(t, value, Source(ITEM, pair, 1))
    changes = mapping.changes or {}
    for key, value in known.items():
        if key in entries and key not in changes:
            entries[key] = value
    for key, change in changes.items():
        if change.moved:
            entries.pop(key, None)
        if known[key] is not ABSENT:
            entries[key] = known[key]
    mapping.entries, mapping.complete = entries, True
    return entries  # type: ignore[no-any-return]


def pairs(t: Tracer, mapping: ConstDictVariable) -> Iterator[tuple[Any, Any]]:
    for key, value in list(complete(t, mapping).items()):
        yield key, _read_entry(t, mapping, key) if value is UNREAD else value


def numbered_pairs(t: Tracer, mapping: Any) -> list[tuple[Variable, Variable]] | None:
    """The items of an unread outside dict with int keys, such as a module's hooks, read by position.

    So a key's value is guarded only if it is used. None for any other dict.
    """
    if mapping.complete or mapping.entries or mapping.fixed or id(mapping) in t.heap.mutated:
        return None
    if mapping.open_entries or len(mapping.real) > _MOST_NUMBERED or {*map(type, mapping.real)} != {int}:
        return None
    pairs = Source(_PAIRS, mapping.source, mapping.cls)
    t.guards.add(pairs, LENGTH, len(mapping.real))
    places = [(pair, Source(ITEM, pairs, index)) for index, pair in enumerate(mapping.real.items())]
    return [
        (reads.read(t, key, Source(ITEM, pair, 0)), reads.read(t, value, Source(ITEM, pair, 1)))
        for (key, value), pair in places
    ]


def length(t: Tracer, mapping: ConstDictVariable) -> Variable | int:
    if mapping.complete or mapping.changes:
        return len(complete(t, mapping))
    mapping.measured = True
    return reads.read(t, dict.__len__(mapping.real), called(dict.__len__, mapping.source))


def is_empty(t: Tracer, mapping: ConstDictVariable) -> bool:
    if mapping.complete or mapping.changes or mapping.cls not in (dict, OrderedDict):
        return not complete(t, mapping)
    if not mapping.measured or not mapping.real:
        mapping.measured = True
        if not mapping.real:
            t.guards.add(mapping.source, EMPTY)
            mapping.entries, mapping.complete = mapping.cls(), True
            return True
    t.guards.add(mapping.source, NOT_EMPTY)
    return False


def _will_change(t: Tracer, mapping: ConstDictVariable, key: Any) -> Change | None:
    will_mutate(t, mapping)
    if mapping.owner is not None:
        for cls in t.heap.classes.values():
            if not is_undecided(cls):
                cls.lookups.pop(key, None)
                cls.getter = None
    if mapping.source is None:
        return None
    if not mapping.complete and type(key) is not str and keys.locate(key) is keys.NEEDS_ALL_KEYS:
        complete(t, mapping)
    if mapping.changes is None:
        mapping.changes = {}
    change = mapping.changes.get(key)
    if change is None:
        original = mapping.entries.get(key, ABSENT if mapping.complete else UNREAD)
        finalizers.will_drop_from(t, mapping, key)
        change = mapping.changes[key] = Change(original)
    return change


def _notice_restoring(
    t: Tracer, mapping: ConstDictVariable, key: Any, value: Variable, change: Change
) -> None:
    """If `value` is what the outside dict held at `key` before the call, read and guard that original.

    The write then only puts it back, and is no side effect.
    """
    before = _raw_get(mapping.real, key, ABSENT) if type(key) is str else ABSENT
    known = type(value) is ConstantVariable or (
        not is_undecided(value) and isinstance(value, ObjectVariable) and value.source is not None
    )
    if known and before is reads.current_value(value):
        change.original = reads.read(t, before, Source(DICT_ITEM, mapping.source, key))
        if isinstance(change.original, ConstantVariable):
            _ = change.original.value


def _close_entry(t: Tracer, mapping: ConstDictVariable, key: Any, choice: ChoiceVariable) -> None:
    """Prepare to overwrite an open entry, one whose presence depends on a branch, by making it ordinary.

    Tracing splits into cases only if the branch would decide the order of the keys.
    """
    is_last = key == next(reversed(mapping.changes or mapping.entries))
    if mapping.source is None:
        keeps_place = is_last
    elif type(key) is str and not mapping.reordered:
        existed = dict.__contains__(mapping.real, key)
        t.guards.add(mapping.source, DICT_HAS if existed else DICT_LACKS, key)
        keeps_place = ABSENT not in choice.possible if existed else is_last
    else:
        keeps_place = False
    if not keeps_place:
        ask_for_case(choice)
    will_mutate(t, mapping)
    mapping.open_entries = {
        name: other for name, other in (mapping.open_entries or {}).items() if name != key
    }


def store(t: Tracer, mapping: ConstDictVariable, key: Any, value: Variable) -> None:
    if mapping.open_entries and key in mapping.open_entries:
        _close_entry(t, mapping, key, mapping.open_entries[key])
    if mapping.born < t.journal.floor or mapping.owner is not None:
        rewritten = key in (mapping.changes or ())
        if mapping.source is not None and mapping.owner is None and type(key) is str:
            note_rebinding(t, mapping, key, mapping.entries.get(key), value)
        change = _will_change(t, mapping, key)
        if change and change.original is UNREAD and (rewritten or t.journal.seal or t.options.standalone):
            # An export looks at buffers itself, and needs to know whether the program has read one.
            if not (t.options.exporting and getattr(mapping.source, "key", None) == "_buffers"):
                _notice_restoring(t, mapping, key, value, change)
        if change and change.moved and mapping.entries.get(key, ABSENT) is ABSENT:
            mapping.changes[key] = mapping.changes.pop(key)  # type: ignore[index, union-attr]
    mapping.entries[key] = value


def delete(t: Tracer, mapping: ConstDictVariable, key: Any) -> bool:
    if not contains(t, mapping, key):
        return False
    change = _will_change(t, mapping, key)
    if change:
        change.moved = True
        if type(key) is keys.Key:
            finalizers.will_drop_items(t, mapping)
        if (
            change.original is UNREAD and mapping.owner is not None
        ):  # `delattr` fails if only the call set it.
            existed = dict.__contains__(mapping.real, key)
            t.guards.add(mapping.source, DICT_HAS if existed else DICT_LACKS, key)
            change.original = UNREAD if existed else ABSENT
    if mapping.complete:
        del mapping.entries[key]
    else:
        mapping.entries[key] = ABSENT
    return True


def move_to_end(t: Tracer, mapping: ConstDictVariable, key: Any, last: bool) -> None:
    """Move `key`, which the OrderedDict has, to one of its ends."""
    entries: Any = complete(t, mapping)
    will_mutate(t, mapping)
    entries.move_to_end(key, last)
    mapping.reordered = mapping.source is not None
