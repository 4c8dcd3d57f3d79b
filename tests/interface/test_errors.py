"""The programs of docs/errors.md, and what every message must be like."""

import copy
import os
import pickle
import re
import traceback
from pathlib import Path

import pytest
import torch
import treetrace

START, *SECTIONS = (Path(__file__).parents[2] / "docs/errors.md").read_text().split("\n## ")
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PROGRAMS = {section.partition("\n")[0]: BLOCK.findall(section) for section in SECTIONS}


def run(code, path, names):
    path.write_text(code)
    exec(compile(code, str(path), "exec"), names)


def stamp(x):
    return x + os.getpid()


def refusal_of(fn):
    with pytest.raises(treetrace.Unsupported) as caught:
        treetrace.trace(fn)(torch.ones(2))
    return caught.value


def test_every_public_class_is_documented():
    public = [getattr(treetrace, name) for name in treetrace.__all__]
    errors = {cls.__name__ for cls in public if isinstance(cls, type) and issubclass(cls, Exception)}
    assert errors - {"TraceError"} == set(PROGRAMS)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "InternalError"])
def test_the_program_fails_and_its_repair_runs(name, tmp_path):
    (failing, repaired), names = PROGRAMS[name], {"__name__": "manual"}
    run(BLOCK.search(START)[1], tmp_path / "start.py", names)
    with pytest.raises(treetrace.TraceError) as caught:
        run(failing, tmp_path / "failing.py", names)
    error, lines = caught.value, str(caught.value).splitlines()
    assert type(error) is getattr(treetrace, name)
    assert len(lines) <= 15
    assert error.hint and str(error).endswith(error.hint)
    if name != "TooManyCaptures":  # It is about a whole call.
        assert lines[0].startswith(f"{tmp_path / 'failing.py'}:") and lines[1].strip() in failing
    for twin in pickle.loads(pickle.dumps(error)), copy.deepcopy(error):
        assert (type(twin), str(twin), twin.reason) == (type(error), str(error), error.reason)
    run(repaired, tmp_path / "repaired.py", names)


def test_the_users_line_leads_when_the_cause_is_in_a_library():
    import uuid

    def tagged(x):
        return x, uuid.uuid4()

    lines = str(refusal_of(tagged)).splitlines()
    assert lines[0].startswith(f"{__file__}:{tagged.__code__.co_firstlineno + 1}, in tagged: ")
    assert lines[1] == "    return x, uuid.uuid4()"
    assert lines[2].startswith("  which reaches uuid.py:")


@pytest.mark.parametrize("reasons", [0, 1, 14, 100])
@pytest.mark.parametrize("hints", [1, 14, 100])
def test_no_message_passes_15_lines(reasons, hints):
    error = treetrace.Unsupported("why\r" * reasons, "do this\n" * hints + "w" * 10_000)
    for error.location in None, refusal_of(stamp).location:
        lines = str(error).splitlines()
        assert len(lines) <= 15 and max(map(len, lines)) < 1000
        assert "do this" in lines and (not reasons or lines[0].endswith("why"))


@pytest.mark.parametrize("debug", ["", "0", "1"])
@pytest.mark.parametrize("entry", ["trace", "capture", "export"])
def test_our_frames_are_hidden(entry, debug, monkeypatch):
    monkeypatch.setenv("TREETRACE_DEBUG", debug)
    x = torch.ones(2)
    with pytest.raises(treetrace.UnsupportedCall) as caught:
        treetrace.trace(stamp)(x) if entry == "trace" else getattr(treetrace, entry)(stamp, (x,))
    files = {frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)}
    assert any(file.endswith("interpreter.py") for file in files) if debug == "1" else files == {__file__}
