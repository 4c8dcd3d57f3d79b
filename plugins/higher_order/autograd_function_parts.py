"""Traces the methods of an `autograd.Function`, each with a stand-in for `ctx`."""

from __future__ import annotations

import itertools
from typing import Any

import attrs
import torch
from torch.autograd import Function

from ...core import plugin_api as api

_MOST_LEARNING = 5
_PLAIN_MARKS = {"save_for_backward", "save_for_forward", "mark_non_differentiable"}


class Context:
    """Stands in for `ctx` while tracing. Its calls and attributes go to the real `ctx` at run time."""

    __slots__ = ("__dict__", "_marks", "needs_input_grad", "saved_tensors")
    saved_tensors: tuple[Any, ...]

    def __init__(self, needs_input_grad: Any) -> None:
        self.needs_input_grad = needs_input_grad
        self._marks: dict[str, Any] = {}

    def save_for_backward(self, *tensors: Any) -> None:
        self._marks["save_for_backward"] = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        self._marks["mark_dirty"] = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._marks["mark_non_differentiable"] = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._marks["set_materialize_grads"] = (value,)

    def save_for_forward(self, *tensors: Any) -> None:
        self._marks["save_for_forward"] = tensors


class UnknownNeeds:
    """Stands in for a `needs_input_grad` that differs between runs or transforms, and refuses every read."""

    def __getitem__(self, place: Any = None) -> Any:
        api.refuse("A Function reads `needs_input_grad`, which is only known when the graph runs.")

    __iter__ = __len__ = __eq__ = __repr__ = __getitem__


def fill(ctx: Any, marks: dict[str, Any], stored: dict[str, Any]) -> None:
    """Apply to a real `ctx` the calls (`marks`) and attributes (`stored`) that a `Context` recorded."""
    for method, values in marks.items():
        getattr(ctx, method)(*values)
    for name, value in stored.items():
        setattr(ctx, name, value)


def has_setup(cls: Any) -> bool:
    return cls.setup_context is not Function.setup_context


def backward_of(cls: Any) -> Any:
    return cls.backward if cls.vjp is Function.vjp else cls.vjp


def _filled(needs: Any, saved: Any, stored: Any) -> Context:
    ctx = Context(needs)
    ctx.saved_tensors = saved
    vars(ctx).update(stored)
    return ctx


def run_backward(cls: Any, needs: Any, marks: Any, stored: Any, gradients: Any, records: bool = False) -> Any:
    with torch.set_grad_enabled(records):
        result = backward_of(cls)(_filled(needs, marks.get("save_for_backward", ()), stored), *gradients)
    if isinstance(result, list):
        api.refuse("A Function's backward gives a list.")
    return result if isinstance(result, tuple) else (result,)


def _run_recorded_backward(*args: Any) -> Any:
    return run_backward(*args, records=True)  # type: ignore[misc]


def _run_jvp(cls: Any, needs: tuple[bool, ...], marks: Any, stored: Any, tangents: Any) -> Any:
    return cls.jvp(_filled(needs, marks.get("save_for_forward", ()), stored), *tangents)


def _defines(cls: Any) -> tuple[bool, bool]:
    return backward_of(cls) is not Function.backward, cls.jvp is not Function.jvp


def laid_out(t: api.Tracer, subgraph: api.Subgraph) -> tuple[list[api.Variable], Any]:
    """Make `subgraph` output each distinct leaf of its result once.

    Returns those leaves, and the result's structure with each leaf replaced by its index among them.
    """
    leaves = list(dict.fromkeys(subgraph.outputs))
    # What is put on `ctx` must be the very object, since `backward` may change it or see it changed.
    shared = [api.is_outer(subgraph, leaf) and issubclass(leaf.cls, list | dict | set) for leaf in leaves]
    api.set_outputs(
        t, subgraph, [api.by_reference(t, leaf) if outer else leaf for leaf, outer in zip(leaves, shared)]
    )
    places = [api.from_python(t, leaves.index(leaf)) for leaf in subgraph.outputs]
    return leaves, api.to_python(t, api.unflatten(t, subgraph, places))


