"""Backward passes and transforms inside a trace, against plain Python."""

import functools
import os
import subprocess
import sys

import oracle
import pytest
import torch
import torch.nn.functional as F
import treetrace
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


def step(model, x):
    loss = model(x).square().mean()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
    model.zero_grad()
    return loss, norm


def accumulating(model, x):
    model[0](x).sum().backward()
    model[0](x * 2).backward(torch.ones(5, 4))
    return [None if parameter.grad is None else parameter.grad * 1 for parameter in model.parameters()]


def retained(model, x):
    y = model(x)
    y.sum().backward(retain_graph=True)
    y.square().sum().backward(inputs=[model[2].bias])
    return y.detach()


def penalty(model, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.square().sum().backward()
    return x.grad


def unused(model, x):
    hidden = model[0](x)
    return torch.autograd.grad(hidden.sin().sum(), [hidden, model[2].weight], allow_unused=True)


def through_a_view(model, x):
    y = torch.zeros(5, 4)
    y[0] += model[0].bias
    (y.type_as(model[2].bias) * x).sum().backward()


def partly_connected(model, x):
    torch.meshgrid(model[0].bias, model[2].bias, indexing="ij")[1].sum().backward()


def fails(model, x):
    try:
        torch.autograd.grad(model[0](x).sum(), model[2].weight)
    except RuntimeError as error:
        return str(error)


def per_sample(model, x):
    def loss(weights, row):
        return torch.func.functional_call(model, weights, (row,)).square().sum()

    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)


def forward_mode(model, x):
    value, slope = torch.func.jvp(model, (x,), (torch.ones_like(x),))
    (value * slope).sum().backward()


POLICY = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


def selective(model, x):
    F.mse_loss(checkpoint(model, x, use_reentrant=False, context_fn=POLICY), x[:, :3]).backward()


def scenario_of(fn):
    def scenario(wrap):
        model, wrapped = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)), wrap(fn)
        results = [wrapped(model, torch.randn(5, 4)) for _ in range(3)]
        return results, model, [parameter.grad for parameter in model.parameters()]

    return scenario


PROGRAMS = (
    step,
    accumulating,
    retained,
    penalty,
    unused,
    through_a_view,
    partly_connected,
    fails,
    per_sample,
    forward_mode,
    selective,
)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("fn", PROGRAMS)
def test_a_backward_pass_is_captured(fn, backend):
    oracle.check(scenario_of(fn), backend=backend)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.save_for_backward(x)
        return x.sin() + bias

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] / 2, None


def through_a_function(model, x):
    Halved.apply(model[0](x)[:, :3], model[2].bias).sum().backward()


def through_a_branch(model, x):
    y = model(x)
    loss = y.square().sum() if x.sum() > 0 else y.abs().sum()
    loss.backward()


def through_a_loop(model, x):
    y = model[0](x)
    while y.abs().sum() < 100:
        y = y * 2
    y.sum().backward()


def with_a_hook(model, x):
    hidden, limit = model[0](x), x.abs().mean()
    hidden.register_hook(lambda gradient: gradient.clamp(max=limit))
    hidden.register_hook(lambda gradient: gradient * 2)
    model[2](hidden).sum().backward()


def with_onlookers(model, x):
    seen, hidden = [], model[0](x)
    y = model[2](hidden)
    hidden.register_hook(lambda gradient: seen.append(("hidden", gradient)))
    y.register_hook(lambda gradient: seen.append(("y", gradient.norm())))
    y.square().sum().backward()
    return seen


def with_onlookers_on_parts(model, x):
    seen, hidden = [], model[0](x)
    parts = [*hidden.chunk(2, 1), hidden.float()]
    for place, part in enumerate(parts):
        part.register_hook(lambda gradient, place=place: seen.append(place))
    (parts[0] * parts[1]).sum().backward()
    return seen


