"""Tree specs, ours and torch's: one guard for a whole outside spec, and models of `==` and `hash`."""

from __future__ import annotations

import contextlib
import types
from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from .. import pytree
from ..core import _torch
from ..core.bytecode import frames, interpreter
from ..core.heap import reads
from ..core.ir.guards import Test, bits
from ..core.protocol import attributes, collections, dicts, folding, keys, operators
from ..core.runtime.codegen import Writer
from ..core.tables import ModelTable, VariableKind
from ..core.tracer import Tracer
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
from ..variables.values import FALSE, NONE, TRUE


@attrs.frozen
class Layout:
    """A class of specs, as its library defines it."""

    fields: tuple[Any, ...]  # The descriptors of its slots. The type, context and children come first.
    getters: tuple[Callable[[Any], Any], ...]
    methods: dict[str, Any]


def _layout(cls: Any, context: str) -> Layout:
    names = "type", context, "_children", "num_nodes", "num_leaves", "num_children"
    methods = {name: getattr(cls, name) for name in ("__eq__", "__hash__", "__getattribute__")}
    fields = tuple(getattr(cls, name) for name in names)
    return Layout(fields, tuple(field.__get__ for field in fields), methods)


# These go by the id of a class, because hashing the class could run its metaclass's code.
_LAYOUTS = {id(pytree.TreeSpec): _layout(pytree.TreeSpec, "context")}
if hasattr(_torch.torch_pytree.TreeSpec, "__slots__"):  # In older releases its specs are ordinary objects.
    for _class in _torch.torch_pytree.TreeSpec, type(_torch.torch_pytree.treespec_leaf()):
        _LAYOUTS[id(_class)] = _layout(_class, "_context")
_BY_VALUE = frozenset(map(id, (int, str, bytes, bool, types.NoneType, types.EllipsisType, torch.dtype)))
_BY_BITS = frozenset(map(id, (float, complex)))
_CONSTANTS = _BY_VALUE | _BY_BITS
_PLAIN_METACLASS = {
    name: vars(type).get(name) or vars(object)[name]
    for name in ("__eq__", "__ne__", "__hash__", "__str__", "__repr__", "__getattribute__", "__name__")
}
_SMALLEST_ADDRESS = 2**24
_DEEPEST = 100  # Beyond this, whether Python runs out of stack is for the real methods to find out.


class _NotPlain(Exception):
    """Something in a spec has to be left to the interpreter."""


# Reading.


def _write_check(spec: Any) -> Writer:
    """Python that returns False unless `v0` holds what `spec` holds now, and shares the parts that it shares.

    Each part's exact type is tested before anything else, so neither this nor that code runs the user's.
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
        elif id(cls) in _LAYOUTS:
            getters = _LAYOUTS[id(cls)].getters
            fails, inner = other_type, [get(part) for get in getters]
            fetch = ", ".join(f"{writer.literal(get)}({name})" for get in getters)
        else:
            raise _NotPlain
        writer.lines.append(f"if {fails}: return False")
        if inner:
            writer.lines.append(f"{''.join(f'v{len(parts) + n}, ' for n in range(len(inner)))}= {fetch}")
            parts += inner
    writer.lines.append("return True")
    return writer


@attrs.define(eq=False)
class Snapshot:
    """What a spec held when it was read, as flat code. It keeps only constants and classes of the spec's."""

    _writer: Writer
    _check: Callable[[Any], bool] | None = None

    def fits(self, spec: Any) -> bool:
        """An unset slot raises, which fails the guard."""
        if self._check is None:  # Compiling is slow, so it waits for a second call.
            # With a namespace of its own, since two threads may get here at once.
            writer = Writer(**self._writer.namespace)
            writer.lines = self._writer.lines
            self._check = writer.compile("spec", "v0")
        return self._check(spec)


_FITS = Test("not {1}.fits({0})", "{0} has the same nodes and contexts")


def _read_spec(t: Tracer, spec: Any, source: Source) -> Variable:
    try:
        snapshot = Snapshot(_write_check(spec))
    except (_NotPlain, AttributeError):  # The latter is an unset slot.
        return TreeSpecVariable(type(spec))  # Each field is guarded when it is read.
    t.guards.add(source, _FITS, snapshot)
    return _Reader(t).read(spec, source)


