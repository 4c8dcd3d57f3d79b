"""Captures handed to compilers give eager's results and gradients, under the compilers' own guards too."""

import copy

import oracle
import pytest
import torch
import treetrace


def run_the_graph(graph_module, example_inputs):
    return graph_module.forward


backends = pytest.mark.parametrize("backend", ["aot_eager", "aot_eager_decomp_partition", run_the_graph])
static_and_dynamic = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def network():
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


@backends
@static_and_dynamic
def test_forward(backend, dynamic):
    def fn(x, scale):
        return {"flat": (x.sin() * scale).reshape(-1), "rows": x.shape[0] + 1, "same": x}

    traced = treetrace.trace(fn, backend=backend, dynamic=dynamic)
    for rows in 3, 5, 7:
        x = torch.randn(rows, 4)
        result = traced(x, 2)
        oracle.assert_same(fn(x, 2), result)
        assert result["same"] is x
    assert len(traced.captures) == (1 if dynamic else 3)
    assert "compile" in traced.captures[0].stats.seconds


@backends
@static_and_dynamic
def test_backward_and_buffers(backend, dynamic):
    def scenario(wrap):
        model, results = network(), []
        traced = wrap(model)
        for rows in 3, 5, 3:
            x = torch.randn(rows, 4, requires_grad=True)
            loss = traced(x).square().mean()
            loss.backward()
            results.append((loss, x.grad, [p.grad.clone() for p in model.parameters()]))
        return results, model

    oracle.check(scenario, backend=backend, dynamic=dynamic)


ARGUMENTS = {
    "apart": lambda base: (base[:4].clone(), base[2:6].clone()),
    "same": lambda base: (base[:4],) * 2,
    "overlapping": lambda base: (base[:4], base[2:6]),
    "shifted": lambda base: (base[:4], base[1:5]),
    "disjoint": lambda base: (base[:4], base[4:]),
}


@backends
@static_and_dynamic
@pytest.mark.parametrize("order", [list, reversed])
def test_a_write_reaches_an_aliased_input(backend, dynamic, order):
    def fn(a, b):
        a.mul_(2)
        return a + b

    def scenario(wrap):
        traced, results = wrap(fn), {}
        for name in order(ARGUMENTS):
            base = torch.arange(8.0)
            a, b = ARGUMENTS[name](base)
            results[name] = traced(a, b), a, b, base
        return results

    oracle.check(scenario, backend=backend, dynamic=dynamic, refusable=bool(dynamic))


def test_a_callable_is_asked_once_for_each_capture():
    seen = []

    def backend(graph_module, example_inputs):
        seen.append((graph_module, [x.shape for x in example_inputs]))
        return lambda x: (x + 100,)

    traced = treetrace.trace(lambda x: x.sin(), backend=backend, dynamic=False)
    assert [traced(torch.zeros(size)).tolist() for size in (2, 2, 3)] == [[100] * 2, [100] * 2, [100] * 3]
    assert [shapes for _, shapes in seen] == [[(2,)], [(3,)]]
    assert [node.target for node in seen[0][0].graph.find_nodes(op="call_method", target="sin")] == ["sin"]


@static_and_dynamic
def test_a_compiler_sees_symbols_only_in_a_dynamic_capture(dynamic):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    sizes = []

    def compiler(graph_module, example_inputs):
        sizes.extend(size for x in example_inputs if isinstance(x, torch.Tensor) for size in x.shape)
        return make_boxed_func(graph_module)

    treetrace.trace(lambda x: x.sin(), backend=aot_autograd(fw_compiler=compiler), dynamic=dynamic)(
        torch.ones(3, 4)
    )
    assert [type(size) for size in sizes] == [torch.SymInt if dynamic else int] * 2


def test_a_backend_must_return_a_callable():
    traced = treetrace.trace(lambda x: x.sin(), backend=lambda graph_module, example_inputs: None)
    with pytest.raises(TypeError, match="not callable"):
        traced(torch.ones(2))
    assert not traced.captures


@pytest.mark.compiles
def test_training_under_inductor_follows_eager():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    x, y = torch.randn(16, 4), torch.randn(16, 1)

    def loss_of(model, x, y):
        return torch.nn.functional.mse_loss(model(x), y)

    def train(loss_of, model):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(10):
            optimizer.zero_grad()
            loss = loss_of(model, x, y)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return losses, model

    traced = treetrace.trace(loss_of, backend="inductor")
    losses, trained = train(traced, copy.deepcopy(model))
    oracle.assert_same(train(loss_of, model), (losses, trained))
    assert losses[-1] < losses[0]
    assert len(traced.captures) == 1


@pytest.mark.compiles
def test_guards_that_inductor_adds_are_on_its_code():
    """Inductor sums up to 4096 floats in a simpler way. The second trace meets its disk cache."""
    short, other, long = torch.rand(100), torch.rand(200), torch.rand(5000)

    def total(x):
        return x.sum()

    for _ in range(2):  # The second time, the code and its guards may come from the disk cache.
        torch.compiler.reset()
        traced = treetrace.trace(total, backend="inductor", dynamic=True, share_blocks=False)
        oracle.assert_same([x.sum() for x in (short, other, long)], [traced(x) for x in (short, other, long)])
        (capture,) = traced.captures
        (unit,) = capture._tiers.schedule.calls_of
        assert len(unit.variants) == 2


def test_a_builtin_is_not_mistaken_for_its_wrapper():
    x = torch.tensor([1.0, 1.0, 2.0])
    traced = treetrace.trace(lambda x: torch.unique_consecutive(x), backend=lambda graph, _: graph.forward)
    assert traced(x).tolist() == [1, 2]


def test_a_graph_names_public_functions():
    capture = treetrace.capture(torch.nn.MaxPool2d(2), (torch.ones(1, 4, 4),))
    assert torch.nn.functional.max_pool2d in [node.target for node in capture.graph_module.graph.nodes]
