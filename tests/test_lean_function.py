"""After its first call, a compiled graph skips most of AOTAutograd's wrappers. Nothing else may change."""

import copy

import oracle
import pytest
import torch
import treetrace
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(4, 8), nn.Linear(8, 4), nn.LayerNorm(4)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu()).tanh()


def twice(run, x):
    out = run(x)
    out.backward(torch.ones_like(out), retain_graph=True)
    out.backward(torch.ones_like(out))


def other_strides(run, x):
    run(x).t().contiguous().cumsum(0).sum().backward()


def recomputed(run, x):
    checkpoint(run, x, use_reentrant=False).square().sum().backward()


def under_torch_compile(run, x):
    torch.compile(lambda loss: loss.backward(), backend=refuse_to_compile)(run(x).square().sum())


def refuse_to_compile(module, inputs):
    raise AssertionError("Dynamo has traced a compiled graph.")


def with_a_graph(run, x):
    x.grad = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)[0].detach()


def lazy_zeros(run, x):
    run(x).sgn().sum().backward()


def lazy_sign(run, x):
    run(x).backward(torch.ones(3, 4)._neg_view())


def weight_written(run, x):
    loss = run(x).square().sum()
    with torch.no_grad():
        next(part for name, part in run.named_parameters() if name.endswith("5.up.weight")).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    run.zero_grad()


def usual(run, x):
    run(x).square().sum().backward()


@pytest.mark.parametrize(
    "unusual",
    [
        twice,
        other_strides,
        recomputed,
        under_torch_compile,
        with_a_graph,
        lazy_zeros,
        lazy_sign,
        weight_written,
    ],
)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.compiles)])
def test_an_unusual_pass_between_usual_ones(unusual, backend):
    model, seen = nn.Sequential(*[Block() for _ in range(6)]), []
    for run in copy.deepcopy(model), treetrace.trace(model, backend=backend):
        xs = [torch.linspace(0, place, 12).view(3, 4).clone().requires_grad_() for place in range(1, 6)]
        for x, step in zip(xs, [usual, usual, unusual, unusual, usual]):
            step(run, x)
        seen.append(([x.grad for x in xs], [part.grad for part in run.parameters()]))
    torch.testing.assert_close(*seen, rtol=1e-3, atol=1e-3)
    assert run(xs[0]).grad_fn._forward_cls.__base__ is not torch.autograd.Function


def test_the_callers_autocast_reaches_neither_the_kernels_nor_the_backward():
    def fn(x, weight):
        with torch.autocast("cpu", enabled=False):
            return (x @ weight).sin()

    def scenario(wrap):
        run, weight = wrap(fn), torch.eye(3).div(3).requires_grad_()
        for _ in range(3):
            with torch.autocast("cpu"):
                out = run(torch.ones(2, 3) / 7, weight)
            out.square().sum().backward()
        return out, weight.grad

    oracle.assert_same(scenario(lambda fn: fn), scenario(lambda fn: treetrace.trace(fn, backend="aot_eager")))


def test_an_input_that_is_a_view_made_without_grad():
    def scenario(wrap):
        run, weight = wrap(lambda x, weight: (x * weight).sum()), torch.ones(2, requires_grad=True)
        with torch.no_grad():
            view = torch.ones(3, requires_grad=True)[:2]
        for _ in range(3):
            run(view, weight).backward()
        return weight.grad

    oracle.check(scenario, backend="aot_eager")


def test_results_that_take_no_gradient():
    def fn(mask, x):
        return mask.to("cpu"), x.argmax(0), (x * mask).sin(), mask * 2, x.cos().view(-1)

    def scenario(wrap):
        run, seen = wrap(fn), []
        for call in range(4):
            mask, x = torch.full((3,), call + 1.0), torch.randn(2, 3, requires_grad=True)
            results = run(mask, x)
            (results[2].square().sum() + (results[4].square().sum() if call < 3 else 0)).backward()
            seen.append((results, [part.requires_grad for part in results], results[0] is mask, x.grad))
        return seen

    oracle.check(scenario, backend="aot_eager")
