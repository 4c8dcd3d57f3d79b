"""Compiled code serves a call only once it has agreed with the eager tier."""

import copy
import functools
import warnings

import gradient_programs
import oracle
import pytest
import torch
import torch.nn.functional as F
import treetrace
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.compilers import nop
from torch.autograd import grad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from treetrace.core.tiers import piece_graph, random_draws, units

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def nothing_has_been_reported():
    units._reported.clear()
    piece_graph.forget_units()


def planting(forward=None, backward=None):
    """A checked backend that swaps operators, by these tables, in the two halves."""

    def swapping(table):
        def compiler(module, inputs):
            for node in module.graph.nodes:
                node.target = (table or {}).get(node.target, node.target)
            module.recompile()
            return make_boxed_func(module)

        return compiler

    halves = aot_autograd(fw_compiler=swapping(forward), bw_compiler=swapping(backward))

    def planted(module, inputs):
        return halves(module, inputs)

    planted.wants_tiers = True
    return planted


def waiting(fn, backend="aot_eager", **options):
    return treetrace.compile(fn, backend=backend, background=False, **options)


def one_warning(record):
    (found,) = [found for found in record if "treetrace" in str(found.message)]
    assert found.filename == __file__ and str(found.message).count("\n") < 4
    return str(found.message)


def test_right_code_is_put_in_force(recwarn):
    compiled, x = waiting(lambda x: x.sin() * 2, planting()), torch.rand(5)
    assert_close(compiled(x), x.sin() * 2)
    assert compiled.captures[0].tier == "compiled" and not recwarn


def test_a_wrong_forward_is_caught(recwarn):
    compiled, x = (
        waiting(lambda x: x.sin() * 2, planting({aten.sin.default: aten.tanh.default})),
        torch.rand(5),
    )
    for _ in range(3):
        assert_close(compiled(x), x.sin() * 2)
    assert compiled.captures[0].tier == "eager" and "values of result 0" in one_warning(recwarn)


def test_a_wrong_backward_is_caught(recwarn):
    compiled = waiting(lambda x: x.sin() * 2, planting(backward={aten.cos.default: aten.cosh.default}))
    x = torch.rand(5, requires_grad=True)
    assert_close(grad(compiled(x).sum(), x)[0], x.cos() * 2)
    assert "gradient of input 0" in one_warning(recwarn)


def test_a_wrong_write_is_caught(recwarn):
    def fn(x, y):
        x.sub_(y)
        return y.sin()

    x, y = torch.ones(5), torch.rand(5)
    waiting(fn, planting({aten.sub.Tensor: aten.add.Tensor}))(x, y)
    assert_close(x, 1 - y)
    assert "input 0" in one_warning(recwarn)


def test_a_write_that_the_program_does_not_make_is_caught(recwarn):
    x = torch.ones(5)
    assert_close(
        waiting(lambda x: x.sin() * 2, planting({aten.sin.default: aten.sin_.default}))(x), x.sin() * 2
    )
    assert_close(x, torch.ones(5))
    assert "input 0" in one_warning(recwarn)


def test_a_wrong_alias_is_mended():
    x = torch.ones(5)
    copied, _ = waiting(lambda x: (x.clone(), x.sin()), planting({aten.clone.default: aten.alias.default}))(x)
    copied.zero_()
    assert_close(x, torch.ones(5))


def test_only_the_wrong_piece_stays_eager(recwarn):
    def fn(x, y):
        return (x * 2).sin(), (y * 2).cos()

    compiled = waiting(fn, planting({aten.sin.default: aten.tanh.default}))
    x, y = (torch.rand(5, requires_grad=True) for _ in "xy")
    assert_close(compiled(x, y), fn(x, y))
    assert compiled.captures[0].tier == "compiled" and "1 of 2 pieces" in str(treetrace.status(compiled))


def test_symbolic_code_is_checked_again_at_a_smaller_size(recwarn):
    def wrong_when_small(x):
        return x.sin() + (len(x) < 4)

    compiled = waiting(lambda x: x.sin() * 2, planting({aten.sin.default: wrong_when_small}), dynamic=True)
    for size in 9, 10, 11, 12, 13, 3:
        x = torch.rand(size)
        assert_close(compiled(x), x.sin() * 2)
    assert "differs" in one_warning(recwarn)


