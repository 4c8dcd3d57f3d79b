"""All that a plugin needs. These names are stable; the rest of `treetrace.core` is not.

A model is called as `model(tracer, *args, **kwargs)`. Its arguments and its result are Variables, and
`tracer` is only for passing on to the functions here.
"""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch

from ..pytree import NodeDef, tree_flatten
from ..variables import (
    BoxedVariable,
    ListVariable,
    ObjectVariable,
    OpaqueVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    UserFunctionVariable,
    Variable,
)
from ..variables.snapshots import Snapshot
from ..variables.values import TRUE
from . import plugin_checks
from .control.branch_sides import ControlFlow
from .control.described_results import hold_to_description
from .control.joinable import require_joinable, same_value
from .control.subgraphs import (
    Subgraph,
    call_higher_order,
    extending,
    flatten,
    gradient_sources,
    inline,
    is_made_in,
    note_copy,
    output_path,
    require_same_structure,
    result_like,
    set_outputs,
    share_captured,
    speculate_subgraph,
    tensor_like,
    unflatten,
)
from .errors import (
    BranchMismatch,
    DataDependent,
    GraphFailed,
    SideEffect,
    Unsupported,
    UnsupportedCall,
    UnsupportedOperation,
    UnsupportedValue,
    refuse,
)
from .heap import reads
from .heap.journal import will_mutate
from .heap.reads import query
from .heap.writes import Knowledge, Note
from .hookspecs import hookimpl
from .ir import metadata
from .ir.assertions import holds, lacking_backward
from .ir.graph import Node
from .ir.metadata import TensorMeta
from .ir.rules import OpRules
from .lower.rebuild import Builder
from .protocol import attributes, calls, numbers, operators
from .protocol.calls import call_method
from .protocol.deferred_calls import defer
from .protocol.exceptions import error
from .protocol.folding import from_python, pure, to_python
from .protocol.iteration import unpack
from .protocol.operators import truth
from .recording import eager_only, emit
from .tables import Field, Model, ModelTable, Polyfill, TensorKind, VariableKind
from .tensors import inputs, operations
from .tensors.operands import call_node, lowered
from .tiers.weights import NeedsWeights
from .tracer import Tracer

__all__ = [
    "BranchMismatch",
    "Builder",
    "ControlFlow",
    "DataDependent",
    "Field",
    "GraphFailed",
    "Knowledge",
    "Model",
    "ModelTable",
    "NeedsWeights",
    "NodeDef",
    "Note",
    "ObjectVariable",
    "OpRules",
    "Polyfill",
    "SideEffect",
    "Snapshot",
    "Subgraph",
    "TensorInfo",
    "TensorKind",
    "Tracer",
    "Unsupported",
    "UnsupportedCall",
    "UnsupportedOperation",
    "UnsupportedValue",
    "Variable",
    "VariableKind",
    "as_callable",
    "box",
    "by_reference",
    "call",
    "call_higher_order",
    "call_method",
    "call_opaque",
    "defer",
    "depends_on_data",
    "eager_only",
    "error",
    "extending",
    "flatten",
    "from_python",
    "get_attribute",
    "grad_enabled",
    "gradient_sources",
    "guard",
    "has_changes",
    "hookimpl",
    "holds",
    "in_subgraph",
    "inline",
    "is_eager",
    "is_fresh",
    "is_outer",
    "is_standalone",
    "is_symbolic",
    "is_tensor",
    "known_truth",
    "make_dict",
    "make_list",
    "make_tuple",
    "may_break",
    "opaque_like",
    "output_path",
    "pinned",
    "pure",
    "query",
    "refuse",
    "require_joinable",
    "require_same_structure",
    "requires_grad",
    "same_value",
    "set_attribute",
    "set_outputs",
    "settle_carries",
    "share_captured",
    "speculate_closure",
    "speculate_subgraph",
    "tensor_info",
    "tensor_like",
    "tensor_operation",
    "to_python",
    "truth",
    "unbox",
    "unflatten",
    "unpack",
    "will_mutate",
    "without_backward",
    "bar_backward",
    "written_in_place",
]


