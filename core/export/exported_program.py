"""Building the `ExportedProgram`: its inputs and their kinds, its outputs, and its ranges."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs
import sympy
import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as kinds
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_symbols

from .. import _torch
from ..capture import Capture
from ..errors import BadShapeSpec, ConstraintViolation, DataDependent, TraceError, UnsupportedValue
from ..ir import metadata, modes
from ..ir.graph import Node
from ..ir.metadata import TensorMeta
from ..lower import body_mutations
from ..lower.captures import fit_graph
from ..lower.fx import fake_mode, identifier, module_path
from ..lower.prune import prune
from ..options import Options
from ..recording import emit
from ..registry import PluginSet
from ..sizes import shapes, size_nodes
from ..sizes.policy import ShapePolicy, is_buffer
from ..standalone import Whole, require_result, trace_once
from ..tracer import Tracer
from ..tracing import Traced
from . import (
    custom_backwards,
    derivatives,
    growing_carries,
    input_strides,
    list_lowering,
    module_calls,
    pytree_specs,
    side_effects,
)
from .aten import AtenLowering
from .joint_and_aot import OWN_BACKWARDS
from .mode_regions import nest_regions, wrap_regions

T = TypeVar("T")
_ORDER = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR, InputKind.USER_INPUT
_CONSTANTS = int, float, type(None), Iterable, torch.dtype, torch.device, torch.layout, torch.memory_format
_NUMBER_ARGUMENTS = {
    torch.SymInt: kinds.SymIntArgument,
    torch.SymFloat: kinds.SymFloatArgument,
    torch.SymBool: kinds.SymBoolArgument,
}


def export(
    fn: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    spec: Any,
    plugins: PluginSet,
    branch_on_sizes: bool,
    preserved: Sequence[str],
) -> ExportedProgram:
    owner = getattr(fn, "__self__", fn)
    module = owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()

    notices: list[Callable[[], object]] = []

    def finish(traced: Traced) -> tuple[ExportedProgram, Capture | None]:
        t = traced.tracer
        require_result(traced)
        pytree_specs.register_result(t, traced.result)
        side_effects.settle(t, traced.result)
        notices[:] = side_effects.take_notices(t)
        whole, capture = Whole.of(fn, args, kwargs, traced), None
        t.recording.root.outputs = whole.results
        input_strides.bypass_written_dropouts(t.recording.root)
        telling = input_strides.with_telling_strides(t)
        custom_backwards.make_passes_raise(t.recording.root)
        if t.paths.forks:
            prune(t.recording.root)
            growing_carries.use_buffers(t, t.recording.root)
            list_lowering.use_rows(t, t.recording.root)
        body_mutations.hand_back(t, t.recording.root)
        if plugins.manager.hook.treetrace_captured.get_hookimpls():
            capture = Capture(fn, traced, also=whole.results)
        else:
            whole.results[:] = fit_graph(t, whole.results)
        derivatives.gather(t.recording.root)
        nest_regions(t.recording.root, t.recording.modes)
        _assert_conditions(t)
        try:
            return _Builder(module, whole).program((args, kwargs), telling), capture
        except GuardOnDataDependentSymNode as error:
            reason = f"An ATen operator asks about a size that depends on the data: {error.cond}"
            raise DataDependent(reason) from None

    def attempt(options: Options) -> tuple[ExportedProgram, Capture | None]:
        # If this fails, the program may need a dropout's result to be its very operand.
        with contextlib.suppress(DataDependent):
            return trace_once(fn, args, kwargs, spec, attrs.evolve(options, connects_dropout=True), finish)
        return trace_once(fn, args, kwargs, spec, options, finish)

    options = Options(
        module_calls.marking(module, preserved, plugins),
        ShapePolicy(),
        eager=False,
        standalone=True,
        exporting=True,
        branch_on_sizes=branch_on_sizes,
        by_cases=branch_on_sizes,
    )
    pytree_specs.register_arguments((args, kwargs), plugins)
    with _torch.unset_fake_temporarily():
        program, capture = _from_size_one(attempt, options)
        if isinstance(spec, torch.export.AdditionalInputs):
            _require_fit(spec, program)
    for give in notices:
        give()
    for name in program.graph_module.meta.get(OWN_BACKWARDS, ()):
        text = f"The exported program has the forward of {name}, but no gradient: a backward pass raises."
        warnings.warn(text, RuntimeWarning, stacklevel=4)
    if capture is not None:
        capture._module, capture._first_values = program.module(), None
        plugins.manager.hook.treetrace_captured(capture=capture)
    return program


def _from_size_one(attempt: Callable[[Options], T], options: Options) -> T:
    """Call `attempt` so that the program also takes a size of 1 for torch's Dims, or else warn.

    torch itself silently lets those Dims begin at 2.
    """
    strict = attrs.evolve(options, excuses_torchs_dims=False)
    try:
        return attempt(strict)
    except ConstraintViolation as violation:
        need, narrowed = violation.reason, attempt(options)
    with contextlib.suppress(TraceError):
        return attempt(attrs.evolve(strict, branch_on_sizes=True, by_cases=True))
    warnings.warn(f"The exported program does not take a size of 1. {need}", RuntimeWarning, stacklevel=5)
    return narrowed


def _require_fit(examples: Any, program: ExportedProgram) -> None:
    try:
        examples.verify(program)
    except (RuntimeError, ValueError) as error:
        raise BadShapeSpec(f"One of the AdditionalInputs does not fit the program: {error}") from None


def _assert_conditions(t: Tracer) -> None:
    """Add assertions for the conditions on input sizes that the exported ranges do not express.

    An exported program has no guards to check them.
    """
    sizes = t.shapes
    if sizes is None:
        return
    sizes.assumptions.change((), t.recording.node_count)
    facts = [sizes.env.replace(guard.expr) for guard in sizes.env.guards]
    facts = [
        fact
        for fact in facts
        if fact.free_symbols and _torch.static_value(sizes.env, fact, axioms=()) is None
    ]
    # torch takes a lower bound of up to 2 to mean "any size", and does not check it.
    numbers = set(map(_torch.own_expression, sizes.declared_ints.values()))
    for symbol in sizes.sources:
        low = sizes.env.var_to_range[symbol].lower
        lowest = -math.inf if symbol in numbers else 0 if t.options.branch_on_sizes else 1
        is_given = symbol in numbers or any(symbol in size.free_symbols for size in sizes.input_sizes)
        if is_given and low.is_Integer and lowest < low <= 2 and sizes.env.replace(symbol) == symbol:
            facts.append(sympy.Ge(symbol, low, evaluate=False))
    before = len(t.recording.root.nodes)
    for fact in dict.fromkeys(facts):
        emit(
            t,
            _torch.assert_scalar.default,
            size_nodes.node_for(t, fact),
            f"The input sizes must satisfy {fact}",
        )
    for node in t.recording.root.nodes[before:]:
        node.location = t.last_location


class _Builder:
    def __init__(self, module: torch.nn.Module, whole: Whole) -> None:
        t = self.t = whole.traced.tracer
        self.module, self.whole = module, whole
        self.lowering = AtenLowering(fake_mode(shapes.of(t)), shapes.of(t), type(self.module))
        self.graph = self.lowering.root_graph = fx.Graph()
        self.specs: dict[fx.Node, InputSpec] = {}
        self.values: dict[Node, Any] = {}
        self.state_dict: dict[str, Any] = {}
        self.constants: dict[str, Any] = {}

    def _placeholder(self, name: str, value: Any) -> fx.Node:
        name = identifier(name)  # Passing a lowercase name below skips fx's slow case conversion.
        made = self.graph.create_node("placeholder", name, name=name if name.islower() else None)
        made.target = made.name
        made.meta["val"] = self.lowering.example(value) if isinstance(value, TensorMeta) else value
        return made

    def _add_state(
        self, kind: InputKind, name: str, tensor: torch.Tensor, persistent: bool | None = None
    ) -> fx.Node:
        prefix = {InputKind.PARAMETER: "p", InputKind.BUFFER: "b"}.get(kind, "c")
        is_wrapper = hasattr(tensor, "__tensor_flatten__")
        value = (
            self.lowering.fresh(tensor) if is_wrapper else metadata.intern_static(metadata.fields_of(tensor))
        )
        made = self._placeholder(f"{prefix}_{name}", value)
        self.specs[made] = InputSpec(kind, kinds.TensorArgument(made.name), name, persistent)
        (self.state_dict if kind is InputKind.PARAMETER or persistent else self.constants)[name] = tensor
        return made

    def _inputs(self) -> None:
        # Arguments get first choice of names, and are moved to the end later.
        for name, value, node in self.whole.arguments:
            if node is None and not isinstance(value, _CONSTANTS):
                raise UnsupportedValue(
                    f"The argument `{name}` is a {type(value).__name__}, which a program cannot take.",
                    "Register its class as a pytree node, or bind it in a function that you export.",
                )
            made = self._placeholder(name, node.value if node else value)
            argument = _argument(made) if node else kinds.ConstantArgument(made.name, value)
            self.specs[made], self.values[node] = InputSpec(InputKind.USER_INPUT, argument, None), made  # type: ignore[index]
        known: dict[int, fx.Node] = {}
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            known.setdefault(id(parameter), self._add_state(InputKind.PARAMETER, name, parameter))
        for name, buffer in self.module.named_buffers(remove_duplicate=False):
            path, _, own = name.rpartition(".")
            persistent = _torch.is_persistent(self.module.get_submodule(path), own)
            known.setdefault(id(buffer), self._add_state(InputKind.BUFFER, name, buffer, persistent))
        written = {target for node in self.t.recording.root.nodes for target in node.writes}
        for source, tensor, node in self.whole.state:
            if id(tensor) not in known:
                name = identifier(module_path(source))
                while name in self.state_dict or name in self.constants or name in self.module._modules:
                    name += "_"
                kind = (
                    InputKind.PARAMETER
                    if isinstance(tensor, torch.nn.Parameter)
                    else InputKind.BUFFER
                    if node in written or is_buffer(source)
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
            for size in getattr(made.meta["val"], "shape", [made.meta["val"]]):
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    ranges.update(
                        {symbol: env.var_to_range[symbol] for symbol in size.node.expr.free_symbols}
                    )
                    ranges[size.node.expr] = env.bound_sympy(size.node.expr)
        return ranges

    def program(self, example: Any, with_telling_strides: set[Node]) -> ExportedProgram:
        t, root, env = self.t, torch.nn.Module(), shapes.of(self.t).env
        self._inputs()
        ranges = self._input_ranges()
        add = functools.partial(self.lowering.call, self.graph)
        for _, value, node in self.whole.arguments:
            if node is not None and isinstance(value, torch.Tensor):
                input_strides.assert_input(add, self.values[node], node in with_telling_strides)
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
            module, signature = wrap_regions(_torch.replace_set_grad_with_hop_pass, module, signature)
        if modes.enter_autocast in switches:
            module, signature = wrap_regions(_torch.replace_autocast_with_hop_pass, module, signature)
        env.guards = []
        env.var_to_range.update({symbol: bounds for symbol, bounds in ranges.items() if symbol.is_Symbol})
        graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
        for node in (node for graph in graphs for node in graph.nodes):
            ranges |= {symbol: env.var_to_range[symbol] for symbol in node.meta.get("unbacked_bindings", ())}
            if node.target is torch.ops.aten.sym_stride.int:  # A saved test of one needs its symbols' ranges.
                ranges = {
                    symbol: env.var_to_range[symbol] for symbol in free_symbols(node.meta["val"])
                } | ranges
        if own_backwards := t.recording.own_backwards:
            module.meta[OWN_BACKWARDS] = list(dict.fromkeys(own_backwards))
        preserved = module_calls.signatures(t.recording.root, self.values, _argument)
        modules = [name for name, _ in self.module.named_modules(remove_duplicate=False) if name]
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
                *[ModuleCallEntry(*entry) for entry in (dict.fromkeys(modules) | preserved).items()],
            ],
            example_inputs=example,
            constants=self.constants,
            verifiers=[_torch.TrainingIRVerifier],
        )


def _argument(output: Any) -> Any:
    if not isinstance(output, fx.Node):
        return kinds.ConstantArgument("", output)
    return _NUMBER_ARGUMENTS.get(type(output.meta["val"]), kinds.TensorArgument)(output.name)
