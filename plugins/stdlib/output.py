"""Models of `print`, warnings and logging. The text is traced, and is emitted after the graph has run."""

from __future__ import annotations

import functools
import io
import logging
import sys
import sysconfig
import warnings
from collections.abc import Mapping
from typing import Any

from ...core.errors import Unsupported, refuse
from ...core.heap import reads
from ...core.heap.writes import Note, effects_on_objects
from ...core.locations import Location
from ...core.model_tables import ModelTable, VariableKind
from ...core.protocol import attributes, calls, classes, dicts, exceptions, folding, operators
from ...core.protocol.deferred_calls import defer, require_as_it_is_now
from ...core.tensors.graph_values import GraphValue
from ...core.tensors.warning_filters import changed_settings
from ...core.tracebacks import programs_frame
from ...core.tracer import Tracer
from ...variables import (
    ConstantVariable,
    NativeVariable,
    ObjectVariable,
    RuntimeTextVariable,
    TupleVariable,
    Variable,
)
from ...variables.values import NONE
from ..python.scalars import fold_functions, fold_methods

table = ModelTable()
_warnings: Any = warnings
_ONE = ConstantVariable(1)

table.represent(VariableKind(native=True), io.StringIO, io.BytesIO)
fold_functions(table, io.StringIO, io.BytesIO)
fold_methods(table, io.StringIO, io.BytesIO)


@table.polyfill(print)
def _print(*values: Any, sep: Any = " ", end: Any = "\n", file: Any = None, flush: Any = False) -> None:
    file = sys.stdout if file is None else file
    for name, text in ("sep", sep), ("end", end):
        if text is not None and not isinstance(text, str):
            raise TypeError(f"{name} must be None or a string, not {type(text).__name__}")
    if file is not None:
        for index, value in enumerate(values):
            if index:
                file.write(" " if sep is None else sep)
            file.write(str(value))
        file.write("\n" if end is None else end)
        if flush:
            file.flush()


def _add_stream_method(method: Any) -> None:
    @table.model(method)
    def model(t: Tracer, self: ObjectVariable, /, *args: Variable) -> Variable:
        if isinstance(self, NativeVariable):
            return folding.fold(t, method, [self, *args], {})
        if operators.truth(t, reads.query(t, getattr, self, "closed")):
            raise exceptions.error(
                t, ValueError, "I/O operation on closed file" + "." * (self.cls is not io.StringIO)
            )
        if [arg.cls for arg in args] != [str] * (method.__name__ == "write"):
            raise Unsupported("Something other than one str is written to a text stream.")
        defer(t, f"{method.__name__} to {self.source}", method, self, *args)
        if args and isinstance(args[0], RuntimeTextVariable):
            return GraphValue.of_call(t, len, args[0], pure=True).as_number(int)
        return operators.length(t, args[0]) if args else NONE


for _method in io.StringIO.write, io.TextIOWrapper.write, io.TextIOWrapper.flush, io.StringIO.flush:
    _add_stream_method(_method)


def _caller(t: Tracer, level: int) -> tuple[Any, int]:
    """The traced frame that a warning's `stacklevel` of `level` refers to, and 0.

    If the traced stack is too short, returns its outermost frame and the number of levels left over.
    """
    frame = t.thread.frame
    while frame is not None and (frame.function.globals.fixed or (level := level - 1) > 0):
        frame = frame.caller
    return (frame, 0) if frame else (t.thread.outermost, level)


def _text_decides_errors(category: type) -> bool:
    """Whether the filters make some warnings of `category` errors and others not, by their text."""
    outcomes, has_pattern = set(), False
    for action, pattern, kind, where, number in warnings.filters:
        if issubclass(category, kind):
            outcomes.add(action == "error")
            has_pattern |= pattern is not None
            if pattern is None and where is None and not number:
                break
    else:
        outcomes.add(_warnings.defaultaction == "error")
    return has_pattern and len(outcomes) > 1


def _action(filters: list[Any], category: type, text: str, module: str, line: int) -> Any:
    for action, pattern, kind, where, number in filters:
        in_module = where is None or (where == module if isinstance(where, str) else where.match(module))
        if (
            (pattern is None or pattern.match(text))
            and issubclass(category, kind)
            and in_module
            and number in (0, line)
        ):
            return action
    return _warnings.defaultaction


