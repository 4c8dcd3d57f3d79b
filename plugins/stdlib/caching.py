"""The model of `functools.lru_cache`.

The real cache is never changed while tracing. A call of a cached function is one of three things:

- a hit: the entry is read under a guard;
- a miss whose function has no effects and returns a *lasting* value: an immutable constant or an outside
  object. Hit or miss, the result is that value, so the capture serves both, and a real call after the graph
  keeps the cache up to date;
- any other miss: the capture is for calls in which the entry is missing, and stores the traced result.
"""

from __future__ import annotations

import functools
import gc
import threading
import types
from collections.abc import Callable
from typing import Any

import attrs
import torch

from ...core.errors import SideEffect, Unsupported
from ...core.heap import reads
from ...core.heap.journal import Event
from ...core.heap.writes import Knowledge
from ...core.ir.guards import HOLDS
from ...core.model_tables import ModelTable
from ...core.process import isolation, signals
from ...core.protocol import calls, dicts, folding, keys
from ...core.protocol.deferred_calls import defer
from ...core.tracer import Tracer
from ...variables import (
    BoxedVariable,
    ConstantVariable,
    ConstDictVariable,
    ObjectVariable,
    Source,
    TupleVariable,
    Variable,
)
from ...variables.sources import called
from ...variables.values import TRUE
from .partials import bind_as_method

table = ModelTable()
Wrapper: Any = functools._lru_cache_wrapper


def _internals(wrapper: Any) -> tuple[Any, dict[Any, Any], Any]:
    """The wrapped function, cache dict and keyword marker of an lru_cache, which only `gc` exposes."""
    parts = gc.get_referents(wrapper)
    marker = max(index for index, part in enumerate(parts) if type(part) is object)
    return parts[marker - 1], parts[marker - 2], parts[marker]


_MISS = object()


