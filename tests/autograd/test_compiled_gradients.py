"""Gradients through a compiled graph that writes its inputs, or of which only some results are used."""

import oracle
import pytest
import torch
import torch.nn.functional as F
import treetrace
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def check(scenario):
    oracle.check(scenario, backend="aot_eager")


def learning():
    return torch.ones(2, requires_grad=True)


@pytest.mark.parametrize("dropout", [F.dropout, F.dropout1d, F.alpha_dropout])
def test_a_write_after_an_inactive_dropout(dropout):
    def fn(x):
        result = dropout(x, 0.5, False) + 1
        x.mul_(2)
        return result

    check(lambda wrap: (wrap(fn)(x := torch.ones(1, 2)), x))


def test_a_view_that_a_checkpoint_gives_sees_a_later_write():
    def fn(x, weight):
        view = checkpoint(lambda x: x[:1], x, use_reentrant=False)
        x.mul_(2)
        return view * weight

    check(lambda wrap: wrap(fn)(torch.ones(2), learning()))


def test_a_read_is_followed_by_a_write_through_another_input():
    def fn(x, tail, weight):
        result = (x + 1) * weight
        tail.mul_(3)
        return result

    def scenario(wrap):
        x, weight = torch.ones(2), learning()
        wrap(fn)(x, x[1:], weight).sum().backward()
        return weight.grad

    check(scenario)


def test_a_strided_copy_is_followed_by_a_write():
    def fn(x, weight):
        result = torch.as_strided_copy(x[::2], (2,), (1,)) * weight
        x.add_(1)
        return result

    oracle.check(lambda wrap: wrap(fn)(torch.arange(4.0), learning()), backend="aot_eager", refusable=True)


def squared(x):
    x **= 2


@pytest.mark.parametrize("update", [lambda x: x.sin_() * 2, lambda x: torch.sin_(input=x), squared])
def test_an_update_whose_backward_needs_the_old_data(update):
    def scenario(wrap):
        weight = learning()
        wrap(update)(hidden := weight * 2)
        hidden.sum().backward()
        return weight.grad, hidden.detach()

    check(scenario)


def test_a_step_that_gives_a_loss_with_history():
    def step(weight):
        (weight * weight).sum().backward()
        with torch.no_grad():
            weight.sub_(weight.grad * 0.1)
        return (weight * weight).sum()

    check(lambda wrap: wrap(step)(learning()))


def both_sums(first, second):
    return first.sum(), second.sum()


def test_a_function_behind_an_unused_result_does_not_run():
    def scenario(wrap):
        used, unused, inner = learning(), learning(), learning()
        hidden = checkpoint(lambda x: (x * inner * 0).sqrt(), unused, use_reentrant=True)
        wrap(both_sums)(used, hidden)[0].backward()
        return used.grad, unused.grad, inner.grad

    check(scenario)


@pytest.mark.parametrize("is_used_elsewhere", [False, True])
def test_the_hooks_of_a_leaf_behind_an_unused_result(is_used_elsewhere):
    def scenario(wrap):
        used, unused, log = learning(), learning(), []
        unused.register_hook(lambda gradient: gradient * 2)
        unused.register_post_accumulate_grad_hook(lambda leaf: log.append(leaf.grad.clone()))
        loss = wrap(both_sums)(used, unused)[0]
        (loss + unused.sum() if is_used_elsewhere else loss).backward()
        unused.sum().backward()
        return log, len(unused._backward_hooks)

    check(scenario)


def test_a_hook_on_several_gradients_does_not_wait_for_an_unused_one():
    def scenario(wrap):
        used, unused, log = learning(), learning(), []
        torch.autograd.graph.register_multi_grad_hook([used, unused], lambda both: log.append(list(both)))
        wrap(both_sums)(used, unused)[0].backward()
        return log

    check(scenario)


def test_one_capture_serves_each_way_of_sharing_memory():
    def scenario(wrap):
        fn, whole = wrap(lambda x, y: x.add_(1) * y), torch.arange(4.0)
        pairs = (torch.ones(2), torch.ones(2)), (whole[:2], whole[2:]), (whole[:2], whole[1:3])
        return [fn(*pair) for pair in pairs], whole

    oracle.check(scenario, backend="aot_eager", max_captures=1)


class Stops(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: None)


class AddsOne(Stops):
    backward = staticmethod(lambda ctx, gradient: gradient + 1)


def test_none_for_the_used_result_does_not_run_a_function_behind_another():
    used, unused = learning(), learning()
    results = treetrace.trace(both_sums, backend="aot_eager")(used, AddsOne.apply(unused))
    Stops.apply(results[0]).backward()
    assert unused.grad is None


