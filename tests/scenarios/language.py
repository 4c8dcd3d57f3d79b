"""Python 3.11 semantics that a bytecode interpreter has to reproduce."""

import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import itertools
import math
import operator
import typing

import torch


def case_inner_functions_share_a_nonlocal(wrap):
    """Two inner functions read and write one cell."""

    def fn(x, steps):
        total = x

        def add(k):
            nonlocal total
            total = total * 2 + k

        def read():
            return total

        before = read()
        for k in range(steps):
            add(k)
        return before, read()

    f = wrap(fn)
    return [f(torch.arange(3.0) + n, n) for n in (0, 3, 3, 1)]


def case_loop_lambdas_bind_late(wrap):
    """Lambdas made in a loop see the last value, unless a default froze it."""

    def fn(x, n):
        late = [lambda t: t * i for i in range(n)]
        early = [lambda t, i=i: t * i for i in range(n)]
        return [g(x) for g in late], [g(x) for g in early]

    f = wrap(fn)
    return [f(torch.arange(2.0) + n, n) for n in (2, 3, 2)]


def case_comprehension_scopes_and_walrus(wrap):
    """Comprehension variables stay inside, and a walrus target leaks out."""

    def fn(x, names):
        i = "outer"
        grid = [x * i + j for i in range(3) for j in range(i) if (last := i + j) != 2]
        table = {name: x + len(name) for name in names}
        return grid, table, {len(name) for name in names}, i, last

    f = wrap(fn)
    return f(torch.ones(2), ["q", "key"]), f(torch.zeros(2), ["value", "q", "q"])


def case_bad_call_raises_type_error(wrap):
    """A call with missing, repeated or unknown arguments raises a catchable TypeError."""

    def inner(a, b, *, c=1):
        return a + b + c

    def fn(x, args, kwargs):
        try:
            return inner(x, *args, **kwargs)
        except TypeError:
            return -x

    f, x = wrap(fn), torch.ones(2)
    return f(x, (1,), {}), f(x, (), {}), f(x, (1,), {"b": 2}), f(x, (1,), {"d": 2}), f(x, (1, 2), {})


def case_star_unpacking_and_wrong_length(wrap):
    """Starred targets take the rest, and too few values raise ValueError."""

    def fn(items):
        try:
            first, *middle, (u, v) = items
        except ValueError:
            return "bad", items[0] * 2
        return first + u * v, [*middle, *middle[::-1]]

    f, x = wrap(fn), torch.ones(2)
    return f([x, 1, 2, (3, 4)]), f([x, (5, 6)]), f([x]), f([x, (1, 2, 3)])


def case_short_circuit_and_chained_comparison(wrap):
    """`and`, `or` and `a < b < c` return operands and evaluate each at most once."""

    def fn(x, a, b):
        seen = []

        def note(v):
            seen.append(v)
            return v

        return x * (note(a) or note(b)), note(a) and note(b), 0 < note(a) < note(b), seen

    f = wrap(fn)
    return [f(torch.ones(2), a, b) for a, b in [(0, 2), (1, 2), (3, 0), (1, 2)]]


def case_str_methods_parse_a_spec(wrap):
    """String methods on an argument select the computation."""

    def fn(x, spec):
        names = []
        for part in spec.strip().lower().split(","):
            name, _, amount = part.removeprefix("op.").partition(":")
            x = getattr(x, name)(int(amount)) if amount.isdigit() else getattr(x, name)()
            names.append(name.title()[::-1].zfill(4))
        return x, "/".join(names)

    f = wrap(fn)
    return [f(torch.arange(3.0), s) for s in (" op.ADD:2,neg ", "mul:3,op.exp", "neg,add:2")]


def case_generator_is_lazy(wrap):
    """A generator's body interleaves with its consumer and stops when the consumer does."""

    def fn(x, n):
        order = []

        def powers():
            value = x
            while True:
                order.append("make")
                yield value
                value = value * x

        out = []
        for _, value in zip(range(n), powers()):
            order.append("use")
            out.append(value)
        return out, order

    f = wrap(fn)
    return [f(torch.arange(3.0) + n, n) for n in (2, 0, 3, 2)]


