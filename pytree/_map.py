"""Calling a function on every leaf."""

from __future__ import annotations

from collections.abc import Callable
from types import UnionType
from typing import Any, TypeVar

from ._flatten import IsLeaf, tree_flatten
from ._paths import tree_flatten_with_path
from ._spec import TreeSpec

T = TypeVar("T")
Types = type | tuple[type, ...] | UnionType
Selector = Types | Callable[[Any], bool]


def tree_map(func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: IsLeaf = None) -> Any:
    """Build a tree like `tree` from `func(leaf, *others)`, the others being what `rests` hold there."""
    leaves, spec = tree_flatten(tree, is_leaf)
    return spec.unflatten(_apply(func, leaves, spec, rests))


def tree_map_(func: Callable[..., Any], tree: T, *rests: Any, is_leaf: IsLeaf = None) -> T:
    """Like `tree_map`, for the effects of `func` alone. Returns `tree` itself."""
    leaves, spec = tree_flatten(tree, is_leaf)
    _apply(func, leaves, spec, rests)
    return tree


def tree_map_with_path(func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: IsLeaf = None) -> Any:
    """Like `tree_map`, with the leaf's path as the first argument of `func`."""
    pairs, spec = tree_flatten_with_path(tree, is_leaf)
    columns = [spec.flatten_up_to(rest) for rest in rests]
    return spec.unflatten([func(*pair, *others) for pair, *others in zip(pairs, *columns)])


def tree_map_only(
    selector: Selector, /, func: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf = None
) -> Any:
    """Map the leaves of the given types, or those that pass a predicate, and keep the others."""
    leaves, spec = tree_flatten(tree, is_leaf)
    return spec.unflatten(_apply_only(selector, func, leaves))


def tree_map_only_(selector: Selector, /, func: Callable[[Any], Any], tree: T, is_leaf: IsLeaf = None) -> T:
    """Like `tree_map_only`, for the effects of `func` alone. Returns `tree` itself."""
    _apply_only(selector, func, tree_flatten(tree, is_leaf)[0])
    return tree


def tree_all(pred: Callable[[Any], object], tree: Any, is_leaf: IsLeaf = None) -> bool:
    """Does every leaf pass? Stops asking at the first that does not."""
    return tree_all_only(object, pred, tree, is_leaf)


def tree_any(pred: Callable[[Any], object], tree: Any, is_leaf: IsLeaf = None) -> bool:
    """Does any leaf pass? Stops asking at the first that does."""
    return tree_any_only(object, pred, tree, is_leaf)


def tree_all_only(types: Types, /, pred: Callable[[Any], object], tree: Any, is_leaf: IsLeaf = None) -> bool:
    """`tree_all` over the leaves of the given types."""
    for leaf in tree_flatten(tree, is_leaf)[0]:
        if isinstance(leaf, types) and not pred(leaf):
            return False
    return True


def tree_any_only(types: Types, /, pred: Callable[[Any], object], tree: Any, is_leaf: IsLeaf = None) -> bool:
    """`tree_any` over the leaves of the given types."""
    for leaf in tree_flatten(tree, is_leaf)[0]:
        if isinstance(leaf, types) and pred(leaf):
            return True
    return False


def _apply(func: Callable[..., Any], leaves: list[Any], spec: TreeSpec, rests: tuple[Any, ...]) -> list[Any]:
    if not rests:
        return [func(leaf) for leaf in leaves]
    columns = [spec.flatten_up_to(rest) for rest in rests]
    return [func(*row) for row in zip(leaves, *columns)]


def _apply_only(selector: Selector, func: Callable[[Any], Any], leaves: list[Any]) -> list[Any]:
    if isinstance(selector, (type, tuple, UnionType)):
        return [func(leaf) if isinstance(leaf, selector) else leaf for leaf in leaves]
    if not callable(selector):
        raise TypeError(f"Select leaves with types or a predicate, not {selector!r}.")
    return [func(leaf) if selector(leaf) else leaf for leaf in leaves]
