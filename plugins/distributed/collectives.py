"""Records each collective as a node, in program order. A compiler gets torch's functional ones instead."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist

from ...core import _torch
from ...core import plugin_api as api
from . import functional, groups

# Each collective, with the arguments that it writes.
_WRITES = {
    **dict.fromkeys(["all_reduce", "broadcast", "reduce", "scatter", "recv", "irecv"], "tensor"),
    **dict.fromkeys(["all_gather_into_tensor", "all_gather_single"], "output_tensor"),
    **dict.fromkeys(["reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"], "output"),
    **dict.fromkeys(["send", "isend", "barrier"], ""),
    "all_gather": "tensor_list",
    "all_to_all": "output_tensor_list",
    "all_to_all_single": "output",
    "gather": "gather_list",
}
_HINT = "Use `treetrace.trace`, or call it outside the traced function."


def wait(handle: Any, *written: torch.Tensor) -> None:
    handle.wait()


def _wait(t: api.Tracer, work: api.Variable, /, *args: api.Variable, **kwargs: api.Variable) -> api.Variable:
    """The model of `Work.wait`: adds a node that waits for an asynchronous collective of this call.

    `work` is a Variable that wraps the real handle and the tensors that the collective writes.
    """
    if (contents := api.unbox(work)) is None or args or kwargs:
        raise api.Unsupported("A collective from outside is waited for, or one with a timeout.")
    handle, *written = api.unpack(t, contents)
    api.call_opaque(t, wait, [handle, *written], writes=written, for_compiler=lambda t, *args: ())
    return api.from_python(t, True)


def _leave(t: api.Tracer, work: api.Variable) -> tuple[Callable[..., Any], list[api.Variable]]:
    api.eager_only(t, api.Unsupported("The handle of an asynchronous collective leaves the call.", _HINT))
    return (lambda handle: handle), api.unpack(t, cast(api.Variable, api.unbox(work)))[:1]


def kind_for(cls: type) -> api.VariableKind | None:
    return api.VariableKind(rebuild=_leave) if cls is dist.Work else None


def model_for(target: object) -> api.Model | None:
    name = target.__name__ if inspect.isfunction(target) else ""
    if target is vars(dist.Work)["wait"].__func__:
        return _wait
    return (
        functools.partial(_collective, target) if name in _WRITES and getattr(dist, name) is target else None
    )


@functools.cache
def _by_group_name(function: Any) -> Callable[..., Any]:
    def call(**given: Any) -> tuple[Any]:
        if type(given.get("group")) is str:
            given["group"] = _torch.group_named(given["group"])
        return (function(**given),)

    call.__name__ = call.__qualname__ = function.__name__
    return call


def _collective(function: Any, t: api.Tracer, /, *args: api.Variable, **kwargs: api.Variable) -> api.Variable:
    name, given = function.__name__, groups.bind(t, function, args, kwargs)
    is_async = api.known_truth(t, given["async_op"]) if "async_op" in given else name in ("isend", "irecv")
    if is_async is None:
        raise api.DataDependent(f"Whether `{name}` is asynchronous depends on the data.")
    group = given.get("group", api.from_python(t, None))
    group_name = api.to_python(t, groups.ask(t, groups.registered_name, group))
    if group_name is not None:
        given["group"] = api.from_python(t, group_name)
    elif is_async or group.cls is str:
        raise api.Unsupported(f"`{name}` is given a group that this process is not in.")
    leaves = {key: api.flatten(t, value)[0] for key, value in given.items()}
    written = list(filter(api.is_tensor, leaves.get(_WRITES[name], ())))
    needs_grad = api.grad_enabled(t) and any(api.requires_grad(t, x) for xs in leaves.values() for x in xs)

    def for_compiler(t: api.Tracer, **operands: Any) -> list[api.Variable]:
        if group_name is None or needs_grad or not functional.emit(t, name, operands):
            raise api.Unsupported(f"This call of `{name}` has no functional form for a compiler.", _HINT)
        return [api.from_python(t, None)]

    like = api.opaque_like(dist.Work) if is_async else api.from_python(t, 0 if name == "recv" else None)
    results = api.call_opaque(
        t,
        _by_group_name(function),
        kwargs=given,
        returns=api.make_tuple([like]),
        writes=written or [x for x in leaves.get("tensor", ()) if api.is_tensor(x)],  # So no send is redone.
        for_compiler=for_compiler,
    )
    for tensor in (
        written if needs_grad else ()
    ):  # Some collectives give their output a history, and some do not.
        if not api.requires_grad(t, tensor):
            api.written_in_place(
                t, tensor, api.tensor_like(t, tensor, requires_grad=True, path_dependent=True)
            )
    result = api.unpack(t, results)[0]
    return api.box(dist.Work, api.make_tuple([result, *written])) if is_async else result
