"""The first answer comes at once, and a job goes on whatever becomes of the process that compiles."""

import concurrent.futures
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch
import treetrace
from torch.testing import assert_close
from treetrace.core.tiers import disk_cache, schedule, units
from treetrace.core.tiers.worker import worker

pytestmark = pytest.mark.compiles
X = torch.linspace(0, 1, 64)
HOT = """
import os, sys, time, torch, treetrace
from treetrace.core.tiers.worker import worker

def fn(x):
    return (x.sin() * 3).cos() + 1

compiled, x = treetrace.compile(fn), torch.ones(8)
compiled(x)
"""


@pytest.fixture(autouse=True)
def every_request_reaches_the_worker(only_this_tests_captures, monkeypatch):
    monkeypatch.setattr(worker, "_deaths", 0)
    monkeypatch.setattr(disk_cache, "read", lambda path: None)


def chain(x):
    return (x.sin() * 2).cos() + x


def script(tmp_path, text, **environment):
    """Run a job with an empty cache, since code that an earlier test has left would spare it the worker."""
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")} | environment
    (tmp_path / "job.py").write_text(HOT + textwrap.dedent(text))
    command = [sys.executable, "job.py"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError:
        return False


def test_a_capture_is_eager_until_its_code_has_come_and_been_checked():
    compiled = treetrace.compile(chain)
    assert_close(compiled(X), chain(X))
    (found,) = treetrace.status(compiled).captures
    assert (found.tier, found.why, found.calls) == ("eager", "it is not hot yet", 1) and not worker.pending
    assert treetrace.wait()
    assert_close(compiled(X), chain(X))
    (found,) = treetrace.status(compiled).captures
    assert found.tier == compiled.captures[0].tier == "compiled" and found.gain > 0


def test_a_hot_capture_is_compiled_unasked_under_eight_threads(monkeypatch):
    monkeypatch.setattr(schedule, "_SECONDS_TO_BE_HOT", 0.001)
    weight, end = torch.ones(64, requires_grad=True), time.monotonic() + 300
    compiled = treetrace.compile(lambda x: chain(x * weight))
    want = torch.autograd.grad(chain(X * weight).sum(), weight)

    def serve(_):
        while time.monotonic() < end:
            is_last = compiled.captures and compiled.captures[0].tier == "compiled"
            assert_close(torch.autograd.grad(compiled(X).sum(), weight), want)
            if is_last:
                return True
            time.sleep(0.02)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(serve, range(8)))


def test_code_that_is_slower_is_not_used(monkeypatch):
    monkeypatch.setattr(units, "is_slower", lambda eager, compiled: True)
    compiled = treetrace.compile(chain)
    compiled(X)
    treetrace.wait()
    assert_close(compiled(X), chain(X))
    assert compiled.captures[0].tier == "eager" and "slower" in str(treetrace.status(compiled))


def test_a_killed_worker_leaves_the_job_running():
    worker.stop()
    compiled = treetrace.compile(chain)
    compiled(X)
    assert not treetrace.wait(0)
    os.kill(worker._process.pid, signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="its process ended") as record:
        assert treetrace.wait()
    assert_close(compiled(X), chain(X))
    assert len(record) == 1 and compiled.captures[0].tier == "eager"


def test_deterministic_algorithms_make_the_call_wait():
    torch.use_deterministic_algorithms(True)
    try:
        (compiled := treetrace.compile(chain))(X)
    finally:
        torch.use_deterministic_algorithms(False)
    assert compiled.captures[0].tier == "compiled"


def test_wait_and_status_name_a_bad_argument():
    with pytest.raises(TypeError, match="number of seconds"):
        treetrace.wait("1")
    with pytest.raises(TypeError, match="not a function"):
        treetrace.status(chain)


