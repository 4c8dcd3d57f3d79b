"""Tree specs inside a trace: one guard for an outside spec, and the models of `==` and `hash`."""

import abc
import copy
from collections import OrderedDict, defaultdict, deque, namedtuple

import pytest
import torch
import treetrace
from oracle import check
from torch.utils import _pytree as torch_pytree
from treetrace import pytree

pytestmark = pytest.mark.parametrize("library", [pytree, torch_pytree], ids=["ours", "torch"])

Point = namedtuple("Point", "x y")
Twin = namedtuple("Point", "x y")
NAN = float("nan")


class Node(abc.ABC):  # noqa: B024
    pass


class Noisy:
    log = []

    def __eq__(self, other):
        Noisy.log.append("eq")
        return True

    def __hash__(self):
        Noisy.log.append("hash")
        return 1


class NoisyMeta(type):
    __eq__, __hash__ = Noisy.__eq__, Noisy.__hash__


class NoisyClass(metaclass=NoisyMeta):
    pass


def tree_of(size):
    return {
        f"k{n}": [n, Point(1, (2,)), defaultdict(list, a=1), deque([1], 3), OrderedDict(b=2)]
        for n in range(size)
    }


def node(library, context, kind=Node):
    return library.TreeSpec(kind, context, [library.treespec_leaf()])


def counts(fn, *args):
    traced = treetrace.trace(fn)
    assert traced(*args) == fn(*args)
    capture = traced.captures[0]
    return len(capture.guards), capture.stats.instructions


def needs_slots(library):
    if not hasattr(library.TreeSpec, "__slots__"):
        pytest.skip("These specs are traced as ordinary objects.")


def test_an_outside_spec_costs_one_guard_besides_its_class(library):
    needs_slots(library)
    traced = treetrace.trace(lambda spec: spec.child(3).child(1).num_leaves + len(spec.context[5]))
    assert traced(library.tree_structure(tree_of(20))) == 4
    guards = [str(guard) for guard in traced.captures[0].guards if guard.subject.startswith("spec")]
    assert guards == ["type(spec) is TreeSpec", "spec has the same nodes and contexts"]


def test_guards_and_instructions_do_not_grow_with_the_spec(library):
    needs_slots(library)
    fn = lambda a, b, c: (a == b, a != b, a == c, hash(a), b in {a: 1})

    def measure(size):
        trees = tree_of(size), tree_of(size), {**tree_of(size), f"k{size - 1}": (1,)}
        return counts(fn, *map(library.tree_structure, trees))

    assert measure(2) == measure(30)


def test_comparing_specs_made_in_the_trace_costs_the_same_at_any_size(library):
    needs_slots(library)

    def flatten(tree, spec):
        return library.tree_structure(tree), library.tree_structure(tree)

    def compare(tree, spec):
        a, b = library.tree_structure(tree), library.tree_structure(tree)
        return a == b, a != spec, hash(a)

    def extra(size):
        args = tree_of(size), library.tree_structure(tree_of(size))
        return counts(compare, *args)[1] - counts(flatten, *args)[1]

    assert extra(1) == extra(8)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # Copying torch's leaf.
def test_an_equal_spec_reuses_the_capture(library):
    fn = lambda spec: (spec.unflatten(range(spec.num_leaves)), hash(spec))
    traced, spec = treetrace.trace(fn), library.tree_structure(tree_of(2))
    for other in spec, library.tree_structure(tree_of(2)), copy.deepcopy(spec), spec:
        assert traced(other) == fn(other)
    assert len(traced.captures) == 1


CONTEXTS = [1, True, 1.0, 0.0, -0.0, NAN, "1", b"1", None, Point, Twin, torch.int8, [1], [True], (1,), (1, 2)]
CONTEXTS += [[[1], 2], [[1, 2]], {"a": 1, "b": 2}, {"b": 2, "a": 1}, {1: 1}, {True: 1}, frozenset([1])]


def test_any_noticeable_difference_captures_again(library):
    traced = treetrace.trace(lambda spec: repr(spec.context), max_captures=len(CONTEXTS))
    for context in CONTEXTS * 2:
        assert traced(node(library, copy.deepcopy(context))) == repr(context)
    needs_slots(library)
    assert len(traced.captures) == len(CONTEXTS)


def test_a_context_changed_in_place_captures_again(library):
    spec = library.tree_structure([{"a": 0}])
    traced = treetrace.trace(lambda: spec.unflatten([5]))
    for key in "a", "a", "a", "b", 1, True:
        spec.child(0).context[0] = key
        assert repr(traced()) == repr([{key: 5}])


def test_results_agree_with_plain_python(library):
    def outcome(function, *specs):
        try:
            return function(*specs)
        except (TypeError, ValueError, IndexError, KeyError) as error:
            return type(error)

    def fn(ones, others):
        same = [(a == b, a != b) for a in ones for b in others]
        return same, [outcome(hash, spec) for spec in ones], ones[0] == 1, ones[0].__eq__(other=ones[0])

    def specs():
        made = [node(library, context) for context in CONTEXTS]
        made += [node(library, None, kind) for kind in (Point, Twin, list, namedtuple, dict, defaultdict)]
        made += [node(library, context, deque) for context in (1, [1], (1, Point))]
        trees = 0, (), [], tree_of(1), {1: 0}, {1.0: 0}, Point(0, 0), Twin(0, 0), defaultdict(None, a=0)
        made += [one.tree_structure(tree) for tree in trees for one in (pytree, torch_pytree)]
        return [*made, library.TreeSpec(None, None, [])]

    args = specs(), specs()
    assert treetrace.trace(fn)(*args) == fn(*args)