def test_a_function_behind_two_graphs_and_an_unused_result():
    def scenario(wrap):
        used, unused, hidden = learning(), learning(), learning()
        inner = wrap(both_sums)(unused, AddsOne.apply(hidden))
        wrap(both_sums)(used, inner[0])[0].backward()
        return used.grad, unused.grad, hidden.grad

    check(scenario)


@pytest.mark.compiles
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("kind", ["function", "ctc"])
def test_a_pass_for_one_branch_runs_no_eager_backward_of_another(kind, backend):
    def scenario(wrap):
        log, target = [], torch.tensor([1, 2])
        first, second = (torch.linspace(0, end, 12).view(4, 3).requires_grad_() for end in (1, 2))

        class Logs(Stops):
            backward = staticmethod(lambda ctx, gradient: log.append(1) or gradient)

        def fn(first, second):
            one, other = first.tanh().sum(), second.sin().log_softmax(-1)
            if kind == "ctc":
                return one + F.ctc_loss(other, target, [4], [2])
            return one + Logs.apply(other).cos().sum()

        loss = wrap(fn)(first, second)
        return [(torch.autograd.grad(loss, leaf), len(log)) for leaf in (first, second)]

    assert_close(
        scenario(lambda fn: treetrace.compile(fn, backend=backend, background=False)), scenario(lambda fn: fn)
    )


FIRST_OF_TWO = {
    "foreach by keyword": lambda a, b: torch._foreach_mul([a, a], other=[a, b])[1],
    "foreach of a number": lambda a, b: torch._foreach_pow(2.0, [a, b])[0],
    "foreach on self": lambda a, b: torch._foreach_add(self=[a, a], other=[a, b])[0],
    "meshgrid": lambda a, b: torch.meshgrid(b, a, indexing="ij")[1] * 1,
    "vmap": lambda a, b: torch.vmap(lambda a, b: (a * 2, b * 2))(a, b)[0],
    "grad": lambda a, b: torch.func.grad(lambda a: (a * a + b).sum())(a),
    "grad that does depend": lambda a, b: torch.func.grad(lambda a: (a * a * b).sum())(a),
    "jvp": lambda a, b: torch.func.jvp(lambda x: x * x, (a,), (b,))[0],
    "a pass": lambda a, b: torch.autograd.grad((a * a + b).sum(), a, create_graph=True)[0],
}


@pytest.mark.parametrize("is_leaf", [True, False])
@pytest.mark.parametrize("name", FIRST_OF_TWO)
def test_a_result_gives_gradients_only_to_what_it_depends_on(name, is_leaf):
    def scenario(wrap):
        a, b = (torch.rand(3, requires_grad=True) for _ in range(2))
        wrapped = wrap(lambda a, b: (FIRST_OF_TWO[name](a, b), a * b))
        wrapped(a, b if is_leaf else b * 2)[0].sum().backward()
        return a.grad, b.grad

    oracle.check(scenario, backend="aot_eager", refusable=name == "a pass" and not is_leaf)


def test_a_transform_in_a_branch_gives_no_zeros_for_none():
    def fn(a, b):
        return a * b if a.sum() < 0 else torch.vmap(lambda a, b: (a * 2, b * 2))(a, b)[0]

    def scenario(wrap):
        a, b = (torch.rand(3, requires_grad=True) for _ in range(2))
        wrap(fn)(a, b).sum().backward()
        return a.grad, b.grad

    oracle.check(scenario, backend="aot_eager", refusable=True)


def detached_afterwards(a, b):
    product = torch.vmap(torch.mul)(a, b)
    result = product + 1
    torch.detach_(product)
    return result


def tangent_of_a_map(a, b):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.vmap(torch.sin)(torch.autograd.forward_ad.make_dual(a, b))
        return torch.autograd.forward_ad.unpack_dual(dual).tangent


@pytest.mark.parametrize("fn", [detached_afterwards, tangent_of_a_map])
def test_no_gradient_is_lost_behind_a_transform(fn):
    def scenario(wrap):
        a, b = (torch.rand(3, requires_grad=True) for _ in range(2))
        wrap(lambda a, b: (fn(a, b), a * b))(a, b)[0].sum().backward()
        return a.grad, b.grad

    oracle.check(scenario, backend="aot_eager", refusable=True)


def counts_then_reads(self, x):
    self.total.add_(1)
    return (x + self.total) * self.scale


def hands_on_a_count(self, x):
    self.total.mul_(2)
    self.spare.copy_(self.total + 1)
    return (x * self.total).sin() * self.scale + self.spare * self.scale


@pytest.mark.parametrize("forward", [counts_then_reads, hands_on_a_count])
def test_a_backward_does_not_repeat_a_write_to_a_buffer(forward):
    def scenario(wrap):
        model = type("Counts", (torch.nn.Module,), {"forward": forward})()
        model.total, model.spare = (torch.nn.Buffer(torch.ones(3)) for _ in "ab")
        model.scale = torch.nn.Parameter(torch.ones(3))
        wrap(model)(torch.ones(2, 3)).sum().backward()
        return model.scale.grad, model.total

    check(scenario)


