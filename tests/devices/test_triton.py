"""Triton reads TRITON_INTERPRET on import, so each of its modes is tested in a process of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "triton_programs"
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs triton")


def run(*files, interpret):
    environment = {**os.environ, "TRITON_INTERPRET": str(int(interpret))}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *[PROGRAMS / f for f in files]]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_triton
def test_with_the_interpreter():
    run("either_mode.py", "running.py", interpret=True)


@needs_triton
def test_with_the_compiler():
    run("either_mode.py", "compiled_mode.py", interpret=False)


@needs_triton
@pytest.mark.cuda
def test_on_a_gpu():
    run("running.py", interpret=False)


def test_loading_the_plugins_does_not_import_triton():
    program = "import sys, treetrace; treetrace.trace(lambda n: n + 1)(1); sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
