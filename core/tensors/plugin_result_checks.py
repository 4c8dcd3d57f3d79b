"""Checking at run time that an outside plugin's op returns what the plugin said it would."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from ...variables import TensorVariable
from .. import _torch, plugin_checks
from ..errors import PluginError
from ..ir.graph import Node
from ..ir.metadata import TensorMeta
from ..locations import is_ours

_NUMBERS: dict[type, Any] = {int: numbers.Integral, float: numbers.Real, bool: numbers.Integral}


def hold_to_description(node: Node, args: Sequence[Any], caller: FrameType) -> None:
    """Make an outside plugin's node compare each real result with `node.value`, on the eager backend.

    `node.value` is the plugin's description of the result, which the rest of the trace trusts.
    """
    if is_ours(caller.f_code.co_filename):
        return
    node.only_eager = not isinstance(node.target, _torch.OperatorBase)  # A compiler would not know it.
    if node.value is None:
        return
    name = getattr(node.target, "__name__", node.target)
    place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    lead = f"The plugin {plugin_checks.running.get()} describes the result of `{name}` wrongly, at {place}:"
    expected = _expectation(node.value, _operand_sizes(args))
    node.run = functools.partial(_checked, node.run or node.function, expected, lead)


def _operand_sizes(args: Sequence[Any]) -> dict[str, tuple[int, int]]:
    """Maps each size of the tensor arguments, as text, to the index of an argument and axis that have it."""
    return {
        str(size): (place, axis)
        for place, arg in enumerate(args)
        if type(arg) is TensorVariable and arg.meta is not None
        for axis, size in enumerate(arg.meta.shape)
    }


def _expectation(value: Any, sizes: dict[str, tuple[int, int]]) -> Any:
    """What to check a result against, given its description `value`.

    A list for several results, (dtype, device, sizes) for a tensor, a type for a number, None for no check.
    """
    if type(value) in (tuple, list):
        return [_expectation(part, sizes) for part in value]
    if type(value) is TensorMeta:
        return (
            value.dtype,
            value.device,
            tuple(size if type(size) is int else sizes.get(str(size)) for size in value.shape),
        )
    kinds: dict[Any, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return value if value in (int, float, bool) else kinds.get(type(value))


def _checked(run: Callable[..., Any], expected: Any, lead: str, /, *args: Any, **kwargs: Any) -> Any:
    shapes = [arg.shape if isinstance(arg, torch.Tensor) else None for arg in args]  # The op may resize one.
    result = run(*args, **kwargs)
    if (difference := _difference(shapes, expected, result)) is not None:
        raise PluginError(f"{lead} {difference}.")
    return result


def _difference(shapes: Sequence[Any], expected: Any, real: Any) -> str | None:
    if expected is None:
        return None
    if type(expected) is list:
        if not isinstance(real, tuple | list) or len(real) < len(expected):
            return f"it is {_shown(real)}, not {len(expected)} results"
        return next(filter(None, map(functools.partial(_difference, shapes), expected, real)), None)
    if type(expected) is not tuple:
        fits = isinstance(real, _NUMBERS[expected]) or (expected is bool and type(real).__name__ == "bool")
        return None if fits else f"it is {_shown(real)}, not of type {expected.__name__}"
    dtype, device, sizes = expected
    shape = [shapes[size[0]][size[1]] if type(size) is tuple else size for size in sizes]
    if (
        isinstance(real, torch.Tensor)
        and (real.dtype, real.device, real.dim()) == (dtype, device, len(shape))
        and all(want in (None, size) for want, size in zip(shape, real.shape))
    ):
        return None
    return f"it is {_shown(real)}, not {_tensor(dtype, device, shape)}"


def _tensor(dtype: torch.dtype, device: torch.device, shape: Any) -> str:
    sizes = ", ".join("*" if size is None else str(size) for size in shape)
    return f"{str(dtype).removeprefix('torch.')}[{sizes}] on {device}"


def _shown(real: Any) -> str:
    if isinstance(real, torch.Tensor):
        return _tensor(real.dtype, real.device, real.shape)
    return f"of type {type(real).__name__}"
