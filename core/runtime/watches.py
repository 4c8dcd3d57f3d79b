"""Watches: a quicker guard check for calls in which nothing has changed.

Most guards are about a model's dicts, and CPython gives each dict a new version whenever it changes. So once
the guards have held, comparing versions in bulk stands for them. Any difference falls back on the full check,
so a watch can only save time.
"""

from __future__ import annotations

import contextlib
import operator
import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch

from ...variables import Source, sources
from .. import _torch
from ..ir import guards
from ..ir.guards import Row
from .guard_code import GuardWriter, Steps, is_trivial
from .guard_walk import Evaluation
from .raw_words import Snapshot

dict_version = _torch.dict_version
CHANGED = "fall_back()(fn, args, kwargs)"  # The owner of the function supplies this name.

# From 3.12 a version comes from a dict watcher, and torch's misses an `update` of an empty dict.
_MISSES_FIRST_UPDATE = sys.version_info >= (3, 12)
_ALWAYS_THE_SAME = sources.ROOT, sources.PINNED, sources.GLOBALS, sources.CLASS_DICT
_FRESH_EACH_TIME = sources.CALL, sources.FORMULA, sources.ARGUMENTS, sources.KEYWORDS
_OF_THE_OBJECT = guards.IS, guards.IS_NOT, guards.NONE_OF, guards.EQUALS, guards.SAME_BITS, guards.ALIKE
_OF_THE_CONTENTS = (
    guards.HAS,
    guards.LACKS,
    guards.DICT_HAS,
    guards.DICT_LACKS,
    guards.NOT_EMPTY,
    guards.LENGTH,
)
_NOTES_IN_A_STEP = 500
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
    """Whether `value` is a tensor, or a container with one, that is no module's parameter or buffer."""
    if source.form in (sources.INSTANCE_DICT, sources.RAW_INSTANCE_DICT) or any(
        step is not None and type(step.key) is str and step.key in _STATE_TABLES
        for step in (source, source.base)
    ):
        return False
    parts = value.values() if type(value) is dict else value if type(value) in (tuple, list) else [value]
    return any(
        issubclass(type(part), torch.Tensor) and type(part) is not torch.nn.Parameter for part in parts
    )


class Outdated(Exception):
    """Raised when state that a Watcher saw in an earlier call has changed before its check is finished."""


