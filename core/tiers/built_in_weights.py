"""Compiled code that has weights built in as constants, and is prepared again when those change."""

from __future__ import annotations

import contextlib
import functools
import operator
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import attrs
import torch

from .. import _torch
from ..process import isolation
from . import weight_changes
from .checking import copy_of
from .weight_changes import Test

_MOST_COPIES = 2  # Of one weight, in all the code of the process.
_MOST_PATIENCE = 4096
_CALLS_TO_PAY = 16  # The calls after which preparing weights has paid off.


@attrs.frozen
class NeedsWeights:
    """What a candidate's backend gives if its code is to have weights built in.

    places: which of the graph's inputs those are. Each has `meta["is_weight"]` on its placeholder.
    prepare: it takes copies of those, and gives a callable that takes the other inputs.
        It is called for each set of weights, and again after they have changed.
    """

    places: Sequence[int]
    prepare: Callable[..., Callable[..., Any]]


class Unprepared(Exception):
    """Raised before anything has run, when no code is prepared for the present weights."""


@attrs.define(eq=False)
class _Prepared:
    code: Callable[..., Any] | None = None
    tests: list[Test] = attrs.Factory(list)
    calls: int = 0  # Since it was prepared or dropped.
    patience: int = 0
    storages: list[weakref.ref[Any]] = attrs.Factory(list)  # It is forgotten when one of them dies.

    def drop(self) -> None:
        if self.code is not None:
            self.code, self.calls = None, 0 if self.calls >= _CALLS_TO_PAY else self.fail()

    def fail(self) -> int:
        self.patience = _raised(self.patience)
        return -self.patience


def _raised(patience: int) -> int:
    return min(_MOST_PATIENCE, 2 * patience + 4)


_users: dict[int, weakref.WeakSet[_Prepared]] = {}  # By the id of a storage.


class Store:
    """A callable that keeps code prepared for each set of weights, and runs that of the weights passed.

    Identical pieces share one, each with its own weights.
    """

    def __init__(self, needs: NeedsWeights, count: int, trusts_versions: bool) -> None:
        self.needs, self.trusts_versions = needs, trusts_versions
        self.weights_among = picker(list(needs.places))
        self._others_among = picker([place for place in range(count) if place not in needs.places])
        self._prepared: dict[Hashable, _Prepared] = {}
        self._patience = 0  # With new weights. It grows if they are replaced before they have paid.

    def __call__(self, *operands: Any) -> Any:
        return self.code_for(self.weights_among(operands))(*self._others_among(operands))

    def bound_to(self, operands: Sequence[Any]) -> Callable[..., Any]:
        """Code prepared for the weights among `operands`, which does not test whether they have changed.

        It is for a `Check`, whose other runs would clear the weights' copy-on-write marks.
        """
        code = self._prepare(self.weights_among(operands))
        return lambda *given: code(*self._others_among(given))

    def code_for(self, weights: Sequence[torch.Tensor]) -> Callable[..., Any]:
        key = *map(id, map(weight_changes.storage_of, weights)), *map(_offset_of, weights)
        if (prepared := self._prepared.get(key)) is None:
            forget = functools.partial(_forget, weakref.ref(self), key)
            storages = [weakref.ref(weight_changes.storage_of(weight), forget) for weight in weights]
            prepared = self._prepared[key] = _Prepared(calls=-self._patience, storages=storages)
        if (code := prepared.code) is not None and not all(map(operator.call, prepared.tests, weights)):
            prepared.drop()
            code = None
        prepared.calls += 1
        if code is None and prepared.calls > 0 and isolation.lock.acquire(blocking=False):
            try:
                prepared.calls = 0 if self._renew(prepared, weights) else prepared.fail()
                code = prepared.code
            finally:
                isolation.lock.release()
        if code is None:
            raise Unprepared
        return code

    def _renew(self, prepared: _Prepared, weights: Sequence[torch.Tensor]) -> bool:
        """Prepare code for the present `weights` into `prepared`. Returns whether that succeeded.

        The tests for changes are set up first, so that they also catch a write while the weights are read.
        """
        tests = [_watch(weight, prepared, self.trusts_versions) for weight in weights]
        with contextlib.suppress(Exception):
            if None not in tests:
                prepared.tests = tests  # type: ignore[assignment]
                code = self._prepare(weights)
                prepared.code = code if all(map(operator.call, prepared.tests, weights)) else None
        return prepared.code is not None

    def _prepare(self, weights: Sequence[torch.Tensor]) -> Callable[..., Any]:
        """Run the backend's `prepare` on copies, so that it can neither keep nor unmark the real weights."""
        with torch.no_grad(), _torch.DisableAutocast():
            return self.needs.prepare(*map(copy_of, weights))

    def seconds_to_test(self, weights: Sequence[torch.Tensor]) -> float:
        unmarked = [weight for weight in weights if not weight_changes.can_be_marked(weight)]
        tests = [weight_changes.without_a_mark(weight, self.trusts_versions) for weight in unmarked]
        began = time.perf_counter()
        all(map(operator.call, tests, unmarked))
        return time.perf_counter() - began

    @property
    def is_serving(self) -> bool:
        return any(prepared.code is not None for prepared in list(self._prepared.values()))

    def clear(self) -> None:
        self._prepared = {}


def picker(places: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda items: [items[x] for x in places]


_offset_of = torch.Tensor.storage_offset


def _forget(store: weakref.ref[Store], key: Hashable, dead: object) -> None:
    if (alive := store()) is not None and (prepared := alive._prepared.pop(key, None)) and prepared.code:
        alive._patience = 0 if prepared.calls >= _CALLS_TO_PAY else _raised(alive._patience)


def _watch(weight: torch.Tensor, user: _Prepared, trusts_versions: bool) -> Test | None:
    """A test that `weight` is unchanged from now on. None if too much code already holds copies of it."""
    storage = weight_changes.storage_of(weight)
    if (users := _users.get(id(storage))) is None:
        users = _users[id(storage)] = weakref.WeakSet()
        weakref.finalize(storage, _users.pop, id(storage), None).atexit = False
    users.add(user)
    test = _test_of(weight, users, trusts_versions)
    return test if sum(other.code is not None for other in users) < _MOST_COPIES else None


def _test_of(weight: torch.Tensor, users: Iterable[_Prepared], trusts_versions: bool) -> Test:
    if weight_changes.can_be_marked(weight):
        test = weight_changes.by_mark(weight)
        if test(weight) and any(other.code is not None for other in users):
            return test
        if _torch.mark_copy_on_write(weight):
            for other in users:  # The new mark would hide a write from them.
                other.drop()
            return test
    return weight_changes.without_a_mark(weight, trusts_versions)
