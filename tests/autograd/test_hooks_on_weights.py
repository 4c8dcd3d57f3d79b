"""Hooks on the weights of compiled code, which plain autograd runs between the backward's operations."""

import gc
import time
import weakref

import pytest
import torch
import treetrace
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint


def on_its_node(weight, hook):
    node = get_gradient_edge(weight).node
    weight.node = node  # The weight itself holds it only weakly.
    return node.register_hook(hook)


SETTERS = [torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook, on_its_node]


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def compare(program, backend="aot_eager", kind=nn.Sequential, **options):
    def outcome(wrap):
        torch.manual_seed(0)
        layers = nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1)
        model, x = kind(*layers), torch.randn(3, 4, requires_grad=True)
        run = wrap(model)
        run(x).sum().backward()
        found = program(model, run, x)
        return (found, x.grad, [(weight.data, weight.grad) for weight in model.parameters()]), run

    want, _ = outcome(lambda model: model)
    got, run = outcome(lambda model: treetrace.compile(model, backend=backend, background=False, **options))
    torch.testing.assert_close(got, want, rtol=0.02, atol=0.02)
    assert "compiled" in {capture.tier for capture in run.captures}
    return run


def doubling(weight):
    def hook(*args):
        weight.data.mul_(2)

    return hook


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("set_hook", SETTERS)
def test_a_hook_writes_a_weight_that_the_pass_has_yet_to_read(set_hook, backend):
    def program(model, run, x):
        with set_hook(model[-1].bias, doubling(model[0].weight)):
            run(x).sum().backward()
        with set_hook(model[-1].bias, lambda *_: [model[0].weight.detach().mul_(2)] and None):
            loss = run(x).sum()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()

    compare(program, backend)


@pytest.mark.parametrize("set_hook", SETTERS)
def test_a_piece_is_eager_only_while_a_weight_has_a_hook(set_hook):
    run, x = compare(lambda model, run, x: None), torch.randn(3, 4, requires_grad=True)
    with set_hook(run[3].weight, lambda *_: None):
        assert run(x).grad_fn.name() == "AddmmBackward0"
        assert "a weight has a hook" in str(treetrace.status())
    assert run(x).grad_fn.name() == "CompiledFunctionBackward"


@pytest.mark.parametrize("is_cast", [False, True])
@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("set_hook", SETTERS)
def test_hooks_run_in_plain_order_and_may_step_the_weights_that_are_done(set_hook, is_late, is_cast):
    def program(model, run, x):
        run, order, weights = torch.autocast("cpu", enabled=is_cast)(run), [], list(model.parameters())

        def stepping(place):
            def hook(*args):
                order.append(place)
                for done in order:
                    weights[done].data.mul_(0.9)

            return hook

        loss = run(x).sum() if is_late else None
        for place, weight in enumerate(weights):
            set_hook(weight, stepping(place))
        (loss if is_late else run(x).sum()).backward()
        assert all(len(weight._backward_hooks or ()) <= 1 for weight in weights)
        return order

    compare(program)


@pytest.mark.parametrize("set_hook", SETTERS)
@pytest.mark.parametrize("target", ["0.weight", "3.weight"])
def test_a_hook_from_after_the_call_cannot_write_a_weight_unnoticed(set_hook, target):
    run, x = compare(lambda model, run, x: None), torch.randn(3, 4, requires_grad=True)
    run[0].weight.requires_grad_(False)
    loss = run(x).sum()
    with (
        set_hook(run[-1].bias, doubling(run.get_parameter(target))),
        set_hook(run[3].weight, lambda *_: None),
    ):
        with pytest.raises(RuntimeError, match="Set the hook before the compiled call"):
            loss.backward()
    run(x).sum().backward()
    assert run(x).grad_fn.name() == "CompiledFunctionBackward"


@pytest.mark.parametrize("place", ["inside", "outside", "reentrant"])
def test_hooks_come_and_go_between_a_checkpoint_and_its_pass(place):
    def loss(run, x):
        return (run(x) if place == "inside" else checkpoint(run, x, use_reentrant=place == "reentrant")).sum()

    def program(model, run, x):
        order = []
        for _ in range(2):
            first = loss(run, x)
            handles = [w.register_hook(lambda g: order.append(g.numel())) for w in model.parameters()]
            second = loss(run, x)
            first.backward()
            second.backward()
            third = loss(run, x)
            for handle in handles:
                handle.remove()
            third.backward()
        return order

    compare(program, kind=Checkpointed if place == "inside" else nn.Sequential)


def test_code_is_given_up_once_new_hooks_have_cost_more_than_it_gains():
    run, x = compare(lambda model, run, x: None, share_blocks=False), torch.randn(3, 4, requires_grad=True)
    (unit,) = run.captures[0]._tiers.schedule.calls_of
    unit.variants[0].seconds = 1e-4, 1e-4
    for _ in range(5000):
        loss = run(x).sum()
        with run[-1].bias.register_hook(lambda _: None):
            loss.backward()
        if not unit.is_compiled:
            break
    assert "the hooks that each step sets" in str(treetrace.status())
    torch.testing.assert_close(run(x), nn.Sequential(*run)(x))


