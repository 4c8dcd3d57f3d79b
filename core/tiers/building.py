"""Compiling a core with a backend, and pickling requests and code for the process that compiles."""

from __future__ import annotations

import contextlib
import functools
import io
import operator
import pickle
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import torch
from torch import fx

from .. import _torch
from ..errors import PluginError
from ..ir.graph import Graph, Node
from ..ir.metadata import TensorMeta
from ..ir.modes import Modes
from ..lower.fx import Lowering
from ..process import isolation
from ..runtime.mode_restoring import restored_on_error
from ..sizes.fakes import with_history
from . import disk_cache, kernel_batching, recomputation
from .input_forms import Fakes, Fit, Form

Backend: TypeAlias = Callable[..., Any]
_SECONDS_FOR_A_GROUP = 5
_CONFIGS = "torch._inductor.config", "torch._functorch.config"
_OWN_PACKAGES = {"treetrace", "torch", "sympy", *sys.stdlib_module_names}
_FOR_AUTOGRAD = {
    "donated_buffer": False,  # Otherwise the first backward decides for all later ones whether they repeat.
    "backward_pass_autocast": "off",  # It would take it that the backward runs under the forward's autocast.
    "force_non_lazy_backward_lowering": True,  # A backward may fail to compile, and may assume more of sizes.
}


@attrs.frozen(eq=False)
class Environment:
    """The caller's global settings that compiled code depends on, such as the number of threads."""

    configs: tuple[dict[str, Any], ...]
    threads: int
    deterministic: bool
    matmul_precision: str | None

    @classmethod
    def now(cls) -> Environment:
        precision = None
        with contextlib.suppress(RuntimeError):  # It has been set for each device apart.
            precision = torch.get_float32_matmul_precision()
        configs = tuple(_torch.changed_settings(sys.modules.get(name)) for name in _CONFIGS)
        return cls(configs, torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), precision)

    def adopt(self, modes: Modes) -> None:
        """Apply these settings to the process, and never restore them. Only the compile worker does so."""
        torch.set_num_threads(self.threads)
        torch.use_deterministic_algorithms(self.deterministic, warn_only=True)
        torch.set_float32_matmul_precision(self.matmul_precision or "highest")
        modes.ambient.adopt()


@attrs.frozen(eq=False)
class Request:
    backend: Backend
    graph: Graph
    forms: list[Form]
    modes: Modes
    minds_grad: bool
    environment: Environment
    weights: list[int]  # The inputs that may be built in.
    is_candidate: bool
    writable: list[int]  # The inputs that the program could write before the backward.


@attrs.frozen
class Built:
    compiled: Any  # A callable. From a candidate also a `NeedsWeights`, or None.
    fit: Fit
    is_one_node: bool  # For autograd: it has come through AOTAutograd.


def build(request: Request, examples: Sequence[Any] | None = None) -> Built:
    """Lower a request's graph to fx, and compile it with the request's backend.

    `examples` are real inputs for a backend that may read them. It then also gets every node's metadata.
    """
    fakes = Fakes(request.forms, request.minds_grad)
    module = _Lowering(fakes, request.graph, examples is not None).module(request.graph)
    is_symbolic = any(any(form.varying) for form in request.forms)
    inputs = [*fakes.sizes, *fakes.inputs] if examples is None or is_symbolic else list(examples)
    _torch.mark_static_inputs(
        module, [*[False] * len(fakes.sizes), *[form.has_static_address for form in request.forms]]
    )
    for place, node in enumerate(module.graph.find_nodes(op="placeholder"), -len(fakes.sizes)):
        node.meta["is_weight"] = place in request.weights
    context = _torch.static_context(fakes.mode, [] if is_symbolic else inputs)
    writable = [len(fakes.sizes) + place for place in request.writable]
    weights = [place for place, node in enumerate(request.graph.inputs, len(fakes.sizes)) if node.is_static]
    joint_pass = functools.partial(recomputation.without_inputs, writable, weights)
    with _compiling(request, joint_pass), _torch.tracing_context(context):
        if examples is not None and is_symbolic:
            _propagate(module, fakes.mode, inputs)
        try:
            compiled = request.backend(module, inputs)
        finally:
            _torch.forget_real_tensors(context)
    name = getattr(request.backend, "__name__", request.backend)
    if not (callable(compiled) or request.is_candidate):
        raise TypeError(f"The backend {name!r} returned {compiled!r}, which is not callable.")
    if examples is not None:
        are_tensors = [type(output.value) is TensorMeta for output in request.graph.outputs]
        compiled = functools.partial(_giving_all, compiled, are_tensors, name)
    return Built(compiled, fakes.fit(), context.fw_metadata is not None)


