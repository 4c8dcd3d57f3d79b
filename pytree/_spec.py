"""The structure of a tree without its leaves."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any, NoReturn

from ._nodes import NAMEDTUPLE, STRUCTSEQ
from ._registry import SUPPORTED_NODES, find_node, require_node
from ._trail import Trail, describe


class TreeSpec:
    """A node's type, its context and the specs of its children. A leaf has the type None.

    Treat a spec as immutable: specs share their children.
    """

    __slots__ = ("_children", "context", "num_children", "num_leaves", "num_nodes", "type")

    def __init__(self, type: Any, context: Any, children_specs: list[TreeSpec]) -> None:
        count = len(children_specs)
        leaves = 1 if type is None else count
        nodes = count + 1
        for child in children_specs:
            if child is not LEAF:
                leaves += child.num_leaves - 1
                nodes += child.num_nodes - 1
        self.type = type
        self.context = context
        self._children = children_specs
        self.num_children = count
        self.num_leaves: int = leaves
        self.num_nodes: int = nodes

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TreeSpec):
            return NotImplemented
        return self is other or (
            self.type is other.type
            and (self.context is other.context or bool(self.context == other.context))
            and self._children == other._children
        )

    def __hash__(self) -> int:
        if self.type is None:
            return 0
        # Contexts need not be hashable, but the keys of a dict are.
        keys = mapping_keys(self) or ()
        return hash((self.type.__name__, tuple(keys), tuple(self._children)))

    def __repr__(self) -> str:
        if self.type is None:
            return "*"
        return f"TreeSpec({self.type.__name__}, {self.context!r}, {self._children!r})"

    def is_leaf(self) -> bool:
        return self.type is None

    def children(self) -> list[TreeSpec]:
        return list(self._children)

    def child(self, index: int) -> TreeSpec:
        return self._children[index]

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """Build a tree of this structure from `leaves`."""
        leaves = list(leaves)
        if len(leaves) != self.num_leaves:
            raise ValueError(f"The spec has {self.num_leaves} leaves, but {len(leaves)} were given.")
        return leaves[0] if self.type is None else _build(self, leaves, 0)

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """List the subtrees of `tree` that stand where this spec has its leaves.

        The three kinds of dict match each other, in any key order, and a deque's maxlen is ignored.
        """
        if self.type is None:
            return [tree]
        subtrees: list[Any] = []
        _match(self, tree, subtrees, None)
        return subtrees


LEAF: TreeSpec = TreeSpec(None, None, [])


def treespec_leaf() -> TreeSpec:
    """The spec of a tree that is a single leaf."""
    return LEAF


def mapping_keys(spec: TreeSpec) -> Any:
    """The keys, if this is the spec of a built-in kind of dict."""
    if spec.type is dict or spec.type is OrderedDict:
        return spec.context
    return spec.context[1] if spec.type is defaultdict else None


def _build(spec: TreeSpec, leaves: list[Any], start: int) -> Any:
    count = spec.num_children
    if spec.num_leaves == count and spec.num_nodes == count + 1:  # Every child is a leaf.
        children = leaves[start : start + count]
    else:
        children = []
        for child in spec._children:
            children.append(leaves[start] if child.type is None else _build(child, leaves, start))
            start += child.num_leaves
    node = SUPPORTED_NODES.get(id(spec.type)) or require_node(spec.type)
    return node.unflatten_fn(children, spec.context)


def _match(spec: TreeSpec, tree: Any, subtrees: list[Any], trail: Trail) -> None:
    cls = type(tree)
    keys = mapping_keys(spec) if cls is dict or cls is OrderedDict or cls is defaultdict else None
    if keys is not None:
        if list(tree) != keys:
            tree = _reorder(tree, keys, trail)
        children = list(tree.values())
    else:
        node = SUPPORTED_NODES.get(id(cls)) or find_node(cls)
        if node is None or node.type is not spec.type:
            _mismatch(trail, _class_name(spec), cls.__name__)
        found, context = node.flatten_fn(tree)
        children = list(found)
        if context is not spec.context and cls is not deque and context != spec.context:
            _mismatch(trail, f"the context {spec.context!r}", repr(context))
        if len(children) != spec.num_children:
            _mismatch(trail, f"{spec.num_children} children", str(len(children)))

    if spec.num_leaves == spec.num_children and spec.num_nodes == spec.num_children + 1:
        subtrees.extend(children)
        return
    for index, child in enumerate(spec._children):
        if child.type is None:
            subtrees.append(children[index])
        else:
            _match(child, children[index], subtrees, (trail, tree, index))


def _reorder(mapping: Any, keys: list[Any], trail: Trail) -> dict[Any, Any]:
    ordered = {key: mapping[key] for key in keys if key in mapping}
    if not len(ordered) == len(keys) == len(mapping):
        _mismatch(trail, f"the keys {keys!r}", repr(list(mapping)))
    return ordered


def _class_name(spec: TreeSpec) -> str:
    cls = spec.context if spec.type is NAMEDTUPLE.type or spec.type is STRUCTSEQ.type else spec.type
    return str(cls.__name__)


def _mismatch(trail: Trail, expected: str, found: str) -> NoReturn:
    raise ValueError(f"The structures differ at {describe(trail)}: expected {expected}, found {found}.")
