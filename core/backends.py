"""Handing a capture to a compiler."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch

from . import _torch
from .capture import Capture
from .ir.graph import Graph
from .lower.fx import fake_mode
from .lower.gradients import history_of
from .process import isolation
from .runtime.unused import History, WithUnusedResults
from .runtime.unwinding import restored_on_error
from .sizes.policy import is_buffer


def _static_context(mode: Any, inputs: list[Any]) -> Any:
    """Given a real tensor, AOTAutograd makes each size a symbol of its own unless it is told otherwise."""
    from torch.fx.experimental.symbolic_shapes import DimDynamic, StatefulSymbolicContext

    def static(tensor: torch.Tensor, name: str) -> Any:
        base = _torch.base_of(tensor)
        return StatefulSymbolicContext(
            dynamic_sizes=[DimDynamic.STATIC] * tensor.dim(),
            view_base_context=None if base is None else static(base, f"{name}_base"),
            tensor_source=_torch.ConstantSource(name),
        )

    context = _torch.TracingContext(mode)
    for index, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            context.tensor_to_context[value] = static(value, f"input{index}")
    return context


def _minding_unused_results(compiled: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
    learning = [
        place for place, output in enumerate(graph.outputs) if getattr(output.value, "requires_grad", False)
    ]
    if len(learning) < 2:
        return compiled
    reached = history_of(graph)
    histories = {
        place: History(
            frozenset(index for index, node in enumerate(graph.inputs) if node in reached[place]),
            frozenset(
                index for index in learning if index != place and graph.outputs[index] in reached[place]
            ),
        )
        for place in learning
    }
    # A GradScaler looks for the overflows of float16 autocast, which are an everyday thing.
    has_halves = any(
        getattr(node.value, "dtype", None) is torch.float16
        and (node.modes.autocast or node.modes.ambient.autocast)
        for node in graph.walk()
    )
    return WithUnusedResults(compiled, histories, has_halves)


def compile_capture(capture: Capture, backend: Callable[..., Any], inputs: list[Any]) -> None:

    started = time.perf_counter()
    module = capture._flat_module()  # Its own copy: some compilers rewrite the graph in place.
    sources = capture._segment.inputs
    _torch.mark_static_inputs(
        module,
        [
            isinstance(value, torch.nn.Parameter) or is_buffer(source)
            for source, value in zip(sources, inputs)
        ],
    )
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    mode = _torch.detect_fake_mode(examples) or fake_mode(capture._shapes)
    symbolic = capture._shapes is not None and bool(capture._shapes.sources)
    with contextlib.ExitStack() as stack:
        stack.enter_context(restored_on_error())
        stack.enter_context(isolation.without_saved_tensor_hooks())
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        stack.enter_context(_torch.tracing_context(_static_context(mode, inputs)))
        if symbolic:
            # The backward may add guards too, and they must be known before the next call.
            stack.enter_context(_torch.functorch_config.patch(force_non_lazy_backward_lowering=True))
        given = [real if fake is None or not symbolic else fake for fake, real in zip(examples, inputs)]
        compiled = backend(module, given)
    if not callable(compiled):
        raise TypeError(f"The backend returned {compiled!r}, which is not callable.")
    capture._runner.compiled = _minding_unused_results(compiled, capture._segment.graph)
    capture._checker.refresh_shape_guards()
    capture.stats.seconds["compile"] = time.perf_counter() - started
