"""Saves and loads TreeSpecs as versioned JSON. Loading imports nothing: a name only selects a known class."""

from __future__ import annotations

import dataclasses
import json
import math
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.utils import _pytree as torch_pytree

from ._nodes import NAMEDTUPLE, STRUCTSEQ, NodeDef, is_structseq_class
from ._registry import SUPPORTED_NODES, find_node, require_node
from ._spec import LEAF, TreeSpec, mapping_keys

VERSION = 1

# A loaded defaultdict calls its factory, so the text may choose only a harmless one.
_FACTORIES: dict[str | None, Any] = {None: None} | {
    cls.__name__: cls
    for cls in (bool, bytes, complex, deque, dict, float, frozenset, int, list, OrderedDict, set, str, tuple)
}


def treespec_dumps(treespec: TreeSpec, protocol: int | None = None) -> str:
    """Write a spec as JSON. `protocol` is the version of the format, by default the newest."""
    if not isinstance(treespec, TreeSpec):
        raise TypeError(f"Expected a treetrace.pytree.TreeSpec, not {type(treespec)!r}.")
    if protocol is not None:
        _check_version(protocol)
    return json.dumps({"version": VERSION, "spec": _dump(treespec)})


def treespec_loads(serialized: str, *, types: Iterable[type] = ()) -> TreeSpec:
    """Read what `treespec_dumps` wrote, or raise ValueError.

    The text may name registered types, and `types`: namedtuples and plugins' nodes, which no registry lists.
    """
    classes = _classes_by_name(types)
    try:
        match json.loads(serialized):
            case {"version": version, **rest}:
                _check_version(version)
                if "spec" in rest:
                    return _load(rest["spec"], classes)
    except RecursionError:
        raise ValueError("The serialized TreeSpec is nested too deeply.") from None
    raise ValueError("This is not a serialized TreeSpec: it needs a version and a spec.")


def _check_version(version: object) -> None:
    if type(version) is not int or version != VERSION:
        raise ValueError(f"Unknown TreeSpec format version {version!r}: this treetrace knows {VERSION}.")


def _settings(cls: Any) -> Any:
    """Find the record with the serialized name and context converters of a node's class."""
    node = require_node(cls)
    if node is NAMEDTUPLE or not isinstance(node, NodeDef):
        return torch_pytree.SUPPORTED_SERIALIZED_TYPES.get(cls, NAMEDTUPLE)
    return node


def _name(cls: Any) -> str:
    name = _settings(cls).serialized_type_name
    if name is None or name == torch_pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
        return f"{cls.__module__}.{cls.__qualname__}"
    return str(name)


def _classes_by_name(types: Iterable[type]) -> dict[str, list[type]]:
    known = [node.type for node in SUPPORTED_NODES.values() if node is not STRUCTSEQ]
    known += torch_pytree.SUPPORTED_NODES
    known += filter(is_structseq_class, tuple.__subclasses__())
    classes: dict[str, list[type]] = {}
    for cls in {id(cls): cls for cls in known if isinstance(cls, type)}.values():
        classes.setdefault(_name(cls), []).append(cls)
    return classes | {_name(cls): [cls] for cls in types}


def _dump(spec: TreeSpec) -> Any:
    if spec.type is None:
        return None
    cls, context = spec.type, spec.context
    if cls is NAMEDTUPLE.type or cls is STRUCTSEQ.type:
        cls, context = context, None
    elif cls is defaultdict:
        context = [_factory_name(context[0]), context[1]]
    elif (convert := _settings(cls).to_dumpable_context) is not None:
        context = convert(context)
    name = _name(cls)
    return {"type": name, "context": _encode(context, name), "children": list(map(_dump, spec._children))}


def _factory_name(factory: object) -> str | None:
    for name, known in _FACTORIES.items():
        if known is factory:
            return name
    raise TypeError(f"Cannot serialize the default_factory {factory!r}: it is not a built-in data type.")


def _load(data: Any, classes: dict[str, list[type]]) -> TreeSpec:
    match data:
        case None:
            return LEAF
        case {"type": str(name), "context": context, "children": list(children)}:
            found = classes.get(name, [])
            if len(found) != 1:
                problem = "Several types have the name" if found else "Unknown type"
                raise ValueError(f"{problem} {name!r}. Pass the class to treespec_loads in `types`.")
            return _make_spec(found[0], _decode(context), [_load(child, classes) for child in children])
    raise ValueError("Malformed TreeSpec: a node needs a type, a context and children.")


