"""Polyfills that express each in-place collective as a functional collective and a copy, for compilers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ...core import _torch
from ...core import plugin_api as api

_ops = _torch.functional_collectives


def _require_dense(tensor: Any) -> None:
    if not tensor.is_contiguous():
        api.refuse("A collective works in place on a tensor that is not contiguous.")


def _all_reduce(size: int, tensor: Any, group: str, op: str = "sum") -> None:
    _require_dense(tensor)
    tensor.copy_(_ops.wait_tensor(_ops.all_reduce(tensor, op, group)))


def _broadcast(size: int, tensor: Any, group: str, group_src: int) -> None:
    _require_dense(tensor)
    tensor.copy_(_ops.wait_tensor(_ops.broadcast(tensor, group_src, group)))


def _flat(*tensors: Any) -> Any:
    return torch.cat([x.reshape(-1) for x in tensors]) if tensors[1:] else tensors[0].contiguous().view(-1)


def _fill(outputs: Any, started: Any) -> None:
    sizes, done = [output.numel() for output in outputs], _ops.wait_tensor(started)
    if sum(sizes) != done.numel() or any(output.dtype is not done.dtype for output in outputs):
        api.refuse("The output of a collective does not fit its input.")
    for output, part in zip(outputs, done.split(sizes)):
        output.copy_(part.view(output.shape))


def _require_alike(size: int, tensors: Any, like: Any) -> None:
    if len(tensors) != size or any(tensor.shape != like.shape for tensor in tensors):
        api.refuse("A collective is given tensors of several shapes, which a compiler cannot take.")


def _all_gather_single(size: int, output_tensor: Any, input_tensor: Any, group: str) -> None:
    _fill([output_tensor], _ops.all_gather_into_tensor(_flat(input_tensor), size, group))


def _all_gather(size: int, tensor_list: Any, tensor: Any, group: str) -> None:
    _require_alike(size, tensor_list, tensor)
    _fill(tensor_list, _ops.all_gather_into_tensor(_flat(tensor), size, group))


def _reduce_scatter_single(size: int, output: Any, input: Any, group: str, op: str = "sum") -> None:
    _fill([output], _ops.reduce_scatter_tensor(_flat(input), op, size, group))


def _reduce_scatter(size: int, output: Any, input_list: Any, group: str, op: str = "sum") -> None:
    _require_alike(size, input_list, output)
    _fill([output], _ops.reduce_scatter_tensor(_flat(*input_list), op, size, group))


def _all_to_all_single(
    size: int,
    output: Any,
    input: Any,
    group: str,
    output_split_sizes: Any = None,
    input_split_sizes: Any = None,
) -> None:
    taken = list(output_split_sizes or [len(output) // size] * size)
    given = list(input_split_sizes or [len(input) // size] * size)
    _fill([output], _ops.all_to_all_single(input.contiguous(), taken, given, group).view(-1))


def _all_to_all(size: int, output_tensor_list: Any, input_tensor_list: Any, group: str) -> None:
    taken, given = ([x.numel() for x in tensors] for tensors in (output_tensor_list, input_tensor_list))
    _fill(output_tensor_list, _ops.all_to_all_single(_flat(*input_tensor_list), taken, given, group))


_FORMS: dict[str, Callable[..., None]] = {
    "all_reduce": _all_reduce,
    "broadcast": _broadcast,
    "all_gather": _all_gather,
    "all_gather_single": _all_gather_single,
    "all_gather_into_tensor": _all_gather_single,
    "reduce_scatter": _reduce_scatter,
    "reduce_scatter_single": _reduce_scatter_single,
    "reduce_scatter_tensor": _reduce_scatter_single,
    "all_to_all": _all_to_all,
    "all_to_all_single": _all_to_all_single,
}


def _rank_in(name: str, rank: int) -> int:
    return dist.get_group_rank(_torch.group_named(name), rank)


def _variable(t: api.Tracer, value: Any) -> api.Variable:
    if isinstance(value, list | tuple):
        return api.make_tuple([_variable(t, part) for part in value])
    return value if isinstance(value, api.Variable) else api.from_python(t, value)


def emit(t: api.Tracer, name: str, operands: dict[str, Any]) -> bool:
    """Trace the functional form of the collective `name` into the graph. Returns False if it has none."""
    given = {key: value for key, value in operands.items() if key != "async_op" and value is not None}
    if "op" in given:
        given["op"] = getattr(given["op"], "name", "").lower()
    if type(given.get("src")) is int:
        given["group_src"] = api.query(t, _rank_in, given["group"], given.pop("src"))
    named = {key: _variable(t, value) for key, value in given.items()}
    tensors = [leaf for value in named.values() for leaf in api.flatten(t, value)[0] if api.is_tensor(leaf)]
    if name not in _FORMS or given.get("op") in ("", "premul_sum") or "src" in given:
        return False
    if any(api.tensor_info(t, tensor).dtype.is_complex for tensor in tensors):
        return False
    api.call(t, _FORMS[name], api.query(t, _torch.group_size_by_name, given["group"]), **named)
    return True
