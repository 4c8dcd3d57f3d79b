"""Releases of torch that treetrace has not been tested with."""

import subprocess
import sys

import pytest
from treetrace.core import _torch


def test_a_newer_torch_gets_one_warning():
    program = (
        "import torch; torch.__version__ = '2.99.0'; import treetrace\n"
        "for n in 1, 2: treetrace.trace(lambda n: n + 1)(n)"
    )
    done = subprocess.run([sys.executable, "-W", "always", "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("but this is 2.99.0") == 1


@pytest.mark.parametrize("place", [("torch._C", "_gone"), ("torch._gone", "name"), ("torch", "_C._gone")])
def test_a_private_name_that_has_gone_is_named(place, monkeypatch):
    monkeypatch.setitem(_torch._PLACES, "gone", place)
    with pytest.raises(ImportError, match=rf"needs `{'.'.join(place)}`, which torch .* lacks"):
        _torch.gone
