"""`Options`: the settings of one trace."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from .bytecode.decoder import Instruction
from .ir.graph import Node
from .ir.guards import Guard
from .ir.metadata import TensorMeta
from .registry import PluginSet
from .sizes.policy import ShapePolicy


@attrs.frozen
class Options:
    """All that decides what a call is captured as, besides the call itself."""

    plugins: PluginSet
    policy: ShapePolicy
    eager: bool = True  # Our own executor runs the graph. Only `lower/` and outside plugins may ask.
    standalone: bool = False  # No guard function runs before the graph, so none computes numbers for it.
    exporting: bool = False
    connects_dropout: bool = False  # An inactive dropout gives a Variable of its own.
    branch_on_sizes: bool = False  # A test of a symbolic size is left to the running graph.
    excuses_torchs_dims: bool = True  # torch's own Dims need not hold at size 1, as in torch.
    directed: bool = False  # `torch.compiler.disable` and `graph_break` are obeyed.
    may_break: bool = False  # A refusal only ends a graph, so no great effort is made to avoid one.
    sought: Guard | None = None  # A failed guard of an earlier capture. The trace notes where it recurs.
    stepper: Callable[..., Instruction] | None = None  # With `by_cases`, it runs each instruction.
    by_cases: bool = False  # Every instruction can be undone from the start, and not only after a join.
    failures: tuple[tuple[Node, Exception], ...] = ()  # Pretend that these nodes of earlier traces raise.
    before_failure: dict[int, TensorMeta] = attrs.Factory(dict)  # What inputs were before that run, by id.
