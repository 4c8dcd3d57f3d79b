"""Models of treetrace's and torch's `TreeSpec`: `==`, `hash`, `unflatten`, and one guard for a whole spec."""

from __future__ import annotations

import contextlib
import types
from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from .. import pytree
from ..core import _torch
from ..core.bytecode import frames, interpreter
from ..core.heap import reads
from ..core.ir.guards import Test, bits
from ..core.model_tables import ModelTable, VariableKind
from ..core.protocol import attributes, calls, dicts, folding, keys, lists_and_sets, operators
from ..core.runtime.codegen import Writer
from ..core.tracer import Tracer
from ..pytree import _registry
from ..variables import (
    ClassVariable,
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    Source,
    TreeSpecVariable,
    TupleVariable,
    UserFunctionVariable,
    Variable,
)
from ..variables.sources import FIELD, ITEM
from ..variables.tree_specs import LAYOUTS, Layout, NotPlain, hash_of_tuple
from ..variables.values import FALSE, NONE, TRUE


def _add_layout(cls: Any, context: str, unflatten_fn: Callable[[Any], Any], hashed_contexts: Any) -> None:
    names = "type", context, "_children", "num_nodes", "num_leaves", "num_children"
    methods = {name: getattr(cls, name) for name in (*_MODELLED, "is_leaf", "__getattribute__")}
    LAYOUTS[id(cls)] = Layout(
        tuple(getattr(cls, name) for name in names), methods, unflatten_fn, hashed_contexts
    )


def _our_unflatten_fn(cls: type) -> Any:
    return _registry.SUPPORTED_NODES[id(cls)].unflatten_fn


def _torchs_unflatten_fn(cls: type) -> Any:
    return _THEIRS.SUPPORTED_NODES[cls].unflatten_fn


_MODELLED = "__eq__", "__hash__", "unflatten"
_THEIRS = _torch.torch_pytree
_add_layout(pytree.TreeSpec, "context", _our_unflatten_fn, None)
if hasattr(_THEIRS.TreeSpec, "__slots__"):  # In older releases its specs are ordinary objects.
    for _class in _THEIRS.TreeSpec, type(_THEIRS.treespec_leaf()):
        _add_layout(_class, "_context", _torchs_unflatten_fn, _THEIRS.BUILTIN_TYPES)
_BY_VALUE = frozenset(map(id, (int, str, bytes, bool, types.NoneType, types.EllipsisType, torch.dtype)))
_BY_BITS = frozenset(map(id, (float, complex)))
_CONSTANTS = _BY_VALUE | _BY_BITS
_PLAIN_METACLASS = {
    name: vars(type).get(name) or vars(object)[name]
    for name in ("__eq__", "__ne__", "__hash__", "__str__", "__repr__", "__getattribute__", "__name__")
}
_SMALLEST_ADDRESS = 2**24
_DEEPEST = 100  # Beyond this, whether Python runs out of stack is for the real methods to find out.


# Reading.


def _write_check(spec: Any) -> Writer:
    """Generate guard code that returns whether its argument `v0` has the contents and aliasing of `spec` now.

    Each part's exact type is tested first, so neither this function nor the generated code runs user code.
    """
    writer, parts = Writer(bits=bits), [spec]
    first_names: dict[int, str] = {}
    for index, part in enumerate(parts):
        name, cls = f"v{index}", type(part)
        other_type = f"type({name}) is not {writer.literal(cls)}"
        inner, fetch = [], name
        if id(cls) in _CONSTANTS:
            known = writer.literal(part)
            differs = f"bits({name}) != bits({known})" if id(cls) in _BY_BITS else f"{name} != {known}"
            fails = f"{name} is not {known} and ({other_type} or {differs})"
        elif issubclass(cls, type) or part is namedtuple:  # That function is the type of a namedtuple's node.
            fails = f"{name} is not {writer.literal(part)}"
        elif cls is not tuple and first_names.setdefault(id(part), name) != name:
            fails = f"{name} is not {first_names[id(part)]}"
        elif cls is list or cls is tuple:
            fails, inner = f"{other_type} or len({name}) != {len(part)}", [*part]
        elif cls is dict and all(id(type(key)) in _BY_VALUE for key in part):
            fails, inner = f"{other_type} or len({name}) != {len(part)}", [*part, *part.values()]
            fetch = f"*{name}, *{name}.values()"
        elif id(cls) in LAYOUTS:
            getters = [field.__get__ for field in LAYOUTS[id(cls)].fields]
            fails, inner = other_type, [get(part) for get in getters]
            fetch = ", ".join(f"{writer.literal(get)}({name})" for get in getters)
        else:
            raise NotPlain
        writer.lines.append(f"if {fails}: return False")
        if inner:
            writer.lines.append(f"{''.join(f'v{len(parts) + n}, ' for n in range(len(inner)))}= {fetch}")
            parts += inner
    writer.lines.append("return True")
    return writer


