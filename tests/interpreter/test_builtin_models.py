"""Every model in the tables of Python's builtins and standard library, against the real callable.

Arguments come from a pool. For each callable, plain Python picks calls that end in different ways, good
and bad. Each is traced with arguments from outside, or with arguments made in the trace. Messages are
compared, apart from those of TypeError and AttributeError, which name C functions and vary by version.
TREETRACE_MODEL_CALLS=20 tries more calls of each.
"""

import collections
import contextlib
import fnmatch
import functools
import io
import itertools
import os
import random
import re
import sys
import types
import warnings

import pytest
import treetrace
from test_scenarios import SCENARIOS
from treetrace.plugins import python, stdlib

CALLS = int(os.environ.get("TREETRACE_MODEL_CALLS", "2"))
PRELUDE = """
import abc, collections, contextvars, functools, io, logging, random, re, struct, threading, types, typing
import datetime, itertools, weakref
from collections import Counter, OrderedDict, defaultdict, deque

Point = collections.namedtuple("Point", "x y")
T = typing.TypeVar("T")

class Thing:
    def __init__(self):
        self.a = 1
    def __index__(self):
        return 1
    def __matmul__(self, other):
        return other
    def method(self, *args):
        return args

class Slotted:
    __slots__ = ("a",)
    def __init__(self):
        self.a = 1

class Broken:
    def __iter__(self):
        yield 1
        raise KeyError("iter")
    def __eq__(self, other):
        raise KeyError("eq")
    def __bool__(self):
        raise KeyError("bool")

class Items(list):
    pass

class Count(int):
    pass

KEPT = Thing()

def counting():
    try:
        yield (yield 1)
    except KeyError:
        yield 3

async def waiting():
    return 1

def having(obj):
    obj.a = 1
    return obj

def held(lock):
    lock.acquire()
    return lock

def started(generator):
    next(generator)
    return generator
"""
COMMON = """
    0; 1; 2; -1; 7; True; None; 0.5; -2.5; float("nan"); 1j; "a"; "a b"; ""; "1"; "big"; b"a"; b""
    []; [3, 1, 2]; [("a", 1), ("b", 2)]; ["a", "b"]; (); (1, 2); {}; {"a": 1, 2: 3}; {1, 2}; frozenset({2})
    range(3); slice(1, None); iter([1, 0, 2]); Thing(); Broken(); Items([1, 2]); Count(2); Point(1, 2)
    (lambda *args: len(args)); type("Fresh", (), {"a": 1}); KeyError("a"); deque([1, 2], 3)
    OrderedDict(a=1, b=2)
""".replace("\n", ";").split(";")
# Receivers that are not in the common pool.
RARE = """
    defaultdict(list, a=[1]); types.SimpleNamespace(a=1); types.MappingProxyType({"a": 1}); bytearray(b"a b")
    {"a": 1}.keys(); {"a": 1}.values(); {"a": 1}.items(); OrderedDict(a=1).keys(); OrderedDict(a=1).values()
    OrderedDict(a=1).items(); int | None; list[int]; ...; NotImplemented
    super(Items, Items([1])); (lambda: 0).__code__; Thing().method; [1].append; [1].__len__; "%s"; b"%r"
    list.append; list.__len__; vars(dict)["fromkeys"]; vars(Thing)["__weakref__"]; Slotted.a; Point.x
    types.CellType(1); staticmethod(len); classmethod(len); counting(); started(counting()); waiting()
    property(lambda self: 1, lambda self, value: None, lambda self: None); types.ModuleType("fresh")
    reversed([1, 2]); reversed({1: 2}); reversed({1: 2}.values()); reversed({1: 2}.items()); iter((1, 2))
    reversed(deque([1])); iter(deque([1])); iter(b"ab"); iter(bytearray(b"a")); iter("ab"); iter("é")
    iter({1: 2}); iter({1: 2}.values()); iter({1: 2}.items()); iter(OrderedDict(a=1)); iter({1})
    datetime.timedelta(3)
    iter(range(3)); iter(range(2**70, 2**70 + 2)); iter([1, 2, 0].pop, 1); functools.partial(max, 1)
    functools.lru_cache(lambda *args: 1); weakref.ref(KEPT); io.StringIO("a b"); io.BytesIO(b"a b")
    io.TextIOWrapper(io.BytesIO()); random.Random(0); re.compile("a"); re.match("(a)", "a")
    struct.Struct("b"); threading.Lock(); threading.RLock(); threading.local(); contextvars.ContextVar("v")
    itertools.count(2); enumerate([1, 2])
    ExceptionGroup("a", [KeyError(1), ValueError(2)]); OSError(2, "a", "b"); StopIteration(1)
    SyntaxError("a", ("b", 1, 2, "c")); UnicodeDecodeError("a", b"b", 0, 1, "c")
    UnicodeEncodeError("a", "b", 0, 1, "c"); UnicodeTranslateError("a", 0, 1, "c")
""".replace("\n", ";").split(";")
COMMON, RARE = ([text.strip() for text in pool if text.strip()] for pool in (COMMON, RARE))

