"""Tracing the body of a higher-order op, on top of `control/subgraphs.py`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ...pytree import tree_flatten
from ...variables import (
    ObjectVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ..control.joinable import require_joinable
from ..control.subgraphs import (
    Subgraph,
    is_made_in,
    note_copy,
    output_path,
    set_outputs,
    speculate_subgraph,
    tensor_like,
)
from ..errors import (
    BranchMismatch,
    UnsupportedValue,
)
from ..protocol.folding import from_python
from ..protocol.iteration import unpack
from ..tracer import Tracer
from .tensors import is_tensor, tensor_info
from .values import as_callable, call, is_symbolic, make_tuple


def speculate_closure(
    t: Tracer, fn: Variable, tensors: Sequence[Variable] = (), *, name: str = "body"
) -> Subgraph:
    """Like `speculate_subgraph`, but an outer list or dict in the result is a leaf, and keeps its identity.

    `fn` takes only `tensors`. Let it close over other values, which are then neither copied nor mutable.
    """
    found: list[Variable] = []
    seen: set[Variable] = set()

    def is_leaf(t: Tracer, node: Variable) -> Variable:
        if not isinstance(node, ObjectVariable) or isinstance(node, TupleVariable | TensorVariable):
            return from_python(t, False)
        floor = t.journal.seal.floor if t.journal.seal else 0
        if node.born >= floor and node in seen:
            raise UnsupportedValue(f"The result of `{name}` holds one {node.cls.__name__} twice.")
        seen.add(node)
        return from_python(t, node.born < floor)

    def body(t: Tracer, /, *operands: Variable) -> Variable:
        found[:] = unpack(t, call(t, tree_flatten, call(t, fn, *operands), as_callable(t, is_leaf)))
        return make_tuple(())

    subgraph = speculate_subgraph(t, as_callable(t, body), tensors, name=name)
    subgraph.outputs, subgraph._structure = unpack(t, found[0]), found[1]
    set_outputs(t, subgraph, [leaf for leaf in subgraph.outputs if is_tensor(leaf) or is_symbolic(leaf)])
    return subgraph


def is_outer(subgraph: Subgraph, value: Variable) -> bool:
    """Whether `value` is an object that existed before `subgraph` was traced."""
    return isinstance(value, ObjectVariable) and value.born < subgraph._first_born


def is_fresh(subgraph: Subgraph, tensor: Variable) -> bool:
    """Whether a tensor that `subgraph` gives shares no memory with its operands or with outer tensors."""
    return isinstance(tensor, TensorVariable) and is_made_in(subgraph, tensor)


def settle_carries(
    t: Tracer, trace_round: Callable[[list[Variable]], Subgraph], start: Sequence[Variable], what: str
) -> tuple[Subgraph, list[Variable]]:
    """Trace a loop's body repeatedly, from the carries `start`, until their metadata reaches a fixed point.

    The carries are the body's first outputs. Gives the body's subgraph, and Variables that describe the
    carries after any number of rounds. `what` names two rounds in error messages.
    """
    like = list(start)
    while True:
        body, settled = trace_round(like), True
        for index, (before, after) in enumerate(zip(like, body.outputs)):
            path = functools.partial(output_path, t, body, index)
            require_joinable(t, before, after, what, path)
            if not is_tensor(before):
                continue
            old, new = tensor_info(t, before), tensor_info(t, after)
            if not all(old.same_size(new, axis, guard=True) for axis in range(len(old.shape))):
                hint = "Keep its shape fixed, by padding."
                raise BranchMismatch(f"{what} give `{path()}` the shapes {old} and {new}.", hint)
            if not (old.path_dependent or old.same_layout(new)) or (
                new.requires_grad and not old.requires_grad
            ):
                needs_grad = old.requires_grad or new.requires_grad
                like[index], settled = (
                    tensor_like(t, before, requires_grad=needs_grad, path_dependent=True),
                    False,
                )
        if settled:
            return body, [
                _after_rounds(t, value, first, last) if is_tensor(value) else value
                for value, first, last in zip(like, start, body.outputs)
            ]


def _after_rounds(t: Tracer, like: Any, first: Variable, last: Any) -> Variable:
    result: Any = tensor_like(t, like, may_be=(first,))
    note_copy(t, result.storage, last)
    return result  # type: ignore[no-any-return]