def overwrites_an_operand(w, x):
    y = w * x
    x.data.add_(1)
    return y


def overwrites_a_result(w, x):
    y = (w + x).exp()
    y.data[0].zero_()
    return y


def overwrites_before_its_own_pass(w, x):
    overwrites_an_operand(w, x).sum().backward()
    return w * 2


def overwrites_on_one_side(w, x):
    y = w * x
    if x.sum() > 0:
        x.data.add_(1)
    return y


def overwrites_what_a_view_has_saved(w, x):
    y = w * 1
    y[:1] *= x[:1]
    x.data.mul_(2)
    return y


def reads_through_data(w, x):
    y = x.data * w
    x.mul_(2)
    return y


class KeepsAnAttribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w, x, keeps):
        ctx.x = x if keeps else x.clone()
        return w * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.x, None, None


def overwrites_an_attribute(w, x):
    y = KeepsAnAttribute.apply(w, x, True)
    x.mul_(2)
    return y


def overwrites_what_a_function_has_copied(w, x):
    y = KeepsAnAttribute.apply(w, x, False)
    x.data.mul_(2)
    return y


def normalises_slices_twice(w, x):
    for _ in range(2):
        w = F.batch_norm(torch.stack([w, w * w]), x[:2], x[:2].clone(), training=True).sum(0) + w
    return w


def rounds_straight_through(w, x):
    y = w * x
    y.data.round_()
    return y * w


def clamps_first(w, x):
    for _ in range(2):
        x = x + w
        w.data.clamp_(-1, 1)
    return x * w


def descends_by_hand(w, x):
    loss = (w * w * x).sum()
    loss.backward()
    w.data.sub_(w.grad)
    return loss.detach() * w


def steps_a_norm_by_hand(w, x):
    F.batch_norm(torch.stack([w, w * w]), x, x.clone(), w, training=True).sin().sum().backward()
    w.data.mul_(0.5)
    w.data.add_(w.grad, alpha=-0.1)
    return w


def gradients_of(fn):
    def scenario(wrap):
        w, x = torch.tensor([0.5, 1.5], requires_grad=True), torch.tensor([2.5, 0.25])
        wrap(fn)(w, x).sum().backward()
        return w, w.grad, x

    return scenario


def test_a_write_through_data_is_found_in_a_branch():
    oracle.check(gradients_of(overwrites_on_one_side), backend="aot_eager")


@pytest.mark.parametrize("fn", [overwrites_an_operand, overwrites_a_result, overwrites_before_its_own_pass])
def test_a_backward_sees_a_write_through_data(fn):
    scenario = gradients_of(fn)
    oracle.check(scenario, backend="aot_eager", refusable=True)
    compiled = scenario(lambda fn: treetrace.compile(fn, backend="aot_eager"))
    oracle.assert_same(scenario(lambda fn: fn), compiled)


@pytest.mark.parametrize(
    "fn", [overwrites_what_a_view_has_saved, reads_through_data, overwrites_an_attribute]
)
def test_other_unnoticed_writes_are_seen_or_refused(fn):
    oracle.check(gradients_of(fn), backend="aot_eager", refusable=True)


@pytest.mark.parametrize("read, written", [(1, 2), (2, 1), (1, 1)])
def test_an_unnoticed_write_counts_for_every_input_and_history(read, written):
    def fn(*args):
        args[3].add_(args[0] * args[read])
        args[written].data.mul_(2)

    def scenario(wrap):
        w, x, total = torch.ones(2, requires_grad=True), torch.ones(2), torch.zeros(2)
        wrap(fn)(w, x, x.view(2), total)
        total.sum().backward()
        return w.grad

    oracle.check(scenario, backend="aot_eager", refusable=True)


HARMLESS = [rounds_straight_through, clamps_first, descends_by_hand, normalises_slices_twice]


@pytest.mark.parametrize("fn", [*HARMLESS, steps_a_norm_by_hand, overwrites_what_a_function_has_copied])
def test_a_write_through_data_is_compiled_if_nothing_has_saved_it(fn):
    check(gradients_of(fn))


@pytest.mark.parametrize("first_learns", [False, True])
def test_a_backward_sees_statistics_that_were_updated_later(first_learns):
    def twice(norm, x):
        first = F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, training=first_learns)
        return first.sin() + norm(x * 2).cos()

    def scenario(wrap):
        norm = torch.nn.BatchNorm1d(2)
        wrap(twice)(norm, torch.rand(4, 2)).sum().backward()
        return norm.weight.grad, norm.running_mean

    oracle.check(scenario, backend="aot_eager", refusable=not first_learns)