@pytest.mark.parametrize("half", ["forward", "backward"])
def test_code_that_raises_leaves_the_call_eager(half, recwarn):
    def fail(*args):
        raise ValueError("\n".join(["cannot"] * 1000))

    compiled = waiting(lambda x: x.sin() * 2, planting(**{half: {aten.mul.Tensor: fail}}))
    x = torch.rand(5, requires_grad=True)
    assert_close(grad(compiled(x).sum(), x)[0], x.cos() * 2)
    assert "cannot" in one_warning(recwarn)


@pytest.mark.compiles
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rounding_raises_no_alarm(dtype):
    def ill_conditioned(x):
        shifted = x + 100
        return (shifted * shifted).mean(1) - shifted.mean(1) ** 2, (x.softmax(1) * 1e3).sum(0).sin()

    compiled = waiting(ill_conditioned, "inductor")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "treetrace")
        compiled(torch.randn(64, 256).to(dtype))
    assert compiled.captures[0].tier == "compiled"


@pytest.mark.compiles
def test_compiled_code_makes_the_draws_of_plain_python():
    def fn(x):
        return F.dropout(x.sin(), 0.5) + torch.randn_like(x) * torch.rand(x.shape[1]), torch.randperm(5)

    compiled, x, results = waiting(fn, "inductor"), torch.rand(4, 40), []
    for function in fn, compiled:
        torch.manual_seed(0)
        results.append([function(x), function(x), torch.rand(2)])
    assert_close(*results)
    assert compiled.captures[0].tier == "compiled"


@pytest.mark.compiles
@pytest.mark.parametrize("threads", [1, 2])
def test_a_bad_index_in_a_later_call_raises_and_changes_nothing(threads):
    def fn(table, index, seen):
        rows = F.embedding(index, table).sin()
        seen.add_(1)
        return rows.sum(1)

    table, index, seen = torch.rand(10, 64), torch.randint(10, (4096,)), torch.zeros(())
    torch.set_num_threads(threads)
    try:
        compiled = waiting(fn, "inductor")
        compiled(table, index, seen)
        assert compiled.captures[0].tier == "compiled"
        for bad in 10, -1:
            index[7] = bad
            with pytest.raises(IndexError):
                compiled(table, index, seen)
    finally:
        torch.set_num_threads(1)
    assert seen == 1


calls_of_the_custom_op = []


@torch.library.custom_op("treetrace_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    calls_of_the_custom_op.append(1)
    return x + 1


counted.register_fake(torch.empty_like)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_custom_op_runs_once_though_its_graph_is_checked_or_fails(backend):
    def fn(x, index):
        try:
            return counted(x.sin() * 2).cos()[index] * 2
        except IndexError:
            return x

    compiled, x = waiting(fn, backend), torch.rand(3)
    for index in 1, 7, 7, 2:
        calls_of_the_custom_op.clear()
        got = compiled(x, torch.tensor([index]))
        assert len(calls_of_the_custom_op) == 1
        assert_close(got, fn(x, torch.tensor([index])))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.compiles)])
def test_each_state_of_a_rollout_is_a_tensor_of_its_own(backend):
    cell = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())

    @torch.no_grad()
    def rollout(state):
        states = []
        for _ in range(8):
            state.add_(cell(state))
            states.append(state.clone())
        return states

    x = torch.rand(2, 4)
    assert_close(waiting(rollout, backend, share_blocks=True)(x.clone()), rollout(x.clone()))


def test_a_backend_that_folds_weights_gets_no_shared_blocks():
    def folding(module, inputs):
        weights = {place: x for place, x in enumerate(inputs) if isinstance(x, nn.Parameter)}
        return lambda *given: module(*[weights.get(place, x) for place, x in enumerate(given)])

    blocks = [nn.Sequential(*[nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4)]) for _ in range(8)]
    model, x = nn.Sequential(*blocks), torch.rand(2, 4)
    assert_close(treetrace.compile(model, backend=folding)(x), model(x))


def network():
    torch.manual_seed(0)
    layers = nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.25), nn.Linear(8, 1), nn.Softplus()
    return nn.Sequential(*layers)


def gradient_penalty(model, x):
    (slope,) = grad(model(x).sum(), x, create_graph=True)
    slope.square().sum().backward()
    return slope


