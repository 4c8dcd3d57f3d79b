"""How one function with breaks is run: which instructions are plain Python, and the captures between them."""

from __future__ import annotations

import bisect
import functools
import types
from typing import Any

from .. import costs
from ..bytecode.code_flow import flow_of
from ..bytecode.decoder import Instruction
from ..capture import Capture, Recapture
from ..control.stretches import EMPTY, RAISED, RETURNED, SUSPENDS, Exit, Stretch
from ..errors import TooManyCaptures, TraceError, Unsupported
from ..locations import Location
from ..options import Options
from ..sizes.policy import Declared
from .caches import BreakingCache
from .live_frames import Caller, FrameOwner, LiveFrame, binder_for
from .native_steps import STEPS
from .program_state import KeepsChanging, ProgramState

# No stretch is worth starting with one of these, or worth making only of those and the loads.
_MOVES = frozenset("STORE_FAST POP_TOP JUMP LOOP MAKE_CELL COPY_FREE_VARS RETURN_GENERATOR END_SEND".split())
_LOADS = frozenset(
    """LOAD_FAST LOAD_CONST LOAD_GLOBAL LOAD_DEREF LOAD_ATTR LOAD_METHOD PUSH_NULL COPY SWAP BUILD_TUPLE
    POP_EXCEPT PUSH_EXC_INFO""".split()
)
ENDS_A_RUN = SUSPENDS | {"RETURN_VALUE"}
PLAINLY = Exit()  # What a cache gives if its stretch is to be run as plain Python, with all that it calls.


class DrivenFunction(FrameOwner):
    """A function with graph breaks, whose frames treetrace runs itself: its marks and stretch caches."""

    def __init__(self, program: ProgramState, function: types.FunctionType) -> None:
        super().__init__(program, function)
        self.marks = program.marks_of(function.__code__)
        self.binder = binder_for(function.__code__)
        self.driving, self.has_told_of_loss = costs.Driving(), False
        self.caches: dict[Instruction, StretchCache] = {}
        self._namespace = types.FunctionType(self.binder, function.__globals__)
        # The answers of `cache_at`, until there is a new mark.
        self.starts: dict[Instruction, StretchCache | None] = {}
        self.marks_known = 0

    @functools.cached_property
    def can_be_stepped(self) -> bool:
        return all(inst.name in STEPS or inst.name in SUSPENDS for inst in flow_of(self.code).order)

    def frame_for(self, function: types.FunctionType, caller: Caller, args: Any, kwargs: Any) -> LiveFrame:
        bind = types.FunctionType(self.binder, globals(), None, function.__defaults__)
        bind.__kwdefaults__, bind.__qualname__ = function.__kwdefaults__, function.__qualname__
        values = [*bind(*args, **kwargs).values()]
        values += [EMPTY] * (len(self.code.names) - len(values))
        return LiveFrame(self, function, values, [], self.code.entry, caller)

    def note_loss(self, place: Location) -> None:
        name = self.code.real.co_name
        reason = f"The breaks in `{name}` cost more than its graphs gain, so it runs as plain Python."
        self.program.note_decision(reason, place)
        self.has_told_of_loss = True

    def cache_at(self, inst: Instruction) -> StretchCache | None:
        """The cache for the stretch that starts at `inst`, or None if `inst` is run as plain Python."""
        if self.marks_known != len(self.marks):
            self.starts, self.marks_known = {}, len(self.marks)
        starts = self.starts  # Another thread may replace it.
        if inst not in starts:
            is_traced = self._is_worth_tracing(inst)
            if is_traced and inst not in self.caches:
                self.caches[inst] = StretchCache(self, inst)
            starts[inst] = self.caches[inst] if is_traced else None
        return starts[inst]

    def _is_worth_tracing(self, start: Instruction) -> bool:
        inst = start
        while inst.offset not in self.marks and inst.name not in ENDS_A_RUN:
            if inst.name not in _MOVES and inst.name not in _LOADS:
                return start.name not in _MOVES
            if inst.name == "LOOP":
                return start.name not in _MOVES
            inst = inst.arg if inst.name == "JUMP" else inst.next
        return False

    def stretch_from(self, start: Instruction, most_steps: int | None = None) -> Stretch:
        return Stretch(self.code, self._namespace, start, frozenset(self.marks), most_steps)

    def mark_line(self, offset: int) -> None:
        """Mark the instructions of a source line, from `offset` on, to be run as plain Python."""
        line = Location(self.code.real, offset, None).line
        for start, end, found in self.code.real.co_lines():
            self.marks.update(range(max(start, offset), end, 2) if found == line else ())
        self.marks.add(offset)