# Good calls that the pool is unlikely to hit on: callables, then their arguments, with `;` between.
GOOD = """
    type: "A"; (); {}
    type.__new__: type; "A"; (); {}
    importlib.metadata.version: "attrs"
    type.__setattr__: type("A", (), {}); "a"; 1
    type.__delattr__ type.__getattribute__: type("A", (), {"a": 1}); "a"
    type.__subclasscheck__ issubclass: int; bool
    compile: "1"; "a"; "eval"
    super: Items; Items()
    super.__getattribute__: super(Items, Items()); "append"
    getattr delattr object.__getattribute__ object.__delattr__: Thing(); "a"
    object.__reduce_ex__: Thing(); 2
    object.__format__: KEPT; ""
    BaseException.with_traceback: KeyError(); None
    BaseException.__getattribute__ BaseException.__delattr__: having(KeyError()); "a"
    module.__getattribute__ module.__delattr__: having(types.ModuleType("fresh")); "a"
    _local.__getattribute__ _local.__delattr__: having(threading.local()); "a"
    SimpleNamespace.__getattribute__ SimpleNamespace.__delattr__: types.SimpleNamespace(a=1); "a"
    dict.__getattribute__: {}; "get"
    list.__getattribute__: []; "pop"
    tuple.__getattribute__: (); "count"
    set.__getattribute__: set(); "add"
    int.__getattribute__: 1; "real"
    float.__getattribute__: 1.0; "real"
    str.__getattribute__: ""; "upper"
    float.__getformat__: float; "double"
    UnicodeDecodeError.__init__: UnicodeDecodeError("a", b"b", 0, 1, "c"); "d"; b"ef"; 1; 2; "g"
    UnicodeEncodeError.__init__: UnicodeEncodeError("a", "b", 0, 1, "c"); "d"; "ef"; 1; 2; "g"
    UnicodeTranslateError.__init__: UnicodeTranslateError("a", 0, 1, "c"); "ef"; 1; 2; "g"
    BaseExceptionGroup.__new__: BaseExceptionGroup; "a"; [KeyError()]
    BaseExceptionGroup.derive: ExceptionGroup("a", [KeyError()]); [ValueError()]
    BaseExceptionGroup.split: ExceptionGroup("a", [KeyError(), OSError()]); OSError
    BaseExceptionGroup.subgroup: ExceptionGroup("a", [KeyError(), OSError()]); OSError
    setattr object.__setattr__: Thing(); "b"; 2
    builtin_function_or_method.__repr__: len
    mappingproxy.__lt__ mappingproxy.__le__: types.MappingProxyType(Counter("a")); Counter("aa")
    mappingproxy.__gt__ mappingproxy.__ge__: types.MappingProxyType(Counter("a")); Counter("aa")
    OrderedDict.__delitem__ OrderedDict.move_to_end: OrderedDict(a=1, b=2); "a"
    operator.getitem operator.delitem list.remove: [3, 1, 2]; 1
    heapq._heapreplace_max heapq.heapreplace_max: [3, 1, 2]; 1
    operator.lshift: 1; 2
    Union.__or__ Union.__ror__: int | None; str
    UnionType.__or__ UnionType.__ror__: int | None; str
    GenericAlias.__or__ GenericAlias.__ror__: list[int]; str
    partial.__get__: functools.partial(max); None; int
    partial.__setstate__: functools.partial(max); (min, (1,), {}, None)
    operator.matmul: Thing(); 2
    list.__add__: [1]; [2]
    bytes.fromhex: bytes; "61"
    bytes.maketrans bytearray.maketrans: b"a"; b"b"
    bytes.partition bytes.rpartition bytes.removesuffix: b"a"; b"b"
    bytes.replace: b"ab"; b"a"; b"c"
    bytearray.replace: bytearray(b"ab"); b"a"; b"c"
    bytearray.remove: bytearray(b"ab"); 97
    code._varname_from_oparg: (lambda a: 0).__code__; 0
    UnionType.__getitem__: list[T] | None; int
    GenericAlias.__getitem__: list[T]; int
    classmethod_descriptor.__call__: vars(dict)["fromkeys"]; dict; "ab"
    getset_descriptor.__set__: vars(BaseException)["args"]; KeyError(); (1,)
    getset_descriptor.__delete__: vars(types.FunctionType)["__defaults__"]; (lambda a=1: a)
    member_descriptor.__set__: Slotted.a; Slotted(); 2
    member_descriptor.__get__ member_descriptor.__delete__: Slotted.a; Slotted()
    generator.throw: started(counting()); KeyError()
    importlib.util.find_spec importlib.import_module __import__: "math"
    Match.__getitem__: re.match("(a)", "a"); 1
    BytesIO.readinto: io.BytesIO(b"ab"); bytearray(1)
    Struct.unpack Struct.unpack_from: struct.Struct("b"); b"a"
    struct.unpack: "b"; b"a"
    struct.calcsize: "b"
    lock.release: held(threading.Lock())
    lock.__exit__: held(threading.Lock()); None; None; None
    RLock.release: held(threading.RLock())
    RLock.__exit__: held(threading.RLock()); None; None; None
"""
GOOD = {
    name: [text.strip() for text in arguments.split(";")]
    for names, _, arguments in (line.partition(": ") for line in GOOD.strip().splitlines())
    for name in names.split()
}
# Callables that need a setting of their own, by the scenario in `scenarios/models.py` that gives them one.
COVERED_BY = {
    "case_class_statement": "__build_class__",
    "case_abstract_classes": "abc._abc_*",
    "case_type_expressions": "typing.* collections.abc._CallableGenericAlias GenericAlias.__*check__ "
    "Generic.* TypeVar.* Union.__*item__ Union.__mro_entries__",
    "case_pickling_protocol": "OrderedDict.__reduce__ defaultdict.__reduce__ deque.__reduce__",
    "case_cache_made_inside": "functools._lru_cache_wrapper",
    "case_frames": "sys._getframe frame.* traceback.clear_frames",
    "case_coroutines": "coroutine.send coroutine.throw",
    "case_logging": "logging.Logger.*",
    "case_random_draws": "random.Random.*",
    "case_context_variable_tokens": "ContextVar.reset Token.old_value",
    "case_locks": "*ock.acquire *ock.__enter__ thread.RLock",
    "case_iteration_by_index": "iterator iterator.__iter__",
    "case_weak_containers": "weakref*.Weak*.__len__",
    "case_counting_elements": "collections._count_elements",
    "refusable_results_that_only_c_can_hold": "code.co_* GenericAlias.__iter__ *IO.__setstate__ "
    "Struct.pack_into BytesIO.getbuffer Pattern.scanner Struct.iter_unpack string.formatter_* "
    "*.__*buffer__",
}
PATTERNS = [*" ".join(COVERED_BY.values()).split(), "treetrace.*"]  # Our own callables are no builtins.
if sys.version_info >= (3, 14):  # The first has no good call, and `catch_warnings` must pair the others.
    PATTERNS += ["NotImplementedType.__bool__", "warnings._*lock*"]

