"""The Variable for the structure of a pytree.

It compares, hashes and unflattens as the real methods do, step by step, but without interpreting them. Before
the first step that could run the user's code it raises `NotPlain`, and the real method is inlined instead.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from .objects import ObjectVariable
from .values import Variable

if TYPE_CHECKING:
    from ..plugins.tree_specs import Walk


class NotPlain(Exception):
    """Raised when the fast path cannot handle a TreeSpec, so that its real method must be interpreted."""


@attrs.frozen
class Layout:
    """The fields and methods of a TreeSpec class, torch's or ours, as its library defines them."""

    fields: tuple[Any, ...]  # The descriptors of the type, context, children, and three counts.
    methods: dict[str, Any]
    unflatten_fn: Callable[[Any], Any]  # Finds it for a type of node, in the library's registry.
    hashed_contexts: Collection[Any] | None  # torch's: the types whose contexts it hashes. None for ours.


# By the id of the class, because hashing the class could run its metaclass's code.
LAYOUTS: dict[int, Layout] = {}


@attrs.define(eq=False, weakref_slot=False, repr=False)
class TreeSpecVariable(ObjectVariable):
    """A pytree's TreeSpec. Its type, context and children are kept in its slots, so mutations are seen.

    An outside spec that holds only plain data has all its slots filled when it is read, under one guard.
    """

    layout: Layout | None = attrs.field()  # None for a subclass, whose methods are inlined.

    @layout.default
    def _layout(self) -> Layout | None:
        return LAYOUTS.get(id(self.cls))

    def blank(self) -> ObjectVariable:
        return TreeSpecVariable(self.cls)

    def structure(self, walk: Walk, *methods: str, count: int = 3) -> list[Any]:
        """The spec's first `count` fields: type, context, children, and then its three counts.

        Raises NotPlain for a subclass, or if any of `methods` has been replaced on the class.
        """
        if self.layout is None or self.layout is not LAYOUTS.get(id(self.cls)):
            raise NotPlain
        for name in *methods, "__getattribute__":
            walk.require_original(self.cls, name, self.layout.methods[name])
        return [walk.field(self, field) for field in self.layout.fields[:count]]

    @property
    def _is_ours(self) -> bool:
        return self.layout is not None and self.layout.hashed_contexts is None

    def equals(self, walk: Walk, other: TreeSpecVariable, depth: int = 0) -> bool:
        ours, theirs = self.structure(walk, "__eq__"), other.structure(walk, "__eq__")
        if self is other or self.cls is not other.cls:
            return self is other
        if walk.node_type(ours[0]) is not walk.node_type(theirs[0]):
            if self._is_ours or walk.text(ours[0]) != walk.text(theirs[0]):  # torch compares how they print.
                return False
        return walk.equal(ours[1], theirs[1], depth + 1) and walk.equal(ours[2], theirs[2], depth)

    def hash(self, walk: Walk, depth: int = 0) -> int:
        kind, context, children = self.structure(walk, "__hash__")
        node_type = walk.node_type(kind)
        if self._is_ours and node_type is None:
            return 0
        of_type = walk.hash_of_type(kind, by_name=self._is_ours)
        of_context = self._hash_of_context(walk, node_type, context, depth)
        return hash_of_tuple(of_type, of_context, walk.hash_items(children, depth))

    def _hash_of_context(self, walk: Walk, node_type: Any, context: Variable, depth: int) -> int:
        if node_type is dict or node_type is OrderedDict:
            return walk.hash_items(context, depth)
        if node_type is defaultdict:
            if len(pair := walk.items(context, depth)) != 2:
                raise NotPlain
            of_keys = walk.hash_items(pair[1], depth)
            return of_keys if self._is_ours else hash_of_tuple(walk.hash(pair[0], depth + 1), of_keys)
        if self.layout is None or self.layout.hashed_contexts is None:
            return hash(())
        if node_type is None or any(node_type is builtin for builtin in self.layout.hashed_contexts):
            return walk.hash(context, depth + 1)
        walk.require_plain(context)  # So it is not a ConstantNode, whose value would count.
        return hash(None)

    def unflatten(self, walk: Walk, leaves: Sequence[Variable]) -> Variable:
        """Build a tree of tuples, lists and dicts. The whole spec is read before anything is built."""
        root = self._node(walk, 0)
        if root.leaves != len(leaves):
            raise NotPlain
        return root.build(walk, iter(leaves))

    def _node(self, walk: Walk, depth: int) -> _Node:
        kind, context, specs, *counts = self.structure(walk, "unflatten", "is_leaf", count=6)
        if not any(walk.node_type(kind) is known for known in (None, tuple, list, dict)):
            raise NotPlain
        children = []
        for child in walk.items(specs, depth):
            if not isinstance(child, TreeSpecVariable) or child._is_ours is not self._is_ours:
                raise NotPlain
            children.append(child._node(walk, depth + 1))
        assert self.layout is not None
        is_leaf = walk.node_type(kind) is None
        leaves, nodes = is_leaf + sum(x.leaves for x in children), 1 + sum(x.nodes for x in children)
        if list(map(walk.integer, counts)) != [nodes, leaves, len(children)] or (is_leaf and children):
            raise NotPlain
        return _Node(
            None if is_leaf else walk.unflatten_fn(self.layout, kind), context, children, leaves, nodes
        )


@attrs.frozen
class _Node:
    unflatten_fn: Variable | None
    context: Variable
    children: list[_Node]
    leaves: int
    nodes: int

    def build(self, walk: Walk, leaves: Iterator[Variable]) -> Variable:
        if self.unflatten_fn is None:
            return next(leaves)
        return walk.call(
            self.unflatten_fn, [child.build(walk, leaves) for child in self.children], self.context
        )


@attrs.frozen(eq=False)
class _Hashed:
    number: int

    def __hash__(self) -> int:
        return self.number


def hash_of_tuple(*hashes: int) -> int:
    """The hash of a tuple whose items have these hashes."""
    return hash(tuple(map(_Hashed, hashes)))