@attrs.define(eq=False)
class SpecCheck:
    """The guard of an outside TreeSpec: generated code that compares a spec with the one that was traced.

    It keeps alive only the constants and classes in the traced spec.
    """

    _writer: Writer
    _check: Callable[[Any], bool] | None = None

    def fits(self, spec: Any) -> bool:
        """Whether `spec` has the contents of the traced spec. An unset slot raises, which fails the guard."""
        if self._check is None:  # Compiling is slow, so it waits for a second call.
            # With a namespace of its own, since two threads may get here at once.
            writer = Writer(**self._writer.namespace)
            writer.lines = self._writer.lines
            self._check = writer.compile("spec", "v0")
        return self._check(spec)


_FITS = Test("not {1}.fits({0})", "{0} has the same nodes and contexts")


def _read_spec(t: Tracer, spec: Any, source: Source) -> Variable:
    try:
        check = SpecCheck(_write_check(spec))
    except (NotPlain, AttributeError):  # The latter is an unset slot.
        return TreeSpecVariable(type(spec))  # Each field is guarded when it is read.
    t.guards.add(source, _FITS, check)
    return _Reader(t).read(spec, source)


@attrs.define
class _Reader:
    """Makes Variables for a spec's parts like `reads.read`, without the guards that `SpecCheck` covers.

    They are ordinary outside Variables, so identity, mutation and aliasing need nothing special.
    """

    t: Tracer
    seen: dict[int, Variable] = attrs.Factory(dict)
    has_address: bool = False

    def read(self, part: Any, source: Source) -> Variable:
        if id(type(part)) in _CONSTANTS:
            return self._constant(part, source)
        if id(part) in self.seen:
            return self.seen[id(part)]
        if issubclass(type(part), type):
            return reads.class_variable(self.t, part)
        if part is namedtuple:
            return self.seen.setdefault(id(part), reads.read_fixed(self.t, part))
        if id(part) in self.t.heap.outside:  # Another path led here first, which takes a guard of its own.
            return self.seen.setdefault(id(part), reads.read(self.t, part, source))
        return self._container(part, source)

    def _constant(self, value: Any, source: Source) -> Variable:
        if value is None or type(value) is bool:
            return NONE if value is None else TRUE if value else FALSE
        constant = ConstantVariable(value)
        constant.source = source
        if type(value) is int and value >= _SMALLEST_ADDRESS and not self.has_address:
            self.has_address = (
                True  # `heap.distinctness` looks among the guards for an int that may be an id.
            )
            self.t.guards.fix_value(constant, value)
        return constant

    def _container(self, part: Any, source: Source) -> Variable:
        def item(key: Any) -> Variable:
            return self.read(part[key], Source(ITEM, source, key))

        def adopt(variable: Any) -> Any:
            return self.seen.setdefault(id(part), reads.adopt(self.t, variable, part, source))

        cls = type(part)
        if cls is tuple:  # As in `reads`, its identity is not tracked.
            made: Any = TupleVariable(tuple, tuple(map(item, range(len(part)))))
            made.source, made.real, made.born = source, part, 0
            self.t.heap.outside[id(made)] = made
        elif cls is list:
            made = adopt(ListVariable(list, None))
            made.original = [item(index) for index in range(len(part))]
            made.items = list(made.original)
        elif cls is dict:
            made = adopt(ConstDictVariable(dict, {}))
            made.entries = {key: item(key) for key in part}
        else:
            made = adopt(TreeSpecVariable(cls))
            made.slots = {
                field: self.read(field.__get__(part), Source(FIELD, source, field))
                for field in LAYOUTS[id(cls)].fields
            }
        return made  # type: ignore[no-any-return]


