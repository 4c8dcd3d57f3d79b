"""An exported program gives plain Python's value and gradient, or raises."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
import treetrace
from exporting import check_function, reloaded
from torch import nn
from torch.testing import assert_close

X = torch.linspace(-1, 2, 6).view(2, 3)
W = torch.linspace(0, 1, 9).view(3, 3)
LOUD = RuntimeError, AssertionError, IndexError
DYNAMIC = ({0: treetrace.Dim("rows", min=2), 1: treetrace.Dim("columns", min=2)},)


def forms(program):
    return [made.module() for made in (program, reloaded(program), program.run_decompositions())]


def quietly_exported(fn, *args, **options):
    with warnings.catch_warnings(action="ignore"):
        return treetrace.export(fn, args, **options)


@pytest.mark.parametrize("shapes", [None, DYNAMIC])
@pytest.mark.parametrize("other", [X.byte(), X.double(), X[..., None], X.to_sparse()])
def test_another_kind_of_input_raises(other, shapes):
    def fn(x):
        return x * x.dim() * x.element_size()

    for module in forms(treetrace.export(fn, (X,), dynamic_shapes=shapes)):
        assert_close(module(X), fn(X))
        with pytest.raises(LOUD):
            module(other)


def test_another_device_raises():
    for module in forms(treetrace.export(lambda x: x * x.is_meta, (X.to("meta"),))):
        with pytest.raises(LOUD):
            module(X)


def written_copy(x):
    x.contiguous().add_(1)
    return x.sum()


def written_operand(x):
    y = x * 2
    flat = y.reshape(-1)
    y.add_(1)
    return flat


def written_in_a_branch(x):
    y = x.sin()
    if y.sum() > 0:
        flat = (z := y * 2).flatten()
        flat.zero_()
        return z.sum()
    return y.sum()


def others(x):
    return x.t().contiguous().t(), x.repeat(1, 2)[:, :3], x.repeat_interleave(2, 1)[:, ::2]


@pytest.mark.parametrize("shapes", [None, DYNAMIC])
@pytest.mark.parametrize(
    "fn",
    [
        written_copy,
        written_operand,
        written_in_a_branch,
        lambda x: x + (x * 2).is_contiguous(),
        lambda x: x * x.stride(0),
        lambda x: x.contiguous().as_strided((2,), (1,)) * 1,
    ],
)
def test_strides_that_matter_are_asserted(fn, shapes):
    program = treetrace.export(fn, (X.clone(),), dynamic_shapes=shapes)
    for place, module in enumerate(forms(program)):
        for x in X, *[torch.rand(4, 5)] * bool(shapes):
            assert_close(module(x.clone()), fn(x.clone()))
        for other in others(X)[: 2 if place == 2 else 3]:
            with pytest.raises((*LOUD, ValueError)):
                module(other)


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("shapes", [None, DYNAMIC])
def test_the_examples_own_strides_are_taken(place, shapes):
    def fn(x):
        return x + x.is_contiguous()

    modules = forms(treetrace.export(fn, (others(X)[place],), dynamic_shapes=shapes))
    for module in modules:
        assert_close(module(others(X)[place]), X)
    for module in modules[:2]:
        with contextlib.suppress(RuntimeError):
            assert_close(module(X), fn(X))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.contiguous().view(-1) * 2,
        lambda x: (x * 2).reshape(-1).relu_(),
        lambda x: x.to(torch.float32).add_(1),
        lambda x: x + F.linear(x, W).is_contiguous(),
        lambda x: F.linear(x, W).contiguous().relu_(),
    ],
)
def test_strides_that_make_no_difference_are_taken(fn):
    program = treetrace.export(fn, (X.clone(),))
    for module in program.module(), reloaded(program).module():
        for mine, theirs in zip(others(X), others(X)):
            assert_close(module(mine), fn(theirs))


class Snap(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


class Reverse(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.view_as(x))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda ctx, gradient: gradient * 5)


class WithSigns(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, x):
        ctx.mark_non_differentiable(signs := x.sign())
        return x * scale, signs

    backward = staticmethod(lambda ctx, gradient, _: (None, gradient))


@pytest.mark.parametrize("example", ["learns", "does not learn", "no_grad"])
@pytest.mark.parametrize(
    "part",
    [
        Snap.apply,
        Reverse.apply,
        lambda x: Snap.apply(x).add_(1),
        lambda x: Doubled.apply(x * 1),
        lambda x: WithSigns.apply(W[0], x)[0],
        lambda x: Snap.apply(x) if x.sum() > 0 else x * 2,
    ],
)
def test_a_backward_pass_through_a_function_raises(part, example):
    def fn(x):
        return x + part(x)

    with torch.set_grad_enabled(example != "no_grad"):
        program = quietly_exported(fn, X.clone().requires_grad_(example == "learns"))
    for module in forms(program):
        assert_close(result := module(x := X.clone().requires_grad_()), fn(x))
        with pytest.raises(RuntimeError, match="derivative"):
            torch.autograd.grad(result.sum(), x)


def test_a_function_under_vmap_is_refused_or_raises():
    def fn(x):
        return x + torch.vmap(Reverse.apply)(x)

    with pytest.raises((RuntimeError, treetrace.Unsupported)):
        quietly_exported(fn, X).module()(X.clone().requires_grad_()).sum().backward()


def test_gradients_that_need_no_function_are_right():
    def fn(x, y):
        return (Snap.apply(y) * x + WithSigns.apply(2, x)[1] + Snap.apply(x.detach())).sum()

    x = X.clone().requires_grad_()
    for module in forms(quietly_exported(fn, x, X * 2))[:2]:
        assert_close(torch.autograd.grad(module(x, X * 2), x), torch.autograd.grad(fn(x, X * 2), x))


def test_a_write_goes_through_a_functions_view():
    def fn(x):
        Reverse.apply(y := x * 2).add_(1)
        return y

    check_function(fn, [(X,)])


def switched_on(program):
    module = program.module()
    for node in module.graph.nodes:
        if "dropout" in str(node.target):
            node.update_arg(2, True)
    module.recompile()
    return module


class Dropping(nn.Module):
    def __init__(self, fn, **options):
        super().__init__()
        self.fn, self.drop = fn, nn.Dropout(0.5, **options)

    def forward(self, x):
        return self.fn(self.drop, x * 1)


@pytest.mark.parametrize(
    "model",
    [
        Dropping(lambda drop, x: drop(x).relu()),
        Dropping(lambda drop, x: drop(x)),
        Dropping(lambda drop, x: drop(x) + x + drop(drop(x))),
        Dropping(lambda drop, x: drop(x).add_(1)),
        Dropping(lambda drop, x: drop(x) + (drop(x) is W)),
        Dropping(lambda drop, x: drop(x) + x, inplace=True),
        Dropping(lambda drop, x: F.alpha_dropout(x, 0.5, drop.training) + x),
    ],
)
def test_an_inactive_dropout_can_be_switched_on(model):
    program = treetrace.export(model.eval(), (X,))
    for module in forms(program):
        assert_close(module(X), model(X))
    results = []
    for run in switched_on(program), model.train():
        torch.manual_seed(0)
        results.append(run(X))
    assert_close(*results)


@pytest.mark.parametrize(
    "fn",
    [
        lambda drop, x: x + (drop(x) is x),
        lambda drop, x: x + len({drop(x), x}),
        lambda drop, x: (drop(x).add_(1), x)[1],
        lambda drop, x: (drop(x), x.add_(1))[0],
        lambda drop, x: (drop(x.t()).reshape(3, 2).add_(1), x)[1],
        lambda drop, x: (drop(x).unsqueeze_(0), x)[1],
        lambda drop, x: (drop(x), x.unsqueeze_(0))[0],
        lambda drop, x: drop(x) if x.sum() > 0 else x + 1,
    ],
)
def test_an_inactive_dropout_gives_its_operand(fn):
    check_function(Dropping(fn).eval(), [(X,), (-X,)])


def assuming(x):
    return F.dropout(Snap.apply(x), training=False) + x.is_contiguous()


@pytest.mark.parametrize("shapes", [None, DYNAMIC])
def test_onnx_takes_the_assertions(shapes):
    pytest.importorskip("onnxruntime")
    made = torch.onnx.export(treetrace.export(assuming, (X,), dynamic_shapes=shapes), verbose=False)
    assert_close(made(X)[0], assuming(X))
    assert {node.op_type for node in made.model.graph} == {"Round", "Add"}


@pytest.mark.compiles
def test_aot_inductor_takes_the_assertions(tmp_path):
    path = treetrace.aot_compile(assuming, (X,), path=tmp_path / "made.pt2", dynamic_shapes=DYNAMIC)
    assert_close(torch._inductor.aoti_load_package(path)(W), assuming(W))
