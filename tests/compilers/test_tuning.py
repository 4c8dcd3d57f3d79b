"""The tuned tier: candidates, weights that are built in, static sizes and whole graphs."""

import contextlib
import copy
import ctypes
import gc
import os
import sys
import time
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
import treetrace
from torch import nn
from torch.testing import assert_close
from treetrace.core.tiers import tuning
from treetrace.core.tiers.target import Target
from treetrace.plugin_api import NeedsWeights
from treetrace.plugins.backends.prepared_weights import _Bound

needs_page_map = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def any_gain_counts(only_this_tests_captures, monkeypatch):
    """Every candidate counts as faster, since a test must not depend on timing."""
    monkeypatch.setattr(tuning, "_LEAST_GAIN", 0)


def as_it_is(module, inputs):
    return module.forward


as_it_is.wants_tiers = True


class Entering:
    def __init__(self, **backends):
        self.backends = backends

    @treetrace.hookimpl
    def treetrace_candidates(self):
        return self.backends


class BuildingIn:
    """A candidate whose code goes stale unless it is prepared again."""

    def __init__(self):
        self.prepared = self.served = 0

    def __call__(self, module, inputs):
        nodes = module.graph.find_nodes(op="placeholder")
        places = [place for place, node in enumerate(nodes) if node.meta["is_weight"]]

        def prepare(*weights):
            self.prepared += 1

            def code(*others):
                self.served += 1
                fixed, others = dict(zip(places, weights)), iter(others)
                return module(*[fixed[x] if x in fixed else next(others) for x in range(len(nodes))])

            return code

        return NeedsWeights(places, prepare) if places else None


def warmed(compiled, *args, rounds=3):
    for _ in range(rounds):
        for _ in range(4):
            compiled(*args)
        assert treetrace.wait()
    for _ in range(4):
        compiled(*args)
    return compiled


def tuned(fn, *args, backend=as_it_is, options=None, **candidates):
    compiled = treetrace.compile(fn, backend=backend, plugins=[Entering(**candidates)], options=options)
    return warmed(compiled, *args)


@contextlib.contextmanager
def only(monkeypatch, name):
    everyone = Target.candidates
    with monkeypatch.context() as patch:
        patch.setattr(Target, "candidates", lambda self: {name: everyone(self)[name]})
        yield


def chain(x):
    return (x.sin() * 2).cos() + x


def small_net():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def test_a_plugins_candidate_serves_once_the_code_stays_hot():
    calls, x = [], torch.rand(5)

    def counting(module, inputs):
        return lambda *args: calls.append(1) or module(*args)

    compiled = tuned(chain, x, counting=counting)
    calls.clear()
    assert_close(compiled(x), chain(x))
    assert calls == [1] and compiled.captures[0].tier == "tuned"
    assert treetrace.status(compiled).captures[0].why == "the fastest is counting"


def test_the_fastest_candidate_stays(monkeypatch):
    monkeypatch.setattr(tuning, "_LEAST_GAIN", 1.02)

    def pausing(seconds):
        def backend(module, inputs):
            return lambda *args: time.sleep(seconds) or module(*args)

        backend.wants_tiers = True
        return backend

    compiled = tuned(
        chain, torch.rand(5), backend=pausing(0.02), a=pausing(0.01), b=pausing(0), c=pausing(0.04)
    )
    assert treetrace.status(compiled).captures[0].why == "the fastest is b"


def test_a_wrong_candidate_is_reported_and_not_used():
    x = torch.rand(5)
    with pytest.warns(RuntimeWarning, match="off_by_one made .* values of result 0") as record:
        compiled = tuned(chain, x, off_by_one=lambda module, inputs: lambda *args: [module(*args)[0] + 1])
    assert_close(compiled(x), chain(x))
    assert compiled.captures[0].tier == "compiled" and len(record) == 1


def test_a_candidate_that_fails_or_passes_costs_nothing(recwarn):
    compiled = tuned(chain, torch.rand(5), failing=lambda *_: 1 / 0, passing=lambda *_: None)
    (status,) = treetrace.status(compiled).captures
    assert status.tier == "compiled" and "failing fails: ZeroDivisionError" in status.why and not recwarn


