"""Weights that are written between a compiled call and its pass, or while autocast keeps their casts."""

import pytest
import torch
import torch.nn.functional as F
import treetrace
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from treetrace.core.tiers import written_inputs


def dense():
    layers = nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8), nn.RMSNorm(8), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(8, 1)), torch.randn(3, 4)


def convolutional():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, 1)), torch.randn(2, 3, 6, 6)


def compare(make, program, backend="aot_eager", is_compiled=True, **tolerances):
    def outcome(wrap):
        torch.manual_seed(0)
        model, x = make()
        return program(model, wrapped := wrap(model), x), wrapped

    want, _ = outcome(lambda model: model)
    got, compiled = outcome(lambda model: treetrace.compile(model, backend=backend, background=False))
    torch.testing.assert_close(got, want, **{"rtol": 1e-4, "atol": 1e-4} | tolerances)
    assert not is_compiled or {capture.tier for capture in compiled.captures} == {"compiled"}
    return compiled


def gradients(model):
    return [weight.grad for weight in model.parameters()]


def steps_through_data(model, run, x):
    loss = run(x.requires_grad_()).sum()
    for weight in model.parameters():
        weight.data.mul_(1.5).add_(0.1)
    loss.backward()
    return x.grad, gradients(model)


def steps_the_body_first(model, run, x):
    loss, weights = run(x).sum(), list(model.parameters())
    loss.backward(inputs=weights[:-2], retain_graph=True)
    torch.optim.SGD(weights[:-2], lr=0.5).step()
    loss.backward(inputs=weights[-2:])
    return gradients(model)


def steps_the_head_first(model, run, x):
    loss, weights = run(x).sum(), list(model.parameters())
    loss.backward(inputs=weights[-2:], retain_graph=True)
    torch.optim.SGD(weights[-2:], lr=0.5).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward(inputs=weights[:-2])
    return gradients(model)


def steps_between_two_passes(model, run, x):
    loss = run(x).sum()
    loss.backward(retain_graph=True)
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def replaces_the_data(model, run, x):
    loss = run(x.requires_grad_()).sum()
    for weight in model.parameters():
        weight.data = weight.data * 2
    loss.backward()
    return x.grad, gradients(model)


@pytest.mark.parametrize(
    "program", [steps_through_data, steps_the_body_first, steps_the_head_first, steps_between_two_passes]
)
@pytest.mark.parametrize("make", [dense, convolutional])
def test_a_weight_is_written_before_the_pass(make, program):
    compare(make, program)


class Cloning(nn.Linear):
    def forward(self, x):
        return (x * self.bias).tanh() * self.bias.clone()


def cloning():
    return Cloning(4, 4), torch.randn(3, 4)


def grouped():
    layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3)
    return nn.Sequential(*layers), torch.randn(2, 3, 7, 7)


@pytest.mark.parametrize("make", [dense, convolutional])
def test_a_weights_data_is_replaced_before_the_pass(make):
    compare(make, replaces_the_data, "inductor")


class Deriving(nn.Conv2d):
    def __init__(self, derive):
        super().__init__(4, 4, 3, bias=False)
        self.derive = derive

    def forward(self, x):
        return F.conv2d(x, self.derive(self.weight)).tanh()


