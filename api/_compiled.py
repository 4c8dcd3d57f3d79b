"""`treetrace.compile`, and the function and module wrappers that it returns."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from . import _entry, _pickles
from ._settings import Backend, compile_settings, require_bools
from ._traced import TracedFunction, TracedModule, combined, is_python_class, stand_for, traced_class
from .core import _torch
from .core.breaks.break_records import Break
from .core.breaks.program import CallCache, Program
from .core.capture import Capture
from .core.errors import TraceError, presented
from .core.tracebacks import hide_our_frames

P = ParamSpec("P")
R = TypeVar("R")
_SWITCHES_OFF = "TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"


def _call(entry: CallCache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _torch.controls.begin_step()
    if _torch.is_profiling():
        with torch.profiler.record_function(f"treetrace: {entry.name}"):
            return _call_by_stance(entry, args, kwargs)
    return _call_by_stance(entry, args, kwargs)


def _call_by_stance(entry: CallCache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    stance = _torch.stance()
    try:
        if stance is None or (stance.stance == "default" and stance.backend is None):
            return entry.call(args, kwargs)
        is_first, entry.was_called = not entry.was_called, True
        if stance.stance == "force_eager" or (is_first and stance.stance.endswith("eager_then_compile")):
            return entry.fn(*args, **kwargs)
        if stance.backend is not None and stance.backend not in entry.forced:
            forced = {"backend": stance.backend, "mode": None, "options": None}
            program = Program(compile_settings(**entry.program.settings.arguments | forced))
            entry.forced[stance.backend] = CallCache(program, entry.fn)
        return entry.forced.get(stance.backend, entry).call(args, kwargs)
    except TraceError as error:
        presented(error)
        raise
    except BaseException as error:
        hide_our_frames(error)
        raise


class CompiledFunction(TracedFunction[P, R]):
    """What `compile` returns for a function. It runs captured graphs, and plain Python at graph breaks."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        return _call(self._treetrace, args, kwargs)  # type: ignore[no-any-return]

    @property
    def captures(self) -> list[Capture]:
        """The cached captures, oldest first. Those between breaks are listed if they compute a tensor."""
        return list(self._treetrace.program.captures)

    @property
    def breaks(self) -> list[Break]:
        """The graph breaks met so far, at most one for each line of your code."""
        return list(self._treetrace.program.breaks.values())

    def reset(self) -> None:
        """Forget every capture and break."""
        self._treetrace.program.reset()

    def __repr__(self) -> str:
        return f"<compiled {self.__wrapped__!r}>"


class CompiledModule(TracedModule):
    """What `compile` returns for a module: the counterpart of `CompiledFunction`.

    It has the attributes by which libraries recognise torch's wrapper, such as `_orig_mod`.
    """

    def __new__(cls, module: Any = None, settings: Any = None) -> Any:
        made = super().__new__(cls, module)
        # A trainer calls such a module's other methods, and compiles those only for torch's own class.
        is_trained_by_steps = hasattr(type(module), "training_step")
        return object.__new__(combined(type(made), _torch.OptimizedModule)) if is_trained_by_steps else made

    def __init__(self, module: torch.nn.Module, settings: Any) -> None:
        super().__init__(module, settings)
        # Libraries read its signature, and wrap it.
        forward = functools.partial(CompiledModule.forward, self)
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            vars(forward)["__signature__"] = inspect.signature(module.forward)
        vars(self)["forward"] = functools.update_wrapper(forward, type(module).forward, updated=())
        del vars(forward)["__wrapped__"]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        return _call(self._treetrace, args, kwargs)

    captures, breaks = CompiledFunction.captures, CompiledFunction.breaks

    @property
    def reset(self) -> Callable[..., Any]:
        return getattr(self.__wrapped__, "reset", None) or self._treetrace.program.reset  # type: ignore[no-any-return]

    @property
    def _orig_mod(self) -> torch.nn.Module:
        return self.__wrapped__  # type: ignore[no-any-return]

    @property
    def training(self) -> bool:  # type: ignore[override]
        return self.__wrapped__.training  # type: ignore[no-any-return]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_orig_mod":
            super().__setattr__(name, value)
        elif value is not self.__wrapped__:
            stand_for(self, value, CallCache(self._treetrace.program, value))

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def dynamo_ctx(self, fn: Callable[P, R]) -> CompiledFunction[P, R]:
        """Compile `fn` with this module's settings, sharing its list of captures and breaks."""
        compiled = CompiledFunction(fn, self._treetrace.settings)
        compiled._treetrace = CallCache(self._treetrace.program, fn)
        return compiled

    def __repr__(self) -> str:
        return f"Compiled({self.__wrapped__!r})"


def compile(
    fn: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Backend | None = None,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
    disable: bool = False,
    recompile_limit: int | None = None,
    isolate_recompiles: bool = False,
    model: Any = None,
    shapes_spec: Any = None,
    max_captures: int | None = None,
    inplace: bool = False,
    background: bool = True,
    share_blocks: bool | None = None,
    dynamic_shapes: Any = None,
    plugins: Iterable[object] = (),
) -> Any:
    """Use in place of `torch.compile`. Also a decorator, bare or with options.

    What cannot be captured runs as plain Python between two graphs, and is listed in `breaks`.

    fullgraph: raise `Unsupported` in place of a break.
    dynamic, backend, mode, options, name, disable, model, shapes_spec: as for `torch.compile`.
    max_captures, recompile_limit: how many captures each stretch may have, whether they pay or not.
    isolate_recompiles: it changes nothing, since each wrapper has its own captures.
    inplace: compile the calls of the module itself, and return it.
    background: answer eagerly while another process compiles. With False, a call waits for its code.
    share_blocks: compile alike blocks once. It is the default for the backends that take weights as inputs.
    dynamic_shapes, plugins: as for `trace`.
    """
    fullgraph, disable = (bool(flag) if flag in (None, 0, 1) else flag for flag in (fullgraph, disable))
    require_bools(disable=disable, inplace=inplace)
    if not isinstance(name, str | None):
        raise TypeError(f"`name` must be a string, not {name!r}.")
    fn = model if fn is None else fn
    settings = compile_settings(
        fullgraph=fullgraph,
        dynamic=dynamic,
        backend=_torch.controls.default_backend() if backend is None else backend,
        name=name,
        max_captures=recompile_limit if max_captures is None else max_captures,
        mode=mode,
        options=options,
        background=background,
        share_blocks=share_blocks,
        dynamic_shapes=shapes_spec if dynamic_shapes is None else dynamic_shapes,
        plugins=plugins,
    )
    is_off = disable or any(os.environ.get(name) == "1" for name in _SWITCHES_OFF)

    def wrap(fn: Any) -> Any:
        if isinstance(fn, staticmethod | classmethod):
            return type(fn)(wrap(fn.__func__))
        original = _entry.original(fn)
        is_module = isinstance(original, torch.nn.Module)
        if inplace and not is_module:
            raise TypeError(
                f"`inplace=True` needs a module, not the {type(original).__name__} {original!r:.60}."
            )
        if is_off:
            return fn
        if is_python_class(original) and not _pickles.is_loading_a_wrapper_of(original):
            return traced_class(original, wrap)
        if inplace:
            original._compiled_call_impl = CompiledFunction(original._call_impl, settings)
            return original
        return CompiledModule(original, settings) if is_module else CompiledFunction(original, settings)

    return wrap if fn is None else wrap(fn)


compile.__module__ = "treetrace"  # Pickles name it.
