"""Handlers for the instructions that declare type parameters, as in `def first[T](items: list[T])`."""

from __future__ import annotations

import functools
import operator
import typing
from typing import TYPE_CHECKING, Any

from ...variables import UserFunctionVariable
from ...variables.choices import is_undecided
from ..errors import Unsupported
from ..heap import reads
from ..heap.journal import no_side_effects
from ..protocol import calls, exceptions, folding
from .decoder import handles
from .frames import Frame

if TYPE_CHECKING:
    from ..tracer import Tracer

_STARS = {"TypeVarTuple": "*", "ParamSpec": "**"}
_CLAUSES = {"bound": ": {}", "constraints": ": (*{},)", "default": " = {}"}


def _declared(kind: str, name: str, parts: dict[str, Any]) -> Any:
    """Make a real TypeVar, ParamSpec or TypeVarTuple by running a `def` that declares it.

    The classes' constructors would convert the bound, constraints and default in `parts`.
    """
    clauses = "".join(_CLAUSES[part].format(f"{name}_{part}") for part in parts)
    names = {f"{name}_{part}": value for part, value in parts.items()}
    exec(f"def generic[{_STARS.get(kind, '')}{name}{clauses}](): pass", names)
    return names["generic"].__type_params__[0]


def _evaluated(t: Tracer, evaluate: UserFunctionVariable, what: str) -> Any:
    """Evaluate the bound, constraints or default of a type parameter now, and return the real value.

    CPython evaluates it lazily, so it is refused if it raises, has a side effect, or reads a name that is
    assigned later.
    """
    subject, hint = f"The {what} of a type parameter", "Define it outside the traced function."
    try:
        with no_side_effects(t, subject):
            value = folding.Bridge(t, proxies=False).over(calls.call(t, evaluate, []))
    except exceptions.Raised:
        raise Unsupported(f"{subject} cannot be evaluated yet.", hint) from None

    def require_same_names(before: list[Any]) -> None:
        if any(map(operator.is_not, before, _named_by(evaluate))):
            raise Unsupported(f"{subject} reads a name that is assigned later.", hint)

    t.heap.final_checks.append(functools.partial(require_same_names, _named_by(evaluate)))
    return value


def _named_by(function: Any) -> list[Any]:
    """The present values of a function's free variables, and of its globals that the call has assigned."""
    code, names = function.code.real, function.globals
    cells = [cell for name, cell in zip(code.co_freevars, function.closure) if name != "__classdict__"]
    if any(map(is_undecided, [names, *cells])):
        return [object()]
    assigned = [names.entries.get(name) if name in (names.changes or ()) else None for name in code.co_names]
    return [cell.content for cell in cells] + assigned


@handles("TYPE_PARAMETER")
def type_parameter(t: Tracer, f: Frame, stack: list[Any], what: str) -> None:
    parts = {what: _evaluated(t, stack.pop(), what)} if what in _CLAUSES else {}
    kind, name = what, folding.to_python(t, stack.pop())
    if what == "default":
        plain, kind, name = name, type(name).__name__, name.__name__
        limits = ("bound", "constraints") if kind == "TypeVar" else ()
        given = {part: getattr(plain, f"__{part}__") for part in limits}
        parts = {part: value for part, value in given.items() if value is not None and value != ()} | parts
    stack.append(reads.read_fixed(t, _declared(kind, name, parts)))


@handles("SUBSCRIPT_GENERIC")
def subscript_generic(t: Tracer, f: Frame, stack: list[Any], _: None) -> None:
    forms: Any = typing
    parameters = [
        forms.Unpack[each] if type(each) is typing.TypeVarTuple else each
        for each in folding.to_python(t, stack[-1])
    ]
    stack[-1] = reads.read_fixed(t, folding.Bridge(t).run(operator.getitem, forms.Generic, tuple(parameters)))
