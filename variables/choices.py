"""Values that depend on which side of a branch on data runs.

Looking into one raises `NeedsCase`. The interpreter then undoes the current instruction, and runs it once for
each case. So no other code has to know of these values, and none can mistake one for something else.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, NoReturn, TypeGuard, TypeVar

import attrs

from .values import ABSENT, UNREAD, SymNumberVariable, Variable

T = TypeVar("T")


@attrs.frozen
class Condition:
    """The condition that the run-time bool `test` equals `truth`."""

    test: SymNumberVariable
    truth: bool = True

    def __invert__(self) -> Condition:
        return Condition(self.test, not self.truth)


@attrs.frozen(eq=False)
class Cases(Generic[T]):
    """Two alternatives, between which the run-time bool `test` chooses.

    `refusal` is raised where the choice cannot be left to run time.
    """

    test: SymNumberVariable
    if_true: T
    if_false: T
    refusal: Exception

    def given(self, truth: bool) -> T:
        return self.if_true if truth else self.if_false

    def held(self) -> list[Any]:
        return [self.test, self.if_true, self.if_false]


@attrs.define(eq=False)
class NeedsCase(BaseException):
    """Raised when an instruction must know whether `test` holds. The interpreter reruns it for each case."""

    test: Any  # A SymNumberVariable, unless there is a `comparison`.
    refusal: Exception
    subject: Variable | None = None  # What to replace by its case, once that is known.
    # With this, `test` is an int or a text, and the question is how it compares with a constant.
    comparison: tuple[Callable[[Any, Any], Any], int | str] | None = None
    ends_loop: bool = False  # `test` says whether an iterator has another item.


_ALWAYS_KNOWN = frozenset({"source", "real", "born", "undecided", "possible"})


def ask_for_case(value: Any) -> NoReturn:
    undecided = value.undecided
    raise NeedsCase(undecided.test, undecided.refusal, value) if isinstance(undecided, Cases) else undecided


class Undecided:
    """A mixin that makes attribute access on a Variable, and so `isinstance` too, raise `NeedsCase`."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name in _ALWAYS_KNOWN:
            return object.__getattribute__(self, name)
        ask_for_case(self)

    def __repr__(self) -> str:
        return type(self).__name__


class ChoiceVariable(Undecided, Variable):
    """A value that is one of two Variables, depending on a branch on data. None stands for an unbound name.

    If `undecided` is a refusal and not `Cases`, the value is lost, and any use of it raises that.
    """

    __slots__ = ("possible", "undecided")
    links = ("undecided",)
    undecided: Cases[Variable | None] | Exception
    possible: frozenset[Variable | None]  # Which of None, ABSENT and UNREAD it may be.

    def __init__(self, undecided: Cases[Variable | None] | Exception) -> None:
        self.source, self.undecided, self.possible = None, undecided, frozenset()
        for case in (undecided.if_true, undecided.if_false) if isinstance(undecided, Cases) else ():
            self.possible |= (
                case.possible if type(case) is ChoiceVariable else {case} & {None, ABSENT, UNREAD}
            )


def is_open(value: Variable | None) -> TypeGuard[ChoiceVariable]:
    """Whether a dict's entry may be missing after a branch on data, as when only one side set the key."""
    return type(value) is ChoiceVariable and bool(value.possible)


def is_undecided(value: object) -> bool:
    """Whether `value` is a choice or a divided object, so that reading its fields would raise `NeedsCase`."""
    return issubclass(type(value), Undecided)


@functools.cache
def divided_class(cls: type) -> type:
    """The `Undecided` subclass of `cls` that a Variable takes on while its contents differ by case."""
    return type(f"Divided{cls.__name__}", (Undecided, cls), {"__slots__": ()})


def alternatives(value: Variable | None) -> Iterator[tuple[tuple[Condition, ...], Variable | None]]:
    """What `value` is in each of its cases, with the conditions for that."""
    pending: list[tuple[tuple[Condition, ...], Variable | None]] = [((), value)]
    while pending:
        when, value = pending.pop()
        if type(value) is ChoiceVariable and isinstance(cases := value.undecided, Cases):
            pending += [
                ((*when, Condition(cases.test, truth)), cases.given(truth)) for truth in (False, True)
            ]
        else:
            yield when, value
