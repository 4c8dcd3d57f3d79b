"""A traced module stands in for the module."""

import asyncio
import copy
import functools
import gc
import inspect
import os
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
import treetrace
from torch import nn
from torch.testing import assert_close

compile_ = functools.partial(treetrace.compile, backend="eager")
both = pytest.mark.parametrize("wrap", [treetrace.trace, compile_], ids=["trace", "compile"])
X = torch.linspace(-1, 1, 8).view(4, 2)


def test_apply_reaches_a_traced_submodule():
    head = nn.Linear(4, 4)
    nn.Sequential(treetrace.trace(head)).apply(
        lambda m: isinstance(m, nn.Linear) and nn.init.zeros_(m.weight)
    )
    assert not head.weight.any()


def test_a_traced_sequential_is_a_sequence():
    f = treetrace.trace(nn.Sequential(nn.ReLU(), nn.Tanh()))
    assert len(f) == 2 and type(f[1]) is nn.Tanh and len(list(f)) == 2


def test_a_traced_module_is_parametrised():
    f = nn.utils.parametrizations.weight_norm(treetrace.trace(nn.Linear(4, 4)))
    assert_close(f(torch.ones(2, 4)), F.linear(torch.ones(2, 4), f.weight, f.bias))


def test_a_module_with_a_traced_forward_pickles():
    module = nn.Linear(4, 4)
    module.forward = treetrace.trace(module.forward)
    want = module(torch.ones(4))
    assert_close(pickle.loads(pickle.dumps(module))(torch.ones(4)), want)


def test_a_parent_sees_the_modules_present_state():
    traced, log = treetrace.trace(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))), []
    traced.pop(-1), traced.append(nn.Linear(2, 5))
    traced.register_load_state_dict_post_hook(lambda module, keys: log.append(1))
    parent = nn.Sequential(traced)
    parent.load_state_dict(parent.state_dict())
    assert [len(parameter) for parameter in parent.parameters()] == [2, 2, 5, 5] and log == [1]


def test_copies_keep_hooks_and_cycles():
    module = nn.Linear(2, 2)
    traced = nn.utils.spectral_norm(treetrace.trace(module)).eval()
    module.owner = [traced]
    for twin in copy.deepcopy(traced), pickle.loads(pickle.dumps(traced)):
        assert twin.owner[0] is twin
        assert_close(twin(torch.ones(2)), copy.copy(traced)(torch.ones(2)))


def test_the_modules_own_names_win():
    module = nn.Identity()
    module.reset, module._cache = lambda: "mine", {}
    traced = treetrace.trace(module)
    traced._cache = None
    assert traced.reset() == "mine" and traced(1) == 1


@both
def test_a_wrapper_names_the_class_that_loads_it(wrap):
    """A diffusers pipeline, for one, saves these two names for each of its parts."""
    wrapped = wrap(nn.Linear(2, 2))
    assert getattr(sys.modules[wrapped.__module__], wrapped.__class__.__name__) is nn.Linear


def plain(module):
    return module


def nest(outer=plain, middle=plain, inner=plain):
    return outer(nn.Sequential(middle(nn.Sequential(inner(nn.Linear(2, 2)), nn.BatchNorm1d(2)))))


@both
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "saved, loaded",
    [("outer", "outer"), ("inner", "outer"), ("outer middle inner", "outer"), ("middle inner", "middle")],
)
def test_a_checkpoint_of_torchs_wrapper_loads(wrap, strict, saved, loaded):
    source, target = nest(**dict.fromkeys(saved.split(), torch.compile)), nest(**{loaded: wrap})
    keys = list(state := source.state_dict())
    assert target.load_state_dict(state, strict=strict) == ([], [])
    assert_close(list(target.state_dict().values()), list(state.values()))
    assert list(state) == keys


