"""A traced module stands in for the module."""

import copy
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


def test_a_parent_sees_the_modules_present_state():
    traced, log = treetrace.trace(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))), []
    traced.pop(-1), traced.append(nn.Linear(2, 5))
    traced.register_load_state_dict_post_hook(lambda module, keys: log.append(1))
    parent = nn.Sequential(traced)
    parent.load_state_dict(parent.state_dict())
    assert [len(parameter) for parameter in parent.parameters()] == [2, 2, 5, 5] and log == [1]


def test_copies_keep_hooks_and_cycles():
    module = nn.Linear(2, 2)
    traced = nn.utils.spectral_norm(treetrace.trace(module)).eval()
    module.owner = [traced]
    for twin in copy.deepcopy(traced), pickle.loads(pickle.dumps(traced)):
        assert twin.owner[0] is twin
        assert_close(twin(torch.ones(2)), copy.copy(traced)(torch.ones(2)))


def test_the_modules_own_names_win():
    module = nn.Identity()
    module.reset, module._cache = lambda: "mine", {}
    traced = treetrace.trace(module)
    traced._cache = None
    assert traced.reset() == "mine" and traced(1) == 1
