"""The model of `functools.partial`."""

from __future__ import annotations

import functools
import types
from typing import Any

from ...core.errors import Unsupported
from ...core.heap import reads
from ...core.heap.writes import write_slot
from ...core.model_tables import ModelTable, VariableKind
from ...core.protocol import attributes, calls, classes, dicts, exceptions
from ...core.tracer import Tracer
from ...variables import (
    ConstDictVariable,
    ObjectVariable,
    TupleVariable,
    Variable,
)

table = ModelTable()
_PARTIAL: Any = functools.partial
_PARTS = _PARTIAL.func, _PARTIAL.args, _PARTIAL.keywords
_PARTIAL_IS_NO_METHOD = not hasattr(functools, "Placeholder")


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


@table.polyfill(_PARTIAL.__reduce__)
def _reduce_partial(self: Any, /) -> Any:
    return type(self), (self.func,), (self.func, self.args, self.keywords, vars(self) or None)


@table.model(_PARTIAL.__setstate__)
def _set_state(t: Tracer, self: ObjectVariable, state: Variable, /) -> None:
    parts = list(state.items) if isinstance(state, TupleVariable) else []
    is_usual = len(parts) == 4 and (parts[1].cls, parts[2].cls) == (tuple, dict) and self.source is None
    if not (is_usual and calls.is_callable(t, parts[0]) and parts[3].cls in (dict, types.NoneType)):
        raise Unsupported("An outside partial is given a state, or a new one is given an unusual state.")
    for field, value in zip(_PARTS, parts):
        write_slot(t, self, field, value)
    if parts[3].cls is dict or self.dict is not None:
        attributes.assign(
            t, self, "__dict__", parts[3] if parts[3].cls is dict else ConstDictVariable(dict, {})
        )


@table.polyfill(_PARTIAL.__repr__)
def _partial_repr(self: Any, /) -> str:
    parts = [
        repr(self.func),
        *map(repr, self.args),
        *[f"{name}={value!r}" for name, value in self.keywords.items()],
    ]
    return f"{'functools.' * (type(self) is _PARTIAL)}{type(self).__name__}({', '.join(parts)})"


def bind_as_method(t: Tracer, self: Variable, obj: Variable, owner: Variable | None = None, /) -> Variable:
    if obj.cls is types.NoneType and (owner is None or owner.cls is types.NoneType):
        raise exceptions.error(t, TypeError, "__get__(None, None) is invalid")
    return self if obj.cls is types.NoneType else calls.call_real(t, types.MethodType, self, obj)


def _bind_partial(t: Tracer, self: Variable, obj: Variable, owner: Variable | None = None, /) -> Variable:
    if _PARTIAL_IS_NO_METHOD and obj.cls is not types.NoneType:
        raise Unsupported(
            "A partial is used as a method, which Python 3.13 warns of.", "Make it a staticmethod."
        )
    return bind_as_method(t, self, obj, owner)


if "__get__" in vars(_PARTIAL):
    table.add(_PARTIAL.__get__, _bind_partial)
