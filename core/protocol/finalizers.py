"""Objects whose death runs code: suspended generators, files, and those with `__del__` or a weak callback.

CPython runs that code as the last reference goes. A capture lets go of things only after its graph, so an
instruction that may drop such an object is refused. `trace` cannot break, and refuses only for the program's
own code, which might change what the call goes on to read. A weak reference would see the late death too.
"""

from __future__ import annotations

import collections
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
from ..heap.writes import Knowledge
from ..ir.guards import IS
from ..locations import is_library
from . import keys

if TYPE_CHECKING:
    from ..tracer import Tracer

_NEAREST = 64  # The objects searched for a finalizer. Each write to the outside has a guard that does so.
_MOST_SEARCHED = 4096  # The objects searched for a weak reference's target. If there are more, it may be one.
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_CONTAINERS = frozenset({tuple, list, dict})
_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
# These outlive a call as a rule, and lead on to the whole heap.
_LASTING = type, types.ModuleType, types.FrameType
_NOT_ENTERED = torch.Tensor, *_LASTING
_ITEMS = object()  # As a place: all the items of a list, a deque or a set, or the keys of a dict.
# Each overwritten place and its Source, by holder.
_DROPS: Knowledge[dict[tuple[ObjectVariable, int], tuple[Any, Any]]] = Knowledge(lambda t: {})
_GUARDED: Knowledge[set[Any]] = Knowledge(lambda t: set())


def _is_the_programs(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and not is_library(code.co_filename)


def _has_finalizer(value: Any, only_the_programs: bool) -> bool:
    if type(value) is types.GeneratorType:
        code = value.gi_code
        is_open = value.gi_frame is not None and bool(code.co_exceptiontable)
        return is_open and not (only_the_programs and is_library(code.co_filename))
    if weakref.getweakrefcount(value) and not issubclass(type(value), type):
        references = [found for found in weakref.getweakrefs(value) if type(found) is weakref.ReferenceType]
        for callback in filter(None, [found.__callback__ for found in references]):
            # Libraries' weak tables have callbacks too, which only tidy up.
            if _is_the_programs(callback) or not hasattr(callback, "__code__"):
                return True
    for cls in type(value).__mro__:
        if "__del__" in vars(cls):
            return not only_the_programs or _is_the_programs(vars(cls)["__del__"])
    return False


def _held_by(value: Any) -> Sequence[Any]:
    if type(value) is types.FunctionType:  # Not its globals.
        return value.__closure__ or ()
    if issubclass(type(value), torch.nn.Module):  # Not its weights, hooks and children.
        return [held for name, held in object.__getattribute__(value, "__dict__").items() if name[:1] != "_"]
    return gc.get_referents(value)


def _freed_with(values: Iterable[Any], most: int) -> tuple[list[Any], bool]:
    """`values` and the objects that may die with them, and whether `most` was enough to find all."""
    found, seen, is_all = list(values), set(), True
    for part in found:
        if not issubclass(type(part), _NOT_ENTERED) and id(part) not in seen:
            if len(found) >= most:
                return found, False
            seen.add(id(part))
            held = _held_by(part)
            is_all &= len(held) <= most
            found += [x for x in held[:most] if type(x) not in _ATOMS]
    return found, is_all


def _is_inert(value: Any) -> bool:
    return type(value) in _ATOMS or (type(value) in _TENSORS and not weakref.getweakrefcount(value))


def may_finalize(value: Any, only_the_programs: bool = False) -> bool:
    """Whether dropping `value` may run a finalizer: its own, or that of one of the nearest objects in it."""
    if _is_inert(value):
        return False
    if type(value) in _CONTAINERS and len(value) <= _NEAREST and all(map(_is_inert, gc.get_referents(value))):
        return False
    return any(_has_finalizer(part, only_the_programs) for part in _freed_with([value], _NEAREST)[0])


def _held_at(holder: Any, place: Any) -> Sequence[Any]:
    if place is _ITEMS:
        base: Any = next(cls for cls in (list, set, dict, collections.deque) if issubclass(type(holder), cls))
        return list(base.__iter__(holder))
    if isinstance(place, types.MemberDescriptorType | types.GetSetDescriptorType):
        return [place.__get__(holder)] if is_filled(place, holder) else ()
    return [dict.get(holder, place)]


def holds_a_finalizer(holder: Any, place: Any, only_the_programs: bool) -> bool:
    for value in _held_at(holder, place):
        if may_finalize(value, only_the_programs):
            return True
    return False


def may_hold(holder: Any, place: Any, target: Any) -> bool:
    """Whether `target` is at or beneath `place`. None stands for any object that has a weak reference."""
    parts, is_all = _freed_with([x for x in _held_at(holder, place) if type(x) not in _ATOMS], _MOST_SEARCHED)
    if not is_all:
        return True
    if target is None:
        return any(weakref.getweakrefcount(part) and not issubclass(type(part), _LASTING) for part in parts)
    return any(part is target for part in parts)


def refusal() -> Unsupported:
    reason = "An object that has a finalizer may be dropped here, and must be so at once."
    return Unsupported(reason, "Drop it outside the traced function.")


def _will_drop(t: Tracer, holder: ObjectVariable, place: Any, source: Any) -> None:
    only_the_programs = not t.options.may_break
    if holds_a_finalizer(holder.real, place, only_the_programs):
        raise refusal()
    if not t.options.standalone:
        t.guards.add(called(holds_a_finalizer, holder.source, source, only_the_programs), IS, False)
    _DROPS.of(t, t.heap.notes)[holder, id(source)] = place, source


def will_drop_items(t: Tracer, container: ObjectVariable) -> None:
    """Refuse to take items or keys out of an outside container, if one of them has a finalizer."""
    if (container, id(_ITEMS)) not in _DROPS.of(t, t.heap.notes):
        _will_drop(t, container, _ITEMS, _ITEMS)


def will_drop_from(t: Tracer, holder: ObjectVariable, place: Any) -> None:
    """Refuse to overwrite a field or key of an outside object that holds something with a finalizer."""
    if type(located := keys.locate(place)) is tuple:
        _will_drop(t, holder, *located)


def note_dropped_slot(t: Tracer, holder: ObjectVariable, field: Any) -> None:
    """Record that a C-level attribute of an outside object is overwritten, as `zero_grad` does to `grad`."""
    _DROPS.of(t, t.heap.notes)[holder, id(field)] = field, field


def has_dropped(t: Tracer) -> bool:
    return bool(_DROPS.of(t, t.heap.notes))


def require_live_weak_targets(t: Tracer, target: ObjectVariable | None = None) -> None:
    """Refuse to use a weak reference to `target`, or to anything, if the call may have let go of that."""
    guarded = _GUARDED.of(t, t.heap.notes)
    may_be_a_gradient = target is None or target.cls is torch.Tensor
    for (holder, _), (place, source) in _DROPS.of(t, t.heap.notes).items():
        if (done := (holder, id(source), target)) in guarded:
            continue
        if holder.cls in _TENSORS and not may_be_a_gradient:
            continue
        if may_hold(holder.real, place, target and target.real):
            reason = f"A weak reference is used after a write to `{holder.source}`, and may be dead."
            raise Unsupported(reason, "Make the change outside the traced function.")
        t.guards.add(called(may_hold, holder.source, source, target and target.source), IS, False)
        guarded.add(done)
