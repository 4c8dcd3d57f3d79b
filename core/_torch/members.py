"""The private members of torch's tensors, operators, symbols and Dims."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def version_of(tensor: torch.Tensor) -> int:
    """How often its data has been written. An inference tensor does not count."""
    return 0 if tensor.is_inference() else tensor._version


def has_symbolic_sizes(tensor: Any) -> bool:
    return tensor._has_symbolic_sizes_strides  # type: ignore[no-any-return]


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def schema_of(op: Any) -> Any:
    return op._schema


def qualified_name(op: Any) -> str | None:
    """`namespace::name` for an operator or a packet of them."""
    return getattr(op, "_qualified_op_name", None) or getattr(op, "_name", None)


class CustomOp:
    """What a `torch.library` definition holds."""

    def __init__(self, definition: Any) -> None:
        self.name: str = definition._qualname
        self.op = definition._opoverload
        self.body = definition._init_fn
        self.fake = definition._abstract_fn
        self.setup_context = definition._setup_context_fn
        self.autocast_devices = list(definition._autocast_dtype)


def dim_classes() -> tuple[Any, Any, Any] | None:
    """torch's classes of Dims, hints and static Dims. None if it has not been asked for any."""
    module = sys.modules.get("torch.export.dynamic_shapes")
    return (module.Dim, module._DimHint, module._StaticDim) if module else None


def own_expression(number: Any) -> Any:
    """The expression of a symbolic number, before what has been learnt about its symbols is put in."""
    return number.node._expr


def static_value(env: Any, expression: Any, **options: Any) -> Any:
    """The value that an expression is known to have, found without a guard. None if there is none."""
    return env._maybe_evaluate_static(expression, **options)


def mark_as_size(env: Any, symbol: Any) -> None:
    env._constrain_range_for_size(symbol)


_LEARNT = "axioms", "var_to_range", "replacements", "divisible", "size_like"
# These methods would take a fact that comes again for one that is still known.
_CACHED = "guard_or_defer_runtime_assert", "_maybe_guard_rel", "_inner_evaluate_expr"


@contextlib.contextmanager
def forgetting(env: Any) -> Iterator[None]:
    """What a ShapeEnv learns meanwhile about its older symbols is forgotten afterwards."""
    saved = {name: getattr(env, name).copy() for name in _LEARNT}
    asserts = {symbol: list(facts) for symbol, facts in env.deferred_runtime_asserts.items()}
    count = env.num_deferred_runtime_asserts
    try:
        yield
    finally:
        if env.num_deferred_runtime_asserts != count:
            env.var_to_range.update(saved.pop("var_to_range"))
            vars(env).update(saved, deferred_runtime_asserts=asserts)
            env._replacements_version_counter += 1
            env._version_counter += 1
            env._prev_cache_key = env._get_key()
            for name in _CACHED:
                getattr(getattr(env, name, None), "cache_clear", tuple)()
