"""Models of `range`, and iterators over ranges and lists whose length is known only when the graph runs.

These iterators are counters written in plain Python. A `for` over one becomes a loop in the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, cast

from ...core.errors import DataDependent, refuse
from ...core.model_tables import Field, ModelTable
from ...core.protocol import calls, folding, numbers, operators
from ...core.tracer import Tracer
from ...variables import (
    BoxedVariable,
    ConstantVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.choices import NeedsCase

table = ModelTable()


def _has_next(more: bool) -> bool:
    return more


@table.model(_has_next)
def _ask_the_loop(t: Tracer, more: Variable, /) -> Variable:
    answer = operators.decide(t, more)
    if isinstance(answer, bool):
        return ConstantVariable(answer)
    refusal = DataDependent(
        "How many items there are depends on the data in a tensor.", "Take them in a `for` loop."
    )
    raise NeedsCase(answer, refusal, ends_loop=True)


class _Counter:
    def __init__(self, start: int, stop: int, step: int, item: Any) -> None:
        self.next, self.stop, self.step, self.item = start, stop, step, item
        self._look_ahead()

    def _look_ahead(self) -> None:
        """Set `more` to whether another item follows.

        This is done a step early: to fork on the answer, the tracer needs it to exist before the instruction
        that tests it.
        """
        self.more = self.next < self.stop if self.step > 0 else self.next > self.stop

    def __iter__(self) -> _Counter:
        return self

    def __length_hint__(self) -> int:
        return _count(self.next, self.stop, self.step)

    def __next__(self) -> Any:
        if not _has_next(self.more):
            raise StopIteration
        number = self.next
        self.next += self.step
        self._look_ahead()
        return self.item(number)


def counting(like: Any, start: int, stop: int, step: int, item: Any) -> Iterator[Any]:
    """An iterator that yields `item(n)` for each `n` of a range. In a trace it has the type of `like`."""
    return _Counter(start, stop, step, item)


@table.model(counting)
def _start_counting(t: Tracer, like: Variable, /, *args: Variable) -> Variable:
    t.paths.expect_cases()
    return BoxedVariable(like.cls, calls.call_real(t, _Counter, *args))


def by_index(sequence: Any) -> Iterator[Any]:
    length = len(sequence)

    def item(index: int) -> Any:
        if len(sequence) != length:
            refuse("A list whose length depends on the data changes while it is iterated.")
            # A branch that raises becomes a run-time check, so only a call that takes it is refused.
            raise AssertionError
        return sequence[index]

    return counting(iter([]), 0, length, 1, item)


@table.model(range)
def _range(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
    if (
        not kwargs
        and 1 <= len(args) <= 3
        and any(isinstance(arg, SymNumberVariable | TensorVariable) for arg in args)
    ):
        args = tuple(operators.index(t, arg) for arg in args)
        start, stop, step = (ConstantVariable(0), *args, ConstantVariable(1))[len(args) > 1 :][:3]
        if any(numbers.is_unknown(t, end) for end in (start, stop)):
            step = ConstantVariable(folding.scalar(t, step))
            folding.fold(t, range, [step, step, step], {})  # A step of 0 raises.
            return BoxedVariable(range, TupleVariable(tuple, (start, stop, step)))
    return folding.fold(t, range, args, kwargs)


def _count(start: int, stop: int, step: int) -> int:
    return max(0, (stop - start + step - (1 if step > 0 else -1)) // step)


def _forward(start: int, stop: int, step: int) -> Iterator[int]:
    return counting(iter(range(0)), start, stop, step, int)


def _backward(start: int, stop: int, step: int) -> Iterator[int]:
    return _forward(start + (_count(start, stop, step) - 1) * step, start - step, -step)


def _add_method(name: str, function: Callable[..., Any] | None) -> None:
    """Model the method or attribute `name` of `range`, including for ranges with data-dependent bounds.

    Such a range holds its start, stop and step as its payload, and `function` computes the result from them.
    If `function` is None, the bounds must have concrete values.
    """
    real = vars(range)[name]

    def model(t: Tracer, /, *args: Variable) -> Variable:
        ends = [
            cast(TupleVariable, arg.payload).items
            if type(arg) is BoxedVariable and arg.cls is range
            else None
            for arg in args
        ]
        if function is not None and len(args) == 1 and ends[0]:
            return calls.call_real(t, function, *ends[0])
        known = [folding.fold(t, range, parts, {}) if parts else arg for arg, parts in zip(args, ends)]
        return folding.fold(t, real if callable(real) else real.__get__, known, {})

    table.add(real, model if callable(real) else Field(model))


_AT_RUN_TIME: dict[str, Callable[..., Any]] = {
    "__iter__": _forward,
    "__reversed__": _backward,
    "__len__": _count,
    "__bool__": lambda *ends: _count(*ends) > 0,
    **{name: lambda *ends, place=place: ends[place] for place, name in enumerate(["start", "stop", "step"])},
}
for _name in vars(range).keys() - {"__new__", "__getattribute__", "__doc__"}:
    _add_method(_name, _AT_RUN_TIME.get(_name))
