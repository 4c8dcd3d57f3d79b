"""Which plugins are in force: built-in ones, installed ones, registered ones, and those given to one call."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

from .core.errors import PluginError
from .core.process import collector
from .core.registry import PluginSet, plugin_name

# A name, and the module or `module:attribute` under `treetrace`. Later ones are asked first.
_BUILT_IN = {
    "numpy": "plugins.numpy",
    "torch": "plugins.torch",
    "stdlib": "plugins.stdlib:table",
    "python": "plugins.python:table",
    "pytrees": "plugins.pytrees",
    "backends": "plugins.backends",
    "distributed": "plugins.distributed",
    "treetrace": "_spellings:table",
    **{
        name: f"plugins.higher_order.{name}"
        for name in "cond while_loop scan map checkpoint autograd_function vmap".split()
        + ["transforms", "triton", "flex_attention", "associative_scan", "switch", "regions"]
    },
}

_lock = threading.RLock()
_registered: dict[str, object] = {}
_blocked: set[str] = set()
_current: PluginSet | None = None


def _built_in() -> Iterable[tuple[str, object]]:
    for name, path in _BUILT_IN.items():
        if name not in _blocked:
            module, _, attribute = path.partition(":")
            plugin = importlib.import_module(f"treetrace.{module}")
            yield name, getattr(plugin, attribute) if attribute else plugin


def _installed() -> Iterable[tuple[str, object]]:
    from importlib.metadata import entry_points

    for entry in entry_points(group="treetrace"):
        if entry.name not in _blocked:
            try:
                yield entry.name, entry.load()
            except Exception as error:
                hint = f"Repair or uninstall it, or call treetrace.unregister_plugin({entry.name!r})."
                raise PluginError(
                    f"The plugin {entry.name!r} ({entry.value}) failed to "
                    f"load: {type(error).__name__}: {error}",
                    hint,
                ) from error


def current() -> PluginSet:
    global _current
    plugins = _current
    if plugins is None or plugins.is_outdated:
        with _lock:
            if _current is None or _current.is_outdated:
                with collector.paused():
                    built_in = list(_built_in())
                _current = PluginSet(built_in, [*_installed(), *_registered.items()])
            plugins = _current
    return plugins


class _WithOwn:
    """A callable that gives the PluginSet of the global plugins plus a traced function's `own`.

    The set is reused until it is outdated or the global plugins change.
    """

    def __init__(self, own: list[object]) -> None:
        self.own = own
        self._known = self._joined(current())

    def _joined(self, shared: PluginSet) -> tuple[PluginSet, PluginSet]:
        named = [(plugin_name(plugin), plugin) for plugin in self.own]
        return shared, PluginSet(shared.built_in, [*shared.outside_plugins, *named])

    def __call__(self) -> PluginSet:
        shared = current()
        if self._known[0] is not shared or self._known[1].is_outdated:
            self._known = self._joined(shared)
        return self._known[1]


def provider(extra: Iterable[object]) -> Callable[[], PluginSet]:
    """A function that gives the current PluginSet of one traced function: the global plugins and `extra`."""
    if isinstance(extra, str) or not isinstance(extra, Iterable):
        raise TypeError(f"`plugins` must be a list of plugins, not {extra!r}.")
    own = list(extra)
    return _WithOwn(own) if own else current


def register_plugin(plugin: Any, name: str | None = None) -> Any:
    """Add a plugin for all traced functions, and return it. They capture again on their next call.

    A plugin is a module or an object whose hooks are marked with `hookimpl`.
    """
    global _current
    with _lock:
        if not any(known is plugin for known in _registered.values()):
            label = name or plugin_name(plugin)
            if name in _registered:
                raise ValueError(f"Another plugin is registered as {name!r}. Unregister that one first.")
            while label in _registered:
                label += "'"
            shared = current()
            _current = PluginSet(shared.built_in, [*shared.outside_plugins, (label, plugin)])
            _registered[label] = plugin
    return plugin


def unregister_plugin(plugin: object) -> None:
    """Remove a registered plugin. Given a name, a built-in or installed plugin is blocked too."""
    global _current
    with _lock:
        names = [name for name, known in _registered.items() if known is plugin or name == plugin]
        if not names and not isinstance(plugin, str):
            raise ValueError(f"{plugin!r} is not a registered plugin.")
        for name in names:
            del _registered[name]
        _blocked.update([] if names else [str(plugin)])
        _current = None
