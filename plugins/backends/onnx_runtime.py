"""ONNX Runtime as a backend for inference. Graphs get to ONNX through `treetrace.export`."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import math
import os
import weakref
from typing import Any, ClassVar

import attrs
import sympy
import torch
from torch import fx

from ...core import _torch
from ...core.errors import Unsupported
from ...core.ir.metadata import hint_of
from ...core.plugin_api import NeedsWeights
from .aten_graphs import functional, placeholders, views_to_reshapes, weight_places
from .onnx_operators import add_nan_alarm

_PACKAGES = "onnx", "onnxruntime", "onnxscript"


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, _PACKAGES))


def require_installed() -> None:
    if not is_installed():
        raise ValueError("The backend 'onnxruntime' needs the `onnx` extra: pip install 'treetrace[onnx]'.")


@attrs.frozen
class OnnxRuntime:
    takes_weights: bool = False  # If not, weights are inputs, which ONNX Runtime cannot fold or pack.
    wants_tiers: ClassVar[bool] = True
    in_background: ClassVar[bool] = True

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        places = weight_places(module)
        if self.takes_weights and not places:
            return None
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        if any(x.requires_grad or x.device.type != "cpu" for x in tensors):
            raise Unsupported("It runs only inference on the CPU, under `no_grad` or `inference_mode`.")
        model = _converted(functional(module, inputs), inputs)
        if self.takes_weights:
            return NeedsWeights(places, functools.partial(_Session, model, places))
        return _Session(model, [])


def _converted(module: fx.GraphModule, inputs: list[Any]) -> bytes:
    import treetrace

    def dim(size: Any) -> Any:
        return None if type(size) is int else treetrace.Dim.AUTO

    def example(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.zeros(list(map(example, value.shape)), dtype=value.dtype)
        return hint_of(value)

    def spec(node: fx.Node, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return dict(enumerate(map(dim, value.shape)))
        return dim(value) if node.users else None

    add_nan_alarm(module)
    _read_sizes_from_tensors(module, inputs)
    views_to_reshapes(module.graph)  # The examples have other strides.
    module.recompile()
    with _torch.unset_fake_temporarily(), _torch.tracing_context(None), _torch.DisableAutocast():
        shapes = tuple(map(spec, placeholders(module), inputs))
        program = treetrace.export(module, tuple(map(example, inputs)), dynamic_shapes=shapes)
        converted: Any = torch.onnx.export(program, verbose=False)
    _guard_as(program, inputs)
    places = {argument.arg.name: place for place, argument in enumerate(_user_inputs(program))}
    for value in converted.model.graph.inputs:
        value.name = f"input_{places[value.name]}"
    return converted.model_proto.SerializeToString()  # type: ignore[no-any-return]


def _guard_as(program: torch.export.ExportedProgram, inputs: list[Any]) -> None:
    """Turn the exported program's assertions on sizes, which ONNX drops, into guards on the compiled code.

    Evaluating each assertion on the fake `inputs` adds its guard. Refuses if one is false.
    """
    nodes = {node.name: node for node in placeholders(program.graph_module)}
    known: dict[Any, Any] = {}
    pairs: list[tuple[Any, Any]] = []
    for spec, value in zip(_user_inputs(program), inputs):
        node = nodes[spec.arg.name]
        if isinstance(value, torch.Tensor):
            pairs += zip(node.meta["val"].shape, value.shape)
        elif isinstance(node.meta["val"], torch.SymInt):
            pairs.append((node.meta["val"], value))
    for theirs, ours in pairs:
        if type(theirs) is not int and theirs.node.expr.is_Symbol:
            known.setdefault(theirs.node.expr, ours)
    conditions = [sympy.Eq(sympy.Symbol(f"given_{x}"), _formula(pair[0])) for x, pair in enumerate(pairs)]
    known |= {sympy.Symbol(f"given_{place}"): ours for place, (_, ours) in enumerate(pairs)}
    for symbol, bounds in program.range_constraints.items():
        conditions += [symbol >= bounds.lower] * bool(bounds.lower.is_Integer)
        conditions += [symbol <= bounds.upper] * bool(bounds.upper.is_Integer)
    for node in program.graph.find_nodes(op="call_function", target=_torch.assert_scalar.default):
        conditions += [_formula(part.meta["val"]) for part in node.all_input_nodes]
    names = {str(symbol): value for symbol, value in known.items()} | {"math": math, "torch": torch}
    for condition in conditions:
        if not eval(_torch.PythonPrinter().doprint(condition), names):
            raise Unsupported(f"The exported program needs {condition}.")


def _formula(number: Any) -> Any:
    return sympy.sympify(number) if isinstance(number, int) else number.node.expr


def _user_inputs(program: torch.export.ExportedProgram) -> list[Any]:
    return [spec for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]


def _read_sizes_from_tensors(module: fx.GraphModule, inputs: list[Any]) -> None:
    """Replace each SymInt input that is a tensor's size by `tensor.size(axis)`, so export ties the two."""
    given, graph = placeholders(module), module.graph
    axes = {
        size.node.expr: (node, axis)
        for node, value in zip(given, inputs)
        for axis, size in enumerate(getattr(value, "shape", ()))
        if type(size) is not int
    }
    with graph.inserting_after(given[-1]):
        for node, value in zip(given, inputs):
            if isinstance(value, torch.SymInt) and value.node.expr in axes:
                node.replace_all_uses_with(graph.call_method("size", axes[value.node.expr]))


_open_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def _keep_forever() -> None:
    """In a forked child, leak the ONNX Runtime sessions that the parent opened.

    Their destructors would wait for threads that are not there.
    """
    for session in _open_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_forever)


class _Session:
    """Runs a serialised ONNX model. Its ONNX Runtime session is opened in the process that calls it."""

    def __init__(self, model: bytes, places: list[int], /, *weights: torch.Tensor) -> None:
        self.model, self.places, self.process = model, places, 0
        self.session: Any = None
        if weights:
            self._open(weights)

    def _open(self, weights: tuple[torch.Tensor, ...]) -> None:
        # Its telemetry would report on a user who never imported it, and makes a forked child hang at exit.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnx
        import onnxruntime

        model = onnx.load_from_string(self.model)
        fixed = {f"input_{place}": weight for place, weight in zip(self.places, weights)}
        for value in [value for value in model.graph.input if value.name in fixed]:
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(fixed[value.name].numpy(), value.name)
            )
            model.graph.input.remove(value)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        options.add_session_config_entry(
            "session.force_spinning_stop", "1"
        )  # Each piece has its own threads.
        self.session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        self.process = os.getpid()
        _open_sessions.add(self.session)
        places = {value.name: int(value.name.removeprefix("input_")) for value in model.graph.input}
        self.feeds = [(name, place - sum(x < place for x in self.places)) for name, place in places.items()]

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        """Run the model on `inputs` and return its outputs as new tensors.

        It avoids `numpy()` and `from_numpy`, which would leave tensors that cannot be resized.
        """
        import numpy

        if self.session is None:
            self._open(())
        if self.process != os.getpid() and torch.get_num_threads() > 1:
            raise RuntimeError("ONNX Runtime's threads do not survive a fork.")
        feed = {
            name: numpy.from_dlpack(x.detach()) if torch.is_tensor(x := inputs[place]) else numpy.array([x])
            for name, place in self.feeds
        }
        *results, alarm = self.session.run(None, feed)
        if math.isnan(alarm):  # The piece's own operations run instead.
            raise FloatingPointError("ONNX Runtime treats a NaN otherwise than torch.")
        return [torch.tensor(array, device="cpu") for array in results]
