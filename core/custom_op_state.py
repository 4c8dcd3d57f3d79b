"""Refuses a custom op whose Python may read state that the traced call has changed.

The op runs in the graph, before the call's effects are replayed, so it would see stale values.
"""

from __future__ import annotations

import gc
import sys
import types
import weakref
from typing import Any

import torch

from ..variables import ConstDictVariable, ObjectVariable, Source, TensorVariable, sources
from . import _torch
from .errors import SideEffect, Unsupported
from .heap import library_settings
from .heap.writes import Knowledge, changed_entries
from .locations import is_standard
from .recording import eager_only
from .sizes.policy import is_in_arguments
from .tracer import Tracer

_REACHES: Knowledge[dict[str, _Reach]] = Knowledge(lambda t: {})
_MOST_OBJECTS = 50_000
_BY_STRING = {
    "getattr",
    "attrgetter",
    "globals",
    "vars",
    "__dict__",
    "modules",
    "import_module",
    "__import__",
}
_HINT = "Pass it what it needs as arguments, or make the change outside."


def require_current_state(t: Tracer, op: Any) -> None:
    """Refuse if the Python of `op` may read an object that the call has changed."""
    name = _torch.qualified_name(op)
    if not isinstance(name, str) or name.startswith(("aten::", "prims::")):
        return
    library_settings.require_current(t, f"`{name}` runs")
    changed = [holder for holder in t.heap.mutated.values() if type(holder) is not TensorVariable]
    written = _written_inputs(t)
    if not (changed or written):
        return
    name, known = name.partition(".")[0], _REACHES.of(t, t.heap.notes)
    reach = known[name] = known.get(name) or _Reach(name)
    for holder in filter(reach.may_read, changed):
        reason = f"`{name}` may read `{holder.source}`, which the call has changed, and would not see that."
        raise SideEffect(reason, _HINT)
    if reach.memories.intersection(map(_memory, written)):
        reason = f"`{name}` may read a tensor that the call has written. A compiler makes that write last."
        eager_only(t, Unsupported(reason, _HINT))


def _written_inputs(t: Tracer) -> list[torch.Tensor]:
    storages = {tensor.storage for _, tensor, _ in t.recording.writes}
    return [real for node, _, real in t.recording.inputs if node.storage in storages] if storages else []


def _memory(tensor: torch.Tensor) -> int:
    try:
        return _torch.storage_id(tensor) if type(tensor) in (torch.Tensor, torch.nn.Parameter) else id(tensor)
    except RuntimeError:  # A transform's wrapper has none.
        return id(tensor)


class _Reach:
    """The objects that a custom op's Python functions can reach.

    Of a module's globals, only those that the functions' code names are followed.
    """

    def __init__(self, op: str) -> None:
        self.objects: dict[int, Any] = {}
        self.modules: dict[int, dict[str, Any]] = {}
        self.memories: set[int] = set()
        self.names = set(op.split("::"))
        self.has_hidden_kernel = False
        while (pending := self._named()) and len(self.objects) < _MOST_OBJECTS:
            self._follow(pending)

    def _named(self) -> list[Any]:
        """The unvisited globals, modules and custom ops that the names collected so far may refer to."""
        named = [space[name] for space in self.modules.values() for name in self.names & space.keys()]
        named += [sys.modules[name] for name in self.names & sys.modules.keys()]
        for key in list(_torch.python_kernels):
            space, name, *_ = key.replace(".", "/").split("/")
            is_named = space in self.names and name in self.names and space not in ("aten", "prims")
            if is_named and not key.endswith("/Meta") and f"{space}::{name}" not in _torch.OPDEFS:
                self.has_hidden_kernel = True
        named += [op for name, op in list(_torch.OPDEFS.items()) if self.names.issuperset(name.split("::"))]
        return [value for value in named if id(value) not in self.objects]

    def _follow(self, pending: list[Any]) -> None:
        while pending and len(self.objects) < _MOST_OBJECTS:
            if id(found := pending.pop()) in self.objects:
                continue
            self.objects[id(found)], kind = found, type(found)
            if kind is types.CodeType:
                self.names.update(found.co_names)
                if _BY_STRING.intersection(found.co_names):
                    self.names.update(part for part in found.co_consts if type(part) is str)
                pending += [inner for inner in found.co_consts if type(inner) is types.CodeType]
            elif issubclass(kind, types.ModuleType):
                self._add_module(vars(found))
            elif kind is types.FunctionType:
                pending += found.__closure__, found.__defaults__, found.__kwdefaults__, vars(found)
                if self._add_module(found.__globals__):
                    pending.append(found.__code__)
            elif kind is _torch.CustomOpDef:
                pending += _torch.CustomOp(found).functions
            elif issubclass(kind, _torch.OpOverload | _torch.OpOverloadPacket):
                self.names.update(str(_torch.qualified_name(found)).partition(".")[0].split("::"))
            elif issubclass(kind, weakref.ref):
                pending.append(weakref.ref.__call__(found))
            elif issubclass(kind, torch.Tensor):
                self.memories.add(_memory(found))
                pending.append(vars(found))
            elif not (issubclass(kind, type) and _is_torchs(vars(found))):
                pending += gc.get_referents(found)

    def _add_module(self, space: dict[str, Any]) -> bool:
        file = space.get("__file__")
        is_built_in = file is None and str(space.get("__name__")).partition(".")[0] in sys.stdlib_module_names
        if (
            not (_is_torchs(space) or is_built_in or is_standard(str(file)))
            or space.get("__name__") == "__main__"
        ):
            self.modules[id(space)] = space
        return id(space) in self.modules

    def may_read(self, holder: ObjectVariable) -> bool:
        # Only C++ holds a `Library`'s function, which gets no object as an argument.
        if self.has_hidden_kernel and holder.source and not _is_given(holder.source):
            return True
        if isinstance(holder, ConstDictVariable):
            keys = {key for key, *_ in changed_entries(holder)}
            if not keys or id(holder.real) in self.modules:
                return bool(keys & self.names)
            holder = holder.owner or holder
        return id(holder.real) in self.objects or len(self.objects) >= _MOST_OBJECTS


def _is_given(source: Source) -> bool:
    """Whether `source` leads into an argument of the call, or into the traced module."""
    is_shared = any(step.form in (sources.GLOBALS, sources.CELL) for step in source.inward())
    return is_in_arguments(source) or (source.root.form is sources.ROOT and not is_shared)


def _is_torchs(space: Any) -> bool:
    return str(space.get("__module__") or space.get("__name__")).partition(".")[0] == "torch"
