"""Captures outside any cache, and standalone graphs with a function's own arguments and result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import torch
from torch import fx

from ..variables import Source, Variable, sources
from . import _torch
from .capture import Capture
from .control.subgraphs import is_dynamic
from .errors import SideEffect, Unsupported, UnsupportedValue
from .heap import reads, snapshots
from .ir.graph import Node
from .ir.guards import LENGTH
from .lower.effects import effects_of
from .lower.fx import Lowering, fake_mode, identifier, module_path
from .lower.rebuild import Builder
from .options import Options
from .protocol import calls, exceptions, folding, iteration, symbolic_text
from .registry import PluginSet
from .signatures import argument_names, in_order
from .sizes import constraints, shape_specs, size_nodes
from .sizes.dims import Hint, hint_of
from .sizes.policy import ShapePolicy, is_in_arguments
from .tensors import inputs
from .tensors.operands import lowered
from .tracer import Tracer
from .tracing import Traced, trace_call

T = TypeVar("T")


def trace_once(
    fn: Any, args: Any, kwargs: Any, spec: Any, options: Options, finish: Callable[[Traced], T]
) -> T:
    def checked(traced: Traced) -> T:
        if options.standalone and traced.tracer.shapes is not None:
            for part in filter(
                symbolic_text.is_derived, snapshots.reachable([traced.result], lambda _: True)
            ):
                folding.scalar(traced.tracer, part)  # Text in the result fixes the sizes that it shows.
        constraints.enforce(traced.tracer, fn, args, kwargs, spec, strict=True)
        return finish(traced)

    spec = shape_specs.resolved(fn, args, kwargs, spec)
    policy = ShapePolicy(
        False, shape_specs.declare(fn, args, kwargs, spec), float_inputs=not options.standalone
    )
    return trace_call(fn, args, kwargs, attrs.evolve(options, policy=policy), checked)


def capture(
    fn: Any, args: Any, kwargs: Any, spec: Any, plugins: PluginSet, same_signature: bool, eager: bool = False
) -> Capture:
    def finish(traced: Traced) -> Capture:
        require_result(traced)
        whole = Whole.of(fn, args, in_order(fn, kwargs), traced) if same_signature else None
        made = Capture(fn, traced, flat_result=not same_signature, also=whole.results if whole else None)
        made._module, made._first_values = whole.module() if whole else None, None
        return made

    made = trace_once(
        fn,
        args,
        kwargs,
        spec,
        Options(plugins, ShapePolicy(), eager=eager, standalone=same_signature),
        finish,
    )
    plugins.manager.hook.treetrace_captured(capture=made)
    return made


@attrs.frozen
class Whole:
    """A trace as a function of its arguments' pytree leaves. Every other tensor that it reads is `state`."""

    traced: Traced
    names: list[str]
    arguments: list[tuple[str, Any, Node | None]]  # Each leaf's name and value, and its input if it has one.
    state: list[tuple[Source, torch.Tensor, Node]]
    results: list[Any]
    in_spec: Any
    out_spec: Any

    @classmethod
    def of(cls, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], traced: Traced) -> Whole:
        t = traced.tracer
        require_result(traced)
        effects = effects_of(t)
        if effects or t.recording.modes.grad != t.recording.modes.ambient.grad:
            listed = ", ".join(map(str, effects[:3])) or "leave grad mode changed"
            raise SideEffect(
                f"The function has side effects that a graph cannot hold: {listed}.",
                "Return the new values instead, or use `trace`.",
            )
        leaves, structure = flattened(t, traced.result)
        results = [graph_value(t, leaf) for leaf in leaves]
        names = [*argument_names(fn, len(args)), *kwargs]
        arguments: list[tuple[str, Any, Node | None]] = []
        taken = set()
        for name, value in zip(names, (*args, *kwargs.values())):
            for path, leaf in _leaves_with_paths(value):
                node, label = None, name + _torch.torch_pytree.keystr(path)
                if isinstance(leaf, torch.Tensor):
                    if id(leaf) in taken:
                        raise UnsupportedValue(
                            f"One tensor is passed twice, the second time in `{name}`.",
                            "Pass a clone, so that the graph tells them apart.",
                        )
                    taken.add(id(leaf))
                    roots = Source(sources.ARGUMENTS), Source(sources.KEYWORDS)
                    node = _tensor_input(
                        t, leaf, sources.called(_leaf_at, *roots, tuple(kwargs), len(arguments))
                    )
                elif t.shapes is not None and label in t.shapes.declared_ints:
                    node = size_nodes.node_for(t, _torch.own_expression(t.shapes.declared_ints[label]))
                elif hint_of(t.options.policy.declared.numbers.get(label)) is Hint.DYNAMIC:
                    raise UnsupportedValue(
                        f"`{label}` is declared as Dim.DYNAMIC, but cannot be an input of the graph.",
                        "Pass it as a tensor, or as an int argument of its own.",
                    )
                arguments.append((identifier(label), leaf, node))
        given = {node for *_, node in arguments}
        state = [(source, real, node) for node, source, real in t.recording.inputs if node not in given]
        for source, real, node in state:
            if not isinstance(real, torch.Tensor) or is_in_arguments(source):
                for user in t.recording.graph.walk():
                    if node in user.inputs and isinstance(user.standalone_form, Exception):
                        raise user.standalone_form
                raise UnsupportedValue(
                    f"`{source}` is an input, but not a tensor in a pytree of the arguments.",
                    "Register its container as a pytree node.",
                )
        return cls(
            traced,
            names,
            arguments,
            state,
            results,
            _torch.torch_pytree.tree_structure((args, kwargs)),
            rebuilt(t, structure),
        )

    def _is_built_in(self, value: Any) -> bool:
        """Whether the graph is specialised on the value of this constant argument."""
        if type(value) not in (int, float, bool, str, type(None)):
            return False
        rows = (row for row in self.traced.tracer.guards.rows if row[2] is value and row[1] is not LENGTH)
        return any(is_in_arguments(source) for source, *_ in rows)

    def module(self) -> fx.GraphModule:
        t = self.traced.tracer
        graph, root, lowering = fx.Graph(), torch.nn.Module(), Lowering(fake_mode(t.shapes))
        values: dict[Any, Any] = {}
        checks = []
        for name, value, node in self.arguments:
            like = attrs.evolve(node, name=name) if node else Node(t.recording.graph, value=value, name=name)
            made = values[node] = lowering.placeholder(graph, like, name)
            if name in self.names:
                made.target = name  # fx would rename an argument called `input`.
            if node is None and self._is_built_in(value):
                message = f"This graph was captured for {name}={value!r}."
                checks.append(f"if repr({made.name}) != {repr(value)!r}: raise ValueError({message!r})\n")
        for source, tensor, node in self.state:
            name = identifier(module_path(source))
            while hasattr(root, name):
                name += "_"
            setattr(root, name, tensor) if isinstance(tensor, torch.nn.Parameter) else root.register_buffer(
                name, tensor
            )
            values[node] = graph.get_attr(name)
            values[node].meta["example_value"] = lowering.example(node.value)
        t.recording.root.outputs = self.results
        outputs = lowering.body(t.recording.root, root, graph, values, ())
        names = [identifier(name) for name in self.names]
        if (
            self.in_spec.num_leaves == len(names)
            and self.in_spec.num_nodes == len(names) + 3
            and _is_plain(self.out_spec)
        ):
            graph.output(_torch.torch_pytree.tree_unflatten(outputs, self.out_spec))
            return _with_checks(root, graph, checks)
        graph.output(outputs)
        arguments, keywords = self.in_spec.children()
        by_position = _torch.torch_pytree.TreeSpec(tuple, None, [*arguments.children(), *keywords.children()])
        graph.set_codegen(
            _torch.PyTreeCodeGen(
                _torch.PyTreeInfo(
                    names,
                    _torch.torch_pytree.TreeSpec(
                        tuple, None, [by_position, _torch.torch_pytree.tree_structure({})]
                    ),
                    self.out_spec,
                )
            )
        )
        return _with_checks(root, graph, checks)


