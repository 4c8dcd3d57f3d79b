"""A tensor operation: its arguments lowered, its outcome looked up or inferred, and a node appended."""

from __future__ import annotations

import functools
import operator
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...variables import (
    BoxedVariable,
    ClassVariable,
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    NativeVariable,
    ObjectVariable,
    SliceVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.sources import ATTRIBUTE, Source
from ...variables.values import NONE, NOT_IMPLEMENTED
from ..errors import DataDependent, LimitExceeded, SideEffect, UnsupportedOperation, UnsupportedValue
from ..limits import limits
from ..protocol import exceptions, folding, operators
from ..state import collections, dicts, reads
from ..state.guards import IS
from ..state.writes import will_mutate
from . import inference, inputs, metadata, numbers, shapes
from .graph import Node, add_node, emit
from .inference import Outcome, Result, Several
from .metadata import Storage, TensorMeta

if TYPE_CHECKING:
    from ..tracer import Tracer

_MOST_OUTCOMES = 20_000
_memo: dict[tuple[Any, ...], Outcome] = {}
check_memo = bool(os.environ.get("TREETRACE_CHECK_MEMO"))  # Compare every answer with torch's own.


class NotAnOperand(UnsupportedValue):
    """An argument is something that a graph cannot hold."""


class Operands:
    """Lowers arguments to nodes and constants, and builds the memo's key in the same pass."""

    __slots__ = ("inputs", "key", "numbers", "symbolic", "t", "tensors")

    def __init__(self, t: Tracer, function: Any) -> None:
        self.t = t
        self.key: list[Any] = [function, t.modes]
        self.tensors: dict[Node, TensorVariable] = {}
        self.numbers: list[SymNumberVariable] = []
        self.inputs: list[Node] = []
        self.symbolic = False

    def lower(self, value: Any) -> Any:
        kind, t = type(value), self.t
        if kind is TensorVariable:
            meta = value.meta or inputs.meta_of(t, value)
            node = value.node if value.node.graph is t.graph else t.graph.local(value.node)
            if node in self.tensors:
                self.key.append(list(self.tensors).index(node))
            else:
                self.tensors[node] = value
                self.inputs.append(node)
                self.key.append(meta)
                self.symbolic |= meta.symbolic
            return node
        if kind is ConstantVariable or isinstance(value, ConstantVariable):
            self.key += value.cls, value.value
            return value.value
        if kind is TupleVariable or kind is ListVariable:
            items = collections.items_of(t, value)
            self.key += value.cls if value.cls is torch.Size else kind, len(items)
            lowered = [self.lower(item) for item in items]
            if value.cls is torch.Size and not any(type(item) is Node for item in lowered):
                return torch.Size(lowered)
            return tuple(lowered) if kind is TupleVariable else lowered
        if kind is SliceVariable:
            self.key.append(slice)
            bounds = [
                operators.index(t, part) if type(part) is TensorVariable else part for part in value.parts
            ]
            return slice(*map(self.lower, bounds))
        if kind is SymNumberVariable:
            return self._number(value)
        return self._other(value)

    def _number(self, number: SymNumberVariable) -> Any:
        t = self.t
        if numbers.is_settled(t, number):
            return self.lower(ConstantVariable(numbers.specialize(t, number)))
        node = t.graph.local(numbers.node_of(t, number))
        self.key.append(number.cls if number.symbolic is None else (number.symbolic.node.expr,))
        self.inputs.append(node)
        self.numbers.append(number)
        self.symbolic = True
        return node

    def _other(self, value: Any) -> Any:
        t = self.t
        if isinstance(value, BoxedVariable) and issubclass(value.cls, reads.BOXED):
            return self.lower(value.payload)
        if isinstance(value, ClassVariable) and value.source is not None:
            self.key.append(value.real)
            return value.real
        if isinstance(value, ConstDictVariable) and all(type(key) is str for key in dicts.complete(t, value)):
            self.key += dict, *value.entries
            return {key: self.lower(item) for key, item in dicts.pairs(t, value)}
        if isinstance(value, NativeVariable) and hasattr(value.value, "__array_interface__"):
            array = value.value.copy()
            value.value.flags.writeable = (
                False  # A tensor may share its memory, which the copy would not show.
            )
            self.key += array.shape, array.strides, array.dtype.str
            node = emit(t, type(array).copy, array, value=array)
            node.constant = True
        elif (
            isinstance(value, ObjectVariable)
            and value.source is not None
            and issubclass(value.cls, torch.Generator)
        ):
            self.key.append(value.cls)
            node = t.graph.local(inputs.opaque_input(t, value))
        else:
            raise NotAnOperand(f"A {value.cls.__name__} is passed to a tensor operation.")
        self.inputs.append(node)
        return node


def call_operation(
    t: Tracer,
    function: Callable[..., Any],
    args: Sequence[Variable],
    kwargs: dict[str, Variable],
    target: Any = None,
    *,
    query: bool = False,
    reflected: bool = False,
) -> Variable:
    """Trace `function(*args, **kwargs)` as a node that calls `target`.

    A `query` reads only metadata: its answer is used as it is, and no node is made.
    """
    operands = Operands(t, function)
    lowered = tuple([operands.lower(arg) for arg in args])
    named = {}
    for name, arg in kwargs.items():
        operands.key.append(name)
        named[name] = operands.lower(arg)
    memo, key = t.memo if operands.symbolic else _memo, tuple(operands.key)
    outcome = memo.get(key)
    if outcome is None or check_memo:
        try:
            outcome = _work_out(t, function, lowered, named, operands, memo, key)
        except inference.NeedsConstants as needs:
            if not _fix_symbols(t, operands):
                raise needs.refusal from None
            return call_operation(t, function, args, kwargs, target, query=query, reflected=reflected)
    result = outcome.result
    if result is NotImplemented:
        return NOT_IMPLEMENTED
    if query:
        return _answer(t, result)
    node = add_node(
        t, target or function, lowered[::-1] if reflected else lowered, named, operands.inputs, None
    )
    tensors = list(operands.tensors.values())
    node.random = outcome.random
    node.constant = (
        not operands.symbolic and not outcome.random and t.graph is t.root_graph and _all_constant(operands)
    )
    if outcome.writes or outcome.updates:
        _apply_writes(t, node, outcome, operands, tensors)
    if outcome.sampled:
        check = emit(t, inference.check_form, node, inference.form_of(result))
        node.constant = check.constant = False
    variable = _wrap(t, node, result, tensors, outcome.repeatable)
    if operands.symbolic or not outcome.repeatable:
        shapes.of(t).check_assumptions()
    return variable


def _all_constant(operands: Operands) -> bool:
    for node in operands.inputs:
        if not node.constant:
            return False
    return all([tensor.storage.constant for tensor in operands.tensors.values()])


def _work_out(
    t: Tracer, function: Any, args: Any, kwargs: Any, operands: Operands, memo: dict[Any, Any], key: Any
) -> Outcome:
    started = time.perf_counter()
    name = getattr(function, "__name__", str(function))
    call = inference.Call(
        function, args, kwargs, {node: tensor.meta for node, tensor in operands.tensors.items()}, name
    )
    try:
        outcome = inference.infer(t, call, operands.symbolic)
    except exceptions.Raised:
        for tensor in operands.tensors.values():  # Whether an in-place operation fails depends on this.
            if tensor.source is not None and tensor.meta.requires_grad:
                t.guards.append((Source(ATTRIBUTE, tensor.source, "is_leaf"), IS, tensor.real.is_leaf))
        raise
    finally:
        t.inference_time += time.perf_counter() - started
    if check_memo and not operands.symbolic and outcome.repeatable:
        _compare_with_fresh_run(t, call, memo.get(key, outcome))
    if key in memo:
        return memo[key]  # type: ignore[no-any-return]
    t.memo_misses += 1
    if t.memo_misses > limits.distinct_operations:
        raise LimitExceeded(
            f"The program ran past limits.distinct_operations ({limits.distinct_operations:,})."
        )
    if outcome.repeatable and not (t.scope and operands.symbolic and shapes.of(t).has_unbacked):
        if len(memo) >= _MOST_OUTCOMES and memo is _memo:
            memo.clear()
        # A custom op's fake implementation can be replaced, so what it said is kept for one capture only.
        if memo is not _memo or not isinstance(
            function, torch._ops.OperatorBase | torch._ops.OpOverloadPacket
        ):
            memo[key] = outcome
    return outcome


def _compare_with_fresh_run(t: Tracer, call: inference.Call, outcome: Outcome) -> None:
    mode = shapes.of(t).mode
    mode.quick = False
    try:
        fresh = inference.infer(t, call, symbolic=False)
    finally:
        mode.quick = True
    assert inference.essence(fresh) == inference.essence(outcome), (
        f"`{call.name}` gives {fresh}, but the memo has {outcome}"
    )


def _fix_symbols(t: Tracer, operands: Operands) -> bool:
    """Specialise the operands a little more. False if there is nothing left to specialise."""
    for cls in float, int:
        pending = [number for number in operands.numbers if number.hint is not None and number.cls is cls]
        for number in pending:
            numbers.specialize(t, number)
        if pending and cls is float:
            return True
    progress = bool(pending)
    for tensor in operands.tensors.values():
        if tensor.meta.symbolic:
            shape, strides = (
                [shapes.fixed_if_backed(n) for n in ns] for ns in (tensor.meta.shape, tensor.meta.strides)
            )
            fixed = metadata.changed(t, tensor.meta, shape=shape, strides=strides)
            progress, tensor.meta = progress or fixed is not tensor.meta, fixed
    return progress


def _answer(t: Tracer, result: Any) -> Variable:
    if isinstance(result, Several):
        return _sequence(result.cls, [_answer(t, item) for item in result.items])
    if isinstance(result, torch.SymInt | torch.SymBool):
        return numbers.from_symbolic(t, result)
    return folding.from_python(t, result)


def _sequence(cls: type, items: list[Variable]) -> Variable:
    return ListVariable(list, items) if issubclass(cls, list) else TupleVariable(cls, tuple(items))


def _apply_writes(
    t: Tracer, node: Node, outcome: Outcome, operands: Operands, tensors: list[TensorVariable]
) -> None:
    node.writes = tuple(list(operands.tensors)[index] for index in outcome.writes)
    for index in outcome.writes:
        storage = tensors[index].storage
        storage.constant, storage.written = storage.constant and node.constant, True
        if t.scope is not None:
            t.scope.written.append(tensors[index])
    for index, meta in outcome.updates:
        tensor = tensors[index]
        gained_history = meta.requires_grad and not meta.is_leaf and not tensor.meta.requires_grad
        set_meta(t, tensor, meta)
        if gained_history:
            root = tensor.base or tensor
            if root.source is not None:
                # It would spread to any other input that is a view of the same tensor.
                why = "comes to require grad in place"
                t.final_checks.append(functools.partial(inputs.require_unshared, t, root, why))
                t.final_checks.append(functools.partial(inputs.guard_sharing, t))
            for other in root, *[view for view in tensor.storage.views or () if view.base is root]:
                if not other.meta.requires_grad:
                    set_meta(t, other, metadata.changed(t, other.meta, requires_grad=True, is_leaf=False))


def set_meta(t: Tracer, tensor: TensorVariable, meta: TensorMeta) -> None:
    reshaped = str(meta) != str(tensor.meta)
    if tensor.ambiguous and reshaped:
        raise DataDependent(
            "A tensor that a branch chose is reshaped in place.", "Use the form that is not in place."
        )
    if t.scope is not None and tensor.born < t.floor:
        if reshaped:
            raise SideEffect(f"{t.scope.what} reshapes, in place, a tensor that was made outside it.")
        meta = metadata.changed(t, meta, vague=True)
    will_mutate(t, tensor)
    tensor.meta = meta


def new_tensor(node: Node, meta: TensorMeta, storage: Storage | None = None) -> TensorVariable:
    node.value = meta
    return TensorVariable(torch.Tensor, node, meta, storage or Storage(node.constant))


def _wrap(t: Tracer, node: Node, result: Any, tensors: list[TensorVariable], repeatable: bool) -> Variable:
    if type(result) is Result:
        meta = result.meta if repeatable else shapes.of(t).bind_sizes(node, result.meta)
        if result.shares_with is None and result.same_as is None:
            node.value = meta
            return TensorVariable(torch.Tensor, node, meta, Storage(node.constant))
        origin = tensors[(result.shares_with or 0) if result.same_as is None else result.same_as]
        if result.same_as is not None and (node.writes or not meta.vague):
            if not repeatable:
                origin.meta = meta
            node.value = origin.meta
            if origin.node.graph is node.graph and origin.node.constant is node.constant:
                origin.node = node
            return origin
        view = new_tensor(node, meta, origin.storage)
        view.ambiguous = result.same_as is not None
        if result.is_view:
            view.base = origin.base or origin
            if not meta.requires_grad and t.modes.grad:
                origin.storage.views = origin.storage.views or []
                origin.storage.views.append(view)
        return view
    if type(result) is Several:
        items, parts = [], []
        for index, item in enumerate(result.items):
            part = emit(t, operator.getitem, node, index, pure=True)
            part.constant = node.constant
            items.append(_wrap(t, part, item, tensors, repeatable))
            parts.append(part.value)
        node.value = parts if issubclass(result.cls, list) else tuple(parts)
        return _sequence(result.cls, items)
    if result is None:
        return NONE
    for kinds, cls in (
        ((bool, torch.SymBool), bool),
        ((int, torch.SymInt), int),
        ((float, torch.SymFloat), float),
    ):
        if isinstance(result, kinds):
            return numbers.computed(t, node, cls)
    raise UnsupportedOperation(
        f"A tensor operation gives a {type(result).__name__}, which a graph cannot hold."
    )