NAMESPACE = {"__name__": "pool"}
exec(PRELUDE, NAMESPACE)


@functools.cache
def maker(text):
    return eval(f"lambda: {text}", NAMESPACE)


def name_of(target):
    owner = getattr(target, "__objclass__", None) or getattr(target, "__self__", None)
    name = getattr(target, "__name__", repr(target))
    if isinstance(owner, type):
        return f"{owner.__name__}.{name}"
    module, name = getattr(target, "__module__", None), getattr(target, "__qualname__", name)
    return name if module in (None, "builtins") else f"{module.lstrip('_')}.{name}"


def group_of(target):
    return name_of(target).rpartition(".")[0] or "builtins"


GROUPS = collections.defaultdict(list)
for _target, _ in [*python.table.rows.values(), *stdlib.table.rows.values()]:
    if any(fnmatch.fnmatchcase(name_of(_target), pattern) for pattern in PATTERNS):
        continue
    _group = group_of(_target)
    GROUPS["exceptions" if _group.endswith(("Error", "Warning")) else _group].append(_target)

_DATA = int, float, complex, str, bytes, bytearray, type, range, slice, list, tuple, dict, set, frozenset
_DATA += collections.deque, BaseException, types.SimpleNamespace, NAMESPACE["Thing"], types.NoneType


