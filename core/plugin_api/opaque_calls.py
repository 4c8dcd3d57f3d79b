"""Adding nodes for ops that cannot run on fake tensors. The plugin describes their results."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...variables import (
    ListVariable,
    ObjectVariable,
    OpaqueVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from .. import plugin_checks
from ..control.subgraphs import (
    result_like,
)
from ..errors import (
    Unsupported,
    UnsupportedValue,
)
from ..ir.graph import Node
from ..ir.rules import OpRules
from ..protocol import calls
from ..protocol.folding import from_python
from ..protocol.iteration import unpack
from ..recording import eager_only, emit
from ..tensors import inputs, operations
from ..tensors.operands import call_node, lowered
from ..tensors.plugin_result_checks import hold_to_description
from ..tracer import Tracer
from .values import checked_variables, make_tuple


def opaque_like(cls: type) -> Variable:
    """Describe a result of an op that is neither a tensor nor a number. Only other ops can take it."""
    return OpaqueVariable(cls, None)  # type: ignore[arg-type]


def by_reference(t: Tracer, container: Variable) -> Variable:
    """A handle by which an op gets an outside container itself, and not a copy. Eager backend only."""
    if not isinstance(container, ObjectVariable) or container.source is None:
        raise UnsupportedValue(f"An op would get a copy of a {container.cls.__name__}.", "Use a tuple.")
    eager_only(t, UnsupportedValue(f"An op would get a copy of a {container.cls.__name__}.", "Use a tuple."))
    handle = ObjectVariable(container.cls)
    handle.source, handle.real = container.source, container.real
    return handle


def call_opaque(
    t: Tracer,
    op: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    returns: Variable | None = None,
    writes: Sequence[Variable] = (),
    views: Sequence[Variable] = (),
    random: bool = False,
    run: Callable[..., Any] | None = None,
    for_compiler: Callable[..., Sequence[Variable] | None] | None = None,
    rules: OpRules | None = None,
) -> Variable:
    """Add one node that calls `op(*args, **kwargs)`, for an `op` that cannot run on fake tensors.

    Arguments are Variables and constants, also in tuples, lists and dicts. Under the eager backend an
    outside object may be one too. The result is like `returns`: None, a tensor from `tensor_like`, a
    number, or a tuple or list of those. `writes` are the tensors whose data it may change. If its results
    are views, `views` has the base of each. The node keeps its place even if its result is unused.
    One that is `random` is never run twice for one call.
    If `run` is given, the eager backend calls it in place of `op`.
    `for_compiler` is as for `call_higher_order`, and gives a list even for one result.
    """
    if t.recording.function_modes:
        raise Unsupported(f"`{calls.name_of(op)}` is called under a TorchFunctionMode.")
    node = call_node(t, op, *args, kwargs=kwargs)
    node.run, node.standalone_form, node.random = run, plugin_checks.checked_replacement(for_compiler), random
    node.opaque, node.own_rules = True, rules
    written = [tensor for tensor in writes if isinstance(tensor, TensorVariable)]
    node.writes = tuple(lowered(t, tensor) for tensor in written)
    for tensor in written:
        operations.note_write(t, tensor)
    result = _result(
        t, node, from_python(t, None) if returns is None else checked_variables("`returns`", [returns])[0]
    )
    for view, base in zip(unpack(t, result) if result.cls in (tuple, list) else [result], views):
        if isinstance(view, TensorVariable) and isinstance(base, TensorVariable):
            inputs.note_view(view, base)
    hold_to_description(node, args, sys._getframe(1))
    return result


def _result(t: Tracer, node: Node, like: Variable) -> Variable:
    if not isinstance(like, TupleVariable | ListVariable):
        return result_like(t, node, like)
    parts = [(emit(t, operator.getitem, node, i, pure=True), item) for i, item in enumerate(unpack(t, like))]
    items = [_result(t, *part) for part in parts]
    values = [part.value for part, _ in parts]
    node.value = values if isinstance(like, ListVariable) else tuple(values)
    return ListVariable(list, items) if isinstance(like, ListVariable) else make_tuple(items)
