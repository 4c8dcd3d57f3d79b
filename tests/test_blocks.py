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
    compiled = treetrace.compile(twin, **options)
    oracle.assert_same(trained(model, model, rows), trained(twin, compiled, rows))
    return compiled


@pytest.mark.parametrize("rows", [(3, 3), (3, 5, 7)])
def test_alike_blocks_are_compiled_once(rows):
    model, seen = nn.Sequential(*[Block() for _ in range(8)]), Recording()
    compiled = check(model, rows, backend=seen)
    assert len(seen) == 2 * len(compiled.captures)  # The first block's input does not require grad.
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
    wrapped = [treetrace.compile(Block(), backend=seen) for _ in range(3)]
    for block in wrapped:
        torch.testing.assert_close(block(x), block._orig_mod(x))
    assert len(seen) == 1


def test_a_graph_stays_whole_if_asked_or_if_cutting_does_not_pay():
    model, seen = nn.Sequential(*[Block() for _ in range(8)]), Recording()
    check(model, backend=seen, share_blocks=False)
    treetrace.trace(model, backend=seen)(torch.ones(3, 4))
    check(nn.Sequential(*[nn.Linear(4, 4) for _ in range(30)]), backend=seen)
    assert len(seen) == 3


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
