"""Tensors and tuples that a branch or a loop has chosen, and that may therefore be one of several objects."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NoReturn

import torch

from ...variables import TensorVariable, TupleVariable, UnknownVariable, Variable
from ...variables.choices import Cases, NeedsCase
from ..errors import DataDependent
from ..ir.metadata import Storage


def require_known_identity(value: Variable) -> None:
    if isinstance(value, UnknownVariable):
        raise value.refusal
    if isinstance(value, TensorVariable) and value.ambiguous:
        if value.cls is torch.nn.Parameter and not value.twins and value.cases is None:
            raise DataDependent("Which object this parameter is, only the running graph knows.")
        ask_which(value, "Which object this tensor is depends on the branch that runs.", "Clone it first.")
    if isinstance(value, TupleVariable) and (cases := value.cases) is not None:
        raise NeedsCase(cases.test, cases.refusal, value) if isinstance(cases, Cases) else cases


def is_made_after(tensor: Variable, operand: Variable) -> bool:
    """Whatever an operand of a body turns out to be, it is no tensor that the body has made since."""
    return (
        isinstance(tensor, TensorVariable)
        and isinstance(operand, TensorVariable)
        and operand.ambiguous
        and operand.source is None
        and operand.node is not None
        and operand.node.target is None
        and tensor.source is None
        and not (operand.twins or is_doubtful(tensor))
        and min(tensor.born, tensor.storage.born) > operand.born
    )


def ask_which(tensor: TensorVariable, reason: str, hint: str | None = None) -> NoReturn:
    """Go on separately for each tensor that this one may be, or refuse if those are not known."""
    refusal = DataDependent(reason, hint)
    raise refusal if tensor.cases is None else NeedsCase(tensor.cases.test, refusal, tensor)


def make_twins(chosen: TensorVariable, candidates: Iterable[TensorVariable]) -> None:
    """Note that `chosen` may be one of `candidates`, or a view of the same tensor."""
    chosen.ambiguous = True
    for candidate in candidates:
        for twin in filter(None, (candidate, candidate.base)):
            chosen.twins += (twin,)
            twin.twins += (chosen,)


def twins_of(tensor: TensorVariable) -> list[TensorVariable]:
    """Every other tensor that may be the same object."""
    found, pending = {tensor: None}, [tensor]
    while pending:
        for twin in object.__getattribute__(pending.pop(), "twins"):
            if twin not in found:
                found[twin] = None
                if object.__getattribute__(twin, "ambiguous"):  # Two that are certain are distinct.
                    pending.append(twin)
    return list(found)[1:]


def require_known_class(value: Variable) -> None:
    """A tensor that may be a Parameter or a plain one is otherwise traced as the plain one."""
    if isinstance(value, UnknownVariable):
        raise value.refusal
    if isinstance(value, TensorVariable) and any(
        object.__getattribute__(twin, "cls") is not value.cls for twin in value.twins if value.ambiguous
    ):
        require_known_identity(value)


def storage_of(tensor: Variable) -> Storage | None:
    """A tensor's Storage, even if it is divided. None for an outside tensor that has not been used."""
    return object.__getattribute__(tensor, "storage")  # type: ignore[no-any-return]


def is_doubtful(tensor: TensorVariable) -> bool:
    """Whether another tensor may have its memory, on some data."""
    own = functools.partial(object.__getattribute__, tensor)
    return bool(own("twins") or own("ambiguous") or own("storage").may_be)
