"""ONNX Runtime as a backend for inference, through our own export."""

from __future__ import annotations

import functools
import importlib.util
import os
from typing import Any, ClassVar

import attrs
import torch
from torch import fx

from ...core import _torch
from ...core.errors import Unsupported
from ...core.plugin_api import NeedsWeights
from .aten_graphs import functional, weight_places

_PACKAGES = "onnx", "onnxruntime", "onnxscript"


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, _PACKAGES))


def require_installed() -> None:
    if not is_installed():
        raise ValueError("The backend 'onnxruntime' needs the `onnx` extra: pip install 'treetrace[onnx]'.")


@attrs.frozen
class OnnxRuntime:
    takes_weights: bool = False  # Otherwise they are inputs, which it can neither fold nor pack.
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
    """Export refuses if it needs more of the sizes than the trace to ATen has made guards of."""
    import treetrace

    def dim(size: Any) -> Any:
        if type(size) is int or size.node.expr.is_number:
            return None
        bounds = size.node.shape_env.bound_sympy(size.node.expr)
        ends = [int(end) if end.is_Integer else None for end in (bounds.lower, bounds.upper)]
        name = "".join(letter if letter.isalnum() else f"_{ord(letter)}" for letter in f"n{size.node.expr}")
        return dims.setdefault(name, treetrace.Dim(name, min=ends[0], max=ends[1]))

    def hint(size: Any) -> int:
        return size if type(size) is int else int(size.node.hint)

    dims: dict[str, Any] = {}
    with _torch.unset_fake_temporarily(), _torch.tracing_context(None), _torch.DisableAutocast():
        examples = [
            torch.zeros(list(map(hint, x.shape)), dtype=x.dtype) if torch.is_tensor(x) else hint(x)
            for x in inputs
        ]
        shapes = [dict(enumerate(map(dim, x.shape))) if torch.is_tensor(x) else dim(x) for x in inputs]
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            node.target = torch.ops.aten.reshape.default  # The examples have other strides.
        module.recompile()
        program = treetrace.export(module, tuple(examples), dynamic_shapes=tuple(shapes))
        names = [f"input_{place}" for place in range(len(inputs))]
        converted = torch.onnx.export(program, input_names=names, verbose=False)
    return converted.model_proto.SerializeToString()  # type: ignore[no-any-return, union-attr]


class _Session:
    """It is opened in the process that calls it."""

    def __init__(self, model: bytes, places: list[int], /, *weights: torch.Tensor) -> None:
        self.model, self.places, self.process = model, places, 0
        self.session: Any = None
        if weights:
            self._open(weights)

    def _open(self, weights: tuple[torch.Tensor, ...]) -> None:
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
        places = {value.name: int(value.name.removeprefix("input_")) for value in model.graph.input}
        self.feeds = [(name, place - sum(x < place for x in self.places)) for name, place in places.items()]

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        """`numpy()` and `from_numpy` would leave tensors that cannot be resized."""
        import numpy

        if self.session is None:
            self._open(())
        if self.process != os.getpid() and torch.get_num_threads() > 1:
            raise RuntimeError("ONNX Runtime's threads do not survive a fork.")
        feed = {
            name: numpy.from_dlpack(x.detach()) if torch.is_tensor(x := inputs[place]) else numpy.array([x])
            for name, place in self.feeds
        }
        return [torch.tensor(array, device="cpu") for array in self.session.run(None, feed)]
