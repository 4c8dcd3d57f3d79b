"""The kernels of a graph are built together, and Inductor is as it was for everyone else."""

import os
import re

import pytest
import torch
import torch._inductor.config
import treetrace
from torch._inductor.codecache import CppPythonBindingsCodeCache
from treetrace.core.tiers import kernel_batching

pytestmark = pytest.mark.compiles


def layers(x, weight):
    return ((x.sin() @ weight).tanh() @ weight).softmax(0)


@pytest.fixture
def libraries(monkeypatch, tmp_path):
    """The text of each library of kernels that is built, or found on disk."""
    texts, load, folder = [], CppPythonBindingsCodeCache.load_async.__func__, kernel_batching.folder_of_links

    def noting(cls, text, *args, **kwargs):
        texts.append(text)
        return load(cls, text, *args, **kwargs)

    monkeypatch.setattr(CppPythonBindingsCodeCache, "load_async", classmethod(noting))
    monkeypatch.setattr(
        kernel_batching, "folder_of_links", lambda: f"{tmp_path}/{os.path.basename(folder())}"
    )
    return texts


def check(compiled, rows):
    x, weight = torch.randn(rows, 4), torch.randn(4, 4, requires_grad=True)
    results = [fn(x, weight) for fn in (compiled, layers)]
    torch.testing.assert_close(*[(out, torch.autograd.grad(out[0].sum(), weight)) for out in results])


def test_one_library_serves_both_passes_and_a_kernel_is_built_once(libraries):
    with torch._inductor.config.patch(compile_threads=1):
        check(treetrace.trace(layers, backend="inductor"), 5)
        treetrace.trace(lambda x, weight: x.sin() @ weight @ weight, backend="inductor")(
            torch.ones(5, 4), torch.ones(4, 4, requires_grad=True)
        )
    assert len(libraries) == 1


@pytest.mark.slow
def test_torch_compile_still_builds_each_kernel_alone(libraries):
    check(treetrace.compile(layers, background=False, options={"compile_threads": 2}), 6)
    libraries.clear()
    check(torch.compile(layers), 7)
    assert len(libraries) > 2 and not any("batched" in text for text in libraries)


@pytest.mark.slow
def test_kernels_that_do_not_build_together_are_built_alone(libraries, monkeypatch):
    monkeypatch.setattr(kernel_batching, "_ENTRY", re.compile("(?!)"))  # Now they all have one name.
    check(treetrace.compile(layers, background=False, options={"cpp.simdlen": 256}), 64)
    assert len(libraries) > 2


def test_equal_options_share_their_pieces():
    options = {"options": {"max_fusion_size": 9}, "background": False}
    first, second = (treetrace.compile(lambda x: x.sin(), **options) for _ in range(2))
    assert first(torch.zeros(())) == second(torch.zeros(())) == 0
    units = [set(compiled.captures[0]._tiers.schedule.calls_of) for compiled in (first, second)]
    assert units[0] and units[0] == units[1]


def test_our_tanh_is_within_two_units_and_saturates_with_torchs():
    x = torch.cat(
        [torch.linspace(-11, 11, 20_001), torch.logspace(-30, 30, 1000), torch.tensor([-0.0, torch.nan])]
    )
    got = treetrace.compile(torch.tanh, background=False)(x)
    torch.testing.assert_close(got.double(), x.double().tanh(), rtol=2**-22, atol=0, equal_nan=True)
    assert torch.equal(got.abs() == 1, x.tanh().abs() == 1) and got[-2].signbit()
