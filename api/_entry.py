"""The public functions. They check their arguments, and hand over to `core`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

import torch

from . import _pickles, _plugins
from ._settings import Backend, check_spec, settings
from ._traced import TracedFunction, TracedModule, is_python_class, traced_class
from .core import standalone
from .core.cache import Settings
from .core.capture import Capture
from .core.errors import TraceError, presented
from .core.sizes import shape_specs

if TYPE_CHECKING:
    from ._report import Report

P = ParamSpec("P")
R = TypeVar("R")


def presenting(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def public(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except TraceError as error:
            presented(error)
            raise  # A bare raise adds no frame of ours.

    return public


def original(fn: Any) -> Any:
    if not callable(fn):
        raise TypeError(f"`fn` must be callable, but it is the {type(fn).__name__} {fn!r:.60}.")
    return fn.__wrapped__ if isinstance(fn, TracedFunction | TracedModule) else fn


def example_call(
    fn: Any, args: Any, kwargs: Any, dynamic_shapes: Any = None
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    if not isinstance(args, tuple | list):
        raise TypeError(
            "`args` must be a tuple of the positional arguments, not a "
            f"{type(args).__name__}. For one, write (x,)."
        )
    if kwargs is not None and not (
        isinstance(kwargs, Mapping) and all(isinstance(name, str) for name in kwargs)
    ):
        raise TypeError(f"`kwargs` must be a dict of the keyword arguments, not {kwargs!r:.60}.")
    if not shape_specs.is_inferred(dynamic_shapes):
        check_spec(dynamic_shapes)
    return original(fn), tuple(args), dict(kwargs or {})


_NOTHING: Any = object()


@overload
def trace(fn: torch.nn.Module, **options: Any) -> TracedModule: ...
@overload
def trace(fn: Callable[P, R], **options: Any) -> TracedFunction[P, R]: ...
@overload
def trace(**options: Any) -> Callable[[Callable[P, R]], TracedFunction[P, R]]: ...


def trace(  # type: ignore[misc]
    fn: Any = _NOTHING,
    *,
    backend: Backend = "eager",
    dynamic: bool | None = None,
    dynamic_shapes: Any = None,
    plugins: Iterable[object] = (),
    max_captures: int = 64,
    fallback: bool = False,
    share_blocks: bool | None = None,
) -> Any:
    """Wrap a function or module so that each call runs a captured graph.

    Also a decorator, bare or with options.

    A call does what plain Python would, or raises `Unsupported` having changed nothing.

    backend: "eager", another name that `torch.compile` knows, or `backend(graph_module, example_inputs)`.
    dynamic: None makes a size or number symbolic once it changes; True starts so; False never does.
    dynamic_shapes: Dims for the arguments' axes, by name or by position.
    plugins: extra plugins for this function alone.
    max_captures: how many captures to keep before refusing to make another.
    fallback: run the calls that are refused as plain Python, with one warning.
    share_blocks: compile alike blocks once. It is the default for the backends that take weights as inputs.
    """
    chosen = settings(backend, dynamic, dynamic_shapes, plugins, max_captures, fallback, share_blocks)
    return functools.partial(_wrap, chosen) if fn is _NOTHING else _wrap(chosen, fn)


trace.__module__ = "treetrace"  # Pickles name it.


def _wrap(chosen: Settings, fn: Any) -> Any:
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(_wrap(chosen, fn.__func__))
    fn = original(fn)
    if is_python_class(fn) and not _pickles.is_loading_a_wrapper_of(fn):
        return traced_class(fn, functools.partial(_wrap, chosen))
    return TracedModule(fn, chosen) if isinstance(fn, torch.nn.Module) else TracedFunction(fn, chosen)


@presenting
def capture(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    same_signature: bool = True,
    plugins: Iterable[object] = (),
) -> Capture:
    """Capture one call without running it, and without touching any cache.

    With `same_signature`, the graph takes `fn`'s own arguments and returns its own structure. Without,
    every tensor that is read is a placeholder, and the result is a flat tuple.
    """
    if type(same_signature) is not bool:
        raise TypeError(f"`same_signature` must be True or False, not {same_signature!r}.")
    return standalone.capture(
        *example_call(fn, args, kwargs, dynamic_shapes),
        dynamic_shapes,
        _plugins.provider(plugins)(),
        same_signature,
    )


@presenting
def export(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    plugins: Iterable[object] = (),
    branch_on_sizes: bool = False,
    preserve_module_call_signature: Sequence[str] = (),
) -> torch.export.ExportedProgram:
    """Capture a module or function as an `ExportedProgram` in the training IR.

    branch_on_sizes: a test of a dynamic size becomes a `cond`, and a loop over one a `while_loop`.
    preserve_module_call_signature: the paths of submodules that `unflatten` is to give their own signatures.
    """
    from .core.export import exported_program

    if type(branch_on_sizes) is not bool:
        raise TypeError(f"`branch_on_sizes` must be True or False, not {branch_on_sizes!r}.")
    paths = preserve_module_call_signature
    if not isinstance(paths, tuple | list) or not all(isinstance(path, str) for path in paths):
        raise TypeError(f"`preserve_module_call_signature` must be a tuple of names, not {paths!r}.")
    call = example_call(fn, args, kwargs, dynamic_shapes)
    return exported_program.export(
        *call, dynamic_shapes, _plugins.provider(plugins)(), branch_on_sizes, paths
    )


def joint_graph(program: torch.export.ExportedProgram) -> torch.fx.GraphModule:
    """Forward and backward as one graph: `(*parameters, *buffers, *inputs) -> (loss, *gradients)`."""
    from .core.export import joint_and_aot

    return joint_and_aot.joint_graph(program)


@presenting
def aot_compile(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    plugins: Iterable[object] = (),
    branch_on_sizes: bool = False,
) -> str:
    """Export, and compile to an AOTInductor package at `path`, which is returned."""
    from .core.export import joint_and_aot

    joint_and_aot.check_package_path(os.fspath(path))
    program = export(
        fn, args, kwargs, dynamic_shapes=dynamic_shapes, plugins=plugins, branch_on_sizes=branch_on_sizes
    )
    return joint_and_aot.package(program, os.fspath(path))


def explain(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, **trace_options: Any
) -> Report:
    """Report what one call is captured as, or why it is refused. Nothing is run."""
    from ._report import report

    met = fn.breaks if hasattr(type(fn), "breaks") and original(fn) is not fn else None  # type: ignore[attr-defined]
    return report(*example_call(fn, args, kwargs), settings(**trace_options), met)
