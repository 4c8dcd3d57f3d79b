"""`Unit`: a core with its compiled code, and when that is requested, checked, put in force and given up.

All the identical pieces of a process share one unit.
"""

from __future__ import annotations

import functools
import math
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .. import _torch
from ..errors import Unsupported
from ..ir.metadata import TensorMeta
from ..process import isolation
from ..runtime import reruns
from ..runtime.executor import Executable
from ..runtime.mode_restoring import restored_on_error
from ..tensors.inputs import as_tensor
from ..tensors.real_kernels import sample
from . import backward_fallbacks, building, cores
from .backward_fallbacks import Pass
from .building import Answer, Environment, Request
from .checking import Check, aliased, is_slower
from .compiled_code import Code, Exposed, is_unusual_pass
from .cores import Core
from .input_forms import Form, forms_of, is_on_the_cpu, varies
from .target import Target
from .tuning import Contest, Slot
from .variants import Difference, Variant, on_trial
from .worker import worker

_MOST_VARIANTS = 8
_MOST_SIZES = 4096  # The sets of input sizes whose code a unit remembers.
_MISSES_BEFORE_A_VARIANT = 8
_CALLS_BEFORE_SETTLING = 16  # With only slower code. Other sizes might still get code that is faster.
_SECONDS_FOR_TIMING = 0.02
_SECONDS_TO_ENTER = 1e-5  # What the graph around a core adds to a call.
_SECONDS_WORTH_TUNING = 20 * _SECONDS_TO_ENTER  # For a piece that runs eagerly meanwhile.
_SECONDS_FOR_HOOKS = 0.02  # Looking for hooks may cost this much before it counts against the code.
_FORWARDS_SHARE = 1 / 3  # Of the time of a forward and its backward.
_CALLS_BEFORE_A_RECHECK = 1024  # A check costs a few calls. The gap doubles each time.

_IS_SLOWER = "the compiled code is slower"

all_units: weakref.WeakSet[Unit] = weakref.WeakSet()
_reported: set[Hashable] = set()


