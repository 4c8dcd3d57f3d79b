"""Breaking the graph at an operation that may raise inside a `try`, once the graph has had side effects."""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
from types import CodeType

from .. import failures
from ..bytecode.decoder import decoded
from ..capture import Capture
from ..control.stretches import Interruption
from ..errors import located
from ..ir import assertions
from ..ir.graph import Node
from ..locations import Location, is_library
from ..tiers.compilable import computes

_KERNEL_ERRORS = RuntimeError, IndexError, ValueError, MemoryError
_REASON = "An operation here may fail into a handler, after the graph has written to an input or drawn."
_IN_A_PATTERN = "LOAD_", "BUILD_TUPLE"


class MayBeCaught(Interruption):
    """The break at an operation whose error the program may catch. Unlike its base class, it is reported."""


def require_failures_can_be_followed(capture: Capture) -> None:
    """Refuse an operation in a `try` that may raise after the graph has mutated an input or used the RNG.

    Such a call cannot be rerun as plain Python, and a second trace often cannot follow the handler. After
    the break, the call in the `try` is made from the real frame.
    """
    has_acted = False
    for node in capture._ir.graph.walk():
        if has_acted and node.location and computes(node) | node.validates:
            places = list(node.location.outward())
            own = [places[0], *[place for place in places[1:] if not is_library(place.file)]]
            if tried := next((place for place in own if _may_catch(place, node)), node.cleanup_at):
                raise located(MayBeCaught(_REASON), tried)
        has_acted = has_acted or failures.acts(node, capture._ir)


def _may_catch(place: Location, node: Node) -> bool:
    """Whether a handler around `place` may get an error from `node`.

    An `except` counts if its classes may match, and a `finally` only if the node validates its data.
    """
    code, offset = decoded(place.code), place.offset
    is_check = node.run is assertions.check  # It raises what the program says.
    while (handler := code.handler_at(offset)) is not None:
        names = _caught_by(place.code).get(offset := handler.target)
        if names == [] and node.validates and not handler.pushes_offset:
            return True
        for name in names or ():
            cls = getattr(builtins, name, None)
            if (
                is_check
                or not isinstance(cls, type)
                or any(issubclass(error, cls) for error in _KERNEL_ERRORS)
            ):
                return True
    return False


@functools.lru_cache(maxsize=256)
def _caught_by(code: CodeType) -> dict[int, list[str]]:
    """The names in the `except` clauses of each handler, by its offset. A `with` or a `finally` has none."""
    found: dict[int, list[str]] = {}
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "NOT_TAKEN")]
    for index, step in enumerate(steps):
        if step.opname != "PUSH_EXC_INFO":
            continue
        names = found[step.offset] = []
        clause = index + 1
        while steps[clause].opname != "POP_TOP":
            pattern = list(
                itertools.takewhile(lambda step: step.opname.startswith(_IN_A_PATTERN), steps[clause:])
            )
            test, jump = [*steps[clause + len(pattern) : clause + len(pattern) + 2], step, step][:2]
            if test.opname not in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
                break
            names += [str(part.argval) for part in pattern if part.opname.startswith("LOAD_")]
            clause = next((at for at, other in enumerate(steps) if other.offset == jump.argval), index)
        else:
            names.append("BaseException")
    return found
