"""Tracing a tensor operation: lower its arguments, look up or infer its result, and append a node."""

from __future__ import annotations

import copy
import functools
import operator
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch

from ...variables import (
    ConstantVariable,
    ListVariable,
    SliceVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.sources import ATTRIBUTE, Source, called
from ...variables.values import NONE, NOT_IMPLEMENTED
from ..errors import DataDependent, LimitExceeded, SideEffect, UnsupportedOperation
from ..heap import numpy_memory
from ..heap.identity import ask_which, make_twins, twins_of
from ..heap.journal import will_mutate
from ..ir.graph import Graph, Node, left_out
from ..ir.guards import EQUALS, IS
from ..ir.metadata import Storage, TensorMeta, contiguous_strides
from ..ir.rules import OpRules, rules_for
from ..limits import limits
from ..protocol import exceptions, folding, lists_and_sets, numbers
from ..recording import add_node, adding_to, eager_only, emit, opaque_input
from ..sizes import shapes, size_nodes
from . import inference, inputs, runtime_lists, warning_filters
from .inputs import new_tensor
from .operands import Operands, RunTimeOperand, call_node
from .outcomes import Call, Outcome, Result, Several, check_form, essence, form_of, in_order

if TYPE_CHECKING:
    from ..tracer import Tracer

_MOST_OUTCOMES = 20_000
_ASK_FOR_LAYOUT = frozenset({"stride", "is_contiguous", "dim_order"})
_memo: dict[tuple[Any, ...], Outcome] = {}
check_memo = bool(os.environ.get("TREETRACE_CHECK_MEMO"))  # Compare every answer with torch's own.


def call_operation(
    t: Tracer,
    function: Callable[..., Any],
    args: Sequence[Variable],
    kwargs: dict[str, Variable],
    target: Any = None,
    *,
    query: bool = False,
    reflected: bool = False,
    rules: OpRules | None = None,
) -> Variable:
    """Trace `function(*args, **kwargs)` as a node that calls `target`.

    A `query` reads only metadata: its answer is used as it is, and no node is made.
    """
    operands = Operands(t, function)
    named = {}
    try:
        lowered = tuple([operands.lower(arg) for arg in args])
        for name, arg in kwargs.items():
            operands.key.append(name)
            named[name] = operands.lower(arg)
    except RunTimeOperand as found:
        return _call_on_list(t, function, args, kwargs, target, found.sequence)
    memo, key = t.inference.memo if operands.symbolic else _memo, tuple(operands.key)
    outcome = memo.get(key)
    if outcome is None or check_memo:
        try:
            outcome = _work_out(t, function, lowered, named, operands, memo, key)
        except inference.NeedsConstants as needs:
            if not _fix_symbols(t, operands):
                raise needs.refusal from None
            args = [_with_constants(arg, operands.fixed) for arg in args]
            kwargs = {name: _with_constants(arg, operands.fixed) for name, arg in kwargs.items()}
            return call_operation(
                t, function, args, kwargs, target, query=query, reflected=reflected, rules=rules
            )
    result = outcome.result
    if result is NotImplemented:
        return NOT_IMPLEMENTED
    if query:
        if getattr(function, "__name__", None) in _ASK_FOR_LAYOUT:
            t.recording.layouts_seen += operands.inputs
        return _answer(t, result)
    node = add_node(
        t, target or function, lowered[::-1] if reflected else lowered, named, operands.inputs, None
    )
    tensors = list(operands.tensors.values())
    node.random, node.has_effect = outcome.random, outcome.has_effect
    node.validates, node.opaque, node.only_eager = outcome.validates, outcome.foreign, outcome.only_eager
    node.is_unbacked, node.own_rules = not outcome.repeatable, rules
    if node.validates and t.options.may_break and t.thread.frame is not None:
        node.cleanup_at = t.thread.frame.outermost_cleanup()
    node.constant = (
        not operands.symbolic
        and not (outcome.random or outcome.foreign)
        and t.recording.graph is t.recording.root
        and _all_constant(operands)
    )
    if outcome.writes or outcome.updates:
        _apply_writes(t, node, outcome, operands, tensors)
    if outcome.eager_only is not None:
        eager_only(t, copy.copy(outcome.eager_only))
        t.recording.has_own_gradients |= outcome.sparse_gradient
    if outcome.by_interval:
        _guard_intervals(t, operands)
    if t.recording.own_filters:
        warning_filters.apply_to(t, node)
    if outcome.sampled:
        check = emit(t, check_form, node, form_of(result))
        node.constant = check.constant = False
        node.standalone_form, check.standalone_form = outcome.sampled, left_out
    variable = _wrap(t, node, result, tensors, outcome.repeatable)
    if t.paths.forks and _may_copy(node, function) and type(variable) is TensorVariable:
        variable.storage.has_views |= variable.meta.path_dependent
    if operands.symbolic and tensors and type(variable) is TensorVariable:
        _doubt_copy(t, node, function, kwargs, variable, tensors[0])
    if (kwargs or outcome.updates) and type(variable) is TensorVariable and variable.source is None:
        t.recording.leaves += [variable] * (variable.meta.requires_grad and variable.meta.is_leaf)
    if operands.arrays and isinstance(variable, TensorVariable):
        numpy_memory.note_tensor(t, function, variable, *operands.arrays[0])
    if operands.symbolic or not outcome.repeatable:
        size_nodes.check_assumptions(t)
    return variable


def _may_copy(node: Node, function: Any) -> bool:
    """Whether the operation gives a view or a copy depending on strides, as `reshape` does.

    `function` is checked too, since the node of a monkey-patched method has a different target.
    """
    return node.rules.may_copy or rules_for(function).may_copy


def _doubt_copy(
    t: Tracer, node: Node, function: Any, kwargs: Any, result: TensorVariable, origin: TensorVariable
) -> None:
    """Record that `result` may be a copy or an alias of `origin`, where symbolic sizes leave that open.

    Whether an operation such as `reshape` or `contiguous` copies depends on which sizes are 0 or 1.
    """
    name, meta = getattr(function, "__name__", "").partition(".")[0], origin.meta
    is_cast = "memory_format" in kwargs and name != "clone" and not name.endswith("_like")
    if result is origin or not (_may_copy(node, function) or is_cast):
        return
    is_shared = result.storage is origin.storage
    if (
        (result.meta.dtype, result.meta.device) != (meta.dtype, meta.device)
        or not shapes.of(t).may_be_thin(meta, by_data=is_shared)
        or (is_shared and str(meta.strides) == str(contiguous_strides(meta.shape)))
    ):
        return
    make_twins(result, [origin])
    if t.options.standalone:  # That keeps the operation itself, which decides as it runs.
        return
    t.recording.has_doubtful_copies = node.may_copy = True
    if not is_shared:
        result.storage.may_be, result.storage.since = (origin.storage,), node.serial
        node.storage, node.graph.local(origin.node).storage = result.storage, origin.storage
    elif origin.storage.split_at is None:
        origin.storage.split_at = node.serial


def _guard_intervals(t: Tracer, operands: Operands) -> None:
    for number in operands.numbers:
        if type(number.hint) is float:
            source = called(inference.interval_of, size_nodes.source_of(t, number))
            t.guards.add(source, EQUALS, inference.interval_of(number.hint))


def _with_constants(arg: Variable, fixed: dict[Variable, Any]) -> Variable:
    if not fixed or arg in fixed:
        return ConstantVariable(fixed[arg]) if fixed else arg
    if isinstance(arg, SliceVariable):
        start, stop, step = (_with_constants(part, fixed) for part in arg.parts)
        return SliceVariable(slice, (start, stop, step))
    if isinstance(arg, TupleVariable | ListVariable) and arg.items is not None:
        return _sequence(arg.cls, [_with_constants(item, fixed) for item in arg.items])
    return arg


def _call_on_list(
    t: Tracer,
    function: Any,
    args: Sequence[Variable],
    kwargs: dict[str, Variable],
    target: Any,
    sequence: ListVariable,
) -> Variable:
    """Trace an operation that takes a list of run-time length, such as `torch.cat`.

    The result's metadata is what trials with two and with three items agree on. The graph checks that.
    """
    metas = []
    with adding_to(t, Graph(t.recording.graph)):
        for count in 2, 3:
            items = [runtime_lists.item_like(t, sequence, emit(t, operator.pos)) for _ in range(count)]
            given = [
                ListVariable(list, items) if arg is sequence else arg for arg in (*args, *kwargs.values())
            ]
            if all(arg is not sequence for arg in (*args, *kwargs.values())):
                lists_and_sets.items_of(t, sequence)  # It is nested, so it can only go by cases.
            with shapes.of(t).local_knowledge():
                trial = call_operation(
                    t, function, given[: len(args)], dict(zip(kwargs, given[len(args) :])), target
                )
            if (
                not isinstance(trial, TensorVariable)
                or trial.base
                or any(node.writes for node in t.recording.graph.nodes)
            ):
                raise DataDependent("This operation cannot take a list whose length depends on the data.")
            metas.append(trial.meta)
        random = any(node.random for node in t.recording.graph.nodes)
    node, meta = call_node(t, target or function, *args, kwargs=kwargs), runtime_lists.widened(t, metas)
    node.random, node.only_eager = random, True
    emit(t, check_form, node, form_of(Result(meta)))
    return new_tensor(node, shapes.of(t).bind_sizes(node, meta))


def note_write(t: Tracer, tensor: TensorVariable) -> None:
    """Record that the data of `tensor` is mutated in place."""
    tensor.storage.written = True
    t.recording.written.append(tensor)
    t.recording.writes.append((t.recording.node_count, tensor.base or tensor, t.location()))


def _all_constant(operands: Operands) -> bool:
    for node in operands.inputs:
        if not node.constant:
            return False
    return all([tensor.storage.constant for tensor in operands.tensors.values()])


def _work_out(
    t: Tracer, function: Any, args: Any, kwargs: Any, operands: Operands, memo: dict[Any, Any], key: Any
) -> Outcome:
    t.check_progress()
    started = time.perf_counter()
    name = getattr(function, "__name__", str(function))
    metas = {node: tensor.meta for node, tensor in operands.tensors.items()}
    has_sizes = any(meta.symbolic for meta in metas.values()) or any(n.cls is int for n in operands.numbers)
    call = Call(function, args, kwargs, metas, name, operands.floats, has_sizes)
    try:
        outcome = inference.infer(t, call, operands.symbolic)
    except exceptions.Raised:
        for tensor in operands.tensors.values():  # Whether an in-place operation fails depends on this.
            if tensor.source is not None and tensor.meta.requires_grad:
                t.guards.add(Source(ATTRIBUTE, tensor.source, "is_leaf"), IS, tensor.real.is_leaf)
        raise
    finally:
        t.inference.seconds += time.perf_counter() - started
    if check_memo and not operands.symbolic and outcome.repeatable:
        _compare_with_fresh_run(t, call, memo.get(key, outcome))
    if key in memo:
        return memo[key]  # type: ignore[no-any-return]
    t.inference.misses += 1
    if t.inference.misses > limits.distinct_operations:
        raise LimitExceeded(
            f"The program ran past limits.distinct_operations ({limits.distinct_operations:,})."
        )
    if (
        outcome.repeatable
        and not outcome.by_interval
        and not (t.recording.in_subgraph and operands.symbolic and shapes.of(t).has_unbacked)
        and not (operands.symbolic and shapes.of(t).assumptions.facts)
    ):
        if len(memo) >= _MOST_OUTCOMES and memo is _memo:
            memo.clear()
        # A custom op's fake implementation can be replaced, so what it said is kept for one capture only.
        if memo is not _memo or not outcome.foreign:
            memo[key] = outcome
    return outcome


def _compare_with_fresh_run(t: Tracer, call: Call, outcome: Outcome) -> None:
    mode = shapes.of(t).mode
    mode.quick = False
    try:
        fresh = inference.infer(t, call, symbolic=False)
    finally:
        mode.quick = True
    assert essence(fresh) == essence(outcome), f"`{call.name}` gives {fresh}, but the memo has {outcome}"


def _fix_symbols(t: Tracer, operands: Operands) -> bool:
    """Specialise the next group of symbolic operands to constants. False if none is left."""
    for number in operands.numbers:
        if number.cls is bool:  # Operators take no symbolic one.
            operands.fixed[number] = numbers.specialize(t, number)
            return True
    for cls in float, int:
        pending = [number for number in operands.numbers if number.hint is not None and number.cls is cls]
        # A guard on a formula leaves its symbols free, so the number itself is replaced.
        operands.fixed |= {number: numbers.specialize(t, number) for number in pending}
        if pending and cls is float:
            return True
    progress = bool(pending)
    for tensor in operands.tensors.values():
        if tensor.meta.symbolic and not shapes.of(t).assumptions.facts:  # It would outlast the branch.
            shape, strides = (
                [shapes.fixed_if_backed(n) for n in ns] for ns in (tensor.meta.shape, tensor.meta.strides)
            )
            fixed = shapes.changed(t, tensor.meta, shape=shape, strides=strides)
            progress, tensor.meta = progress or fixed is not tensor.meta, fixed
    for number in operands.numbers if not progress else ():
        if number.hint is None and numbers.has_few_values(number):
            operands.fixed[number], progress = numbers.specialize(t, number), True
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
    changed = dict.fromkeys([*outcome.writes, *[index for index, _ in outcome.updates]])
    node.writes = tuple(list(operands.tensors)[index] for index in changed)
    for index in outcome.writes:
        storage = tensors[index].storage
        storage.constant = storage.constant and node.constant
        note_write(t, tensors[index])
    for index, meta in outcome.updates:
        tensor, learned = tensors[index], tensors[index].meta.requires_grad
        set_meta(t, tensor, meta)
        if meta.requires_grad != learned:
            _spread_requires_grad(t, tensor)


def _spread_requires_grad(t: Tracer, tensor: TensorVariable) -> None:
    """Propagate a change of `tensor`'s requires_grad to its base and to the views already taken."""
    by_history = not tensor.meta.is_leaf
    root = (by_history and tensor.base) or tensor
    if root.source is not None:
        # It would spread to any other input that is a view of the same tensor.
        check = inputs.require_unshared if by_history else inputs.require_no_views
        t.heap.final_checks.append(functools.partial(check, t, root, "changes whether it requires grad"))
        t.heap.final_checks.append(functools.partial(inputs.guard_sharing, t))
        if not by_history and not t.options.exporting:
            reason = f"The call changes whether `{root.source}` requires grad, which a compiled graph cannot."
            eager_only(t, SideEffect(reason, "Do it outside, or use `treetrace.trace`."))
    views = [(view, tracked) for view, tracked in tensor.storage.views or () if view.base is root]
    if views and not by_history and not t.options.exporting:  # A compiler would give them a history.
        reason = "The call changes whether a tensor requires grad after it has taken a view of it."
        eager_only(t, SideEffect(reason, "Take the view afterwards, or use `treetrace.trace`."))
    for other, tracked in (root, True), *views:
        if other is not tensor and by_history and tracked:
            set_meta(t, other, shapes.changed(t, other.meta, requires_grad=True, is_leaf=False))
        elif other is not tensor:
            set_meta(t, other, shapes.changed(t, other.meta, requires_grad=True, path_dependent=True))


def set_meta(t: Tracer, tensor: TensorVariable, meta: TensorMeta) -> None:
    """Change a tensor's metadata in place. Variables that may be the same tensor get uncertain metadata."""
    reshaped, seal = str(meta) != str(tensor.meta), t.journal.seal
    if tensor.ambiguous and reshaped:
        ask_which(
            tensor, "A tensor that a branch chose is reshaped in place.", "Use the form that is not in place."
        )
    if seal is not None and tensor.born < seal.floor:
        if reshaped:
            raise SideEffect(f"{seal.what} reshapes, in place, a tensor that was made outside it.")
        meta = runtime_lists.widened(t, [meta, tensor.meta], path_dependent=True)
    if tensor.source is not None and (reshaped or str(meta.strides) != str(tensor.meta.strides)):
        t.recording.reshapes_inputs = True
    for twin in twins_of(tensor) if tensor.twins else ():
        if twin.meta is not None and (twin.ambiguous or tensor.ambiguous):
            needs_grad = meta.requires_grad or twin.meta.requires_grad
            will_mutate(t, twin)
            # Without metadata, it can only be used case by case.
            twin.meta = cast(
                TensorMeta,
                None
                if reshaped
                else shapes.changed(t, twin.meta, path_dependent=True, requires_grad=needs_grad),
            )
    will_mutate(t, tensor)
    tensor.meta = meta


def _as_it_is(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    return tensor


def _wrap(t: Tracer, node: Node, result: Any, tensors: list[TensorVariable], repeatable: bool) -> Variable:
    if type(result) is Result:
        meta = result.meta if repeatable else shapes.of(t).bind_sizes(node, result.meta)
        if result.shares_with is None and result.same_as is None:
            node.value = meta
            if result.order is not None:
                node, made = emit(t, in_order, node, result.order, value=meta), node
                node.run, node.constant = _as_it_is, made.constant
            return TensorVariable(torch.Tensor, node, meta, Storage(node.constant))
        origin = tensors[(result.shares_with or 0) if result.same_as is None else result.same_as]
        node.storage = node.graph.local(origin.node).storage = origin.storage
        if (
            t.options.connects_dropout
            and result.same_as is not None
            and node.rules.is_dropout
            and not node.writes
        ):
            # A program's dropout can be switched on, so the uses of its result are kept from the operand's.
            twin = new_tensor(node, meta, origin.storage)
            twin.same_as, twin.base = origin.same_as or origin, origin.base
            make_twins(twin, [origin])
            return twin
        if result.same_as is not None and (node.writes or not meta.path_dependent):
            if not repeatable:
                origin.meta = meta
            node.value, node.is_operand = origin.meta, True
            # Compilers make an inactive dropout a copy, which a later write must not go to.
            is_same = origin.node.graph is node.graph and (node.writes or not node.rules.is_dropout)
            if is_same and origin.node.constant is node.constant:
                t.recording.renamed.append((origin, origin.node))
                origin.node = node
            return origin
        view = new_tensor(node, meta, origin.storage)
        view.ambiguous, origin.storage.has_views = result.same_as is not None, True
        if result.is_view:
            node.is_operand = None if view.ambiguous else False
            view.base = origin.base or origin
            if not meta.requires_grad or meta.is_leaf:
                origin.storage.views = origin.storage.views or []
                origin.storage.views.append((view, t.recording.modes.grad))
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


def replace_data(t: Tracer, tensor: TensorVariable, value: TensorVariable) -> None:
    """Trace `tensor.data = value`."""
    node = emit(t, setattr, tensor.node, "data", value.node)
    node.writes, tensor.storage.constant, value.storage.constant = (tensor.node,), False, False
    old = tensor.meta
    set_meta(t, tensor, shapes.changed(t, value.meta, requires_grad=old.requires_grad, is_leaf=old.is_leaf))
    tensor.storage = value.storage


def materialize(t: Tracer, lazy: TensorVariable, like: TensorVariable, requires_grad: bool) -> None:
    """Add a node that materialises a lazy module's parameter with the shape, dtype and device of `like`."""
    will_mutate(t, lazy)
    lazy.meta = shapes.changed(t, like.meta, requires_grad=requires_grad)
    lazy.node = emit(t, _materialized, opaque_input(t, lazy), like.node, value=lazy.meta)
    lazy.node.writes, lazy.storage = (lazy.node,), Storage()


def _materialized(lazy: Any, like: torch.Tensor) -> torch.Tensor:
    lazy.materialize(like.shape, like.device, like.dtype)
    return lazy  # type: ignore[no-any-return]
