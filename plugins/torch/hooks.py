"""Models of hooks on tensors and on their `grad_fn`s.

A hook is really registered once the graph has run. For a backward pass in the same call it is traced: into a
subgraph that torch's engine calls or, if it has side effects and leaves the gradient alone, after the pass.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import attrs
import torch
from torch.utils.hooks import RemovableHandle

from ...core import _torch
from ...core import plugin_api as api
from ...variables import TensorVariable, UnknownVariable, Variable
from ...variables.values import NONE, tick

table = api.ModelTable()
_HANDLE = "The handle of a tensor's hook is used, which only exists once the graph has run."
_HINT = "Run the backward pass outside."


@table.model(torch.Tensor.register_hook)
def _register_hook(t: api.Tracer, self: TensorVariable, /, hook: Variable) -> Variable:
    if not api.truth(t, api.get_attribute(t, self, "requires_grad")):
        text = "cannot register a hook on a tensor that doesn't require gradient"
        raise api.error(t, RuntimeError, text)
    if t.recording.in_backward:
        raise api.UnsupportedCall("A hook registers another in the middle of a backward pass.", _HINT)
    api.eager_only(
        t, api.UnsupportedCall("A compiled graph runs no hook of a tensor.", "Use `treetrace.trace`.")
    )
    t.recording.has_own_gradients |= t.recording.in_subgraph
    t.recording.hooks.append((self, hook))
    api.defer(t, "register a hook on a tensor", torch.Tensor.register_hook, self, hook)
    keep_history(t, self, len(t.recording.writes))
    return api.call(t, _Handle, self, hook)


def keep_history(t: api.Tracer, tensor: TensorVariable, since: int) -> None:
    def check() -> None:
        if any(written.storage is tensor.storage for _, written, _ in t.recording.writes[since:]):
            raise api.Unsupported("A tensor is written in place after it has been given a hook.")

    t.heap.final_checks.append(check)


class _Handle(RemovableHandle):
    """Stands in for a `RemovableHandle`, which only exists once the graph has run."""

    def __init__(self, tensor: Any, hook: Any) -> None:
        self._left = [(tensor, hook)]

    def remove(self) -> None:
        if self._left:
            _remove(*self._left.pop())

    def __enter__(self) -> _Handle:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.remove()

    def __getattr__(self, *args: Any) -> Any:
        api.refuse(_HANDLE)

    __repr__ = __getattr__
    __class__ = property(__getattr__)


def _remove(tensor: Any, hook: Any) -> None:
    """Remove `hook` from `tensor`. A stub for polyfills, modelled by `_remove_hook`."""


table.represent(api.VariableKind(rebuild=lambda t, handle: api.refuse(_HANDLE)), _Handle)


@table.model(_remove)
def _remove_hook(t: api.Tracer, tensor: TensorVariable, hook: Variable) -> None:
    if t.recording.in_subgraph or t.recording.in_backward or t.recording.hooks.count((tensor, hook)) != 1:
        raise api.UnsupportedCall(
            "A hook is removed in a branch or a backward pass, or was registered twice."
        )
    t.recording.hooks.remove((tensor, hook))
    api.defer(t, "remove a hook from a tensor", _torch.remove_last_hook, tensor, hook)


def register_on_node(
    t: api.Tracer, tensor: TensorVariable, since: int, method: str, hook: Variable
) -> Variable:
    """Register `hook` on `tensor.grad_fn` once the graph has run, for a backward pass after the call.

    `since` is the number of tensor mutations that the trace had recorded when the program read `grad_fn`.
    """
    keep_history(t, tensor, since)
    api.eager_only(
        t, api.UnsupportedCall("A compiled graph runs no hook of a `grad_fn`.", "Use `treetrace.trace`.")
    )
    t.recording.has_own_gradients = True
    api.defer(t, "register a hook on a grad_fn", _hook_node, tensor, api.from_python(t, method), hook)
    return UnknownVariable(_Handle, api.UnsupportedValue(_HANDLE))


def _hook_node(tensor: torch.Tensor, method: str, hook: Any) -> None:
    getattr(tensor.grad_fn, method)(hook)


@attrs.frozen
class Hooks:
    """The tensor hooks that one backward pass fires."""

    bodies: list[tuple[TensorVariable, api.Subgraph]]
    onlookers: list[tuple[TensorVariable, Variable]]  # In the order in which they fire.

    @classmethod
    def among(cls, t: api.Tracer, fired: list[int]) -> Hooks:
        bodies, onlookers = [], []
        for tensor, hook in [t.recording.hooks[place] for place in fired]:
            body = _without_side_effects(t, tensor, hook)
            onlookers.append((tensor, hook)) if body is None else bodies.append((tensor, body))
        watched = {tensor for tensor, _ in onlookers}
        if (bodies and onlookers) or (len(watched) > 1 and any(tensor.meta.is_leaf for tensor in watched)):
            raise api.UnsupportedCall(
                "Hooks with side effects fire in an order that only the engine knows.", _HINT
            )
        return cls(bodies, onlookers)

    @property
    def watched(self) -> list[TensorVariable]:
        return list(dict.fromkeys(tensor for tensor, _ in self.onlookers))

    def arguments(self) -> list[Any]:
        """The arguments that `firing` needs for these hooks."""
        operands = [(tensor, body.captured) for tensor, body in self.bodies]
        return [self.watched, operands, *[body for _, body in self.bodies]]

    def look_on(self, t: api.Tracer, gradients: Sequence[Any], has_accumulated: bool) -> None:
        """Trace the hooks that have side effects but only observe their gradient, after the backward node.

        They run later than in eager mode, so they may not touch what the pass reads or accumulates into.
        """
        seen, born, root = dict(zip(self.watched, gradients)), tick(), t.recording.root
        written, first = len(t.recording.writes), len(root.nodes)
        try:
            results = [_call(t, hook, seen[tensor]) for tensor, hook in self.onlookers]
        except api.Raised:
            raise api.UnsupportedCall("A hook raises in the middle of a backward pass.", _HINT) from None
        if any(result is not NONE for result in results):
            raise api.UnsupportedCall("A hook has side effects, and also changes its gradient.", _HINT)
        own = {*root.nodes[first:], *[gradient.node for gradient in gradients]}
        read = [part for node in root.nodes[first:] for part in node.inputs if part not in own]
        if any(tensor.storage.born < born for _, tensor, _ in t.recording.writes[written:]) or (
            has_accumulated and not all(getattr(part.value, "requires_grad", True) for part in read)
        ):
            raise api.UnsupportedCall(
                "A hook has side effects, and uses a tensor that the pass may use too.", _HINT
            )


def gradient_like(t: api.Tracer, tensor: Variable) -> Variable:
    like = cast(TensorVariable, api.tensor_like(t, tensor, requires_grad=False, path_dependent=True))
    like.ambiguous = True  # One tensor may be the gradient of several, or a seed.
    return like


def _without_gradients(hook: Any, gradient: Any) -> Any:
    with torch.no_grad():
        return hook(gradient)


def _call(t: api.Tracer, hook: Variable, gradient: Variable) -> Variable:
    t.recording.in_backward = True
    try:
        return api.call(t, _without_gradients, hook, gradient)
    finally:
        t.recording.in_backward = False


def _without_side_effects(t: api.Tracer, tensor: TensorVariable, hook: Variable) -> api.Subgraph | None:
    model = api.as_callable(t, lambda t, gradient: _call(t, hook, gradient))
    t.journal.checkpoint()
    try:
        body = api.speculate_subgraph(t, model, [gradient_like(t, tensor)], name="hook")
    except api.SideEffect:
        return None
    finally:
        t.journal.rollback(t)
    result = api.unflatten(t, body, body.outputs)
    if body.mutates or not (result is NONE or api.is_tensor(result)):
        raise api.UnsupportedCall("A hook writes a tensor in place, or gives something else than one.", _HINT)
    return body


def is_quiet(t: api.Tracer, tensor: TensorVariable, hook: Variable) -> bool:
    """Whether a hook has no side effects, and can read nothing that the call has changed."""
    return _without_side_effects(t, tensor, hook) is not None and not has_changes_beside_gradients(t)


def has_changes_beside_gradients(t: api.Tracer) -> bool:
    """Whether the call has registered a hook or changed an outside object other than a tensor.

    Tensors do not count: code in a backward pass may not use `.grad`, and sees all else of them up to date.
    """
    changed = t.heap.mutated.values()
    return bool(t.recording.hooks) or any(type(holder) is not TensorVariable for holder in changed)


@contextlib.contextmanager
def firing(watched: Any = (), operands: Any = (), *bodies: Callable[..., Any]) -> Iterator[list[Any]]:
    """Register the traced hook `bodies` on real tensors for the duration of a real backward pass.

    Yields a list which, after the block, holds the gradient of each tensor of `watched`.
    """
    seen: dict[int, Any] = {}
    gradients: list[Any] = []

    def changing(body: Callable[..., Any], captured: Any) -> Callable[[Any], Any]:
        def hook(gradient: Any) -> Any:
            with torch.set_grad_enabled(torch.is_grad_enabled()):  # The body ends in the call's mode.
                return next(iter(body(gradient, *captured)), None)

        return hook

    def noting(place: int) -> Callable[[Any], None]:
        return lambda gradient: seen.__setitem__(place, gradient)

    with contextlib.ExitStack() as stack:
        for (tensor, captured), body in zip(operands, bodies):
            stack.enter_context(tensor.register_hook(changing(body, captured)))
        for place, tensor in enumerate(watched):
            stack.enter_context(tensor.register_hook(noting(place)))
        yield gradients
    gradients += [gradient for gradient in seen.values() if gradient is not None]
    is_expected = [*seen] == [*range(len(watched))] and len(gradients) == len(watched)
    api.holds(is_expected, "Hooks fire in another order, or with no gradient.")