def _is_error(category: type, text: str, module: str, line: int) -> bool:
    return bool(_action(warnings.filters, category, text, module, line) == "error")  # type: ignore[arg-type]


def _issue(message: Any, category: Any, file: str, line: int, names: dict[str, Any], beyond: int) -> None:
    if beyond and (frame := programs_frame(beyond)):
        file, line, names = frame.f_code.co_filename, frame.f_lineno, frame.f_globals
    warnings.warn_explicit(
        message,
        category,
        file,
        line,
        names.get("__name__", "<string>"),
        names.setdefault("__warningregistry__", {}),
    )


def _issue_inside(message: Any, category: Any, file: str, line: int, module: str) -> None:
    """Issue a warning as traced code, for a program that has changed the warning filters inside the trace."""
    warning = message if isinstance(message, Warning) else category(message)
    action = _action(warnings.filters, category, str(warning), module, line)  # type: ignore[arg-type]
    if action == "error":
        raise warning
    if action not in ("ignore", "always"):
        refuse("A warning is shown only once, under filters that were set inside the trace.")
    if action == "always":
        _warnings._showwarnmsg(_warnings.WarningMessage(warning, category, file, line))


def _require_unread_record(t: Tracer, place: Location) -> None:
    """Refuse a warning if the call also reads the list that `catch_warnings(record=True)` records it in.

    The list gets the warning only after the graph has run, so the trace would not see it there.
    """
    record = getattr(getattr(warnings, "_showwarnmsg_impl", None), "__self__", None)
    if type(record) is list and id(record) in t.heap.outside:
        refusal = Unsupported("A warning is recorded in a list that the call also reads.")
        refusal.location = place
        raise refusal


@table.model(warnings.warn)
def _warn(
    t: Tracer,
    /,
    message: Variable,
    category: Any = NONE,
    stacklevel: Variable = _ONE,
    source: Variable = NONE,
) -> None:
    if getattr(warnings, "_use_context", False):
        raise Unsupported("Warnings are filtered by context, with `-X context_aware_warnings`.")
    if not issubclass(message.cls, str | Warning):
        raise Unsupported("The message of a warning is neither a str nor a Warning.", "Pass its `str`.")
    if issubclass(message.cls, Warning):
        category = attributes.class_of(t, message)
    elif operators.is_none(category):
        category = reads.class_variable(t, UserWarning)
    if not (isinstance(getattr(category, "real", None), type) and issubclass(category.real, Warning)):
        raise exceptions.error(
            t, TypeError, f"category must be a Warning subclass, not '{attributes.type_name(category)}'"
        )
    frame, beyond = _caller(t, folding.scalar(t, stacklevel))
    place, names = frame.location(), frame.function.globals
    module = dicts.lookup(t, names, "__name__") or ConstantVariable("<string>")
    where = ConstantVariable(place.file), ConstantVariable(place.line)
    if changed_settings(t):
        calls.call_real(t, _issue_inside, message, category, *where, module)
        return
    t.heap.final_checks.append(functools.partial(_require_unread_record, t, place))
    text = operators.to_text(t, message, "__str__")
    kind = next(base.real for base in classes.mro_of(t, category) if base.source)
    is_unknown = isinstance(text, RuntimeTextVariable)
    if is_unknown and operators.truth(t, reads.query(t, _text_decides_errors, kind)):
        raise Unsupported("A warning's text depends on the data, and decides whether it is an error.")
    pattern_text = "" if is_unknown else folding.scalar(t, text)
    is_error = reads.query(t, _is_error, kind, pattern_text, folding.scalar(t, module), place.line)
    if operators.truth(t, is_error):
        warning: Any = message if issubclass(message.cls, Warning) else calls.call(t, category, [message])
        raise exceptions.throw(t, warning)
    defer(
        t,
        f"warn {pattern_text[:60]!r}",
        _issue,
        message,
        category,
        *where,
        names,
        ConstantVariable(beyond),
        is_notice=True,
    )


_LOCK_DEPTH = Note(0)


def _step_lock(t: Tracer, step: int) -> None:
    depth = _LOCK_DEPTH.get(t)
    if step < 0 and not depth:
        raise Unsupported("The lock of `warnings` is used, but the trace did not acquire it.")
    _LOCK_DEPTH.set(t, depth + step)


def _filters_mutated(t: Tracer) -> None:
    t.recording.own_filters = True


