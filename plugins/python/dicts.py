"""Models of dict, OrderedDict, their views, and mappingproxy."""

from __future__ import annotations

import operator
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from ...core.bytecode.expressions import mapping_pairs
from ...core.errors import Unsupported
from ...core.heap import reads
from ...core.heap.writes import write_slot
from ...core.model_tables import Field, ModelTable
from ...core.protocol import (
    attributes,
    calls,
    classes,
    dicts,
    exceptions,
    iteration,
    lists_and_sets,
    operators,
)
from ...core.protocol.keys import host_key, key_variable, one_search
from ...core.tracer import Tracer
from ...variables import (
    ConstantVariable,
    ConstDictVariable,
    ObjectVariable,
    SetVariable,
    TupleVariable,
    Variable,
    ViewVariable,
)
from ...variables.values import FALSE, NONE, NOT_IMPLEMENTED, TRUE
from ..polyfills.mappings import dict_fromkeys

table = ModelTable()
Mapping = ConstDictVariable


def _methods(name: str) -> list[Any]:
    return [vars(cls)[name] for cls in (dict, OrderedDict) if name in vars(cls)]


@table.model(dict.__new__)
def _new(t: Tracer, cls: Variable, /, *args: Variable, **kwargs: Variable) -> Variable:
    real = classes.subtype_to_make(t, cls, dict)
    return ConstDictVariable(real, OrderedDict() if issubclass(real, OrderedDict) else {})


@table.model(dict.__init__, dict.update)
def _update(t: Tracer, self: Mapping, other: Variable | None = None, /, **kwargs: Variable) -> None:
    pairs = [] if other is None else mapping_pairs(t, other)
    size = len(other.entries) if isinstance(other, Mapping) else None
    for key, value in pairs or ():
        dicts.store(t, self, key, value)
        if isinstance(other, Mapping) and other.complete and len(other.entries) != size:
            raise Unsupported("A dict changes while another is updated from it.")
    for index, pair in enumerate(iteration.iterate(t, other)) if pairs is None and other else ():
        if not iteration.is_iterable(t, pair):
            raise exceptions.error(
                t, TypeError, f"cannot convert dictionary update sequence element #{index} to a sequence"
            )
        parts = iteration.unpack(t, pair)
        if len(parts) != 2:
            raise exceptions.error(
                t,
                ValueError,
                f"dictionary update sequence element #{index} has length {len(parts)}; 2 is required",
            )
        dicts.store(t, self, host_key(t, parts[0]), parts[1])
    for key, value in kwargs.items():
        dicts.store(t, self, key, value)


@table.model(dict)
def _dict(t: Tracer, other: Variable | None = None, /, **kwargs: Variable) -> Variable:
    made = ConstDictVariable(dict, {})
    _update(t, made, other, **kwargs)
    return made


@table.model(vars(dict)["fromkeys"])
def _from_keys(t: Tracer, cls: Any, /, *args: Any) -> Variable:
    plain = getattr(cls, "real", None) is dict and len(args) in (1, 2)
    if not plain or args[0].cls not in (dict, set, frozenset):
        return calls.call_real(t, dict_fromkeys, cls, *args)
    iterable, value = (*args, NONE)[:2]
    # These already know the hashes of their keys.
    known: Any = lists_and_sets.members_in_order if isinstance(iterable, SetVariable) else dicts.complete
    return ConstDictVariable(dict, dict.fromkeys(known(t, iterable), value))


table.add(dict.copy, lambda t, self, /: _dict(t, self))
table.add(
    vars(dict)["__class_getitem__"], lambda t, cls, item, /: calls.call_real(t, types.GenericAlias, cls, item)
)
table.add(vars(defaultdict)["__class_getitem__"], table.rows[id(vars(dict)["__class_getitem__"])][1])


@table.model(dict.__len__)
def _length(t: Tracer, self: Mapping, /) -> Variable:
    length = dicts.length(t, self)
    return ConstantVariable(length) if isinstance(length, int) else length


@table.model(dict.__contains__)
def _contains(t: Tracer, self: Mapping, key: Variable, /) -> Variable:
    return TRUE if dicts.contains(t, self, dicts.key_to_find(t, self, key)) else FALSE


@table.model(dict.__getitem__)
def _get_item(t: Tracer, self: Mapping, key: Variable, /) -> Variable:
    found = dicts.lookup(t, self, dicts.key_to_find(t, self, key))
    if found is not None:
        return found
    fallback = attributes.lookup(t, self.cls, "__missing__")
    if fallback is None:
        raise exceptions.error(t, KeyError, key)
    return calls.call_special(t, fallback, self, key)


