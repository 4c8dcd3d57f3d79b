"""Converting treetrace's `Graph` to a `torch.fx.GraphModule`."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from .. import _torch
from ..ir.graph import Graph, Node, map_nodes
from ..ir.metadata import TensorMeta
from ..locations import Location
from ..process import signals
from ..sizes.fakes import make_fake

_TAKE_DTYPES = "tensor", "as_tensor", "asarray"
_LITERALS = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    type(...),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    torch.Size,
)


def identifier(text: str) -> str:
    name = re.sub(r"\W+", "_", text).strip("_") or "value"
    return f"v_{name}" if name[0].isdigit() else name


def module_path(source: Any) -> str:
    """The dotted submodule path for a Source: `self.layers[0].mlp` gives `layers.0.mlp`."""
    text = re.sub(r"\['?([^\]']*)'?\]", lambda found: f".{found[1]}", str(source))
    return text.partition(".")[2] if text.partition(".")[0] == "self" else text


@functools.cache
def _unnamed(function: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__name__ = call.__qualname__ = f"builtin_{function.__name__}"
    return call


def _by_public_name(target: Any) -> Any:
    """The callable to use as an fx node's target, such that the name which fx prints for it is right.

    A torch builtin is wrapped if its public name belongs to a function with other arguments. A private half
    of a `boolean_dispatch` function becomes that function, since torch's disk caches know only public names.
    """
    name = getattr(target, "__name__", "")
    if type(target) is types.BuiltinFunctionType and getattr(_torch.VariableFunctions, name, None) is target:
        return target if vars(torch).get(name, target) is target else _unnamed(target)
    if (
        type(target) is types.FunctionType
        and type(public := target.__globals__.get(name.lstrip("_"))) is types.FunctionType
    ):
        return public if target in _torch.boolean_dispatched.get(public, {}).values() else target
    return target


def fake_mode(shapes: Any) -> Any:
    """A `FakeTensorMode` for the example values of one fx graph. It shares the capture's `ShapeEnv`."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    env = ShapeEnv() if shapes is None else shapes.env
    return _torch.FakeTensorMode(shape_env=env, allow_non_fake_inputs=True, static_shapes=True)


