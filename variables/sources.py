"""Sources: paths from a call's arguments to the outside state that it reads. They hold no values."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import attrs


@attrs.frozen(eq=False)
class Form:
    """A kind of step in a Source's path, such as an attribute or an item.

    `code` is the Python that takes the step, and `text` is how it is shown. `{0}` is the base, `{1}` the key.
    """

    code: str
    text: str = "{0}[{1}]"


ROOT = Form("fn")
ARGUMENTS = Form("args", "the positional arguments")
KEYWORDS = Form("kwargs", "the keyword arguments")
PINNED = Form("{1}", "{1}")
ITEM = Form("{0}[{1}]")
DICT_ITEM = Form("dict.__getitem__({0}, {1})")
INSTANCE_DICT = Form("{0}.__dict__", "{0}.__dict__")
RAW_INSTANCE_DICT = Form("object.__getattribute__({0}, '__dict__')", "{0}.__dict__")
CLASS_DICT = Form("{1}", "{0}.__dict__")
GLOBALS = Form("{1}", "globals()")
CELL = Form("{0}.__closure__[{1}]")
CONTENTS = Form("{0}.cell_contents", "{0}")
ATTRIBUTE = Form("{0}.{1}", "{0}.{1}")
FIELD = Form("{1}.__get__({0})", "{0}.{1}")
CALL = Form("")  # The key is a callable and its arguments, which may be Sources.
FORMULA = Form("")  # The key is Python text with numbered fields, and a Source for each.

_NAMESPACES = INSTANCE_DICT, RAW_INSTANCE_DICT, CLASS_DICT
_MODULE_TABLES = "._modules", "._parameters", "._buffers"


@attrs.define(eq=False, weakref_slot=False, repr=False)
class Source:
    form: Form
    base: Source | None = None
    key: Any = None
    label: str | None = None

    def operands(self) -> list[Source]:
        """The Sources that must be read before this one."""
        if self.form is CALL or self.form is FORMULA:
            return [part for part in self.key if type(part) is Source]
        return [part for part in (self.base, self.key) if type(part) is Source]

    def inward(self) -> Iterator[Source]:
        """This Source, then its base, and so on to the root."""
        step: Source | None = self
        while step is not None:
            yield step
            step = step.base or next(iter(step.operands()), None)

    @property
    def root(self) -> Source:
        *_, last = self.inward()
        return last

    def __str__(self) -> str:
        if self.label is None:
            for step in reversed([step for step in self.inward() if step.label is None]):
                step.label = step._spell()
        return self.label or ""

    __repr__ = __str__

    def _spell(self) -> str:
        base, key = self.base, self.key
        if self.form is CALL:
            return f"{getattr(key[0], '__name__', 'call')}({', '.join(map(show, key[1:]))})"
        if self.form is FORMULA:
            return str(key[0].format(*key[1:]))
        if base is not None and type(key) is str and self.form in (ITEM, DICT_ITEM):
            if base.form is GLOBALS:
                return key
            if base.form in _NAMESPACES:
                return f"{base.base}.{key}"
            if str(base).endswith(_MODULE_TABLES):
                return f"{str(base).rpartition('.')[0]}.{key}"
        if self.form is ATTRIBUTE or self.form is FIELD:
            return self.form.text.format(base, getattr(key, "__name__", key))
        return self.form.text.format(base, show(key))


def called(function: Callable[..., Any], *args: Any) -> Source:
    """The Source for the result of a call that has no side effect. Arguments are Sources or constants."""
    return Source(CALL, None, (function, *args))


def pinned(value: object) -> Source:
    """The Source for one particular object, which the capture keeps alive."""
    return Source(PINNED, None, value)


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60
_SAFE_TO_PRINT = "builtins", "torch", "numpy", "re"


def show(value: Any) -> str:
    """A short name for a value, found without running any code of the user's."""
    kind = type(value)
    if kind is Source:
        return str(value)
    if kind is ModuleType:
        return str(vars(value).get("__name__"))
    if kind is FunctionType or issubclass(kind, type):
        return str(value.__qualname__).rpartition("<locals>.")[2]
    if kind in (tuple, list):
        inner = ", ".join([*map(show, value[:8]), *["..."] * (len(value) > 8)])
        return f"[{inner}]" if kind is list else f"({inner}{',' * (len(value) == 1)})"
    if kind.__name__ == "code":
        return f"<code of {value.co_name}, line {value.co_firstlineno}>"
    if kind.__module__ in _SAFE_TO_PRINT and kind not in (dict, set, frozenset) and kind.__name__ != "Tensor":
        return _SHORT.repr(value)
    return f"<{kind.__name__}>"
