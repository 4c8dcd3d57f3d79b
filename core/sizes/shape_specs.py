"""Matching `dynamic_shapes`, or shapes given by annotation, with the arguments of a call."""

from __future__ import annotations

import contextlib
import inspect
import typing
from collections.abc import Callable
from typing import Any

import torch

from ... import pytree
from ..errors import BadShapeSpec
from ..signatures import argument_names, in_order, underlying
from . import torch_specs
from .dims import Bounded, Dim, Hint, adopt, hint_of
from .policy import Declared

# Called with the path, a tensor and its axis or a number and None, and the entry. Gives that of a new spec.
Visitor = Callable[[str, Any, Any, Any], Any]
_ENTRIES = int, Dim, Hint, Bounded


def is_inferred(spec: object) -> bool:
    """Whether `spec` is one of torch's objects that derive `dynamic_shapes` from the example arguments."""
    return isinstance(spec, torch.export.ShapesCollection | torch.export.AdditionalInputs)


def resolved(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], spec: Any) -> Any:
    try:
        return spec.dynamic_shapes(fn, args, kwargs) if is_inferred(spec) else spec
    except (ValueError, TypeError) as error:
        raise BadShapeSpec(f"The {type(spec).__name__} does not fit the call: {error}") from None


def _annotated(fn: Any) -> dict[str, Any]:
    function, _ = underlying(fn)
    try:
        annotations = dict(function.__annotations__) if function else {}
    except NameError:
        return {}
    found = {}
    for name, annotation in annotations.items():
        if isinstance(annotation, str) and "Annotated" in annotation:
            assert function is not None
            cells = {
                free: cell.cell_contents
                for free, cell in zip(function.__code__.co_freevars, function.__closure__ or ())
            }
            try:
                annotation = eval(annotation, function.__globals__, cells)
            except NameError as error:
                if "Tensor" not in annotation:
                    continue
                raise BadShapeSpec(
                    f"The annotation of `{name}` cannot be evaluated: {error}.",
                    "Define the Dim at module level.",
                ) from None
        if typing.get_origin(annotation) is typing.Annotated and name != "return":
            entries = tuple(map(adopt, annotation.__metadata__))
            is_tensor = isinstance(annotation.__origin__, type) and issubclass(
                annotation.__origin__, torch.Tensor
            )
            if is_tensor and all(entry is None or type(entry) in _ENTRIES for entry in entries):
                found[name] = entries
    return found


