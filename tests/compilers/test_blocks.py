"""Alike blocks are compiled once, and unlike ones are never confused."""

import copy

import oracle
import pytest
import torch
import treetrace
from torch import nn


class Block(nn.Module):
    def __init__(self, scale=1.0, act=torch.tanh):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.scale, self.act = scale, act

    def forward(self, x):
        return x + self.second(self.act(self.norm(self.first(x)))) * self.scale


class Recording(list):
    __hash__ = object.__hash__

    def __call__(self, module, inputs):
        self.append(module)
        return module.forward


def trained(model, fn, rows=(3, 3)):
    torch.manual_seed(0)
    results = [fn(torch.randn(count, 4)) for count in rows]
    sum(result.square().sum() for result in results).backward()
    return results, [parameter.grad for parameter in model.parameters()], model


def check(model, rows=(3, 3), **options):
    model.zero_grad()
    twin = copy.deepcopy(model)
    compiled = treetrace.compile(twin, **{"share_blocks": True} | options)
    oracle.assert_same(trained(model, model, rows), trained(twin, compiled, rows))
    return compiled


@pytest.mark.parametrize("rows", [(3, 3), (3, 5, 7)])
def test_alike_blocks_are_compiled_once(rows):
    model, seen = nn.Sequential(*[Block() for _ in range(8)]), Recording()
    check(model, rows, backend=seen)
    assert len(seen) == 2 * len(set(rows[:2]))  # The first block's input does not require grad.
    assert max(len(module.graph.nodes) for module in seen) < 25
    check(model, rows, backend="aot_eager")


@pytest.mark.parametrize(
    "odd", [Block(2.0), Block(1), Block(act=torch.sin), Block().eval(), Block().requires_grad_(False)]
)
def test_a_block_that_differs_is_compiled_by_itself(odd):
    blocks, seen = [Block() for _ in range(10)], Recording()
    check(nn.Sequential(*blocks[:5], odd, *blocks[5:]), backend=seen)
    assert len(seen) == 3


def test_blocks_wrapped_one_by_one_share_their_pieces():
    seen, x = Recording(), torch.randn(3, 4)
    wrapped = [treetrace.compile(Block(), backend=seen, share_blocks=True) for _ in range(3)]
    for block in wrapped:
        torch.testing.assert_close(block(x), block._orig_mod(x))
    assert len(seen) == 1


def test_a_graph_stays_whole_if_asked_or_if_cutting_does_not_pay():
    model, seen = nn.Sequential(*[Block() for _ in range(8)]), Recording()
    check(model, backend=seen, share_blocks=False)
    treetrace.trace(model, backend=seen)(torch.ones(3, 4))
    check(nn.Sequential(*[nn.Linear(4, 4) for _ in range(30)]), backend=seen)
    assert len(seen) == 3


def test_a_backend_that_folds_weights_is_given_each_layers_own():
    def folding(module, inputs):
        folded = {place: x.detach().clone() for place, x in enumerate(inputs) if isinstance(x, nn.Parameter)}
        return lambda *args: module(*[folded.get(place, x) for place, x in enumerate(args)])

    model, x = nn.Sequential(*[Block() for _ in range(8)]).eval(), torch.randn(3, 4)
    with torch.no_grad():
        torch.testing.assert_close(treetrace.compile(model, backend=folding)(x), model(x))
        for block in model:
            torch.testing.assert_close(treetrace.compile(block, backend=folding)(x), block(x))


def test_blocks_under_a_region_keep_its_mode():
    model = nn.Sequential(*[Block() for _ in range(8)]).eval()

    def fn(x):
        with torch.no_grad(), torch.autocast("cpu"):
            y = model(x)
        return model(y)

    x = torch.randn(3, 4)
    oracle.assert_same(fn(x), treetrace.trace(fn, backend="aot_eager")(x))


def test_an_operation_between_blocks_is_compiled_though_its_result_is_viewed():
    blocks, seen = [Block() for _ in range(8)], Recording()
    check(nn.Sequential(*blocks, nn.Linear(4, 6), nn.Unflatten(1, (2, 3))), backend=seen)
    assert len(seen) == 3


def mixing(x, weight):
    return ((x @ weight).tanh() * 0.5 + x).sin().cos() + 1


def test_the_blocks_behind_an_unused_result_get_no_gradient():
    def scenario(wrap):
        weights = [torch.randn(4, 4, requires_grad=True) for _ in range(10)]

        def block(y, weight):
            return (mixing(y, weight) * 0).sqrt()

        def fn(x):
            y = x
            for weight in weights:
                y = block(y, weight)
            return (x * 2).sum(), y.sum()

        wrap(fn)(x := torch.randn(3, 4, requires_grad=True))[0].backward()
        return x.grad, [weight.grad for weight in weights]

    oracle.check(scenario, backend="aot_eager")


@pytest.mark.parametrize("share_blocks", [True, False])
def test_a_gradient_uses_the_data_from_before_a_write(share_blocks):
    def scenario(wrap):
        weights, queue = [torch.randn(4, 4, requires_grad=True) for _ in range(10)], torch.ones(2, 4)

        def block(x, weight):
            return mixing(x, weight) * queue[0].clone() * (queue.chunk(2)[1] + 1)

        def fn(x):
            for weight in weights:
                x = block(x, weight)
            queue.mul_(0.5)
            return x

        traced = wrap(fn)
        return [torch.autograd.grad(traced(torch.randn(3, 4)).sum(), weights) for _ in range(2)], queue

    oracle.check(scenario, backend="aot_eager", share_blocks=share_blocks)


def test_one_backward_does_not_keep_another_from_being_repeated():
    def scenario(wrap):
        models = [nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4), nn.GELU()) for _ in range(2)]
        first, second = map(wrap, models)
        first(torch.ones(2, 4)).sum().backward()
        second(torch.ones(2, 4)).sum().backward(retain_graph=True)
        return models[1][0].weight.grad

    oracle.check(scenario, backend="aot_eager")


def test_a_small_block_does_not_shred_the_layers_that_are_left():
    def small(x):
        return x.sin().cos().tanh().exp().neg().abs()

    def fn(x):
        for scale in range(6):
            x = mixing(small(x) * scale, x.t() @ x)
        return x

    treetrace.trace(fn, backend=(pieces := Recording()), share_blocks=True)(torch.randn(3, 4))
    assert len(pieces) == 1


def test_none_passes_through_plain_code_into_an_earlier_graph():
    def scenario(wrap):
        x, weight = torch.randn(3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
        hidden = wrap(mixing)(torch.ones(3, 4), weight) * 2
        wrap(lambda x, hidden: (x.sum(), hidden.sum()))(x, hidden)[0].backward()
        return x.grad, weight.grad

    oracle.check(scenario, backend="aot_eager")


def test_a_view_that_is_made_without_grad_gets_no_history_between_pieces():
    class Stack(nn.ModuleList):
        def forward(self, x):
            with torch.no_grad():
                row = self.table[0]
            for block in self:
                x = block(x) + row
            return x

    model = Stack([Block() for _ in range(8)])
    model.table = nn.Parameter(torch.ones(2, 4))
    check(model, backend="aot_eager")
