"""AOTAutograd's Function for one compiled graph, without the steps that an ordinary graph has no use for.

Those steps take about a tenth of a millisecond in all, which a model in pieces pays for every layer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from . import releases

_OWN_MEMORY = "non_alias", "unsafe_view_alias"
# Not every release has each of these.
_EXTRAS = (
    "act_input_indices",
    "act_input_paths",
    "bw_donated_idxs",
    "disable_saved_tensors_hooks",
    "dynamic_outputs",
    "dynamic_saved_tensors_idxs",
    "indices_of_inputs_that_requires_grad_with_mutations_in_bw",
    "is_rng_op_functionalized",
    "num_backward_tokens",
    "num_graphsafe_rng_states",
    "num_intermediate_bases",
    "num_opaque_objects_saved_for_bw",
    "num_symints_saved_for_bw",
    "num_tensors_saved_with_no_vc_check",
    "tokens",
)


@attrs.define(eq=False)
class Lean:
    """Calls what AOTAutograd gave. The first call shows whether later ones can go straight to the kernels."""

    compiled: Callable[..., Any]
    _is_new: bool = True
    _apply: Callable[..., Any] | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self._apply is not None and torch.is_grad_enabled():
            return self._apply(*inputs)
        outputs = self.compiled(*inputs)
        if self._is_new and torch.is_grad_enabled():
            self._is_new = False
            node: Any = next(filter(None, [getattr(output, "grad_fn", None) for output in outputs]), None)
            if _is_ordinary(getattr(node, "_forward_cls", None)) and _joins(node, inputs, outputs):
                self._apply = _lean_apply(node._forward_cls)
        return outputs


def _is_ordinary(full: Any) -> bool:
    """It writes nothing, saves only tensors, and gives new tensors, or inputs that take no gradient."""
    if not hasattr(full, "compiled_fw") or releases.RELEASE > releases.NEWEST:
        return False
    facts = full.metadata
    return (
        full.maybe_subclass_metadata is None
        and facts.grad_enabled_mutation is None
        and not any(getattr(facts, name, None) for name in _EXTRAS)
        and all(fact.mutation_type.name == "NOT_MUTATED" for fact in facts.input_info)
        and all(
            fact.output_type.name in _OWN_MEMORY
            or (fact.output_type.name == "is_input" and not fact.requires_grad)
            for fact in facts.output_info
        )
        and len(facts.subclass_tangent_meta) == sum(fact.requires_grad for fact in facts.output_info)
    )


def _joins(node: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
    """Whether the wrappers around the Function have passed everything through as it is."""
    if not all(type(value) in (torch.Tensor, torch.nn.Parameter) for value in (*inputs, *outputs)):
        return False
    edges = [id(edge[0].variable) if hasattr(edge[0], "variable") else edge for edge in node.next_functions]
    wanted = [
        id(x) if x.is_leaf and x.requires_grad else (x.grad_fn, x.output_nr * x.requires_grad) for x in inputs
    ]
    facts = node._forward_cls.metadata.output_info
    slots = [(node, place) if fact.requires_grad else (None, 0) for place, fact in enumerate(facts)]
    return edges == wanted and [(out.grad_fn, out.output_nr) for out in outputs] == slots


def _lean_apply(full: Any) -> Callable[..., Any]:
    """A subclass, so that torch's own backward can take the first pass and any that is unusual."""
    facts, is_boxed = full.metadata, getattr(full, "boxed_grads_call", False)
    count, views = len(facts.output_info), tuple(facts.unsafe_view_out_indices)
    results_facts = list(enumerate(facts.output_info))
    passed = {place: fact.base_idx for place, fact in results_facts if fact.output_type.name == "is_input"}
    learning = [place for place, fact in results_facts if fact.requires_grad]
    constant = [place for place in range(count) if place not in learning and place not in passed]
    has_autocast = torch._C._is_any_autocast_enabled()
    run_forward = _bare(full.compiled_fw, has_autocast)
    run_backward: Any = None
    fitting: Any = None  # Strides of gradients that need no copy.

    def forward(ctx: Any, *inputs: Any) -> Any:
        results = list(run_forward(list(inputs)))
        ctx.save_for_backward(*[saved.detach() if saved._is_view() else saved for saved in results[count:]])
        for place in views:
            if results[place]._is_view():
                results[place] = torch.ops.aten._unsafe_view.default(results[place], results[place].shape)
        if len(learning) < count:
            ctx.mark_non_differentiable(*[results[place] for place in constant])
            ctx._materialize_non_diff_grads = False
            return tuple([None if place in passed else results[place] for place in range(count)])
        return tuple(results[:count])

    def backward(ctx: Any, *given: Any) -> Any:
        nonlocal fitting, run_backward
        incoming: Any = given[0] if is_boxed else given
        gradients = incoming if len(learning) == count else [incoming[place] for place in learning]
        strides = [part.stride() if _is_plain(part) else None for part in gradients]
        if strides == fitting and not (
            torch.is_grad_enabled()
            or torch._C._get_deterministic_algorithms()
            or torch._C._are_functorch_transforms_active()
        ):
            operands = [*ctx.saved_tensors, *gradients]
            ctx.maybe_clear_saved_tensors()
            del gradients
            if is_boxed:  # Now the kernels can free each one.
                incoming.clear()
            return tuple(run_backward(operands))
        fits = None not in strides and _need_no_copy(gradients, facts)
        results = full.backward(ctx, *given)
        if fits and getattr(full.compiled_bw, "_boxed_call", False):
            run_backward = _bare(full.compiled_bw, has_autocast)
            fitting = strides
        return results

    _hide_from_dynamo(forward)
    _hide_from_dynamo(backward)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    lean: Any = type(full.__name__, (full,), methods)
    lean._backward_cls.symints = lean._backward_cls.opaque_objects = ()
    lean._backward_cls._tensors_no_vc_check = []
    apply: Callable[..., Any] = super(torch.autograd.Function, lean).apply

    def passing_through(*inputs: Any) -> Any:
        return [
            inputs[passed[place]] if place in passed else part for place, part in enumerate(apply(*inputs))
        ]

    return passing_through if passed else apply


