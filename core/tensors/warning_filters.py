"""Making a node run under the warning filters that the traced program set around its operation."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...variables import ConstDictVariable
from ..heap import reads
from ..heap.writes import changed_entries
from ..ir import assertions
from ..ir.graph import Node
from ..protocol import attributes, folding

if TYPE_CHECKING:
    from ..tracer import Tracer


def changed_settings(t: Tracer) -> set[str]:
    """The globals of `warnings` that the trace has rebound or changed."""
    settings, filters = (t.heap.outside.get(id(part)) for part in (vars(warnings), warnings.filters))
    names = (
        {name for name, *_ in changed_entries(settings)} if isinstance(settings, ConstDictVariable) else set()
    )
    return names | {"filters"} if id(filters) in t.heap.mutated else names


def apply_to(t: Tracer, node: Node) -> None:
    if changed := changed_settings(t):
        filters = folding.to_python(t, attributes.get(t, reads.read_fixed(t, warnings), "filters"))
        node.run = functools.partial(_run, node.run or node.function, filters, changed != {"filters"})


def _run(
    function: Callable[..., Any], filters: list[Any], is_recorded: bool, /, *args: Any, **kwargs: Any
) -> Any:
    with warnings.catch_warnings(record=True) as caught:
        warnings.filters[:] = filters  # type: ignore[index]
        result = function(*args, **kwargs)
    for warning in caught:
        assertions.holds(not is_recorded, "An operation warns while the program records warnings.")
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    return result
