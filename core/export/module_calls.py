"""`preserve_module_call_signature`: marking what goes into a submodule's `forward`, and what comes out."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ModuleCallSignature

from ...variables import ConstDictVariable, TupleVariable, Variable
from ..bytecode import frames
from ..errors import Unsupported, UnsupportedValue
from ..heap import reads
from ..hookspecs import hookimpl
from ..ir.graph import Graph, Node, map_nodes
from ..recording import emit
from ..registry import PluginSet
from ..standalone import flattened, graph_value, rebuilt
from ..tracer import Tracer


def mark(path: str, in_spec: Any, leaves: list[Any], out_spec: Any, results: list[Any]) -> None:
    """The target of a marker node, which only lists the inputs and outputs of one submodule call."""


class _Marker:
    def __init__(self, paths: dict[int, str], forwards: set[Any]) -> None:
        self.paths, self.forwards = paths, forwards

    @hookimpl
    def treetrace_model(self, target: object) -> Any:
        is_marked = type(target) is types.FunctionType and target in self.forwards
        return functools.partial(self._forward, target) if is_marked else None

    def _forward(self, forward: Any, t: Tracer, module: Any, /, *args: Variable, **kwargs: Variable) -> Any:
        function: Any = reads.read_fixed(t, forward)
        path = self.paths.get(id(module.real)) if module.cls.forward is forward else None
        if path is None:
            return frames.inline(t, function, [module, *args], kwargs)
        if t.recording.in_subgraph:
            raise Unsupported(f"`{path}` is called in a branch or a loop, so its signature cannot be kept.")
        given = TupleVariable(tuple, (TupleVariable(tuple, args), ConstDictVariable(dict, dict(kwargs))))
        before, result = _described(t, path, given), frames.inline(t, function, [module, *args], kwargs)
        emit(t, mark, path, *before, *_described(t, path, result))
        return result


def _described(t: Tracer, path: str, tree: Variable) -> tuple[Any, list[Any]]:
    leaves, structure = flattened(t, tree)
    try:
        return rebuilt(t, structure), [graph_value(t, leaf) for leaf in leaves]
    except UnsupportedValue:
        reason = f"`{path}` takes or gives something other than a pytree of tensors and constants."
        raise UnsupportedValue(reason, "Leave it out of `preserve_module_call_signature`.") from None


def marking(root: torch.nn.Module, paths: Sequence[str], plugins: PluginSet) -> PluginSet:
    """`plugins` plus a plugin that adds a `mark` node for each call of the submodules at `paths`."""
    if not paths:
        return plugins
    known = dict(root.named_modules(remove_duplicate=False))
    for path in paths:
        if not path or path not in known:
            raise ValueError(f"`preserve_module_call_signature` names {path!r}, which is no submodule.")
    marker = _Marker({id(known[path]): path for path in paths}, {type(known[path]).forward for path in paths})
    return PluginSet([*plugins.built_in, ("module calls", marker)], plugins.outside_plugins)


def signatures(
    graph: Graph, values: dict[Node, Any], argument: Callable[[Any], Any]
) -> dict[str, ModuleCallSignature]:
    """The signatures of the preserved module calls, by path. A second call of one module is `path@1`."""
    found, counts = {}, collections.Counter[str]()
    for node in graph.nodes:
        if node.target is mark:
            path, in_spec, leaves, out_spec, results = map_nodes(node.args, values.__getitem__)
            name = f"{path}@{counts[path]}" if counts[path] else path
            counts[path] += 1
            inputs, outputs = (list(map(argument, side)) for side in (leaves, results))
            found[name] = ModuleCallSignature(inputs, outputs, in_spec, out_spec)
    return found
