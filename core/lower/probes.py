"""Operations that are run only to see whether they fail. A compiler would drop them, and skip the handler."""

from __future__ import annotations

import dis
import functools
from types import CodeType

from ..bytecode.decoder import decoded
from ..errors import Unsupported, located
from ..ir.graph import Graph, Node
from ..ir.metadata import TensorMeta
from ..locations import Location, is_library
from .gradients import name_of

_FAILING = "linalg", "cholesky", "svd", "inverse", "cross_entropy", "hist"


def require_no_probes(graph: Graph) -> None:
    needed = {output for output in graph.outputs if type(output) is Node}
    for node in reversed(graph.nodes):
        for body in node.bodies:
            require_no_probes(body)
        if node in needed or node.writes or node.has_effect or node.value is None:
            needed.update(node.inputs)
        elif not node.pure and _may_fail(node) and _is_caught(node):
            reason = (
                "An operation in a `try` has an unused result, so a compiler would drop it and its error."
            )
            raise located(Unsupported(reason, 'Use its result, or backend="eager".'), node.location)


def _may_fail(node: Node) -> bool:
    """On data, that is: with indices, probabilities or a matrix to factorise. Sizes fail in the trace."""
    kinds = [part.value.dtype for part in node.inputs if type(part.value) is TensorMeta]
    has_indices = not all(dtype.is_floating_point for dtype in kinds)
    return has_indices or node.random or any(word in name_of(node) for word in _FAILING)


def _is_caught(node: Node) -> bool:
    """A library's `try` counts only around its own operations, since some wrap whole models in one."""
    places = list(node.location.outward()) if node.location else []
    callers = [place for place in places[1:] if not is_library(place.code.co_filename)]
    return any(map(_has_except, [*places[:1], *callers]))


def _has_except(place: Location) -> bool:
    """As opposed to a `with` or a `finally`."""
    code, offset = decoded(place.code), place.offset
    while (handler := code.handler_at(offset)) is not None:
        if handler.target in _excepts(place.code):
            return True
        offset = handler.target
    return False


@functools.lru_cache(maxsize=256)
def _excepts(code: CodeType) -> frozenset[int]:
    """Where the handlers begin that drop the exception at once, or test its class."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "NOP"]
    found, start = set(), -1
    for step, following in zip(steps, steps[1:]):
        start = step.offset if step.opname == "PUSH_EXC_INFO" else start
        is_bare = step.offset == start and following.opname == "POP_TOP"
        if is_bare or step.opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
            found.add(start)
    return frozenset(found)
