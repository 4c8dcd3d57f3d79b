"""Polyfills of optree's C++ core, with the same behaviour. optree's Python wrappers are traced as they are.

The registry of node types is read from optree's Python copy of it. The setting for dict order exists only
in C++, so the interpreter really runs the functions in `STATE_READERS` and guards their results.
"""

from __future__ import annotations

import builtins
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any, NoReturn

import optree
from optree import _C, PyTreeKind, PyTreeSpec, registry

from ...core.plugin_api import ModelTable, refuse
from ._common import MISSING, Iterator, has_special

table = ModelTable()

STATE_READERS = (_C.is_dict_insertion_ordered,)

# The values of PyTreeKind. Plain integers are cheaper to trace.
CUSTOM, LEAF, NONE, TUPLE, LIST, DICT, NAMEDTUPLE, ORDERED_DICT, DEFAULT_DICT, DEQUE, STRUCTSEQ = range(11)

_KINDS = tuple(PyTreeKind)
_TYPES: dict[int, Any] = {
    NONE: type(None),
    TUPLE: tuple,
    LIST: list,
    DICT: dict,
    ORDERED_DICT: OrderedDict,
    DEFAULT_DICT: defaultdict,
    DEQUE: deque,
}
_BUILTIN_KINDS = {cls: kind for kind, cls in _TYPES.items()}
_SPEC_ATTRIBUTES = frozenset(dir(PyTreeSpec))
_PLAIN_DICTS = "dict, frozendict" if hasattr(builtins, "frozendict") else "dict"
_TOO_DEEP = "Maximum recursion depth exceeded during flattening the tree."


@table.polyfill(_C.is_namedtuple_class)
def is_namedtuple_class(cls: Any, /) -> bool:
    if not (isinstance(cls, type) and issubclass(cls, tuple)):
        return False
    fields = getattr(cls, "_fields", None)
    return (
        type(fields) is tuple
        and all([type(field) is str for field in fields])
        and callable(getattr(cls, "_make", None))
        and callable(getattr(cls, "_asdict", None))
    )


@table.polyfill(_C.is_structseq_class)
def is_structseq_class(cls: Any, /) -> bool:
    counts = "n_fields", "n_sequence_fields", "n_unnamed_fields"
    return (
        isinstance(cls, type)
        and cls.__bases__ == (tuple,)
        and not cls.__flags__ & _C.Py_TPFLAGS_BASETYPE
        and all([type(getattr(cls, name, None)) is int for name in counts])
    )


def _class_of(obj: Any) -> Any:
    return obj if isinstance(obj, type) else type(obj)


table.polyfill(_C.is_namedtuple)(lambda obj, /: is_namedtuple_class(_class_of(obj)))
table.polyfill(_C.is_namedtuple_instance)(lambda obj, /: is_namedtuple_class(type(obj)))
table.polyfill(_C.is_structseq)(lambda obj, /: is_structseq_class(_class_of(obj)))
table.polyfill(_C.is_structseq_instance)(lambda obj, /: is_structseq_class(type(obj)))
# optree has its own Python implementations of these two.
table.polyfill(_C.namedtuple_fields)(vars(optree.namedtuple_fields)["__python_implementation__"])
structseq_fields = table.polyfill(_C.structseq_fields)(
    vars(optree.structseq_fields)["__python_implementation__"]
)


class Node:
    """One node of a tree spec, with the fields that a node has in a pickled `PyTreeSpec`."""

    __slots__ = ("children", "custom", "data", "entries", "key_order", "kind", "num_leaves", "num_nodes")

    def __init__(
        self, kind: int, children: list[Node], data: Any, entries: Any, custom: Any, key_order: Any
    ) -> None:
        self.kind = kind
        self.children = children
        self.data = data
        self.entries = entries  # Path entries that a custom node chose itself.
        self.custom = custom  # Its entry in the registry.
        self.key_order = key_order  # The keys of a dict before they were sorted.
        leaves, nodes = 1 if kind == LEAF else 0, 1
        for child in children:
            leaves += child.num_leaves
            nodes += child.num_nodes
        self.num_leaves: int = leaves
        self.num_nodes: int = nodes

    def __eq__(self, other: Any) -> bool:
        return self is other or (
            self.kind == other.kind
            and self.custom is other.custom
            and self.children == other.children
            and (self.data is other.data or not self.data != other.data)
        )

    def __hash__(self) -> int:
        return hash((self.kind, tuple(self.keys() or ()), tuple(self.children)))

    def keys(self) -> Any:
        if self.kind == DICT or self.kind == ORDERED_DICT:
            return self.data
        return self.data[1] if self.kind == DEFAULT_DICT else None

    def path_entries(self) -> list[Any]:
        return list(self.entries or self.keys() or range(len(self.children)))


