"""A quicker check for calls in which nothing has changed.

Most guards are about a model's dicts, and CPython gives each dict a new version whenever it changes.
So once the guards have held, comparing versions in bulk stands for them. Any difference falls back on
the full check, so a watch can only save time.
"""

from __future__ import annotations

import operator
import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from ...variables import Source, sources
from .. import _torch
from ..ir import guards
from ..ir.guards import Row
from .guard_code import Evaluation, Fetch, GuardWriter
from .snapshots import Snapshot

dict_version = _torch.dict_version
CHANGED = "fall_back()(fn, args, kwargs)"  # The owner of the function supplies this name.

# From 3.12 a version comes from a dict watcher, which torch lets sleep through `update` on an empty dict.
_MISSES_FIRST_UPDATE = sys.version_info >= (3, 12)
_VERSIONS_ARE_KEPT = sys.version_info[:3] != (3, 13, 0)  # There, setting an attribute wakes no watcher.
_ALWAYS_THE_SAME = sources.ROOT, sources.PINNED, sources.GLOBALS, sources.CLASS_DICT
_FRESH_EACH_TIME = sources.CALL, sources.FORMULA, sources.ARGUMENTS, sources.KEYWORDS
_OF_THE_OBJECT = guards.IS, guards.IS_NOT, guards.NONE_OF, guards.EQUALS, guards.SAME_BITS
_OF_THE_CONTENTS = (
    guards.HAS,
    guards.LACKS,
    guards.DICT_HAS,
    guards.DICT_LACKS,
    guards.NOT_EMPTY,
    guards.LENGTH,
)
_STATE_TABLES = "_parameters", "_buffers"
_NEVER_REASSIGNED = "__self__", "__func__", "__globals__"
_OF_CODE = "__mro__", "__globals__"  # They live as long as the class or the function.
# Holding one of these keeps nothing of the user's alive that the guards do not already.
_LIGHT = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.CodeType,
    types.ModuleType,
    str,
    int,
    float,
    type(None),
)


