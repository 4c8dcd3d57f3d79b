"""Checks on what outside plugins answer, so that a mistake is an error which names the plugin."""

from __future__ import annotations

import contextvars
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from ..pytree import NodeDef
from ..variables import Variable
from .errors import PluginError, TraceError
from .locations import is_library, is_ours
from .tables import Field, Polyfill, TensorKind, VariableKind

running = contextvars.ContextVar("running", default="")  # The title of the plugin whose code runs.
_RECORDS = {
    "treetrace_variable": VariableKind,
    "treetrace_tensor_kind": TensorKind,
    "treetrace_pytree_node": NodeDef,
}


def checked_hook(title: str, hook: str, function: Callable[..., Any]) -> Callable[..., Any]:
    ask = _blaming(title, function)

    def checked(*args: Any) -> Any:
        answer = ask(*args)
        if answer is None or hook == "treetrace_captured":
            return answer
        if hook in _RECORDS:
            if not isinstance(answer, _RECORDS[hook]):
                raise PluginError(f"The plugin {title} gave {answer!r}, not a {_RECORDS[hook].__name__}.")
            return answer
        is_model = hook in ("treetrace_model", "treetrace_speculate_subgraph")
        if is_model and isinstance(answer, Polyfill | Field):
            return answer
        if not callable(answer):
            raise PluginError(f"The plugin {title} answered {hook} with {answer!r}, which is not callable.")
        if hook == "treetrace_control_flow":
            return _checked_control_flow(title, answer)
        return _checked_model(title, answer) if is_model else answer

    return checked


def _blaming(title: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        token = running.set(title)
        try:
            return function(*args, **kwargs)
        except (TraceError, RecursionError):
            raise
        except Exception as error:
            reason = f"The plugin {title} raised {type(error).__name__}: {error}"
            raise PluginError(f"{reason}\n  {_where_raised(error, function)}") from error
        finally:
            running.reset(token)

    return run


def _where_raised(error: Exception, function: object) -> str:
    """The innermost line of the plugin's own, which may be in an installed package too."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_ours(frame.filename)]
    if not frames:
        return _where_defined(function)
    home = frames[0].filename
    last = [frame for frame in frames if frame.filename == home or not is_library(frame.filename)][-1]
    return f"at {last.filename}:{last.lineno}, in {last.name}"


def _where_defined(function: object) -> str:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return f"at {code.co_filename}:{code.co_firstlineno}, in {code.co_name}" if code else ""


def _checked_model(title: str, model: Callable[..., Any]) -> Callable[..., Any]:
    blamed = _blaming(title, model)

    def run(*args: Any, **kwargs: Any) -> Any:
        result = blamed(*args, **kwargs)
        if result is not None and not isinstance(result, Variable):
            reason = f"A model of the plugin {title} returned {result!r}, not a Variable."
            hint = "Wrap a plain value with plugin_api.from_python."
            raise PluginError(f"{reason}\n  {_where_defined(model)}", hint)
        return result

    return run


def _checked_control_flow(title: str, handler: Callable[..., Any]) -> Callable[..., Any]:
    blamed = _blaming(title, handler)

    def run(*args: Any) -> list[Variable]:
        count = len(getattr(args[-1], "outputs", args[-1]))  # Of a side's outputs, or of the carries.
        results = blamed(*args)
        if not (
            isinstance(results, Sequence)
            and len(results) >= count
            and all(isinstance(result, Variable) for result in results)
        ):
            reason = f"A ControlFlow of the plugin {title} returned {results!r}, not {count} Variables."
            raise PluginError(f"{reason}\n  {_where_defined(handler)}")
        return list(results)

    return run
