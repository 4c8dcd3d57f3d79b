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
from collections.abc import Iterator, Sequence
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

_MOST_LOOKED_AT = 64
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
# These outlive a call as a rule, and lead on to the whole heap.
_LASTING = type, types.ModuleType, types.FrameType
_NOT_ENTERED = torch.Tensor, *_LASTING
_ITEMS = object()  # As a place: all the items of a list, a deque or a set.
_DROPS: Knowledge[list[tuple[ObjectVariable, Any]]] = Knowledge(lambda t: [])  # Each holder, with its key.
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


def _freed_with(value: Any) -> Iterator[Any]:
    """`value`, and the objects close beneath it that may die with it."""
    pending = [value]
    for part in pending:
        yield part
        if not issubclass(type(part), _NOT_ENTERED) and len(pending) < _MOST_LOOKED_AT:
            pending += [held for held in _held_by(part)[:_MOST_LOOKED_AT] if type(held) not in _ATOMS]


def may_finalize(value: Any, only_the_programs: bool = False) -> bool:
    """Whether dropping `value` may run a finalizer: its own, or that of one of the nearest objects in it."""
    if type(value) in _ATOMS or (type(value) in _TENSORS and not weakref.getweakrefcount(value)):
        return False
    return any(_has_finalizer(part, only_the_programs) for part in _freed_with(value))


def _held_at(holder: Any, place: Any) -> Sequence[Any]:
    if place is _ITEMS:
        base: Any = next(cls for cls in (list, set, collections.deque) if issubclass(type(holder), cls))
        return list(base.__iter__(holder))
    if isinstance(place, types.MemberDescriptorType | types.GetSetDescriptorType):
        return [place.__get__(holder)] if is_filled(place, holder) else ()
    return [dict.get(holder, place)]


def holds_a_finalizer(holder: Any, place: Any, only_the_programs: bool) -> bool:
    for value in _held_at(holder, place):
        if may_finalize(value, only_the_programs):
            return True
    return False


def holds_a_weak_target(holder: Any, place: Any) -> bool:
    parts = (part for value in _held_at(holder, place) for part in _freed_with(value))
    return any(weakref.getweakrefcount(part) and not issubclass(type(part), _LASTING) for part in parts)


def holds(holder: Any, place: Any, target: Any) -> bool:
    return any(part is target for value in _held_at(holder, place) for part in _freed_with(value))


def refusal() -> Unsupported:
    reason = "An object that has a finalizer may be dropped here, and must be so at once."
    return Unsupported(reason, "Drop it outside the traced function.")


def will_drop_items(t: Tracer, container: ObjectVariable) -> None:
    """Refuse to change an outside list, deque or set that holds something with a finalizer."""
    if holds_a_finalizer(container.real, _ITEMS, not t.options.may_break):
        raise refusal()
    _DROPS.of(t, t.heap.notes).append((container, _ITEMS))


def will_drop_from(t: Tracer, holder: ObjectVariable, place: Any) -> None:
    """Refuse to overwrite a field or key of an outside object that holds something with a finalizer."""
    if type(located := keys.locate(place)) is tuple:
        only_the_programs = not t.options.may_break
        if holds_a_finalizer(holder.real, located[0], only_the_programs):
            raise refusal()
        if not t.options.standalone:
            t.guards.add(called(holds_a_finalizer, holder.source, located[1], only_the_programs), IS, False)
        _DROPS.of(t, t.heap.notes).append((holder, located))


def require_live_weak_targets(t: Tracer, target: ObjectVariable | None = None) -> None:
    """Refuse to look through a weak reference, if the call has let go of something that one may lead to.

    `target` is that of a reference which the trace has made, and which the real object knows nothing of.
    """
    test: Any = holds if target else holds_a_weak_target
    reals, sources = ([target.real], [target.source]) if target else ([], [])
    guarded = _GUARDED.of(t, t.heap.notes)
    for holder, place in _DROPS.of(t, t.heap.notes):
        key, source = (place, place) if place is _ITEMS else place
        if (done := (holder, id(place), target)) in guarded:
            continue
        if test(holder.real, key, *reals):
            reason = f"A weak reference is used after a write to `{holder.source}`, and may be dead."
            raise Unsupported(reason, "Make the change outside the traced function.")
        t.guards.add(called(test, holder.source, source, *sources), IS, False)
        guarded.add(done)
