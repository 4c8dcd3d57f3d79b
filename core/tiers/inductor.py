"""Inductor as a backend, with our own defaults."""

from __future__ import annotations

import functools
import hashlib
import pathlib
import types
from typing import Any, ClassVar

import attrs

from .. import _torch
from ..ir.graph import Graph
from ..locations import is_ours
from . import decompositions, kernels

_EXACT = {"emulate_precision_casts": True, "fallback_random": True}
_SAFER = {
    "pattern_matcher": False,
    "inplace_buffers": False,
    "allow_buffer_reuse": False,
    "max_fusion_size": 1,
}


def _version_of(function: types.FunctionType) -> str | None:
    """Only one of ours or of torch's that closes over nothing does the same wherever it has its name."""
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
    """The backend. Two with equal options are equal, and so share their compiled pieces."""

    config: dict[str, Any] = attrs.field(factory=dict, hash=False)
    wants_tiers: ClassVar[bool] = True

    def prepared_for(self, graph: Graph, is_safer: bool) -> Inductor:
        """With our own defaults, and with torch's disk cache told which functions it may take by name."""
        functions = [node.target for node in graph.walk() if type(node.target) is types.FunctionType]
        names = {f"{found.__module__}.{found.__name__}": _version_of(found) for found in functions}
        names[decompositions.__name__] = _digest(decompositions.__file__)  # The cache's key lacks those.
        known = {"unsafe_marked_cacheable_functions": {name: stamp for name, stamp in names.items() if stamp}}
        return Inductor(_EXACT | known | self.config | (_SAFER if is_safer else {}))

    def __call__(self, module: Any, inputs: list[Any]) -> Any:
        with _torch.inductor_config.patch(self.config), kernels.building(), decompositions.in_force():
            return _torch.inductor(module, inputs)
