"""Working out what an operation gives, by running it on fake tensors. The memo makes this rare."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import attrs
import torch

from .. import _torch
from ..errors import DataDependent, UnsupportedOperation
from ..ir import assertions, metadata
from ..ir.graph import Node, map_nodes
from ..ir.metadata import TensorMeta
from ..protocol import exceptions
from ..sizes import shapes
from ..sizes.fakes import make_fake, set_flags, with_history

if TYPE_CHECKING:
    from ..tracer import Tracer
    from .constants import Evaluator

_LARGEST_SAMPLE = 2**24
_TRIAL_FLOATS = 0.125, 0.875, 7.5
_DATA_DEPENDENT = "GuardOnDataDependentSymNode", "DataDependentOutputException", "DynamicOutputShapeException"


@attrs.define(eq=False)
class Inference:
    """What one capture has worked out about operations. Symbolic answers mean nothing to another."""

    memo: dict[tuple[Any, ...], Outcome] = attrs.Factory(dict)
    metas: dict[tuple[Any, ...], TensorMeta] = attrs.Factory(dict)
    evaluator: Evaluator | None = None
    misses: int = 0
    seconds: float = 0.0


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
    # If it was learnt by trial, the graph must check it, and a compiler gets this refusal.
    sampled: Exception | None = attrs.field(default=None, eq=False)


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
        if (outcome := _whatever_the_floats(t, call)) is not None:
            return attrs.evolve(outcome, sampled=refusal)
        if symbolic:
            raise NeedsConstants(refusal)
        found = _from_samples(t, call, failure)
    if isinstance(found, Exception):
        raise exceptions.throw(t, exceptions.from_real(t, found))
    if found is None:
        raise refusal
    return attrs.evolve(found, sampled=refusal)


def _whatever_the_floats(t: Tracer, call: Call) -> Outcome | None:
    """Most operators take a float only as a constant.

    If very different ones give one outcome, it serves for all.
    """
    floats: list[Node] = []
    map_nodes((call.args, call.kwargs), lambda node: floats.append(node) if node.value is float else None)
    outcomes = []
    for trial in _TRIAL_FLOATS if floats else ():
        args, kwargs = map_nodes((call.args, call.kwargs), _replacing(floats, trial))
        with contextlib.suppress(Exception):
            outcomes.append(_run_on_fakes(t, attrs.evolve(call, args=args, kwargs=kwargs), faithful=True))
    if len(outcomes) < 2 or any(outcome != outcomes[0] for outcome in outcomes):
        return None
    return outcomes[0]


def _replacing(nodes: list[Node], value: float) -> Callable[[Any], Any]:
    return lambda node: value if node in nodes else node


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
        fakes = [make_fake(mode, meta, faithful) for meta in metas]
        storages = [_torch.storage_id(fake) for fake in fakes]
        mode.written, mode.random, mode.observing = set(), False, True
        unbacked = state.env.unbacked_symint_counter
        try:
            with t.recording.modes.applied(), mode:
                result = call.run(fakes, state.stand_in)
        finally:
            mode.observing = False

        def describe(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if value.is_nested or value.is_quantized or value.is_mkldnn:
                    raise NotImplementedError("nested, quantized and MKLDNN tensors are not supported")
                meta, storage = (
                    shapes.intern(t, *metadata.fields_of(value, vague)),
                    _torch.storage_id(value),
                )
                same = next((index for index, fake in enumerate(fakes) if fake is value), None)
                return Result(
                    meta,
                    same,
                    storages.index(storage) if storage in storages else None,
                    _torch.is_view(value),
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
                if (after := shapes.intern(t, *fields)) is not meta:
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
        set_flags(tensor, meta)
        return tensor.requires_grad_(meta.requires_grad) if meta.is_leaf else with_history(tensor)


def _from_samples(t: Tracer, call: Call, failure: Exception) -> Outcome | Exception | None:
    """Ask the real kernel, on made-up data, what fake tensors could not say. None if it cannot say either.

    If it succeeds, that gives the form of the result, which the graph checks. If it fails alike on ones and
    on zeros, and fake tensors rejected the operands too, then the error does not depend on the data.
    """
    if not _can_be_sampled(call, failure):
        return None
    rejected = not _is_limit_of_fakes(failure)
    if (
        sum(metadata.numel(meta) for meta in call.tensors.values() if meta.device.type != "meta")
        > _LARGEST_SAMPLE
    ):
        return (
            failure
            if rejected and type(failure) in (RuntimeError, IndexError, ValueError, TypeError)
            else None
        )
    errors = []
    for fill in 1, 0:
        tensors = [sample(meta, fill) for meta in call.tensors.values()]
        before = list(map(_Observed.of, tensors))
        try:
            with torch.random.fork_rng(devices=[]), t.recording.modes.applied():
                result = call.run(
                    tensors, lambda node: torch.Generator() if node.value is torch.Generator else node.value
                )
        except Exception as error:
            errors.append(error.with_traceback(None))
        else:
            return _sampled_outcome(t, result, tensors, before)
    return errors[0] if rejected and str(errors[0]) == str(errors[1]) else None


def _can_be_sampled(call: Call, failure: Exception) -> bool:
    """A custom op's body is the user's code, and a sample has no larger storage around it to reach into."""
    name = _torch.qualified_name(call.function) or "aten::"
    return name.startswith("aten::") and "storage" not in str(failure)


def _is_limit_of_fakes(failure: Exception) -> bool:
    """Whether fake tensors gave up, as opposed to finding fault with the operands."""
    return isinstance(failure, NotImplementedError) or type(failure).__name__.startswith(
        ("Unsupported", *_DATA_DEPENDENT)
    )


@attrs.frozen
class _Observed:
    fields: tuple[Any, ...]
    version: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Observed:
        return cls(metadata.fields_of(tensor), _torch.version_of(tensor))


def _sampled_outcome(
    t: Tracer, result: Any, tensors: list[torch.Tensor], before: list[_Observed]
) -> Outcome | None:
    after = list(map(_Observed.of, tensors))
    if any(old.fields != new.fields for old, new in zip(before, after)):
        return None  # What an operand is resized to may depend on the data.
    writes = tuple(index for index, (old, new) in enumerate(zip(before, after)) if old.version != new.version)
    try:
        return Outcome(_unsized(t, result, tensors), (), writes, random=True, repeatable=False)
    except NotImplementedError:
        return None


def _unsized(t: Tracer, value: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(value, tuple | list):
        return Several(type(value), tuple(_unsized(t, item, tensors) for item in value))
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_nested or value.is_quantized or value.is_mkldnn:
        raise NotImplementedError
    storages = [_torch.storage_id(tensor) for tensor in tensors]
    shared = storages.index(_torch.storage_id(value)) if _torch.storage_id(value) in storages else None
    shape = [shapes.of(t).unbacked_size() for _ in value.shape]
    strides = metadata.contiguous_strides(shape) if value.layout is torch.strided else ()
    meta = shapes.intern(t, shape, strides, *metadata.fields_of(value, vague=True)[2:])
    return Result(
        meta, shared if any(value is tensor for tensor in tensors) else None, shared, _torch.is_view(value)
    )


def essence(value: Any) -> Any:
    """An outcome without the strides of axes of size 1, which mean nothing and on which torch's own
    kernels differ.
    """
    if isinstance(value, TensorMeta):
        return attrs.astuple(
            attrs.evolve(
                value, strides=tuple(stride for size, stride in zip(value.shape, value.strides) if size > 1)
            )
        )
    parts = attrs.astuple(value, recurse=False) if attrs.has(type(value)) else value
    return tuple(map(essence, parts)) if isinstance(parts, tuple) else value


def form_of(result: Any) -> Any:
    """The known sizes, the dtypes and the types in an inferred result."""
    if isinstance(result, Several):
        return [form_of(item) for item in result.items]
    if isinstance(result, Result):
        return result.meta.dtype, *[size if type(size) is int else None for size in result.meta.shape]
    return type(result)


def check_form(result: Any, form: Any) -> None:
    if isinstance(form, list):
        assertions.holds(len(result) == len(form))
        for pair in zip(result, form):
            check_form(*pair)
    elif isinstance(form, tuple):
        dtype, *sizes = form
        assertions.holds(result.dtype is dtype and result.dim() == len(sizes))
        assertions.holds(all(size in (None, actual) for size, actual in zip(sizes, result.shape)))
    else:
        assertions.holds(type(result) is form)
