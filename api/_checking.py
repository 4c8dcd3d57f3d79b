"""`check_model`, with which a plugin's author tests that a traced call behaves as the real call does."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch

from . import pytree
from ._entry import trace
from .core.errors import TraceError


def check_model(
    target: Callable[..., Any],
    *examples: Sequence[Any],
    plugins: Iterable[object] = (),
    backend: str | Callable[..., Any] = "eager",
) -> None:
    """Raise AssertionError unless `target(*example)` does the same when traced, for each example.

    It compares the result or the type of the exception, what becomes of the arguments, and their gradients.
    Each call gets copies of the arguments. All examples go through one traced function twice, so that a
    missing guard shows. It also fails if the call uses none of `plugins`. A refusal is raised as it is.
    For keyword arguments, wrap `target` in a lambda.
    """
    if not examples or not all(isinstance(example, tuple | list) for example in examples):
        raise TypeError("check_model needs one or more examples, each a tuple of arguments.")
    plugins = list(plugins)
    traced = trace(
        lambda *args: target(*args), backend=backend, plugins=plugins, max_captures=2 * len(examples)
    )
    for number, example in [*enumerate(examples, 1)] * 2:
        real, ours = _observe(target, example), _observe(traced, example)
        for what in real:
            try:
                _compare(ours[what], real[what])
            except AssertionError as difference:
                name = getattr(target, "__name__", target)
                raise AssertionError(
                    f"Traced, `{name}` differs in {what} on example {number}. {difference}"
                ) from None
    asked = cast(Any, traced)._treetrace.settings.plugins()
    if plugins and not asked.answering.intersection(asked.outside):
        raise AssertionError("No plugin had an answer for anything in the call, so no model was checked.")


def _observe(fn: Callable[..., Any], example: Sequence[Any]) -> dict[str, Any]:
    args, result, raised = copy.deepcopy(list(example)), None, None
    needing_grad = _needing_grad(args)
    with torch.random.fork_rng():
        try:
            result = fn(*args)
        except TraceError:
            raise
        except Exception as error:
            raised = type(error)
    ends, gradients = _needing_grad(result), None
    if ends and needing_grad:
        weights = [torch.linspace(1, 2, end.numel()).view(end.shape).to(end) for end in ends]
        gradients = torch.autograd.grad(ends, needing_grad, weights, allow_unused=True)
    return {"its exception": raised, "its result": result, "its arguments": args, "its gradients": gradients}


def _needing_grad(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf) and leaf.requires_grad]


def _compare(ours: Any, real: Any) -> None:
    (got, form), (wanted, real_form) = pytree.tree_flatten(ours), pytree.tree_flatten(real)
    if form != real_form:
        raise AssertionError(f"It has {ours!r}, not {real!r}.")
    for one, other in zip(got, wanted):
        if type(one) is not type(other):
            raise AssertionError(f"It has {one!r}, not {other!r}.")
        if isinstance(one, torch.Tensor | float | complex) or hasattr(one, "__array_interface__"):
            torch.testing.assert_close(one, other, equal_nan=True)
        elif cast(Any, type(one)).__eq__ is object.__eq__ and one is not other:
            _compare(one.__getstate__(), other.__getstate__())
        elif one != other:
            raise AssertionError(f"It has {one!r}, not {other!r}.")
