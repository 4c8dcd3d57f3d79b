"""torch's rarer higher-order ops, against plain Python."""

import oracle
import pytest
import torch
import treetrace
from torch._higher_order_ops import BaseHOP, InvokeQuant, associative_scan, hints_wrapper, invoke_subgraph
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.base_hop import FunctionWithNoFreeVars

backends = pytest.mark.parametrize("backend", ["eager", "aot_eager"])


class Marked(BaseHOP):
    def __call__(self, subgraph, *operands, scheme):
        return super().__call__(FunctionWithNoFreeVars(subgraph), *operands, scheme=scheme)


marked = Marked("marked_for_a_test")
quantised = InvokeQuant()


@torch.compiler.nested_compile_region
def region(x, w):
    return (x @ w).sin()


def gated(first, second):
    return first[0] * second[0], second[0] * first[1] + second[1]


def product(a, b):
    return (a * b,)


graph = torch.fx.symbolic_trace(product)
PROGRAMS = {
    "generic scan": lambda x, w: sum(associative_scan(gated, (x, x @ w), 0, True, "generic")),
    "pointwise scan": lambda x, w: associative_scan_op(product, [x @ w], ())[0],
    "nested region": lambda x, w: region(region(x, w), w),
    "invoke_subgraph": lambda x, w: (
        x @ w + invoke_subgraph(graph, "product", x.detach(), x.detach().sin())[0]
    ),
    "BaseHOP": lambda x, w: marked(lambda a, b: (a @ b, a.cos()), x, w, scheme="nf4")[0],
    "InvokeQuant": lambda x, w: quantised(FunctionWithNoFreeVars(product), x, x @ w, scheme="nf4")[0],
}


def with_gradients(program):
    def scenario(wrap):
        fn, seen = wrap(program), []
        for _ in range(2):
            x, w = torch.randn(5, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
            seen.append((out := fn(x, w), torch.autograd.grad(out.sum(), (x, w))))
        return seen

    return scenario


@backends
@pytest.mark.parametrize("name", PROGRAMS)
def test_results_and_gradients(name, backend):
    oracle.check(with_gradients(PROGRAMS[name]), backend=backend)


@pytest.mark.parametrize("name", ["generic scan", "nested region"])
def test_export(name):
    inputs = torch.randn(5, 3), torch.randn(3, 3)
    oracle.assert_same(PROGRAMS[name](*inputs), treetrace.export(PROGRAMS[name], inputs).module()(*inputs))


@backends
def test_switch(backend):
    switch = pytest.importorskip("torch._higher_order_ops.switch").switch

    def scenario(wrap):
        fn = wrap(lambda index, x: switch(index, [lambda y: y.sin(), lambda y: y * 2, lambda y: -y], (x,)))
        return [fn(torch.tensor(index), torch.randn(3)) for index in range(-1, 4)]

    oracle.check(scenario, backend=backend, max_captures=1)


def test_an_operator_without_a_handler_is_refused_by_its_name():
    with pytest.raises(treetrace.UnsupportedCall, match="(?s)`hints_wrapper`.*treetrace_speculate_subgraph"):
        treetrace.trace(lambda x: hints_wrapper(torch.sin, (x,), {}, {}))(torch.ones(2))
