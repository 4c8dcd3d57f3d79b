"""Branches and loops on data at the size of real programs: decoding, thousands of rounds, and memory."""

import copy
import weakref

import oracle
import pytest
import torch
import transformers as hf
import treetrace
from torch import nn

SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}


def llama(**settings):
    torch.manual_seed(0)
    config = hf.LlamaConfig(**SMALL, num_hidden_layers=2, initializer_range=0.5, **settings)
    return hf.LlamaForCausalLM(config).eval()


def decode_with_for(model, prompt, end):
    out, tokens = model(prompt, use_cache=True), []
    for _ in range(6):
        token = out.logits[:, -1:].argmax(-1)
        tokens.append(token)
        if token == end:
            break
        out = model(token, past_key_values=out.past_key_values, use_cache=True)
    return torch.cat(tokens, 1), out.logits[:, -1], out.past_key_values.layers[0].keys


def decode_with_while(model, prompt, end):
    out = model(prompt, use_cache=True)
    cache, logits, tokens = out.past_key_values, out.logits[:, -1], []
    while True:
        token = logits.argmax(-1, keepdim=True)
        tokens.append(token.item())
        if token == end or cache.get_seq_length() > prompt.sum() % 5 + 8:
            break
        logits = model(token, past_key_values=cache, use_cache=True).logits[:, -1]
    return tokens, logits, cache.layers[1].values


def decodings(fn, model, learns):
    prompt, found = torch.tensor([[3, 7, 11]]), []
    with torch.no_grad():
        said = torch.as_tensor(fn(model, prompt, torch.tensor(-1))[0]).flatten()
    for end in [*said[:4], torch.tensor(-1)]:
        with torch.set_grad_enabled(learns):
            result = fn(model, prompt, end.clone())
        found.append((result, learns and torch.autograd.grad(result[1].sum(), list(model.parameters()))))
    return found


@pytest.mark.parametrize("decode", [decode_with_for, decode_with_while])
@pytest.mark.parametrize("learns", [False, True])
def test_a_decoding_loop_is_one_capture(decode, learns):
    model, traced = llama(), treetrace.trace(decode)
    want = decodings(decode, model, learns)
    assert len({torch.as_tensor(result[0]).numel() for result, _ in want}) > 2
    oracle.assert_same(want, decodings(traced, model, learns))
    assert len(traced.captures) == 1 + learns  # The first call is always without gradients.


@pytest.mark.slow
def test_a_decoding_loop_under_aot_eager():
    model, traced = llama(), treetrace.trace(decode_with_for, backend="aot_eager")
    oracle.assert_same(decodings(decode_with_for, model, False), decodings(traced, model, False))
    assert len(traced.captures) == 1


@pytest.mark.parametrize("backend", ["eager", pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_llama_with_dynamic_rope(backend):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    plain = llama(max_position_embeddings=8, rope_parameters=rope, use_cache=False)
    model = copy.deepcopy(plain)
    traced = treetrace.trace(model, backend=backend)
    for length in 4, 20, 4, 12, 30, 9, 4:
        tokens = torch.arange(length)[None]
        ours, theirs = (
            (logits := run(tokens).logits, torch.autograd.grad(logits.sum(), list(run.parameters())))
            for run in (traced, plain)
        )
        oracle.assert_same(theirs, ours)
        ours, theirs = (
            (rotary.inv_freq, rotary.max_seq_len_cached, rotary.inv_freq is rotary.original_inv_freq)
            for rotary in (model.model.rotary_emb, plain.model.rotary_emb)
        )
        oracle.assert_same(theirs, ours)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(4, 5)
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))

    def forward(self, x):
        weights, choices = self.router(x).softmax(-1).topk(2)
        mask = nn.functional.one_hot(choices, 5).permute(2, 1, 0)
        out = torch.zeros_like(x)
        for index in (mask.sum((-1, -2)) > 0).nonzero():
            slots, rows = torch.where(mask[index].squeeze(0))
            out.index_add_(0, rows, self.experts[index](x[rows]) * weights[rows, slots, None])
        return out


