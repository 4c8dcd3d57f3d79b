"""From a tree to its leaves and spec, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ._nodes import NodeDef
from ._registry import SUPPORTED_NODES, find_node
from ._spec import LEAF, TreeSpec
from ._trail import Trail, reject_cycle

IsLeaf = Callable[[Any], bool] | None

# A cycle makes a walk ever deeper, so looking for one now and then is enough.
_LEVELS_PER_CYCLE_CHECK = 64


def tree_is_leaf(tree: Any, is_leaf: IsLeaf = None) -> bool:
    """Would `tree_flatten` stop at this object?"""
    return bool(is_leaf is not None and is_leaf(tree)) or find_node(type(tree)) is None


def tree_flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    """Split `tree` into its leaves, depth first, and its structure. `is_leaf` can stop the descent."""
    node = None if is_leaf is not None and is_leaf(tree) else find_node(type(tree))
    if node is None:
        return [tree], LEAF
    leaves: list[Any] = []
    return leaves, _flatten(tree, node, is_leaf, leaves, None, _LEVELS_PER_CYCLE_CHECK)


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> Any:
    """Undo `tree_flatten`."""
    if not isinstance(treespec, TreeSpec):
        cls = type(treespec)
        raise TypeError(f"Expected a treetrace.pytree.TreeSpec, not {cls.__module__}.{cls.__name__}.")
    return treespec.unflatten(leaves)


def tree_leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves of `tree`, depth first."""
    return tree_flatten(tree, is_leaf)[0]


def tree_structure(tree: Any, is_leaf: IsLeaf = None) -> TreeSpec:
    """The spec of `tree`."""
    return tree_flatten(tree, is_leaf)[1]


def _flatten(
    tree: Any, node: NodeDef, is_leaf: IsLeaf, leaves: list[Any], trail: Trail, until_check: int
) -> TreeSpec:
    if not until_check:
        reject_cycle(trail)
        until_check = _LEVELS_PER_CYCLE_CHECK
    children, context = node.flatten_fn(tree)
    specs: list[TreeSpec] = []
    leaf_type = None  # A run of leaves of one type needs one lookup.
    for child in children:
        cls = type(child)
        if (is_leaf is None or not is_leaf(child)) and cls is not leaf_type:
            inner = SUPPORTED_NODES.get(id(cls)) or find_node(cls)
            if inner is not None:
                place = trail, tree, len(specs)
                specs.append(_flatten(child, inner, is_leaf, leaves, place, until_check - 1))
                leaf_type = None  # A flatten function may have registered it.
                continue
            leaf_type = cls
        leaves.append(child)
        specs.append(LEAF)
    return TreeSpec(node.type, context, specs)
