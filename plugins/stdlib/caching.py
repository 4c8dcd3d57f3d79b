"""`functools.partial` and `functools.lru_cache`."""

from __future__ import annotations

import functools
import gc
import types
from typing import Any

from ...core.errors import SideEffect, Unsupported
from ...core.protocol import attributes, calls, classes, exceptions, folding, keys
from ...core.state import dicts, reads
from ...core.state.guards import HOLDS
from ...core.state.writes import Event, write_slot
from ...core.tables import ModelTable, VariableKind
from ...core.tracer import Tracer
from ...variables import (
    BoxedVariable,
    ConstantVariable,
    ConstDictVariable,
    ObjectVariable,
    TupleVariable,
    Variable,
)
from ...variables.sources import called
from ...variables.values import TRUE

table = ModelTable()
_PARTIAL: Any = functools.partial
_PARTS = _PARTIAL.func, _PARTIAL.args, _PARTIAL.keywords
_PARTIAL_IS_NO_METHOD = not hasattr(functools, "Placeholder")
Wrapper: Any = functools._lru_cache_wrapper


def _parts(t: Tracer, partial: ObjectVariable) -> list[Any]:
    function, args, keywords = (reads.read_slot(t, partial, field) for field in _PARTS)
    if any(arg.cls.__name__ == "_PlaceholderType" for arg in args.items):  # type: ignore[union-attr]
        raise Unsupported("A partial has a Placeholder among its arguments.")
    return [function, args, keywords]


@table.model(_PARTIAL.__new__)
def _new_partial(t: Tracer, cls: Variable, /, *args: Variable, **kwargs: Variable) -> Variable:
    made = ObjectVariable(classes.subtype_to_make(t, cls, _PARTIAL))
    if not args or not calls.is_callable(t, args[0]):
        raise exceptions.error(
            t,
            TypeError,
            "the first argument must be callable" if args else "type 'partial' takes at least one argument",
        )
    function, *bound = args
    names = (
        function.cls is _PARTIAL and isinstance(function, ObjectVariable) and reads.instance_dict(t, function)
    )
    if isinstance(function, ObjectVariable) and names and dicts.is_empty(t, names):
        function, earlier, keywords = _parts(t, function)
        bound, kwargs = [*earlier.items, *bound], dict(dicts.pairs(t, keywords)) | kwargs
    for field, value in zip(
        _PARTS, (function, TupleVariable(tuple, tuple(bound)), ConstDictVariable(dict, kwargs))
    ):
        write_slot(t, made, field, value)
    return made


@table.model(vars(_PARTIAL)["__call__"])
def _call_partial(t: Tracer, self: ObjectVariable, /, *args: Variable, **kwargs: Variable) -> Variable:
    function, bound, keywords = _parts(t, self)
    return calls.call(t, function, [*bound.items, *args], dict(dicts.pairs(t, keywords)) | kwargs)


def _make_partial(cls: Any, function: Any, args: Any, keywords: Any) -> Any:
    return _PARTIAL.__new__(cls, function, *args, **keywords)


table.represent(
    VariableKind(rebuild=lambda t, self: (_make_partial, [attributes.class_of(t, self), *_parts(t, self)])),
    _PARTIAL,
)


@table.polyfill(_PARTIAL.__repr__)
def _partial_repr(self: Any, /) -> str:
    parts = [
        repr(self.func),
        *map(repr, self.args),
        *[f"{name}={value!r}" for name, value in self.keywords.items()],
    ]
    return f"{'functools.' * (type(self) is _PARTIAL)}{type(self).__name__}({', '.join(parts)})"


def _internals(wrapper: Any) -> tuple[Any, dict[Any, Any], Any]:
    """The function, the cache and the keyword marker of an lru_cache, which only the collector can see."""
    parts = gc.get_referents(wrapper)
    marker = max(index for index, part in enumerate(parts) if type(part) is object)
    return parts[marker - 1], parts[marker - 2], parts[marker]


_MISS = object()