@attrs.define
class Walk:
    """Carries out one `==`, `hash` or `unflatten` of a TreeSpec on Variables, without inlining the method.

    It caches what it has checked about each class, so that no guard is added for each node.
    """

    t: Tracer
    checked: set[tuple[int, str]] = attrs.Factory(set)
    node_types: dict[Variable, Any] = attrs.Factory(dict)
    type_hashes: dict[Variable, int] = attrs.Factory(dict)
    unflatten_fns: dict[Variable, Variable] = attrs.Factory(dict)

    def require_original(self, cls: type, name: str, original: Any) -> None:
        if (id(cls), name) not in self.checked:
            found = attributes.lookup(self.t, cls, name)
            if isinstance(found, UserFunctionVariable) and found.real is original:
                reads.pin(self.t, found)
            elif not isinstance(found, ConstantVariable) or found.value is not original:
                raise NotPlain
            self.checked.add((id(cls), name))

    def require_plain(self, value: Variable) -> None:
        """Raise NotPlain unless `value` is a constant, a list, tuple or dict, or a class.

        NaN and classes whose metaclass customizes them raise too. A container's items are not read.
        """
        cls = value.cls
        if isinstance(value, ClassVariable):
            for name, original in _PLAIN_METACLASS.items() if cls is not type else ():
                self.require_original(cls, name, original)
        elif isinstance(value, ConstantVariable):
            if id(cls) not in _CONSTANTS or value.value != value.value:  # With NaN, identity would matter.
                raise NotPlain
        elif not (cls is list or cls is tuple or cls is dict):
            raise NotPlain

    def field(self, spec: TreeSpecVariable, field: Any) -> Variable:
        self.require_original(spec.cls, field.__name__, field)
        if (found := reads.read_slot(self.t, spec, field)) is None:
            raise NotPlain
        return found

    def integer(self, value: Variable) -> int | None:
        return value.value if isinstance(value, ConstantVariable) and value.cls is int else None

    def unflatten_fn(self, layout: Layout, kind: Variable) -> Variable:
        if kind not in self.unflatten_fns:
            self.unflatten_fns[kind] = calls.call_real(self.t, layout.unflatten_fn, kind)
        return self.unflatten_fns[kind]

    def call(self, unflatten_fn: Variable, children: list[Variable], context: Variable) -> Variable:
        return calls.call(self.t, unflatten_fn, [ListVariable(list, children), context], {})

    def node_type(self, value: Variable) -> Any:
        """The real value of a spec node's `type` field: None, a class or the function `namedtuple`."""
        if value not in self.node_types:
            if isinstance(value, ClassVariable):
                self.require_plain(value)
                self.node_types[value] = value.real
            elif isinstance(value, UserFunctionVariable) and value.real is namedtuple:
                self.node_types[value] = reads.pin(self.t, value)
            elif not operators.is_none(value):
                raise NotPlain
        return self.node_types.get(value)

    def items(self, value: Any, depth: int) -> Sequence[Variable]:
        if depth > _DEEPEST or not (value.cls is list or value.cls is tuple):
            raise NotPlain
        return lists_and_sets.items_of(self.t, value)  # type: ignore[no-any-return]

    def _entries(self, value: Any, depth: int) -> dict[Any, Variable]:
        if depth > _DEEPEST or not all(id(type(key)) in _BY_VALUE for key in dicts.complete(self.t, value)):
            raise NotPlain
        return dict(dicts.pairs(self.t, value))

    def equal(self, left: Variable, right: Variable, depth: int = 0) -> bool:
        if depth > _DEEPEST:
            raise NotPlain
        if isinstance(left, TreeSpecVariable) and isinstance(right, TreeSpecVariable):
            return left.equals(self, right, depth)
        self.require_plain(left)
        self.require_plain(right)
        if isinstance(left, ConstantVariable) and isinstance(right, ConstantVariable):
            return bool(left.value == right.value)
        if left.cls is not right.cls or isinstance(left, ClassVariable):
            return left is right
        if left.cls is dict:
            first, second = self._entries(left, depth), self._entries(right, depth)
            return len(first) == len(second) and all(
                key in second and self._same_item(value, second[key], depth) for key, value in first.items()
            )
        ones, others = self.items(left, depth), self.items(right, depth)
        if left.cls is list and len(ones) != len(others):  # Tuples compare their items even then.
            return False
        return all(self._same_item(*pair, depth) for pair in zip(ones, others)) and len(ones) == len(others)

    def _same_item(self, left: Variable, right: Variable, depth: int) -> bool:
        return left is right or self.equal(left, right, depth + 1)

    def text(self, value: Variable) -> Any:
        return folding.scalar(self.t, operators.to_text(self.t, value, "__str__"))

    def hash(self, value: Variable, depth: int = 0) -> int:
        if isinstance(value, TreeSpecVariable):
            return value.hash(self, depth)
        self.require_plain(value)
        if value.cls is tuple:
            return self.hash_items(value, depth)
        if value.cls is list or value.cls is dict:
            raise NotPlain
        return hash(value.value) if isinstance(value, ConstantVariable) else keys.hash_of(self.t, value)

    def hash_items(self, sequence: Variable, depth: int) -> int:
        """Compute `hash(tuple(sequence))` for a list or tuple Variable."""
        return hash_of_tuple(*[self.hash(item, depth + 1) for item in self.items(sequence, depth)])

    def hash_of_type(self, kind: Variable, by_name: bool) -> int:
        if kind not in self.type_hashes:
            hashed = attributes.get(self.t, kind, "__name__") if by_name else kind
            self.type_hashes[kind] = keys.hash_of(self.t, hashed)
        return self.type_hashes[kind]


