"""Checking a capture's guards on a call.

At first each guard is interpreted. Each call whose guards hold then spends a little time on generating
quicker code for them.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ...variables import Source
from ...variables.sources import FORMULA, show
from .. import _torch
from ..ir import guards, metadata
from ..ir.guards import Guard, Row, TensorRow
from ..process import collector
from .guard_code import TENSORS_DIFFER, Fetch, GuardWriter, Steps
from .guard_walk import Evaluation
from .watches import Watcher, dict_version

_MOST_PATIENCE = 4096
_LEAST_PATIENCE_TO_COMPILE = 4  # Patience doubles with each failed watch. Past this, the full check is made.


def tensor_check(rows: list[TensorRow], tensors: list[torch.Tensor]) -> Any:
    """Build torch's C++ check that tensors have the metadata in `rows`. It does not keep `tensors` alive."""
    sizes, strides = [list(row.sizes) for row in rows], [list(row.strides) for row in rows]
    checker: Any = _torch.TensorGuards
    return checker(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


class Checker:
    seconds_to_write = 0.002  # Spent generating code in one call. A capture that took long allows more.

    def __init__(
        self,
        rows: Sequence[Row],
        tensors: Sequence[tuple[TensorRow, torch.Tensor]],
        inputs: Sequence[Source],
        changed: frozenset[Source],
        shapes: Any,
    ) -> None:
        """Set up the check of the guards in `rows` and `tensors`, and the fetch of the values at `inputs`.

        Each real tensor must fit its row. `changed` has the containers that the call itself may mutate, which
        are not watched. `shapes` has the guards on symbolic sizes.
        """
        self.rows = [*rows, *(shapes.guard_rows() if shapes is not None else ())]
        self.tensors = [row for row, _ in tensors]
        self.inputs = list(inputs)
        self.check_tensors: Any = self.tensors and tensor_check(self.tensors, [real for _, real in tensors])
        self.fetch: Fetch = self._check_unwatched
        self._full: Fetch | None = None
        self._watcher: Watcher | None = None
        self._writing: Steps[Fetch] | None = None
        self._writing_lock = threading.Lock()
        self._watched: dict[int, tuple[dict[Any, Any], int, Source]] = {}
        self._anchored: dict[Source, Any] = {}
        self._volatile = set(changed)  # Containers whose version it is no use to watch.
        self._patience = self._calls_until_watching = 1

    def _walk(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = Evaluation(fn, args, kwargs)
        if (failed := values.first_failure(self.rows)) is not None:
            return failed
        try:
            if self.tensors and not self.check_tensors(*[values[row.source] for row in self.tensors]):
                return TENSORS_DIFFER
            return [values[source] for source in self.inputs]
        except Exception:
            return TENSORS_DIFFER

    def _check_unwatched(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = (self._full or self._walk)(fn, args, kwargs)
        if type(result) is list and self._writing_lock.acquire(blocking=False):
            try:
                self._calls_until_watching -= 1
                self._write_some(fn, args, kwargs)
            finally:
                self._writing_lock.release()
        return result

    def _write_some(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._writing is None:
            if self._calls_until_watching <= 0:
                self._begin_watch()
            elif self._full is None and self._patience > _LEAST_PATIENCE_TO_COMPILE:
                self._writing = self._steps_of(GuardWriter())
        writing, watcher = self._writing, self._watcher
        if writing is None:
            return
        end = time.perf_counter() + self.seconds_to_write
        try:
            with watcher.during(fn, args, kwargs) if watcher else contextlib.nullcontext():
                while time.perf_counter() < end:
                    next(writing)
        except StopIteration as done:
            if self._writing is writing:
                self._writing = self._watcher = None
                if watcher is None:
                    self._full = done.value
                else:
                    done.value.__globals__["fall_back"] = weakref.WeakMethod(self._fall_back)
                    self.fetch = done.value
        except BaseException as error:
            self._learn_and_stop()
            if not isinstance(error, Exception):  # An Exception only means that state has changed meanwhile.
                raise

    def _steps_of(self, writer: GuardWriter) -> Steps[Fetch]:
        return writer.write(self.rows, self.check_tensors, [row.source for row in self.tensors], self.inputs)

    def _begin_watch(self) -> None:
        forget = weakref.WeakMethod(self._stop_watching)
        watcher = self._watcher = Watcher(self._volatile, lambda _: (method := forget()) and method())
        self._writing, self._watched, self._anchored = self._steps_of(watcher), watcher.dicts, watcher.anchors
        _watching.add(self)

    def _stop_watching(self) -> None:
        """Go back to checking every guard, and let go of every object that was watched."""
        self.fetch, self._watched, self._watcher, self._writing = self._check_unwatched, {}, None, None
        self._patience = self._calls_until_watching = min(2 * self._patience, _MOST_PATIENCE)

    def _changed(self) -> list[Source]:
        watched = list(self._watched.values())
        return [source for mapping, version, source in watched if dict_version(mapping) != version]

    def release_if_stale(self) -> None:
        """Drop the watch if a watched dict has changed, so that the objects that it holds can be freed.

        A watch may be all that still holds a module or a buffer which the program has replaced.
        """
        if self._changed():
            self._stop_watching()

    def _learn_and_stop(self) -> None:
        """Drop a failed watch, and note what changed so that later watches leave it out.

        The number of calls before the next watch doubles each time.
        """
        self._volatile.update(self._changed() or (list(self._anchored) if self._patience > 2 else ()))
        self._stop_watching()

    def _fall_back(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._learn_and_stop()
        return self._check_unwatched(fn, args, kwargs)

    def distance(
        self, failed: int, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[float, int]:
        """How far a call is from passing the guards, to find the nearest capture.

        Gives the fraction of the rows from the `failed` one on, and the number of tensors whose metadata
        differs.
        """
        if failed != TENSORS_DIFFER and self.rows[failed][1] is not guards.HOLDS:
            return 1 - failed / len(self.rows), 0
        values = Evaluation(fn, args, kwargs)
        return 0, sum(str(row) != str(_row_for(row, values)) for row in self.tensors)

    def explain(
        self, failed: int, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Guard, str, str]:
        """The guard that `failed` stands for, with text for what it expects and for what this call has."""
        values = Evaluation(fn, args, kwargs)
        if failed == TENSORS_DIFFER and self.tensors:
            found = [(row, _row_for(row, values)) for row in self.tensors]
            row, now = next((pair for pair in found if str(pair[0]) != str(pair[1])), found[0])
            shown = _row_for(row, values, masked=False)
            return Guard(row), *(str(side).partition(" is ")[2] or str(side) for side in (row, shown))  # type: ignore[return-value]
        source, test, expected = self.rows[failed]
        try:
            if test.facets is not None:
                before, after = test.facets(source, expected), test.facets(source, values[source])
                name = next(name for name in before if before[name] != after[name])
                return Guard(self.rows[failed], name), before[name], after[name]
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
        parts = [part for part in source.operands() if part.form is not FORMULA or part.operands()]
        return "True", "False, with " + ", ".join(f"{part} = {show(values[part])}" for part in parts)
    if test in (guards.IS_NOT, guards.NONE_OF):
        return "an object of its own", "the same object as another"
    return show(expected), show(value)
