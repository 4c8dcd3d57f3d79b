"""A set of plugins, with a cache of the answers of their hooks."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, cast

import attrs
import pluggy

from . import hookspecs, model_tables, plugin_checks
from .errors import PluginError
from .model_tables import TensorKind, VariableKind

_HEAP_TYPE = 1 << 9
_MOST_ANSWERS = 20_000
_PLAIN_OBJECT = VariableKind()


def plugin_name(plugin: object) -> str:
    if isinstance(plugin, ModuleType):
        return plugin.__name__
    return str(getattr(plugin, "name", None) or getattr(plugin, "__name__", type(plugin).__name__))


@attrs.frozen(eq=False)
class Answer:
    value: Any
    plugin: str | None
    subject: object  # The object asked about, or a weak reference that forgets the answer when it dies.


class PluginSet:
    """A fixed set of plugins, which caches their answers. A change of plugins makes a new set and cache."""

    def __init__(self, built_in: Iterable[tuple[str, object]], outside: Iterable[tuple[str, object]]) -> None:
        self.manager = pluggy.PluginManager("treetrace")
        self.manager.add_hookspecs(hookspecs)
        self.models: dict[int, Answer] = {}
        self.kinds: dict[int, Answer] = {}
        self.nodes: dict[int, Answer] = {}
        self.tensor_kinds: dict[int, Answer] = {}
        self.outside: list[str] = []
        self.answering: set[str] = set()  # The plugins that have answered anything.
        self.is_outdated = False  # A table has changed one of the remembered answers.
        self.built_in, self.outside_plugins = list(built_in), list(outside)
        self._answered_by: str | None = None
        self._plain_hooks: dict[str, list[Callable[..., Any]] | None] = {}
        for name, plugin in self.built_in:
            self._register(name, plugin, trusted=True)
        for name, plugin in self.outside_plugins:
            if not self.manager.is_registered(plugin):
                self.outside.append(self._register(name, plugin, trusted=False))
        if self.outside:
            model_tables.readers.add(self)

    def model_changed(self, target: object) -> None:
        self.is_outdated |= id(target) in self.models

    def kind_changed(self, cls: type) -> None:
        self.is_outdated |= id(cls) in self.kinds or bool(type.__subclasses__(cls))

    def _register(self, name: str, plugin: object, *, trusted: bool) -> str:
        while self.manager.has_plugin(name):
            name += "'"
        try:
            self.manager.register(plugin, name)
            self.manager.check_pending()
        except pluggy.PluginValidationError as error:
            raise PluginError(f"The plugin {name!r} cannot be registered: {error}") from None
        callers = self.manager.get_hookcallers(plugin)
        if not callers:
            hint = "Mark each hook with @treetrace.hookimpl."
            raise PluginError(f"The plugin {name!r} implements no hook.", hint)
        for caller in callers:
            for impl in caller.get_hookimpls():
                if impl.plugin is plugin and not (impl.wrapper or impl.hookwrapper):
                    hook = (
                        impl.function
                        if trusted
                        else plugin_checks.checked_hook(self._title(name), caller.name, impl.function)
                    )
                    impl.function = self._signed(name, hook)  # type: ignore[misc]
        return name

    def _title(self, name: str) -> str:
        plugin = self.manager.get_plugin(name)
        is_nameless = isinstance(plugin, model_tables.ModelTable) and name.rstrip("'") == "ModelTable"
        return f"{name!r} of {cast(Any, plugin)._origin}" if is_nameless else repr(name)

    def _signed(self, name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
        def ask(*args: Any) -> Any:
            answer = hook(*args)
            if answer is not None:
                self._answered_by = name
                self.answering.add(name)
            return answer

        return ask

    def _ask(self, hook: str, **argument: object) -> Any:
        """The first non-None answer that a plugin gives to `hook`.

        A capture asks about every function that it meets, so plain hooks are called without pluggy's loop.
        """
        if hook not in self._plain_hooks:
            impls = getattr(self.manager.hook, hook).get_hookimpls()[::-1]
            are_plain = all(impl.argnames and not (impl.wrapper or impl.hookwrapper) for impl in impls)
            self._plain_hooks[hook] = [impl.function for impl in impls] if are_plain else None
        if (functions := self._plain_hooks[hook]) is None:
            return getattr(self.manager.hook, hook)(**argument)
        (subject,) = argument.values()
        for function in functions:
            if (answer := function(subject)) is not None:
                return answer
        return None

    def _remember(self, answers: dict[int, Answer], subject: object, value: Any) -> Answer:
        if len(answers) >= _MOST_ANSWERS:
            answers.clear()
        key = id(subject)
        try:
            holder: object = (
                subject if _is_static(subject) else weakref.ref(subject, lambda _: answers.pop(key, None))
            )
        except TypeError:
            holder = subject
        answer = Answer(value, None if value is None else self._answered_by, holder)
        # Holding an arbitrary callable object just to remember "no" would keep a user's data alive.
        is_plain = type(subject).__module__ == "builtins" or _is_static(subject)
        if holder is not subject or value is not None or is_plain:
            answers[key] = answer
        return answer

    def model(self, target: object) -> Answer:
        answer = self.models.get(id(target))
        if answer is None:
            model = self._ask("treetrace_speculate_subgraph", op=target)
            if model is None or (self.outside and self._answered_by not in self.outside):
                first, other = self._answered_by, self._ask("treetrace_model", target=target)
                if model is None or (other is not None and self._answered_by in self.outside):
                    model = other
                else:
                    self._answered_by = first
            answer = self._remember(self.models, target, model)
        return answer

    def kind(self, cls: type) -> VariableKind:
        answer = self.kinds.get(id(cls))
        if answer is None:
            answer = self._remember(self.kinds, cls, self._ask("treetrace_variable", cls=cls))
        return answer.value or _PLAIN_OBJECT

    def tensor_kind(self, cls: type) -> TensorKind | None:
        answer = self.tensor_kinds.get(id(cls))
        if answer is None:
            answer = self._remember(self.tensor_kinds, cls, self.manager.hook.treetrace_tensor_kind(cls=cls))
        return cast(TensorKind | None, answer.value)

    def pytree_node(self, cls: type) -> Any:
        answer = self.nodes.get(id(cls))
        if answer is None:
            answer = self._remember(self.nodes, cls, self.manager.hook.treetrace_pytree_node(cls=cls))
        return answer.value


def _is_static(subject: Any) -> bool:
    """Whether it is a C type or a function of one. It dies after the interpreter, too late for a callback."""
    owner = subject.__self__ if type(subject) is types.BuiltinFunctionType else subject
    return type(owner) is type and not owner.__flags__ & _HEAP_TYPE
