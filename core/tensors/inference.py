"""Working out what an operation gives, by running it on fake tensors. The memo makes this rare."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import attrs
import torch

from ..errors import DataDependent, UnsupportedOperation
from ..protocol import exceptions
from . import metadata, shapes
from .graph import Node, map_nodes
from .metadata import TensorMeta

if TYPE_CHECKING:
    from ..tracer import Tracer

_LARGEST_SAMPLE = 2**24
_DATA_DEPENDENT = "GuardOnDataDependentSymNode", "DataDependentOutputException", "DynamicOutputShapeException"


@attrs.frozen
class Result:
    """One tensor that an operation gives, and how it relates to the tensors that went in."""

    meta: TensorMeta
    same_as: int | None = None
    shares_with: int | None = None
    is_view: bool = False


@attrs.frozen
class Outcome:
    result: Any  # A Result, a constant, a symbolic number, or a sequence of those.
    updates: tuple[tuple[int, TensorMeta], ...] = ()
    writes: tuple[int, ...] = ()
    random: bool = False
    repeatable: bool = True  # False if it makes sizes that only the data decides.


@attrs.frozen
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: dict[Node, TensorMeta]
    name: str

    def run(self, tensors: list[torch.Tensor], other: Callable[[Any], Any]) -> Any:
        values = dict(zip(self.tensors, tensors))
        args, kwargs = map_nodes(
            (self.args, self.kwargs), lambda node: values[node] if node in values else other(node)
        )
        return self.function(*args, **kwargs)


class NeedsConstants(Exception):
    """The operation failed on symbolic arguments. It may work once they are fixed."""

    def __init__(self, refusal: Exception) -> None:
        self.refusal = refusal


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Whatever the operation warns of, it warns of again when it really runs."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.disabled = disabled


def infer(t: Tracer, call: Call, symbolic: bool) -> Outcome:
    with quietly():
        try:
            return _run_on_fakes(t, call, faithful=False)
        except Exception as error:
            failure = error
        if type(failure).__name__ not in _DATA_DEPENDENT:
            try:
                return _run_on_fakes(t, call, faithful=True)
            except Exception as error:
                failure = error
        refusal = _refusal(call, failure)
        if symbolic:
            raise NeedsConstants(refusal)
        real = None if isinstance(refusal, DataDependent) else _real_error(t, call, failure)
    if real is None:
        raise refusal
    raise exceptions.throw(t, exceptions.from_real(t, real))


def _refusal(call: Call, failure: Exception) -> Exception:
    if type(failure).__name__ in _DATA_DEPENDENT:
        return DataDependent(
            f"What `{call.name}` gives depends on the data in a way that cannot be followed."
        )
    detail = (str(failure).strip().splitlines() or [""])[0][:200]
    return UnsupportedOperation(f"`{call.name}` fails on fake tensors: {type(failure).__name__}: {detail}")


def _run_on_fakes(t: Tracer, call: Call, faithful: bool) -> Outcome:
    state = shapes.of(t)
    mode, metas = state.mode, list(call.tensors.values())
    vague = any(meta.vague for meta in metas)
    with state.inferring():
        fakes = [metadata.make_fake(mode, meta, faithful) for meta in metas]
        storages = [metadata.storage_id(fake) for fake in fakes]
        mode.written, mode.random, mode.observing = set(), False, True
        unbacked = state.env.unbacked_symint_counter
        try:
            with t.modes.applied(), mode:
                result = call.run(fakes, state.stand_in)
        finally:
            mode.observing = False

        def describe(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if value.is_nested or value.is_quantized or value.is_mkldnn:
                    raise NotImplementedError("nested, quantized and MKLDNN tensors are not supported")
                meta, storage = (
                    metadata.intern(t, *metadata.fields_of(value, vague)),
                    metadata.storage_id(value),
                )
                same = next((index for index, fake in enumerate(fakes) if fake is value), None)
                return Result(
                    meta, same, storages.index(storage) if storage in storages else None, value._is_view()
                )
            if isinstance(value, tuple | list):
                return Several(type(value), tuple(map(describe, value)))
            return value

        writes = tuple(index for index, storage in enumerate(storages) if storage in mode.written)
        updates = []
        for index, (fake, meta) in enumerate(zip(fakes, metas)):
            if index in writes or fake.requires_grad != meta.requires_grad or fake is result:
                fields = list(metadata.fields_of(fake, meta.vague or (vague and index in writes)))
                fields[5] = not fake.requires_grad or (fake.is_leaf and meta.is_leaf)
                if (after := metadata.intern(t, *fields)) is not meta:
                    updates.append((index, after))
        repeatable = unbacked == state.env.unbacked_symint_counter and not isinstance(result, torch.SymFloat)
        return Outcome(describe(result), tuple(updates), writes, mode.random, repeatable)


@attrs.frozen
class Several:
    cls: type
    items: tuple[Any, ...]


def sample(meta: TensorMeta, fill: int) -> torch.Tensor:
    with torch.inference_mode(meta.inference), torch.no_grad():
        if meta.layout is not torch.strided:
            return torch.full(meta.shape, fill, dtype=meta.dtype).to_sparse(layout=meta.layout)
        span = 1 + sum((size - 1) * stride for size, stride in zip(meta.shape, meta.strides))
        memory = torch.full((max(span, 0),), fill, dtype=meta.dtype, device=meta.device)
        tensor = memory.new_empty(0).set_(memory.untyped_storage(), 0, meta.shape, meta.strides)
        metadata.set_flags(tensor, meta)
        return tensor.requires_grad_(meta.requires_grad) if meta.is_leaf else metadata.with_history(tensor)


def _real_error(t: Tracer, call: Call, failure: Exception) -> Exception | None:
    """The error that the real operation raises whatever the data. A fake tensor may fail for its own reasons."""
    metas = list(call.tensors.values())
    if (
        isinstance(failure, NotImplementedError)
        or type(failure).__name__.startswith("Unsupported")
        or "storage" in str(failure)
    ):
        return None
    builtin = getattr(
        call.function, "namespace", getattr(call.function, "_qualified_op_name", "aten").partition("::")[0]
    )
    if builtin != "aten":
        return None  # A custom op's body is the user's code.
    if sum(torch.Size(meta.shape).numel() for meta in metas if meta.device.type != "meta") > _LARGEST_SAMPLE:
        return failure if type(failure) in (RuntimeError, IndexError, ValueError, TypeError) else None
    errors = []
    for fill in 0, 1:
        try:
            with torch.random.fork_rng(devices=[]):
                tensors = [sample(meta, fill) for meta in metas]
                with t.modes.applied():
                    call.run(
                        tensors,
                        lambda node: torch.Generator() if node.value is torch.Generator else node.value,
                    )
            return None
        except Exception as error:
            errors.append(error.with_traceback(None))
    return errors[0] if str(errors[0]) == str(errors[1]) else None
