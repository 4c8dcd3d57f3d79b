"""Handing a capture to a compiler."""

from __future__ import annotations

import contextlib
import functools
import operator
import time
import weakref
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, TypeAlias, cast

import attrs
import torch

from . import _torch, inductor
from .capture import Capture
from .errors import PluginError, Unsupported
from .ir.graph import COND, WHILE_LOOP, Graph, Node, copy_nodes, map_nodes
from .ir.metadata import TensorMeta, Wrapped
from .lower import blocks
from .lower.compilers import sees_offsets
from .lower.fx import Lowering, fake_mode
from .lower.gradients import history_of
from .lower.pieces import Piece
from .lower.snapshots import read_snapshots
from .process import isolation
from .runtime.executor import Executable
from .runtime.overwritten import WithSavedResults
from .runtime.unused import History, WithOneResult, WithUnusedResults, ready_for_none
from .runtime.unwinding import restored_on_error
from .sizes.policy import is_buffer
from .tensors.samples import sample

Backend: TypeAlias = Callable[..., Any]


def _static_context(mode: Any, inputs: list[Any]) -> Any:
    """Given a real tensor, AOTAutograd makes each size a symbol of its own unless it is told otherwise."""
    from torch.fx.experimental.symbolic_shapes import (
        DimDynamic,
        StatefulSymbolicContext,
        SubclassSymbolicContext,
    )

    def static(tensor: torch.Tensor, name: str) -> Any:
        base = _torch.base_of(tensor)
        own: dict[str, Any] = {
            "dynamic_sizes": [
                DimDynamic.STATIC if type(n) is int else DimDynamic.DYNAMIC for n in tensor.shape
            ],
            "view_base_context": None if base is None else static(base, f"{name}_base"),
            "tensor_source": _torch.ConstantSource(name),
        }
        if not hasattr(tensor, "__tensor_flatten__"):
            return StatefulSymbolicContext(**own)
        parts = {key: getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]}
        inner = {key: static(part, f"{name}_{key}") for key, part in parts.items() if torch.is_tensor(part)}
        return SubclassSymbolicContext(**own, inner_contexts=inner)

    context = _torch.TracingContext(mode)
    for index, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            context.tensor_to_context[value] = static(value, f"input{index}")
    return context


def _learning(graph: Graph) -> list[int]:
    values = [getattr(output, "value", None) for output in graph.outputs]
    return [place for place, value in enumerate(values) if getattr(value, "requires_grad", False)]


def _has_idle_operand(graph: Graph, place: int) -> bool:
    """A branch or a loop gives zeros to an operand that it uses without its gradient."""
    if not any(node.target in (COND, WHILE_LOOP) for node in graph.walk()):
        return False
    sources = {node for node in graph.inputs if getattr(node.value, "requires_grad", False)}
    return not sources <= history_of(graph)[place]