_LEAF = Node(LEAF, [], None, None, None, None)


class Spec:
    """Stands in for a PyTreeSpec inside a trace."""

    __slots__ = ("_namespace", "_none_is_leaf", "_root")

    def __init__(self, root: Node, none_is_leaf: bool, namespace: str) -> None:
        self._root = root
        self._none_is_leaf = none_is_leaf
        self._namespace = namespace

    __class__: Any = property(lambda self: PyTreeSpec)  # For isinstance.
    none_is_leaf = property(lambda self: self._none_is_leaf)
    namespace = property(lambda self: self._namespace)
    num_leaves = property(lambda self: self._root.num_leaves)
    num_nodes = property(lambda self: self._root.num_nodes)
    num_children = property(lambda self: len(self._root.children))
    kind = property(lambda self: _KINDS[self._root.kind])

    @property
    def type(self) -> Any:
        root = self._root
        if root.kind == CUSTOM:
            return root.custom.type
        return root.data if root.kind == NAMEDTUPLE or root.kind == STRUCTSEQ else _TYPES.get(root.kind)

    def unflatten(self, leaves: Iterable[Any], /) -> Any:
        builder = Builder(leaves, self._root.num_leaves)
        tree = builder.build_all([self._root])[0]
        if builder.ahead is not MISSING or next(builder.rest, MISSING) is not MISSING:
            raise ValueError(f"Too many leaves for PyTreeSpec; expected: {self._root.num_leaves}.")
        return tree

    def flatten_up_to(self, tree: Any, /) -> list[Any]:
        # optree goes from the last child to the first, which decides the mismatch that it reports.
        subtrees = []
        agenda = [(self._root, tree)]
        while agenda:
            node, tree = agenda.pop()
            if node.kind == LEAF:
                subtrees.append(tree)
            else:
                agenda.extend(zip(node.children, _match(node, tree, self._namespace)))
        return subtrees[::-1]

    def paths(self) -> list[tuple[Any, ...]]:
        paths = []
        agenda: list[tuple[Node, tuple[Any, ...]]] = [(self._root, ())]
        while agenda:
            node, path = agenda.pop()
            if node.kind == LEAF:
                paths.append(path)
            else:
                agenda.extend(zip(node.children, [path + (entry,) for entry in node.path_entries()]))
        return paths[::-1]

    def entries(self) -> list[Any]:
        return self._root.path_entries()

    def entry(self, index: int, /) -> Any:
        return self._root.path_entries()[self._check_index(index, "Entry")]

    def children(self) -> list[Spec]:
        return [Spec(child, self._none_is_leaf, self._namespace) for child in self._root.children]

    def child(self, index: int, /) -> Spec:
        child = self._root.children[self._check_index(index, "Child")]
        return Spec(child, self._none_is_leaf, self._namespace)

    def _check_index(self, index: int, method: str) -> int:
        if not -len(self._root.children) <= index < len(self._root.children):
            raise IndexError(f"PyTreeSpec::{method}() index out of range.")
        return index

    def one_level(self) -> Spec | None:
        root = self._root
        if root.kind == LEAF:
            return None
        top = Node(
            root.kind, [_LEAF] * len(root.children), root.data, root.entries, root.custom, root.key_order
        )
        return Spec(top, self._none_is_leaf, self._namespace)

    def is_leaf(self, *, strict: bool = True) -> bool:
        return self._root.kind == LEAF if strict else self._root.num_nodes == 1

    def is_one_level(self) -> bool:
        root = self._root
        return root.num_nodes - 1 == root.num_leaves == len(root.children)

    def __len__(self) -> int:
        return self._root.num_leaves

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec):
            return NotImplemented
        return (
            self._none_is_leaf == other._none_is_leaf
            and (not self._namespace or not other._namespace or self._namespace == other._namespace)
            and self._root == other._root
        )

    def __hash__(self) -> int:
        return hash(self._root)

    def __repr__(self) -> str:
        flag = ", NoneIsLeaf" if self._none_is_leaf else ""
        namespace = f", namespace={self._namespace!r}" if self._namespace else ""
        return f"PyTreeSpec({_show(self._root)}{flag}{namespace})"

    def __lt__(self, other: object) -> NoReturn:
        refuse("Ordering optree's PyTreeSpecs cannot be traced.")

    __le__ = __gt__ = __ge__ = __lt__

    def __getattr__(self, name: str) -> NoReturn:
        if name in _SPEC_ATTRIBUTES:
            refuse(f"optree's PyTreeSpec.{name} cannot be traced.")
        raise AttributeError(f"'optree.PyTreeSpec' object has no attribute {name!r}")


