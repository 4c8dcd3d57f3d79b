"""Models of `forward_ad`. The graph enters a real dual level, and torch's kernels carry the tangents."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch.autograd import forward_ad

from ...core import _torch
from ...core import plugin_api as api
from ...core.autograd_history import fake_tangent
from ...core.tensors import mode_switches
from ...core.tensors.inputs import meta_of
from ...variables import ConstantVariable, TensorVariable, TupleVariable, Variable
from ...variables.values import NONE

table = api.ModelTable()
_HINT = "Use torch.func.jvp."


def _has_level(t: api.Tracer) -> bool:
    return t.recording.modes.ambient.forward_ad or mode_switches.is_in_dual_level(t)


table.add(_torch.has_dual_level, lambda t: ConstantVariable(_has_level(t)))


@table.model(forward_ad.dual_level.__enter__)
def _enter(t: api.Tracer, self: Variable, /) -> Variable:
    mode_switches.begin_dual_level(t, _HINT)
    return ConstantVariable(0)


@table.model(forward_ad.dual_level.__exit__)
def _exit(t: api.Tracer, self: Variable, /, *exception: Variable) -> None:
    mode_switches.end_dual_level(t, _HINT)


def _require_level(t: api.Tracer, level: Variable | None, *tensors: Variable) -> list[Any]:
    is_usual = level in (None, NONE) and all(type(tensor) is TensorVariable for tensor in tensors)
    if not is_usual or not mode_switches.is_in_dual_level(t) or t.recording.in_subgraph:
        raise api.Unsupported("A dual tensor is used apart from the `dual_level` block of this call.", _HINT)
    return [meta_of(t, cast(TensorVariable, tensor)) for tensor in tensors]


def _view(t: api.Tracer, op: Any, args: list[Any], of: Any, needs_grad: bool) -> Variable:
    described = api.tensor_like(t, of, requires_grad=needs_grad, path_dependent=True)
    return api.call_opaque(t, op, args, returns=described, views=[of])


@table.model(forward_ad.make_dual)
def _make_dual(
    t: api.Tracer, tensor: Variable, tangent: Variable, *, level: Variable | None = None
) -> Variable:
    primal, slope = _require_level(t, level, tensor, tangent)
    if not primal.dtype.is_floating_point or (str(primal.shape), primal.dtype) != (
        str(slope.shape),
        slope.dtype,
    ):
        raise api.Unsupported("`make_dual` is given a tangent that is not like its real tensor.", _HINT)
    cast(TensorVariable, tangent).storage.constant = False
    _keep_unwritten(t, tensor, tangent)
    return _view(t, make_dual, [tensor, tangent], tensor, primal.requires_grad)


def _keep_unwritten(t: api.Tracer, *tensors: Any) -> None:
    """Refuse, at the end of the trace, if any of `tensors` is mutated from now until the dual level ends.

    Mutating a dual tensor changes its tangent too, which the trace does not follow.
    """
    first = len(t.recording.writes)

    def check() -> None:
        memories = {tensor.storage for tensor in tensors}
        end = mode_switches.end_of_dual_level(t, made)
        if any(at <= end and written.storage in memories for at, written, _ in t.recording.writes[first:]):
            raise api.Unsupported("A dual tensor or its tangent is written in place.", _HINT)

    made = t.recording.node_count
    t.heap.final_checks.append(check)


@table.model(forward_ad.unpack_dual)
def _unpack_dual(t: api.Tracer, tensor: Variable, *, level: Variable | None = None) -> Variable:
    if not _has_level(t) and level in (None, NONE):
        return TupleVariable(forward_ad.UnpackedDualTensor, (tensor, NONE))
    (meta,) = _require_level(t, level, tensor)
    found = fake_tangent(t, cast(TensorVariable, tensor), _HINT)
    primal, tangent = _view(t, primal_of, [tensor], tensor, meta.requires_grad), NONE
    if found is None:
        api.call_opaque(t, _require_no_tangent, [tensor])
    else:
        like = api.tensor_like(t, tensor, requires_grad=found.requires_grad, path_dependent=True)
        tangent = cast(Any, api.call_opaque(t, tangent_of, [tensor], returns=like))
        cast(TensorVariable, tangent).ambiguous = True  # It may be the one that `make_dual` was given.
        _keep_unwritten(t, tensor, tangent)
    return TupleVariable(forward_ad.UnpackedDualTensor, (primal, tangent))


def make_dual(tensor: torch.Tensor, tangent: torch.Tensor) -> Any:
    return forward_ad.make_dual(tensor, tangent)


def primal_of(dual: torch.Tensor) -> Any:
    return forward_ad.unpack_dual(dual).primal


def tangent_of(dual: torch.Tensor) -> Any:
    tangent = forward_ad.unpack_dual(dual).tangent
    api.holds(tangent is not None, "A tensor has no tangent.")
    return tangent


def _require_no_tangent(tensor: torch.Tensor) -> None:
    api.holds(forward_ad.unpack_dual(tensor).tangent is None, "A tensor has a tangent.")
