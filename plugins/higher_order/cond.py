"""`cond`, and an `if` on a tensor's value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...core import plugin_api as api
from .carries import return_plainly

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
        api.require_joinable(
            t, *pairs[index], "The branches of cond", lambda index=index: api.output_path(t, true, index)
        )  # type: ignore[misc]
    for side in true, false:
        with api.extending(t, side):
            values = [side.outputs[index] for index in varying] or [api.call(t, torch.zeros, ())] * (
                not api.is_eager(t)
            )
        return_plainly(t, side, values, "branch")
    learns = api.grad_enabled(t) and any(
        api.requires_grad(t, value) for value in (*true.captured, *false.captured)
    )
    like = [_either(t, *pairs[index], learns and zero_gradients) for index in varying]
    if not api.is_eager(t):
        _require_faithful(t, true, false, like, one_sided=learns and not zero_gradients)
    run = _run_with_zero_gradients if learns and zero_gradients else _run
    results = dict(
        zip(
            varying,
            api.call_higher_order(
                t, COND, [pred, true, false, api.share_captured(true, false)], like, run=run
            ),
        )
    )
    return [results.get(index, pair[0]) for index, pair in enumerate(pairs)]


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
