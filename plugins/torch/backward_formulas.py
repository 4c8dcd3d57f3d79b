"""A compiler traces a custom op's backward formula once, where autograd runs it in every pass.

So it gets only a formula that reads nothing but its arguments. A guard on what else it reads would not do:
that may change between the forward and the backward.
"""

from __future__ import annotations

import dis
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from ...core import _torch
from ...core.errors import Unsupported
from ...core.heap import reads
from ...core.heap.writes import Knowledge
from ...core.protocol import attributes, dicts
from ...core.recording import eager_only
from ...core.tracer import Tracer
from ...variables import ObjectVariable, Variable

_CHECKED: Knowledge[set[str]] = Knowledge(lambda t: set())
# Compiled code is remembered by its graph, which names only the op. So only its first formula is compiled.
_compiled_with: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
_PURE_BUILTINS = frozenset(
    """
    abs all any bool dict divmod enumerate float int isinstance len list map max min pow range reversed round
    slice sorted sum tuple zip AssertionError NotImplementedError RuntimeError TypeError ValueError
    """.split()
)
_REACH_OUTSIDE = frozenset({"STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"})
_CONSTANTS = types.NoneType, bool, int, float, str, torch.dtype, torch.memory_format, torch.layout
_CLASSES = torch.Tensor, torch.Size, torch.dtype, torch.device, torch.finfo, torch.iinfo


def keep_from_compilers(t: Tracer, op: Any, is_operation: Callable[[Any], object]) -> None:
    """Note that only the eager backend can differentiate `op`, unless its formula is self-contained."""
    name, checked = str(_torch.qualified_name(op)).partition(".")[0], _CHECKED.of(t, t.heap.notes)
    if name in checked or name.startswith(("aten::", "prims::", "_c10d")) or t.options.standalone:
        return
    checked.add(name)
    if (definition := _torch.OPDEFS.get(name)) is not None:
        proof, holder = _Proof(t, is_operation), reads.read_fixed(t, definition)
        is_safe = all(proof.is_steady(attributes.get(t, holder, part)) for part in _torch.CustomOp.FORMULA)
        is_safe = is_safe and _compiled_with.setdefault(definition, proof.named) == proof.named
    else:  # Only C++ holds a `Library`'s function, so nothing can be shown of it.
        keys = [key.replace(".", "/").split("/") for key in list(_torch.python_kernels)]
        is_safe = not any(key[:2] == name.split("::") and key[-1].startswith("Autograd") for key in keys)
    if not is_safe:
        reason = f"The backward formula of `{name}` may use outside state, and a compiler runs it only once."
        eager_only(t, Unsupported(reason, "Pass that state to the op as an argument."))


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if type(inner) is types.CodeType:
            yield from _codes(inner)


@attrs.define
class _Proof:
    """Shows that functions name only code: torch's operations, `math`, and other such functions."""

    t: Tracer
    is_operation: Callable[[Any], object]
    seen: set[int] = attrs.Factory(set)
    named: list[Any] = attrs.Factory(list)

    def is_steady(self, variable: Variable | None, names: frozenset[str] = frozenset()) -> bool:
        """`names` are those that may be read from it. A number is state here, since it can be rebound."""
        if variable is None or variable.cls is types.NoneType:
            return variable is not None
        if isinstance(variable, ObjectVariable) and variable.source is not None:
            value = variable.real
        elif variable.cls is types.BuiltinFunctionType and hasattr(variable, "value"):
            value = variable.value
        else:
            return False
        self.named.append(value)
        is_steady = self._is_code(value, names)
        if is_steady and isinstance(variable, ObjectVariable):
            reads.pin(self.t, variable)
        return is_steady

    def _is_code(self, value: Any, names: frozenset[str]) -> bool:
        if self.is_operation(value) or any(value is known for known in (torch.ops, *_CLASSES)):
            return True
        if type(value) is types.FunctionType:
            return id(value) in self.seen or self._is_self_contained(value)
        if type(value) is types.BuiltinFunctionType:
            return value.__module__ == "math"
        if not isinstance(value, types.ModuleType) or value.__name__.split(".")[0] not in ("torch", "math"):
            return False
        if (
            type(value) is not types.ModuleType and names & vars(type(value)).keys()
        ):  # Settings, as properties.
            return False
        return all(
            type(member) in _CONSTANTS or self._is_code(member, names - {name})
            for name in names & vars(value).keys()
            for member in [vars(value)[name]]
        )

    def _is_self_contained(self, function: types.FunctionType) -> bool:
        self.seen.add(id(function))
        t, codes = self.t, list(_codes(function.__code__))
        steps = [step for code in codes for step in dis.get_instructions(code)]
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        if vars(function) or any(step.opname in _REACH_OUTSIDE for step in steps):
            return False
        if any(type(default) not in _CONSTANTS for default in defaults):
            return False
        names = frozenset(name for code in codes for name in code.co_names)
        namespace, _ = reads.read_globals(t, function)
        for name in dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL"):
            found = dicts.lookup(t, namespace, name)
            if not (self.is_steady(found, names) if found else name in _PURE_BUILTINS):
                return False
        cells: list[Any] = [reads.read_fixed(t, cell) for cell in function.__closure__ or ()]
        return all(self.is_steady(reads.read_cell(t, cell), names) for cell in cells)