def _cached(wrapper: Any, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> Any:
    """The result that an lru_cache holds for these arguments, or `_MISS`. This does not count as a use."""
    options, (_, cache, marker) = wrapper.cache_parameters(), _internals(wrapper)
    key: Any = (*args, *([marker] if kwargs else []), *[part for pair in kwargs for part in pair])
    if options["typed"]:
        key += (*map(type, args), *[type(value) for _, value in kwargs])
    elif len(key) == 1 and type(key[0]) in (int, str):
        key = key[0]
    found = cache.get(key, _MISS)
    if found is _MISS or options["maxsize"] is None:
        return found
    links = gc.get_referents(wrapper)[1:]  # The key, result and type of each link, oldest first.
    return next(
        links[index + 1]
        for index in range(0, 3 * len(cache), 3)
        if links[index] is key or links[index] == key
    )


def _agrees(wrapper: Any, args: Any, kwargs: Any, expected: Any) -> bool:
    found = _cached(wrapper, args, kwargs)
    return (
        found is _MISS
        or found is expected
        or (type(found) is type(expected) and repr(found) == repr(expected))
    )


def _use(wrapper: Any, args: Any, kwargs: Any) -> None:
    wrapper(*args, **dict(kwargs))


def _overflows(wrapper: Any, added: int) -> bool:
    info = wrapper.cache_info()
    return info.maxsize is not None and info.currsize + added > info.maxsize


def _is_missing(wrapper: Any, args: Any, kwargs: Any) -> bool:
    return _cached(wrapper, args, kwargs) is _MISS


@attrs.define(eq=False)
class _Filling:
    """Stands in for a cached function while `_store` adds an entry to its lru_cache.

    The first call from the storing thread returns `result`. Any other call goes to `function`, a copy of the
    original.
    """

    function: Callable[..., Any]
    result: Any
    thread: int | None = attrs.Factory(threading.get_ident)

    def answer(self, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self.thread:
            return self.function(*args, **kwargs)
        self.thread = None
        return self.result


def _ask_the_filling(*args: Any, **kwargs: Any) -> Any:
    return "the filling".answer(args, kwargs)  # type: ignore[attr-defined]


def _store(wrapper: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Add `result` to a real lru_cache, as the entry for these arguments.

    Only a call adds an entry, so the wrapped function's code is briefly swapped for a stub that returns it.
    """
    function, stub = _internals(wrapper)[0], _ask_the_filling.__code__
    with isolation.lock, signals.held_back():  # No capture may read the stub.
        code = function.__code__
        twin = types.FunctionType(
            code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
        constants = [_Filling(twin, result) if part == "the filling" else part for part in stub.co_consts]
        function.__code__ = stub.replace(co_freevars=code.co_freevars, co_consts=tuple(constants))
        try:
            _use(wrapper, args, kwargs)
        finally:
            function.__code__ = code


@attrs.frozen
class _Call:
    """One traced call of an outside lru_cache, with its arguments as Variables, real values and a key."""

    cache: ObjectVariable
    given: tuple[Variable, Variable]  # The arguments, and the pairs of keyword arguments.
    real: tuple[Any, ...]  # Empty if one of them is a new object, which no entry can have.
    paths: tuple[Any, ...]  # How a guard fetches the values in `real`.
    key: Any  # Equal for two calls exactly if the cache takes them for one.

    def guard(self, question: Callable[..., Any], *more: Any) -> Source:
        return called(question, self.cache.real, *self.paths, *more)

    def use(self, t: Tracer, early: bool) -> None:
        """Queue a real call of the cache for after the graph, to keep its statistics and LRU order right."""
        t.journal.events.append(Event(_use, (self.cache, *self.given), "", early))


def _describe(
    t: Tracer, cache: ObjectVariable, args: tuple[Variable, ...], kwargs: dict[str, Variable]
) -> _Call:
    pairs = [TupleVariable(tuple, (ConstantVariable(name), value)) for name, value in kwargs.items()]
    given = TupleVariable(tuple, args), TupleVariable(tuple, tuple(pairs))
    is_typed = cache.real.cache_parameters()["typed"]
    host_keys = [keys.host_key(t, part if is_typed else _with_plain_sizes(part)) for part in given]
    by_type = is_typed or (len(args) == 1 and not kwargs and args[0].cls in (int, str))
    key = *host_keys, tuple(id(arg.cls) for arg in (*args, *kwargs.values()) if by_type)
    if _holds_a_new_object(tuple(host_keys)):
        return _Call(cache, given, (), (), key)
    located = list(map(keys.locate, host_keys))
    if any(place is keys.NEEDS_ALL_KEYS for place in located):
        raise Unsupported(
            f"`{cache.source}` is an lru_cache, and is called with an object that has its own hash."
        )
    real, paths = zip(*located)
    return _Call(cache, given, real, paths, key)


def _with_plain_sizes(value: Variable) -> Variable:
    """Replace each `torch.Size` in `value` with a plain tuple, which hashes and compares the same."""
    if type(value) is TupleVariable and value.cls in (tuple, torch.Size):
        return TupleVariable(tuple, tuple(map(_with_plain_sizes, value.items)))
    return value


def _holds_a_new_object(key: Any) -> bool:
    if type(key) is tuple:
        return any(map(_holds_a_new_object, key))
    return type(key) is keys.Key and key.by_identity and key.variable.source is None


@table.model(vars(Wrapper)["__call__"])
def _call_cached(t: Tracer, self: ObjectVariable, /, *args: Variable, **kwargs: Variable) -> Variable:
    if isinstance(self, BoxedVariable):
        return calls.call(t, self.payload, list(args), kwargs)
    wrapper = reads.pin(t, self)
    run = functools.partial(calls.call, t, reads.read_fixed(t, _internals(wrapper)[0]), list(args), kwargs)
    if wrapper.cache_parameters()["maxsize"] == 0:
        return run()
    call, misses = _describe(t, self, args, kwargs), _MISSES.of(t, self)
    if call.key in misses.lasting:
        call.use(t, early=True)
        return misses.lasting[call.key]
    stored = dicts.lookup(t, misses.stored, call.key)
    found = _MISS if stored or not call.real else _cached(wrapper, *call.real)
    if stored is None and found is _MISS:
        return _miss(t, call, misses, run)
    added = len(misses.lasting) + len(misses.stored.entries)
    if added and reads.query(t, _overflows, wrapper, added) is TRUE:
        raise Unsupported(
            f"The lru_cache `{self.source}` drops entries within one call.", "Raise its maxsize."
        )
    call.use(t, early=stored is None)
    return stored or reads.read(t, found, call.guard(_cached))


@attrs.frozen
class _Misses:
    """The results of the calls that missed one lru_cache during this trace, by cache key."""

    stored: ConstDictVariable  # It is journalled, since only some paths may store an entry.
    lasting: dict[Any, Variable] = attrs.Factory(dict)  # These hold on every path.


def _no_misses(t: Tracer) -> _Misses:
    stored = ConstDictVariable(dict, {})
    stored.born = 0  # Like the cache, it is older than any branch.
    t.heap.private.append(stored)
    return _Misses(stored)


_MISSES = Knowledge(_no_misses)


def _miss(t: Tracer, call: _Call, misses: _Misses, run: Callable[[], Variable]) -> Variable:
    def effects() -> tuple[int, int]:
        return t.recording.node_count, sum(not event.early for event in t.journal.events)

    before, result = effects(), run()
    value = _lasting_value(t, result) if call.real else _MISS
    # A real call runs before the replay, and so would not see what the trace has changed.
    if value is not _MISS and effects() == before and not t.heap.mutated:
        misses.lasting[call.key] = result
        t.guards.add(call.guard(_agrees, value), HOLDS)
        call.use(t, early=True)
        return result
    if t.journal.seal is not None:
        raise SideEffect(
            f"{t.journal.seal.what} fills the lru_cache `{call.cache.source}`.", "Call it once beforehand."
        )
    if type(_internals(call.cache.real)[0]) is not types.FunctionType:
        raise Unsupported("An lru_cache around something other than a function cannot be filled.")
    dicts.store(t, misses.stored, call.key, result)
    if call.real:
        t.guards.add(call.guard(_is_missing), HOLDS)
    defer(t, f"fill the lru_cache {call.cache.source}", _store, call.cache, *call.given, result)
    return result


table.add(Wrapper.__get__, bind_as_method)


def _lasting_value(t: Tracer, result: Any) -> Any:
    """The real value of `result` if it is an immutable constant or an outside object, otherwise `_MISS`."""
    if isinstance(result, ObjectVariable) and result.source is not None and result.cls is not tuple:
        return reads.pin(t, result)
    try:
        value = folding.to_python(t, result)
        hash(value)
    except (Unsupported, TypeError):
        return _MISS
    return value


@table.model(Wrapper)
def _new_cache(
    t: Tracer, function: Variable, maxsize: Variable, typed: Variable, info: Variable, /
) -> Variable:
    return BoxedVariable(Wrapper, calls.call_real(t, _Memo, function, maxsize, typed))


class _Memo:
    """The polyfill of an lru_cache that is created inside the trace."""

    def __init__(self, function: Any, maxsize: int | None, typed: bool) -> None:
        self.function, self.maxsize, self.typed = function, maxsize, typed
        self.results: dict[Any, Any] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        exact = self.typed or (len(args) == 1 and not kwargs and type(args[0]) in (int, str))
        key = args, tuple(kwargs.items()), exact and tuple(map(type, (*args, *kwargs.values())))
        result = self.results[key] = (
            self.results.pop(key) if key in self.results else self.function(*args, **kwargs)
        )
        if self.maxsize is not None and len(self.results) > self.maxsize:
            del self.results[next(iter(self.results))]
        return result
