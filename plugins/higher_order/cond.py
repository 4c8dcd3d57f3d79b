"""Makes a `cond` node for a call of `cond`, and for an `if` on a tensor's value."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...core import _torch
from ...core import plugin_api as api
from .nesting import transforms
from .op_helpers import packed, return_fresh, unpacked

COND = torch.ops.higher_order.cond
_CHECK = _torch.check  # Looked up now, since traced code calls it.
spellings = api.ModelTable()


class _ZeroGradients:
    """Wraps a branch to mark that it comes from `torch.cond`.

    There a tensor that only the other branch uses gets a zero gradient, not None.
    """

    def __init__(self, branch: Any) -> None:
        self.branch = branch

    def __call__(self, *operands: Any) -> Any:
        return self.branch(*operands)


def cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    if not isinstance(pred, bool | int | float | torch.Tensor):
        raise RuntimeError(f"The predicate of cond must be a bool or a tensor, not a {type(pred).__name__}.")
    if isinstance(pred, torch.Tensor) and pred.numel() != 1:
        raise RuntimeError(f"The predicate of cond must have one element, not the shape {list(pred.shape)}.")
    if not isinstance(operands, tuple | list):
        raise RuntimeError(
            f"The operands of cond must be a tuple or a list, not a {type(operands).__name__}."
        )
    return COND(pred, true_fn, false_fn, operands)


@spellings.polyfill(torch.cond)
def _torch_cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return cond(pred, _ZeroGradients(true_fn), false_fn, operands)


@api.hookimpl
def treetrace_model(target: object) -> Any:
    return spellings.treetrace_model(target)


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    return _handler if op is COND else None


@api.hookimpl
def treetrace_control_flow(construct: str) -> api.ControlFlow | None:
    return _if_statement if construct == "if" else None


def _handler(
    t: api.Tracer, pred: api.Variable, true_fn: api.Variable, false_fn: api.Variable, operands: api.Variable
) -> api.Variable:
    # An exported program has no guards to pick a branch with, so there a symbolic size makes a node too.
    known = None if api.is_standalone(t) and api.is_symbolic(pred) else api.known_truth(t, pred)
    if known is not None:
        return api.call(t, true_fn if known else false_fn, *api.unpack(t, operands))
    # The operands are lifted like anything else that a branch uses, so each keeps its identity.
    true, false = (
        api.speculate_subgraph(t, api.call(t, _bind, fn, operands), name=name)
        for fn, name in ((true_fn, "true_graph"), (false_fn, "false_graph"))
    )
    api.require_same_structure(t, true, false, "The branches of cond")
    return api.unflatten(
        t, true, _join(t, pred, true, false, true_fn.cls is _ZeroGradients, bool(transforms.get()))
    )


def _bind(fn: Any, operands: Any) -> Any:
    return lambda: fn(*operands)


def _if_statement(
    t: api.Tracer, pred: api.Variable, true: api.Subgraph, false: api.Subgraph
) -> list[api.Variable]:
    if transforms.get():  # torch's cond would batch what plain Python rejects.
        api.eager_only(
            t, api.DataDependent("This branch is under vmap, and depends on the data in a tensor.")
        )
    return _join(t, pred, true, false, zero_gradients=False)


def _join(
    t: api.Tracer,
    pred: api.Variable,
    true: api.Subgraph,
    false: api.Subgraph,
    zero_gradients: bool,
    batched: bool = False,
) -> list[api.Variable]:
    pairs = list(zip(true.outputs, false.outputs))
    varying = [
        index
        for index, (a, b) in enumerate(pairs)
        if not api.same_value(a, b) or (zero_gradients and api.is_tensor(a))
    ]
    for index in varying:
        path = functools.partial(api.output_path, t, true, index)
        api.require_joinable(t, *pairs[index], "The branches of cond", path)
    for side in true, false:
        api.set_outputs(t, side, [side.outputs[index] for index in varying])
    ties = zero_gradients and _needs_grad(t, true, false)
    joined = api.call_higher_order(
        t,
        COND,
        [pred, true, false, api.share_captured(true, false)],
        [_either(t, *pairs[index], ties) for index in varying],
        run=_refuse_batched if batched else _run_with_zero_gradients if ties else None,
        for_compiler=functools.partial(_for_compiler, zero_gradients),
    )
    results = dict(zip(varying, joined))
    return [results.get(index, pair[0]) for index, pair in enumerate(pairs)]


def _needs_grad(t: api.Tracer, *sides: api.Subgraph) -> bool:
    return api.grad_enabled(t) and any(
        api.requires_grad(t, value) for side in sides for value in side.captured
    )


def _for_compiler(
    zero_gradients: bool,
    t: api.Tracer,
    pred: api.Variable,
    true: api.Subgraph,
    false: api.Subgraph,
    captured: Any,
) -> list[api.Variable]:
    needs_grad, originals = _needs_grad(t, true, false), list(true.outputs)
    compiles_backward = needs_grad and not api.is_standalone(t)
    if (
        compiles_backward
        and not zero_gradients
        and api.gradient_sources(t, true) != api.gradient_sources(t, false)
    ):
        raise api.Unsupported(
            "Only one branch uses a tensor that requires grad; torch's cond would give it zeros, not None.",
            "Use `treetrace.trace`, or run under torch.no_grad().",
        )
    moved = [_varying_axes(t, *pair) for pair in zip(true.outputs, false.outputs)]
    if compiles_backward and any(moved):
        hint = "Use `treetrace.trace`, or run under torch.no_grad()."
        raise api.Unsupported(
            "The branches give tensors of different sizes, which torch's backward cannot.", hint
        )
    moved = [_with_unknown_axes(t, *pair) for pair in zip(true.outputs, moved)]
    flattened = [
        (index, axis)
        for index, axes in enumerate(moved)
        if len(axes) > 1
        for axis in range(len(api.tensor_info(t, originals[index]).shape))
    ]
    for side in true, false:
        with api.extending(t, side):
            sizes = [_size(t, side.outputs[index], axis) for index, axis in flattened]
            side.outputs = [api.call(t, _to_front, *pair) for pair in zip(side.outputs, moved)] + sizes
            side.outputs = [api.call(t, packed, value, compiles_backward) for value in side.outputs] or [
                api.call(t, torch.zeros, ())
            ]
        return_fresh(t, side, "branch")
    like = [_either(t, *pair, False) for pair in zip(true.outputs, false.outputs)]
    if not api.is_tensor(pred) and not api.is_standalone(t):
        pred = api.call(t, torch.scalar_tensor, pred, dtype=torch.bool)
    joined = api.call_higher_order(t, COND, [pred, true, false, api.share_captured(true, false)], like)
    shapes: dict[int, list[api.Variable]] = {}
    for (index, axis), size in zip(flattened, joined[len(moved) :]):
        known = api.tensor_info(t, originals[index]).shape[axis]
        is_known = axis not in moved[index] and not api.is_symbolic(known)
        shapes.setdefault(index, []).append(known if is_known else api.call(t, torch.Tensor.item, size))
    joined = [
        api.call(t, _from_front, value, axes, api.make_tuple(shapes.get(index, ())))
        for index, (value, axes) in enumerate(zip(joined, moved))
    ]
    # Once one result requires grad, torch's cond says so of all.
    return [
        unpacked(
            t,
            api.call(t, torch.detach, result) if needs_grad and not api.requires_grad(t, result) else result,
            original,
        )
        for result, original in zip(joined, originals)
    ]


def _varying_axes(t: api.Tracer, first: api.Variable, second: api.Variable) -> tuple[int, ...]:
    if not api.is_tensor(first):
        return ()
    one, other = api.tensor_info(t, first), api.tensor_info(t, second)
    return tuple(axis for axis in range(len(one.shape)) if not one.same_size(other, axis))


def _with_unknown_axes(t: api.Tracer, value: api.Variable, axes: tuple[int, ...]) -> tuple[int, ...]:
    shape = api.tensor_info(t, value).shape if api.is_tensor(value) and api.is_standalone(t) else ()
    return tuple(sorted({*axes, *[axis for axis, size in enumerate(shape) if api.depends_on_data(size)]}))


def _size(t: api.Tracer, tensor: api.Variable, axis: int) -> api.Variable:
    return api.call_opaque(t, torch.ops.aten.sym_size.int, [tensor, axis], returns=api.from_python(t, 0))


def _to_front(value: Any, axes: tuple[int, ...]) -> Any:
    """Move the axis whose size differs between the branches to the front, or flatten if several differ.

    torch's cond cannot join strides that depend on such a size.
    """
    if len(axes) > 1:
        return value.clone(memory_format=torch.contiguous_format).view(-1)
    return value.movedim(axes[0], 0) if any(axes) else value


def _from_front(value: Any, axes: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    if shape:
        for size in shape:
            _CHECK(size >= 0)
        return value.view(shape)
    return value.movedim(0, axes[0]).contiguous() if any(axes) else value


def _either(t: api.Tracer, first: api.Variable, second: api.Variable, needs_grad: bool) -> api.Variable:
    """A Variable with the metadata of a `cond` result whose branches give `first` and `second`."""
    if not api.is_tensor(first):
        return first
    one, other = api.tensor_info(t, first), api.tensor_info(t, second)
    shape = [size if one.same_size(other, axis) else None for axis, size in enumerate(one.shape)]
    needs_grad = needs_grad and (one.dtype.is_floating_point or one.dtype.is_complex)
    alike = one.same_layout(other) and None not in shape
    resized = shape if None in shape else None
    requires_grad = needs_grad or one.requires_grad or other.requires_grad
    return api.tensor_like(
        t,
        first,
        resized,
        requires_grad=requires_grad,
        path_dependent=not alike or one.path_dependent,
        may_be=(first, second),
    )


def _refuse_batched(*args: Any) -> Any:
    raise api.Unsupported("cond is called under vmap.", "Use torch.where.")


class _Tie(torch.autograd.Function):
    """Returns clones of the first `count` tensors, and gives each of the other tensors a zero gradient."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: torch.Tensor) -> Any:
        ctx.rest = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors[count:]]
        return tuple(tensor.clone() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return (
            None,
            *gradients,
            *[torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.rest],
        )


def _run_with_zero_gradients(
    pred: Any, true: Callable[..., Any], false: Callable[..., Any], operands: tuple[Any, ...]
) -> Any:
    results = (true if pred else false)(*operands)
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    tied = iter(
        _Tie.apply(
            len(tensors),
            *tensors,
            *[operand for operand in operands if getattr(operand, "requires_grad", False)],
        )
    )
    return tuple(next(tied) if isinstance(result, torch.Tensor) else result for result in results)