def _minding_unused_results(compiled: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
    learning = _learning(graph)
    if len(learning) < 2 and not (learning and _has_idle_operand(graph, learning[0])):
        return WithOneResult(compiled, learning[0]) if learning else compiled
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


def _giving_all(
    compiled: Callable[..., Any], are_tensors: list[bool], backend: object, /, *inputs: Any
) -> Any:
    """A bare tensor would be taken for a sequence of its rows."""
    outputs, count = compiled(*inputs), len(are_tensors)
    if count and not (isinstance(outputs, tuple | list) and len(outputs) >= count):
        reason = f"The code from the backend {backend!r} gives a {type(outputs).__name__}"
        raise PluginError(f"{reason}, not a tuple of {count}.", "Give what the graph module gives.")
    for place, is_tensor in enumerate(are_tensors):
        if is_tensor and isinstance(outputs[place], tuple | list | None):
            reason = f"The code from the backend {backend!r} gives a {type(outputs[place]).__name__}"
            raise PluginError(
                f"{reason} as result {place}, not a tensor.", "Give what the graph module gives."
            )
    return outputs


def cannot_compile(name: str, error: Exception) -> Unsupported:
    reason = f"The backend {name!r} cannot compile this graph: {type(error).__name__}: {error}"
    return Unsupported(reason, 'Use backend="eager".')


def compile_capture(capture: Capture, backend: Backend, inputs: list[Any], share_blocks: bool) -> None:
    started, graph = time.perf_counter(), capture._segment.graph
    for node, source, value in zip(graph.inputs, capture._segment.inputs, inputs):
        node.is_static = isinstance(value, torch.nn.Parameter) or is_buffer(source)
    values = dict(zip(graph.inputs, inputs))
    read_snapshots(graph, values)
    compiler = _Compiler(capture, backend, values)
    with contextlib.ExitStack() as stack:
        # The kernels of one piece are built while the next is lowered.
        stack.enter_context(inductor.building())
        compiled = compiler.in_pieces() if share_blocks and compiler.can_share else compiler.whole()
        try:
            stack.close()
        except Exception as error:
            forget_pieces()
            raise cannot_compile("inductor", error) from error
    learning = _learning(graph)
    capture._runner.compiled = (
        functools.partial(ready_for_none, compiled, *learning) if len(learning) == 1 else compiled
    )
    capture._checker.refresh_shape_guards()
    capture.stats.seconds["compile"] = time.perf_counter() - started


@attrs.frozen(eq=False)
class _Shared:
    """A compiled piece. It serves the whole process for as long as one capture holds it."""

    compiled: Callable[..., Any]
    settings: Any  # torch's own check of its global state.
    backend: Backend  # Its id may be in the key.


_shared: weakref.WeakValueDictionary[Hashable, _Shared] = weakref.WeakValueDictionary()


def forget_pieces() -> None:
    _shared.clear()


class _Compiler:
    def __init__(self, capture: Capture, backend: Backend, values: dict[Node, Any]) -> None:
        self.capture, self.backend, self.values = capture, backend, values
        self.compile = getattr(backend, "compile", backend)  # That of a backend with a name.
        self.is_inductor = type(self.compile) is inductor.Inductor
        self.graph, shapes = capture._segment.graph, capture._shapes
        self.is_symbolic = shapes is not None and bool(shapes.sources)
        # What a compiler learns of symbols becomes a guard of this capture alone.
        self.shared: MutableMapping[Hashable, _Shared] = {} if self.is_symbolic else _shared

    @property
    def can_share(self) -> bool:
        """Not if the compiled code depends on more than the metadata of its inputs."""
        if any(type(node.value) is Wrapped for node in self.graph.inputs):
            return False
        tensors = [value for value in self.values.values() if isinstance(value, torch.Tensor)]
        is_aliased = len({_torch.storage_id(tensor) for tensor in tensors}) < len(tensors)
        options = self.compile.config if type(self.compile) is inductor.Inductor else {}
        return not (
            (is_aliased and self.capture._segment.changes_inputs)
            or sees_offsets(self.graph)
            or any(node.misses for node in self.graph.nodes)
            or getattr(self.backend, "name", None) == "cudagraphs"
            or _torch.binds_to_parameters(options)
        )

    def whole(self) -> Callable[..., Any]:
        # Its own module: some compilers rewrite the graph in place.
        return self._compile(self.graph, self.capture._flat_module(), self.graph.inputs)

    def in_pieces(self) -> Callable[..., Any]:
        graph = self.graph
        parts = blocks.cut(graph, [node for node in graph.inputs if type(node.value) is torch.SymInt])
        if parts is None:
            return self._once(Piece(graph.live_nodes(), graph.inputs, graph.outputs), self.whole)
        outer = Graph(inputs=graph.inputs)
        known: dict[Node, Any] = {node: node for node in graph.inputs}
        for part in parts:
            if isinstance(part, Node):
                copy_nodes(Graph(nodes=[part], outputs=[part]), outer, known)
                continue
            compiled = self._once(part, functools.partial(self._compile_piece, part))
            given = [known[node] for node in part.inputs]
            outer.nodes.append(call := Node(outer, compiled, tuple(given), None, given))
            for place, node in enumerate(part.outputs):
                known[node] = Node(outer, operator.getitem, (call, place), None, [call])
                outer.nodes.append(known[node])
        outer.outputs = map_nodes(graph.outputs, known.__getitem__)
        return Executable(outer)

    def _once(self, piece: Piece, compile_: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        key = piece.key, self.compile if self.is_inductor else id(self.compile), _torch.compiler_settings()
        known = self.shared.get(key)
        if known is None or not known.settings.check():
            compiled = compile_()
            key = *key[:2], _torch.compiler_settings()  # The first compilation loads them.
            known = self.shared[key] = _Shared(compiled, _torch.GlobalStateGuard(), self.backend)
        self.capture._runner.held.append(known)
        return known.compiled

    def _compile_piece(self, piece: Piece) -> Callable[..., Any]:
        graph, modes = piece.graph(), piece.nodes[0].modes
        module = Lowering(fake_mode(self.capture._shapes)).module(graph)
        with modes.applied():
            return self._compile(graph, module, piece.inputs)

    def _example(self, node: Node) -> Any:
        return self.values[node] if node in self.values else sample(cast(TensorMeta, node.value), 0)

    def _compile(self, graph: Graph, module: torch.fx.GraphModule, inputs: list[Node]) -> Callable[..., Any]:
        _torch.mark_static_inputs(module, [node.is_static for node in inputs])
        fakes = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        mode = _torch.detect_fake_mode(fakes) or fake_mode(self.capture._shapes)
        _torch.keep_scalar_inputs_unread(mode)
        given = [
            fake if fake is not None and self.is_symbolic else self._example(node)
            for fake, node in zip(fakes, inputs)
        ]
        with contextlib.ExitStack() as stack:
            # A region that a failed compiler has left open goes back to the compiler's own settings.
            stack.enter_context(_torch.PreserveDispatchKeys())
            stack.enter_context(
                torch.autograd.set_multithreading_enabled(torch.autograd.is_multithreading_enabled())
            )
            stack.enter_context(restored_on_error())
            stack.enter_context(isolation.without_saved_tensor_hooks())
            stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
            context = _static_context(mode, [] if self.is_symbolic else given)
            stack.enter_context(_torch.tracing_context(context))
            stack.callback(_torch.forget_real_tensors, context)
            if torch.is_grad_enabled() and any(node.target is torch.lstm for node in graph.walk()):
                # Its MKLDNN kernel keeps nothing for the backward when AOTAutograd runs it.
                stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
            # Otherwise the first backward decides for all later ones whether they may be repeated.
            stack.enter_context(_torch.functorch_config.patch(donated_buffer=False))
            # It would take it that the backward runs under the forward's autocast, and round more coarsely.
            stack.enter_context(_torch.functorch_config.patch(backward_pass_autocast="off"))
            if self.is_symbolic:
                # The backward may add guards too, and they must be known before the next call.
                stack.enter_context(_torch.functorch_config.patch(force_non_lazy_backward_lowering=True))
            compiled = self.backend(module, given)
        name = getattr(self.backend, "name", None) or getattr(self.backend, "__name__", self.backend)
        if not callable(compiled):
            raise TypeError(f"The backend {name!r} returned {compiled!r}, which is not callable.")
        if self.is_inductor or self.compile is _torch.backend_registry.lookup_backend("aot_eager"):
            compiled = _torch.Lean(compiled) if _learning(graph) else compiled
        elif str(getattr(self.compile, "__module__", "")).partition(".")[0] != "torch":
            are_tensors = [type(getattr(output, "value", None)) is TensorMeta for output in graph.outputs]
            compiled = functools.partial(_giving_all, compiled, are_tensors, name)
        return _minding_unused_results(WithSavedResults(compiled) if _learning(graph) else compiled, graph)
