"""`compile`: every program runs as in plain Python, and its tensor work is in graphs."""

import contextlib
import copy
import functools
import inspect
import os
import pickle
import subprocess
import sys
import time
import traceback
import warnings
import weakref

import oracle
import pytest
import torch
import treetrace
from torch import nn
from torch.testing import assert_close

X = torch.arange(1.0, 4.0)
native = os.getpid


class Counting:
    """A backend that counts the graphs that it is given, and the sines that they compute."""

    def __init__(self):
        self.graphs = self.sines = 0

    def __call__(self, module, inputs):
        self.graphs += 1
        sines = sum(node.target == "sin" for node in module.graph.nodes)

        def run(*args):
            self.sines += sines
            return module(*args)

        return run


def helper(x):
    y = x.sin()
    native()
    return y.sin()


class Made:
    def __init__(self, x):
        self.first = x.sin()
        native()
        self.second = self.first.sin()


class Base(nn.Module):
    def forward(self, x):
        return helper(x)


class Derived(Base):
    def forward(self, x):
        native()
        return super().forward(x).sin()


def deep(x, depth=5):
    return (deep(x, depth - 1) if depth else helper(x)).sin()


def in_loops(x):
    for index, scale in enumerate([1, 2, 3] * 5):
        while scale:
            x, scale = helper(x) + index, scale - 1
    return x


def in_handlers(x):
    try:
        x = x.sin()
        os.stat("")
    except OSError as error:
        x = helper(x)
        assert sys.exception() is error
        try:
            raise KeyError(native())
        except KeyError as inner:
            assert inner.__context__ is error
    finally:
        x = helper(x)
    return x


@contextlib.contextmanager
def managed(log):
    log.append("in")
    try:
        yield
    except ValueError:
        log.append("caught")


def in_regions(x):
    log = []
    with torch.no_grad(), torch.autocast("cpu"), managed(log), torch.profiler.record_function("label"):
        y = helper(x)
        log.append((y[None] @ y[:, None]).dtype)
        raise ValueError
    return y.sin(), log, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")


def steps(x):
    for _ in range(3):
        x = helper(x) + ((yield x) or 0)
    yield from [x.sin()]


def in_generators(x):
    running = steps(x)
    return next(running), running.send(2), list(running), sum(helper(x + n) for n in range(2))


def in_closures(x):
    def inner():
        nonlocal x
        x = helper(x)

    inner()
    return [functools.partial(helper, x)() for _ in range(2)], Made(x).second, sorted(locals())


def in_matches(x):
    match {"k": [x, native()]}:
        case {"k": [first, int()]}:
            return helper(first)


