"""Making outside tensors guarded inputs of the graph, and making Variables for the tensors of nodes."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any, cast

import attrs
import torch

from ...variables import Source, TensorVariable
from ...variables.sources import called
from .. import _torch
from ..errors import UnsupportedValue
from ..heap import reads
from ..heap.identity import ask_which, is_doubtful, storage_of
from ..heap.writes import Knowledge
from ..ir import metadata
from ..ir.graph import Node
from ..ir.guards import EQUALS, TensorRow
from ..ir.metadata import Storage, TensorMeta
from ..recording import add_input, eager_only
from ..sizes import shapes

if TYPE_CHECKING:
    from ..tracer import Tracer


def _require_plain(tensor: TensorVariable) -> None:
    cls: Any = tensor.cls
    real = tensor.real
    if cls is not torch.Tensor and cls is not torch.nn.Parameter:
        if cls.__torch_function__ is not _torch.disabled_torch_function_impl or _torch.dispatch_keys(
            real
        ).has(_torch.DispatchKey.Python):
            hint = "Pass a plain tensor, or run a lazy module once before tracing it."
            raise UnsupportedValue(
                f"`{tensor.source}` is a {cls.__name__}, which changes what operations do.", hint
            )
    if (
        real.is_nested
        or real.is_quantized
        or real.is_mkldnn
        or real.layout not in (torch.strided, torch.sparse_coo, *metadata.COMPRESSED)
    ):
        raise UnsupportedValue(
            f"`{tensor.source}` is a nested, quantized, MKLDNN or block-sparse tensor.", "Pass a dense one."
        )


def is_plain(tensor: TensorVariable) -> bool:
    """Whether an outside tensor is of a class and layout that can be an ordinary graph input."""
    try:
        _require_plain(tensor)
    except UnsupportedValue:
        return False
    return True


def sparse_form(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The metadata that a sparse input is guarded on.

    The last item says whether it is hybrid or has narrow indices, unlike the samples that inference makes.
    """
    is_unusual = bool(tensor.dense_dim())
    if tensor.layout in metadata.COMPRESSED:
        indices = tensor.col_indices() if tensor.layout is torch.sparse_csr else tensor.row_indices()
        is_unusual |= indices.dtype is not torch.int64
    return *metadata.fields_of(tensor), is_unusual


def meta_of(t: Tracer, tensor: TensorVariable) -> TensorMeta:
    """The metadata of a tensor. The first use of an outside one guards it and makes it an input."""
    if tensor.meta is None:
        real, source = tensor.real, tensor.source
        if source is None:
            ask_which(tensor, "A tensor that a branch chose may have been reshaped in place since.")
        _require_plain(tensor)
        meta = metadata.intern_static(metadata.fields_of(real))
        if (before := t.options.before_failure.get(id(real))) is not None:
            meta = shapes.changed(t, meta, requires_grad=before.requires_grad, is_leaf=before.is_leaf)
        if meta.layout is not torch.strided:
            t.guards.add(called(sparse_form, source), EQUALS, sparse_form(real))
            if sparse_form(real)[-1]:
                reason = f"`{source}` is a hybrid sparse tensor, or has narrow indices."
                raise UnsupportedValue(reason, "Pass a dense one.")
            if meta.layout in metadata.COMPRESSED:
                eager_only(t, UnsupportedValue(f"A compiler cannot take `{source}`, a compressed tensor."))
        elif t.options.policy.varies and (axes := t.options.policy.dynamic_axes(tensor)):
            static, meta = meta, shapes.of(t).symbolic_meta(source, meta, axes)
            sizes, strides = (
                tuple(n if type(n) is int else None for n in ns) for ns in (meta.shape, meta.strides)
            )
            t.guards.add_tensor(TensorRow(source, tensor.cls, static, sizes, strides), real)
        else:
            t.guards.add_tensor(TensorRow(source, tensor.cls, meta, meta.shape, meta.strides), real)
        tensor.meta, tensor.storage, tensor.node = meta, Storage(born=0), add_input(t, source, real, meta)
        if meta.symbolic:
            shapes.of(t).note_sizes(tensor.node, meta)
    return tensor.meta