def settle(value):
    """Traced. Turns what cannot leave a trace into something that can."""
    kind = type(value)
    if isinstance(value, _DATA) and kind is not tuple:
        return value
    if kind is io.StringIO or kind is io.BytesIO:
        return None if value.closed else (value.getvalue(), value.tell())
    if kind is tuple:
        return tuple(map(settle, value))
    if kind is types.CoroutineType:
        return value.close()
    if hasattr(kind, "__next__") and kind is not io.TextIOWrapper or kind.__name__.startswith("dict_"):
        items = []
        try:
            for item in itertools.islice(value, 5):
                items.append(settle(item))
        except Exception as error:
            items.append(type(error))
        return items
    return kind.__name__


def probe(function, makers, given):
    """Traced."""
    args = [make() for make in makers] if given is None else given
    try:
        result = function(*args)
    except Exception as error:
        outcome = "raised", type(error), None if isinstance(error, TypeError | AttributeError) else str(error)
    else:
        outcome = "returned", settle(result), [result is arg for arg in args if isinstance(arg, _MUTABLE)]
    return outcome, [settle(arg) for arg in args] if given is None else None


_MUTABLE = list, dict, set, collections.deque, bytearray, BaseException


def describe(value, depth=4):
    if isinstance(value, type):
        return value.__name__
    if not depth or value is NAMESPACE or value is globals():
        return "..."
    if isinstance(value, BaseException):
        parts = [value.args, vars(value), value.__cause__, value.__context__]
    elif isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, list | tuple | collections.deque):
        parts = value
    elif isinstance(value, set | frozenset):
        parts = sorted(value, key=describe)
    elif isinstance(value, NAMESPACE["Thing"]):
        parts = [vars(value)]
    else:
        return re.sub(r"0x[0-9a-fA-F]{6,}", "0x", repr(value))
    return f"{type(value).__name__}({', '.join(describe(part, depth - 1) for part in parts)})"


def run(call, function, texts, inside, keep):
    """A description of the call's outcome, its arguments afterwards, and what it printed."""
    makers = [maker(text) for text in texts]
    given = None if inside else [make() for make in makers]
    random.seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        outcome, args = call(function, makers, given)
    keep.append(given)
    args = args if inside else [settle(arg) for arg in given]
    return (
        outcome[0],
        describe(outcome[1]),
        describe(outcome[2]),
        describe(args, 5),
        describe(printed.getvalue()),
    )


