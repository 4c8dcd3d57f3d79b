"""`cond`, and an `if` on a tensor's value."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...core import plugin_api as api
from .carries import batching, return_plainly

COND = torch.ops.higher_order.cond
spellings = api.ModelTable()


class _ZeroGradients:
    """Marks a branch of `torch.cond`, which gives zeros to what only the other branch uses."""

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
    if batching.get() and api.is_eager(t):
        raise api.Unsupported("cond is called under vmap.", "Use torch.where.")
    # The operands are lifted like anything else that a branch uses, so each keeps its identity.
    true, false = (
        api.speculate_subgraph(t, api.call(t, _bind, fn, operands), name=name)
        for fn, name in ((true_fn, "true_graph"), (false_fn, "false_graph"))
    )
    api.require_same_structure(t, true, false, "The branches of cond")
    return api.unflatten(t, true, _join(t, pred, true, false, zero_gradients=true_fn.cls is _ZeroGradients))


def _bind(fn: Any, operands: Any) -> Any:
    return lambda: fn(*operands)


def _if_statement(
    t: api.Tracer, pred: api.Variable, true: api.Subgraph, false: api.Subgraph
) -> list[api.Variable]:
    if batching.get() and not api.is_eager(t):  # torch's cond would batch what plain Python rejects.
        raise api.DataDependent("This branch is under vmap, and depends on the data in a tensor.")
    return _join(t, pred, true, false, zero_gradients=False)


def _join(
    t: api.Tracer, pred: api.Variable, true: api.Subgraph, false: api.Subgraph, zero_gradients: bool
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
    eager = api.is_eager(t)
    sides = [[side.outputs[index] for index in varying] for side in (true, false)]
    for side, values in zip((true, false), sides):
        api.set_outputs(t, side, values)  # So that what is merely passed on counts as captured.
    learns = api.grad_enabled(t) and any(
        api.requires_grad(t, value) for value in (*true.captured, *false.captured)
    )
    originals = list(sides[0])
    if not eager:
        _require_faithful(t, true, false, originals, one_sided=learns and not zero_gradients)
    as_floats = learns and not api.is_standalone(t)
    for side, values in zip((true, false), sides):
        with api.extending(t, side):
            if not eager:
                values[:] = [api.call(t, _packed, value, as_floats) for value in values]
            returned = values if values or eager else [api.call(t, torch.zeros, ())]
        return_plainly(t, side, returned, "branch")
    like = [_either(t, first, second, learns and zero_gradients) for first, second in zip(*sides)]
    run = _run_with_zero_gradients if learns and zero_gradients else _run
    joined = api.call_higher_order(
        t, COND, [pred, true, false, api.share_captured(true, false)], like, run=run
    )
    for place, original in enumerate(originals):
        if sides[0][place] is not original:
            dtype = api.tensor_info(t, original).dtype if api.is_tensor(original) else None
            joined[place] = api.call(t, _unpacked, joined[place], dtype)
    results = dict(zip(varying, joined))
    return [results.get(index, pair[0]) for index, pair in enumerate(pairs)]


def _packed(value: Any, as_floats: bool) -> Any:
    """torch's cond cannot join a plain int with a symbolic one, and its backward takes only floats."""
    if not isinstance(value, torch.Tensor):
        value = torch.scalar_tensor(value, dtype=torch.int64)
    if as_floats and not (value.is_floating_point() or value.is_complex()):
        return value.long().view(torch.float64)  # The bits are only copied, so none is lost.
    return value


def _unpacked(value: torch.Tensor, dtype: torch.dtype | None) -> Any:
    if value.is_floating_point():
        value = value.detach().view(torch.int64)
    return value.item() if dtype is None else value.to(dtype)


def _require_faithful(
    t: api.Tracer, true: api.Subgraph, false: api.Subgraph, like: list[api.Variable], one_sided: bool
) -> None:
    """Refuse what torch's own operator cannot do."""
    if any(not api.is_tensor(value) and value.cls is not int for value in like):
        raise api.Unsupported(
            "A float or a bool differs between two branches, which only the eager backend can run.",
            "Keep it in a tensor.",
        )
    if (
        one_sided
        and not api.is_standalone(t)
        and api.gradient_sources(t, true) != api.gradient_sources(t, false)
    ):
        hint = 'Use backend="eager", or run under torch.no_grad().'
        raise api.Unsupported(
            "Only one branch uses a tensor that requires grad; torch's cond would give it zeros, not None.",
            hint,
        )


def _either(t: api.Tracer, first: api.Variable, second: api.Variable, learns: bool) -> api.Variable:
    """Describe a result that is `first` or `second`."""
    if not api.is_tensor(first):
        return first
    one, other = api.tensor_info(t, first), api.tensor_info(t, second)
    shape = [size if one.same_size(other, axis) else None for axis, size in enumerate(one.shape)]
    learns = learns and (one.dtype.is_floating_point or one.dtype.is_complex)
    alike = one.same_layout(other) and None not in shape
    resized = None if None not in shape and api.is_eager(t) else shape
    requires_grad = learns or one.requires_grad or other.requires_grad
    return api.tensor_like(
        t, first, resized, requires_grad=requires_grad, vague=not alike or one.vague, may_be=(first, second)
    )


def _run(pred: Any, true: Callable[..., Any], false: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    return (true if pred else false)(*operands)


class _Tie(torch.autograd.Function):
    """Passes `count` tensors through, and gives each of the rest a zero gradient."""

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
    results = _run(pred, true, false, operands)
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    tied = iter(
        _Tie.apply(
            len(tensors),
            *tensors,
            *[operand for operand in operands if getattr(operand, "requires_grad", False)],
        )
    )
    return tuple(next(tied) if isinstance(result, torch.Tensor) else result for result in results)
