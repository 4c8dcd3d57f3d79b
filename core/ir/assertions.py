"""The assertion functions that a graph calls under the eager backend, and the errors that they raise."""

from __future__ import annotations

from typing import Any


class CheckFailed(Exception):
    """A check in the graph found data on which the program raises. `failures.py` finds the real exception."""


class AssumptionFailed(Exception):
    """Something that the tracer assumed about run-time values is false."""


def check(condition: Any, message: str) -> None:
    if not condition:
        raise CheckFailed(message)


def holds(condition: Any, message: str = "") -> None:
    """Raise AssumptionFailed unless `condition` is true. An op calls this at run time to check the trace."""
    if not condition:
        raise AssumptionFailed(message)


def lacking_backward(result: Any, *operands: Any) -> Any:
    """Detach a result whose derivative by `operands` the graph lacks. In an export, its backward raises."""
    return result.detach()
