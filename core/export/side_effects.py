"""Dropping or rewriting the Python side effects that an exported program can do without."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, cast

import torch

from ...variables import (
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    ObjectVariable,
    Source,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
    sources,
)
from ...variables.choices import is_undecided
from ...variables.snapshots import unchanged
from ...variables.values import ABSENT, UNREAD
from .. import _torch
from ..heap import reads, snapshots
from ..heap.journal import Event
from ..heap.writes import changed_entries
from ..ir.graph import Node
from ..ir.guards import IS
from ..ir.metadata import TensorMeta
from ..protocol import calls
from ..sizes.policy import is_in_arguments
from ..tensors import inputs
from ..tracer import Tracer


def settle(t: Tracer, result: Variable) -> None:
    """Drop the side effects that export can ignore, and turn rebound buffers into in-place writes.

    Any effect that is left is refused later.
    """
    if t.heap.mutated:
        _write_rebound_buffers(t, result)
        _drop_scratch(t)
        _drop_returned(t, result)
        _drop_lazy_imports(t)


def take_notices(t: Tracer) -> list[Callable[[], object]]:
    """Remove warnings and log lines from the effects. Gives functions that emit the unconditional ones."""

    def in_the_example(value: Variable) -> Any:
        if type(value) is TupleVariable:
            return tuple(map(in_the_example, value.items))
        if isinstance(value, ConstantVariable):
            return value.value
        if type(value) is SymNumberVariable and value.hint is not None:
            return value.hint
        if isinstance(value, ObjectVariable) and value.source is not None:
            return value.real
        raise LookupError

    def given(event: Event) -> Callable[[], object]:
        try:
            return functools.partial(event.function, *map(in_the_example, event.args))
        except LookupError:
            return functools.partial(
                warnings.warn, f"The exported program does not {event.text}.", RuntimeWarning, 5
            )

    notices = [event for event in t.journal.events if event.is_notice]
    t.journal.events[:] = [event for event in t.journal.events if not event.is_notice]
    return [given(event) for event in notices if not event.when]


def _drop_returned(t: Tracer, result: Variable) -> None:
    """Drop the changes to an argument that is also returned, such as a cache: the result has its state."""
    reached = snapshots.reachable([result], lambda holder: True)
    returned = {part.source for part in reached if part.source and is_in_arguments(part.source)}
    for holder in list(t.heap.mutated.values()):
        if _hangs_from(holder.source, returned):
            del t.heap.mutated[id(holder)]


def _drop_lazy_imports(t: Tracer) -> None:
    """Drop the writes by which a package's `__getattr__` caches a class, function or module it imported."""
    code = type, types.FunctionType, types.ModuleType
    for names in t.heap.mutated.values():
        if type(names) is ConstDictVariable and names.changes and "__spec__" in names.real:
            for name, new, change in list(changed_entries(names)):
                if change.original is ABSENT and new.source is not None and issubclass(new.cls, code):
                    del names.changes[name]


def _drop_scratch(t: Tracer) -> None:
    """Drop the writes to a module's attributes that the next call could not notice.

    Such a write replaces an unread value that is not in the `state_dict`, or stores one like the old value.
    """
    modules = {
        value.source: value
        for value in t.heap.outside.values()
        if not is_undecided(value) and issubclass(value.cls, torch.nn.Module)
    }
    for holder in list(t.heap.mutated.values()):
        if is_undecided(holder) or not _hangs_from(holder.source, modules):
            continue
        if type(holder) is ConstDictVariable and holder.changes and holder.owner is None:
            for name, new, change in list(changed_entries(holder)):
                is_counted = name not in holder.real and (holder.complete or holder.measured)
                is_unread = change.original is UNREAD and not change.moved and not is_counted
                if (is_unread and not _is_saved(holder, name, modules.values())) or _is_alike(
                    t, change.original, new
                ):
                    del holder.changes[name]


def _hangs_from(source: Source | None, owners: Collection[Source | None]) -> bool:
    for step in source.inward() if source else ():
        if step in owners or step.form in (sources.CALL, sources.CONTENTS):
            return step in owners
    return False


