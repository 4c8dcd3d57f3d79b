"""Tracing a function into a graph of its own: what every higher-order op is built from."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import attrs
import torch

from ... import pytree
from ...variables import (
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    OpaqueVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.choices import is_undecided
from ...variables.values import tick
from .. import _torch, plugin_checks
from ..errors import BranchMismatch, GraphFailed, SideEffect, Unsupported
from ..heap.identity import storage_of
from ..heap.journal import no_side_effects
from ..ir import metadata
from ..ir.graph import COND, Graph, Node, copy_nodes
from ..ir.metadata import Storage
from ..ir.rules import OpRules
from ..protocol import calls, exceptions, folding, iteration, numbers
from ..recording import adding_to, emit
from ..sizes import shapes
from ..tensors import inputs, runtime_lists
from ..tensors.inputs import new_tensor
from ..tensors.operands import call_node, lowered
from ..tensors.plugin_result_checks import hold_to_description
from . import checks

if TYPE_CHECKING:
    from ..tracer import Tracer

NUMBER_TYPES = int, float, bool


@attrs.define(eq=False)
class Subgraph:
    """The traced body of a higher-order op. Its graph maps `operands`, then `captured`, to a tuple."""

    _graph: Graph
    operands: list[Variable] = attrs.Factory(list)
    """The leaves of the arguments that became inputs, as the caller knows them."""
    outputs: list[Variable] = attrs.Factory(list)
    """The leaves of the result."""
    mutates: bool = False
    """Whether it writes into a tensor that it did not make."""
    _structure: Any = None
    _paths: list[str] | None = None
    _first_born: int = 0

    @property
    def captured(self) -> tuple[Variable, ...]:
        """The tensors and numbers that the body reads from closures, globals and modules, for its op."""
        return tuple(map(handle_of, self._graph.captured))

    def places_of(self, values: Sequence[Variable]) -> list[int]:
        """The indices in `captured` of those tensors among `values` that the body reads."""
        parent = cast(Graph, self._graph.parent)
        nodes = {parent.local(value.node) for value in values if isinstance(value, TensorVariable)}
        return [place for place, node in enumerate(self._graph.captured) if node in nodes]

    @property
    def is_random(self) -> bool:
        return any(node.random for node in self._graph.walk())


def handle_of(node: Node) -> Variable:
    if isinstance(node.value, metadata.TensorMeta):
        return TensorVariable(torch.Tensor, node, node.value, Storage())
    if isinstance(node.value, metadata.Wrapped):
        return OpaqueVariable(node.value.cls, node)
    if isinstance(node.value, type) and node.value not in NUMBER_TYPES:
        return OpaqueVariable(node.value, node)
    return (
        SymNumberVariable(node.value if node.value in (float, bool) else int, node=node)
        if isinstance(node.value, type)
        else SymNumberVariable(int, symbolic=cast(torch.SymInt, node.value), node=node)
    )


@contextlib.contextmanager
def tracing_into(t: Tracer, subgraph: Subgraph) -> Iterator[None]:
    """A context in which new nodes go to `subgraph`, and facts learnt about sizes hold only inside it."""
    written, first = t.recording.written, len(t.recording.written)
    subgraph._first_born = subgraph._first_born or tick()
    with adding_to(t, subgraph._graph), shapes.of(t).local_knowledge():
        yield
    written[first:] = [tensor for tensor in written[first:] if not is_made_in(subgraph, tensor)]
    subgraph._graph.mutates = subgraph.mutates = subgraph._graph.mutates or len(written) > first


@contextlib.contextmanager
def _as_body(t: Tracer, subgraph: Subgraph, what: str) -> Iterator[None]:
    """A context for tracing an op's body into `subgraph`. `what` names the body in errors.

    It refuses a body that leaves older objects, grad mode or autocast changed.
    """
    recording, facts = t.recording, len(t.paths.facts)
    modes, regions, failed = recording.modes, recording.regions, t.paths.failure_watch()
    try:
        with tracing_into(t, subgraph), no_side_effects(t, what):
            yield
            if recording.modes is not modes:
                raise SideEffect(f"{what} leaves grad mode or autocast changed.")
        if failed():
            raise GraphFailed("The program handles the error inside the body of an op.")
    except exceptions.Raised:
        if failed():
            t.paths.require_no_work_after_failure(subgraph._graph)
        raise
    finally:
        checks.forget_facts(t, facts)
        if not failed():
            recording.modes, recording.regions = modes, regions


def is_made_in(subgraph: Subgraph, tensor: TensorVariable) -> bool:
    """Whether the storage of `tensor` was allocated in `subgraph`, and aliases nothing from outside it."""
    root = None if is_undecided(tensor) else tensor.base or tensor
    return (
        root is not None
        and not is_undecided(root)
        and (
            root.born >= subgraph._first_born
            and not root.ambiguous
            and all(memory.born >= subgraph._first_born for memory in root.storage.memories())
            and root.node not in subgraph._graph.inputs
            and not any(
                root.storage is storage_of(like) for like in subgraph.operands if type(like) is TensorVariable
            )
        )
    )


def new_subgraph(t: Tracer, name: str) -> Subgraph:
    return Subgraph(Graph(t.recording.graph, name))


def is_dynamic(value: Variable) -> bool:
    return isinstance(value, TensorVariable | SymNumberVariable)


def add_operand(t: Tracer, subgraph: Subgraph, like: Variable, loops: bool = False) -> Variable:
    """Add an input to `subgraph`, modelled on the tensor or number `like`, and give its Variable."""
    subgraph.operands.append(like)
    node = subgraph._graph.add_input(None)
    if not isinstance(like, TensorVariable):
        return result_like(t, node, like)
    meta = inputs.meta_of(t, like)
    like.storage.constant = False
    operand = new_tensor(node, meta, like.storage)
    operand.ambiguous = loops or (like.ambiguous and like.node is None)
    return operand


def flatten(t: Tracer, tree: Variable) -> tuple[list[Variable], Variable]:
    """The leaves of a pytree, and its structure."""
    leaves, structure = iteration.unpack(t, calls.call_real(t, pytree.tree_flatten, tree))
    return iteration.unpack(t, leaves), structure


def unflatten(t: Tracer, structure: Variable | Subgraph, leaves: Sequence[Variable]) -> Variable:
    """The pytree with these leaves. For a Subgraph, the structure is that of its result."""
    spec = structure._structure if isinstance(structure, Subgraph) else structure
    return calls.call_real(t, pytree.tree_unflatten, ListVariable(list, list(leaves)), spec)


def speculate_subgraph(
    t: Tracer,
    fn: Variable,
    args: Sequence[Variable] = (),
    kwargs: dict[str, Variable] | None = None,
    *,
    name: str = "body",
    numbers_vary: bool = False,
) -> Subgraph:
    """Trace `fn(*args, **kwargs)` into a subgraph, without adding anything to the current graph.

    Each tensor among the leaves of the arguments becomes an input; with `numbers_vary`, so does
    each number. What `fn` reads from elsewhere is lifted. A write to outer state is refused.
    """
    leaves, structure = flatten(
        t,
        TupleVariable(
            tuple, (TupleVariable(tuple, tuple(args)), ConstDictVariable(dict, dict(kwargs or {})))
        ),
    )
    subgraph, what = new_subgraph(t, name), f"The function given as `{name}`"
    failed = t.paths.failure_watch()
    with _as_body(t, subgraph, what):
        inner = [
            add_operand(t, subgraph, leaf, numbers_vary)
            if isinstance(leaf, TensorVariable)
            or (numbers_vary and runtime_lists.kind_of(t, leaf) is not None)
            else leaf
            for leaf in leaves
        ]
        positional, named = iteration.unpack(t, unflatten(t, structure, inner))
        try:
            result = calls.call(t, fn, iteration.unpack(t, positional), dict(named.entries))  # type: ignore[attr-defined]
        except exceptions.Raised as raised:
            if failed():
                raise
            refusal = Unsupported(
                f"{what} raises {exceptions.describe(raised.exception)}", "Make it work on these operands."
            )
            refusal.location = getattr(
                (raised.exception.slots or {}).get(exceptions.TRACEBACK), "location", None
            )
            raise refusal from None
        subgraph.outputs, subgraph._structure = flatten(t, result)
    set_outputs(t, subgraph, [leaf for leaf in subgraph.outputs if is_dynamic(leaf)])
    return subgraph


def _leaf_paths(structure: pytree.TreeSpec) -> list[str]:
    pairs = pytree.tree_leaves_with_path(structure.unflatten([0] * structure.num_leaves))
    return [f"result{pytree.keystr(path)}" for path, _ in pairs]


def output_path(t: Tracer, subgraph: Subgraph, index: int) -> str:
    """The name of one of a subgraph's `outputs`, for an error."""
    if subgraph._paths is None:
        try:
            subgraph._paths = folding.to_python(t, calls.call_real(t, _leaf_paths, subgraph._structure))
        except (Unsupported, exceptions.Raised):
            return f"leaf {index} of the result"
    return subgraph._paths[index]


