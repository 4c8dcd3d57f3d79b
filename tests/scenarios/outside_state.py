"""State that is easy to read without a guard, and effects that are easy to lose or to reorder."""

import abc
import collections
import collections.abc
import contextlib
import contextvars
import copy
import datetime
import functools
import gc
import importlib.metadata
import io
import json
import logging
import operator
import random
import threading
import types
import warnings
import weakref

import torch


class Plain:
    pass


def case_thread_local_from_outside(wrap):
    def fn(x):
        local.count = getattr(local, "count", 0) + 1
        return x * local.count

    f, local = wrap(fn), threading.local()
    return f(torch.ones(1)), f(torch.ones(1)), local.count


def refusable_stream_from_outside_is_read(wrap):
    f, stream = wrap(lambda stream: stream.readline()), io.StringIO("a\nb\n")
    return f(stream), f(stream)


def refusable_bytearray_from_outside_is_changed(wrap):
    def fn(data):
        data.append(len(data))
        return bytes(data)

    f, data = wrap(fn), bytearray()
    return f(data), f(data), data


def case_namespace_made_inside_is_copied(wrap):
    def fn():
        made = types.SimpleNamespace(a=[1])
        return vars(made), made, copy.copy(made)

    return wrap(fn)()


def case_unread_list_is_also_appended_through_another_name(wrap):
    def fn(a, b):
        a.append(1)
        b.append(2)
        a.append(3)

    f, shared, other = wrap(fn), [], []
    f(shared, other), f(shared, shared)
    return shared, other


def case_two_dicts_become_one_and_keys_keep_their_order(wrap):
    def fn(a, b):
        a["x"] = 1
        b["y"] = 2
        a["z"] = 3

    f, shared = wrap(fn), {}
    f({}, {}), f(shared, shared)
    return shared


def case_emptiness_is_tested_through_an_alias(wrap):
    def fn(a, b):
        a["x"] = 1
        return bool(b), len(b)

    f, shared = wrap(fn), {}
    return f({}, {}), f(shared, shared)


def case_instance_dict_becomes_an_argument(wrap):
    def fn(obj, names):
        names["a"] = 2
        return obj.a

    f, obj = wrap(fn), Plain()
    obj.a = 1
    return f(obj, {}), f(obj, vars(obj))


def case_equal_key_of_another_type(wrap):
    def fn(table):
        del table[1]
        table[True] = "b"
        return list(table)

    f, first, second = wrap(fn), {1: "a", 2: "c"}, {1.0: "a"}
    return f(first), first, f(second), second


def case_key_is_stored_deleted_and_stored_as_another_type(wrap):
    def fn(table):
        table[1] = "a"
        del table[1]
        table[1.0] = "b"

    table = {}
    wrap(fn)(table)
    return table


def case_set_member_is_replaced_by_an_equal_one(wrap):
    def fn(members):
        members.remove(1)
        members.add(1.0)

    members = {1}
    wrap(fn)(members)
    return list(members)


def case_key_is_stored_and_deleted_unread(wrap):
    def fn(table):
        table["a"] = 1
        del table["a"]
        table["b"] = 2
        table["a"] = 3

    f, tables = wrap(fn), [{}, {"a": 0, "c": 1}, {"b": 0, "a": 1}]
    return [f(table) for table in tables], tables


def case_tuple_identity(wrap):
    f, pair = wrap(lambda a, b: a is b), (1, [])
    return f(pair, pair), f(pair, (*pair,)), f(pair, pair)


def case_identity_of_strings_and_large_numbers(wrap):
    f, text, number = wrap(lambda a, b: a is b), "".join(["a", " b"]), int("1000")
    return f(text, text), f(text, "".join(["a ", "b"])), f(number, number), f(number, int("1000"))


def case_nan_is_found_by_identity(wrap):
    f, nan = wrap(lambda value, items: (value in items, items.count(value), [value] == items)), float("nan")
    return f(nan, [nan]), f(nan, [float("nan")]), f(nan, [nan])


def case_bases_change_between_calls(wrap):
    class First:
        size = 1

    class Second:
        size = 2

    class Child(First):
        pass

    f, child = wrap(lambda obj: (obj.size, isinstance(obj, First))), Child()
    before = f(child)
    Child.__bases__ = (Second,)
    return before, f(child)


def case_class_is_renamed_between_calls(wrap):
    class Named:
        pass

    f = wrap(lambda obj: (type(obj).__name__, repr(type(obj))))
    before = f(Named())
    Named.__name__ = Named.__qualname__ = "Other"
    return before, f(Named())