def third_derivative(model, x):
    out = model(x)
    for _ in range(3):
        (out,) = grad(out.square().sum(), x, create_graph=True)
    return out


def batched_gradients(model, x):
    return grad(model(x), x, torch.eye(4).unsqueeze(2), is_grads_batched=True)


def forward_mode(model, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
        return torch.autograd.forward_ad.unpack_dual(model(dual)).tangent


def under_autocast(model, x):
    out = model(x)
    with torch.autocast("cpu"):
        return grad(out.sum(), x)


def deterministically(model, x):
    out = model(x)
    torch.use_deterministic_algorithms(True)
    try:
        return grad(out.sum(), x)
    finally:
        torch.use_deterministic_algorithms(False)


def hessian(model, x):
    return torch.autograd.functional.hessian(lambda x: model(x).sum(), x)


PASSES = (
    gradient_penalty,
    third_derivative,
    batched_gradients,
    forward_mode,
    under_autocast,
    deterministically,
    hessian,
)


@pytest.mark.parametrize("unusual", PASSES)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_an_unusual_pass_after_ordinary_steps(unusual, backend):
    plain, results = network(), []
    if unusual is third_derivative:  # torch's batch norm has none.
        del plain[1]
    compiled = waiting(copy.deepcopy(plain), backend)
    for model in plain, compiled:
        torch.manual_seed(0)
        x = torch.randn(4, 3, requires_grad=True)
        for _ in range(3):
            model(x).sum().backward()
        assert model is plain or compiled.captures[0].tier == "compiled"
        found = [unusual(model, x) for _ in range(12)]
        results.append([found, [p.grad for p in model.parameters()], list(model.buffers()), torch.rand(1)])
    assert_close(*results, rtol=1e-3, atol=1e-3)


def test_second_derivatives_that_are_the_rule_are_compiled():
    before, compiled = set(units.all_units), waiting(network(), planting())
    for _ in range(12):
        gradient_penalty(compiled, torch.randn(4, 3, requires_grad=True))
    compiled_units = [unit for unit in set(units.all_units) - before if unit.is_compiled]
    assert any(node.differentiates for unit in compiled_units for node in unit.core.graph.nodes)


@pytest.mark.parametrize("refill", [torch.Tensor.zero_, lambda batch: batch.numpy().fill(0)])
def test_refilling_a_batch_before_the_pass_changes_no_gradient(refill):
    weight = torch.rand(3, requires_grad=True)

    def fn(batch):
        return ((batch + 1) * weight).sin().sum()

    compiled, gradients = waiting(fn), []
    for function in fn, compiled, compiled:
        loss = function(batch := torch.arange(3.0))
        refill(batch)
        gradients += grad(loss, weight)
    assert_close(gradients[1:], gradients[:1] * 2)


def test_a_metric_that_is_not_a_number_spoils_no_gradient():
    weight = torch.zeros(3, requires_grad=True)
    loss, _ = waiting(lambda x: ((x * weight).sum(), (x * weight).sqrt().sum()))(torch.ones(3))
    loss.backward()
    assert_close(weight.grad, torch.ones(3))


def test_gradients_arrive_layer_by_layer():
    blocks = [nn.Sequential(*[nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4)]) for _ in range(8)]
    model, order = nn.Sequential(*blocks), []
    x = torch.rand(2, 4, requires_grad=True)
    loss = waiting(model)(x).sum()
    blocks[-1][-1][0].weight.register_post_accumulate_grad_hook(lambda _: order.append("last layer"))
    x.register_hook(lambda _: order.append("input"))
    loss.backward()
    assert order == ["last layer", "input"]


def perceptron():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1))


def gradients_of(model):
    return [parameter.grad for parameter in model.parameters()]


def a_hook_on_a_view(wrap, x):
    model = perceptron()

    def fn(x):
        (flat := x.flatten(1)).register_hook(torch.neg)
        return model(flat).sum()

    wrap(fn)(x.view(3, 2, 2)).backward()
    return x.grad


def columns_that_are_returned(wrap, x):
    model = perceptron()
    out, _, time = wrap(lambda x: (model(torch.cat(parts := [x[:, :2], x[:, 2:]], 1)), *parts))(x)
    return grad(out.sum(), time)