@attrs.frozen
class TensorInfo:
    """A tensor's metadata. The sizes are Variables, since they may be symbolic."""

    shape: tuple[Variable, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    _meta: TensorMeta

    @property
    def path_dependent(self) -> bool:
        """Whether its strides and `requires_grad` depend on the data."""
        return self._meta.path_dependent

    @property
    def is_contiguous(self) -> bool:
        return not self.path_dependent and str(self._meta.strides) == str(
            metadata.contiguous_strides(self._meta.shape)
        )

    def same_size(self, other: TensorInfo, axis: int, guard: bool = False) -> bool:
        """Whether the two are known to agree on an axis. With `guard`, agreeing in this call is enough."""
        mine, theirs = self._meta.shape[axis], other._meta.shape[axis]
        backed = all(type(size) is int or size.node.has_hint() for size in (mine, theirs))
        return str(mine) == str(theirs) or (guard and backed and bool(mine == theirs))

    def same_layout(self, other: TensorInfo) -> bool:
        """Whether the two are known to agree on strides and `requires_grad`."""
        return (
            not other.path_dependent
            and str(self._meta.strides) == str(other._meta.strides)
            and self.requires_grad == other.requires_grad
        )

    def __str__(self) -> str:
        return str(self._meta)


def tensor_info(t: Tracer, tensor: Variable) -> TensorInfo:
    """The metadata of a tensor. Anything else is refused."""
    if not isinstance(tensor, TensorVariable):
        raise UnsupportedValue(f"A tensor is needed here, not a {tensor.cls.__name__}.")
    meta = inputs.meta_of(t, tensor)
    return TensorInfo(
        tuple(numbers.from_symbolic(t, size) for size in meta.shape),
        meta.dtype,
        meta.device,
        meta.requires_grad,
        meta,
    )


def is_tensor(value: Variable) -> bool:
    """Whether this is a tensor. Asking reads none of its metadata."""
    return isinstance(value, TensorVariable)


def is_symbolic(value: Variable) -> bool:
    """Whether this is a number that differs between calls."""
    return isinstance(value, SymNumberVariable)


def depends_on_data(value: Variable) -> bool:
    """Whether this is a number that only the running graph knows."""
    return isinstance(value, SymNumberVariable) and value.hint is None


def requires_grad(t: Tracer, value: Variable) -> bool:
    """Whether this is a tensor that may require grad."""
    return isinstance(value, TensorVariable) and inputs.meta_of(t, value).requires_grad


def written_in_place(t: Tracer, tensor: Variable, result: Variable) -> Variable:
    """Declare that an op's `result` is `tensor` itself, which it has changed. Returns `tensor`."""
    assert isinstance(tensor, TensorVariable) and isinstance(result, TensorVariable)
    operations.set_meta(t, tensor, result.meta)
    tensor.storage.constant = False
    return tensor


def as_callable(t: Tracer, model: Callable[..., Variable]) -> Variable:
    """A Variable that runs `model` when the program, or `speculate_subgraph`, calls it."""
    function = UserFunctionVariable(types.FunctionType, model=plugin_checks.checked_callback(model))
    function.real = model
    return function


def grad_enabled(t: Tracer) -> bool:
    """The grad mode at this point of the program."""
    return t.recording.modes.grad


def is_eager(t: Tracer) -> bool:
    """Whether the eager backend will run this graph. If not, nodes must be what torch's compilers expect.

    A model can do without asking, by `eager_only` and by `for_compiler`.
    """
    return t.options.eager


def is_standalone(t: Tracer) -> bool:
    """Whether the graph is for `export`, or for `capture` with the function's own signature."""
    return t.options.standalone


def may_break(t: Tracer) -> bool:
    """Whether this is under `compile`, which runs what is refused as plain Python."""
    return t.options.may_break


def in_subgraph(t: Tracer) -> bool:
    """Whether this point of the program is in a branch or a loop on data, or in the body of an op."""
    return t.recording.in_subgraph


def pinned(t: Tracer, value: object) -> Variable:
    """The Variable of a real object that is the same one in every call. What is read from it is guarded."""
    return reads.read_fixed(t, value)


def without_backward(t: Tracer, name: str) -> None:
    """Declare that a standalone graph lacks the backward of an op. `export` warns, and `capture` refuses."""
    if not t.options.exporting:
        reason = f"`{name}` has its own backward, which a standalone graph cannot hold."
        raise Unsupported(reason, "Capture under torch.no_grad().")
    t.recording.own_backwards.append(f"`{name}`")


def bar_backward(t: Tracer, result: Variable, operands: Sequence[Variable]) -> Variable:
    """In an export, `result` as a tensor through which a backward pass to any of `operands` raises.

    A program may be given inputs that require grad, whether or not the example's did.
    """

    def is_inexact(value: Variable) -> bool:
        if not isinstance(value, TensorVariable):
            return False
        meta = inputs.meta_of(t, value)
        return meta.layout is torch.strided and (meta.dtype.is_floating_point or meta.dtype.is_complex)

    modes = t.recording.modes
    is_switched_off = modes.ambient.grad and not modes.grad
    needing_grad = list(filter(is_inexact, operands)) if t.options.exporting and not is_switched_off else []
    if not (needing_grad and is_inexact(result)):
        return result
    return operations.call_operation(t, lacking_backward, [result, *needing_grad], {})


def known_truth(t: Tracer, value: Variable) -> bool | None:
    """The truth of a value, under a guard if need be. None if only the running graph can tell."""
    if isinstance(value, TensorVariable):
        return None
    answer = operators.decide(t, value)
    return answer if isinstance(answer, bool) else None


def call(t: Tracer, fn: Variable | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Variable:
    """Trace a call. The callable may be a real one, and arguments may be plain constants."""

    def variable(value: Any) -> Variable:
        return value if isinstance(value, Variable) else from_python(t, value)

    callee = fn if isinstance(fn, Variable) else reads.read_fixed(t, fn)
    return calls.call(
        t, callee, list(map(variable, args)), {name: variable(arg) for name, arg in kwargs.items()}
    )


def get_attribute(t: Tracer, obj: Variable, name: str) -> Variable:
    """`getattr(obj, name)`, guarded if `obj` comes from outside."""
    return attributes.get(t, obj, name)


def set_attribute(t: Tracer, obj: Variable, name: str, value: Variable) -> None:
    """`setattr(obj, name, value)`. If `obj` comes from outside, each call replays it."""
    attributes.assign(t, obj, name, *_variables("set_attribute", [value]))


def guard(t: Tracer, condition: Callable[..., object], *args: Any) -> bool:
    """The truth of `condition(*args)`. The capture serves only the calls in which it is the same.

    `condition` must only read. It gets constants, and for outside Variables the real values as they are when
    the call begins.
    """
    return query(t, _truth_of(condition), *args) is TRUE


def _truth_of(condition: Callable[..., object]) -> Callable[..., bool]:
    def as_bool(*args: Any) -> bool:
        return bool(condition(*args))

    as_bool.__name__ = getattr(condition, "__name__", "condition")
    return as_bool


def _variables(function: str, items: Iterable[Variable]) -> list[Variable]:
    found = list(items)
    for item in found:
        if not isinstance(item, Variable):
            raise TypeError(f"{function} takes Variables, not {item!r}. Convert it with from_python.")
    return found


def make_tuple(items: Sequence[Variable]) -> Variable:
    """A new tuple of these Variables."""
    return TupleVariable(tuple, tuple(_variables("make_tuple", items)))


def make_list(items: Sequence[Variable]) -> Variable:
    """A new list of these Variables."""
    return ListVariable(list, _variables("make_list", items))


def make_dict(t: Tracer, entries: Mapping[Any, Variable]) -> Variable:
    """A new dict of these Variables. The keys are Variables or constants."""
    names = [key if isinstance(key, Variable) else from_python(t, key) for key in entries]
    pairs = zip(names, _variables("make_dict", entries.values()))
    return call(t, dict, make_list([make_tuple(pair) for pair in pairs]))


def box(cls: type, contents: Variable) -> Variable:
    """A new object of a C class, whose state is `contents`. Only the models of its methods can use it."""
    return BoxedVariable(cls, TupleVariable(tuple, tuple(_variables("box", [contents]))))


def unbox(value: Variable) -> Variable | None:
    """The contents of what `box` made. None for an object from outside."""
    payload = value.payload if isinstance(value, BoxedVariable) and value.source is None else None
    return payload.items[0] if isinstance(payload, TupleVariable) else None


def opaque_like(cls: type) -> Variable:
    """Describe a result of an op that is neither a tensor nor a number. Only other ops can take it."""
    return OpaqueVariable(cls, None)  # type: ignore[arg-type]


def tensor_operation(function: Callable[..., Any], rules: OpRules | None = None) -> Callable[..., Variable]:
    """The model that makes a call to `function` one node. The function must work on fake tensors."""

    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        return operations.call_operation(t, function, args, kwargs, rules=rules)

    return model


def speculate_closure(
    t: Tracer, fn: Variable, tensors: Sequence[Variable] = (), *, name: str = "body"
) -> Subgraph:
    """`speculate_subgraph` that keeps identities: an outer list or dict in the result is a leaf.

    `fn` takes only `tensors`. Let it close over the rest, which is then neither copied nor open to writes.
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


def has_changes(t: Tracer) -> bool:
    """Whether the call has changed an outside object so far.

    Effects come after the graph, so the program's own code would not see that if an op really ran it.
    """
    return bool(t.heap.mutated or t.recording.hooks)


def by_reference(t: Tracer, container: Variable) -> Variable:
    """An operand or output through which the eager backend gets an outside container itself, not a copy."""
    if not isinstance(container, ObjectVariable) or container.source is None:
        raise UnsupportedValue(f"An op would get a copy of a {container.cls.__name__}.", "Use a tuple.")
    eager_only(t, UnsupportedValue(f"An op would get a copy of a {container.cls.__name__}.", "Use a tuple."))
    handle = ObjectVariable(container.cls)
    handle.source, handle.real = container.source, container.real
    return handle


def settle_carries(
    t: Tracer, trace_round: Callable[[list[Variable]], Subgraph], start: Sequence[Variable], what: str
) -> tuple[Subgraph, list[Variable]]:
    """Trace a loop's round until its first outputs are like its inputs, which begin as `start`.

    Gives the round, and what the carries are like after any number of rounds. `what` names two rounds.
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


def call_opaque(
    t: Tracer,
    op: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    returns: Variable | None = None,
    writes: Sequence[Variable] = (),
    random: bool = False,
    run: Callable[..., Any] | None = None,
    for_compiler: Callable[..., Sequence[Variable] | None] | None = None,
    rules: OpRules | None = None,
) -> Variable:
    """Add one node that calls `op(*args, **kwargs)`, for an `op` that cannot run on fake tensors.

    Arguments are Variables and constants, also in tuples, lists and dicts. Under the eager backend an
    outside object may be one too. The result is like `returns`: None, a tensor from `tensor_like`, a
    number, or a tuple or list of those. `writes` are the tensors whose data it may change. The node keeps its
    place even if its result is unused. One that is `random` is never run twice for one call.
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
        t, node, from_python(t, None) if returns is None else _variables("`returns`", [returns])[0]
    )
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
