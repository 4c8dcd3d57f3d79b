"""Tuning: plugins enter candidate backends for code that stays hot, and the fastest correct one is used."""

from __future__ import annotations

import copy
import functools
import statistics
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from .. import _torch
from ..process import isolation
from . import building
from .building import Answer, Request
from .built_in_weights import NeedsWeights, Store, Unprepared
from .checking import Check, aliased
from .compiled_code import Code, Exposed, adapted
from .input_forms import Form, forms_of
from .variants import Difference, Variant, on_trial
from .worker import worker

if TYPE_CHECKING:
    from .units import Unit

_CALLS_TO_STAY_HOT, _SECONDS_TO_STAY_HOT = 3, 2.0
_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_FOR_TIMING = 0.05
_MOST_STATIC_SIZES = _SIZES_TIMED = 3
_USUAL, _NEARLY_ALL = 0.5, 0.9  # Shares of the calls, for one set of sizes.
_LEAST_GAIN = 1.02


@attrs.define(eq=False)
class Entry:
    """The code that one candidate backend has built, with its measured speedups."""

    name: str
    backend: Callable[..., Any]
    variant: Variant
    store: Store | None
    gains: list[float] = attrs.Factory(list)  # Over the code that it would replace, at each check.

    @property
    def gain(self) -> float:
        return statistics.geometric_mean(self.gains) if self.gains and not self.variant.is_rejected else 0

    @property
    def is_serving(self) -> bool:
        is_ready = self.store is None or self.store.is_serving
        return self.variant.is_in_force and self.gain > _LEAST_GAIN and is_ready


class Slot:
    """The callable of a piece for one set of input sizes. It runs the contest's fastest code so far."""

    def __init__(self, contest: Contest, usual: Callable[..., Any]) -> None:
        self.contest, self.usual, self.code = contest, usual, usual
        self.with_weights: Callable[..., Any] | None = None
        self.symbols: dict[Entry, list[int] | None] = {}
        self.calls, self.round = 0, 0

    def __call__(self, exposed: Exposed, *inputs: Any) -> Any:
        contest = self.contest
        if contest.needs_grad and _torch.has_saved_tensor_hooks():
            return self.usual(exposed, *inputs)  # A checkpoint needs the same code each time.
        self.calls += 1
        contest.calls += 1
        if self.calls == 4 or contest.calls >= contest.next_look or self.round != contest.round:
            if isolation.lock.acquire(blocking=False):
                try:
                    contest.advance(self, inputs)
                finally:
                    isolation.lock.release()
        if self.with_weights is not None:
            try:
                return self.with_weights(exposed, *inputs)
            except Unprepared:
                pass
        return self.code(exposed, *inputs)


