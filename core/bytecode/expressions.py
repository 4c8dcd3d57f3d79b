"""Handlers for instructions that compute: operators, container literals, unpacking, formatting and calls."""

from __future__ import annotations

import builtins
import types
from typing import TYPE_CHECKING, Any

from ...variables import (
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    SetVariable,
    SliceVariable,
    TupleVariable,
    UserFunctionVariable,
    Variable,
)
from ...variables.values import FALSE, NONE, TRUE
from ..errors import Unsupported
from ..heap.writes import write_slot
from ..protocol import (
    attributes,
    calls,
    dicts,
    exceptions,
    folding,
    iteration,
    keys,
    lists_and_sets,
    operators,
)
from .decoder import decoded, handles
from .frames import Frame, new_cell
from .loads_and_stores import Stack

if TYPE_CHECKING:
    from ..tracer import Tracer

_EMPTY_TEXT = ConstantVariable("")


def take(stack: Stack, count: int) -> list[Any]:
    if not count:
        return []
    taken = stack[-count:]
    del stack[-count:]
    return taken


@handles("BINARY_OP")
def binary_op(t: Tracer, f: Frame, stack: Stack, symbol: str) -> None:
    right = stack.pop()
    result: Any = operators.binary(t, operators.BINARY[symbol], stack[-1], right)
    stack[-1] = result
    if type(result) is ConstantVariable:  # Repeated doubling would exhaust memory within the step limits.
        if result.cls is int:
            t.check_size(result.value.bit_length())
        elif result.cls is str or result.cls is bytes:
            t.check_size(len(result.value) // 10)


@handles("COMPARE_OP")
def compare_op(t: Tracer, f: Frame, stack: Stack, symbol: str) -> None:
    right = stack.pop()
    stack[-1] = operators.compare(t, operators.COMPARISONS[symbol], stack[-1], right)


@handles("IS_OP")
def is_op(t: Tracer, f: Frame, stack: Stack, negated: int) -> None:
    right = stack.pop()
    stack[-1] = TRUE if operators.identical(t, stack[-1], right) != negated else FALSE


@handles("CONTAINS_OP")
def contains_op(t: Tracer, f: Frame, stack: Stack, negated: int) -> None:
    found = operators.contains(t, stack.pop(), stack[-1])
    stack[-1] = operators.to_bool(t, found, negate=True) if negated else found


@handles("UNARY")
def unary(t: Tracer, f: Frame, stack: Stack, names: tuple[str, str]) -> None:
    stack[-1] = operators.unary(t, *names, stack[-1])


@handles("UNARY_NOT")
def unary_not(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    stack[-1] = operators.to_bool(t, stack[-1], negate=True)


@handles("TO_BOOL")
def to_bool(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    if stack[-1].cls is not bool:
        stack[-1] = operators.to_bool(t, stack[-1])


@handles("BINARY_SUBSCR")
def binary_subscr(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    key = stack.pop()
    stack[-1] = operators.get_item(t, stack[-1], key)


@handles("STORE_SUBSCR")
def store_subscr(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    value, obj, key = take(stack, 3)
    operators.set_item(t, obj, key, value)


@handles("DELETE_SUBSCR")
def delete_subscr(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    obj, key = take(stack, 2)
    operators.set_item(t, obj, key, None)


@handles("BUILD_TUPLE")
def build_tuple(t: Tracer, f: Frame, stack: Stack, count: int) -> None:
    stack.append(TupleVariable(tuple, tuple(take(stack, count))))


@handles("BUILD_LIST")
def build_list(t: Tracer, f: Frame, stack: Stack, count: int) -> None:
    stack.append(ListVariable(list, take(stack, count)))


@handles("BUILD_SET")
def build_set(t: Tracer, f: Frame, stack: Stack, count: int) -> None:
    stack.append(SetVariable(set, {keys.host_key(t, item) for item in take(stack, count)}))


@handles("BUILD_MAP")
def build_map(t: Tracer, f: Frame, stack: Stack, count: int) -> None:
    parts = take(stack, 2 * count)
    stack.append(ConstDictVariable(dict, {keys.host_key(t, k): v for k, v in zip(parts[::2], parts[1::2])}))


@handles("BUILD_CONST_KEY_MAP")
def build_const_key_map(t: Tracer, f: Frame, stack: Stack, count: int) -> None:
    names = stack.pop().items
    stack.append(ConstDictVariable(dict, {keys.host_key(t, k): v for k, v in zip(names, take(stack, count))}))


@handles("BUILD_SLICE")
def build_slice(t: Tracer, f: Frame, stack: Stack, count: int) -> None:
    start, stop, step, *_ = *take(stack, count), NONE
    stack.append(SliceVariable(slice, (start, stop, step)))


@handles("BUILD_STRING")
def build_string(t: Tracer, f: Frame, stack: Stack, count: int) -> None:
    stack.append(operators.concatenate(t, take(stack, count)))


@handles("FORMAT")
def format_value(t: Tracer, f: Frame, stack: Stack, has_spec: bool) -> None:
    spec = stack.pop() if has_spec else _EMPTY_TEXT
    stack[-1] = operators.to_text(t, stack[-1], "__format__", spec)


@handles("CONVERT_VALUE")
def convert_value(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    stack[-1] = calls.call_real(t, getattr(builtins, name), stack[-1])


@handles("LIST_APPEND")
def list_append(t: Tracer, f: Frame, stack: Stack, depth: int) -> None:
    item = stack.pop()
    lists_and_sets.append(t, stack[-depth], item)


def _starred(t: Tracer, iterable: Variable) -> list[Variable]:
    if iterable.cls is not tuple and not iteration.is_iterable(t, iterable):
        raise exceptions.error(
            t, TypeError, f"Value after * must be an iterable, not {attributes.type_name(iterable)}"
        )
    return iteration.unpack(t, iterable)


@handles("LIST_EXTEND")
def list_extend(t: Tracer, f: Frame, stack: Stack, depth: int) -> None:
    items = _starred(t, stack.pop())
    lists_and_sets.items_to_change(t, stack[-depth]).extend(items)


@handles("LIST_TO_TUPLE")
def list_to_tuple(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    stack[-1] = TupleVariable(tuple, tuple(lists_and_sets.items_of(t, stack[-1])))


@handles("SET_ADD")
def set_add(t: Tracer, f: Frame, stack: Stack, depth: int) -> None:
    item = stack.pop()
    calls.call_real(t, set.add, stack[-depth], item)


@handles("SET_UPDATE")
def set_update(t: Tracer, f: Frame, stack: Stack, depth: int) -> None:
    iterable = stack.pop()
    calls.call_real(t, set.update, stack[-depth], iterable)


@handles("MAP_ADD")
def map_add(t: Tracer, f: Frame, stack: Stack, depth: int) -> None:
    key, value = take(stack, 2)
    dicts.store(t, stack[-depth], keys.host_key(t, key), value)


def mapping_pairs(t: Tracer, mapping: Variable) -> list[tuple[Any, Variable]] | None:
    """The host keys and values that `**mapping` gives, or None if it is not a mapping."""
    if isinstance(mapping, ConstDictVariable):
        if (
            mapping.cls is dict
            or getattr(attributes.lookup(t, mapping.cls, "__iter__"), "value", None) is dict.__iter__
        ):
            return list(dicts.pairs(t, mapping))
    method = attributes.find(t, mapping, "keys")
    if method is None:
        return None
    names = iteration.unpack(t, calls.call(t, method, []))
    return [(keys.host_key(t, name), operators.get_item(t, mapping, name)) for name in names]


@handles("DICT_UPDATE")
def dict_update(t: Tracer, f: Frame, stack: Stack, depth: int) -> None:
    mapping = stack.pop()
    pairs = mapping_pairs(t, mapping)
    if pairs is None:
        raise exceptions.error(t, TypeError, f"'{attributes.type_name(mapping)}' object is not a mapping")
    for key, value in pairs:
        dicts.store(t, stack[-depth], key, value)


def _callee(t: Tracer, fn: Variable) -> str:
    module, name = (
        getattr(attributes.find(t, fn, key), "value", None) for key in ("__module__", "__qualname__")
    )
    return f"{name}()" if module in (None, "builtins") else f"{module}.{name}()"


@handles("DICT_MERGE")
def dict_merge(t: Tracer, f: Frame, stack: Stack, depth: int) -> None:
    mapping = stack.pop()
    pairs, entries = mapping_pairs(t, mapping), dicts.complete(t, stack[-depth])
    if pairs is None:
        complaint = f"argument after ** must be a mapping, not {attributes.type_name(mapping)}"
    else:
        repeated = [key for key, _ in pairs if key in entries]
        if not repeated:
            for key, value in pairs:
                dicts.store(t, stack[-depth], key, value)
            return
        complaint = f"got multiple values for keyword argument '{repeated[0]}'"
    raise exceptions.error(t, TypeError, f"{_callee(t, stack[-depth - 2] or stack[-depth - 3])} {complaint}")


def _unpack_from(t: Tracer, iterable: Variable, count: int, more: str) -> tuple[list[Variable], Variable]:
    if not iteration.is_iterable(t, iterable):
        raise exceptions.error(
            t, TypeError, f"cannot unpack non-iterable {attributes.type_name(iterable)} object"
        )
    iterator, items = iteration.get_iterator(t, iterable), []
    for got in range(count):
        item = iteration.advance(t, iterator)
        if item is None:
            raise exceptions.error(
                t, ValueError, f"not enough values to unpack (expected {more or count}, got {got})"
            )
        items.append(item)
    return items, iterator


@handles("UNPACK_SEQUENCE")
def unpack_sequence(t: Tracer, f: Frame, stack: Stack, count: int) -> None:
    iterable = stack.pop()
    if iterable.cls is tuple and len(iterable.items) == count:
        stack += iterable.items[::-1]
        return
    items, iterator = _unpack_from(t, iterable, count, "")
    if iteration.advance(t, iterator) is not None:
        folding.Bridge(t).run(exec, f"[{'_,' * count}] = given", {"given": _like(t, iterable, count + 1)})
    stack += items[::-1]


def _like(t: Tracer, iterable: Any, count: int) -> Any:
    """A real iterable with too many items, to unpack in place of `iterable` so that CPython words the error.

    For a list, tuple or dict it has the same length, which some versions put in the message.
    """
    return (
        [None] * len(iteration.unpack(t, iterable))
        if iterable.cls in (list, tuple, dict)
        else iter(range(count))
    )


@handles("UNPACK_EX")
def unpack_ex(t: Tracer, f: Frame, stack: Stack, counts: int) -> None:
    before, after = counts & 255, counts >> 8
    items, iterator = _unpack_from(t, stack.pop(), before, f"at least {before + after}")
    rest = iteration.unpack(t, iterator)
    if len(rest) < after:
        text = f"not enough values to unpack (expected at least {before + after}, got {before + len(rest)})"
        raise exceptions.error(t, ValueError, text)
    last = take(rest, after)
    stack += [*items, ListVariable(list, rest), *last][::-1]


@handles("CALL")
def call(t: Tracer, f: Frame, stack: Stack, count: int, kwargs: calls.Keywords = calls.NO_KEYWORDS) -> None:
    start = len(stack) - count
    first, second = stack[start - 2], stack[start - 1]
    args = stack[start:] if first is None or second is None else stack[start - 1 :]
    del stack[start - 2 :]
    stack.append(calls.call(t, first or second, args, kwargs))


@handles("CALL_KW")
def call_kw(t: Tracer, f: Frame, stack: Stack, count: int) -> None:
    names = stack.pop().items
    kwargs = {name.value: value for name, value in zip(names, take(stack, len(names)))}
    call(t, f, stack, count - len(names), kwargs)


@handles("CALL_FUNCTION_EX")
def call_function_ex(t: Tracer, f: Frame, stack: Stack, has_keywords: bool) -> None:
    mapping = stack.pop() if has_keywords else None
    first, second, iterable = take(stack, 3)
    fn, kwargs = first or second, {}
    if iterable.cls is not tuple and not iteration.is_iterable(t, iterable):
        text = f"{_callee(t, fn)} argument after * must be an iterable, not {attributes.type_name(iterable)}"
        raise exceptions.error(t, TypeError, text)
    args = iteration.unpack(t, iterable)
    for key, value in dicts.pairs(t, mapping) if mapping else ():
        if type(key) is not str:
            if not issubclass(keys.key_variable(key).cls, str):
                raise exceptions.error(t, TypeError, "keywords must be strings")
            key = folding.scalar(t, key.variable)
        kwargs[key] = value
    stack.append(calls.call(t, fn, args, kwargs))


@handles("CALL_SUPER")
def call_super(t: Tracer, f: Frame, stack: Stack, explicit: bool) -> None:
    fn, *args = take(stack, 3)
    stack.append(calls.call(t, fn, args if explicit else []))


@handles("MAKE_FUNCTION")
def make_function(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    maker, code = f.function, stack[-1].value
    # The closure is set next, but a break may come first, and a real function cannot be without one.
    cells = [new_cell(None) for _ in code.co_freevars]
    stack[-1] = UserFunctionVariable(
        types.FunctionType, decoded(code), maker.globals, maker.builtins, cells, None
    )


@handles("SET_FUNCTION_ATTRIBUTE")
def set_function_attribute(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    function, value = stack.pop(), stack.pop()
    stack.append(function)
    if name == "__closure__":
        if function.source is not None:
            raise Unsupported("A function that was made before a break cannot be given its closure.")
        function.closure = list(value.items)
        return
    if name == "__annotations__":
        value = ConstDictVariable(dict, {k.value: v for k, v in zip(value.items[::2], value.items[1::2])})
    write_slot(t, function, vars(types.FunctionType)[name], value)
