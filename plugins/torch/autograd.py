"""Backward passes inside a trace. Each is one node, which runs torch's engine over the graph's own history.

Python must know now which gradients will be None. That is learnt on fake tensors, and checked in the graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch

from ...core import _torch
from ...core import plugin_api as api
from ...core.errors import Unsupported, UnsupportedCall, UnsupportedValue
from ...core.heap import reads
from ...core.heap.identity import require_known_identity
from ...core.heap.writes import write_slot
from ...core.ir import assertions
from ...core.ir.graph import COND, WHILE_LOOP, Node
from ...core.lower.gradients import reached_from
from ...core.protocol import events, exceptions
from ...core.tables import ModelTable
from ...core.tensors.inputs import meta_of
from ...core.tensors.rehearsal import rehearsing
from ...core.tracer import Tracer
from ...variables import TensorVariable, UnknownVariable, Variable
from ...variables.choices import is_undecided
from ...variables.values import NONE

table = ModelTable()
_GRAD = _torch.TensorBase.grad
_HINT = "Return the loss, and differentiate it outside."
_UNUSED = (
    "The differentiated Tensor at index {} appears to not have been used in the graph. "
    "Set allow_unused=True if this is the desired behavior."
)


def _as_tuple(tensors: Any) -> tuple[Any, ...]:
    return (tensors,) if isinstance(tensors, torch.Tensor) else tuple(tensors)


def _seeds(outputs: tuple[Any, ...], given: Any) -> tuple[Any, ...]:
    """The gradient that each output starts with. For an unusual one, torch's own words are needed."""
    seeds = (None,) * len(outputs) if given is None else _as_tuple(given)
    if len(seeds) != len(outputs) or not all(isinstance(output, torch.Tensor) for output in outputs):
        api.refuse("A backward pass is given outputs and gradients that do not match.")
    for index, (output, seed) in enumerate(zip(outputs, seeds)):
        if seed is None and _may_learn(output) and output.numel() != 1:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        if seed is not None and (
            seed.shape != output.shape or seed.dtype.is_complex != output.dtype.is_complex
        ):
            api.refuse("A backward pass is given a gradient that does not fit its output.")
        if not _may_learn(output):
            raise RuntimeError(
                f"element {index} of tensors does not require grad and does not have a grad_fn"
            )
    return seeds


@table.polyfill(torch.Tensor.backward)
def _tensor_backward(
    self: Any, gradient: Any = None, retain_graph: Any = None, create_graph: bool = False, inputs: Any = None
) -> None:
    torch.autograd.backward(self, gradient, retain_graph, create_graph, inputs=inputs)


@table.polyfill(torch.autograd.backward)
def _backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: Any = None,
    create_graph: bool = False,
    *,
    inputs: Any = None,
) -> None:
    outputs, wanted = _as_tuple(tensors), None if inputs is None else _as_tuple(inputs)
    if wanted is not None and not (wanted and all(part.requires_grad and part.is_leaf for part in wanted)):
        api.refuse("`backward` is given `inputs` that are not leaves which require grad.")
    keeps = create_graph if retain_graph is None else retain_graph
    _accumulate(outputs, _seeds(outputs, grad_tensors), wanted, bool(keeps), bool(create_graph))


@table.polyfill(torch.autograd.grad)
def _grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: bool = False,
    *,
    allow_unused: Any = None,
    materialize_grads: bool = False,
    **rest: Any,
) -> tuple[Any, ...]:
    outputs, inputs = _as_tuple(outputs), _as_tuple(inputs)
    is_usual = inputs and all(isinstance(part, torch.Tensor) and part.requires_grad for part in inputs)
    if not is_usual or any(rest.values()) or (materialize_grads and allow_unused is False):
        api.refuse("`autograd.grad` is batched, or is given inputs that do not require grad.")
    keeps = create_graph if retain_graph is None else retain_graph
    found = _differentiate(outputs, _seeds(outputs, grad_outputs), inputs, bool(keeps), bool(create_graph))
    for index, gradient in enumerate(found):
        if gradient is None and not (allow_unused or materialize_grads):
            raise RuntimeError(_UNUSED.format(index))
    if not materialize_grads:
        return found  # type: ignore[no-any-return]
    pairs = zip(found, inputs)
    return tuple(torch.zeros_like(x, requires_grad=create_graph) if got is None else got for got, x in pairs)


def _may_learn(tensor: Any) -> Any:
    """Only its model runs. If that is wrong, torch says so as the graph runs."""


table.add(_may_learn, lambda t, tensor: api.from_python(t, api.requires_grad(t, tensor)))


def _accumulate(*args: Any) -> Any:
    """Only its model runs."""


def _differentiate(*args: Any) -> Any:
    """Only its model runs."""


