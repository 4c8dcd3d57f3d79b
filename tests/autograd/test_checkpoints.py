"""Activation checkpoints, whose second run must save the same tensors as the first."""

import contextlib
import functools
import types

import pytest
import torch
import treetrace
from torch import nn
from torch.autograd import forward_ad
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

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


def under(context):
    def run_pass(result, leaves):
        with context():
            return torch.autograd.grad(result.sum(), leaves)

    return run_pass


def counting_flops(result, leaves):
    counter = FlopCounterMode(display=False)
    return under(lambda: counter)(result, leaves), counter.get_total_flops()


def mapped(result, leaves):
    return torch.vmap(lambda seed: torch.autograd.grad(result, leaves, seed))(torch.rand(2, 4, 4))


@pytest.mark.parametrize("autocast", ["nowhere", "around the checkpoint", "in the body", "around the call"])
@pytest.mark.parametrize(
    "run_pass",
    [under(contextlib.nullcontext), under(forward_ad.dual_level), counting_flops, mapped],
    ids=["ordinary", "dual level", "dispatch mode", "vmap"],
)
def test_a_compiled_body_is_run_again_in_other_modes(run_pass, autocast):
    def region(place):
        return torch.autocast("cpu") if autocast == place else contextlib.nullcontext()

    def body(x, weight):
        with region("in the body"):
            return block(x, weight)

    def fn(x, weight):
        with region("around the checkpoint"):
            return checkpointed(body, x * 2, weight)

    def gradients(run):
        torch.manual_seed(0)
        leaves = [nn.Parameter(torch.rand(4, 4)) for _ in range(2)]
        with region("around the call"):
            result = run(*leaves)
        return run_pass(result.float(), leaves), result.grad_fn.name()

    (got, node), (want, _) = gradients(WRAPPERS["aot_eager"](fn)), gradients(fn)
    tolerance = 1e-5 if autocast == "nowhere" else 0.01  # The roundings of bfloat16.
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
    assert "Compiled" in node


def offloaded(run, x, weight):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):  # It gives contiguous tensors back.
        return run(x, weight)


def transposed_in_memory(run, x, weight):
    result = run(x, weight)
    weight.data = weight.data.t().contiguous().t()
    return result


@pytest.mark.parametrize("call", [offloaded, transposed_in_memory])
def test_a_body_is_run_again_on_inputs_whose_strides_have_changed(call):
    def fn(x, weight):
        return checkpointed(lambda a, b: block(a + b, weight), (x * 2).t(), x[0].expand(4, 4))

    def gradients(run):
        torch.manual_seed(0)
        leaves = [nn.Parameter(torch.rand(4, 4)) for _ in range(2)]
        return torch.autograd.grad(call(run, *leaves).sum(), leaves)

    torch.testing.assert_close(gradients(WRAPPERS["inductor"](fn)), gradients(fn))


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_a_body_is_not_run_again_on_an_input_of_another_dtype(backend):
    def fn(x, mask):
        return checkpointed(lambda: (x * mask.float().cos()).tanh(), determinism_check="none")

    x, mask = nn.Parameter(torch.rand(4)), torch.rand(4)
    result = WRAPPERS[backend](fn)(x, mask)
    mask.data = mask.data.double()
    with pytest.raises(RuntimeError, match="changed from torch.float32 to torch.float64"):
        result.sum().backward()