def _is_plain(gradient: Any) -> bool:
    return type(gradient) is torch.Tensor and not (gradient.is_neg() or gradient._is_zerotensor())


def resolve_lazy_gradients(node: Any) -> None:
    """For each backward of this node's Function. Kernels read memory, which a lazy zero or sign is not in."""
    full = node._forward_cls
    backward, is_boxed = full.backward, getattr(full, "boxed_grads_call", False)

    def resolved(gradient: Any) -> Any:
        return gradient.clone() if type(gradient) is torch.Tensor and not _is_plain(gradient) else gradient

    def resolving(ctx: Any, *given: Any) -> Any:
        gradients = given[0] if is_boxed else list(given)
        if all(part is None or _is_plain(part) for part in gradients):
            return backward(ctx, *given)
        are_zeros = all(part is None or part._is_zerotensor() for part in gradients)
        gradients[:] = map(resolved, gradients)
        results = backward(ctx, *(given if is_boxed else gradients))
        # A lazy zero stays zero at an infinite slope.
        return tuple(torch.zeros_like(part) if are_zeros and part is not None else part for part in results)

    _hide_from_dynamo(resolving)
    full.backward = staticmethod(resolving)


def _need_no_copy(gradients: Sequence[torch.Tensor], facts: Any) -> bool:
    from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchAutograd

    pairs = zip(gradients, facts.subclass_tangent_meta)
    return all(AOTDispatchAutograd.process_runtime_tangent(*pair)[0] is pair[0] for pair in pairs)


def _bare(compiled: Any, has_autocast: bool) -> Callable[[list[Any]], Any]:
    """Inductor's own wrappers only matter in a first call, and to hide it from Dynamo."""
    from torch._inductor.output_code import CompiledFxGraph

    hiding = torch.compiler.disable(_bare).__code__
    while getattr(compiled, "__code__", None) is hiding:
        compiled = compiled.__wrapped__
    bare: Any = compiled.current_callable if type(compiled) is CompiledFxGraph else compiled

    def without_autocast(operands: list[Any]) -> Any:
        with torch._C._DisableAutocast():
            return bare(operands)

    return without_autocast if has_autocast else bare


def _hide_from_dynamo(function: Any) -> None:
    """With all that it calls, and at no cost to a call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
