"""An `autograd.Function` under `torch.func` and forward mode, against plain Python."""

import oracle
import pytest
import torch
import treetrace
from torch import func
from torch.autograd import forward_ad

SETTINGS = {"slope": 3.0}


class Cubed(torch.autograd.Function):
    """Its rules are not the true derivatives, so a result shows which were used."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, weight, scale=2):
        return x**3 * weight * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, weight, ctx.scale = inputs
        ctx.save_for_backward(x, weight, output)
        ctx.save_for_forward(x, weight, output)

    @staticmethod
    def backward(ctx, gradient):
        x, weight, output = ctx.saved_tensors
        return gradient * x.sin() * weight * ctx.scale, gradient * output, None

    @staticmethod
    def jvp(ctx, along_x, along_weight, _):
        x, _, output = ctx.saved_tensors
        return along_x * x.cos() + along_weight * output


class Sorted(torch.autograd.Function):
    forward = staticmethod(lambda x: tuple(x.sort()))
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.mark_non_differentiable(output[1]))
    backward = staticmethod(lambda ctx, gradient, _: gradient * 5)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda x: x.view_as(x))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_forward(x)
        return x.round()

    jvp = staticmethod(lambda ctx, tangent: tangent * ctx.saved_tensors[0])
    vjp = staticmethod(lambda ctx, gradient: gradient * 7)


def total(weight):
    return lambda x: Cubed.apply(x, weight).sum()


def without_gradients(x, weight):
    with torch.no_grad():
        return func.jvp(lambda x: Cubed.apply(x * 2, weight), (x,), (x + 1,))


def in_a_dual_level(x, weight):
    with forward_ad.dual_level():
        primal, tangent = forward_ad.unpack_dual(Rounded.apply(forward_ad.make_dual(x * weight, x + 1)))
        return primal, tangent, tangent.requires_grad, forward_ad.unpack_dual(Rounded.apply(x)).tangent


PROGRAMS = {
    "grad": lambda x, w: func.grad(total(w))(x),
    "one tensor twice": lambda x, w: func.grad(lambda x: Cubed.apply(x, x, 3).sum())(x),
    "second order": lambda x, w: func.grad(lambda x: func.grad(total(w))(x).square().sum())(x),
    "vjp": lambda x, w: func.vjp(Cubed.apply, x, w)[1](x),
    "jvp": lambda x, w: func.jvp(Cubed.apply, (x, w), (w, x)),
    "jacrev": lambda x, w: func.jacrev(Cubed.apply)(x, w),
    "jacfwd": lambda x, w: func.jacfwd(Cubed.apply)(x, w),
    "hessian": lambda x, w: func.hessian(total(w))(x),
    "vmap": lambda x, w: func.vmap(Cubed.apply)(x, w),
    "for each example": lambda x, w: func.vmap(func.grad(Cubed.apply, 1))(x, w),
    "two results": lambda x, w: func.grad(lambda x: (Sorted.apply(x)[0] * w).sum())(x),
    "a view": lambda x, w: func.grad(lambda x: (Reversed.apply(x) * w).sum())(x),
    "without gradients": without_gradients,
    "dual level": in_a_dual_level,
    "vjp for backward": lambda x, w: Rounded.apply(x * w),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_its_own_rules_are_used(name):
    def scenario(wrap):
        weight, wrapped = torch.rand(3, requires_grad=True), wrap(PROGRAMS[name])
        results = [wrapped(torch.rand(3), weight) for _ in range(3)]
        leaves = torch.utils._pytree.tree_leaves(results)
        if learning := [leaf for leaf in leaves if getattr(leaf, "grad_fn", None)]:
            sum(leaf.square().sum() for leaf in learning).backward()
        return results, weight.grad

    oracle.check(scenario)
    wraps = (lambda fn: fn), (lambda fn: treetrace.compile(fn, backend="aot_eager"))
    oracle.assert_same(*[oracle.seeded(scenario, wrap) for wrap in wraps])


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_function_is_mapped_where_nothing_learns(backend):
    fn, args = PROGRAMS["vmap"], (torch.rand(3), torch.rand(3))
    torch.testing.assert_close(treetrace.trace(fn, backend=backend)(*args), fn(*args))
    torch.testing.assert_close(treetrace.export(fn, args).module()(*args), fn(*args))


@pytest.mark.parametrize(
    "made", [torch.sin, torch.clone, torch.Tensor.contiguous, torch.Tensor.float, torch.sin_, torch.detach]
)
def test_whether_a_result_is_its_operand_is_right_or_refused(made):
    def mapped(x):
        return func.vmap(lambda row: row * (made(row) is row))(x.clone())

    def looped(x):
        x = x.clone()
        while x.sum() < 100:
            x = x + 1 + (x is made(x))
        return x

    for fn in mapped, looped:
        x = torch.rand(2, 3) if made is not torch.sin_ else torch.full((2, 3), 50.0)
        try:
            torch.testing.assert_close(treetrace.trace(fn)(x), fn(x))
        except treetrace.Unsupported:
            assert fn is looped or made not in (torch.sin, torch.clone)


class Configured(Reversed):
    backward = staticmethod(lambda ctx, gradient: gradient * SETTINGS["slope"])


class Counted(Reversed):
    @staticmethod
    def backward(ctx, gradient):
        SETTINGS["calls"] = 1
        return gradient


def changes_what_backward_reads(x):
    SETTINGS["slope"] = 4.0
    return func.grad(lambda x: Configured.apply(x).sum())(x)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (changes_what_backward_reads, "follows a change"),
        (func.grad(lambda x: Counted.apply(x).sum()), "backward"),
        (func.grad(lambda x: Rounded.apply(x).sum()), "setup_context"),
        (func.vmap(Reversed.apply), "generate its rule"),
        (lambda x: func.grad(total(x))(x.detach()).sum().backward(), "backward pass goes through"),
    ],
)
def test_what_cannot_be_followed_is_refused(fn, words):
    with pytest.raises(treetrace.Unsupported, match=words):
        treetrace.trace(fn)(torch.rand(3, requires_grad=True))
    assert SETTINGS == {"slope": 3.0}


def reading(read):
    return type("Reading", (Reversed,), {"backward": staticmethod(lambda ctx, gradient: read(gradient))})


def between_vjp_and_pull(function, x, change):
    pull = func.vjp(function.apply, x)[1]
    change()
    return pull(x)


ROUTES = {
    "backward": lambda function, x, change: (change(), torch.autograd.grad(function.apply(x).sum(), x)),
    "grad": lambda function, x, change: (change(), func.grad(lambda x: function.apply(x).sum())(x)),
    "vjp": between_vjp_and_pull,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_backward_never_sees_stale_state(route):
    def scenario(wrap):
        step = 0

        def change():
            nonlocal step
            step += 1

        wrapped, function = wrap(ROUTES[route]), reading(lambda gradient: gradient * step)
        return [wrapped(function, torch.ones(2, requires_grad=True), change) for _ in range(3)]

    oracle.check(scenario, refusable=True)


def test_a_side_effect_in_a_recorded_backward_is_found():
    def scenario(wrap):
        log = []
        function = reading(lambda gradient: (torch.is_grad_enabled() and log.append(1)) or gradient)
        return wrap(lambda x: (func.grad(lambda x: function.apply(x).sum())(x), len(log)))(torch.ones(2))

    oracle.check(scenario, refusable=True)


class Asking(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * (2 if ctx.needs_input_grad[0] else 3))


class Comparing(torch.autograd.Function):
    forward = staticmethod(lambda x: x)
    backward = staticmethod(lambda ctx, gradient: gradient * ctx.slope)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.slope = 2.0 if inputs[0] is output else 7.0


def hooked_after_vmap(x):
    y = func.vmap(torch.sin)(x)
    y.register_hook(lambda gradient: gradient * 5)
    return y


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: Asking.apply(func.grad(lambda x: (x * 2).sum())(x)) * x,
        func.grad(lambda x: (Comparing.apply(x) * x).sum()),
        hooked_after_vmap,
    ],
)
def test_what_differs_between_levels_is_not_guessed(fn):
    def scenario(wrap):
        x = torch.ones(2, requires_grad=True)
        return torch.autograd.grad(wrap(fn)(x).sum(), x)

    oracle.check(scenario, refusable=True)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_step_that_clears_its_gradients_first_goes_through_a_function(backend):
    def scenario(wrap):
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            Reversed.apply(model(x)).sum().backward()
            optimizer.step()

        wrapped = wrap(step)
        return [wrapped(torch.rand(2)) for _ in range(3)], model

    oracle.check(scenario, backend=backend)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_backward_never_sees_a_stale_tensor(backend):
    def scenario(wrap):
        scale = torch.ones(1)
        function = reading(lambda gradient: gradient * scale)
        wrapped = wrap(lambda x: (scale.mul_(2), torch.autograd.grad(function.apply(x).sum(), x))[1])
        return [wrapped(torch.ones(2, requires_grad=True)) for _ in range(3)]

    oracle.check(scenario, backend=backend, refusable=backend != "eager")
