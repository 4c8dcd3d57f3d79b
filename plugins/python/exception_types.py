"""Models of the built-in exception classes, and of `sys.exception` and `sys.exc_info`."""

from __future__ import annotations

import builtins
import functools
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

from ...core.errors import Unsupported
from ...core.heap import reads
from ...core.heap.writes import write_slot
from ...core.model_tables import Field, ModelTable
from ...core.protocol import attributes, calls, classes, exceptions, folding, iteration, operators
from ...core.protocol.exceptions import ARGS, CAUSE, CONTEXT, SUPPRESS, TRACEBACK
from ...core.tracer import Tracer
from ...variables import ConstantVariable, ObjectVariable, TupleVariable, Variable
from ...variables.values import NONE

table = ModelTable()

_FORGETFUL = ImportError, AttributeError, NameError  # `__init__` clears the fields that it is not given.


def _fill_special_fields(
    t: Tracer, exception: ObjectVariable, base: type, args: Sequence[Variable], kwargs: dict[str, Variable]
) -> None:
    """Set an exception's `args` and C fields, such as `errno`, by copying them from a real `base` instance.

    The real class is called with the same arguments, so CPython parses them.
    """
    bridge = folding.Bridge(t)
    real = bridge.run(
        type("Parsed", (base,), {}),
        *map(bridge.over, args),
        **{name: bridge.over(arg) for name, arg in kwargs.items()},
    )
    write_slot(t, exception, ARGS, bridge.back(real.args))
    for field in exceptions.special_fields(base):
        if field.__get__(real) is not None:
            write_slot(t, exception, field, bridge.back(field.__get__(real)))
        elif issubclass(base, _FORGETFUL):
            _forget(t, exception, field)


def _forget(t: Tracer, exception: ObjectVariable, field: Any) -> None:
    """Reset a C field of an exception to None, unless the exception is new and the field was never set.

    From Python 3.15, `repr` tells a field that was never set from one that is None.
    """
    if exception.source is not None or field in (exception.slots or ()):
        write_slot(t, exception, field, NONE)


def _parses_in_init(t: Tracer, cls: type) -> bool:
    """Whether an OSError class parses its arguments in `__init__` instead of `__new__`.

    It does if it overrides `__init__` but not `__new__`.
    """
    init, new = (attributes.lookup(t, cls, name) for name in ("__init__", "__new__"))
    return not isinstance(init, ConstantVariable) and isinstance(new, ConstantVariable)


def _set_special(t: Tracer, self: ObjectVariable, value: Variable | None, field: Any) -> None:
    if field.__name__ in ("start", "end") and (value is None or value.cls is not int):
        raise Unsupported(f"`{field.__name__}` of a UnicodeError is set to something other than an int.")
    write_slot(t, self, field, value or NONE)


def _add_class(base: Any) -> None:
    def new(t: Tracer, cls: Variable, /, *args: Variable, **kwargs: Variable) -> Variable:
        real = classes.subtype_to_make(t, cls, base)
        if real is OSError and len(args) >= 2 and args[0].cls is int:
            real = type(OSError(folding.scalar(t, args[0]), ""))
        made = exceptions.new_exception(real, () if base is MemoryError else args)
        if issubclass(base, OSError) and not _parses_in_init(t, real):
            _fill_special_fields(t, made, classes.native_base(real), args, kwargs)
        return made

    def init(t: Tracer, self: ObjectVariable, /, *args: Variable, **kwargs: Variable) -> None:
        if issubclass(base, OSError) and not _parses_in_init(t, self.cls):
            return
        if kwargs and base not in (AttributeError, NameError, ImportError, ModuleNotFoundError):
            raise exceptions.error(t, TypeError, f"{attributes.type_name(self)}() takes no keyword arguments")
        write_slot(t, self, ARGS, TupleVariable(tuple, args))
        if base is StopIteration:
            write_slot(t, self, StopIteration.value, args[0] if args else NONE)
        elif kwargs or (
            exceptions.special_fields(base)
            and not issubclass(base, AttributeError | NameError | BaseExceptionGroup)
        ):
            _fill_special_fields(t, self, base, args, kwargs)
        elif issubclass(base, _FORGETFUL):
            for field in exceptions.special_fields(base):
                _forget(t, self, field)

    def text(t: Tracer, self: ObjectVariable, /) -> Variable:
        bridge, real = folding.Bridge(t), base.__new__(base)
        for field in ARGS, *exceptions.special_fields(base):
            if (
                (value := reads.read_slot(t, self, field)) is not None
                and not operators.is_none(value)
                and field.__name__ != "obj"
            ):
                field.__set__(real, bridge.over(value))
        return bridge.back(bridge.run(str, real))

    for name, model in ("__new__", new), ("__init__", init), ("__str__", text):
        if name in vars(base) and (
            name != "__str__" or base not in (BaseException, KeyError, BaseExceptionGroup)
        ):
            table.add(vars(base)[name], model)
    for field in exceptions.special_fields(base) if not issubclass(base, BaseExceptionGroup) else ():
        table.add(
            field,
            Field(_getter(field), functools.partial(_set_special, field=field)),
        )


def _getter(field: Any) -> Callable[..., Variable]:
    return lambda t, self: reads.read_slot(t, self, field) or NONE