def result_like(t: api.Tracer, leaf: api.Variable, needs_grad: bool, **more: Any) -> api.Variable:
    if not api.is_tensor(leaf):
        return leaf
    dtype = api.tensor_info(t, leaf).dtype
    return api.tensor_like(
        t, leaf, requires_grad=needs_grad and (dtype.is_floating_point or dtype.is_complex), **more
    )


def _as_stored(t: api.Tracer, leaf: api.Variable) -> api.Variable:
    """A fresh Variable for a tensor, number or string saved on `ctx`, without the original's Source."""
    if api.is_tensor(leaf):
        return api.tensor_like(t, leaf)
    is_plain = leaf.cls in (int, float, str) and not api.is_symbolic(leaf)
    return api.from_python(t, api.to_python(t, leaf)) if is_plain else leaf


@attrs.frozen
class Rules:
    """Traces the `backward` and `jvp` of one Function call, given what its forward has left on `ctx`."""

    cls: api.Variable
    needs: tuple[bool, ...]
    marks: dict[str, Any]  # `marks` and `stored` hold indices into `leaves`.
    stored: dict[str, Any]
    leaves: list[api.Variable]

    def backward(self, t: api.Tracer, results: list[api.Variable]) -> api.Subgraph:
        return self._traced(t, run_backward, results, "backward_graph")

    def require_quiet(self, t: api.Tracer, *, results: Any = None, args: Any = None) -> None:
        """Refuse if `backward` (traced for `results`) or `jvp` (for `args`) has effects or draws randomly.

        They really run in the graph, before the replay, so it also refuses if the call has changed an object.
        """
        if api.has_changes(t) or sum(self.needs) > _MOST_LEARNING:
            raise api.Unsupported(
                "A Function under a transform has many inputs, or follows a change to an object.",
                "Make the change afterwards.",
            )
        has_backward, has_jvp = api.to_python(t, api.call(t, _defines, self.cls))
        ways = [(run, results) for run in (run_backward, _run_recorded_backward) if has_backward and results]
        ways += [(_run_jvp, args)] if has_jvp and args else []
        # Each transform asks for other gradients.
        subsets = list(filter(any, itertools.product(*[{need, False} for need in self.needs])))
        for (run, given), needs in itertools.product(ways, subsets or [self.needs]):
            rule = attrs.evolve(self, needs=needs)._traced(
                t, run, given, "backward" if given is results else "jvp"
            )
            if rule.mutates or rule.is_random:
                raise api.Unsupported(
                    "A Function's `backward` or `jvp` writes a tensor or draws random numbers."
                )

    def _traced(self, t: api.Tracer, run: Any, given: list[api.Variable], name: str) -> api.Subgraph:
        if self.marks.keys() - _PLAIN_MARKS:
            raise api.Unsupported(
                "An autograd.Function marks tensors dirty or leaves gradients unmaterialised.",
                "Use `treetrace.trace`, and differentiate outside the call.",
            )
        places, structure = api.flatten(t, api.from_python(t, (self.marks, self.stored)))
        kept = [_as_stored(t, self.leaves[api.to_python(t, place)]) for place in places]
        marks, stored = api.unpack(t, api.unflatten(t, structure, kept))
        directions = [
            api.tensor_like(t, leaf, requires_grad=False, path_dependent=True)
            if api.is_tensor(leaf)
            else api.from_python(t, None)
            for leaf in given
        ]
        subgraph = api.speculate_subgraph(
            t,
            api.as_callable(t, lambda t, *rest: api.call(t, run, self.cls, self.needs, *rest)),
            [marks, stored, api.make_tuple(directions)],
            name=name,
        )
        api.set_outputs(t, subgraph, subgraph.outputs)
        return subgraph