@table.model(dict.get)
def _get(t: Tracer, self: Mapping, key: Variable, default: Variable = NONE, /) -> Variable:
    return dicts.lookup(t, self, dicts.key_to_find(t, self, key)) or default


@table.model(OrderedDict.__setitem__)
def _set_item(t: Tracer, self: Mapping, key: Variable, value: Variable, /) -> None:
    dicts.store(t, self, host_key(t, key), value)


@table.model(*_methods("__delitem__"))
def _delete_item(t: Tracer, self: Mapping, key: Variable, /) -> None:
    if not dicts.delete(t, self, host_key(t, key)):
        raise exceptions.error(t, KeyError, key)


@table.model(dict.setdefault)
def _set_default(t: Tracer, self: Mapping, key: Variable, default: Variable = NONE, /) -> Variable:
    with one_search(t, key) as where:
        found = dicts.lookup(t, self, where)
        if found is None:
            dicts.store(t, self, where, default)
    return found or default


@table.model(dict.pop)
def _pop(t: Tracer, self: Mapping, key: Variable, default: Variable | None = None, /) -> Variable:
    # An empty dict does not hash the key.
    if (
        isinstance(key, ObjectVariable)
        and not isinstance(self.entries, OrderedDict)
        and dicts.is_empty(t, self)
    ):
        if default is None:
            raise exceptions.error(t, KeyError, key)
        return default
    with one_search(t, key) as where:
        found = dicts.lookup(t, self, where) or default
        if found is None:
            raise exceptions.error(t, KeyError, key)
        dicts.delete(t, self, where)
    return found


table.add(OrderedDict.pop, lambda t, self, /, key, default=None: _pop(t, self, key, default))


def _pop_end(t: Tracer, self: Mapping, last: bool, complaint: str) -> Variable:
    entries: Any = dicts.complete(t, self)
    if not entries:
        raise exceptions.error(t, KeyError, complaint)
    key = next(reversed(entries) if last else iter(entries))
    pair = _pair(t, self, key)
    dicts.delete(t, self, key)
    return pair


table.add(dict.popitem, lambda t, self, /: _pop_end(t, self, True, "popitem(): dictionary is empty"))
table.add(
    OrderedDict.popitem,
    lambda t, self, /, last=TRUE: _pop_end(t, self, operators.truth(t, last), "dictionary is empty"),
)


@table.model(*_methods("clear"))
def _clear(t: Tracer, self: Mapping, /) -> None:
    for key in list(dicts.complete(t, self)):
        dicts.delete(t, self, key)


@table.model(OrderedDict.move_to_end)
def _move_to_end(t: Tracer, self: Mapping, /, key: Variable, last: Variable = TRUE) -> None:
    where, entries = host_key(t, key), dicts.complete(t, self)
    if where not in entries:
        raise exceptions.error(t, KeyError, *(key.items if key.cls is tuple else [key]))  # type: ignore[attr-defined]
    dicts.move_to_end(t, self, where, operators.truth(t, last))


def _spare_ordered(name: str) -> None:
    """Make the model of the mutating method `dict.<name>` refuse an OrderedDict.

    The dict method would change the entries without updating the OrderedDict's own list of keys.
    """
    general = table.rows[id(vars(dict)[name])][1]

    @table.model(vars(dict)[name])
    def model(t: Tracer, self: Mapping, /, *args: Variable, **kwargs: Variable) -> Variable:
        if self.cls is not dict and issubclass(self.cls, OrderedDict):
            raise Unsupported(
                f"`dict.{name}` is used on an OrderedDict.", "Use the OrderedDict's own method."
            )
        return calls.run_model(t, general, vars(dict)[name], [self, *args], kwargs)


for _name in "__delitem__", "pop", "popitem", "clear", "setdefault", "update":
    _spare_ordered(_name)


@table.model(dict.__setitem__)
def _set_plain_item(t: Tracer, self: Mapping, key: Variable, value: Variable, /) -> None:
    where = host_key(t, key)
    if self.cls is not dict and issubclass(self.cls, OrderedDict) and not dicts.contains(t, self, where):
        raise Unsupported(
            "`dict.__setitem__` adds a key to an OrderedDict.", "Use the OrderedDict's own method."
        )
    dicts.store(t, self, where, value)