@pytest.mark.parametrize("program", [steps_through_data, replaces_the_data])
@pytest.mark.parametrize("view", [lambda w: w[:2], lambda w: w.transpose(0, 1), torch.Tensor.detach])
def test_a_filter_that_is_used_through_a_view_is_written(view, program):
    compare(lambda: (Deriving(view), torch.randn(2, 4, 6, 6)), program, "inductor")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 3)),
        lambda: Deriving(lambda w: (w - w.mean(1, keepdim=True)) / w.std(1, keepdim=True) / 20),
        lambda: Deriving(lambda w: F.gelu(w) + F.leaky_relu(w) + w.sin() * w.cos()),
    ],
)
def test_the_backward_reads_a_weight_when_plain_autograd_does(layer, backend):
    compare(lambda: (layer(), torch.randn(2, 4, 6, 6)), steps_through_data, backend, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("learned", [nn.Parameter, torch.Tensor.requires_grad_])
@pytest.mark.parametrize("changed", [torch.neg, torch.t])
def test_a_weight_that_is_saved_with_its_view_may_be_replaced_only_by_an_equal(learned, changed):
    def fn(weight, x):
        return F.linear(x, weight).tanh().sum() + weight.square().sum()

    weight, x = learned(torch.randn(4, 4)), torch.randn(3, 4, requires_grad=True)
    run = treetrace.compile(fn, background=False)
    for corner in 1.0, torch.nan:
        weight.data[0, 0] = corner
        loss = run(weight, x)
        weight.data = weight.data.clone()
        found, want = (torch.autograd.grad(y, (weight, x)) for y in (loss, fn(weight, x)))
        torch.testing.assert_close(found, want, equal_nan=True)
    loss = run(weight, x)
    weight.data = changed(weight.data)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def creating(loss, x):
    return torch.autograd.grad(loss, x, create_graph=True)


def batched(loss, x):
    return torch.autograd.grad(loss, x, torch.ones(2), is_grads_batched=True)


def mapped(loss, x):
    return torch.vmap(lambda seed: torch.autograd.grad(loss, x, seed))(torch.ones(2))


def counted(loss, x):
    with FlopCounterMode(display=False):
        return torch.autograd.grad(loss, x)


def masked():
    """Its compiled backward saves only a mask."""
    layers = nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)
    return nn.Sequential(*layers).requires_grad_(False), torch.randn(3, 4)


def faint():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 1)), torch.randn(3, 4) * 1e-6


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("differentiate", [creating, batched, mapped, counted])
@pytest.mark.parametrize("make", [dense, masked, faint])
def test_every_pass_that_runs_the_forward_again_finds_a_write_through_data(make, differentiate, backend):
    torch.manual_seed(0)
    model, x = make()
    run = treetrace.compile(model, backend=backend, background=False)
    for _ in range(10):
        for _ in range(2):  # Ordinary passes stay the rule, and so the piece stays compiled.
            run(x.requires_grad_()).sum().backward()
        torch.testing.assert_close(differentiate(run(x).sum(), x), differentiate(model(x).sum(), x))
    loss = run(x).sum()
    model[0].weight.data.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        differentiate(loss, x)


class Branches(nn.Module):
    def __init__(self, left, right, end=torch.tanh):
        super().__init__()
        self.left, self.right, self.end = left, right, end

    def forward(self, x):
        return self.left(x).tanh() + self.end(self.right(x))


def two_partial_passes(model, run, x, between=lambda: None):
    loss = run(x).sum()
    first = torch.autograd.grad(loss, model.left.weight)
    between()
    return first, torch.autograd.grad(loss, model.right.weight)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("end", [torch.tanh, nn.Softmax(-1)])
def test_a_write_through_data_is_found_after_a_pass_has_freed_the_activations(end, backend):
    def make():
        return Branches(nn.Linear(4, 4), nn.Linear(4, 4, bias=False), end), torch.randn(3, 4)

    run = compare(make, two_partial_passes, backend)
    weight = run.right.weight.data
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        two_partial_passes(run, run, torch.randn(3, 4), lambda: weight.copy_(weight.flip(0)))


def test_values_that_sum_to_zero_are_not_taken_for_a_write():
    def make():
        model = Branches(nn.Conv2d(64, 64, 3), nn.Conv2d(64, 64, 3), nn.LayerNorm([64, 6, 6]))
        model.left.weight.data -= model.left.weight.mean()
        return model, torch.randn(16, 64, 8, 8)

    def program(model, run, x):
        threads = torch.get_num_threads()
        try:
            return two_partial_passes(model, run, x, lambda: torch.set_num_threads(threads + 2))
        finally:
            torch.set_num_threads(threads)

    compare(make, program, "inductor", atol=1e-2)


class Waving(nn.Linear):
    def forward(self, x):
        return super().forward(x) + (x * 2).sin()


def waving():
    return nn.Sequential(Waving(4, 4), nn.Linear(4, 1)), torch.randn(3, 4)


def normalizing():
    return nn.Sequential(nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 1)), torch.randn(3, 4)