@pytest.mark.parametrize("ending", ["", "os._exit(0)"])
def test_a_script_ends_during_a_compilation_and_leaves_no_process(tmp_path, ending):
    text = f"assert not treetrace.wait(0); print(worker._process.pid, flush=True); {ending}"
    pid, end = int(script(tmp_path, text).stdout), time.monotonic() + 60
    while is_running(pid) and time.monotonic() < end:
        time.sleep(0.05)
    assert not is_running(pid)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mishap", ["os.environ['CXX'] = 'missing'", "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"]
)
def test_a_missing_compiler_or_a_full_cache_gives_one_short_warning(tmp_path, mishap):
    text = f"""
        import resource

        other = treetrace.compile(lambda x: x.cos() * 2)
        other(x)
        {mishap}
        treetrace.wait()
        assert torch.equal(compiled(x), fn(x)) and torch.equal(other(x), x.cos() * 2)
    """
    said = script(tmp_path, text).stderr
    assert said.count("treetrace:") == 1 and said.count("\n") < 6


def test_a_warm_cache_serves_elsewhere_without_a_compiler_or_a_worker(tmp_path):
    text = """
        from treetrace.core.tiers import units

        units.is_slower = lambda eager, compiled: False
        treetrace.wait()
        torch.testing.assert_close(compiled(x), fn(x))
        print(compiled.captures[0].tier, worker._process is None)
    """
    assert (
        script(tmp_path, text, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "built")).stdout == "compiled False\n"
    )
    copy = str((tmp_path / "built").rename(tmp_path / "shipped"))
    assert script(tmp_path, text, TORCHINDUCTOR_CACHE_DIR=copy, PATH="", CXX="").stdout == "compiled True\n"
    for library in (tmp_path / "shipped").rglob("*.so"):
        os.truncate(library, 6000)
    assert script(tmp_path, text, TORCHINDUCTOR_CACHE_DIR=copy, PATH="", CXX="").stdout == "eager True\n"


@pytest.mark.slow
def test_forks_and_an_interrupt_leave_the_compilation_to_go_on(tmp_path):
    text = """
        import signal
        from treetrace.core.tiers import units

        units.is_slower = lambda eager, compiled: False
        treetrace.wait(0)
        loader = torch.utils.data.DataLoader(
            [x] * 4, None, num_workers=2, collate_fn=compiled, multiprocessing_context="fork"
        )
        assert all(torch.equal(batch, fn(x)) for batch in loader)
        if not os.fork():
            sys.exit()
        os.wait()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            treetrace.wait()
        except KeyboardInterrupt:
            print("interrupted")
        treetrace.wait()
        torch.testing.assert_close(compiled(x), fn(x))
        print(compiled.captures[0].tier)
    """
    assert script(tmp_path, text).stdout.split() == ["interrupted", "compiled"]


@pytest.mark.slow
def test_a_linker_that_is_killed_leaves_no_library_in_the_cache(tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text(
        """#!/bin/sh
        case "$*" in *.main.cpp*) ;; *) exec g++ "$@";; esac
        while [ "$1" != -o ]; do shift; done
        touch "$2"; kill 0"""
    )
    compiler.chmod(0o755)
    done = script(tmp_path, "treetrace.wait()", CXX=str(compiler))
    assert "its process ended" in done.stderr
    assert all(library.stat().st_size for library in (tmp_path / "cache").rglob("*.so"))


@pytest.mark.slow
def test_forked_children_may_make_the_first_backward_pass(tmp_path):
    text = """
        for _ in range(20):
            if not os.fork():
                torch.ones(2, requires_grad=True).sum().backward()
                os._exit(0)
            assert not os.wait()[1]
    """
    script(tmp_path, text)


def test_a_forked_child_compiles_after_its_parent_has(tmp_path):
    text = """
        import signal

        treetrace.compile(lambda x: x.cos() * 5 + 1, background=False)(x)
        if not os.fork():
            signal.alarm(100)
            (other := treetrace.compile(lambda x: x.tan() * 7 + 1, background=False))(x)
            os._exit(other.captures[0].tier != "compiled")
        assert os.wait()[1] == 0
    """
    script(tmp_path, text, TORCHINDUCTOR_COMPILE_THREADS="2")
