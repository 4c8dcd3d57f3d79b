"""Models of the operators that only mark a region and run its body: `invoke_subgraph`, `wrap`, `BaseHOP`s.

Any other higher-order operator of torch's that no plugin handles is refused here, by its name.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ...core import _torch
from ...core import plugin_api as api
from .op_helpers import return_fresh

spellings = api.ModelTable()
# Alike regions are found in the finished graph, so one that is marked needs no node.
spellings.polyfill(_torch.invoke_subgraph_placeholder, _torch.compile_and_run)(
    lambda fn, /, *args, **kwargs: fn(*args, **kwargs)
)


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    if op is _torch.invoke_subgraph:
        return lambda t, subgraph, identifier, /, *operands: api.call(t, subgraph, *operands)
    if op is _torch.wrap_op:
        return lambda t, body, /, *args, **kwargs: api.call(t, body, *args, **kwargs)
    return _handler if op is _torch.BaseHOP.__call__ else None


@api.hookimpl(trylast=True)
def treetrace_model(target: Any) -> Any:
    if issubclass(type(target), _torch.HigherOrderOperator) and not isinstance(target, _torch.BaseHOP):
        return functools.partial(_refuse, target.name())
    return spellings.treetrace_model(target)


def _refuse(name: str, t: api.Tracer, /, *args: api.Variable, **kwargs: api.Variable) -> api.Variable:
    raise api.UnsupportedCall(
        f"The higher-order op `{name}` has no handler.",
        "Give it one in a plugin, with the treetrace_speculate_subgraph hook.",
    )


def _handler(
    t: api.Tracer,
    self: api.Variable,
    subgraph: api.Variable,
    /,
    *operands: api.Variable,
    **kwargs: api.Variable,
) -> api.Variable:
    op = api.to_python(t, self)
    if not _torch.only_runs_its_subgraph(op):
        return _refuse(op.name(), t)
    body = api.speculate_subgraph(t, subgraph, operands, name="subgraph")
    if body.mutates or not all(
        api.is_tensor(output) and api.is_fresh(body, output) for output in body.outputs
    ):
        return api.call(t, subgraph, *operands)  # torch's operator could not hold it.
    try:
        options = {name: api.to_python(t, value) for name, value in kwargs.items()}
    except api.UnsupportedValue:
        return api.call(t, subgraph, *operands)
    results = api.call_higher_order(
        t,
        _with_options(op, options),
        [body, *body.operands, *body.captured],
        body.outputs,
        run=lambda body, *operands: body(*operands),
        for_compiler=lambda t, body, *operands: return_fresh(t, body, op.name()),
    )
    return api.unflatten(t, body, results)


def _with_options(op: Any, options: dict[str, Any]) -> Callable[..., Any]:
    """Make a node target that calls `BaseHOP.__call__` on `op`, with `options` as keywords.

    It skips the `__call__` of `op`'s own class, which has been traced already.
    """

    def call(body: Any, *operands: Any) -> Any:
        return _torch.BaseHOP.__call__(op, body, *operands, **options)

    call.__name__ = call.__qualname__ = op.name()
    return call
