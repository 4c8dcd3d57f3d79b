"""Finds the torch operations that the program has monkeypatched, and the objects that hold print options."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch

# In 3.13.0, setting an attribute wakes no dict watcher.
VERSIONS_ARE_KEPT = sys.version_info[:3] != (3, 13, 0)
PYTHON_MODULES = "torch._tensor", "torch.functional", "torch.nn.functional", "torch.nn.init"

_C: Any = torch._C
_OWNERS: dict[str, Any] = {
    "Tensor": torch.Tensor,
    "Parameter": torch.nn.Parameter,
    "torch": torch,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.fft": torch.fft,
    "torch.nn.functional": torch.nn.functional,
}
NAMESPACES: list[dict[str, Any]] = [
    gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner) for owner in _OWNERS.values()
]
_HOMES = {
    "torch": (_C._VariableFunctionsClass, ""),
    "torch.linalg": (_C._linalg, "linalg_"),
    "torch.special": (_C._special, "special_"),
    "torch.fft": (_C._fft, "fft_"),
}
_NATIVE = {
    name.removeprefix(prefix)
    for space, prefix in ((_C.TensorBase, ""), (_C._nn, ""), *_HOMES.values())
    for name, member in vars(space).items()
    if callable(member) or hasattr(member, "__get__")
    if name not in ("__new__", "__init__", "__loader__")
}


def _home(value: Any) -> str:
    """The name of the module that defines `value`.

    A function's is read from its globals, since `functools.wraps` copies `__module__`.
    """
    if type(value) is property:
        value = value.fget
    if type(value) is types.FunctionType:
        return str(value.__globals__.get("__name__"))
    return type(value).__module__


def _originals(owner: Any) -> dict[str, Any]:
    """torch's own operations in a module or class, by name. One patched before our import maps to None."""
    spaces = reversed(owner.__mro__) if isinstance(owner, type) else [owner]
    members = {name: value for space in spaces for name, value in vars(space).items()}
    return {
        name: value if _home(value).partition(".")[0] in ("torch", "builtins") else None
        for name, value in members.items()
        if value is not None and (name in _NATIVE or _home(value) in PYTHON_MODULES)
    }


_ORIGINALS = [_originals(owner) for owner in _OWNERS.values()]
_version = _C._dynamo.guards.dict_version if VERSIONS_ARE_KEPT else lambda names: [*map(id, names.values())]
_latest: tuple[list[Any], tuple[str, ...]] = [], ()


def patched_operations() -> tuple[str, ...]:
    """The names of the monkeypatched operations, such as `Tensor.softmax`.

    This runs before every call, so it searches only after one of torch's namespaces has changed.
    """
    global _latest
    versions, latest = [*map(_version, NAMESPACES)], _latest
    if versions != latest[0]:
        found = [
            f"{owner}.{name}"
            for owner, namespace, originals in zip(_OWNERS, NAMESPACES, _ORIGINALS)
            for name, original in originals.items()
            if namespace.get(name, original) is not original
        ]
        latest = _latest = versions, tuple(found)
    return latest[1]


def used_by_torch(patched: tuple[str, ...]) -> list[str]:
    """The patched operations that fake tensors and compilers would call, though the real kernels do not."""
    return [
        name
        for name in patched
        if name.rpartition(".")[2] in _NATIVE and not name.startswith("torch.nn.functional.")
    ]


def of_tensors(patched: tuple[str, ...]) -> list[str]:
    """The patched methods of Tensor and Parameter. `lifted` cannot undo these: every tensor leads to them."""
    return [name for name in used_by_torch(patched) if name.startswith(("Tensor.", "Parameter."))]


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """Undo patches of torch's functions for this thread, within the block, for fake kernels and compilers."""
    thread, patched = threading.get_ident(), patched_operations()

    def choosing(original: Any, patch: Any) -> Any:
        return lambda *args, **kwargs: (original if threading.get_ident() == thread else patch)(
            *args, **kwargs
        )

    with contextlib.ExitStack() as stack:
        for path in {*used_by_torch(patched)}.difference(of_tensors(patched)):
            owner, _, name = path.rpartition(".")
            space, prefix = _HOMES[owner]
            if (original := getattr(space, prefix + name, None)) is not None:
                stack.callback(setattr, _OWNERS[owner], name, patch := getattr(_OWNERS[owner], name))
                setattr(
                    _OWNERS[owner],
                    name,
                    choosing(_ORIGINALS[[*_OWNERS].index(owner)][name] or original, patch),
                )
        yield


def is_vmap_extended() -> bool:
    """Whether a library has replaced the helpers of `vmap`, to batch objects of its own."""
    names = vars(sys.modules["torch._functorch.vmap"])
    helpers = "_process_batched_inputs", "_create_batched_inputs", "_unwrap_batched"
    return any(getattr(names.get(name), "__globals__", None) is not names for name in helpers)


def print_settings() -> list[object]:
    """The objects that hold the print options of torch and NumPy: the globals of their printing modules."""
    modules = map(sys.modules.get, ("torch._tensor_str", "numpy._core.arrayprint", "numpy.core.arrayprint"))
    spaces = [vars(module) for module in modules if module is not None]
    values = [
        value
        for space in spaces
        for name, value in space.items()
        if not (name.startswith("__") or callable(value) or isinstance(value, types.ModuleType))
    ]
    return [*spaces, *values, *[vars(value) for value in values if type(value).__dictoffset__]]