def _pair(t: Tracer, mapping: Mapping, key: Any) -> Variable:
    return TupleVariable(tuple, (key_variable(key), dicts.lookup(t, mapping, key)))  # type: ignore[arg-type]


_PARTS: dict[str, Callable[..., Any]] = {
    "keys": lambda t, mapping, key: key_variable(key),
    "values": dicts.lookup,
    "items": _pair,
}


def _is_in_first_order(ordered: Any) -> bool:
    return all(map(operator.is_, dict.keys(ordered), OrderedDict.keys(ordered)))


def _has_one_order(t: Tracer, ordered: Any) -> bool:
    """Whether an outside OrderedDict has the order of its underlying dict, which `move_to_end` breaks."""
    is_untouched = ordered.source is not None and not ordered.reordered
    return is_untouched and reads.query(t, _is_in_first_order, ordered) is TRUE


def _add_walks(base: Any, part: str) -> None:
    view, convert = type(getattr(base(), part)()), _PARTS[part]

    def walker(order: Any) -> Callable[..., Variable]:
        cls = type(order(getattr(base(), part)()))

        def walk(t: Tracer, self: Any, /) -> Variable:
            mapping: Any = self.mapping if isinstance(self, ViewVariable) else self
            if base is dict and issubclass(mapping.cls, OrderedDict) and not _has_one_order(t, mapping):
                raise Unsupported("An OrderedDict is walked as a plain dict, which has an order of its own.")
            entries = dicts.complete(t, mapping)
            return iteration.over(
                cls, mapping, entries, lambda key: convert(t, mapping, key), order is reversed
            )

        return walk

    table.add(vars(base)[part], lambda t, self, /: ViewVariable(view, self))
    for owner in (view, base) if part == "keys" else (view,):
        table.add(vars(owner)["__iter__"], walker(iter))
        table.add(vars(owner)["__reversed__"], walker(reversed))
    if base is dict:
        table.add(view.__len__, lambda t, self, /: _length(t, self.mapping))
        table.add(view.mapping, Field(lambda t, self: ViewVariable(types.MappingProxyType, self.mapping)))


for _base in dict, OrderedDict:
    for _part in _PARTS:
        _add_walks(_base, _part)
table.add(type({}.keys()).__contains__, lambda t, self, key, /: _contains(t, self.mapping, key))

_FACTORY = vars(defaultdict)["default_factory"]
table.add(
    _FACTORY,
    Field(
        lambda t, self: reads.read_slot(t, self, _FACTORY) or NONE,
        lambda t, self, value: write_slot(t, self, _FACTORY, value or NONE),
    ),
)


@table.model(types.MappingProxyType)
def _proxy(t: Tracer, /, mapping: Variable) -> Variable:
    if attributes.lookup(t, mapping.cls, "__getitem__") is None or issubclass(
        mapping.cls, list | tuple | deque
    ):
        raise exceptions.error(
            t, TypeError, f"mappingproxy() argument must be a mapping, not {attributes.type_name(mapping)}"
        )
    return ViewVariable(types.MappingProxyType, mapping)


def _forward(name: str) -> None:
    table.add(
        vars(types.MappingProxyType)[name],
        lambda t, self, /, *args: calls.call_method(t, self.mapping, name, *args),
    )


def _unwrapped(value: Any) -> Variable:
    return value.mapping if value.cls is types.MappingProxyType else value  # type: ignore[no-any-return]


_PROXY, _UNION = vars(types.MappingProxyType), operators.BINARY["|"]
table.add(
    _PROXY["__or__"], lambda t, self, other, /: operators.binary(t, _UNION, self.mapping, _unwrapped(other))
)
table.add(
    _PROXY["__ror__"], lambda t, self, other, /: operators.binary(t, _UNION, _unwrapped(other), self.mapping)
)


def _compare_proxy(op: Any, t: Tracer, self: Any, other: Variable, /) -> Variable:
    if sys.version_info >= (3, 15) and op.method not in ("__eq__", "__ne__"):
        return NOT_IMPLEMENTED
    return operators.compare(t, op, self.mapping, other)


for _op in operators.COMPARISONS.values():
    table.add(_PROXY[_op.method], lambda t, self, other, /, op=_op: _compare_proxy(op, t, self, other))
_FORWARDED = "__getitem__ __contains__ __len__ __iter__ __reversed__ __str__ get keys values items copy"
for _name in _FORWARDED.split():
    _forward(_name)


@table.polyfill(types.MappingProxyType.__repr__)
def _proxy_repr(self: Any, /) -> str:
    return f"mappingproxy({self})"
