"""The public interface of `trace` and `capture`."""

import copy
import functools
import inspect
import io
import os
import pickle

import pytest
import torch
import treetrace
from oracle import assert_same
from treetrace import capture, trace

X = torch.arange(3.0)


def test_decorator_forms():
    class Owner:
        scale = 2

        @trace
        def bare(self, x):
            """Its text."""
            return x * self.scale

        @trace(dynamic=True)
        def with_options(self, x):
            return x * self.scale

        @trace
        @classmethod
        def of_class(cls, x):
            return x * cls.scale

        @staticmethod
        @trace
        def static(x):
            return x * 2

    owner = Owner()
    for fn in owner.bare, owner.with_options, owner.of_class, Owner.of_class, owner.static:
        assert_same(X * 2, fn(X))
        assert len(fn.captures) == 1
    assert (owner.bare.__name__, owner.bare.__doc__) == ("bare", "Its text.")
    assert list(inspect.signature(owner.bare).parameters) == ["x"]


@pytest.mark.parametrize(
    "fn", [torch.relu, functools.partial(torch.add, other=1), torch.nn.ReLU().forward, len]
)
def test_any_callable(fn):
    assert_same(fn(X), trace(fn)(X))


def test_captures_are_oldest_first_until_reset():
    traced = trace(lambda x: x + 1)
    traced(X), traced(X.double()), traced(X)
    assert [made.check(X) for made in traced.captures] == [True, False]
    traced.reset()
    assert traced.captures == []


def test_a_traced_module_shares_its_state():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout())
    traced = trace(model)
    assert isinstance(traced, torch.nn.Module) and traced.eval() is traced and not model.training
    assert list(traced.state_dict()) == list(model.state_dict())
    assert list(torch.nn.Sequential(traced).state_dict()) == list(torch.nn.Sequential(model).state_dict())
    assert_same(model(X), traced(X))
    twin = copy.deepcopy(traced)
    traced.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    assert_same(model(X), traced(X))
    assert not torch.equal(twin(X), model(X))
    assert traced.double()(X.double()).dtype == model[0].weight.dtype == torch.float64


@pytest.mark.parametrize(
    "option, value",
    [
        ("backend", "nothing"),
        ("backend", 1),
        ("dynamic", "yes"),
        ("dynamic_shapes", 1),
        ("plugins", "name"),
        ("max_captures", 0),
        ("fallback", 1),
        ("fullgraph", True),
    ],
)
def test_a_bad_option_fails_at_once_by_name(option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        trace(abs, **{option: value})


def test_bad_arguments():
    with pytest.raises(TypeError, match="callable"):
        trace(3)
    with pytest.raises(TypeError, match="`args`"):
        capture(abs, X)


def test_a_backend_is_called_once_for_each_capture():
    graphs = []
    traced = trace(lambda x: x + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_same([X + 1] * 2, [traced(X), traced(X)])
    assert len(graphs) == 1 and isinstance(graphs[0], torch.fx.GraphModule)


def test_fallback_warns_once():
    traced = trace(lambda: os.getcwd(), fallback=True)
    with pytest.warns(RuntimeWarning, match="getcwd") as caught:
        assert traced() == traced() == os.getcwd()
    assert len(caught) == 1


def test_flat_capture():
    weight = torch.ones(3)

    def fn(x, log, scale):
        log.append(1)
        return {"y": x * weight * scale}

    log = []
    made = capture(fn, (X, log), {"scale": 2}, same_signature=False)
    assert log == [] and [str(effect) for effect in made.effects] == ["append 1 to log"]
    assert "scale == 2" in map(str, made.guards)
    assert made.check(X + 1, [], scale=2) and not made.check(X, [], scale=3)
    inputs = made.flat_inputs(X, log, scale=2)
    assert list(map(id, inputs)) == [id(X), id(weight)]
    assert_same((X * 2,), made.graph_module(*inputs))
    with pytest.raises(ValueError, match="scale"):
        made.flat_inputs(X, log, scale=3)
    with pytest.raises(treetrace.SideEffect, match="log"):
        capture(fn, (X, log, 2))


def test_same_signature():
    model = torch.nn.Linear(3, 3)
    fn = lambda batch, *, y: {"out": [model(batch["x"]) + y]}
    graph = capture(fn, ({"x": X},), {"y": X + 1}).graph_module
    assert_same(fn({"x": -X}, y=X), graph({"x": -X}, y=X))
    assert set(graph.parameters()) == set(model.parameters())


def test_a_same_signature_graph_keeps_the_order_and_names_of_parameters():
    x = torch.ones(2)
    module = treetrace.capture(lambda input, b: input - b, (), {"b": x, "input": x + 1}).graph_module
    assert module(3 * x, x).tolist() == module(b=x, input=3 * x).tolist() == [2, 2]


def test_a_same_signature_graph_rejects_another_constant():
    x = torch.ones(2)
    module = treetrace.capture(lambda x, k, unused: {"y": x * k}, (x, 2, "a")).graph_module
    assert module(x, 2, "b")["y"].tolist() == [2, 2]
    with pytest.raises(ValueError, match="k=2"):
        module(x, 3, "a")


class Pickled(torch.nn.Identity):
    pass


def test_an_unpickler_that_is_still_alive_does_not_change_how_a_class_is_wrapped():
    loader = pickle.Unpickler(io.BytesIO(pickle.dumps(treetrace.trace(Pickled()))))
    loader.load()
    assert isinstance(treetrace.trace(Pickled), type)
