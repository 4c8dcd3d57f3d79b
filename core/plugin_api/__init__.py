"""All that a plugin needs. These names are stable; the rest of `treetrace.core` is not.

A model is called as `model(tracer, *args, **kwargs)`. Its arguments and its result are Variables, and
`tracer` is only for passing on to the functions here.
"""

from __future__ import annotations

from ...pytree import NodeDef
from ...variables import ObjectVariable, Variable
from ...variables.snapshots import Snapshot
from ..control.branch_sides import ControlFlow
from ..control.joinable import require_joinable, same_value
from ..control.subgraphs import (
    Subgraph,
    call_higher_order,
    extending,
    flatten,
    gradient_sources,
    inline,
    output_path,
    require_same_structure,
    set_outputs,
    share_captured,
    speculate_subgraph,
    tensor_like,
    unflatten,
)
from ..errors import (
    BranchMismatch,
    DataDependent,
    GraphFailed,
    SideEffect,
    Unsupported,
    UnsupportedCall,
    UnsupportedOperation,
    UnsupportedValue,
    refuse,
)
from ..heap.journal import will_mutate
from ..heap.reads import query
from ..heap.writes import Knowledge, Note
from ..hookspecs import hookimpl
from ..ir.assertions import holds
from ..ir.rules import OpRules
from ..lower.rebuild import Builder
from ..model_tables import Field, Model, ModelTable, Polyfill, TensorKind, VariableKind
from ..protocol.calls import call_method
from ..protocol.deferred_calls import defer
from ..protocol.exceptions import Raised, error
from ..protocol.folding import from_python, pure, to_python
from ..protocol.iteration import unpack
from ..protocol.operators import truth
from ..recording import eager_only
from ..runtime.reruns import repeatable
from ..tensors.graph_values import GraphValue, check_in_graph
from ..tensors.inputs import memory_key
from ..tensors.operands import runtime_text
from ..tiers.built_in_weights import NeedsWeights
from ..tracer import Tracer
from .bodies import is_fresh, is_outer, settle_carries, speculate_closure
from .context import grad_enabled, has_changes, in_subgraph, is_eager, is_standalone, may_break
from .opaque_calls import by_reference, call_opaque, opaque_like
from .tensors import (
    TensorInfo,
    bar_backward,
    is_tensor,
    requires_grad,
    tensor_info,
    tensor_operation,
    without_backward,
    written_in_place,
)
from .values import (
    as_callable,
    box,
    call,
    call_original,
    depends_on_data,
    get_attribute,
    get_slot,
    guard,
    is_symbolic,
    known_truth,
    make_dict,
    make_list,
    make_tuple,
    pinned,
    set_attribute,
    set_slot,
    unbox,
)

__all__ = [
    "BranchMismatch",
    "Builder",
    "ControlFlow",
    "DataDependent",
    "Field",
    "GraphFailed",
    "GraphValue",
    "Knowledge",
    "Model",
    "ModelTable",
    "NeedsWeights",
    "NodeDef",
    "Note",
    "ObjectVariable",
    "OpRules",
    "Polyfill",
    "Raised",
    "SideEffect",
    "Snapshot",
    "Subgraph",
    "TensorInfo",
    "TensorKind",
    "Tracer",
    "Unsupported",
    "UnsupportedCall",
    "UnsupportedOperation",
    "UnsupportedValue",
    "Variable",
    "VariableKind",
    "as_callable",
    "bar_backward",
    "box",
    "by_reference",
    "call",
    "call_higher_order",
    "repeatable",
    "call_method",
    "call_opaque",
    "call_original",
    "check_in_graph",
    "defer",
    "depends_on_data",
    "eager_only",
    "error",
    "extending",
    "flatten",
    "from_python",
    "get_attribute",
    "get_slot",
    "grad_enabled",
    "gradient_sources",
    "guard",
    "has_changes",
    "holds",
    "hookimpl",
    "in_subgraph",
    "inline",
    "is_eager",
    "is_fresh",
    "is_outer",
    "is_standalone",
    "is_symbolic",
    "is_tensor",
    "known_truth",
    "make_dict",
    "make_list",
    "make_tuple",
    "may_break",
    "memory_key",
    "opaque_like",
    "output_path",
    "pinned",
    "pure",
    "query",
    "refuse",
    "require_joinable",
    "require_same_structure",
    "requires_grad",
    "runtime_text",
    "same_value",
    "set_attribute",
    "set_outputs",
    "set_slot",
    "settle_carries",
    "share_captured",
    "speculate_closure",
    "speculate_subgraph",
    "tensor_info",
    "tensor_like",
    "tensor_operation",
    "to_python",
    "truth",
    "unbox",
    "unflatten",
    "unpack",
    "will_mutate",
    "without_backward",
    "written_in_place",
]