def a_second_derivative_through_a_result(wrap, x):
    hidden = wrap(perceptron()[:4])(x)
    (slope,) = grad(hidden.sum(), x, create_graph=True)
    return grad(slope.square().sum(), hidden)


def a_residual_in_place_and_a_penalty(wrap, x):
    block = wrap(nn.Sequential(nn.ReLU(), nn.Linear(4, 4)))

    def residual(x):
        hidden = x * 2
        hidden += block(hidden)
        return hidden.tanh().sum()

    losses = residual(x), torch.utils.checkpoint.checkpoint(residual, x, use_reentrant=False)
    return [grad(loss, x, create_graph=True) for loss in losses]


def weights_that_are_frozen_or_thawed_before_the_pass(wrap, x):
    model = perceptron()
    model[0].requires_grad_(False)
    out = wrap(model)(x).sum()
    model.requires_grad_(True)[2].requires_grad_(False)
    (slope,) = grad(out, x, create_graph=True)
    model.requires_grad_(True)
    slope.square().sum().backward()
    return gradients_of(model)


def two_towers_with_a_pass_each(wrap, x):
    towers = perceptron(), perceptron()
    out = wrap(lambda x: towers[0](x).sum() + towers[1](x).sum())(x)
    found = [grad(out, list(tower.parameters())) for tower in towers]
    with pytest.raises(RuntimeError, match="second time"):
        grad(out, list(towers[1].parameters()))
    return found


def a_history_that_saves_nothing(wrap, x):
    out = wrap(lambda x: torch.cat([x + 1, x - x[0]]))(x)
    return [grad(out.sum(), x) for _ in range(2)]


def a_jacobian_by_vmap(wrap, x):
    out = wrap(perceptron())(x)
    return torch.vmap(lambda seed: grad(out, x, seed, retain_graph=True))(torch.randn(5, 3, 1))


def an_argument_of_a_checkpoint_that_is_overwritten(wrap, x):
    norm, batch = nn.BatchNorm1d(4), x.detach().clone()
    out = wrap(lambda batch: torch.utils.checkpoint.checkpoint(norm, batch, use_reentrant=False).sin())(batch)
    batch.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()
    return out


@pytest.mark.parametrize(
    "case",
    [
        a_hook_on_a_view,
        columns_that_are_returned,
        a_second_derivative_through_a_result,
        a_residual_in_place_and_a_penalty,
        weights_that_are_frozen_or_thawed_before_the_pass,
        two_towers_with_a_pass_each,
        a_history_that_saves_nothing,
        a_jacobian_by_vmap,
        pytest.param(
            an_argument_of_a_checkpoint_that_is_overwritten,
            marks=pytest.mark.skipif(oracle.TORCH < (2, 13), reason="torch does not notice the write"),
        ),
    ],
)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.compiles)])
def test_autograd_sees_what_it_sees_in_plain_python(case, backend):
    def scenario(wrap):
        return case(wrap, torch.randn(3, 4, requires_grad=True))

    wrap = functools.partial(waiting, backend=backend)
    oracle.assert_same(oracle.seeded(scenario, lambda fn: fn), oracle.seeded(scenario, wrap))


def test_shared_code_never_leads_a_pass_into_an_input_that_it_detaches():
    weight = torch.ones(3, requires_grad=True)

    def step(x, with_a_pass):
        hidden = (x * weight).sin()
        scale = hidden.sum().item()
        if with_a_pass:
            (hidden * scale).sum().backward()
        return (hidden.detach() * weight).cos(), scale

    compiled = waiting(step)
    for with_a_pass in False, True:
        assert_close(*[grad(fn(torch.ones(3), with_a_pass)[0].sum(), weight) for fn in (compiled, step)])


