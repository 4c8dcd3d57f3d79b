"""All reads of outside state: each turns a real value into a Variable, and guards it in the same step."""

from __future__ import annotations

import gc
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from ...variables import (
    BoxedVariable,
    CellVariable,
    ClassVariable,
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    MethodVariable,
    ObjectVariable,
    SetVariable,
    SliceVariable,
    Source,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    UserFunctionVariable,
    Variable,
    ViewVariable,
    sources,
)
from ...variables.sources import ATTRIBUTE, ITEM, PINNED, called, pinned
from ...variables.values import (
    ABSENT,
    BY_IDENTITY,
    BY_VALUE,
    FALSE,
    NONE,
    TRUE,
    UNREAD,
    IdVariable,
    UnreadConstant,
)
from .. import _torch
from ..errors import Unsupported
from ..ir.guards import EQUALS, IS, LENGTH, TYPE
from .identity import require_known_identity

if TYPE_CHECKING:
    from ..tracer import Tracer

V = TypeVar("V", bound=ObjectVariable)
IMMUTABLE_TYPE, HEAP_TYPE = 1 << 8, 1 << 9

BOXED = int, float, str, bytes, complex
_UNBOX: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
    bytes: bytes.__bytes__,
    complex: complex.__complex__,
}
# From 3.15, what a name holds until the module that it comes from has been imported.
LAZY_IMPORT: Any = getattr(types, "LazyImportType", None)
_DICT_VIEWS = {
    type(getattr(cls(), part)()) for cls in (dict, OrderedDict) for part in ("keys", "values", "items")
}


def is_immutable(cls: type) -> bool:
    flags = cls.__flags__
    return bool(flags & IMMUTABLE_TYPE or not flags & HEAP_TYPE)


def read(t: Tracer, value: Any, source: Source) -> Variable:
    """The Variable for the outside `value` found at `source`, with the guards that it needs."""
    if value is None or value is True or value is False:
        t.guards.add(source, IS, value)
        return NONE if value is None else TRUE if value else FALSE
    known = t.heap.outside.get(id(value))
    if known is not None:
        first = known.source
        if source.form is not PINNED:
            t.guards.add(source, IS, value if first.form is PINNED else first)  # type: ignore[union-attr]
        elif first.form is not PINNED:  # type: ignore[union-attr]
            pin(t, known)
        return known
    cls = type(value)
    reader = _READERS.get(id(cls))
    return reader(t, value, source) if reader else _read_instance(t, value, source)


def read_items(t: Tracer, values: Sequence[Any], source: Source) -> list[Variable]:
    """Read the items of an outside sequence as Variables, checking the trace's limits during a long one."""
    t.check_size(len(values))
    items = []
    for index, value in enumerate(values):
        if index & 1023 == 1023:
            t.check_progress()
        items.append(read(t, value, Source(ITEM, source, index)))
    return items


def read_fixed(t: Tracer, value: Any) -> Variable:
    """The Variable for an object that is the same in every call, so that no Source is needed to find it."""
    cls = type(value)
    if type(cls) is type and (cls in BY_IDENTITY or cls in BY_VALUE):
        return NONE if value is None else ConstantVariable(value)
    return read(t, value, pinned(value))


def query(t: Tracer, function: Callable[..., Any], *args: Any) -> Variable:
    """Call `function(*args)` now, and return the result as an outside Variable.

    Guards call it again before every cached call, so it must only read. Arguments are outside Variables or
    constants.
    """
    args = tuple(map(_as_operand, args))
    key = function, *[(type(arg), arg) for arg in args]
    if key not in t.heap.queries:
        source = called(function, *[arg.source if isinstance(arg, Variable) else arg for arg in args])
        try:
            value = function(*[current_value(arg) if isinstance(arg, Variable) else arg for arg in args])
        except Exception as error:
            raise Unsupported(f"`{source}` raises {type(error).__name__}: {error}") from None
        t.heap.queries[key] = read(t, value, source)
    return t.heap.queries[key]


def _as_operand(arg: Any) -> Any:
    if not isinstance(arg, Variable) or arg.source is not None:
        return arg
    if isinstance(arg, ConstantVariable):
        return arg.value
    raise Unsupported(f"A guard cannot look at a {arg.cls.__name__} that the call has made.")


def current_value(variable: Any) -> Any:
    """The real value of an outside Variable in this call. Nothing may be decided from it without a guard."""
    if isinstance(variable, ObjectVariable):
        return variable.real
    if isinstance(variable, SymNumberVariable):
        return variable.hint
    if isinstance(variable, SliceVariable):
        return slice(*map(current_value, variable.parts))
    return variable.value if type(variable) is ConstantVariable else variable.unread[0]


