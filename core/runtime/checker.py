"""Checking a capture's guards on a call. The code for that is compiled by the first call that needs it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ...variables import Source
from ...variables.sources import show
from .. import _torch
from ..ir import guards, metadata
from ..ir.guards import Guard, Row, TensorRow
from ..process import collector
from .guard_code import TENSORS_DIFFER, Evaluation, Fetch, GuardWriter
from .watches import Watcher, dict_version

_MOST_PATIENCE = 4096


def tensor_check(rows: list[TensorRow], tensors: list[torch.Tensor]) -> Any:
    """torch's C++ check of the metadata of many tensors at once. It does not keep them."""
    sizes, strides = [list(row.sizes) for row in rows], [list(row.strides) for row in rows]
    checker: Any = _torch.TensorGuards
    return checker(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


class Checker:
    def __init__(
        self,
        rows: Sequence[Row],
        tensors: Sequence[tuple[TensorRow, torch.Tensor]],
        inputs: Sequence[Source],
        changed: frozenset[Source],
        shapes: Any,
    ) -> None:
        """Each tensor fits its row. A call may alter the `changed`. `shapes` has the conditions on sizes."""
        self.rows = list(rows)
        self.tensors = [row for row, _ in tensors]
        self.inputs = list(inputs)
        self.check_tensors: Any = self.tensors and tensor_check(self.tensors, [real for _, real in tensors])
        self.fetch: Fetch = self._check_and_watch
        self._full: Fetch | None = None
        self._watched: list[tuple[dict[Any, Any], int, Source]] = []
        self._anchored: list[Source] = []
        self._volatile = set(changed)  # Containers whose version it is no use to watch.
        self._patience = self._calls_until_watching = 1
        self._shapes, self._shape_rows = shapes, 0
        self.refresh_shape_guards()

    def refresh_shape_guards(self) -> None:
        """Take in the conditions on sizes, to which a compiler may have added."""
        if self._shapes is not None:
            added = self._shapes.guard_rows()
            self.rows[len(self.rows) - self._shape_rows :] = added
            self._shape_rows = len(added)

    def _check_and_watch(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Check by walking the rows, which needs no compiling. If they hold, watch what they read."""
        self.fetch = self._check_fully
        values, forget = Evaluation(fn, args, kwargs), weakref.WeakMethod(self._stop_watching)
        watcher = Watcher(values, self._volatile, lambda _: (method := forget()) and method())
        failed = watcher.verify(self.rows)
        if failed is not None:
            return failed
        tensors = [row.source for row in self.tensors]
        try:
            if tensors and not self.check_tensors(*[values[source] for source in tensors]):
                return TENSORS_DIFFER
            inputs = [values[source] for source in self.inputs]
        except Exception:
            return TENSORS_DIFFER
        watcher.checked_tensors = frozenset(id(values[source]) for source in tensors)
        watcher.check_tensors(self.check_tensors, tensors)
        quick = watcher.finish(watcher.pack(self.inputs))
        self._watched, self._anchored = watcher.watched(), [source for source, _ in watcher.anchors]
        quick.__globals__["fall_back"] = weakref.WeakMethod(self._fall_back)
        self.fetch = quick
        _watching.add(self)
        return inputs

    def _stop_watching(self) -> None:
        """This also lets go of every object that was watched."""
        self.fetch, self._watched = self._check_fully, []
        self._patience = self._calls_until_watching = min(2 * self._patience, _MOST_PATIENCE)

    def release_if_stale(self) -> None:
        """A watch may be all that still holds a module or a buffer which the program has replaced."""
        if any(dict_version(mapping) != version for mapping, version, _ in self._watched):
            self._stop_watching()

    def _check_fully(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._full is None:
            writer = GuardWriter()
            writer.check(self.rows)
            writer.check_tensors(self.check_tensors, [row.source for row in self.tensors])
            self._full = writer.finish(writer.pack(self.inputs))
        result = self._full(fn, args, kwargs)
        if type(result) is list:
            self._calls_until_watching -= 1
            if self._calls_until_watching <= 0:
                self.fetch = self._check_and_watch
        return result

    def _fall_back(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A watch has failed. Watch again later, ever less readily, and not what keeps changing."""
        changed = [source for mapping, version, source in self._watched if dict_version(mapping) != version]
        self._volatile.update(changed or (self._anchored if self._patience > 2 else ()))
        self._stop_watching()
        return self._check_fully(fn, args, kwargs)

    def explain(
        self, failed: int, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Guard, str, str]:
        """The guard behind a failure, with what it wants and what it finds."""
        values = Evaluation(fn, args, kwargs)
        if failed == TENSORS_DIFFER and self.tensors:
            found = [(row, _row_for(row, values)) for row in self.tensors]
            row, now = next((pair for pair in found if str(pair[0]) != str(pair[1])), found[0])
            shown = _row_for(row, values, masked=False)
            return Guard(row), *(str(side).partition(" is ")[2] or str(side) for side in (row, shown))  # type: ignore[return-value]
        source, test, expected = self.rows[failed]
        try:
            old, new = _sides(test, expected, source, values)
        except Exception:
            old, new = "present", "missing"
        return Guard(self.rows[failed]), old, new


_watching: weakref.WeakSet[Checker] = weakref.WeakSet()


def _release_stale_watches() -> None:
    with contextlib.suppress(RuntimeError):  # Another thread has begun to watch. The next collection will do.
        for checker in list(_watching):
            checker.release_if_stale()


collector.before_full_collections(_release_stale_watches)


def _row_for(row: TensorRow, values: Evaluation, masked: bool = True) -> TensorRow | str:
    try:
        meta = metadata.TensorMeta(*metadata.fields_of(values[row.source]))
    except Exception:
        return "something else"
    sizes, strides = meta.shape, meta.strides
    if masked and len(sizes) == len(row.sizes):
        sizes = tuple(None if want is None else size for want, size in zip(row.sizes, sizes))
        strides = tuple(None if want is None else stride for want, stride in zip(row.strides, strides))
    return TensorRow(row.source, row.cls, meta, sizes, strides)


def _sides(test: guards.Test, expected: Any, source: Source, values: Evaluation) -> tuple[str, str]:
    value = values[source]
    if test is guards.TYPE:
        return f"a {show(expected)}", f"a {show(type(value))}"
    if test is guards.LENGTH:
        return f"{expected} items", f"{len(value)} items"
    if test is guards.KEYS or test is guards.NAMES:
        return show(expected), show(list(value))
    if test in (guards.HAS, guards.DICT_HAS, guards.LACKS, guards.DICT_LACKS):
        sides = f"having {show(expected)}", "not having it"
        return sides if test in (guards.HAS, guards.DICT_HAS) else (f"not {sides[0]}", "having it")
    if test in (guards.EMPTY, guards.NOT_EMPTY):
        return ("empty", "not empty") if test is guards.EMPTY else ("not empty", "empty")
    if test is guards.HOLDS:
        return "True", "False, with " + ", ".join(
            f"{part} = {show(values[part])}" for part in source.operands()
        )
    if test in (guards.IS_NOT, guards.NONE_OF):
        return "an object of its own", "the same object as another"
    return show(expected), show(value)
