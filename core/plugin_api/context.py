"""What a model may ask about the trace that it runs in."""

from __future__ import annotations

from ..tracer import Tracer


def grad_enabled(t: Tracer) -> bool:
    """The grad mode at this point of the program."""
    return t.recording.modes.grad


def is_eager(t: Tracer) -> bool:
    """Whether treetrace runs this graph, with any backend. False for `capture` and `export`.

    Their nodes must be what torch's compilers expect.
    A model can avoid asking, by calling `eager_only` or passing `for_compiler`.
    """
    return t.options.eager


def is_standalone(t: Tracer) -> bool:
    """Whether the graph is for `export`, or for `capture` with the function's own signature."""
    return t.options.standalone


def may_break(t: Tracer) -> bool:
    """Whether a refusal only causes a graph break, as under `compile`, which then runs plain Python."""
    return t.options.may_break


def in_subgraph(t: Tracer) -> bool:
    """Whether this point of the program is in a branch or a loop on data, or in the body of an op."""
    return t.recording.in_subgraph


def has_changes(t: Tracer) -> bool:
    """Whether the call has so far mutated an outside object, or registered a hook on a tensor.

    Effects are replayed after the graph, so Python code that an op runs in the graph would not see them.
    """
    return bool(t.heap.mutated or t.recording.hooks)