def require_same_structure(
    t: Tracer, first: Variable | Subgraph, second: Variable | Subgraph, what: str
) -> None:
    """Refuse unless two results, or two pytree structures, have the same structure.

    The error gives the path at which they differ, and `what` names the two.
    """
    specs = [side._structure if isinstance(side, Subgraph) else side for side in (first, second)]
    if specs[0] is not None:
        difference = folding.to_python(t, calls.call_real(t, _difference, *specs))
        if difference:
            raise BranchMismatch(f"{what} differ in structure. {difference}")


def _difference(first: pytree.TreeSpec, second: pytree.TreeSpec) -> str:
    if first == second:
        return ""
    for one, other in (first, second), (second, first):
        try:
            one.flatten_up_to(other.unflatten([0] * other.num_leaves))
        except ValueError as error:
            return str(error)
    return f"One is {first!r} and the other {second!r}."


def extending(t: Tracer, subgraph: Subgraph) -> contextlib.AbstractContextManager[None]:
    """A context in which new operations are added to the end of an already traced subgraph."""
    return adding_to(t, subgraph._graph)


def set_outputs(t: Tracer, subgraph: Subgraph, values: Sequence[Variable], *, single: bool = False) -> None:
    """Choose what the graph of `subgraph` returns: these tensors and numbers, in a tuple unless `single`."""
    with extending(t, subgraph):
        subgraph._graph.outputs = [lowered(t, value) for value in values]
    subgraph._graph.single_output = single