def _make_spec(cls: Any, context: Any, children: list[TreeSpec]) -> TreeSpec:
    node = find_node(cls)
    if node is NAMEDTUPLE or node is STRUCTSEQ:
        if context is not None:
            raise ValueError(f"Malformed TreeSpec: a {_name(cls)} has no context.")
        spec = TreeSpec(node.type, cls, children)
    elif cls is defaultdict:
        match context:
            case [str() | None as factory, keys] if factory in _FACTORIES:
                spec = TreeSpec(cls, [_FACTORIES[factory], keys], children)
            case _:
                raise ValueError(f"Malformed TreeSpec: unknown default_factory in {context!r}.")
    else:
        convert = _settings(cls).from_dumpable_context
        try:
            spec = TreeSpec(cls, context if convert is None else convert(context), children)
        except Exception as error:
            raise ValueError(
                f"Malformed TreeSpec: {_name(cls)} rejects the context {context!r:.80}: {error}"
            ) from error
    if not _is_consistent(spec):
        raise ValueError(
            f"Malformed TreeSpec: this {_name(cls)} cannot have {len(children)} children "
            f"with the context {context!r:.80}."
        )
    return spec


def _is_consistent(spec: TreeSpec) -> bool:
    """Whether a loaded spec's context fits its number of children. Custom nodes are assumed to."""
    cls, context, count = spec.type, spec.context, spec.num_children
    if cls is dict or cls is OrderedDict or cls is defaultdict or cls is immutable_dict:
        keys = context if cls is immutable_dict else mapping_keys(spec)
        try:
            return type(keys) is list and len(keys) == len(set(keys)) == count
        except TypeError:
            return False
    if cls is deque:
        return context is None or (type(context) is int and count <= context <= sys.maxsize)
    if cls is NAMEDTUPLE.type:
        return len(context._fields) == count
    if cls is STRUCTSEQ.type:
        return bool(context.n_sequence_fields == count)
    if (fits := _test_of_names(cls)) is not None:
        match context:
            case [list(present), list(absent)] if all(type(name) is str for name in present + absent):
                return len(present) == count and fits(present + absent)
        return False
    return context is None or cls not in (list, tuple, immutable_list)


def _test_of_names(cls: Any) -> Callable[[list[str]], bool] | None:
    """A check of the field names in a context. None unless a `register_dataclass` has registered `cls`."""
    unflatten = require_node(cls).unflatten_fn
    if (names := getattr(unflatten, "field_names", None)) is not None:
        return lambda found: sorted(found) == sorted(names)
    if not dataclasses.is_dataclass(cls) or not getattr(unflatten, "__qualname__", "").startswith(
        "register_dataclass."
    ):
        return None
    fields = [field for field in dataclasses.fields(cls) if field.init]
    needed = {field.name for field in fields if field.default is field.default_factory is dataclasses.MISSING}
    return lambda found: (
        len(set(found)) == len(found) and needed <= set(found) <= {field.name for field in fields}
    )


def _encode(value: Any, owner: str) -> Any:
    """Convert a context to JSON data, tagging what JSON lacks or would change, such as tuples and bytes."""
    cls = type(value)
    if cls is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or cls in (bool, int, float, str):
        return value
    if cls is list:
        return [_encode(item, owner) for item in value]
    if cls is tuple:
        return {"tuple": _encode(list(value), owner)}
    if cls is dict:
        return {"dict": [_encode(list(item), owner) for item in value.items()]}
    if cls is bytes:
        return {"bytes": value.hex()}
    raise TypeError(
        f"Cannot serialize the {cls.__name__} in the context of a {owner}. "
        "A registered type can convert its context with to_dumpable_context."
    )


def _decode(data: Any) -> Any:
    match data:
        case list():
            return [_decode(item) for item in data]
        case {"tuple": list(items)}:
            return tuple(_decode(items))
        case {"dict": list(items)}:
            try:
                return dict(_decode(items))
            except TypeError as error:
                raise ValueError(f"Malformed TreeSpec: {error}.") from None
        case {"float": str(text)}:
            return float(text)
        case {"bytes": str(text)}:
            return bytes.fromhex(text)
        case dict():
            raise ValueError(f"Malformed TreeSpec: unknown tag {list(data)} in a context.")
    return data
