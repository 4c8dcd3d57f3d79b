"""Activation checkpoints, whose second run must save the same tensors as the first."""

import functools
import types

import pytest
import torch
import treetrace
from torch import nn
from torch.utils import checkpoint

checkpointed = functools.partial(checkpoint.checkpoint, use_reentrant=False)
WRAPPERS = {
    "inductor": functools.partial(treetrace.compile, background=False),
    "aot_eager": functools.partial(treetrace.compile, backend="aot_eager"),
    "trace": functools.partial(treetrace.trace, backend="aot_eager"),
}


def block(x, weight):
    return ((x @ weight).tanh() @ weight).sin()


def nested_around_the_call(wrap, x, weight):
    """The second run of the inner checkpoint gets the weight as a plain tensor."""
    run = wrap(block)
    return lambda: checkpointed(lambda x, w: checkpointed(run, x * 2, w).exp(), x, weight)


def nested_inside_the_call(wrap, x, weight):
    run = wrap(lambda x, w: checkpointed(lambda x, w: checkpointed(block, x * 2, w).exp(), x, w))
    return lambda: run(x, weight)


def one_around_and_one_inside(wrap, x, weight):
    run = wrap(lambda x, w: checkpointed(block, x * 2, w).exp())
    return lambda: checkpointed(run, x, weight)


def a_flag_that_changes_before_the_pass(wrap, x, weight):
    state = types.SimpleNamespace(is_logging=True)

    @wrap
    def run(x, w):
        result = block(x, w)
        if state.is_logging:
            state.mean = result.detach().mean()
        return result

    def forward():
        state.is_logging = True
        result = checkpointed(run, x * 2, weight)
        state.is_logging = False
        return result

    return forward


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "program",
    [
        nested_around_the_call,
        nested_inside_the_call,
        one_around_and_one_inside,
        a_flag_that_changes_before_the_pass,
    ],
)
def test_gradients_through_a_checkpoint(program, wrapper):
    def gradients(wrap):
        torch.manual_seed(0)
        leaves = [nn.Parameter(torch.rand(4, 4)) for _ in range(2)]
        forward = program(wrap, *leaves)
        return [torch.autograd.grad(forward().sum(), leaves) for _ in range(3)]

    torch.testing.assert_close(gradients(WRAPPERS[wrapper]), gradients(lambda fn: fn), rtol=1e-4, atol=1e-4)


def test_a_call_is_eager_only_while_it_is_inside_a_checkpoint():
    run, x = WRAPPERS["aot_eager"](block), torch.rand(4, 4, requires_grad=True)
    assert checkpointed(run, x, x).grad_fn.name() == "SinBackward0"
    assert "inside a checkpoint" in str(treetrace.status())
    assert "Compiled" in run(x, x).grad_fn.name()