def sharing(*tensors: torch.Tensor) -> list[Any]:
    """The groups of `tensors` that share a storage, each as a list of (index, storage offset)."""
    storages = list(map(_torch.storage_id, tensors))
    if len(set(storages)) == len(storages):
        return []
    groups = collections.defaultdict(list)
    for place, storage in enumerate(storages):
        groups[storage].append(place)
    shared = [places for places in groups.values() if len(places) > 1]
    return [[(place, tensors[place].storage_offset()) for place in places] for places in shared]


def _sharing_in_words(source: Source, groups: list[Any]) -> dict[str, str]:
    names = source.key[1:]
    shared = [" with ".join(f"{names[place]} from {offset}" for place, offset in group) for group in groups]
    return {"the memory shared by inputs": " and ".join(shared) or "none"}


_SAME_SHARING = attrs.evolve(EQUALS, facets=_sharing_in_words)


def guard_sharing(t: Tracer) -> None:
    """Guard which inputs share memory."""
    rows = t.guards.tensors
    t.guards.add(
        called(sharing, *[row.source for row, _ in rows]), _SAME_SHARING, sharing(*[real for _, real in rows])
    )


_ASKED_FOR_MEMORY: Knowledge[set[TensorVariable]] = Knowledge(lambda t: set())


def memory_key(t: Tracer, tensor: Any) -> object | None:
    """A key that two tensors share exactly if they are on one storage. None if that depends on the data."""
    meta_of(t, tensor)
    asked = _ASKED_FOR_MEMORY.of(t, t.heap.notes)
    if len(asked) == 1 and tensor not in asked:
        t.heap.final_checks.append(lambda: guard_sharing(t))
    asked.add(tensor)
    if is_doubtful(tensor):
        return None
    if tensor.storage.born:
        return tensor.storage  # type: ignore[no-any-return]
    outside = [(real, t.heap.outside.get(id(real))) for _, real in t.guards.tensors]
    given = [real for real, other in outside if other is not None and storage_of(other) is tensor.storage]
    return _torch.storage_id(given[0]) if len(given) == 1 else None  # `.data` may have been assigned.


def require_unshared(t: Tracer, tensor: TensorVariable, why: str) -> None:
    """Refuse if the input `tensor` shares a storage with another. `why` says what the call does to it."""
    for row, other in t.guards.tensors:
        if (
            other is not tensor.real
            and other.numel()
            and _torch.storage_id(other) == _torch.storage_id(tensor.real)
        ):
            reason = f"`{tensor.source}` {why}, and shares memory with `{row.source}`."
            raise UnsupportedValue(reason, "Pass a clone of one of them.")


def new_tensor(node: Node, meta: TensorMeta, storage: Storage | None = None) -> TensorVariable:
    node.value, node.storage = meta, storage
    return TensorVariable(torch.Tensor, node, meta, storage or Storage(node.constant))


def require_no_views(t: Tracer, tensor: TensorVariable, why: str) -> None:
    """Refuse if another graph input is a view of the input `tensor`."""
    if any(_torch.base_of(other) is tensor.real for _, other in t.guards.tensors):
        require_unshared(t, tensor, why)


def as_tensor(number: float) -> torch.Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


def tensor_of_float(t: Tracer, number: float, source: Source) -> TensorVariable:
    """A 0-d tensor input that holds the float at `source`. Each call makes the tensor anew."""
    if (key := (as_tensor, source)) not in t.heap.queries:
        t.heap.queries[key] = reads.read(t, as_tensor(number), called(as_tensor, source))
    tensor = cast(TensorVariable, t.heap.queries[key])
    meta_of(t, tensor)
    return tensor


def note_view(view: TensorVariable, tensor: TensorVariable) -> None:
    """Record that `view`, whose node did not go through inference, is a view of `tensor`."""
    view.node.storage = tensor.node.storage = view.storage = tensor.storage
    view.base, tensor.storage.has_views = tensor.base or tensor, True