def _registration(cls: type, namespace: str) -> Any:
    entry = registry._NODETYPE_REGISTRY.get((namespace, cls)) if namespace else None
    if entry is None:
        entry = registry._NODETYPE_REGISTRY.get(cls)
    return entry


def _sorted_keys(keys: list[Any]) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:
        try:
            return sorted(keys, key=lambda key: (f"{type(key).__module__}.{type(key).__qualname__}", key))
        except TypeError:
            return list(keys)


def _flatten_custom(custom: Any, tree: Any) -> tuple[Any, Any, Any]:
    parts = tuple(custom.flatten_func(tree))
    if len(parts) != 2 and len(parts) != 3:
        raise RuntimeError(
            f"PyTree custom flatten function for type {custom.type!r} "
            f"should return a 2- or 3-tuple, got {len(parts)}."
        )
    return parts[0], parts[1], parts[2] if len(parts) == 3 else None


class Walk:
    """One traversal of a pytree: the options of the optree call, and the leaves found so far."""

    def __init__(self, predicate: Any, none_is_leaf: bool, namespace: str) -> None:
        if not isinstance(namespace, str) or not (predicate is None or callable(predicate)):
            refuse("optree needs a string as the namespace, and a callable or None as is_leaf.")
        self.predicate = predicate
        self.none_is_leaf = bool(none_is_leaf)
        self.namespace = namespace
        self.sorts = not _C.is_dict_insertion_ordered(namespace)
        self.leaves: list[Any] = []
        self.found_custom = False

    def kind_of(self, tree: Any) -> int:
        if self.predicate is not None:
            stop = self.predicate(tree)
            if stop is not True and stop is not False and not has_special(stop, "__bool__"):
                refuse(f"optree cannot take the {type(stop).__name__} from is_leaf as a bool.")
            if stop:
                return LEAF
        cls = type(tree)
        if cls in _BUILTIN_KINDS:
            return LEAF if tree is None and self.none_is_leaf else _BUILTIN_KINDS[cls]
        if _registration(cls, self.namespace) is not None:
            return CUSTOM
        if not issubclass(cls, tuple):
            return LEAF
        return STRUCTSEQ if is_structseq_class(cls) else NAMEDTUPLE if is_namedtuple_class(cls) else LEAF

    def open(self, tree: Any, kind: int) -> tuple[Any, Any, Any, Any, Any]:
        """Take one level of a container apart. Gives its children, then four fields for its `Node`.

        Those are what rebuilds it (such as sorted keys), a custom type's path entries and registration, and
        a dict's keys in their original order.
        """
        if kind == TUPLE or kind == LIST:
            return tree, None, None, None, None
        if kind == DICT or kind == DEFAULT_DICT:
            order = list(tree)
            keys = _sorted_keys(order) if self.sorts else list(order)
            data = keys if kind == DICT else (tree.default_factory, keys)
            return [tree[key] for key in keys], data, None, None, order
        if kind == ORDERED_DICT:
            return list(tree.values()), list(tree), None, None, None
        if kind == NONE:
            return (), None, None, None, None
        if kind == DEQUE:
            return list(tree), tree.maxlen, None, None, None
        if kind == CUSTOM:
            self.found_custom = True
            custom = _registration(type(tree), self.namespace)
            children, data, entries = _flatten_custom(custom, tree)
            return children, data, None if entries is None else tuple(entries), custom, None
        return list(tuple.__iter__(tree)), type(tree), None, None, None

    def flatten_all(self, trees: Iterable[Any], depth: int) -> list[Node]:
        nodes = []
        for tree in trees:
            if depth > _C.MAX_RECURSION_DEPTH:
                raise RecursionError(_TOO_DEEP)
            kind = self.kind_of(tree)
            if kind == LEAF:
                self.leaves.append(tree)
                nodes.append(_LEAF)
                continue
            subtrees, data, entries, custom, order = self.open(tree, kind)
            children = self.flatten_all(subtrees, depth + 1)
            if entries is not None and len(entries) != len(children):
                refuse(f"The flatten function of {custom.type.__name__} must give one entry for each child.")
            nodes.append(Node(kind, children, data, entries, custom, order))
        return nodes


