"""treetrace.pytree in plain Python, beside torch.utils._pytree."""

import copy
import dataclasses
import gc
import json
import os
import pickle
import re
import sys
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as torch_pytree
from tree_strategies import Batch, Point, quick, snapshot, trees
from treetrace import pytree
from treetrace.pytree import _registry

SAMPLE = Path(__file__).parents[1] / "data" / "treespec_v1.json"
stops = st.sampled_from([None, lambda x: isinstance(x, tuple), lambda x: type(x) is dict, lambda x: True])


class Box:
    def __init__(self, *items, label=None):
        self.items, self.label = list(items), label


BOX = (lambda box: (box.items, box.label)), (lambda items, label: Box(*items, label=label))


@pytest.fixture(autouse=True)
def restore_registry():
    before = dict(pytree.SUPPORTED_NODES)
    yield
    for key in pytree.SUPPORTED_NODES.keys() - before.keys():
        del pytree.SUPPORTED_NODES[key]


def outline(spec):
    counts = spec.num_leaves, spec.num_nodes, spec.num_children
    return spec.type, spec.context, counts, spec.is_leaf(), [outline(child) for child in spec.children()]


@quick
@given(trees(), stops)
def test_flatten_agrees_with_torch(tree, is_leaf):
    leaves, spec = pytree.tree_flatten(tree, is_leaf)
    torch_leaves, torch_spec = torch_pytree.tree_flatten(tree, is_leaf)
    assert list(map(id, leaves)) == list(map(id, torch_leaves))
    assert outline(spec) == outline(torch_spec) == outline(pytree.tree_structure(tree, is_leaf))
    assert snapshot(pytree.tree_unflatten(iter(leaves), spec)) == snapshot(tree)
    for path, leaf in pytree.tree_leaves_with_path(tree, is_leaf):
        assert pytree.key_get(tree, path) is leaf


@quick
@given(trees(), stops)
def test_every_function_agrees_with_torch(tree, is_leaf):
    def run(lib):
        calls = []

        def note(*args):
            calls.append(args)
            return len(calls) % 3

        results = [
            lib.tree_is_leaf(tree, is_leaf),
            lib.tree_leaves(tree, is_leaf),
            [(lib.keystr(path), path) for path, _ in lib.tree_leaves_with_path(tree, is_leaf)],
            lib.tree_map(note, tree, is_leaf=is_leaf),
            lib.tree_map(note, tree, tree, tree, is_leaf=is_leaf),
            lib.tree_map_(note, tree, tree, is_leaf=is_leaf) is tree,
            lib.tree_map_with_path(note, tree, tree, is_leaf=is_leaf),
            lib.tree_map_only_(int, note, tree, is_leaf) is tree,
            lib.tree_all(note, tree, is_leaf),
            lib.tree_any(note, tree, is_leaf),
            lib.tree_all_only(int, note, tree, is_leaf),
            lib.tree_any_only(int, note, tree, is_leaf),
        ]
        for selector in int, (str, float), int | None, lambda leaf: leaf is None:
            results.append(lib.tree_map_only(selector, note, tree, is_leaf))
        return snapshot([results, calls])

    assert run(pytree) == run(torch_pytree)


@quick
@given(st.lists(trees(max_leaves=3), min_size=4, max_size=4))
def test_comparing_and_matching_agree_with_torch(forest):
    def match(lib, prefix, tree):
        try:
            return snapshot(lib.tree_structure(prefix).flatten_up_to(tree))
        except ValueError:
            return None

    forest.append(pytree.tree_map(lambda leaf: [leaf], forest[0]))
    for a in forest:
        for b in forest:
            assert match(pytree, a, b) == match(torch_pytree, a, b)
            left, right = pytree.tree_structure(a), pytree.tree_structure(b)
            assert (left == right) == (torch_pytree.tree_structure(a) == torch_pytree.tree_structure(b))
            assert left != right or hash(left) == hash(right)


@quick
@given(trees())
def test_specs_survive_json_pickle_and_copy(tree):
    leaves, spec = pytree.tree_flatten(tree)
    loaded = pytree.treespec_loads(pytree.treespec_dumps(spec), types=[Point])
    for twin in loaded, pickle.loads(pickle.dumps(spec)), copy.deepcopy(spec):
        assert twin == spec
        assert snapshot(twin.unflatten(leaves)) == snapshot(tree)


def test_repr():
    spec = pytree.tree_structure({"a": [1, 2], "b": 3})
    assert repr(spec) == "TreeSpec(dict, ['a', 'b'], [TreeSpec(list, None, [*, *]), *])"
    assert spec.child(1) is pytree.treespec_leaf()


def test_structseqs_are_nodes_if_they_can_be_rebuilt():
    assert snapshot(pytree.tree_map(abs, os.terminal_size((-1, 2)))) == snapshot(os.terminal_size((1, 2)))
    assert pytree.tree_is_leaf(sys.version_info)
    assert pytree.tree_is_leaf(type("Plain", (tuple,), {})([1]))


