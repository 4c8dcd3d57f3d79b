"""The command line, mostly in this process: starting another costs an import of torch."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from treetrace import _cli
from treetrace.core.process import progress

SOURCE = """
import os
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2)

    def forward(self, x):
        return self.linear(x).relu()

net = Net()
size = 3
build = lambda: Net()
masked = lambda x, scale=2, *, Mask: x * Mask * scale
add = lambda x, y: x + y
stamp = lambda x: x + os.getpid()
Linear = torch.nn.Linear
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "zoo.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(line, *more):
        try:
            code = _cli.main([*line.split(), *more])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    yield run
    sys.modules.pop("zoo", None)
    sys.modules.pop("broken", None)


@pytest.mark.parametrize("target", ["zoo.py:Net", "zoo.py:net", "zoo:net", "zoo:net.linear"])
def test_explain(run, target, tmp_path):
    code, out, _ = run(f"explain {target} --html page.html --input", " Float32 [ Batch , 3 ] ")
    assert code == 0 and "float32[batch, 2]" in out
    assert (tmp_path / "page.html").read_text().endswith("</html>\n")


def test_export_with_a_shared_dim(run):
    assert run("export zoo.py:add -i float32[n=6,3] -i int64[n,1] -o add.pt2")[0] == 0
    x, y = torch.randn(9, 3), torch.ones(9, 1, dtype=torch.long)
    assert torch.equal(torch.export.load("add.pt2").module()(x, y), x + y)


@pytest.mark.parametrize("form", ["plain", "checkpoint", "compiled", "safetensors"])
def test_export_of_what_a_factory_makes_with_its_weights(run, form):
    state, name = {"linear.weight": torch.ones(2, 3), "linear.bias": torch.ones(2)}, f"saved.{form}"
    if form == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(state, name)
    else:
        wrapped = {f"_orig_mod.{key}": value for key, value in state.items()}
        torch.save(
            {"plain": state, "checkpoint": {"model": state, "step": 7}, "compiled": wrapped}[form], name
        )
    assert run(f"export zoo.py:build() --weights {name} -i float32[3] -o net.pt2")[0] == 0
    assert torch.export.load("net.pt2").module()(torch.ones(3)).tolist() == [4, 4]


def test_export_with_a_keyword_and_a_range(run):
    assert run("export zoo.py:masked -i Mask=bool[n:..6] -i float32[n:5..] -o net.pt2")[0] == 0
    program = torch.export.load("net.pt2")
    assert program.module()(torch.ones(6), Mask=torch.arange(6) > 4).sum() == 2
    assert [(bounds.lower, bounds.upper) for bounds in program.range_constraints.values()] == [(5, 6)]


def test_plugins(run):
    code, out, _ = run("plugins")
    assert code == 0 and ["cond", "built"] in [line.split()[:2] for line in out.splitlines()]


@pytest.mark.parametrize("command", ["explain", "export -o out.pt2"])
def test_a_refusal(run, command):
    code, out, err = run(f"{command} zoo.py:stamp -i float32[]")
    assert code == 1 and "os.getpid()" in out + err and "Traceback" not in err
    assert os.listdir() == ["zoo.py"]


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        (["zoo.py"], "FILE.py:NAME"),
        (["gone.py:f"], "no file"),
        (["no_such_package.module:f"], "no module"),
        (["zoo.py:nett"], "did you mean 'net'"),
        (["zoo.py:size"], "cannot be called"),
        (["zoo.py:Linear"], "needs arguments"),
        (["zoo.py:net"], "one --input for each"),
        (["zoo.py:net", "-i", "float32[2 3]"], "not a size"),
        (["zoo.py:net", "-i", "float32[-1]"], "not a size"),
        (["zoo.py:net", "-i", "real[2]"], "not a dtype"),
        (["zoo.py:net", "-i", "float32[n=2,n=3]"], "both 2 and 3"),
        (["zoo.py:net", "-i", "float32[n=9:1..8]"], "cannot be 9"),
        (["zoo.py:net", "-i", "x=float32[3]", "-i", "x=float32[3]"], "x is given twice"),
        (["zoo.py:add()"], "needs arguments"),
        (["zoo.py:net", "--weights", "zoo.py"], "does not hold the weights"),
        (["zoo.py:add", "--weights", "zoo.py"], "needs a module"),
        (["zoo.py:net", "--html", "gone/page.html"], "no folder"),
    ],
)
def test_a_wrong_command(run, arguments, complaint):
    code, out, err = run("explain", *arguments)
    assert (code, out) == (2, "") and complaint in err


