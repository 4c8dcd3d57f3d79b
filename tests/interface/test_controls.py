"""What a script has set for torch.compile holds for us too, or we say that it does not."""

import functools
import importlib
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo
import treetrace
from torch import nn
from torch.testing import assert_close
from treetrace.core import ignored_controls

X = torch.ones(2)
config = torch._dynamo.config
eagerly = functools.partial(treetrace.compile, backend="eager")


class Recording(list):
    __hash__ = object.__hash__

    def __call__(self, module, inputs):
        self.append((module, inputs))
        return module.forward

    def static_sizes(self):
        module, inputs = self[-1]
        nodes = module.graph.find_nodes(op="placeholder")
        return {value.numel() for node, value in zip(nodes, inputs) if node.meta.get("tensor_dict")}


def sine(x):
    return x.sin()


def test_every_argument_of_torchs_is_taken():
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = treetrace.compile(
        model=sine,
        fullgraph=1,
        disable=None,
        backend=None,
        name="wave",
        isolate_recompiles=True,
        options=options,
    )
    assert_close([compiled(X), compiled(X.double())], [X.sin(), X.double().sin()])
    assert [found.name for found in treetrace.status(compiled).captures] == ["wave"] * 2


def test_nothing_is_captured_where_that_is_switched_off():
    compiled = eagerly(sine)
    with config.patch(disable=True):
        compiled(X)
    torch.compiler.disable(compiled)(X)
    assert not compiled.captures
    compiled(X)
    assert_close(torch._dynamo.run(compiled)(X[None]), X[None].sin())
    assert len(compiled.captures) == 1


def test_a_recapture_may_be_an_error():
    compiled = eagerly(sine)
    with config.patch(error_on_recompile=True):
        compiled(X)
        with pytest.raises(torch._dynamo.exc.RecompileError, match="`x` changed"):
            compiled(X[None])


@pytest.mark.parametrize("way", ["max_captures", "recompile_limit", "config"])
def test_a_limit_on_captures_holds_whether_they_pay_or_not(way):
    compiled = eagerly(sine, dynamic=False, **({} if way == "config" else {way: 40}))
    with config.patch({"recompile_limit": 40} if way == "config" else {}):
        for size in range(1, 50):
            compiled(torch.ones(size))
    assert len(compiled.captures) == 40


def test_reaching_the_limit_may_be_an_error():
    compiled = eagerly(sine, recompile_limit=1)
    compiled(X)
    with config.patch(fail_on_recompile_limit_hit=True), pytest.raises(treetrace.TooManyCaptures):
        compiled(X[None])


@pytest.mark.parametrize("setting, count", [("automatic_dynamic_shapes", 3), ("assume_static_by_default", 1)])
def test_settings_for_dynamic_shapes(setting, count):
    compiled = treetrace.compile(sine, backend=(seen := Recording()))
    with config.patch({setting: False}):
        for size in 2, 3, 4:
            compiled(torch.ones(size))
    assert len(seen) == count


@pytest.mark.parametrize("outside, inside", [(True, None), (False, True), (True, False)])
def test_a_break_may_be_an_error(outside, inside):
    def fn(x):
        with torch._dynamo.error_on_graph_break(outside if inside is None else inside):
            torch._dynamo.graph_break()
        return x + 1

    with torch._dynamo.error_on_graph_break(outside):
        if inside is False:
            assert_close(eagerly(fn)(X), X + 1)
        else:
            with pytest.raises(treetrace.Unsupported, match="graph_break"):
                eagerly(fn)(X)


def test_a_skipped_function_runs_as_plain_python():
    skipped = torch._dynamo.decorators.skip(lambda: torch.compiler.is_compiling())
    assert eagerly(lambda: (skipped(), torch.compiler.is_compiling()))() == (False, True)


@pytest.mark.skipif(not hasattr(torch.compiler, "set_default_backend"), reason="needs a newer torch")
def test_the_default_backend():
    torch.compiler.set_default_backend(seen := Recording())
    try:
        treetrace.compile(sine)(X)
    finally:
        torch.compiler.set_default_backend(None)
    assert len(seen) == 1


@pytest.mark.parametrize("backend", [Recording(), "aot_eager"])
def test_an_unbacked_axis_has_one_graph_for_every_size(backend):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.ones(4, 8)
    torch._dynamo.decorators.mark_unbacked(x, 0)
    compiled = treetrace.compile(model, backend=backend)
    for batch in x, torch.ones(1, 8), torch.ones(7, 8):
        assert_close(compiled(batch), model(batch))
    ((unit,),) = [capture._tiers.schedule.calls_of for capture in compiled.captures]
    assert len(unit.variants) == 1


def test_the_range_of_a_marked_axis():
    compiled, inside, outside = eagerly(sine), torch.ones(4), torch.ones(9)
    for x in inside, outside:
        torch._dynamo.mark_dynamic(x, 0, min=3, max=8)
    compiled(inside)
    assert [compiled.captures[0].check(torch.ones(size)) for size in (2, 3, 8, 9)] == [
        False,
        True,
        True,
        False,
    ]
    with pytest.raises(ValueError, match="max=8"):
        compiled(outside)