def refills_the_batch(model, run, x):
    loss = run(x.requires_grad_()).sum()
    x.detach().numpy()[:] *= 3
    loss.backward()
    return x.grad, gradients(model)


def writes_the_batch(model, run, x):
    loss, weights = run(x).sum(), list(model.parameters())
    x.mul_(3)
    found = torch.autograd.grad(loss, weights[-2:], retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    return found


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("program", [refills_the_batch, writes_the_batch])
@pytest.mark.parametrize("make", [waving, normalizing])
def test_a_saved_batch_is_written_before_the_pass(make, program, backend):
    compare(make, program, backend)


class Copying(Branches):
    def forward(self, x):
        return self.left(x).tanh() + self.right(self.end(x)).tanh()


@pytest.mark.parametrize(
    "layer, batch",
    [
        (lambda: nn.Embedding(6, 4), lambda: torch.tensor([1, 2, 5])),
        (lambda: nn.Conv2d(3, 8, 3), lambda: torch.randn(2, 3, 6, 6)),
    ],
)
def test_a_clone_of_a_saved_batch_keeps_its_values(layer, batch):
    def program(model, run, x):
        loss = run(x).sum()
        (x if x.is_floating_point() else x.data).zero_()
        return torch.autograd.grad(loss, model.right.weight)

    compare(lambda: (Copying(layer(), layer(), torch.clone), batch()), program, "inductor")


COPIES = {
    "repeat": lambda x: x.repeat(1, 1),
    "pad": lambda x: F.pad(x, (0, 0)),
    "cat": lambda x: torch.cat([x, x[:0]]),
    "scatter": lambda x: torch.slice_scatter(torch.zeros(4, 4), x),
    "copy": lambda x: torch.empty(4, 4).copy_(x),
}


@pytest.mark.parametrize("is_weight", [False, True])
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_that_a_compiler_could_drop_keeps_its_values(name, is_weight):
    def fn(layer, scale, x):
        copy = COPIES[name](x)
        return layer(x) + scale * (copy != 0) + scale.sin() * copy

    def scenario(run):
        found = []
        for is_versioned in True, False:
            scale, x = torch.ones(4, requires_grad=True), torch.eye(4)
            x = nn.Parameter(x, requires_grad=False) if is_weight else x
            loss = run(nn.Linear(4, 4), scale, x).sum()
            (x if is_versioned else x.data).add_(2)
            found.append(torch.autograd.grad(loss, scale))
        return found

    torch.testing.assert_close(scenario(compiled := treetrace.compile(fn, background=False)), scenario(fn))
    assert {capture.tier for capture in compiled.captures} == {"compiled"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.complex64])
@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
def test_a_pass_goes_on_after_a_write_to_a_mask_or_a_complex_batch_that_it_does_not_need(dtype, backend):
    def fn(weight, head, x):
        return (torch.where(x, weight, 0.0) if dtype is torch.bool else (x * weight).abs()).tanh() @ head

    def scenario(run):
        weight, head = torch.ones(4, 4, requires_grad=True), torch.ones(4, requires_grad=True)
        loss = run(weight, head, x := torch.eye(4).to(dtype)).sum()
        x.zero_()
        return torch.autograd.grad(loss, head)

    torch.testing.assert_close(
        scenario(treetrace.compile(fn, backend=backend, background=False)), scenario(fn)
    )


@pytest.mark.parametrize(
    "fn, make",
    [
        (lambda w, x: x.log().imag * w, lambda: torch.complex(-torch.ones(16), -torch.zeros(16))),
        (lambda w, x: torch.slice_scatter(x, w[None, :4] * 2, 0, 0, 1), lambda: torch.ones(6, 8)[1:5, ::2]),
    ],
)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.filterwarnings("error:treetrace", "ignore:Torchinductor does not support")
def test_a_batch_is_not_copied_where_a_copy_would_differ(fn, make, backend):
    weight = torch.ones(16, requires_grad=True)
    got = treetrace.compile(fn, backend=backend, background=False)(weight, make())
    torch.testing.assert_close(got, fn(weight, make()), check_stride=True)


