"""`torch.vmap`. The body is traced for one example, and torch's vmap batches that subgraph."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch

from ... import pytree
from ...core import _torch
from ...core import plugin_api as api
from .nesting import under
from .op_helpers import row_like, stack_like

_PLAIN_LEAVES = torch.Tensor, int, float, str, types.NoneType, types.FunctionType, torch.dtype, torch.device


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    return _handler if op is _torch.vmap_impl else None


def _spread(axes: Any, tree: Any) -> list[Any]:
    """An axis for each leaf of `tree`, from axes that are given for some of its subtrees."""
    given, prefix = pytree.tree_flatten(
        tuple(axes) if isinstance(axes, list) and isinstance(tree, tuple) else axes
    )
    return [
        axis for axis, subtree in zip(given, prefix.flatten_up_to(tree)) for _ in pytree.tree_leaves(subtree)
    ]


def _is_plain(tree: Any) -> bool:
    if isinstance(tree, tuple | list | dict):
        return all(map(_is_plain, tree.values() if isinstance(tree, dict) else tree))
    return isinstance(tree, _PLAIN_LEAVES)


def _require_torchs_rules(t: api.Tracer, tree: api.Variable) -> None:
    """Refuse if `tree` holds unusual objects and a library has extended vmap.

    The trace flattens containers as torch does, and the library may batch its own in another way.
    """
    if not api.known_truth(t, api.call(t, _is_plain, tree)):
        if api.known_truth(t, api.query(t, _torch.patches.is_vmap_extended)):
            raise api.Unsupported(
                "A library has extended vmap, and may batch this object itself.",
                "Pass tensors, or dicts of them.",
            )


def _mapped_axes(in_dims: Any, args: Any) -> list[Any]:
    axes, sizes = _spread(in_dims, args), []
    for index, (axis, leaf) in enumerate(zip(axes, pytree.tree_leaves(args))):
        if axis is not None:
            if not (
                isinstance(leaf, torch.Tensor) and isinstance(axis, int) and -leaf.ndim <= axis < leaf.ndim
            ):
                raise ValueError(f"vmap: the in_dim {axis!r} does not fit input {index}")
            axes[index] = axis % leaf.ndim
            sizes.append(leaf.shape[axis])
    if not sizes or any(size != sizes[0] for size in sizes):
        raise ValueError("vmap: Expected all tensors to have the same size in the mapped dimension")
    return axes


def _handler(
    t: api.Tracer,
    func: api.Variable,
    in_dims: api.Variable,
    out_dims: api.Variable,
    randomness: api.Variable,
    chunk_size: api.Variable,
    /,
    *args: api.Variable,
    **kwargs: api.Variable,
) -> api.Variable:
    _require_torchs_rules(t, api.make_tuple(args))
    leaves, structure = api.flatten(t, api.make_tuple(args))
    axes = api.to_python(t, api.call(t, _mapped_axes, in_dims, api.make_tuple(args)))
    mapped = [(leaf, axis) for leaf, axis in zip(leaves, axes) if axis is not None]

    def one_example(t: api.Tracer, *rows: api.Variable) -> api.Variable:
        rest = iter(rows)
        return api.call(
            t,
            func,
            *api.unpack(
                t,
                api.unflatten(
                    t, structure, [leaf if axis is None else next(rest) for leaf, axis in zip(leaves, axes)]
                ),
            ),
            **kwargs,
        )

    # A batched tensor reports `requires_grad=False`, so in the body that flag is only known at run time.
    rows = [row_like(t, leaf, axis, path_dependent=api.requires_grad(t, leaf)) for leaf, axis in mapped]
    with under("vmap"):
        body = api.speculate_subgraph(t, api.as_callable(t, one_example), rows, name="vmap_body")
    if not all(map(api.is_tensor, body.outputs)):
        raise api.UnsupportedValue("A result of vmap's function is not a tensor.")
    _require_torchs_rules(t, results := api.unflatten(t, body, body.outputs))
    placed = api.to_python(t, api.call(t, _spread, out_dims, results))
    length, like = api.tensor_info(t, mapped[0][0]).shape[mapped[0][1]], []
    for output, axis in zip(body.outputs, placed):
        stacked = (
            output
            if axis is None
            else stack_like(t, output, length, axis % (len(api.tensor_info(t, output).shape) + 1))
        )
        given = [] if api.is_fresh(body, output) else [leaf for leaf, _ in mapped]
        like.append(api.tensor_like(t, stacked, path_dependent=True, may_be=given))
    settings = (
        tuple(axis for _, axis in mapped),
        tuple(placed),
        api.to_python(t, randomness),
        api.to_python(t, chunk_size),
    )
    return api.unflatten(
        t,
        body,
        api.call_higher_order(
            t, vmap, [body, tuple(leaf for leaf, _ in mapped), body.captured, *settings], like
        ),
    )


def vmap(
    body: Callable[..., Any],
    mapped: Any,
    captured: Any,
    in_dims: Any,
    out_dims: Any,
    randomness: str,
    chunk_size: int | None,
) -> Any:
    batched = torch.vmap(
        lambda *rows: tuple(body(*rows, *captured)),
        tuple(in_dims),
        tuple(out_dims),
        randomness,
        chunk_size=chunk_size,
    )
    return batched(*mapped)