@attrs.define
class _Reader:
    """Makes the Variables that `reads.read` would make for a spec's parts, without what the snapshot guards.

    They are ordinary outside Variables, so identity, writes and aliases need nothing special.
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
            self.has_address = True  # `heap.aliases` looks among the guards for an int that may be an id.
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
                for field in _LAYOUTS[id(cls)].fields
            }
        return made  # type: ignore[no-any-return]


# The models. They look at a spec's Variables, so they see writes. They follow the real methods step by step,
# and give up before the first step that could run the user's code, so that inlining can start afresh.


@attrs.define
class _Walk:
    """One `==` or `hash`. It remembers its answers about classes, so that no guard is added for each node."""

    t: Tracer
    checked: set[tuple[int, str]] = attrs.Factory(set)
    node_types: dict[Variable, Any] = attrs.Factory(dict)
    type_hashes: dict[Variable, int] = attrs.Factory(dict)

    def _require_original(self, cls: type, name: str, original: Any) -> None:
        if (id(cls), name) not in self.checked:
            found = attributes.lookup(self.t, cls, name)
            if isinstance(found, UserFunctionVariable) and found.real is original:
                reads.pin(self.t, found)
            elif not isinstance(found, ConstantVariable) or found.value is not original:
                raise _NotPlain
            self.checked.add((id(cls), name))

    def _require_plain(self, value: Variable) -> None:
        """It is a constant, a built-in container or a class. What a container holds is not looked at."""
        cls = value.cls
        if isinstance(value, ClassVariable):
            for name, original in _PLAIN_METACLASS.items() if cls is not type else ():
                self._require_original(cls, name, original)
        elif isinstance(value, ConstantVariable):
            if id(cls) not in _CONSTANTS or value.value != value.value:  # With NaN, identity would matter.
                raise _NotPlain
        elif not (cls is list or cls is tuple or cls is dict):
            raise _NotPlain

    def _fields(self, spec: Any, method: str) -> list[Any]:
        """The type, context and children of a spec whose class nobody has changed."""
        layout = _LAYOUTS.get(id(spec.cls))
        if layout is None:
            raise _NotPlain
        for name in method, "__getattribute__":
            self._require_original(spec.cls, name, layout.methods[name])
        found = []
        for field in layout.fields[:3]:
            self._require_original(spec.cls, field.__name__, field)
            found.append(reads.read_slot(self.t, spec, field))
            if found[-1] is None:
                raise _NotPlain
        return found

    def _node_type(self, value: Variable) -> Any:
        """The real type of a node: None, a class or `namedtuple`."""
        if value not in self.node_types:
            if isinstance(value, ClassVariable):
                self._require_plain(value)
                self.node_types[value] = value.real
            elif isinstance(value, UserFunctionVariable) and value.real is namedtuple:
                self.node_types[value] = reads.pin(self.t, value)
            elif not operators.is_none(value):
                raise _NotPlain
        return self.node_types.get(value)

    def _items(self, value: Any, depth: int) -> Sequence[Variable]:
        if depth > _DEEPEST or not (value.cls is list or value.cls is tuple):
            raise _NotPlain
        return collections.items_of(self.t, value)  # type: ignore[no-any-return]

    def _entries(self, value: Any, depth: int) -> dict[Any, Variable]:
        if depth > _DEEPEST or not all(id(type(key)) in _BY_VALUE for key in dicts.complete(self.t, value)):
            raise _NotPlain
        return dict(dicts.pairs(self.t, value))

    def equal(self, left: Variable, right: Variable, depth: int = 0) -> bool:
        if isinstance(left, TreeSpecVariable) and isinstance(right, TreeSpecVariable):
            return self._specs_equal(left, right, depth)
        self._require_plain(left)
        self._require_plain(right)
        if isinstance(left, ConstantVariable) and isinstance(right, ConstantVariable):
            return bool(left.value == right.value)
        if left.cls is not right.cls or isinstance(left, ClassVariable):
            return left is right
        if left.cls is dict:
            first, second = self._entries(left, depth), self._entries(right, depth)
            return len(first) == len(second) and all(
                key in second and self._same_item(value, second[key], depth) for key, value in first.items()
            )
        ones, others = self._items(left, depth), self._items(right, depth)
        if left.cls is list and len(ones) != len(others):  # Tuples compare their items even then.
            return False
        return all(self._same_item(*pair, depth) for pair in zip(ones, others)) and len(ones) == len(others)

    def _same_item(self, left: Variable, right: Variable, depth: int) -> bool:
        return left is right or self.equal(left, right, depth + 1)

    def _specs_equal(self, left: Variable, right: Variable, depth: int) -> bool:
        ones, others = self._fields(left, "__eq__"), self._fields(right, "__eq__")
        if left is right or left.cls is not right.cls:
            return left is right
        if self._node_type(ones[0]) is not self._node_type(others[0]):
            # torch compares how the types print.
            if left.cls is pytree.TreeSpec or self._text(ones[0]) != self._text(others[0]):
                return False
        if depth > _DEEPEST:
            raise _NotPlain
        return self.equal(ones[1], others[1], depth + 1) and self.equal(ones[2], others[2], depth)

    def _text(self, value: Variable) -> Any:
        return folding.scalar(self.t, operators.to_text(self.t, value, "__str__"))

    def hash(self, value: Variable, depth: int = 0) -> int:
        if isinstance(value, TreeSpecVariable):
            return self._hash_spec(value, depth)
        self._require_plain(value)
        if value.cls is tuple:
            return self._hash_items(value, depth)
        if value.cls is list or value.cls is dict:
            raise _NotPlain
        return hash(value.value) if isinstance(value, ConstantVariable) else keys.hash_of(self.t, value)

    def _hash_items(self, sequence: Variable, depth: int) -> int:
        """`hash(tuple(sequence))`."""
        return _combine(*[self.hash(item, depth + 1) for item in self._items(sequence, depth)])

    def _hash_spec(self, spec: Variable, depth: int) -> int:
        kind, context, children = self._fields(spec, "__hash__")
        node_type, ours = self._node_type(kind), spec.cls is pytree.TreeSpec
        if ours and node_type is None:
            return 0
        if kind not in self.type_hashes:
            self.type_hashes[kind] = keys.hash_of(
                self.t, attributes.get(self.t, kind, "__name__") if ours else kind
            )
        if node_type is dict or node_type is OrderedDict:
            of_context = self._hash_items(context, depth)
        elif node_type is defaultdict:
            pair = self._items(context, depth)
            if len(pair) != 2:
                raise _NotPlain
            of_context = self._hash_items(pair[1], depth)
            of_context = of_context if ours else _combine(self.hash(pair[0], depth + 1), of_context)
        elif ours:
            of_context = hash(())
        elif node_type is None or any(node_type is builtin for builtin in _torch.torch_pytree.BUILTIN_TYPES):
            of_context = self.hash(context, depth + 1)
        else:
            self._require_plain(context)  # So it is not a ConstantNode, whose value would count.
            of_context = hash(None)
        return _combine(self.type_hashes[kind], of_context, self._hash_items(children, depth))


@attrs.frozen(eq=False)
class _Hashed:
    number: int

    def __hash__(self) -> int:
        return self.number


def _combine(*hashes: int) -> int:
    """The hash of a tuple whose items have these hashes."""
    return hash(tuple(map(_Hashed, hashes)))


def _equals(t: Tracer, left: Variable, right: Variable) -> Variable:
    if left.cls is not right.cls:
        raise _NotPlain  # The answer may be NotImplemented.
    return TRUE if _Walk(t).equal(left, right) else FALSE


def _hash(t: Tracer, spec: Variable) -> Variable:
    return ConstantVariable(_Walk(t).hash(spec))


def _or_inline(method: Any, answer: Callable[..., Variable]) -> Callable[..., Variable]:
    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        # The method may have been taken from one class and given the spec of another.
        layout = _LAYOUTS.get(id(args[0].cls)) if len(args) == method.__code__.co_argcount else None
        if layout is not None and layout.methods[method.__name__] is method and not kwargs:
            with contextlib.suppress(_NotPlain):
                return answer(t, *args)
        function: Any = reads.read_fixed(t, method)
        frame = frames.make_frame(t, function, list(args), kwargs)
        return interpreter.run(t, frame, frame.inst)

    return model


table = ModelTable()
for _cls in [cls for cls in (pytree.TreeSpec, _torch.torch_pytree.TreeSpec) if id(cls) in _LAYOUTS]:
    table.represent(VariableKind(variable=TreeSpecVariable, read=_read_spec), _cls)
    table.add(_cls.__eq__, _or_inline(_cls.__eq__, _equals))
    table.add(_cls.__hash__, _or_inline(_cls.__hash__, _hash))
