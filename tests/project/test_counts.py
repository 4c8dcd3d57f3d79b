"""Guards speed without a clock: the counts that time depends on stay bounded, and grow linearly."""

import subprocess
import sys

import models
import oracle
import pytest
import torch
import treetrace
from treetrace import pytree
from treetrace.core.tensors import operations

COUNTS = "instructions", "memo_misses", "guards", "nodes"

# By model and `use_cache`, in the order of COUNTS. Each is about a fifth above what it takes.
BOUNDS = {
    ("bert", False): (12_000, 32, 2_900, 77),
    ("gpt2", False): (10_500, 76, 2_300, 150),
    ("gpt2", True): (14_000, 50, 2_700, 126),
    ("llama", False): (10_500, 95, 2_500, 210),
    ("llama", True): (13_600, 66, 2_800, 172),
    ("t5", False): (22_700, 126, 4_100, 350),
    ("t5", True): (62_000, 130, 4_800, 370),
    ("resnet", False): (10_700, 58, 9_200, 208),
}


@pytest.fixture
def cold_stats(monkeypatch):
    """The stats of a first call that equals eager. The memo outlives captures, so it starts empty."""

    def stats(fn, /, *args, **kwargs):
        monkeypatch.setattr(operations, "_memo", {})
        traced = treetrace.trace(fn)
        oracle.assert_same(fn(*args, **kwargs), traced(*args, **kwargs))
        return traced.captures[0].stats

    return stats


def python(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("name, use_cache", BOUNDS)
def test_counts_of_a_model_are_bounded(cold_stats, name, use_cache):
    model, inputs = models.build(name, use_cache=use_cache)
    stats = cold_stats(model, **inputs(2))
    for count, bound in zip(COUNTS, BOUNDS[name, use_cache]):
        assert 0 < getattr(stats, count) <= bound, f"{count} of {stats}"


@pytest.mark.parametrize("name, use_cache", BOUNDS)
def test_later_calls_of_a_model_reuse_its_capture(name, use_cache):
    model, inputs = models.build(name, use_cache=use_cache)
    model(**inputs(2))  # Fills the library's own caches, whose first store would cost a second capture.
    traced = treetrace.trace(model)
    for _ in range(4):
        given = inputs(2)
        result = traced(**given)
        oracle.assert_same(model(**given), result)
        assert ("past_key_values" in result) == use_cache
    assert len(traced.captures) == 1


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_decoding_with_a_cache_equals_eager_and_stops_capturing(name):
    model, inputs = models.build(name, use_cache=True)
    prompt, traced = inputs(2)["input_ids"], treetrace.trace(model)

    @torch.no_grad()
    def decode(fn):
        tokens, cache, logits = prompt, None, []
        for _ in range(8):
            result = fn(input_ids=tokens, past_key_values=cache)
            tokens, cache = result.logits[:, -1:].argmax(-1), result.past_key_values
            logits.append(result.logits)
        return logits, cache

    oracle.assert_same(decode(model), decode(traced))
    assert len(traced.captures) <= 3  # The prompt, the first step, and every later length.


def layers(count):
    nn = torch.nn
    blocks = [nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Tanh()) for _ in range(count)]
    return nn.Sequential(*blocks), torch.randn(2, 4)


def leaves(count):
    tree = [{"a": torch.randn(2), "b": (torch.randn(2),)} for _ in range(count)]
    return (lambda tree: pytree.tree_map(torch.sin, tree)), tree


def loop_rounds(count):
    def fn(x):
        for _ in range(count):
            x = x.sin() + 1
        return x

    return fn, torch.ones(4)


def value_branches(count):
    def fn(x):
        for _ in range(count):
            if x.sum() > 0:
                x = x - 1
            else:
                x = x.cos()
        return x

    return fn, torch.ones(4)


@pytest.mark.parametrize(
    "program, size", [(layers, 10), (leaves, 50), (loop_rounds, 100), (value_branches, 2)]
)
def test_ten_times_the_program_is_at_most_ten_times_the_work(cold_stats, program, size):
    small, large = (cold_stats(*program(count)) for count in (size, 10 * size))
    assert large.instructions <= 10 * small.instructions
    assert large.guards <= 10 * small.guards
    assert large.nodes == 10 * small.nodes
    assert large.memo_misses == small.memo_misses


def test_import_adds_no_heavy_or_optional_package():
    added = python(
        "import sys, torch\nbefore = set(sys.modules)\nimport treetrace\nprint(*set(sys.modules) - before)"
    ).split()
    packages = {name.partition(".")[0] for name in added if name[0] != "_"} - sys.stdlib_module_names
    assert "treetrace" in packages
    assert packages <= {"treetrace", "torch", "attr", "attrs", "pluggy"}
    assert not {"torch._dynamo", "torch._inductor", "torch.fx.experimental.symbolic_shapes"} & set(added)


LARGE_MODEL = """
import torch, transformers, treetrace

def peak():
    # Unlike ru_maxrss, this does not start from the peak of the parent process.
    return 1024 * int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])

with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False)).eval()
    tokens = torch.zeros(1, 2048, dtype=torch.long)
before = peak()
graph = treetrace.capture(model, (tokens,)).graph_module.graph
print(sum(p.numel() for p in model.parameters()), len(graph.nodes), peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.slow
def test_a_7b_model_on_the_meta_device_captures_in_little_memory():
    parameters, nodes, extra_bytes = map(int, python(LARGE_MODEL).split())
    assert parameters > 6.7e9 and nodes > 1000
    assert extra_bytes < 1e9