def case_generator_send_and_return_value(wrap):
    """send() resumes with a value, and `yield from` gives the delegate's return value."""

    def accumulate(total):
        while (item := (yield total)) is not None:
            total = total + item
        return total * 10

    def outer(x):
        result = yield from accumulate(x)
        return result + 1

    def fn(x, items):
        gen = outer(x)
        seen = [next(gen)] + [gen.send(item) for item in items]
        try:
            gen.send(None)
        except StopIteration as stop:
            return seen, stop.value

    f = wrap(fn)
    return f(torch.ones(2), (1, 2)), f(torch.zeros(2), (5,)), f(torch.zeros(2), (1, 2))


def case_generator_throw_and_close(wrap):
    """throw() reaches the innermost delegate, and close() runs finally blocks inside out."""

    def fn(x):
        log = []

        def inner():
            try:
                yield x
            except KeyError:
                yield x * 2
            finally:
                log.append("inner")

        def outer():
            try:
                yield from inner()
            finally:
                log.append("outer")

        gen = outer()
        a, b = next(gen), gen.throw(KeyError("k"))
        gen.close()
        return a + b, log, next(gen, "done")

    f = wrap(fn)
    return f(torch.ones(2)), f(torch.arange(2.0))


def case_exception_chaining(wrap):
    """__cause__, __context__ and __suppress_context__ are set by each form of raise."""

    def fn(x, how):
        try:
            try:
                raise KeyError("inner")
            except KeyError as error:
                if how == "from":
                    raise ValueError("outer") from error
                if how == "none":
                    raise ValueError("outer") from None
                if how == "implicit":
                    raise ValueError("outer")
                raise
        except Exception as error:
            chain = [type(e).__name__ for e in (error, error.__cause__, error.__context__)]
            return x + len(error.args[0]), chain, error.__suppress_context__

    f = wrap(fn)
    return [f(torch.ones(2), how) for how in ("from", "none", "implicit", "bare")]


def case_except_target_is_unbound_afterwards(wrap):
    """The name bound by `except ... as` is deleted when the clause ends."""

    def fn(x, fail):
        error = 5
        try:
            if fail:
                raise ValueError
        except ValueError as error:
            pass
        try:
            return x + error
        except UnboundLocalError:
            return -x

    f = wrap(fn)
    return f(torch.ones(2), False), f(torch.ones(2), True)


def case_exception_groups(wrap):
    """`except*` splits an ExceptionGroup between its clauses."""

    def fn(x, n):
        try:
            raise ExceptionGroup("many", [KeyError("k")] + [ValueError(i) for i in range(n)])
        except* ValueError as group:
            x = x * len(group.exceptions)
        except* KeyError:
            x = x + 10
        return x

    f = wrap(fn)
    return f(torch.ones(2), 3), f(torch.ones(2), 0)


def case_with_exits_in_reverse_and_can_suppress(wrap):
    """__exit__ sees the exception, runs innermost first, and suppresses it when truthy."""

    class Scope:
        def __init__(self, log, name, swallow):
            self.log, self.name, self.swallow = log, name, swallow

        def __enter__(self):
            return len(self.name)

        def __exit__(self, kind, error, traceback):
            self.log.append((self.name, kind and kind.__name__))
            return self.swallow

    def fn(x, fail):
        log = []
        with Scope(log, "a", 0) as a, Scope(log, "bb", 1) as b, Scope(log, "ccc", None):
            x = x + a * b
            if fail:
                raise IndexError
            x = x * 7
        return x, log

    f = wrap(fn)
    return f(torch.ones(2), False), f(torch.ones(2), True)


def case_contextlib_helpers(wrap):
    """contextmanager, suppress, nullcontext and ExitStack compose."""

    @contextlib.contextmanager
    def setting(config, value):
        old, config["scale"] = config["scale"], value
        try:
            yield old
        finally:
            config["scale"] = old

    def fn(x, scales):
        config, log = {"scale": 1}, []
        with contextlib.suppress(KeyError), contextlib.ExitStack() as stack:
            for scale in scales:
                log.append(stack.enter_context(setting(config, scale)))
                stack.callback(log.append, -scale)
            with contextlib.nullcontext(config["scale"]) as scale:
                x = x * scale
            x = x + config["absent"]
        return x, config, log

    f = wrap(fn)
    return f(torch.ones(2), (2, 3)), f(torch.ones(2), ()), f(torch.zeros(2), (2, 3))