class Watcher(GuardWriter):
    """Generates a guard check that compares dict versions in bulk, in place of the guards that those cover.

    The work is spread over several calls whose guards hold. Between them it keeps only the values of
    *settled* Sources: those that give the same object for as long as the watch holds.
    """

    def __init__(self, volatile: set[Source], on_release: Callable[[Any], None]) -> None:
        super().__init__()
        self.values, self.volatile, self.on_release = Evaluation(None, (), {}), volatile, on_release
        self.settled: dict[Source, bool] = {}
        self.kept: dict[Source, Any] = {}
        self.held: set[Source] = set()  # Sources beneath which any value may be kept.
        self.dicts: dict[int, tuple[dict[Any, Any], int, Source]] = {}
        self.empty: list[Any] = []
        self.instances: dict[int, tuple[Any, type]] = {}
        self.namespaces: list[tuple[Any, Any]] = []
        self.anchors: dict[Source, weakref.ref[Any]] = {}

    @contextlib.contextmanager
    def during(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        """Evaluate Sources against this call's arguments for the length of the `with` block.

        A Source that an earlier call found to be fixed keeps that object, since the check is about that one.
        """
        self.values = Evaluation(fn, args, kwargs)
        self.values.update(self.kept)
        self.values.update({source: anchor() for source, anchor in self.anchors.items()})
        try:
            yield
        finally:
            self.values = Evaluation(None, (), {})

    def _watch(self, source: Source) -> bool:
        mapping = self.values[source]
        if not isinstance(mapping, dict) or source in self.volatile or not _torch.patches.VERSIONS_ARE_KEPT:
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
            if known and source not in self.anchors:
                self.kept[source] = self.values[source]
        return known

    def _settle(self, source: Source) -> bool:
        """Try to make the check ensure that `source` always gives its present object. True on success.

        That needs the same of its base, a test of its last step, and a value that is safe to keep alive. A
        module whose base varies, or that may not be kept, is compared with a weak reference instead.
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
        """Whether `source` is data in a container that changes between calls.

        Modules, dicts and cells do not count: the structure around the data seldom changes.
        """
        is_structure = isinstance(self.values[source], torch.nn.Module | dict) or source.form is sources.CELL
        return source.base in self.volatile and not is_structure

    def _may_keep(self, source: Source) -> bool:
        """Whether the check can hold the value at `source` without keeping alive what would otherwise die.

        What the traced object refers to lives as long as it does. A global or a cell may be rebound to drop
        its value.
        """
        value, form = self.values[source], source.form
        if _is_loose_data(source, value):
            return False
        if (
            source.base in self.held
            and form is not sources.CONTENTS
            and not any(value is anchor() for anchor in self.anchors.values())
        ):
            self.held.add(source)
            return True
        return (
            _is_light(value) or form is sources.CELL or (form is sources.ATTRIBUTE and source.key in _OF_CODE)
        )

    def _make_sure_of_step(self, source: Source) -> bool:
        """Make the check fall back if the base of `source` no longer leads to its present value.

        Returns False if that kind of step cannot be checked.
        """
        form, base, value = source.form, cast(Source, source.base), self.values[source]
        is_item = form is sources.ITEM or form is sources.DICT_ITEM
        if form is sources.CELL or (form is sources.ATTRIBUTE and source.key in _NEVER_REASSIGNED):
            return True
        if is_item and (type(self.values[base]) is tuple or self._watch(base)):
            return True
        if form is sources.INSTANCE_DICT:
            self.namespaces.append((base, value))  # `opening` compares these in bulk.
            return True
        if is_item or form in (sources.ATTRIBUTE, sources.FIELD, sources.CONTENTS):
            self.lines.append(
                f" if {self._expression_for(source)} is not {self.literal(value)}: return {CHANGED}"
            )
            return True
        return False

    def _anchor(self, source: Source) -> bool:
        """Make the check compare the module at `source` with a weak reference, as the program may drop it.

        What the module refers to is held only until it dies. False for a non-module, or one that keeps
        changing.
        """
        value = self.values[source]
        if not isinstance(value, torch.nn.Module) or source in self.volatile:
            return False
        anchor = weakref.ref(value, self.on_release)
        self.settled[source] = False
        self.lines.append(f" if {self.value(source)} is not {self.literal(anchor)}(): return {CHANGED}")
        self.anchors[source] = anchor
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
                self._read(source, self._expression_for(source))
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
                self.instances[id(self.values[source])] = self.values[source], expected
            return True
        if test is guards.EMPTY:
            self.empty.append(self.values[source])
            return True
        return test in _OF_THE_OBJECT or (
            test in _OF_THE_CONTENTS and (type(self.values[source]) is tuple or self._watch(source))
        )

    def needs(self, row: Row) -> bool:
        if is_trivial(row):
            return False
        is_covered = self.covers(row) or self._covers_keys(row)
        if is_covered and self.values.first_failure([row]) is not None:
            raise Outdated
        return not is_covered

    def _covers_keys(self, row: Row) -> bool:
        """Watch the dict whose keys `row` guards, and return whether its version then covers that guard.

        An OrderedDict can be reordered without a new version, so this is for plain dicts alone.
        """
        source = row[0]
        return (
            row[1] is guards.KEYS
            and source.key is dict
            and source.base is not None
            and self.is_settled(source.base)
            and self._watch(source.base)
        )

    def constant(self, source: Source) -> list[Any]:
        return [self.values[source]] if self.is_settled(source) and source not in self.anchors else []

    def opening(self, tensors: Sequence[Source]) -> Steps[list[str]]:
        for source in tensors:  # The check of a tensor's metadata covers its type.
            self.instances.pop(id(self.kept.get(source)), None)
        tests = [
            f"{self.literal(self.anchors[base])}().__dict__ is not {self.literal(value)}"
            for base, value in self.namespaces
            if base in self.anchors
        ]
        owners = [(self.kept[base], value) for base, value in self.namespaces if base not in self.anchors]
        snapshot = Snapshot(len(self.dicts) + len(self.instances) + len(self.empty) + len(owners))
        dicts = yield from _left_by(snapshot.note_version, [row[:2] for row in self.dicts.values()])
        instances = yield from _left_by(snapshot.note_type, list(self.instances.values()))
        empty = yield from _left_by(snapshot.note_empty, [(container,) for container in self.empty])
        owners = yield from _left_by(snapshot.note_namespace, owners)
        tests += [f"{self.literal(snapshot.differs)}()"] if snapshot.seal() else []
        for function, pairs in (dict_version, dicts), (type, instances):
            if pairs:
                objects, wanted = (self.literal(list(column)) for column in zip(*pairs))
                tests.append(f"[*map({self.literal(function)}, {objects})] != {wanted}")
        if empty:
            tests.append(f"any({self.literal([container for (container,) in empty])})")
        if owners:
            getter, same = self.literal(operator.attrgetter("__dict__")), self.literal(operator.is_)
            objects, wanted = (self.literal(list(column)) for column in zip(*owners))
            tests.append(f"not all(map({same}, map({getter}, {objects}), {wanted}))")
        return [f" if {' or '.join(tests)}: return {CHANGED}"] if tests else []


def _left_by(note: Callable[..., bool], checks: list[Any]) -> Steps[list[Any]]:
    """Offer each of `checks` to `note`, a method of `raw_words.Snapshot`, and return those it declines."""
    left = []
    for start in range(0, len(checks), _NOTES_IN_A_STEP):
        left += [check for check in checks[start : start + _NOTES_IN_A_STEP] if not note(*check)]
        yield
    return left
