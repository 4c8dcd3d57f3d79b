"""What a compiler or an export would get wrong is corrected or refused."""

import contextlib
import functools
import gc
import math

import numpy as np
import oracle
import pytest
import torch
import torch.utils.checkpoint
import treetrace
from torch import nn
from torch.testing import assert_close


def exported(fn, *args, dynamic=False):
    shapes = ({0: treetrace.Dim.AUTO},) if dynamic else None
    return treetrace.export(fn, tuple(a.clone() for a in args), dynamic_shapes=shapes).module()


def aot(fn, *args):
    return treetrace.trace(fn, backend="aot_eager")


def refused(test):
    """The test asserts what plain Python gives, which the target cannot hold."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        with pytest.raises(treetrace.Unsupported) as caught:
            test(*args, **kwargs)
        assert oracle.is_refusal(caught.value)

    return run


def refused_by_export(test):
    @pytest.mark.parametrize("build", [exported, aot])
    @functools.wraps(test)
    def run(build):
        (refused(test) if build is exported else test)(build)

    return run


both = pytest.mark.parametrize("build", [exported, aot])


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.a, self.b = step, nn.Linear(3, 3), nn.Linear(3, 3)
        self.register_buffer("state", torch.ones(2, 3))

    def forward(self, x):
        return self.step(self, x)


@refused_by_export
def test_write_through_a_chosen_row(build):
    def fn(x):
        row = x[0] if x.sum() > 0 else x[1]
        row.zero_()
        return x + 0

    assert_close(build(fn, torch.ones(2, 3))(torch.ones(2, 3)), fn(torch.ones(2, 3)))


@refused_by_export
def test_write_after_a_loop_of_no_rounds(build):
    def fn(x):
        y = x
        while y.sum() > 100:
            y = y / 2
        y += 1
        return x + 0

    assert_close(build(fn, torch.ones(3))(torch.ones(3)), fn(torch.ones(3)))


def test_delay_line_returns_the_old_buffer():
    def step(self, x):
        old, self.state = self.state, x * 2
        return old

    x = torch.full((2, 3), 5.0)
    assert_close(exported(Stateful(step), x)(x), torch.ones(2, 3))


def test_recurrent_state_can_be_trained():
    def step(self, x):
        y = self.a(self.state) + x
        self.state = y.detach()
        return y

    exported(Stateful(step), torch.ones(2, 3))(torch.ones(2, 3)).sum().backward()


def test_teacher_under_autocast_and_no_grad_gets_no_gradient():
    def step(self, x):
        with torch.autocast("cpu"):
            with torch.no_grad():
                target = self.b(x)
            return self.a(x) + target

    module = exported(Stateful(step), torch.ones(2, 3))
    module(torch.ones(2, 3)).sum().backward()
    assert dict(module.named_parameters())["b.weight"].grad is None


def test_result_under_autocast_and_no_grad_has_no_history():
    def step(self, x):
        with torch.autocast("cpu"), torch.no_grad():
            return self.a(x)

    assert not exported(Stateful(step), torch.ones(2, 3))(torch.ones(2, 3)).requires_grad


def test_log_of_a_dynamic_length():
    def fn(x):
        return x * math.log(len(x))

    assert_close(exported(fn, torch.ones(6), dynamic=True)(torch.ones(6)), fn(torch.ones(6)))


def test_abs_of_a_dynamic_length():
    def fn(x):
        return x * abs(4 - len(x))

    assert_close(exported(fn, torch.ones(6), dynamic=True)(torch.ones(9)), fn(torch.ones(9)))


def test_negative_zero_is_not_zero():
    def fn(x):
        return 1 / x.mul(0.0), 1 / x.mul(-0.0)

    assert_close(exported(fn, torch.ones(2))(torch.ones(2)), fn(torch.ones(2)))


def test_export_reads_dot_data():
    assert_close(exported(lambda x: x.data * 2, torch.ones(2))(torch.ones(2)), torch.full((2,), 2.0))


@refused_by_export
def test_requires_grad_set_inside(build):
    assert build(lambda x: x.requires_grad_() * 2, torch.ones(2))(torch.ones(2)).requires_grad


def test_unused_head_gets_no_gradient():
    model = Stateful(lambda self, x: (self.a(x), self.b(x)))
    aot(model)(torch.ones(2, 3))[0].sum().backward()
    assert model.b.weight.grad is None


def test_numpy_table_with_a_backend():
    def fn(x):
        return x + torch.from_numpy(np.arange(3.0))

    assert_close(aot(fn)(torch.ones(3)), fn(torch.ones(3)))


def test_tensor_of_a_numpy_window_with_a_backend():
    def fn(x):
        return x * torch.tensor(np.hanning(5))

    assert_close(aot(fn)(torch.ones(5)), fn(torch.ones(5)))


def test_backward_reads_state_that_is_set_after_the_forward():
    class Scale(torch.autograd.Function):
        factor = 1.0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * Scale.factor

    x = torch.ones(2, requires_grad=True)
    out = aot(lambda x: Scale.apply(x))(x)
    Scale.factor = 5.0
    out.sum().backward()
    assert x.grad.tolist() == [5, 5]


def test_retain_grad():
    def fn(x):
        hidden = x * 2
        hidden.retain_grad()
        return hidden.sin().sum(), hidden

    loss, hidden = aot(fn)(torch.ones(3, requires_grad=True))
    loss.backward()
    assert hidden.grad is not None


def test_sparse_gradient_stays_sparse():
    bag = nn.EmbeddingBag(10, 3, sparse=True, max_norm=1.0)
    aot(bag)(torch.tensor([[1, 2]])).sum().backward()
    assert bag.weight.grad.is_sparse


def test_a_module_is_frozen_for_one_pass():
    critic = nn.Linear(3, 1)

    def fn(x):
        critic.requires_grad_(False)
        out = critic(x)
        critic.requires_grad_(True)
        return out

    aot(fn)(torch.ones(3, requires_grad=True)).backward()
    assert critic.weight.grad is None and critic.weight.requires_grad


def test_noise_from_a_generator():
    generator = torch.Generator().manual_seed(0)
    want = torch.randn(3, generator=torch.Generator().manual_seed(0))
    assert_close(aot(lambda x: x + torch.randn(3, generator=generator))(torch.zeros(3)), want)


def test_observers_resize_their_buffers():
    from torch.ao import quantization

    def prepared():
        torch.manual_seed(0)
        model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3))
        model.qconfig = quantization.get_default_qat_qconfig()
        return quantization.prepare_qat(model)

    x = torch.randn(5, 4)
    assert_close(aot(prepared())(x), prepared()(x))


@both
def test_storage_offset_is_the_inputs_own(build):
    def fn(x):
        return x.as_strided((2,), (1,), x.storage_offset()) * 1

    base = torch.arange(8.0)
    f = build(fn, base[1:3])
    assert [f(base[i : i + 2]).tolist() for i in (1, 3)] == [[1, 2], [3, 4]]


def test_compilers_learn_which_inputs_are_parameters():
    """CUDA graphs and freezing depend on it."""
    from torch._dynamo.backends.common import aot_autograd

    seen = []

    def spy(graph, _):
        seen.extend(torch._guards.TracingContext.get().fw_metadata.static_input_indices)
        return graph.forward

    with torch.no_grad():
        treetrace.trace(nn.Linear(4, 4), backend=aot_autograd(fw_compiler=spy))(torch.ones(2, 4))
    assert len(seen) == 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: (a * 2, b * 2) if a.sum() > 0 else (a * 3, b * 3),
        lambda a, b: (a.type_as(b).view_as(b) * 2, b * 2),
        lambda a, b: [part * 2 for part in torch.broadcast_tensors(a, b)],
    ],
)
def test_an_unused_result_gives_none_through_shared_nodes(fn):
    a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
    assert torch.autograd.grad(aot(fn)(a, b)[0].sum(), [a, b], allow_unused=True)[1] is None


@refused_by_export
def test_a_write_depends_on_the_layout_that_a_branch_chose(build):
    def fn(x, y):
        z = (y + 1).t() if x > 0 else y * 2
        z.contiguous().add_(1)
        return z * 1

    args = torch.ones(()), torch.zeros(2, 2)
    assert_close(build(fn, *args)(*args), fn(*args))


def test_a_backward_starts_with_outside_state():
    class Scale(torch.autograd.Function):
        factor = 2.0

        @staticmethod
        def forward(ctx, x):
            ctx.settings = Scale
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return Scale.factor * gradient * ctx.settings.factor

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(aot(lambda x: Scale.apply(x))(x), x)[0] == 4


def test_gradient_of_a_result_that_the_graph_uses():
    y, z = aot(lambda a: (y := a * 2, y * y))(torch.ones((), requires_grad=True))
    assert torch.autograd.grad(z + y, y)[0] == 5


def test_an_lstm_learns():
    lstm, x = nn.LSTM(3, 2), torch.randn(4, 2, 3)
    assert_close(*[torch.autograd.grad(fn(x)[0].sum(), lstm.weight_ih_l0) for fn in (aot(lstm), lstm)])


def asserts_in_a_side(x, at):
    if x.sum() > 0:
        if at <= 0:
            raise AssertionError
    return x * 2


def asserts_in_a_round(x, at):
    left = x.detach().sum()
    while left > 1:
        left = left / 2
        if at + left <= 3 * (1 - at):
            raise AssertionError
    return x * 2


@pytest.mark.parametrize("fn", [asserts_in_a_side, asserts_in_a_round])
def test_a_check_stays_in_a_body_whose_results_are_unused(fn):
    traced, x = aot(fn), torch.full((2,), 16.0, requires_grad=True)
    assert_close(traced(x, torch.tensor(1)), x * 2)
    with pytest.raises(AssertionError):
        traced(x, torch.tensor(0))


def on_one_path(x, w):
    return x * w if x.sum() > 0 else x * 2


def written_on_one_path(x, w):
    z = x * 1
    z[0] = on_one_path(x, w)[0]
    return z, w * 2


def unlinked_view(x, w):
    with torch.no_grad():
        return w[:1]


def unlinked_view_beside_its_base(x, w):
    base = w * 2
    with torch.no_grad():
        return base[:1], base


def unlinked_second_view(x, w):
    with torch.no_grad():
        return torch.broadcast_tensors(torch.ones(3, 2), w)[1]


def unlinked_view_beside_one_path(x, w):
    with torch.no_grad():
        view = w[:]
    return on_one_path(x, w) + view


def unlinked_view_of_a_written_tensor(x, w):
    z = x * 1
    z[0] = w[0]
    with torch.no_grad():
        view = z[:]
    return on_one_path(x, w) + view


def repeated_operand(x, w):
    z = on_one_path(x, w)
    return torch.broadcast_tensors(z, z, w)[0] * 1


def written_before_one_path(x, w):
    z = x * 1
    z[0] = w[0]
    return z * 2 if x.sum() > 0 else x * 2


def detached_view(x, w):
    with torch.no_grad():
        views = w[:1].detach(), w[1:].data
    return x * 2, *views


def added_to_every_path(x, w):
    z = x * w
    z += on_one_path(x, w)
    return (z,)


def written_after_a_detach(x, w):
    z = x * 1
    kept = z.detach()
    z[0] = w[0]
    return kept * 2 + x if x.sum() > 0 else x * 2, z


def cast_without_gradients(x, w):
    with torch.no_grad():
        mean = w.float().mean()
    z = x * w
    return (z * mean if x.sum() > 0 else z + mean,)


def cast_result_beside_its_view(x, w):
    z = x * w
    with torch.no_grad():
        same = z.float()
    return same.view(-1), z


def unlinked_view_after_a_branch(x, w):
    with torch.no_grad():
        view = w[:]
    return ((x * 2 if x.sum() > 0 else x * 3) * view,)


def unlinked_view_in_one_result(x, w):
    with torch.no_grad():
        view = w[:]
    return x * view, w * 2


def added_item_by_item(x, w):
    a, b = x * 1, x * 2
    torch._foreach_add_([a, b], [x, w])
    return a * 2 if x.sum() > 0 else x * 2, b * 1


def both_doubled(x, w):
    return torch.utils.checkpoint.checkpoint(lambda a, b: (a * 2, b * 2), x, w, use_reentrant=False)


@pytest.mark.parametrize(
    "fn",
    [
        detached_view,
        added_to_every_path,
        written_after_a_detach,
        cast_without_gradients,
        cast_result_beside_its_view,
        unlinked_view_after_a_branch,
        unlinked_view_in_one_result,
        added_item_by_item,
        both_doubled,
        lambda x, w: (x * w.detach() if x.sum() > 0 else x * 2,),
        lambda x, w: (x * 2 if x.sum() > 0 else x * (w > 0.5),),
    ],
)
def test_a_gradient_that_is_the_same_on_every_path_is_compiled(fn):
    def run(fn):
        inputs = -torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
        results = fn(*inputs)
        return results, torch.autograd.grad(results[0].sum(), inputs, allow_unused=True)

    assert_close(run(aot(fn)), run(fn))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: on_one_path(x, w).type_as(w),
        lambda x, w: torch.broadcast_tensors(on_one_path(x, w), w)[0] * 1,
        lambda x, w: torch._foreach_mul([on_one_path(x, w), w], 2.0)[0],
        written_on_one_path,
        written_before_one_path,
        unlinked_view,
        unlinked_view_beside_its_base,
        unlinked_second_view,
        unlinked_view_beside_one_path,
        unlinked_view_of_a_written_tensor,
        repeated_operand,
        lambda x, w: on_one_path(x, w) + both_doubled(x, w)[0],
    ],
)
def test_a_gradient_that_plain_python_lacks_stays_none(fn):
    def gradients(wrap):
        x, w = torch.full((2,), -1.0, requires_grad=True), torch.ones(2, requires_grad=True)
        results = treetrace.pytree.tree_leaves(wrap(fn)(x, w))
        return [torch.autograd.grad(y.sum(), (x, w), allow_unused=True, retain_graph=True) for y in results]

    oracle.assert_same(gradients(lambda fn: fn), gradients(aot))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_written_input_gets_a_gradient_on_one_path(sign):
    def fn(x, w, out):
        out.copy_(on_one_path(x, w))

    def scenario(wrap):
        x, w, out = (torch.ones(2) * sign).requires_grad_(), torch.ones(2, requires_grad=True), torch.zeros(2)
        wrap(fn)(x, w, out)
        out.sum().backward()
        return out, x.grad, w.grad

    oracle.assert_same(scenario(lambda fn: fn), scenario(aot))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_the_strides_of_a_view_that_becomes_empty(backend):
    def fn(x):
        return x[: x.shape[0] % 2].view(x.shape[1], -1, 1).stride()

    traced = treetrace.trace(fn, dynamic=True, backend=backend)
    for rows in 7, 4:
        assert traced(torch.ones(rows, 5, 6)) == fn(torch.ones(rows, 5, 6))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_write_to_a_view_of_a_saved_tensor_is_noticed(backend):
    def run(fn, writes):
        x = torch.zeros(2, 2, requires_grad=True)
        result = fn(x)
        result.sum().backward(retain_graph=True)
        try:
            (result.mul_(2) if writes else result * 2).sum().backward()
        except RuntimeError as error:
            assert writes and "modified by an inplace operation" in str(error)
        else:
            assert_close(x.grad, torch.full((2, 2), 3.0))

    traced = treetrace.trace(lambda x: x.exp().view(-1), backend=backend)
    for writes in True, False, True:
        run(traced, writes)


def test_a_lazy_zero_gradient_stays_zero_at_an_infinite_slope():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    aot(lambda x: (x - 1).sqrt())(x).sgn().sum().backward()
    assert x.grad.clone().tolist() == [0, 0]


def test_a_function_that_gives_a_part_of_its_operators_results_is_exported():
    bag, args = nn.EmbeddingBag(5, 2), (torch.tensor([1, 2, 4]), torch.tensor([0, 2]))
    assert_close(exported(bag, *args)(*args), bag(*args))


class FirstOnly(torch.autograd.Function):
    gives_both = False
    forward = staticmethod(lambda ctx, a, b: a * b)
    backward = staticmethod(lambda ctx, gradient: (gradient, gradient if FirstOnly.gives_both else None))


def test_none_from_a_function_stays_none_beside_an_unused_result():
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    aot(lambda a, b: (FirstOnly.apply(a, b), b * 2))(a, b)[0].sum().backward()
    assert b.grad is None


def test_none_from_a_function_that_gave_a_gradient_is_not_made_zeros(monkeypatch):
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    monkeypatch.setattr(FirstOnly, "gives_both", True)
    result = aot(lambda a, b: FirstOnly.apply(a, b))(a, b)
    FirstOnly.gives_both = False
    result.sum().backward()
    assert a.grad is not None and b.grad is None


def test_an_unused_result_of_a_selective_checkpoint_gives_no_gradient():
    kept = [torch.ops.aten.sin.default]
    policy = functools.partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, kept)

    def fn(a, b):
        return torch.utils.checkpoint.checkpoint(
            lambda: (a.sin(), b.cos()), use_reentrant=False, context_fn=policy
        )

    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    aot(fn)(a, b)[0].sum().backward()
    assert b.grad is None


@both
def test_an_assertion_without_a_message_is_kept(build):
    def fn(x):
        if x.sum() < 0:
            torch._assert_async(x[0] > 0)
        return x + 1

    run = build(fn, torch.ones(2))
    with pytest.raises(RuntimeError, match="single nonzero value"):
        run(-torch.ones(2))


def test_a_compiler_that_fails_in_inference_mode_leaves_it():
    def backend(module, inputs):
        module.graph.find_nodes(op="call_function", target=torch.sin)[0].target = torch.dot
        module.recompile()
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    def fn(x):
        with torch.inference_mode():
            return torch.sin(x)

    before = str(torch._C._dispatch_tls_local_exclude_set()), str(torch._C._dispatch_tls_local_include_set())
    with pytest.raises(TypeError):
        treetrace.trace(fn, backend=backend)(torch.ones(2))
    gc.collect()
    assert (
        str(torch._C._dispatch_tls_local_exclude_set()),
        str(torch._C._dispatch_tls_local_include_set()),
    ) == before


@pytest.mark.parametrize("op", [torch.linalg.cholesky, torch.linalg.inv, lambda x: torch.linalg.solve(x, x)])
def test_linear_algebra_in_a_branch_still_raises(op):
    def fn(x):
        return op(x) + 1 if x.sum() < 9 else x * 2

    with pytest.raises(torch.linalg.LinAlgError):
        aot(fn)(torch.zeros(2, 2))
    with pytest.raises(torch.linalg.LinAlgError):
        treetrace.compile(fn, backend="aot_eager")(torch.zeros(2, 2))


@pytest.mark.parametrize(
    "formula",
    [
        lambda n: 1 if n * 0.1 * 10 == n else 2,
        lambda n: 1 if n * 0.1 + n * 0.2 > n * 0.3 else 2,
        lambda n: 1 if n * 0.1 * 7 > 7 else 2,
        lambda n: math.ceil(n * 0.1 * 3) - math.ceil(n * 3 * 0.1),
        lambda n: int(n * 0.7 * 10) + int(n * 10 * 0.7) * 1000,
        lambda n: math.copysign(1, (n - 12) * -1.0),
        lambda n: (n * -2.5) % 3,
    ],
)
def test_exported_floats_round_as_pythons_do(formula):
    def fn(x):
        return x * formula(len(x))

    program = exported(fn, torch.ones(12), dynamic=True)
    assert_close(program(torch.ones(12)), fn(torch.ones(12)))
    for size in range(2, 40):
        try:
            result = program(torch.ones(size))
        except (AssertionError, RuntimeError):
            continue
        assert_close(result, fn(torch.ones(size)))


def looks_up(x):
    x[x[0].long() + 7]


def probes_itself(x):
    try:
        x[x[0].long() + 7][0]
    except IndexError:
        return x * 0
    return x + 1


def probes_in_a_helper(x):
    try:
        with torch.no_grad():
            looks_up(x)
    except:  # noqa: E722
        return x * 0
    return x + 1


def suppresses(x):
    with contextlib.suppress(IndexError):
        x[x[0].long() + 7]
        return x + 1
    return x * 0


def probing(probe):
    def fn(x):
        try:
            probe(x)
        except (IndexError, RuntimeError):
            return x * 0
        return x + 1

    return fn


PROBES = [
    lambda x: x[[0, 7]],
    lambda x: x.clone().index_put_((x[0].long() + 7,), x[0]),
    lambda x: x[x[0].long() + 7].add_(1),
    lambda x: torch.quantile(x, x[0] + 3),
    lambda x: (x > 0).sum() + x.long().view(-1),
]


@pytest.mark.parametrize("fn", [probes_itself, probes_in_a_helper, suppresses, *map(probing, PROBES)])
def test_an_unused_operation_still_reaches_its_handler(fn):
    compiled = treetrace.compile(fn, backend="aot_eager")
    for x in torch.full((8, 2), -2.5), torch.zeros(2, 2):
        assert_close(compiled(x), fn(x))


def test_an_unused_operation_in_a_try_is_no_break():
    fn, x = probing(looks_up), torch.zeros(8, 2)
    assert_close(aot(fn)(x), fn(x))


@pytest.mark.parametrize("detach", [torch.detach_, lambda x: x.detach_()])
def test_a_transforms_missing_gradient_is_not_guessed(detach):
    def fn(a, b):
        return torch.vmap(lambda p, q: (p * 2, q * 2))(a, b)[0] + detach(b * 2), a * b

    a, b = (torch.ones(2, requires_grad=True) for _ in "ab")
    treetrace.compile(fn, backend="aot_eager")(a, b)[0].sum().backward()
    assert b.grad is None


@pytest.mark.parametrize("check", [lambda x: torch._assert_async(input=x), torch.ops.aten._assert_async])
def test_every_spelling_of_an_assertion_is_kept(check):
    with pytest.raises(RuntimeError, match="single nonzero value"):
        aot(lambda x: (check(x[0] > 0), x + 1))(-torch.ones(2))


def test_a_partial_pass_beside_an_input_that_requires_grad_but_has_no_edge():
    def run(fn):
        x, y, w = (torch.full((2,), n, requires_grad=True) for n in (1.0, 2.0, 3.0))
        with torch.no_grad():
            view = w[:]
        result = fn(view, x * 1, y * 1).sum()
        return torch.autograd.grad(result, y, create_graph=True), torch.autograd.grad(result, x)

    def fn(view, x, y):
        return view * x.sin() * y.cos()

    assert_close(run(aot(fn)), run(fn))
