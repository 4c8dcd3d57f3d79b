"""Inferring a result by running the real kernel on made-up data, where fake tensors fail or may be wrong."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs
import torch

from .. import _torch
from ..errors import UnsupportedOperation
from ..ir import metadata
from ..ir.graph import Node
from ..ir.metadata import TensorMeta
from ..sizes import shapes
from ..sizes.fakes import set_flags, with_history
from .outcomes import Call, Outcome, Result, Several, essence

if TYPE_CHECKING:
    from ..tracer import Tracer
_LARGEST_SAMPLE = 2**28  # In elements.
DATA_DEPENDENT = "GuardOnDataDependentSymNode", "DataDependentOutputException", "DynamicOutputShapeException"


def sample(meta: TensorMeta, fill: int) -> torch.Tensor:
    with torch.inference_mode(meta.inference), torch.no_grad():
        if meta.layout is not torch.strided:
            return (
                torch.full(meta.shape, fill, dtype=meta.dtype)
                .to_sparse(layout=meta.layout)
                .requires_grad_(meta.requires_grad)
            )
        memory = torch.full((_span(meta),), fill, dtype=meta.dtype, device=meta.device)
        tensor = memory.new_empty(0).set_(memory.untyped_storage(), 0, meta.shape, meta.strides)
        set_flags(tensor, meta)
        return tensor.requires_grad_(meta.requires_grad) if meta.is_leaf else with_history(tensor)


def is_off_limits_device(t: Tracer, device: torch.device) -> bool:
    """Whether tracing must not allocate on `device`: it is an accelerator, and some inputs are fake.

    A program with fake weights may be exported where the accelerator is full, or there is none.
    """
    is_accelerator = device.type not in ("cpu", "meta")
    return is_accelerator and any(isinstance(real, _torch.FakeTensor) for *_, real in t.recording.inputs)


def from_samples(t: Tracer, call: Call, failure: Exception) -> Outcome | Exception | None:
    """Infer an outcome from the real kernel on made-up data, after fake tensors raised `failure`.

    If the kernel succeeds, that gives the result's dtype and rank, which the graph checks. If it fails alike
    on ones and on zeros, and fake tensors rejected the operands too, the error does not depend on the data
    and is returned. Otherwise the answer is None.
    """
    if not _can_be_sampled(call, failure):
        return None
    errors = []
    for fill in 1, 0:
        trial = _try(t, call, list(call.tensors.values()), fill, random=True)
        if trial is None:
            return None
        if trial.error is None:
            return _sampled_outcome(t, trial.result, trial.tensors, trial.before)
        errors.append(trial.error)
    return errors[0] if not _is_limit_of_fakes(failure) and str(errors[0]) == str(errors[1]) else None


@attrs.frozen
class _Trial:
    tensors: list[torch.Tensor]
    before: list[_Observed]
    result: Any = None
    error: Exception | None = None


def _try(t: Tracer, call: Call, metas: list[TensorMeta], fill: int, random: bool) -> _Trial | None:
    """Run `call` on real tensors filled with `fill`, and record its result or error.

    None if that would take too much memory, or memory on a device that the program does not really use.
    """
    if any(is_off_limits_device(t, meta.device) for meta in metas):
        return None
    if sum(_span(meta) for meta in metas if meta.device.type != "meta") > _LARGEST_SAMPLE:
        return None
    devices = list({meta.device for meta in metas if meta.device.type == "cuda"})
    with t.budget.paused(), _drawing_aside(devices) if random else contextlib.nullcontext():
        tensors = [sample(meta, fill) for meta in metas]
        before = list(map(_Observed.of, tensors))
        try:
            with t.recording.modes.applied():
                return _Trial(tensors, before, call.run(tensors, _example_of))
        except Exception as error:
            if "out of memory" in str(error) or "allocate memory" in str(error):
                return None
            return _Trial(tensors, before, error=error.with_traceback(None))


@contextlib.contextmanager
def _drawing_aside(devices: list[torch.device]) -> Iterator[None]:
    """Restore the RNG state after the block.

    If other threads exist, the block is also reseeded, or they would later draw the same numbers again.
    """
    with torch.random.fork_rng(devices):
        if threading.active_count() > 1:
            for generator in (
                torch.default_generator,
                *[torch.cuda.default_generators[x.index] for x in devices],
            ):
                generator.seed()
        yield


def _span(meta: TensorMeta) -> int:
    if meta.layout is not torch.strided:
        return int(metadata.numel(meta))
    return max(1 + sum((size - 1) * stride for size, stride in zip(meta.shape, meta.strides)), 0)


def _example_of(node: Node) -> Any:
    value = node.value
    if isinstance(value, type):
        return 0.5 if value is float else False if value is bool else torch.Generator()
    return _example(value)


def _example(number: Any) -> Any:
    """The value of a symbolic number in this call. Each unbacked symbol counts as a small number."""
    if not isinstance(number, torch.SymInt | torch.SymBool | torch.SymFloat):
        return number
    node: Any = number.node
    if node.hint is not None:
        return node.pytype(metadata.general_hint_of(number))
    values = {symbol: _torch.example_for(node.shape_env, symbol) for symbol in node.expr.free_symbols}
    return node.pytype(node.expr.xreplace(values))


def _static(meta: TensorMeta) -> TensorMeta:
    if not meta.symbolic:
        return meta
    shape, strides = (tuple(map(_example, numbers)) for numbers in (meta.shape, meta.strides))
    return attrs.evolve(meta, shape=shape, strides=strides, symbolic=False)


def corrected(t: Tracer, call: Call, inferred: Outcome) -> Outcome:
    """`inferred` with the real kernel's strides, dtypes and aliases. Unchanged if made-up data fails."""
    metas = list(map(_static, call.tensors.values()))
    # On an accelerator an index that is out of range ends the process.
    for fill in (1, 0) if all(meta.device.type == "cpu" for meta in metas) else (0,):
        trial = _try(t, call, metas, fill, inferred.random)
        if trial is not None and trial.error is None:
            return _Correction(t, call, trial).of(inferred)
    return inferred