HOOKED = Derived()
HOOKED.register_forward_hook(lambda module, args, out: helper(out))
PROGRAMS = {
    "deep": (deep, 8),
    "loops": (in_loops, 60),
    "handlers": (in_handlers, 5),
    "regions": (in_regions, 3),
    "generators": (in_generators, 11),
    "closures": (in_closures, 8),
    "matches": (in_matches, 2),
    "module": (Derived(), 3),
    "hooked": (HOOKED, 5),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_tracing_goes_on_after_a_break(name):
    (fn, sines), backend = PROGRAMS[name], Counting()
    compiled = treetrace.compile(fn, backend=backend)
    for _ in range(5):
        backend.sines = 0
        oracle.assert_same(fn(X), compiled(X))
        assert backend.sines == sines
    assert backend.graphs <= 8 and compiled.breaks


def test_gradients_draws_and_effects_keep_their_order():
    def fn(x, log):
        log.append(torch.rand(()))
        y = (x * torch.rand(3)).sin()
        log.append(os.stat(".").st_nlink * len(log))
        return y * torch.rand(3)

    def outcome(fn):
        torch.manual_seed(0)
        x, log = X.clone().requires_grad_(), []
        fn(x, log).sum().backward()
        return x.grad, log

    for backend in "eager", "aot_eager":
        oracle.assert_same(outcome(fn), outcome(treetrace.compile(fn, backend=backend)))


def test_a_break_names_the_users_line_and_call():
    def fn(x):
        x = x + time.time() * 0
        return x + len(os.path.abspath("a"))

    compiled, first = treetrace.compile(fn, backend="eager"), fn.__code__.co_firstlineno
    compiled(X)
    report = treetrace.explain(fn, (X,))
    for breaks in compiled.breaks, report.breaks:
        assert [(found.file, found.line) for found in breaks] == [
            (__file__, first + 1),
            (__file__, first + 2),
        ]
        assert "`time.time`" in str(breaks[0]) and "`os.path.abspath`" in str(breaks[1])
    assert all(f"test_compile.py:{first + 2}" in text for text in (str(report), report.to_html()))
    compiled.reset()
    assert not compiled.breaks and not compiled.captures


def test_a_native_error_has_the_users_line():
    def fn(x):
        return x + os.stat("").st_size

    with pytest.raises(FileNotFoundError) as caught:
        treetrace.compile(fn, backend="eager")(X)
    assert traceback.extract_tb(caught.tb)[-1].line == 'return x + os.stat("").st_size'


def test_a_name_keeps_its_object_alive_over_a_break(tmp_path):
    import tempfile

    def fn(x):
        folder = tempfile.TemporaryDirectory(dir=tmp_path)
        return x + len(folder.name) * 0, len(os.listdir(tmp_path))

    with warnings.catch_warnings(action="ignore"):
        assert treetrace.compile(fn, backend="eager")(X)[1] == 1


@pytest.mark.parametrize("value", [str, lambda n: n / 7, lambda n: (1,) * n, lambda n: [1] * n])
def test_a_value_that_keeps_changing_is_not_specialised_on(value):
    def fn(x, given):
        y = x.sin()
        y = y * (given if type(given) is float else len(given * 2))
        return y.sin()

    backend = Counting()
    compiled = treetrace.compile(fn, backend=backend)
    for n in range(2, 100):
        backend.sines = 0
        assert_close(compiled(X, value(n)), fn(X, value(n)))
    assert backend.graphs <= 12 and backend.sines == 2


def test_a_recapture_names_the_line_that_needs_the_guard():
    def fn(x, name):
        x = x + 1
        return x if name == "a" else -x

    traced = treetrace.trace(fn)
    traced(X, "a"), traced(X, "b")
    assert f"test_compile.py:{fn.__code__.co_firstlineno + 2}" in str(traced.captures[1].recapture)


def test_a_failing_graph_is_handled_as_in_plain_python():
    def fn(x, at):
        try:
            return helper(x)[at]
        except IndexError:
            return x.sin()

    for backend in "eager", "aot_eager":
        compiled = treetrace.compile(fn, backend=backend)
        for at in torch.tensor([[0], [7], [1]]):
            assert_close(compiled(X, at), fn(X, at))


def test_calls_under_a_mode_or_a_transform_run_eagerly():
    from torch.utils.flop_counter import FlopCounterMode

    compiled = treetrace.compile(lambda x: (x @ x.T).sum(), backend="aot_eager")
    with FlopCounterMode(display=False) as counter:
        compiled(torch.ones(2, 2))
    assert counter.get_total_flops() == 16
    assert torch.func.grad(compiled)(torch.ones(2, 2)).tolist() == [[4, 4]] * 2
    assert not compiled.captures and compiled(torch.ones(2, 2)) == 8 and compiled.captures


def test_torchs_directives():
    @torch.compiler.disable
    def hidden(x):
        return x.sin() + torch.compiler.is_compiling()

    def fn(x):
        x = hidden(x.sin())
        torch._dynamo.graph_break()
        return x.sin()

    backend = Counting()
    compiled = treetrace.compile(fn, backend=backend)
    assert_close(compiled(X), fn(X))
    assert backend.sines == 2 and len(compiled.breaks) == 2
    with pytest.raises(treetrace.Unsupported, match="disable"):
        treetrace.compile(fn, backend="eager", fullgraph=True)(X)


def test_marks_stances_and_reset():
    compiled, marked = treetrace.compile(lambda x: x.sin(), backend="eager"), torch.ones(5)
    with torch.compiler.set_stance("force_eager"):
        compiled(marked)
    assert not compiled.captures
    torch._dynamo.mark_dynamic(marked, 0)
    compiled(marked), compiled(torch.ones(9))
    with torch.compiler.set_stance("eager_on_recompile"):
        compiled(torch.ones(2, 2))
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="needs a capture"):
        compiled(torch.ones(2, 2))
    with torch.compiler.set_stance(force_backend=(forced := Counting())):
        compiled(X)
    assert len(compiled.captures) == forced.graphs == 1
    torch.compiler.reset()
    assert not compiled.captures


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "nope"},
        {"mode": "nope"},
        {"options": {"nope": 1}},
        {"dynamic": 1},
        {"fullgraph": "y"},
        {"inplace": True},
    ],
)
def test_a_wrong_argument_fails_at_once_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        treetrace.compile(helper, **options)


class Generating(nn.Linear):
    def generate(self, x):
        return self(self(x))


def test_inplace_and_the_advice_to_use_it():
    model, backend = Generating(3, 3), Counting()
    traced = treetrace.trace(model)
    with pytest.warns(RuntimeWarning, match="inplace=True") as warned:
        assert_close(traced.generate(X), traced.generate(X))
    assert len(warned) == 1
    assert treetrace.compile(model, backend=backend, inplace=True) is model and type(model) is Generating
    with torch.no_grad():
        model.generate(X)
    assert backend.graphs == 1