def _by_name(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The call's arguments by parameter name, and the names of all of `fn`'s parameters.

    The arguments are in the order of the parameters, with `*args` as one tuple.
    """
    given: dict[str, Any] = {}
    for name, value in zip(argument_names(fn, len(args)), args):
        rest, bracket, _ = name.partition("[")
        given[rest] = (*given.get(rest, ()), value) if bracket else value
    function, _ = underlying(fn)
    names = list(inspect.signature(function).parameters) if function else []
    return given | in_order(fn, kwargs), names


def _keywords_name(fn: Any) -> Any:
    function, _ = underlying(fn)
    parameters = inspect.signature(function).parameters.values() if function else ()
    return next((parameter.name for parameter in parameters if parameter.kind is parameter.VAR_KEYWORD), None)


def walk(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], spec: Any, visit: Visitor) -> Any:
    """Visit each declared axis, and return the spec with the entries that `visit` gives."""
    annotated, spec = _annotated(fn), torch_specs.translated(fn, spec)
    if spec is None and not annotated:
        return None
    given, parameters = _by_name(fn, args, kwargs)
    annotated = {name: axes for name, axes in annotated.items() if isinstance(given.get(name), torch.Tensor)}
    if isinstance(spec, tuple | list):
        if len(spec) != len(given) and len(spec) == len(args) + len(kwargs):
            given = dict(zip(argument_names(fn, len(args)), args)) | {
                name: given[name] for name in given if name in kwargs
            }
        if len(spec) != len(given):
            raise BadShapeSpec(
                f"dynamic_shapes has {len(spec)} entries, but the call has the arguments {list(given)}."
            )
        return type(spec)(
            [_walk(entry, value, name, visit) for entry, (name, value) in zip(spec, given.items())]
        )
    if spec is not None and not isinstance(spec, dict):
        raise BadShapeSpec(
            f"dynamic_shapes must be a dict by argument name, or a tuple by position, not {spec!r}."
        )
    rewritten, entries = {}, annotated | (spec or {})
    if (rest := _keywords_name(fn)) in entries and rest not in given and isinstance(entries[rest], dict):
        entries |= entries.pop(rest)  # torch's form for `**kwargs`.
    for name, entry in entries.items():
        if name not in given and name not in parameters:
            raise BadShapeSpec(
                f"dynamic_shapes names {name!r}, but the call has the arguments {list(given)}."
            )
        rewritten[name] = _walk(entry, given[name], name, visit) if name in given else entry
    return rewritten


def _walk(spec: Any, value: Any, path: str, visit: Visitor) -> Any:
    if spec is None or value is None:
        return spec
    if isinstance(value, torch.Tensor):
        return _walk_axes(spec, value, path, visit)
    if isinstance(value, dict) and isinstance(spec, dict):
        for key in spec.keys() - value.keys():
            raise BadShapeSpec(
                f"dynamic_shapes has an entry for `{path}[{key!r}]`, but `{path}` has the keys {list(value)}."
            )
        return {key: _walk(entry, value[key], f"{path}[{key!r}]", visit) for key, entry in spec.items()}
    if pytree.tree_is_leaf(value):
        if hint_of(adopt(spec)) and type(value) in (int, float):
            return visit(path, value, None, adopt(spec))
        if (type(spec) is int and spec == value) or adopt(spec) is Hint.STATIC:
            return spec
        raise BadShapeSpec(
            f"dynamic_shapes has {spec!r} for `{path}`, which is a {type(value).__name__} and has no axes."
        )
    children = pytree.tree_leaves(value, is_leaf=lambda node: node is not value)
    if type(spec) is type(value) or (isinstance(spec, tuple | list) and not isinstance(value, dict)):
        entries, structure = pytree.tree_flatten(spec, is_leaf=lambda node: node is not spec)
        if len(entries) == len(children):
            paths = [path + step for step in _steps_to(value, len(children))]
            return structure.unflatten([_walk(*child, visit) for child in zip(entries, children, paths)])
    raise BadShapeSpec(
        f"dynamic_shapes has {spec!r} for `{path}`, which is a "
        f"{type(value).__name__} of {len(children)} items."
    )


def _steps_to(node: Any, count: int) -> list[str]:
    """The path suffix of each child of a pytree node, such as `[0]` or `.name`."""
    if not isinstance(node, tuple | list):
        with contextlib.suppress(ValueError):
            children = pytree.tree_leaves_with_path(node, is_leaf=lambda part: part is not node)
            return [pytree.keystr(path) for path, _ in children]
    return [f"[{index}]" for index in range(count)]


def _walk_axes(spec: Any, tensor: torch.Tensor, path: str, visit: Visitor) -> Any:
    rank = tensor.dim()
    if not isinstance(spec, dict | tuple | list):
        raise BadShapeSpec(
            f"`{path}` is a tensor, so dynamic_shapes needs a dict, tuple or list of its axes, not {spec!r}."
        )
    if not isinstance(spec, dict) and len(spec) != rank:
        raise BadShapeSpec(f"`{path}` has {rank} axes, but {len(spec)} are declared for it.")
    rewritten = {}
    for axis, entry in spec.items() if isinstance(spec, dict) else enumerate(spec):
        if type(axis) is not int or not -rank <= axis < rank:
            raise BadShapeSpec(f"`{path}` has {rank} axes, so it has no axis {axis!r}.")
        ours = adopt(entry)
        if ours is not None and type(ours) not in _ENTRIES:
            raise BadShapeSpec(
                f"Axis {axis} of `{path}` is declared as {entry!r}, which is not a Dim, an int or None."
            )
        rewritten[axis] = None if ours is None else visit(path, tensor, axis % rank, ours)
    return rewritten if isinstance(spec, dict) else type(spec)(rewritten.values())


def _require_within(entry: Any, size: float, what: str) -> None:
    if isinstance(entry, Bounded) and not (
        (entry.min is None or entry.min <= size) and (entry.max is None or size <= entry.max)
    ):
        raise BadShapeSpec(f"{what} is {size}, which does not fit {entry}.", "Widen it, or change the input.")


def declare(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], spec: Any) -> Declared:
    """Match `dynamic_shapes` with a call's tensors and numbers. Raises `BadShapeSpec` if they do not fit."""
    declared: dict[int, list[Any]] = {}
    numbers: dict[str, Hint | Bounded] = {}
    first_uses: dict[str, tuple[Dim, int, str]] = {}

    def visit(path: str, tensor: Any, axis: int | None, entry: Any) -> None:
        if axis is None:
            numbers[path] = entry
            return _require_within(entry, tensor, f"`{path}`")
        size, where = tensor.shape[axis], f"axis {axis} of `{path}`"
        axes = declared.setdefault(id(tensor), [None] * tensor.dim())
        _require_within(entry, size, f"The size of {where}")
        if type(entry) is int:
            if size != entry:
                raise BadShapeSpec(f"The size of {where} is {size}, but it is declared as {entry}.")
            entry = Dim.STATIC
        elif isinstance(entry, Dim):
            root, (value, rest) = entry.root, divmod(size - entry._offset, entry._scale)
            if rest or size < entry.min or (entry.max is not None and size > entry.max):
                named = f"{entry.name}, where {root.name} = {root!r}" if entry != root else repr(root)
                raise BadShapeSpec(
                    f"The size of {where} is {size}, which does not fit {named}.",
                    "Widen the Dim, or change the input.",
                )
            first, known, there = first_uses.setdefault(root.name, (root, value, where))
            if first != root:
                raise BadShapeSpec(f"Two Dims have one name: {first!r} at {there}, and {root!r} at {where}.")
            if known != value:
                raise BadShapeSpec(
                    f"The Dim `{root.name}` is {known} at {there}, but the size of {where} is {size}.",
                    "Use two Dims if the sizes may differ.",
                )
        if isinstance(axes[axis], Dim) and axes[axis] != entry:
            raise BadShapeSpec(
                f"`{path}` is the same tensor as another argument, with other Dims.", "Pass a clone."
            )
        axes[axis] = entry

    walk(fn, args, kwargs, spec, visit)
    return Declared({key: tuple(axes) for key, axes in declared.items()}, numbers)
