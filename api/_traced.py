"""What `trace` returns."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from .core.cache import Cache, NamedBackend, Settings
from .core.capture import Capture
from .core.errors import TraceError, presented

P = ParamSpec("P")
R = TypeVar("R")

# Pickles without a version call `TracedModule(module, Settings)`, so those names must stay importable, with
# `_plugins.current`, `core.tensors.dims.Dim` and `core.tensors.dims.Hint`.
_PICKLE_VERSION = 1


class TracedFunction(Generic[P, R]):
    """Calls the function through its captures. It binds as a method, as a function does."""

    def __init__(self, fn: Callable[P, R], settings: Settings) -> None:
        if isinstance(fn, types.FunctionType | types.MethodType):
            functools.update_wrapper(self, fn, updated=())
        self.__wrapped__ = fn
        self._cache = Cache(fn, settings)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return self._cache.call(args, kwargs)  # type: ignore[no-any-return]
        except TraceError as error:
            presented(error)
            raise

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    @property
    def captures(self) -> list[Capture]:
        """The cached captures, oldest first."""
        return list(self._cache.captures)

    def reset(self) -> None:
        """Forget every capture."""
        self._cache.reset()

    def __deepcopy__(self, memo: dict[int, Any]) -> TracedFunction[P, R]:
        return TracedFunction(copy.deepcopy(self.__wrapped__, memo), self._cache.settings)

    def __repr__(self) -> str:
        return f"<traced {self.__wrapped__!r}>"


class TracedModule(torch.nn.Module):
    """Calls a module through its captures. All state is the original's, under the same names."""

    _SHARED = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"

    def __init__(self, module: torch.nn.Module, settings: Settings) -> None:
        own = vars(self)
        own.update(vars(torch.nn.Module()), __wrapped__=module, _cache=Cache(module, settings))
        own.update({name: vars(module)[name] for name in self._SHARED})
        del own["training"]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._cache.call(args, kwargs)
        except TraceError as error:
            presented(error)
            raise

    captures = TracedFunction.captures
    reset = TracedFunction.reset

    def __getattr__(self, name: str) -> Any:
        if "__wrapped__" not in vars(self):
            raise AttributeError(name)
        return getattr(vars(self)["__wrapped__"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and name not in self._SHARED:
            vars(self)[name] = value
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        from ._entry import trace

        return (
            trace,
            (self.__wrapped__,),
            {"version": _PICKLE_VERSION, "options": _options(self._cache.settings)},
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        from ._entry import settings

        if state["version"] > _PICKLE_VERSION:
            raise ValueError(
                f"This traced module is stored in version {state['version']} of the format, but this "
                f"treetrace reads up to version {_PICKLE_VERSION}. Upgrade treetrace."
            )
        vars(self)["_cache"] = Cache(self.__wrapped__, settings(**state["options"]))

    def __copy__(self) -> TracedModule:
        return TracedModule(self.__wrapped__, self._cache.settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> TracedModule:
        return TracedModule(copy.deepcopy(self.__wrapped__, memo), self._cache.settings)

    def __repr__(self) -> str:
        return f"Traced({self.__wrapped__!r})"


def _options(settings: Settings) -> dict[str, Any]:
    """The arguments of `trace` that give these settings."""
    backend = settings.backend
    return {
        "backend": backend.name if isinstance(backend, NamedBackend) else backend or "eager",
        "dynamic": settings.dynamic,
        "dynamic_shapes": settings.dynamic_shapes,
        "plugins": list(getattr(settings.plugins, "own", ())),
        "max_captures": settings.max_captures,
        "fallback": settings.fallback,
    }


def _delegate(name: str) -> None:
    """A module may override these, or have hooks on them."""

    def method(self: TracedModule, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.__wrapped__, name)(*args, **kwargs)
        return self if result is self.__wrapped__ else result

    setattr(TracedModule, name, functools.wraps(getattr(torch.nn.Module, name))(method))


for _name in "train", "_apply", "state_dict", "load_state_dict", "_load_from_state_dict":
    _delegate(_name)