def _names_of(t: Tracer, tensors: Sequence[TensorVariable]) -> dict[Node, TensorVariable]:
    """An operation that gives its operand renames it, so a tensor may have had several nodes."""
    wanted = set(tensors)
    earlier = {node: tensor for tensor, node in t.recording.renamed if tensor in wanted}
    return earlier | {tensor.node: tensor for tensor in tensors}


def _reached(
    t: Tracer, outputs: list[Any], wanted: Sequence[TensorVariable], keeps: bool
) -> set[TensorVariable]:
    """Those of `wanted`, and of all the leaves, to which a gradient flows."""
    recording = t.recording
    for tensor in *outputs, *wanted:
        meta_of(t, tensor), require_known_identity(tensor)  # type: ignore[func-returns-value]
    outside = [
        cast(TensorVariable, value)
        for value in t.heap.outside.values()
        if issubclass(type(value), TensorVariable) and (is_undecided(value) or value.meta)  # type: ignore[attr-defined]
    ]
    names = _names_of(t, [*outside, *recording.leaves, *wanted])
    path = reached_from(recording.root, [output.node for output in outputs])
    _require_plain_history(t, path)
    reached = _tried(
        t, outputs, [tensor for tensor in dict.fromkeys(names.values()) if tensor.meta.requires_grad]
    )
    for tensor in filter(reached.__contains__, outside):
        if not api.known_truth(t, reads.query(t, _torch.is_plain_leaf, tensor)) or _torch.has_node_hooks(
            tensor.real
        ):
            reason = f"A backward pass reaches `{tensor.source}`, which has hooks or a history."
            raise UnsupportedCall(reason, _HINT)
    recording.spent |= set() if keeps else {node for node in path if names.get(node) not in reached}
    return reached


def _tried(t: Tracer, outputs: list[Any], candidates: list[TensorVariable]) -> set[TensorVariable]:
    """Not all that is computed from a tensor gives it a gradient, so the pass is tried on fake tensors."""
    if not candidates:
        return set()
    try:
        with rehearsing(t, [tensor.node for tensor in (*outputs, *candidates)]) as fakes:
            roots, wanted = fakes[: len(outputs)], fakes[len(outputs) :]
            found = torch.autograd.grad(roots, wanted, list(map(torch.ones_like, roots)), allow_unused=True)
    except Exception as error:
        raise UnsupportedCall(f"A backward pass fails on fake tensors: {error}", _HINT) from None
    return {tensor for tensor, gradient in zip(candidates, found) if gradient is not None}


def _require_plain_history(t: Tracer, path: set[Node]) -> None:
    if t.recording.in_subgraph or t.recording.has_own_gradients or path & t.recording.spent:
        reason = "A backward pass is run in a branch, twice, or with hooked, sparse or retained gradients."
        raise UnsupportedCall(reason, _HINT)
    for node in path:
        inner = [node, *[part for body in node.bodies for part in body.walk()]]
        names = {getattr(part.target, "__name__", None) for part in inner}
        if any(part.target in (COND, WHILE_LOOP) for part in inner) or "autograd_function" in names:
            raise UnsupportedCall(
                "A backward pass goes through a branch on data, or an autograd.Function.", _HINT
            )


def _emit(t: Tracer, op: Any, run: Any, args: list[Any], like: list[Variable], writes: Any) -> list[Variable]:
    first = len(t.recording.root.nodes)
    results = api.call_opaque(t, op, args, returns=api.make_tuple(like), writes=writes, run=run)
    node = next(node for node in t.recording.root.nodes[first:] if node.target is op)
    node.differentiates = node.random = True  # It frees what it has used, so it cannot be run twice.
    return api.unpack(t, results)


@table.model(_differentiate)
def _grad_node(t: Tracer, outputs: Any, seeds: Any, inputs: Any, keep: Any, create: Any) -> Variable:
    keeps, creates = keep.value, create.value
    reached = _reached(t, outputs.items, inputs.items, keeps)
    used = [tensor for tensor in dict.fromkeys(inputs.items) if tensor in reached]
    # One tensor may be the gradient of several, or a seed.
    like = [api.tensor_like(t, x, requires_grad=creates, vague=True) for x in used]
    for described in like:
        cast(TensorVariable, described).ambiguous = True
    args = [outputs, seeds, used, keeps, creates]
    found = dict(zip(used, _emit(t, gradients, _gradients, args, like, ()) if used else ()))
    return api.make_tuple([found.get(tensor, NONE) for tensor in inputs.items])


