"""Captures generalise early, and what does not pay is left to CPython."""

import collections
import contextlib
import sys
import time
import warnings
import weakref

import pytest
import torch
import treetrace
from torch import nn
from torch.testing import assert_close
from treetrace.core import costs


def eagerly(fn, **options):
    return treetrace.compile(fn, backend="eager", **options)


def outcome(fn, *args):
    try:
        return fn(*args)
    except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError) as error:
        return type(error).__name__


# `x` is [n, 4] and `y` is [m, 4].
ON_THIN_SIZES = """
x[1:]; x[2:]; x[:-1]; x[:-2]; x[-2:]; x[::2]; x[1:3]; x[:1]; x[0]; x[-1]; x.narrow(0, 0, 1); x[None, :, None]
x + y; x[:, None] * y; x.expand(3, 4); x.expand_as(y); x @ y.T; torch.cat([x, y]); torch.stack([x, y])
torch.cat([x[:, 0], y]); torch.cat([x[:, 0].double(), y[:, 0]]); torch.where(x > 0.5, y, 0)
x.clone().copy_(y); x.squeeze(); x.squeeze(0); x.flatten(); x.view(-1, 2); x.reshape(2, -1); x.T.reshape(-1)
x.view(len(x), -1); x.T.contiguous(); x.T; x.T.clone(); x.unbind(); x.split(2); x.chunk(2); x.tensor_split(2)
list(x); x.repeat(2, 1); x.sum(0); x.mean(); x.max(0).values; x.argmax(); x.softmax(0); x.cumsum(0)
x.topk(1, 0).values; x.sort(0).values; x.diagonal(); x.triu(); x.roll(1, 0); x.flip(0); x.diff(dim=0)
x.unfold(0, 1, 1); x.unfold(0, 2, 1); x[:, 0].diag(); F.pad(x, (0, 0, 1, -1)); F.layer_norm(x, [4])
F.avg_pool1d(x.T, 1); F.max_pool1d(x.T, 2, ceil_mode=True); F.conv1d(x.T, torch.ones(2, 4, 2))
F.interpolate(x.T[None], scale_factor=2.0); F.mse_loss(x, x * 2)
F.scaled_dot_product_attention(x[None, None], y[None, None], y[None, None])
F.batch_norm(x, None, None, training=True); torch.einsum("ij,kj->ik", x, y); torch.broadcast_tensors(x, y)
torch.arange(len(x) - 1); torch.eye(len(x), len(y)); x / len(x); x * (1 / len(x)); x * x.numel()
x + (1 if len(x) else 2); x + (x.shape == y.shape); x + bool(x[:, 0] > 2); x + x.T.is_contiguous()
x + x.T.contiguous().stride(0); x + (x.T.contiguous()._base is None); x[:, 0].repeat_interleave(2)
(x.T.contiguous().add_(1), x); (x.T.reshape(-1).mul_(2), x); x.T.contiguous().sin() + 1; x[x[:, 0] > 0.5]
x + x[:, :1].expand(-1, 4).is_contiguous(); x + x[:, 0].is_contiguous(); (x[:, 0].contiguous().zero_(), x)
"""


