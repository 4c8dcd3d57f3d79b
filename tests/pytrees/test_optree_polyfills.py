"""The optree polyfills run natively beside optree's C++, and must give the same results and errors."""

import dataclasses
import os
import time
from collections import OrderedDict, defaultdict, deque, namedtuple

import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from optree import _C
from tree_strategies import Point, quick, snapshot, trees
from treetrace.core.errors import Unsupported
from treetrace.plugins.polyfills import optree as polyfills
from treetrace.plugins.polyfills.optree import from_real, to_real

NAMESPACE = "treetrace-tests"
GLOBAL = vars(optree.registry)["__GLOBAL_NAMESPACE"]

events = []


@dataclasses.dataclass
class Box:
    items: list
    label: object = None


class Named(Box):
    """Registered for every namespace, with path entries of its own."""


def flatten_box(box):
    events.append(("flatten", repr(box)))
    entries = [f"item{i}" for i in range(len(box.items))] if type(box) is Named else None
    return box.items, box.label, entries


def register(cls, namespace):
    def unflatten(label, items):
        events.append(("unflatten", repr(items)))
        return cls(list(items), label)

    optree.register_pytree_node(cls, flatten_box, unflatten, namespace=namespace)


register(Box, NAMESPACE)
register(Named, GLOBAL)


def optree_nodes(children):
    fields = st.lists(children, max_size=2), st.sampled_from([None, ["label"]])
    pairs = st.tuples(children, children)
    return st.builds(Box, *fields) | st.builds(Named, *fields) | pairs.map(torch.return_types.max)


forests = st.lists(trees(extra=optree_nodes, max_leaves=4), min_size=3, max_size=3)
options = st.tuples(
    st.sampled_from([None, None, lambda x: events.append(("ask", repr(x))) or type(x) is tuple]),
    st.booleans(),
    st.sampled_from(["", NAMESPACE, NAMESPACE, "other"]),
)


def polyfill(original):
    return polyfills.table.rows[id(original)][1].replacement


def plain(value):
    if type(value) is polyfills.Spec:
        return repr(value), to_real(value).__getstate__()
    if type(value) is optree.PyTreeSpec:
        return repr(value), value.__getstate__()
    if type(value) in (list, tuple):
        return type(value), [plain(item) for item in value]
    return snapshot(value)


def assert_same(use):
    """`use(find)` must do the same whether `find` gives C functions or their polyfills."""
    outcomes = []
    for find in lambda original: original, polyfill:
        events.clear()
        try:
            result = plain(use(find))
        except (ValueError, TypeError, IndexError, RuntimeError, AttributeError) as error:
            result = type(error), str(error)
        outcomes.append((result, list(events)))
    assert outcomes[1] == outcomes[0]


def inspect(spec):
    names = "num_leaves num_nodes num_children none_is_leaf namespace type kind".split()
    return [
        [getattr(spec, name) for name in names],
        [len(spec), spec.is_leaf(), spec.is_leaf(strict=False), spec.is_one_level(), spec.one_level()],
        [spec.paths(), spec.entries(), spec.children(), isinstance(spec, optree.PyTreeSpec)],
    ]


def noted(count):
    for i in range(count):
        events.append(("draw", i))
        yield i


@quick
@given(trees(extra=optree_nodes), options, st.booleans(), st.sampled_from([GLOBAL, NAMESPACE]))
def test_walks(tree, options, ordered, where):
    with optree.dict_insertion_ordered(ordered, namespace=where):
        for function in _C.flatten, _C.flatten_with_path, _C.is_leaf:
            assert_same(lambda find: find(function)(tree, *options))
        assert_same(lambda find: [events.append(repr(x)) for x in find(_C.PyTreeIter)(tree, *options)])


@quick
@given(trees(extra=optree_nodes), options, st.integers(-3, 3))
def test_specs(tree, options, index):
    def spec(find):
        return find(_C.flatten)(tree, *options)[1]

    real = _C.flatten(tree, *options)[1]
    assert_same(lambda find: inspect(spec(find)))
    assert_same(lambda find: spec(find).child(index))
    assert_same(lambda find: spec(find).entry(index))
    for extra in 0, -1, 1:
        assert_same(lambda find: spec(find).unflatten(noted(real.num_leaves + extra)))
    assert to_real(spec(polyfill)) == real
    assert from_real(real) == spec(polyfill)
    assert hash(from_real(real)) == hash(spec(polyfill))
    assert plain(inspect(from_real(real))) == plain(inspect(real))
    assert plain(from_real(real).unflatten(range(len(real)))) == plain(real.unflatten(range(len(real))))


