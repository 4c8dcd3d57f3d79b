"""The values of a traced program. These classes hold state; `treetrace.core` gives them behaviour."""

from __future__ import annotations

from .choices import ChoiceVariable
from .containers import ConstDictVariable, ListVariable, SetVariable, TupleVariable, ViewVariable
from .objects import (
    BoxedVariable,
    CellVariable,
    ClassVariable,
    FrameVariable,
    GeneratorVariable,
    IteratorVariable,
    MethodVariable,
    NativeVariable,
    ObjectVariable,
    SuperVariable,
    TensorVariable,
    TracebackVariable,
    TreeSpecVariable,
    UnknownVariable,
    UserFunctionVariable,
)
from .sources import Source
from .values import (
    ConstantVariable,
    OpaqueVariable,
    RuntimeTextVariable,
    SliceVariable,
    SymNumberVariable,
    Variable,
)

__all__ = [
    "BoxedVariable",
    "CellVariable",
    "ChoiceVariable",
    "ClassVariable",
    "ConstDictVariable",
    "ConstantVariable",
    "FrameVariable",
    "GeneratorVariable",
    "IteratorVariable",
    "ListVariable",
    "MethodVariable",
    "NativeVariable",
    "ObjectVariable",
    "OpaqueVariable",
    "RuntimeTextVariable",
    "SetVariable",
    "SliceVariable",
    "Source",
    "SuperVariable",
    "SymNumberVariable",
    "TensorVariable",
    "TracebackVariable",
    "TreeSpecVariable",
    "TupleVariable",
    "UnknownVariable",
    "UserFunctionVariable",
    "Variable",
    "ViewVariable",
]
