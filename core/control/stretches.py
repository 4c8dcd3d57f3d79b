"""Tracing a stretch: the code of one frame from a graph break to the next.

The one argument of such a trace is the real frame, whose locals are read only when an instruction needs
them. The result is an `Exit` and the values that the frame has there.
"""

from __future__ import annotations

import re
import types
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import attrs
import torch

from ...variables import (
    ChoiceVariable,
    ConstantVariable,
    ObjectVariable,
    Source,
    TupleVariable,
    UserFunctionVariable,
    Variable,
    sources,
)
from ...variables.choices import Cases
from ...variables.values import tick
from ..bytecode.code_flow import flow_of
from ..bytecode.decoder import Code, Instruction
from ..bytecode.frames import Frame
from ..bytecode.interpreter import LEAVE, execute
from ..errors import TraceError, Unsupported
from ..heap import reads, snapshots
from ..ir.guards import IS, TYPE
from ..locations import operand_names
from ..protocol import exceptions, finalizers
from .path_states import is_live

if TYPE_CHECKING:
    from ..tracer import Tracer


class _Empty:
    def __repr__(self) -> str:
        return "<unbound>"


EMPTY = _Empty()  # In a real frame: an unbound name, or the empty half of a call's pair.
SUSPENDS = frozenset({"YIELD_VALUE", "SEND"})
_USES_A_LOCAL = frozenset(
    """LOAD_FAST DELETE_FAST LOAD_FAST_AND_CLEAR MAKE_CELL LOAD_DEREF STORE_DEREF DELETE_DEREF""".split()
)
_DEQUE_ITERATORS = type(iter(deque[None]())), type(reversed(deque[None]()))
_SEE_ALL_LOCALS = frozenset({"locals", "vars", "dir", "eval", "exec"})


@attrs.frozen(eq=False)
class Exit:
    """The first item of a stretch's result: the instruction where it ended, and the locals it changed.

    The other items are the exception being handled, the values of the `changed` locals, and the stack.
    """

    at: Instruction | None = None
    changed: tuple[int, ...] = ()


_NEVER_READ = object()
RETURNED, RAISED = Exit(), Exit()  # After these comes only the value or the exception.


class Interruption(Unsupported):
    """A graph break that only follows from another break, and so is not reported."""


@attrs.frozen
class Step:
    inst: Instruction
    began: int


class _Everywhere:
    def __contains__(self, inst: object) -> bool:
        return True


@attrs.define(eq=False)
class Stretch:
    """The part of a function to trace: from `start` until an offset in `ends`, or for `most_steps` steps."""

    code: Code
    function: types.FunctionType  # Only its globals matter.
    start: Instruction
    ends: frozenset[int]
    most_steps: int | None = None
    steps: list[Step] = attrs.Factory(list)  # Of the latest trace. A whole branch on data is one.
    ending: Exit | None = None  # Set once the latest trace has come to its end.

    def interpret(self, t: Tracer, real: Any) -> Variable:
        self.steps, self.ending = [], None
        locals_ = _Locals(t, self, real)
        frame = t.thread.frame = t.thread.outermost = locals_.frame
        t.thread.depth, t.thread.reveal = 1, locals_.reveal_all
        try:
            locals_.read_the_rest()
            self.ending, values = self._run(t, frame, locals_)
            locals_.guard_dropped()
        except exceptions.Raised as raised:
            self.ending, values = RAISED, [raised.exception]
        except TraceError as refusal:
            refusal.location = refusal.location or frame.location()
            raise
        finally:
            t.thread.frame, t.thread.depth = None, 0
        return TupleVariable(tuple, (ConstantVariable(self.ending), *map(_as_value, values)))

    def _run(self, t: Tracer, frame: Frame, locals_: _Locals) -> tuple[Exit, list[Any]]:
        inst = self.start
        while inst is not LEAVE:
            frame.inst = inst = self.code.decode(inst)
            if inst.offset in self.ends or inst.name in SUSPENDS or len(self.steps) == self.most_steps:
                changed = locals_.changed(inst)
                return Exit(inst, tuple(changed)), [t.thread.handled[-1], *changed.values(), *frame.stack]
            self.steps.append(Step(inst, tick()))
            if inst.name in _USES_A_LOCAL:
                locals_.reveal(inst.arg)
            elif inst.name in ("GET_ITER", "FOR_ITER") and frame.stack[-1] in locals_.iterators:
                raise Interruption("A loop with a break takes its items as plain Python.")
            inst = execute(t, frame, inst, cast(Any, _Everywhere()))
            if inst is not LEAVE and locals_.has_dropped_a_finalizer():
                frame.inst = self.steps[-1].inst
                raise Interruption(finalizers.refusal().reason)
            if locals_.walks_a_deque and any(type(obj.real) is deque for obj in t.heap.mutated.values()):
                raise Interruption("A loop over a deque would notice any replay of a change to it.")
        return RETURNED, [frame.stack.pop()]


def _as_value(value: Variable | None) -> Variable:
    if type(value) is ChoiceVariable and None in value.possible:
        cases = cast(Cases[Variable | None], value.undecided)
        return ChoiceVariable(
            attrs.evolve(cases, if_true=_as_value(cases.if_true), if_false=_as_value(cases.if_false))
        )
    return ConstantVariable(EMPTY) if value is None else value


