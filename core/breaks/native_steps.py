"""The bytecode instructions implemented on real values, for the steps that run between captures.

Each takes the frame, its stack and the argument, and may give an instruction to jump to. Whatever may run the
program's own code goes through `f.do()`.
"""

from __future__ import annotations

import builtins
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from ..bytecode.decoder import Instruction
from ..control.stretches import EMPTY
from ..heap.reads import LAZY_IMPORT
from .live_frames import LiveFrame, call_beneath, contents_of, reraise

Stack = list[Any]
STEPS: dict[str, Callable[[LiveFrame, Stack, Any], Instruction | None]] = {}
_END = object()


def step(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        STEPS.update(dict.fromkeys(names, function))
        return function

    return register


def _take(stack: Stack, count: int) -> list[Any]:
    if not count:
        return []
    taken = stack[-count:]
    del stack[-count:]
    return taken


def _applies(name: str, function: Callable[..., Any], operands: int | None, gives: bool = True) -> None:
    """Register the instruction `name` as `function(argument, *popped)`, pushing the result if `gives`.

    `operands` is how many values it pops. With None, the instruction's argument is that number.
    """

    @step(name)
    def run(f: LiveFrame, stack: Stack, arg: Any) -> None:
        result = f.do()(function, arg, *_take(stack, arg if operands is None else operands))
        stack += [result] * gives


def _operates(
    name: str, operands: int, choose: Callable[[Any], Callable[..., Any]], gives: bool = True
) -> None:
    """Register the instruction `name` as `choose(argument)(*popped)`, pushing the result if `gives`.

    Unlike `_applies`, it puts no frame of ours between the program's frame and what that calls.
    """

    @step(name)
    def run(f: LiveFrame, stack: Stack, arg: Any) -> None:
        result = f.do()(choose(arg), *_take(stack, operands))
        stack += [result] * gives


_SYMBOLS = (
    "+ add - sub * mul / truediv // floordiv % mod ** pow @ matmul << lshift >> rshift & and | or ^ xor"
)
_BINARY = dict(zip(_SYMBOLS.split()[::2], _SYMBOLS.split()[1::2]))
_BINARY |= {f"{symbol}=": f"i{name}" for symbol, name in _BINARY.items()}
_BINARY |= {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
for _name in "BINARY_OP", "COMPARE_OP":
    _operates(_name, 2, lambda symbol: getattr(operator, f"__{_BINARY[symbol]}__"))
_operates("IS_OP", 2, lambda negated: operator.is_not if negated else operator.is_)
_operates("UNARY", 1, lambda names: getattr(operator, names[0]))
_operates("UNARY_NOT", 1, lambda _: operator.not_)
_operates("TO_BOOL", 1, lambda _: bool)
_operates("BINARY_SUBSCR", 2, lambda _: operator.getitem)
_operates("DELETE_SUBSCR", 2, lambda _: operator.delitem, gives=False)
_operates("CONVERT_VALUE", 1, lambda name: getattr(builtins, name))
_operates("LIST_TO_TUPLE", 1, lambda _: tuple)
_operates("GET_ITER", 1, lambda _: iter)
_operates("GET_YIELD_FROM_ITER", 1, lambda _: lambda iterable: iterable)  # Our `yield from` calls `iter`.
_operates("LOAD_ATTR", 1, operator.attrgetter)
_applies("CONTAINS_OP", lambda negated, item, container: (item in container) != negated, 2)
_applies("STORE_SUBSCR", lambda _, value, obj, key: operator.setitem(obj, key, value), 3, gives=False)
_applies("STORE_ATTR", lambda name, value, obj: setattr(obj, name, value), 2, gives=False)
_applies("DELETE_ATTR", lambda name, obj: delattr(obj, name), 1, gives=False)
_applies("BUILD_TUPLE", lambda _, *items: items, None)
_applies("BUILD_LIST", lambda _, *items: list(items), None)
_applies("BUILD_SET", lambda _, *items: set(items), None)
_applies("BUILD_SLICE", lambda _, *parts: slice(*parts), None)
_applies("BUILD_STRING", lambda _, *parts: "".join(parts), None)
step("LOOP", "RETURN_VALUE")(lambda f, stack, _: None)
step("JUMP")(lambda f, stack, target: target)
step("END_SEND")(lambda f, stack, _: stack.__delitem__(-2))
step("PUSH_NULL")(lambda f, stack, _: stack.append(EMPTY))
step("RETURN_GENERATOR")(lambda f, stack, _: stack.append(None))  # What the first `next` sends.
step("COPY")(lambda f, stack, depth: stack.append(stack[-depth]))
step("LOAD_REAL")(lambda f, stack, value: stack.append(value))
step("LOAD_CONST")(lambda f, stack, variable: stack.append(_constant(variable)))
step("GET_LEN")(lambda f, stack, _: stack.append(f.do()(len, stack[-1])))
step("MATCH_SEQUENCE")(lambda f, stack, _: stack.append(bool(type(stack[-1]).__flags__ & 1 << 5)))
step("MATCH_MAPPING")(lambda f, stack, _: stack.append(bool(type(stack[-1]).__flags__ & 1 << 6)))
step("FORMAT")(lambda f, stack, has_spec: stack.append(f.do()(format, *_take(stack, 1 + has_spec))))
step("POP_JUMP_IF_FALSE")(lambda f, stack, target: None if f.do()(bool, stack.pop()) else target)
step("POP_JUMP_IF_TRUE")(lambda f, stack, target: target if f.do()(bool, stack.pop()) else None)
step("POP_JUMP_IF_NONE")(lambda f, stack, target: target if stack.pop() is None else None)
step("POP_JUMP_IF_NOT_NONE")(lambda f, stack, target: None if stack.pop() is None else target)
step("RERAISE", "CLEANUP_THROW")(lambda f, stack, _: reraise(stack.pop()))


def _constant(variable: Any) -> Any:
    if variable.cls is tuple:
        return tuple(map(_constant, variable.items))
    if variable.cls is slice:
        return slice(*map(_constant, variable.parts))
    return variable.members if variable.cls is frozenset else variable.value


@step("POP_TOP")
def _pop_top(f: LiveFrame, stack: Stack, _: None) -> None:
    del stack[-1]


@step("SWAP")
def _swap(f: LiveFrame, stack: Stack, depth: int) -> None:
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


def _bound(f: LiveFrame, index: int, value: Any) -> Any:
    if value is not EMPTY:
        return value
    name = f.owner.code.names[index]
    where = f"variable '{name}' where it is not associated with a value"
    if name in f.function.__code__.co_freevars:
        raise NameError(f"cannot access free {where} in enclosing scope", name=name)
    raise UnboundLocalError(f"cannot access local {where}")


step("LOAD_FAST")(lambda f, stack, index: stack.append(_bound(f, index, f.locals[index])))
step("STORE_FAST")(lambda f, stack, index: f.locals.__setitem__(index, stack.pop()))
step("LOAD_DEREF")(lambda f, stack, index: stack.append(_bound(f, index, contents_of(f.locals[index]))))
step("STORE_DEREF")(lambda f, stack, index: setattr(f.locals[index], "cell_contents", stack.pop()))
step("STORE_GLOBAL")(lambda f, stack, name: dict.__setitem__(f.function.__globals__, name, stack.pop()))


@step("DELETE_FAST")
def _delete_fast(f: LiveFrame, stack: Stack, index: int) -> None:
    _bound(f, index, f.locals[index])
    f.locals[index] = EMPTY


@step("DELETE_DEREF")
def _delete_deref(f: LiveFrame, stack: Stack, index: int) -> None:
    _bound(f, index, contents_of(f.locals[index]))
    del f.locals[index].cell_contents


@step("LOAD_FAST_AND_CLEAR")
def _load_fast_and_clear(f: LiveFrame, stack: Stack, index: int) -> None:
    stack.append(f.locals[index])
    f.locals[index] = EMPTY


@step("MAKE_CELL")
def _make_cell(f: LiveFrame, stack: Stack, index: int) -> None:
    f.locals[index] = types.CellType() if f.locals[index] is EMPTY else types.CellType(f.locals[index])


@step("COPY_FREE_VARS")
def _copy_free_vars(f: LiveFrame, stack: Stack, count: int) -> None:
    f.locals[-count:] = f.function.__closure__ or ()


def _undefined(name: str) -> NameError:
    return NameError(f"name '{name}' is not defined", name=name)


@step("LOAD_GLOBAL")
def _load_global(f: LiveFrame, stack: Stack, name: str) -> None:
    value = f.function.__globals__.get(name, _END)
    if value is _END and (value := f.function.__builtins__.get(name, _END)) is _END:
        raise _undefined(name)
    if type(value) is LAZY_IMPORT:
        value = f.function.__globals__[name] = f.do()(value.resolve)
    stack.append(value)


@step("DELETE_GLOBAL")
def _delete_global(f: LiveFrame, stack: Stack, name: str) -> None:
    if f.function.__globals__.pop(name, _END) is _END:
        raise _undefined(name)


@step("LOAD_METHOD")
def _load_method(f: LiveFrame, stack: Stack, name: str) -> None:
    stack += f.do()(getattr, stack.pop(), name), EMPTY


@step("IMPORT_NAME")
def _import_name(f: LiveFrame, stack: Stack, name: str) -> None:
    level, names = _take(stack, 2)
    stack.append(
        f.do()(f.function.__builtins__["__import__"], name, f.function.__globals__, None, names, level)
    )


@step("IMPORT_FROM")
def _import_from(f: LiveFrame, stack: Stack, name: str) -> None:
    """Push attribute `name` of the module on the stack, by a real `from` import so that errors match."""
    names = {"__builtins__": {"__import__": lambda *_: stack[-1]}}
    f.do()(exec, f"from _ import {name}", names)
    stack.append(names[name])


@step("BUILD_MAP")
def _build_map(f: LiveFrame, stack: Stack, count: int) -> None:
    parts = _take(stack, 2 * count)
    stack.append(f.do()(dict, zip(parts[::2], parts[1::2])))


@step("BUILD_CONST_KEY_MAP")
def _build_const_key_map(f: LiveFrame, stack: Stack, count: int) -> None:
    stack.append(dict(zip(stack.pop(), _take(stack, count))))


def _adds(name: str, method: Callable[..., Any], operands: int = 1) -> None:
    @step(name)
    def run(f: LiveFrame, stack: Stack, depth: int) -> None:
        added = _take(stack, operands)
        f.do()(method, stack[-depth], *added)


def _merge(keywords: dict[str, Any], more: Any) -> None:
    """Add `more` to a call's `keywords`, through a real call so that CPython reports a repeated keyword."""
    keywords |= (lambda **merged: merged)(**keywords, **more)


_adds("LIST_APPEND", list.append)
_adds("LIST_EXTEND", lambda items, more: items.extend([*more]))
_adds("SET_ADD", set.add)
_adds("SET_UPDATE", set.update)
_adds("MAP_ADD", dict.__setitem__, 2)
_adds("DICT_UPDATE", lambda entries, more: entries.update({**more}))
_adds("DICT_MERGE", _merge)


@functools.cache
def _unpacker(targets: str) -> Any:
    """A function that unpacks an iterable into `targets`, such as `a, *b`, with CPython's own errors."""
    names: dict[str, Any] = {}
    exec(f"def unpack(values):\n [{targets}] = values\n return [{targets.replace('*', '')}]", names)
    return names["unpack"]


def _unpack(f: LiveFrame, stack: Stack, targets: list[str]) -> None:
    stack += f.do()(_unpacker(", ".join(targets)), stack.pop())[::-1]


step("UNPACK_SEQUENCE")(lambda f, stack, count: _unpack(f, stack, [f"v{index}" for index in range(count)]))


@step("UNPACK_EX")
def _unpack_ex(f: LiveFrame, stack: Stack, counts: int) -> None:
    before, after = counts & 255, counts >> 8
    _unpack(f, stack, ["*" * (index == before) + f"v{index}" for index in range(before + 1 + after)])


def _call(f: LiveFrame, stack: Stack, callee: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if callee is super and not args and "__class__" in (named := f.named_locals()):
        args = named["__class__"], named[f.owner.code.names[0]]
    elif (callee is locals or callee is vars or callee is dir) and not args:
        return stack.append(sorted(f.builtin_locals()) if callee is dir else f.builtin_locals())
    elif callee is eval and len(args) == 1 and not kwargs:
        args = *args, f.function.__globals__, f.builtin_locals()
    driven = f.owner.program.driven(callee, f)
    # A method in C, such as `append` or `item`, does not look up the stack.
    is_c_method = type(callee) is types.BuiltinFunctionType and type(callee.__self__) is not types.ModuleType
    if driven is callee and not is_c_method and callable(callee):
        stack.append(call_beneath(f, functools.partial(callee, *args, **kwargs), shows_first=True))
    else:
        stack.append(f.do()(driven, *args, **kwargs))


@step("CALL")
def _call_by_position(f: LiveFrame, stack: Stack, count: int, names: tuple[str, ...] = ()) -> None:
    kwargs = dict(zip(names, _take(stack, len(names)))) if names else {}
    first, second, *args = _take(stack, count - len(names) + 2)
    if first is not EMPTY and second is not EMPTY:
        args.insert(0, second)
    _call(f, stack, second if first is EMPTY else first, args, kwargs)


step("CALL_KW")(lambda f, stack, count: _call_by_position(f, stack, count, stack.pop()))


@step("CALL_FUNCTION_EX")
def _call_function_ex(f: LiveFrame, stack: Stack, has_keywords: bool) -> None:
    kwargs: Any = stack.pop() if has_keywords else EMPTY
    first, second, args = _take(stack, 3)
    _call(f, stack, second if first is EMPTY else first, [*args], {} if kwargs is EMPTY else kwargs)


@step("CALL_SUPER")
def _call_super(f: LiveFrame, stack: Stack, explicit: bool) -> None:
    callee, *args = _take(stack, 3)
    stack.append(f.do()(callee, *(args if explicit or callee is super else ())))


@step("MAKE_FUNCTION")
def _make_function(f: LiveFrame, stack: Stack, _: None) -> None:
    """Turn the code on the stack into a function, with empty cells until its real closure is set.

    A closure can only be given when a function is made, so a later instruction makes the function again.
    """
    cells = tuple(types.CellType() for _ in stack[-1].co_freevars)
    stack[-1] = types.FunctionType(stack[-1], f.function.__globals__, None, None, cells)


@step("SET_FUNCTION_ATTRIBUTE")
def _set_function_attribute(f: LiveFrame, stack: Stack, name: str) -> None:
    value, function = _take(stack, 2)
    if name == "__closure__":
        function = types.FunctionType(function.__code__, function.__globals__, None, None, value)
    else:
        setattr(function, name, dict(zip(value[::2], value[1::2])) if name == "__annotations__" else value)
    stack.append(function)


@step("JUMP_IF_FALSE_OR_POP", "JUMP_IF_TRUE_OR_POP")
def _jump_or_pop(f: LiveFrame, stack: Stack, target: Instruction) -> Instruction | None:
    if f.do()(bool, stack[-1]) is ("TRUE" in f.inst.name):
        return target
    del stack[-1]
    return None


@step("FOR_ITER")
def _for_iter(f: LiveFrame, stack: Stack, end: Instruction) -> Instruction | None:
    stack.append(f.do()(next, stack[-1], _END))
    if stack[-1] is not _END:
        return None
    del stack[-2:]
    return end


def _raise(*operands: Any) -> None:
    if not operands:
        raise
    if len(operands) == 1:
        raise operands[0]
    raise operands[0] from operands[1]


step("RAISE_VARARGS")(lambda f, stack, count: f.do()(_raise, *_take(stack, count)))


@step("PUSH_EXC_INFO")
def _push_exc_info(f: LiveFrame, stack: Stack, _: None) -> None:
    stack.insert(-1, f.handled)
    f.handled = stack[-1]


@step("POP_EXCEPT")
def _pop_except(f: LiveFrame, stack: Stack, _: None) -> None:
    f.handled = stack.pop()


def _matches(error: Any, pattern: Any) -> bool:
    options = pattern if isinstance(pattern, tuple) else (pattern,)
    if not all(isinstance(option, type) and BaseException in option.__mro__ for option in options):
        raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    return any(option is base for option in options for base in type(error).__mro__)


step("CHECK_EXC_MATCH")(lambda f, stack, _: stack.append(_matches(stack[-2], stack.pop())))


def _special(manager: Any, name: str) -> Any:
    for cls in type(manager).__mro__:
        if name in vars(cls):
            bind = getattr(type(vars(cls)[name]), "__get__", None)
            return bind(vars(cls)[name], manager, type(manager)) if bind else vars(cls)[name]
    missed = f" (missed {name} method)" * (name == "__exit__" or sys.version_info >= (3, 14))
    raise TypeError(
        f"'{type(manager).__name__}' object does not support the context manager protocol{missed}"
    )


@step("BEFORE_WITH")
def _before_with(f: LiveFrame, stack: Stack, names: tuple[str, str]) -> None:
    enter, stack[-1] = [_special(stack[-1], name) for name in names]
    stack.append(f.do()(enter))


step("LOAD_SPECIAL")(lambda f, stack, name: stack.extend([_special(stack.pop(), name), EMPTY]))


@step("WITH_EXCEPT_START")
def _with_except_start(f: LiveFrame, stack: Stack, depth: int) -> None:
    stack.append(f.do()(stack[-depth], type(stack[-1]), stack[-1], stack[-1].__traceback__))


@step("MATCH_KEYS")
def _match_keys(f: LiveFrame, stack: Stack, _: None) -> None:
    values = []
    for index, key in enumerate(stack[-1]):
        if key in stack[-1][:index]:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        values.append(f.do()(stack[-2].get, key, _END))
        if values[-1] is _END:
            return stack.append(None)
    stack.append(tuple(values))


@step("MATCH_CLASS")
def _match_class(f: LiveFrame, stack: Stack, count: int) -> None:
    subject, cls, keywords = _take(stack, 3)
    names = [f"v{index}" for index in range(count + len(keywords))]
    parts = [*names[:count], *map("{}={}".format, keywords, names[count:])]
    scope = {"subject": subject, "cls": cls, "found": None}
    f.do()(exec, f"match subject:\n case cls({', '.join(parts)}): found = (*[{', '.join(names)}],)", scope)
    stack.append(scope["found"])