def assert_pairs_agree(forest, options, other_options):
    for a in forest:
        for b in forest:
            assert_same(lambda find: find(_C.flatten)(a, *options)[1].flatten_up_to(b))
            assert_same(
                lambda find: find(_C.flatten)(a, *options)[1] == find(_C.flatten)(b, *other_options)[1]
            )


@quick
@given(forests, options, options)
def test_matching_and_equality(forest, options, other_options):
    assert_pairs_agree(forest, options, other_options)


def test_near_misses():
    forest = [
        *(None, 1, [1], [1, 2], (1,), (1, 2), deque([1]), deque([1], 3), deque(), deque([], 3), [(1,), [1]]),
        *({"b": 1, "a": 2}, {"a": 1, "c": 2}, OrderedDict(b=1, a=2), defaultdict(list, a=1, b=2)),
        *({3: 0, 1: 1, 2j: 2, 1j: 3}, Point(1, 2), namedtuple("Other", "x y")(1, 2)),
        *(os.terminal_size((1, 2)), torch.return_types.max((1, 2)), time.gmtime(0), os.stat(__file__)),
        *(Box([1]), Box([1, 2]), Box([1], "label"), Named([1])),
    ]
    assert_pairs_agree(forest, (None, False, NAMESPACE), (None, False, NAMESPACE))
    for tree in forest:
        assert_same(lambda find: find(_C.flatten)(tree))


@pytest.mark.parametrize(
    "name",
    [
        f"is_{family}{suffix}"
        for family in ("namedtuple", "structseq")
        for suffix in ("", "_class", "_instance")
    ]
    + ["namedtuple_fields", "structseq_fields"],
)
def test_predicates(name):
    for value in 1, (), Point(1, 2), time.gmtime(0), os.stat(__file__), torch.Size([1]):
        assert_same(lambda find: find(getattr(_C, name))(value))
        assert_same(lambda find: find(getattr(_C, name))(type(value)))


@pytest.mark.parametrize("make", [_C.make_leaf, _C.make_none])
@pytest.mark.parametrize("none_is_leaf", [False, True])
def test_constant_specs(make, none_is_leaf):
    assert_same(lambda find: find(make)(none_is_leaf, NAMESPACE))


def test_the_wrappers_run_on_the_polyfills(monkeypatch):
    tree = {"b": [1, None], "a": Box([2])}

    def run():
        return [
            optree.tree_map(lambda x, y: x + y, tree, tree, namespace=NAMESPACE),
            optree.tree_map_with_path(lambda path, x: path, tree),
            optree.tree_any(tree),
            optree.all_leaves([1, None]),
            optree.tree_structure(tree, none_is_leaf=True),
        ]

    expected = plain(run())
    for name in "flatten", "flatten_with_path", "is_leaf", "PyTreeIter":
        monkeypatch.setattr(_C, name, polyfill(getattr(_C, name)))
    assert plain(run()) == expected
    assert type(run()[-1]) is polyfills.Spec


def test_a_cycle_is_a_recursion_error():
    tree = []
    tree.append(tree)
    assert_same(lambda find: list(find(_C.PyTreeIter)(tree)))
    with pytest.raises(RecursionError):
        polyfills.flatten(tree)


def test_what_is_not_modelled_is_refused():
    spec = polyfills.flatten([1])[1]
    for use in (
        lambda: spec.compose(spec),
        lambda: spec <= spec,
        lambda: polyfills.flatten([1], lambda x: []),
        lambda: polyfills.flatten([1], namespace=None),
    ):
        with pytest.raises(Unsupported):
            use()
    assert_same(lambda find: find(_C.flatten)([1])[1].no_such_attribute)


def test_a_spec_that_outlived_its_registration_is_refused():
    class Brief(Box):
        pass

    register(Brief, NAMESPACE)
    real = optree.tree_structure(Brief([1]), namespace=NAMESPACE)
    optree.unregister_pytree_node(Brief, namespace=NAMESPACE)
    assert polyfills.is_leaf(Brief([1]), namespace=NAMESPACE)
    with pytest.raises(Unsupported, match="no longer registered"):
        from_real(real)
    register(Brief, NAMESPACE)
    with pytest.raises(Unsupported, match="registered anew"):
        from_real(real)
