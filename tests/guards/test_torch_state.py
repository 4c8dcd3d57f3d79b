"""State of torch that a graph or a compiler could miss: options, patches, shared memory and formulas."""

import contextlib
import copy
import math
import warnings
from unittest import mock

import numpy
import oracle
import pytest
import torch
import torch.nn.functional as F
import treetrace
from torch import nn

WAYS = pytest.mark.parametrize("way", ["trace", "eager", "aot_eager"])


def check(scenario, way, refusable=True):
    if way == "trace":
        return oracle.check(scenario, refusable=refusable)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "treetrace runs a graph")
        wraps = (lambda fn: fn), (lambda fn: treetrace.compile(fn, backend=way))
        oracle.assert_same(*[oracle.seeded(scenario, wrap) for wrap in wraps])


TEXTS = {
    "str": str,
    "field": lambda x: f"{x}",
    "percent": lambda x: "%s" % (x,),  # noqa: UP031
    "format": lambda x: "{}".format(x),  # noqa: UP032
    "in_a_list": lambda x: repr([x]),
}
VALUES = {"tensor": lambda x: x, "its_array": lambda x: x.numpy(), "array": lambda x: numpy.ones(2) / 3}


@pytest.mark.parametrize("way", ["trace", "eager"])
@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("inside", [True, False])
def test_print_options(way, text, value, inside):
    options = torch._tensor_str.printoptions if value == "tensor" else numpy.printoptions

    def show(x):
        with options(precision=1) if inside else contextlib.nullcontext():
            return TEXTS[text](VALUES[value](x))

    def scenario(wrap):
        f, x = wrap(show), torch.tensor([1 / 3])
        first = f(x)
        with options(precision=2):
            return first, f(x)

    check(scenario, way)


def halving(original):
    return lambda x, *args, **kwargs: original(torch.div(x, 2), *args, **kwargs)


SOFTMAX = torch.Tensor.softmax
PATCHES = {
    "method": (torch.Tensor, "softmax", halving, lambda x: x.softmax(-1)),
    "original": (torch.Tensor, "softmax", halving, lambda x: SOFTMAX(x, -1)),
    "beneath_python": (torch.Tensor, "softmax", halving, lambda x: F.softmax(x, -1)),
    "python_method": (torch.Tensor, "norm", halving, lambda x: x.norm()),
    "operator": (torch.Tensor, "__add__", halving, lambda x: x + 1),
    "reflected": (torch.Tensor, "__rsub__", halving, lambda x: 1 - x),
    "index": (torch.Tensor, "__getitem__", halving, lambda x: x[0]),
    "property": (torch.Tensor, "T", lambda old: property(halving(old.__get__)), lambda x: x.T),
    "text": (torch.Tensor, "__repr__", halving, lambda x: repr(x)),
    "another_of_torchs": (
        torch.Tensor,
        "softmax",
        lambda old: torch.Tensor.cumsum,
        lambda x: F.softmax(x, 1),
    ),
    "function": (torch, "relu", halving, lambda x: torch.relu(x) + F.relu(x)),
    "functional": (F, "softmax", halving, lambda x: F.softmax(x, -1)),
    "beneath_functional": (F, "log_softmax", halving, lambda x: nn.LogSoftmax(1)(x)),
    "in_attention": (F, "linear", halving, lambda x: ATTENTION(x, x, x)),
}
ATTENTION = nn.MultiheadAttention(2, 1)


@WAYS
@pytest.mark.parametrize("name", PATCHES)
@pytest.mark.parametrize("warm_up", [0, 2])
def test_a_patch_holds_for_as_long_as_it_is_applied(way, name, warm_up):
    owner, member, make, fn = PATCHES[name]

    def scenario(wrap):
        f, x = wrap(fn), torch.tensor([[1.0, 3.0], [2.0, 7.0]])
        results = [f(x) for _ in range(warm_up)]
        with mock.patch.object(owner, member, make(getattr(owner, member))):
            results += f(x), f(x)
        return results, f(x)

    check(scenario, way, refusable=False)


@WAYS
def test_a_patch_inside_the_call(way):
    def fn(x):
        torch.Tensor.softmax = halving(SOFTMAX)
        try:
            return F.softmax(x, -1), x.softmax(-1)
        finally:
            del torch.Tensor.softmax

    check(lambda wrap: wrap(fn)(torch.tensor([1.0, 3.0])), way)


@pytest.mark.parametrize("way", ["eager", "aot_eager"])
def test_only_the_program_calls_a_patch(way):
    def scenario(wrap):
        calls, original = [], torch.Tensor.__mul__
        with mock.patch.object(torch.Tensor, "__mul__", lambda x, y: calls.append(1) or original(x, y)):
            wrap(lambda x: F.softplus(x * 2).var())(torch.ones(3, 5))
        return calls

    check(scenario, way)


