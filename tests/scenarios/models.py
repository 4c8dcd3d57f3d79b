"""Modelled callables that need a setting of their own, so that a pool of arguments cannot try them."""

import _string
import abc
import collections
import collections.abc
import contextvars
import copy
import functools
import io
import logging
import random
import re
import struct
import sys
import threading
import traceback
import typing
import weakref


def _outcomes(*actions):
    found = []
    for action in actions:
        try:
            found.append(action())
        except Exception as error:
            found.append(type(error))
    return found


def case_class_statement(wrap):
    def fn(base):
        class Made(base):
            size = 2

        return Made.__name__, Made.size, Made.__mro__[1]

    f = wrap(fn)
    return _outcomes(lambda: f(dict), lambda: f(bool), lambda: f(1))


def case_abstract_classes(wrap):
    def fn():
        class Shape(abc.ABC):
            @abc.abstractmethod
            def area(self): ...

        class Square:
            pass

        before = issubclass(Square, Shape)
        Shape.register(Square)
        return before, isinstance(Square(), Shape), _outcomes(Shape, lambda: Shape.register(1))

    return wrap(fn)()


def case_type_expressions(wrap):
    def fn():
        T = typing.TypeVar("T")
        made = [
            typing.Optional[int],
            typing.Literal[1],
            typing.List[T][int],
            None | typing.List,
            typing.List | None,
            typing.List[int] | None,
            T | None,
            typing.Callable[[int], str],
            typing.Tuple[int, ...],
            typing.Generic[T],
            typing.Annotated[int, "a"],
            typing.Unpack[typing.TypeVarTuple("Ts")],
            typing.ParamSpec("P"),
            collections.abc.Callable[[int], str],
        ]
        bad = lambda: typing.List[int, int], lambda: isinstance([], list[int])
        return made, _outcomes(*bad, lambda: issubclass(list, list[int]))

    made, errors = wrap(fn)()
    return list(map(repr, made)), errors


def case_pickling_protocol(wrap):
    f = wrap(lambda value: (copy.deepcopy(value), value.__reduce__()[:2]))
    values = collections.OrderedDict(a=[1]), collections.defaultdict(list, a=[1]), collections.deque([[1]], 2)
    return [f(value) for value in values]


def case_cache_made_inside(wrap):
    def fn():
        calls = []

        @functools.lru_cache(2)
        def note(n):
            calls.append(n)
            return n

        return [note(n) for n in (1, 2, 1, 3, 2, 1.0)], calls, _outcomes(lambda: note([]))

    return wrap(fn)()


def case_frames(wrap):
    def inner():
        frame = sys._getframe()
        return frame.f_code.co_name, frame.f_back.f_code.co_name, frame.f_lineno, frame.f_globals["__name__"]

    def fn():
        try:
            raise KeyError
        except KeyError as error:
            traceback.clear_frames(error.__traceback__)
        return inner()

    return wrap(fn)()


def case_coroutines(wrap):
    class Pause:
        def __await__(self):
            return (yield "paused")

    async def task():
        try:
            return await Pause()
        except KeyError:
            return await Pause()

    def fn():
        running = task()
        steps = [running.send(None), running.throw(KeyError())]
        return steps, _outcomes(lambda: running.send(1), lambda: running.send(2))

    return wrap(fn)()


def case_logging(wrap):
    text, logger = io.StringIO(), logging.Logger("models")
    logger.addHandler(logging.StreamHandler(text))

    def fn(items):
        logger.info("%s of %d", items, 2)
        items.append(1)
        logger.error("failed")
        return logger.isEnabledFor(logging.INFO)

    f = wrap(fn)
    first = f([])
    logger.disabled = True
    return first, f([]), text.getvalue()


def case_random_draws(wrap):
    def fn(source):
        reals = source.uniform(1, 2), source.gauss(0, 1), source.normalvariate(0, 1)
        return reals, source.randint(1, 9), source.randrange(2, 20, 3), source._randbelow(5)

    f, source = wrap(fn), random.Random(0)
    return f(source), f(source), source.random()


def case_context_variable_tokens(wrap):
    variable = contextvars.ContextVar("variable")

    def fn():
        first, second = variable.set(1), variable.set(2)
        seen = [first.old_value is contextvars.Token.MISSING, second.old_value, variable.get()]
        variable.reset(first)
        return seen, _outcomes(variable.get)

    return wrap(fn)(), variable.get(None)


def case_locks(wrap):
    def fn(plain):
        again = threading.RLock()
        with plain, again:
            taken = [again.acquire()]
            again.release()
        taken.append(plain.acquire())
        plain.release()
        return taken

    lock = threading.Lock()
    return wrap(fn)(lock), lock.locked()


def case_iteration_by_index(wrap):
    class Indexed:
        def __getitem__(self, index):
            return "ab"[index]

    return wrap(lambda obj: (list(obj), type(iter(obj)).__name__, list(iter(obj).__iter__())))(Indexed())


def case_counting_elements(wrap):
    f = wrap(lambda items: collections.Counter(items))
    return f("abca"), _outcomes(lambda: f([[]]))


def case_weak_containers(wrap):
    class Kept:
        pass

    kept = Kept()
    tables = (
        weakref.WeakSet([kept]),
        weakref.WeakKeyDictionary({kept: 1}),
        weakref.WeakValueDictionary(a=kept),
    )
    return wrap(lambda: [len(table) for table in tables])()


def refusable_results_that_only_c_can_hold(wrap):
    def fn():
        code, stream = _outcomes.__code__, io.BytesIO(b"ab")
        stream.__setstate__(stream.__getstate__())
        struct.Struct("b").pack_into(packed := bytearray(1), 0, 7)
        return (
            packed,
            list(code.co_lines()),
            list(code.co_positions()),
            len(list(list[int])),
            bytes(stream.getbuffer()),
            re.compile("a").scanner("a").match().group(),
            list(struct.Struct("b").iter_unpack(b"ab")),
            list(_string.formatter_parser("a{0}")),
            _string.formatter_field_name_split("a.b")[0],
        )

    return wrap(fn)()