@pytest.mark.parametrize("backend", ["eager", pytest.param("aot_eager", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "text", [text.strip() for text in ON_THIN_SIZES.strip().replace("\n", ";").split(";")]
)
@pytest.mark.filterwarnings("error:treetrace")
def test_one_capture_may_cover_sizes_of_zero_and_one(text, backend):
    def fn(x, y):
        result = function(x, y)
        parts = result if isinstance(result, tuple | list) else [result]
        return result, [torch.tensor(part.shape) for part in parts]

    function = eval(f"lambda x, y: {text}", {"torch": torch, "F": nn.functional})
    for order in (3, 5, 1, 4, 1, 2, 0, 3, 1, 0, 2), (0, 1, 3, 0, 1, 2, 4):
        compiled = treetrace.compile(fn, backend=backend)
        for n, m in [*zip(order, order), *zip(order, order[1:])]:
            x, y = torch.rand(n, 4), torch.rand(m, 4)
            want = outcome(fn, x.clone(), y)
            got = outcome(compiled, x, y)
            if isinstance(want, str):
                assert got == want, (n, m)
            else:
                assert_close(got, want, equal_nan=True, msg=lambda said: f"{n}, {m}: {said}")  # noqa: B023


def test_a_trace_at_size_one_knows_the_layouts_of_larger_sizes():
    def fn(x):
        return x.T.contiguous().add_(1), nn.functional.dropout(x.T.contiguous().T * 2).sin()

    compiled = treetrace.trace(fn, backend="aot_eager", dynamic_shapes=({0: treetrace.Dim.AUTO},))
    for rows in 1, 3:
        results = [(torch.manual_seed(0) and f(x := torch.ones(rows, 4)), x) for f in (compiled, fn)]
        assert_close(*results)


def test_lists_of_no_one_or_many_boxes_end_in_one_capture():
    compiled = eagerly(lambda boxes: sum((found - 1).abs().sum() for found in boxes))
    counts = torch.randint(5, (30, 4), generator=torch.Generator().manual_seed(0)).tolist()
    assert [compiled([torch.zeros(n, 4) for n in row]) for row in counts] == [4 * sum(row) for row in counts]
    assert len(compiled.captures) <= 2 and not compiled.breaks


def test_sizes_that_have_always_been_equal_share_a_symbol_until_they_differ():
    compiled = eagerly(lambda a, b: (a.new_ones(len(a)), b.new_ones(len(b))))
    for n, m in (2, 2), (3, 3), (4, 4):
        compiled(torch.ones(n), torch.ones(m))
    assert "b.size(0) == a.size(0)" in map(str, compiled.captures[0].guards)
    assert list(map(len, compiled(torch.ones(4), torch.ones(6)))) == [4, 6]
    assert len(compiled.captures) == 1


def test_each_rank_has_its_own_history():
    compiled = eagerly(nn.Linear(3, 4))
    for length in range(2, 8):
        compiled(torch.ones(length, 3)), compiled(torch.ones(2, length, 3))
    assert len(compiled.captures) == 2


def test_a_capture_is_kept_if_a_later_one_takes_another_path():
    compiled = eagerly(lambda x, flag: x + 1 if len(x) > 4 or flag else x - 1)
    for size, flag in (2, False), (2, True), (6, True):
        compiled(torch.ones(size), flag)
    assert compiled.captures[0].check(torch.ones(2), False) and compiled.captures[1].check(
        torch.ones(2), True
    )


def test_a_hook_that_is_set_again_needs_no_further_capture():
    model, seen = nn.Linear(2, 2), []
    compiled = eagerly(model)
    for step in range(8):
        takes_keywords = step == 7
        with model.register_forward_hook(lambda *given: seen.append(len(given)), with_kwargs=takes_keywords):
            compiled(torch.ones(2))
        assert len(compiled.captures) == 1 + takes_keywords
    assert seen == [3] * 7 + [4]


def test_a_recapture_is_explained_against_the_nearest_capture():
    compiled = eagerly(lambda x, past: x.sin() if past is None else x + past)
    for size, past in (5, None), (1, torch.ones(1)), (6, None):
        compiled(torch.ones(size), past)
    assert "from float32[5]" in str(compiled.captures[-1].recapture)


def test_a_value_from_before_a_break_is_named_by_its_source():
    sizes = iter([2, 3])

    @torch.compiler.disable
    def load():
        return torch.ones(next(sizes))

    compiled = eagerly(lambda: load().sin() * 2)
    compiled(), compiled()
    assert compiled.captures[-1].recapture.guard.subject == "load()"


def test_captures_that_do_not_pay_are_not_made_until_others_have_paid_for_them():
    compiled = eagerly(lambda x: x.sin() + 1, dynamic=False)
    for size in range(2, 40):
        assert_close(compiled(torch.zeros(size)), torch.ones(size))
    count = len(compiled.captures)
    assert count < 16 and "faster than they pay" in compiled.breaks[0].reason

    compiled = eagerly(lambda x: x.sin() + 1, dynamic=False)
    for size in range(2, 20):
        for _ in range(50):
            compiled(torch.zeros(size * 10_000))
    assert len(compiled.captures) >= 18


def test_python_without_tensors_is_not_traced_for_each_input():
    def total(numbers):
        return sum(min(a, b) for a in numbers for b in numbers)

    def fn(x):
        numbers = torch.compiler.disable(torch.Tensor.tolist)(x + 1)
        return total(numbers)

    class Counting:
        count = 0

        @treetrace.hookimpl
        def treetrace_captured(self, capture):
            self.count += 1

    compiled = eagerly(fn, plugins=[counting := Counting()])
    for start in range(30):
        assert compiled(x := torch.arange(start, start + 15)) == fn(x)
    assert counting.count < 12


def is_native():
    return sys._getframe(1).f_lasti > 40  # The stand-in for a frame with breaks has only a few instructions.


class Noted:
    pass


def with_loops(x, log, scale=2, *rest, fails_at=None, **more):
    total, dying = 0, Noted()
    weakref.finalize(dying, log.append, "gone")
    x = x.sin()

    def bump():
        nonlocal total
        total += scale

    try:
        with contextlib.suppress(KeyError):
            for outer in "ab":
                for i in range(300):
                    if i % 100 == 0:
                        time.time()
                        log.append((outer, i, rest, more))
                    bump()
                    if (outer, i) == ("b", 5):
                        del dying
                        log.append(is_native())
                    if (outer, i) == fails_at:
                        raise (KeyError if scale == 2 else ValueError)(i)
    finally:
        log.append(total)
    return x * total


@pytest.mark.parametrize("scale, fails_at", [(2, None), (2, ("b", 7)), (3, ("b", 7))])
def test_cpython_finishes_a_call_whose_breaks_do_not_pay(scale, fails_at, monkeypatch):
    monkeypatch.setattr(costs, "STEP", 1000)
    compiled, results = eagerly(with_loops), []
    for fn in with_loops, compiled, compiled:
        log = []
        result = outcome(lambda: fn(torch.ones(2), log, scale, 1, fails_at=fails_at, z=1))  # noqa: B023
        results.append((str(result), log))
    assert results[0] == results[1] == results[2] and True in results[1][1]
    assert any("cost more than its graphs gain" in found.reason for found in compiled.breaks)


def test_a_long_loop_in_python_is_not_unrolled():
    def count(n):
        total = 0
        while n:
            total, n = total + n % 7, n - 1
        return total

    compiled = eagerly(lambda x: x.sin() * count(300_000))
    assert_close(compiled(torch.ones(2)), torch.ones(2).sin() * count(300_000))
    assert "computes no tensor" in compiled.breaks[0].reason and compiled.captures


def test_a_second_derivative_inside_the_call_is_one_graph():
    net, x = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)), torch.rand(6, 1, requires_grad=True)

    def residual(x):
        u = net(x)
        (slope,) = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
        (bend,) = torch.autograd.grad(slope, x, torch.ones_like(u), create_graph=True)
        return (bend + u).square().mean()

    compiled = treetrace.compile(residual, backend="aot_eager", fullgraph=True)
    assert_close(*[torch.autograd.grad(fn(x), list(net.parameters())) for fn in (compiled, residual)])


