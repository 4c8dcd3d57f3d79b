"""`torch.func` and forward-mode differentiation inside a trace, against plain Python."""

import oracle
import pytest
import torch
import treetrace
from torch import func, nn
from torch.autograd import forward_ad


def pulled_twice(model, x):
    value, pull = func.vjp(model, x)
    return value, pull(torch.ones_like(value)), pull(value.detach()), len(pull.__name__)


def pulled_through_trees(model, x):
    def fn(pair, scale):
        return {"sum": model(pair[0]) * scale, "view": pair[1].T}, [x.argmax()]

    value, pull, aux = func.vjp(fn, (x, x * 2), x[0, 0], has_aux=True)
    return pull({name: part * 2 for name, part in value.items()}), aux


def pulled_without_gradients(model, x):
    with torch.no_grad():
        return func.vjp(model, x)[1](x[:, :3])


def pulled_through_dropout(model, x):
    value, pull = func.vjp(lambda x: nn.functional.dropout(model(x)), x)
    return value, pull(value)


def reverse_jacobian(model, x):
    return func.jacrev(model)(x[0])


def reverse_jacobians_in_chunks(model, x):
    def fn(row, power, scale):
        return (model(row) ** power * scale, scale.sin()), row.sum()

    return func.jacrev(fn, (0, 2), has_aux=True, chunk_size=2)(x[0], 2, x[1, :3])


def forward_jacobian(model, x):
    return func.jacfwd(lambda a, b: (model(a * b), a + 1), 1, has_aux=True)(x[0], x[1])


def hessians_of_a_batch(model, x):
    return func.vmap(func.hessian(lambda row: model(row).square().sum()))(x)


def jacobian_by_the_weights(model, x):
    weights = dict(model.named_parameters())
    return func.jacrev(lambda weights: func.functional_call(model, weights, (x[0],)))(weights)


def hessian_vector_product(model, x):
    return func.jvp(func.grad(lambda x: model(x).square().sum()), (x,), (x.cos(),))


def pushed_with_aux(model, x):
    return func.jvp(lambda x: (model(x), {"top": x.argmax()}), (x,), (x.cos(),), has_aux=True)


def jacobian_penalty(model, x):
    func.jacrev(model)(x[0]).square().sum().backward()


def dual_numbers(model, x):
    with forward_ad.dual_level():
        value, slope = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))
        none = forward_ad.unpack_dual(model(x)).tangent
    return value, slope, none, forward_ad.unpack_dual(value).tangent


def dual_numbers_then_backward(model, x):
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent
    slope.square().sum().backward()


PROGRAMS = (
    pulled_twice,
    pulled_through_trees,
    pulled_without_gradients,
    pulled_through_dropout,
    reverse_jacobian,
    reverse_jacobians_in_chunks,
    forward_jacobian,
    hessians_of_a_batch,
    jacobian_by_the_weights,
    hessian_vector_product,
    pushed_with_aux,
    jacobian_penalty,
    dual_numbers,
    dual_numbers_then_backward,
)


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("fn", PROGRAMS)
def test_a_transform_is_captured(fn, backend):
    def scenario(wrap):
        model, wrapped = network(), wrap(fn)
        results = [wrapped(model, torch.randn(5, 4)) for _ in range(3)]
        learning = [
            leaf for leaf in torch.utils._pytree.tree_leaves(results) if getattr(leaf, "grad_fn", None)
        ]
        if learning:
            sum(leaf.square().sum() for leaf in learning).backward()
        return results, [parameter.grad for parameter in model.parameters()]

    # There, the offsets of the chunks are tensors.
    is_refusable = oracle.TORCH < (2, 13) and (fn, backend) == (reverse_jacobians_in_chunks, "aot_eager")
    oracle.check(scenario, backend=backend, refusable=is_refusable)


