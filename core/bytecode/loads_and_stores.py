"""Instructions that load and store: locals, cells, globals, attributes and imports."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...variables import ChoiceVariable, ConstantVariable, ConstDictVariable, Variable
from ...variables.choices import ask_for_case
from ...variables.values import ABSENT, UNREAD
from ..errors import Unsupported
from ..heap import reads
from ..protocol import attributes, dicts, exceptions, fields, folding, imports, operators
from .decoder import handles
from .frames import Frame, new_cell
from .interpreter import unbound

if TYPE_CHECKING:
    from ..tracer import Tracer

Stack = list[Any]


@handles("REFUSE")
def refuse(t: Tracer, f: Frame, stack: Stack, feature: str) -> None:
    raise Unsupported(f"{feature} cannot be traced.")


@handles("COPY")
def copy(t: Tracer, f: Frame, stack: Stack, depth: int) -> None:
    stack.append(stack[-depth])


@handles("SWAP")
def swap(t: Tracer, f: Frame, stack: Stack, depth: int) -> None:
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


@handles("LOAD_REAL")
def load_real(t: Tracer, f: Frame, stack: Stack, value: object) -> None:
    stack.append(reads.read_fixed(t, value))


@handles("LOAD_FAST")
def load_fast(t: Tracer, f: Frame, stack: Stack, index: int) -> None:
    """Push a local variable. The main loop does this inline, and comes here only if it may be unbound."""
    value = f.locals[index]
    if value is None:
        raise unbound(t, f, index)
    if type(value) is ChoiceVariable and None in value.possible:
        ask_for_case(value)
    stack.append(value)


@handles("DELETE_FAST")
def delete_fast(t: Tracer, f: Frame, stack: Stack, index: int) -> None:
    load_fast(t, f, [], index)
    f.locals[index] = None


@handles("LOAD_FAST_AND_CLEAR")
def load_fast_and_clear(t: Tracer, f: Frame, stack: Stack, index: int) -> None:
    stack.append(f.locals[index])
    f.locals[index] = None


@handles("MAKE_CELL")
def make_cell(t: Tracer, f: Frame, stack: Stack, index: int) -> None:
    f.locals[index] = new_cell(f.locals[index])


@handles("COPY_FREE_VARS")
def copy_free_vars(t: Tracer, f: Frame, stack: Stack, count: int) -> None:
    f.locals[-count:] = f.function.closure


@handles("LOAD_DEREF")
def load_deref(t: Tracer, f: Frame, stack: Stack, index: int) -> None:
    value = f.locals[index].content
    if value is UNREAD:
        value = reads.read_cell(t, f.locals[index])
    if value is None:
        raise unbound(t, f, index)
    stack.append(value)


@handles("STORE_DEREF")
def store_deref(t: Tracer, f: Frame, stack: Stack, index: int) -> None:
    fields.write_cell(t, f.locals[index], stack.pop())


@handles("DELETE_DEREF")
def delete_deref(t: Tracer, f: Frame, stack: Stack, index: int) -> None:
    load_deref(t, f, stack, index)
    stack[-1] = None
    store_deref(t, f, stack, index)


def _undefined(t: Tracer, name: str) -> exceptions.Raised:
    return exceptions.error(t, NameError, f"name '{name}' is not defined", name=ConstantVariable(name))


@handles("LOAD_GLOBAL")
def load_global(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    function = f.function
    value = function.globals.entries.get(name)
    if value is ABSENT:
        value = function.builtins.entries.get(name)
    if value is not None and value is not ABSENT and value is not UNREAD:
        return stack.append(value)
    if reads.LAZY_IMPORT:
        imports.finish_lazy_import(t, function.globals, name)
    value = dicts.lookup(t, function.globals, name) or dicts.lookup(t, function.builtins, name)
    if value is None:
        if function.globals.cls is not dict:
            raise Unsupported("A name is missing from globals that are not a plain dict.")
        raise _undefined(t, name)
    stack.append(value)


@handles("STORE_GLOBAL")
def store_global(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    dicts.store(t, f.function.globals, name, stack.pop())


@handles("DELETE_GLOBAL")
def delete_global(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    if not dicts.delete(t, f.function.globals, name):
        raise _undefined(t, name)


def _from_namespace(t: Tracer, namespace: Any, name: str) -> Variable | None:
    if namespace.cls is dict:
        return dicts.lookup(t, namespace, name)
    try:
        return operators.get_item(t, namespace, ConstantVariable(name))
    except exceptions.Raised as raised:
        if exceptions.is_a(raised, KeyError):
            return None
        raise


@handles("LOAD_LOCALS")
def load_locals(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    stack.append(f.namespace or f.function.globals)


@handles("LOAD_NAME")
def load_name(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    load_locals(t, f, stack, None)
    load_from_dict_or_globals(t, f, stack, name)


@handles("LOAD_FROM_DICT_OR_GLOBALS")
def load_from_dict_or_globals(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    value = _from_namespace(t, stack.pop(), name)
    stack.append(value) if value else load_global(t, f, stack, name)


@handles("LOAD_FROM_DICT_OR_DEREF")
def load_from_dict_or_deref(t: Tracer, f: Frame, stack: Stack, index: int) -> None:
    value = _from_namespace(t, stack.pop(), f.code.names[index])
    stack.append(value) if value else load_deref(t, f, stack, index)


@handles("STORE_NAME")
def store_name(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    operators.set_item(t, f.namespace or f.function.globals, ConstantVariable(name), stack.pop())


@handles("DELETE_NAME")
def delete_name(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    try:
        operators.set_item(t, f.namespace or f.function.globals, ConstantVariable(name), None)
    except exceptions.Raised:
        raise _undefined(t, name) from None


@handles("SETUP_ANNOTATIONS")
def setup_annotations(t: Tracer, f: Frame, stack: Stack, _: None) -> None:
    if _from_namespace(t, f.namespace or f.function.globals, "__annotations__") is None:
        stack.append(ConstDictVariable(dict, {}))
        store_name(t, f, stack, "__annotations__")


@handles("LOAD_ATTR")
def load_attr(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    stack[-1] = attributes.get(t, stack[-1], name)


@handles("LOAD_METHOD")
def load_method(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    stack[-1] = attributes.get(t, stack[-1], name)
    stack.append(None)


@handles("STORE_ATTR")
def store_attr(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    attributes.assign(t, stack.pop(), name, stack.pop())


@handles("DELETE_ATTR")
def delete_attr(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    attributes.assign(t, stack.pop(), name, None)


@handles("IMPORT_NAME")
def import_name(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    names, level = folding.to_python(t, stack.pop()), folding.scalar(t, stack.pop())
    package = dicts.lookup(t, f.function.globals, "__package__") if level else None
    stack.append(
        imports.import_module(t, name, folding.scalar(t, package) if package else None, names, level)
    )


@handles("IMPORT_FROM")
def import_from(t: Tracer, f: Frame, stack: Stack, name: str) -> None:
    stack.append(imports.import_from(t, stack[-1], name))
