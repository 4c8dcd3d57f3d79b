"""Which inputs the results of a transform or a derivative do not depend on.

The flow of data says that each depends on all that its node takes. Only autograd's own history knows better.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from ..errors import Unsupported
from ..ir.graph import Graph, Node
from ..ir.modes import enter_dual_level
from ..tensors.rehearsal import history, rehearsing
from .gradients import is_mixing, name_of
from .legalise import learns

if TYPE_CHECKING:
    from ..tracer import Tracer


def _learns(node: Any) -> bool:
    return bool(getattr(getattr(node, "value", None), "requires_grad", False))


def note_misses(t: Tracer, root: Graph) -> None:
    """It matters only where a loss may use some results and not others."""
    if sum(map(_learns, root.outputs)) < 2:
        return
    parts = [node for node in root.nodes if node.target is operator.getitem and _learns(node)]
    results = [part for part in parts if type(part.args[0]) is Node and is_mixing(part.args[0])]
    if not results:
        return
    # A rehearsal takes one path, and shows each history only as it is at the end, without tangents.
    if any(
        learns(node) or node.target is enter_dual_level or name_of(node) == "detach_" for node in root.walk()
    ):
        raise _unknown("the graph has a branch, a loop, a dual level or `detach_`.")
    written = {target.storage or target for node in root.nodes for target in node.writes}
    sources = [node for node in root.inputs if _learns(node) and (node.storage or node) not in written]
    try:
        with rehearsing(t, [*results, *sources]) as fakes:
            ends = {node: fake.grad_fn or id(fake) for node, fake in zip(sources, fakes[len(results) :])}
            histories = [history(fake) for fake in fakes[: len(results)]]
    except Exception as error:
        raise _unknown(error) from None
    for result, behind in zip(results, histories):
        result.misses = frozenset(node for node, end in ends.items() if end not in behind)


def _unknown(cause: object) -> Unsupported:
    reason = f"Which inputs a transform gives gradients to cannot be followed: {cause}"
    return Unsupported(reason, 'Return one result that requires grad, or use backend="eager".')