def with_a_retained_gradient(model, x):
    hidden = model[0](x)
    hidden.retain_grad()
    loss = model[2](hidden).sum()
    loss.backward(retain_graph=True)
    first = hidden.grad
    loss.backward()
    return first, hidden.grad


def with_a_frozen_layer(model, x):
    model[2].requires_grad_(False)
    model(x).sum().backward()
    model[2].requires_grad_(True)


def with_generators(model, x):
    generator = torch.Generator().manual_seed(3)
    first = torch.rand(2)
    torch.manual_seed(5)
    return first, torch.rand(2), x + torch.rand(4, generator=generator), torch.rand(4, generator=generator)


@pytest.mark.parametrize(
    "fn",
    [
        through_a_function,
        through_a_branch,
        through_a_loop,
        with_a_hook,
        with_onlookers,
        with_onlookers_on_parts,
        with_a_retained_gradient,
        with_a_frozen_layer,
        with_generators,
    ],
)
@pytest.mark.slow
def test_the_eager_backend_captures_more_and_a_compiler_breaks(fn):
    oracle.check(scenario_of(fn))
    compiled = functools.partial(treetrace.compile, backend="aot_eager")
    oracle.assert_same(*[oracle.seeded(scenario_of(fn), wrap) for wrap in (lambda fn: fn, compiled)])


def layer_on_one_path(model, x):
    y = model[0](x)
    (model[2](y) if x.sum() > 0 else y).sum().backward()


def hook_reads_a_gradient(model, x):
    hidden = model[0](x)
    hidden.register_hook(lambda gradient: gradient * (model[2].bias.grad is None))
    model[2](hidden).sum().backward()


def hook_changes_and_counts(model, x):
    hidden, calls = model[0](x), []
    hidden.register_hook(lambda gradient: calls.append(1) or gradient * 2)
    hidden.sum().backward()


def hook_on_an_unused_part(model, x):
    used, unused = model[0](x).chunk(2, 1)
    unused.register_hook(print)
    used.sum().backward()


def hook_writes_a_saved_tensor(model, x):
    hidden = model[0](x)
    hidden.register_hook(lambda gradient: print(len(x.mul_(2))))
    hidden.sum().backward()


def hook_reads_a_sum_of_gradients(model, x):
    model[0](x).sum().backward()
    hidden, so_far, seen = model[0](x), model[0].bias.grad, []
    hidden.register_hook(lambda gradient: seen.append(so_far.clone()))
    hidden.sum().backward()


def partly_connected_after_a_branch(model, x):
    y = model[0].bias * 2 if x.sum() > 0 else model[0].bias * 3
    torch.vmap(lambda a, b: (a * 2, b * 2))(y[:3], model[2].bias)[0].sum().backward()


@pytest.mark.parametrize(
    "fn",
    [
        layer_on_one_path,
        hook_reads_a_gradient,
        hook_changes_and_counts,
        hook_on_an_unused_part,
        hook_writes_a_saved_tensor,
        hook_reads_a_sum_of_gradients,
        partly_connected_after_a_branch,
    ],
)
def test_a_pass_that_cannot_be_followed_is_refused(fn):
    with pytest.raises(treetrace.Unsupported) as caught:
        scenario_of(fn)(treetrace.trace)
    assert oracle.is_refusal(caught.value) and not isinstance(caught.value, treetrace.GraphFailed)


def test_a_hook_on_a_tensor_runs_in_the_backward():
    def fn(x):
        hidden = x * 2
        hidden.register_hook(lambda gradient: gradient * 10)
        return hidden.sin()

    for wrapped in treetrace.trace(fn), treetrace.compile(fn, backend="aot_eager"):
        x = torch.ones(2, requires_grad=True)
        torch.testing.assert_close(*[torch.autograd.grad(f(x).sum(), x) for f in (fn, wrapped)])


def earlier_history(wrap):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def update(hidden):
        slope = torch.autograd.grad(hidden.sum(), model[0].bias, retain_graph=True)
        model[2](hidden).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return slope

    wrapped = wrap(update)
    return [wrapped(model[:2](torch.randn(5, 4))) for _ in range(4)], model


