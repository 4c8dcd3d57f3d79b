"""`scan`: a loop over the first axis, with a carry."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ... import pytree
from ...core import _torch
from ...core import plugin_api as api
from .op_helpers import return_fresh, row_like, stack_like

SCAN = torch.ops.higher_order.scan
spellings = api.ModelTable()
# An older `scan` leaves the scanned axis in front, and loses the gradient of a carry that starts without one.
_IS_MENDED = _torch.releases.RELEASE >= (2, 13)


def along(
    step: Callable[..., Any],
    combine_fn: Any,
    init: Any,
    xs: Any,
    dim: int,
    reverse: bool,
    puts_back: bool = True,
) -> Any:
    """Run the scan operator `step` along axis `dim` of `xs`, by moving that axis to the front.

    With `reverse` the axis is flipped too. The outputs are flipped back and, if `puts_back`, moved back.
    """
    leaves = pytree.tree_leaves(xs)
    if not leaves:
        return init, []
    if not all(isinstance(leaf, torch.Tensor) and -leaf.ndim <= dim < leaf.ndim for leaf in leaves):
        raise RuntimeError(f"Every leaf of scan's xs must be a tensor with an axis {dim}.")
    dim %= leaves[0].ndim
    if any(leaf.shape[dim] != leaves[0].shape[dim] or leaf.shape[dim] == 0 for leaf in leaves):
        raise RuntimeError(f"The leaves of scan's xs must have one size, above 0, along axis {dim}.")
    xs = pytree.tree_map(lambda x: x.movedim(dim, 0), xs) if dim else xs
    carry, ys = step(combine_fn, init, pytree.tree_map(lambda x: x.flip(0), xs) if reverse else xs, ())
    ys = pytree.tree_map_only(torch.Tensor, lambda y: y.flip(0), ys) if reverse else ys
    if dim and puts_back:
        ys = pytree.tree_map_only(torch.Tensor, lambda y: y.movedim(0, dim) if dim < y.ndim else y, ys)
    return carry, ys


def scan(combine_fn: Any, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False) -> Any:
    return along(SCAN, combine_fn, init, xs, dim, reverse)


def scan_to_front(combine_fn: Any, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False) -> Any:
    return along(SCAN, combine_fn, init, xs, dim, reverse, puts_back=False)


def scan_for(
    combine_fn: Any, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False, length: Any = None
) -> Any:
    """The polyfill of `scan` from torch 2.14, which adds `length`. Refuses zero steps, which torch allows."""
    tensors = [leaf for leaf in pytree.tree_leaves(xs) if isinstance(leaf, torch.Tensor)]
    sizes = [tensor.shape[dim] for tensor in tensors if -tensor.ndim <= dim < tensor.ndim]
    sizes += [] if length is None else [length]
    if any(type(size) is not int or size < 1 for size in sizes) or (length and sizes[0] != length):
        api.refuse("`scan` makes no step, or has a `length` that does not fit.")
    if tensors:
        return scan(combine_fn, init, xs, dim=dim, reverse=reverse)
    if length is None:
        return init, []
    if dim:
        api.refuse("`scan` is given a `dim`, but no tensor to scan.")
    steps = torch.zeros(length, dtype=torch.int64)
    return scan(lambda carry, _: combine_fn(carry, None), init, steps, dim=dim, reverse=reverse)


spellings.polyfill(_torch.torch_scan)(
    scan_for if _torch.releases.RELEASE >= (2, 14) else scan if _IS_MENDED else scan_to_front
)


@api.hookimpl
def treetrace_model(target: object) -> Any:
    return spellings.treetrace_model(target)


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    return _handler if op is SCAN else None


def _handler(
    t: api.Tracer, combine_fn: api.Variable, init: api.Variable, xs: api.Variable, extra: api.Variable
) -> api.Variable:
    (start, carry_structure), (rows, row_structure) = api.flatten(t, init), api.flatten(t, xs)
    if api.unpack(t, extra) or not all(
        api.is_tensor(leaf) or leaf.cls in (int, float, bool) for leaf in start
    ):
        raise _not_tensors()
    length = api.tensor_info(t, rows[0]).shape[0]
    row = api.unflatten(t, row_structure, [row_like(t, leaf) for leaf in rows])

    def step(t: api.Tracer, carry: api.Variable, x: api.Variable) -> api.Variable:
        pair = api.call(t, combine_fn, carry, x)
        if pair.cls not in (tuple, list) or len(api.unpack(t, pair)) != 2:
            raise api.BranchMismatch("scan's function must return a pair: the carry, and an output.")
        api.require_same_structure(
            t, carry_structure, api.flatten(t, api.unpack(t, pair)[0])[1], "scan's first carry and the next"
        )
        return api.make_tuple(api.unpack(t, pair))

    def trace_round(carries: list[api.Variable]) -> api.Subgraph:
        return api.speculate_subgraph(
            t,
            api.as_callable(t, step),
            [api.unflatten(t, carry_structure, carries), row],
            name="scan_graph",
            numbers_vary=True,
        )

    body, like = api.settle_carries(t, trace_round, start, "Two steps of scan")
    if not _IS_MENDED and any(
        api.requires_grad(t, last) > api.requires_grad(t, first) for first, last in zip(start, like)
    ):
        reason = "This release of torch loses the gradient through a carry of `scan` that starts without one."
        raise api.Unsupported(reason, "Make `init` require grad, or use torch 2.13 or later.")
    outputs = body.outputs[len(start) :]
    stacked = [output for output in outputs if api.is_tensor(output)]
    if any(not api.is_tensor(output) and output.cls is not type(None) for output in outputs):
        raise api.UnsupportedValue("An output of scan's function is not a tensor.")
    api.set_outputs(t, body, [*body.outputs[: len(start)], *stacked])
    like += [stack_like(t, output, length) for output in stacked]
    results = iter(
        api.call_higher_order(
            t, SCAN, [body, start, rows, body.captured], like, run=_run, for_compiler=_for_compiler
        )
    )
    leaves = [next(results) for _ in start] + [
        next(results) if api.is_tensor(output) else output for output in outputs
    ]
    return api.unflatten(t, body, leaves)


def _for_compiler(t: api.Tracer, body: api.Subgraph, *operands: Any) -> None:
    if not all(map(api.is_tensor, body.operands)):
        raise _not_tensors()
    return_fresh(t, body, "scan")


def _not_tensors() -> api.Unsupported:
    return api.UnsupportedValue(
        "scan carries something other than tensors.", "Close over what does not change."
    )


def _run(body: Callable[..., Any], carries: Any, xs: list[torch.Tensor], captured: tuple[Any, ...]) -> Any:
    count, steps = len(carries), []
    for row in zip(*[x.unbind() for x in xs]):
        results = body(*carries, *row, *captured)
        carries = results[:count]
        steps.append(results[count:])
    return *carries, *map(torch.stack, zip(*steps))