def _equals(t: Tracer, left: Variable, right: Variable) -> Variable:
    if left.cls is not right.cls:
        raise NotPlain  # The answer may be NotImplemented.
    return TRUE if Walk(t).equal(left, right) else FALSE


def _hash(t: Tracer, spec: Variable) -> Variable:
    return ConstantVariable(Walk(t).hash(spec))


def _unflatten(t: Tracer, spec: Variable, leaves: Variable) -> Variable:
    if not isinstance(spec, TreeSpecVariable):
        raise NotPlain
    walk = Walk(t)
    return spec.unflatten(walk, list(walk.items(leaves, 0)))


def _or_inline(method: Any, answer: Callable[..., Variable]) -> Callable[..., Variable]:
    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        # The method may have been taken from one class and given the spec of another.
        layout = LAYOUTS.get(id(args[0].cls)) if len(args) == method.__code__.co_argcount else None
        if layout is not None and layout.methods[method.__name__] is method and not kwargs:
            with contextlib.suppress(NotPlain):
                return answer(t, *args)
        function: Any = reads.read_fixed(t, method)
        frame = frames.make_frame(t, function, list(args), kwargs)
        return interpreter.run(t, frame, frame.inst)

    return model


table = ModelTable()
for _cls in [cls for cls in (pytree.TreeSpec, _torch.torch_pytree.TreeSpec) if id(cls) in LAYOUTS]:
    table.represent(VariableKind(variable=TreeSpecVariable, read=_read_spec), _cls)
    for _name, _answer in zip(_MODELLED, (_equals, _hash, _unflatten)):
        table.add(getattr(_cls, _name), _or_inline(getattr(_cls, _name), _answer))  # type: ignore[arg-type]
