"""Models of `backward` and `autograd.grad`. Each pass is one node, which runs torch's autograd engine."""

from __future__ import annotations

from typing import Any, cast

import torch

from ...core import _torch
from ...core import plugin_api as api
from ...core.autograd_history import HINT
from ...core.tensors.inputs import meta_of
from ...variables import TensorVariable, Variable
from ...variables.values import NONE
from .backward_reachability import is_leaf, reach
from .hooks import firing, gradient_like

table = api.ModelTable()
_GRAD = _torch.TensorBase.grad
_UNUSED = (
    "One of the differentiated Tensors"
    if _torch.releases.RELEASE < (2, 13)
    else "The differentiated Tensor at index {}"
) + " appears to not have been used in the graph. Set allow_unused=True if this is the desired behavior."


def _as_tuple(tensors: Any) -> tuple[Any, ...]:
    return (tensors,) if isinstance(tensors, torch.Tensor) else tuple(tensors)


def _seeds(outputs: tuple[Any, ...], given: Any) -> tuple[Any, ...]:
    """Check the gradients `given` for `outputs`, and return one for each: a tensor, or None if implicit.

    A mismatch is refused, since only torch can word that error.
    """
    seeds = (None,) * len(outputs) if given is None else _as_tuple(given)
    if len(seeds) != len(outputs) or not all(isinstance(output, torch.Tensor) for output in outputs):
        api.refuse("A backward pass is given outputs and gradients that do not match.")
    for index, (output, seed) in enumerate(zip(outputs, seeds)):
        if seed is None and _may_require_grad(output) and output.numel() != 1:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        if seed is not None and (
            seed.shape != output.shape or seed.dtype.is_complex != output.dtype.is_complex
        ):
            api.refuse("A backward pass is given a gradient that does not fit its output.")
        if not _may_require_grad(output):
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


def _may_require_grad(tensor: Any) -> Any:
    """Whether `tensor` may require grad. A stub for polyfills: its model, `_may_require_grad_here`, answers.

    If the model guesses wrong, torch raises in the graph.
    """


@table.model(_may_require_grad)
def _may_require_grad_here(t: api.Tracer, tensor: Variable) -> Variable:
    if t.recording.own_backwards:
        name = t.recording.own_backwards[0]
        raise api.UnsupportedCall(
            f"A backward pass follows {name}, of which an export has only the forward.", HINT
        )
    return api.from_python(t, api.requires_grad(t, tensor))


def _accumulate(*args: Any) -> Any:
    """Run a backward pass that adds to `.grad`. A stub for polyfills, modelled by `_backward_node`."""


def _differentiate(*args: Any) -> Any:
    """Run a backward pass that returns the gradients. A stub for polyfills, modelled by `_grad_node`."""


def _emit(
    t: api.Tracer, op: Any, run: Any, args: list[Any], like: list[Variable], writes: Any, keeps: bool
) -> list[Variable]:
    first = len(t.recording.root.nodes)
    results = api.call_opaque(t, op, args, returns=api.make_tuple(like), writes=writes, run=run)
    node = next(node for node in t.recording.root.nodes[first:] if node.target is op)
    node.differentiates = node.random = True  # It frees what it has used, so it cannot be run twice.
    node.frees, node.opaque = not keeps, bool(args[6:])  # Further arguments are for hooks.
    return api.unpack(t, results)


@table.model(_differentiate)
def _grad_node(t: api.Tracer, outputs: Any, seeds: Any, inputs: Any, keep: Any, create: Any) -> Variable:
    keeps, creates = keep.value, create.value
    reached, _ = reach(t, outputs.items, inputs.items, keeps, creates)
    used = [tensor for tensor in dict.fromkeys(inputs.items) if tensor in reached]
    # One tensor may be the gradient of several, or a seed.
    like = [api.tensor_like(t, x, requires_grad=creates, path_dependent=True) for x in used]
    for described in like:
        cast(TensorVariable, described).ambiguous = True
    args = [outputs, seeds, used, keeps, creates]
    found = dict(zip(used, _emit(t, gradients, _gradients, args, like, (), keeps) if used else ()))
    return api.make_tuple([found.get(tensor, NONE) for tensor in inputs.items])


