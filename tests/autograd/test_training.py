"""Gradients, optimizers and older styles of torch code."""

import numpy
import oracle
import pytest
import torch
import treetrace
from torch import nn

OPTIMIZERS = pytest.mark.parametrize(
    "make",
    [lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), lambda p: torch.optim.Adam(p, 0.1)],
    ids=["SGD", "Adam"],
)


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))


def test_gradients_and_buffers():
    def scenario(wrap):
        model = network()
        f = wrap(model)
        for _ in range(3):
            f(torch.rand(5, 3)).square().mean().backward()
        return model, [p.grad for p in model.parameters()]

    oracle.check(scenario)


@OPTIMIZERS
def test_optimizer_step_with_a_changing_rate(make):
    def scenario(wrap):
        model = nn.Linear(3, 1)
        optimizer = make(model.parameters())
        step = wrap(lambda: optimizer.step())
        for _ in range(8):
            optimizer.zero_grad()
            model(torch.rand(5, 3)).square().mean().backward()
            step()
            optimizer.param_groups[0]["lr"] *= 0.9
        return model, optimizer.state_dict()

    oracle.check(scenario, max_captures=4)


@OPTIMIZERS
def test_whole_step_matches_or_is_refused(make):
    def scenario(wrap):
        model = nn.Linear(3, 1)
        optimizer = make(model.parameters())

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        f = wrap(step)
        return [f(torch.rand(5, 3)) for _ in range(3)], model

    oracle.check(scenario, refusable=True)


def write_data(x):
    y = x.clone()
    y.data.mul_(2)
    y.data = y.data + 1
    return y


OLD_STYLES = {
    "Variable": lambda: lambda x: torch.autograd.Variable(torch.zeros(x.size()), requires_grad=True) + x,
    "data": lambda: write_data,
    "new": lambda: lambda x: x.data.new(x.size(0), 2).fill_(1).type_as(x).type(torch.LongTensor),
    "numpy on sizes": lambda: lambda x: x / np_root(x),
    "numpy scalar first": lambda: lambda x: numpy.sqrt(x.size(1)) * x,
    "moved to its own device": lambda: lambda x, layer=nn.Linear(3, 2): layer.to(x.device)(x),
    "FloatTensor": lambda: lambda x: x * torch.FloatTensor([2]) + torch.FloatTensor(3).zero_(),
    "LSTM": lambda: nn.LSTM(3, 2),
    "GRU": lambda: nn.GRU(3, 2, bidirectional=True),
    "weight norm": lambda: nn.utils.weight_norm(nn.Linear(3, 2)),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 2)),
    "layers made inside": lambda: lambda x: nn.Softmax(-1)(nn.Linear(x.size(-1), 2)(x)),
}


def np_root(x):
    return numpy.sqrt(x.size(0)) * int(numpy.prod(x.shape[1:]))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", OLD_STYLES)
def test_old_styles(name):
    def scenario(wrap):
        f = wrap(OLD_STYLES[name]())
        return [f(torch.rand(size, 3)) for size in (2, 2, 4)]

    oracle.check(scenario)


def test_packed_sequences_are_right_or_refused():
    def fn(x, rnn):
        packed = nn.utils.rnn.pack_padded_sequence(x, [3, 2], batch_first=True)
        return rnn(packed)[1]

    oracle.check(lambda wrap: wrap(fn)(torch.rand(2, 3, 4), nn.GRU(4, 2)), refusable=True)


def test_capture_leaves_a_training_model_alone():
    model = network()
    x = torch.rand(5, 3)
    before = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    treetrace.capture(model, (x,))
    oracle.assert_same(before, (dict(model.state_dict()), torch.get_rng_state()))


def test_an_attention_kernel_region_holds_and_is_left_on_an_error():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def fn(x, index):
        with sdpa_kernel(SDPBackend.MATH):
            out = nn.functional.scaled_dot_product_attention(x, x, x)
            return out, out.stride(), x.index_select(0, index)

    def scenario(wrap):
        f, x = wrap(fn), torch.rand(2, 3, 4, 8).transpose(1, 2)
        results = [f(x, torch.tensor([0]))]
        for _ in range(2):
            with pytest.raises((IndexError, RuntimeError)):
                f(x, torch.tensor([9]))
            results.append(torch.backends.cuda.flash_sdp_enabled())
        return results

    oracle.check(scenario)


def test_inference_mode_is_left_on_an_error():
    def fn(x, index):
        with torch.inference_mode():
            return x.index_select(0, index)

    f = treetrace.trace(fn)
    for _ in range(3):
        with pytest.raises(IndexError):
            f(torch.ones(2), torch.tensor([9]))
        assert not torch.is_inference_mode_enabled() and torch.is_grad_enabled()
