"""Objects whose death runs code: suspended generators, files, and those with `__del__` or a weak callback.

CPython runs that code as the last reference goes. A capture lets go of things only after its graph, so under
`compile` an instruction that may drop such an object is left to plain Python.
"""

from __future__ import annotations

import gc
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...variables import ObjectVariable
from ...variables.sources import called
from ..errors import Unsupported
from ..heap.reads import is_filled
from ..ir.guards import IS
from ..locations import is_library
from . import keys

if TYPE_CHECKING:
    from ..tracer import Tracer

_MOST_LOOKED_AT = 64
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
# These outlive a call as a rule, and lead on to the whole heap.
_NOT_ENTERED = torch.Tensor, type, types.ModuleType, types.FrameType


def _is_programs_callback(callback: Any) -> bool:
    """Libraries' weak tables have callbacks too, which only tidy up."""
    code = getattr(callback, "__code__", None)
    return callback is not None and (code is None or not is_library(code.co_filename))


def _has_finalizer(value: Any) -> bool:
    if type(value) is types.GeneratorType:
        return value.gi_frame is not None and bool(value.gi_code.co_exceptiontable)
    if weakref.getweakrefcount(value) and not issubclass(type(value), type):
        references = [found for found in weakref.getweakrefs(value) if type(found) is weakref.ReferenceType]
        if any(_is_programs_callback(found.__callback__) for found in references):
            return True
    for cls in type(value).__mro__:
        if "__del__" in vars(cls):
            return True
    return False


def _held_by(value: Any) -> Sequence[Any]:
    if type(value) is types.FunctionType:  # Not its globals.
        return value.__closure__ or ()
    if issubclass(type(value), torch.nn.Module):  # Not its weights, hooks and children.
        return [held for name, held in object.__getattribute__(value, "__dict__").items() if name[:1] != "_"]
    return gc.get_referents(value)


def may_finalize(value: Any) -> bool:
    """Whether dropping `value` may run code, its own or that of something close beneath it."""
    if type(value) in _ATOMS or (type(value) in _TENSORS and not weakref.getweakrefcount(value)):
        return False
    pending = [value]
    for part in pending:
        if _has_finalizer(part):
            return True
        if not issubclass(type(part), _NOT_ENTERED) and len(pending) < _MOST_LOOKED_AT:
            pending += [held for held in _held_by(part)[:_MOST_LOOKED_AT] if type(held) not in _ATOMS]
    return False


def holds_a_finalizer(holder: Any, place: Any) -> bool:
    if isinstance(place, types.MemberDescriptorType | types.GetSetDescriptorType):
        return is_filled(place, holder) and may_finalize(place.__get__(holder))
    return may_finalize(dict.get(holder, place))


def refusal() -> Unsupported:
    return Unsupported("An object that has a finalizer may be dropped here, and must be so at once.")


def will_drop(t: Tracer, values: Iterable[Any]) -> None:
    """Announce that the program may let go of these outside objects."""
    if t.options.may_break and any(map(may_finalize, values)):
        raise refusal()


def will_drop_from(t: Tracer, holder: ObjectVariable, place: Any) -> None:
    """Refuse to overwrite a field or key of an outside object that holds something with a finalizer."""
    located = keys.locate(place) if t.options.may_break else None
    if type(located) is tuple:
        if holds_a_finalizer(holder.real, located[0]):
            raise refusal()
        t.guards.add(called(holds_a_finalizer, holder.source, located[1]), IS, False)
