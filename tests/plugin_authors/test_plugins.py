"""Registering plugins, their precedence and their errors, and the example package."""

import ast
import os
import queue
import re
import runpy
import shutil
import subprocess
import sys
import types
import zlib
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint
import treetrace
from torch.testing import assert_close
from treetrace import _plugins
from treetrace import plugin_api as api
from treetrace.core import hookspecs

ROOT = Path(__file__).parents[2]
X = torch.tensor([1.0, 2.0])


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(_plugins, "_registered", {})
    monkeypatch.setattr(_plugins, "_blocked", set())
    monkeypatch.setattr(_plugins, "_current", None)


def modelling(target, model):
    table = api.ModelTable()
    table.add(target, model)
    return table


def answering(value):
    return modelling(zlib.adler32, lambda t, data: api.from_python(t, value))


def checksum():
    return zlib.adler32(b"tree")


def test_a_c_function_with_no_model_is_refused_with_the_hook_to_use():
    with pytest.raises(treetrace.UnsupportedCall, match=r"(?s)adler32.*treetrace_model"):
        treetrace.trace(checksum)()


def test_plugins_given_to_one_function_affect_no_other():
    plugin = modelling(zlib.adler32, api.pure(zlib.adler32))
    assert treetrace.trace(checksum, plugins=[plugin])() == checksum()
    assert treetrace.capture(checksum, (), plugins=[plugin]).graph_module() == checksum()
    with pytest.raises(treetrace.UnsupportedCall):
        treetrace.trace(checksum)()


def test_changing_the_plugins_invalidates_captures():
    traced, first = treetrace.trace(checksum), treetrace.register_plugin(answering(1))
    assert traced() == 1
    second = treetrace.register_plugin(answering(2))
    assert traced() == 2
    treetrace.unregister_plugin(second)
    assert traced() == 1
    treetrace.unregister_plugin(first)
    with pytest.raises(treetrace.UnsupportedCall):
        traced()


def test_a_functions_own_plugins_outrank_registered_ones():
    traced = treetrace.trace(checksum, plugins=[answering(1)])
    treetrace.register_plugin(answering(2))
    assert traced() == 1


def test_outside_plugins_outrank_built_in_ones():
    plugin = modelling(torch.sin, api.Polyfill(torch.cos))
    assert_close(treetrace.trace(lambda x: torch.sin(x), plugins=[plugin])(X), X.cos())


def test_an_outside_model_outranks_a_built_in_handler():
    plugin = modelling(torch.utils.checkpoint.checkpoint, api.Polyfill(lambda fn, x, **_: -x))
    traced = treetrace.trace(
        lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False), plugins=[plugin]
    )
    assert_close(traced(X), -X)


def test_a_hook_is_asked_once_and_told_of_each_capture():
    class Listener:
        asked, captures = [], []

        @treetrace.hookimpl
        def treetrace_model(self, target):
            self.asked.append(target)

        @treetrace.hookimpl
        def treetrace_captured(self, capture):
            self.captures.append(capture)

    traced = treetrace.trace(lambda x: torch.sin(torch.sin(x)), plugins=[Listener()])
    for x in X, X.double(), X:
        traced(x)
    assert sum(target is torch.sin for target in Listener.asked) == 1
    assert Listener.captures == list(traced.captures) and len(Listener.captures) == 2


def test_a_query_is_guarded_and_a_deferred_call_is_replayed():
    state, log = {"level": 1}, []

    def level():
        return state["level"]

    def report(value):
        log.append(value)

    table = modelling(level, lambda t: api.query(t, level))
    table.add(report, lambda t, value: api.defer(t, "report", report, value))
    traced = treetrace.trace(lambda x: report(x * level()), plugins=[table])
    for state["level"] in 1, 1, 5:
        traced(X)
    assert_close(log, [X, X, 5 * X])


