"""Finding the graph breaks after the first one, for `explain`, by tracing on without running anything.

A refused instruction in the user's code is skipped, and its result is unknown. So is all that is computed
from it, and a jump on it falls through. A break that only the real value would lead to is missed.
"""

from __future__ import annotations

import contextlib
import dis
from typing import Any

import attrs

from ...variables import ChoiceVariable
from ...variables.values import TRUE
from ..bytecode.decoder import Instruction
from ..bytecode.frames import Frame
from ..control import cases
from ..errors import LimitExceeded, TraceError, Unsupported, name_the_users_call
from ..locations import is_library
from ..options import Options
from ..tracer import Tracer
from ..tracing import trace_call
from .break_records import Break

_MOST_SKIPPED = 2000
_TAKES_A_COUNT = {"CALL": 2, "CALL_KW": 3}
_GIVES_NOTHING = "STORE_", "DELETE_", "POP_", "LIST_", "SET_", "MAP_ADD", "DICT_"


class _Unknown(Unsupported):
    pass


@attrs.define
class _Survey:
    found: dict[tuple[str, int], Break] = attrs.Factory(dict)
    rounds: set[tuple[Frame, Instruction]] = attrs.Factory(set)
    skipped: int = 0

    def note(self, refusal: TraceError) -> None:
        if refusal.location is not None and not isinstance(refusal, _Unknown):
            name_the_users_call(refusal)
            user = refusal.location.in_user_code()
            self.found.setdefault((user.file, user.line), Break(user, refusal.reason))

    def step(self, t: Tracer, f: Frame, inst: Instruction) -> Instruction:
        stack = list(f.stack)
        try:
            return cases.step(t, f, inst)
        except Unsupported as refusal:
            is_users = f is t.thread.outermost or not is_library(f.code.real.co_filename)
            if not is_users or isinstance(refusal, LimitExceeded) or t.recording.in_subgraph:
                raise
            refusal.location = refusal.location or f.location()
            self.note(refusal)
        self.skipped += 1
        if self.skipped > _MOST_SKIPPED:
            raise LimitExceeded("The survey has gone on for long enough.")
        f.inst, f.stack[:] = inst, stack
        return self._skip(f, inst)

    def _skip(self, f: Frame, inst: Instruction) -> Instruction:
        unknown, stack, name = ChoiceVariable(_Unknown("It depends on a break.")), f.stack, inst.name
        if type(inst.arg) is Instruction:  # Each such jump is passed once, and then taken.
            is_first, goes_back = (f, inst) not in self.rounds, inst.arg.name == "LOOP"
            self.rounds.add((f, inst))
            jumps = not is_first and not goes_back
            stack[-1:] = (
                [stack[-1], unknown]
                if name == "FOR_ITER" and not jumps
                else [TRUE] * (jumps and "OR_POP" in name)
            )
            return inst.arg if jumps else inst.next
        if name in _TAKES_A_COUNT:
            growth = 1 - inst.arg - _TAKES_A_COUNT[name]
        else:
            real = next(found for found in dis.get_instructions(f.code.real) if found.offset >= inst.offset)
            growth = dis.stack_effect(real.opcode, real.arg)
        stack[len(stack) + min(growth, 0) :] = [None] * growth
        if name in ("LOAD_METHOD", "LOAD_SPECIAL"):
            stack[-2] = unknown
        elif not name.startswith(_GIVES_NOTHING):
            count = max(growth, 0) + (not name.startswith("LOAD_") or name == "LOAD_ATTR")
            stack[-count:] = [unknown] * count
        return inst.next  # type: ignore[no-any-return]


def find_breaks(fn: Any, args: Any, kwargs: Any, options: Options, first: TraceError) -> list[Break]:
    survey = _Survey()
    survey.note(first)
    with contextlib.suppress(TraceError):
        trace_call(
            fn, args, kwargs, attrs.evolve(options, by_cases=True, stepper=survey.step), lambda _: None
        )
    return list(survey.found.values())
