"""The plugin hooks. Outside plugins are asked before built-in ones, and the first non-None answer wins."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from ..pytree import NodeDef
    from .capture import Capture
    from .control.branch_sides import ControlFlow
    from .model_tables import Model, TensorKind, VariableKind

hookspec = pluggy.HookspecMarker("treetrace")
hookimpl = pluggy.HookimplMarker("treetrace")


@hookspec(firstresult=True)
def treetrace_model(target: object) -> Model | None:
    """Say what a call to `target` does inside a trace.

    The model is called as `model(tracer, *args, **kwargs)` with Variables, and returns a Variable.
    Asked once for each callable and remembered, so decide from `target` alone. With no answer a
    Python function is inlined, and any other callable is refused with `UnsupportedCall`.
    """


@hookspec(firstresult=True)
def treetrace_speculate_subgraph(op: object) -> Model | None:
    """Give the handler for a higher-order op: a model that calls `speculate_subgraph` on its bodies.

    `op` is the `torch.ops.higher_order` operator where there is one, otherwise the callable itself.
    Asked once for each, before `treetrace_model`.
    """


@hookspec(firstresult=True)
def treetrace_variable(cls: type) -> VariableKind | None:
    """Say how instances of `cls` are represented in a trace.

    Asked once for each type. With no answer an instance is an `ObjectVariable`, whose attributes
    are read on first use.
    """


@hookspec(firstresult=True)
def treetrace_tensor_kind(cls: type) -> TensorKind | None:
    """Admit a tensor subclass that has a `__torch_dispatch__` but no `__tensor_flatten__`.

    Asked once for each such type. With no answer, an operation on one is refused.
    """


@hookspec(firstresult=True)
def treetrace_pytree_node(cls: type) -> NodeDef | None:
    """Make `cls` a pytree node. Asked once for each type that neither registry knows."""


@hookspec(firstresult=True)
def treetrace_backend(name: str) -> Callable[..., Any] | None:
    """Give the backend called `name`: `backend(graph_module, example_inputs) -> callable`."""


@hookspec
def treetrace_candidates(
    backend: str, mode: str | None, options: dict[str, Any]
) -> Mapping[str, Callable[..., Any]] | None:
    """Give more backends, by name, to compete for the hot pieces of a `compile` with these arguments.

    Each gets a piece's graph and fake inputs. It gives a callable, a `NeedsWeights`, or None to pass.
    Its code is checked and timed, and serves if it is the fastest. Every plugin is asked.
    """


@hookspec(firstresult=True)
def treetrace_control_flow(construct: str) -> ControlFlow | None:
    """Give the function that puts an "if" or a "while" on a run-time value into the graph.

    With no answer, such a statement is refused with `DataDependent`.
    """


@hookspec
def treetrace_captured(capture: Capture) -> None:
    """Learn of a finished capture, before it first runs. Every plugin is told."""
