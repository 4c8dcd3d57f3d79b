"""Tensor subclasses and `flex_attention`, against plain Python."""

import oracle
import pytest
import torch
import treetrace
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

backends = pytest.mark.parametrize("backend", ["eager", "aot_eager"])


class Plain(torch.Tensor):
    pass


class Logged(torch.Tensor):
    log = []

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.log.append(func.__name__)
        return super().__torch_function__(torch.sigmoid if func is torch.tanh else func, types, args, kwargs)


class Derived(Logged):
    pass


def mixed(model, x):
    y = model(x).as_subclass(Derived)
    y.tag = x.shape
    x.add_(1)
    return torch.cat([x * 2, y]), y, x.t().is_contiguous(), len(x), sum(x)


@backends
@pytest.mark.parametrize("cls", [Plain, Logged])
def test_torch_function_is_inlined(cls, backend):
    def scenario(wrap):
        model, seen = nn.Sequential(nn.Linear(3, 3, bias=False).requires_grad_(False), nn.Tanh()), []
        fn = wrap(mixed if cls is Logged else lambda model, x: (model(x), x.as_subclass(torch.Tensor)))
        for _ in range(3):
            x = torch.randn(2, 3).as_subclass(cls)
            Logged.log.clear()
            results, log = fn(model, x), list(Logged.log)
            seen.append((log, x.tolist(), results, vars(results[1])))
        return seen

    oracle.check(scenario, backend=backend)


def gradients_through(make, unwrap):
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
        fn, results = wrap(model), []
        for rows in 2, 2, 3:
            results.append(unwrap(fn(make(rows))))
            results[-1].sum().backward()
        return results, [unwrap(p.grad) if type(p.grad) is TwoTensor else p.grad for p in model.parameters()]

    return scenario


@backends
def test_gradients_reach_through_a_subclass(backend):
    scenario = gradients_through(
        lambda rows: torch.randn(rows, 3).as_subclass(Plain), lambda out: out.as_subclass(torch.Tensor)
    )
    oracle.check(scenario, backend=backend)


def test_a_jagged_batch():
    def make(rows):
        return torch.nested.nested_tensor([torch.randn(rows, 3), torch.randn(4, 3)], layout=torch.jagged)

    oracle.check(gradients_through(make, lambda out: out.values()))


@backends
def test_a_wrapper_stays_one_operand(backend):
    def scenario(wrap):
        fn = wrap(lambda x, y: (x @ y).relu() * x.shape[0])
        outs = [fn(TwoTensor(torch.randn(n, 3), torch.randn(n, 3)), torch.ones(3, 2)) for n in (2, 2, 4)]
        return [(out.a, out.b) for out in outs]

    oracle.check(scenario, backend=backend)


def test_a_write_to_a_wrapper_is_a_break():
    def fn(x):
        return x.add_(1) * 2

    with pytest.raises(treetrace.Unsupported, match="in place"):
        treetrace.trace(fn)(TwoTensor(torch.ones(2), torch.ones(2)))
    assert treetrace.compile(fn, backend="eager")(TwoTensor(torch.ones(2), torch.zeros(2))).b.tolist() == [
        2,
        2,
    ]


@backends
def test_flex_attention(backend):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def scenario(wrap):
        slopes, mask = torch.rand(2), create_block_mask(lambda b, h, q, k: q >= k, None, None, 8, 8, "cpu")
        fn = wrap(lambda x: flex_attention(x, x, x, lambda s, b, h, q, k: s + slopes[h] * (k - q), mask))
        return [fn(torch.randn(1, 2, 8, 16)) for _ in range(2)]

    oracle.check(scenario, backend=backend)
