"""Hypothesis strategies for random trees, and a strict way to compare trees."""

import dataclasses
from collections import OrderedDict, defaultdict, deque, namedtuple

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from torch.utils import _pytree as torch_pytree

quick = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

Point = namedtuple("Point", "x y")


@dataclasses.dataclass
class Batch:
    """Registered with torch alone, which makes it a node for treetrace too."""

    data: object
    mask: object = None


torch_pytree.register_dataclass(Batch, serialized_type_name="tests.Batch")

keys = st.sampled_from(["a", "b", "c", "weight", 0, 1, -2, None, 2.5, (1, "x")])
scalars = st.integers(-9, 9) | st.sampled_from([None, True, 0.5, "text"])
tensors = st.integers(0, 3).map(lambda size: torch.arange(float(size)))


def containers(children):
    """One level of the standard library's containers."""
    items = st.lists(children, max_size=4)
    mappings = st.dictionaries(keys, children, max_size=4)
    return st.one_of(
        items,
        items.map(tuple),
        mappings,
        mappings.map(OrderedDict),
        st.builds(defaultdict, st.sampled_from([None, list, int]), mappings),
        st.builds(deque, items, st.sampled_from([None, 4, 7])),
        st.builds(Point, children, children),
    )


def torch_nodes(children):
    """One level of types that are in torch's registry only."""
    return st.builds(Batch, children, children) | st.tuples(children, children).map(torch.return_types.max)


def trees(leaves=scalars, *, extra=torch_nodes, max_leaves=12):
    """Trees over `leaves`. `extra(children)` adds kinds of node to the standard containers."""
    return st.recursive(
        leaves, lambda children: containers(children) | extra(children), max_leaves=max_leaves
    )


def snapshot(tree):
    """A value that is equal for two trees only if their types, orders, settings and leaves all are."""
    if isinstance(tree, torch.Tensor):
        return torch.Tensor, tree.dtype, tree.shape, tree.tolist()
    if isinstance(tree, dict):
        items = [(key, snapshot(value)) for key, value in tree.items()]
        return type(tree), getattr(tree, "default_factory", None), items
    if isinstance(tree, (list, tuple, deque)):
        return type(tree), getattr(tree, "maxlen", None), [snapshot(item) for item in tree]
    if dataclasses.is_dataclass(type(tree)):
        return type(tree), [snapshot(getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return type(tree), tree
