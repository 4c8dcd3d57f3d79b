"""Calling compiled code, as one autograd node if it has a backward.

That node is our own, around AOTAutograd's forward and backward. It saves what plain autograd saves, and hands
a backward pass that the compiled backward cannot run to the eager graph.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import attrs
import torch

from .. import _torch
from ..ir import modes
from ..ir.graph import Node
from ..ir.metadata import TensorMeta, strides_in_order
from ..runtime.layouts import layout_of, with_layout
from ..tensors.inputs import as_tensor
from . import leaf_hooks
from .backward_fallbacks import History, Pass
from .checking import Check, aliased, copy_of, have_one_layout
from .cores import Core
from .input_forms import varies
from .written_inputs import (
    OVERWRITTEN,
    Versions,
    Witnesses,
    at_versions,
    is_replaced,
    written_among,
)

# The inputs that a call copies for its backward, the tensors that the program may still write, and the inputs
# among those whose new `.data` the backward would read.
_Plan: TypeAlias = tuple[list[int], frozenset[int], list[int]]
_SMALL_BUFFER = 2**12  # In bytes.


class Owner(Protocol):
    """What compiled code asks of its `Unit` during a backward pass."""

    def rerun(
        self, inputs: Sequence[Any], gradients: Sequence[Any], this: Pass, earlier: Sequence[Pass]
    ) -> Sequence[Any]:
        """The gradient of each input in `this` pass, from those of the results, by a second forward."""

    def charge(self, began: float) -> None:
        """Count the time since `began` against what the code gains."""


class InvalidData(Exception):
    """Compiled code has met invalid data, such as a bad index. An eager rerun raises the true error."""


@attrs.frozen(cache_hash=True)
class Exposed:
    """The indices of a core's tensors that may be mutated between its forward and its backward.

    Inputs are numbered first, then results.
    """

    shown: frozenset[int] = frozenset()  # Anything may write to these.
    overwritten: tuple[int, ...] = ()  # The graph itself goes on to write to these inputs.


class Code:
    """Wraps a backend's callable, converting its inputs and fixing the aliasing and strides of its results.

    It is called with the values of its symbolic sizes, an `Exposed`, and the inputs of the core.
    """

    def __init__(self, compiled: Callable[..., Any], core: Core) -> None:
        self.compiled, self.core = compiled, core
        self.floats = [place for place, node in enumerate(core.graph.inputs) if node.value is float]
        self.count = len(core.graph.outputs)
        self.copied: list[int] = []  # Results that the compiler has made aliases of something else.
        self.orders: dict[int, list[int]] = {}  # Eager's axis order, for results whose strides differ.

    def _operands(self, symbols: list[int], inputs: Sequence[Any]) -> list[Any]:
        operands = [*symbols, *inputs]
        for place in self.floats:
            operands[len(symbols) + place] = as_tensor(inputs[place])
        return operands

    def _results(self, outputs: Sequence[Any]) -> Sequence[Any]:
        if self.core.validates:
            is_valid = outputs[self.count]
            if not is_valid.is_cpu:
                _torch.assert_function(is_valid)  # As its own kernels do, so as not to wait for the device.
            elif not is_valid:
                raise InvalidData
        results = list(outputs[: self.count])
        for place in self.copied:
            results[place] = copy_of(results[place])
        for place, order in self.orders.items():
            made = results[place]
            results[place] = made.new_empty_strided(made.shape, strides_in_order(made.shape, order)).copy_(
                made
            )
        return results

    def __call__(self, symbols: list[int], exposed: Exposed, *inputs: Any) -> Sequence[Any]:
        return self._results(self.compiled(*self._operands(symbols, inputs)))


def adapted(compiled: Callable[..., Any], check: Check, symbols: list[int], owner: Owner) -> Code:
    """Wrap a backend's callable in the right kind of `Code`, ready to be checked.

    A trial call shows whether it has a backward, which results alias, and what their strides are.
    """
    code, inputs = Code(compiled, check.core), check.inputs()
    with check.apart_from_the_caller():
        outputs, bare = _torch.call_and_unwrap(compiled, code._operands(symbols, inputs))
    node = next(filter(None, [getattr(output, "grad_fn", None) for output in outputs]), None)
    if halves := _torch.Halves.behind(node):
        code = _Differentiable(halves, check, owner)
        inputs = [value.detach() if isinstance(value, torch.Tensor) else value for value in inputs]
        for place in code.filters:  # So that a copy of one can be told from that of another.
            drawn = torch.randn(inputs[place].shape, generator=check.generator, device="cpu")
            inputs[place] = copy_of(inputs[place]).copy_(drawn)
        with torch.no_grad():
            outputs, saved, _ = halves.forward(code._operands(symbols, inputs))
        code.note_saved(inputs, outputs[: code.count], saved, check)
    elif bare and node is None:
        code = _Bare(bare, check.core)
    code.copied = aliased(outputs[: code.count], inputs)
    for place, (want, got) in enumerate(zip(check.want.outputs, outputs)):
        if torch.is_tensor(want) and torch.is_tensor(got) and not have_one_layout(want, got):
            code.orders[place] = sorted(range(want.dim()), key=want.stride, reverse=True)
    return code


class _Bare(Code):
    """Code that is called without AOTAutograd's wrappers, which cost as much as a small piece does."""

    def __call__(self, symbols: list[int], exposed: Exposed, *inputs: Any) -> Sequence[Any]:
        if self.core.written:
            torch.autograd.graph.increment_version([inputs[place] for place in self.core.written])
        return self._results(self.compiled(self._operands(symbols, inputs)))