def test_a_checkpoint_keeps_its_versions_and_the_wrappers_that_the_module_has():
    versions, target = [], nest(outer=compile_, inner=torch.compile)
    target[0][1].register_load_state_dict_pre_hook(lambda *args: versions.append(args[3]["version"]))
    target.load_state_dict(state_dict=nest(outer=torch.compile, inner=torch.compile).state_dict())
    assert versions == [2]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.compiles)]
)
def test_tensors_can_be_swapped_after_calls(backend, grad):
    def run(wrap):
        torch.manual_seed(0)
        model, x = nest(), X.clone()
        wrapped, results = wrap(model), []
        for _ in range(3):
            with torch.set_grad_enabled(grad):
                results.append((loss := wrapped(x).exp().sum()).item())
            if grad:
                loss.backward()
            del loss
            torch.utils.swap_tensors(x, x * 2)
            model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
        return results, wrapped.double().state_dict()

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        assert_close(
            run(functools.partial(treetrace.compile, backend=backend)), run(plain), rtol=1e-3, atol=1e-3
        )
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("way", [treetrace.export, treetrace.capture, treetrace.explain])
def test_tensors_can_be_swapped_after_a_capture(way):
    kept = way(model := nest(), (X,))
    for tensor in (*model.parameters(), *model.buffers()):
        torch.utils.swap_tensors(tensor, copy.deepcopy(tensor))


@pytest.mark.parametrize("wrap", [treetrace.trace, treetrace.compile])
@pytest.mark.parametrize("base, method", [(nn.Module, "forward"), (object, "__call__")])
def test_a_decorated_class_is_a_class(wrap, base, method):
    graphs = []
    made = type("Block", (base,), {method: lambda self, x: x + self.step, "step": 1})
    Block = wrap(backend=lambda graph, _: graphs.append(graph) or graph)(made)

    class Wider(Block):
        step = 2

    assert Block is made and isinstance(Wider(), Block)
    assert_close([Block()(X), copy.deepcopy(Wider())(X)], [X + 1, X + 2])
    assert len(graphs) == 2
    assert_close(treetrace.trace(lambda block: block(X))(Wider()), X + 2)


def test_a_decorated_class_is_traced_past_a_break():
    graphs = []

    @treetrace.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    class Block(nn.Module):
        def forward(self, x):
            return (x.sin() + os.getpid() * 0).cos()

    assert_close(Block()(X), X.sin().cos())
    assert len(graphs) == 2


async def coroutine(x, step=1):
    return x + step


def generator(x, step=1):
    yield x + step


async def async_generator(x, step=1):
    yield x + step


@both
@pytest.mark.parametrize("fn", [coroutine, generator, async_generator, plain])
def test_a_function_keeps_its_kind(wrap, fn):
    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    holder = type("Holder", (), {"plain": fn, "wrapped": wrap(fn)})()
    for wrapped in wrap(fn), wrap(functools.partial(fn)), wrap(holder.plain), holder.wrapped:
        assert [is_kind(wrapped) for is_kind in kinds] == [is_kind(fn) for is_kind in kinds]


def test_compiled_coroutines_and_generators_run():
    async def main():
        return [await compile_(coroutine)(X), *[y async for y in compile_(async_generator)(X)]]

    assert_close([*asyncio.run(main()), *compile_(generator)(X)], [X + 1] * 3)


@both
def test_a_function_keeps_its_attributes(wrap):
    assert wrap(functools.lru_cache(5)(plain)).cache_info().maxsize == 5
    assert not hasattr(wrap(nn.ReLU().forward), "__func__")


@both
@pytest.mark.parametrize("form", ["function", "method", "module", "container", "in place", "class"])
def test_dynamo_traces_through_a_wrapper(wrap, form):
    class Block(nn.Module):
        def forward(self, x):
            return x.relu()

    class Holder:
        method = wrap(lambda self, x: x.relu())

    inner = {
        "function": lambda: wrap(lambda x: x.relu()),
        "method": lambda: Holder().method,
        "module": lambda: wrap(Block()),
        "container": lambda: wrap(nn.Sequential(Block())),
        "in place": lambda: compile_(Block(), inplace=True),
        "class": lambda: wrap(Block)(),
    }[form]()
    outers = [lambda x: inner(x), inner, *[nn.Sequential(inner) for _ in range(isinstance(inner, nn.Module))]]
    for outer in outers:
        torch.compiler.reset()
        assert_close(torch.compile(outer, backend="eager", fullgraph=True)(X), X.relu())


def test_a_capture_that_meets_an_exception_lets_go_of_its_arguments():
    def fail():
        raise KeyError

    def fn(x):
        try:
            fail()
        except KeyError:
            return x + 1

    x = X.clone()
    treetrace.trace(fn)(x)  # The first capture imports much.
    gc.disable()
    try:
        treetrace.trace(fn)(x[:2])  # The view holds its base.
        torch.utils.swap_tensors(x, x * 2)
    finally:
        gc.enable()