def case_virtual_subclass_is_registered_between_calls(wrap):
    class Shape(abc.ABC):
        pass

    class Square:
        pass

    f = wrap(lambda obj: (isinstance(obj, Shape), isinstance(obj, collections.abc.Sized)))
    before = f(Square())
    Shape.register(Square)
    return before, f(Square())


def case_single_dispatch_gains_a_case(wrap):
    @functools.singledispatch
    def kind(value):
        return "other"

    f = wrap(lambda value: kind(value))
    before = f(1)
    kind.register(int, lambda value: "int")
    return before, f(1), f("a")


def case_descriptor_gains_a_setter(wrap):
    class Field:
        def __get__(self, obj, owner):
            return "class"

    class Owner:
        field = Field()

    f, obj = wrap(lambda obj: obj.field), Owner()
    obj.field = "instance"
    before = f(obj)
    Field.__set__ = lambda self, obj, value: None
    return before, f(obj)


def case_partial_keywords_and_default_factory_change(wrap):
    bound, table = functools.partial(dict, a=1), collections.defaultdict(int)
    f = wrap(lambda key: (bound(), table[key]))
    before = f("x")
    bound.keywords["a"], table.default_factory = 2, list
    del table["x"]
    return before, f("x"), table


def case_cache_made_inside_tells_keywords_from_equal_numbers(wrap):
    def fn():
        kind = functools.cache(lambda *args, **kwargs: [type(arg) for arg in (*args, *kwargs.values())])
        return kind(1), kind(1.0), kind(True), kind(a=1), kind(a=1.0), kind(1, 2), kind(1.0, 2)

    return wrap(fn)()


def case_cache_hands_back_the_first_of_equal_keys(wrap):
    kind = functools.cache(lambda value: type(value).__name__)
    return wrap(lambda: (kind(1.0), kind(True)))()


def case_cache_is_keyed_by_a_new_object_and_a_size(wrap):
    class Recipe:
        pass

    calls, recipe_for = [], functools.lru_cache(8)(lambda name: Recipe())
    plan = functools.lru_cache(8)(lambda recipe, shape: calls.append(shape) or [*shape])
    f = wrap(lambda x: [plan(recipe_for("a"), x.shape) for _ in range(2)])
    return [f(torch.ones(size)) for size in (2, 2, 3, 2)], calls, tuple(plan.cache_info())


def case_subclasses_and_installed_versions_are_read(wrap):
    class Base:
        pass

    def fn():
        try:
            missing = importlib.metadata.version("no-such-distribution")
        except importlib.metadata.PackageNotFoundError as error:
            missing = str(error)
        return [cls.__name__ for cls in Base.__subclasses__()], importlib.metadata.version("attrs"), missing

    f = wrap(fn)
    before, child = [f() for _ in range(3)], type("Child", (Base,), {})
    return before, f(), child.__name__


def refusable_cache_evicts_within_one_call(wrap):
    calls = []
    note = functools.lru_cache(1)(lambda n: calls.append(n))
    f = wrap(lambda: [note(n) for n in (1, 2, 1)])
    return f(), f(), calls


def refusable_cache_evicts_an_older_entry_within_one_call(wrap):
    state = {"scale": 1}
    scaled = functools.lru_cache(1)(lambda n: n * state["scale"])
    scaled(1)
    state["scale"] = 10
    return wrap(lambda: (scaled(2), scaled(1)))()


def case_cached_function_prints_once(wrap):
    @functools.cache
    def announce(text):
        print(text)

    f = wrap(lambda: announce("hello"))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        f(), f()
    return printed.getvalue()


