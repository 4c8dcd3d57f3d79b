"""The eager backend.

A graph is interpreted the first time, and compiled to straight-line Python if run again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..state.codegen import Writer
from .graph import Graph, Node, map_nodes

_NODES = "__treetrace_nodes__"


class Executable:
    """Calling it runs the graph on its parameters, and gives a tuple."""

    interpreted_runs = 1  # Compiling costs more than one run saves.

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.run: Callable[..., Any] = self._first_run
        self._subgraphs: dict[Graph, Executable] = {}
        self._runs = 0

    def __call__(self, *inputs: Any) -> Any:
        return self.run(*inputs)

    def _subgraph(self, graph: Graph) -> Executable:
        return self._subgraphs.get(graph) or self._subgraphs.setdefault(graph, Executable(graph))

    def _schedule(self) -> list[tuple[Node, list[Node]]]:
        """Each node, with the values to drop after it, so that memory is freed as plain Python would
        free it.
        """
        used = {output for output in self.graph.outputs if type(output) is Node}
        steps = []
        for node in reversed(self.graph.live_nodes()):
            dying = [] if node in used else [node]
            for operand in node.inputs:
                if operand not in used:
                    used.add(operand)
                    dying.append(operand)
            steps.append((node, dying))
        return steps[::-1]

    def _first_run(self, *inputs: Any) -> Any:
        if self._runs >= self.interpreted_runs:
            self.run = self._compile()
            return self.run(*inputs)
        self._runs += 1
        values: dict[Any, Any] = dict(zip(self.graph.parameters, inputs))

        def fetch(arg: Any) -> Any:
            return values[arg] if type(arg) is Node else self._subgraph(arg)

        for node, dying in self._schedule():
            values[node] = run_node(node, fetch)
            for operand in dying:
                del values[operand]
        results = map_nodes(tuple(self.graph.outputs), fetch)
        return results[0] if self.graph.single_output else results

    def _compile(self) -> Callable[..., Any]:
        writer, steps = Writer(), self._schedule()
        names = {node: f"v{index}" for index, node in enumerate([*self.graph.parameters, *self.graph.nodes])}

        def spell(arg: Any) -> str:
            kind = type(arg)
            if kind is Node:
                return names[arg]
            if kind is tuple or kind is list:
                parts = "".join([spell(part) + "," for part in arg])
                return f"({parts})" if kind is tuple else f"[{parts}]"
            if kind is dict:
                return (
                    "{" + "".join([f"{writer.equal(key)}: {spell(part)}," for key, part in arg.items()]) + "}"
                )
            if kind is slice and any(type(part) is Node for part in (arg.start, arg.stop, arg.step)):
                return f"slice{spell((arg.start, arg.stop, arg.step))}"
            return writer.equal(self._subgraph(arg) if kind is Graph else arg)

        for node, dying in steps:
            target, parts = node.run or node.target, [spell(arg) for arg in node.args]
            callee = f"{parts.pop(0)}.{target}" if type(target) is str else writer.literal(target)
            parts += [
                f"{key}={spell(arg)}" if key.isidentifier() else f"**{spell({key: arg})}"
                for key, arg in (node.kwargs or {}).items()
            ]
            drop = f"; del {', '.join([names[operand] for operand in dying])}" if dying else ""
            writer.lines.append(f"{names[node]} = {callee}({', '.join(parts)}){drop}")
        outputs = self.graph.outputs
        writer.lines.append(f"return {spell(outputs[0] if self.graph.single_output else tuple(outputs))}")
        writer.namespace[_NODES] = [node for node, _ in steps]
        return writer.compile("graph", ", ".join([names[node] for node in self.graph.parameters]))


def run_node(node: Node, fetch: Callable[[Any], Any]) -> Any:
    args = [fetch(arg) if type(arg) is Node else map_nodes(arg, fetch) for arg in node.args]
    target = node.run or node.target
    if type(target) is str:
        target = getattr(args.pop(0), target)
    return target(*args, **map_nodes(node.kwargs, fetch)) if node.kwargs else target(*args)


def failed_node(error: BaseException, graph: Graph) -> Node | None:
    """The innermost node of `graph` that `error` came through."""
    found, traceback = None, error.__traceback__
    while traceback is not None:
        frame, node = traceback.tb_frame, None
        if frame.f_code is run_node.__code__:
            node = frame.f_locals.get("node")
        elif _NODES in frame.f_globals and traceback.tb_lineno - 2 < len(frame.f_globals[_NODES]):
            node = frame.f_globals[_NODES][traceback.tb_lineno - 2]
        owner = node and node.graph
        while owner is not None and owner is not graph:
            owner = owner.parent
        found = found if owner is None else node
        traceback = traceback.tb_next
    return found