def share_captured(*subgraphs: Subgraph) -> tuple[Variable, ...]:
    """Make the subgraphs take the same lifted inputs in the same order, and return those."""
    shared = dict.fromkeys(node for subgraph in subgraphs for node in subgraph._graph.captured)
    for graph in (subgraph._graph for subgraph in subgraphs):
        graph.captured = {node: graph.local(node) for node in shared}
    return subgraphs[0].captured


def gradient_sources(t: Tracer, subgraph: Subgraph) -> frozenset[object]:
    """Tokens for the outer graph's inputs that a gradient could reach through `subgraph`.

    They are only for comparing. Once tracing has ended, inputs that every path reaches anyway are left out.
    """
    found, seen, pending = set(), set(), list(subgraph._graph.outputs)
    while pending:
        node = pending.pop()
        if type(node) is not Node or node in seen:
            continue
        seen.add(node)
        if not getattr(node.value, "requires_grad", isinstance(node.value, tuple | list)):
            continue
        whole = node.args[0] if node.target is operator.getitem else None
        if type(whole) is Node and whole.target is COND and whole.run is None:
            pending += [body.outputs[node.args[1]] for body in whole.bodies]
        elif node.target is not None:
            pending += node.inputs
        elif lifted := [outer for outer, inner in node.graph.captured.items() if inner is node]:
            pending += lifted
        elif getattr(getattr(node.graph.starts.get(node), "value", None), "requires_grad", False):
            pending.append(node.graph.starts[node])
        elif node not in subgraph._graph.inputs:
            found.add(node)
    return frozenset(found) - t.recording.sure_of_gradient


def tensor_like(
    t: Tracer,
    tensor: Variable,
    shape: Sequence[Variable | int | None] | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool | None = None,
    path_dependent: bool | None = None,
    may_be: Sequence[Variable] = (),
    is_parameter: bool = False,
) -> Variable:
    """Describe a tensor that is not in the graph: an operand for a body, or a result of an op.

    It is like `tensor`, but for what is given. A None in `shape` is a size known only at run time.
    If it is `path_dependent`, the program may not read its strides or `requires_grad`. `may_be` lists the
    tensors that it may turn out to be, or to be a view of. With `is_parameter` it is an `nn.Parameter` that
    lives outside the graph, so the program may not ask for its identity, its attributes or its `.grad`.
    """
    if not isinstance(tensor, TensorVariable):
        raise TypeError(f"tensor_like takes the Variable of a tensor, not {tensor!r}.")
    meta = inputs.meta_of(t, tensor)
    changes: dict[str, Any] = {
        "path_dependent": meta.path_dependent if path_dependent is None else path_dependent
    }
    if shape is not None:
        sizes = [shapes.of(t).unbacked_size() if size is None else _size(t, size) for size in shape]
        changes |= {"shape": sizes, "strides": metadata.contiguous_strides(sizes)}
    if dtype is not None:
        changes["dtype"] = dtype
        requires_grad = requires_grad if dtype.is_floating_point or dtype.is_complex else False
    if device is not None:
        changes["device"] = _as_tensors_have_it(torch.device(device))
    if requires_grad is not None:
        changes |= {"requires_grad": requires_grad, "is_leaf": is_parameter or not requires_grad}
    cls, meta = torch.nn.Parameter if is_parameter else torch.Tensor, shapes.changed(t, meta, **changes)
    described = TensorVariable(cls, meta=meta, storage=Storage(), ambiguous=is_parameter)
    for other in may_be:
        assert isinstance(other, TensorVariable)
        other.storage.constant = False
        note_copy(t, described.storage, other)
        described.ambiguous |= other.ambiguous or _is_visible(t, other) or _is_visible(t, other.base)
    return described


