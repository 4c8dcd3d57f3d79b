"""A capture leaves the process as it is: threads, signals, forks and memory."""

import gc
import os
import random
import select
import signal
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import treetrace
from torch import nn


def test_fork_while_another_thread_captures():
    """The child inherits a held lock, a disabled collector and a raised recursion limit."""

    def slow(x):
        for _ in range(300_000):
            pass
        return x + 1

    treetrace.trace(lambda x: x + 1)(torch.ones(1))
    thread = threading.Thread(target=treetrace.trace(slow), args=(torch.ones(1),))
    thread.start()
    deadline = time.monotonic() + 1
    while gc.isenabled() and time.monotonic() < deadline:
        time.sleep(0.001)
    reader, writer = os.pipe()
    pid = os.fork()
    if not pid:
        try:
            treetrace.trace(lambda x: x * 2)(torch.ones(1))
            os.write(writer, b"y" if gc.isenabled() else b"n")
        finally:
            os._exit(0)
    answer = os.read(reader, 1) if select.select([reader], [], [], 5)[0] else b"hang"
    os.kill(pid, 9)
    os.waitpid(pid, 0)
    thread.join()
    assert answer == b"y"


def test_a_capture_leaves_other_threads_their_warnings():
    def captures():
        for size in range(2, 40):
            treetrace.trace(lambda x: x.cumsum(0).sort()[0])(torch.ones(size))

    thread, lost = threading.Thread(target=captures), 0
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        thread.start()
        while thread.is_alive():
            try:
                warnings.warn("mine")
                lost += 1
            except UserWarning:
                time.sleep(0.001)
    assert lost == 0


def test_dynamic_capture_lets_go_of_the_models_class():
    def once():
        class Model(nn.Module):
            def forward(self, x):
                return x.relu()

        treetrace.trace(Model(), dynamic=True)(torch.ones(3, 4))
        return weakref.ref(Model)

    classes = [once() for _ in range(5)]
    gc.collect()
    gc.collect()
    assert sum(cls() is not None for cls in classes) <= 1


def test_ctrl_c_at_any_moment_of_a_capture():
    layer, conv = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0), nn.Conv1d(8, 8, 3)

    def fn(x):
        with torch.no_grad():
            y = conv(x.transpose(1, 2)).sum()
        return layer(x) + y

    def survives(delay):
        f, x, limit = treetrace.trace(fn), torch.randn(2, 7, 8), sys.getrecursionlimit()
        signal.signal(signal.SIGPROF, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_PROF, delay)
            f(x)
            if not signal.setitimer(signal.ITIMER_PROF, 0)[0]:
                return False  # swallowed
        except KeyboardInterrupt:
            pass
        return gc.isenabled() and sys.getrecursionlimit() == limit and torch.allclose(f(x), fn(x))

    treetrace.trace(fn)(torch.randn(2, 4, 8))
    began = time.process_time()
    treetrace.trace(fn)(torch.randn(2, 5, 8))
    length, chance, failures = time.process_time() - began, random.Random(0), 0
    for _ in range(40):
        delay = chance.uniform(1e-3, 1.5 * length + 1e-3)
        if not (pid := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                os._exit(0 if survives(delay) else 1)
            finally:
                os._exit(1)
        failures += os.waitpid(pid, 0)[1] != 0
    assert failures == 0


def test_a_lock_still_excludes_other_threads():
    lock, scratch, weight, served = threading.Lock(), torch.zeros(256, 256), torch.randn(256, 256), [0]

    def serve(x):
        with lock:
            scratch.copy_(x)
            served[0] += 1
            return scratch @ weight @ weight + scratch

    xs, f = torch.randn(4, 256, 256).unbind(), treetrace.trace(serve)
    want = [serve(x) for x in xs]
    with ThreadPoolExecutor(4) as pool:
        right = list(pool.map(lambda i: torch.equal(f(xs[i % 4]), want[i % 4]), range(200)))
    assert all(right) and served == [204]


def test_a_lock_on_the_way_out_is_not_skipped():
    lock = threading.Lock()

    def fn(matrix):
        try:
            return torch.linalg.inv(matrix)
        except RuntimeError:
            with lock:
                return None

    with pytest.raises(treetrace.GraphFailed, match="lock"):
        treetrace.trace(fn)(torch.zeros(2, 2))


def test_an_import_keeps_the_settings_that_it_makes(tmp_path, monkeypatch):
    (tmp_path / "sets_a_limit.py").write_text("import sys; sys.setrecursionlimit(3456)")
    monkeypatch.syspath_prepend(tmp_path)
    before = sys.getrecursionlimit()

    def fn():
        import sets_a_limit  # noqa: F401

    try:
        treetrace.trace(fn)()
        assert sys.getrecursionlimit() == 3456
    finally:
        sys.setrecursionlimit(before)