@table.model(_accumulate)
def _backward_node(t: api.Tracer, outputs: Any, seeds: Any, inputs: Any, keep: Any, create: Any) -> None:
    keeps, creates = keep.value, create.value
    reached, hooks = reach(t, outputs.items, getattr(inputs, "items", ()), keeps, creates)
    leaves = [x for x in getattr(inputs, "items", None) or _in_order(t, reached) if x in reached]
    leaves = list(dict.fromkeys(leaves))
    before: list[Any] = [api.get_slot(t, leaf, _GRAD) or NONE for leaf in leaves]
    held = [old for old in before if isinstance(old, TensorVariable)]
    if any(meta_of(t, old).layout is not torch.strided for old in held):
        raise api.UnsupportedValue("A backward pass adds to a sparse gradient.", HINT)
    renewed = [leaf for leaf, old in zip(leaves, before) if creates or old not in held or not is_leaf(leaf)]
    like = [
        api.tensor_like(
            t,
            leaf,
            requires_grad=creates,
            path_dependent=creates or not (is_leaf(leaf) and api.tensor_info(t, leaf).is_contiguous),
        )
        for leaf in renewed
    ]
    like += [gradient_like(t, tensor) for tensor in hooks.watched]
    args = [outputs, seeds, leaves, before, keeps, creates]
    args += hooks.arguments() if hooks.bodies or hooks.onlookers else ()
    results = _emit(t, backward, _run_backward, args, like, () if creates else held, keeps)
    for leaf, new in zip(renewed, results):
        api.set_slot(t, leaf, _GRAD, new)
    hooks.look_on(t, results[len(renewed) :], has_accumulated=bool(held))


def _in_order(t: api.Tracer, tensors: set[TensorVariable]) -> list[TensorVariable]:
    outside = [x for x in t.heap.outside.values() if x in tensors and is_leaf(x)]
    return [
        x
        for x in (*outside, *t.recording.leaves, *t.recording.retained)
        if x in tensors and x.meta.requires_grad
    ]


def _gradients(outputs: Any, seeds: Any, inputs: Any, keeps: bool, creates: bool) -> tuple[Any, ...]:
    found: tuple[Any, ...] = torch.autograd.grad(outputs, inputs, seeds, keeps, creates, allow_unused=True)
    api.holds(all(part is not None for part in found), "A tensor gets no gradient.")
    return found


def gradients(outputs: Any, seeds: Any, inputs: Any, keeps: bool, creates: bool) -> tuple[Any, ...]:
    """`torch.autograd.grad` as a compiler gets it, always with `retain_graph=True`.

    The compiler goes through the autograd graph again for results that require grad.
    """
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


def _run_backward(
    outputs: Any, seeds: Any, leaves: Any, before: Any, keeps: bool, creates: bool, *hooks: Any
) -> Any:
    """Run a real backward pass in the graph. Returns the new gradients, then those that hooks observed.

    Meanwhile each leaf's `.grad` is `before`, its value at this point of the program. It is then restored,
    since the replay sets the real one.
    """
    real = [leaf.grad for leaf in leaves]
    try:
        for leaf, old in zip(leaves, before):
            leaf.grad = old
        with firing(*hooks) as seen:
            torch.autograd.backward(outputs, seeds, keeps, creates, inputs=None if hooks else leaves or None)
        made = [leaf.grad for leaf, old in zip(leaves, before) if creates or old is None or not leaf.is_leaf]
    finally:
        for leaf, old in zip(leaves, real):
            leaf.grad = old
    api.holds(all(part is not None for part in made), "A tensor gets no gradient.")
    return *made, *seen


@table.polyfill(_torch.group_tensors)
def _group_tensors(columns: Any, with_indices: bool = False) -> Any:
    """Group tensors by the device and dtype of the first in each row, as the foreach optimizers do."""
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
