"""Paths: the keys that lead from the root to a leaf."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ._flatten import IsLeaf, tree_flatten
from ._registry import SUPPORTED_NODES, require_node
from ._spec import TreeSpec

KeyPath = tuple[Any, ...]


def tree_flatten_with_path(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[tuple[KeyPath, Any]], TreeSpec]:
    """Like `tree_flatten`, with a `(path, leaf)` pair for each leaf."""
    # The spec comes from flatten_fn, because some of torch's nodes give another context with their keys.
    spec = tree_flatten(tree, is_leaf)[1]
    if spec.type is None:
        return [((), tree)], spec
    pairs: list[tuple[KeyPath, Any]] = []
    _collect(spec, tree, (), pairs)
    return pairs, spec


def tree_leaves_with_path(tree: Any, is_leaf: IsLeaf = None) -> list[tuple[KeyPath, Any]]:
    """A `(path, leaf)` pair for each leaf."""
    return tree_flatten_with_path(tree, is_leaf)[0]


def keystr(kp: Iterable[Any]) -> str:
    """Spell a path as Python would, like `['a'][0].x`."""
    return "".join([str(key) for key in kp])


def key_get(obj: Any, kp: Iterable[Any]) -> Any:
    """Follow a path from `obj`."""
    for key in kp:
        obj = key.get(obj)
    return obj


def _collect(spec: TreeSpec, tree: Any, path: KeyPath, pairs: list[tuple[KeyPath, Any]]) -> None:
    with_keys = (SUPPORTED_NODES.get(id(spec.type)) or require_node(spec.type)).flatten_with_keys_fn
    if with_keys is None:
        raise ValueError(f"{_describe(tree, path)} has no paths: register it with a flatten_with_keys_fn.")
    keyed = list(with_keys(tree)[0])
    if len(keyed) != spec.num_children:
        raise ValueError(f"{_describe(tree, path)} has {spec.num_children} children, but {len(keyed)} keys.")
    for (key, child), child_spec in zip(keyed, spec._children):
        if child_spec.type is None:
            pairs.append((path + (key,), child))
        else:
            _collect(child_spec, child, path + (key,), pairs)


def _describe(tree: Any, path: KeyPath) -> str:
    return f"The {type(tree).__name__} at tree{keystr(path)}"
