"""Stored traced modules: every released format loads, and a new one names only public paths."""

import copy
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
import treetrace
from treetrace import Dim

DATA = Path(__file__).parents[1] / "data"
X = torch.ones(3, 3)


def stored(name):
    return pickle.loads((DATA / f"traced_modules_{name}.pkl").read_bytes())


@pytest.fixture(params=["unversioned", "v1", "stored again"])
def modules(request):
    if request.param == "stored again":
        return pickle.loads(pickle.dumps(stored("unversioned")))
    return stored(request.param)


@pytest.mark.parametrize("name", ["plain", "options", "auto", "aot_eager"])
def test_a_stored_module_runs_traced(modules, name):
    assert modules[name](X).tolist() == [[4, 13]] * 3
    assert len(modules[name].captures) == 1


def test_a_stored_module_keeps_its_options(modules):
    for name in "options", "auto":
        for rows in 3, 5, 7:
            modules[name](torch.ones(rows, 3))
        assert len(modules[name].captures) == 1
    with pytest.raises(treetrace.ConstraintViolation, match=r"2\*n \+ 1"):
        modules["options"](torch.ones(4, 3))


class Quiet:
    @treetrace.hookimpl
    def treetrace_captured(self, capture):
        self.told = True


def test_a_pickle_names_only_public_paths():
    shapes = ({0: 2 * Dim("n") + 1, 1: Dim.AUTO},)
    traced = treetrace.trace(
        torch.nn.Linear(3, 2), backend="aot_eager", dynamic_shapes=shapes, plugins=[Quiet()]
    )
    data = pickle.dumps(traced)
    words = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
    assert {word for word in words if word.startswith(("treetrace", "torch._dynamo"))} == {"treetrace"}
    torch.testing.assert_close(pickle.loads(data)(X), traced(X))


def test_a_newer_format_is_refused_by_name():
    make, args, state = treetrace.trace(torch.nn.ReLU()).__reduce__()
    with pytest.raises(ValueError, match="version 2 of the format"):
        make(*args).__setstate__({**state, "version": 2})


def test_a_copy_shares_the_plugins():
    plugin = Quiet()
    copy.deepcopy(treetrace.trace(torch.nn.ReLU(), plugins=[plugin]))(X)
    assert plugin.told


def test_a_stored_function_runs_traced():
    traced = pickle.loads((DATA / "traced_function_v1.pkl").read_bytes())
    for rows in 3, 5:
        assert traced(-torch.ones(rows)).tolist() == [0] * rows
    assert len(traced.captures) == 1


@pytest.mark.parametrize("loads", [pickle.loads, pickle._loads])
def test_a_stored_wrapper_of_a_class_is_still_a_wrapper(loads):
    make_list, make_module = loads((DATA / "traced_classes_v1.pkl").read_bytes())
    assert make_list([1]) == [1] and len(make_list.captures) == 1
    assert type(make_module()) is torch.nn.Identity and "_compiled_call_impl" not in vars(torch.nn.Identity)
