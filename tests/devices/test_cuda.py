"""CUDA: what can be checked without a GPU, and, marked `cuda`, what needs one."""

import copy

import pytest
import torch
import torch._dynamo
import treetrace
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from treetrace.core.tensors import real_kernels
from treetrace.core.tiers import units
from treetrace.core.tiers.worker import worker


def test_a_checkpoint_that_writes_a_buffer_still_shows_torch_its_device(monkeypatch):
    """torch learns from these devices whose random state to keep."""
    seen, infer = [], torch.utils.checkpoint._infer_device_type
    monkeypatch.setattr(
        torch.utils.checkpoint,
        "_infer_device_type",
        lambda *args: seen.extend(arg.device.type for arg in args) or infer(),
    )
    block = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).to("meta")
    options = {"use_reentrant": False, "preserve_rng_state": False}
    treetrace.trace(lambda x: checkpoint(block, x, **options))(torch.ones(3, 2, device="meta"))
    assert set(seen) == {"meta"}


def synchronized(x):
    y = x * 2
    torch.cuda.synchronize()
    return y + 1


def ranged(x):
    y = x * 2
    with torch.cuda.nvtx.range("inner"):
        y = y.sin()
    return y + 1


def on_a_device(x):
    y = x * 2
    with torch.cuda.device(-1):
        y = y.sin()
    return y + 1


def on_a_stream(x):
    y = x * 2
    with torch.cuda.stream(None):
        y = y.sin()
    return y + 1


@pytest.mark.parametrize("fn", [synchronized, ranged, on_a_device, on_a_stream])
def test_what_acts_on_the_gpu_runs_at_its_place_between_graphs(fn, monkeypatch):
    log = []

    class Ranges:
        rangePushA = staticmethod(lambda text: log.append(text))
        rangePop = staticmethod(lambda: log.append("pop"))

    class Logging(torch.fx.Interpreter):
        def run_node(self, node):
            log.extend([node.name[:3]] if node.op.startswith("call") else [])
            return super().run_node(node)

    monkeypatch.setattr(torch.cuda.nvtx, "_nvtx", Ranges)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch._C, "_cuda_synchronize", lambda: log.append("wait"), raising=False)
    monkeypatch.setattr(torch.cuda, "_get_device_index", lambda *args, **kwargs: -1)
    compiled, x = treetrace.compile(fn, backend=lambda module, inputs: Logging(module).run), torch.ones(2)
    expected = fn(x)
    between = log[:1] + ["sin"] * (fn is not synchronized) + log[1:]
    for _ in range(2):
        log.clear()
        assert_close(compiled(x), expected)
        assert log == ["mul", *between, "add"]
    with pytest.raises(treetrace.UnsupportedCall, match=r"(?s)torch\.cuda\..*Use `compile`"):
        treetrace.trace(fn)(x)


def test_questions_about_the_device_are_answered_in_the_trace(monkeypatch):
    class Properties:
        name, major, minor, multi_processor_count = "card", 9, 0, 132

    def by_device(x):
        blocks = torch.cuda.get_device_properties(0).multi_processor_count
        return (
            x * blocks + (torch.cuda.get_device_capability(0) >= (8, 0)) + len(torch.cuda.get_device_name(0))
        )

    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_get_device_properties", lambda _, one=Properties(): one, raising=False)
    assert treetrace.trace(by_device)(torch.ones(())) == 137


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build, but no GPU")
def test_fake_weights_are_exported_without_touching_the_device(monkeypatch):
    with FakeTensorMode():
        x, weight = torch.empty(2, 3, 8, 8, device="cuda"), torch.empty(4, 3, 3, 3, device="cuda")

    def fn(x, weight):
        return nn.functional.conv2d(x, weight).sort().values, torch.arange(3, device=x.device).sum().item()

    monkeypatch.setattr(real_kernels, "sample", lambda *args: pytest.fail("A real tensor is made."))
    assert "conv2d" in treetrace.export(fn, (x, weight)).graph_module.code


ON_EACH_DEVICE = pytest.mark.parametrize(
    "device, options",
    [
        pytest.param("cpu", {"backend": "aot_eager"}, id="cpu"),
        pytest.param("cuda", {}, marks=pytest.mark.cuda, id="cuda"),
        pytest.param("cuda", {"mode": "reduce-overhead"}, marks=pytest.mark.cuda, id="cuda-graphs"),
    ],
)


def network(device, rate=0.0):
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(rate), nn.Linear(32, 16)).to(device)


def serving(wrap, device):
    run = wrap(network(device).eval())
    with torch.inference_mode():
        # As with torch.compile, the next replay of a CUDA graph overwrites its outputs.
        return [run(torch.randn(rows, 16, device=device)).clone() for rows in (4, 4, 4, 4, 7, 7, 4, 1)]