class StretchCache(BreakingCache):
    """The captures of the stretch that starts at one instruction. They take the real frame as argument.

    Each refusal marks an instruction, at which the next attempt stops. So the attempts come to an end.
    """

    def __init__(self, driven: DrivenFunction, start: Instruction) -> None:
        self.driven, self.start = driven, start
        super().__init__(driven.program, None, driven.code.real.co_qualname.rpartition("<locals>.")[2])

    def _uncaptured(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        return None

    def _plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Exit]:
        return (PLAINLY,)

    def _place(self, args: tuple[Any, ...]) -> Location:
        return args[0].location()  # type: ignore[no-any-return]

    def _declared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Declared:
        return args[0].caller.declared  # type: ignore[no-any-return]

    def _failed(self, capture: Capture, error: Exception, values: list[Any], args: Any, kwargs: Any) -> Any:
        try:
            return super()._failed(capture, error, values, args, kwargs)
        except TraceError:
            raise
        except Exception as unhandled:
            return RAISED, unhandled

    def _search(self, args: Any, kwargs: Any, options: Options, why: Recapture | None) -> Capture | None:
        try:
            self._require_room(why)
        except TooManyCaptures as refusal:
            self._require_leave_to_break(refusal)
            self.is_closed = True
            self.program.note_break(refusal, args[0].location(), None)
            return None
        while self.driven.cache_at(self.start) is self:
            stretch = self.driven.stretch_from(self.start)
            try:
                return self._attempt(stretch, args, kwargs, options, why)
            except Unsupported as refusal:
                self._require_leave_to_break(refusal)
                self._mark(stretch, refusal, args, options)
        return None

    def _mark(self, stretch: Stretch, refusal: Unsupported, args: Any, options: Options) -> None:
        driven, frame, steps = self.driven, args[0], stretch.steps
        *_, outermost = refusal.location.outward() if refusal.location else [None]
        if isinstance(refusal, KeepsChanging) and outermost is not None:
            named = [step.inst for step in steps if step.inst.offset == outermost.offset]
            if not named or named[0].name == "LOAD_FAST" or named[0] is self.start:
                driven.mark_line(outermost.offset if named else self.start.offset)
        if stretch.ending is None:
            culprit = steps[-1].inst if steps else self.start
        else:
            culprit = self._culprit(stretch, refusal, outermost) or self._bisect(stretch, args, options)
        place = Location(driven.code.real, culprit.offset, None)
        if stretch.ending is not None and (outermost is None or outermost.offset != culprit.offset):
            refusal.location = place
        # A value that only cannot cross another break is not reported as a break of its own.
        is_consequence = stretch.ending not in (None, RETURNED, RAISED) and not refusal._is_targets
        self.program.note_refusal(refusal, frame.caller.location, not self.has_branched, is_consequence)
        driven.marks.add(culprit.offset)

    def _culprit(
        self, stretch: Stretch, refusal: Unsupported, outermost: Location | None
    ) -> Instruction | None:
        """The instruction to mark when a stretch is refused after it was traced to its end, or None.

        That is the one that made a value which cannot leave the trace, or whose node a later pass refused.
        """
        steps = stretch.steps
        if steps and refusal._born > steps[0].began:
            return steps[bisect.bisect(steps, refusal._born, key=lambda step: step.began) - 1].inst
        if outermost is None or outermost.code is not self.driven.code.real:
            return None
        found = next((step.inst for step in steps if step.inst.offset == outermost.offset), None)
        return None if found is steps[-1].inst and found.name == "RETURN_VALUE" else found

    def _bisect(self, stretch: Stretch, args: Any, options: Options) -> Instruction:
        """Find the instruction to mark by bisection: the stretch can end before it, but not after it."""
        good, bad = 0, len(stretch.steps)
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                self._attempt(self.driven.stretch_from(self.start, middle), args, {}, options, None)
                good = middle
            except Unsupported:
                bad = middle
        return stretch.steps[good].inst if stretch.steps else self.start