def attends(values, x, keys):
    """Inductor would fuse this, and its backward then compute the probabilities again."""
    return torch.matmul(x, keys.transpose(-2, -1)).div(2.0).softmax(dim=-1).matmul(values)


def clones(values, x, keys):
    return (x.to(torch.complex64) * keys).abs() + (values * x.clone()).real


def multiplies_by_ones(values, x, keys):
    return x * keys + values * (x * torch.ones(2, 2, 4, 4))


def joins_its_parts(values, x, keys):
    return x * keys + values * torch.cat(x.split([1, 3], -1), -1)


def splits_what_it_has_joined(values, x, keys):
    first, second = torch.cat([x, x[:1]]).split([2, 1])
    return x * keys + values * first + values.sin() * second


def convolves_with_a_clone(values, x, keys):
    return F.conv2d(keys, x) + F.conv2d(values, x.clone())


def raises_to_one(values, x, keys):
    return x * keys + values * x**1


@pytest.mark.parametrize("is_versioned", [False, True])
@pytest.mark.parametrize(
    "fn, make",
    [
        (attends, lambda x: x.requires_grad_()),
        (attends, nn.Parameter),
        (clones, lambda x: x.to(torch.complex64)),
        (clones, lambda x: nn.Parameter(x.contiguous(memory_format=torch.channels_last))),
        (multiplies_by_ones, nn.Parameter),
        (multiplies_by_ones, lambda x: x[0, 0]),
        (joins_its_parts, lambda x: x),
        (splits_what_it_has_joined, lambda x: x),
        (convolves_with_a_clone, nn.Parameter),
        (raises_to_one, nn.Parameter),
    ],
)
@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
def test_no_rewrite_of_inductors_makes_a_gradient_read_a_written_input(fn, make, is_versioned):
    def scenario(run):
        torch.manual_seed(0)
        values, keys = (torch.randn(2, 2, 4, 4, requires_grad=True) for _ in range(2))
        loss = run(values, x := make(torch.randn(2, 2, 4, 4)), keys).square().sum()
        (x.detach() if is_versioned else x.data).mul_(3)
        return torch.autograd.grad(loss, values)

    compiled = treetrace.compile(fn, background=False)
    torch.testing.assert_close(scenario(compiled), scenario(fn), rtol=1e-4, atol=1e-4)
    assert {capture.tier for capture in compiled.captures} == {"compiled"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    "dtype, copy",
    [
        (torch.float32, lambda x: (x.expand(4, 4) + torch.eye(4).t()).t().view(-1).view(4, 4)),
        (torch.float8_e4m3fn, lambda x: x.clone().float()),
    ],
)
@pytest.mark.filterwarnings("error:treetrace")
def test_batches_that_cannot_be_negated_compile(dtype, copy, backend):
    def make():
        return Copying(lambda x: x.float(), nn.Linear(4, 4), copy), torch.randn(1, 4).to(dtype)

    compare(make, lambda model, run, x: torch.autograd.grad(run(x).sum(), model.right.weight), backend)


def test_kernels_that_do_not_repeat_are_not_taken_for_a_write():
    generator = torch.Generator().manual_seed(0)
    exact = torch.randn(1000, generator=generator)

    def forward(shift=0.0):
        values = exact + shift + 1e-3 * torch.randn(1000, generator=generator)
        return [values, values > 0]

    assert written_inputs.is_repeated(forward(), forward)
    assert not written_inputs.is_repeated(forward(0.5), forward)


def compressing():
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.bfloat16(), lambda x: x.float())


def compresses_the_forward(model, run, x):
    run(x).sum().backward()
    with compressing():
        loss = run(x).sum()
    loss.backward()
    return gradients(model)


def compresses_the_pass(model, run, x):
    for _ in range(2):
        loss = run(x.requires_grad_()).sum()
        with compressing():
            (slope,) = creating(loss, x)
        slope.square().sum().backward()
    return slope.detach(), gradients(model)


def writes_under_hooks(model, run, x):
    run(x.requires_grad_())
    with torch.autograd.graph.save_on_cpu():
        loss = run(x).sum()
    model[0].weight.data.mul_(3)
    return creating(loss, x)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("program", [compresses_the_forward, compresses_the_pass, writes_under_hooks])