@pytest.mark.parametrize("make", [Noisy, lambda: NoisyClass], ids=["object", "metaclass"])
def test_user_code_runs_as_often_as_in_plain_python(library, make):
    def scenario(wrap):
        fn, seen = wrap(lambda a, b: (a == b, hash(a) == hash(b))), []
        for first in "a", "a", "b":
            keys = [first, make()], ["a", Noisy()]
            specs = [library.TreeSpec(list, None, [node(library, key, dict)]) for key in keys]
            Noisy.log.clear()
            seen.append((fn(*specs), list(Noisy.log)))
        return seen

    check(scenario)


def test_the_guard_runs_no_user_code(library):
    traced = treetrace.trace(lambda spec: spec.num_leaves)
    Noisy.log.clear()
    for context in [1], [1], [Noisy()], [NoisyClass], [NoisyClass], [NoisyClass()], [torch.ones(2)], [1]:
        assert traced(node(library, context)) == 1
    assert not Noisy.log


def test_a_spec_with_an_unset_field_or_a_cycle(library):
    traced = treetrace.trace(lambda spec: hasattr(spec, "num_nodes"))
    whole, broken, cyclic = (node(library, []) for _ in range(3))
    object.__delattr__(broken, "num_nodes")
    cyclic.context.append(cyclic)
    assert [traced(spec) for spec in (whole, broken, cyclic) * 2] == [True, False, True] * 2


def test_a_tensor_in_a_context_is_an_input(library):
    traced = treetrace.trace(lambda spec: spec.context * 2)
    assert [traced(node(library, torch.tensor(n))).item() for n in (1, 2)] == [2, 4]
    assert len(traced.captures) == 1


def test_parts_keep_their_identity(library):
    traced = treetrace.trace(lambda spec: (spec, spec.child(0), spec.context, spec.context[0]))
    for _ in range(2):
        spec = library.tree_structure({("a", str(10**30)): [1]})
        assert [*map(id, traced(spec))] == [*map(id, (spec, spec.child(0), spec.context, spec.context[0]))]
    assert len(traced.captures) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_is_follows_each_call(library, order):
    def scenario(wrap):
        fn = wrap(lambda part, spec: (spec.child(0) is spec.child(1), spec.child(1) is part))
        a, b = node(library, [1]), node(library, [1])
        cases = [(a, [a, a]), (b, [a, a]), (b, [a, b]), (a, [a, b])][::order]
        return [fn(part, library.TreeSpec(tuple, None, children)) for part, children in cases]

    check(scenario)


@pytest.mark.parametrize("aliased", [(True, False), (False, True)])
@pytest.mark.parametrize("spec_first", [True, False])
def test_a_write_through_another_path_is_seen(library, aliased, spec_first):
    def body(state):
        if spec_first:
            state["spec"].num_leaves  # noqa: B018
        state["keys"][0] = "z"
        return state["spec"].unflatten([1]), state["spec"] == state["other"], hash(state["spec"])

    def scenario(wrap):
        fn, seen = wrap(body), []
        for shared in aliased:
            spec, other = library.tree_structure([{"a": 0}]), library.tree_structure([{"a": 0}])
            keys = spec.child(0).context if shared else ["a"]
            seen.append((fn({"spec": spec, "keys": keys, "other": other}), spec.child(0).context))
        return seen

    check(scenario)


def test_writes_are_seen_and_replayed(library):
    def body(x, spec, other):
        if x.sum() > 0:
            spec.child(0).context.append("b")
        same = spec == other
        spec.child(1).context["n"] += 1
        object.__setattr__(spec, "type", list)
        return x + same, spec == other

    def scenario(wrap):
        fn, seen = wrap(body), []
        for sign in 1, -1, 1:
            spec, other = (
                library.TreeSpec(tuple, None, [node(library, ["a"]), node(library, {"n": 0})]) for _ in "ab"
            )
            seen.append((fn(torch.ones(2) * sign, spec, other), repr(spec)))
        return seen

    check(scenario)


def test_a_key_that_is_an_id(library):
    def scenario(wrap):
        fn = wrap(lambda thing, spec: spec.context[0] in {id(thing): 1})
        one, other = Node(), Node()
        spec = library.tree_structure({id(other): 0})
        return fn(one, spec), fn(other, spec)

    check(scenario)


def test_subclasses_and_patched_methods_are_honoured(library, monkeypatch):
    class Agreeable(library.TreeSpec):
        def __eq__(self, other):
            return True

    fn = lambda a, b: a == b
    traced, wrapped = treetrace.trace(fn), lambda child: library.TreeSpec(list, None, [child])
    a, b = wrapped(node(library, 1)), wrapped(node(library, 2))
    assert not traced(a, b)
    assert traced(a, wrapped(Agreeable(tuple, None, [])))
    original = library.TreeSpec.__eq__
    monkeypatch.setattr(library.TreeSpec, "__eq__", lambda a, b: a.type is Node or original(a, b))
    assert traced(a, b) and fn(a, b)


def test_a_spec_of_plain_containers_unflattens_without_interpreting_each_leaf(library):
    def instructions(count):
        leaves, spec = library.tree_flatten({"a": (list(range(count)), None), "b": [{}, (1,)]})
        traced = treetrace.trace(lambda spec, leaves: spec.unflatten(leaves))
        assert traced(spec, leaves) == spec.unflatten(leaves)
        with pytest.raises(ValueError, match="leaves"):
            traced(spec, leaves[1:])
        return traced.captures[0].stats.instructions

    assert instructions(50) == instructions(3) or not hasattr(library.TreeSpec, "__slots__")
