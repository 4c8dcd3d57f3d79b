"""The arguments of `trace` and `compile`, checked and turned into settings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from . import _plugins
from .core import _torch, ignored_controls
from .core.breaks.program_state import CompileSettings
from .core.cache import Settings
from .core.registry import PluginSet
from .core.sizes import torch_specs
from .core.tiers.inductor import Inductor
from .core.tiers.target import NamedBackend

Backend = str | Callable[..., Any]
_MOST_CAPTURES = 32  # Of each stretch. With `fullgraph`, which cannot do without, twice as many.
_UNUSED_OPTIONS = {"guard_filter_fn", "use_aoti"}  # The first only drops guards.


def _backend(backend: Backend, plugins: Callable[[], PluginSet]) -> Callable[..., Any] | NamedBackend | None:
    if callable(backend):
        return backend
    if not isinstance(backend, str):
        raise TypeError(f"`backend` must be a name or a callable, not {backend!r}.")
    if backend == "eager":
        return None
    found = plugins().manager.hook.treetrace_backend(name=backend)
    if found is None:
        raise ValueError(f"There is no backend called {backend!r}. Try 'eager', 'aot_eager' or 'inductor'.")
    return NamedBackend(backend, found)


def check_spec(dynamic_shapes: object) -> None:
    if not (isinstance(dynamic_shapes, dict | tuple | list | None) or torch_specs.is_torchs(dynamic_shapes)):
        raise TypeError(
            "`dynamic_shapes` must be a dict by argument name or a tuple "
            f"by position, not {dynamic_shapes!r}."
        )


def settings(
    backend: Backend = "eager",
    dynamic: bool | None = None,
    dynamic_shapes: Any = None,
    plugins: Iterable[object] = (),
    max_captures: int = 64,
    fallback: bool = False,
    share_blocks: bool | None = None,
) -> Settings:
    if dynamic is not None and type(dynamic) is not bool:
        raise TypeError(f"`dynamic` must be None, True or False, not {dynamic!r}.")
    if type(fallback) is not bool:
        raise TypeError(f"`fallback` must be True or False, not {fallback!r}.")
    if type(max_captures) is not int or max_captures < 1:
        raise (ValueError if type(max_captures) is int else TypeError)(
            f"`max_captures` must be an int from 1 up, not {max_captures!r}."
        )
    if share_blocks is not None and type(share_blocks) is not bool:
        raise TypeError(f"`share_blocks` must be True or False, not {share_blocks!r}.")
    check_spec(dynamic_shapes)
    provider = _plugins.provider(plugins)
    return Settings(
        _backend(backend, provider), dynamic, dynamic_shapes, provider, max_captures, fallback, share_blocks
    )


def _with_options(backend: Any, name: object, mode: str | None, options: Any, dynamic: bool | None) -> Any:
    given = {
        key: value for key, value in [("mode", mode), ("options", options)] if value and value != "default"
    }
    if not given or backend is None:
        return backend
    if name == "inductor":
        try:
            return NamedBackend(
                "inductor", Inductor(_torch.InductorWithOptions(mode, options, dynamic).config)
            )
        except RuntimeError as error:
            raise ValueError(f"`{next(iter(given))}` is wrong: {error}") from None
    if isinstance(backend, NamedBackend):
        return NamedBackend(backend.name, functools.partial(backend.compile, **given))
    return functools.partial(backend, **given)


def require_bools(**flags: object) -> None:
    for name, value in flags.items():
        if type(value) is not bool:
            raise TypeError(f"`{name}` must be True or False, not {value!r}.")


def compile_settings(**arguments: Any) -> CompileSettings:
    backend, mode, options, dynamic = (arguments[name] for name in ("backend", "mode", "options", "dynamic"))
    require_bools(fullgraph=arguments["fullgraph"], background=arguments["background"])
    if not isinstance(mode, str | None):
        raise TypeError(f"`mode` must be a name, such as 'reduce-overhead', not {mode!r}.")
    if not isinstance(options, dict | None):
        raise TypeError(f"`options` must be a dict, not {options!r}.")
    if mode is not None and options is not None:
        raise ValueError("Give `mode` or `options`, not both.")
    if options and not _UNUSED_OPTIONS.isdisjoint(options):
        if options.get("use_aoti"):
            ignored_controls.tell("use_aoti")
        options = {name: value for name, value in options.items() if name not in _UNUSED_OPTIONS}
    if (most := arguments["max_captures"]) is None:
        most = _MOST_CAPTURES * (1 + arguments["fullgraph"])
    base = settings(
        backend,
        dynamic,
        arguments["dynamic_shapes"],
        arguments["plugins"],
        most,
        False,
        arguments["share_blocks"],
    )
    chosen = _with_options(base.backend, backend, mode, options, dynamic)
    return CompileSettings(
        *(chosen, dynamic, base.dynamic_shapes, base.plugins, most, False, arguments["share_blocks"]),
        fullgraph=arguments["fullgraph"],
        arguments=arguments | {"plugins": list(getattr(base.plugins, "own", ()))},
    )


def arguments_of(settings: Settings) -> dict[str, Any]:
    """The arguments of `trace` or `compile` that give these settings."""
    if isinstance(settings, CompileSettings):
        return settings.arguments
    backend = settings.backend
    return {
        "backend": backend.name if isinstance(backend, NamedBackend) else backend or "eager",
        "dynamic": settings.dynamic,
        "dynamic_shapes": settings.dynamic_shapes,
        "plugins": list(getattr(settings.plugins, "own", ())),
        "max_captures": settings.max_captures,
        "fallback": settings.fallback,
        "share_blocks": settings.share_blocks,
    }