def static_cache(wrap, device):
    model, cache, place = (
        network(device),
        torch.zeros(8, 16, device=device),
        torch.zeros(1, device=device).long(),
    )
    for state in cache, place:
        torch._dynamo.mark_static_address(state)

    @torch.no_grad()
    def decode(token):
        cache.index_copy_(0, place, model(token))
        place.add_(1)
        return (token @ cache.T).softmax(1) @ cache

    decode = wrap(decode)
    return [decode(torch.randn(1, 16, device=device)).clone() for _ in range(8)], cache


def whole_step(wrap, device):
    model = network(device, 0.2)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step = wrap(step)
    for _ in range(6):
        step(torch.randn(8, 16, device=device))
    return list(model.parameters())


def scaled_halves(wrap, device):
    model, scaler = network(device, 0.2), torch.amp.GradScaler(device, init_scale=64)
    optimizer, run = torch.optim.SGD(model.parameters(), 0.01), wrap(model)
    for _ in range(6):
        with torch.autocast(device, torch.float16):
            loss = run(torch.randn(8, 16, device=device)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return list(model.parameters())


def with_a_break(wrap, device):
    model = network(device)

    def twice(x):
        y = model(x)
        torch._dynamo.graph_break()
        return model(y).square().mean()

    twice, gradients = wrap(twice), []
    for _ in range(5):
        loss = twice(torch.randn(8, 16, device=device))
        gradients += [part.clone() for part in torch.autograd.grad(loss, list(model.parameters()))]
    return gradients


@ON_EACH_DEVICE
@pytest.mark.parametrize("job", [serving, static_cache, whole_step, scaled_halves, with_a_break])
@pytest.mark.filterwarnings("error:treetrace")
def test_what_users_do(job, device, options):
    def wrap(fn):
        compiled.append(treetrace.compile(fn, background=False, **options))
        return compiled[0]

    compiled, results = [], []
    for way in (lambda fn: fn), wrap:
        torch.manual_seed(0)
        results.append(job(way, device))
    assert_close(*results, rtol=1e-3, atol=1e-3)
    assert any(capture.tier == "compiled" for capture in compiled[0].captures)


@pytest.mark.compiles
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_tier_changes_while_earlier_results_are_kept(device, monkeypatch):
    monkeypatch.setattr(units, "is_slower", lambda eager, compiled: False)
    model, batches = network(device), torch.randn(4, 8, 16, device=device)
    compiled, kept = treetrace.compile(model), []
    for batch in batches:
        kept.append(compiled(batch))
        compiled.captures[0]._tiers.schedule.begin()
        worker.wait(None)
    assert_close(kept, list(map(model, batches)), rtol=1e-3, atol=1e-4)
    assert compiled.captures[0].tier == "compiled"


@pytest.mark.cuda
def test_a_cuda_graph_is_recorded_and_replayed(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    compiled, x = (
        treetrace.compile(network("cuda"), mode="reduce-overhead"),
        torch.randn(8, 16, device="cuda"),
    )
    with torch.no_grad():
        kept = [compiled(x) for _ in range(4)]
        before = len(replays)
        kept.append(compiled(x))
    assert len(replays) > before


def twins():
    model = nn.Sequential(*[nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True) for _ in range(4)])
    return model.cuda(), copy.deepcopy(model)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options", [{"backend": "eager"}, {"backend": "aot_eager"}, {}, {"mode": "reduce-overhead"}], ids=str
)
def test_training_on_a_gpu(options):
    plain, model = twins()
    runs = [(plain, plain), (model, treetrace.compile(model, fullgraph=True, background=False, **options))]
    for _ in range(4):
        x, seen = torch.randn(2, 8, 32, device="cuda"), []
        for module, run in runs:
            module.zero_grad()
            loss = run(x)[..., 0].square().mean()
            loss.backward()
            seen.append([loss.detach().clone(), *[weight.grad.clone() for weight in module.parameters()]])
        assert_close(*seen, rtol=1e-3, atol=1e-4)


@pytest.mark.cuda
def test_dropout_is_recomputed_with_its_own_mask_on_a_gpu():
    def gradient(wrap):
        torch.manual_seed(0)
        block, x = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout()).cuda(), torch.randn(8, 64, device="cuda")
        wrap(lambda x: checkpoint(block, x, use_reentrant=False))(x).square().sum().backward()
        return block[0].weight.grad

    assert_close(gradient(treetrace.trace), gradient(lambda fn: fn))


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_streams_and_events_on_a_gpu(backend):
    def overlapped(x):
        side, done, y = torch.cuda.Stream(), torch.cuda.Event(), x @ x
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), torch.cuda.nvtx.range("side"):
            z = (y @ y).tanh()
            done.record()
        torch.cuda.current_stream().wait_event(done)
        return z + y

    compiled = treetrace.compile(overlapped, backend=backend, background=False)
    for _ in range(3):
        x = torch.randn(512, 512, device="cuda") / 32
        assert_close(compiled(x), overlapped(x), rtol=1e-3, atol=1e-3)
