"""`copy.deepcopy` of a tensor. torch copies each storage once, so tensors that shared one still do."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import torch

from ...core import plugin_api as api
from ...variables import ObjectVariable, TensorVariable

table = api.ModelTable()
# For each deepcopy memo: the tensors copied with it, keyed by their memory.
_COPIED: api.Knowledge[dict[object, TensorVariable]] = api.Knowledge(lambda t: {})


class _Storages:
    """Stands in for torch's table of copied storages in a deepcopy memo.

    It may not leave the trace, since a real `deepcopy` could not use it.
    """


def _keep_inside(t: api.Tracer, storages: ObjectVariable) -> NoReturn:
    raise api.Unsupported("The memo of a deep copy of tensors leaves the trace.", "Copy them in one call.")


table.represent(api.VariableKind(rebuild=_keep_inside), _Storages)


def _require_own_memory(tensor: torch.Tensor, memo: dict[Any, Any]) -> None: ...


@table.model(_require_own_memory)
def _own_memory(t: api.Tracer, tensor: TensorVariable, memo: ObjectVariable, /) -> None:
    if memo.source is not None:
        raise api.Unsupported("A tensor is deep-copied with a memo from outside.", "Copy them in one call.")
    copied, memory = _COPIED.of(t, memo), api.memory_key(t, tensor)
    others = {key for key, other in copied.items() if other is not tensor}
    if others and (memory is None or others & {memory, None}):
        raise api.Unsupported("Tensors that may share memory are deep-copied together.", "Clone each one.")
    copied[memory] = tensor


@table.polyfill(torch.Tensor.__deepcopy__)
def _deep_copy(self: Any, memo: dict[Any, Any], /) -> Any:
    if not self.is_leaf:
        raise RuntimeError(
            "Only Tensors created explicitly by the user (graph leaves) "
            "support the deepcopy protocol at the moment."
        )
    if self._base is not None or not self.is_contiguous():
        api.refuse("A view is deep-copied, which would copy all that it is a view of.")
    _require_own_memory(self, memo)
    memo["torch"] = _Storages()
    made = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
    if self.grad is not None:
        made.grad = copy.deepcopy(self.grad, memo)
    vars(made).update(copy.deepcopy(vars(self), memo))
    return made