def test_an_opaque_call_keeps_its_place_and_its_writes():
    def through_numpy(x, *, by):
        x.numpy()[:] += by
        return [x.clone(), int(x.sum())]

    def model(t, x, *, by):
        returns = api.call(t, list, api.make_tuple([api.tensor_like(t, x), api.from_python(t, 0)]))
        return api.call_opaque(t, through_numpy, [x], {"by": by}, returns=returns, writes=[x])

    def program(by):
        x = torch.zeros(2)
        through_numpy(x, by=by)
        return x[0].item(), through_numpy(x, by=1), x

    traced = treetrace.trace(program, plugins=[modelling(through_numpy, model)], dynamic=True)
    for by in 2, 3, 4:
        assert_close(traced(by), program(by))
    assert len(traced.captures) == 1


def test_a_model_can_raise_an_error_that_the_program_catches():
    def model(t, data):
        raise api.error(t, KeyError, "no such data")

    def program():
        try:
            return checksum()
        except KeyError as error:
            return error.args

    assert treetrace.trace(program, plugins=[modelling(zlib.adler32, model)])() == ("no such data",)


def test_a_polyfill_can_refuse_and_the_program_cannot_catch_that():
    def program():
        try:
            return checksum()
        except Exception:
            return None

    plugin = modelling(zlib.adler32, api.Polyfill(lambda data: api.refuse("Not today.")))
    with pytest.raises(treetrace.Unsupported, match="Not today"):
        treetrace.trace(program, plugins=[plugin])()


def test_a_variable_kind_makes_a_type_a_constant():
    class Unit:
        pass

    table, seen = api.ModelTable(), []
    table.represent(api.VariableKind(constant=True, pinned=True), Unit)
    table.add(zlib.adler32, lambda t, unit: seen.append(api.to_python(t, unit)))
    traced, units = treetrace.trace(lambda unit: zlib.adler32(unit), plugins=[table]), [Unit(), Unit()]
    for unit in units * 2:
        traced(unit)
    assert seen == units


def test_a_custom_op_is_one_node():
    @torch.library.custom_op("treetrace_test::through_numpy", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2)

    op.register_fake(torch.empty_like)
    traced = treetrace.trace(lambda x: op(x))
    assert_close(traced(X), 2 * X)
    calls = [
        node.target for node in traced.captures[0].graph_module.graph.nodes if node.op.startswith("call")
    ]
    assert calls == [torch.ops.treetrace_test.through_numpy.default]


class FailingHook:
    @treetrace.hookimpl
    def treetrace_model(self, target):
        raise KeyError("oops")


class MisspeltHook:
    @treetrace.hookimpl
    def treetrace_modle(self, target):
        return None


class Unmarked:
    def treetrace_model(self, target):
        return None


@pytest.mark.parametrize(
    "plugin, reason",
    [
        (FailingHook(), "KeyError: 'oops'"),
        (MisspeltHook(), "treetrace_modle"),
        (Unmarked(), "implements no hook"),
        (modelling(zlib.adler32, lambda t, data: 1 / 0), "ZeroDivisionError"),
        (modelling(zlib.adler32, lambda t, data: 5), "not a Variable"),
        (modelling(zlib.adler32, 5), "not callable"),
    ],
)
def test_a_faulty_plugin_is_named(plugin, reason):
    with pytest.raises(treetrace.PluginError, match=f"'culprit'.*{reason}"):
        treetrace.register_plugin(plugin, "culprit")
        treetrace.trace(checksum, fallback=True)()


def test_a_plugin_that_cannot_be_registered_leaves_no_trace():
    with pytest.raises(treetrace.PluginError):
        treetrace.register_plugin(MisspeltHook())
    assert_close(treetrace.trace(lambda x: x + 1)(X), X + 1)


def test_a_plugin_that_fails_to_load_is_named_and_can_be_blocked(tmp_path, monkeypatch):
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[treetrace]\nbroken = no_such_module\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(treetrace.PluginError, match="'broken'.*ModuleNotFoundError"):
        treetrace.trace(lambda x: x + 1)(X)
    treetrace.unregister_plugin("broken")
    assert_close(treetrace.trace(lambda x: x + 1)(X), X + 1)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: treetrace.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        lambda x: x.sin() if x.sum() > 0 else x.cos(),
    ],
    ids=["ours", "torch", "if"],
)
def test_with_its_plugin_blocked_cond_is_refused(program):
    traced = treetrace.trace(program)
    assert_close(traced(X), X.sin())
    treetrace.unregister_plugin("cond")
    with pytest.raises(treetrace.Unsupported):
        traced(X)


