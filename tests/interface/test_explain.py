"""`explain`, the reasons for recaptures, and fallback."""

import gc
import logging
import os
import re
import weakref
from pathlib import Path

import pytest
import torch
import treetrace

SCALE = 3


class Net(torch.nn.Module):
    def __init__(self, depth=1):
        super().__init__()
        layers = [torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()) for _ in range(depth)]
        self.layers = torch.nn.Sequential(*layers)
        self.register_buffer("seen", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.seen.add_(1)
        y = self.layers(x) * SCALE
        return treetrace.cond(y.sum() > 0, lambda: y.sin(), lambda: y.cos())


def stamp(x):
    return x + os.getpid()


def test_the_manual():
    blocks = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/explain.md").read_text(), re.S
    )
    assert blocks
    names = {"__name__": "manual"}
    for block in blocks:
        exec(block, names)


def test_the_text_has_every_part_and_nothing_runs():
    net = Net()
    report = treetrace.explain(net, (torch.ones(4, 3),), dynamic_shapes=({0: treetrace.Dim("batch", max=8)},))
    for pattern in (
        r"x +float32\[batch, 3\] +argument",
        r"self.layers.0.0.weight +float32\[3, 3\] +parameter",
        r"self.seen +float32\[\] +buffer",
        r"test_explain.py:\d+  y = self.layers\(x\) \* SCALE",
        r"def true_graph.*\n.*sin = mul.sin\(\) +float32\[batch, 3\]",
        r"batch +from 1 to 8 +x.size\(0\)",
        r"Side effects\n  set self.calls",
        r"globals of test_explain: .*\n +SCALE == 3",
        r"Plugins: .*cond",
        r"Time: interpret .* ms, infer",
    ):
        assert re.search(pattern, str(report)), pattern
    assert report.refusal is None and report.capture.check(torch.ones(7, 3))
    assert net.calls == 0 and net.seen == 0


def test_a_deep_model_is_summarised():
    text = str(treetrace.explain(Net(100), (torch.ones(4, 3),)))
    assert "99 more like self.layers.0" in text and "on 100 objects" in text
    assert len(text.splitlines()) < 120


@pytest.mark.parametrize("fn", [stamp, lambda x: x.sin()])
@pytest.mark.parametrize("dynamic", [None, True])
def test_no_argument_is_kept(fn, dynamic):
    x = torch.ones(3)
    alive, report = weakref.ref(x), treetrace.explain(fn, (x,), dynamic=dynamic)
    del x
    gc.collect()
    assert alive() is None and (report.capture is None) == (fn is stamp)


def test_a_refusal_is_reported():
    report = treetrace.explain(stamp, (torch.ones(2),), fallback=True)
    assert isinstance(report.refusal, treetrace.UnsupportedCall) and str(report.refusal) in str(report)


def test_a_program_that_raises_is_captured():
    def fail(x):
        raise ValueError("\x1b[2J")

    assert r"raise ValueError: \x1b[2J" in str(treetrace.explain(fail, (torch.ones(2),)))


def test_no_backend_is_called_and_no_cache_filled():
    traced = treetrace.trace(lambda x: x + 1)
    assert treetrace.explain(traced, (torch.ones(2),), backend=lambda *_: 1 / 0).capture.stats.nodes == 1
    assert traced.captures == []


@pytest.mark.parametrize(
    "call, subject, old, new",
    [
        ((torch.ones(2), "b"), "mode", "'a'", "'b'"),
        ((torch.ones(5), "a"), "x", "float32[2]", "float32[5]"),
        ((torch.ones(2).long(), "a"), "x", "float32", "int64"),
    ],
)
def test_a_recapture_says_what_changed(call, subject, old, new, caplog):
    traced = treetrace.trace(lambda x, mode: x + (mode == "a"))
    with caplog.at_level(logging.INFO, "treetrace"):
        traced(torch.ones(2), "a")
        traced(*call)
    first, why = (capture.recapture for capture in traced.captures)
    assert first is None and why.guard.subject == subject and old in why.old and new in why.new
    assert [str(why) in record.getMessage() for record in caplog.records if record.name == "treetrace"] == [
        True
    ]


def test_fallback_warns_once_at_the_callers_line_and_runs_effects_once():
    calls = []

    @treetrace.trace(fallback=True)
    def logged(x):
        calls.append(1)
        return stamp(x)

    x = torch.ones(2)
    with pytest.warns(RuntimeWarning, match="getpid") as caught:
        assert torch.equal(logged(x), stamp(x)) and torch.equal(logged(x), stamp(x))
    assert [warning.filename for warning in caught] == [__file__] and calls == [1, 1]
    logged.reset()
    with pytest.warns(RuntimeWarning, match="getpid"):
        logged(x)


def test_torchs_modes_are_guarded_in_words():
    traced = treetrace.trace(lambda x: x + 1)
    traced(torch.ones(2))
    with torch.no_grad():
        traced(torch.ones(2))
    assert str(traced.captures[0].guards[0]).startswith("grad mode is on, inference mode is off")
    assert str(traced.captures[1].recapture).startswith("`grad mode` changed from on to off")
    report = str(treetrace.explain(torch.nn.Dropout(), (torch.ones(2),)))
    assert "torch's modes: 1 guard" in report and "torch_modes" not in report
