"""The function and module wrappers that `trace` returns."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import re
import sys
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, TypeGuard, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from . import _pickles
from .core import _torch
from .core.breaks.program import CallCache, Program
from .core.breaks.program_state import CompileSettings
from .core.cache import Cache, Settings
from .core.capture import Capture
from .core.errors import TraceError, presented
from .core.tracebacks import hide_our_frames

P = ParamSpec("P")
R = TypeVar("R")

# With these, `inspect` takes an object for a function, and finds whether it is a coroutine or a generator.
_OF_A_FUNCTION = "__name__", "__code__", "__defaults__", "__kwdefaults__"
_INNER = "_orig_mod"  # The name under which torch's wrapper holds the module.
_IMMUTABLE_TYPE = 1 << 8


def cache_for(fn: Any, settings: Settings) -> Any:
    return CallCache(Program(settings), fn) if isinstance(settings, CompileSettings) else Cache(fn, settings)


class TracedFunction(Generic[P, R]):
    """What `trace` returns for a function: each call runs a cached capture. It can bind as a method."""

    def __init__(self, fn: Callable[P, R], settings: Settings) -> None:
        if isinstance(fn, types.FunctionType | types.MethodType):
            functools.update_wrapper(self, fn, updated=())
        self.__wrapped__ = fn
        self._treetrace = cache_for(fn, settings)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():  # Let Dynamo trace the program, and not treetrace.
            return self.__wrapped__(*args, **kwargs)
        try:
            return self._treetrace.call(args, kwargs)  # type: ignore[no-any-return]
        except TraceError as error:
            presented(error)
            raise
        except BaseException as error:
            hide_our_frames(error)
            raise

    def __getattr__(self, name: str) -> Any:
        # Any other special name, such as `__func__`, would lead a library round the wrapper.
        if name.startswith("__") and name not in _OF_A_FUNCTION:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        fn = self.__wrapped__
        while name in _OF_A_FUNCTION and isinstance(fn, functools.partial) and not hasattr(fn, name):
            fn = fn.func
        return getattr(fn, name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        if binds and is_dynamo_compiling():
            return functools.partial(self.__wrapped__, instance)  # type: ignore[arg-type]
        return types.MethodType(self, instance) if binds else self

    @property
    def captures(self) -> list[Capture]:
        """The cached captures, oldest first."""
        return list(self._treetrace.captures)

    def reset(self) -> None:
        """Forget every capture."""
        self._treetrace.reset()

    def __deepcopy__(self, memo: dict[int, Any]) -> TracedFunction[P, R]:
        return type(self)(copy.deepcopy(self.__wrapped__, memo), self._treetrace.settings)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle a decorated function by its name, as Python would, and any other with its options."""
        module, name = sys.modules.get(self.__module__), getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError):
            if operator.attrgetter(name)(module) is self:
                return name
        return _stored(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _load(self, state)

    def __repr__(self) -> str:
        return f"<traced {self.__wrapped__!r}>"


class TracedModule(torch.nn.Module):
    """What `trace` returns for a module: each call runs a cached capture.

    Its state, methods and `__class__` are the module's. Only the forward and backward hooks registered on the
    wrapper are its own. They run as plain Python, around the captures.
    """

    def __new__(cls, module: Any = None, settings: Any = None) -> TracedModule:
        is_container = any(hasattr(type(module), name) for name in _CONTAINER_METHODS)
        return super().__new__(combined(cls, _Container) if is_container else cls)

    def __init__(self, module: torch.nn.Module, settings: Settings) -> None:
        hooks = {name: value for name, value in vars(torch.nn.Module()).items() if _OWN_STATE.fullmatch(name)}
        vars(self).update(hooks, _treetrace_watched=set())
        stand_for(self, module, cache_for(module, settings))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The wrapped module's class, which `isinstance` sees. Parametrising or sharding assigns to it."""
        return type(vars(self).get("__wrapped__", self))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run `forward` with the wrapper's own hooks. Global hooks run only once, in the original's call."""
        if self._forward_hooks or self._forward_pre_hooks or self._backward_hooks or self._backward_pre_hooks:
            return _call_with_own_hooks(self, *args, **kwargs)
        return self.forward(*args, **kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        try:
            return self._treetrace.call(args, kwargs)
        except TraceError as error:
            presented(error)
            raise
        except BaseException as error:
            hide_our_frames(error)
            raise

    def load_state_dict(self, /, *args: Any, **kwargs: Any) -> Any:
        """Load into the wrapped module, also from a checkpoint saved through `torch.compile`'s wrapper."""
        module = self.__wrapped__
        if args:
            args = _for_module(module, args[0]), *args[1:]
        elif "state_dict" in kwargs:
            kwargs["state_dict"] = _for_module(module, kwargs["state_dict"])
        return module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> Any:
        """Load the wrapped module's entries when a parent module is loaded, dropping `_orig_mod` from keys.

        `state_dict` is changed in place, since the parent takes the children's entries from it afterwards.
        """
        for old, new in _renamed(self.__wrapped__, state_dict, prefix).items():
            state_dict[new] = state_dict.pop(old)
        return self.__wrapped__._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    captures = TracedFunction.captures

    @property
    def reset(self) -> Callable[..., Any]:
        """The method that forgets every capture, or the module's own `reset` if it has one."""
        return getattr(self.__wrapped__, "reset", None) or types.MethodType(TracedFunction.reset, self)

    def __getattr__(self, name: str) -> Any:
        if "__wrapped__" not in vars(self):
            raise AttributeError(name)
        module = vars(self)["__wrapped__"]
        found = getattr(module, name)
        if (
            type(found) is types.MethodType
            and found.__self__ is module
            and name not in self._treetrace_watched
        ):
            return found if name.startswith("_") else _telling_if_untraced(self, name, found)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _stored(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _load(self, state)

    def __copy__(self) -> TracedModule:
        twin = type(self)(copy.copy(self.__wrapped__), self._treetrace.settings)
        vars(twin).update(_hooks_of(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> TracedModule:
        twin = memo[id(self)] = object.__new__(type(self))
        type(self).__init__(twin, copy.deepcopy(self.__wrapped__, memo), self._treetrace.settings)
        vars(twin).update(copy.deepcopy(_hooks_of(self), memo))
        return twin

    def __repr__(self) -> str:
        return f"Traced({self.__wrapped__!r})"


def stand_for(traced: TracedModule, module: torch.nn.Module, cache: Any) -> None:
    """Make `traced` the wrapper of `module`, with its captures in `cache`.

    `__module__` is copied: libraries note it when saving, and `__getattr__` is never asked for it.
    """
    vars(traced).update(
        __wrapped__=module, __module__=module.__module__, __doc__=module.__doc__, _treetrace=cache
    )


def traced_class(cls: type, wrap: Callable[[Any], Any]) -> type:
    """Apply `wrap` to the calls of `cls`'s instances, and return `cls` itself, as `torch.compile` does."""
    if issubclass(cls, torch.nn.Module):
        cls._compiled_call_impl = wrap(cls._call_impl)
    elif "__call__" in vars(cls):
        cls.__call__ = wrap(vars(cls)["__call__"])  # type: ignore[method-assign]
    return cls


def is_python_class(fn: object) -> TypeGuard[type]:
    return isinstance(fn, type) and not fn.__flags__ & _IMMUTABLE_TYPE


def _own_key(module: Any, key: str) -> str:
    """A `state_dict` key without `_orig_mod`, except where the module really holds such a wrapper."""
    kept = []
    for name in key.split("."):
        children = getattr(module, "_modules", {})
        if name != _INNER or name in children:
            kept.append(name)
            module = children.get(name)
    return ".".join(kept)


def _renamed(module: torch.nn.Module, state: Mapping[Any, Any], prefix: str = "") -> dict[str, str]:
    """Maps each key of `state` that has a stray `_orig_mod` to the module's own name for it.

    A key whose new name is already in `state` is left out, so that loading reports it as unexpected.
    """
    keys = [key for key in state if isinstance(key, str) and _INNER in key and key.startswith(prefix)]
    names = {key: prefix + _own_key(module, key.removeprefix(prefix)) for key in keys}
    return {old: new for old, new in names.items() if new not in state}


def _for_module(module: torch.nn.Module, state: Any) -> Any:
    if not isinstance(state, Mapping) or not (names := _renamed(module, state)):
        return state
    made: Any = OrderedDict((names.get(key, key), value) for key, value in state.items())
    # `_metadata` has each module's version. A wrapper's comes first, and is replaced by the inner module's.
    made._metadata = {_own_key(module, key): value for key, value in getattr(state, "_metadata", {}).items()}
    return made


def _hooks_of(traced: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(traced).items() if value and _OWN_STATE.fullmatch(name)}


def _stored(traced: Any) -> tuple[Any, ...]:
    return _pickles.reduced(traced.__wrapped__, traced._treetrace.settings, _hooks_of(traced))


def _telling_if_untraced(traced: TracedModule, name: str, method: Any) -> Callable[..., Any]:
    """Wrap a module's method so that its first call warns if it calls the module, bypassing the trace.

    A method such as `generate` calls the original, and not the wrapper.
    """
    module = method.__self__

    def tell(*args: Any, **kwargs: Any) -> Any:
        vars(module).pop("_compiled_call_impl", None)
        warnings.warn(
            f"`{name}` calls the module itself, which is not traced. "
            "Use treetrace.compile(module, inplace=True), and call the method on the module.",
            RuntimeWarning,
            stacklevel=3,
        )
        return module(*args, **kwargs)

    @functools.wraps(method)
    def watching(*args: Any, **kwargs: Any) -> Any:
        if name in traced._treetrace_watched or module._compiled_call_impl is not None:
            return method(*args, **kwargs)
        traced._treetrace_watched.add(name)
        vars(module)["_compiled_call_impl"] = tell
        try:
            return method(*args, **kwargs)
        finally:
            if vars(module).get("_compiled_call_impl") is tell:
                del vars(module)["_compiled_call_impl"]

    return watching


def _load(traced: Any, state: dict[str, Any]) -> None:
    cache = cache_for(traced.__wrapped__, _pickles.settings_in(state, traced._treetrace.settings))
    vars(traced).update(state.get("hooks", {}), _treetrace=cache)


@functools.cache
def _combined(cls: Any, other: Any) -> Any:
    return (
        cls
        if issubclass(cls, other)
        else type(cls.__name__, (cls, other), {"__class__": vars(TracedModule)["__class__"]})
    )


combined: Callable[[type, type], Any] = _combined


class _Container:
    """A mixin that forwards `len`, iteration and indexing to a wrapped container module.

    Python looks for these methods on the real class, and other wrappers must not seem to have them.
    """

    def __bool__(self) -> bool:
        return bool(vars(self)["__wrapped__"])


def _delegate(cls: type, name: str, function: Callable[..., Any]) -> None:
    def method(self: TracedModule, /, *args: Any, **kwargs: Any) -> Any:
        result = function(self.__wrapped__, *args, **kwargs)
        return self if result is self.__wrapped__ else result

    method.__name__, method.__doc__ = name, getattr(torch.nn.Module, name, function).__doc__
    setattr(cls, name, method)


def _by_name(name: str) -> Callable[..., Any]:
    return lambda module, /, *args, **kwargs: getattr(module, name)(*args, **kwargs)


_CONTAINER_METHODS: dict[str, Callable[..., Any]] = {
    "__len__": len,
    "__iter__": iter,
    "__contains__": operator.contains,
    "__getitem__": operator.getitem,
    "__setitem__": operator.setitem,
    "__delitem__": operator.delitem,
}
_OWN_STATE = re.compile(r"_(forward|backward)_(pre_)?hooks\w*|_is_full_backward_hook")
_OWN_METHODS = re.compile(
    r"forward|compile|load_state_dict|(named_)?modules|register_(full_)?(forward|backward)_\w+"
)

for _name, _function in _CONTAINER_METHODS.items():
    _delegate(_Container, _name, _function)
# Forward Module's public methods, since the wrapped module may override them or have hooks on them.
for _name, _function in vars(torch.nn.Module).items():
    _is_public = not _name.startswith("_") or _name == "_apply"
    if _is_public and isinstance(_function, types.FunctionType) and not _OWN_METHODS.fullmatch(_name):
        _delegate(TracedModule, _name, _by_name(_name))

_call_with_own_hooks = _torch.module_call_without_global_hooks()
