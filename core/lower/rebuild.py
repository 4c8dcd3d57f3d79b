"""Python that rebuilds Variables as real objects after the graph has run, keeping types and identities."""

from __future__ import annotations

import abc
import contextlib
import copy
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

from ...variables import (
    BoxedVariable,
    CellVariable,
    ChoiceVariable,
    ClassVariable,
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    MethodVariable,
    NativeVariable,
    ObjectVariable,
    OpaqueVariable,
    SetVariable,
    SliceVariable,
    Source,
    SymNumberVariable,
    TensorVariable,
    TracebackVariable,
    TupleVariable,
    UnknownVariable,
    UserFunctionVariable,
    Variable,
    ViewVariable,
)
from ...variables.choices import Cases, Condition, alternatives, is_undecided
from ...variables.containers import Either, Part, Run
from ...variables.sources import PINNED
from ...variables.values import ABSENT, NONE, IdVariable
from .. import tracebacks
from ..bytecode import frames
from ..errors import Unsupported, UnsupportedValue
from ..heap import arrays, images, reads
from ..heap.writes import changed_slots
from ..ir.graph import Node
from ..protocol import attributes, classes, collections, dicts, exceptions, keys
from ..runtime.codegen import Writer
from ..sizes import formulas
from ..tables import VariableKind
from ..tensors import inputs

