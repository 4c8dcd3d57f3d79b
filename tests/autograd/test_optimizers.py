"""Whole training steps, whose rate and step count change in every call, against plain Python."""

import functools
import inspect

import oracle
import pytest
import torch
import torch.nn.functional as F
import treetrace
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

NAMES = "SGD Adam AdamW Adadelta Adafactor Adagrad Adamax ASGD NAdam RAdam RMSprop Rprop Muon".split()
FORMS = [
    (name, form)
    for name in NAMES
    for form in ("lr", "foreach", "fused")
    if form in inspect.signature(getattr(optim, name)).parameters
]
BACKENDS = pytest.mark.parametrize("backend", ["eager", "aot_eager"])


def training(make, schedule=lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30), steps=5):
    def scenario(wrap):
        model = nn.Linear(4, 2, bias=False)
        optimizer = make(model.parameters())
        scheduler = schedule(optimizer)

        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            return loss.detach()

        wrapped = wrap(step)
        return [wrapped(torch.randn(4, 4)) for _ in range(steps)], model, optimizer.state_dict()

    return scenario


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "form"), FORMS)
def test_no_optimizer_is_captured_again_for_its_rate(name, form, backend):
    if (name, form) == ("Adafactor", "foreach"):
        oracle.skip_on_old_torch("it fails whenever `is_compiling()` is true")
    if (name, backend) == ("Muon", "inductor"):
        oracle.skip_on_old_torch("Inductor leaves out a rounding to bfloat16, which moves the last bit")
    options = {"lr": 0.01, **({} if form == "lr" else {form: True})}
    oracle.check(
        training(functools.partial(getattr(optim, name), **options)), backend=backend, max_captures=2
    )


@pytest.mark.compiles
def test_plain_sgd_trains_to_the_same_weights_under_inductor():
    """Inductor may fold the update into the product that gives the gradient, and drop its rate."""
    schedule = functools.partial(lr_scheduler.ConstantLR, factor=1)
    oracle.check(training(functools.partial(optim.SGD, lr=0.1), schedule), backend="inductor")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3}),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {"betas": (0.3, 0.9)}),
        ("Adagrad", {"lr_decay": 0.1}),
    ],
)
def test_a_fused_optimizer_compiles_with_its_options(name, options):
    make = functools.partial(getattr(optim, name), lr=0.1, fused=True, weight_decay=0.1, maximize=True)
    oracle.check(training(functools.partial(make, **options)), backend="aot_eager", max_captures=2)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [3, 6]),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 4)),
    ],
)
def test_a_schedule_needs_few_captures(schedule):
    oracle.check(training(optim.AdamW, schedule, steps=12), backend="aot_eager", max_captures=5)


@BACKENDS
@pytest.mark.parametrize("fused", [False, True])
def test_scaling_accumulating_and_averaging(fused, backend):
    def scenario(wrap):
        model, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)
        optimizer = optim.SGD(model.parameters(), 0.1, fused=fused)
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))

        def step(batches):
            for x in batches:
                scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            average.update_parameters(model)

        wrapped = wrap(step)
        for factor in 1, 1, float("inf"), 1, 1:
            wrapped([torch.randn(3, 4), torch.randn(3, 4) * factor])
        return model, average.state_dict(), scaler.state_dict()

    if backend == "eager":
        oracle.check(scenario)
    else:
        compiled = functools.partial(treetrace.compile, backend=backend)
        oracle.assert_same(*[oracle.seeded(scenario, wrap) for wrap in (lambda fn: fn, compiled)])


ARITHMETIC = {
    "operators": lambda x, s: (x * s, s - x, s / x, x / s, s**x, x + s, x > s, torch.mul(s, x)),
    "alpha": lambda x, s: (torch.add(x, x, alpha=s), x.clone().sub_(x.double(), alpha=s)),
    "value": lambda x, s: (x.addcmul(x, x, value=s), x.clone().addcdiv_(x, x + 1, value=-s)),
    "weight": lambda x, s: x.lerp(x * 3, s),
    "lists": lambda x, s: torch._foreach_mul([x, x.double()], s),
    "beside a number from the data": lambda x, s: x * (x.sum().item() * s),
    "halves": lambda x, s: (x * 0).half().addcdiv_(*[(x * 1e-4).half()] * 2, value=s / 500) * 1000,
    "in a branch": lambda x, s: x * s if x.sum() > 2 else x - s,
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_a_compiled_graph_follows_a_changing_float(name):
    def scenario(wrap):
        wrapped = wrap(ARITHMETIC[name])
        return [wrapped(torch.rand(4), scale) for scale in (0.5, 1.5, 0.25, 2.5, 0.75)]

    oracle.check(scenario, backend="aot_eager", max_captures=2)


def test_equal_floats_stay_two_objects():
    oracle.check(lambda wrap: [*map(wrap(lambda s: (s * 2) is (s * 2)), (0.5, 1.5, 2.5))])


@pytest.mark.parametrize(
    "x", [torch.arange(3), torch.tensor(2.0).half(), torch.tensor(2.0), torch.ones(2).half()]
)
def test_a_changing_float_is_promoted_as_a_number(x):
    oracle.check(
        lambda wrap: [*map(functools.partial(wrap(torch.mul), x), (0.5, 1.5, 2.5))], backend="aot_eager"
    )


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_thirty_steps_of_a_transformer_are_one_graph(backend):
    def scenario(wrap):
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        model = nn.Sequential(nn.Embedding(20, 16), layer, nn.Linear(16, 20))
        optimizer = optim.AdamW(model.parameters(), lr=0.01, eps=1e-6)
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 30)

        def step(tokens):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            return loss.detach()

        wrapped = wrap(step)
        losses = [wrapped(torch.randint(20, (4, 9))) for _ in range(30)]
        return losses, model.state_dict(), optimizer.state_dict()["state"], scheduler.get_last_lr()

    traced = functools.partial(treetrace.trace, backend=backend, max_captures=3)
    outcomes = [oracle.seeded(scenario, wrap) for wrap in (lambda fn: fn, traced)]
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-3)


def test_a_new_optimizer_with_many_weights_is_no_break():
    model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(30)])
    optimizer = optim.AdamW(model.parameters())

    @treetrace.compile
    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(2):
        step(torch.ones(2))
    assert (step.breaks, len(step.captures)) == ([], 2)