@pytest.mark.slow
def test_a_pass_goes_on_into_an_earlier_history():
    """In a process of its own, since any hook that another test has left alive makes it a refusal."""
    script = f"import oracle, {__name__} as tests; oracle.check(tests.earlier_history)"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True
    )


def test_a_quiet_hook_from_before_the_call_is_captured():
    def scenario(wrap):
        w = torch.ones(2, requires_grad=True)
        w.register_hook(lambda gradient: gradient.clamp(max=2))
        wrapped = wrap(lambda x: (x * w).sum().backward())
        return [wrapped(torch.tensor([1.0, 5.0])) for _ in range(3)], w.grad

    oracle.check(scenario)


def hooked_history(w, log):
    inner = w * 2
    inner.register_hook(log.append)
    return inner.sin()


def hooked_leaf(w, log):
    w.register_hook(log.append)
    return w


def hooked_accumulator(w, log):
    w.node = torch.autograd.graph.get_gradient_edge(w).node
    w.node.register_hook(lambda *args: log.append(1))
    return w


@pytest.mark.parametrize(
    "earlier",
    [
        hooked_history,
        hooked_leaf,
        hooked_accumulator,
        lambda w, log: Halved.apply(w, w),
        lambda w, log: checkpoint(lambda w: log.append(1) or w.sin(), w, use_reentrant=False),
    ],
)
def test_a_pass_that_would_run_earlier_python_is_a_break(earlier):
    def outcome(wrap):
        w, log = torch.ones(2, requires_grad=True), []
        return wrap(lambda x: (x * 3).sum().backward() or len(log))(earlier(w, log)), w.grad, log

    with pytest.raises(treetrace.Unsupported, match="hook"):
        outcome(treetrace.trace)
    oracle.assert_same(outcome(lambda fn: fn), outcome(treetrace.compile(backend="aot_eager")))


def test_hooks_on_modules_and_nodes_fire_in_a_later_pass():
    def scenario(wrap):
        model, log = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)), []
        model[1].register_full_backward_hook(lambda module, given, taken: (given[0] * 2,))
        model[2].register_full_backward_pre_hook(lambda module, taken: log.append(taken))

        def fn(x):
            y = model(x).sin()
            y.grad_fn.register_hook(lambda given, taken: (given[0] + 1,))
            y.grad_fn.register_prehook(lambda taken: log.append(len(taken)))
            y.register_hook(lambda gradient: gradient * 0).remove()
            return y

        wrapped = wrap(fn)
        for _ in range(3):
            wrapped(torch.randn(5, 4)).sum().backward()
        with torch.no_grad():
            return wrap(model)(torch.ones(4)), log, [parameter.grad for parameter in model.parameters()]

    oracle.check(scenario)
    compiled = functools.partial(treetrace.compile, backend="aot_eager")
    oracle.assert_same(*[oracle.seeded(scenario, wrap) for wrap in (lambda fn: fn, compiled)])


def test_a_traced_block_under_selective_checkpointing():
    from torch.utils import checkpoint

    def scenario(wrap):
        block, seen = torch.nn.Sequential(torch.nn.Linear(3, 3, bias=False), torch.nn.SiLU()), []

        def policy(context, op, *args, **kwargs):
            seen.append(str(op))
            return op is torch.ops.aten.mm.default

        traced = wrap(lambda x: (y := block(x), seen.append(len(x)), y @ y.t())[-1])
        for rows in 2, 2, 3:
            checkpoint.checkpoint(
                traced,
                torch.randn(rows, 3),
                use_reentrant=False,
                context_fn=lambda: checkpoint.create_selective_checkpoint_contexts(policy),
            ).sum().backward()
        return block[0].weight.grad, sorted(map(str, seen))

    oracle.check(scenario)


