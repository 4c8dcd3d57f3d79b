"""Giving compiled code the casts of weights that autocast caches until its outermost block ends.

Plain Python goes on using such a cast, even after the weight is written. Where one may outlast a call,
compiled code takes it from autocast's own cache, as an input. That also saves making it again in each call.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import torch

from .. import _torch
from ..ir.graph import Graph, Node
from ..ir.metadata import TensorMeta, hint_of
from ..ir.modes import Modes
from ..runtime.executor import run_node
from ..sizes.fakes import make_fake
from .pieces import key_of


@attrs.frozen
class Cast:
    weight: Node
    device: str
    dtype: torch.dtype
    grad: bool
    is_cached: bool | None  # None leaves it to the caller's block.

    @property
    def meta(self) -> TensorMeta:
        assert type(self.weight.value) is TensorMeta
        return attrs.evolve(self.weight.value, dtype=self.dtype, is_leaf=False)


@attrs.frozen
class Casts:
    """The nodes of a graph that may cast a weight through autocast's cache, sorted by how each is run."""

    taken: dict[Node, list[Cast]] = attrs.Factory(dict)  # These take the cache's casts as inputs.
    eager: set[Node] = attrs.Factory(set)
    # These are in a block that the call itself opens and closes, and so may cast anew.
    short_lived: set[Node] = attrs.Factory(set)


def casts_in(graph: Graph, nodes: Sequence[Node]) -> Casts:
    found, known = Casts(), dict[Hashable, Any]()
    first_writes: dict[object, float] = {}
    for node in nodes:
        if node.modes.autocast or node.modes.ambient.autocast:
            for target in node.writes:
                first_writes.setdefault(target.memory, node.serial)
    candidates = {node: casts for node in nodes if (casts := _possible_casts(node))}
    stale = {
        cast.weight.memory
        for node, casts in candidates.items()
        for cast in casts
        if first_writes.get(cast.weight.memory, math.inf) < node.serial
    }
    parameters = set(graph.parameters)
    for node, casts in candidates.items():
        is_stale = any(cast.weight.memory in stale for cast in casts)
        if not (node.modes.ambient.autocast or is_stale):
            found.short_lived.add(node)
            continue
        if (key := key_of([node], node.inputs, [])) not in known:
            known[key] = _places_cast(node, casts)
        made = [casts[place] for place in known[key] or ()]
        if known[key] is None or any(x.weight.memory in stale or x.weight not in parameters for x in made):
            found.eager.add(node)
        elif made:
            found.taken[node] = made
    return found


def _possible_casts(node: Node) -> list[Cast]:
    if not (node.modes.autocast or node.modes.ambient.autocast) or node.rules.is_cast or node.differentiates:
        return []
    if node.modes.inference and _torch.releases.RELEASE >= (2, 13):  # It then bypasses the cache.
        return []
    casts = []
    for part in dict.fromkeys(node.inputs):
        meta = part.value
        if type(meta) is TensorMeta and meta.dtype is torch.float32 and meta.requires_grad and meta.is_leaf:
            if (dtype := _cached_dtype(node.modes, meta.device.type)) is not None:
                casts.append(
                    Cast(part, meta.device.type, dtype, node.modes.grad, bool(node.modes.autocast) or None)
                )
    return casts


def _cached_dtype(modes: Modes, device: str) -> torch.dtype | None:
    if modes.autocast and not modes.autocast[-1][3]:
        return None
    states = [(name, dtype, is_on) for name, is_on, dtype in modes.ambient.autocast or ()]
    states += [region[:3] for region in modes.autocast]
    dtype, is_on = {name: (dtype, is_on) for name, dtype, is_on in states}.get(device, (None, False))
    return dtype if is_on else None


def _places_cast(node: Node, casts: list[Cast]) -> list[int] | None:
    """The indices of those `casts` that `node` really makes, in order. It is run on fake tensors.

    None if the node also reads such a weight uncast, or cannot be run.
    """
    mode, uses = _torch.FakeTensorMode(allow_non_fake_inputs=True), list[tuple[int, Any]]()

    class Watching(_torch.TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is not torch.ops.prim.device.default:
                dtype = (kwargs or {}).get("dtype") if func is _torch.to_copy.default else None
                uses.extend((id(part), dtype) for part in _torch.torch_pytree.tree_leaves((args, kwargs)))
            return func(*args, **kwargs or {})

    def example(value: Any) -> Any:
        if type(value) is not TensorMeta:
            return 0.5 if value is float else hint_of(value)
        shape, strides = (tuple(map(hint_of, numbers)) for numbers in (value.shape, value.strides))
        return make_fake(mode, attrs.evolve(value, shape=shape, strides=strides, symbolic=False))

    if node.bodies or node.opaque:
        return None
    try:
        examples = {part: example(part.value) for part in node.inputs}
        with _torch.without_saved_tensor_hooks(), node.modes.reproduced(), mode, Watching():
            run_node(node, examples.__getitem__)
    except Exception:
        return None
    keys = [(id(examples[cast.weight]), cast.dtype) for cast in casts]
    places = [keys.index(use) for use in dict.fromkeys(uses) if use in keys]
    return None if any((keys[place][0], None) in uses for place in places) else places


@functools.cache
def _probe_class() -> type[torch.Tensor]:
    class Probe(torch.Tensor):
        """Reads autocast's cache, which has no API: `mm(weight, probe)` puts the cached cast in `found`."""

        __torch_function__ = _torch.disabled_torch_function_impl
        found: list[torch.Tensor]

        @classmethod
        def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
            args[1].found.append(args[0])
            return args[0].new_empty(0)

    return Probe


def from_the_cache(casts: Sequence[Cast], weights: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """The casts of `weights` from autocast's cache, which makes any that it lacks.

    None if one has other metadata than compiled code expects, so that only eager kernels can take it.
    """
    found: list[torch.Tensor] = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(_torch.without_saved_tensor_hooks())
        setting = None
        for cast, weight in zip(casts, weights):
            if setting != (setting := (cast.device, cast.dtype, cast.grad, cast.is_cached)):
                stack.enter_context(torch.autocast(cast.device, cast.dtype, cache_enabled=cast.is_cached))
                stack.enter_context(torch.set_grad_enabled(cast.grad))
                probe = _torch.make_subclass(_probe_class(), weight.new_empty(0, dtype=cast.dtype))
                probe.found = found
            torch.mm(weight, probe)
            made = found[-1]
            if (made.dtype, made.shape, made.stride()) != (cast.dtype, weight.shape, weight.stride()):
                return None
            if cast.grad and not made.requires_grad:
                return None
    return found


def open_blocks() -> int:
    """How many autocast blocks the thread is in, including those that switch it off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
