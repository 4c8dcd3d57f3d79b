"""Whole jobs for `bench.jobs`: serving and training common models.

A job takes `wrap`, which stands for `torch.compile`, and gives `(step, count)`. `step(i)` does request i
or training step i, and gives a tensor to compare. Nothing is warmed up, and no setting suits a compiler.
"""

import atexit
import os
import shutil
import tempfile

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

DEVICE = torch.device(os.environ.get("BENCH_DEVICE", "cpu"))
MINI_LM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}


def loaded(draw):
    """As from a data loader: made on the CPU, and then moved."""
    return lambda *args, generator: draw(*args, generator=generator).to(DEVICE)


rand, randint, randn = map(loaded, (torch.rand, torch.randint, torch.randn))


def seeded(i):
    return torch.Generator().manual_seed(i)


def between(low, high, generator):
    return int(torch.randint(low, high + 1, (), generator=generator))


def mlp(*widths, act=nn.Tanh):
    layers = [part for a, b in zip(widths, widths[1:]) for part in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def training(parameters, loss_of, rate=1e-3):
    optimizer = torch.optim.AdamW(parameters, rate)

    def step(*batch):
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def pretrained(model):
    """The weights stay random, but lie in memory as `from_pretrained` leaves them."""
    model.save_pretrained(folder := tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    return type(model).from_pretrained(folder).eval()


def job_embed(wrap):
    """A sentence encoder serves padded batches of changing size."""
    model = wrap(pretrained(hf.BertModel(hf.BertConfig(**MINI_LM))))

    @torch.inference_mode()
    def step(i):
        g = seeded(i)
        ids = randint(1000, 20000, (max(1, between(-1, 4, g)), between(4, 32, g)), generator=g)
        mask = torch.ones_like(ids)
        mask[1:, between(2, ids.shape[1], g) :] = 0
        return model(input_ids=ids, attention_mask=mask).last_hidden_state[:, 0]

    return step, 400


def generating(wrap, **options):
    model = pretrained(hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6)))  # The sizes of distilgpt2.
    model.forward = wrap(model.forward)

    def step(i):
        g = seeded(i)
        ids = randint(1000, 9000, (1, between(4, 20, g)), generator=g)
        return model.generate(
            ids, attention_mask=torch.ones_like(ids), max_length=32, min_length=32, pad_token_id=0, **options
        )

    return step, 20


def job_generate(wrap):
    """A language model answers prompts of changing length, with a growing cache."""
    return generating(wrap)


def job_generate_static(wrap):
    """The same with a static cache, which is what transformers advises for compiling."""
    return generating(wrap, cache_implementation="static")


def job_classify(wrap):
    """A convolutional network takes one picture at a time."""
    model = wrap(
        hf.ResNetModel(
            hf.ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic")
        ).eval()
    )
    return torch.no_grad()(lambda i: model(randn(1, 3, 128, 128, generator=seeded(i))).pooler_output), 400


def job_finetune(wrap):
    """Only the model is compiled. It has dropout, and lengths change."""
    config = hf.BertConfig(
        vocab_size=500, hidden_size=64, num_hidden_layers=6, num_attention_heads=4, intermediate_size=256
    )
    model = hf.BertForSequenceClassification(config)
    run = wrap(model)
    update = training(model.parameters(), lambda ids: run(input_ids=ids, labels=ids[:, 0] % 2).loss)
    return lambda i: update(randint(500, (4, between(8, 32, seeded(i))), generator=seeded(i))), 400


def job_pretrain(wrap):
    """The whole step of a small Llama is compiled, from a new optimizer."""
    model = hf.LlamaForCausalLM(
        hf.LlamaConfig(
            vocab_size=256,
            hidden_size=64,
            num_hidden_layers=6,
            use_cache=False,
            num_attention_heads=4,
            intermediate_size=192,
        )
    )
    update = wrap(training(model.parameters(), lambda ids: model(input_ids=ids, labels=ids).loss))
    return lambda i: update(randint(256, (4, 32), generator=seeded(i))), 400


def job_policy(wrap):
    """A clipped policy gradient with an annealed range: small tensors, and much Python."""
    actor, critic, spread = mlp(16, 64, 64, 4), mlp(16, 64, 64, 1), nn.Parameter(torch.zeros(4))

    def loss_of(seen, acted, gain, clip):
        ratio = (torch.distributions.Normal(actor(seen), spread.exp()).log_prob(acted).sum(1) + 5.7).exp()
        gained = torch.min(ratio * gain, ratio.clamp(1 - clip, 1 + clip) * gain)
        return F.mse_loss(critic(seen)[:, 0], gain) - gained.mean()

    update = wrap(training([*actor.parameters(), *critic.parameters(), spread], loss_of))

    def step(i):
        seen, acted, gain = randn(64, 21, generator=seeded(i)).split([16, 4, 1], 1)
        return update(seen, acted, gain[:, 0], 0.2 / (1 + i / 1000))

    return step, 5000


def job_physics(wrap):
    """The caller takes second derivatives of a compiled network, and trains on them."""
    net = mlp(1, 32, 32, 32, 32, 1)
    run = wrap(net)

    def loss_of(x):
        u = run(x.requires_grad_())
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (bend + u - x.sin()).square().mean()

    update = training(net.parameters(), loss_of)
    return lambda i: update(rand(256, 1, generator=seeded(i))), 2000


def job_recurrent(wrap):
    """An LSTM learns from sequences of changing length."""
    table, lstm, head = nn.Embedding(100, 32), nn.LSTM(32, 32, 2, batch_first=True), nn.Linear(32, 100)
    loss_of = wrap(lambda ids: F.cross_entropy(head(lstm(table(ids[:, :-1]))[0]).mT, ids[:, 1:]))
    update = training(nn.ModuleList([table, lstm, head]).parameters(), loss_of)
    return lambda i: update(randint(100, (8, between(10, 30, seeded(i))), generator=seeded(i))), 2000