if hasattr(warnings, "_acquire_lock"):
    table.add(_warnings._acquire_lock, lambda t: _step_lock(t, 1))
    table.add(_warnings._filters_mutated_lock_held, _filters_mutated)
    table.add(_warnings._release_lock, lambda t: _step_lock(t, -1))
else:
    table.add(_warnings._filters_mutated, _filters_mutated)


def _has_own_levels(logger: logging.Logger) -> bool:
    return getattr(logger.getEffectiveLevel, "__func__", None) is not logging.Logger.getEffectiveLevel


@table.model(logging.Logger.isEnabledFor)
def _is_enabled(t: Tracer, self: ObjectVariable, level: Variable, /) -> Variable:
    if self.source is None or id(self.dict) in t.heap.mutated:
        raise Unsupported("A logger is made or changed inside the trace.", "Set it up outside.")
    if operators.truth(t, reads.query(t, _has_own_levels, self)):
        raise Unsupported(f"The logger `{self.source}` has its own `getEffectiveLevel`.", "Log outside.")
    return reads.query(t, logging.Logger.isEnabledFor, self, folding.scalar(t, level))


def _emit(
    logger: logging.Logger,
    level: int,
    message: Any,
    args: Any,
    extra: Any,
    file: str,
    line: int,
    function: str,
    beyond: int,
) -> None:
    if beyond > 0 and (frame := programs_frame(beyond)):
        file, line, function = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
    logger.handle(logger.makeRecord(logger.name, level, file, line, message, args, None, function, extra))


def _runs_user_code(logger: logging.Logger | None) -> bool:
    """Whether a logger, handler or filter is the user's own, and so may look at the program's state."""
    parts: list[Any] = []
    while logger is not None:
        parts += [
            logger,
            *logger.filters,
            *logger.handlers,
            *[part for handler in logger.handlers for part in handler.filters],
        ]
        logger = logger.parent if logger.propagate else None
    files = [getattr(sys.modules.get(part.__module__), "__file__", None) or "" for part in parts]
    return not all(file.startswith(_LIBRARIES) for file in files)


_LIBRARIES = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")


def _require_no_changes(t: Tracer, logger: Variable) -> None:
    if effects_on_objects(t) and operators.truth(t, reads.query(t, _runs_user_code, logger)):
        raise Unsupported(
            f"`{logger.source}` has a handler of your own, which would see the call's changes out of order.",
            "Log outside the traced function.",
        )


def _as_it_is_now(t: Tracer, value: Variable) -> bool:
    """Whether `value` cannot change, so that it can be formatted for a log after the graph has run."""
    if isinstance(value, TupleVariable):
        return all(_as_it_is_now(t, item) for item in value.items)
    return not isinstance(value, ObjectVariable)


@table.model(logging.Logger._log)
def _log(
    t: Tracer, self: Variable, /, level: Variable, msg: Variable, args: Variable, **options: Variable
) -> None:
    if any(operators.truth(t, options.get(name, NONE)) for name in ("exc_info", "stack_info")):
        raise Unsupported("A log record asks for a traceback, which a trace does not have.")
    frame = t.thread.frame
    while frame is not None and frame.caller is not None and frame.code.real.co_filename == logging.__file__:
        frame = frame.caller
    assert frame is not None
    beyond = folding.scalar(t, options.get("stacklevel", _ONE)) - 1
    while beyond > 0 and frame.caller is not None:
        frame, beyond = frame.caller, beyond - 1
    if not (_as_it_is_now(t, msg) and _as_it_is_now(t, args)):
        msg, args = calls.call_real(t, _formatted, msg, args), TupleVariable(tuple, ())
    t.heap.final_checks.append(lambda: _require_no_changes(t, self))
    extra = options.get("extra", NONE)
    if not operators.is_none(extra):
        extra = calls.call_real(t, dict, extra)
        require_as_it_is_now(t, extra, "A value in the `extra` of a log record")
    place = frame.location()
    where = map(ConstantVariable, (place.file, place.line, place.code.co_name, beyond))
    defer(t, f"log to {self.source}", _emit, self, level, msg, args, extra, *where, is_notice=True)


def _formatted(message: Any, args: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], Mapping) and args[0]:
        args = args[0]
    return str(message) % args if args else str(message)


@table.model(logging.getLogger)
def _get_logger(t: Tracer, /, name: Variable = NONE) -> Variable:
    return reads.query(t, logging.getLogger, folding.scalar(t, name))
