"""Follows a traced backward pass into the autograd history that an input has from before the call.

Python's state is only changed once the graph has run, so no Python code may run in that history.
"""

from __future__ import annotations

import functools
import gc
from collections import OrderedDict
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ...core import _torch
from ...core import plugin_api as api
from ...core.tensors.inputs import meta_of
from ...variables import TensorVariable
from ...variables.values import NONE

_HINT = "Compute the loss in the same call, or differentiate it outside."


def leaves_behind(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """The leaves that a backward pass from the real `tensor` reaches.

    None if a Function's backward or a hook for saved tensors would run on the way.
    """
    leaves, seen, pending = list[torch.Tensor](), set(), [tensor.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if _torch.runs_python(node):
            return None
        leaves += [node.variable] if hasattr(node, "variable") else ()
        pending += [following for following, _ in node.next_functions]
    return leaves


def hooks_ever_registered() -> int:
    return RemovableHandle.next_id


def _has_loose_hooks() -> bool:
    """Whether a hook on any tensor or `grad_fn` may be alive in this process.

    The only sign of one is its OrderedDict of hooks, which only C++ holds, so this searches the heap.
    """
    gc.collect()
    tables = [
        found
        for found in gc.get_objects()
        if type(found) is OrderedDict
        and found
        and all(type(key) is int and callable(hook) for key, hook in found.items())
    ]
    namespaces = [holder for holder in gc.get_referrers(*tables) if type(holder) is dict] if tables else []
    modules = [x for x in gc.get_objects() if issubclass(type(x), torch.nn.Module)] if tables else []
    held = {id(value) for namespace in (*namespaces, *map(vars, modules)) for value in namespace.values()}
    return any(id(table) not in held for table in tables)


def follow(t: api.Tracer, tensors: list[TensorVariable]) -> list[TensorVariable]:
    """The leaves in the earlier autograd history of `tensors`, the outside tensors that a pass has reached.

    Refuses if Python code may run in that history.
    """
    refusal = functools.partial(api.UnsupportedCall, hint=_HINT)
    reason = f"A backward pass reaches `{tensors[0].source}`, which has a history from before the call."
    if t.options.may_break:  # A break costs less than a walk of the history in each call.
        raise refusal(reason)
    api.eager_only(t, refusal(reason))
    found = [api.query(t, leaves_behind, tensor) for tensor in tensors]
    if NONE in found or (api.to_python(t, api.query(t, hooks_ever_registered)) and _has_loose_hooks()):
        raise refusal(f"{reason} A hook, a checkpoint or an autograd.Function may run in it.")
    leaves: list[Any] = [leaf for listed in found for leaf in api.unpack(t, listed)]
    for leaf in leaves:
        meta_of(t, leaf)

    def require_no_retained_gradient() -> None:
        for value in list(t.heap.outside.values()):
            if type(value) is TensorVariable and _torch.TensorBase.grad in (value.slots or ()):
                if api.known_truth(t, api.query(t, _torch.TensorBase.retains_grad.__get__, value)):
                    raise refusal(f"{reason} It may change the gradient that `{value.source}` retains.")

    t.heap.final_checks.append(require_no_retained_gradient)
    return leaves
