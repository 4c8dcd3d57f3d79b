"""FSDP2's forward hooks.

Gathering and freeing parameters is a node, which runs the real hook with no arguments. What the hook does to
a module's arguments and results is torch's own code, traced.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch

from ...core import _torch
from ...core import plugin_api as api

_HINT = "Use `compile`, or trace each block before you shard it."
_NO_BACKWARD = "A backward pass reaches a parameter that FSDP has gathered."
_OPEN: api.Note[int | None] = api.Note(None)  # How many sharded modules are running. None before the first.
_IS_STEERED = api.Note(False)


def model_for(target: Any) -> api.Model | None:
    home = target.__globals__.get("__name__") if inspect.isfunction(target) else None
    if not str(home).startswith("torch.distributed.fsdp."):
        return None
    if target.__name__ == "_get_fsdp_state":
        return _steer
    if "disable" not in target.__code__.co_names:  # Each hook is in a wrapper that hides it from Dynamo.
        return None
    return functools.partial(_hook, _torch.ShardedUnit.hook_kind(target))


def _steer(t: api.Tracer, module: api.Variable, /) -> api.Variable:
    """Each method that FSDP gives a module starts so. In the trace it would see the state before the call."""
    _IS_STEERED.set(t, True)
    if _OPEN.get(t) is not None:
        raise api.Unsupported("FSDP is steered in a call that also runs its hooks.", _HINT)
    return api.call(t, _torch.sharding_state_of, module)


def _hook(kind: str | None, t: api.Tracer, /, *args: api.Variable, **kwargs: api.Variable) -> api.Variable:
    refusal = api.Unsupported("A hook of FSDP gathers and frees the memory of parameters.", _HINT)
    if kind is None or kwargs or api.may_break(t) or api.in_subgraph(t) or _IS_STEERED.get(t):
        raise refusal
    api.eager_only(t, refusal)
    state, depth = args[0], (_OPEN.get(t) or 0) - (kind == "after")
    _OPEN.set(t, depth + (kind == "before"))
    layout = api.to_python(t, api.query(t, _layout, state, depth == 0))
    if isinstance(layout, str):
        raise api.Unsupported(f"{layout}, so its hooks cannot be captured.", _HINT)
    forms, reshards = layout
    if kind == "after":
        api.call_opaque(t, reshard, [state, reshards], random=True)
        return api.call(t, _after, state, reshards, args[3])
    blank = api.call(t, torch.empty, ())
    like = [
        api.tensor_like(
            t,
            blank,
            [api.from_python(t, size) for size in shape],
            dtype=dtype,
            device=device,
            requires_grad=learns,
            is_parameter=True,
        )
        for shape, dtype, device, learns in forms
    ]
    gathered = api.call_opaque(t, gather, [state], returns=api.make_tuple(like), random=True)
    return api.call(t, _before, state, gathered, *args[2:])


def _layout(state: Any, is_outermost: bool) -> Any:
    return _torch.ShardedUnit(state).layout(is_outermost)


def gather(state: Any) -> tuple[torch.Tensor, ...]:
    return _torch.ShardedUnit(state).gather()


def reshard(state: Any, expected: tuple[bool, ...]) -> None:
    if _torch.ShardedUnit(state).reshard() != expected:
        raise api.Unsupported("FSDP has chosen another root than the trace did.", _HINT)


def _refuse_backward(t: api.Tracer, has_effects: bool) -> None:
    raise api.UnsupportedCall(_NO_BACKWARD, "Return the loss, and differentiate it outside.")


gather.before_backward = _refuse_backward  # type: ignore[attr-defined]


def _before(state: Any, gathered: Any, args: Any, kwargs: Any) -> Any:
    unit = _torch.ShardedUnit(state)
    unit.put(gathered)
    if unit.device.type != "cpu":  # The root would move its arguments, and copy their containers.
        leaves = [
            part for arg in (*args, *kwargs.values()) for part in (arg if type(arg) is tuple else [arg])
        ]
        if any(
            isinstance(x, tuple | list | dict) or getattr(x, "device", unit.device) != unit.device
            for x in leaves
        ):
            api.refuse("A sharded module is given a container, or a tensor on another device.")
    return unit.prepared(args, kwargs)


def _after(state: Any, reshards: Any, output: Any) -> Any:
    unit = _torch.ShardedUnit(state)
    unit.put([shard if is_back else None for shard, is_back in zip(unit.shards(), reshards)])
    return unit.finished(output)
