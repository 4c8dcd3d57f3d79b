"""Inferring an operation's result by running it on fake tensors. This happens only on a memo miss."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import attrs
import torch

from .. import _torch
from ..errors import DataDependent, UnsupportedOperation
from ..ir import metadata
from ..ir.graph import map_nodes
from ..ir.metadata import TensorMeta
from ..ir.rules import rules_for
from ..process.silenced_warnings import quietly
from ..protocol import exceptions
from ..sizes import shapes
from ..sizes.fakes import make_fake
from . import real_kernels
from .outcomes import Call, Outcome, Result, Several, form_of
from .real_kernels import DATA_DEPENDENT

if TYPE_CHECKING:
    from ..tracer import Tracer
    from .constant_tensors import Evaluator


@attrs.define(eq=False)
class Inference:
    """One capture's inference state, such as its memo for symbolic shapes, which no other can reuse."""

    memo: dict[tuple[Any, ...], Outcome] = attrs.Factory(dict)
    metas: dict[tuple[Any, ...], TensorMeta] = attrs.Factory(dict)
    evaluator: Evaluator | None = None
    misses: int = 0
    seconds: float = 0.0


class NeedsConstants(Exception):
    """Inference failed on symbolic arguments, and may work once they are specialised to constants."""

    def __init__(self, refusal: Exception) -> None:
        self.refusal = refusal


def infer(t: Tracer, call: Call, symbolic: bool) -> Outcome:
    with quietly():  # Whatever the operation warns of, it warns of again when it really runs.
        answer = _run_on_fakes(t, call, faithful=False)
        if isinstance(answer, Exception) and type(answer).__name__ not in DATA_DEPENDENT:
            answer = _run_on_fakes(t, call, faithful=True)
        if isinstance(answer, Outcome):
            return _made_sure(t, call, answer)
        refusal = _refusal(call, answer)
        if (outcome := _whatever_the_floats(t, call)) is not None:
            return attrs.evolve(outcome, sampled=refusal)
        if symbolic:
            raise NeedsConstants(refusal)
        if t.options.may_break and rules_for(call.function).has_varying_rank:
            raise refusal  # Made-up data would give a rank that the real data may not have.
        found = real_kernels.from_samples(t, call, answer)
    if isinstance(found, Exception):
        raise exceptions.throw(t, exceptions.from_real(t, found))
    if found is None:
        raise refusal
    return attrs.evolve(found, sampled=refusal)


def _made_sure(t: Tracer, call: Call, outcome: Outcome) -> Outcome:
    can_be_tried = outcome.repeatable and not outcome.foreign
    return real_kernels.corrected(t, call, outcome) if outcome.doubtful and can_be_tried else outcome


def interval_of(number: float) -> tuple[float, float]:
    """Two sample floats from the range that `number` is in: below 0, between 0 and 1, or above 1.

    Operators check arguments such as a probability against these bounds. 0 and 1 are ranges of their own.
    """
    if number == 0 or number == 1:
        return number, number
    return (-7.5, -0.125) if number < 0 else (0.125, 0.875) if number < 1 else (1.5, 7.5)


_TRIAL_FLOATS = -7.5, 0.0, 0.125, 0.875, 1.0, 7.5


def _whatever_the_floats(t: Tracer, call: Call) -> Outcome | None:
    """Infer an operation on symbolic floats by trying constants, since most operators take only those.

    If very different floats give one outcome, it serves for all values. Otherwise it may serve for the
    `interval_of` each actual value. None if neither works.
    """
    if not call.floats:
        return None

    def with_floats(values: Iterable[Any]) -> Call:
        given = dict(zip(call.floats, values))
        args, kwargs = map_nodes((call.args, call.kwargs), lambda node: given.get(node, node))
        return attrs.evolve(call, args=args, kwargs=kwargs)

    def successes(trials: list[Call]) -> list[tuple[Call, Outcome]]:
        answers = [(trial, _run_on_fakes(t, trial, faithful=True)) for trial in trials]
        return [(trial, answer) for trial, answer in answers if isinstance(answer, Outcome)]

    hints = [hint for hint in call.floats.values() if hint is not None]
    actual = [with_floats(hints)] if len(hints) == len(call.floats) else []
    found = successes([*actual, *[with_floats(itertools.repeat(value)) for value in _TRIAL_FLOATS]])
    if len(found) < 2 + len(actual):
        return None
    if all(outcome == found[0][1] for _, outcome in found):
        return _made_sure(t, *found[0])
    if not actual:
        return _perhaps_an_operand(t, [outcome for _, outcome in found])
    found = successes([*actual, *map(with_floats, zip(*map(interval_of, hints)))])
    if len(found) < 3 or any(outcome != found[0][1] for _, outcome in found):
        return None
    return attrs.evolve(_made_sure(t, *found[0]), by_interval=True)