def returns_an_iterator():
    try:
        return iter([1, 2])
    finally:
        for _ in range(200):
            time.time()


def in_a_comprehension():
    return "".join([str(time.time() > 0)[0] for _ in range(200)])


def in_a_generator():
    def counting():
        for i in range(200):
            time.time()
            if (yield i):
                return

    return [*counting(), *(time.time() > 0 for _ in range(200))]


def looks_at_its_caller():
    for _ in range(200):
        time.time()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        warnings.warn("here", stacklevel=2)
    return [said[0].filename, said[0].lineno]


@pytest.mark.parametrize("fn", [returns_an_iterator, in_a_comprehension, in_a_generator, looks_at_its_caller])
def test_a_loop_is_left_to_cpython_wherever_it_stands(fn, monkeypatch):
    def outer():
        return list(fn())

    monkeypatch.setattr(costs, "STEP", 10_000)
    assert eagerly(outer)() == outer()


def test_squeezing_in_place_takes_sizes_that_change():
    compiled = eagerly(lambda x: x.squeeze_(0))
    assert [compiled(torch.ones(n, 4)).dim() for n in (3, 5, 1, 0)] == [2, 2, 1, 2]


def test_an_ordered_dict_has_another_order_as_a_plain_dict():
    ordered = collections.OrderedDict({1: 2, 3: 4})
    ordered.move_to_end(1)
    assert eagerly(lambda: ([*dict.items(ordered)], [*ordered.items()]))() == (
        [(1, 2), (3, 4)],
        [(3, 4), (1, 2)],
    )


def test_repeated_arithmetic_on_scalars_shares_nothing_that_shows():
    def fn(steps, x):
        kept = [1 - 0.9**step for step in steps]
        written = [(1 - 0.9**step).mul_(2) for step in steps]
        viewed = [(1 - 0.9**step)[None] for step in steps]
        for holder, step in zip(holders := [torch.zeros(()) for _ in steps], steps):
            holder.data = step * 2
        return kept + holders, viewed, [x / (1 / -step) + scale for step, scale in zip(steps, written)]

    compiled = eagerly(fn)
    for values in [1, 1, 1, 2], [1, 1, 1, 2], [0.0, -0.0, 1, 1], [3, 3, 3, 3]:
        steps = [torch.tensor(float(value)) for value in values]
        kept, viewed, _ = got = compiled(steps, torch.ones(2))
        assert_close(got, fn(steps, torch.ones(2)), rtol=0, atol=0)
        assert len({part.data_ptr() for part in kept + viewed}) == 12
        torch._foreach_zero_(kept + viewed)
