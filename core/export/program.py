"""Building the `ExportedProgram`: its inputs and their kinds, its outputs, and its ranges."""

from __future__ import annotations

from typing import Any, cast

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as kinds
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ...variables import ConstDictVariable, TensorVariable
from ...variables.values import ABSENT
from .. import _torch
from ..errors import DataDependent
from ..heap import reads
from ..heap.writes import changed_entries
from ..ir import metadata, modes
from ..ir.graph import Node
from ..ir.metadata import TensorMeta
from ..lower.fx import fake_mode, identifier, module_path
from ..lower.segments import fit_graph
from ..options import Options
from ..protocol import calls
from ..recording import emit
from ..registry import PluginSet
from ..sizes import formulas, shapes
from ..sizes.policy import ShapePolicy
from ..standalone import Whole, trace_once
from ..tensors import inputs
from ..tracer import Tracer
from ..tracing import Traced
from .aten import AtenLowering
from .regions import nest_regions

_ORDER = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR, InputKind.USER_INPUT
_NUMBER_ARGUMENTS = {
    torch.SymInt: kinds.SymIntArgument,
    torch.SymFloat: kinds.SymFloatArgument,
    torch.SymBool: kinds.SymBoolArgument,
}


def export(
    fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], spec: Any, plugins: PluginSet
) -> ExportedProgram:
    def finish(traced: Traced) -> ExportedProgram:
        _write_rebound_buffers(traced.tracer)
        whole = Whole.of(fn, args, kwargs, traced)
        whole.results[:] = fit_graph(traced.tracer, whole.results)
        nest_regions(traced.tracer.recording.root, traced.tracer.recording.modes)
        _assert_conditions(traced.tracer)
        try:
            return _Builder(fn, whole).program((args, kwargs))
        except GuardOnDataDependentSymNode as error:
            reason = f"An ATen operator asks about a size that depends on the data: {error.cond}"
            raise DataDependent(reason) from None

    return trace_once(
        fn,
        args,
        kwargs,
        spec,
        Options(plugins, ShapePolicy(), eager=False, standalone=True, exporting=True),
        finish,
    )


def _write_rebound_buffers(t: Tracer) -> None:
    """`self.total = self.total + x` is a Python effect, but for a buffer a write in place does as well."""
    writes = []
    for table in list(t.heap.mutated.values()):
        if type(table) is ConstDictVariable and table.source is not None and table.source.key == "_buffers":
            for name, new, _ in list(changed_entries(table)):
                old = t.heap.outside.get(id(table.real.get(name, ABSENT))) or reads.read_fixed(
                    t, table.real.get(name)
                )
                if (
                    isinstance(old, TensorVariable)
                    and type(new) is TensorVariable
                    and str(inputs.meta_of(t, old)) == str(inputs.meta_of(t, new))
                ):
                    writes.append((old, calls.call_method(t, new, "clone")))
                    del table.changes[name]  # type: ignore[union-attr]
    for old, new in writes:
        calls.call_method(t, _set_aside(t, old), "copy_", new)


def _set_aside(t: Tracer, buffer: TensorVariable) -> TensorVariable:
    """Give the program a copy, which it may return or save for the backward. Gives the buffer itself."""
    root, known = t.recording.root, t.recording.inputs
    place = next(place for place, (*_, real) in enumerate(known) if real is buffer.real)
    copy, source, real = known[place]
    node = root.inputs[root.inputs.index(copy)] = Node(root, value=copy.value)
    known[place] = node, source, real
    copy.target, copy.args, copy.inputs, copy.pure = "clone", (node,), [node], True
    copy.modes, copy.location = t.recording.modes, t.last_location
    root.nodes.insert(0, copy)
    t.inference.evaluator = None
    return inputs.new_tensor(node, cast(TensorMeta, node.value))


def _assert_conditions(t: Tracer) -> None:
    """A program has no guards, so what its ranges do not say about sizes is asserted in its graph."""
    state = t.shapes
    if state is None:
        return
    facts = [state.env.replace(guard.expr) for guard in state.env.guards]
    # torch takes a lower bound of 2 to mean "any size", and does not check it.
    facts += [
        sympy.Ge(symbol, 2, evaluate=False)
        for symbol in state.sources
        if symbol in state.input_sizes
        and state.env.var_to_range[symbol].lower == 2
        and state.env.replace(symbol) == symbol
    ]
    before = len(t.recording.root.nodes)
    for fact in dict.fromkeys(facts):
        if fact.free_symbols and (
            isinstance(fact, sympy.Ge)
            and fact.rhs == 2
            or _torch.static_value(state.env, fact, axioms=()) is None
        ):
            emit(
                t,
                _torch.assert_scalar.default,
                formulas.node_for(t, fact),
                f"The input sizes must satisfy {fact}",
            )
    for node in t.recording.root.nodes[before:]:
        node.location = t.last_location