if TYPE_CHECKING:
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
        self._arrays: list[Any] = []
        self._converting = 0
        self._conditions: dict[tuple[Condition, ...], str] = {}
        self._named: dict[int, tuple[str, Variable]] = {}
        # A mutable object is made empty and filled later, which allows cycles. Keys are filled before dicts.
        self._unfilled: deque[Callable[[], None]] = deque()
        self._unhashed: deque[Callable[[], None]] = deque()

    def ref(self, variable: Variable) -> str:
        """An expression for the real value. Call `flush` before anything looks inside it."""
        named = self._named.get(id(variable))
        if named is None:
            try:
                expression = self._express(variable)
            except Unsupported as refusal:
                refusal._born = refusal._born or (
                    0 if type(variable) is ChoiceVariable else getattr(variable, "born", 0)
                )
                raise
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

    def _assign(self, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def under(self, when: tuple[Condition, ...], statement: str) -> str:
        """`statement`, for the calls in which each of `when` holds."""
        holds = ""
        for count, condition in enumerate(when, 1):
            if when[:count] not in self._conditions:
                test = "not " * (not condition.truth) + self.ref(condition.test)
                self._conditions[when[:count]] = self._assign(f"{holds} and {test}" if holds else test)
            holds = self._conditions[when[:count]]
        return f"if {holds}: {statement}" if holds else statement

    def do(self, when: tuple[Condition, ...], statement: str) -> None:
        self.lines.append(self.under(when, statement))

    def _select(self, test: Variable, if_true: str, if_false: str) -> str:
        """Both have been built, one of them from stand-ins."""
        return self._assign(f"{if_true} if {self.ref(test)} else {if_false}")

    def items(self, parts: Iterable[Part]) -> str:
        """A list display."""

        def spell(part: Part) -> str:
            if type(part) is Either:
                return "*" + self._select(part.test, self.items(part.if_true), self.items(part.if_false))
            return "*" + self.ref(part.items) if type(part) is Run else self.ref(cast(Variable, part))

        return f"[{', '.join(map(spell, parts))}]"

    def _output(self, node: Node) -> str:
        return f"out[{self.outputs.setdefault(self.t.recording.graph.local(node), len(self.outputs))}]"

    def _given(self, source: Source, value: Any) -> str:
        self.given.append((source, value))
        return f"given[{len(self.given) - 1}]"

    def place_of(self, outside: ObjectVariable) -> int:
        """Where in `given` a call finds an outside object."""
        self._given(cast(Source, outside.source), outside.real)
        return len(self.given) - 1

    def _express(self, variable: Variable) -> str:
        source = variable.source
        if is_undecided(variable):
            return self._undecided(variable)
        if self.outputs_inputs and isinstance(variable, TensorVariable):
            inputs.meta_of(self.t, variable)
            return self._output(variable.node)
        if source is not None and source.form is PINNED:
            convert = self.t.plugins.kind(variable.cls).convert
            return self.literal(convert(source.key) if convert else source.key)
        if isinstance(variable, SymNumberVariable):
            if variable.hint is None or self.t.options.standalone:
                return self._output(formulas.node_of(self.t, variable))
            return self._given(formulas.source_of(self.t, variable), variable.hint)
        if source is not None:
            return self._given(source, reads.current_value(variable))
        if isinstance(variable, IdVariable):
            return f"id({self.ref(variable.target)})"
        if isinstance(variable, ConstantVariable):
            if variable.cls is int and variable.value in self.t.heap.made_up_hashes:
                raise UnsupportedValue("The hash of an object that was made in the trace cannot leave it.")
            return self.literal(variable.value)
        if isinstance(variable, OpaqueVariable):
            return self._output(variable.node)
        if isinstance(variable, UnknownVariable):
            raise variable.refusal
        if isinstance(variable, SliceVariable):
            return f"slice({self.refs(variable.parts)})"
        assert isinstance(variable, ObjectVariable)
        if isinstance(variable, ConstDictVariable) and variable.holder is not None:
            return f"{self.ref(variable.holder)}.__dict__"
        expression = self._create(variable)
        if id(variable) in self._named:  # A class, reached again through its own bases or metaclass.
            return self._named[id(variable)][0]
        name = self._assign(expression)
        convert = self.t.plugins.kind(variable.cls).convert
        if convert is None:
            self._unfilled.append(lambda: self._fill(name, variable))
            return name
        self._named[id(variable)] = name, variable
        self.flush()
        self._converting += 1  # The stand-ins that it holds end with it.
        self._fill(name, variable)
        self.flush()
        self._converting -= 1
        self.lines.append(f"{name} = {self.call(convert, name)}")
        return name

    def _undecided(self, variable: Any) -> str:
        cases = variable.undecided
        if isinstance(cases, Exception):
            raise cases
        if type(variable) is ChoiceVariable:
            return self._select(cases.test, self.ref(cases.if_true), self.ref(cases.if_false))
        # It is made as it is in one case, and filled later for each.
        forms = {(type(variable), variable.cls) for _ in images.each_case(self.t, variable)}
        if variable.source is None and (len(forms) > 1 or forms.pop()[0] not in _FILLED_LATER):
            raise cases.refusal
        with contextlib.closing(images.each_case(self.t, variable)) as turns:
            next(turns)
            if variable.source is None and self.t.plugins.kind(variable.cls) != VariableKind():
                raise cases.refusal
            return self._express(variable)

    def _class(self, variable: Variable) -> str:
        return self.ref(attributes.class_of(self.t, variable))

    def _create(self, variable: ObjectVariable) -> str:
        t, cls = self.t, variable.cls
        if isinstance(variable, TensorVariable):
            return self._output(variable.node)
        if (
            isinstance(variable, TupleVariable)
            and isinstance(cases := variable.cases, Cases)
            and not t.options.standalone
        ):
            return self._select(cases.test, self.ref(cases.if_true), self.ref(cases.if_false))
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
        if type(variable) is BoxedVariable and isinstance(variable.payload, TensorVariable):
            return f"{self.ref(variable.payload)}.numpy()"  # Any other box around one has a recipe.
        if isinstance(variable, NativeVariable):
            if cls.__module__ == "numpy" and (view := arrays.as_outside_view(t, variable.value)):
                return self.call(view[0], self.ref(view[1]))
            if cls.__module__ == "numpy":
                self._require_own_memory(variable.value)
            return self.call(copy.copy, self.literal(variable.value))
        if isinstance(variable, ClassVariable):
            return self._create_class(variable)
        if isinstance(variable, UserFunctionVariable):
            if variable.model is not None and variable.globals is None:
                raise UnsupportedValue("A function that only works inside the trace leaves it.")
            parts = self.literal(frames.code_of(t, variable).real), self.ref(variable.globals), "None, None"
            return self.call(types.FunctionType, *parts, f"({self.refs(variable.closure)}) or None")
        if isinstance(variable, MethodVariable):
            function, receiver = self.ref(variable.function), self.ref(variable.receiver)
            if cls is types.MethodType:
                return self.call(cls, function, receiver)
            if variable.function.cls is types.ClassMethodDescriptorType:
                return f"{function}.__get__(None, {receiver})"
            return f"{function}.__get__({receiver}, type({receiver}))"  # Some crash CPython without the type.
        if isinstance(variable, ViewVariable):
            if cls is types.MappingProxyType:
                return self.call(cls, self.ref(variable.mapping))
            family, _, part = cls.__name__.partition("_")
            return self.call(
                getattr(dict if family == "dict" else OrderedDict, part), self.ref(variable.mapping)
            )
        return self._allocate(variable, classes.native_base(cls))

    def _require_own_memory(self, array: Any) -> None:
        """An array leaves as a copy."""
        others = *self._arrays, *[shared.array for shared in self.t.heap.shared_arrays]
        has_gaps = array.size > 1 and array.copy(order="K").strides != array.strides
        if (
            has_gaps
            or arrays.is_borrowed(self.t, array)
            or any(arrays.overlap(array, other) for other in others)
        ):
            raise arrays.refusal()
        self._arrays.append(array)

    def _allocate(self, variable: ObjectVariable, base: Any) -> str:
        contents = ""
        is_converted = self._converting or self.t.plugins.kind(variable.cls).convert
        if reads.is_stand_in(variable.cls) and not is_converted:
            raise UnsupportedValue("An object that the trace only stands in for cannot leave it.")
        if isinstance(variable, TupleVariable):
            contents = f"({self.refs(variable.items)})"
        elif isinstance(variable, BoxedVariable) and base in reads.BOXED:
            contents = self.ref(variable.payload)
        elif isinstance(variable, SetVariable) and base is frozenset:
            contents = f"[{self.refs(map(keys.key_variable, collections.members_of(self.t, variable)))}]"
            self.flush()
        elif issubclass(base, BaseExceptionGroup):
            contents = self.refs(
                [(variable.slots or {})[base.message], (variable.slots or {})[base.exceptions]]
            )
        elif isinstance(variable, BoxedVariable) or not (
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
        for when in images.each_case(self.t, variable):
            if isinstance(variable, ListVariable):
                items = self.items(collections.parts_of_list(self.t, variable))
                if isinstance(variable.items, deque):
                    self.do(when, self.call(deque.__init__, name, items, self.literal(variable.items.maxlen)))
                elif items != "[]":
                    self.do(when, f"list.extend({name}, {items})")
            elif isinstance(variable, CellVariable) and variable.content is not None:
                self.do(when, f"{name}.cell_contents = {self.ref(variable.content)}")
            if self.t.plugins.kind(variable.cls).rebuild is None:
                for field, value in changed_slots(variable).items():
                    self.set_slot(name, variable, field, value, when)
            cls, namespace = variable.cls, variable.dict
        if issubclass(type(variable), ConstDictVariable | SetVariable) and not issubclass(cls, frozenset):
            self._unhashed.append(lambda: self._fill_hashed(name, variable))
        if type(variable) is ClassVariable:
            for key, value in dicts.pairs(self.t, cast(ConstDictVariable, namespace)):
                if key not in vars(variable.real) or value.cls not in _LAYOUT_FIELDS:
                    self.lines.append(self.call(type.__setattr__, name, self.key(key), self.ref(value)))
        elif namespace is not None and (
            is_undecided(namespace) or namespace.entries or id(namespace) in self._named
        ):
            self._fill_namespace(name, cls, namespace)

    def _fill_namespace(self, name: str, cls: type, namespace: ConstDictVariable) -> None:
        if issubclass(cls, types.SimpleNamespace):
            self._fill_hashed(f"{name}.__dict__", namespace)
        elif namespace.source is None and id(namespace) not in self._named:
            self._named[id(namespace)] = f"{name}_dict", namespace
            self.lines.append(f"{name}_dict = object.__getattribute__({name}, '__dict__')")
            self._fill_hashed(f"{name}_dict", namespace)
        else:
            self.lines.append(f"object.__setattr__({name}, '__dict__', {self.ref(namespace)})")

    def _fill_hashed(self, name: str, variable: ObjectVariable) -> None:
        rows, by_name = [], True
        for when in images.each_case(self.t, variable):
            if isinstance(variable, SetVariable):
                members = collections.members_of(self.t, variable)
                if self.t.options.may_break and _would_be_reordered(members):
                    refusal = UnsupportedValue("A set would iterate in another order once it is rebuilt.")
                    refusal._born = variable.born
                    raise refusal
                rows += [self.under(when, f"set.add({name}, {self.key(key)})") for key in members]
            else:
                assert isinstance(variable, ConstDictVariable)
                members = images.capture(variable).entries
                for key, entry in members.items():
                    for case, value in alternatives(entry) if images.is_open(entry) else [((), entry)]:
                        if value is not None and value is not ABSENT:
                            rows.append(self.under(when + case, self.store(name, variable, key, value)))
            by_name &= all(type(key) is str for key in members)
        while self._unfilled and not by_name:
            self._unfilled.popleft()()
        self.lines += rows

    def store(self, name: str, mapping: ConstDictVariable, key: Any, value: Variable) -> str:
        if mapping.cls is dict:
            return f"{name}[{self.key(key)}] = {self.ref(value)}"
        return self.call(dict_base(mapping).__setitem__, name, self.key(key), self.ref(value))

    def set_slot(
        self, name: str, variable: ObjectVariable, field: Any, value: Variable, when: tuple[Condition, ...]
    ) -> None:
        if field is exceptions.TRACEBACK and value.source is None:
            if type(value) is TracebackVariable and value.location is not None:
                traceback = self.call(tracebacks.traceback_to, self.literal(value.location))
                self.do(when, f"{self.literal(field)}.__set__({name}, {traceback})")
            return
        if field.__name__ == "__dict__" and variable.source is None:
            return
        if issubclass(variable.cls, BaseExceptionGroup) and field.__name__ in ("message", "exceptions"):
            return
        if field is exceptions.CAUSE and variable.source is None and value is NONE:
            return
        if getattr(field, "set", True) is None or getattr(field, "__objclass__", None) in (
            staticmethod,
            classmethod,
            property,
        ):
            raise UnsupportedValue(f"The {field.__name__} of a {variable.cls.__name__} is left changed.")
        self.do(when, f"{self.literal(field)}.__set__({name}, {self.ref(value)})")


_FILLED_LATER = ObjectVariable, ListVariable, ConstDictVariable, SetVariable, CellVariable, TensorVariable
_EMPTY_AT_FIRST = list, deque, dict, set, BaseException
_LAYOUT_FIELDS = types.GetSetDescriptorType, types.MemberDescriptorType


def dict_base(mapping: ConstDictVariable) -> Any:
    return OrderedDict if issubclass(mapping.cls, OrderedDict) else dict


def _would_be_reordered(members: Any) -> bool:
    return all(type(key) in (int, str) for key in members) and list(set(iter(members))) != list(members)
