"""Reads the settings, marks and specs with which a program controls `torch.compile`.

Nothing here imports Dynamo. Until something else does, every setting has its default.
"""

from __future__ import annotations

import sys
import types
from typing import Any

import attrs
import torch

from .compiling import changed_settings

_DYNAMO, _COMPILER = "torch._dynamo.config", "torch.compiler.config"


def settings() -> dict[str, Any]:
    """The settings of Dynamo and of `torch.compiler` that differ from their defaults."""
    return changed_settings(sys.modules.get(_COMPILER)) | changed_settings(sys.modules.get(_DYNAMO))


def setting(name: str) -> Any:
    return getattr(sys.modules.get(_DYNAMO), name, None)


def recompile_limit() -> int | None:
    """Dynamo's `recompile_limit`, if the program has changed it or wants an error at it. Else None."""
    if (limit := setting("recompile_limit")) is None:
        return None
    is_changed = limit != sys.modules[_DYNAMO]._config["recompile_limit"].default
    return int(limit) if (is_changed and limit) or setting("fail_on_recompile_limit_hit") else None


def count_graph() -> None:
    """Bump Dynamo's `unique_graphs` counter, which scripts read to detect a recompilation."""
    if (counters := getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)) is not None:
        counters["stats"]["unique_graphs"] += 1


def has_substitutions() -> bool:
    variable = getattr(sys.modules.get("torch._dynamo.variables"), "PolyfilledFunctionVariable", None)
    handlers = variable._get_polyfill_handlers().values() if variable else ()
    spaces = [getattr(handler.__torch_dynamo_polyfill__, "__globals__", None) for handler in handlers]
    return any(space and not space.get("__name__", "").startswith(("torch.", "optree.")) for space in spaces)


def default_backend() -> Any:
    ask = getattr(sys.modules.get("torch._dynamo.backends.registry"), "get_default_backend", None)
    return ask() if ask else "inductor"


def forbids_capturing(caller: types.FrameType | None) -> bool:
    """Whether `config.disable`, `torch._dynamo.run` or a `torch.compiler.disable` around us is in force."""
    if _DYNAMO not in sys.modules:
        return False
    is_disabled = caller is not None and caller.f_code.co_qualname.startswith("DisableContext.")
    return is_disabled or setting("disable") or torch._C._dynamo.eval_frame.get_eval_frame_callback() is False


def flag_for_breaks() -> tuple[dict[str, Any], str]:
    """The namespace and the name of the global flag that `error_on_graph_break` sets."""
    return getattr(sys.modules.get("torch._dynamo.utils"), "__dict__", {}), "_error_on_graph_break"


def log(artifact: str, describe: Any) -> None:
    """Write to a channel of `TORCH_LOGS`. `describe` is called only if the text is wanted."""
    if torch._logging._internal.log_state.is_artifact_enabled(artifact):
        torch._logging._internal.getArtifactLogger("torch._dynamo.output_graph", artifact).debug(
            "%s", describe()
        )


def begin_step() -> None:
    """Tell Inductor's CUDA graphs that a new step begins.

    Otherwise they take the outputs of the previous call to be in use, and so record nothing.
    """
    if "torch._inductor.cudagraph_trees" in sys.modules:
        sys.modules["torch._dynamo.mutation_guard"].GenerationTracker.generation += 1


def has_marked_address(tensor: Any) -> bool:
    return "_dynamo_static_input_type" in getattr(tensor, "__dict__", ())


@attrs.frozen
class Marks:
    """The axes of a tensor that `mark_static`, `mark_dynamic` and `mark_unbacked` have marked."""

    static: set[int]
    dynamic: set[int]
    unbacked: set[int]
    ranges: dict[int, tuple[int | None, int | None]]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Marks | None:
        if not (own := vars(tensor)):
            return None

        def axes(*kinds: str) -> set[int]:
            return {axis % tensor.dim() for kind in kinds for axis in own.get(f"_dynamo_{kind}_indices", ())}

        ranges = {
            found.dim % tensor.dim(): (found.min, found.max) for found in own.get("_dynamo_dynamic_range", ())
        }
        ranges = {axis: bounds for axis, bounds in ranges.items() if bounds != (None, None)}
        return cls(
            axes("static"), axes("dynamic", "weak_dynamic"), axes("unbacked", "strict_unbacked"), ranges
        )


def specs_module() -> Any:
    """The module that defines `ShapesSpec`. None if it is not imported, so that no such spec exists."""
    return sys.modules.get("torch.fx.experimental.dynamic_spec")


def attached_spec(function: Any) -> Any:
    return getattr(function, "__dict__", {}).get("_dynamic_spec")


def parts_of_spec(spec: Any) -> Any:
    """The contents of a `ShapesSpec` or of a part of one: a dict by name, or a list of items or axes."""
    if hasattr(spec, "_params"):
        return parts_of_spec(spec._params) if spec._params is not None else {}
    if hasattr(spec, "_named_args"):
        return (
            spec._named_args | (spec._varkw or {}) | ({} if spec._varargs is None else {"*": spec._varargs})
        )
    return next(vars(spec)[name] for name in ("_specs", "_entries", "_fields") if name in vars(spec))


def has_assumptions(spec: Any) -> bool:
    return bool(getattr(spec, "_assumptions", None))


def has_disallowed_functions() -> bool:
    if (rules := sys.modules.get("torch._dynamo.trace_rules")) is None:
        return False
    known = rules._disallowed_callable_ids
    own = map(id, vars(sys.modules["torch._dynamo.decorators"]).values())
    return bool(set(known.function_ids or ()).difference(own, known.lazy_initializer()))


def has_compile_callbacks() -> bool:
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    callbacks = [*handler.start_callbacks, *handler.end_callbacks] if handler else []
    return any(not getattr(callback, "__module__", "").startswith("torch.") for callback in callbacks)


def has_guard_collectives() -> bool:
    return getattr(sys.modules.get("torch._dynamo.distributed"), "_GUARD_PG", None) is not None