@attrs.define
class _Correction:
    t: Tracer
    call: Call
    trial: _Trial
    beyond_layout: bool = False

    def of(self, inferred: Outcome) -> Outcome:
        result, updates = self._result(inferred.result, self.trial.result), dict(inferred.updates)
        for index, meta in enumerate(self.call.tensors.values()):
            real = self.trial.tensors[index]
            if not meta.symbolic and index not in updates and tuple(real.shape) != meta.shape:
                updates[index], self.beyond_layout = self._merged(meta, real), True
        outcome = attrs.evolve(inferred, result=result, updates=tuple(updates.items()))
        if not self.beyond_layout:
            return outcome
        reason = f"Compilers would get `{self.call.name}` wrong: its real kernel differs from its fake one."
        return attrs.evolve(outcome, eager_only=UnsupportedOperation(reason, "Use `treetrace.trace`."))

    def _result(self, inferred: Any, real: Any) -> Any:
        if (
            isinstance(inferred, Several)
            and isinstance(real, tuple | list)
            and len(real) == len(inferred.items)
        ):
            return Several(inferred.cls, tuple(map(self._result, inferred.items, real)))
        if not isinstance(inferred, Result) or not isinstance(real, torch.Tensor) or real.is_mkldnn:
            return inferred
        meta, expected = self._merged(inferred.meta, real), _static(inferred.meta)
        found = Result.of(real, meta, self.trial.tensors)
        self.beyond_layout |= (real.dtype, tuple(real.shape)) != (expected.dtype, expected.shape)
        reordered = found.shares_with is None and essence(_static(meta)) != essence(expected)
        return attrs.evolve(
            found, order=metadata.order_of(TensorMeta(*metadata.fields_of(real))) if reordered else None
        )

    def _merged(self, inferred: TensorMeta, real: torch.Tensor) -> TensorMeta:
        fields = metadata.fields_of(real, inferred.path_dependent)
        if not inferred.symbolic:
            return shapes.intern(self.t, *fields)
        seen, strides, path_dependent = TensorMeta(*fields), inferred.strides, inferred.path_dependent
        if real.dim() != len(inferred.shape):
            return inferred
        if essence(seen)[1] != essence(_static(inferred))[1]:
            order = metadata.order_of(seen)
            strides = metadata.strides_in_order(inferred.shape, order)
            path_dependent |= essence(
                attrs.evolve(seen, strides=metadata.strides_in_order(seen.shape, order))
            ) != essence(seen)
        return shapes.changed(
            self.t, seen, shape=inferred.shape, strides=strides, path_dependent=path_dependent
        )


def _can_be_sampled(call: Call, failure: Exception) -> bool:
    """Whether a call may be tried on made-up data: not a custom op, nor one that failed over storage.

    A custom op's body is the user's code, and a sample has no larger storage around it to reach into.
    """
    name = _torch.qualified_name(call.function) or "aten::"
    return name.startswith("aten::") and "storage" not in str(failure)


def _is_limit_of_fakes(failure: Exception) -> bool:
    """Whether fake tensors gave up, as opposed to finding fault with the operands."""
    return isinstance(failure, NotImplementedError) or type(failure).__name__.startswith(
        ("Unsupported", *DATA_DEPENDENT)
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
    shape = [shapes.of(t).unbacked_size() for _ in value.shape]
    strides = metadata.contiguous_strides(shape) if value.layout is torch.strided else ()
    return Result.of(
        value, shapes.intern(t, shape, strides, *metadata.fields_of(value, path_dependent=True)[2:]), tensors
    )
