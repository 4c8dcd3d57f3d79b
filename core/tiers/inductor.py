"""Inductor, with the CPU kernels of a graph built from one C++ file.

Inductor starts the C++ compiler once for each kernel, and most of that time goes on torch's headers.
The kernels, their bindings, the compiler's flags and the disk cache stay Inductor's own.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import pathlib
import re
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import attrs

from .. import _torch
from ..ir.graph import Graph
from ..locations import is_ours

_KERNELS_FOR_A_THREAD = 12  # About as many as take the time of the headers.
_HEADER = re.compile(r"^ *#(?:include .*|define PY_SSIZE_T_CLEAN)$", re.MULTILINE)
_ENTRY = re.compile(r'extern "C"(?=\s+void\s+kernel\()')
# A template brings macros and helpers, which might meet those of another.
_PLAIN = re.compile(rf"(?:\s*#include .*\n)*\s*{_ENTRY.pattern}(?:[^#]|#pragma )*+")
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
        known = {"unsafe_marked_cacheable_functions": {name: stamp for name, stamp in names.items() if stamp}}
        return Inductor(_EXACT | known | self.config | (_SAFER if is_safer else {}))

    def __call__(self, module: Any, inputs: list[Any]) -> Any:
        with _torch.inductor_config.patch(self.config), building():
            return _torch.inductor(module, inputs)


class _Open(threading.local):
    batches: list[_Batch] | None = None


_open = _Open()


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Kernels may be left to build in Inductor's threads, until the outermost of these ends."""
    if _open.batches is not None:
        yield
        return
    _intercept()
    batches = _open.batches = []
    try:
        yield
    finally:
        _open.batches = None
    for batch in batches:
        batch.finish()


@functools.cache
def _intercept() -> None:
    """Outside `building`, which is for one thread, Inductor does as it always does."""
    compiler = _torch.AsyncCompile
    build_alone, wait = compiler.cpp_pybinding, compiler.wait

    def cpp_pybinding(self: Any, argtypes: list[str], source_code: str) -> Any:
        if _open.batches is None or not _PLAIN.fullmatch(source_code):
            return build_alone(self, argtypes, source_code)
        return _Kernel(argtypes, source_code)

    def start_and_wait(self: Any, scope: dict[str, Any]) -> None:
        names = [name for name, value in scope.items() if type(value) is _Kernel]
        threads = _torch.compile_threads()
        count = min(threads, -(-len(names) // _KERNELS_FOR_A_THREAD))
        for start in range(count):
            batch = _Batch(scope, names[start::count], self.submit if threads > 1 else None)
            scope.update({name: functools.partial(batch.call, name) for name in batch.kernels})
            if _open.batches is not None:
                _open.batches.append(batch)
        wait(self, scope)

    compiler.cpp_pybinding, compiler.wait = cpp_pybinding, start_and_wait


@attrs.frozen
class _Kernel:
    argtypes: list[str]
    source: str

    def with_binding(self) -> str:
        """The text that Inductor would build, for an extension module called `kernel`."""
        texts = []
        load = staticmethod(lambda text, *args, **kwargs: texts.append(text))
        recorder: Any = type("Recorder", (_torch.KernelCache,), {"load_async": load})
        recorder.load_pybinding_async(self.argtypes, self.source)
        return str(texts[0])


class _Batch:
    """One library with an extension module for each kernel. `scope` is the globals of their caller."""

    def __init__(self, scope: dict[str, Any], names: list[str], submit: Callable[..., Any] | None) -> None:
        self.scope, self.kernels = scope, {name: scope[name] for name in names}
        texts = [kernel.with_binding() for kernel in self.kernels.values()]
        parts = list(dict.fromkeys(line.strip() for text in texts for line in _HEADER.findall(text)))
        for place, text in enumerate(texts):
            own = _ENTRY.sub("static", _HEADER.sub("", text))
            own = own.replace("PyInit_kernel", f"PyInit_{_module_name(place)}")
            parts.append(f"namespace batched{place} {{\n{own}\n}}")
        self.config = _torch.inductor_config.get_config_copy()  # The texts are meant for its flags.
        self.load = _torch.KernelCache.load_async("\n".join(parts), submit_fn=submit)

    def call(self, name: str, *args: Any) -> Any:
        """For a kernel that is needed early, as in autotuning."""
        self.finish()
        return self.scope[name](*args)

    def finish(self) -> None:
        try:
            first = self.load()
        except _torch.CppCompileError:  # If a kernel is at fault, it fails again with Inductor's own error.
            with _torch.inductor_config.patch(self.config):
                for name, kernel in self.kernels.items():
                    self.scope[name] = _torch.KernelCache.load_pybinding(kernel.argtypes, kernel.source)
            return
        for place, name in enumerate(self.kernels):
            spec = importlib.util.spec_from_file_location(
                f"{first.key}.{_module_name(place)}", first.__file__
            )
            assert spec is not None
            self.scope[name] = importlib.util.module_from_spec(spec).kernel


def _module_name(place: int) -> str:
    return f"kernel{place or ''}"
