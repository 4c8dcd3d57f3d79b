"""Operations that are run only to see whether they fail. A compiler would drop them, and skip the handler."""

from __future__ import annotations

import dis
import functools
import itertools
import operator
from collections.abc import Sequence
from types import CodeType

import torch

from .. import _torch
from ..bytecode.decoder import decoded
from ..errors import Unsupported, located
from ..ir.graph import Graph, Node, call_like
from ..ir.metadata import TensorMeta
from ..locations import Location, is_library
from .gradients import name_of

_FAILING = "linalg", "cholesky", "svd", "inverse", "cross_entropy", "hist", "quantile"


def keep_probes(graph: Graph, is_root: bool = True) -> None:
    needed = {output for output in graph.outputs if type(output) is Node}
    read = {node.storage or node for node in (*needed, *graph.inputs, *graph.captured.values())}
    for place, node in reversed(list(enumerate(graph.nodes))):
        for body in node.bodies:
            keep_probes(body, is_root=False)
        is_write_read = any((target.storage or target) in read for target in node.writes)
        if not (node in needed or is_write_read or node.has_effect or _gives_nothing(node)):
            if node.pure or not _may_fail(node):
                continue
            if not (_is_caught(node) or (is_root and _may_be_suppressed(node))):
                continue
            if not is_root:
                reason = "An operation in a `try` has an unused result, which a compiler would drop."
                raise located(Unsupported(reason, 'Use its result, or backend="eager".'), node.location)
            graph.nodes[place + 1 : place + 1] = _uses(node)
        needed.update(node.inputs)
        read.update(part.storage or part for part in node.inputs)


def _uses(node: Node) -> list[Node]:
    """The calls that read what it gives or writes. Later passes expect several results to be taken apart."""
    graph, parts, results = node.graph, list[Node](), list(node.writes or [node])
    if isinstance(node.value, Sequence) and not node.writes:
        results = parts = [
            call_like(node, graph, operator.getitem, node, place, value=value)
            for place, value in enumerate(node.value)
        ]
    use = Node(graph, _read, tuple(results), None, results, None, node.location, node.serial, node.modes)
    return [*parts, use]


def _gives_nothing(node: Node) -> bool:
    return node.value is None and not node.writes


def _read(*results: object) -> None:
    """Asserts what is always so, but only all the data shows."""
    for result in results:
        if isinstance(result, torch.Tensor) and result.layout is torch.strided:
            if result.element_size() == 1 and result.dtype not in (torch.bool, torch.uint8, torch.int8):
                continue  # It has no kernel to compare with.
            _torch.assert_async.msg(((result == result) | (result != result)).all(), "")


def _may_fail(node: Node) -> bool:
    """On data, that is: with indices, probabilities or a matrix to factorise. Sizes fail in the trace."""
    if not node.writes and any(part.storage is node.storage is not None for part in node.inputs):
        return False
    kinds = [part.value.dtype for part in node.inputs if type(part.value) is TensorMeta]
    name, origin = name_of(node), _torch.qualified_name(node.target) or "aten::"
    return (
        node.random
        or not all(dtype.is_floating_point or dtype is torch.bool for dtype in kinds)
        or (name in ("getitem", "setitem") and bool(kinds))
        or any(word in name for word in _FAILING)
        or not origin.startswith("aten::")
    )


def _is_caught(node: Node) -> bool:
    """A library's `try` counts only around its own operations, since some wrap whole models in one."""
    places = list(node.location.outward()) if node.location else []
    callers = [place for place in places[1:] if not is_library(place.code.co_filename)]
    return any(map(_has_except, [*places[:1], *callers]))


def _may_be_suppressed(node: Node) -> bool:
    """Whether the program's own `with` is around it, with no library between."""
    places = node.location.outward() if node.location else ()
    own = itertools.takewhile(lambda place: not is_library(place.code.co_filename), places)
    return any(decoded(place.code).handler_at(place.offset) is not None for place in own)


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
