"""Comparing and timing compiled code against the eager tier, on copies of a real call's inputs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from .. import _torch
from ..ir.metadata import span_of
from ..runtime.executor import Executable
from ..runtime.mode_restoring import restored_on_error
from . import rounding
from .cores import Core
from .leaf_hooks import Timeline

_MOST_NOISY_RUNS = 12
_LARGE_WEIGHT = 2**18  # In bytes.
_LEAST_GAIN = 0.97  # Timing is not exact, and where the two are level nothing is lost.


@attrs.frozen
class Run:
    """The inputs, outputs and input gradients after one run of a core. A missing gradient is None."""

    inputs: list[Any]
    outputs: list[Any]
    gradients: list[torch.Tensor | None]
    saved: set[int]  # The storages that autograd has kept for the backward.
    saved_as_they_are: set[int]  # The places of the inputs that it has kept themselves, and not views of.
    saved_views: set[int]  # The storages that it has kept through some tensor other than an input.
    timeline: Timeline

    @property
    def parts(self) -> dict[str, Any]:
        groups = {"result": self.outputs, "input": self.inputs, "the gradient of input": self.gradients}
        return {f"{name} {place}": part for name, parts in groups.items() for place, part in enumerate(parts)}


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A detached copy of a tensor with the same strides, even where they leave gaps or overlap."""
    memory = tensor.detach().as_strided([span_of(tensor)], [1]).clone()
    return memory.as_strided(tensor.shape, tensor.stride()).detach()


def aliased(outputs: Sequence[Any], inputs: Sequence[Any]) -> list[int]:
    """The indices of the `outputs` that share a storage with an input or an earlier output."""
    seen, found = {_torch.storage_id(part) for part in inputs if isinstance(part, torch.Tensor)}, []
    for place, part in enumerate(outputs):
        if isinstance(part, torch.Tensor) and part.numel():
            found += [place] * (_torch.storage_id(part) in seen)
            seen.add(_torch.storage_id(part))
    return found