def test_a_pass_from_a_detached_tensor_leaves_its_history_whole():
    weight = torch.ones(3, requires_grad=True)

    def step(x):
        hidden = x * 2
        hidden[1:].zero_()
        (weight * hidden.detach()).sum().backward()
        return hidden

    x = torch.ones(3, requires_grad=True)
    assert_close(*[grad(fn(x).sum(), x) for fn in (waiting(step), step)])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_model_in_evaluation_draws_nothing_and_checks_its_labels(mode, recwarn):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 3), nn.BatchNorm1d(3)).eval()

    def loss(x, labels):
        return F.cross_entropy(model(x), labels)

    compiled = waiting(loss)
    with mode():
        x, labels, state = torch.rand(5, 4), torch.tensor([0, 1, 2, 1, 0]), torch.get_rng_state()
        assert_close(compiled(x, labels), loss(x, labels))
        assert torch.equal(state, torch.get_rng_state())
        with pytest.raises(IndexError):
            compiled(x, labels + 1)
    (unit,) = compiled.captures[0]._tiers.schedule.calls_of
    assert unit.is_compiled and unit.core.validates and not recwarn


def straight_through(x):
    rounded = x.sin().round().detach()
    rounded += x - x.detach()
    return rounded


def write_to_a_copy(gapped, index):
    gapped.mul_(2)
    gapped.contiguous().add_(1)
    return gapped[index] + 1


def write_then_read(first, second, index):
    first.add_(1)
    return second[index] * 2


def overlapping_arrays():
    array = torch.zeros(8).numpy()
    return torch.from_numpy(array[:4]), torch.from_numpy(array[2:6]), torch.tensor([0, 1])


@pytest.mark.parametrize(
    "fn, make",
    [
        (straight_through, lambda: [torch.ones(3, requires_grad=True)]),
        (write_to_a_copy, lambda: (torch.ones(6)[::2], torch.tensor([0, 1]))),
        (write_then_read, overlapping_arrays),
        (lambda x: F.dropout(x.sin() * 2, 1.0) + 1, lambda: [torch.ones(8)]),
    ],
)
def test_the_graph_around_compiled_code_changes_nothing(fn, make, recwarn):
    def seen(function):
        torch.manual_seed(0)
        return function(*(inputs := make())), inputs, torch.rand(())

    oracle.assert_same(seen(fn), seen(waiting(fn)))
    assert not recwarn


def test_a_draw_that_the_program_does_not_make_is_caught(recwarn, monkeypatch):
    monkeypatch.setattr("threading.active_count", lambda: 1)
    drawing = planting({aten.sin.default: lambda x: (torch.rand(()), x.sin())[1]})
    x, state = torch.ones(5), torch.get_rng_state()
    assert_close(waiting(lambda x: x.sin() * 2, drawing)(x), x.sin() * 2)
    assert "random draws" in one_warning(recwarn) and torch.equal(state, torch.get_rng_state())


def test_a_float_that_kernels_treat_apart_runs_eagerly(recwarn):
    compiled, x = (
        waiting(lambda x, p: torch.div(other=p, input=x.clamp(max=p) ** p)),
        torch.tensor([1, -torch.inf]),
    )
    for p in 0.3, 0.7, 0.5:
        assert_close(compiled(x, p), x.clamp(max=p) ** p / p, equal_nan=True)
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(x, 1e40)
    assert not recwarn


def test_a_checkpoint_meets_a_more_general_capture_in_its_second_run():
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4))
    batches = torch.rand(3, 4), torch.rand(5, 4)

    def gradients(fn):
        loss = sum(torch.utils.checkpoint.checkpoint(fn, x, use_reentrant=False).sin().sum() for x in batches)
        return grad(loss, list(model.parameters()))

    assert_close(gradients(waiting(model)), gradients(model))


def test_a_result_in_another_layout_is_mended(recwarn):
    compiled = waiting(
        lambda x: x.sin() * 2, planting({aten.mul.Tensor: lambda x, n: (x * n).T.contiguous().T})
    )
    assert (
        compiled(torch.ones(3, 4)).is_contiguous() and compiled.captures[0].tier == "compiled" and not recwarn
    )


@pytest.mark.parametrize("seed", [2871, 2925, 3060, 3377])
def test_data_that_a_pass_reads_is_overwritten(seed):
    assert gradient_programs.check(seed)


