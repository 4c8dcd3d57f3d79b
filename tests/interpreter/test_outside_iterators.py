"""Iterators and generators that enter or leave a call, against plain Python."""

import itertools

import oracle
import pytest
import torch
import treetrace


def doubled(first, *rest, log, scale=2, **named):
    scaled = lambda x: x * scale  # noqa: E731
    for x in first, *rest, *named.values():
        log.append("step")
        yield scaled(x)


def advanced(iterator):
    next(iterator)
    return iterator


def emptied(iterator):
    list(iterator)
    return iterator


MAKERS = {
    "generator": lambda xs, log: doubled(*xs, log=log, scale=3, other=xs[0]),
    "expression": lambda xs, log: (x + len(log) for x in xs),
    "list": lambda xs, log: advanced(iter(xs)),
    "reversed": lambda xs, log: advanced(reversed(xs)),
    "ended": lambda xs, log: emptied(iter(xs)),
    "values": lambda xs, log: advanced(iter(dict(zip("abc", xs)).values())),
    "items": lambda xs, log: advanced(iter(dict(zip("abc", xs)).items())),
    "enumerate": lambda xs, log: advanced(enumerate(xs, 5)),
    "zip": lambda xs, log: advanced(zip(xs, "abc", strict=True)),
    "map": lambda xs, log: advanced(map(lambda x, n: log.append(n) or x * n, xs, range(3))),
    "filter": lambda xs, log: filter(lambda x: x.dim() > 0, xs),
}
ONLY_LEAVING = {
    "chain": lambda xs, log: advanced(itertools.chain(xs, xs[:1])),
    "repeat": lambda xs, log: advanced(itertools.repeat(xs[0], 3)),
    "counted": lambda xs, log: zip(advanced(itertools.count(2, 3)), xs),
    "finished": lambda xs, log: emptied(doubled(*xs, log=log)),
}


@pytest.mark.parametrize("name", [*MAKERS, *ONLY_LEAVING])
def test_it_leaves_and_goes_on_lazily(name):
    def scenario(wrap):
        fn, seen = wrap(lambda x, log: (MAKERS | ONLY_LEAVING)[name]([x + 1, x * 2, x.sum()], log)), []
        for _ in range(3):
            iterator = fn(torch.randn(2), log := [])
            seen.append((type(iterator), list(log), log.append("later"), list(iterator), log))
        return seen

    oracle.check(scenario)


@pytest.mark.parametrize("name", MAKERS)
def test_it_enters_and_is_used_up(name):
    def scenario(wrap):
        fn, seen = wrap(lambda iterator: list(iterator)), []
        for _ in range(3):
            iterator = MAKERS[name]([torch.randn(2) for _ in range(3)], log := [])
            seen.append((fn(iterator), list(iterator), log))
        return seen

    oracle.check(scenario)


@pytest.mark.parametrize("name", MAKERS)
def test_it_enters_and_is_stepped_once(name):
    def scenario(wrap):
        fn, iterator = wrap(lambda it: next(it, None)), MAKERS[name](list(torch.randn(3, 2)), log := [])
        return fn(iterator), fn(iterator), list(iterator), log

    oracle.check(scenario, refusable=name in ("generator", "expression"))


def test_parameters_are_passed_as_a_generator():
    def scenario(wrap):
        model, fn = torch.nn.Linear(2, 2), wrap(lambda weights: sum(w.square().sum() for w in weights))
        return [fn(model.parameters()) for _ in range(3)]

    oracle.check(scenario)


def test_a_dict_that_changes_under_its_iterator():
    def scenario(wrap):
        def fn(mapping, values):
            mapping["b"] = 5
            return list(values)

        return wrap(fn)(mapping := {"a": 1, "b": 2}, iter(mapping.values()))

    oracle.check(scenario, refusable=True)


def guarded(x):
    try:
        yield from (x, x)
    finally:
        pass


def test_a_started_generator_cannot_leave():
    with pytest.raises(treetrace.Unsupported, match="once it has started"):
        treetrace.trace(lambda x: advanced(guarded(x)))(torch.ones(2))
    with pytest.raises(treetrace.Unsupported, match="once it has started"):
        treetrace.trace(lambda x: advanced(doubled(x, x, log=[])))(torch.ones(2))


def test_two_counters_of_one_iterator():
    def scenario(wrap):
        shared = iter([1, 2, 3])
        return wrap(lambda a, b: (next(a), next(b)))(enumerate(shared), enumerate(shared))

    oracle.check(scenario, refusable=True)


def test_two_counters_of_one_iterator_are_not_taken_for_two():
    def scenario(wrap):
        fn, items = wrap(lambda first, second: (next(first), next(second))), [1, 2, 3]
        shared = iter(items)
        return fn(enumerate(items), enumerate(items)), fn(enumerate(shared), enumerate(shared))

    oracle.check(scenario, refusable=True)


def test_what_a_counter_walks_is_not_seen_unmoved():
    def scenario(wrap):
        inner = iter([1, 2, 3])
        return wrap(lambda counter, inner: (next(counter), inner.__length_hint__()))(enumerate(inner), inner)

    oracle.check(scenario, refusable=True)