@table.model(_accumulate)
def _backward_node(t: Tracer, outputs: Any, seeds: Any, inputs: Any, keep: Any, create: Any) -> None:
    keeps, creates = keep.value, create.value
    reached = _reached(t, outputs.items, getattr(inputs, "items", ()), keeps)
    leaves = [x for x in getattr(inputs, "items", None) or _in_order(t, reached) if x in reached]
    leaves = list(dict.fromkeys(leaves))
    before: list[Any] = [reads.read_slot(t, leaf, _GRAD) or NONE for leaf in leaves]
    held = [old for old in before if isinstance(old, TensorVariable)]
    if any(meta_of(t, old).layout is not torch.strided for old in held):
        raise UnsupportedValue("A backward pass adds to a sparse gradient.", _HINT)
    renewed = [leaf for leaf, old in zip(leaves, before) if creates or old not in held]
    like = [
        api.tensor_like(
            t, leaf, requires_grad=creates, vague=creates or not api.tensor_info(t, leaf).is_contiguous
        )
        for leaf in renewed
    ]
    args = [outputs, seeds, leaves, before, keeps, creates]
    for leaf, new in zip(renewed, _emit(t, backward, _run_backward, args, like, () if creates else held)):
        write_slot(t, leaf, _GRAD, new)


def _in_order(t: Tracer, tensors: set[TensorVariable]) -> list[TensorVariable]:
    return [
        x for x in (*t.heap.outside.values(), *t.recording.leaves) if x in tensors and x.meta.requires_grad
    ]


def _gradients(outputs: Any, seeds: Any, inputs: Any, keeps: bool, creates: bool) -> tuple[Any, ...]:
    found: tuple[Any, ...] = torch.autograd.grad(outputs, inputs, seeds, keeps, creates, allow_unused=True)
    assertions.holds(all(part is not None for part in found), "A tensor gets no gradient.")
    return found


def gradients(outputs: Any, seeds: Any, inputs: Any, keeps: bool, creates: bool) -> tuple[Any, ...]:
    """For a compiler, which goes through the history once more for any result that requires grad."""
    return _gradients(outputs, seeds, inputs, True, creates)


def backward(
    outputs: Any, seeds: Any, leaves: Any, before: Any, keeps: bool, creates: bool
) -> tuple[Any, ...]:
    made = []
    for leaf, old, new in zip(leaves, before, gradients(outputs, seeds, leaves, keeps, creates)):
        with torch.set_grad_enabled(creates):
            if old is None:
                made.append(torch.empty_like(leaf).copy_(new))
            elif creates:
                made.append(old + new)
            else:
                old.add_(new)
    return tuple(made)


def _run_backward(outputs: Any, seeds: Any, leaves: Any, before: Any, keeps: bool, creates: bool) -> Any:
    """torch accumulates, into what `.grad` is at this point of the program. The replay sets the real one."""
    real = [leaf.grad for leaf in leaves]
    try:
        for leaf, old in zip(leaves, before):
            leaf.grad = old
        torch.autograd.backward(outputs, seeds, keeps, creates, inputs=leaves or None)
        made = tuple(leaf.grad for leaf, old in zip(leaves, before) if creates or old is None)
    finally:
        for leaf, old in zip(leaves, real):
            leaf.grad = old
    assertions.holds(all(part is not None for part in made), "A tensor gets no gradient.")
    return made


@table.model(torch.Tensor.register_hook)
def _register_hook(t: Tracer, self: TensorVariable, /, hook: Variable) -> Variable:
    """No backward pass follows in this call, so the hook can wait until the graph has run."""
    if not api.known_truth(t, api.get_attribute(t, self, "requires_grad")):
        text = "cannot register a hook on a tensor that doesn't require gradient"
        raise exceptions.error(t, RuntimeError, text)
    api.eager_only(t, UnsupportedCall("A compiled graph runs no hook of a tensor.", 'Use backend="eager".'))
    t.recording.has_own_gradients, written = True, len(t.recording.writes)
    events.defer(t, "register a hook on a tensor", torch.Tensor.register_hook, self, hook)

    def require_same_history() -> None:
        if any(tensor.storage is self.storage for _, tensor, _ in t.recording.writes[written:]):
            raise Unsupported("A tensor is written in place after it has been given a hook.")

    t.heap.final_checks.append(require_same_history)
    return UnknownVariable(_Handle, UnsupportedValue(_HANDLE))


_HANDLE = "The handle of a tensor's hook is used, which only exists once the graph has run."


class _Handle:
    def __getattribute__(self, *args: Any) -> Any:
        api.refuse(_HANDLE)

    __repr__ = __setattr__ = __enter__ = __exit__ = __getattribute__


@table.polyfill(_torch.group_tensors)
def _group_tensors(columns: Any, with_indices: bool = False) -> Any:
    """By the device and dtype of the first of each row."""
    groups: dict[Any, Any] = {}
    for index, first in enumerate(columns[0]):
        if any(
            column and column[index] is not None and column[index].device != first.device
            for column in columns
        ):
            api.refuse("Tensors on several devices are grouped.")
        lists, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in columns], []))
        for column, group in zip(columns, lists):
            group += column[index : index + 1]
        indices += [index] * with_indices
    if len(groups) != 1:
        api.refuse("Tensors of several kinds are grouped, in an order that only torch's C++ knows.")
    return groups
