"""What plain Python shows of keywords, lifetimes, failures and the stack stays so across breaks."""

import collections
import contextlib
import gc
import marshal
import random
import sys
import threading
import traceback
import warnings
import weakref

import oracle
import pytest
import torch
import treetrace
from torch import nn

X = torch.arange(3.0)


def native(value=0):
    """It is a break."""
    return marshal.loads(marshal.dumps(value))


def same_compiled(scenario):
    """Without the collector, so that nothing is dropped late by luck."""
    gc.disable()
    try:
        oracle.assert_same(oracle.seeded(scenario, lambda fn: fn), oracle.seeded(scenario, treetrace.compile))
    finally:
        gc.enable()


def keywords_from_a_call_that_breaks(wrap):
    def extras(x):
        return {"scale": native(3), "shift": x.sum()}

    def model(x, scale=1, shift=0, *rest, bias=0):
        return x * native(scale) + shift + bias + len(rest)

    fn = wrap(lambda x: (model(x, **extras(x)), model(*[x, native(2)], bias=5, **{"shift": native(1)})))
    return [fn(X) for _ in range(3)]


def displays_that_are_filled_across_breaks(wrap):
    fn = wrap(
        lambda x: ({"a": x + 1, **native({"b": 2}), **native({"c": 3})}, [x, *native([1]), *native([2])])
    )
    return [fn(X) for _ in range(3)]


def evaluating(model):
    model.eval()
    try:
        yield from range(5)
    finally:
        model.train()


def a_generator_that_is_left_by_break(wrap):
    model = nn.Dropout()

    def step(x, wrapper):
        for item in wrapper(evaluating(model)):
            x = model(x) + native(1)
            if item in (1, (1, 1)):
                break
        return model(x), model.training

    fn = wrap(step)
    return [fn(X, wrapper) for wrapper in (iter, iter, enumerate, enumerate)]


def generators_that_are_held_in_other_ways(wrap):
    model, holder = nn.Dropout(), collections.UserDict()

    def started():
        next(made := evaluating(model))
        return made

    def by_name(x):
        made = evaluating(model)
        return x + native(next(made))

    def by_a_local(x, make):
        made = make()
        x = x + native()
        made = None
        return x + 1, made, model.training

    def drop(x):
        holder.members.clear()
        holder.other = None
        return x + 1, model.training

    seen, by_name, by_a_local = [], wrap(by_name), wrap(by_a_local)
    seen += [(by_name(X), model.training) for _ in range(3)]
    seen += [by_a_local(X, make) for make in (int, started, int)]
    for place in "set", "module", "closure":
        holder.members, holder.other = {started()} if place == "set" else set(), nn.Identity()
        holder.other.held = started() if place == "module" else None
        if place == "closure":
            holder.other = (lambda held: lambda: held)(started())
        seen.append(wrap(drop)(X))
    return seen


def a_failure_after_a_draw_under_with_and_finally(wrap):
    log = []

    @contextlib.contextmanager
    def skipping():
        try:
            yield
        except IndexError:
            log.append(native("skipped"))

    def under_with(x, index):
        log.append("began")
        x = nn.functional.dropout(x)
        with torch.no_grad(), skipping():
            x = x[index]
        return x

    def under_finally(x, index):
        log.append("began")
        try:
            return nn.functional.dropout(x)[index]
        finally:
            log.append(native("ended"))

    for fn in map(wrap, (under_with, under_finally)):
        for index in 1, 7, 7:
            with contextlib.suppress(IndexError):
                log.append(fn(X, torch.tensor([index])))
    return log


def an_object_that_is_dropped_in_the_call(wrap):
    log, holder = [], collections.UserDict()

    class Noting:
        def __del__(self):
            log.append("dropped")

    def step(x):
        holder.noting = None
        log.append("after the attribute")
        noting = native() or Noting()
        native()
        del noting
        log.append("after the local")
        return x + 1

    fn = wrap(step)
    for _ in range(3):
        holder.noting = Noting()
        fn(X)
    return log


def a_tensor_after_a_caught_error(wrap):
    def step(x):
        big = x * 2
        seen.append(native() or weakref.ref(big))
        raise torch.OutOfMemoryError("out of memory")

    fn, seen, alive = wrap(step), [], []
    for _ in range(3):
        try:
            fn(X)
        except torch.OutOfMemoryError:
            pass
        alive.append(seen[-1]() is not None)
    return alive


