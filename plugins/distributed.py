"""`torch.distributed`: synchronous collectives as nodes in program order, and guarded ranks and sizes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ..core import plugin_api as api

_QUESTIONS = "get_rank", "get_world_size", "is_initialized"
# Each of these writes into its first argument, and into nothing else.
_COLLECTIVES = "all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_single", "broadcast"


@api.hookimpl
def treetrace_model(target: object) -> api.Model | None:
    name = target.__name__ if inspect.isfunction(target) else ""
    if name in _QUESTIONS + _COLLECTIVES and getattr(dist, name, None) is target:
        return (_question if name in _QUESTIONS else _collective)(getattr(dist, name))
    return None


def _bind(
    t: api.Tracer, function: Callable[..., Any], args: Any, kwargs: dict[str, api.Variable]
) -> dict[str, api.Variable]:
    try:
        return inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError as mismatch:
        raise api.error(t, TypeError, f"{function.__name__}() {mismatch}") from None


def _question(function: Callable[..., Any]) -> api.Model:
    def model(t: api.Tracer, /, *args: api.Variable, **kwargs: api.Variable) -> api.Variable:
        groups = _bind(t, function, args, kwargs).values()
        return api.query(
            t, function, *[group if group.source else api.to_python(t, group) for group in groups]
        )

    return model


def _collective(function: Callable[..., Any]) -> api.Model:
    def model(t: api.Tracer, /, *args: api.Variable, **kwargs: api.Variable) -> api.Variable:
        name, given = function.__name__, _bind(t, function, args, kwargs)
        if "async_op" in given and api.known_truth(t, given["async_op"]) is not False:
            raise api.Unsupported(f"`{name}` is asynchronous.", "Leave out async_op=True.")
        reason = f"`{name}` must run in the same order on every rank, and a compiler may move or drop it."
        hint = 'Use `trace` with backend="eager", or call it outside the traced function.'
        api.eager_only(t, api.Unsupported(reason, hint))
        written = api.flatten(t, next(iter(given.values())))[0]
        result = api.call_opaque(t, function, args, kwargs, writes=written)
        if api.grad_enabled(t) and any(api.requires_grad(t, value) for value in given.values()):
            for tensor in written:  # Some collectives give their output a history, and some do not.
                if api.is_tensor(tensor) and not api.requires_grad(t, tensor):
                    api.written_in_place(
                        t, tensor, api.tensor_like(t, tensor, requires_grad=True, vague=True)
                    )
        return result

    return model