def test_nothing_counts_as_patched_at_first():
    import torch._dynamo
    import torch._inductor.compile_fx  # noqa: F401
    from treetrace.core import _torch

    assert _torch.patches.patched_operations() == ()


PAIRS = {
    "detached": lambda x, y: (x, x.detach()),
    "data": lambda x, y: (x.data, x),
    "view": lambda x, y: (x, x[:1]),
    "detached_view": lambda x, y: (x, x[1:].detach()),
    "computed": lambda x, y: ((z := x * 2), z.detach()),
    "inputs": lambda x, y: (x, y),
    "detached_inputs": lambda x, y: (x.detach(), y.detach()),
    "parameters": lambda x, y: (nn.Parameter(x, False), nn.Parameter(x, False)),
}
COPIES = {
    "deep": copy.deepcopy,
    "shallow": lambda pair: [copy.copy(part) for part in pair],
    "one_memo": lambda pair: (copy.deepcopy(pair[0], memo := {}), copy.deepcopy(pair[1], memo)),
}


@WAYS
@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("how", COPIES)
def test_copies_share_what_the_originals_share(way, pair, how):
    def fn(x, y):
        first, second = COPIES[how](PAIRS[pair](x, y))
        first.add_(1)
        return second * 1

    def scenario(wrap):
        f, x = wrap(fn), torch.ones(2)
        return f(torch.ones(2), torch.ones(2)), f(x, x.detach()), x

    check(scenario, way)


def test_a_deep_copy_of_separate_tensors_is_captured():
    oracle.check(
        lambda wrap: wrap(lambda x, y: copy.deepcopy([x, y, x * 2, x]))(torch.ones(2), torch.ones(2))
    )


SCHEDULE, STRENGTH = {"now": 1.0}, 1.0


def strength():
    return SCHEDULE["now"]


def doubled(gradient):
    return torch.mul(gradient, math.sqrt(4)).to(torch.float32)


def remember(ctx, inputs, output):
    ctx.strength = STRENGTH


FORMULAS = {
    "entry": (lambda ctx, gradient: gradient * SCHEDULE["now"], None),
    "number": (lambda ctx, gradient: gradient * STRENGTH, None),
    "helper": (lambda ctx, gradient: gradient * strength(), None),
    "default": (lambda ctx, gradient, state=SCHEDULE: gradient * state["now"], None),
    "context": (lambda ctx, gradient: gradient * ctx.strength, remember),
    "setting": (lambda ctx, gradient: gradient * (1 + torch.is_anomaly_check_nan_enabled()), None),
    "pure": (lambda ctx, gradient: doubled(gradient), None),
}
LIBRARY = torch.library.Library("torch_state", "FRAGMENT")


def make_op(name, by_library):
    name, (backward, setup) = f"{name}_{by_library:d}", FORMULAS[name]
    if by_library:
        LIBRARY.define(f"{name}(Tensor x) -> Tensor")
        LIBRARY.impl(name, torch.clone, "CPU")
    else:
        torch.library.custom_op(
            f"torch_state::{name}", lambda x: x.clone(), mutates_args=(), schema="(Tensor x) -> Tensor"
        )
    torch.library.register_fake(f"torch_state::{name}", lambda x: torch.empty_like(x))
    torch.library.register_autograd(f"torch_state::{name}", backward, setup_context=setup)
    return getattr(torch.ops.torch_state, name)


OPS = {(name, by_library): make_op(name, by_library) for name in FORMULAS for by_library in (False, True)}


@pytest.mark.parametrize("key", OPS, ids=str)
def test_a_backward_formula_sees_the_state_of_its_pass(key):
    def set_strength(value):
        global STRENGTH
        STRENGTH = SCHEDULE["now"] = value
        torch.set_anomaly_enabled(False, value > 0.75)

    def scenario(wrap):
        step, gradients = wrap(lambda x: OPS[key](x).sum()), []
        for before, after in (1.0, 1.0), (0.25, 0.25), (0.5, 2.0):
            set_strength(before)
            loss = step(x := torch.ones(2, requires_grad=True))
            set_strength(after)
            gradients += torch.autograd.grad(loss, x)
        return gradients

    check(scenario, "aot_eager")


def test_a_self_contained_formula_is_compiled_and_its_helpers_are_guarded(monkeypatch):
    step = treetrace.compile(lambda x: OPS["pure", False](x).sum(), backend="aot_eager")
    x = torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(step(x), x)[0] == 2 and "Compiled" in step(x).grad_fn.name()
    monkeypatch.setitem(globals(), "doubled", lambda gradient: gradient * 3)
    assert torch.autograd.grad(step(x), x)[0] == 3


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result + result if func is torch.sin else result


