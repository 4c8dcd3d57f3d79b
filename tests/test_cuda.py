"""CUDA: what can be checked without a GPU, and, marked `cuda`, what needs one."""

import copy

import pytest
import torch
import treetrace
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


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