class Unit:
    def __init__(self, core: Core, target: Target, environment: Environment, patience: int = 0) -> None:
        self.core, self.target, self.environment = core, target, environment
        self.eager = Executable(core.graph)
        self.variants: list[Variant] = []
        self.contests: dict[Variant, Contest] = {}
        self.is_building = False
        self.why_eager: str | None = None  # Set once it has been given up.
        self.is_settled = False  # It has been given up, and a call has found no code in force.
        self._in_force: dict[Hashable, Callable[..., Any]] = {}
        self._patience = patience  # Calls that may miss every variant before another is requested.
        self._missed_forms: list[Form] | None = None
        self._next_check = _CALLS_BEFORE_A_RECHECK if target.is_checked else math.inf
        self._is_safer = False
        self._calls = self._eager_passes = self._rejected_calls = 0
        self._charged = -_SECONDS_FOR_HOOKS
        self._backwards: dict[Hashable, Unit] = {}
        self._key_of = _key_function(core)
        self.all_exposed = Exposed(frozenset(range(len(core.graph.inputs) + len(core.graph.outputs))))
        all_units.add(self)

    @property
    def is_compiled(self) -> bool:
        return self.is_tuned or any(variant.is_in_force for variant in self.variants)

    @property
    def has_failed(self) -> bool:
        return self.why_eager not in (None, _IS_SLOWER)

    @property
    def is_tuned(self) -> bool:
        is_whole = self.target.is_tuned and any(variant.is_in_force for variant in self.variants)
        return is_whole or any(contest.winner for contest in self.contests.values())

    @property
    def seconds(self) -> tuple[float, float] | None:
        """The times of the eager tier and of the code in force, for the sizes with the most calls."""
        contest = max(self.contests.values(), key=lambda contest: contest.calls, default=None)
        if contest and contest.winner and contest.variant.seconds:
            return contest.variant.seconds[0], contest.seconds / contest.winner.gain
        return next((variant.seconds for variant in self.variants if variant.is_in_force), None)

    def is_waiting(self) -> bool:
        """Whether the unit's first code is still being compiled, so that a piece should run its own nodes."""
        if not self.variants:
            worker.look()
            return self.is_building
        return False

    def state(self, is_called: bool) -> str:
        contests = self.contests.values()
        failed = "".join({f"; {name} fails: {why}": 0 for x in contests for name, why in x.failures.items()})
        if winners := {contest.winner.name for contest in contests if contest.winner}:
            return f"the fastest is {' or '.join(sorted(winners))}{failed}"
        if self.is_compiled and is_called:
            return f"checked against the eager tier{failed}" if self.target.is_checked else "taken on trust"
        if self.why_eager is not None or self.is_building:
            return self.why_eager or "being compiled"
        is_slower = self.variants and all(
            variant.is_rejected or variant.is_slower for variant in self.variants
        )
        return _IS_SLOWER if is_slower else "waiting for its next call"

    def call(self, exposed: Exposed, *inputs: Any) -> Any:
        run = reruns.current()
        code = self._code_for(inputs) if run is None else run.choice(self, self._code_for, inputs)
        return (code or self._run_eagerly)(exposed, *inputs)

    def _code_for(self, inputs: Sequence[Any]) -> Callable[..., Any] | None:
        key = self._key_of(inputs)
        self._calls += 1
        code = self._in_force.get(key)
        if code is None or self._calls >= self._next_check:
            if isolation.lock.acquire(blocking=self.target.waits):
                try:
                    self._advance(key, inputs)
                finally:
                    isolation.lock.release()
            code = self._in_force.get(key)
        return code

    def _advance(self, key: Hashable, inputs: Sequence[Any]) -> None:
        if self.why_eager is not None:
            self.is_settled = True
            return
        worker.look()
        fitting = ((variant, variant.built.fit.symbols_for(inputs)) for variant in self.variants)
        variant, symbols = next((pair for pair in fitting if pair[1] is not None), (None, None))
        if variant is None or symbols is None:
            if not self.is_building and len(self.variants) < _MOST_VARIANTS:
                self._patience, self._missed_forms = self._patience - 1, forms_of(self.core, inputs)
                count = len(self.variants)
                if self._patience < 0 and not (count and _torch.forbids_recompiling()):
                    self.begin(inputs)
                if len(self.variants) > count and self.variants[-1].built.fit.symbols_for(inputs) is not None:
                    self._advance(key, inputs)
        elif not self.target.is_checked:
            variant.code = variant.code or Code(variant.built.compiled, self.core)
            self._put_in_force(key, variant, symbols)
        elif not variant.is_rejected and (not variant.is_slower or variant in self.contests):
            self._check_if_due(variant, key, symbols, inputs)
        elif not (self._in_force or self.is_building):
            self._rejected_calls += 1
            if key is None or self._rejected_calls > _CALLS_BEFORE_SETTLING:
                self.why_eager = _IS_SLOWER

    def _put_in_force(self, key: Hashable, variant: Variant, symbols: list[int]) -> None:
        if len(self._in_force) >= _MOST_SIZES:
            self._in_force.clear()
        assert variant.code is not None
        variant.is_in_force = not variant.is_slower
        code = functools.partial(variant.code, symbols) if variant.is_in_force else self._run_eagerly
        self._in_force[key] = Slot(self.contests[variant], code) if variant in self.contests else code

    @functools.cached_property
    def _run_eagerly(self) -> Callable[..., Any]:
        eager = self.eager  # A unit in a cycle would outlive its captures.

        def run(exposed: Exposed, *inputs: Any) -> Any:
            with restored_on_error():
                return eager(*inputs)

        return run

    def note_lost_contest(self, contest: Contest) -> None:
        if contest.variant.is_slower:
            del self.contests[contest.variant]
            self._in_force = {
                key: code
                for key, code in self._in_force.items()
                if getattr(code, "contest", 0) is not contest
            }

    def request(self, backend: Callable[..., Any], forms: list[Form], is_candidate: bool = False) -> Request:
        core = self.core
        graph = cores.for_compiler(core)
        has_weights = is_candidate and not (core.uses_autograd or core.written)
        weights = [
            place
            for place, (node, form) in enumerate(zip(core.graph.inputs, forms))
            if has_weights and node.is_static and not varies(core, place) and is_on_the_cpu(form)
        ]
        return Request(
            backend,
            graph,
            forms,
            core.modes,
            core.uses_autograd,
            self.environment,
            weights,
            is_candidate,
            [x for x, form in enumerate(forms) if type(form.example) is TensorMeta and x not in core.hidden],
        )

    def begin(self, examples: Sequence[Any] | None = None) -> None:
        """Start compiling a variant for the last inputs that none fitted, or the first, for the traced ones.

        Nothing happens if neither is due, if a build is under way, or if the unit has to stay eager.
        `examples` has a real value or None for each input.
        """
        forms = self._missed_forms or (None if self.variants else forms_of(self.core))
        if forms is None or self.is_building or self.why_eager is not None:
            return
        self._missed_forms, self._patience = None, 0 if self.target.waits else _MISSES_BEFORE_A_VARIANT
        target = self.target
        request = self.request(target.safer_backend() if self._is_safer else target.backend, forms)
        if (data := None if target.waits else building.packed(request)) is None:
            return self._build_here(request, None if target.is_checked else _examples(forms, examples))
        self.is_building = True
        worker.submit(data, self._receive, request)

    def _build_here(self, request: Request, examples: list[Any] | None) -> None:
        try:
            self.variants.append(Variant(building.build(request, examples), request.forms))
        except Exception as error:
            if self.target.raises(error):
                raise
            if not self.target.may_fall_back:
                reason = (
                    f"The backend {self.target.name!r} cannot compile this graph: {building.summary(error)}"
                )
                raise Unsupported(reason, 'Use backend="eager".') from error
            self.fail(building.summary(error))

    def _receive(self, request: Request, answer: Answer) -> None:
        if answer is None:
            self._build_here(request, None)
        elif isinstance(answer, str):
            self.fail(answer)
        else:
            try:
                self.variants.append(Variant(building.unpacked(answer), request.forms))
            except Exception as error:
                self.fail(building.summary(error))
        self.is_building = False

    def fail(self, cause: str) -> None:
        """Leave the piece eager after a compile error, and warn.

        The same cause is likely to meet every piece, so it is reported once.
        """
        self.why_eager = f"{self.target.name} fails: {cause}"
        kind = worker if self.is_building else cause.partition(":")[0]
        self.warn(kind, f"{self.why_eager}\nThis part runs eagerly. `treetrace.status()` lists all that do.")

    def warn(self, key: Hashable, text: str) -> None:
        if key not in _reported:
            _reported.add(key)
            place = self.core.location and self.core.location.in_user_code()
            file, line = (place.file, place.line) if place else ("<treetrace>", 0)
            warnings.warn_explicit(f"treetrace: {text}", RuntimeWarning, file, line)

    def check_for(self, inputs: Sequence[Any]) -> Check | None:
        """A `Check` of the core on these inputs. None if the eager run raises, as the real call will."""
        try:
            return Check(self.core, self.eager, inputs)
        except Exception:
            return None

    def _check_if_due(
        self, variant: Variant, key: Hashable, symbols: list[int], inputs: Sequence[Any]
    ) -> None:
        if (known := self._in_force.get(key)) is not None:
            self._next_check = 2 * self._calls
            if isinstance(known, Slot):
                known.contest.check_again(known)
        if not variant.is_slower and (known is not None or variant.is_due_at_new_sizes(inputs)):
            if (check := self.check_for(inputs)) is None:
                return
            if aliased(check.want.outputs, check.want.inputs):  # With these strides, a copy is a view.
                variant.is_rejected = True
                return
            if (difference := self._difference(variant, symbols, check)) is not None:
                del check
                return self._reject(difference, key, inputs)
        if known is None and (not variant.is_slower or variant in self.contests):
            self._put_in_force(key, variant, symbols)

    def _difference(self, variant: Variant, symbols: list[int], check: Check) -> str | None:
        try:
            with on_trial():
                compiled = variant.check(check, symbols, self)
                if variant.seconds is None and not self.target.waits:
                    eager, ours = check.seconds(self.eager, compiled, _SECONDS_FOR_TIMING)
                    variant.seconds = eager, ours + _SECONDS_TO_ENTER
                    variant.is_slower = is_slower(*variant.seconds)
                    if not variant.is_slower or eager >= _SECONDS_WORTH_TUNING:
                        self.contests[variant] = Contest(self, variant)
        except Difference as difference:
            return str(difference)
        return None

    def _reject(self, difference: str, key: Hashable, inputs: Sequence[Any]) -> None:
        self.variants, self.contests, self._in_force = [], {}, {}
        text = f"the code that {self.target.name} made for the operations from this line on {difference}."
        if self._is_safer or not self.target.has_safer_settings:
            self.why_eager = f"the compiled code {difference}"
            return self.warn(self.core.key, f"{text}\nThey run eagerly.")
        self._is_safer, self._patience = True, 0
        self.warn(self.core.key, f"{text}\nThey are compiled again with safer settings, or else run eagerly.")
        self._advance(key, inputs)

    def rerun(
        self, inputs: Sequence[Any], gradients: Sequence[Any], this: Pass, earlier: Sequence[Pass]
    ) -> Sequence[Any]:
        given, wanted, creates = this.given, this.wanted, torch.is_grad_enabled()
        found: Sequence[Any] | None = None if given and wanted else ()
        is_unusual = earlier or is_unusual_pass(gradients) or _torch.has_saved_tensor_hooks()
        if found is None and self.core.modes.are_plain and not is_unusual:
            if (unit := self._backwards.get((this, creates))) is None:
                core = backward_fallbacks.backward_of(self.core, given, wanted, creates)
                unit = Unit(core, self.target, self.environment, _MISSES_BEFORE_A_VARIANT)
                self._backwards[this, creates] = unit
            if self._loses_with(unit):
                self._give_up("its second derivatives are faster eagerly")
            if not unit.is_settled:
                with torch.enable_grad():
                    found = unit.call(unit.all_exposed, *inputs, *[gradients[place] for place in given])
        if found is None:
            self._eager_passes += 1
            if self._eager_passes > max(
                _MISSES_BEFORE_A_VARIANT, self._calls / 2
            ):  # Each costs two forwards.
                self._give_up("its backward passes need torch's own kernels")
            found = backward_fallbacks.rerun_eagerly(
                self.core, self.eager, inputs, gradients, [*earlier, this]
            )
        by_place = dict(zip(wanted, found))
        return [by_place.get(place) for place in range(len(inputs))]

    def charge(self, began: float) -> None:
        """Count the time that new hooks have cost since `began`, and give up once it exceeds the gain."""
        self._charged += time.perf_counter() - began
        if self._charged > 0 and (seconds := self.seconds):
            if self._charged > self._calls * (seconds[0] - seconds[1]):
                self._give_up("the hooks that each step sets make the compiled code slower")

    def _loses_with(self, backward: Unit) -> bool:
        """Whether plain eager would be faster, because most calls also run the unit `backward`.

        That unit recomputes the forward, so its eager time is that of a forward and a backward together.
        Compiled code also repeats its own forward before such a pass, to notice writes.
        """
        ours, its = (unit.variants[0].seconds if unit.variants else None for unit in (self, backward))
        is_the_rule = 2 * backward._calls > self._calls
        return bool(
            ours and its and is_the_rule and is_slower(its[0], ours[1] * (1 + _FORWARDS_SHARE) + min(its))
        )

    def _give_up(self, why: str) -> None:
        self.variants, self.contests, self._in_force, self.why_eager = [], {}, {}, why


def _examples(forms: list[Form], real: Sequence[Any] | None) -> list[Any]:
    def example(form: Form, value: Any) -> Any:
        if type(form.example) is float:
            return as_tensor(form.example if value is None else value)
        is_missing = value is None and type(form.example) is TensorMeta
        return sample(form.example, 0) if is_missing else form.example if value is None else value  # type: ignore[arg-type]

    return [example(*pair) for pair in zip(forms, real or [None] * len(forms))]


def _key_function(core: Core) -> Callable[[Sequence[Any]], Hashable]:
    """A function from the inputs to a key of their sizes and strides. The key is None if those never vary."""
    parts = []
    for place, node in enumerate(core.graph.inputs):
        if varies(core, place):
            is_tensor, name = type(node.value) is TensorMeta, f"x[{place}]"
            parts += [f"{name}.shape", f"{name}.stride()"] if is_tensor else [name]
            parts += [f"{name}.requires_grad"] * (place in core.uncertain)
    return eval(f"lambda x: ({''.join(f'{part},' for part in parts) or None})")  # type: ignore[no-any-return]