@table.polyfill(_C.flatten)
def flatten(
    tree: Any, /, leaf_predicate: Any = None, none_is_leaf: bool = False, namespace: str = ""
) -> tuple[list[Any], Spec]:
    walk = Walk(leaf_predicate, none_is_leaf, namespace)
    root = walk.flatten_all((tree,), 0)[0]
    # A spec names its namespace only where that can have made a difference.
    matters = walk.found_custom or _C.is_dict_insertion_ordered(namespace, False)
    return walk.leaves, Spec(root, walk.none_is_leaf, namespace if matters else "")


@table.polyfill(_C.flatten_with_path)
def flatten_with_path(
    tree: Any, /, leaf_predicate: Any = None, none_is_leaf: bool = False, namespace: str = ""
) -> tuple[list[tuple[Any, ...]], list[Any], Spec]:
    leaves, spec = flatten(tree, leaf_predicate, none_is_leaf, namespace)
    return spec.paths(), leaves, spec


@table.polyfill(_C.is_leaf)
def is_leaf(obj: Any, /, leaf_predicate: Any = None, none_is_leaf: bool = False, namespace: str = "") -> bool:
    return Walk(leaf_predicate, none_is_leaf, namespace).kind_of(obj) == LEAF


@table.polyfill(_C.make_leaf)
def make_leaf(none_is_leaf: bool = False, namespace: str = "") -> Spec:
    return Spec(_LEAF, bool(none_is_leaf), "")


@table.polyfill(_C.make_none)
def make_none(none_is_leaf: bool = False, namespace: str = "") -> Spec:
    return flatten(None, None, none_is_leaf)[1]


@table.polyfill(_C.PyTreeIter)
class PyTreeIter(Iterator):
    def __init__(
        self, tree: Any, /, leaf_predicate: Any = None, none_is_leaf: bool = False, namespace: str = ""
    ) -> None:
        self._walk = Walk(leaf_predicate, none_is_leaf, namespace)
        self._agenda = [(tree, 0)]

    def __next__(self) -> Any:
        while self._agenda:
            tree, depth = self._agenda.pop()
            if depth > _C.MAX_RECURSION_DEPTH:
                raise RecursionError(_TOO_DEEP)
            kind = self._walk.kind_of(tree)
            if kind == LEAF:
                return tree
            subtrees, _, entries, custom, _ = self._walk.open(tree, kind)
            children = [(child, depth + 1) for child in subtrees]
            if entries is not None and len(entries) != len(children):
                refuse(f"The flatten function of {custom.type.__name__} must give one entry for each child.")
            self._agenda.extend(children[::-1])
        raise StopIteration


