"""Nested containers as trees, with the names and meanings of `torch.utils._pytree`.

This is plain Python, and a trace interprets it like any other code. It is written to need few
calls per leaf.
"""

from torch.utils._pytree import GetAttrKey, MappingKey, SequenceKey

from ._flatten import tree_flatten, tree_is_leaf, tree_leaves, tree_structure, tree_unflatten
from ._map import (
    tree_all,
    tree_all_only,
    tree_any,
    tree_any_only,
    tree_map,
    tree_map_,
    tree_map_only,
    tree_map_only_,
    tree_map_with_path,
)
from ._nodes import NodeDef
from ._paths import key_get, keystr, tree_flatten_with_path, tree_leaves_with_path
from ._registry import SUPPORTED_NODES, deregister_pytree_node, register_dataclass, register_pytree_node
from ._serialize import treespec_dumps, treespec_loads
from ._spec import TreeSpec, treespec_leaf

__all__ = [
    "SUPPORTED_NODES",
    "GetAttrKey",
    "MappingKey",
    "NodeDef",
    "SequenceKey",
    "TreeSpec",
    "deregister_pytree_node",
    "key_get",
    "keystr",
    "register_dataclass",
    "register_pytree_node",
    "tree_all",
    "tree_all_only",
    "tree_any",
    "tree_any_only",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_is_leaf",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map",
    "tree_map_",
    "tree_map_only",
    "tree_map_only_",
    "tree_map_with_path",
    "tree_structure",
    "tree_unflatten",
    "treespec_dumps",
    "treespec_leaf",
    "treespec_loads",
]