def case_match_sequences_mappings_and_literals(wrap):
    """match picks the first fitting pattern, and a str is not a sequence."""

    def fn(x, spec):
        match spec:
            case None | "id":
                return x + 0
            case ["add", *amounts] if amounts:
                return x + sum(amounts)
            case [_, _]:
                return x * 2
            case {"mul": k, **rest}:
                return x * k + len(rest)
            case _:
                return -x

    f = wrap(fn)
    specs = [None, "id", ("add", 1, 2), ["add"], [0, 0], "ab", {"mul": 3, "z": 0}, {"z": 0}]
    return [f(torch.ones(2), spec) for spec in specs]


def case_match_class_patterns(wrap):
    """Class patterns use __match_args__, keywords and the builtins' self-match."""

    @dataclasses.dataclass
    class Affine:
        scale: int
        shift: int

    def fn(x, op):
        match op:
            case Affine(0, shift):
                return torch.full_like(x, shift)
            case Affine(scale=a, shift=b):
                return x * a + b
            case bool(flag):
                return x * flag
            case int(k) | float(k):
                return x - k
            case torch.Tensor(ndim=1):
                return x * op

    f = wrap(fn)
    ops = [Affine(0, 4), Affine(2, 1), True, 1, 2.5, torch.arange(2.0), torch.tensor(1.0)]
    return [f(torch.ones(2), op) for op in ops]


def case_dataclass_defaults_post_init_and_replace(wrap):
    """default_factory is fresh per instance, and __post_init__ reruns on replace()."""

    @dataclasses.dataclass
    class Batch:
        data: torch.Tensor
        scale: int = 2
        tags: list = dataclasses.field(default_factory=list)
        scaled: torch.Tensor = dataclasses.field(init=False)

        def __post_init__(self):
            self.scaled = self.data * self.scale

    def fn(x):
        a, b = Batch(x), Batch(x + 1)
        a.tags.append("a")
        c = dataclasses.replace(a, scale=5)
        return a, b, c, c.tags is a.tags, [field.name for field in dataclasses.fields(c)]

    f = wrap(fn)
    return f(torch.ones(2)), f(torch.arange(2.0))


def case_enums_and_flags(wrap):
    """Enum lookup, identity, iteration, methods and Flag membership work."""

    class Reduce(enum.Enum):
        SUM = "sum"
        MEAN = "mean"

        def apply(self, x):
            return getattr(x, self.value)()

    class Step(enum.IntFlag):
        NEGATE = 1
        DOUBLE = 2

    def fn(x, name, steps):
        mode = Reduce(name)
        x = -x if Step.NEGATE in steps else x
        x = x * Step.DOUBLE if steps & Step.DOUBLE else x
        return mode.apply(x), mode, mode is Reduce["SUM"], [m.name for m in Reduce]

    f, x = wrap(fn), torch.arange(4.0)
    return f(x, "sum", Step.NEGATE), f(x, "mean", Step.NEGATE | Step.DOUBLE), f(x, "sum", Step(0))


def case_namedtuples(wrap):
    """Named tuples keep defaults, methods, _replace and _asdict; slices are plain tuples."""

    class Pair(typing.NamedTuple):
        value: torch.Tensor
        weight: int = 2

        def weighted(self):
            return self.value * self.weight

    def fn(x, given):
        made = Pair(x)._replace(weight=given.weight + 1)
        return made, made.weighted() + given.weighted(), made._asdict(), made[:1], Pair._make([x, 7])

    f, x = wrap(fn), torch.arange(2.0)
    return f(x, Pair(x + 1)), f(x + 1, Pair(x, 5))


def case_getattr_fallback(wrap):
    """__getattr__ runs for missing names and when a property raises AttributeError."""

    class Config:
        def __init__(self, **values):
            self.values = values

        @property
        def broken(self):
            raise AttributeError("broken")

        def __getattr__(self, name):
            if name in self.values:
                return self.values[name]
            raise AttributeError(name)

    def fn(x, config):
        return x * config.scale + config.broken, hasattr(config, "bias"), getattr(config, "bias", -1)

    f, x = wrap(fn), torch.ones(2)
    return f(x, Config(scale=2, broken=1)), f(x, Config(scale=2, broken=4, bias=0))