def test_an_error_on_import_shows_the_users_frames(run, tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0")
    code, _, err = run("explain broken.py:f")
    assert code == 1 and 'broken.py", line 1' in err and "_cli.py" not in err


@pytest.mark.parametrize(
    "stop, expected", [(lambda: signal.raise_signal(signal.SIGINT), 130), (lambda: 1 / 0, 1)]
)
def test_no_half_file_is_left(run, stop, expected, tmp_path, monkeypatch):
    (tmp_path / "net.pt2").write_text("old")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    monkeypatch.setattr(torch.export, "save", lambda program, file: (file.write(b"half"), stop()))
    assert run("export zoo.py:net -i float32[2,3] -o net.pt2")[0] == expected
    assert sorted(os.listdir()) == ["net.pt2", "zoo.py"] and (tmp_path / "net.pt2").read_text() == "old"


def test_slow_work_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    with progress.shown("Working"):
        time.sleep(0.3)
    assert capsys.readouterr().err.startswith("Working...")


@pytest.mark.parametrize("flag, answer", [("--help", "usage: treetrace"), ("--version", "treetrace 0.")])
def test_help_and_version_answer_without_torch(flag, answer):
    command = [sys.executable, "-X", "importtime", "-m", "treetrace", flag]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(answer) and "torch" not in done.stderr


def test_a_class_is_exported_in_eval_mode(run):
    x = torch.ones(2, 50)
    assert run("export torch.nn:Dropout -i float32[2,50] -o net.pt2") == (0, "", "Wrote net.pt2\n")
    assert torch.equal(torch.export.load("net.pt2").module()(x), x)
    assert "net is in training mode" in run("export zoo.py:net -i float32[2,3] -o net.pt2")[2]


@pytest.mark.parametrize("name", ["net.onnx", "Net.v2.ONNX"])
def test_export_to_onnx(run, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert run(f"export zoo:net -i float32[batch,3] -o {name}")[:2] == (0, "")
    x = torch.randn(7, 3)
    (result,) = onnxruntime.InferenceSession(name).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(result), sys.modules["zoo"].net(x))
    assert sorted(os.listdir()) == [name, "zoo.py"]


def test_export_to_onnx_without_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    code, _, err = run("export zoo.py:net -i float32[2,3] -o net.onnx")
    assert code == 2 and "treetrace[onnx]" in err and os.listdir() == ["zoo.py"]


LOOKS_AROUND = """
import atexit, os, sys
def shown(value):
    return value if isinstance(value, str | dict | None) else getattr(value, "name", type(value))
print(sorted((name, str(shown(value))) for name, value in globals().items()), type(__loader__))
print(sys.argv, sys.orig_argv, sys.path, shown.__code__.co_filename, "torch" in sys.modules)
atexit.register(lambda: print(sys.modules["__main__"].shown is shown, sys.argv))
sys.excepthook = lambda kind, error, frames: print(kind, frames.tb_frame.f_code.co_name)
1 / 0
"""


@pytest.mark.parametrize("words", ["job/__main__.py -- -m", "./job/../link.py", "job --help", "-m job -x"])
def test_a_script_sees_what_it_does_under_python(words, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "__main__.py").write_text(LOOKS_AROUND)
    (tmp_path / "link.py").symlink_to("job/__main__.py")
    plain, ours = (
        subprocess.run([sys.executable, *start, *words.split()], cwd=tmp_path, capture_output=True, text=True)
        for start in ([], ["-m", "treetrace", "run"])
    )
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout) and "ZeroDiv" in ours.stdout


def test_a_script_that_imports_treetrace_before_torch(tmp_path):
    (tmp_path / "job.py").write_text(
        "from treetrace import trace\nimport torch\nprint(torch.compile(abs, backend='eager').breaks)"
    )
    command = [sys.executable, "-m", "treetrace", "run", "job.py"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[]\n"
