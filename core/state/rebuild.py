"""Python that rebuilds Variables as real objects after the graph has run, keeping types and identities."""

from __future__ import annotations

import abc
import copy
import types
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...variables import (
    BoxedVariable,
    CellVariable,
    ClassVariable,
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    MethodVariable,
    NativeVariable,
    ObjectVariable,
    RuntimeTextVariable,
    SetVariable,
    SliceVariable,
    Source,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    UserFunctionVariable,
    Variable,
    ViewVariable,
)
from ...variables.sources import PINNED
from ...variables.values import IdVariable
from ..errors import UnsupportedValue
from ..protocol import attributes, classes, exceptions, keys
from ..tensors import inputs, numbers
from . import collections, dicts, reads
from .codegen import Writer
from .writes import changed_slots

if TYPE_CHECKING:
    from ..tensors.graph import Node
    from ..tracer import Tracer


class Builder(Writer):
    """Its code reads `out`, the graph's outputs, and `given`, outside values as they were before the call."""

    def __init__(self, t: Tracer, outputs_inputs: bool = False) -> None:
        super().__init__()
        self.outputs_inputs = (
            outputs_inputs  # Even a tensor that is only passed through goes through the graph.
        )
        self.t = t
        self.outputs: dict[Node, int] = {}
        self.given: list[tuple[Source, Any]] = []
        self._named: dict[int, tuple[str, Variable]] = {}
        # A mutable object is made empty and filled later, which allows cycles. Keys are filled before dicts.
        self._unfilled: deque[Callable[[], None]] = deque()
        self._unhashed: deque[Callable[[], None]] = deque()

    def ref(self, variable: Variable) -> str:
        """An expression for the real value. Call `flush` before anything looks inside it."""
        named = self._named.get(id(variable))
        if named is None:
            expression = self._express(variable)
            named = self._named.setdefault(id(variable), (expression, variable))
        return named[0]

    def key(self, host_key: Any) -> str:
        return self.ref(keys.key_variable(host_key))

    def refs(self, variables: Any) -> str:
        return "".join([self.ref(variable) + ", " for variable in variables])

    def flush(self) -> None:
        while self._unfilled or self._unhashed:
            (self._unfilled or self._unhashed).popleft()()

    def call(self, function: Any, *arguments: str) -> str:
        return f"{self.literal(function)}({', '.join(arguments)})"

    def _output(self, node: Node) -> str:
        return f"out[{self.outputs.setdefault(self.t.graph.local(node), len(self.outputs))}]"

    def _given(self, source: Source, value: Any) -> str:
        self.given.append((source, value))
        return f"given[{len(self.given) - 1}]"

    def _express(self, variable: Variable) -> str:
        source = variable.source
        if self.outputs_inputs and isinstance(variable, TensorVariable):
            inputs.meta_of(self.t, variable)
            return self._output(variable.node)
        if source is not None and source.form is PINNED:
            convert = self.t.plugins.kind(variable.cls).convert
            return self.literal(convert(source.key) if convert else source.key)
        if isinstance(variable, SymNumberVariable):
            if variable.hint is None or self.t.options.whole:
                return self._output(numbers.node_of(self.t, variable))
            return self._given(numbers.source_of(self.t, variable), variable.hint)
        if source is not None:
            return self._given(source, reads.current_value(variable))
        if isinstance(variable, IdVariable):
            return f"id({self.ref(variable.target)})"
        if isinstance(variable, ConstantVariable):
            return self.literal(variable.value)
        if isinstance(variable, RuntimeTextVariable):
            return self._output(variable.node)
        if isinstance(variable, SliceVariable):
            return f"slice({self.refs(variable.parts)})"
        assert isinstance(variable, ObjectVariable)
        holder = self.t.memo.get(("holder", variable))
        if (
            holder is not None
        ):  # It cannot be given another `__dict__`, so this has to be the one it is born with.
            return f"{self.ref(holder)}.__dict__"
        expression = self._create(variable)
        if id(variable) in self._named:  # A class, reached again through its own bases or metaclass.
            return self._named[id(variable)][0]
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        self._unfilled.append(lambda: self._fill(name, variable))
        convert = self.t.plugins.kind(variable.cls).convert
        if convert is not None:
            self._named[id(variable)] = name, variable
            self.flush()
            self.lines.append(f"{name} = {self.call(convert, name)}")
        return name

    def _class(self, variable: Variable) -> str:
        return self.ref(attributes.class_of(self.t, variable))

    def _create(self, variable: ObjectVariable) -> str:
        t, cls = self.t, variable.cls
        if isinstance(variable, TensorVariable):
            return self._output(variable.node)
        if cls is tuple:
            return f"({self.refs(variable.items)})"  # type: ignore[attr-defined]
        if cls is list or cls is dict:
            return "[]" if cls is list else "{}"
        recipe = t.plugins.kind(cls).rebuild
        if recipe is not None:
            maker, arguments = recipe(t, variable)
            listed = self.refs(arguments)
            self.flush()
            return self.call(maker, listed)
        if isinstance(variable, NativeVariable):
            return self.call(copy.copy, self.literal(variable.value))
        if isinstance(variable, ClassVariable):
            return self._create_class(variable)
        if isinstance(variable, UserFunctionVariable):
            parts = self.literal(variable.code.real), self.ref(variable.globals), "None, None"
            return self.call(types.FunctionType, *parts, f"({self.refs(variable.closure)}) or None")
        if isinstance(variable, MethodVariable):
            function, receiver = self.ref(variable.function), self.ref(variable.receiver)
            if cls is types.MethodType:
                return self.call(cls, function, receiver)
            by_class = variable.function.cls is types.ClassMethodDescriptorType
            return f"{function}.__get__({'None, ' * by_class}{receiver})"
        if isinstance(variable, ViewVariable):
            if cls is types.MappingProxyType:
                return self.call(cls, self.ref(variable.mapping))
            family, _, part = cls.__name__.partition("_")
            return self.call(
                getattr(dict if family == "dict" else OrderedDict, part), self.ref(variable.mapping)
            )
        return self._allocate(variable, classes.native_base(cls))

    def _allocate(self, variable: ObjectVariable, base: Any) -> str:
        contents = ""
        if isinstance(variable, TupleVariable):
            contents = f"({self.refs(variable.items)})"
        elif isinstance(variable, BoxedVariable) and base in reads.BOXED:
            contents = self.ref(variable.payload)
        elif isinstance(variable, SetVariable) and base is frozenset:
            contents = f"[{self.refs(map(keys.key_variable, variable.members))}]"
            self.flush()
        elif issubclass(base, BaseExceptionGroup):
            contents = self.refs(
                [(variable.slots or {})[base.message], (variable.slots or {})[base.exceptions]]
            )
        elif not (
            issubclass(base, _EMPTY_AT_FIRST) or base in (object, types.SimpleNamespace, types.CellType)
        ):
            reason = f"A {variable.cls.__name__} that was made in the trace cannot leave it."
            raise UnsupportedValue(
                reason, "Turn it into a list, or make it outside." if hasattr(base, "__next__") else None
            )
        return self.call(base.__new__, self._class(variable), contents)

    def _create_class(self, cls: ClassVariable) -> str:
        for base in (cls.mro or [])[1:-1]:
            if dicts.contains(self.t, base.dict, "__init_subclass__"):  # type: ignore[arg-type]
                raise UnsupportedValue(
                    f"The class `{cls.real.__name__}` cannot leave the trace: a base would be told twice."
                )
        if issubclass(cls.cls, abc.ABCMeta) or dicts.contains(self.t, cls.dict, "_abc_impl"):  # type: ignore[arg-type]
            raise UnsupportedValue(f"The abstract class `{cls.real.__name__}` cannot leave the trace.")
        layout = {
            name: vars(cls.real)[name] for name in ("__slots__", "__module__") if name in vars(cls.real)
        }
        layout["__qualname__"] = cls.real.__qualname__
        parts = (
            self._class(cls),
            self.literal(cls.real.__name__),
            f"({self.refs(cls.bases)})",
            self.literal(layout),
        )
        return self.call(type.__new__, *parts)

    def _fill(self, name: str, variable: ObjectVariable) -> None:
        emit = self.lines.append
        if isinstance(variable, ListVariable):
            items = f"[{self.refs(variable.items)}]"
            if issubclass(variable.cls, deque):
                emit(self.call(deque.__init__, name, items, self.literal(variable.items.maxlen)))
            elif variable.items:
                emit(f"list.extend({name}, {items})")
        elif isinstance(variable, ConstDictVariable | SetVariable) and not issubclass(
            variable.cls, frozenset
        ):
            self._unhashed.append(lambda: self._fill_hashed(name, variable))
        elif isinstance(variable, CellVariable) and variable.content is not None:
            emit(f"{name}.cell_contents = {self.ref(variable.content)}")
        if self.t.plugins.kind(variable.cls).rebuild is None:
            for field, value in changed_slots(self.t, variable).items():
                self.set_slot(name, variable, field, value)
        if isinstance(variable, ClassVariable):
            for key, value in variable.dict.entries.items():  # type: ignore[union-attr]
                if key not in vars(variable.real) or value.cls not in _LAYOUT_FIELDS:
                    emit(self.call(type.__setattr__, name, self.key(key), self.ref(value)))
        elif variable.dict is not None and (variable.dict.entries or id(variable.dict) in self._named):
            self._fill_namespace(name, variable.cls, variable.dict)

    def _fill_namespace(self, name: str, cls: type, namespace: ConstDictVariable) -> None:
        if issubclass(cls, types.SimpleNamespace):
            self._fill_hashed(f"{name}.__dict__", namespace)
        elif namespace.source is None and id(namespace) not in self._named:
            self._named[id(namespace)] = f"{name}_dict", namespace
            self.lines.append(f"{name}_dict = object.__getattribute__({name}, '__dict__')")
            self._fill_hashed(f"{name}_dict", namespace)
        else:
            self.lines.append(f"object.__setattr__({name}, '__dict__', {self.ref(namespace)})")

    def _fill_hashed(self, name: str, variable: ConstDictVariable | SetVariable) -> None:
        if isinstance(variable, SetVariable):
            rows = [f"set.add({name}, {self.key(key)})" for key in collections.members_of(self.t, variable)]
            host_keys: Any = variable.members
        else:
            rows = [self.store(name, variable, key, value) for key, value in variable.entries.items()]
            host_keys = variable.entries
        if any(type(key) is not str for key in host_keys):
            while self._unfilled:
                self._unfilled.popleft()()
        self.lines += rows

    def store(self, name: str, mapping: ConstDictVariable, key: Any, value: Variable) -> str:
        if mapping.cls is dict:
            return f"{name}[{self.key(key)}] = {self.ref(value)}"
        return self.call(dict_base(mapping).__setitem__, name, self.key(key), self.ref(value))

    def set_slot(self, name: str, variable: ObjectVariable, field: Any, value: Variable) -> None:
        if (
            field is exceptions.TRACEBACK
            and value.source is None
            or field.__name__ == "__dict__"
            and variable.source is None
        ):
            return
        if issubclass(variable.cls, BaseExceptionGroup) and field.__name__ in ("message", "exceptions"):
            return
        if field is exceptions.CAUSE and variable.source is None and value.cls is types.NoneType:
            return
        if getattr(field, "set", True) is None or getattr(field, "__objclass__", None) in (
            staticmethod,
            classmethod,
            property,
        ):
            raise UnsupportedValue(f"The {field.__name__} of a {variable.cls.__name__} is left changed.")
        self.lines.append(f"{self.literal(field)}.__set__({name}, {self.ref(value)})")


_EMPTY_AT_FIRST = list, deque, dict, set, BaseException
_LAYOUT_FIELDS = types.GetSetDescriptorType, types.MemberDescriptorType


def dict_base(mapping: ConstDictVariable) -> Any:
    return OrderedDict if issubclass(mapping.cls, OrderedDict) else dict
