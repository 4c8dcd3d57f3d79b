"""Capture PyTorch programs whole, as `torch.fx` graphs, with a symbolic bytecode interpreter."""

from __future__ import annotations

import sys as _sys

if _sys.implementation.name != "cpython" or not (3, 11) <= _sys.version_info[:2] <= (3, 15):
    raise ImportError(
        "treetrace reads the bytecode of CPython 3.11 to 3.15, but this is "
        f"{_sys.implementation.name} {_sys.version.split()[0]}."
    )

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

if _TYPE_CHECKING:
    from . import pytree as pytree
    from ._public import *  # noqa: F403

__version__ = "0.1.0"


_SUBMODULES = "core", "plugin_api", "plugins", "pytree", "variables"


def _load() -> _Any:
    from .core.process import collector

    with collector.paused():
        public = _import_module("._public", __name__)
    globals().update({name: getattr(public, name) for name in public.__all__}, __all__=public.__all__)
    return public


def _plugin_node(cls: type) -> _Any:
    """The NodeDef that a plugin gives for `cls`, or None. `pytree` asks this if no registry knows a type."""
    from ._plugins import current

    return current().pytree_node(cls)


if not _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any:
        # Submodules are asked for here before they are imported, also while the public names load.
        if name == "__all__" or not (name.startswith("_") or name in _SUBMODULES):
            _load()
        elif name in _SUBMODULES:
            return _import_module(f".{name}", __name__)
        if name not in globals():
            raise AttributeError(f"module 'treetrace' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*_load().__all__, "__version__"]