def test_torchs_specs_of_shapes():
    specs = pytest.importorskip("torch.fx.experimental.dynamic_spec")
    rows = specs.ShapeVar("rows", max=9)
    spec = {"x": specs.TensorSpec([rows, None]), "y": specs.TensorSpec([rows])}

    def fn(x, y):
        return x.sum(1) + y

    wrappers = [
        eagerly(fn, dynamic_shapes=spec),
        eagerly(fn, shapes_spec=specs.ShapesSpec(specs.ParamsSpec(spec))),
    ]
    if hasattr(specs, "dynamic_spec"):
        wrappers.append(eagerly(marked := specs.dynamic_spec(spec)(lambda x, y: fn(x, y))))
        program = treetrace.export(marked, (torch.ones(3, 2), torch.ones(3)))
        assert program.module()(torch.ones(5, 2), torch.ones(5)).tolist() == [3] * 5
    for compiled in wrappers:
        compiled(torch.ones(3, 2), torch.ones(3))
        assert compiled.captures[0].check(torch.ones(5, 2), torch.ones(5))


def test_what_is_ignored_is_told_once_and_is_in_the_manual(monkeypatch):
    monkeypatch.setattr(ignored_controls, "_told", set())
    with config.patch(compiled_autograd=True), pytest.warns(RuntimeWarning) as said:
        eagerly(sine, options={"use_aoti": True})(X), eagerly(sine)(X)
    assert [str(found.message).split("`")[1] for found in said] == ["use_aoti", "compiled_autograd"]
    assert (
        ignored_controls.as_markdown()
        in (Path(__file__).parents[2] / "docs" / "coming-from-torch.md").read_text()
    )


def test_torch_logs(caplog):
    compiled = eagerly(lambda x: (torch._dynamo.graph_break(), x.sin()))
    torch._logging.set_logs(graph_breaks=True, recompiles=True)
    logging.getLogger("torch._dynamo").addHandler(caplog.handler)
    try:
        compiled(X), compiled(X[None])
    finally:
        logging.getLogger("torch._dynamo").removeHandler(caplog.handler)
        torch._logging.set_logs()
    assert "`graph_break` is called" in caplog.text and "`x` changed" in caplog.text


def test_a_profile_has_the_call_and_the_programs_labels():
    def step(x):
        with torch.profiler.record_function("outer"):
            for _ in range(2):
                with torch.profiler.record_function("inner"):
                    x = x.sin()
        return x.cos()

    (compiled := eagerly(step))(X)
    with torch.profiler.profile() as profile:
        compiled(X)
    found = [(event.name, event.cpu_parent and event.cpu_parent.name) for event in profile.events()]
    inner = [("inner", "outer"), ("aten::sin", "inner")]
    assert found == [
        ("treetrace: step", None),
        ("outer", "treetrace: step"),
        *inner * 2,
        ("aten::cos", "treetrace: step"),
    ]


@pytest.mark.slow
def test_run_reaches_the_processes_that_a_script_starts(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.OWN = 'kept'")
    worker = "import torch; print(OWN, type(torch.compile(abs)).__module__)"
    (tmp_path / "launch.py").write_text(
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}])"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    said = subprocess.check_output(
        [sys.executable, "-m", "treetrace", "run", "launch.py"], cwd=tmp_path, text=True
    )
    assert said.split() == ["kept", "treetrace._compiled"]


def test_wrap_calls_its_function():
    assert_close(treetrace.trace(lambda x: torch.ops.higher_order.wrap(sine, x))(X), X.sin())


def test_each_call_begins_a_step_of_cuda_graphs():
    from torch._dynamo.mutation_guard import GenerationTracker

    importlib.import_module("torch._inductor.cudagraph_trees")
    before = GenerationTracker.generation
    eagerly(sine)(X)
    assert GenerationTracker.generation == before + 1


def test_a_step_is_marked_before_the_graph_that_follows():
    from torch._inductor.cudagraph_trees import MarkStepBox

    def backend(module, inputs):
        return lambda *args: seen.append(MarkStepBox.mark_step_counter) or module(*args)

    seen, before = [], MarkStepBox.mark_step_counter
    treetrace.compile(lambda x: (torch.compiler.cudagraph_mark_step_begin(), x.sin()), backend=backend)(X)
    assert seen == [before - 1]


def test_state_has_a_static_address_unless_it_is_unaligned():
    model, marked, seen = nn.Linear(5, 1, bias=False), torch.ones(4), Recording()
    model.own, model.unaligned = torch.ones(3), torch.ones(7)[1:]
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.weight]["kept"] = torch.ones(8)
    torch._dynamo.mark_static_address(marked)

    def total(*given):
        state = model.weight, model.own, model.unaligned, optimizer.state[model.weight]["kept"]
        return sum(tensor.sum() for tensor in (*given, *state))

    treetrace.compile(total, backend=seen)(X, marked)
    assert seen.static_sizes() == {3, 4, 5, 8}


def test_an_error_at_the_limit_comes_at_torchs_default_too():
    compiled = treetrace.compile(lambda x: x + 1, backend="eager", dynamic=False)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for size in range(8):
            compiled(torch.ones(size))
        with pytest.raises(treetrace.TooManyCaptures):
            compiled(torch.ones(9))


def test_a_known_break_raises_once_breaks_are_forbidden():
    compiled, x = treetrace.compile(lambda x: (x + 1) * os.getpid(), backend="eager"), torch.ones(2)
    want = compiled(x)
    with torch._dynamo.error_on_graph_break(True), pytest.raises(treetrace.Unsupported, match="getpid"):
        compiled(x)
    assert torch.equal(compiled(x), want)


def test_dynamos_counter_of_graphs_is_kept_up():
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    treetrace.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    assert counts["unique_graphs"] == before + 1