class _Locals:
    """Builds a stretch's traced frame from the real frame, reading and guarding each local on first use."""

    def __init__(self, t: Tracer, stretch: Stretch, real: Any) -> None:
        self.t, self.real, self.code = t, real, stretch.code
        self.source = Source(sources.ITEM, Source(sources.ARGUMENTS), 0, "frame")
        self.parts = {name: Source(sources.ATTRIBUTE, self.source, name) for name in ("locals", "stack")}
        self.unread = ChoiceVariable(Unsupported("A local from before a break is used in an unusual way."))
        self.first: dict[int, Variable | None] = {}
        self.iterators: set[Variable] = set()
        self.finalizing: list[Variable | None] = []  # Of the values on the stack.
        self.finalizing_locals = [
            index
            for index, value in enumerate(real.locals)
            if type(value) is not types.CellType and finalizers.may_finalize(value)
        ]
        self.walks_a_deque = any(type(value) in _DEQUE_ITERATORS for value in real.stack)
        namespaces = reads.read_globals(t, stretch.function)
        function = UserFunctionVariable(types.FunctionType, self.code, *namespaces, (), None)
        self.frame = Frame(function, self.code, [self.unread] * len(real.locals), [], stretch.start)

    def read_the_rest(self) -> None:
        t, frame, free = self.t, self.frame, self.code.real.co_freevars
        names = operand_names(self.code.real, frame.inst.offset, len(self.real.stack))
        for index, value in enumerate(self.real.stack):
            source = Source(sources.ITEM, self.parts["stack"], index, names[index])
            if (
                any("__next__" in vars(cls) for cls in type(value).__mro__)
                and id(value) not in t.heap.outside
            ):
                # Its place is not guarded, so that all rounds of a loop share their captures.
                t.guards.add(source, TYPE, type(value))
                self.iterators.add(reads.adopt(t, ObjectVariable(type(value)), value, source))
            frame.stack.append(self._read(value, source))
            # Other calls may have other iterators beneath one such as `enumerate`.
            is_open = frame.stack[-1] in self.iterators and not type(value).__name__.endswith("iterator")
            if is_open or finalizers.may_finalize(value):
                self.finalizing.append(frame.stack[-1])
        handled = Source(sources.ATTRIBUTE, self.source, "handled", "<the exception>")
        t.thread.handled[-1] = reads.read(t, self.real.handled, handled)
        if "__class__" in free:  # For `super()`.
            for index in 0, *range(len(frame.locals) - len(free), len(frame.locals)):
                self.reveal(index)
            frame.function.closure = frame.locals[-len(free) :]

    def _read(self, value: Any, source: Source) -> Variable | None:
        if value is EMPTY:
            return self.t.guards.add(source, IS, EMPTY)  # type: ignore[func-returns-value]
        return reads.read(self.t, value, source)

    def reveal(self, index: int) -> None:
        if self.frame.locals[index] is self.unread:
            if index not in self.first:
                name, value = self.code.names[index], self.real.locals[index]
                self.first[index] = self._read(value, Source(sources.ITEM, self.parts["locals"], index, name))
            self.frame.locals[index] = self.first[index]

    def reveal_all(self, frame: Frame) -> None:
        """Read all live locals and cells now, for code that uses the frame directly, such as a branch."""
        for index in range(len(frame.locals)) if frame is self.frame else ():
            if self._is_needed(frame.inst, index) or type(self.real.locals[index]) is types.CellType:
                self.reveal(index)

    def _is_needed(self, at: Instruction, index: int) -> bool:
        return is_live(self.frame, at, index) or any(
            inst.name == "LOAD_GLOBAL" and inst.arg in _SEE_ALL_LOCALS
            for inst in (flow_of(self.code).order if _SEE_ALL_LOCALS & {*self.code.real.co_names} else ())
        )

    def changed(self, at: Instruction) -> dict[int, Variable | None]:
        """The locals to write back to the real frame when the stretch ends at `at`, by index.

        One that is never read again is unbound (None), unless it may keep alive an object that matters.
        """
        changed = {
            index: value
            for index, value in enumerate(self.frame.locals)
            if value is not self.unread and value is not self.first.get(index, self.unread)
        }
        dead = [index for index in changed if not self._is_needed(at, index)]
        alive = [value for index, value in changed.items() if index not in dead], self.frame.stack
        leaving = set(_made_parts(alive))
        words = _words_in_strings(self.code.real)
        for index in dead:
            value = changed[index]
            if not (
                value is None
                or type(value) is ConstantVariable
                or self.code.names[index] in words
                or value.source
                or value in leaving
                or any(map(_may_finalise, _made_parts(value)))
            ):
                changed[index] = None
        return changed

    def has_dropped_a_finalizer(self) -> bool:
        """Whether the frame has released an object from before the break that may have a finalizer."""
        frame = self.frame
        held = [*frame.locals, *frame.stack] if self.finalizing or self.finalizing_locals else []
        return any(value not in held for value in self.finalizing) or any(
            frame.locals[index] is not self.unread and self.first.get(index, _NEVER_READ) not in held
            for index in self.finalizing_locals
        )

    def guard_dropped(self) -> None:
        """Guard that each local which was overwritten without being read holds nothing with a finalizer."""
        for index, value in enumerate(self.frame.locals):
            if value is not self.unread and index not in self.first and index not in self.finalizing_locals:
                local = Source(sources.ITEM, self.parts["locals"], index, self.code.names[index])
                self.t.guards.add(sources.called(finalizers.may_finalize, local), IS, False)


def _words_in_strings(code: types.CodeType) -> set[str]:
    """The words in the string constants of `code`. One may name a local, as in `query("x > @limit")`."""
    return {word for text in code.co_consts if type(text) is str for word in re.findall(r"\w+", text)}


def _made_parts(root: Any) -> Iterator[Variable]:
    return snapshots.reachable([root], lambda part: part.source is None)


def _may_finalise(part: Any) -> bool:
    return (
        type(part) is ObjectVariable and part.source is not None and not issubclass(part.cls, torch.nn.Module)
    )