def _with_checks(root: torch.nn.Module, graph: fx.Graph, lines: list[str]) -> fx.GraphModule:
    graph.on_generate_code(lambda _: lambda body: [*lines, *body])
    return fx.GraphModule(root, graph)


def _is_plain(spec: Any) -> bool:
    return spec.is_leaf() or (spec.type is tuple and all(map(_is_plain, spec.children())))


def _leaf_at(args: Any, kwargs: Any, order: tuple[str, ...], index: int) -> Any:
    return _torch.torch_pytree.tree_leaves((args, {name: kwargs[name] for name in order}))[index]


def _tensor_input(t: Tracer, tensor: torch.Tensor, source: Source) -> Node:
    """The graph's input for an outside tensor. If the program has not used the tensor, it becomes one now."""
    known: Any = t.heap.outside.get(id(tensor)) or reads.read(t, tensor, source)
    inputs.meta_of(t, known)
    return next(node for node, _, real in t.recording.inputs if real is tensor)


def _leaves_with_paths(value: Any) -> list[tuple[Any, Any]]:
    trees = _torch.torch_pytree
    try:
        return trees.tree_flatten_with_path(value)[0]  # type: ignore[no-any-return]
    except ValueError:
        return [((trees.SequenceKey(index),), leaf) for index, leaf in enumerate(trees.tree_leaves(value))]


def flattened(t: Tracer, tree: Variable) -> tuple[list[Variable], Variable]:
    """Trace torch's `tree_flatten` on `tree`. Gives the Variables of the leaves and of the spec."""
    leaves, structure = iteration.unpack(t, calls.call_real(t, _torch.torch_pytree.tree_flatten, tree))
    return iteration.unpack(t, leaves), structure


def graph_value(t: Any, leaf: Variable) -> Any:
    if is_dynamic(leaf) or leaf.cls in (int, float, bool, str, type(None)):
        return lowered(t, leaf)
    if leaf.cls in (torch.dtype, torch.device, torch.Size) and not t.options.exporting:
        return folding.to_python(t, leaf)
    hint = "Return tensors in tuples, lists and dicts, or register the class with torch.utils._pytree."
    raise UnsupportedValue(
        f"The result holds a {leaf.cls.__name__}, which is neither a "
        "pytree node nor something a graph can return.",
        hint,
    )


def rebuilt(t: Any, variable: Variable) -> Any:
    """Build the real object for a Variable that holds no tensor or other result of the graph."""
    builder = Builder(t)
    name = builder.ref(variable)
    builder.flush()
    if builder.outputs:
        raise UnsupportedValue("The structure of the result depends on values that the graph computes.")
    builder.lines.append(f"return {name}")
    return builder.compile("rebuild", "out, given")((), [value for _, value in builder.given])


def require_result(traced: Traced) -> None:
    """If the traced call ended in an exception, raise that exception for real."""
    if traced.raised:
        try:
            error = rebuilt(traced.tracer, traced.result)
        except UnsupportedValue:
            error = Unsupported(f"The function raises {exceptions.describe(traced.result)}")  # type: ignore[arg-type]
        raise error