def _is_light(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return "<locals>" not in value.__code__.co_qualname or "__wrapped__" in vars(value)
    return isinstance(value, _LIGHT) or (type(value) in (dict, OrderedDict, tuple) and not value)


def _is_loose_data(source: Source, value: Any) -> bool:
    """Whether it is a tensor, or a container of some, that is no module's parameter or buffer."""
    if source.form in (sources.INSTANCE_DICT, sources.RAW_INSTANCE_DICT) or any(
        step is not None and type(step.key) is str and step.key in _STATE_TABLES
        for step in (source, source.base)
    ):
        return False
    parts = value.values() if type(value) is dict else value if type(value) in (tuple, list) else [value]
    return any(
        issubclass(type(part), torch.Tensor) and type(part) is not torch.nn.Parameter for part in parts
    )


class Watcher(GuardWriter):
    """Checks the rows on one call, and meanwhile writes the function for the calls after it."""

    def __init__(self, values: Evaluation, volatile: set[Source], on_release: Callable[[Any], None]) -> None:
        super().__init__()
        self.values, self.volatile, self.on_release = values, volatile, on_release
        self.settled: dict[Source, bool] = {}
        self.held: set[Source] = set()  # Sources beneath which any value may be kept.
        self.dicts: dict[int, tuple[dict[Any, Any], int, Source]] = {}
        self.empty: list[Any] = []
        self.instances: dict[int, Any] = {}
        self.checked_tensors: frozenset[int] = frozenset()
        self.namespaces: list[tuple[Any, Any]] = []
        self.anchors: list[tuple[Source, weakref.ref[Any]]] = []

    def _watch(self, source: Source) -> bool:
        mapping = self.values[source]
        if not isinstance(mapping, dict) or source in self.volatile or not _VERSIONS_ARE_KEPT:
            return False
        if _MISSES_FIRST_UPDATE and not dict.__len__(mapping):
            self.empty.append(dict.keys(mapping))
        if id(mapping) not in self.dicts:
            self.dicts[id(mapping)] = mapping, dict_version(mapping), source
        return True

    def is_settled(self, source: Source) -> bool:
        """Whether the value at `source` stays the same object for as long as the watches hold."""
        known = self.settled.get(source)
        if known is None:
            known = self.settled[source] = self._settle(source)
        return known

    def _settle(self, source: Source) -> bool:
        """A path is settled if its base is, its last step is made sure of, and its value may be kept.

        A module is settled by an anchor instead, where one of those fails.
        """
        form, base = source.form, source.base
        if form in _ALWAYS_THE_SAME:
            if form is sources.ROOT or form is sources.CLASS_DICT:
                self.held.add(source)
            return True
        if form in _FRESH_EACH_TIME or base is None or type(source.key) is Source:
            return False
        if not self.is_settled(base):
            return self._anchor(source)
        if form is sources.FIELD and source.key.__get__(self.values[base]) is not self.values[source]:
            return False  # A getter that makes a new object each time.
        if self._keeps_changing(source):
            return False
        return self._make_sure_of_step(source) if self._may_keep(source) else self._anchor(source)

    def _keeps_changing(self, source: Source) -> bool:
        """Whether it is data in a container that calls change. The structure around that data seldom does."""
        is_structure = isinstance(self.values[source], torch.nn.Module | dict) or source.form is sources.CELL
        return source.base in self.volatile and not is_structure

    def _may_keep(self, source: Source) -> bool:
        """Whether holding the value keeps nothing alive that would otherwise die.

        What hangs from the traced object lives as long as it does. A global or a cell may be rebound to drop
        its value.
        """
        value, form = self.values[source], source.form
        if _is_loose_data(source, value):
            return False
        if (
            source.base in self.held
            and form is not sources.CONTENTS
            and not any(value is anchor() for _, anchor in self.anchors)
        ):
            self.held.add(source)
            return True
        return (
            _is_light(value) or form is sources.CELL or (form is sources.ATTRIBUTE and source.key in _OF_CODE)
        )

    def _make_sure_of_step(self, source: Source) -> bool:
        """See to it that a call falls back if the base no longer leads to this value. False if it cannot."""
        form, base, value = source.form, cast(Source, source.base), self.values[source]
        is_item = form is sources.ITEM or form is sources.DICT_ITEM
        if form is sources.CELL or (form is sources.ATTRIBUTE and source.key in _NEVER_REASSIGNED):
            return True
        if is_item and (type(self.values[base]) is tuple or self._watch(base)):
            return True
        if form is sources.INSTANCE_DICT:
            self.namespaces.append((base, value))  # `finish` compares these in bulk.
            return True
        if is_item or form in (sources.ATTRIBUTE, sources.FIELD, sources.CONTENTS):
            self.lines.append(
                f" if {self._expression_for(source)} is not {self.literal(value)}: return {CHANGED}"
            )
            return True
        return False

    def _anchor(self, source: Source) -> bool:
        """A module that may be dropped is held weakly, and what hangs from it only until it dies."""
        value = self.values[source]
        if not isinstance(value, torch.nn.Module) or source in self.volatile:
            return False
        anchor = weakref.ref(value, self.on_release)
        self.settled[source] = False
        self.lines.append(f" if {self.value(source)} is not {self.literal(anchor)}(): return {CHANGED}")
        self.anchors.append((source, anchor))
        self.held.add(source)
        return True

    def _expression_for(self, source: Source) -> str:
        for operand in source.operands():
            self.value(operand)
        return self._expression(source)

    def value(self, source: Source) -> str:
        if source not in self.locals:
            if self.is_settled(source) and source not in self.locals:
                self.locals[source] = self.literal(self.values[source])
            elif source not in self.locals:
                self.locals[source] = self._read(self._expression_for(source))
        return self.locals[source]

    def covers(self, row: Row) -> bool:
        source, test, expected = row
        others = expected if test is guards.NONE_OF else [expected] if type(expected) is Source else ()
        if not self.is_settled(source) or not all(map(self.is_settled, others)):
            return False
        if test is guards.TYPE:
            if not expected.__flags__ & 1 << 8:  # Only between mutable classes can `__class__` be assigned.
                if source in self.locals:
                    return False
                self.instances[id(self.values[source])] = self.values[source]
            return True
        if test is guards.EMPTY:
            self.empty.append(self.values[source])
            return True
        return test in _OF_THE_OBJECT or (
            test in _OF_THE_CONTENTS and (type(self.values[source]) is tuple or self._watch(source))
        )

    def verify(self, rows: Sequence[Row]) -> int | None:
        """The number of the first row that fails now, if any."""
        for number, row in enumerate(rows):
            try:
                covered = self.covers(row) or self._covers_keys(row)
                if self.values.fails(row):
                    return number
            except Exception:
                return number
            if not covered:
                self.check([row], [number])
        return None

    def _covers_keys(self, row: Row) -> bool:
        """An OrderedDict can be reordered without a new version, so this is for plain dicts alone."""
        source = row[0]
        return (
            row[1] is guards.KEYS
            and source.key is dict
            and source.base is not None
            and self.is_settled(source.base)
            and self._watch(source.base)
        )

    def pack(self, wanted: Sequence[Source]) -> str:
        parts: list[Any] = []
        for source in wanted:
            if not self.is_settled(source) or any(source is anchored for anchored, _ in self.anchors):
                parts.append(self.value(source))
            elif parts and type(parts[-1]) is list:
                parts[-1].append(self.values[source])
            else:
                parts.append([self.values[source]])
        return f"[{', '.join(part if type(part) is str else '*' + self.literal(part) for part in parts)}]"

    def finish(self, result: str) -> Fetch:
        anchored = {source for source, _ in self.anchors}
        tests = [
            f"{self.value(base)}.__dict__ is not {self.literal(value)}"
            for base, value in self.namespaces
            if base in anchored
        ]
        self.lines += [f" if {test}: return {CHANGED}" for test in tests]
        owners = [(self.values[base], value) for base, value in self.namespaces if base not in anchored]
        # The check of a tensor's metadata covers its type.
        instances = [value for key, value in self.instances.items() if key not in self.checked_tensors]
        snapshot = Snapshot(len(self.dicts) + len(instances) + len(self.empty) + len(owners))
        dicts = [
            (mapping, version)
            for mapping, version, _ in self.dicts.values()
            if not snapshot.note_version(mapping, version)
        ]
        instances = [value for value in instances if not snapshot.note_type(value)]
        empty = [container for container in self.empty if not snapshot.note_empty(container)]
        owners = [pair for pair in owners if not snapshot.note_namespace(*pair)]
        tests = [f"{self.literal(snapshot.differs)}()"] if snapshot.seal() else []
        bulk = [
            (dict_version, [mapping for mapping, _ in dicts], [version for _, version in dicts]),
            (type, instances, list(map(type, instances))),
        ]
        tests += [
            f"[*map({self.literal(function)}, {self.literal(objects)})] != {self.literal(wanted)}"
            for function, objects, wanted in bulk
            if objects
        ]
        if empty:
            tests.append(f"any({self.literal(empty)})")
        if owners:
            getter, same = self.literal(operator.attrgetter("__dict__")), self.literal(operator.is_)
            tests.append(
                f"not all(map({same}, map({getter}, "
                f"{self.literal([owner for owner, _ in owners])}), "
                f"{self.literal([value for _, value in owners])}))"
            )
        if tests:
            self.lines.insert(0, f" if {' or '.join(tests)}: return {CHANGED}")
            self.row_of_line.insert(0, 0)
        return super().finish(result)

    def watched(self) -> list[tuple[dict[Any, Any], int, Source]]:
        return list(self.dicts.values())