def test_higher_order_plugins_use_only_the_plugin_api():
    for path in (ROOT / "plugins/higher_order").glob("*.py"):
        imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        ours = {(node.module, name.name) for node in imports if node.level > 1 for name in node.names}
        assert ours <= {("core", "plugin_api"), ("core", "_torch"), (None, "pytree")}, path


def test_the_manual_lists_every_hook_and_every_stable_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/plugins.md").read_text()))
    assert {*api.__all__, *[name for name in vars(hookspecs) if name.startswith("treetrace_")]} <= listed


USE_THE_EXAMPLE = """
import zlib, pytest, torch, treetrace
from torch.testing import assert_close
from treetrace_fixpoint import Interval, fixed_point

def root(a):
    return fixed_point(lambda x: (x + a / x) / 2, torch.ones(2), tolerance=1e-5)

for backend in "eager", "finite":
    traced = treetrace.trace(root, backend=backend)
    for values in [4.0, 9.0], [1.0, 400.0]:
        a = torch.tensor(values, requires_grad=backend == "eager")
        assert_close(traced(a), root(a))
        if a.requires_grad:
            assert_close(*[torch.autograd.grad(run(a).sum(), a) for run in (traced, root)])
    (capture,) = traced.captures
    names = [node.name for part in capture.graph_module.modules() for node in part.graph.nodes]
    assert "fixed_point_op" in names, names

assert "while_loop" in treetrace.export(root, (a.detach(),)).graph_module.print_readable(False)
assert treetrace.trace(lambda: zlib.crc32(b"tree"))() == zlib.crc32(b"tree")
doubled = treetrace.trace(lambda box: treetrace.pytree.tree_map(lambda x: 2 * x, box))(Interval(a, a + 1))
assert_close(doubled.high, 2 * a + 2)
with pytest.raises(FloatingPointError, match="log"):
    treetrace.trace(lambda x: x.log() + 1, backend="finite")(-a)
"""