class _Differentiable(Code):
    def __init__(self, halves: Any, check: Check, owner: Owner) -> None:
        super().__init__(halves.forward, check.core)
        self.halves, self.owner, self.eager, want = halves, owner, check.eager, check.want
        tensors = [place for place, value in enumerate(want.inputs) if isinstance(value, torch.Tensor)]
        self.edges = [place + 1 for place in tensors]  # Among the Function's arguments.
        # An edge would lead a pass into history that plain autograd does not enter.
        self.unreached = [x for x in tensors if want.inputs[x].requires_grad and want.gradients[x] is None]
        self.constant = [place for place in range(self.count) if place not in halves.needing_grad]
        self.kept = [place for place in tensors if _torch.storage_id(want.inputs[place]) in want.saved]
        self.others = [place for place in tensors if place not in self.kept]
        nodes = self.core.graph.inputs
        self.data = {place for place in self.others if _is_worth_copying(want.inputs[place], nodes[place])}
        self.weights = [place for place in self.others if place not in self.data]
        self.watched = [*self.weights, *self.kept]  # A write to one of these is noticed, by its version.
        self.filters = [x for x in self.kept if nodes[x].is_static and _is_a_filter(want.inputs[x])]
        # Plain autograd keeps these and also views of them, so an assignment to `.data` gives it two values.
        twice = [x for x in want.saved_as_they_are if _torch.storage_id(want.inputs[x]) in want.saved_views]
        self.saved_twice = [x for x in twice if nodes[x].is_static or want.inputs[x].requires_grad]
        self.saved_as_they_are = [x for x in self.kept if x in want.saved_as_they_are]
        self._plans: dict[Exposed, _Plan] = {}
        self.saves_nothing = not want.saved
        # The check has taken autocast's casts as leaves. Autograd runs them in the reverse of their order.
        casts = sorted(x for x in want.timeline.arrivals if x in self.core.hidden)
        self.arrivals = [casts.pop() if x in self.core.hidden else x for x in want.timeline.arrivals]
        self.reads = [want.timeline.reads.get(place, []) for place in self.kept]
        # Kept though the compiled backward may not need them, so that a write is refused as it would be.
        self.kept_results = [x for x, out in enumerate(want.outputs) if _torch.storage_id(out) in want.saved]
        self.borrowed: list[tuple[int, int]] = []
        self.relaid: list[tuple[int, int, tuple[int, ...]]] = []
        # Saved inputs of which plain autograd keeps a view, which an assignment to `.data` leaves alone.
        self.viewed: list[int] = []
        self.witnesses = Witnesses()
        self.is_deterministic = torch.are_deterministic_algorithms_enabled()

    def note_saved(self, inputs: list[Any], outputs: Sequence[Any], saved: list[Any], check: Check) -> None:
        """Sort the tensors that the compiled forward has `saved` into `borrowed` and `relaid`.

        A `borrowed` one is an input or a result that plain autograd does not save. A `relaid` one is a
        filter's copy, made for other strides, which would miss a write to the filter.
        """
        places = {
            _torch.storage_id(x): place for place, x in enumerate([*inputs, *outputs]) if torch.is_tensor(x)
        }
        plain = [*check.want.inputs, *check.want.outputs]
        for index, tensor in enumerate(saved):
            if (place := places.get(_torch.storage_id(tensor))) is None:
                continue
            if _torch.storage_id(plain[place]) not in check.want.saved:
                self.borrowed.append((index, place))
            elif place in self.kept and place not in check.want.saved_as_they_are:
                self.viewed.append(index)
        for place in self.filters:
            weight = inputs[place]
            alike = (at for at, x in enumerate(saved) if x.dtype is weight.dtype and torch.equal(x, weight))
            # AOTAutograd lists saved inputs first, relaid or not. A later match is the program's own copy.
            if (first := next(alike, None)) is not None and saved[first].stride() != weight.stride():
                self.relaid.append((first, place, saved[first].stride()))
                if place not in check.want.saved_as_they_are:
                    self.viewed.append(first)
        self.witnesses = Witnesses.among(saved, [x for x in inputs if torch.is_tensor(x)])

    def __call__(self, symbols: list[int], exposed: Exposed, *inputs: Any) -> Sequence[Any]:
        if (plan := self._plans.get(exposed)) is None:
            copied = [x for x in self.others if x in exposed.overwritten or x in self.data & exposed.shown]
            copied = [x for x in copied if x not in self.core.statistics]
            assignable = [x for x in self.saved_as_they_are if x in exposed.shown]
            plan = self._plans[exposed] = copied, exposed.shown.difference(copied), assignable
        given = list(inputs)
        for place in self.unreached:
            given[place] = given[place].detach()
        for place in plan[0]:  # Plain autograd does not need these, so the program may write to them.
            given[place] = _with_history_copied(given[place])
        return _apply((self, symbols, plan), *given)  # type: ignore[no-any-return]

    def forward(self, ctx: Any, symbols: list[int], plan: _Plan, inputs: Sequence[Any]) -> Any:
        ctx.copied, exposed, assignable = plan
        outputs, saved, ctx.sizes = self.halves.forward(self._operands(symbols, inputs))
        results = self._results(outputs)
        for index, place in self.borrowed:
            if place in exposed:
                saved[index] = copy_of(saved[index])
        for index, place, _ in self.relaid:
            saved[index] = inputs[place]
        for index in self.viewed:
            saved[index] = saved[index].detach()
        ctx.code, ctx.symbols, ctx.count, ctx.passes = self, symbols, len(saved), ()
        # Hooks, such as a checkpoint's, decide what becomes of a saved tensor, so none may be held past them.
        has_hooks = _torch.has_saved_tensor_hooks()
        kept = ctx.kept = [*self.kept, *self.others] if has_hooks else self.kept
        watched = self.weights if has_hooks else self.watched
        held = ctx.held = list(inputs)
        for place in kept:
            saved.append(inputs[place])
            held[place] = None
        ctx.versions = [(inputs[x], _torch.version_of(inputs[x])) for x in watched if x in exposed]
        ctx.layouts = () if has_hooks else [(kept.index(x), layout_of(inputs[x])) for x in assignable]
        statistics = () if has_hooks else self.core.statistics
        ctx.statistics = [(inputs[x], _torch.version_of(inputs[x])) for x in statistics]
        if self.saved_twice:
            ctx.aliases = [(inputs[x], inputs[x].detach()) for x in self.saved_twice if not has_hooks]
        ctx.save_for_backward(*saved, *[results[place] for place in self.kept_results])
        ctx.set_materialize_grads(False)
        ctx.hooks_so_far = leaf_hooks.hooks_set_so_far()
        if self.constant:
            ctx.mark_non_differentiable(*[results[place] for place in self.constant])
        return tuple(results)

    def backward(self, ctx: Any, gradients: list[Any]) -> Sequence[Any]:
        """Run the compiled backward, or `rerun` if that cannot do this pass.

        A pass that covers only some results or inputs keeps the saved inputs, as plain autograd would.
        """
        inputs, versions, earlier = ctx.held, ctx.versions, ctx.passes
        if inputs is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, without retain_graph=True."
            )
        if self.saved_twice and any(is_replaced(*pair) for pair in ctx.aliases):
            raise RuntimeError(OVERWRITTEN)
        given = [gradients[place] for place in self.halves.needing_grad]
        can_serve, frees = not earlier and self._can_serve(given), not _torch.keeps_graph()
        try:
            saved = [] if earlier else list(ctx.saved_tensors)
        except RuntimeError:
            if not (can_serve and written_among(versions)):
                raise
            with at_versions(versions):
                saved = list(ctx.saved_tensors)
            self._replay(ctx, gradients, saved, versions)
        for index, layout in () if earlier else ctx.layouts:
            tensor = saved[ctx.count + index]
            if (restored := with_layout(tensor, layout)) is not tensor:
                saved = [restored if x is tensor else x for x in saved]
        if written_among(ctx.statistics):
            self._replay(ctx, gradients, saved, ctx.statistics)
        if ctx.hooks_so_far != leaf_hooks.hooks_set_so_far():
            self._mind_new_hooks(ctx, saved)
        needed = self._needed(ctx) if frees or not can_serve else ctx.needs_input_grad
        is_whole = needed == ctx.needs_input_grad and all(x is not None for x in given)
        if frees and is_whole and not self.saves_nothing:
            ctx.held = ctx.versions = ctx.aliases = None
        keeps_inputs = frees and ctx.held is not None
        is_checkpointed = ctx.kept is not self.kept  # Then plain autograd recomputes the activations too.
        if keeps_inputs or not can_serve:
            inputs, this = list(inputs), Pass.of(gradients, needed[1:])
            for place, tensor in zip(ctx.kept, saved[ctx.count :]):
                inputs[place] = tensor
                if keeps_inputs:
                    ctx.versions = [*ctx.versions, (tensor, _torch.version_of(tensor))]
            if keeps_inputs:
                ctx.held, ctx.passes = inputs, (*earlier, this)
                if not (earlier or is_checkpointed):
                    ctx.checksums = self.witnesses.checksums(saved)
        if can_serve:
            del saved[ctx.count :], inputs, versions
            gradients.clear()
            ctx.maybe_clear_saved_tensors()
            return self._compiled_backward(ctx, saved, given)
        if written_among(versions) or not (is_checkpointed or self._repeats(ctx, inputs, saved, earlier)):
            raise RuntimeError(OVERWRITTEN)
        return self.owner.rerun(self._for_the_eager_graph(ctx, inputs), gradients, this, earlier)

    def _mind_new_hooks(self, ctx: Any, saved: list[Any]) -> None:
        began = time.perf_counter()
        edges = {edge - 1: node for edge, (node, _) in zip(self.edges, ctx.next_functions) if node}
        needed, kept = self._needed(ctx), saved[ctx.count :] or [ctx.held[place] for place in self.kept]
        nodes = {turn: edges[x] for turn, x in enumerate(self.arrivals) if x in edges and needed[x + 1]}
        copies = {edges[x] for x in (*self.core.hidden, *ctx.copied) if x in edges}
        leaf_hooks.order_and_watch(nodes, copies, list(zip(self.reads, kept)))
        self.owner.charge(began)

    def _for_the_eager_graph(self, ctx: Any, inputs: Sequence[Any]) -> list[Any]:
        with _torch.without_transforms():  # A pass under `vmap` may not set requires_grad.
            made = list(map(_as_it_was, inputs, ctx.needs_input_grad[1:]))
            for place in self.unreached:  # A pass within the core may end at it.
                made[place] = made[place].detach().requires_grad_()
        return made

    def _compiled_backward(self, ctx: Any, saved: list[Any], given: list[Any]) -> Sequence[Any]:
        for index, _, strides in self.relaid:
            saved[index] = saved[index].new_empty_strided(saved[index].shape, strides).copy_(saved[index])
        return self.halves.backward(ctx.sizes, saved, given)[len(ctx.symbols) :]  # type: ignore[no-any-return]

    def _replay(self, ctx: Any, gradients: list[Any], saved: list[Any], versions: Versions) -> None:
        """Run this pass on the eager graph, so that autograd raises if it needs an input written since."""
        this, inputs = Pass.of(gradients, self._needed(ctx)[1:]), list(ctx.held)
        with at_versions(versions):
            for place, tensor in zip(ctx.kept, saved[ctx.count :]):
                inputs[place] = tensor
            history = History.of(self.core, self.eager, self._for_the_eager_graph(ctx, inputs), this.wanted)
        history.gradients(this, gradients)

    def _repeats(self, ctx: Any, inputs: Sequence[Any], saved: list[Any], earlier: Sequence[Pass]) -> bool:
        """Whether the forward still gives what it has `saved`. An `earlier` pass has left only checksums."""
        detached = [self._as_compiled_for(place, value) for place, value in enumerate(inputs)]

        def forward() -> Any:
            return self.halves.forward(self._operands(ctx.symbols, detached))[1]

        if earlier:
            return self.witnesses.match_checksums(ctx.checksums, forward)
        return self.witnesses.match(saved, forward)

    def _as_compiled_for(self, place: int, value: Any) -> Any:
        if type(meta := self.core.graph.inputs[place].value) is not TensorMeta:
            return value
        layout: Any = meta.dtype, meta.device, meta.shape, meta.strides
        if varies(self.core, place):
            layout = meta.dtype, meta.device, value.shape, value.stride()
        return with_layout(value.detach(), layout)

    def _needed(self, ctx: Any) -> tuple[bool, ...]:
        return _torch.inputs_needing_gradients(ctx, self.edges)

    def _can_serve(self, gradients: list[Any]) -> bool:
        return (
            not (torch.is_grad_enabled() or is_unusual_pass(gradients))
            and all(gradient is not None for gradient in gradients)
            and torch.are_deterministic_algorithms_enabled() == self.is_deterministic
        )