def test_saved_tensor_hooks_get_what_plain_autograd_saves(program, backend):
    compare(dense, program, backend, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_statistics_of_a_norm_and_their_versions(norm, is_checkpointed):
    def make():
        layers = nn.Conv2d(3, 4, 3), norm(4, track_running_stats=True), nn.ReLU(), nn.Conv2d(4, 4, 3)
        return nn.Sequential(*layers), torch.randn(2, 3, 6, 6)

    def program(model, run, x):
        for _ in range(3):
            (checkpoint(run, x, use_reentrant=False) if is_checkpointed else run(x)).sum().backward()
        return list(model.buffers()), model[1].running_var._version

    compare(make, program, is_compiled=False)


class Decaying(nn.BatchNorm2d):
    def forward(self, x):
        self.running_var.mul_(0.5)
        return super().forward(x)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("creates", [False, True])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, Decaying])
def test_written_statistics_fail_only_a_pass_through_their_norm(norm, creates, backend):
    def make():
        model, x = convolutional()
        model[1] = norm(8)
        return model, x

    def program(model, run, x):
        loss = run(x).sum()
        model[1].running_var.add_(1)
        found = torch.autograd.grad(loss, model[-1].weight, retain_graph=True, create_graph=creates)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(loss, model[0].weight, create_graph=creates)
        return found

    compare(make, program, backend)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("name", ["1.running_var", "3.weight"])
def test_hooks_around_the_pass_alone_hide_no_write(name, backend):
    def program(model, run, x):
        loss, packed = run(x).sum(), []
        model.state_dict()[name].add_(1)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x) or x, lambda x: x)
        with hooks, pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        return len(packed)

    compare(convolutional, program, backend)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_two_calls_of_a_norm_share_one_pass(backend):
    def program(model, run, x):
        (run(x).sum() + run(x * 2).square().sum()).backward()
        return gradients(model), list(model.buffers())

    compare(convolutional, program, backend)


@pytest.mark.parametrize("make", [dense, convolutional, cloning, grouped])
def test_inductor_neither_recomputes_from_a_weight_nor_keeps_a_copy_of_it(make):
    compare(make, steps_through_data, "inductor")


def test_a_batch_norm_that_learns_is_compiled_with_its_neighbours():
    (capture,) = compare(convolutional, lambda model, run, x: run(x)).captures
    (unit,) = capture._tiers.schedule.calls_of
    assert {"conv2d", "batch_norm", "linear"} <= {node.op_name for node in unit.core.graph.nodes}


def train(model, run, x):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(3):
        losses.append(run(x).float().square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses


def tied():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Tanh(), nn.Linear(4, 6, bias=False), nn.Softsign())
    model[2].weight = model[0].weight
    return model, torch.tensor([1, 2, 3])


class Casting(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.x = dense()

    def forward(self, x):
        with torch.autocast("cpu"):
            return self.inner(x)


def casting():
    return (model := Casting()), model.x


BFLOAT16 = {"rtol": 0.03, "atol": 0.01}


@pytest.mark.parametrize("make", [dense, tied, casting])
def test_a_loop_in_one_autocast_block_keeps_its_first_casts(make):
    compare(make, torch.autocast("cpu")(train), **BFLOAT16)


def test_a_block_that_switches_autocast_off_keeps_the_casts_of_those_inside():
    compare(casting, torch.autocast("cpu", enabled=False)(train), is_compiled=False, **BFLOAT16)


def test_each_autocast_block_has_its_own_casts():
    compare(dense, lambda model, run, x: train(model, torch.autocast("cpu")(run), x), **BFLOAT16)


def test_a_cast_that_was_made_without_gradients_serves_a_later_call():
    @torch.autocast("cpu")
    def program(model, run, x):
        with torch.no_grad():
            before = run(x)
            model[0].weight.zero_()
        return before, run(x).detach(), model(x).detach()

    compare(dense, program, is_compiled=False, **BFLOAT16)


@pytest.mark.parametrize("is_inside", [False, True])
def test_whole_steps_in_one_autocast_block(is_inside):
    def scenario(wrap):
        model, x = dense()
        steps = torch.autocast("cpu")(wrap(train)) if not is_inside else wrap(torch.autocast("cpu")(train))
        return [loss.detach() for loss in steps(model, model, x)]

    def seeded(wrap):
        torch.manual_seed(0)
        return scenario(wrap)

    got = seeded(lambda fn: treetrace.compile(fn, backend="aot_eager"))
    torch.testing.assert_close(got, seeded(lambda fn: fn), **BFLOAT16)


def test_a_dropout_mask_is_saved_as_bools():
    def make():
        return nn.Sequential(nn.Linear(4, 7), nn.Dropout(), nn.Linear(7, 1)), torch.randn(3, 4)

    run = compare(make, lambda model, run, x: run(x), "inductor")
    loss = run(torch.randn(3, 4))
    dtypes = [x.dtype for x in loss.grad_fn.saved_tensors if x.shape == (3, 7)]
    assert dtypes.count(torch.float32) == 1 and torch.bool in dtypes


class Clipped(torch.autograd.Function):
    """A straight-through estimator. Only its backward uses the mask."""

    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight > 1)
        return weight.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