def _is_saved(mapping: ConstDictVariable, name: Any, modules: Iterable[Any]) -> bool:
    """Whether `mapping[name]` is a parameter or a persistent buffer, and so part of a `state_dict`."""
    if mapping.source is None or mapping.source.key not in ("_buffers", "_parameters"):
        return False
    owners = [module.real for module in modules if vars(module.real).get("_buffers") is mapping.real]
    return not owners or any(_torch.is_persistent(owner, name) for owner in owners)


def _is_alike(t: Tracer, old: Any, new: Any) -> bool:
    """Whether `new` is `old`, or a new list or tuple of the same things."""
    if unchanged(old, new):
        return True
    if type(old) not in (ListVariable, TupleVariable) or type(new) is not type(old) or new.source is not None:
        return False
    if old.cls is not new.cls or old.items is None or new.items is None or id(old) in t.heap.mutated:
        return False
    if _has_another_name(t, old):
        return False
    return len(old.items) == len(new.items) and all(_is_alike(t, *pair) for pair in zip(old.items, new.items))


def _has_another_name(t: Tracer, value: Variable) -> bool:
    """Whether the program has reached this outside object by a second path."""
    paths = [path for path, test, first in t.guards.rows if test is IS and first is value.source]
    return any(str(path) != str(value.source) for path in paths)


def _write_rebound_buffers(t: Tracer, result: Variable) -> None:
    """Turn the rebinding of a buffer, as in `self.total = self.total + x`, into a `copy_` in the graph."""
    rebound = list(_rebound_buffers(t))
    if not rebound or not _stay_apart(t, {old: new for *_, old, new in rebound}, result):
        return
    copies = [calls.call_method(t, new, "clone") for *_, new in rebound]
    for (changes, name, old, _), copy in zip(rebound, copies):
        del changes[name]
        calls.call_method(t, _set_aside(t, old), "copy_", copy)


def _rebound_buffers(t: Tracer) -> Iterator[tuple[Any, str, TensorVariable, TensorVariable]]:
    for table in list(t.heap.mutated.values()):
        if type(table) is ConstDictVariable and table.source is not None and table.source.key == "_buffers":
            for name, new, _ in list(changed_entries(table)):
                old = reads.read(t, table.real.get(name), Source(sources.ITEM, table.source, name))
                if old is new:
                    del table.changes[name]  # type: ignore[union-attr]
                elif (
                    isinstance(old, TensorVariable)
                    and type(new) is TensorVariable
                    and str(inputs.meta_of(t, old)) == str(inputs.meta_of(t, new))
                ):
                    yield table.changes, name, old, new


def _stay_apart(t: Tracer, rebound: dict[TensorVariable, TensorVariable], result: Variable) -> bool:
    """Whether no later call could tell, by aliasing, that the rebound buffers were overwritten in place."""
    outside: list[Any] = [value for value in t.heap.outside.values() if type(value) is TensorVariable]
    returned = [
        part for part in snapshots.reachable([result], lambda _: True) if type(part) is TensorVariable
    ]
    held = [value for value in outside if value not in rebound and not is_in_arguments(value.source)]
    for old, new in rebound.items():
        inputs.require_unshared(t, old, "is rebound")
        others = held + [other for buffer, other in rebound.items() if buffer is not old]
        if any(buffer.storage.written for buffer in rebound):
            others += [value for value in outside + returned if value not in rebound]
        memories, others = new.storage.memories(), [other for other in others if other.storage is not None]
        if _has_another_name(t, old) or any(memories & other.storage.memories() for other in others):
            return False
    return True


def _set_aside(t: Tracer, buffer: TensorVariable) -> TensorVariable:
    """Make the traced code use a clone of `buffer`, and give a new Variable for the buffer itself.

    The buffer can then be overwritten, although its old value is returned or saved for the backward.
    """
    root, known = t.recording.root, t.recording.inputs
    place = next(place for place, (*_, real) in enumerate(known) if real is buffer.real)
    copy, source, real = known[place]
    node = root.inputs[root.inputs.index(copy)] = Node(root, value=copy.value)
    known[place] = node, source, real
    copy.target, copy.args, copy.inputs, copy.pure = "clone", (node,), [node], True
    copy.modes, copy.location = t.recording.modes, t.last_location
    root.nodes.insert(0, copy)
    t.inference.evaluator = None
    return inputs.new_tensor(node, cast(TensorMeta, node.value))