def test_a_plugin_that_gives_no_dict_is_named():
    plugin = Entering()
    plugin.backends = [as_it_is]
    with pytest.raises(treetrace.PluginError, match="not a dict of backends"):
        warmed(treetrace.compile(chain, backend=as_it_is, plugins=[plugin]), torch.rand(5))


def test_nothing_is_tuned_for_a_run_that_is_to_repeat():
    plugins = [Entering(same=lambda module, inputs: module)]
    compiled = treetrace.compile(chain, backend=as_it_is, plugins=plugins, background=False)
    assert warmed(compiled, torch.rand(5)).captures[0].tier == "compiled"


def test_nothing_is_tuned_once_recompiling_is_forbidden():
    compiled = treetrace.compile(chain, backend=as_it_is, plugins=[Entering(same=as_it_is)])
    warmed(compiled, x := torch.rand(5), rounds=1)
    with torch.compiler.set_stance("eager_on_recompile"):
        assert warmed(compiled, x).captures[0].tier == "compiled"


def test_the_usual_size_gets_static_code():
    served = []

    def noting(module, inputs):
        is_static = all(type(n) is int for x in inputs if torch.is_tensor(x) for n in x.shape)
        return lambda *args: served.append(is_static) or module(*args)

    compiled = treetrace.compile(chain, backend=as_it_is, dynamic=True, plugins=[Entering(noting=noting)])
    warmed(compiled, torch.rand(6))
    served.clear()
    for x in torch.rand(6), torch.rand(9):
        assert_close(compiled(x), chain(x))
    assert served == [True]


def test_small_blocks_that_stay_hot_are_compiled_whole():
    model = nn.Sequential(*[nn.Sequential(*[nn.Tanh(), nn.Softplus()] * 4) for _ in range(6)])
    sizes, x = [], torch.rand(3)

    def noting(module, inputs):
        return lambda *args: sizes.append(len(module.graph.nodes)) or module(*args)

    compiled = tuned(model, x, noting=noting)
    sizes.clear()
    assert_close(compiled(x), model(x))
    assert len(sizes) == 1 and sizes[0] > 48 and compiled.captures[0].tier == "tuned"


def test_a_whole_step_compiles_its_layers_once_and_then_as_one_program():
    def training(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(*[nn.Sequential(nn.Linear(4, 4), *[nn.Tanh()] * 9) for _ in range(6)])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            (loss := model(x).square().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        warmed(wrap(step), torch.ones(2, 4))
        return list(model.parameters())

    def noting(module, inputs):
        counts.append(sum("tanh" in str(node.target) for node in module.graph.nodes))
        return module.forward

    noting.wants_tiers, counts = True, []
    assert_close(training(lambda step: treetrace.compile(step, backend=noting)), training(lambda step: step))
    assert max(counts[:2]) == 9 and counts.count(54) == 1


def step_of_sgd(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], 0.5, foreach=True).step()


def swapped(weight):
    torch.utils.swap_tensors(weight, nn.Parameter(weight.detach() + 1))


WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "data": lambda weight: weight.data.add_(1),
    "new data": lambda weight: setattr(weight, "data", weight.data + 1),
    "numpy": lambda weight: weight.detach().numpy().fill(3),
    "dlpack": lambda weight: numpy.from_dlpack(weight.detach()).fill(3),
    "out": lambda weight: torch.add(weight, 1, out=weight.data),
    "storage": lambda weight: weight.untyped_storage().fill_(0),
    "one element": lambda weight: weight.data.view(-1)[-1:].fill_(9),
    "optimizer": step_of_sgd,
    "swap": swapped,
}


def mapped(model, path):
    """With its weights in a private mapping of a file, as `from_pretrained` leaves them."""
    torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    return model