def case_cached_function_warns_once(wrap):
    announce = functools.cache(lambda text: warnings.warn(text))
    f = wrap(lambda: announce("hello"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        f(), f()
    return len(caught)


def case_cache_statistics(wrap):
    double = functools.cache(lambda n: 2 * n)
    f = wrap(lambda: (double(1), double(1), double(1)))
    return f(), f(), tuple(double.cache_info())


def refusable_context_variable_is_set_and_then_reset_outside(wrap):
    variable = contextvars.ContextVar("variable")
    token = wrap(lambda: variable.set(1))()
    seen = variable.get()
    variable.reset(token)
    return seen, variable.get(None)


def refusable_lock_that_is_held_outside(wrap):
    def fn():
        lock.release()
        lock.acquire()
        return lock.locked()

    lock = threading.Lock()
    with lock:
        return wrap(fn)()


def refusable_weak_reference_dies_with_its_last_holder(wrap):
    def fn(holder):
        holder.pop()
        return reference() is None

    holder = [Plain()]
    reference = weakref.ref(holder[0])
    return wrap(fn)(holder)


def case_weak_reference_dies_between_calls(wrap):
    target = Plain()
    reference = weakref.ref(target)
    f = wrap(lambda: reference() is None)
    before = f()
    del target
    gc.collect(0)
    return before, f()


def refusable_log_handler_sees_the_state_of_its_moment(wrap):
    events, logger = [], logging.Logger("moment")

    class Handler(logging.Handler):
        def emit(self, record):
            events.append(record.getMessage())

    def fn():
        events.append("before")
        logger.warning("logged")
        events.append("after")

    logger.addHandler(Handler())
    wrap(fn)()
    return events


def case_logged_tensor_is_changed_afterwards(wrap):
    text, logger = io.StringIO(), logging.Logger("tensor")
    logger.addHandler(logging.StreamHandler(text))

    def fn(x):
        logger.warning("%s", x)
        print(x, file=text)
        x.add_(1)

    wrap(fn)(torch.zeros(2))
    return text.getvalue()


def case_closed_stream_is_written_to(wrap):
    def fn(stream):
        try:
            stream.write("a")
        except ValueError:
            return "closed"

    f, stream = wrap(fn), io.StringIO()
    before = f(stream)
    stream.close()
    return before, f(stream)


def case_random_draw_with_a_bad_range(wrap):
    def fn(n):
        try:
            return random.randrange(n)
        except ValueError:
            return -1

    return wrap(fn)(0)


def case_warning_becomes_an_error_inside_and_outside(wrap):
    def fn():
        try:
            warnings.warn("careful", FutureWarning)
        except FutureWarning:
            return "error"

    f, out = wrap(fn), []
    for action in "ignore", "error", "ignore":
        with warnings.catch_warnings():
            warnings.simplefilter(action)
            out.append(f())
    return out


def case_warning_filter_is_installed(wrap):
    def fn():
        warnings.simplefilter("error")
        try:
            warnings.warn("careful")
        except UserWarning:
            return "error"

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return wrap(fn)()


def case_exception_being_handled_by_the_caller(wrap):
    def fn():
        try:
            raise ValueError
        except ValueError as error:
            return type(error.__context__)

    f = wrap(fn)
    before = f()
    try:
        raise KeyError
    except KeyError:
        return before, f()


def case_iterators_from_outside(wrap):
    def fn(a, b):
        return next(a, None), next(b, None)

    f, items = wrap(fn), [1, 2, 3]
    first, second = iter(items), iter(items)
    out = [f(first, second), f(first, first), f(first, second)]
    items.append(4)
    return out, f(first, second)


def refusable_dict_changes_under_an_outside_iterator(wrap):
    def fn(table, keys):
        table["b"] = 2
        try:
            return next(keys)
        except RuntimeError:
            return "changed"

    table = {"a": 1}
    return wrap(fn)(table, iter(table))


def case_empty_cell_stays_empty_or_is_filled(wrap):
    def fn(clear):
        nonlocal value
        value = 1
        if clear:
            del value

    def filled():
        try:
            return value
        except NameError:
            return "empty"

    value, f = 0, wrap(fn)
    return f(True), filled(), f(True), filled(), f(False), filled()


def case_slot_is_set_and_deleted(wrap):
    class Slotted:
        __slots__ = ("a",)

    def fn(obj):
        obj.a = 1
        del obj.a

    obj = Slotted()
    return wrap(fn)(obj), hasattr(obj, "a")


def case_class_of_an_object_is_assigned(wrap):
    class Other:
        size = 2

    def fn(obj):
        obj.__class__ = Other
        return obj.size

    obj = Plain()
    return wrap(fn)(obj), type(obj)


def case_tensor_attribute_is_set_through_an_alias(wrap):
    def fn(a, b):
        a.tag = "new"
        return getattr(b, "tag", None)

    f, x = wrap(fn), torch.ones(1)
    return f(torch.ones(1), torch.ones(1)), f(x, x), x.tag


def case_shape_changes_in_place_through_an_alias(wrap):
    def fn(a, b):
        a.unsqueeze_(0)
        return b.shape

    f, x = wrap(fn), torch.ones(2)
    return f(torch.ones(2), torch.ones(2)), f(x, x)


def case_requires_grad_changes_in_place_through_an_alias(wrap):
    def fn(a, b):
        a.requires_grad_()
        return b.requires_grad

    f, x = wrap(fn), torch.ones(2)
    return f(torch.ones(2), torch.ones(2)), f(x, x)


def refusable_view_learns_that_its_base_requires_grad(wrap):
    def fn(base, other, weight):
        base.add_(weight)
        return other.requires_grad

    f, x, weight = wrap(fn), torch.ones(2), torch.ones(2, requires_grad=True)
    return f(torch.ones(2), torch.ones(2), weight), f(x, x[:], weight)


def case_facts_about_a_tensor_beyond_its_shape(wrap):
    f = wrap(lambda x: (x.is_leaf, x.grad_fn is None, x.storage_offset(), x.grad is None if x.is_leaf else 0))
    leaf = torch.ones(2, requires_grad=True)
    out = [f(leaf), f(leaf * 2), f(torch.ones(3, requires_grad=True)[1:])]
    leaf.sum().backward()
    return out, f(leaf)


def case_tensor_constant_is_fresh_in_each_call(wrap):
    def fn():
        made = torch.tensor([1.0, 2.0])
        return made, made.view(2, 1)

    f = wrap(fn)
    f()[1].add_(1)
    return f()


def case_containers_of_constants_are_fresh_in_each_call(wrap):
    f = wrap(lambda: ({1, 2}, "a b".split(), bytearray(b"a"), dict.fromkeys("a"), set("a")))
    first = f()
    for container in first:
        container.clear()
    return f()


def case_native_object_keeps_its_state_when_it_leaves(wrap):
    def fn():
        stream = io.StringIO("ab")
        stream.read(1)
        return stream, stream

    f = wrap(fn)
    first, again = f()
    return first is again, first.read(), f()[0].read()


def case_set_made_inside_keeps_its_order(wrap):
    def fn():
        members = set(range(40))
        members -= set(range(40)) - {3, 9, 33}
        return list(members), members

    order, members = wrap(fn)()
    return order, sorted(members)


def case_print_options_change_between_calls(wrap):
    f = wrap(lambda x: f"{x}")
    before = f(torch.tensor([1.23456]))
    torch.set_printoptions(precision=1)
    try:
        return before, f(torch.tensor([1.23456]))
    finally:
        torch.set_printoptions(profile="default")


def case_effects_come_before_a_failing_operation(wrap):
    def fn(x, index, log):
        log.append("before")
        picked = x[index]
        log.append("after")
        return picked

    f, log = wrap(fn), []
    f(torch.ones(2), torch.tensor([0]), log)
    with contextlib.suppress(IndexError):
        f(torch.ones(2), torch.tensor([5]), log)
    return log


def case_symbolic_numbers_keep_pythons_arithmetic(wrap):
    def fn(n, r):
        results = []
        for action in (
            lambda: n // -2,
            lambda: 7 % n,
            lambda: n**n,
            lambda: r / n,
            lambda: r**0.5,
            lambda: int(r),
            lambda: round(r),
            lambda: r * 0,
            lambda: (r + 1e16) - 1e16,
            lambda: r == r,
            lambda: max(r, n),
            lambda: 1 << n,
        ):
            try:
                results.append(repr(action()))
            except (ArithmeticError, ValueError) as error:
                results.append(type(error))
        return results

    f = wrap(fn)
    pairs = (2, 1.5), (3, 2.5), (0, -0.5), (-3, float("inf")), (5, float("nan")), (2, 2.0), (4, -4.0)
    return [f(*pair) for pair in pairs]


def case_unused_division_still_raises(wrap):
    def fn(x, n):
        1 // n
        return x + 1

    f, out = wrap(fn), []
    for n in 1, 2, 3, 0:
        try:
            out.append(f(torch.ones(1), n))
        except ZeroDivisionError:
            out.append("zero")
    return out


def case_symbolic_int_outgrows_64_bits(wrap):
    f = wrap(lambda x, n: (x * (n % 7), n * n, n + 0.5))
    return [f(torch.ones(1), n) for n in (1, 2, 2**70, -(2**70))]


def refusable_ids_of_temporaries(wrap):
    """CPython gives a new tuple the address of the one that has just died."""
    return wrap(lambda: len(set(map(id, zip("ab", "cd")))))()


def case_getters_made_outside(wrap):
    """An itemgetter or attrgetter from outside is read, and may differ between calls."""
    f = wrap(lambda x, get: get(x))
    getters = operator.itemgetter(0), operator.itemgetter(1), operator.attrgetter("T", "ndim")
    return [f(torch.eye(2), get) for get in getters]


def case_json_and_durations(wrap):
    """JSON text and timedeltas are made of constants."""
    f = wrap(lambda text, span: json.dumps({**json.loads(text), "s": (span * 2).total_seconds()}))
    return [f(f'{{"a": {n}}}', datetime.timedelta(seconds=n)) for n in (1, 2)]


def refusable_throwing_a_class_that_makes_no_exception(wrap):
    """CPython has its own complaint for a class whose `__new__` gives something else."""

    class Odd(Exception):
        def __new__(cls):
            return cls

    def fn():
        generator = (n for n in range(2))
        try:
            generator.throw(Odd)
        except TypeError as error:
            return str(error)

    return wrap(fn)()
