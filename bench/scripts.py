"""More whole jobs for `bench.jobs`, in the shapes that public training and serving scripts have."""

import functools
import tempfile

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from .models import DEVICE, between, mlp, rand, randint, randn, seeded

relu_mlp = functools.partial(mlp, act=nn.ReLU)


def small_llama(**more):
    sizes = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 192}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, **sizes, **more))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def job_lora(wrap):
    """Adapters are trained by the Trainer's own step, on lengths that change."""
    import peft

    model = peft.get_peft_model(small_llama(use_cache=False), peft.LoraConfig(task_type="CAUSAL_LM"))
    arguments = hf.TrainingArguments(tempfile.gettempdir(), use_cpu=DEVICE.type == "cpu", report_to=[])
    trainer = hf.Trainer(model, arguments)
    trainer.current_gradient_accumulation_steps, optimizer, run = 1, trainer.create_optimizer(), wrap(model)

    def step(i):
        ids = randint(256, (between(1, 4, seeded(i)), between(8, 48, seeded(i + 1))), generator=seeded(i))
        loss = trainer.training_step(run, {"input_ids": ids, "labels": ids, "attention_mask": ids > -1})
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step, 400


def job_digits(wrap):
    """A small convolutional network with batch norm and dropout, a scheduler, and a validation batch."""
    layers = (
        nn.Conv2d(1, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 16, 3),
        nn.ReLU(),
    )
    model = nn.Sequential(*layers, nn.Dropout(0.25), nn.Flatten(), relu_mlp(1936, 64, 10))
    optimizer, run = torch.optim.SGD(model.parameters(), 0.01, 0.9), wrap(model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)

    def step(i):
        x = randn(32 if i % 20 else 7, 1, 28, 28, generator=seeded(i))
        if not model.train(i % 10 != 9).training:
            with torch.no_grad():
                return run(x)
        loss = descend(optimizer, F.cross_entropy(run(x), torch.arange(len(x), device=DEVICE) % 10))
        scheduler.step()
        return loss

    return step, 500


def job_accumulate(wrap):
    """A whole step with accumulation, clipping, a learning rate that is set by hand, and a logged loss."""
    model, log = small_llama(use_cache=False), []
    optimizer = torch.optim.AdamW(model.parameters())

    def update(batches, rate):
        for group in optimizer.param_groups:
            group["lr"] = rate
        for ids in batches:
            loss = model(input_ids=ids, labels=ids).loss / len(batches)
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        log.append(loss.item())
        return loss.detach()

    update = wrap(update)
    return lambda i: update(randint(256, (2, 2, 32), generator=seeded(i)), 1e-3 * (i + 1) / 300), 300


def job_sample(wrap):
    """A handwritten loop samples tokens with top-k, from a context that grows."""
    model = small_llama(use_cache=False).eval()

    @torch.no_grad()
    def sample(ids, count):
        for _ in range(count):
            logits = model(ids[:, -24:]).logits[:, -1]
            logits[logits < logits.topk(8).values[:, -1:]] = -torch.inf
            ids = torch.cat([ids, torch.multinomial(logits.softmax(-1), 1)], 1)
        return ids

    sample = wrap(sample)
    return lambda i: sample(randint(256, (1, between(1, 12, seeded(i))), generator=seeded(i)), 16), 100


def job_translate(wrap):
    """An encoder and a decoder search with beams."""
    config = hf.T5Config(vocab_size=300, d_model=64, d_kv=16, d_ff=128, num_layers=3, num_heads=4)
    model = hf.T5ForConditionalGeneration(config).eval()
    model.forward = wrap(model.forward)
    options = {"num_beams": 3, "min_length": 12, "max_length": 12, "decoder_start_token_id": 0}

    def step(i):
        return model.generate(randint(2, 300, (1, between(4, 20, seeded(i))), generator=seeded(i)), **options)

    return step, 120


def job_adversarial(wrap):
    """Two compiled networks, with a gradient penalty on one."""
    maker, critic = relu_mlp(16, 128, 128, 32), mlp(32, 128, 128, 1, act=nn.LeakyReLU)
    optimizers = [torch.optim.Adam(net.parameters(), 1e-4) for net in (maker, critic)]
    make, judge = wrap(maker), wrap(critic)

    def step(i):
        real, noise = randn(64, 48, generator=seeded(i)).split([32, 16], 1)
        fake = make(noise)
        mixed = ((real + fake.detach()) / 2).requires_grad_()
        (slope,) = torch.autograd.grad(judge(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        descend(optimizers[1], judge(fake.detach()).mean() - judge(real).mean() + penalty)
        return descend(optimizers[0], -judge(fake).mean())

    return step, 1500


def job_autoencode(wrap):
    """The whole step of a variational autoencoder, with an annealed weight and a moving average."""
    encode, decode = relu_mlp(64, 128, 16), relu_mlp(8, 128, 64)
    weights = [*encode.parameters(), *decode.parameters()]
    optimizer, averages = torch.optim.Adam(weights), [weight.detach().clone() for weight in weights]

    def update(x, beta):
        mean, log_variance = encode(x).chunk(2, 1)
        made = decode(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        loss = descend(optimizer, F.binary_cross_entropy_with_logits(made, x) + beta * divergence)
        for average, weight in zip(averages, weights):
            average.lerp_(weight.detach(), 0.01)
        return loss

    update = wrap(update)
    return lambda i: update(rand(64, 64, generator=seeded(i)), min(1.0, i / 1000)), 4000


def job_graphs(wrap):
    """Messages are passed on graphs of changing size."""
    layers = nn.ModuleList(relu_mlp(64, 32, 32) for _ in range(4))
    optimizer = torch.optim.Adam(layers.parameters())

    def loss_of(x, edges):
        for layer in layers:
            messages = layer(torch.cat([x[edges[0]], x[edges[1]]], 1))
            x = F.layer_norm(x + torch.zeros_like(x).index_add_(0, edges[1], messages), [32])
        return x[:, 0].square().mean()

    loss_of = wrap(loss_of)

    def step(i):
        count = between(10, 100, seeded(i))
        edges = randint(count, (2, between(20, 400, seeded(i + 1))), generator=seeded(i))
        return descend(optimizer, loss_of(randn(count, 32, generator=seeded(i)), edges))

    return step, 1500


def job_experts(wrap):
    """Tokens are routed to experts, some of which get none."""
    experts, router = nn.ModuleList(relu_mlp(32, 64, 32) for _ in range(8)), nn.Linear(32, 8)

    @torch.inference_mode()
    def route(x):
        weights, chosen = router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            rows, ranks = torch.where(chosen == number)
            if rows.numel():
                out.index_add_(0, rows, expert(x[rows]) * weights[rows, ranks, None])
        return out

    route = wrap(route)
    return lambda i: route(randn(between(1, 24, seeded(i)), 32, generator=seeded(i))), 6000


def job_act(wrap):
    """An agent acts on one observation at a time, and its Python reads the action."""
    net = mlp(8, 64, 64, 4)

    @torch.no_grad()
    def act(seen):
        choice = torch.distributions.Categorical(
            logits=net(torch.as_tensor(seen, dtype=torch.float32, device=DEVICE))
        )
        action = choice.sample()
        return action.item(), choice.log_prob(action)

    act = wrap(act)
    return lambda i: act(torch.randn(8, generator=seeded(i)).numpy())[1], 20_000
