"""A watch over a large model notices each kind of change that it reads in bulk."""

import sys

import oracle
import pytest
import torch
from torch import nn
from treetrace.core.runtime.raw_words import Snapshot


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = 2

    def forward(self, x):
        return x * self.factor


class Shift(Scale):
    def forward(self, x):
        return x + self.factor


CHANGES = {
    "attribute": lambda layer: setattr(layer, "factor", 3),
    "class": lambda layer: setattr(layer, "__class__", Shift),
    "hook": lambda layer: layer.register_forward_hook(lambda module, args, result: -result),
    "namespace": lambda layer: setattr(layer, "__dict__", {**vars(layer), "factor": 5}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_of_many_layers_is_seen(change, warm):
    def scenario(wrap):
        model = nn.Sequential(*[Scale() for _ in range(40)])
        fn, x = wrap(model), torch.ones(2)
        before = [fn(x) for _ in range(3)]
        CHANGES[change](model[17])
        return before, fn(x)

    oracle.check(scenario)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the layout of objects is known only there")
def test_a_word_is_read_only_if_python_confirms_it():
    pytest.importorskip("numpy")
    layer, hooks, snapshot = Scale(), {}, Snapshot(size=100)
    assert not snapshot.note_namespace(layer, {}) and not snapshot.note_empty([])
    assert snapshot.note_namespace(layer, vars(layer)) and snapshot.note_type(layer, Scale)
    assert snapshot.note_empty(hooks) and snapshot.seal() and not snapshot.differs()
    hooks[0] = None
    assert snapshot.differs()
