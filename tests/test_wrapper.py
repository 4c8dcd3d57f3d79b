"""A traced module stands in for the module."""

import pickle

import torch
import torch.nn.functional as F
import treetrace
from torch import nn
from torch.testing import assert_close


def test_apply_reaches_a_traced_submodule():
    head = nn.Linear(4, 4)
    nn.Sequential(treetrace.trace(head)).apply(
        lambda m: isinstance(m, nn.Linear) and nn.init.zeros_(m.weight)
    )
    assert not head.weight.any()


def test_a_traced_sequential_is_a_sequence():
    f = treetrace.trace(nn.Sequential(nn.ReLU(), nn.Tanh()))
    assert len(f) == 2 and type(f[1]) is nn.Tanh and len(list(f)) == 2


def test_a_traced_module_is_parametrised():
    f = nn.utils.parametrizations.weight_norm(treetrace.trace(nn.Linear(4, 4)))
    assert_close(f(torch.ones(2, 4)), F.linear(torch.ones(2, 4), f.weight, f.bias))


def test_a_module_with_a_traced_forward_pickles():
    module = nn.Linear(4, 4)
    module.forward = treetrace.trace(module.forward)
    want = module(torch.ones(4))
    assert_close(pickle.loads(pickle.dumps(module))(torch.ones(4)), want)
