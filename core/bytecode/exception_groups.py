"""Python versions of what `except*` does with exception groups. They are traced like the program itself."""

from __future__ import annotations

from typing import Any


def split_for_clause(exception: Any, pattern: Any, whole: bool) -> tuple[Any, Any]:
    """Split `exception` into the part that an `except* pattern` clause handles, and the rest.

    `whole` says that the exception itself matches `pattern`.
    """
    grouped = isinstance(exception, BaseExceptionGroup)
    if whole:
        return exception if grouped else BaseExceptionGroup("", (exception,)), None
    return exception.split(pattern) if grouped else (None, exception)


def _leaves(exception: Any) -> list[Any]:
    if isinstance(exception, BaseExceptionGroup):
        return [leaf for part in exception.exceptions for leaf in _leaves(part)]
    return [exception]


def _is_part_of(exception: Any, original: Any) -> bool:
    fields = "__traceback__", "__cause__", "__context__"
    return all(getattr(exception, field) is getattr(original, field) for field in fields)


def left_to_raise(original: Any, leftovers: list[Any]) -> Any:
    """The exception to raise after the last `except*` clause, or None.

    It joins what the clauses raised with the parts of `original` that they left or raised again.
    """
    if not isinstance(original, BaseExceptionGroup):
        return leftovers[0] if leftovers else None
    raised, kept = [], []
    for exception in leftovers:
        if exception is not None:
            if _is_part_of(exception, original):
                kept += _leaves(exception)
            else:
                raised.append(exception)
    rest = original.subgroup(lambda part: any(part is leaf for leaf in kept)) if kept else None
    if rest is not None:
        raised.append(rest)
    if len(raised) > 1:
        return BaseExceptionGroup("", raised)
    return raised[0] if raised else None
