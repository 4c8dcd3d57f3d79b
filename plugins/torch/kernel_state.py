"""The Python of a custom op runs in the graph, before the call's changes to objects have been made."""

from __future__ import annotations

import gc
import types
from typing import Any

import torch

from ...core import _torch
from ...core.errors import SideEffect
from ...core.heap.writes import Knowledge, changed_entries
from ...core.locations import is_standard
from ...core.sizes.policy import is_in_arguments
from ...core.tracer import Tracer
from ...variables import ConstDictVariable, ObjectVariable, TensorVariable

_REACHES: Knowledge[dict[str, _Reach]] = Knowledge(lambda t: {})
_MOST_OBJECTS = 50_000
_KERNEL_KEYS = "", "CPU", "CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd"


def require_current_state(t: Tracer, op: Any) -> None:
    """Refuse if the Python of `op` may read an object that the call has changed."""
    name = _torch.qualified_name(op)
    if not t.heap.mutated or not isinstance(name, str) or name.startswith(("aten::", "prims::")):
        return
    changed = [holder for holder in t.heap.mutated.values() if type(holder) is not TensorVariable]
    if (definition := _torch.OPDEFS.get(name)) is not None:
        known = _REACHES.of(t, t.heap.notes)
        reach = known[name] = known.get(name) or _Reach(_torch.CustomOp(definition).functions)
        changed = list(filter(reach.may_read, changed))
    elif any(f"{name.replace('::', '/')}/{key}" in _torch.python_kernels for key in _KERNEL_KEYS):
        # Only C++ holds its function, which gets no object as an argument.
        changed = [holder for holder in changed if holder.source and not is_in_arguments(holder.source)]
    else:
        return
    if changed:
        reason = (
            f"`{name}` may read `{changed[0].source}`, which the call has changed, and would not see that."
        )
        raise SideEffect(reason, "Pass it what it needs as arguments, or make the change outside.")


class _Reach:
    """The objects that some functions lead to. Of a module, only the names in their code are followed."""

    def __init__(self, functions: list[Any]) -> None:
        self.objects: dict[int, Any] = {}
        self.modules: dict[int, dict[str, Any]] = {}
        self.names: set[str] = set()
        pending = functions
        while pending and len(self.objects) < _MOST_OBJECTS:
            self._follow(pending)
            named = [space[name] for space in self.modules.values() for name in self.names & space.keys()]
            pending = [value for value in named if id(value) not in self.objects]

    def _follow(self, pending: list[Any]) -> None:
        while pending and len(self.objects) < _MOST_OBJECTS:
            if id(found := pending.pop()) in self.objects:
                continue
            self.objects[id(found)], kind = found, type(found)
            if kind is types.CodeType:
                self.names.update(found.co_names)
                pending += [inner for inner in found.co_consts if type(inner) is types.CodeType]
            elif issubclass(kind, types.ModuleType):
                self._add_module(vars(found))
            elif kind is types.FunctionType:
                pending += found.__closure__, found.__defaults__, found.__kwdefaults__, vars(found)
                if self._add_module(found.__globals__):
                    pending.append(found.__code__)
            elif not (issubclass(kind, torch.Tensor) or (issubclass(kind, type) and _is_torchs(vars(found)))):
                pending += gc.get_referents(found)

    def _add_module(self, space: dict[str, Any]) -> bool:
        is_followed = not (_is_torchs(space) or is_standard(str(space.get("__file__", "<frozen"))))
        if is_followed or space.get("__name__") == "__main__":
            self.modules[id(space)] = space
        return id(space) in self.modules

    def may_read(self, holder: ObjectVariable) -> bool:
        if isinstance(holder, ConstDictVariable):
            keys = {key for key, *_ in changed_entries(holder)}
            if not keys or id(holder.real) in self.modules:
                return bool(keys & self.names)
            holder = holder.owner or holder
        return id(holder.real) in self.objects or len(self.objects) >= _MOST_OBJECTS


def _is_torchs(space: Any) -> bool:
    return str(space.get("__module__") or space.get("__name__")).partition(".")[0] == "torch"
