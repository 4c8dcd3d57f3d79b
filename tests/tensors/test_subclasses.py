"""Tensor subclasses and `flex_attention`, against plain Python."""

import copy

import oracle
import pytest
import torch
import treetrace
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from treetrace import plugin_api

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


class Scaled(torch.Tensor):
    """A wrapper with a setting, and no protocol for flattening."""

    def __new__(cls, raw, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, raw.shape, dtype=raw.dtype, device=raw.device)
        made.raw, made.scale = raw, scale
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.t.default:
            return Scaled(args[0].raw.t(), args[0].scale)
        return func(
            *[arg.raw * arg.scale if isinstance(arg, Scaled) else arg for arg in args], **kwargs or {}
        )


class AdmitsScaled:
    @treetrace.hookimpl
    def treetrace_tensor_kind(self, cls):
        if cls is Scaled:
            return plugin_api.TensorKind(
                lambda tensor: (["raw"], tensor.scale), lambda parts, scale, *_: Scaled(parts["raw"], scale)
            )


def test_a_plugin_admits_a_kind_of_tensor():
    def scenario(wrap):
        fn = wrap(lambda w, x: (x @ w.t(), w.t().scale, w.t().raw))
        return [fn(Scaled(torch.randn(2, 3), scale), torch.randn(4, 3)) for scale in (2.0, 2.0, 3.0)]

    oracle.check(scenario, plugins=[AdmitsScaled()])
    with pytest.raises(treetrace.Unsupported, match="treetrace_tensor_kind"):
        scenario(treetrace.trace)


def written(x, y):
    x.add_(y)
    return x.a * 2


def written_through_a_part(x, y):
    doubled = x * 2
    doubled.a.mul_(3)
    return doubled + y


def written_through_the_whole(x, y):
    ones = torch.ones(4)
    TwoTensor(ones, y).mul_(2)
    return ones.tolist(), y + 0


def accumulated(x, y):
    total = x * 2
    total += y
    total[0] = 1
    return total


WITH_WRAPPERS = {
    "made": lambda x, y: (TwoTensor(y, y * 2) * x).sin(),
    "made and returned": lambda x, y: TwoTensor(y + 1, y + 2),
    "parts": lambda x, y: ((z := x * y).a + z.b, z.a is z.a, hasattr(z, "missing")),
    "several results": lambda x, y: (x.chunk(2), torch.max(x * y, 0).values),
    "nested": lambda x, y: (TwoTensor(x, x * 2) + y).b,
    **{fn.__name__: fn for fn in (written, written_through_a_part, written_through_the_whole, accumulated)},
}


def parts_of(value):
    if isinstance(value, tuple):
        return list(map(parts_of, value))
    return [parts_of(value.a), parts_of(value.b)] if isinstance(value, TwoTensor) else value


@pytest.mark.parametrize("name", WITH_WRAPPERS)
def test_wrappers_are_made_taken_apart_and_written(name):
    def scenario(wrap):
        fn, seen = wrap(WITH_WRAPPERS[name]), []
        for _ in range(3):
            x, y = TwoTensor(torch.randn(4), torch.randn(4)), torch.randn(4)
            seen.append(parts_of((fn(x, y), x, y)))
        return seen

    oracle.check(scenario)
    compiled = oracle.seeded(scenario, lambda fn: treetrace.compile(fn, backend="aot_eager"))
    oracle.assert_same(oracle.seeded(scenario, lambda fn: fn), compiled)


@pytest.mark.parametrize("program", [copy.deepcopy, lambda x: (x._version, x.add_(1)._version)])
def test_what_belongs_to_the_wrapper_object(program):
    def scenario(wrap):
        fn = wrap(lambda x: program(x))
        return [parts_of(fn(TwoTensor(torch.randn(2), torch.randn(2)))) for _ in range(2)]

    oracle.check(scenario, refusable=True)


@pytest.mark.parametrize(
    "program",
    [
        lambda a, b: a.is_same_size(b),
        lambda a, b: a.shape == b.shape,
        lambda a, b: (a * 2).offsets() is b.offsets(),
    ],
)
def test_jagged_tensors_that_come_to_share_their_offsets(program):
    def scenario(wrap):
        fn, offsets = wrap(program), torch.tensor([0, 1, 3])
        first = torch.nested.nested_tensor_from_jagged(torch.ones(3, 2), offsets)
        others = [
            torch.nested.nested_tensor_from_jagged(torch.ones(3, 2), o) for o in (offsets.clone(), offsets)
        ]
        return [fn(first, other) for other in others]

    oracle.check(scenario, refusable=True)


def test_the_context_of_a_wrapper_is_guarded_by_type():
    def scenario(wrap):
        fn = wrap(lambda w: w.t().scale)
        return [fn(Scaled(torch.ones(2, 2), scale)) for scale in (1, 1.0, True)]

    oracle.check(scenario, plugins=[AdmitsScaled()])


@backends
def test_a_subclass_is_made_by_its_constructor(backend):
    def scenario(wrap):
        fn = wrap(lambda x: (Plain(x) + 1, torch.Tensor._make_subclass(Plain, x * 2)))
        return [fn(torch.randn(3)) for _ in range(2)]

    oracle.check(scenario, backend=backend)


@backends
def test_flex_attention(backend):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def scenario(wrap):
        slopes, mask = torch.rand(2), create_block_mask(lambda b, h, q, k: q >= k, None, None, 8, 8, "cpu")
        fn = wrap(lambda x: flex_attention(x, x, x, lambda s, b, h, q, k: s + slopes[h] * (k - q), mask))
        return [fn(torch.randn(1, 2, 8, 16)) for _ in range(2)]

    oracle.check(scenario, backend=backend)


def test_torch_reads_a_list_subclass_without_its_iterator():
    class Marked(torch.Tensor):
        pass

    class Backwards(list):
        def __iter__(self):
            return reversed(self)

    def fn(a, b):
        with torch._C.DisableTorchFunctionSubclass():
            return torch.cat(Backwards([a, b]))

    parts = [torch.full((1,), n).as_subclass(Marked) for n in (1.0, 2.0)]
    assert treetrace.trace(fn)(*parts).tolist() == [1, 2]


def test_whether_a_subclass_is_copied_depends_on_the_data():
    class Marked(torch.Tensor):
        def contiguous(self):
            return super().contiguous()

    def fn(x, mask):
        y = x[mask].t().as_subclass(Marked)
        return y.contiguous() is y

    compiled = treetrace.compile(fn, backend="eager")
    for mask in torch.tensor([[True, True], [True, False]]):
        assert compiled(torch.zeros(2, 2), mask) == fn(torch.zeros(2, 2), mask)