def _perhaps_an_operand(t: Tracer, outcomes: list[Outcome]) -> Outcome | None:
    """Merge outcomes of one dtype and shape, of which some return an operand, as dropout does at rate 0."""
    same = [outcome for outcome in outcomes if getattr(outcome.result, "same_as", None) is not None]
    if not same or any(form_of(outcome.result) != form_of(same[0].result) for outcome in outcomes):
        return None
    result = attrs.evolve(same[0].result, meta=shapes.changed(t, same[0].result.meta, path_dependent=True))
    writes = tuple({index for outcome in outcomes for index in outcome.writes})
    return attrs.evolve(same[0], result=result, writes=writes, random=True)


def _refusal(call: Call, failure: Exception) -> Exception:
    if type(failure).__name__ in DATA_DEPENDENT:
        return DataDependent(
            f"What `{call.name}` gives depends on the data in a way that cannot be followed."
        )
    detail = (str(failure).strip().splitlines() or [""])[0][:200]
    return UnsupportedOperation(f"`{call.name}` fails on fake tensors: {type(failure).__name__}: {detail}")


def _run_on_fakes(t: Tracer, call: Call, faithful: bool) -> Outcome | Exception:
    """Run an operation on fake tensors. The operation's own error is returned; treetrace's is raised."""
    state = shapes.of(t)
    metas = list(call.tensors.values())
    if any(meta.layout in metadata.COMPRESSED for meta in metas):
        return NotImplementedError("they have few kernels for compressed layouts")
    path_dependent = any(meta.path_dependent for meta in metas) and not call.name.startswith("new_")
    with state.inferring():
        fakes = [make_fake(state.mode, meta, faithful) for meta in metas]
        storages = [_torch.storage_id(fake) for fake in fakes]
        unbacked = state.env.unbacked_symint_counter
        with (
            state.mode.observed() as seen,
            t.recording.modes.applied(),
            _keeping_symbols(state, call, faithful),
        ):
            try:
                result = call.run(fakes, state.stand_in)
            except Exception as error:
                return error
        if any(part.is_nested or part.is_quantized or part.is_mkldnn for part in _tensors_in(result)):
            return NotImplementedError("nested, quantized and MKLDNN tensors are not supported")

        def describe(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return Result.of(value, shapes.intern(t, *metadata.fields_of(value, path_dependent)), fakes)
            return (
                Several(type(value), tuple(map(describe, value)))
                if isinstance(value, tuple | list)
                else value
            )

        writes = tuple(index for index, storage in enumerate(storages) if storage in seen.written)
        updates = []
        for index, (fake, meta) in enumerate(zip(fakes, metas)):
            if index in writes or fake.requires_grad != meta.requires_grad or fake is result:
                fields = list(
                    metadata.fields_of(fake, meta.path_dependent or (path_dependent and index in writes))
                )
                fields[5] = not fake.requires_grad or (fake.is_leaf and meta.is_leaf)
                if (after := shapes.intern(t, *fields)) is not meta:
                    updates.append((index, after))
        repeatable = unbacked == state.env.unbacked_symint_counter and not isinstance(result, torch.SymFloat)
        refusal = None
        if seen.sparse_gradient and any(part.requires_grad for part in _tensors_in(result)):
            refusal = UnsupportedOperation(
                f"`{call.name}` has a sparse gradient, which a compiler cannot give.",
                "Use `treetrace.trace`.",
            )
        return Outcome(
            describe(result),
            tuple(updates),
            writes,
            seen.random,
            repeatable,
            seen.foreign,
            seen.doubtful,
            refusal,
            refusal is not None,
            seen.has_effect,
            seen.validates,
            seen.only_eager or not seen.reshaped.isdisjoint(storages),
        )


@contextlib.contextmanager
def _keeping_symbols(state: Any, call: Call, is_second_try: bool) -> Iterator[None]:
    """Keep C++ kernels that take only plain sizes from specialising every symbolic size.

    On the first try, specialising raises. The second try uses torch's Python kernels, which come second
    because they may copy where the real ones do not.
    """
    state.env.keeps_symbols = call.is_symbolic and not is_second_try
    try:
        with (
            _torch.enable_python_dispatcher()
            if call.is_symbolic and is_second_try
            else contextlib.nullcontext()
        ):
            yield
    finally:
        state.env.keeps_symbols = False


def _tensors_in(result: Any) -> list[torch.Tensor]:
    if isinstance(result, tuple | list):
        return [tensor for part in result for tensor in _tensors_in(part)]
    return [result] if isinstance(result, torch.Tensor) else []