READERS = {
    "prod": lambda w: w.prod(-1),
    "cumprod": lambda w: w.cumprod(-1),
    "vander": torch.linalg.vander,
    "logsigmoid": F.logsigmoid,
    "logsigmoid module": nn.LogSigmoid(),
    "margin": lambda w: F.multilabel_soft_margin_loss(w[0], torch.eye(3)),
    "max": torch.max,
    "min": lambda w: w[1:].min(),
    "foreach max": lambda w: sum(torch._foreach_max([w[0], w[1]])),
    "kron": lambda w: torch.kron(w[0], w[1]),
    "median": torch.median,
    "nanmedian": torch.nanmedian,
    "pool": lambda w: F.adaptive_max_pool2d(w, 1),
    "mask": Clipped.apply,
}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_backward_that_reads_a_weight_that_is_then_written(backend):
    def fn(weights):
        return sum(read(w).sin().sum() for read, w in zip(READERS.values(), weights))

    def scenario(run):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.rand(2, 3, 3) + 0.5) for _ in READERS]
        loss = run(weights)
        for weight in weights:
            weight.data.copy_(weight.flip(-1) * 0.9)
        return dict(zip(READERS, torch.autograd.grad(loss, weights)))

    compiled = treetrace.compile(fn, backend=backend, background=False)
    torch.testing.assert_close(scenario(compiled), scenario(fn))
    assert {capture.tier for capture in compiled.captures} == {"compiled"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_pass_goes_on_after_a_write_to_indices_that_it_does_not_need(backend):
    def make():
        return nn.Sequential(nn.Embedding(6, 4), nn.Tanh(), nn.Linear(4, 1)), torch.tensor([1, 2, 3])

    def program(model, run, x):
        loss = run(x).sum()
        x.add_(1)
        found = torch.autograd.grad(loss, model[2].weight, retain_graph=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        return found

    compare(make, program, backend)


def gradient_after(convert, wrap, creates):
    torch.manual_seed(0)
    scale, shift, x = (nn.Parameter(torch.randn(2, 3, 4, 4)) for _ in range(3))
    loss = wrap(lambda x: (x * 2 * scale + shift).tanh())(x).sum()
    scale.data, shift.data = convert(scale.data), convert(shift.data)
    return torch.autograd.grad(loss, x, create_graph=creates)


@pytest.mark.parametrize("creates", [False, True])
def test_a_weight_is_given_other_strides_before_the_pass(creates):
    def convert(weight):
        return weight.to(memory_format=torch.channels_last)

    got = gradient_after(convert, lambda fn: treetrace.compile(fn, background=False), creates)
    torch.testing.assert_close(got, gradient_after(convert, lambda fn: fn, creates))


@pytest.mark.parametrize("creates", [False, True])
def test_a_kernel_never_reads_a_weight_as_its_old_dtype(creates):
    with pytest.raises(RuntimeError, match="changed from torch.float32 to torch.float16"):
        gradient_after(torch.Tensor.half, lambda fn: treetrace.compile(fn, background=False), creates)
