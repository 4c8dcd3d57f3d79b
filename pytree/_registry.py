"""The registry of container types. It looks in treetrace's own table, then torch's, then asks plugins."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch.utils import _pytree as torch_pytree

from ._nodes import (
    BUILTIN_NODES,
    NAMEDTUPLE,
    STRUCTSEQ,
    FlattenFn,
    FlattenWithKeysFn,
    NodeDef,
    UnflattenFn,
    dataclass_node,
    is_namedtuple_class,
    is_structseq_class,
)

T = TypeVar("T")

# Each NodeDef holds its type, so the id cannot pass to another.
SUPPORTED_NODES: dict[int, NodeDef] = {id(node.type): node for node in BUILTIN_NODES}

# The package loads `pytree` late, since it needs torch. So its resolver is fetched, not installed.
_plugin_resolver: Callable[[type], NodeDef | None] = sys.modules["treetrace"]._plugin_node


def plugin_node(cls: type) -> NodeDef | None:
    # The interpreter models this function by identity, so that the resolver is never traced.
    return _plugin_resolver(cls)


def find_node(cls: Any) -> NodeDef | None:
    """Find how instances of `cls` are flattened. None means that they are leaves.

    For a type that torch knows this is torch's own record, which has the first four fields of a NodeDef.
    """
    node: Any = SUPPORTED_NODES.get(id(cls))
    if node is None:
        is_tuple = issubclass(cls, tuple)
        if is_tuple and is_namedtuple_class(cls):  # In torch, too, this outranks a registration.
            return NAMEDTUPLE
        try:
            node = torch_pytree.SUPPORTED_NODES.get(cls)
        except TypeError:  # A metaclass made `cls` unhashable, so torch cannot know it.
            pass
        if node is None:
            return STRUCTSEQ if is_tuple and is_structseq_class(cls) else plugin_node(cls)
    return node  # type: ignore[no-any-return]  # A cast would be one more call to trace.


def require_node(cls: Any) -> NodeDef:
    """The NodeDef for a spec's type. Raises ValueError if the type is no longer registered."""
    node = find_node(cls)
    if node is None:
        raise ValueError(f"{cls.__name__} is not registered as a pytree node.")
    return node


def register_pytree_node(
    cls: type,
    flatten_fn: FlattenFn,
    unflatten_fn: UnflattenFn,
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: Callable[[Any], Any] | None = None,
    from_dumpable_context: Callable[[Any], Any] | None = None,
    flatten_with_keys_fn: FlattenWithKeysFn | None = None,
) -> None:
    """Register `cls`, but not its subclasses, as a pytree container. `NodeDef` describes the arguments."""
    _add(
        NodeDef(
            cls,
            flatten_fn,
            unflatten_fn,
            flatten_with_keys_fn,
            serialized_type_name=serialized_type_name,
            to_dumpable_context=to_dumpable_context,
            from_dumpable_context=from_dumpable_context,
        )
    )


def register_dataclass(
    cls: type[T],
    *,
    field_names: Iterable[str] | None = None,
    drop_field_names: Iterable[str] | None = None,
    serialized_type_name: str | None = None,
) -> type[T]:
    """Make `cls` a node whose children are its fields, apart from those that are None, and return it.

    A dropped field is back at its default after unflattening. With `field_names`, any class will do
    that takes those attributes as keyword arguments.
    """
    names = None if field_names is None else tuple(field_names)
    if dataclasses.is_dataclass(cls):
        dropped = set(drop_field_names or ())
        kept = tuple([f.name for f in dataclasses.fields(cls) if f.init and f.name not in dropped])
        if names is None:
            names = kept
        elif sorted(names) != sorted(kept):
            raise ValueError(
                f"field_names is {list(names)}, but the fields of {cls.__name__} "
                f"that are not in drop_field_names are {list(kept)}."
            )
    elif names is None:
        raise ValueError(f"{cls!r} is not a dataclass, so it needs field_names.")
    _add(dataclass_node(cls, names, serialized_type_name))
    return cls


def deregister_pytree_node(cls: type) -> None:
    """Undo `register_pytree_node` or `register_dataclass`."""
    if any(node.type is cls for node in BUILTIN_NODES):
        raise ValueError(f"{cls.__name__} is a built-in pytree node.")
    if SUPPORTED_NODES.pop(id(cls), None) is None:
        raise ValueError(f"{cls!r} is not registered with treetrace.pytree.")


def _add(node: NodeDef) -> None:
    if not isinstance(node.type, type):
        raise TypeError(f"Only a class can be a pytree node, not {node.type!r}.")
    if SUPPORTED_NODES.setdefault(id(node.type), node) is not node:
        raise ValueError(f"{node.type.__name__} is already registered as a pytree node.")