def test_dicts_match_by_key():
    other = defaultdict(int, b=20, a=10)
    assert pytree.tree_map(int.__add__, {"a": 1, "b": 2}, other) == {"a": 11, "b": 22}
    with pytest.raises(ValueError, match="keys"):
        pytree.tree_map(int.__add__, {"a": 1, "c": 2}, other)
    assert list(other) == ["b", "a"]


@pytest.mark.parametrize(
    "tree, other, message",
    [
        ([1], (1,), "tree: expected list, found tuple"),
        ({"a": [1], "b": [1]}, {"b": [1], "a": [1, 2]}, "tree['a']: expected 1 children, found 2"),
        ([0, Point(0, {"k": 1})], [0, Point(0, {})], "tree[1].y: expected the keys ['k'], found []"),
        (Batch(Point(1, 2)), Batch(3), "tree.data: expected Point, found int"),
        (Box(0, [1]), Box(0, 1), "tree[<child 1>]: expected list, found int"),
        ([Box(label="a")], [Box(label="b")], "tree[0]: expected the context 'a', found 'b'"),
    ],
)
def test_a_mismatch_names_its_path(tree, other, message):
    pytree.register_pytree_node(Box, *BOX)
    with pytest.raises(ValueError, match=re.escape(message)):
        pytree.tree_map(max, tree, other)


@pytest.mark.parametrize("walk", [pytree.tree_flatten, pytree.tree_flatten_with_path])
def test_a_cycle_names_its_path(walk):
    inner = [1]
    inner.append({"back": inner})
    with pytest.raises(ValueError, match=re.escape("tree['a'][1]['back'] is tree['a'].")):
        walk({"z": [0], "a": inner})


def test_a_cycle_through_fresh_containers():
    pytree.register_pytree_node(Box, lambda box: ([tuple(box.items)], None), BOX[1])
    box = Box()
    box.items.append(box)
    with pytest.raises(ValueError, match=re.escape("tree[0][<child 0>][0] is tree[0].")):
        pytree.tree_leaves([box])


def test_deep_and_shared_containers_are_not_cycles():
    shared = tree = [1]
    for _ in range(200):
        tree = [shared, tree]
    assert pytree.tree_leaves(pytree.tree_map(lambda x: x + 1, tree)) == [2] * 201


def count_calls(fn):
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        fn()
    finally:
        sys.setprofile(None)
    return events.count("call")


def test_a_run_of_leaves_needs_no_python_calls():
    few, many = [1] * 2, [1] * 1000
    gc.collect()  # A finalizer would count as a call.
    assert count_calls(lambda: pytree.tree_map(max, many, many)) == count_calls(
        lambda: pytree.tree_map(max, few, few)
    )


def test_bad_arguments():
    spec = pytree.tree_structure([1, 2])
    with pytest.raises(ValueError, match="2 leaves, but 1"):
        pytree.tree_unflatten([1], spec)
    with pytest.raises(TypeError, match="not builtins.list"):
        pytree.tree_unflatten(spec, [1, 2])
    with pytest.raises(TypeError, match="types or a predicate"):
        pytree.tree_map_only(3, abs, [1])
    with pytest.raises(TypeError, match="Only a class"):
        pytree.register_pytree_node(Box(), *BOX)
    with pytest.raises(ValueError, match="already registered"):
        pytree.register_pytree_node(list, *BOX)
    with pytest.raises(ValueError, match="both"):
        pytree.register_pytree_node(Box, *BOX, to_dumpable_context=str)
    with pytest.raises(ValueError, match="built-in"):
        pytree.deregister_pytree_node(list)
    with pytest.raises(ValueError, match="not registered"):
        pytree.deregister_pytree_node(Box)


def test_paths_need_keys():
    pytree.register_pytree_node(Box, *BOX)
    with pytest.raises(ValueError, match=r"Box at tree\[0\] has no paths"):
        pytree.tree_leaves_with_path([Box(1)])


def test_the_registry_is_keyed_by_id_and_keeps_types_alive():
    class Unhashable(type):
        __hash__ = None

    cls = Unhashable("Odd", (Box,), {})
    assert pytree.tree_is_leaf(cls(1))
    pytree.register_pytree_node(cls, *BOX)
    ref = weakref.ref(cls)
    del cls
    gc.collect()
    assert pytree.SUPPORTED_NODES[id(ref())].type is ref()
    assert pytree.tree_leaves(ref()(1, 2)) == [1, 2]


@pytest.mark.parametrize(
    "register, deregister",
    [
        (pytree.register_pytree_node, pytree.deregister_pytree_node),
        (torch_pytree._private_register_pytree_node, torch_pytree._deregister_pytree_node),
    ],
)
def test_registries_are_read_live(register, deregister):
    assert pytree.tree_is_leaf(Box())
    register(Box, *BOX, serialized_type_name="tests.Box")
    try:
        leaves, spec = pytree.tree_flatten(Box(1, 2))
    finally:
        deregister(Box)
    assert leaves == [1, 2]
    assert pytree.tree_is_leaf(Box())
    with pytest.raises(ValueError, match="Box is not registered"):
        spec.unflatten(leaves)