def test_a_changed_gradient_adds_to_an_earlier_one():
    def fn(p):
        with p.register_hook(lambda gradient: gradient * 2):
            (p * 3).sum().backward()

    def scenario(wrap):
        step, p = wrap(fn), torch.ones(2, requires_grad=True)
        return [(step(p), p.grad.clone()) for _ in range(3)]

    oracle.check(scenario)


def test_a_new_hook_behind_an_earlier_history():
    def fn(p, earlier):
        p.register_hook(lambda gradient: gradient * 3)
        earlier.sum().backward()

    def scenario(wrap):
        wrap(fn)(p := torch.ones(2, requires_grad=True), p * 2)
        return p.grad

    oracle.check(scenario, refusable=True)


class Shifted(torch.Generator):
    def manual_seed(self, seed):
        return super().manual_seed(seed + 1)


def test_seeding_under_a_function_mode():
    def fn():
        with torch.device("cpu"):
            torch.manual_seed(0)
            return torch.randn(2)

    oracle.check(lambda wrap: wrap(fn)())


def test_seeding_through_an_override():
    def scenario(wrap):
        generator = Shifted()
        wrap(lambda x: (generator.manual_seed(3), x + 1)[1])(torch.ones(1))
        return generator.initial_seed()

    oracle.check(scenario, refusable=True)


def names_its_nodes(x):
    node = (x * 2).grad_fn
    return type(node).__name__, f"{node.name()} {x.sum().grad_fn.__class__.__name__}", x.grad_fn


def asks_after_a_branch(x):
    y = x * 2
    if x.sum() < 0:
        y.detach_()
    return y.requires_grad, y.is_leaf, y.grad_fn is None, y + 1 if y.requires_grad else y - 1


def asks_of_a_view(x):
    base = x.detach().clone()
    head = base[:1]
    base.requires_grad_()
    return head.requires_grad, head.is_leaf


def asks_under_transforms(x):
    def flagged(row):
        return row * (2 + row.requires_grad)

    return torch.vmap(flagged)(x), torch.func.grad(lambda x: flagged(x).sum())(x.detach())


@pytest.mark.parametrize("fn", [names_its_nodes, asks_after_a_branch, asks_of_a_view, asks_under_transforms])
def test_the_graph_answers_what_only_its_run_knows_of_autograd(fn):
    def scenario(wrap):
        wrapped = wrap(fn)
        return [wrapped(torch.full((2,), value, requires_grad=True)) for value in (1.0, -1.0, 1.0)]

    oracle.check(scenario)
    if fn is not names_its_nodes:  # A compiled graph is one node.
        wraps = (lambda fn: fn), (lambda fn: treetrace.compile(fn, backend="aot_eager"))
        oracle.assert_same(*[oracle.seeded(scenario, wrap) for wrap in wraps])


def names_an_old_node(x):
    y = x * 2
    node = y.grad_fn
    y.add_(1)
    return node.name()


@pytest.mark.parametrize(
    "fn",
    [
        names_an_old_node,
        lambda x: isinstance((x * 2).grad_fn, torch.autograd.graph.Node),
        lambda x: isinstance((x * 2).grad_fn, torch._C._functions.MulBackward0),
        lambda x: type((x * 2).grad_fn) is type((x * 3).grad_fn),
        lambda x: type((x * 2).grad_fn) in {int},
        lambda x: issubclass(type((x * 2).grad_fn), object),
        lambda x: type((x * 2).grad_fn),
        lambda x: type((x * 2).grad_fn) is torch._C._functions.MulBackward0,
        lambda x: issubclass(type((x * 2).grad_fn), torch.autograd.graph.Node),
        lambda x: isinstance((x * 2).register_hook(print), torch.utils.hooks.RemovableHandle),
    ],
)
def test_no_more_of_a_node_is_guessed(fn):
    oracle.check(lambda wrap: wrap(fn)(torch.ones(2, requires_grad=True)), refusable=True)
