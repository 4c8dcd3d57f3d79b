"""The errors that treetrace raises. Each class has `advice`, the default hint in its message."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import ClassVar, NoReturn, TypeVar

from .locations import Location

E = TypeVar("E", bound=BaseException)

NO_MODEL = "is not written in Python, and no plugin models it."
_MOST_LINES = 15
_MOST_REASON_LINES = 5  # When there is not room for all.
_WIDEST_LINE = 500
_WIDEST_SOURCE = 160


def _clipped(line: str, width: int) -> str:
    return line if len(line) <= width else f"{line[: width - 3]}..."


def _fitted(text: str, room: int) -> list[str]:
    lines = [_clipped(line, _WIDEST_LINE) for line in text.splitlines() if line.strip()]
    return (
        lines if len(lines) <= room else [*lines[: room - 1], f"... and {len(lines) - room + 1} more lines"]
    )


def _quoted(place: Location) -> list[str]:
    return [f"    {_clipped(_one_line(place.text), _WIDEST_SOURCE)}"] if place.text else []


def _one_line(thing: object) -> str:
    return " ".join(str(thing).splitlines())


class TraceError(Exception):
    """The base of every error that treetrace raises about a program or a plugin.

    The message leads with the user's own line, and has at most 15 lines. `reason` and `hint` are never cut.
    """

    advice: ClassVar[str] = ""
    _is_targets = False  # Tracing succeeded, and the finished capture is what is refused.
    _born = 0  # When the value was made that cannot leave the trace, if that is the cause.

    def __init__(self, reason: str, hint: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.hint = self.advice if hint is None else hint
        self.location: Location | None = None

    def __str__(self) -> str:
        lead, where = "", []
        if self.location is not None:
            user, innermost = self.location.in_user_code(), self.location.in_program()[0]
            lead, where = f"{_one_line(user)}: ", _quoted(user)
            if user is not innermost:
                where += [f"  which reaches {_one_line(innermost)}", *_quoted(innermost)]
        room = _MOST_LINES - len(where)
        hint = _fitted(self.hint, room - (len(_fitted(self.reason, _MOST_REASON_LINES)) or 1))
        first, *rest = _fitted(self.reason, room - len(hint)) or [""]
        return "\n".join([lead + first, *where, *rest, *hint])


class Unsupported(TraceError):
    """The program cannot be captured faithfully. Nothing of it has run."""

    advice = "Move this step out of the traced function, and pass its result in."


class UnsupportedCall(Unsupported):
    """A callable has no Python source to inline and no model."""

    advice = (
        "Move the call out of the traced function, or model it in a plugin with the treetrace_model hook."
    )


class UnsupportedValue(Unsupported):
    """A value cannot be read into a capture, or rebuilt when it leaves one."""

    advice = "Use tensors, numbers, containers or plain objects for what enters and leaves the function."


class UnsupportedOperation(Unsupported):
    """The metadata of a tensor operation cannot be worked out without running it."""

    advice = "Wrap the operation in a torch.library custom op with a fake implementation."


class DataDependent(Unsupported):
    """Python needs a value that only exists once the graph runs."""

    advice = "Keep the value in a tensor (torch.where, masks), or state what you know with torch._check."


class BranchMismatch(Unsupported):
    """The two sides of a branch, or two rounds of a loop, give results that cannot be joined."""

    advice = "Make both give the same structure, with tensors of the same dtype and rank."


class SideEffect(Unsupported):
    """Python state changes where a graph cannot hold the change."""

    advice = "Return the new value instead, and store it outside."


class LimitExceeded(Unsupported):
    """A capture ran past one of the limits in `treetrace.limits`."""

    advice = "Check that the program ends; if it does, raise the limit in treetrace.limits."


class TooManyCaptures(Unsupported):
    """A traced function would need more than `max_captures` captures."""

    advice = "Pass that value as a tensor, keep it out of the function, or raise max_captures."


class GraphFailed(Unsupported):
    """An operation failed on this call's data, where plain Python would have gone on."""

    advice = "Check the data before the call, or handle the error outside the traced function."


class InternalError(Unsupported):
    """treetrace itself failed. The error that it met is the cause of this one."""

    advice = "This is a bug in treetrace, not in your program. Please report it."


class PluginError(TraceError):
    """A plugin failed to load, or raised."""

    advice = "Repair the plugin, or trace without it."


class ConstraintViolation(TraceError):
    """Sizes do not fit the declared Dims. `dynamic_shapes` is the repaired spec, if there is one."""

    advice = "Change dynamic_shapes to fit the inputs and the program."

    def __init__(self, reason: str, hint: str | None = None, dynamic_shapes: object = None) -> None:
        super().__init__(reason, hint)
        self.dynamic_shapes = dynamic_shapes


class BadShapeSpec(ConstraintViolation, ValueError):
    """`dynamic_shapes` does not fit the inputs."""


def name_the_users_call(refusal: TraceError) -> None:
    """Reword a refusal of a C function deep inside a library, to name the call in the user's own code."""
    if refusal.location is not None and refusal.reason.endswith(NO_MODEL):
        user = refusal.location.in_user_code()
        if user is not refusal.location.in_program()[0] and (callee := user.callee):
            refusal.reason = f"`{callee}` needs code that {NO_MODEL}"
            refusal.args = (refusal.reason,)


def located(refusal: Unsupported, location: Location | None) -> Unsupported:
    """Give a place in the program to a refusal that is found after tracing has ended."""
    refusal.location = location
    return refusal


def refuse(reason: str) -> NoReturn:
    """Refuse the capture from inside a polyfill."""
    raise Unsupported(reason)


@contextlib.contextmanager
def our_faults() -> Iterator[None]:
    """Turn an unexpected exception in the block into an InternalError.

    The program's exceptions travel as Variables, so a real one must not be mistaken for the program's.
    """
    try:
        yield
    except (TraceError, RecursionError):
        raise
    except Exception as error:
        raise InternalError(f"treetrace failed with {type(error).__name__}: {error}") from error


def debugging() -> bool:
    return os.environ.get("TREETRACE_DEBUG", "") not in ("", "0")


def presented(error: E) -> E:
    """Drop the traceback of a refusal, unless TREETRACE_DEBUG is on: the message says where it happened."""
    return error if debugging() else error.with_traceback(None)