@pytest.mark.parametrize("is_mapped", [False, pytest.param(True, marks=needs_page_map)])
@pytest.mark.parametrize("write", [*WRITES, "load_state_dict"])
@torch.no_grad()
def test_a_changed_weight_gives_the_new_answer(write, is_mapped, tmp_path):
    model, x, candidate = small_net(), torch.rand(3, 4), BuildingIn()
    compiled = tuned(mapped(model, tmp_path / "weights") if is_mapped else model, x, built_in=candidate)
    served, before = candidate.served, compiled(x)
    assert candidate.served == served + 1
    if write == "load_state_dict":
        model.load_state_dict(small_net().state_dict())
    else:
        WRITES[write](model[0].weight)
    for _ in range(12):
        assert_close(compiled(x), model(x))
    assert not torch.equal(compiled(x), before)


@pytest.mark.parametrize(
    "lend", [lambda x: x.detach().numpy(), lambda x: numpy.from_dlpack(x.detach())], ids=["numpy", "dlpack"]
)
@torch.no_grad()
def test_a_weight_whose_memory_was_lent_before_is_compared(lend):
    model, x = small_net(), torch.rand(3, 4)
    alias = lend(model[0].weight)
    compiled = tuned(model, x, built_in=BuildingIn())
    assert compiled.captures[0].tier == "tuned"
    alias += 1
    assert_close(compiled(x), model(x))


@torch.no_grad()
def test_a_weight_in_shared_memory_follows_another_process():
    model, x = small_net().share_memory(), torch.rand(3, 4)
    compiled = tuned(model, x, built_in=BuildingIn())
    if not (child := os.fork()):
        model[0].weight.add_(1)
        os._exit(0)
    os.waitpid(child, 0)
    assert_close(compiled(x), model(x))


@needs_page_map
@torch.no_grad()
def test_a_mapped_weight_follows_its_file(tmp_path):
    model, x = mapped(small_net(), path := tmp_path / "weights"), torch.rand(3, 4)
    old = model[0].weight.clone().numpy().tobytes()
    compiled = tuned(model, x, built_in=BuildingIn())
    before, place = compiled(x), path.read_bytes().index(old)
    with path.open("r+b") as file:
        file.seek(place)
        file.write(bytes(len(old)))
    assert_close(compiled(x), model(x))
    assert not torch.equal(compiled(x), before)


@torch.no_grad()
def test_one_wrapper_does_not_hide_a_write_from_another():
    model, x = small_net(), torch.rand(3, 4)
    first, second = (tuned(model, x, built_in=BuildingIn()) for _ in range(2))
    for _ in range(3):
        for compiled in [first] * 40 + [second] * 40:
            assert_close(compiled(x), model(x))
        model[0].weight.data.add_(1)


@pytest.mark.parametrize("write", ["data", "new data"])
@torch.no_grad()
def test_weights_that_keep_changing_are_prepared_ever_less_often(write):
    model, x, candidate = small_net(), torch.rand(3, 4), BuildingIn()
    compiled = tuned(model, x, built_in=candidate)
    for _ in range(300):
        WRITES[write](model[0].bias)
        assert_close(compiled(x), model(x))
    assert candidate.prepared < 12


@torch.no_grad()
def test_prepared_weights_go_with_the_weights():
    kept = []

    def keeping(module, inputs):
        needs = BuildingIn()(module, inputs)
        return NeedsWeights(
            needs.places, lambda *copies: kept.append(weakref.ref(copies[0])) or needs.prepare(*copies)
        )

    model = small_net()
    compiled = tuned(lambda net, x: net(x), model, torch.rand(3, 4), keeping=keeping)
    assert kept[-1]() is not None
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    gc.collect()
    assert compiled.captures and not any(copy() is not None for copy in kept)


@torch.no_grad()
def test_freezing_trusts_the_versions_of_weights_that_cannot_be_marked():
    model, x = small_net().share_memory(), torch.rand(3, 4)
    with torch._inductor.config.patch(freezing=True):
        compiled = tuned(model, x, built_in=BuildingIn())
    assert compiled.captures[0].tier == "tuned"
    model.load_state_dict(small_net().state_dict())
    assert_close(compiled(x), model(x))


