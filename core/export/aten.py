"""Lowering each node to ATen operators.

An operation is traced once for each set of operand metadata and constants, and the result is then copied.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings
from torch.fx.node import map_aggregate, map_arg

from ...variables.snapshots import typed
from .. import _torch
from ..errors import UnsupportedOperation
from ..ir import metadata, modes
from ..ir.graph import COND, WHILE_LOOP, Graph, Node, map_nodes
from ..ir.metadata import TensorMeta
from ..lower.fx import Lowering
from ..process.silenced_warnings import quietly
from ..runtime.executor import Executable
from ..sizes.fakes import make_fake, rewrapped
from ..sizes.shapes import Shapes
from . import arithmetic, aten_recorder, derivatives, module_calls, negative_indices

aten = torch.ops.aten
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_LARGEST_SPELLED_CONSTANT = 256
_ATTENTION = aten.scaled_dot_product_attention.default
_MAY_GIVE_THEIR_OPERAND = aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.contiguous.default
_SAVED_AS_THEY_ARE = "torch", "_operator", "math"


@attrs.frozen
class _Slot:
    index: int


@functools.lru_cache(1024)
def _name_for(target: Any) -> str:
    """The name that fx gives to a node with this target. It is cached, since fx is slow to find it."""
    return fx.Graph().create_node("call_function", target).name


def _plain_fake(mode: Any, meta: TensorMeta) -> torch.Tensor:
    return make_fake(mode, attrs.evolve(meta, requires_grad=False, is_leaf=True, inference=False), True)


def _description(value: Any) -> Any:
    if hasattr(value, "__tensor_flatten__"):
        return object()  # Its parts decide what an operation does, so it is like no other.
    if isinstance(value, torch.Tensor):
        return (
            str(tuple(value.shape)),
            str(value.stride()),
            value.dtype,
            value.device,
            value.is_conj(),
            value.is_neg(),
        )
    return type(value), str(value)


class AtenLowering(Lowering):
    """Converts a `Graph` to an fx graph of ATen operators, for an `ExportedProgram`.

    Fake values are propagated anew, since torch's passes want each unbacked size bound where it arises.
    """

    value_key = "val"

    def __init__(self, mode: Any, shapes: Shapes, root_class: type) -> None:
        super().__init__(mode)
        self.shapes = shapes
        if shapes.env.assumptions is not None:
            mode.cache_enabled = False  # An answer may hold only in the side that asked for it.
        self.constants: list[tuple[fx.Node, torch.Tensor]] = []
        self.root_graph: fx.Graph | None = None
        self._stacks[None] = {"L__self__": ("", self.class_label(root_class))}
        self._templates: dict[Any, list[fx.Node]] = {}
        self._read: set[fx.Node] = set()
        self._descriptions: dict[int, tuple[Any, Any]] = {}

    def class_label(self, cls: type) -> str:
        return f"{cls.__module__}.{cls.__qualname__}"

    def source_label(self, target: Any) -> Any:
        """`target` for `source_fn_stack`: itself if `torch.export.save` can write it, else its name."""
        if isinstance(target, str | _torch.OperatorBase):
            return target
        importable = (
            getattr(torch, getattr(target, "__name__", ""), None) is target
            or hasattr(target, "__qualname__")
            and "<" not in target.__qualname__
        )
        return (
            target
            if importable and str(getattr(target, "__module__", "")).partition(".")[0] in _SAVED_AS_THEY_ARE
            else getattr(target, "__name__", str(target))
        )

    def fresh(self, value: Any, mode: Any = None) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if hasattr(value, "__tensor_flatten__"):
            with mode or self.mode, _torch.DisableTorchFunctionSubclass():
                return rewrapped(value, lambda part: self.fresh(part, mode))
        meta = TensorMeta(*metadata.fields_of(value), *[_torch.has_symbolic_sizes(value)])
        return _plain_fake(mode or self.mode, meta)

    def lower(
        self,
        root: torch.nn.Module,
        result: fx.Graph,
        node: Node,
        values: dict[Node, Any],
        stack: tuple[Any, ...],
    ) -> Any:
        target: Any = node.target
        self.shapes.assumptions.go_back_to(node.serial)
        if target is module_calls.mark:
            return None
        if isinstance(target, _torch.HigherOrderOperator):
            return self._higher_order(root, result, node, values, stack)
        args, kwargs = map_nodes(
            (node.args, node.kwargs or {}), lambda arg: values[arg] if type(arg) is Node else Executable(arg)
        )
        if target is operator.getitem and isinstance(args[0], tuple | list):
            return args[0][args[1]]
        if target is operator.getitem and isinstance(args[0].meta["val"], tuple | list):
            return self._add(result, target, args, {}, args[0].meta["val"][args[1]])
        if target in modes.SWITCHES:
            return self._add(result, target, args, {}, None)
        if (
            getattr(target, "namespace", "aten") not in ("aten", "prims")
            and isinstance(target, _torch.OpOverload)
            and not self.shapes.has_unbacked
        ):
            return self._add(
                result, target, args, kwargs, self.example(node.value)
            )  # A custom op is already one operator.
        if target is getattr and args[1] == "data":
            return self._add(result, aten.detach.default, args[:1], {}, self.fresh(args[0].meta["val"]))
        if target == "requires_grad_" and node.args[0].target is None and result is self.root_graph:
            flags = [*args[1:], *kwargs.values()]
            return self._add(result, aten.requires_grad_.default, (args[0], *flags), {}, args[0].meta["val"])
        if target == "storage_offset":
            return self._add(
                result, aten.sym_storage_offset.default, args, {}, self.shapes.env.create_unbacked_symint()
            )
        if target == "contiguous":  # The method would leave no operator if the example needs no copy.
            return self._splice(result, attrs.evolve(node, target=aten.contiguous.default), args, kwargs)
        if target == "size" and len(args) == 2:
            target = aten.sym_size.int
        elif target is _torch.assert_scalar.default:
            if isinstance(args[0], fx.Node):
                _torch.check(args[0].meta["val"])
            return self._add(result, target, args, {}, None)
        elif any(
            isinstance(getattr(values[operand], "meta", {}).get("val"), torch.Tensor)
            for operand in node.inputs
        ) or not isinstance(node.value, (*_SYMBOLS, type, int)):
            return self._splice(result, node, args, kwargs)
        return self._arithmetic(result, node, target, args)

    def _arithmetic(self, result: fx.Graph, node: Node, target: Any, args: Any) -> Any:
        if target is operator.pos:
            return args[0]
        if target in arithmetic.SAVED or target is aten.sym_size.int:
            values = map_arg(args, lambda arg: arg.meta["val"])
            value = target(*[arithmetic.operand_of(target, value) for value in values])
            return self._add(result, target, args, {}, value)
        name = getattr(target, "__name__", str(target))
        if name not in arithmetic.SPELLED or (name == "round" and len(args) > 1):
            refusal = UnsupportedOperation(
                f"An exported program cannot compute `{name}` of a number that varies.",
                "Compute it on a tensor.",
            )
            refusal.location = node.location
            raise refusal
        return self._splice(result, attrs.evolve(node, target=arithmetic.SPELLED[name]), args, {})

    def _add(self, result: fx.Graph, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        made = result.create_node("call_function", target, args, kwargs)
        made.meta["val"] = value
        if self.shapes.env.pending_fresh_unbacked_symbols and (
            bindings := compute_unbacked_bindings(self.shapes.env, value)
        ):
            made.meta["unbacked_bindings"] = bindings
        return made

    def call(self, result: fx.Graph, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        """Add an fx node that comes from no traced node, such as an assertion about an input."""
        with self.mode, self.shapes.env.suppress_guards(), torch.no_grad():
            value = target(*map_arg(args, lambda arg: arg.meta["val"]), **kwargs)
        made = self._add(result, target, args, kwargs, value)
        made.meta.update(
            nn_module_stack=dict(self._stacks[None]),
            source_fn_stack=[(made.name, self.source_label(target))],
            stack_trace="",
        )
        return made

    def _splice(self, result: fx.Graph, node: Node, args: Any, kwargs: Any) -> Any:
        operands: list[fx.Node] = []
        key: list[Any] = [node.target, node.modes, self.shapes.assumptions.facts, *kwargs]

        def slot(arg: Any) -> Any:
            if not isinstance(arg, fx.Node):
                key.append(typed(arg) if getattr(arg, "__hash__", None) else object())
                return arg
            if arg not in operands:
                operands.append(arg)
                value = arg.meta["val"]
                key.append(
                    (
                        self._descriptions.get(id(value))
                        or self._descriptions.setdefault(id(value), (_description(value), value))
                    )[0]
                )
            key.append(operands.index(arg))
            return _Slot(operands.index(arg))

        pattern = _walk((args, kwargs), slot, key)
        template = self._templates.get(tuple(key))
        if template is None:
            before = self.shapes.env.unbacked_symint_counter, self.shapes.env.unbacked_symfloat_counter
            template = list(self._trace(node, pattern, [operand.meta["val"] for operand in operands]).nodes)
            if before == (self.shapes.env.unbacked_symint_counter, self.shapes.env.unbacked_symfloat_counter):
                self._templates[tuple(key)] = template
        copies: dict[fx.Node, Any] = dict(zip(template, operands))  # It begins with its placeholders.
        for step in template[len(operands) :]:
            if step.op == "call_function":
                given, named = map_arg((step.args, step.kwargs), copies.__getitem__)
                if "unbacked_bindings" in step.meta:
                    given = map_arg(given, functools.partial(self._not_read_before, result))
                # Inside an op, the fake form of `item` fails on a tensor with a symbolic offset.
                is_inner_read = step.target is aten.item.default and result is not self.root_graph
                target = _torch.local_scalar_dense.default if is_inner_read else step.target
                made = copies[step] = result.create_node(step.op, target, given, named, _name_for(target))
                made.meta["val"] = step.meta.get("val")
                for name in step.meta.keys() & ("unbacked_bindings", "torch_fn"):
                    made.meta[name] = step.meta[name]
            elif step.op == "get_attr":
                copies[step] = self._constant(result, step.meta["constant"])
        return map_arg(step.args[0], copies.__getitem__)

    def _not_read_before(self, result: fx.Graph, operand: fx.Node) -> fx.Node:
        """`operand`, or a new alias of it if an earlier node may have read an unbacked value from it.

        When torch traces the program again, two reads of one tensor's data would clash over one symbol.
        """
        value = operand.meta["val"]
        if not isinstance(value, torch.Tensor):
            return operand
        if operand not in self._read and operand.target not in _MAY_GIVE_THEIR_OPERAND:
            self._read.add(operand)
            return operand
        return self._add(result, aten.alias.default, (operand,), {}, self.fresh(value))

    def _trace(self, node: Node, pattern: Any, values: list[Any]) -> fx.Graph:
        def operation(*operands: Any) -> Any:
            args, kwargs = _walk(pattern, lambda arg: operands[arg.index] if type(arg) is _Slot else arg, [])
            answer = node.function(*args, **kwargs)
            return list(answer) if isinstance(answer, tuple) else answer

        # Tracing has already guarded all that matters. Facts about run-time sizes, though, must be learnt
        # again.
        env = self.shapes.env
        with (
            _refusing(node),
            quietly(),
            contextlib.nullcontext() if self.shapes.has_unbacked else env.suppress_guards(),
            self.shapes.inferring(),
            node.modes.applied(),
            _torch.DisableTorchFunctionSubclass(),
        ):
            at_run_time = (
                self.shapes.has_unbacked or env.unbacked_symfloat_counter or isinstance(node.value, type)
            )
            if node.bodies:
                return self._beneath_transform(node, operation, values)
            at_run_time = at_run_time or any(map(negative_indices.is_open, values))
            graph = (None if at_run_time else self._record(node, operation, values)) or self._make_fx(
                operation, values
            )
            if node.modes.attention and graph.find_nodes(op="call_function", target=_ATTENTION):
                return self._make_fx(operation, values, pre_dispatch=False)
            return graph

    def _as_one_operator(self, node: Node, operation: Any, values: list[Any]) -> fx.Graph | None:
        meta, name = node.value, str(getattr(node.target, "__name__", node.target))
        if type(meta) is not TensorMeta or meta.path_dependent or self.shapes.sources or node.writes:
            return None
        are_apart = len({id(value) for value in values if type(value) is _torch.FakeTensor}) == len(values)
        if not (values and are_apart) or name.endswith("_") or name == "getitem":
            return None
        return aten_recorder.record(
            operation, values, False, aten_recorder.Expected(name, _plain_fake(self.mode, meta))
        )

    def _record(self, node: Node, operation: Any, values: list[Any]) -> fx.Graph | None:
        if (graph := self._as_one_operator(node, operation, values)) is not None:
            return graph
        quick = self.shapes.mode  # It has our quick rules, which the program's own mode must not.
        examples = [self.fresh(value, quick) for value in values]
        with quick.observed():
            graph = aten_recorder.record(operation, examples, bool(self.shapes.sources))
        for step in graph.nodes if graph is not None else ():
            if step.op == "call_function":
                step.meta["val"] = _walk(step.meta["val"], self.fresh, [])
        return graph

    def _beneath_transform(self, node: Node, operation: Any, values: list[Any]) -> fx.Graph:
        """Trace a transform such as `vmap` or `grad`, with its body, into a graph of ATen operators.

        That trace is below autograd and cannot see grad mode, so a body that turns it off may be refused.
        """
        inner = [part for body in node.bodies for part in body.walk()]
        if any(value.requires_grad for value in node.value) and not all(part.modes.grad for part in inner):  # type: ignore[union-attr]
            raise NotImplementedError("its function switches gradients off")
        derivatives.mark_detaches(inner)
        return derivatives.with_saved_results_attached(self._make_fx(operation, values, pre_dispatch=False))

    def _make_fx(self, operation: Any, values: list[Any], pre_dispatch: bool = True) -> fx.Graph:
        examples = list(map(self.fresh, values))
        with self.mode, _torch.use_lazy_graph_module(True):
            module = make_fx(operation, negative_indices.REWRITES, pre_dispatch=pre_dispatch)(*examples)
        for node in module.graph.find_nodes(op="get_attr"):
            node.meta["constant"] = getattr(module, node.target)
        return module.graph

    def _constant(self, result: fx.Graph, tensor: Any) -> fx.Node:
        """The fx node for a constant tensor that an operation made from Python data.

        It is a lifted input of the program or, in a subgraph, is built from its elements.
        """
        tensor = getattr(tensor, "constant", tensor)
        if not isinstance(tensor, torch.Tensor) or (
            result is not self.root_graph and tensor.numel() > _LARGEST_SPELLED_CONSTANT
        ):
            raise UnsupportedOperation(
                "An operation holds a tensor that a program cannot, such as a large constant in a branch.",
                "Make the constant a buffer.",
            )
        value = self.fresh(tensor)
        if result is self.root_graph:
            with result.inserting_before(next(iter(result.nodes), None)):
                made = result.placeholder(f"c_lifted_tensor_{len(self.constants)}")
            made.meta["val"] = value
            self.constants.append((made, tensor))
            return made
        options = {"dtype": tensor.dtype, "device": tensor.device}
        scalars = [
            self._add(result, aten.scalar_tensor.default, (item,), options, self.fresh(tensor.new_empty(())))
            for item in tensor.flatten().tolist()
        ]
        if not scalars:
            return self._add(result, aten.zeros.default, (list(tensor.shape),), options, value)
        row = self._add(result, aten.stack.default, (scalars,), {}, self.fresh(tensor.flatten()))
        return self._add(result, aten.reshape.default, (row, list(tensor.shape)), {}, value)

    def _higher_order(
        self,
        root: torch.nn.Module,
        result: fx.Graph,
        node: Node,
        values: dict[Node, Any],
        stack: tuple[Any, ...],
    ) -> Any:
        for body in node.bodies if node.target is WHILE_LOOP else ():
            values |= {
                given: values[start] for given, start in zip(body.inputs, node.args[2]) if type(start) is Node
            }
        args, kwargs = self.arguments(root, result, node, values, stack)
        if node.value is None:
            return self._add(result, node.target, args, kwargs, None)
        # The serializer cannot write a plain int among tensors, as a loop's first carries may hold.
        args = tuple(
            tuple(self._as_node(result, part) for part in arg) if type(arg) is tuple else arg for arg in args
        )

        def example(arg: fx.Node) -> Any:
            if arg.op != "get_attr":
                return self.fresh(arg.meta["val"])
            module = getattr(root, str(arg.target))
            return self._known_results(module) if node.target in (COND, WHILE_LOOP) else module

        examples = map_arg(args, example)
        self.shapes.assumptions.go_back_to(node.serial)
        with _refusing(node), quietly(), self.mode, node.modes.applied(), torch.no_grad():
            value = node.function(*map_aggregate(examples, lambda arg: arg))
        return self._add(result, node.target, args, kwargs, value)

    def _known_results(self, body: fx.GraphModule) -> Callable[..., Any]:
        """A function that returns fake outputs like those of `body`, to infer the results of its op.

        Running the body again would be slow, and would lack what its side of the branch knows of sizes.
        """
        results = map_arg(body.graph.output_node().args[0], lambda output: self.fresh(output.meta["val"]))
        return lambda *operands: results

    def _as_node(self, result: fx.Graph, value: Any) -> Any:
        if type(value) is not int:
            return value
        with self.mode:
            example = torch.empty((), dtype=torch.int64)
        tensor = self._add(result, aten.scalar_tensor.default, (value,), {"dtype": torch.int64}, example)
        return self._add(result, aten.item.default, (tensor,), {}, self.shapes.env.create_unbacked_symint())

    def subgraph(self, graph: Graph, values: dict[Node, Any], stack: tuple[Any, ...]) -> fx.GraphModule:
        root, result, inner = torch.nn.Module(), fx.Graph(), {}
        for index, parameter in enumerate(graph.inputs):
            made = inner[parameter] = self.placeholder(result, parameter, f"arg{index}")
            if parameter in values and type(parameter.value) is TensorMeta and parameter.value.symbolic:
                made.meta["val"] = self.fresh(values[parameter].meta["val"])  # The carry's initial value.
        for outer, parameter in graph.captured.items():
            made = inner[parameter] = result.placeholder(values[outer].name)
            made.target, made.meta["val"] = made.name, self.fresh(values[outer].meta["val"])
        with self.shapes.local_knowledge():
            outputs = self.body(graph, root, result, inner, stack)
        result.output(outputs[0] if graph.single_output else tuple(outputs))
        return fx.GraphModule(root, result)


@contextlib.contextmanager
def _refusing(node: Node) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        name = getattr(node.target, "__name__", node.target)
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        refusal = UnsupportedOperation(f"`{name}` cannot be written in ATen operators: {cause}")
        refusal.location = node.location
        raise refusal from error


def _walk(arg: Any, convert: Any, key: list[Any]) -> Any:
    """Map `convert` over the leaves of a nested argument, and append its structure to the cache `key`."""
    if type(arg) is fx.Node or type(arg) is int:
        return convert(arg)
    if isinstance(arg, tuple | list) and not isinstance(arg, torch.Size):
        key.append((isinstance(arg, tuple), len(arg)))
        return (tuple if isinstance(arg, tuple) else list)([_walk(part, convert, key) for part in arg])
    if isinstance(arg, dict):
        return {name: _walk(part, convert, key) for name, part in arg.items()}
    if isinstance(arg, slice):
        key.append(slice)
        return slice(*[_walk(part, convert, key) for part in (arg.start, arg.stop, arg.step)])
    return convert(arg)