class _Lowering(Lowering):
    """Lowers a core to an fx graph whose first placeholders are its symbolic sizes.

    Those symbols are not the trace's, so a node keeps its traced metadata only if that is static.
    """

    def __init__(self, fakes: Fakes, graph: Graph, has_values: bool) -> None:
        super().__init__(fakes.mode)
        self.fakes, self.first = dict(zip(graph.inputs, fakes.inputs)), graph.inputs[:1]
        self.sizes = fakes.sizes
        self.has_values = has_values and not any(
            type(x) is torch.SymInt for x in (*fakes.sizes, *fakes.inputs)
        )

    def example(self, value: Any) -> Any:
        is_known = not (getattr(value, "symbolic", False) or isinstance(value, torch.SymInt | torch.SymBool))
        return super().example(value) if self.has_values and is_known else None

    def placeholder(self, result: fx.Graph, node: Node, default: str) -> fx.Node:
        for place, size in enumerate(self.sizes if node in self.first else ()):
            result.placeholder(f"size_{place}").meta[self.value_key] = size
        made = super().placeholder(result, node, default)
        made.meta[self.value_key] = self.fakes.get(node, made.meta[self.value_key])
        return made


def _propagate(module: fx.GraphModule, mode: Any, inputs: Sequence[Any]) -> None:
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    with mode, _torch.enable_python_dispatcher(), torch.set_grad_enabled(torch.is_grad_enabled()):
        fresh = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in inputs]
        interpreter.run(
            *[
                x if getattr(was, "is_leaf", True) else with_history(x.detach())
                for x, was in zip(fresh, inputs)
            ]
        )
    mode.shape_env.pending_fresh_unbacked_symbols.clear()  # A backend would look for them in its own trace.
    for node, value in interpreter.env.items():
        if node.op.startswith("call"):
            node.meta["example_value"] = value


@contextlib.contextmanager
def _compiling(request: Request, joint_pass: Callable[..., Any]) -> Iterator[None]:
    configs = request.environment.configs
    with contextlib.ExitStack() as stack:
        stack.enter_context(isolation.lock)
        # A region that a failed compiler has left open goes back to the caller's settings.
        stack.enter_context(_torch.PreserveDispatchKeys())
        stack.enter_context(
            torch.autograd.set_multithreading_enabled(torch.autograd.is_multithreading_enabled())
        )
        stack.enter_context(request.modes.reproduced())
        stack.enter_context(restored_on_error())
        stack.enter_context(_torch.dropping_open_dispatch_modes())
        stack.enter_context(isolation.without_saved_tensor_hooks())
        stack.enter_context(_torch.patches.lifted())
        stack.enter_context(_not_rewinding_draws())
        if any(form.is_unbacked for form in request.forms):
            stack.enter_context(_torch.symbolic_config.patch(backed_size_oblivious=True))
        if configs[0]:
            stack.enter_context(_torch.inductor_config.patch(configs[0]))
        settings = {"joint_custom_pass": joint_pass} | configs[1] | _FOR_AUTOGRAD
        stack.enter_context(_torch.functorch_config.patch(settings))
        yield


@contextlib.contextmanager
def _not_rewinding_draws() -> Iterator[None]:
    """Ignore the compiler's `set_rng_state` while other threads exist, or they would repeat their draws."""
    compiler, rewind = threading.current_thread(), torch.random.set_rng_state

    def for_other_threads(state: torch.Tensor) -> None:
        if threading.current_thread() is not compiler or threading.active_count() == 1:
            rewind(state)

    torch.random.set_rng_state = for_other_threads  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.random.set_rng_state = rewind


def _giving_all(
    compiled: Callable[..., Any], are_tensors: list[bool], backend: object, /, *inputs: Any
) -> Any:
    """Call `compiled`, and raise `PluginError` unless it gives a sequence with all the graph's outputs.

    A bare tensor would otherwise be taken for a sequence of its rows.
    """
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