def case_metaclass_call_and_instancecheck(wrap):
    """A metaclass's __call__, __instancecheck__ and __getitem__ are honoured."""

    class Meta(type):
        def __call__(cls, value):
            return super().__call__(value * 2)

        def __instancecheck__(cls, obj):
            return hasattr(obj, "shape")

        def __getitem__(cls, key):
            return len(key)

    class Box(metaclass=Meta):
        def __init__(self, value):
            self.value = value

    f = wrap(lambda x, probe: (Box(x).value + Box["abc"], isinstance(probe, Box)))
    return f(torch.ones(2), torch.ones(1)), f(torch.arange(2.0), "text")


def case_class_defined_inside_the_function(wrap):
    """A class statement in the traced function closes over its locals."""

    def fn(x, k):
        class Scale:
            factor = k + 1

            def __call__(self, t):
                return t * self.factor + x

        return Scale()(x)

    f = wrap(fn)
    return f(torch.ones(2), 1), f(torch.arange(2.0), 4), f(torch.arange(2.0), 1)


def case_reflected_operators(wrap):
    """NotImplemented defers to the right operand, and an overriding subclass goes first."""

    class Num:
        def __add__(self, other):
            return "Num.add" if isinstance(other, Num) else NotImplemented

        def __radd__(self, other):
            return other * 3

        def __gt__(self, other):
            return "Num.gt"

    class Sub(Num):
        def __radd__(self, other):
            return "Sub.radd"

    def fn(x, right):
        return x + Num(), 2 + Num(), Num() + right, 1 < right

    f = wrap(fn)
    return f(torch.ones(2), Num()), f(torch.arange(2.0), Sub())


def case_augmented_assignment_mutates_or_rebinds(wrap):
    """`+=` mutates a list through its aliases but rebinds a tuple."""

    def fn(x, kind):
        items = alias = kind([x])
        items += (x * 2,)
        items *= 2
        return items, alias, items is alias

    f = wrap(fn)
    return f(torch.ones(2), list), f(torch.ones(2), tuple)


def case_partial_wraps_and_reduce(wrap):
    """partial's keywords can be overridden, wraps copies names, and reduce folds left."""

    def doubled(inner):
        @functools.wraps(inner)
        def wrapper(*args, **kwargs):
            return inner(*args, **kwargs) * 2

        return wrapper

    @doubled
    def affine(x, scale, shift=0):
        return x * scale + shift

    def fn(x, amounts):
        step = functools.partial(affine, scale=3, shift=1)
        folded = functools.reduce(operator.sub, amounts, step(x, shift=5))
        return folded, step.func.__name__, step.keywords, affine.__wrapped__(x, 2)

    f = wrap(fn)
    return f(torch.ones(2), [1, 2]), f(torch.arange(2.0), [])


def case_lru_cache_of_a_pure_function(wrap):
    """A recursive lru_cache helper over integers gives its usual answers."""

    @functools.lru_cache(maxsize=None)
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    f = wrap(lambda x: x * fibonacci(x.ndim + 5))
    return f(torch.ones(2)), f(torch.ones(2, 1)), f(torch.arange(2.0))


def case_cached_property_is_computed_once(wrap):
    """cached_property stores its value on the instance until it is deleted."""

    class Table:
        base = torch.arange(2.0)

        @functools.cached_property
        def doubled(self):
            return self.base * 2

    f, table = wrap(lambda x, table: x + table.doubled), Table()
    first = f(torch.ones(2), table)
    table.base = torch.full((2,), 9.0)
    second = f(torch.ones(2), table)
    del table.doubled
    return first, second, f(torch.ones(2), table)


def case_itertools(wrap):
    """The common itertools work lazily over tensors and constants."""

    def fn(x, sizes):
        sums = list(itertools.accumulate((x * n for n in sizes), initial=x))
        runs = [(k, len(list(g))) for k, g in itertools.groupby(sizes, key=lambda n: n % 2)]
        cycle = list(itertools.islice(itertools.cycle(sizes), 1, 6, 2))
        pairs = [b - a for a, b in itertools.pairwise(sums)]
        padded = list(itertools.zip_longest(sizes, "ab", fillvalue=0))
        chained = list(itertools.chain.from_iterable(itertools.product(sizes, repeat=2)))
        return sums, runs, cycle, pairs, padded, chained

    f = wrap(fn)
    return f(torch.ones(2), (1, 3, 2)), f(torch.arange(2.0), (4,))