for _cls in vars(builtins).values():
    if isinstance(_cls, type) and issubclass(_cls, BaseException):
        _add_class(_cls)


def _add_checked_field(field: Any, accepted: Any, complaint: str) -> None:
    def set_(t: Tracer, self: ObjectVariable, value: Variable | None) -> None:
        if value is None:
            raise exceptions.error(t, TypeError, f"{field.__name__} may not be deleted")
        if not issubclass(value.cls, accepted):
            raise exceptions.error(t, TypeError, complaint)
        if field is CAUSE:
            exceptions.set_cause(t, self, value)
        else:
            write_slot(t, self, field, iteration.as_tuple(t, value) if field is ARGS else value)

    table.add(field, Field(_getter(field), set_))


_add_checked_field(ARGS, object, "")
_add_checked_field(CAUSE, BaseException | None, "exception cause must be None or derive from BaseException")
_add_checked_field(
    CONTEXT, BaseException | None, "exception context must be None or derive from BaseException"
)
_add_checked_field(SUPPRESS, bool, "attribute value type must be bool")
_add_checked_field(TRACEBACK, types.TracebackType | None, "__traceback__ must be a traceback or None")


@table.model(BaseException.with_traceback)
def _with_traceback(t: Tracer, self: ObjectVariable, value: Variable, /) -> Variable:
    table.rows[id(TRACEBACK)][1].set(t, self, value)
    return self


table.add(sys.exception, lambda t: exceptions.current(t))
# It drops the locals of finished frames, and a traced frame leaves none behind.
table.add(traceback.clear_frames, lambda t, /, tb: None)


@table.model(sys.exc_info)
def _exc_info(t: Tracer) -> Variable:
    exception = exceptions.current(t)
    if not isinstance(exception, ObjectVariable):
        return TupleVariable(tuple, (NONE, NONE, NONE))
    return TupleVariable(
        tuple,
        (attributes.class_of(t, exception), exception, reads.read_slot(t, exception, TRACEBACK) or NONE),
    )


@table.model(BaseExceptionGroup.__new__)
def _new_group(t: Tracer, cls: Any, message: Variable, members: Variable, /) -> Variable:
    real = classes.subtype_to_make(t, cls, BaseExceptionGroup)
    items = iteration.as_tuple(t, members) if issubclass(members.cls, list | tuple) else None
    samples = [item.cls for item in items.items] if items else []
    probe = [
        (Exception if issubclass(kind, Exception) else BaseException)()
        if issubclass(kind, BaseException)
        else 0
        for kind in samples
    ]
    bridge = folding.Bridge(t)
    made = bridge.run(
        ExceptionGroup if issubclass(real, Exception) else BaseExceptionGroup,
        bridge.over(message),
        probe if items else bridge.over(members),
    )
    group = exceptions.new_exception(type(made) if real is BaseExceptionGroup else real, (message, members))
    write_slot(t, group, BaseExceptionGroup.message, message)
    write_slot(t, group, BaseExceptionGroup.exceptions, items)
    return group


table.add(
    vars(BaseExceptionGroup)["__class_getitem__"],
    lambda t, cls, item, /: calls.call_real(t, types.GenericAlias, cls, item),
)


@table.polyfill(BaseExceptionGroup.__str__)
def _group_text(self: Any, /) -> str:
    count = len(self.exceptions)
    return f"{self.message} ({count} sub-exception{'s' * (count > 1)})"


@table.polyfill(BaseExceptionGroup.derive)
def _derive(self: Any, members: Any, /) -> Any:
    return BaseExceptionGroup(self.message, members)


def _partition(exception: Any, test: Any, rest_too: bool) -> tuple[Any, Any]:
    if test(exception):
        return exception, None
    if not isinstance(exception, BaseExceptionGroup):
        return None, exception
    halves = [_partition(member, test, rest_too) for member in exception.exceptions]
    return _part_of(exception, [half[0] for half in halves]), _part_of(
        exception, [half[1] for half in halves if rest_too]
    )


def _part_of(group: Any, members: list[Any]) -> Any:
    members = [member for member in members if member is not None]
    if not members:
        return None
    part = group.derive(members)
    if not isinstance(part, BaseExceptionGroup):
        raise TypeError("derive must return an instance of BaseExceptionGroup")
    part.__traceback__, part.__context__, part.__cause__ = (
        group.__traceback__,
        group.__context__,
        group.__cause__,
    )
    if hasattr(group, "__notes__"):
        part.__notes__ = list(group.__notes__)
    return part


def _as_test(condition: Any) -> Any:
    takes_any_callable = sys.version_info >= (3, 13) and not isinstance(condition, type)
    if isinstance(condition, types.FunctionType) or (takes_any_callable and callable(condition)):
        return condition
    if not all(
        isinstance(kind, type) and issubclass(kind, BaseException)
        for kind in (condition if type(condition) is tuple else [condition])
    ):
        raise TypeError("expected a function, exception type or tuple of exception types")
    return lambda exception: issubclass(type(exception), condition)


table.polyfill(BaseExceptionGroup.split)(
    lambda self, condition, /: _partition(self, _as_test(condition), True)
)
table.polyfill(BaseExceptionGroup.subgroup)(
    lambda self, condition, /: _partition(self, _as_test(condition), False)[0]
)
