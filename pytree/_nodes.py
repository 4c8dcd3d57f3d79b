"""How a container is taken apart and put together, and the built-in containers."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch.utils._pytree import GetAttrKey, MappingKey, SequenceKey, structseq

FlattenFn = Callable[[Any], tuple[Iterable[Any], Any]]
UnflattenFn = Callable[[list[Any], Any], Any]
FlattenWithKeysFn = Callable[[Any], tuple[Iterable[tuple[Any, Any]], Any]]

_NO_INSTANCES = 1 << 7  # Py_TPFLAGS_DISALLOW_INSTANTIATION
_BASE_TYPE = 1 << 10  # Py_TPFLAGS_BASETYPE


@dataclass(frozen=True, slots=True)
class NodeDef:
    """Makes instances of exactly `type` inner nodes of a tree.

    `flatten_fn(node)` gives `(children, context)`, and `unflatten_fn(children, context)` undoes it.
    `flatten_with_keys_fn(node)` gives `([(key, child), ...], context)`; only paths need it.
    The other fields are for `treespec_dumps` and `treespec_loads`.
    """

    type: Any
    flatten_fn: FlattenFn
    unflatten_fn: UnflattenFn
    flatten_with_keys_fn: FlattenWithKeysFn | None = None
    _: KW_ONLY
    serialized_type_name: str | None = None
    to_dumpable_context: Callable[[Any], Any] | None = None
    from_dumpable_context: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.flatten_fn) or not callable(self.unflatten_fn):
            raise TypeError("flatten_fn and unflatten_fn must be callable.")
        if (self.to_dumpable_context is None) != (self.from_dumpable_context is None):
            raise ValueError("Give both to_dumpable_context and from_dumpable_context, or neither.")


def is_namedtuple_class(cls: Any) -> bool:
    if not issubclass(cls, tuple):
        return False
    fields = getattr(cls, "_fields", None)
    if not isinstance(fields, tuple):
        return False
    for field in fields:
        if type(field) is not str:
            return False
    return callable(getattr(cls, "_make", None)) and callable(getattr(cls, "_asdict", None))


def is_structseq_class(cls: Any) -> bool:
    """Is this a C named tuple that can be rebuilt? The type of `sys.version_info` cannot."""
    return (
        cls.__bases__ == (tuple,)
        and not cls.__flags__ & (_BASE_TYPE | _NO_INSTANCES)
        and isinstance(getattr(cls, "n_sequence_fields", None), int)
    )


def _indexed(flatten: FlattenFn) -> FlattenWithKeysFn:
    return lambda node: ([(SequenceKey(i), child) for i, child in enumerate(node)], flatten(node)[1])


def _keyed(flatten: FlattenFn) -> FlattenWithKeysFn:
    return lambda node: ([(MappingKey(key), child) for key, child in node.items()], flatten(node)[1])


def _flatten_sequence(node: Any) -> tuple[Any, None]:
    return node, None


def _flatten_mapping(node: Any) -> tuple[Any, Any]:
    return list(node.values()), list(node)


def _flatten_defaultdict(node: Any) -> tuple[Any, Any]:
    return list(node.values()), [node.default_factory, list(node)]


def _flatten_deque(node: Any) -> tuple[Any, Any]:
    return list(node), node.maxlen


def _flatten_record(node: Any) -> tuple[Any, Any]:
    return list(node), type(node)


def _namedtuple_with_keys(node: Any) -> tuple[Any, Any]:
    cls = type(node)
    return [(GetAttrKey(name), child) for name, child in zip(cls._fields, node)], cls


# Each of these two stands for a family of classes. The class itself is the context.
NAMEDTUPLE = NodeDef(namedtuple, _flatten_record, lambda items, cls: cls(*items), _namedtuple_with_keys)
STRUCTSEQ = NodeDef(structseq, _flatten_record, lambda items, cls: cls(items), _indexed(_flatten_record))

BUILTIN_NODES = (
    NodeDef(tuple, _flatten_sequence, lambda items, _: tuple(items), _indexed(_flatten_sequence)),
    NodeDef(list, _flatten_sequence, lambda items, _: list(items), _indexed(_flatten_sequence)),
    NodeDef(dict, _flatten_mapping, lambda items, keys: dict(zip(keys, items)), _keyed(_flatten_mapping)),
    NodeDef(
        OrderedDict,
        _flatten_mapping,
        lambda items, keys: OrderedDict(zip(keys, items)),
        _keyed(_flatten_mapping),
    ),
    NodeDef(
        defaultdict,
        _flatten_defaultdict,
        lambda items, context: defaultdict(context[0], zip(context[1], items)),
        _keyed(_flatten_defaultdict),
    ),
    NodeDef(deque, _flatten_deque, lambda items, maxlen: deque(items, maxlen), _indexed(_flatten_deque)),
    NAMEDTUPLE,
    STRUCTSEQ,
)


def dataclass_node(cls: type, names: tuple[str, ...], serialized_type_name: str | None) -> NodeDef:
    """A NodeDef whose children are the named attributes. None values go in the context, as in torch."""

    def flatten(node: Any) -> tuple[list[Any], list[list[str]]]:
        children, present, absent = [], [], []
        for name in names:
            child = getattr(node, name)
            if child is None:
                absent.append(name)
            else:
                present.append(name)
                children.append(child)
        return children, [present, absent]

    def unflatten(children: list[Any], context: list[list[str]]) -> Any:
        fields = dict(zip(context[0], children))
        for name in context[1]:
            fields[name] = None
        return cls(**fields)

    def flatten_with_keys(node: Any) -> tuple[Any, Any]:
        children, context = flatten(node)
        return [(GetAttrKey(name), child) for name, child in zip(context[0], children)], context

    vars(unflatten)["field_names"] = names  # So that a loaded context can be checked.
    return NodeDef(cls, flatten, unflatten, flatten_with_keys, serialized_type_name=serialized_type_name)
