"""The pickle format of traced and compiled wrappers, and the code that loads its earlier versions.

Version 1 calls `treetrace.trace` or `compile` on the original, and gives the result its options and hooks.
A pickle without a version calls `_traced.TracedModule(module, core.cache.Settings)` and names
`_plugins.current`, so those three must stay importable.
"""

from __future__ import annotations

import gc
import pickle
import sys
import traceback
from typing import Any

from ._settings import arguments_of, compile_settings, settings
from .core.breaks.program_state import CompileSettings
from .core.cache import Settings
from .core.locations import is_ours
from .core.sizes import dims

_VERSION = 1
_ADDED_LATER = {"background": True, "name": None, "max_captures": None}  # Arguments of `compile`.

# Where a pickle without a version looks for `Dim`.
sys.modules["treetrace.core.tensors.dims"] = dims


def _public(name: str) -> Any:
    return getattr(sys.modules["treetrace"], name)


def reduced(original: Any, chosen: Settings, hooks: dict[str, Any]) -> tuple[Any, ...]:
    state = {"version": _VERSION, "options": arguments_of(chosen), "hooks": hooks}
    return _public("compile" if isinstance(chosen, CompileSettings) else "trace"), (original,), state


def settings_in(state: dict[str, Any], like: Settings) -> Settings:
    if state["version"] > _VERSION:
        raise ValueError(
            f"This traced module is stored in version {state['version']} of the format, but this "
            f"treetrace reads up to version {_VERSION}. Upgrade treetrace."
        )
    if isinstance(like, CompileSettings):
        return compile_settings(**_ADDED_LATER | state["options"])
    return settings(**state["options"])


def is_loading_a_wrapper_of(cls: type) -> bool:
    """Whether `trace(cls)` or `compile(cls)` is being called by an unpickler, and not by the user.

    Older pickles hold a class wrapped as a function is, and need such a wrapper back. They make the same call
    as a user, so this looks for an unpickler that refers to both `(cls,)` and `trace` or `compile`.
    """
    makers = {id(_public(name)) for name in ("trace", "compile")}
    arguments = [holder for holder in gc.get_referrers(cls) if type(holder) is tuple and len(holder) == 1]
    holders = gc.get_referrers(*arguments) if arguments else ()
    loaders = [holder for holder in holders if issubclass(type(holder), pickle.Unpickler)]
    if any(makers.intersection(map(id, gc.get_referents(loader))) for loader in loaders):
        return True
    frames = traceback.walk_stack(sys._getframe(1))  # The unpickler that is written in Python.
    callers = (frame.f_code for frame, _ in frames if not is_ours(frame.f_code.co_filename))
    return getattr(next(callers, None), "co_qualname", "") == "_Unpickler.load_reduce"
