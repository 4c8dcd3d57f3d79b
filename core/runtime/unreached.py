"""Keeping a backward pass out of history that plain Python's would not reach.

A compiled node has an edge to every input, and the engine follows an edge even if its gradient is None.
torch's own nodes only pass that on. But a Function would run on zeros, and a hook would be called.
All is hooked during the pass, which spares the usual call.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import attrs
import torch

from .. import _torch


def is_compiled(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def hide_none(starts: Iterable[Any], is_unreached: bool) -> None:
    """These nodes get None. Unless `is_unreached`, they would in plain Python too."""
    pending, seen = list(starts), set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if is_compiled(node) or (
            is_unreached and isinstance(node, torch.autograd.function.BackwardCFunction)
        ):
            handle = node.register_prehook(
                functools.partial(skip_if_given_nothing, is_unreached=is_unreached)
            )
            _torch.execution_engine.queue_callback(handle.remove)
        elif is_unreached and hasattr(node, "variable"):
            _mute_for_none(node.variable)
        else:
            pending += [following for following, _ in node.next_functions]


def meets_a_function(starts: Iterable[Any]) -> bool:
    """Whether a None that these nodes get would come to a Function, which takes it for zeros."""
    pending, seen = list(starts), set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction) and not is_compiled(node):
            return True
        seen.add(node)
        pending += [following for following, _ in node.next_functions]
    return False


def skip_if_given_nothing(incoming: Any, is_unreached: bool = False) -> None:
    if any(gradient is not None for gradient in incoming):
        return
    node = _torch.current_autograd_node()
    node.is_unreached = is_unreached
    hide_none([following for following, _ in node.next_functions], is_unreached)
    _torch.skip_next_backward(node)


@attrs.define
class _Brought:
    is_gradient: bool = False

    def __call__(self, gradient: Any) -> None:
        self.is_gradient = gradient is not None


def _mute_for_none(leaf: torch.Tensor) -> None:
    """Until the end of this pass. Another way to the leaf may still bring a gradient."""
    before, after = _torch.hook_tables(leaf)
    if not (before or after) or any(type(hook) is _Brought for hook in before.values()):
        return
    handle = leaf.register_hook(brought := _Brought())

    def on_gradient(hook: Any, gradient: Any) -> Any:
        return None if gradient is None else hook(gradient)

    def on_accumulated(hook: Any, tensor: torch.Tensor) -> Any:
        return hook(tensor) if brought.is_gradient else None

    muted = [
        (table, key, hook, functools.partial(guarded, hook))
        for table, guarded in ((before, on_gradient), (after, on_accumulated))
        for key, hook in table.items()
        if (table is after or key != handle.id) and not _torch.counts_gradients(hook)
    ]
    for table, key, _, quiet in muted:
        table[key] = quiet

    def restore() -> None:
        handle.remove()
        for table, key, hook, _ in muted:
            if key in table:
                table[key] = hook

    _torch.execution_engine.queue_callback(restore)