def a_failure_after_a_write_that_is_caught_one_call_up(wrap):
    log, count = [], torch.zeros(())

    def inner(x, index):
        native()
        log.append("before")
        count.add_(1)
        return x[index]

    def outer(x, index):
        try:
            return inner(x, index)
        except IndexError:
            log.append("caught")
            return x

    fn = wrap(outer)
    return [fn(X, torch.tensor([index])) for index in (0, 1, 7, 7, 2)], log, count


def a_deque_that_is_written_while_it_is_walked(wrap):
    def step(queue, x):
        for place, item in enumerate(queue):
            queue[place] = native(item) + 1
        return x + sum(queue)

    fn, queue = wrap(step), collections.deque([1, 2, 3])
    return [fn(queue, X) for _ in range(3)], queue


def code_that_looks_up_the_stack(wrap):
    def look(depth):
        frame = sys._getframe(native(depth))
        return frame.f_code.co_name, frame.f_lineno, frame.f_locals.get("limit"), frame.f_globals["__name__"]

    def named(name):
        return sys._getframe(native(1)).f_locals[name]

    def inner(x):
        limit = 3
        warnings.warn("mind", stacklevel=native(2))
        unread = [1, 2]  # noqa: F841
        return x + limit, look(1), look(2), look(3)[:2], named("unread")

    def outer(x):
        return inner(x * 2)

    fn = wrap(outer)
    with warnings.catch_warnings(record=True) as record:
        warnings.simplefilter("always")
        results = [fn(X) for _ in range(2)]
    return results, [(found.filename, found.lineno) for found in record]


def the_end_of_a_traceback(wrap):
    def inner(x, index):
        native()
        return x[index] + native(1) // len(index[1:])

    fn, ends = wrap(lambda x, index: inner(x, index)), []
    for index in [0, 1], [0, 7], [0]:
        try:
            fn(X, torch.tensor(index))
        except (IndexError, ZeroDivisionError) as error:
            ends.append(tuple(traceback.extract_tb(error.__traceback__)[-1])[:3])
    return ends


@pytest.mark.parametrize(
    "scenario",
    [
        keywords_from_a_call_that_breaks,
        displays_that_are_filled_across_breaks,
        a_generator_that_is_left_by_break,
        generators_that_are_held_in_other_ways,
        a_failure_after_a_draw_under_with_and_finally,
        an_object_that_is_dropped_in_the_call,
        a_tensor_after_a_caught_error,
        a_failure_after_a_write_that_is_caught_one_call_up,
        a_deque_that_is_written_while_it_is_walked,
        code_that_looks_up_the_stack,
        the_end_of_a_traceback,
    ],
)
def test_compiled_is_as_plain(scenario):
    same_compiled(scenario)


def test_a_mode_of_torchs_around_a_draw_and_an_index_is_no_break():
    def step(x, index):
        with torch.no_grad(), contextlib.nullcontext(), torch.autocast("cpu"):
            return nn.functional.dropout(x)[index]

    fn = treetrace.compile(step)
    fn(X, torch.tensor([1]))
    assert len(fn.captures) == 1


def test_a_file_is_flushed_when_its_last_name_goes(tmp_path):
    def step(x):
        file = open(tmp_path / "log", "w")  # noqa: SIM115
        file.write("written")
        file = x + 1
        return file, (tmp_path / "log").read_text()

    fn = treetrace.compile(step)
    assert [fn(X)[1] for _ in range(3)] == ["written"] * 3


def test_a_capture_makes_no_other_thread_draw_twice():
    draws, stop = [], threading.Event()

    def draw():
        while not stop.wait(0.0005):
            draws.append(torch.rand((), dtype=torch.float64).item())

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        for width in 8, 16, 24:
            layer = nn.TransformerEncoderLayer(width, 2, 8)
            treetrace.compile(layer, backend="aot_eager")(torch.ones(2, 3, width))
    finally:
        stop.set()
        thread.join()
    assert len(set(draws)) == len(draws)


def sorting_random_pairs(x):
    return x + sorted((random.random(), random.random()) for _ in range(1000))[0][1]


def test_sorting_by_cases_stops_at_the_limit():
    with pytest.raises(treetrace.Unsupported):
        treetrace.trace(sorting_random_pairs)(X)
    same_compiled(lambda wrap: wrap(sorting_random_pairs)(X))


def test_a_very_long_list_is_refused_unread():
    numbers = list(range(6_000_000))
    with pytest.raises(treetrace.LimitExceeded):
        treetrace.trace(lambda x: x + sum(numbers))(X)
    same_compiled(lambda wrap: wrap(lambda x: x + sum(numbers))(X))
