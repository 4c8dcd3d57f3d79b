"""Writing and compiling small Python functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any


class Writer:
    """Builds a generated function: collects its source lines, and the objects that those refer to by name."""

    def __init__(self, **names: Any) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = names
        self._names: dict[int, str] = {}

    def literal(self, value: Any) -> str:
        """Source text that evaluates to this very object in the generated function."""
        if value is None or type(value) is bool:
            return repr(value)
        name = self._names.get(id(value))
        if name is None:
            name = self._names[id(value)] = f"k{len(self._names)}"
            self.namespace[name] = value
        return name

    def equal(self, value: Any) -> str:
        """Source text for a value equal to `value`: a literal where possible, which is quicker to load."""
        kind = type(value)
        if kind is str or (kind is int and abs(value) < 2**64) or (kind is float and math.isfinite(value)):
            return repr(value)
        return self.literal(value)

    def compile(self, name: str, parameters: str) -> Callable[..., Any]:
        """Compile the collected lines into a function. In a traceback, its line `n + 2` is `lines[n]`."""
        body = "\n ".join(self.lines or ["pass"])
        exec(compile(f"def {name}({parameters}):\n {body}", f"<treetrace {name}>", "exec"), self.namespace)
        return self.namespace.pop(name)  # type: ignore[no-any-return]