class Builder:
    """Rebuilds a pytree from the nodes of a spec and an iterable of leaves.

    It fetches each leaf one step early, as optree does. That is observable: in `tree_map`, the mapped
    function runs between the rebuilds of containers.
    """

    def __init__(self, leaves: Iterable[Any], needed: int) -> None:
        self.rest, self.ahead = iter(leaves), MISSING
        self.used, self.needed = 0, needed

    def build_all(self, nodes: list[Node]) -> list[Any]:
        trees = []
        for node in nodes:
            if node.kind != LEAF:
                trees.append(_assemble(node, self.build_all(node.children)))
                continue
            leaf = self.ahead
            if leaf is MISSING and (leaf := next(self.rest, MISSING)) is MISSING:
                raise ValueError(f"Too few leaves for PyTreeSpec; expected: {self.needed}, got: {self.used}.")
            self.ahead = next(self.rest, MISSING)
            self.used += 1
            trees.append(leaf)
        return trees


def _assemble(node: Node, children: list[Any]) -> Any:
    kind, data = node.kind, node.data
    if kind == LIST:
        return children
    if kind == TUPLE:
        return tuple(children)
    if kind == DICT or kind == DEFAULT_DICT:
        mapping = dict.fromkeys(node.key_order or ())
        mapping.update(zip(data if kind == DICT else data[1], children))
        return mapping if kind == DICT else defaultdict(data[0], mapping)
    if kind == ORDERED_DICT:
        return OrderedDict(zip(data, children))
    if kind == DEQUE:
        return deque(children, data)
    if kind == NAMEDTUPLE:
        return data(*children)
    if kind == STRUCTSEQ:
        return data(tuple(children))
    return None if kind == NONE else node.custom.unflatten_func(data, tuple(children))


def _match(node: Node, tree: Any, namespace: str) -> list[Any]:
    """The children of `tree` in the order of `node`'s. Raises optree's error if `tree` does not match."""
    kind, cls = node.kind, type(tree)
    if kind == CUSTOM:
        return _match_custom(node, tree, namespace)
    if kind == DICT or kind == ORDERED_DICT or kind == DEFAULT_DICT:
        return _match_mapping(node, tree)
    if kind == NONE:
        if tree is not None:
            raise ValueError(f"Expected None, got {tree!r}.")
        return []
    if kind == NAMEDTUPLE:
        fits, wanted, name, noun = is_namedtuple_class(cls), "collections.namedtuple", "namedtuple", "tuple"
    elif kind == STRUCTSEQ:
        fits, wanted, name, noun = (
            is_structseq_class(cls),
            "PyStructSequence type",
            "PyStructSequence",
            "tuple",
        )
    else:
        name = noun = _TYPES[kind].__name__
        fits, wanted = cls is _TYPES[kind], "collections.deque" if kind == DEQUE else name
    if not fits:
        raise ValueError(f"Expected an instance of {wanted}, got {tree!r}.")
    is_record = kind == NAMEDTUPLE or kind == STRUCTSEQ
    children = list(tuple.__iter__(tree) if is_record else tree)
    if len(children) != len(node.children):
        raise ValueError(
            f"{name} arity mismatch; expected: {len(node.children)}, got: {len(children)}; {noun}: {tree!r}."
        )
    if is_record and cls is not node.data:
        raise ValueError(
            f"{name} type mismatch; expected type: {node.data!r}, got type: {cls!r}; tuple: {tree!r}."
        )
    return children


def _match_mapping(node: Node, tree: Any) -> list[Any]:
    cls, keys = type(tree), node.keys()
    if cls is not dict and cls is not OrderedDict and cls is not defaultdict:
        if cls.__name__ == "frozendict":
            refuse("A frozendict is matched against a spec of optree's.")
        others = "collections.OrderedDict, or collections.defaultdict"
        raise ValueError(f"Expected an instance of {_PLAIN_DICTS}, {others}, got {tree!r}.")
    children = [tree[key] for key in keys if key in tree]
    if len(children) == len(keys) == len(tree):
        return children
    message = f"dictionary key mismatch; expected key(s): {keys!r}, got key(s): {_sorted_keys(list(tree))!r}"
    for label, odd in ("missing", set(keys) - set(tree)), ("extra", set(tree) - set(keys)):
        if odd:
            message += f", {label} key(s): {_sorted_keys(list(odd))!r}"
    raise ValueError(f"{message}; {_TYPES[node.kind].__name__}: {tree!r}.")


