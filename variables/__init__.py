"""The values of a traced program.

Each class knows how it is saved, restored, walked and rebuilt. What Python's operations do to it is in
`core.protocol`, and in the models of plugins.
"""

from __future__ import annotations

from .choices import ChoiceVariable
from .containers import ListVariable, SetVariable, TupleVariable
from .dicts import ConstDictVariable, ViewVariable
from .iterators import GeneratorVariable, IteratorVariable
from .objects import (
    BoxedVariable,
    CellVariable,
    ClassVariable,
    FrameVariable,
    MethodVariable,
    NativeVariable,
    ObjectVariable,
    SuperVariable,
    TensorVariable,
    TracebackVariable,
    UnknownVariable,
    UserFunctionVariable,
)
from .sources import Source
from .tree_specs import TreeSpecVariable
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
