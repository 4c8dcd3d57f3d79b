"""Threads, recursion, interruptions, memory, limits and torch's extension points."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch
import treetrace
from treetrace import plugin_api, trace


def test_eight_threads_share_a_function():
    model, start = torch.nn.Linear(3, 2), threading.Barrier(8)
    traced = trace(model)

    def work(index):
        start.wait()
        with torch.set_grad_enabled(index % 2 == 0):
            inputs = [torch.full((index + extra, 3), 1.0 * index) for extra in range(10)]
            return [oracle.difference(model(x), traced(x)) for x in inputs]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[None] * 10] * 8


def test_traced_functions_call_each_other_and_themselves():
    inner = trace(lambda x: x + 1)

    @trace
    def outer(x, n):
        return outer(inner(x), n - 1) if n else x

    assert outer(torch.zeros(()), 5).item() == 5


def test_deep_recursion():
    down = lambda x, n: down(x, n - 1) if n else x + 1
    limit = sys.getrecursionlimit()
    assert trace(down)(torch.zeros(()), 700).item() == 1
    assert sys.getrecursionlimit() == limit


def spin(x):
    while True:
        pass


def grow(x):
    while True:
        x = x + 1


def descend(x):
    return descend(x)


@pytest.mark.parametrize(
    "name, value, fn",
    [
        ("instructions", 5000, spin),
        ("nodes", 50, grow),
        ("depth", 50, descend),
        ("items", 50, lambda x: [x] * 99),
    ],
)
def test_limits(monkeypatch, name, value, fn):
    monkeypatch.setattr(treetrace.limits, name, value)
    with pytest.raises(treetrace.LimitExceeded, match="limits"):
        trace(fn)(torch.ones(1))


@pytest.mark.parametrize("kind", [KeyboardInterrupt, treetrace.Unsupported, ValueError])
def test_a_broken_off_capture_changes_nothing(kind):
    table, pending = plugin_api.ModelTable(), [kind("stop")]

    def checkpoint():
        pass

    @table.model(checkpoint)
    def model(t):
        if pending:
            raise pending.pop()

    def fn(x, log):
        log.append(x.add_(torch.rand(2)))
        with torch.no_grad(), torch.autocast("cpu"):
            try:
                checkpoint()
            except BaseException:
                log.append("caught")

    traced, x, log = trace(fn, plugins=[table]), torch.zeros(2), []
    state = lambda: (torch.get_rng_state().tolist(), sys.getrecursionlimit(), gc.isenabled())
    before = state()
    with pytest.raises(treetrace.PluginError if kind is ValueError else kind):
        traced(x, log)
    assert (log, x.tolist(), state()) == ([], [0, 0], before)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    traced(x, log)
    assert len(log) == 1 and log[0] is x


@pytest.mark.parametrize("dynamic", [None, True])
def test_no_argument_is_kept_alive(dynamic):
    traced, references = trace(lambda model, batch: model(batch["x"]), dynamic=dynamic), []
    for size in 2, 2, 3:
        model, x = torch.nn.Linear(2, 2), torch.ones(size, 2)
        references += map(weakref.ref, (model, model.weight, x, traced(model, {"x": x})))
    del model, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 12


def growth(action, count):
    totals = []
    for _ in range(2):
        for _ in range(count):
            action()
        gc.collect()
        totals.append(sys.getallocatedblocks())
    return totals[1] - totals[0]


def test_memory_is_flat_over_cached_calls():
    traced, x = trace(lambda x: {"y": [x + 1]}), torch.ones(2)
    assert growth(lambda: traced(x), 5000) < 500


def test_memory_is_flat_over_trace_and_drop():
    assert growth(lambda: trace(torch.nn.Linear(2, 2))(torch.ones(2)), 150) < 450


def test_torch_function_mode():
    class Swap(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.mul if func is torch.add else func)(*args, **(kwargs or {}))

    def fn(x):
        with Swap():
            y = torch.add(x, 3)
        return torch.add(y, 1)

    def around(wrap):
        f, x = wrap(lambda x: torch.add(x, 3)), torch.ones(2)
        before = f(x)
        with Swap():
            during = f(x)
        return before, during, f(x)

    oracle.check(lambda wrap: wrap(fn)(torch.ones(2)))
    oracle.check(around, refusable=True)


class Bare(torch.Tensor):
    pass


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(torch.neg if func is torch.sin else func, types, args, kwargs)


@pytest.mark.parametrize("cls", [Bare, Negating])
def test_a_subclass_is_captured_or_refused(cls):
    def scenario(wrap):
        f = wrap(lambda x: (torch.sin(x), type(x + 1)))
        return f(torch.ones(2)), f(torch.ones(2).as_subclass(cls))

    oracle.check(scenario, refusable=True)


def test_vmap():
    oracle.check(lambda wrap: wrap(lambda x: torch.vmap(torch.dot)(x, x))(torch.rand(3, 2)))


def doubling_text(x):
    text = "ab"
    while True:
        text += text


def squaring(x):
    number = 3
    while True:
        number *= number


def growing_shapes(x):
    while True:
        x = x.new_zeros(len(x) + 1)


@pytest.mark.parametrize("fn", [doubling_text, squaring, growing_shapes])
def test_endless_growth_is_refused(fn, monkeypatch):
    monkeypatch.setattr(treetrace.limits, "items", 10_000)
    monkeypatch.setattr(treetrace.limits, "distinct_operations", 50)
    with pytest.raises(treetrace.LimitExceeded, match="limits.(items|distinct_operations)"):
        treetrace.trace(fn)(torch.ones(1))


def test_a_replaced_submodule_is_let_go():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    traced = treetrace.trace(model)
    for _ in range(3):
        traced(torch.ones(2))
    old = weakref.ref(model[0].weight)
    model[0] = torch.nn.Linear(2, 3)
    traced(torch.ones(2))
    gc.collect()
    assert old() is None