@functools.cache
def receivers(cls):
    texts = [text for text in COMMON + RARE if isinstance(maker(text)(), cls)]
    if cls is dict:  # A method of dict leaves an OrderedDict corrupt.
        return [text for text in texts if not text.startswith("OrderedDict")]
    if issubclass(cls, BaseException) and not texts:
        return [f"{cls.__name__}('a')"]
    return texts


def first_arguments(target):
    owner = getattr(target, "__objclass__", None) or getattr(target, "__self__", None)
    if isinstance(owner, type) and (
        target.__name__ == "__new__" or isinstance(target, types.ClassMethodDescriptorType)
    ):
        NAMESPACE[f"class_{id(owner)}"] = owner
        return [f"class_{id(owner)}"]
    return receivers(target.__objclass__) if hasattr(target, "__objclass__") else None


def functions_for(target):
    if not isinstance(target, types.GetSetDescriptorType | types.MemberDescriptorType):
        return [(target, range(4))]

    def write(obj, value):
        target.__set__(obj, value)
        return target.__get__(obj)

    return [(lambda obj: target.__get__(obj), [0]), (write, [1]), (lambda obj: target.__delete__(obj), [0])]


def choose(target, function, counts):
    """Calls that succeed and calls that fail, as unlike each other as the pool allows."""
    chance, firsts = random.Random(name_of(target)), first_arguments(target)
    good, bad = {}, {}
    for count in counts if firsts != [] else ():
        drawn = [chance.choices(COMMON, k=count) for _ in range([4, 20, 60, 30][count] * (1 + CALLS // 4))]
        for rest in drawn + [[text] * count for text in COMMON if count]:
            texts = [chance.choice(firsts), *rest] if firsts else rest
            try:
                result = function(*[maker(text)() for text in texts])
            except Exception as error:
                bad.setdefault((type(error), re.sub(r"'.*'|\d+|not \w+", "", str(error))), texts)
            else:
                good.setdefault((type(result), *texts), texts)
    good, bad = (chance.sample(list(found.values()), min(len(found), CALLS)) for found in (good, bad))
    return good + bad + ([GOOD[name_of(target)]] * 2 if name_of(target) in GOOD else [])


def compare(target):
    """The differences from the real callable, and whether a call both worked and was captured."""
    differences, worked, keep = [], False, []
    for function, counts in functions_for(target):
        for index, texts in enumerate(choose(target, function, counts)):
            for inside in (index % 2 == 0, index % 2 == 1):
                want = run(probe, function, texts, inside, keep)
                try:
                    got = run(treetrace.trace(probe), function, texts, inside, keep)
                except treetrace.Unsupported:
                    continue
                except Exception as error:
                    got = ("crashed", repr(error))
                if name_of(target).endswith(("id", "hash", "__hash__")) and want[0] == "returned":
                    want, got = want[:1], got[:1]  # These may be addresses.
                if want != got:
                    call = f"{name_of(target)}({', '.join(texts)}) {'inside' if inside else 'outside'}"
                    differences.append(f"{call}\n     plain: {want}\n    traced: {got}")
                worked |= got[0] == "returned"
                break
    return differences, worked


@pytest.mark.parametrize("group", sorted(GROUPS))
def test_models_match_the_real_callables(group):
    differences, idle, state = [], [], random.getstate()
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        for target in GROUPS[group]:
            found, worked = compare(target)
            differences += found
            if not worked:
                idle.append(name_of(target))
    random.setstate(state)
    assert not differences, "\n".join(differences)
    assert not idle, f"No good call of these was captured: {idle}"


def test_the_named_scenarios_exist():
    assert {f"models:{name}" for name in COVERED_BY} <= SCENARIOS.keys()
