"""Object identity of tensors and tuples that a branch or loop on data has chosen among several objects."""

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
    """Whether `tensor` was made inside a subgraph after its input `operand`, and so cannot be that object.

    This holds whichever tensor the operand turns out to be at run time.
    """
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
    """Raise `NeedsCase`, to trace on separately for each tensor that `tensor` may be at run time.

    If those are not known, refuse with `reason`.
    """
    refusal = DataDependent(reason, hint)
    raise refusal if tensor.cases is None else NeedsCase(tensor.cases.test, refusal, tensor)


def make_twins(chosen: TensorVariable, candidates: Iterable[TensorVariable]) -> None:
    """Note that at run time `chosen` may be one of `candidates`, or a view of the same base tensor."""
    chosen.ambiguous = True
    for candidate in candidates:
        for twin in filter(None, (candidate, candidate.base)):
            chosen.twins += (twin,)
            twin.twins += (chosen,)


def twins_of(tensor: TensorVariable) -> list[TensorVariable]:
    """Every other tensor Variable that may be the same object as `tensor` at run time."""
    found, pending = {tensor: None}, [tensor]
    while pending:
        for twin in object.__getattribute__(pending.pop(), "twins"):
            if twin not in found:
                found[twin] = None
                if object.__getattribute__(twin, "ambiguous"):  # Two unambiguous tensors are distinct.
                    pending.append(twin)
    return list(found)[1:]


def require_known_class(value: Variable) -> None:
    """Split into cases, or refuse, if the class of `value` depends on which branch runs.

    Without this, a tensor that may be either a Parameter or a plain tensor is traced as the plain one.
    """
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
    """Whether `tensor` may alias another tensor, depending on how a branch or loop on data goes."""
    own = functools.partial(object.__getattribute__, tensor)
    return bool(own("twins") or own("ambiguous") or own("storage").may_be)
