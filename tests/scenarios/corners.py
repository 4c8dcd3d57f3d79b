"""Corners of the object protocol, of symbolic numbers and of tensors where a guard is easy to miss."""

import collections
import dataclasses
import enum
import functools
import math
import sys
import types

import torch


def case_function_is_changed_between_calls(wrap):
    def helper(a, b=1, *, c=2):
        return a + b + c

    f = wrap(lambda: (helper(0), helper.__name__, getattr(helper, "tag", None)))
    out = [f()]
    for name, value in (
        ("__defaults__", (5,)),
        ("__kwdefaults__", {"c": 7}),
        ("__code__", (lambda a, b, *, c: -b).__code__),
        ("__name__", "other"),
        ("tag", 1),
    ):
        setattr(helper, name, value)
        out.append(f())
    return out


def case_class_gains_special_methods_between_calls(wrap):
    class Growing:
        def __add__(self, other):
            return "add"

    class Child(Growing):
        pass

    def fn(a, b):
        a += b
        return a, bool(b), callable(b), getattr(b, "missing", None), b == 1, f"{b!s:.3}"

    f = wrap(fn)
    out = [f(Growing(), Child())]
    for name in "__radd__", "__iadd__", "__call__", "__getattr__", "__eq__", "__str__", "__len__":
        setattr(Growing if name == "__iadd__" else Child, name, lambda *_, n=name: 0 if n == "__len__" else n)
        out.append(f(Growing(), Child()))
    return out


def case_class_gains_a_constructor_and_a_setter(wrap):
    class Made:
        pass

    def fn():
        made = Made()
        made.a = 1
        return vars(made)

    f = wrap(fn)
    out = [f()]
    Made.__init__ = lambda self: vars(self).update(b=2)
    out.append(f())
    Made.a = property(None, lambda self, value: None)
    return out, f()


def case_module_is_replaced_in_sys_modules(wrap):
    def fn():
        from scenario_module import size

        return size

    f, out = wrap(fn), []
    try:
        for size in 1, 2:
            sys.modules["scenario_module"] = types.ModuleType("scenario_module")
            sys.modules["scenario_module"].size = size
            out.append(f())
    finally:
        del sys.modules["scenario_module"]
    return out


def case_key_object_changes_its_equality(wrap):
    @dataclasses.dataclass
    class Key:
        n: int

        def __hash__(self):
            return 1

    f, key = wrap(lambda table: (table.get(1), table.get(Key(1)))), Key(1)
    table = {key: "found"}
    before = f(table)
    key.n = 2
    return before, f(table)


def case_dict_keys_change_type_but_stay_equal(wrap):
    class Name(enum.StrEnum):
        A = "a"

    f = wrap(lambda table: [type(key) for key in table])
    return [f({key: 0}) for key in ("a", Name.A, 1, True, 1.0, (1,), (1.0,))]


def case_sizes_and_ranges_that_are_equal_but_differ(wrap):
    f = wrap(lambda value: repr(value))
    values = range(0), range(1, 1), 0j, -0j, (0.0,), (-0.0,), torch.Size([1]), (1,), frozenset([1])
    return [f(value) for value in (*values, frozenset([1.0]), slice(1), slice(True))]


def case_deque_is_appended_to_unread(wrap):
    f = wrap(lambda queue: queue.append(9))
    queues = [collections.deque([1, 2], bound) for bound in (None, 2, 3)]
    return [f(queue) for queue in queues], queues


def case_list_item_is_read_and_the_list_grows(wrap):
    def fn(a, b):
        a.append(7)
        return b[-1]

    f, shared = wrap(fn), [1]
    return f([1], [1]), f(shared, shared)


def case_two_closures_come_to_share_a_cell(wrap):
    def make():
        n = 0

        def bump():
            nonlocal n
            n += 1

        return bump, lambda: n

    f = wrap(lambda bump, read: (bump(), read()))
    return f(make()[0], make()[1]), f(*make())


def case_exception_from_outside_is_raised_twice(wrap):
    error = KeyError("a")

    def fn():
        try:
            try:
                raise ValueError
            except ValueError:
                raise error
        except KeyError as caught:
            caught.add_note("seen")

    f = wrap(fn)
    return f(), f(), error.__notes__, type(error.__context__)


