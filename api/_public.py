"""The public names. `treetrace` loads this when one of them is first used, so that importing it is quick."""

from __future__ import annotations

from . import plugin_api, pytree
from ._compiled import compile
from ._control_flow import cond, map, scan, while_loop
from ._entry import aot_compile, capture, explain, export, joint_graph, trace
from ._plugins import register_plugin, unregister_plugin
from ._running import replacing_torch_compile
from ._status import status, wait
from .core.capture import Capture
from .core.errors import (
    BranchMismatch,
    ConstraintViolation,
    DataDependent,
    GraphFailed,
    InternalError,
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
from .core.sizes.dims import Dim, dims

__all__ = [
    "BranchMismatch",
    "Capture",
    "ConstraintViolation",
    "DataDependent",
    "Dim",
    "GraphFailed",
    "InternalError",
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
    "compile",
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
    "replacing_torch_compile",
    "scan",
    "status",
    "trace",
    "unregister_plugin",
    "wait",
    "while_loop",
]
