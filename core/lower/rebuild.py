"""Generating code that rebuilds Variables as real objects after the graph, with their types and identities.

Each Variable class writes its own part with a Builder, in `express`, `create`, `fill` and `finish`.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

from ...variables import (
    BoxedVariable,
    CellVariable,
    ChoiceVariable,
    ClassVariable,
    ConstDictVariable,
    ListVariable,
    ObjectVariable,
    SetVariable,
    Source,
    SymNumberVariable,
    TensorVariable,
    TracebackVariable,
    UserFunctionVariable,
    Variable,
)
from ...variables.choices import Cases, Condition, is_undecided
from ...variables.containers import Either, ListItem, Run
from ...variables.objects import raw_field
from ...variables.sources import PINNED
from ...variables.values import NONE
from .. import tracebacks
from ..bytecode import frames
from ..errors import Unsupported, UnsupportedValue
from ..heap import numpy_memory, reads, snapshots
from ..heap.writes import changed_slots
from ..ir.graph import Node
from ..model_tables import VariableKind
from ..protocol import attributes, classes, dicts, exceptions, keys, lists_and_sets
from ..runtime.codegen import Writer
from ..sizes import size_nodes
from ..tensors import inputs

if TYPE_CHECKING:
    from ..tracer import Tracer


class Builder(Writer):
    """Writes the Python code that rebuilds Variables as real objects once the graph has run.

    That code reads `out`, the graph's outputs, and `given`, outside values from before the call.
    """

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
        """An expression for the real value of `variable`. A new object is empty until `flush` is called."""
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
        """The code of `statement`, under an `if` so that it runs only when all conditions in `when` hold."""
        holds = ""
        for count, condition in enumerate(when, 1):
            if when[:count] not in self._conditions:
                test = "not " * (not condition.truth) + self.ref(condition.test)
                self._conditions[when[:count]] = self._assign(f"{holds} and {test}" if holds else test)
            holds = self._conditions[when[:count]]
        return f"if {holds}: {statement}" if holds else statement

    def do(self, when: tuple[Condition, ...], statement: str) -> None:
        self.lines.append(self.under(when, statement))

    def select(self, test: Variable, if_true: str, if_false: str) -> str:
        """Write `if_true if test else if_false`, and give the name of the result.

        Both values are always built, the unused one from dummy outputs.
        """
        return self._assign(f"{if_true} if {self.ref(test)} else {if_false}")

    def items(self, parts: Iterable[ListItem]) -> str:
        """The code of a list literal with these items. A part of run-time length is unpacked with `*`."""

        def spell(part: ListItem) -> str:
            if type(part) is Either:
                return "*" + self.select(part.test, self.items(part.if_true), self.items(part.if_false))
            return "*" + self.ref(part.items) if type(part) is Run else self.ref(cast(Variable, part))

        return f"[{', '.join(map(spell, parts))}]"

    def output(self, node: Node) -> str:
        return f"out[{self.outputs.setdefault(self.t.recording.graph.local(node), len(self.outputs))}]"

    def _given(self, source: Source, value: Any) -> str:
        self.given.append((source, value))
        return f"given[{len(self.given) - 1}]"

    def place_of(self, outside: ObjectVariable) -> int:
        """Add an outside object to `given`, the values that each call fetches, and give its index."""
        self._given(cast(Source, outside.source), outside.real)
        return len(self.given) - 1

    def _express(self, variable: Variable) -> str:
        source = variable.source
        if is_undecided(variable):
            return self._undecided(variable)
        if self.outputs_inputs and isinstance(variable, TensorVariable):
            inputs.meta_of(self.t, variable)
            return self.output(variable.node)
        if source is not None and source.form is PINNED:
            convert = self.t.plugins.kind(variable.cls).convert
            return self.literal(convert(source.key) if convert else source.key)
        if source is None or type(variable) is SymNumberVariable:
            return variable.express(self)
        return self._given(source, reads.current_value(variable))

    def make(self, function: Callable[..., Any], *arguments: Variable) -> str:
        """An expression that calls `function` with the real, finished values of these Variables."""
        listed = self.refs(arguments)
        self.flush()
        return self.call(function, listed)

    def constant(self, value: Any) -> str:
        if type(value) is int and value in self.t.heap.made_up_hashes:
            raise UnsupportedValue("The hash of an object that was made in the trace cannot leave it.")
        return self.literal(value)

    def number(self, number: SymNumberVariable) -> str:
        if number.hint is None or self.t.options.standalone:
            return self.output(size_nodes.node_of(self.t, number))
        return self._given(size_nodes.source_of(self.t, number), number.hint)

    @property
    def keeps_identities(self) -> bool:
        """Whether a tuple that a branch chose must keep its identity, and not be rebuilt as an equal one.

        A standalone graph makes new tuples anyway.
        """
        return not self.t.options.standalone

    def choose(self, cases: Cases[Any]) -> str:
        return self.select(cases.test, self.ref(cases.if_true), self.ref(cases.if_false))

    def build(self, variable: ObjectVariable, expression: str | None = None) -> str:
        """Write code that creates the object for `variable`, and give its name. `flush` fills it in.

        It is created by `expression`, else by a plugin's `rebuild`, else by the Variable's `create`.
        """
        kind = self.t.plugins.kind(variable.cls)
        if expression is None and kind.rebuild is not None:
            maker, arguments = kind.rebuild(self.t, variable)
            expression = self.make(maker, *arguments)
        expression = expression or variable.create(self)
        if id(variable) in self._named:  # A class, reached again through its own bases or metaclass.
            return self._named[id(variable)][0]
        name = self._assign(expression)
        if kind.convert is None:
            self._unfilled.append(lambda: self._fill(name, variable))
            return name
        self._named[id(variable)] = name, variable
        self.flush()
        self._converting += 1  # The stand-ins that it holds end with it.
        self._fill(name, variable)
        self.flush()
        self._converting -= 1
        self.lines.append(f"{name} = {self.call(kind.convert, name)}")
        return name

    def _undecided(self, variable: Any) -> str:
        cases = variable.undecided
        if isinstance(cases, Exception):
            raise cases
        if type(variable) is ChoiceVariable:
            return self.choose(cases)
        # It is made as it is in one case, and filled later for each.
        forms = {(type(variable), variable.cls) for _ in snapshots.each_case(self.t, variable)}
        if variable.source is None and (len(forms) > 1 or forms.pop()[0] not in _FILLED_LATER):
            raise cases.refusal
        with contextlib.closing(snapshots.each_case(self.t, variable)) as turns:
            next(turns)
            if variable.source is None and self.t.plugins.kind(variable.cls) != VariableKind():
                raise cases.refusal
            return self._express(variable)

    def class_of(self, variable: Variable) -> str:
        return self.ref(attributes.class_of(self.t, variable))

    def code_of(self, function: UserFunctionVariable) -> str:
        if function.model is not None and function.globals is None:
            raise UnsupportedValue("A function that only works inside the trace leaves it.")
        return self.literal(frames.code_of(self.t, function).real)

    def items_of(self, sequence: ListVariable) -> str:
        return self.items(lists_and_sets.parts_of_list(self.t, sequence))

    def pairs(self, mapping: ConstDictVariable) -> Iterable[tuple[Any, Variable]]:
        return dicts.pairs(self.t, mapping)

    def members_of(self, container: SetVariable, in_order: bool = False) -> Iterable[Any]:
        members = lists_and_sets.members_of(self.t, container)
        if in_order and self.t.options.may_break and _would_be_reordered(members):
            refusal = UnsupportedValue("A set would iterate in another order once it is rebuilt.")
            refusal._born = container.born
            raise refusal
        return cast(Iterable[Any], members)

    def copy_of(self, native: Any) -> str:
        if type(native).__module__ == "numpy":
            if view := numpy_memory.as_outside_view(self.t, native):
                return self.call(view[0], self.ref(view[1]))
            self._require_own_memory(native)
        return self.call(copy.copy, self.literal(native))

    def _require_own_memory(self, array: Any) -> None:
        """Refuse an array that shares memory with another, since it leaves the trace as a copy."""
        others = *self._arrays, *[shared.array for shared in self.t.heap.shared_arrays]
        has_gaps = array.size > 1 and array.copy(order="K").strides != array.strides
        if (
            has_gaps
            or numpy_memory.is_borrowed(self.t, array)
            or any(numpy_memory.overlap(array, other) for other in others)
        ):
            raise numpy_memory.refusal()
        self._arrays.append(array)

    def allocate(self, variable: ObjectVariable, contents: str | None = None) -> str:
        """Code that calls `__new__` of the object's nearest built-in base. An immutable needs `contents`."""
        base: Any = classes.native_base(variable.cls)
        is_converted = self._converting or self.t.plugins.kind(variable.cls).convert
        if reads.is_stand_in(variable.cls) and not is_converted:
            raise UnsupportedValue("An object that the trace only stands in for cannot leave it.")
        if issubclass(base, BaseExceptionGroup):
            contents = self.refs([(variable.slots or {})[field] for field in (base.message, base.exceptions)])
        elif contents is None and not (issubclass(base, _EMPTY_AT_FIRST) or base in _WITHOUT_CONTENTS):
            raise _cannot_leave(variable)
        return self.call(base.__new__, self.class_of(variable), contents or "")

    def allocate_around(self, box: BoxedVariable) -> str:
        """Code that creates an instance of a subclass of int, str or the like from the box's payload."""
        if classes.native_base(box.cls) not in reads.BOXED:
            self.allocate(box)  # It may have a more exact refusal.
            raise _cannot_leave(box)
        return self.allocate(box, self.ref(box.payload))

    def require_plain_class(self, cls: ClassVariable) -> None:
        for base in (cls.mro or [])[1:-1]:
            if dicts.contains(self.t, base.dict, "__init_subclass__"):  # type: ignore[arg-type]
                raise UnsupportedValue(
                    f"The class `{cls.real.__name__}` cannot leave the trace: a base would be told twice."
                )
        if issubclass(cls.cls, abc.ABCMeta) or dicts.contains(self.t, cls.dict, "_abc_impl"):  # type: ignore[arg-type]
            raise UnsupportedValue(f"The abstract class `{cls.real.__name__}` cannot leave the trace.")

    def _fill(self, name: str, variable: ObjectVariable) -> None:
        for when in snapshots.each_case(self.t, variable):
            variable.fill(self, name, when)
            if self.t.plugins.kind(variable.cls).rebuild is None:
                for field, value in changed_slots(variable).items():
                    self.set_slot(name, variable, field, value, when)
        type(variable).finish(variable, self, name)

    def fill_namespace(self, name: str, owner: ObjectVariable) -> None:
        namespace = raw_field(owner, "dict")
        if namespace is None or not (
            is_undecided(namespace) or namespace.entries or id(namespace) in self._named
        ):
            return
        if issubclass(raw_field(owner, "cls"), types.SimpleNamespace):
            self._fill_hashed(f"{name}.__dict__", namespace)
        elif namespace.source is None and id(namespace) not in self._named:
            self._named[id(namespace)] = f"{name}_dict", namespace
            self.lines.append(f"{name}_dict = object.__getattribute__({name}, '__dict__')")
            self._fill_hashed(f"{name}_dict", namespace)
        else:
            self.lines.append(f"object.__setattr__({name}, '__dict__', {self.ref(namespace)})")

    def fill_hashed_later(self, name: str, variable: ConstDictVariable | SetVariable) -> None:
        self._unhashed.append(lambda: self._fill_hashed(name, variable))

    def _fill_hashed(self, name: str, variable: ConstDictVariable | SetVariable) -> None:
        """Write the insertions into a dict or set. Its keys are filled first, as their hashes may need it."""
        cases = [variable.insertions(self, name, when) for when in snapshots.each_case(self.t, variable)]
        while self._unfilled and not all(type(key) is str for case in cases for key in case):
            self._unfilled.popleft()()
        self.lines += [row for case in cases for rows in case.values() for row in rows]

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
_WITHOUT_CONTENTS = object, types.SimpleNamespace, types.CellType


def _cannot_leave(variable: ObjectVariable) -> UnsupportedValue:
    is_iterator = hasattr(classes.native_base(variable.cls), "__next__")
    hint = "Turn it into a list, or make it outside." if is_iterator else None
    return UnsupportedValue(f"A {variable.cls.__name__} that was made in the trace cannot leave it.", hint)


def _would_be_reordered(members: Any) -> bool:
    return all(type(key) in (int, str) for key in members) and list(set(iter(members))) != list(members)