def pin(t: Tracer, variable: ObjectVariable) -> Any:
    """Guard that an outside Variable is this very object in every call, and return the real object."""
    assert variable.source is not None
    if variable.source.form is not PINNED:
        t.guards.add(variable.source, IS, variable.real)
    return variable.real


def address_of(t: Tracer, variable: Variable) -> Variable:
    if isinstance(variable, ConstantVariable):
        return ConstantVariable(id(variable.value))
    if not isinstance(variable, ObjectVariable):
        t.heap.addressed.append(variable)
        return ConstantVariable(id(variable))
    if variable.source is not None and variable.source.form is PINNED:
        return ConstantVariable(id(variable.real))

    t.heap.identified.add(variable)

    def guard(target: Variable, address: int) -> None:
        t.heap.addressed.append(target)
        if target.source is not None:
            t.guards.add(called(id, target.source), EQUALS, address)

    return IdVariable(variable, id(variable if variable.source is None else variable.real), guard)


def adopt(t: Tracer, variable: V, value: Any, source: Source) -> V:
    variable.source, variable.real, variable.born = source, value, 0
    t.heap.outside[id(value)] = variable
    return variable


def class_variable(t: Tracer, cls: type) -> ClassVariable:
    """The Variable for a class that is already certain, such as the guarded type of an instance."""
    known = t.heap.classes.get(id(cls))
    if known is None:
        source = pinned(cls)
        known = t.heap.classes[id(cls)] = adopt(t, ClassVariable(type(cls)), cls, source)
        namespace = behind(type.__dict__["__dict__"].__get__(cls))
        known.dict = read_namespace(t, namespace, Source(sources.CLASS_DICT, source, namespace))
        known.dict.owner, known.dict.fixed = known, is_immutable(cls) or _is_ours(namespace.get("__module__"))
    return known


def _is_ours(module_name: object) -> bool:
    return type(module_name) is str and module_name.startswith(("treetrace.plugins.", "treetrace.core."))


def is_stand_in(cls: type) -> bool:
    return _is_ours(cls.__module__)


def behind(view: Any) -> Any:
    """The mapping that a dict view or a mappingproxy wraps."""
    return gc.get_referents(view)[0]


def read_namespace(t: Tracer, namespace: dict[str, Any], source: Source) -> ConstDictVariable:
    known = t.heap.outside.get(id(namespace))
    if isinstance(known, ConstDictVariable):
        pin(t, known) if known.source.form not in _CERTAIN else None  # type: ignore[union-attr]
        return known
    return adopt(t, ConstDictVariable(type(namespace), {}, False), namespace, source)


_CERTAIN = PINNED, sources.GLOBALS, sources.CLASS_DICT


def read_globals(t: Tracer, function: Any) -> tuple[ConstDictVariable, ConstDictVariable]:
    """The Variables for the globals and the builtins of a real function."""
    namespaces = function.__globals__, function.__builtins__
    if not _is_ours(namespaces[0].get("__name__")):
        first, second = (
            read_namespace(t, names, Source(sources.GLOBALS, None, names)) for names in namespaces
        )
        return first, second
    for names in namespaces:
        if id(names) not in t.heap.fixed_namespaces:
            variable = t.heap.fixed_namespaces[id(names)] = ConstDictVariable(dict, {}, False, fixed=True)
            variable.source, variable.real, variable.born = pinned(names), names, 0
    return t.heap.fixed_namespaces[id(namespaces[0])], t.heap.fixed_namespaces[id(namespaces[1])]


def instance_dict(t: Tracer, obj: ObjectVariable) -> ConstDictVariable | None:
    """The `__dict__` of an object, or None if its type gives it none."""
    if obj.dict is None:
        cls = obj.cls
        if not (cls.__dictoffset__ or issubclass(cls, threading.local)):
            return None
        if obj.source is None:
            require_known_identity(obj)
            obj.dict = ConstDictVariable(dict, {})
            obj.dict.born = obj.born
            if issubclass(cls, types.SimpleNamespace):
                obj.dict.holder = obj
        else:
            plain = type(cls.__getattribute__) is types.WrapperDescriptorType
            source = Source(sources.INSTANCE_DICT if plain else sources.RAW_INSTANCE_DICT, obj.source)
            try:
                namespace = obj.real.__dict__ if plain else object.__getattribute__(obj.real, "__dict__")
            except AttributeError:
                raise Unsupported(f"A {cls.__name__} keeps its attributes where only C sees them.") from None
            if type(namespace) is dict and id(namespace) not in t.heap.outside:
                obj.dict = adopt(t, ConstDictVariable(dict, {}, False), namespace, source)
            else:
                obj.dict = read(t, namespace, source)  # type: ignore[assignment]
    return obj.dict