def test_the_example_is_found_through_its_entry_point(tmp_path):
    # Building writes into the source folder, so it is given a copy.
    source = shutil.copytree(ROOT / "examples/treetrace-fixpoint", tmp_path / "source")
    options = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(
        [sys.executable, "-c", USE_THE_EXAMPLE], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_polyfill_that_lacks_a_parameter_is_a_refusal():
    def scaled(x, by=2):
        return x * by

    def fn(x, **options):
        try:
            return scaled(x, **options)
        except TypeError:
            return None

    table = api.ModelTable()
    table.add(scaled, api.Polyfill(lambda x: x * 2))
    traced = treetrace.trace(fn, plugins=[table])
    assert traced(1) == 2 and traced(1, unknown=3) is None
    with pytest.raises(treetrace.UnsupportedCall, match="does not take these arguments"):
        traced(1, by=3)


def test_a_box_holds_the_state_of_a_c_object():
    table, kind = api.ModelTable(), type(zlib.decompressobj())
    table.add(zlib.decompressobj, lambda t: api.box(kind, api.from_python(t, b"")))

    @table.model(kind.flush)
    def flush(t, self):
        return api.unbox(self) or api.refuse("It comes from outside.")

    fn = lambda x, stream: x + len((stream or zlib.decompressobj()).flush())
    traced = treetrace.trace(fn, plugins=[table])
    assert_close(traced(X, None), fn(X, None))
    for refused in (
        lambda: traced(X, zlib.decompressobj()),
        treetrace.trace(zlib.decompressobj, plugins=[table]),
    ):
        with pytest.raises(treetrace.Unsupported):
            refused()


@pytest.fixture(scope="module")
def queues():
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples/queue_plugin.py")))


def drained(jobs):
    return [jobs.get_nowait() for _ in range(jobs.qsize())]


def filled_on_one_side(x):
    jobs = queue.SimpleQueue()
    if x > 0:
        jobs.put(x + 1)
    try:
        return jobs.get_nowait()
    except queue.Empty:
        return x - 1


def test_a_plugins_variable_class_is_joined_divided_and_rebuilt(queues):
    joined, divided = (
        treetrace.trace(fn, plugins=[queues.table]) for fn in (queues.triage, filled_on_one_side)
    )
    for x in torch.tensor([1.0, -1.0]).unbind():
        assert drained(joined(x.clone())) == drained(queues.triage(x))
        assert divided(x.clone()) == filled_on_one_side(x)
    assert len(joined.captures) == len(divided.captures) == 1


def test_a_plugins_rules_keep_an_op_from_the_backend():
    def wave(x):
        return x.sin()

    table, seen = api.ModelTable(), []
    table.add(wave, api.tensor_operation(wave, api.OpRules(stays_eager=True)))

    def backend(module, inputs):
        seen.extend(node.target for node in module.graph.nodes)
        return module.forward

    x = torch.ones(2)
    compiled = treetrace.compile(lambda x: wave(x * 2) + 1, backend=backend, plugins=[table])
    assert torch.equal(compiled(x), (x * 2).sin() + 1) and seen and wave not in seen


def test_a_model_may_fall_back_on_the_original_and_catch_its_error():
    def root(x, kind):
        if kind != "cube":
            raise ValueError(kind)
        return x ** (1 / 3)

    def model(t, x, kind):
        try:
            return api.call_original(t, root, x, kind)
        except api.Raised:
            return api.call_method(t, x, "sqrt")

    (table := api.ModelTable()).add(root, model)
    traced = treetrace.trace(lambda x: (root(x, "cube"), root(x, "square")), plugins=[table])
    torch.testing.assert_close(traced(torch.tensor(64.0)), (torch.tensor(4.0), torch.tensor(8.0)))


def test_memory_keys_are_guarded():
    def share(a, b):
        return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()

    table, x = api.ModelTable(), torch.ones(4)
    table.add(share, lambda t, a, b: api.from_python(t, api.memory_key(t, a) == api.memory_key(t, b)))
    traced = treetrace.trace(lambda a, b: (share(a, b), share(a, a[1:]), share(a, a + 1)), plugins=[table])
    assert traced(x[:2], torch.ones(2)) == (False, True, False)
    assert traced(x[:2], x[2:]) == (True, True, False)


def test_a_write_to_a_declared_view_reaches_its_base():
    def tail(x):
        return x.as_strided([2], [1], 1)

    def fn(x):
        base = x + 1
        tail(base).mul_(2)
        return base * 3

    table = api.ModelTable()
    table.add(tail, lambda t, x: api.call_opaque(t, tail, [x], returns=api.tensor_like(t, x, [2]), views=[x]))
    api.check_model(fn, (torch.arange(3.0),), plugins=[table], backend="aot_eager")


def test_a_name_is_not_taken_from_another_plugin():
    first = treetrace.register_plugin(api.ModelTable(), "taken")
    try:
        with pytest.raises(ValueError, match="Another plugin is registered as 'taken'"):
            treetrace.register_plugin(api.ModelTable(), "taken")
    finally:
        treetrace.unregister_plugin(first)


@pytest.mark.parametrize(
    "describe",
    [
        lambda value: value.as_tensor(torch.empty(3)),
        lambda value: value.as_number(int),
        lambda value: value.as_object(complex),
    ],
)
def test_a_graph_value_that_is_described_wrongly(describe):
    def double(x):
        return x * 2

    (table := api.ModelTable()).add(double, lambda t, x: describe(api.GraphValue.of_call(t, double, x)))
    with pytest.raises(treetrace.PluginError):
        treetrace.trace(lambda x: double(x), plugins=[table])(torch.ones(2))


def test_a_graph_values_call_is_made_once_although_a_later_operation_fails():
    calls = []

    def count():
        calls.append(1)
        return len(calls)

    def fn(x, index):
        number = count()
        try:
            return x[index] + number
        except IndexError:
            return x + number

    (table := api.ModelTable()).add(count, lambda t: api.GraphValue.of_call(t, count).as_number(int))
    assert treetrace.compile(fn, backend="eager", plugins=[table])(torch.zeros(1), torch.tensor([5])) == 1
    assert calls == [1]