class Contest:
    """Builds, checks and times the candidate backends for one variant.

    To win, one must beat the variant's code, or the eager tier where that is faster.
    """

    def __init__(self, unit: Unit, variant: Variant) -> None:
        assert variant.seconds is not None
        self._unit, self.variant, self.needs_grad = weakref.ref(unit), variant, unit.core.uses_autograd
        self.seconds = variant.seconds[not variant.is_slower]
        self.entries: list[Entry] = []
        self.failures: dict[str, str] = {}
        self.calls = self.round = self.awaited = 0
        self.next_look = self._hot_at = max(_CALLS_TO_STAY_HOT, _SECONDS_TO_STAY_HOT / self.seconds)
        self._leader: tuple[weakref.ref[Slot], list[Form]] | None = None
        self._asked: list[list[Form]] = []

    @property
    def winner(self) -> Entry | None:
        serving = [entry for entry in self.entries if entry.is_serving]
        return max(serving, key=lambda entry: entry.gain, default=None)

    @property
    def is_decided(self) -> bool:
        """Whether every candidate has been built and timed, or has dropped out."""
        is_waiting = self.awaited or any(not (x.gains or x.variant.is_rejected) for x in self.entries)
        return bool(self._asked) and not is_waiting

    @property
    def is_lost(self) -> bool:
        return self.is_decided and all(entry.variant.is_rejected for entry in self.entries)

    def advance(self, slot: Slot, inputs: Sequence[Any]) -> None:
        if (unit := self._unit()) is None:
            return
        if self._share_of(slot) >= _USUAL and (self._leader is None or self._leader[0]() is not slot):
            forms = forms_of(unit.core, inputs) or []
            self._leader = weakref.ref(slot), [_static(form) for form in forms]
        if self.calls >= self.next_look:
            worker.look()
            if self.calls >= self._hot_at and not worker.pending:  # What has no code yet goes first.
                self._hot_at = 2 * self.calls
                self.begin()
            is_waiting = self.awaited or self.calls >= self._hot_at
            self.next_look = (
                self.calls + _SECONDS_BETWEEN_LOOKS / self.seconds if is_waiting else self._hot_at
            )
        if slot.round != self.round:
            self._choose(unit, slot, inputs)
            if self.is_lost and self.variant in unit.contests:
                unit.note_lost_contest(self)

    def _share_of(self, slot: Slot | None) -> float:
        return slot.calls / self.calls if slot is not None and slot.calls >= _CALLS_TO_STAY_HOT else 0

    def begin(self) -> None:
        """Request each candidate's code: static for the dominant input sizes, if any, and symbolic.

        The symbolic code is skipped if nearly all calls have the dominant sizes.
        """
        if (unit := self._unit()) is None or self.calls < _CALLS_TO_STAY_HOT or _torch.forbids_recompiling():
            return
        wanted = [self.variant.forms]
        if self._leader and _is_symbolic(wanted[0]):
            share = self._share_of(self._leader[0]())
            if share >= _USUAL and len(self._asked) <= _MOST_STATIC_SIZES:
                is_new = self._leader[1] not in self._asked
                wanted = [self._leader[1]] * is_new + wanted * (share < _NEARLY_ALL)
        for forms in wanted:
            if forms not in self._asked:
                self._asked.append(forms)
                for name, backend in unit.target.candidates().items():
                    if backend != unit.target.backend or forms is not self.variant.forms:
                        self._ask(name, unit.request(backend, forms, is_candidate=True))

    def _ask(self, name: str, request: Request) -> None:
        self.awaited, self.next_look = self.awaited + 1, 0
        if (data := building.packed(request)) is None:
            self._receive(name, request, None)
        else:
            worker.submit(data, self._receive, name, request)

    def _receive(self, name: str, request: Request, answer: Answer) -> None:
        self.awaited, self.round, unit = self.awaited - 1, self.round + 1, self._unit()
        if isinstance(answer, str):
            self.failures[name] = answer
            return
        try:
            built = building.build(request) if answer is None else building.unpacked(answer)
        except Exception as error:
            self.failures[name] = building.summary(error)
            return
        if built.compiled is not None and unit is not None:
            store, count = None, len(built.fit.symbols) + len(request.forms)
            if isinstance(built.compiled, NeedsWeights):
                store = Store(built.compiled, count, unit.target.is_freezing)
            self.entries.append(Entry(name, request.backend, Variant(built, request.forms), store))

    def check_again(self, slot: Slot) -> None:
        slot.symbols, slot.round = {}, -1
        for entry in self.entries:
            entry.variant.make_due()

    def _choose(self, unit: Unit, slot: Slot, inputs: Sequence[Any]) -> None:
        slot.round, check = self.round, None
        for entry in [entry for entry in self.entries if entry not in slot.symbols]:
            variant = entry.variant
            symbols = slot.symbols[entry] = (
                None if variant.is_rejected else variant.built.fit.symbols_for(inputs)
            )
            if symbols is not None and variant.is_due_at_new_sizes(inputs):
                if (check := check or unit.check_for(inputs)) is None:
                    del slot.symbols[entry]
                    continue
                if aliased(check.want.outputs, check.want.inputs):  # With these strides, a copy is a view.
                    slot.symbols[entry] = None
                    continue
                self._check(unit, entry, check, symbols, slot)
                slot.round = self.round = self.round + 1
        fitting = [x for x in self.entries if slot.symbols.get(x) is not None and x.gain > _LEAST_GAIN]
        slot.code, slot.with_weights = slot.usual, None
        for entry in sorted(fitting, key=lambda entry: entry.gain):
            code = functools.partial(entry.variant.code, slot.symbols[entry])  # type: ignore[arg-type, misc]
            slot.code, slot.with_weights = (slot.code, code) if entry.store else (code, None)
            entry.variant.is_in_force = True
        for entry in fitting:
            best = max(fitting, key=lambda entry: entry.gain)
            if entry.store and entry is not best and entry.variant.forms is best.variant.forms:
                entry.store.clear()

    def _check(self, unit: Unit, entry: Entry, check: Check, symbols: list[int], slot: Slot) -> None:
        variant = entry.variant
        try:
            with on_trial():
                if entry.store is None:
                    compiled = variant.check(check, symbols, unit)
                else:
                    compiled = _checked_with_weights(unit, variant, entry.store, check, symbols)
                rival = functools.partial(slot.usual, Exposed())
                before, after = check.seconds(rival, compiled, _SECONDS_FOR_TIMING, least_turns=3)
            if entry.store is not None:
                after += entry.store.seconds_to_test(entry.store.weights_among([*symbols, *check.real]))
            entry.gains.append(before / after)
            is_decided = len(entry.gains) >= _SIZES_TIMED or not _is_symbolic(variant.forms)
            variant.is_rejected = is_decided and not variant.is_in_force and entry.gain <= _LEAST_GAIN
        except Difference as difference:
            variant.is_rejected, self.failures[entry.name] = True, str(difference)
            text = f"the code that {entry.name} made for the operations from this line on {difference}."
            if not str(difference).startswith("raises"):
                unit.warn((unit.core.key, entry.name), f"{text}\nIt is not used.")


def _checked_with_weights(
    unit: Unit, variant: Variant, store: Store, check: Check, symbols: list[int]
) -> Callable[..., Any]:
    bound = store.bound_to([*symbols, *check.real])
    code: Code = copy.copy(variant.code) if variant.code else adapted(bound, check, symbols, unit)
    code.compiled = bound
    compiled = variant.checked(code, check, symbols)
    if aliased(*[list(compiled(*check.real)) for _ in range(2)]):
        raise Difference("gives the same memory in each call")
    variant.code = copy.copy(code)
    variant.code.compiled = store
    return compiled


def _static(form: Form) -> Form:
    return attrs.evolve(form, varying=(False,) * len(form.varying), is_unbacked=False)


def _is_symbolic(forms: list[Form]) -> bool:
    return any(any(form.varying) for form in forms)