def is_filled(field: Any, obj: object) -> bool:
    try:
        field.__get__(obj)
    except (AttributeError, ValueError):
        return False
    return True


def read_slot(t: Tracer, obj: ObjectVariable, field: Any) -> Variable | None:
    """The value of a C-level field, or None if it is unset. `field` is its descriptor."""
    if obj.slots is None:
        obj.slots = {}
    found = obj.slots.get(field)
    if found is None and obj.source is None:
        require_known_identity(obj)
    elif found is None:
        if is_filled(field, obj.real):
            found = read(t, field.__get__(obj.real), Source(sources.FIELD, obj.source, field))
        else:
            t.guards.add(called(is_filled, field, obj.source), IS, False)
            found = ABSENT
        obj.slots[field] = found
    return None if found is ABSENT else found


_CELL_CONTENTS = types.CellType.cell_contents


def read_cell(t: Tracer, cell: CellVariable) -> Variable | None:
    if cell.content is UNREAD:
        if is_filled(_CELL_CONTENTS, cell.real):
            cell.content = read(t, cell.real.cell_contents, Source(sources.CONTENTS, cell.source))
        else:
            t.guards.add(called(is_filled, _CELL_CONTENTS, cell.source), IS, False)
            cell.content = None
        cell.original = cell.content
    return cell.content


def _read_value(t: Tracer, value: Any, source: Source) -> Variable:
    t.guards.add(source, TYPE, type(value))
    return UnreadConstant(value, source, t.guards.fix_value)


def _read_number(t: Tracer, value: Any, source: Source) -> Variable:
    t.guards.add(source, TYPE, type(value))
    policy = t.options.policy
    if policy.varies and policy.number_is_symbolic(source, value):
        return t.symbolic_input(value, source)
    return UnreadConstant(value, source, t.guards.fix_value)


def _read_identity(t: Tracer, value: Any, source: Source) -> Variable:
    t.guards.add(source, IS, value)
    return ConstantVariable(value)


def _read_builtin(t: Tracer, value: Any, source: Source) -> Variable:
    """Read an outside C function. A bound one is split into descriptor and receiver, which is read too."""
    receiver = value.__self__
    if receiver is not None and type(receiver) is not types.ModuleType:
        classes = type(receiver).__mro__ + (receiver.__mro__ if isinstance(receiver, type) else ())
        for descriptor in [cast(Any, vars(cls).get(value.__name__)) for cls in classes]:
            if type(descriptor) is types.ClassMethodDescriptorType and isinstance(receiver, type):
                bound = descriptor.__get__(None, receiver)
            elif type(descriptor) in (types.MethodDescriptorType, types.WrapperDescriptorType):
                bound = isinstance(receiver, descriptor.__objclass__) and descriptor.__get__(
                    receiver, type(receiver)
                )
            else:
                continue
            if bound == value and (t.plugins.model(descriptor).value or not t.plugins.model(value).value):
                t.guards.add(source, TYPE, type(value))
                t.guards.add(Source(ATTRIBUTE, source, "__name__"), EQUALS, value.__name__)
                inner = read(t, receiver, Source(ATTRIBUTE, source, "__self__"))
                return adopt(
                    t, MethodVariable(type(value), ConstantVariable(descriptor), inner), value, source
                )
    return _read_identity(t, value, source)


def _read_method(t: Tracer, value: Any, source: Source) -> Variable:
    t.guards.add(source, TYPE, types.MethodType)
    function = read(t, value.__func__, Source(ATTRIBUTE, source, "__func__"))
    receiver = read(
        t,
        value.__self__,
        Source(ATTRIBUTE, source, "__self__", "self" if source.form is sources.ROOT else None),
    )
    return adopt(t, MethodVariable(types.MethodType, function, receiver), value, source)


def _read_slice(t: Tracer, value: slice, source: Source) -> Variable:
    t.guards.add(source, TYPE, slice)
    start, stop, step = (
        read(t, getattr(value, name), Source(ATTRIBUTE, source, name)) for name in ("start", "stop", "step")
    )
    variable = SliceVariable(slice, (start, stop, step))
    variable.source = source
    return variable


