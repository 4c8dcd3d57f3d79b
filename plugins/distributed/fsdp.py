"""Models of FSDP2's forward hooks.

Gathering or freeing parameters becomes a node, which runs the real hook with no arguments. What the hook does
to a module's arguments and results is torch's own code, traced.
"""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

import torch

from ...core import _torch
from ...core import plugin_api as api

_HINT = "Use `compile`, or trace each block before you shard it."
_NO_BACKWARD = "A backward pass reaches a parameter that FSDP has gathered."
_STEERED = "A method of FSDP's, or `state_dict`, is used in a call that also runs FSDP's hooks."
_ROOTS: api.Note[Any] = api.Note(None)  # States of the root modules that have run. None before any hook.
_GATHERED: api.Note[Any] = api.Note(None)  # For each FSDP state: the parameters it gathered last.
_IS_STEERED = api.Note(False)
_RESHARDING = torch.nn.Module.state_dict, torch.nn.Module.load_state_dict


def model_for(target: Any) -> api.Model | None:
    if not inspect.isfunction(target):
        return None
    if target in _RESHARDING:
        twin = types.FunctionType(target.__code__, target.__globals__, None, target.__defaults__)
        twin.__kwdefaults__ = target.__kwdefaults__
        return functools.partial(_before_any_hook, twin)
    if not str(target.__globals__.get("__name__")).startswith("torch.distributed.fsdp."):
        return None
    if target.__name__ == "_get_fsdp_state":  # Each method that FSDP gives a module starts with it.
        return _steer
    if "disable" not in target.__code__.co_names:  # Each hook is in a wrapper that hides it from Dynamo.
        return None
    return functools.partial(_hook, _torch.ShardedUnit.hook_kind(target))


def _before_any_hook(
    function: Any, t: api.Tracer, /, *args: api.Variable, **kwargs: api.Variable
) -> api.Variable:
    """Trace `function`, but refuse if one of FSDP's hooks has already run in this call.

    The trace knows FSDP's state only as it was before the call.
    """
    if _ROOTS.get(t) is not None:
        raise api.Unsupported(_STEERED, _HINT)
    return api.call(t, function, *args, **kwargs)


def _steer(t: api.Tracer, module: api.Variable, /) -> api.Variable:
    _IS_STEERED.set(t, True)
    return _before_any_hook(_torch.sharding_state_of, t, module)


def _hook(kind: str | None, t: api.Tracer, /, *args: api.Variable, **kwargs: api.Variable) -> api.Variable:
    refusal = api.Unsupported("A hook of FSDP gathers and frees the memory of parameters.", _HINT)
    if kind is None or kwargs or api.may_break(t) or api.in_subgraph(t):
        raise refusal
    if _IS_STEERED.get(t):
        raise api.Unsupported(_STEERED, _HINT)
    api.eager_only(t, refusal)
    state, roots = args[0], _noted(t, _ROOTS)
    layout = api.to_python(t, api.query(t, _layout, state, *roots))
    if isinstance(layout, str):
        raise api.Unsupported(f"{layout}, so FSDP's hooks cannot be captured.", _HINT)
    is_root, forms, reshards = layout
    _ROOTS.set(t, api.make_tuple([*roots, state] if is_root and state not in roots else roots))
    if kind == "after":
        api.call_opaque(t, reshard, [state, reshards], random=True)
        return api.call(t, _after, state, reshards, args[3])
    _require_own_parameters(t, state)
    like = api.make_tuple([_parameter_like(t, *form) for form in forms])
    rules = api.OpRules(before_backward=_refuse_backward)
    gathered = api.call_opaque(t, gather, [state, forms], returns=like, random=True, rules=rules)
    _GATHERED.set(t, gathered, state)  # type: ignore[arg-type]
    return api.call(t, _before, state, gathered, *args[2:])


def _noted(t: api.Tracer, note: api.Note[Any], about: Any = None) -> list[api.Variable]:
    return api.unpack(t, note.get(t, about) or api.make_tuple(()))


def _layout(state: Any, *roots: Any) -> Any:
    return _torch.ShardedUnit(state).layout(roots)


def _require_own_parameters(t: api.Tracer, state: api.Variable) -> None:
    """Refuse if a parameter of the sharded module has been replaced by a tensor that is not FSDP's.

    Whether the hook would overwrite such a tensor depends on what is gathered already.
    """
    unit = api.call(t, _torch.ShardedUnit, state)

    def listed(method: str) -> list[api.Variable]:
        return api.unpack(t, api.call(t, api.get_attribute(t, unit, method)))

    others = {*listed("held")} - {*listed("shards"), *_noted(t, _GATHERED, state)}
    if others and others - {*listed("wholes")}:
        raise api.Unsupported("A parameter has been replaced since FSDP sharded it.", _HINT)


def _parameter_like(t: api.Tracer, shape: Any, dtype: Any, device: Any, needs_grad: bool) -> api.Variable:
    blank, sizes = api.call(t, torch.empty, ()), [api.from_python(t, size) for size in shape]
    return api.tensor_like(
        t, blank, sizes, dtype=dtype, device=device, requires_grad=needs_grad, is_parameter=True
    )


def gather(state: Any, forms: Any) -> tuple[torch.Tensor, ...]:
    found = _torch.ShardedUnit(state).gather()
    if tuple((part.shape, part.dtype, part.device, part.requires_grad) for part in found) != forms:
        raise api.GraphFailed("FSDP has gathered other parameters than the trace expects.", _HINT)
    return found


def reshard(state: Any, expected: tuple[bool, ...]) -> None:
    if _torch.ShardedUnit(state).reshard() != expected:
        raise api.GraphFailed("FSDP has freed other parameters than the trace expects.", _HINT)


def _refuse_backward(t: api.Tracer, has_effects: bool) -> None:
    raise api.UnsupportedCall(_NO_BACKWARD, "Return the loss, and differentiate it outside.")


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
