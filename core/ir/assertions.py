"""What the checks in a graph call under the eager backend, and what they raise."""

from __future__ import annotations

from typing import Any


class CheckFailed(Exception):
    """The data takes the path on which the program raises. `failures` finds out with what."""


class AssumptionFailed(Exception):
    """Something that the tracer assumed about run-time values is false."""


def check(condition: Any, message: str) -> None:
    if not condition:
        raise CheckFailed(message)


def holds(condition: Any, message: str = "") -> None:
    """For an op to call as the graph runs: fail the call unless what the trace assumed is true."""
    if not condition:
        raise AssumptionFailed(message)


def lacking_backward(result: Any, *operands: Any) -> Any:
    """Marks a result whose derivative by `operands` the graph does not hold. Export makes that an error."""
    return result.detach()
