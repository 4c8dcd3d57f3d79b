"""Each polyfill runs natively beside its C original, and must do the same things in the same order."""

import bisect
import collections
import copy
import functools
import heapq
import importlib
import itertools
import math
import operator
import random
import re
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import pytest
from treetrace.core.errors import Unsupported
from treetrace.plugins.polyfills.builtins import CallableIterator, SequenceIterator

MODULES = "builtins", "functools", "itertools", "mappings", "operator", "sequences", "sets"
ROWS = {
    key: (target, model.replacement)
    for name in MODULES
    for key, (target, model) in importlib.import_module(
        f"treetrace.plugins.polyfills.{name}"
    ).table.rows.items()
}
KEYS, VALUES, ITEMS = type({}.keys()), type({}.values()), type({}.items())
COMPARISONS = "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"

events = []


def polyfill(original):
    return ROWS[id(original)][1]


class Boom(Exception):
    pass


class Spy:
    """A number that records what is done to it. Thirteen raises."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return f"Spy({self.value})"

    def __hash__(self):
        return hash(self.value)

    def __bool__(self):
        events.append(("bool", self.value))
        return bool(self.value)


def spy_on(name):
    def method(self, other):
        other = getattr(other, "value", other)
        events.append((name, self.value, describe(other)))
        if self.value == 13:
            raise Boom
        return getattr(operator, name)(self.value, other)

    setattr(Spy, name, method)


for name in (*COMPARISONS, "__add__", "__mul__"):
    spy_on(name)


class Feed:
    """An iterator that records its use, raises for None, and has one more item after its end."""

    def __init__(self, items):
        self.items = [*items, StopIteration, 1]

    def __iter__(self):
        events.append("iter")
        return self

    def __next__(self):
        item = self.items.pop(0) if self.items else StopIteration
        events.append(("next", describe(item)))
        if item is None or item is StopIteration:
            raise item or Boom
        return item


class Indexed:
    def __init__(self, items):
        self.items = items

    def __getitem__(self, position):
        events.append(("getitem", position))
        if self.items[position] is None:
            raise Boom
        return self.items[position]


class Sized(Indexed):
    def __len__(self):
        return len(self.items)


def loud(base):
    """A subclass that records calls to the methods which C sometimes skips."""

    def override(name):
        def method(self, *args):
            events.append((name, describe(args)))
            return getattr(base, name)(self, *args)

        return method

    names = "__iter__ __getitem__ __setitem__ __delitem__ __contains__ append pop insert get keys items"
    methods = {name: override(name) for name in names.split() if hasattr(base, name)}
    return type(f"Loud{base.__name__}", (base,), methods)


LOUD = {base: loud(base) for base in (list, tuple, deque, dict, OrderedDict, defaultdict, set, frozenset)}
LOUD[SimpleNamespace] = type("Space", (SimpleNamespace,), {})


def describe(value):
    """A comparable picture of a value. Iterators are driven past their errors and their end."""
    if isinstance(value, Feed):
        return len(value.items)
    if hasattr(type(value), "__next__"):
        return [(attempt(operator.length_hint, value, 99), attempt(next, value)) for _ in range(30)]
    if isinstance(value, dict):
        pairs = (OrderedDict if isinstance(value, OrderedDict) else dict).items(value)
        return type(value), describe(list(pairs)), getattr(value, "default_factory", None)
    for base in list, tuple, deque, set, frozenset:
        if isinstance(value, base):
            items = [describe(item) for item in base.__iter__(value)]
            return type(value), items, getattr(value, "maxlen", None)
    return re.sub(" at 0x[0-9a-f]+", "", repr(value))


def attempt(function, *args, **kwargs):
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        # Polyfills name a C type without its module.
        return type(error), re.sub(r"\b(collections|types)\.", "", str(error))
    return describe(result)


def observe(function, args, kwargs):
    events.clear()
    return attempt(function, *args, **kwargs), list(events), describe(args)


class Maker(random.Random):
    """Makes arguments. Two with the same seed make equal but separate ones."""

    def one(self, *options):
        return self.choice(options)

    def small(self):
        return self.randrange(-2, 6)

    def count(self):
        return self.one(self.small(), self.small(), self.small(), None, 1.5, True)

    def spy(self):
        return Spy(13 if self.random() < 0.04 else self.randrange(3))

    def spies(self, most=5):
        return [self.spy() for _ in range(self.randrange(most))]

    def gappy(self):
        return [None if self.random() < 0.1 else spy for spy in self.spies(7)]

    def feed(self):
        return 5 if self.random() < 0.05 else Feed(self.gappy())

    def feeds(self):
        return [self.feed() for _ in range(self.randrange(4))]

    def function(self):
        def function(*args):
            events.append(("call", describe(args)))
            return Spy(sum(arg * 1 for arg in args) % 2)

        return self.one(function, function, None)

    def some(self, /, **options):
        return {name: value for name, value in options.items() if self.random() < 0.5}

    def instance(self, base):
        kind = self.one(base, LOUD.get(base))
        contents = {self.randrange(5) * 8: spy for spy in self.spies()}
        if base in (KEYS, VALUES, ITEMS):
            return getattr(self.one(dict, OrderedDict)(contents), base.__name__[5:])()
        if base is SimpleNamespace:
            return kind(**{f"a{key}": value for key, value in contents.items()})
        if base is defaultdict:
            return kind(self.one(None, list), contents)
        if base is deque:
            return kind(self.spies(), self.one(None, 3, 7))
        if base in (set, frozenset):  # Building a set compares its items, and thirteen would raise.
            return kind([spy for spy in self.spies() if spy.value != 13])
        return kind(contents if issubclass(base, dict) else self.spies())

    def like(self, base):
        """A second operand for a method of `base`."""
        if base in (KEYS, ITEMS):
            numbers = [self.randrange(5) * 8 for _ in range(self.randrange(6))]
            return self.one(self.instance(KEYS), self.instance(ITEMS), set(numbers), numbers, 5)
        if issubclass(base, dict):
            base = self.one(dict, OrderedDict, defaultdict)
        return self.instance(base) if self.random() < 0.9 else 5

    def pairs(self):
        rows = [self.one((1, 2), (3, 4), [5, 6], "ab", (), (1,), (1, 2, 3), 7) for _ in range(2)]
        return self.one(self.like(dict), Feed(rows), SimpleNamespace(items=lambda: rows))

    def heap(self):
        return self.one(list, list, list, LOUD[list], tuple)(self.spies(12))

    def error(self, base):
        error = self.one(base, KeyError)(*self.spies(3))
        for name, value in self.some(extra=1, __notes__=self.one([], ())).items():
            setattr(error, name, value)
        return error


class Options(dict):
    """Keyword arguments, at the end of a row of positional ones."""


def options(make, **values):
    return Options(make.some(**values))


class Hinted:
    def __init__(self, hint):
        self.hint = hint

    def __length_hint__(self):
        return +self.hint if isinstance(self.hint, str) else self.hint


class Plain:
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


class Slotted:
    __slots__ = "a", "__hidden", "__weakref__"

    def __init__(self):
        self.__hidden = 1


class Mixed(Slotted, Plain):
    __slots__ = "b"


class Stateful(Plain):
    def __getstate__(self):
        return 5


class Rebuilt(Plain):
    def __getnewargs_ex__(self):
        return self.recipe


class Irreversible(Sized):
    __reversed__ = None


Point = collections.namedtuple("Point", "x y")


def picklable(m):
    mixed = Mixed()
    mixed.b = mixed.c = 2
    recipe = m.one(((1,), {"a": 2}), ((), {}), 5, (), (1, {}), ((), 1))
    containers = [m.instance(base) for base in (list, tuple, dict, deque)]
    others = object(), Point(1, 2), Stateful(), Rebuilt(recipe=recipe), {}.keys(), picklable
    return m.one(Plain(), Plain(a=1), Slotted(), mixed, *containers, *others)


def joinable(m):
    return m.one(m.instance(m.one(list, tuple, deque)), "ab", 5, {})


CASES = []


def case(originals, make):
    for original in originals:
        label = getattr(original, "__qualname__", "")
        CASES.append(pytest.param(original, make, id=label))


def methods(bases, names, make=lambda m, base: ()):
    for base in bases:
        originals = [vars(base)[name] for name in names.split()]
        case(originals, lambda m, base=base: (m.instance(base), *make(m, base)))


def present(module, pattern):
    return [value for name, value in vars(module).items() if re.fullmatch(pattern, name)]


it = itertools
case(present(it, "batched"), lambda m: (m.feed(), m.count(), options(m, strict=True)))
case([sum], lambda m: [m.choices([0.1, 1e100, -1e100, -0.0, 1e-9, 3, True, 0.3, 1j, math.inf], k=m.small())])
case([all, any, it.cycle, it.pairwise, it._tee], lambda m: [m.feed()])
case([sum, math.prod], lambda m: (m.feed(), options(m, start=m.one(m.spy(), m.spy(), "", b"", bytearray()))))
case([min, max], lambda m: (*m.one([m.feed()], m.spies()), options(m, key=m.function(), default=7)))
case([sorted], lambda m: (m.feed(), options(m, key=m.function(), reverse=m.count())))
case([enumerate], lambda m: (m.feed(), options(m, start=m.count())))
case([zip], lambda m: (*m.feeds(), options(m, strict=True)))
case([map], lambda m: (m.function(), *m.feeds(), options(m, strict=True)))
case([filter, it.filterfalse, it.dropwhile, it.takewhile], lambda m: (m.function(), m.feed()))
case(
    [reversed.__new__],
    lambda m: (reversed, m.one(Sized, Indexed, Irreversible, list, tuple, len)(m.gappy())),
)
case([object.__reduce_ex__], lambda m: (picklable(m), m.one(1, 2, 4)))
case([object.__reduce__, object.__getstate__], lambda m: [picklable(m)])
case([BaseException.__str__, BaseException.__repr__, BaseException.__reduce__], lambda m: [m.error(Boom)])
case([KeyError.__str__], lambda m: [m.error(KeyError)])
case([BaseException.add_note, BaseException.__setstate__], lambda m: (m.error(Boom), m.one("a", None, {})))

case([it.count], lambda m: [options(m, start=m.count(), step=m.count())])
case([it.repeat], lambda m: ("a", options(m, times=m.count())))
case([it.accumulate], lambda m: (m.feed(), options(m, func=m.function(), initial=m.spy())))
case([it.chain], Maker.feeds)
case([vars(it.chain)["from_iterable"]], lambda m: (it.chain, Feed([*m.feeds(), None, m.feed()])))
case([it.compress], lambda m: (m.feed(), m.feed()))
case([it.starmap], lambda m: (m.function(), Feed(m.feeds())))
case([it.groupby], lambda m: (m.feed(), m.function()))
case([it.islice], lambda m: (m.feed(), *[m.count() for _ in range(m.randrange(1, 4))]))
case([it.zip_longest], lambda m: (*m.feeds(), options(m, fillvalue=0)))
case([it.tee], lambda m: (m.one(m.spies(), it.tee("abc")[0], 5), m.count()))
case([it.product], lambda m: (*m.feeds(), options(m, repeat=m.count())))
case([it.combinations, it.combinations_with_replacement, it.permutations], lambda m: (m.feed(), m.count()))

case([functools.reduce], lambda m: (m.function(), m.feed(), *m.spies(2)))
case([collections._count_elements], lambda m: (m.one(dict, LOUD[dict])(), Feed(m.choices("abc", k=5))))
case(
    [bisect.bisect_left, bisect.bisect_right, bisect.insort_left, bisect.insort_right],
    lambda m: (m.heap(), m.spy(), options(m, lo=m.small(), hi=m.randrange(-2, 1), key=m.function())),
)
case(present(heapq, "_?heap(ify|pop)(_max)?"), lambda m: [m.heap()])
case(present(heapq, "_?heap(push|pushpop|replace)(_max)?"), lambda m: (m.heap(), m.spy()))

case([operator.call], lambda m: (m.function(), *m.spies()))
case([operator.countOf, operator.indexOf], lambda m: (m.feed(), m.spy()))
case([operator.concat, operator.iconcat], lambda m: (joinable(m), joinable(m)))
case([operator.length_hint], lambda m: (m.one(Hinted(m.count()), Hinted("a"), m.spies(), 5), m.count()))

SEQUENCES = list, tuple, deque
MAPPINGS = dict, OrderedDict, defaultdict
methods([*SEQUENCES, *MAPPINGS, KEYS, VALUES, ITEMS, set, frozenset, SimpleNamespace], "__repr__")
methods([deque, OrderedDict, defaultdict, set, frozenset, SimpleNamespace], "__reduce__")
methods(
    [*SEQUENCES, dict, OrderedDict, KEYS, ITEMS, SimpleNamespace],
    " ".join(COMPARISONS),
    lambda m, base: [m.like(base)],
)
methods(SEQUENCES, "__contains__ count", lambda m, base: [m.spy()])
methods(SEQUENCES, "index", lambda m, base: (m.spy(), *[m.count() for _ in range(m.randrange(3))]))
methods([list, deque], "remove", lambda m, base: [m.spy()])
methods([list], "sort", lambda m, base: [options(m, key=m.function(), reverse=m.count())])
methods([tuple], "__getnewargs__")
methods([deque, defaultdict], "copy __copy__")
methods([deque], "extend extendleft __iadd__ __add__", lambda m, base: [m.one(m.feed(), m.like(base))])
methods([deque], "rotate __mul__ __rmul__ __imul__", lambda m, base: [m.count()])
methods(MAPPINGS, "__or__ __ror__", lambda m, base: [m.like(base)])
methods([dict, OrderedDict], "__ior__", lambda m, base: [m.pairs()])
methods([OrderedDict], "copy")
methods([OrderedDict], "setdefault", lambda m, base: (m.one(0, 8, []), *m.spies(2)))
methods(
    [OrderedDict],
    "__init__ update",
    lambda m, base: (*[m.pairs() for _ in range(m.randrange(3))], options(m, self=1)),
)
methods([defaultdict], "__init__", lambda m, base: (m.one(None, int, 5), m.pairs(), options(m, a=1)))
methods([defaultdict], "__missing__", lambda m, base: [m.one(0, (1, 2))])
methods([SimpleNamespace], "__init__", lambda m, base: (*m.spies(2), options(m, self=1, a0=2)))
methods([ITEMS], "__contains__", lambda m, base: [m.one((0, m.spy()), (8, m.spy()), [0, 1], ([], 1), ())])
methods(
    [KEYS, ITEMS],
    "isdisjoint __sub__ __rsub__ __and__ __rand__ __or__ __ror__ __xor__ __rxor__",
    lambda m, base: [m.like(base)],
)
for base in dict, OrderedDict:
    case([vars(base)["fromkeys"]], lambda m, base=base: (m.one(base, LOUD[base]), m.feed(), *m.spies(2)))


def assert_same(original, replacement, make, rounds=150):
    for seed in range(rounds):
        seen = []
        for function in original, replacement:
            args = list(make(Maker(seed)))
            kwargs = args.pop() if args and type(args[-1]) is Options else {}
            seen.append(observe(function, args, kwargs))
        assert seen[1] == seen[0], f"seed {seed}"


def assert_same_use(original, use, make, rounds=150):
    """Compare what `use` does when it is handed the original and when it is handed the polyfill."""
    assert_same(functools.partial(use, original), functools.partial(use, polyfill(original)), make, rounds)


@pytest.mark.parametrize("original, make", CASES)
def test_matches_the_original(original, make):
    assert_same(original, polyfill(original), make)


def test_every_polyfill_is_compared():
    compared = {id(param.values[0]) for param in CASES}
    elsewhere = {operator.attrgetter, operator.itemgetter, operator.methodcaller, functools.cmp_to_key}
    assert {target for key, (target, _) in ROWS.items() if key not in compared} == elsewhere


def test_all_of_itertools_is_covered():
    assert [name for name, value in vars(it).items() if name[0] != "_" and id(value) not in ROWS] == []


def test_iterators_behind_iter():
    assert_same(iter, SequenceIterator, lambda m: [m.one(Indexed, Sized)(m.gappy())])
    assert_same(iter, CallableIterator, lambda m: (m.one(Feed(m.gappy()).__next__, 5), m.spy()))


def test_sort_makes_the_same_comparisons_on_long_lists():
    def make(m):
        values = []
        for _ in range(m.randrange(1, 9)):
            start, spread = m.randrange(300), m.one(3, 50, 400)
            run = [start + m.randrange(spread) + 0.5 for _ in range(m.randrange(120))]
            values += m.one(run, sorted(run), sorted(run), sorted(run)[::-1])
        for odd in m.one([], [math.nan] * 5):
            values.insert(m.randrange(len(values) + 1), odd)
        budget = iter(range(m.one(10**6, m.randrange(2000))))

        class Key(float):
            def __lt__(self, other):
                events.append((str(self), str(other), next(budget)))
                return float(self) < float(other)

        return values, Options(key=Key, reverse=m.one(False, True))

    assert_same(list.sort, polyfill(list.sort), make, rounds=60)


def test_sort_notices_a_change_to_the_list():
    def use(sort, items):
        sort(items, key=lambda item: items.append(events.append(len(items))) or item)

    assert_same_use(list.sort, use, lambda m: [m.spies()], rounds=20)


@pytest.mark.parametrize("base", [list, deque])
@pytest.mark.parametrize("name", ["__contains__", "count", "index", "remove"])
def test_search_in_a_sequence_that_changes(base, name):
    def use(search, items, answer):
        class Meddler:
            def __eq__(self, other):
                items.pop()
                return answer

            def __repr__(self):
                return "Meddler"

        return search(items, Meddler())

    assert_same_use(getattr(base, name), use, lambda m: (base(range(m.small())), m.one(True, False)), 30)


def test_groups_that_are_left_unfinished():
    def use(groupby, feed, takes):
        return [(key, [next(group, 0) for _ in range(takes)], group) for key, group in groupby(feed)]

    assert_same_use(it.groupby, use, lambda m: (m.spies(12), m.randrange(3)))


def test_copies_of_a_tee_share_one_source():
    def use(tee, feed, skipped):
        first = tee(feed)
        head = [attempt(next, first) for _ in range(skipped)]
        return head, first.__copy__(), tee(first.__copy__()), first

    assert_same_use(it._tee, use, lambda m: (iter(m.spies()), m.randrange(3)), rounds=30)


@pytest.mark.parametrize(
    "original, args",
    [
        (operator.attrgetter, ["real", "real.imag", "nope", "", 5]),
        (operator.itemgetter, [0, -1, 9, "a", slice(1)]),
        (operator.methodcaller, ["count", "upper", "a", 5]),
    ],
)
def test_getters(original, args):
    def use(kind, *args, **kwargs):
        getter = kind(*args, **kwargs)
        recipe = None if original is operator.methodcaller else getter.__reduce__()
        return repr(getter), recipe, attempt(getter, 3), attempt(getter, "abc")

    keywords = {"name": 1} if original is operator.methodcaller else {}
    assert_same_use(original, use, lambda m: (*m.choices(args, k=m.randrange(3)), options(m, **keywords)))


@pytest.mark.parametrize("original", [it.count, it.repeat])
def test_counters_print_their_state(original):
    def use(kind, *args):
        counter = kind(*args)
        return repr(counter), next(counter), repr(counter)

    assert_same_use(original, use, lambda m: [m.count() for _ in range(m.randrange(1, 3))])


def test_cmp_to_key():
    def use(cmp_to_key, function, name, left, right):
        key = cmp_to_key(function)
        others = key(obj=right), key, right
        return key(left).obj, [attempt(getattr(operator, name), key(left), other) for other in others]

    assert_same_use(
        functools.cmp_to_key, use, lambda m: (m.function(), m.one(*COMPARISONS), m.spy(), m.spy())
    )


@pytest.mark.parametrize("base", [*SEQUENCES, *MAPPINGS, VALUES, set, frozenset, SimpleNamespace])
def test_repr_of_a_container_that_holds_itself(base):
    def use(show):
        class Echo:
            def __repr__(self):
                return show(container)

        if base is VALUES:
            container = {"a": Echo()}.values()
        elif base in (*MAPPINGS, SimpleNamespace):
            container = base(a=Echo())
        else:
            container = base([Echo()])
        return show(container), show(container)

    assert use(polyfill(base.__repr__)) == use(base.__repr__)


def test_a_failed_repr_leaves_no_mark():
    class Broken:
        def __repr__(self):
            raise Boom

    items = [Broken()]
    with pytest.raises(Boom):
        polyfill(list.__repr__)(items)
    items[0] = 1
    assert polyfill(list.__repr__)(items) == "[1]"


def test_reducing_an_object_does_not_write_to_its_class():
    class Fresh:
        __slots__ = "a"

    fresh = Fresh()
    fresh.a = [1]
    assert polyfill(object.__getstate__)(fresh) == (None, {"a": [1]})
    assert "__slotnames__" not in vars(Fresh)
    assert copy._reconstruct(fresh, None, *polyfill(object.__reduce_ex__)(fresh, 4)).a is fresh.a


def test_a_field_hidden_by_a_subclass_is_still_used():
    class Hiding(defaultdict):
        default_factory = None

    mapping = Hiding()
    polyfill(defaultdict.__init__)(mapping, list)
    assert polyfill(defaultdict.__missing__)(mapping, "a") == mapping["b"] == []


@pytest.mark.parametrize(
    "base, original", [(reversed, reversed.__new__), (it.chain, vars(it.chain)["from_iterable"])]
)
def test_subclasses_that_cannot_be_built_are_refused(base, original):
    with pytest.raises(Unsupported, match="subclass"):
        polyfill(original)(type("Sub", (base,), {}), ())