def _read_tuple(t: Tracer, value: Any, source: Source) -> Variable:
    cls = type(value)
    t.guards.add(source, TYPE, cls)
    variable = TupleVariable(cls, ())
    variable.source, variable.real, variable.born = source, value, 0
    # Equal tuples are shared at the compiler's whim, so only a subclass's identity is tracked.
    t.heap.outside[id(variable if cls is tuple else value)] = variable
    if cls is not tuple:
        value, source = [*tuple.__iter__(value)], Source(_TUPLE_ITEMS, source)
    t.guards.add(source, LENGTH, len(value))
    variable.items = tuple(read_items(t, value, source))
    return variable


_TUPLE_ITEMS = sources.Form("[*tuple.__iter__({0})]", "{0}")


def _read_dict(t: Tracer, value: Any, source: Source) -> Variable:
    cls = type(value)
    t.guards.add(source, TYPE, cls)
    variable = t.heap.outside[id(value)] = ConstDictVariable(cls, {}, False)
    variable.source, variable.real, variable.born = source, value, 0
    return variable


def _read_view(t: Tracer, value: Any, source: Source) -> Variable:
    t.guards.add(source, TYPE, type(value))
    mapping = read(t, behind(value), called(behind, source))
    return adopt(t, ViewVariable(type(value), mapping), value, source)


def _read_instance(t: Tracer, value: Any, source: Source) -> Variable:
    cls = type(value)
    if issubclass(cls, type):
        t.guards.add(source, IS, value)
        return class_variable(t, value)
    kind = t.plugins.kind(cls)
    if kind.constant:
        return _read_identity(t, value, source) if kind.pinned else _read_value(t, value, source)
    if kind.pinned or issubclass(cls, types.ModuleType):
        t.guards.add(source, IS, value)
        source = pinned(value)
    if kind.read is None and issubclass(cls, _CONTAINERS):
        return _read_container(t, value, source)
    t.guards.add(source, TYPE, cls)
    variable = kind.read(t, value, source) if kind.read else kind.variable(cls)
    is_new = isinstance(variable, ObjectVariable) and variable.source is None
    return adopt(t, variable, value, source) if is_new else variable  # type: ignore[type-var]


_CONTAINERS = torch.Tensor, dict, tuple, list, deque, set, frozenset, *BOXED


def _read_container(t: Tracer, value: Any, source: Source) -> Variable:
    cls = type(value)
    if issubclass(cls, dict):
        return _read_dict(t, value, source)
    if issubclass(cls, tuple):
        return _read_tuple(t, value, source)
    t.guards.add(source, TYPE, cls)
    variable: ObjectVariable
    if t.options.exporting and cls is _torch.FakeTensor:  # A program needs no data.
        variable = TensorVariable(
            torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else torch.Tensor
        )
    elif issubclass(cls, torch.Tensor):
        variable = TensorVariable(cls)
    elif issubclass(cls, list | deque):
        variable = ListVariable(cls, None)
    elif issubclass(cls, set | frozenset):
        variable = SetVariable(cls, None)
    else:
        unbox = next(_UNBOX[base] for base in BOXED if issubclass(cls, base))
        variable = BoxedVariable(cls, UnreadConstant(unbox(value), called(unbox, source), t.guards.fix_value))
    return adopt(t, variable, value, source)


def _refuse(t: Tracer, value: Any, source: Source) -> Variable:
    raise Unsupported(f"`{source}` is a {type(value).__name__} object that was made outside the trace.")


def _reader_of(make: Callable[[type], ObjectVariable]) -> Callable[[Tracer, Any, Source], Variable]:
    def read_object(t: Tracer, value: Any, source: Source) -> Variable:
        cls = type(value)
        t.guards.add(source, TYPE, cls)
        variable = t.heap.outside[id(value)] = make(cls)
        variable.source, variable.real, variable.born = source, value, 0
        return variable

    return read_object


_READERS: dict[int, Callable[[Tracer, Any, Source], Variable]] = {
    id(cls): reader
    for classes, reader in [
        (BY_VALUE, _read_value),
        (BY_IDENTITY, _read_identity),
        ((int, float), _read_number),
        ((types.BuiltinFunctionType, types.MethodWrapperType), _read_builtin),
        ((types.MethodType,), _read_method),
        ((slice,), _read_slice),
        ((super, LAZY_IMPORT), _refuse),
        ((tuple,), _read_tuple),
        ((dict, OrderedDict), _read_dict),
        ((types.MappingProxyType, *_DICT_VIEWS), _read_view),
        ((torch.Tensor, torch.nn.Parameter), _reader_of(TensorVariable)),
        ((types.FunctionType,), _reader_of(UserFunctionVariable)),
        ((types.CellType,), _reader_of(lambda cls: CellVariable(cls, UNREAD))),
    ]
    for cls in classes
}