@pytest.mark.parametrize("learns", [True, False])
@torch.no_grad()
def test_a_weight_can_still_be_resized(learns):
    model, x = small_net().requires_grad_(learns), torch.rand(3, 4)
    compiled, weight = tuned(model, x, built_in=BuildingIn()), model[0].weight
    kept, storage = weight + 1, weight.untyped_storage()
    storage.resize_(0).resize_(kept.nbytes)
    weight.copy_(kept)
    assert_close(compiled(x), model(x))
    if not learns:
        assert not model[2].bias.resize_(100).zero_().any()


@torch.no_grad()
def test_a_write_that_began_before_the_mark_is_seen_when_it_ends():
    model, x = small_net(), torch.rand(3, 4)
    pointer = model[0].bias.data_ptr()
    compiled = tuned(model, x, built_in=BuildingIn())
    ctypes.memset(pointer, 0, 16)  # The rest of a kernel in another thread.
    torch.autograd.graph.increment_version(model[0].bias)
    assert_close(compiled(x), model(x))


@torch.no_grad()
def test_a_candidate_that_gives_its_own_state_is_not_used():
    def keeping(module, inputs):
        return NeedsWeights([0], lambda weight: lambda kept=(weight.sin() * 2,): kept)

    weight = nn.Parameter(torch.rand(4))
    with pytest.warns(RuntimeWarning, match="same memory in each call"):
        compiled = tuned(lambda: weight.sin() * 2, keeping=keeping)
    compiled().add_(1)
    assert_close(compiled(), weight.sin() * 2)


@pytest.mark.compiles
@torch.no_grad()
def test_prepared_weights_are_kept_once_and_never_given_out(monkeypatch):
    table, layer = nn.Embedding(512, 512), nn.Linear(512, 512, bias=False)
    queries, other = nn.Parameter(torch.rand(2, 8, 512)), nn.Linear(512, 16, bias=False)

    def fn(ids):
        return layer(layer(table(ids)).tanh()) @ table.weight.T, other(queries)

    with only(monkeypatch, "Inductor with prepared weights"):
        compiled = warmed(treetrace.compile(fn), ids := torch.arange(4), rounds=2)
    compiled(ids)[1].add_(1)
    assert_close(compiled(ids), fn(ids), **TOLERANCE)
    assert compiled.captures[0].tier == "tuned"
    assert [len(x.prepared) for x in gc.get_objects() if type(x) is _Bound and x.bare][-1:] == [1]


