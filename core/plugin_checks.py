"""Checks on what outside plugins answer, so that a mistake is an error which names the plugin."""

from __future__ import annotations

import contextvars
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from ..pytree import NodeDef
from ..variables import TensorVariable, Variable
from .errors import PluginError, TraceError
from .locations import is_library, is_ours
from .model_tables import Field, Polyfill, TensorKind, VariableKind

if TYPE_CHECKING:
    from .ir.graph import Graph
    from .tracer import Tracer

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
        if hook == "treetrace_candidates":
            if not (isinstance(answer, Mapping) and all(map(callable, answer.values()))):
                raise PluginError(f"The plugin {title} gave {answer!r}, not a dict of backends by name.")
            return answer
        if hook in _RECORDS:
            if not isinstance(answer, _RECORDS[hook]):
                raise PluginError(f"The plugin {title} gave {answer!r}, not a {_RECORDS[hook].__name__}.")
            return _checked_kind(title, answer) if isinstance(answer, VariableKind) else answer
        is_model = hook in ("treetrace_model", "treetrace_speculate_subgraph")
        if is_model and isinstance(answer, Field):
            get, set_ = answer.get, answer.set
            return Field(get and _checked_model(title, get), set_ and _blaming(title, set_))
        if is_model and isinstance(answer, Polyfill) and callable(answer.replacement):
            return answer
        if not callable(answer):
            raise PluginError(f"The plugin {title} answered {hook} with {answer!r}, which is not callable.")
        if hook == "treetrace_control_flow":
            return _checked_control_flow(title, answer)
        return _checked_model(title, answer) if is_model else answer

    return checked


def checked_callback(model: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a callback model from an outside plugin, so that its mistakes are blamed on that plugin.

    The plugin is noted now, since the callback may be called after the plugin's own code has returned.
    """
    return _checked_model(running.get(), model, may_describe=True) if _is_outside(model) else model


def checked_replacement(replace: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """A plugin's `for_compiler`, wrapped so that its mistakes are blamed on the plugin."""
    if replace is None or not _is_outside(replace):
        return replace
    wanted = "None or a list of Variables"
    return _giving(
        running.get(), replace, "`for_compiler`", wanted, lambda made: made is None or _all_variables(made)
    )


def _is_outside(function: object) -> bool:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return bool(running.get()) and not (code and is_ours(code.co_filename))


def _all_variables(items: object) -> bool:
    return isinstance(items, Sequence) and all(isinstance(item, Variable) for item in items)


def _giving(
    title: str, function: Callable[..., Any], what: str, wanted: str, fits: Callable[[Any], bool]
) -> Callable[..., Any]:
    blamed = _blaming(title, function)

    def run(*args: Any, **kwargs: Any) -> Any:
        if not fits(result := blamed(*args, **kwargs)):
            reason = f"A {what} of the plugin {title} returned {result!r}, not {wanted}."
            raise PluginError(f"{reason}\n  {_where_defined(function)}")
        return result

    return run


def _checked_kind(title: str, kind: VariableKind) -> VariableKind:
    def is_recipe(made: Any) -> bool:
        if not (isinstance(made, Sequence) and len(made) == 2 and callable(made[0])):
            return False
        return isinstance(made[1], Iterator) or (isinstance(made[1], Iterable) and _all_variables([*made[1]]))

    read, rebuild = kind.read, kind.rebuild
    return attrs.evolve(
        kind,
        read=read and _giving(title, read, "`read`", "a Variable", lambda made: isinstance(made, Variable)),
        rebuild=rebuild and _giving(title, rebuild, "`rebuild`", "a callable and Variables", is_recipe),
    )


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
    """The innermost line of the plugin's own code in `error`'s traceback, even in an installed package."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_ours(frame.filename)]
    if not frames:
        return _where_defined(function)
    home = frames[0].filename
    last = [frame for frame in frames if frame.filename == home or not is_library(frame.filename)][-1]
    return f"at {last.filename}:{last.lineno}, in {last.name}"


def _where_defined(function: object) -> str:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return f"at {code.co_filename}:{code.co_firstlineno}, in {code.co_name}" if code else ""


def _checked_model(title: str, model: Callable[..., Any], may_describe: bool = False) -> Callable[..., Any]:
    blamed = _blaming(title, model)

    def run(*args: Any, **kwargs: Any) -> Any:
        result = blamed(*args, **kwargs)
        if result is not None and not isinstance(result, Variable):
            reason = f"A model of the plugin {title} returned {result!r}, not a Variable."
            hint = "Wrap a plain value with plugin_api.from_python."
            raise PluginError(f"{reason}\n  {_where_defined(model)}", hint)
        if type(result) is TensorVariable and not (may_describe or _is_in_trace(args[0], result)):
            reason = f"A model of the plugin {title} returned a tensor that is not part of this trace."
            hint = "`tensor_like` only describes a result, and a Variable lasts for one trace."
            raise PluginError(f"{reason}\n  {_where_defined(model)}", hint)
        return result

    return run


def _is_in_trace(t: Tracer, tensor: TensorVariable) -> bool:
    if tensor.node is None:  # An outside one that is not used yet, or a description.
        return t.heap.outside.get(id(tensor.real)) is tensor
    return _outermost(tensor.node.graph) is _outermost(t.recording.graph)


def _outermost(graph: Graph) -> Graph:
    return graph if graph.parent is None else _outermost(graph.parent)


def _checked_control_flow(title: str, handler: Callable[..., Any]) -> Callable[..., Any]:
    blamed = _blaming(title, handler)

    def run(*args: Any) -> list[Variable]:
        count = len(getattr(args[-1], "outputs", args[-1]))  # Of a side's outputs, or of the carries.
        results = blamed(*args)
        if not (_all_variables(results) and len(results) >= count):
            reason = f"A ControlFlow of the plugin {title} returned {results!r}, not {count} Variables."
            raise PluginError(f"{reason}\n  {_where_defined(handler)}")
        return list(results)

    return run
