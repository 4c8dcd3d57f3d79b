"""Keeps the tests on one thread each, and fails any test that leaks one of torch's global modes."""

import pytest
import torch
from treetrace.core.breaks.break_records import totals
from treetrace.core.cache import Cache
from treetrace.core.runtime.checker import Checker
from treetrace.core.runtime.executor import Executable
from treetrace.core.tiers import piece_graph, schedule, units
from treetrace.core.tiers.worker import worker

pytest.register_assert_rewrite("oracle")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


def _modes():
    return {
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "autocast": torch.is_autocast_enabled("cpu"),
        "dtype": torch.get_default_dtype(),
        "function modes": torch._C._len_torch_function_stack(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "compiling": torch.compiler.is_compiling(),
    }


@pytest.fixture(autouse=True)
def modes_are_restored():
    before = _modes()
    yield
    after = _modes()
    torch.set_grad_enabled(before["grad"])
    torch.set_autocast_enabled("cpu", before["autocast"])
    torch.set_default_dtype(before["dtype"])
    assert after == before


@pytest.fixture
def warm(monkeypatch):
    """Even the first call of a capture goes the way of later ones: by the watch, and in compiled code."""
    capture_call = Cache._capture

    def capture_and_watch(cache, args, kwargs):
        capture, values = capture_call(cache, args, kwargs)
        for _ in range(2):  # The first check writes the watch, and the second uses it.
            fetched = capture._checker.fetch(cache.fn, args, kwargs)
        return capture, fetched if type(fetched) is list else values

    monkeypatch.setattr(Cache, "_capture", capture_and_watch)
    monkeypatch.setattr(Checker, "seconds_to_write", float("inf"))
    monkeypatch.setattr(Executable, "interpreted_runs", 0)


@pytest.fixture(autouse=True)
def no_break_hides_a_fault_of_ours():
    totals.breaks.clear()
    yield
    assert [found for found in totals.breaks.values() if "treetrace failed" in found.reason] == []


@pytest.fixture
def only_this_tests_captures(monkeypatch):
    """`wait` is for the whole process. Slower code is kept, since a test must not depend on timing."""
    schedule._schedules.clear()
    piece_graph.forget_units()
    units.all_units.clear()
    units._reported.clear()
    worker.pending.clear()
    monkeypatch.setattr(units, "is_slower", lambda eager, compiled: False)