class _Builder:
    def __init__(self, fn: Any, whole: Whole) -> None:
        t = self.t = whole.traced.tracer
        self.whole = whole
        owner = getattr(fn, "__self__", fn)
        self.module = owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()
        self.lowering = AtenLowering(fake_mode(shapes.of(t)), shapes.of(t), type(self.module))
        self.graph = self.lowering.root_graph = fx.Graph()
        self.specs: dict[fx.Node, InputSpec] = {}
        self.values: dict[Node, Any] = {}
        self.state_dict: dict[str, Any] = {}
        self.constants: dict[str, Any] = {}

    def _placeholder(self, name: str, value: Any) -> fx.Node:
        made = self.graph.placeholder(identifier(name))
        made.target = made.name
        made.meta["val"] = self.lowering.example(value) if isinstance(value, TensorMeta) else value
        return made

    def _add_state(
        self, kind: InputKind, name: str, tensor: torch.Tensor, persistent: bool | None = None
    ) -> fx.Node:
        prefix = {InputKind.PARAMETER: "p", InputKind.BUFFER: "b"}.get(kind, "c")
        made = self._placeholder(f"{prefix}_{name}", metadata.intern_static(metadata.fields_of(tensor)))
        self.specs[made] = InputSpec(kind, kinds.TensorArgument(made.name), name, persistent)
        (self.state_dict if kind is InputKind.PARAMETER or persistent else self.constants)[name] = tensor
        return made

    def _inputs(self) -> None:
        # Arguments get first choice of names, and are moved to the end later.
        for name, value, node in self.whole.arguments:
            made = self._placeholder(name, node.value if node else value)
            argument = kinds.TensorArgument(made.name) if node else kinds.ConstantArgument(made.name, value)
            self.specs[made], self.values[node] = InputSpec(InputKind.USER_INPUT, argument, None), made  # type: ignore[index]
        known: dict[int, fx.Node] = {}
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            known.setdefault(id(parameter), self._add_state(InputKind.PARAMETER, name, parameter))
        for name, buffer in self.module.named_buffers(remove_duplicate=False):
            path, _, own = name.rpartition(".")
            persistent = _torch.is_persistent(self.module.get_submodule(path), own)
            known.setdefault(id(buffer), self._add_state(InputKind.BUFFER, name, buffer, persistent))
        for source, tensor, node in self.whole.state:
            if id(tensor) not in known:
                name = identifier(module_path(source))
                while name in self.state_dict or name in self.constants or name in self.module._modules:
                    name += "_"
                written = (
                    any(node in other.writes for other in self.t.recording.root.nodes)
                    or getattr(source.base, "key", None) == "_buffers"
                )
                kind = (
                    InputKind.PARAMETER
                    if isinstance(tensor, torch.nn.Parameter)
                    else InputKind.BUFFER
                    if written
                    else InputKind.CONSTANT_TENSOR
                )
                known[id(tensor)] = self._add_state(
                    kind, name, tensor, True if kind is InputKind.BUFFER else None
                )
            self.values[node] = known[id(tensor)]

    def _order_inputs(self) -> list[InputSpec]:
        for made, tensor in self.lowering.constants:
            name = made.name.removeprefix("c_")
            self.specs[made], self.constants[name] = (
                InputSpec(InputKind.CONSTANT_TENSOR, kinds.TensorArgument(made.name), name),
                tensor,
            )
        ordered = sorted(self.specs, key=lambda made: _ORDER.index(self.specs[made].kind))
        for made in reversed(ordered):
            first = next(iter(self.graph.nodes))
            if first is not made:
                first.prepend(made)
        return [self.specs[made] for made in ordered]

    def _input_ranges(self) -> dict[Any, Any]:
        env, ranges = shapes.of(self.t).env, {}
        for made in self.specs:
            for size in getattr(made.meta["val"], "shape", ()):
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    ranges.update(
                        {symbol: env.var_to_range[symbol] for symbol in size.node.expr.free_symbols}
                    )
                    ranges[size.node.expr] = env.bound_sympy(size.node.expr)
        return ranges

    def program(self, example: Any) -> ExportedProgram:
        t, root, env = self.t, torch.nn.Module(), shapes.of(self.t).env
        self._inputs()
        ranges = self._input_ranges()
        t.recording.root.outputs = self.whole.results
        outputs = tuple(self.lowering.body(t.recording.root, root, self.graph, self.values, ()))
        self.graph.output(outputs)
        signature: Any = kinds.ExportGraphSignature(
            self._order_inputs(),
            [OutputSpec(OutputKind.USER_OUTPUT, _argument(output), None) for output in outputs],
        )
        module: Any = _torch.LazyGraphModule(root, self.graph)
        switches = (
            {node.target for node in t.recording.root.walk() if node.target in modes.SWITCHES}
            if t.recording.switched_modes
            else set()
        )
        if modes.set_grad in switches:
            module, signature = _torch.replace_set_grad_with_hop_pass(module, signature)
        if modes.enter_autocast in switches:
            module, signature = _torch.replace_autocast_with_hop_pass(module, signature)
        env.guards = []
        env.var_to_range.update({symbol: bounds for symbol, bounds in ranges.items() if symbol.is_Symbol})
        for node in self.graph.nodes:
            ranges.update(
                {symbol: env.var_to_range[symbol] for symbol in node.meta.get("unbacked_bindings", ())}
            )
        call = ModuleCallSignature(
            [], [], self.whole.in_spec, self.whole.out_spec, [identifier(name) for name in self.whole.names]
        )
        return ExportedProgram(
            root=module,
            graph=module.graph,
            graph_signature=signature,
            state_dict=self.state_dict,
            range_constraints=ranges,
            module_call_graph=[
                ModuleCallEntry("", call),
                *[
                    ModuleCallEntry(name, None)
                    for name, _ in self.module.named_modules(remove_duplicate=False)
                    if name
                ],
            ],
            example_inputs=example,
            constants=self.constants,
            verifiers=[_torch.TrainingIRVerifier],
        )


def _argument(output: Any) -> Any:
    if not isinstance(output, fx.Node):
        return kinds.ConstantArgument("", output)
    return _NUMBER_ARGUMENTS.get(type(output.meta["val"]), kinds.TensorArgument)(output.name)
