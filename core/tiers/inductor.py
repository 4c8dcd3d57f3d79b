"""Inductor as a backend, with our own defaults."""

from __future__ import annotations

import functools
import hashlib
import os
import pathlib
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import attrs
from torch import fx

from .. import _torch
from ..locations import is_ours
from . import decompositions, kernel_batching, recomputation

_EXACT = {"emulate_precision_casts": True, "fallback_random": True}
_SAFER = {
    "pattern_matcher": False,
    "inplace_buffers": False,
    "allow_buffer_reuse": False,
    "max_fusion_size": 1,
}


def _version_of(function: types.FunctionType) -> str | None:
    """A version string of `function` for the key of torch's disk cache.

    None if its name does not determine its behaviour: a closure, or code that is not ours or torch's.
    """
    file = function.__code__.co_filename
    if is_ours(file):
        return None if function.__closure__ else _digest(file)
    is_torchs = function.__module__.startswith("torch.") and "<locals>" not in function.__qualname__
    return "torch" if is_torchs else None  # torch's own version is in the key.


@functools.cache
def _digest(file: str) -> str:
    return hashlib.sha256(pathlib.Path(file).read_bytes()).hexdigest()


@attrs.frozen
class Inductor:
    """The Inductor backend. Instances with equal options are equal, and so share their compiled pieces."""

    config: dict[str, Any] = attrs.field(factory=dict, hash=False)
    forms: Mapping[str, Callable[..., Any]] = attrs.field(default=decompositions.FASTER, hash=False)
    wants_tiers: ClassVar[bool] = True
    in_background: ClassVar[bool] = True

    def with_safer_settings(self) -> Inductor:
        return Inductor(self.config | _SAFER)

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> InductorCode:
        config = _EXACT | {"unsafe_marked_cacheable_functions": self._stamps(module)} | self.config
        config["freezing"] = (
            False  # Weights are inputs. `built_in_weights.py` has our own way to build them in.
        )
        if os.environ.get("TORCHINDUCTOR_COMPILE_THREADS") == "1":  # As in the worker.
            config["compile_threads"] = 1
        with (
            _torch.inductor_config.patch(config),
            kernel_batching.building(),
            decompositions.in_force(self.forms),
        ):
            settings = _torch.changed_settings(_torch.inductor_config)
            # Stored code would take the module's own tensors as further inputs.
            return InductorCode(_torch.inductor(module, inputs), settings, not module.state_dict())

    def _stamps(self, module: fx.GraphModule) -> dict[str, str]:
        """The version of each function that torch's disk cache may identify by name.

        They include our decompositions and passes, which the cache's key would otherwise lack.
        """
        graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
        targets = [node.target for graph in graphs for node in graph.nodes]
        targets += [*self.forms.values(), recomputation.without_inputs]
        functions = [target for target in targets if type(target) is types.FunctionType]
        stamps = {f"{found.__module__}.{found.__name__}": _version_of(found) for found in functions}
        return {name: stamp for name, stamp in stamps.items() if stamp}


@attrs.frozen(eq=False, getstate_setstate=False)
class InductorCode:
    """What Inductor has compiled. It can be pickled for another process that has the same disk cache."""

    function: Callable[..., Any]
    config: dict[str, Any]
    is_portable: bool = True

    def __call__(self, *inputs: Any) -> Any:
        return self.function(*inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        if not (self.is_portable and hasattr(self.function, "serialize")):
            raise pickle.PicklingError("Inductor cannot store this code.")
        config = self.config | {"compile_threads": 1}
        with _torch.inductor_config.patch(config):
            return _loaded, (
                _torch.CompiledArtifact(self.function).serialize(),
                config,
                os.path.basename(kernel_batching.folder_of_links()),
            )


def _loaded(code: bytes, config: dict[str, Any], links: str) -> InductorCode:
    with _torch.inductor_config.patch(config), kernel_batching.building(kernel_batching.folder_named(links)):
        return InductorCode(_torch.CompiledArtifact.deserialize(code).inner_fn.compiled_fn, config)