def test_a_pullback_that_leaves_the_call_is_a_break():
    def fn(x):
        return func.vjp(torch.sin, x)[1]

    x = torch.rand(3)
    with pytest.raises(treetrace.Unsupported) as caught:
        treetrace.trace(fn)(x)
    assert oracle.is_refusal(caught.value)
    oracle.assert_same(fn(x)(x), treetrace.compile(fn, backend="aot_eager")(x)(x))


def test_a_dual_level_is_left_on_an_error():
    def fn(x, index):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward_ad.make_dual(x, x).index_select(0, index)).tangent

    traced, x = treetrace.trace(fn), torch.rand(2)
    for _ in range(3):
        with pytest.raises(IndexError):
            traced(x, torch.tensor([9]))
        oracle.assert_same(fn(x, torch.tensor([1])), traced(x, torch.tensor([1])))


def test_a_break_inside_a_dual_level_keeps_the_tangents():
    def fn(x):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x + 1).sin()
            torch._dynamo.graph_break()
            return forward_ad.unpack_dual(dual * 2).tangent

    x = torch.rand(2)
    oracle.assert_same(fn(x), treetrace.compile(fn, backend="aot_eager")(x))


def forces(model, x):
    x = x.detach().requires_grad_()
    energy = model(x).square().sum()
    return energy, -torch.autograd.grad(energy, x, create_graph=True)[0]


def forces_of_an_argument(model, x):
    with torch.enable_grad():
        (slope,) = torch.autograd.grad(model(x.requires_grad_(True)).exp().sum(), x)
    return slope


def curvature(model, x):
    x = (x + 1).detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return slope * 2, torch.autograd.grad(slope.sum(), x, retain_graph=True)[0]


def functional_forces(model, x):
    return func.grad(lambda x: model(x).square().sum())(x)


def straight_through(model, x):
    return func.grad(lambda x: (model(x).detach() * model(x)).sum())(x)


def constant_slope(model, x):
    x = x.detach().requires_grad_()
    y = model(x).tanh()
    (slope,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    return torch.autograd.grad((y * slope[:, :3]).sum(), x, create_graph=True)[0]


def constant_pull(model, x):
    pull = func.vjp(lambda x: model[0](x).tanh(), x)[1]
    return pull(pull(x, create_graph=False)[0])


def detached_twice(model, x):
    return func.grad(lambda x: (model(x).detach().float().detach() * model(x) ** 2).sum())(x)


class Running(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn, self.model = fn, network()

    def forward(self, x):
        return self.fn(self.model, x)


@pytest.mark.parametrize(
    "fn",
    [
        forces,
        forces_of_an_argument,
        curvature,
        functional_forces,
        straight_through,
        constant_slope,
        constant_pull,
        detached_twice,
        pulled_twice,
        reverse_jacobian,
        forward_jacobian,
    ],
)
def test_a_derivative_is_exported(fn, tmp_path):
    if fn in (reverse_jacobian, forward_jacobian):
        oracle.skip_on_old_torch("the program cannot be loaded")
    module, rows = Running(fn), {"x": {0: torch.export.Dim("rows", min=3)}}
    program = treetrace.export(module, (torch.randn(5, 4),), dynamic_shapes=rows)
    torch.export.save(program, tmp_path / "program.pt2")
    x = torch.randn(7, 4)

    def outcome(run):
        result = run(x.clone())
        learning = [
            leaf for leaf in torch.utils._pytree.tree_leaves(result) if getattr(leaf, "grad_fn", None)
        ]
        loss = sum(leaf.square().sum() for leaf in learning)
        return result, learning and torch.autograd.grad(loss, list(run.parameters()), materialize_grads=True)

    oracle.assert_same(outcome(module), outcome(torch.export.load(tmp_path / "program.pt2").module()))
    torch.testing.assert_close(program.run_decompositions().module()(x.clone()), module(x.clone()))


def test_a_gradient_through_a_function_is_not_exported():
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, gradient: gradient * 3)

    def fn(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad((Rounded.apply(x) + x).sum(), x)[0]

    with pytest.raises(treetrace.Unsupported, match="only the forward"):
        treetrace.export(fn, (torch.ones(2),))
