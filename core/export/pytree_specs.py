"""Registering dataclasses, and pytree nodes that only treetrace knows, in torch's pytree registry.

An exported program uses that registry to flatten its arguments and to rebuild its result.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from ... import pytree
from ...pytree._registry import find_node
from ...variables import Variable
from .. import _torch
from ..registry import PluginSet
from ..sizes.shapes import Restart
from ..standalone import flattened
from ..tracer import Tracer


def register_arguments(tree: Any, plugins: PluginSet) -> None:
    for leaf in _torch.torch_pytree.tree_leaves(tree):
        if node := _node_for(type(leaf), plugins):
            _register(node)
            register_arguments(leaf, plugins)


def register_result(t: Tracer, result: Variable) -> None:
    classes = dict.fromkeys(leaf.cls for leaf in flattened(t, result)[0] if id(leaf.cls) in t.heap.outside)
    nodes = list(filter(None, [_node_for(cls, t.plugins) for cls in classes]))
    for node in nodes:
        _register(node)
    if nodes:  # The trace has already seen the registry without them.
        raise Restart(t.options.policy)


def _node_for(cls: type, plugins: PluginSet) -> pytree.NodeDef | None:
    """The pytree node definition to register for `cls`. None if torch knows it already, or it is a leaf."""
    if cls in _torch.torch_pytree.SUPPORTED_NODES:
        return None
    node: pytree.NodeDef | None = find_node(cls) or plugins.pytree_node(cls)
    if node is None and dataclasses.is_dataclass(cls) and cls.__new__ is object.__new__:
        return pytree.NodeDef(cls, _fields, functools.partial(_with_fields, cls), _keyed_fields)
    return node


def _register(node: pytree.NodeDef) -> None:
    cls = node.type
    _torch.torch_pytree.register_pytree_node(
        cls,
        lambda obj: (list((parts := node.flatten_fn(obj))[0]), parts[1]),
        lambda children, context: node.unflatten_fn(list(children), context),
        serialized_type_name=node.serialized_type_name or f"{cls.__module__}.{cls.__qualname__}",
        to_dumpable_context=node.to_dumpable_context,
        from_dumpable_context=node.from_dumpable_context,
        flatten_with_keys_fn=node.flatten_with_keys_fn,
    )


def _fields(obj: Any) -> tuple[list[Any], list[list[str]]]:
    """Flatten a dataclass instance into its values that are not None, and a context of field names.

    The context is that of `torch.export.register_dataclass`, so that either can load the program.
    """
    slots = {name for base in type(obj).__mro__ for name in vars(base).get("__slots__", ())}
    names = [name for name in obj.__dataclass_fields__ if name in slots]
    values = {name: getattr(obj, name) for name in names} | getattr(obj, "__dict__", {})
    present = {name: value for name, value in values.items() if value is not None}
    return list(present.values()), [list(present), [name for name in values if name not in present]]


def _keyed_fields(obj: Any) -> tuple[list[Any], list[list[str]]]:
    children, context = _fields(obj)
    return [(pytree.GetAttrKey(name), child) for name, child in zip(context[0], children)], context


def _with_fields(cls: Any, children: list[Any], context: list[list[str]]) -> Any:
    """Rebuild a dataclass instance without `__init__`, since the graph has done what `__post_init__` does."""
    obj = object.__new__(cls)
    for name, value in (dict(zip(context[0], children)) | dict.fromkeys(context[1])).items():
        object.__setattr__(obj, name, value)
    return obj