def case_iterators_are_consumed_once(wrap):
    """map, zip and `in` advance a shared iterator, and any() stops early."""

    def fn(x, values):
        it = iter(values)
        found = any(v > 1 for v in it)
        scaled = map(lambda v: x * v, it)
        chunks = list(zip(scaled, scaled))
        again = iter(values)
        return found, chunks, list(scaled), 2 in again, list(again)

    f = wrap(fn)
    return f(torch.ones(2), (1, 2, 3, 4, 5)), f(torch.ones(2), (0, 1))


def case_dict_resized_while_iterated_raises(wrap):
    """Deleting a key during iteration raises RuntimeError."""

    def fn(x, drop):
        table = {"a": x, "b": x * 2, "c": x * 3}
        try:
            for key in table:
                if key == drop:
                    del table[key]
        except RuntimeError:
            return -x, list(table)
        return x + 1, list(table)

    f = wrap(fn)
    return f(torch.ones(2), "z"), f(torch.ones(2), "a")


def case_set_of_integers_iterates_in_hash_order(wrap):
    """A set of small integers iterates in CPython's order, not insertion order."""

    def fn(x, dims):
        for d in set(dims):
            x = x * 2 + d
        return x, list(set(dims) - {2})

    f = wrap(fn)
    return f(torch.ones(2), (3, 1, 2)), f(torch.ones(2), (5, 0))


def case_sorted_min_max_break_ties_stably(wrap):
    """Ties keep their order, even with reverse=True; min and max take the first."""

    def fn(tensors):
        size = lambda item: item[1].numel()
        items = list(tensors.items())
        ranked = [name for name, _ in sorted(items, key=size, reverse=True)]
        return ranked, max(items, key=size)[1] * 2, min(items, key=size)[0], max([], default=-1)

    f, a, b, c = wrap(fn), torch.ones(2), torch.ones(3), torch.zeros(3)
    return f({"a": a, "b": b, "c": c, "d": a + 1}), f({"c": c, "d": a + 1, "b": b, "a": a})


def case_copy_and_deepcopy(wrap):
    """copy shares children; deepcopy does not, but keeps sharing within the copy."""

    def fn(x, n):
        row = [n]
        source = {"a": row, "b": row}
        shallow, deep = copy.copy(source), copy.deepcopy(source)
        row.append(1)
        deep["a"].extend([2, 3])
        return x * len(deep["b"]) + len(shallow["b"]), shallow, deep

    f = wrap(fn)
    return f(torch.ones(2), 4), f(torch.arange(2.0), 5)


def case_inspect_signature_filters_keywords(wrap):
    """inspect.signature decides which keywords a callee is given."""

    def scaled(x, scale=1):
        return x * scale

    def shifted(x, *, shift=0, power=2):
        return (x + shift) ** power

    def fn(x, callee, **options):
        parameters = inspect.signature(callee).parameters
        accepted = {k: v for k, v in options.items() if k in parameters}
        return callee(x, **accepted), [(p.name, p.kind.name) for p in parameters.values()]

    f = wrap(fn)
    return [f(torch.ones(2), callee, scale=3, shift=4) for callee in (scaled, shifted, scaled)]


def case_import_inside_the_function(wrap):
    """Local imports work, and a missing module raises a catchable ImportError."""

    def fn(x):
        from math import sqrt

        import torch.nn.functional as F

        try:
            import an_optional_package_that_is_absent  # noqa: F401
        except ImportError:
            return F.relu(x) / sqrt(x.ndim + 3) * math.pi
        return x

    f = wrap(fn)
    return f(torch.tensor([-1.0, 2.0])), f(torch.ones(1, 2))


def case_text_is_repeated_more_often_than_an_index_can_say(wrap):
    """That is Python's OverflowError, and no limit of the tracer's."""

    def fn(x):
        try:
            return "a" * 2**100
        except OverflowError:
            return x + 1

    return wrap(fn)(torch.ones(2))