class Check:
    """A core's eager results and gradients on real inputs, to compare compiled code with.

    The constructor runs the core eagerly, and raises whatever that raises.
    """

    def __init__(self, core: Core, eager: Executable, inputs: Sequence[Any]) -> None:
        self.core, self.eager, self.real = core, eager, inputs
        self.generator = torch.Generator().manual_seed(0)  # The program's own must not move.
        self.seeds: dict[int, torch.Tensor] = {}
        self.want = self.run(eager, self.inputs(core.written))

    def inputs(self, copied: Sequence[int] | None = None) -> list[Any]:
        """The real inputs as new autograd leaves. Those at the indices `copied` get their own data.

        By default all but unwritten weights do: wrong code might write to any input, but copies of the
        weights would not fit in memory.
        """
        if copied is None:
            nodes = enumerate(self.core.graph.inputs)
            copied = [place for place, node in nodes if not node.is_static or place in self.core.written]
        made = list(self.real)
        for place, value in enumerate(made):
            if isinstance(value, torch.Tensor):
                made[place] = copy_of(value) if place in copied else value.detach()
                # An input that no gradient reaches may come detached here, but not in an alike piece.
                meta: Any = value if place in self.core.uncertain else self.core.graph.inputs[place].value
                if (value.requires_grad or meta.requires_grad) and self.core.uses_autograd:
                    made[place].requires_grad_()
        return made

    @contextlib.contextmanager
    def apart_from_the_caller(self) -> Iterator[None]:
        with _torch.without_saved_tensor_hooks(), self.core.modes.reproduced(), restored_on_error():
            yield

    def run(self, function: Callable[..., Any], inputs: list[Any]) -> Run:
        with self.apart_from_the_caller():
            outputs = list(function(*inputs))
        saved = _torch.saved_tensors(outputs) if function is self.eager else []
        storages, objects = set(map(_torch.storage_id, saved)), set(map(id, saved))
        places = {place for place, value in enumerate(inputs) if id(value) in objects}
        given = set(map(id, inputs))
        views = {_torch.storage_id(tensor) for tensor in saved if id(tensor) not in given}
        del saved
        timeline = Timeline.of_the_next_pass(inputs, outputs) if function is self.eager else Timeline()
        gradients = self._backward(inputs, outputs, getattr(function, "shaken", None))
        return Run(inputs, outputs, gradients, storages, places, views, timeline)

    def _backward(
        self, inputs: list[Any], outputs: list[Any], shaken: Callable[[Any], Any] | None = None
    ) -> list[torch.Tensor | None]:
        needing_grad = {
            place: part for place, part in enumerate(outputs) if getattr(part, "requires_grad", False)
        }
        leaves = [part for part in inputs if getattr(part, "requires_grad", False)]
        if not needing_grad or not leaves:
            return [None] * len(inputs)
        for place in needing_grad.keys() - self.seeds.keys():
            like = needing_grad[place]
            drawn = torch.randn(like.shape, generator=self.generator, device="cpu")
            self.seeds[place] = torch.empty_like(like).copy_(drawn)
        seeds = [shaken(self.seeds[place]) if shaken else self.seeds[place] for place in needing_grad]
        with _torch.DisableAutocast():
            found = iter(torch.autograd.grad(list(needing_grad.values()), leaves, seeds, allow_unused=True))
        return [next(found) if getattr(part, "requires_grad", False) else None for part in inputs]

    def difference(self, compiled: Callable[..., Any]) -> str | None:
        """The first way in which `compiled` differs from eager by more than rounding, in words, or None."""
        got, want = self.run(compiled, self.inputs()).parts, self.want.parts
        if got.keys() != want.keys():
            return "the number of its results"
        doubtful = []
        for name, part in want.items():
            if (found := _difference_in_form(part, got[name], name.startswith("result"))) is not None:
                return f"the {found} of {name}"
            if isinstance(part, torch.Tensor) and not _is_same_tensor(part, got[name]):
                doubtful += [name] * (not rounding.is_close(part, got[name]))
        scatter: dict[str, Any] = {}
        # Large weights get no noise. Noise on the other operands does as well, and costs far less.
        shaken_inputs = [
            place
            for place, node in enumerate(self.core.graph.inputs)
            if not node.is_static or place in self.core.written or node.value.typical_bytes < _LARGE_WEIGHT  # type: ignore[union-attr]
        ]
        for _ in range(_MOST_NOISY_RUNS if doubtful else 0):
            noisy, inputs = rounding.Noisy(self.core.graph, self.generator), self.inputs(shaken_inputs)
            for place in shaken_inputs:
                noisy.shake_in_place(inputs[place])
            with contextlib.suppress(RuntimeError, IndexError):  # Noise may take data out of its range.
                shaken = self.run(noisy, inputs).parts
                for name in doubtful:
                    apart = rounding.distance(want[name], shaken[name])
                    scatter[name] = torch.maximum(apart, scatter.get(name, apart))
            doubtful = [
                name for name in doubtful if not rounding.is_close(want[name], got[name], scatter.get(name))
            ]
            if not doubtful:
                break
        return f"the values of {doubtful[0]}" if doubtful else None

    def _usual_step(self, function: Callable[..., Any], inputs: list[Any]) -> None:
        outputs = function(*inputs)
        if self.seeds:
            with _torch.DisableAutocast():
                torch.autograd.backward([outputs[place] for place in self.seeds], list(self.seeds.values()))
            for leaf in inputs:
                if getattr(leaf, "requires_grad", False):
                    leaf.grad = None

    def seconds(
        self, rival: Callable[..., Any], compiled: Callable[..., Any], budget: float, least_turns: int = 1
    ) -> tuple[float, float]:
        """The best times of `rival` and `compiled`, run in turn. A slower `compiled` gets more turns."""
        inputs, best = self.inputs(self.core.written), [float("inf")] * 2
        end = time.perf_counter() + budget
        for turn in range(1, 21):
            for side, function in enumerate([rival, compiled]):
                with _torch.without_saved_tensor_hooks(), self.core.modes.reproduced():
                    began = _clock(inputs)
                    self._usual_step(function, inputs)
                    best[side] = min(best[side], _clock(inputs) - began)
            if time.perf_counter() > end and turn >= (4 if is_slower(*best) else least_turns):
                break
        return best[0], best[1]


def is_slower(eager: float, compiled: float) -> bool:
    return eager < _LEAST_GAIN * compiled


def _clock(inputs: list[Any]) -> float:
    if any(isinstance(part, torch.Tensor) and part.device.type != "cpu" for part in inputs):
        torch.accelerator.synchronize()
    return time.perf_counter()


def _is_same_tensor(first: torch.Tensor, second: torch.Tensor) -> bool:
    return _torch.storage_id(first) == _torch.storage_id(second)


def _difference_in_form(want: Any, got: Any, minds_layout: bool) -> str | None:
    if not isinstance(want, torch.Tensor) or not isinstance(got, torch.Tensor):
        return None if type(want) is type(got) and (want == got or want != want) else "type or value"
    if (want.shape, want.dtype, want.device) != (got.shape, got.dtype, got.device):
        return "shape or dtype"
    if not minds_layout:
        return None
    if not have_one_layout(want, got):
        return "strides"
    return None if want.requires_grad == got.requires_grad else "requires_grad"


def have_one_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    strides = [[n for n, size in zip(part.stride(), part.shape) if size > 1] for part in (first, second)]
    return not first.numel() or strides[0] == strides[1]