def _cached(wrapper: Any, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> Any:
    """What a call would find in the cache, without counting as a use."""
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


def _locate(t: Tracer, value: Variable) -> Any:
    """The real argument, and how a guard gets it. None if that takes the user's `__hash__`, or it is new."""
    located = keys.locate(keys.host_key(t, value))
    return None if located is keys.NEEDS_ALL_KEYS or located is keys.MADE_INSIDE else located


@table.model(vars(Wrapper)["__call__"])
def _call_cached(t: Tracer, self: ObjectVariable, /, *args: Variable, **kwargs: Variable) -> Variable:
    if isinstance(self, BoxedVariable):
        return calls.call(t, self.payload, list(args), kwargs)
    wrapper = reads.pin(t, self)
    function, options = reads.read_fixed(t, _internals(wrapper)[0]), wrapper.cache_parameters()
    if options["maxsize"] == 0:
        return calls.call(t, function, list(args), kwargs)
    pairs = [TupleVariable(tuple, (ConstantVariable(name), value)) for name, value in kwargs.items()]
    given = TupleVariable(tuple, args), TupleVariable(tuple, tuple(pairs))
    located = [_locate(t, part) for part in given]
    if None in located:
        reason = (
            f"`{self.source}` is an lru_cache, and is called with an object that has its own hash or is new."
        )
        raise Unsupported(reason)
    (real_args, real_kwargs), paths = zip(*located)
    exact = options["typed"] or (len(args) == 1 and not kwargs and args[0].cls in (int, str))
    key = (
        *[keys.host_key(t, part) for part in given],
        exact and tuple(id(arg.cls) for arg in (*args, *kwargs.values())),
    )
    # What this call has added, each with whether it is pure.
    added = t.memo.setdefault(("lru_cache", self), {})
    found = _cached(wrapper, real_args, real_kwargs)

    if key in added or found is not _MISS:
        result, pure = added.get(key) or (reads.read(t, found, called(_cached, wrapper, *paths)), False)
        if added and not pure and reads.query(t, _overflows, wrapper, len(added)) is TRUE:
            raise Unsupported(
                f"The lru_cache `{self.source}` drops entries within one call.", "Raise its maxsize."
            )
        # A hit runs none of the user's code, and keeps the counts and the order true.
        t.events.append(Event(_use, (self, *given), "", early=pure or key not in added))
        return result

    effects = t.node_count, sum(not event.early for event in t.events)
    result = calls.call(t, function, list(args), kwargs)
    value = _lasting_value(t, result)
    pure = (
        value is not _MISS
        and not t.mutated
        and effects == (t.node_count, sum(not event.early for event in t.events))
    )
    added[key] = result, pure
    if pure:
        # Hit or miss, the answer is the same, so the real call may fill the cache under this capture.
        t.guards.append((called(_agrees, wrapper, *paths, value), HOLDS, None))
        t.events.append(Event(_use, (self, *given), "", early=True))
    elif t.scope is not None:
        raise SideEffect(f"{t.scope.what} fills the lru_cache `{self.source}`.", "Call it once beforehand.")
    else:
        t.guards.append((called(_is_missing, wrapper, *paths), HOLDS, None))
        t.events.append(Event(_store, (self, *given, result), f"fill the lru_cache {self.source}"))
    return result


def _lasting_value(t: Tracer, result: Any) -> Any:
    """The real result, if it is an immutable constant or an outside object."""
    if isinstance(result, ObjectVariable) and result.source is not None and result.cls is not tuple:
        return reads.pin(t, result)
    try:
        value = folding.to_python(t, result)
        hash(value)
    except (Unsupported, TypeError):
        return _MISS
    return value


def _overflows(wrapper: Any, added: int) -> bool:
    info = wrapper.cache_info()
    return info.maxsize is not None and info.currsize + added > info.maxsize


def _is_missing(wrapper: Any, args: Any, kwargs: Any) -> bool:
    return _cached(wrapper, args, kwargs) is _MISS


def _store(wrapper: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Only a call can add an entry, so for one call the wrapped function just returns `result`."""
    function = _internals(wrapper)[0]
    if type(function) is not types.FunctionType:
        raise Unsupported("An lru_cache around something other than a function cannot be filled.")
    code, defaults = function.__code__, function.__kwdefaults__
    stub = (lambda *args, _treetrace_result=None, **kwargs: _treetrace_result).__code__
    function.__kwdefaults__ = {**(defaults or {}), "_treetrace_result": result}
    function.__code__ = stub.replace(co_freevars=code.co_freevars)
    try:
        _use(wrapper, args, kwargs)
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults


@table.model(Wrapper.__get__)
def _bind(t: Tracer, self: Variable, obj: Variable, owner: Variable | None = None, /) -> Variable:
    if obj.cls is types.NoneType and (owner is None or owner.cls is types.NoneType):
        raise exceptions.error(t, TypeError, "__get__(None, None) is invalid")
    return self if obj.cls is types.NoneType else calls.call_real(t, types.MethodType, self, obj)


def _bind_partial(t: Tracer, self: Variable, obj: Variable, owner: Variable | None = None, /) -> Variable:
    if _PARTIAL_IS_NO_METHOD and obj.cls is not types.NoneType:
        raise Unsupported(
            "A partial is used as a method, which Python 3.13 warns of.", "Make it a staticmethod."
        )
    return _bind(t, self, obj, owner)


if "__get__" in vars(_PARTIAL):
    table.add(_PARTIAL.__get__, _bind_partial)


@table.model(Wrapper)
def _new_cache(
    t: Tracer, function: Variable, maxsize: Variable, typed: Variable, info: Variable, /
) -> Variable:
    return BoxedVariable(Wrapper, calls.call_real(t, _Memo, function, maxsize, typed))


class _Memo:
    """An lru_cache that was made in the trace."""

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