class Lowering:
    """Converts a `Graph` to fx nodes with their metadata. Subclasses change what a call becomes."""

    value_key = "example_value"

    def __init__(self, mode: Any) -> None:
        self.mode = mode
        self._stacks: dict[Location | None, dict[str, tuple[str, Any]]] = {None: {}}
        self._names: dict[int, tuple[str, Any, Any]] = {}
        self._traces: dict[Any, str] = {}
        self._numbers: dict[tuple[torch.nn.Module, str], Iterator[int]] = collections.defaultdict(
            itertools.count
        )
        self._calls: collections.Counter[str] = collections.Counter()

    def example(self, value: Any) -> Any:
        if isinstance(value, TensorMeta):
            return make_fake(self.mode, value)
        if isinstance(value, tuple | list):
            return type(value)(map(self.example, value))
        if value is float or value is bool:
            with self.mode.shape_env.ignore_fresh_unbacked_symbols():
                return (
                    self.mode.shape_env.create_unbacked_symfloat()
                    if value is float
                    else self.mode.shape_env.create_unbacked_symbool()
                )
        return value if isinstance(value, torch.SymInt | torch.SymBool | torch.SymFloat | int) else None

    def module(self, graph: Graph, enclosing: tuple[Any, ...] = ()) -> fx.GraphModule:
        root, result = torch.nn.Module(), fx.Graph()
        values = {
            node: self.placeholder(result, node, f"arg{index}") for index, node in enumerate(graph.parameters)
        }
        outputs = self.literals(root, result, self.body(graph, root, result, values, enclosing))
        result.output(outputs[0] if graph.single_output else tuple(outputs))
        return fx.GraphModule(root, result)

    def placeholder(self, result: fx.Graph, node: Node, default: str) -> fx.Node:
        made = result.create_node("placeholder", identifier(node.name or default))
        made.target = made.name  # Unique, and no keyword.
        made.meta[self.value_key] = self.example(node.value)
        return made

    def body(
        self,
        graph: Graph,
        root: torch.nn.Module,
        result: fx.Graph,
        values: dict[Node, Any],
        enclosing: tuple[Any, ...],
    ) -> list[Any]:
        for node in graph.live_nodes():
            signals.deliver()
            name, label = self._named(node.target)
            last = next(iter(reversed(result.nodes)), None)
            values[node] = self.lower(root, result, node, values, (*enclosing, (name, label)))
            made = list(itertools.takewhile(functools.partial(operator.is_not, last), reversed(result.nodes)))
            for part in made:
                if part.op != "placeholder":
                    part.meta["source_fn_stack"] = [*enclosing, (made[0].name, label)]
                    part.meta["nn_module_stack"] = dict(self.module_stack(node.location))
                    part.meta["stack_trace"] = self.stack_trace(node.location)
        return map_nodes(graph.outputs, values.__getitem__)  # type: ignore[no-any-return]

    def _named(self, target: Any) -> tuple[str, Any]:
        if id(target) not in self._names:
            name = identifier(target if isinstance(target, str) else getattr(target, "__name__", "call"))
            self._names[id(target)] = name, self.source_label(target), target
        return self._names[id(target)][:2]

    def lower(
        self,
        root: torch.nn.Module,
        result: fx.Graph,
        node: Node,
        values: dict[Node, Any],
        stack: tuple[Any, ...],
    ) -> Any:
        makes_tensor = getattr(node.target, "__name__", node.target) in _TAKE_DTYPES
        args, kwargs = self.literals(
            root, result, self.arguments(root, result, node, values, stack), makes_tensor
        )
        made = result.create_node(
            "call_method" if isinstance(node.target, str) else "call_function",
            _by_public_name(node.target),
            args,
            kwargs,
        )
        made.meta[self.value_key] = self.example(node.value)
        return made

    def arguments(
        self,
        root: torch.nn.Module,
        result: fx.Graph,
        node: Node,
        values: dict[Node, Any],
        stack: tuple[Any, ...],
    ) -> Any:
        def convert(arg: Any) -> Any:
            if type(arg) is Node:
                return values[arg]
            return self.attribute(root, result, arg.name, self.subgraph(arg, values, stack))

        return map_nodes((node.args, node.kwargs or {}), convert)

    def subgraph(self, graph: Graph, values: dict[Node, Any], stack: tuple[Any, ...]) -> fx.GraphModule:
        return self.module(graph, stack)

    def attribute(self, root: torch.nn.Module, result: fx.Graph, name: str, value: Any) -> fx.Node:
        name = f"{name}_{next(self._numbers[root, name])}"
        setattr(root, name, value)
        return result.create_node("get_attr", name)

    def literals(self, root: torch.nn.Module, result: fx.Graph, arg: Any, as_it_is: bool = False) -> Any:
        """`arg` with each constant that fx cannot print as source replaced by an attribute of `root`.

        A real NumPy scalar becomes a Python number, unless it is wanted `as_it_is`, for its dtype.
        """
        if type(arg) in (tuple, list):
            return type(arg)([self.literals(root, result, part, as_it_is) for part in arg])
        if type(arg) is dict:
            return {key: self.literals(root, result, part, as_it_is) for key, part in arg.items()}
        if type(arg) in _LITERALS or isinstance(arg, fx.Node | slice | _torch.OperatorBase):
            return arg
        if type(arg).__module__ == "numpy" and not arg.shape and arg.dtype.kind in "iuf" and not as_it_is:
            return arg.item()
        return list(arg) if type(arg) is range else self.attribute(root, result, "constant", arg)

    def source_label(self, target: Any) -> Any:
        return target

    def stack_trace(self, location: Location | None) -> str:
        """The text for a node's `stack_trace` metadata. It is cached for each frame and chain of calls."""
        if location is None:
            return ""
        if location not in self._traces:
            key = location.code, location.offset
            if key not in self._traces:
                ours = location not in location.in_program()
                self._traces[key] = "" if ours else Location(*key, None).stack_trace()
            self._traces[location] = self.stack_trace(location.caller) + self._traces[key]
        return self._traces[location]

    def module_stack(self, location: Location | None) -> dict[str, tuple[str, Any]]:
        pending = []
        while location not in self._stacks:
            assert location is not None
            pending.append(location)
            location = location.caller
        stack = self._stacks[location]
        for place in reversed(pending):
            if place.owner is not None:
                source, cls = place.owner
                path = module_path(source) if source else cls.__name__
                key = identifier(f"L__self__{path}") if path else "L__self__"
                earlier, self._calls[path] = self._calls[path], self._calls[path] + 1
                stack = {**stack, f"{key}@{earlier}" if earlier else key: (path, self.class_label(cls))}
            self._stacks[place] = stack
        return stack

    def class_label(self, cls: type) -> Any:
        return cls