def _is_worth_copying(tensor: torch.Tensor, node: Node) -> bool:
    """Whether an input is cheap enough to copy for the backward: a batch, an activation or a small buffer.

    A weight is not copied. A write to it is only detected, by its version.
    """
    return not node.is_static or (not tensor.requires_grad and tensor.nbytes <= _SMALL_BUFFER)


def _is_a_filter(weight: torch.Tensor) -> bool:
    return weight.dim() >= 4 and weight.is_floating_point()


def _with_history_copied(tensor: torch.Tensor) -> torch.Tensor:
    if (copy := tensor.clone()).stride() == tensor.stride():
        return copy
    if not tensor.requires_grad:
        return copy_of(tensor)
    return _Restrided.apply(tensor)  # type: ignore[no-any-return]


class _Restrided(torch.autograd.Function):
    """A differentiable copy that keeps a tensor's strides, even where they leave gaps or overlap."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return copy_of(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return gradients


def _as_it_was(value: Any, required_grad: bool) -> Any:
    """`value` with the requires_grad that it had in the forward. A weight's may have changed since."""
    if not isinstance(value, torch.Tensor) or value.requires_grad == required_grad:
        return value
    if not required_grad:
        return value.detach()
    try:
        with torch.enable_grad():
            return value.requires_grad_().view_as(value)
    finally:
        value.requires_grad_(False)


def is_unusual_pass(gradients: Sequence[Any]) -> bool:
    """Whether a backward pass must run eagerly, because of the present modes or unusual `gradients`.

    The modes are autocast, forward-mode AD, dispatch modes and transforms.
    """
    if _torch.is_any_autocast_enabled() or _torch.has_dual_level() or modes.is_intercepted():
        return True
    return not all(gradient is None or _torch.is_plain_gradient(gradient) for gradient in gradients)


class CompiledFunction(torch.autograd.Function):
    boxed_grads_call = _torch.TAKES_BOXED_GRADIENTS  # So that a kernel can free each one after its last use.

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Any) -> Any:
        return call[0].forward(ctx, call[1], call[2], inputs)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        return None, *ctx.code.backward(ctx, given[0] if _torch.TAKES_BOXED_GRADIENTS else list(given))


_torch.hide_from_dynamo(CompiledFunction.forward, CompiledFunction.backward)
_apply = super(torch.autograd.Function, CompiledFunction).apply