def test_plugins_are_asked_last(monkeypatch):
    asked = []

    def resolve(cls):
        asked.append(cls)
        return pytree.NodeDef(Box, *BOX) if cls is Box else None

    monkeypatch.setattr(_registry, "_plugin_resolver", resolve)
    assert pytree.tree_map(abs, [Batch(Point(Box(-1), 2))])[0].data.x.items == [1]
    spec = pytree.tree_structure(Box(1))
    assert set(asked) == {Box, int}
    assert pytree.treespec_loads(pytree.treespec_dumps(spec), types=[Box]) == spec


def test_register_dataclass():
    @dataclasses.dataclass
    class Sample:
        x: int
        y: int | None = None
        note: str = "default"

    with pytest.raises(ValueError, match="field_names is"):
        pytree.register_dataclass(Sample, field_names=["x"])
    with pytest.raises(ValueError, match="not a dataclass"):
        pytree.register_dataclass(Box)
    assert pytree.register_dataclass(Sample, drop_field_names=["note"]) is Sample
    assert pytree.tree_map(abs, Sample(-1, note="lost")) == Sample(1)
    assert [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(Sample(1, 2))] == [".x", ".y"]


def sample_tree():
    return {
        "sequences": [0, (0,), deque([0], maxlen=3), Point(0, 0), os.terminal_size((0, 0))],
        "mappings": (OrderedDict(b=0, a=0), defaultdict(list, k=0)),
        (1, None): {b"\x00": Batch(0), float("inf"): 0, 2: 0},
    }


def test_the_sample_of_version_1():
    spec = pytree.tree_structure(sample_tree())
    assert pytree.treespec_loads(SAMPLE.read_text(), types=[Point]) == spec
    assert json.loads(pytree.treespec_dumps(spec, 1)) == json.loads(SAMPLE.read_text())


def test_contexts_are_converted_or_rejected():
    pytree.register_pytree_node(Box, *BOX)
    spec = pytree.tree_structure(Box(1, label={(1, 2): [b"x"]}))
    assert pytree.treespec_loads(pytree.treespec_dumps(spec)) == spec
    spec = pytree.tree_structure(Box(1, label={3}))
    with pytest.raises(TypeError, match="to_dumpable_context"):
        pytree.treespec_dumps(spec)
    pytree.deregister_pytree_node(Box)
    pytree.register_pytree_node(Box, *BOX, to_dumpable_context=sorted, from_dumpable_context=set)
    assert pytree.treespec_loads(pytree.treespec_dumps(spec)) == spec
    with pytest.raises(TypeError, match="default_factory"):
        pytree.treespec_dumps(pytree.tree_structure(defaultdict(lambda: 0)))


def test_an_ambiguous_name_needs_the_class():
    first, second = type("Twin", (Box,), {}), type("Twin", (Box,), {})
    pytree.register_pytree_node(first, *BOX)
    pytree.register_pytree_node(second, *BOX)
    text = pytree.treespec_dumps(pytree.tree_structure(first()))
    with pytest.raises(ValueError, match="Several types"):
        pytree.treespec_loads(text)
    assert pytree.treespec_loads(text, types=[first]).type is first


def test_a_namedtuple_named_in_torch_loads_by_that_name():
    Pair = namedtuple("Pair", "a b")
    torch_pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")
    try:
        spec = pytree.tree_structure(Pair(1, 2))
        assert "tests.Pair" in pytree.treespec_dumps(spec)
        assert pytree.treespec_loads(pytree.treespec_dumps(spec)) == spec
    finally:
        torch_pytree._deregister_pytree_node(Pair)


def document(name, context=None, children=()):
    return json.dumps({"version": 1, "spec": {"type": name, "context": context, "children": children}})


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"version": 2, "tree": null}', "version 2"),
        ('{"version": 1}', "not a serialized TreeSpec"),
        ("[1, null]", "not a serialized TreeSpec"),
        ("{", "Expecting"),
        pytest.param("[" * 10_000_000, "too deeply", id="deep"),
        ('{"version": 1, "spec": 3}', "Malformed"),
        (document("this.Zen"), "Unknown type 'this.Zen'"),
        (document("collections.defaultdict", ["this.s", []]), "unknown default_factory"),
        (document("builtins.list", {"import": "this"}), "unknown tag"),
        (document("builtins.dict", ["a", "a"], [None, None]), "cannot have 2 children"),
        (document("builtins.dict", [["a"]], [None]), "cannot have 1 children"),
        (document("collections.deque", 0, [None]), "cannot have 1 children"),
        (document("os.terminal_size", None, [None]), "cannot have 1 children"),
    ],
)
def test_bad_text_is_a_value_error_and_imports_nothing(text, message):
    modules = set(sys.modules)
    with pytest.raises(ValueError, match=message):
        pytree.treespec_loads(text)
    assert set(sys.modules) == modules