class Pictures(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(1, 32, 3, bias=False), nn.BatchNorm2d(32)
        self.second, self.head = nn.Conv2d(32, 32, 3, padding=1), nn.Linear(512, 256)
        for tensor in self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var:
            nn.init.uniform_(tensor, 0.5, 2)

    def forward(self, x):
        x = self.norm(self.first(x)).relu_()
        x = x + self.second(x)
        return x, self.head(x.view(len(x), -1))


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Inductor with prepared weights", {}),
        pytest.param("Inductor with prepared weights", {"dynamic": True}, marks=pytest.mark.slow),
        ("ONNX Runtime with prepared weights", {"backend": "onnxruntime", "dynamic": True}),
        pytest.param("ONNX Runtime with prepared weights", {"mode": "max-autotune"}, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_our_own_candidates_follow_the_weights(name, options, monkeypatch, recwarn):
    if "ONNX" in name:
        pytest.importorskip("onnxruntime")
    monkeypatch.setattr(tuning, "_USUAL", 2)
    model, x = Pictures().eval(), torch.rand(3, 1, 6, 6)
    with only(monkeypatch, name):
        compiled = warmed(treetrace.compile(model, **options), x, rounds=2)
    for change in None, "norm.running_mean", "first.weight", "head.weight":
        if change:
            model.state_dict()[change].data.add_(0.1)
        for size in [2, 5] * ("dynamic" in options) + [3] * 40:
            x = torch.rand(size, 1, 6, 6)
            assert_close(compiled(x), copy.deepcopy(model)(x), **TOLERANCE, check_stride=True)
        assert treetrace.status(compiled).captures[0].why == f"the fastest is {name}"
    assert not [found for found in recwarn if "treetrace" in str(found.message)]


@pytest.mark.compiles
def test_the_wrapper_in_cpp_trains_as_plain_python_does(monkeypatch):
    model = nn.Sequential(nn.Linear(512, 258), nn.GELU())

    def loss_of(x):
        return model(x).square().mean() + model(x[:1]).sum()

    with only(monkeypatch, "Inductor with a C++ wrapper"):
        compiled = warmed(treetrace.compile(loss_of), x := torch.rand(4, 512), rounds=2)
    got, want = (torch.autograd.grad(fn(x), list(model.parameters())) for fn in (compiled, loss_of))
    assert_close(got, want, **TOLERANCE)
    assert compiled.captures[0].tier == "tuned"


@pytest.mark.compiles
def test_onnx_runtime_leaves_training_eager_and_says_why():
    pytest.importorskip("onnxruntime")
    model, x = small_net(), torch.rand(3, 4)
    with pytest.warns(RuntimeWarning, match="only inference"):
        result = treetrace.compile(model, backend="onnxruntime", background=False)(x)
    assert_close(result, model(x))
    assert result.requires_grad


@pytest.mark.compiles
@torch.no_grad()
def test_onnx_runtime_raises_plain_pythons_errors_and_leaves_tensors_resizable():
    pytest.importorskip("onnxruntime")
    table, ids = nn.Embedding(5, 3), torch.tensor([1, 4])
    compiled = treetrace.compile(lambda ids: table(ids).sin() * 2, backend="onnxruntime", background=False)
    result = compiled(ids)
    assert_close(result, table(ids).sin() * 2)
    assert compiled.captures[0].tier == "compiled"
    assert result.untyped_storage().resizable() and ids.untyped_storage().resizable()
    with pytest.raises(IndexError):
        compiled(torch.tensor([1, -1]))


EDGES = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 0.0, 1e-9, -4e8, 4e8, 1e18, -1e18, -100.0, 1.0])
ON_EDGES = {
    "relu": lambda x: x.relu(),
    "pool": lambda x: F.max_pool2d(x[None, None], 2),
    "fused relu": lambda x: F.conv2d(x[None, None], torch.ones(16, 1, 1, 1)).relu(),
    "amax": lambda x: x.amax(1),
    "clamp": lambda x: x.clamp(-1, 1),
    "attention": lambda x: F.scaled_dot_product_attention(*[torch.ones(1, 1, 4, 8)] * 3, x > 0),
    "softmax": lambda x: x.softmax(1),
    "log softmax": lambda x: x.log_softmax(1),
    "norm": lambda x: F.layer_norm(x, [4]),
    "length": lambda x: x.norm(dim=1),
    "log1p": torch.log1p,
    "remainder": lambda x: x % 3,
    "to int": lambda x: x.long(),
    "to bool": lambda x: x.bool(),
    "compare": lambda x: (x >= 0) ^ (x <= 0),
    **{name: getattr(F, name) for name in ("gelu", "silu", "leaky_relu")},
    **{name: getattr(torch, name) for name in "tanh sigmoid erf exp log sqrt rsqrt sin cos square".split()},
}


@pytest.mark.compiles
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("pool", "log1p") else pytest.mark.slow) for x in ON_EDGES]
)
@pytest.mark.filterwarnings("ignore:treetrace. onnxruntime fails.*may differ")
@torch.no_grad()
def test_onnx_runtime_agrees_on_data_that_no_check_has_seen(name):
    pytest.importorskip("onnxruntime")

    def fn(x):
        return ON_EDGES[name](-x)

    compiled = treetrace.compile(fn, backend="onnxruntime", background=False)
    compiled(-torch.rand(4, 4))
    for value in EDGES:
        if (name, value) == ("gelu", torch.inf):
            continue  # torch has no one answer: it gives infinity or NaN, by the layout and the processor.
        x = torch.arange(16.0).view(4, 4)
        x[0], x[2, 1] = -value, -value
        assert_close(compiled(x), fn(x), equal_nan=True, msg=lambda text: f"For {value}: {text}")