def test_routing_loops_over_the_experts_that_are_hit():
    torch.manual_seed(0)
    model = Routed()
    traced, parameters = treetrace.trace(model), list(model.parameters())
    for x in torch.randn(6, 2, 4) * 5:
        ours, plain = (
            (out := run(x), torch.autograd.grad(out.sum(), parameters, allow_unused=True))
            for run in (traced, model)
        )
        oracle.assert_same(plain, ours)
    assert len(traced.captures) == 1


def converge(x, rate):
    for step in range(2000):
        x = x * rate
        if x.abs().max() < 1e-3:
            break
    return x, step


@pytest.mark.slow
def test_two_thousand_rounds_that_may_break():
    traced = treetrace.trace(converge)
    for rate in 0.5, 0.99, 1.0:
        x = torch.ones(2, requires_grad=True)
        ours, plain = (
            (result := run(x, torch.tensor(rate)), torch.autograd.grad(result[0].sum(), x))
            for run in (traced, converge)
        )
        oracle.assert_same(plain, ours)
    assert len(traced.captures) == 1
    assert traced.captures[0].graph_module.code


# Memory is counted in large tensors that are alive whenever `probe` runs.
LARGE, ALIVE, PEAKS = 2**18, weakref.WeakSet(), []


class Token:
    pass


@torch.library.custom_op("long_branches::successor", mutates_args=())
def successor(x: torch.Tensor) -> torch.Tensor:
    made = counted(x + 1)
    PEAKS.append(len(ALIVE))
    return made


successor.register_fake(torch.empty_like)


def counted(tensor):
    ALIVE.add(token := Token())
    tensor.untyped_storage().token = token
    return tensor


def peak(fn, make):
    PEAKS.clear()
    fn(make())
    return max(PEAKS)


def early_returns(x):
    for _ in range(10):
        x = successor(successor(x))
        if x[0] > 17:
            return x
    return x


def looping(x):
    while x[0] < 17:
        x = successor(successor(x))
    return x


def rebinding_items(caches):
    for index in range(len(caches)):
        caches[index] = successor(caches[index])


class Layer:
    def __init__(self):
        self.steps, self.pair = 0, (counted(torch.zeros(LARGE)), counted(torch.zeros(LARGE)))


def rebinding_attributes(layers):
    with torch.no_grad():
        for layer in layers:
            layer.pair = successor(layer.pair[0]), successor(layer.pair[1])
            layer.steps += 1


@pytest.mark.parametrize(
    "fn, make",
    [
        (early_returns, lambda: torch.zeros(LARGE)),
        (looping, lambda: torch.zeros(LARGE)),
        (rebinding_items, lambda: [counted(torch.zeros(LARGE)) for _ in range(10)]),
        (rebinding_attributes, lambda: [Layer() for _ in range(10)]),
    ],
)
def test_memory_is_freed_as_in_plain_python(fn, make):
    traced, plain = treetrace.trace(fn), peak(fn, make)
    assert [peak(traced, make) <= plain for _ in range(4)] == [True] * 4


def test_a_failure_after_caches_were_rebound_leaves_what_plain_python_would():
    def fn(layers, places):
        for layer, place in zip(layers, places):
            layer.pair = layer.pair[0] + layer.pair[1][place[None]], layer.pair[1] + 1
            layer.steps += 1

    def outcome(run, last):
        layers = [Layer() for _ in range(3)]
        try:
            run(layers, torch.tensor([0, 1, last]))
        except IndexError:
            return "failed", layers
        return "ran", layers

    traced = treetrace.trace(fn)
    for last in LARGE, 0, LARGE, LARGE:
        oracle.assert_same(outcome(fn, last), outcome(traced, last))