def case_cached_property_is_filled_once(wrap):
    class Lazy:
        calls = 0

        @functools.cached_property
        def value(self):
            self.calls += 1
            return torch.ones(1)

    f, obj = wrap(lambda obj: obj.value), Lazy()
    return f(obj) is f(obj), obj.calls


def case_operations_that_sometimes_return_their_input(wrap):
    f = wrap(lambda x: [y is x for y in (x.contiguous(), x.float(), x.flatten(), +x, x.to("cpu"), x.conj())])
    return [
        f(x) for x in (torch.ones(2), torch.ones(3), torch.ones(8)[::2], torch.ones(5), torch.ones(2, 2).T)
    ]


def case_strides_of_symbolic_sizes(wrap):
    f = wrap(lambda x: (x.is_contiguous(), x.stride(), (x + 1).stride(), x.T.reshape(-1)))
    inputs = torch.ones(2, 3), torch.ones(4, 5), torch.ones(4, 9)[:, :5], torch.ones(5, 4).T, torch.ones(1, 5)
    return [f(x) for x in (*inputs, torch.ones(5).expand(3, 5), torch.ones(0, 5))]


def case_symbolic_numbers_in_tensor_operations(wrap):
    def fn(x, n, r):
        made = x[n:], x[:n], torch.arange(abs(n)) * r, x.roll(n), torch.tensor([n, r]), x**n, x.clamp(min=r)
        return made, [t.shape for t in made], [t.dtype for t in made], math.floor(r), f"{n:+d}"

    f = wrap(fn)
    pairs = (2, 0.5), (3, 1.5), (0, 0.0), (-1, -0.0), (9, 2.0), (-9, -3.5), (1, 1.0)
    return [f(torch.arange(1.0, 6.0), *pair) for pair in pairs]


def case_symbolic_index_falls_out_of_range(wrap):
    def fn(x, n):
        try:
            return x[n]
        except IndexError:
            return None

    f = wrap(fn)
    return [f(torch.arange(4), n) for n in (1, 2, -4, 4, -5)]


def case_symbolic_arithmetic_is_not_simplified(wrap):
    def fn(a, b, r):
        return (
            a / b * b,
            a // b * b,
            (a * b) // b,
            a % b,
            r - r,
            r / 3 * 3,
            a / b == a // b,
            -(a // -b),
            0 * r,
        )

    f = wrap(fn)
    rows = (1, 2, 0.1), (3, 5, 0.7), (1, 49, math.inf), (-7, 2, -1.0), (7, -2, 1e308), (2**60 + 1, 3, 0.3)
    return [repr(f(*row)) for row in rows]


def case_gradient_is_assigned_and_read(wrap):
    def fn(p):
        p.grad = torch.ones(2) if p.grad is None else p.grad * 2
        return p.grad.sum()

    f, p = wrap(fn), torch.nn.Parameter(torch.zeros(2))
    return f(p), f(p), f(p), p.grad


def refusable_seed_is_set_between_draws(wrap):
    def fn():
        first = torch.rand(2)
        torch.manual_seed(1)
        return first, torch.rand(2), torch.initial_seed()

    f = wrap(fn)
    return f(), f(), torch.rand(1)


def refusable_version_and_inference_flags(wrap):
    f, x = wrap(lambda x: (x._version, x.is_inference(), x._is_view())), torch.ones(2)
    out = [f(x), f(x.add_(1)), f(x[:])]
    with torch.inference_mode():
        made = torch.ones(2)
    return out, wrap(lambda x: x.is_inference())(made)


def case_default_device_changes_between_calls(wrap):
    f = wrap(lambda: torch.ones(1).device.type)
    before = f()
    with torch.device("meta"):
        return before, f()


def case_backend_flags_change_between_calls(wrap):
    f = wrap(lambda: (torch.backends.mkldnn.enabled, torch.is_anomaly_enabled()))
    before = f()
    with torch.autograd.set_detect_anomaly(True):
        return before, f()