@pytest.mark.parametrize("mask", [None, "causal", "bool", "float"])
def test_attention_with_dropout_is_compiled_and_makes_the_same_draws(mask, recwarn):
    def attend(query, key, given):
        options = {"is_causal": True} if mask == "causal" else {"attn_mask": given, "scale": 0.3}
        return F.scaled_dot_product_attention(
            query.transpose(1, 2), key, key * 2, dropout_p=0.4, **options
        ).sin()

    def seen(fn, length):
        torch.manual_seed(0)
        query, key = (
            torch.rand(2, 3, 2, 8, requires_grad=True),
            torch.rand(2, 2, length, 8, requires_grad=True),
        )
        scores = torch.rand(3, length) * torch.tensor([[1], [0], [1]])
        result = fn(query, key, {"bool": scores > 0.3, "float": scores}.get(mask))
        return result, grad(result.sum(), (query, key)), torch.rand(())

    compiled = waiting(attend)
    for length in 4, 5, 6:
        assert_close(seen(compiled, length), seen(attend, length))
    (unit,) = compiled.captures[0]._tiers.schedule.calls_of
    assert (
        random_draws.attention in [node.target for node in unit.core.graph.nodes]
        and unit.is_compiled
        and not recwarn
    )


def test_a_patched_function_is_called_only_where_the_program_calls_it(monkeypatch, recwarn):
    def where(*args, original=torch.where):
        calls.append(len(args))
        return original(*args) + 1

    def fn(x):
        return F.leaky_relu(x).nan_to_num() * torch.where(x > 0, x, x * 2)

    monkeypatch.setattr(torch, "where", where)
    calls, x, compiled = [], torch.randn(7, 3), waiting(fn)
    assert_close(compiled(x), fn(x))
    assert (
        calls == [3, 3] and torch.where is where and compiled.captures[0].tier == "compiled" and not recwarn
    )


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("backend", [lambda module, inputs: module.forward, aot_autograd(fw_compiler=nop)])
def test_a_believed_backend_gets_reads_of_data_and_wrappers(backend, learns, recwarn):
    def fn(x, pair):
        total, (rows,) = x.sin().sum().item(), torch.where(x > 0.5)
        best = x.argmax().item()
        return x[x > 0.2].exp() * total, x[rows] + best, F.one_hot(rows, 9), (pair * 2).cos().a

    def noting(module, inputs):
        seen.extend(str(node.target) for node in module.graph.nodes)
        return backend(module, inputs)

    seen, compiled = [], treetrace.trace(fn, backend=noting)
    for size in 5, 5, 7:
        x, pair = torch.rand(size, requires_grad=learns), TwoTensor(torch.ones(2), torch.zeros(2))
        assert_close(compiled(x, pair), fn(x, pair))
    assert "item" in seen and any("wrapped_cos" in name or "_as_target" in name for name in seen)
    assert not [said for said in recwarn if "treetrace" in str(said.message)]


def test_a_backend_may_write_to_an_input_that_has_a_history():
    def fn(x):
        x[0] = x[1] * 3
        return x * 2

    compiled = treetrace.compile(fn, backend=aot_autograd(fw_compiler=nop))
    for size in 2, 3:
        x = torch.rand(size, requires_grad=True)
        assert_close(*[grad(f(x * 1).sum(), x) for f in (compiled, fn)])


def test_the_forward_of_a_function_is_compiled():
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0.5).float().sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    compiled, x = waiting(lambda x: Spike.apply(x)), torch.rand(5, requires_grad=True)
    assert_close(*[(y := f(x), grad(y.sum(), x)) for f in (compiled, Spike.apply)])
    assert compiled.captures[0].tier == "compiled" and torch.is_grad_enabled()


def test_a_product_with_a_vector_is_compiled():
    compiled = waiting(nn.Sequential(nn.Linear(4, 4, bias=False), nn.GELU()))
    compiled(torch.ones(4))
    (unit,) = compiled.captures[0]._tiers.schedule.calls_of
    assert len(unit.core.graph.nodes) == 2


def test_a_patch_beneath_an_operator_of_the_users_is_kept(monkeypatch):
    library = torch.library.Library("patched", "FRAGMENT")
    library.define("squash(Tensor x) -> Tensor")
    library.impl("squash", lambda x: torch.sigmoid(x), "CompositeImplicitAutograd")
    monkeypatch.setattr(torch, "sigmoid", lambda x, original=torch.sigmoid: original(x) + 5)
    with warnings.catch_warnings(action="ignore"):
        assert waiting(lambda x: torch.ops.patched.squash(x * 2) + x)(torch.zeros(1)) == 5.5
