"""Capture PyTorch programs whole, as `torch.fx` graphs, with a symbolic bytecode interpreter."""

import sys as _sys

if _sys.implementation.name != "cpython" or not (3, 11) <= _sys.version_info[:2] <= (3, 14):
    raise ImportError(
        "treetrace reads the bytecode of CPython 3.11 to 3.14, but this is "
        f"{_sys.implementation.name} {_sys.version.split()[0]}."
    )

from . import _plugins, plugin_api, pytree
from ._control_flow import cond, map, scan, while_loop
from ._entry import aot_compile, capture, explain, export, joint_graph, trace
from ._plugins import register_plugin, unregister_plugin
from .core.capture import Capture
from .core.errors import (
    BranchMismatch,
    ConstraintViolation,
    DataDependent,
    GraphFailed,
    LimitExceeded,
    PluginError,
    SideEffect,
    TooManyCaptures,
    TraceError,
    Unsupported,
    UnsupportedCall,
    UnsupportedOperation,
    UnsupportedValue,
)
from .core.hookspecs import hookimpl
from .core.limits import limits
from .core.tensors.dims import Dim, dims
from .pytree._registry import set_plugin_resolver as _set_plugin_resolver

__version__ = "0.1.0"
__all__ = [
    "BranchMismatch",
    "Capture",
    "ConstraintViolation",
    "DataDependent",
    "Dim",
    "GraphFailed",
    "LimitExceeded",
    "PluginError",
    "SideEffect",
    "TooManyCaptures",
    "TraceError",
    "Unsupported",
    "UnsupportedCall",
    "UnsupportedOperation",
    "UnsupportedValue",
    "aot_compile",
    "capture",
    "cond",
    "dims",
    "explain",
    "export",
    "hookimpl",
    "joint_graph",
    "limits",
    "map",
    "plugin_api",
    "pytree",
    "register_plugin",
    "scan",
    "trace",
    "unregister_plugin",
    "while_loop",
]

_set_plugin_resolver(lambda cls: _plugins.current().pytree_node(cls))