def _as_tensors_have_it(device: torch.device) -> torch.device:
    if device == torch.device("cuda"):
        return torch.device("cuda", _torch.current_cuda_device())
    return torch.device("cpu") if device.type == "cpu" else device


def _is_visible(t: Tracer, tensor: TensorVariable | None) -> bool:
    """Whether the program may still hold `tensor` itself: its node is in scope in the current graph."""
    return tensor is not None and tensor.node is not None and t.recording.graph.sees(tensor.node)


def _size(t: Tracer, size: Variable | int) -> Any:
    if isinstance(size, int):
        return size
    return size.symbolic if isinstance(size, SymNumberVariable) else folding.scalar(t, size)


def call_higher_order(
    t: Tracer,
    op: Callable[..., Any],
    args: Sequence[Any],
    returns: Sequence[Variable],
    *,
    run: Callable[..., Any] | None = None,
    for_compiler: Callable[..., Sequence[Variable] | None] | None = None,
    rules: OpRules | None = None,
) -> list[Variable]:
    """Add one node that calls `op(*args)` and gives a tuple with an item like each of `returns`.

    `args` holds Subgraphs, Variables and constants, also in tuples and lists. A Subgraph is
    passed as a callable. If `run` is given, the eager backend calls it in place of `op`.

    With a `for_compiler` no backend gets the node. For a standalone graph, `for_compiler(tracer, *args)` is
    called once tracing has ended. It may refuse, add to the Subgraphs, or add other nodes and return
    their results.
    """
    bodies = [arg for arg in args if isinstance(arg, Subgraph)]
    node = call_node(t, op, *args)
    node.run, node.random = run, any(body.is_random for body in bodies)
    node.standalone_form, node.own_rules = plugin_checks.checked_replacement(for_compiler), rules
    node.writes = tuple(node.inputs) if any(body.mutates for body in bodies) else ()
    results: list[Variable] = []
    values = []
    for index, like in enumerate(returns):
        part = emit(t, operator.getitem, node, index, pure=True)
        result = result_like(t, part, like)
        if isinstance(like, TensorVariable) and isinstance(result, TensorVariable):
            like.storage.constant, result.storage = False, like.storage
            part.storage = like.storage if like.storage.may_be else None
            result.ambiguous |= (like.node is not None and like.node.target is None) or _is_visible(t, like)
        results.append(result)
        values.append(part.value)
    node.value = tuple(values)
    if not isinstance(op, _torch.HigherOrderOperator):
        hold_to_description(node, args, sys._getframe(1))
    return results


def result_like(t: Tracer, node: Node, like: Variable) -> Variable:
    """A Variable for the result of `node`, with the type and metadata of `like`."""
    if isinstance(like, TensorVariable):
        meta = inputs.meta_of(t, like)
        result = new_tensor(node, shapes.of(t).bind_sizes(node, meta, renew=True) if meta.symbolic else meta)
        result.ambiguous = like.ambiguous
        if like.node is None:  # It is a description, and not some tensor to take the form of.
            result.cls = like.cls
        return result
    if isinstance(like, OpaqueVariable):
        node.value = like.cls
        return type(like)(like.cls, node)
    return numbers.computed(t, node, like.cls) if like.cls in NUMBER_TYPES else like


def view_of(graph: Graph) -> Subgraph:
    """Wrap a finished `Graph` as a `Subgraph`, the form in which plugins get it."""
    outputs = [
        handle_of(output) if type(output) is Node else ConstantVariable(output) for output in graph.outputs
    ]
    return Subgraph(graph, list(map(handle_of, graph.inputs)), outputs, graph.mutates)


def inline(t: Tracer, subgraph: Subgraph, operands: Sequence[Variable]) -> list[Variable]:
    """Copy a finished subgraph's nodes into the current graph, on these operands. Gives its outputs."""
    graph, here = subgraph._graph, t.recording.graph
    known = dict(zip(graph.inputs, [lowered(t, operand) for operand in operands]))
    known |= {inner: here.local(outer) for outer, inner in graph.captured.items()}
    outputs = copy_nodes(graph, here, known)
    if graph.mutates:
        here.mutates = True
    return [handle_of(output) if type(output) is Node else ConstantVariable(output) for output in outputs]


def note_copy(t: Tracer, storage: Storage, original: TensorVariable) -> None:
    """Record that `storage` may alias `original` in plain Python, where a compiler would make a copy."""
    if (memory := storage_of(original)) is not None:
        storage.may_be, storage.since = (*storage.may_be, memory), t.recording.node_count
        if node := object.__getattribute__(original, "node"):
            node.storage = node.storage or memory