def test_hooks_from_after_the_call_on_leaves_that_are_no_parameters():
    def fn(x, weight, bias):
        return ((x @ weight).tanh() + bias).sum()

    def order_under(run, hook=lambda weight: None):
        leaves, order = [torch.randn(size, 64, requires_grad=True) for size in (3, 64, 1)], []
        loss = run(*leaves)
        for place, leaf in enumerate(leaves):
            leaf.register_hook(lambda _, place=place: order.append(place))
        leaves[2].register_hook(lambda _: hook(leaves[1]))
        loss.backward()
        return order

    def flip_one_sign(weight):
        weight.data[1, 3].neg_()

    run = treetrace.compile(fn, backend="aot_eager")
    assert order_under(run) == order_under(fn)
    with pytest.raises(RuntimeError, match="a hook has written"):
        order_under(run, flip_one_sign)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_hook_from_after_the_call_may_write_what_the_pass_has_read(is_checkpointed):
    def fn(x, first, frozen, viewed):
        return (((x @ first).tanh() @ frozen).tanh() @ viewed).sum()

    def step(*inputs):
        return checkpoint(fn, *inputs, use_reentrant=False) if is_checkpointed else fn(*inputs)

    def scenario(run):
        torch.manual_seed(0)
        x, first, last = torch.randn(3, 4), *(nn.Parameter(torch.randn(4, 4)) for _ in range(2))
        inputs = x, first, nn.Parameter(torch.randn(4, 4), requires_grad=False), last.t()
        loss = run(*inputs)
        last.register_post_accumulate_grad_hook(doubling(last))
        for written in inputs[:3]:
            first.register_post_accumulate_grad_hook(doubling(written))
        loss.backward()
        return first.grad, last.grad, inputs

    torch.testing.assert_close(scenario(treetrace.compile(step, backend="aot_eager")), scenario(step))


def test_weights_in_one_buffer_are_stepped_by_hooks_from_after_the_call():
    def program(model, run, x):
        weights = list(model.parameters())
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights).detach(), weights)
        fresh = run if run is model else treetrace.compile(model, backend="aot_eager", share_blocks=False)
        loss = fresh(x).sum()
        for weight in weights:
            weight.register_post_accumulate_grad_hook(doubling(weight))
        loss.backward()

    compare(program)


def test_a_pass_that_fails_leaves_no_hook_behind():
    run, x = compare(lambda model, run, x: None), torch.randn(3, 4, requires_grad=True)
    loss, batch = run(x).sum(), weakref.ref(x)
    with run[-1].bias.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        loss.backward()
    del loss, x
    gc.collect()
    assert not any(weight._backward_hooks for weight in run.parameters())
    torch.ones((), requires_grad=True).sin().backward()  # The engine's queue holds nodes until the next pass.
    assert batch() is None


def test_a_checkpoint_runs_its_code_again_after_that_is_given_up():
    run = compare(lambda model, run, x: None, kind=Checkpointed, share_blocks=False)
    x, (unit,) = torch.randn(3, 4, requires_grad=True), run.captures[0]._tiers.schedule.calls_of
    loss = run(x).sum()
    unit.variants[0].seconds = 1e-4, 1e-4
    unit.charge(time.perf_counter() - 1)
    torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (loss, nn.Sequential(*run)(x).sum())))
    assert run(x).grad_fn.name() == "AddmmBackward0"


def test_hooks_from_after_the_call_on_weights_that_are_also_used_before_it():
    def program(model, run, x):
        order, start = [], nn.functional.layer_norm(torch.randn(3, 8), [8], model[0].bias, model[3].bias)
        loss = run(start[:, :4] * x).sum()
        for place, weight in enumerate(model.parameters()):
            weight.register_hook(lambda _, place=place: order.append(place))
        loss.backward()
        return order

    compare(program)


def test_a_write_is_noticed_when_the_pass_ends_at_an_input_with_history():
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    model[:2].requires_grad_(False)
    hidden, bias = torch.randn(3, 4, requires_grad=True) * 2, model[-1].bias
    loss = treetrace.compile(model, backend="aot_eager", share_blocks=False)(hidden).square().sum()
    with (
        bias.register_hook(doubling(model[1].weight)),
        pytest.raises(RuntimeError, match="a hook has written"),
    ):
        torch.autograd.grad(loss, [hidden, bias])


def test_a_partial_pass_may_write_what_only_the_rest_would_read():
    def program(model, run, x):
        loss, bias = run(x).sum(), model[-1].bias
        with bias.register_hook(doubling(model[0].weight)):
            return torch.autograd.grad(loss, [bias])

    compare(program)


def test_a_partial_pass_notices_a_write_to_a_weight_that_the_rest_would_read_too():
    def fn(x, tied, middle, bias):
        return (((x @ tied).tanh() @ middle).tanh() @ tied + bias).sum()

    x, tied, middle, bias = (nn.Parameter(torch.randn(4, 4)) for _ in range(4))
    loss = treetrace.compile(fn, backend="aot_eager", share_blocks=False)(x, tied, middle, bias)
    with bias.register_hook(doubling(tied)), pytest.raises(RuntimeError, match="a hook has written"):
        torch.autograd.grad(loss, [middle, bias])


def test_a_step_can_be_retried_while_the_error_of_a_write_is_held():
    run, x = compare(lambda model, run, x: None), torch.randn(3, 4, requires_grad=True)
    loss = run(x).sum()
    with run[-1].bias.register_hook(lambda _: [w.data.mul_(2) for w in run.parameters()] and None):
        with pytest.raises(RuntimeError) as held:
            loss.backward()
    assert not any(weight._backward_hooks for weight in run.parameters())
    run(x).sum().backward()
    assert held.match("a hook has written")