def on_a_device(x):
    with torch.device("meta"):
        return torch.ones(1).device


GUARDS = contextlib.nullcontext, torch._C.DisableTorchFunctionSubclass, torch._C.DisableTorchFunction
QUESTIONS = {
    "enabled": lambda x: torch._C._is_torch_function_enabled(),
    "all_disabled": lambda x: torch._C._is_torch_function_all_disabled(),
    "state": lambda x: int(torch._C._get_torch_function_state()),
    "has": lambda x: torch.overrides.has_torch_function((x,)),
    "operation": lambda x: torch.sin(x).as_subclass(torch.Tensor),
    "mode": on_a_device,
    "outer_mode": lambda x: torch.ones(1).device,
}


@WAYS
@pytest.mark.parametrize("name", QUESTIONS)
@pytest.mark.parametrize("inner", GUARDS)
def test_overrides_are_off_inside_their_guard(way, name, inner):
    def fn(x):
        with inner():
            return QUESTIONS[name](x)

    def scenario(wrap):
        f, x, results = wrap(fn), torch.ones(2).as_subclass(Doubling), []
        for outer in GUARDS:
            with torch.device("meta") if name == "outer_mode" else contextlib.nullcontext(), outer():
                results.append(f(x))
        return results

    check(scenario, way)


RELAYOUTS = {
    "contiguous": lambda x: x.contiguous(),
    "reshape": lambda x: x.reshape(-1),
    "flatten": lambda x: torch.flatten(x),
}
USES = {
    "identity": lambda x, y: y is x,
    "base": lambda x, y: y._base is None,
    "write": lambda x, y: (y.add_(1).sum(), x * 1),
    "write_back": lambda x, y: (x.add_(1).sum(), y * 1),
    "layout": lambda x, y: (x.is_contiguous(), y.stride()),
    "both": lambda x, y: {"pair": (x, y)},
}


@WAYS
@pytest.mark.parametrize("relayout", RELAYOUTS)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("size", ["data", "automatic", "declared"])
def test_one_row_needs_no_copy(way, relayout, use, size):
    def fn(x):
        columns = (x[x[:, 0] > 0] if size == "data" else x[1:] * 2 if size == "automatic" else x * 2).t()
        return USES[use](columns, RELAYOUTS[relayout](columns))

    def scenario(wrap):
        f, results = wrap(fn), []
        for rows in 4, 3, 2, 1:
            results.append(f(torch.ones(rows, 2)))
            if use == "both":
                results[-1]["pair"][0].add_(1)
                results[-1] = [part.tolist() for part in results[-1]["pair"]]
        return results

    if size != "declared":
        return check(scenario, way)
    shapes = ({0: torch.export.Dim("rows", min=1)},)
    if way == "trace":
        return oracle.check(scenario, refusable=True, dynamic_shapes=shapes)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "treetrace runs a graph")
        got = scenario(lambda fn: treetrace.compile(fn, backend=way, dynamic_shapes=shapes))
    oracle.assert_same(scenario(lambda fn: fn), got)


@WAYS
@pytest.mark.parametrize("as_module", [True, False])
def test_vmap_over_an_ensemble_in_a_tensordict(way, as_module):
    tensordict = pytest.importorskip("tensordict")

    def scenario(wrap):
        params = tensordict.from_modules(nn.Linear(4, 1), nn.Linear(4, 1), as_module=as_module)
        net = nn.Linear(4, 1, device="meta")
        params.data.to_module(net)

        def member(params, x):
            with params.to_module(net):
                return net(x) * (1 + len(params.batch_size))

        step = wrap(lambda x: torch.vmap(member, (0, None))(params, x).square().sum())
        losses = [step(torch.rand(3, 4)) for _ in range(2)]
        return losses, torch.autograd.grad(sum(losses), params["weight"])

    check(scenario, way)


def test_vmap_over_plain_containers_is_still_captured():
    pytest.importorskip("tensordict")
    oracle.check(lambda wrap: wrap(lambda x: torch.vmap(lambda pair: pair["x"] * 2)({"x": x}))(torch.ones(2)))


@WAYS
def test_vmap_that_gives_a_tensordict(way):
    tensordict = pytest.importorskip("tensordict")
    f = torch.vmap(lambda x: tensordict.TensorDict(a=x * 2, batch_size=[]))
    check(lambda wrap: wrap(lambda x: f(x).batch_size)(torch.ones(3, 2)), way)
