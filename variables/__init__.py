"""The values of a traced program. These classes hold state; `treetrace.core` gives them behaviour."""

from .containers import ConstDictVariable, ListVariable, SetVariable, TupleVariable, ViewVariable
from .objects import (
    BoxedVariable,
    CellVariable,
    ClassVariable,
    GeneratorVariable,
    IteratorVariable,
    MethodVariable,
    NativeVariable,
    ObjectVariable,
    SuperVariable,
    TensorVariable,
    TreeSpecVariable,
    UserFunctionVariable,
)
from .sources import Source
from .values import ConstantVariable, RuntimeTextVariable, SliceVariable, SymNumberVariable, Variable

__all__ = [
    "BoxedVariable",
    "CellVariable",
    "ClassVariable",
    "ConstDictVariable",
    "ConstantVariable",
    "GeneratorVariable",
    "IteratorVariable",
    "ListVariable",
    "MethodVariable",
    "NativeVariable",
    "ObjectVariable",
    "RuntimeTextVariable",
    "SetVariable",
    "SliceVariable",
    "Source",
    "SuperVariable",
    "SymNumberVariable",
    "TensorVariable",
    "TreeSpecVariable",
    "TupleVariable",
    "UserFunctionVariable",
    "Variable",
    "ViewVariable",
]
