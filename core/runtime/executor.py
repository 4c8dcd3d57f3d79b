"""The eager backend.

A graph is interpreted the first time, and compiled to straight-line Python if run again. A long one is
compiled in parts, a few in each run, so that no run costs much more than the others.
"""

from __future__ import annotations

import functools
import keyword
import traceback
from collections.abc import Callable
from typing import Any

from ..ir.graph import COND, WHILE_LOOP, Graph, Node, map_nodes
from .codegen import Writer
from .scalar_memo import remembering_calls

_RUNS_TO_COMPILE = 12
Step = tuple[Node, list[Node]]
_NODES, _NAMES = "__treetrace_nodes__", "__treetrace_names__"


class Executable:
    """A graph as a callable: it takes values for the graph's parameters, and runs the nodes eagerly.

    The result is a tuple, unless the graph has a `single_output`. `take` does the same with a list of inputs,
    which it empties, so that each value is freed after its last use.
    """

    interpreted_runs = 1  # Compiling costs more than one run saves.
    most_nodes = 250  # In one function.

    def __init__(self, graph: Graph, is_whole_call: bool = False) -> None:
        """Wrap `graph`. `is_whole_call` says that it is a capture's top-level graph.

        Only then is scalar arithmetic memoized: others may run under a transform or on other kinds of
        tensors.
        """
        self.graph, self._is_whole_call = graph, is_whole_call
        self.take: Callable[[list[Any]], Any] = self._interpret
        self._subgraphs: dict[Graph, Executable] = {}
        self._runs = 0
        self._parts: tuple[Callable[[dict[Node, Any]], None], ...] = ()

    def __call__(self, *inputs: Any) -> Any:
        return self.take(list(inputs))

    def _subgraph(self, graph: Graph) -> Executable:
        return self._subgraphs.get(graph) or self._subgraphs.setdefault(graph, Executable(graph))

    @functools.cached_property
    def _schedule(self) -> tuple[list[Step], list[Node]]:
        """The nodes in running order, each with the values to free after it, and the unused parameters."""
        used = {output for output in self.graph.outputs if type(output) is Node}
        steps = []
        for node in reversed(self.graph.live_nodes()):
            dying = [] if node in used else [node]
            for operand in node.inputs:
                if operand not in used:
                    used.add(operand)
                    dying.append(operand)
            steps.append((node, dying))
        return steps[::-1], [node for node in self.graph.parameters if node not in used]

    @functools.cached_property
    def _quicker_calls(self) -> dict[Node, Callable[..., Any]]:
        return remembering_calls(self.graph) if self._is_whole_call else {}

    def _interpret(self, inputs: list[Any]) -> Any:
        steps, unused = self._schedule
        if self._runs >= self.interpreted_runs:
            if len(steps) <= self.most_nodes:
                self.take = self._compile(steps, is_whole=True)
                return self.take(inputs)
            self._compile_more(steps)
        self._runs += 1
        values: dict[Any, Any] = dict(zip(self.graph.parameters, inputs))
        inputs.clear()
        for node in unused:
            del values[node]

        def fetch(arg: Any) -> Any:
            return values[arg] if type(arg) is Node else self._subgraph(arg)

        for part in (parts := self._parts):
            part(values)
        for node, dying in steps[len(parts) * self.most_nodes :]:
            if run := _taker(node):
                args = [list(arg) if type(arg) is tuple else arg for arg in map_nodes(node.args, fetch)]
                for operand in dying:
                    values.pop(operand, None)
                values[node] = run(*args)
            else:
                values[node] = run_node(node, fetch)
            for operand in dying:
                values.pop(operand, None)
        results = map_nodes(tuple(self.graph.outputs), fetch)
        return results[0] if self.graph.single_output else results

    def _compile_more(self, steps: list[Step]) -> None:
        parts, size = self._parts, self.most_nodes
        starts = range(len(parts) * size, len(steps), size)[: 1 + len(steps) // size // _RUNS_TO_COMPILE]
        if starts:
            self._parts = *parts, *[self._compile(steps[start : start + size], False) for start in starts]

    def _compile(self, steps: list[Step], is_whole: bool) -> Callable[..., Any]:
        """Generate a straight-line Python function that runs `steps`: the whole graph, or a part of it.

        A part takes its values from a dict, and leaves there those that later parts need.
        """
        writer, made = Writer(), {node: None for node, _ in steps}
        needed = dict.fromkeys(part for node in made for part in node.inputs if part not in made)
        given, dead = self.graph.parameters if is_whole else list(needed), {x for _, xs in steps for x in xs}
        names = {node: f"v{index}" for index, node in enumerate([*given, *made])}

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

        def drop(nodes: list[Node]) -> str:
            return f"; del {', '.join([names[node] for node in nodes])}" if nodes else ""

        if is_whole:
            writer.lines.append(f"{spell(given)} = inputs; inputs.clear(){drop(self._schedule[1])}")
        else:
            ending, staying = ([node for node in given if (node in dead) is ends] for ends in (True, False))
            writer.lines.append(
                f"{spell(ending)} = map(held.pop, {writer.literal(ending)}); "
                f"{spell(staying)} = map(held.get, {writer.literal(staying)})"
            )
        for node, dying in steps:
            if run := _taker(node):
                args = spell([list(arg) if type(arg) is tuple else arg for arg in node.args])
                before, after = [part for part in dying if part is not node], [node] * (node in dying)
                call = f"{names[node]} = {writer.literal(run)}(*inputs)"
                line = f"inputs = {args}{drop(before)}; {call}{drop(after)}"
            else:
                target = self._quicker_calls.get(node) or node.run or node.target
                parts = [spell(arg) for arg in node.args]
                callee = f"{parts.pop(0)}.{target}" if type(target) is str else writer.literal(target)
                parts += [
                    f"{key}={spell(arg)}"
                    if key.isidentifier() and not keyword.iskeyword(key)
                    else f"**{spell({key: arg})}"
                    for key, arg in (node.kwargs or {}).items()
                ]
                line = f"{names[node]} = {callee}({', '.join(parts)}){drop(dying)}"
            writer.lines.append(line)
        outputs, left = self.graph.outputs, [node for node in made if node not in dead]
        writer.lines.append(
            f"return {spell(outputs[0] if self.graph.single_output else tuple(outputs))}"
            if is_whole
            else f"held.update(zip({writer.literal(left)}, {spell(left)}))"
        )
        writer.namespace[_NODES] = [None, *[node for node, _ in steps]]
        writer.namespace[_NAMES] = names
        return writer.compile("graph", "inputs" if is_whole else "held")


def _taker(node: Node) -> Callable[..., Any] | None:
    """The plain Python function that runs a `cond` or `while_loop` node, or None for any other node.

    That function empties the lists of operands that it gets, so that they can be freed early.
    """
    if node.run is not None:
        return None
    return _branch if node.target is COND else _loop if node.target is WHILE_LOOP else None


def _branch(pred: Any, true: Executable, false: Executable, operands: list[Any]) -> Any:
    return (true if pred else false).take(operands)


def _loop(test: Executable, body: Executable, carries: list[Any], captured: list[Any]) -> Any:
    while test.take(carries + captured):
        carries += captured
        carries += body.take(carries)
    results = tuple(carries)
    carries.clear()
    captured.clear()
    return results


def run_node(node: Node, fetch: Callable[[Any], Any]) -> Any:
    args = [fetch(arg) if type(arg) is Node else map_nodes(arg, fetch) for arg in node.args]
    target = node.run or (getattr(args.pop(0), node.target) if type(node.target) is str else node.function)
    return target(*args, **map_nodes(node.kwargs, fetch)) if node.kwargs else target(*args)


def failed_node(error: BaseException, graph: Graph) -> Node | None:
    """The innermost node of `graph` or its subgraphs that was running when `error` was raised, or None."""
    found = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        node = None
        if frame.f_code is Executable._interpret.__code__:
            node = frame.f_locals.get("node")
        elif 0 <= line - 2 < len(frame.f_globals.get(_NODES, ())):
            node = frame.f_globals[_NODES][line - 2]
        owner = node and node.graph
        while owner is not None and owner is not graph:
            owner = owner.parent
        found = found if owner is None else node
    return found


def live_values(error: BaseException) -> dict[Node, Any]:
    """The results of nodes that a failed run still held, recovered from the traceback of `error`."""
    values: dict[Node, Any] = {}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        held = frame.f_locals
        if frame.f_code is Executable._interpret.__code__:
            values |= held.get("values", {})
        values |= {node: held[name] for node, name in frame.f_globals.get(_NAMES, {}).items() if name in held}
    for graph in reversed(dict.fromkeys(node.graph for node in values)):  # The innermost first.
        values |= {outer: values[inner] for outer, inner in graph.captured.items() if inner in values}
    return {node: value for node, value in values.items() if node.target is not None}