def _match_custom(node: Node, tree: Any, namespace: str) -> list[Any]:
    if _registration(type(tree), namespace) is not node.custom:
        raise ValueError(
            f"Custom node type mismatch; expected type: {node.custom.type!r}, "
            f"got type: {type(tree)!r}; value: {tree!r}."
        )
    subtrees, data, _ = _flatten_custom(node.custom, tree)
    if node.data is not data and node.data != data:
        raise ValueError(
            f"Mismatch custom node data; expected: {node.data!r}, got: {data!r}; value: {tree!r}."
        )
    children = list(subtrees)
    if len(children) != len(node.children):
        raise ValueError(
            f"Custom type arity mismatch; expected: {len(node.children)}, "
            f"got: {len(children)}; value: {tree!r}."
        )
    return children


def _show(node: Node) -> str:
    kind, data = node.kind, node.data
    if kind == LEAF or kind == NONE:
        return "*" if kind == LEAF else "None"
    parts = [_show(child) for child in node.children]
    if kind == NAMEDTUPLE:
        return f"{data.__name__}({', '.join([f'{name}={part}' for name, part in zip(data._fields, parts)])})"
    if kind == STRUCTSEQ:
        fields = [
            f"<unnamed@{i}>={parts[i]}" if name == _C.PyStructSequence_UnnamedField else f"{name}={parts[i]}"
            for i, name in enumerate(structseq_fields(data))
        ]
        module = "" if data.__module__ in ("__main__", "builtins") else f"{data.__module__}."
        return f"{module}{data.__qualname__}({', '.join(fields)})"
    if node.keys() is not None:
        items = "{" + ", ".join([f"{key!r}: {part}" for key, part in zip(node.keys(), parts)]) + "}"
        if kind == ORDERED_DICT:
            return f"OrderedDict({items if parts else ''})"
        return items if kind == DICT else f"defaultdict({data[0]!r}, {items})"
    items = ", ".join(parts)
    if kind == TUPLE:
        return f"({items},)" if len(parts) == 1 else f"({items})"
    if kind == DEQUE:
        arguments = ([f"[{items}]"] if parts else []) + ([] if data is None else [f"maxlen={data!r}"])
        return f"deque({', '.join(arguments)})"
    if kind == LIST:
        return f"[{items}]"
    return f"CustomTreeNode({node.custom.type.__name__}[{data!r}], [{items}])"


def to_real(spec: Spec) -> PyTreeSpec:
    """Make the PyTreeSpec for a Spec that leaves a trace, through optree's pickled form."""
    rows = []
    agenda = [spec._root]
    while agenda:
        node = agenda.pop()
        agenda.extend(node.children)
        cls = None if node.custom is None else node.custom.type
        order = None if node.key_order is None else dict.fromkeys(node.key_order)
        rows.append(
            (node.kind, len(node.children), node.data, node.entries, cls)
            + (node.num_leaves, node.num_nodes, order)
        )
    real: Any = PyTreeSpec.__new__(PyTreeSpec)
    real.__setstate__((tuple(reversed(rows)), spec._none_is_leaf, spec._namespace))
    return real  # type: ignore[no-any-return]


def from_real(real: PyTreeSpec) -> Spec:
    """Make the Spec for a PyTreeSpec that enters a trace."""
    state: Any = real.__getstate__()
    rows, none_is_leaf, namespace = state
    stack: list[Node] = []
    for kind, arity, data, entries, cls, _, _, order in rows:
        custom = _registration(cls, namespace) if kind == CUSTOM else None
        if kind == CUSTOM and custom is None:
            refuse(f"This PyTreeSpec holds {cls.__name__}, which is no longer registered with optree.")
        start = len(stack) - arity
        order = None if order is None else list(order)
        stack[start:] = [_LEAF if kind == LEAF else Node(kind, stack[start:], data, entries, custom, order)]
    spec = Spec(stack[0], none_is_leaf, namespace)
    # A real spec keeps the functions that it was made with, and only its equality shows that.
    if any(row[0] == CUSTOM for row in rows) and to_real(spec) != real:
        refuse("This PyTreeSpec holds a type that has since been registered anew with optree.")
    return spec
