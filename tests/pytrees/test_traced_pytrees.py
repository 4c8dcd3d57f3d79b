"""Pytree functions inside a trace: ours, torch's and optree's."""

import operator

import pytest
import torch
import treetrace
from hypothesis import Phase, given, settings
from torch.utils import _pytree as torch_pytree
from tree_strategies import quick, scalars, snapshot, tensors, trees
from treetrace import pytree

LIBRARIES = pytest.mark.parametrize("library", [pytree, torch_pytree], ids=["ours", "torch"])


def double(leaf):
    return leaf * 2 if isinstance(leaf, torch.Tensor | int) else leaf


def walk(library, tree):
    leaves, spec = library.tree_flatten(tree)
    paths = [library.keystr(path) for path, _ in library.tree_flatten_with_path(tree)[0]]
    mapped = library.tree_map(double, tree), library.tree_map(lambda a, b: b, tree, tree)
    return leaves, spec.num_leaves, spec.num_nodes, paths, library.tree_unflatten(leaves, spec), mapped


@LIBRARIES
@settings(quick, max_examples=40, phases=[Phase.generate])
@given(tree=trees(scalars | tensors))
def test_random_trees_agree_with_torch(library, tree):
    want = snapshot(walk(torch_pytree, tree))
    assert snapshot(walk(library, tree)) == want
    assert snapshot(treetrace.trace(walk)(library, tree)) == want


@LIBRARIES
def test_only_the_mapped_operations_are_in_the_graph(library):
    def fn(tree):
        leaves, spec = library.tree_flatten(library.tree_map(lambda leaf: leaf * 2, tree))
        return library.tree_unflatten(leaves, spec)

    tree = {"a": [torch.ones(1), (torch.ones(2),)], "b": torch.ones(3)}
    nodes = treetrace.capture(fn, (tree,), same_signature=False).graph_module.graph.nodes
    assert [node.target for node in nodes if node.op.startswith("call")] == [operator.mul] * 3


@pytest.mark.parametrize("name", ["treetrace.pytree", "torch.utils._pytree", "optree"])
def test_specs_are_passed_in_compared_and_returned(name):
    library = pytest.importorskip(name)

    def fn(tree, spec):
        leaves, own = library.tree_flatten(tree)
        return own, own == spec, spec.num_leaves, spec.unflatten(leaves), library.tree_map(double, tree)

    traced, tree = treetrace.trace(fn), {"b": torch.ones(2), "a": [3]}
    for other in tree, (0, [0]), tree:
        spec = library.tree_structure(other)
        assert snapshot(traced(tree, spec)) == snapshot(fn(tree, spec))
    assert len(traced.captures) == 2


def test_optree_keeps_its_own_rules():
    optree = pytest.importorskip("optree")
    fn = lambda tree: (optree.tree_leaves(tree), optree.tree_leaves(tree, none_is_leaf=True))
    assert treetrace.trace(fn)({"b": 1, "a": 2, "c": None}) == ([2, 1], [2, 1, None])


def test_registering_a_type_between_calls_recaptures():
    class Pair:
        a, b = 1, 2

    traced = treetrace.trace(lambda tree: len(pytree.tree_leaves(tree)))
    assert traced(Pair()) == 1
    pytree.register_pytree_node(Pair, lambda pair: ([pair.a, pair.b], None), lambda values, _: Pair())
    assert traced(Pair()) == 2


def test_errors_name_the_path_as_in_plain_python():
    cyclic = {"a": []}
    cyclic["a"].append(cyclic)
    fn = lambda *trees: pytree.tree_map(lambda *leaves: 0, *trees)
    for args in (cyclic,), ({"a": [1]}, {"a": (1,)}):
        with pytest.raises(ValueError) as plain:
            fn(*args)
        with pytest.raises(ValueError, match="'a'") as traced:
            treetrace.trace(fn)(*args)
        assert str(traced.value) == str(plain.value)


@LIBRARIES
def test_model_output(library):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    tree = outputs.BaseModelOutput(last_hidden_state=torch.ones(2), attentions=(torch.ones(1),))
    got = treetrace.trace(lambda tree: library.tree_map(double, tree))(tree)
    assert snapshot(got) == snapshot(torch_pytree.tree_map(double, tree))
    assert got.last_hidden_state is got["last_hidden_state"] and got.hidden_states is None


def test_keyed_jagged_tensor():
    jagged = pytest.importorskip("torchrec.sparse.jagged_tensor")
    tree = jagged.KeyedJaggedTensor(["a", "b"], torch.arange(4), lengths=torch.tensor([1, 0, 2, 1]))
    fn = lambda tree: pytree.tree_map_only(torch.Tensor, torch.clone, tree)
    got, want = treetrace.trace(fn)(tree), fn(tree)
    assert type(got) is type(want) and got.keys() == want.keys()
    assert snapshot(pytree.tree_leaves(got)) == snapshot(pytree.tree_leaves(want))
