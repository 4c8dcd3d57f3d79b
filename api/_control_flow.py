"""The control-flow operators `cond`, `while_loop`, `scan` and `map`.

In a trace each is one node. Called eagerly, each first traces its functions, to raise what a capture would.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch

from . import _plugins, pytree
from ._entry import presenting
from .core import standalone
from .core.capture import Capture
from .core.process import collector
from .core.signatures import underlying

_MOST_INSPECTIONS = 32
_inspected: collections.deque[tuple[Any, Capture]] = collections.deque(maxlen=_MOST_INSPECTIONS)
collector.before_full_collections(_inspected.clear)  # Their guards hold the program's classes and functions.


@presenting
def _inspect(op: Callable[..., Any], body: Any, *args: Any, **kwargs: Any) -> None:
    """Trace an eager call of `op` to raise any refusal, so that code which works eagerly also captures."""
    function, plugins = underlying(body)[0], _plugins.current()
    key = op, function and function.__code__, plugins
    if not any(
        known == key and capture.check(*args, **kwargs) for known, capture in reversed(tuple(_inspected))
    ):
        _inspected.append(
            (key, standalone.capture(op, args, kwargs, None, plugins, same_signature=False, eager=True))
        )


def _rebuilt(tree: Any) -> Any:
    """The leaves of `tree` in new containers, as a trace gives them, since a graph passes only leaves."""
    return pytree.tree_map(lambda leaf: leaf, tree)


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`, with both branches kept in a graph.

    The branches must give alike results, and change nothing that was made outside them.
    """
    _inspect(
        cond,
        true_fn,
        torch.tensor(bool(pred)) if isinstance(pred, bool | int | float) else pred,
        true_fn,
        false_fn,
        operands,
    )
    result = (true_fn if pred else false_fn)(*operands)
    return _rebuilt(result) if isinstance(pred, torch.Tensor) else result


def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Any
) -> tuple[Any, ...]:
    """Replace the carries by `body_fn(*carries)` while `cond_fn(*carries)` holds, and return them."""
    _inspect(while_loop, body_fn, cond_fn, body_fn, carried_inputs)
    carries: tuple[Any, ...] = _rebuilt(tuple(carried_inputs))
    while cond_fn(*carries):
        result = body_fn(*carries)
        carries = _rebuilt(tuple(result) if isinstance(result, tuple | list) else (result,))
    return carries


def _rows(xs: Any) -> list[Any]:
    leaves, structure = pytree.tree_flatten(xs)
    return [structure.unflatten(row) for row in zip(*[leaf.unbind() for leaf in leaves])]


def _stacked(trees: list[Any]) -> Any:
    return pytree.tree_map(lambda *leaves: None if leaves[0] is None else torch.stack(leaves), *trees)


def _scan_rows(combine_fn: Callable[..., Any], carry: Any, xs: Any, extra: Any) -> tuple[Any, Any]:
    outputs = []
    for row in _rows(xs):
        carry, output = combine_fn(_rebuilt(carry), row)
        outputs.append(output)
    return _rebuilt(carry), _stacked(outputs)


def scan(
    combine_fn: Callable[..., Any], init: Any, xs: Any, *, dim: int = 0, reverse: bool = False
) -> tuple[Any, Any]:
    """Fold `combine_fn(carry, x) -> (carry, y)` over the slices of `xs`.

    Returns the last carry, and the ys stacked.
    """
    from .plugins.higher_order.scan import along

    _inspect(scan, combine_fn, combine_fn, init, xs, dim=dim, reverse=reverse)
    return along(_scan_rows, combine_fn, init, xs, dim, reverse)  # type: ignore[no-any-return]


def map(f: Callable[..., Any], xs: Any, *args: Any) -> Any:
    """Stack `f(x, *args)` for each slice `x` of `xs` along its first axis."""
    _inspect(map, f, f, xs, *args)
    return _stacked([f(row, *args) for row in _rows(xs)])
