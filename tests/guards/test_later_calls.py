"""The quick check and the compiled graph are written in parts. State may change meanwhile."""

import itertools
import types

import oracle
import pytest
import torch
import treetrace
from torch import nn
from treetrace.core.runtime import checker
from treetrace.core.runtime.executor import Executable
from treetrace.core.runtime.guard_code import GuardWriter


@pytest.fixture(autouse=True)
def in_small_parts(monkeypatch):
    """Each call takes four steps of the writing, whatever the speed of the machine."""
    ticks = itertools.count()
    monkeypatch.setattr(checker, "time", types.SimpleNamespace(perf_counter=lambda: next(ticks)))
    monkeypatch.setattr(checker.Checker, "seconds_to_write", 4.5)
    monkeypatch.setattr(GuardWriter, "most_lines", 4)
    monkeypatch.setattr(Executable, "most_nodes", 3)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scales = nn.Parameter(torch.full((2,), 1.5)), [2, 3]

    def forward(self, x):
        return x * self.weight + self.scales[1]


class Other(Layer):
    def forward(self, x):
        return -x


CHANGES = {
    "item": lambda model, place: model[place].scales.__setitem__(1, model[place].scales[1] + 1),
    "list": lambda model, place: setattr(model[place], "scales", [0, 7]),
    "weight": lambda model, place: setattr(model[place], "weight", nn.Parameter(torch.zeros(2))),
    "layer": lambda model, place: model.__setitem__(place, Other()),
    "class": lambda model, place: setattr(model[place], "__class__", Other),
    "hook": lambda model, place: model[place].register_forward_hook(lambda *_: torch.ones(2)),
}


@pytest.mark.parametrize("place", [0, 4])
@pytest.mark.parametrize("calls", [2, 3, 5, 8, 40])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_at_any_stage(change, calls, place):
    def scenario(wrap):
        model = nn.Sequential(*[Layer() for _ in range(5)])
        fn = wrap(model)
        results = [fn(torch.full((2,), float(n))) for n in range(calls)]
        CHANGES[change](model, place)
        return results, [fn(torch.full((2,), float(n))) for n in range(25)]

    oracle.check(scenario)


def test_a_change_that_is_undone_while_the_watch_is_written():
    model, x = nn.Sequential(*[Layer() for _ in range(5)]), torch.ones(2)
    traced = treetrace.trace(model, dynamic=False)
    for call in range(120):
        model[call % 5].scales = [2, 3 + (call % 15 == 0)]
        assert torch.equal(traced(x), model(x))
    assert len(traced.captures) == 2


def test_many_fresh_inputs_are_handed_from_part_to_part():
    def fn(parts, weights):
        return [part * weights[key] for key, part in parts.items()]

    traced = treetrace.trace(fn)
    for _ in range(60):
        parts, weights = ({key: torch.randn(2) for key in "abcdefgh"} for _ in range(2))
        torch.testing.assert_close(traced(parts, weights), fn(parts, weights))
    (capture,) = traced.captures
    assert capture._checker.fetch != capture._checker._check_unwatched
    parts["h"] = parts["h"].double()
    torch.testing.assert_close(traced(parts, weights), fn(parts, weights))


@pytest.mark.parametrize("calls", [1, 2, 4, 20])
def test_a_failure_is_followed_from_any_part(calls):
    def scenario(wrap):
        log = []

        def fn(x, index):
            for _ in range(4):
                x = x.sin() + 1
            log.append(x)
            try:
                return x.cos().index_select(0, index) * 2
            except IndexError:
                return x

        run = wrap(fn)
        return [run(torch.ones(2), torch.tensor([n])) for n in [0] * calls + [9, 1]], log

    oracle.check(scenario)