class _Pickler(pickle.Pickler):
    """Pickles a node with only the fields that a compiler needs, and an operator by its name."""

    is_self_contained = True  # It names no code that could change while torch and treetrace stay the same.

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, type | types.FunctionType):
            self.is_self_contained &= str(thing.__module__).partition(".")[0] in _OWN_PACKAGES
        if type(thing) is Node:
            names = "target", "args", "kwargs", "inputs", "pure", "is_static"
            state = {name: getattr(thing, name) for name in names}
            return _node, (state,)
        if type(thing) is Graph:
            return _graph, (thing.name, thing.parameters, thing.nodes, thing.outputs, thing.single_output)
        if isinstance(thing, _torch.HigherOrderOperator):
            return _operator, (f"higher_order.{thing.name()}",)
        if isinstance(thing, _torch.OpOverload | _torch.OpOverloadPacket):
            return _operator, (str(thing),)
        if type(thing) is types.FunctionType and (public := _torch.public_name(thing)):
            return _torch.by_public_name, public
        return NotImplemented


def _node(state: dict[str, Any]) -> Node:
    return Node(None, **state)  # type: ignore[arg-type]


def _graph(name: str, inputs: list[Node], nodes: list[Node], outputs: list[Any], single: bool) -> Graph:
    return Graph(None, name, inputs, nodes=nodes, outputs=outputs, single_output=single)


def _operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


@attrs.frozen
class Packed:
    """A pickled compile request for the worker process."""

    data: bytes
    path: Path | None  # Where its answer is kept, if that holds for later jobs too.


def packed(request: Request) -> Packed | None:
    """Pickle a request for the worker process.

    None if it must be compiled here: the backend is not `in_background`, or a part cannot be pickled.
    """
    if not getattr(request.backend, "in_background", False):
        return None
    data, is_self_contained = _pickled(request)
    tensors = [node.value for node in request.graph.walk()] + [form.example for form in request.forms]
    lasts = is_self_contained and all(x.device.type == "cpu" for x in tensors if type(x) is TensorMeta)
    return None if data is None else Packed(data, disk_cache.path_for(data) if lasts else None)


def _pickled(thing: object) -> tuple[bytes | None, bool]:
    pickler = _Pickler(buffer := io.BytesIO())
    try:
        pickler.dump(thing)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return None, False
    return buffer.getvalue(), pickler.is_self_contained


@attrs.frozen
class Parcel:
    """Pickled compiled code from the worker process. Inductor's kernels stay in the disk cache."""

    built: bytes
    artifacts: bytes | None  # For `torch.compiler.save_cache_artifacts`.


# The code; or why it could not be built; or None, if the request or the code cannot travel.
Answer: TypeAlias = Parcel | str | None


def build_for_another_process(requests: Sequence[bytes]) -> list[Answer]:
    """In the worker, compile as many of the pickled `requests` as fit in a few seconds, and give answers.

    Their kernels are built together, in one run of the C++ compiler.
    """
    answers, end = list[Answer](), time.monotonic() + _SECONDS_FOR_A_GROUP
    try:
        with kernel_batching.building():
            for data in requests:
                answers.append(_parcel_for(data))
                if time.monotonic() > end:
                    break
    except Exception as error:
        return [summary(error)] if len(requests) == 1 else build_for_another_process(requests[:1])
    return answers


def _parcel_for(data: bytes) -> Parcel | None:
    try:
        request: Request = pickle.loads(data)
    except Exception:
        return None
    request.environment.adopt(request.modes)
    with _torch.functorch_config.patch(bundled_autograd_cache=True), _torch.CacheArtifacts.with_fresh_cache():
        built, _ = _pickled(build(request))
        artifacts = torch.compiler.save_cache_artifacts()
    return None if built is None else Parcel(built, artifacts and artifacts[0])


def unpacked(parcel: Parcel) -> Built:
    with isolation.lock:
        built: Built = pickle.loads(parcel.built)
    if parcel.artifacts is not None:
        _torch.record_cache_artifacts(parcel.artifacts)
    return built


def summary(error: BaseException) -> str:
    """An error as one line that names its cause. A compiler's message may have thousands of lines.

    Its first lines only say that it failed, so a line with `error:` is preferred.
    """
    while (inner := getattr(error, "inner_exception", None)) is not None:
        error = inner
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    cause = next((line for line in lines if "error:" in line), lines[0])
    return f"{type(error).__name__}: {cause}"[:300]
