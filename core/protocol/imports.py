"""Tracing `import`. Imports really run, at capture time, since a module is set up only once in a process."""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...variables import ConstantVariable, ConstDictVariable, ObjectVariable, Variable
from ...variables.choices import is_undecided
from ...variables.sources import called, pinned
from ...variables.values import ABSENT, UNREAD
from ..errors import TraceError, Unsupported
from ..heap import reads
from ..ir.guards import IS
from ..process import isolation, signals
from . import attributes, dicts, exceptions, keys

if TYPE_CHECKING:
    from ..tracer import Tracer


def can_be_found(name: str) -> bool:
    try:
        return name in sys.modules or importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def _unchanged_modules(t: Tracer) -> ConstDictVariable:
    table: Any = reads.read(t, sys.modules, pinned(sys.modules))
    if table.changes:
        raise Unsupported("An import follows a change to `sys.modules`.")
    return table  # type: ignore[no-any-return]


def import_module(t: Tracer, name: str, package: str | None, names: Any, level: int) -> Variable:
    table = _unchanged_modules(t)
    had_all = not level and name in sys.modules and _holds(sys.modules[name], names or ())
    try:
        settings = contextlib.nullcontext() if name in sys.modules else isolation.with_the_callers_collector()
        with t.budget.paused(), signals.holding(False), settings:
            module = builtins.__import__(name, {"__package__": package}, None, names, level)
    except TraceError:
        raise
    except ModuleNotFoundError as error:
        if error.name is None or can_be_found(error.name):
            raise Unsupported(f"Importing {name!r} fails in a way that cannot be guarded: {error}") from None
        t.guards.add(called(can_be_found, error.name), IS, False)
        raise exceptions.throw(t, exceptions.from_real(t, error)) from None
    except Exception as error:
        raise Unsupported(f"Importing {name!r} raises {type(error).__name__}: {error}") from None
    full_name = importlib.util.resolve_name("." * level + name, package) if level else name
    key = full_name if names else full_name.partition(".")[0]
    if had_all:
        _refresh(table)
    else:
        _forget_absences(t)
    return dicts.lookup(t, table, key) or reads.read_fixed(t, module)


def finish_lazy_import(t: Tracer, namespace: ConstDictVariable, name: str) -> None:
    """Really run a pending `lazy import` of `name` in `namespace`, as CPython does on its first use."""
    if namespace.source is None or namespace.entries.get(name, UNREAD) is not UNREAD:
        return
    pending: Any = dict.get(namespace.real, name)
    if type(pending) is reads.LAZY_IMPORT:
        namespace.real[name] = _import_now(t, name, pending.resolve)
        _forget_absences(t)


def lazy_submodule(t: Tracer, module: ObjectVariable, name: str) -> Variable | None:
    """Resolve `a.b` after `lazy import a.b`, when the package is first asked for it."""
    if module.source is None or "__path__" not in vars(module.real):
        return None
    if f"{module.real.__name__}.{name}" not in getattr(sys, "lazy_modules", ()):
        return None
    _import_now(t, name, lambda: hasattr(module.real, name))
    return cached_attribute(t, module, name)


def _import_now(t: Tracer, name: str, load: Callable[[], Any]) -> Any:
    _unchanged_modules(t)
    try:
        with t.budget.paused(), signals.holding(False), isolation.with_the_callers_collector():
            return load()
    except TraceError:
        raise
    except Exception as error:
        raise Unsupported(f"The lazy import of `{name}` raises {type(error).__name__}: {error}") from None


def _holds(module: Any, names: Any) -> bool:
    return isinstance(module, types.ModuleType) and all(name in vars(module) for name in names)


def _forget_absences(t: Tracer) -> None:
    """After an import, forget that names were missing from modules or `sys.modules` if they now exist."""
    for variable in t.heap.outside.values():
        if (
            issubclass(type(variable.real), types.ModuleType)
            and not is_undecided(variable)
            and variable.dict is not None
        ):
            _refresh(variable.dict)
    _refresh(t.heap.outside.get(id(sys.modules)))


def _refresh(namespace: Any) -> None:
    if namespace is not None and not namespace.complete:
        for key, value in list(namespace.entries.items()):
            if value is ABSENT and type(key) is not keys.Key and key not in (namespace.changes or ()):
                if key in namespace.real:
                    del namespace.entries[key]


def import_from(t: Tracer, module: Variable, name: str) -> Variable:
    found = attributes.find(t, module, name)
    if found is not None:
        return found
    real = getattr(module, "real", None)
    owner = getattr(real, "__name__", "<unknown module name>")
    table: Any = reads.read(t, sys.modules, pinned(sys.modules))
    found = dicts.lookup(t, table, f"{owner}.{name}")
    if found is None:
        place = getattr(real, "__file__", None) or "unknown location"
        text = f"cannot import name {name!r} from {owner!r} ({place})"
        raise exceptions.error(t, ImportError, text, msg=ConstantVariable(text), name=ConstantVariable(owner))
    return found


def lazy_attribute(t: Tracer, module: ObjectVariable, name: str) -> Variable | None:
    """The submodule `name` of a package whose `__getattr__` imports it on first use. None if it has none."""
    real = module.real
    if module.source is None or "__path__" not in vars(real) or not can_be_found(f"{real.__name__}.{name}"):
        return None
    return cached_attribute(t, module, name)


def cached_attribute(t: Tracer, obj: ObjectVariable, name: str) -> Variable | None:
    """Really get an attribute that an outside object loads on first use, or None if it has no such attribute.

    The trace then forgets, and no longer guards, that the name was missing from the object's `__dict__`.
    """
    assert obj.source is not None
    if not hasattr(obj.real, name):
        t.guards.add(called(hasattr, obj.source, name), IS, False)
        return None
    if obj.dict is not None:
        t.guards.withdraw(obj.dict.source, name)
        _refresh(obj.dict)
    _forget_absences(t)
    return reads.read(t, getattr(obj.real, name), called(getattr, obj.source, name))
