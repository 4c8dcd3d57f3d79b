"""Reads the iterators and generators that enter a trace, and rebuilds those that leave it.

Under `compile`, all but the simplest stay opaque objects. Otherwise a loop with a graph break in it would be
captured again at each position of its iterator.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import inspect
import itertools
import re
import sys
import types
from collections.abc import Callable
from typing import Any, TypeAlias

from ...core.bytecode import frames, interpreter, versions
from ...core.errors import Unsupported, UnsupportedValue
from ...core.heap import reads
from ...core.heap.writes import Knowledge
from ...core.ir.guards import EQUALS, IS, IS_NOT
from ...core.model_tables import ModelTable, VariableKind
from ...core.protocol import attributes, calls, dicts, folding, iteration, lists_and_sets
from ...core.tracer import Tracer
from ...variables import (
    BoxedVariable,
    ConstantVariable,
    GeneratorVariable,
    IteratorVariable,
    ListVariable,
    ObjectVariable,
    Source,
    TupleVariable,
    Variable,
)
from ...variables.snapshots import typed
from ...variables.sources import called

table = ModelTable()
Recipe: TypeAlias = tuple[Callable[..., Any], list[Variable]]
_COUNTERS: Knowledge[list[Source]] = Knowledge(lambda t: [])  # Each `enumerate` of an outside iterator.
_VIEWS = {type(iter(getattr({}, name)())): getattr(dict, name) for name in ("keys", "values", "items")}


def _walked(iterator: Any) -> Any:
    return iterator.__reduce__()[1][0]


def _place(iterator: Any) -> Any:
    return iterator.__reduce__()[2:]


def _read_iterator(t: Tracer, value: Any, source: Source) -> Variable:
    """Read an outside iterator over a sequence, as a new iterator at the same, guarded position.

    The steps that the trace takes are replayed on the real iterator.
    """
    sequence: Any = reads.read(t, _walked(value), called(_walked, source))
    t.guards.add(called(_place, source), EQUALS, _place(value))
    containers = isinstance(sequence, ListVariable | TupleVariable)
    host = value.__reduce__()[0](lists_and_sets.items_of(t, sequence) if containers else sequence.value)
    if _place(value) not in ((), (None,)):
        host.__setstate__(*_place(value))
    iterator = IteratorVariable(type(value), host, None if containers else ConstantVariable)
    if isinstance(sequence, ListVariable):
        iterator.walks, iterator.storage, iterator.backward = (
            sequence,
            sequence.items,
            type(value) is not type(iter([])),
        )
    return iterator


def _count_after(counter: Any, steps: int) -> int | None:
    """The int that an `itertools.count` will yield after `steps` steps, or None if it does not count in ints.

    Its state is parsed from its repr, since nothing else shows it.
    """
    found = re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", itertools.count.__repr__(counter))
    return found and int(found[1]) + steps * int(found[2] or 1)


def _read_counter(t: Tracer, value: Any, source: Source) -> Variable:
    def item(steps: int) -> Variable:
        number = reads.read(t, _count_after(value, steps), called(_count_after, source, steps))
        if number.cls is not int:
            raise UnsupportedValue(f"The counter `{source}` does not count in ints.")
        return number

    return IteratorVariable(type(value), iter(range(sys.maxsize)), item)


def _unless_breaking(read: Callable[..., Variable]) -> Callable[..., Variable]:
    """Wrap the reader of an outside iterator so that it falls back to an opaque object.

    It falls back if graph breaks are allowed, under a journal checkpoint, or if `read` refuses. The program
    can still pass the object on, but cannot iterate over it.
    """

    def reader(t: Tracer, value: Any, source: Source) -> Variable:
        if not (t.options.may_break or t.journal.checkpoints):
            with contextlib.suppress(Unsupported):
                return read(t, value, source)
        return ObjectVariable(type(value))

    return reader


def _require_still(t: Tracer, iterator: Variable, *holders: Any) -> None:
    if id(iterator) in t.heap.mutated and any(id(holder) in t.heap.mutated for holder in holders):
        raise Unsupported(f"What the iterator `{iterator.source}` walks is changed too.")


def _container(iterator: Any) -> Any:
    return next(
        (part for part in gc.get_referents(iterator) if isinstance(part, dict | set | frozenset)), None
    )


def _read_hashed(t: Tracer, value: Any, source: Source) -> Variable:
    """Read an outside iterator over a dict or a set, from the items that it has left."""
    try:
        left: Any = reads.read(t, _walked(value), called(_walked, source))
    except RuntimeError:
        raise Unsupported("The container has changed its size.") from None
    items = tuple(lists_and_sets.items_of(t, left))
    iterator = IteratorVariable(type(value), iter(items))
    container = reads.read(t, _container(value), called(_container, source))
    t.heap.final_checks.append(functools.partial(_require_still, t, iterator, container))
    return iterator


def _parts(iterator: Any) -> Any:
    return iterator.__reduce__()[1:]


def _read_enumerate(t: Tracer, value: Any, source: Source) -> Variable:
    """Read an outside `enumerate`, whose steps are replayed on the real one after the graph.

    A call that advances it must not also mutate the inner iterator or its container.
    """
    inner, start = iteration.unpack(
        t, iteration.unpack(t, reads.read(t, _parts(value), called(_parts, source)))[0]
    )
    if (
        type(value) is not enumerate
        or type(inner) is not IteratorVariable
        or inner.cls in (itertools.count, enumerate)
    ):
        raise Unsupported("What it walks is not known.")
    if _COUNTERS.of(t, inner):
        raise Unsupported("Another one walks the same.")
    _COUNTERS.of(t, inner).append(source)
    items = map(inner.convert, copy.copy(inner.host)) if inner.convert else copy.copy(inner.host)
    places = enumerate(items, folding.scalar(t, start))
    pairs = tuple(TupleVariable(tuple, (ConstantVariable(place), item)) for place, item in places)
    iterator, container = IteratorVariable(enumerate, iter(pairs)), _container(inner.real)
    holders = inner, inner.walks, container is not None and t.heap.outside.get(id(container))
    t.heap.final_checks.append(functools.partial(_require_still, t, iterator, *holders))
    t.heap.final_checks.append(functools.partial(_require_sole_reader, t, iterator, inner))
    return iterator


def _require_sole_reader(t: Tracer, counter: IteratorVariable, inner: IteratorVariable) -> None:
    """Refuse if the trace advanced an outside `enumerate` and also reached its inner iterator another way.

    The steps of the `enumerate` do not show in the Variable of `inner`. So this also adds guards that no
    other outside iterator is an alias of `inner`.
    """
    if id(counter) not in t.heap.mutated:
        return
    is_own = inner.source is not None and any(step is counter.source for step in inner.source.inward())
    if not is_own or any(test is IS and other is inner.source for _, test, other in t.guards.rows):
        raise Unsupported(f"What the iterator `{counter.source}` walks is read in another way too.")
    for other in t.heap.outside.values():
        if other.cls is inner.cls and other is not inner:
            t.guards.add(inner.source, IS_NOT, other.source)


def _read_stateless(t: Tracer, value: Any, source: Source) -> Variable:
    """Read an outside `zip`, `map` or `filter`, by making a new one over the same inner iterators.

    These have no position of their own: they only pass on what their iterators yield.
    """
    if type(value) not in (zip, map, filter):
        raise Unsupported("It is of a subclass.")
    given, *strict = iteration.unpack(t, reads.read(t, _parts(value), called(_parts, source)))
    parts = iteration.unpack(t, given)
    if not all(part.cls.__module__ in ("builtins", "itertools") for part in parts[type(value) is not zip :]):
        raise Unsupported("An `__iter__` of the program's would run again.")
    made: Any = calls.call(
        t, reads.read_fixed(t, type(value)), parts, {"strict": strict[0]} if strict else {}
    )
    return BoxedVariable(type(value), made.payload)


def _call_behind(generator: Any) -> Any:
    """The function and the arguments that have made a generator, or None once it has started."""
    if inspect.getgeneratorstate(generator) != inspect.GEN_CREATED:
        return None
    code, values = generator.gi_code, generator.gi_frame.f_locals
    function = next(part for part in gc.get_referents(generator) if getattr(part, "__code__", None) is code)
    return function, *[values[name] for name in code.co_varnames[: _parameter_count(code)]]


def _parameter_count(code: types.CodeType) -> int:
    stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code.co_argcount + code.co_kwonlyargcount + stars.bit_count()


def _call_with(function: Any, *values: Any) -> Any:
    """Call `function` with one value for each parameter, given in the order of `co_varnames`."""
    code = function.__code__
    named = code.co_argcount + code.co_kwonlyargcount
    more = values[named] if code.co_flags & inspect.CO_VARARGS else ()
    keywords = dict(zip(code.co_varnames[code.co_argcount : named], values[code.co_argcount :]))
    if code.co_flags & inspect.CO_VARKEYWORDS:
        keywords.update(values[-1])
    return function(*values[: code.co_argcount], *more, **keywords)


def _read_generator(t: Tracer, value: Any, source: Source) -> Variable:
    """Read an outside generator that has not started.

    If the call runs it to its end, the real one is closed.
    """
    if _call_behind(value) is None:
        raise Unsupported("It has started.")
    parts: list[Any] = iteration.unpack(t, reads.read(t, _call_behind(value), called(_call_behind, source)))
    function, *values = parts
    code = frames.code_of(t, function)
    if (
        versions.HAS_INDEX_SLOT
        and code.names[:1] == (".0",)
        and values[0].cls not in (list, tuple, range, str)
    ):
        if not hasattr(values[0].cls, "__next__"):
            raise Unsupported("It holds an iterator that cannot be read.")
    unbound = [None] * (code.argument_count + len(code.padding) - len(values))
    frame = frames.Frame(function, code, values + unbound, [], code.entry)
    return interpreter.run(t, frame, frame.inst)


def _cannot_leave(value: Variable, why: str = "") -> UnsupportedValue:
    reason = f"A {value.cls.__name__} that was made in the trace cannot leave it{why}."
    return UnsupportedValue(reason, "Turn it into a list, or make it outside.")


def _resumed(sequence: Any, place: int | None, backward: bool = False) -> Any:
    iterator: Any = reversed(sequence) if backward else iter(sequence)
    if place is not None:
        iterator.__setstate__(place)
    return iterator


def _advanced(view: Callable[..., Any], mapping: Any, steps: int) -> Any:
    iterator = iter(view(mapping))
    next(itertools.islice(iterator, steps, steps), None)
    return iterator


def _of_immutable(t: Tracer, iterator: Variable) -> Recipe:
    if not isinstance(iterator, IteratorVariable):
        raise UnsupportedValue("An iterator whose length depends on the data cannot leave the trace.")
    sequence, place = _walked(iterator.host), _place(iterator.host)
    walked = TupleVariable(tuple, sequence) if type(sequence) is tuple else ConstantVariable(sequence)
    return _resumed, [walked, ConstantVariable(place[0] if place else None)]


def _of_mutable(t: Tracer, iterator: Any) -> Recipe:
    walks = getattr(iterator, "walks", None)
    if t.options.may_break or walks is None or walks.cls not in (list, dict):
        raise _cannot_leave(iterator)
    if walks.source is not None and id(walks) in t.heap.mutated:
        raise _cannot_leave(iterator, ", since what it walks is changed")
    if walks.cls is dict:
        if [*map(typed, dicts.complete(t, walks))] != [*map(typed, iterator.first_contents)]:
            raise _cannot_leave(iterator, ", since what it walks is changed")
        return functools.partial(_advanced, _VIEWS[iterator.cls]), [walks, ConstantVariable(iterator.steps)]
    place, backward = iterator.position().index, ConstantVariable(iterator.backward)
    if not place:  # It has ended, and has let go of the list.
        return _ended, [backward]
    return _resumed, [walks, ConstantVariable(place[0]), backward]


def _ended(backward: bool) -> Any:
    next(iterator := _resumed([], None, backward), None)
    return iterator


def _chained(source: Any, rest: Any) -> Any:
    return itertools.chain.from_iterable(itertools.chain([] if source is None else [source], rest or ()))


# For each class that a polyfill stands in for: the polyfill's attributes, and what makes a real one of them.
_REMADE: dict[type, tuple[str, Callable[..., Any]]] = {
    enumerate: ("source last", lambda source, last: enumerate(source, last + 1)),
    zip: ("sources strict", lambda sources, strict: zip(*sources, strict=strict)),
    map: ("function source more", lambda function, source, more: map(function, source, *more)),
    filter: ("function source", filter),
    itertools.count: ("value step", itertools.count),
    itertools.repeat: ("item left", lambda item, left: itertools.repeat(item, *[left] * (left is not None))),
    itertools.chain: ("source iterables", _chained),
}


def _of_polyfill(t: Tracer, iterator: Any) -> Recipe:
    if t.options.may_break or iterator.cls not in _REMADE or type(iterator) is not BoxedVariable:
        raise _cannot_leave(iterator)
    if iterator.cls is map and attributes.get(t, iterator.payload, "rows").cls is not types.NoneType:
        raise _cannot_leave(iterator)
    names, remake = _REMADE[iterator.cls]
    parts = [attributes.get(t, iterator.payload, name) for name in names.split()]
    return remake, [
        iteration.as_tuple(t, part) if name in ("sources", "more") else part
        for name, part in zip(names.split(), parts)
    ]


def _finished(code: types.CodeType) -> Any:
    generator: Any = (_ for _ in ())
    generator.close()
    generator.__name__, generator.__qualname__ = code.co_name, code.co_qualname
    return generator


def _of_generator(t: Tracer, generator: Any) -> Recipe:
    """The function and arguments that rebuild a generator which leaves the trace unstarted or finished.

    The body of an unstarted one then runs as plain Python.
    """
    if t.options.may_break or type(generator) is not GeneratorVariable:
        raise _cannot_leave(generator)
    frame, code = generator.frame, generator.code
    if frame is None:
        return _finished, [ConstantVariable(code)]
    if generator.started or frame.function.code is not frame.code or frame.function.globals.fixed:
        raise _cannot_leave(generator, " once it has started" * generator.started)
    pairs = zip(code.co_varnames[: _parameter_count(code)], frame.locals)
    return _call_with, [
        frame.function,
        *[part.content if name in code.co_cellvars else part for name, part in pairs],
    ]


table.represent(VariableKind(read=_read_iterator, rebuild=_of_mutable), type(iter([])), type(reversed([])))
table.represent(
    VariableKind(read=_read_iterator, rebuild=_of_immutable),
    *[type(iter(sample)) for sample in ((), "", "é", range(0))],
)
table.represent(
    VariableKind(read=_unless_breaking(_read_hashed), rebuild=_of_mutable), *_VIEWS, type(iter(set()))
)
table.represent(VariableKind(rebuild=_of_polyfill), itertools.repeat, itertools.chain)
table.represent(VariableKind(read=_read_counter, rebuild=_of_polyfill), itertools.count)
table.represent(VariableKind(read=_unless_breaking(_read_enumerate), rebuild=_of_polyfill), enumerate)
table.represent(VariableKind(read=_unless_breaking(_read_stateless), rebuild=_of_polyfill), zip, map, filter)
table.represent(
    VariableKind(read=_unless_breaking(_read_generator), rebuild=_of_generator), types.GeneratorType
)