def test_the_wrapper_is_what_libraries_expect():
    model = nn.Linear(3, 3)
    compiled = treetrace.compile(model, backend="eager")
    assert compiled._orig_mod is model and list(inspect.signature(compiled.forward).parameters) == ["input"]
    for twin in copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled)):
        assert_close(twin(X), model(X))
        assert len(twin.captures) == 1 and twin.breaks == []
    compiled.forward = torch.no_grad()(compiled.forward)
    assert not compiled(X).requires_grad and treetrace.compile(model, disable=True) is model


def test_a_refused_call_leaves_other_calls_their_captures():
    traced = treetrace.trace(lambda x, flag: x + (native() if flag else 0), fallback=True)
    with pytest.warns(RuntimeWarning) as warned:
        for flag in True, False, True:
            assert_close(traced(X, flag), X + native() * flag)
    assert len(traced.captures) == len(warned) == 1


def test_replacing_torch_compile():
    theirs, model, backend = torch.compile, nn.Linear(3, 3), Counting()
    with treetrace.replacing_torch_compile():
        compiled = torch.compile(backend="eager")(helper)
        model.compile(backend=backend)
    compiled(X), model(X)
    assert torch.compile is theirs and compiled.breaks and backend.graphs == 1


def test_run(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, sys, torch\n"
        "f = torch.compile(lambda x: x.exp() + os.getpid() * 0, backend='eager')\n"
        "print(f(torch.zeros(())), sys.argv[1:])\n"
        "sys.exit(3)"
    )
    command = [sys.executable, "-m", "treetrace", "run", "script.py", "--epochs", "2", "-m"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "tensor(1.) ['--epochs', '2', '-m']\n")
    assert "2 graphs, 1 break" in done.stderr and "script.py:2" in done.stderr


def test_generate_makes_no_more_graphs_for_more_tokens():
    import transformers

    config = transformers.GPT2Config(
        n_layer=2, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=None
    )
    model, prompt, graphs = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]]), []
    for count in 12, 60:
        compiled = treetrace.compile(model.generate, backend=(backend := Counting()))
        assert torch.equal(
            compiled(prompt, max_new_tokens=count), model.generate(prompt, max_new_tokens=count)
        )
        graphs.append(backend.graphs)
    assert graphs[0] == graphs[1] < 8


class WithACell(Base):
    def forward(self, x):
        native()
        return super().forward(x) + len([self.training for _ in range(2)])


class Finalised:
    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.append("gone")


def held_by_a_dead_name(x):
    log = []
    holder = [Finalised(log)]
    count = len(holder)
    native()
    return x + count, list(log)


def dropped_in_its_turn(x):
    log = []
    thing = Finalised(log)
    y = x + 1
    del thing
    log.append("after")
    return y, log


def weakly_held(x):
    thing = Base()
    reference = weakref.ref(thing)
    native()
    return reference() is None


def fails_after_a_write_and_a_draw(x):
    x = x.clone()
    native()
    try:
        noise = x.add_(1) + torch.rand(3)
        torch.linalg.cholesky(-torch.eye(2) * x[0])
    except RuntimeError:
        native()
    return x, noise


def array_on_a_tensor(x):
    array = x.clone().numpy()
    torch.from_numpy(array).add_(1)
    return array.tolist()


def recorded(x):
    with warnings.catch_warnings(record=True, action="always") as seen:
        native()
        warnings.warn("careful", stacklevel=1)
        return len(seen)


def hashed(x):
    y, members = x + 1, set(range(100))
    members -= set(range(100)) - {1, 8, 64, 99}
    before = hash(y), list(members)
    native()
    return before == (hash(y), list(members))


def gradient_of_an_inner_tensor(x):
    y = x.clone().requires_grad_()
    native()
    y = y * 2
    z = y * y
    native()
    return torch.autograd.grad((z + y).sum(), y)


STATEFUL = WithACell(), held_by_a_dead_name, dropped_in_its_turn, weakly_held, fails_after_a_write_and_a_draw
STATEFUL += array_on_a_tensor, recorded, hashed, gradient_of_an_inner_tensor


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("fn", STATEFUL)
def test_state_crosses_a_break(fn, backend):
    def calls(wrap):
        wrapped = wrap(fn)
        return [wrapped(X) for _ in range(3)]

    wraps = (lambda fn: fn), treetrace.compile(backend=backend)
    oracle.assert_same(*[oracle.seeded(calls, wrap) for wrap in wraps])
