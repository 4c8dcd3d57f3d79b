"""Running a capture whose guards have held."""

from __future__ import annotations

import functools
import heapq
import operator
import weakref
from collections.abc import Callable
from typing import Any

import attrs
import torch

from .. import _torch
from ..ir.capture_ir import CaptureIR
from ..ir.graph import Graph, Node
from .executor import Executable
from .mode_restoring import restored_on_error


class Runner:
    def __init__(self, ir: CaptureIR) -> None:
        self.ir = ir
        self.executable = Executable(_with_early_writes(ir) if ir.rebound else ir.graph, True)
        self.replay = ir.replay
        self._given_count = len(ir.given)
        self._let_go = [self._given_count + place for cell in ir.rebound for place in _each(cell.inputs)]

    def run_graph(self, values: list[Any], in_pieces: Executable | None = None) -> Any:
        """Run the graph on `values`, which are those of the capture's `given` and then of its `inputs`.

        Tensors that early writes may free are replaced in `values` by `Dropped`. `in_pieces` is a graph to
        run in place of the capture's, and makes no early writes.
        """
        inputs = values[self._given_count :]
        if in_pieces is None and _torch.is_profiling():
            in_pieces = self._labelled
        if self._let_go and in_pieces is None:
            inputs += [values[cell.container] for cell in self.ir.rebound]
            for place in self._let_go:
                values[place] = Dropped.of(inputs[place - self._given_count])
        if self.ir.switches_modes:
            with restored_on_error():
                return (in_pieces or self.executable).take(inputs)
        return (in_pieces or self.executable).take(inputs)

    @functools.cached_property
    def _labelled(self) -> Executable | None:
        graph = self.ir.graph
        return Executable(_with_labels(graph)) if any(node.labels for node in graph.nodes) else None

    def undo_early_writes(self, values: list[Any], until: int) -> Undone:
        """Undo the writes to outside dicts and lists that a run made before it failed at serial `until`."""
        undone = Undone()
        for cell in self.ir.rebound if self._let_go and type(values[self._let_go[0]]) is Dropped else ():
            made = [nodes for serial, nodes in cell.values if serial <= until]
            if made:
                container = values[cell.container]
                now = (
                    dict.get(container, cell.key)
                    if isinstance(container, dict)
                    else list.__getitem__(container, int(cell.key))
                )
                undone.values |= {node.serial: value for node, value in zip(_each(made[-1]), _each(now))}
                undone.redo.append(functools.partial(cell.store, container, cell.key, now))
                before = tuple(
                    values[self._given_count + place].revived(undone) for place in _each(cell.inputs)
                )
                cell.store(container, cell.key, before if type(cell.inputs) is tuple else before[0])
        return undone


def _with_labels(graph: Graph) -> Graph:
    """A copy of `graph` with added nodes that open and close a profiler range for each label of its nodes."""
    nodes, opened = list[Node](), list[tuple[object, Node]]()
    for node in [*graph.nodes, None]:
        labels = node.labels if node else ()
        while [label for label, _ in opened] != list(labels[: len(opened)]):
            entered = opened.pop()[1]
            nodes.append(Node(graph, "__exit__", (entered, None, None, None), None, [entered]))
        for label in labels[len(opened) :]:
            nodes.append(Node(graph, _entered_range, (label[1],)))
            opened.append((label, nodes[-1]))
        nodes += [node] if node else []
    return attrs.evolve(graph, nodes=nodes)


def _entered_range(name: str) -> Any:
    return torch.profiler.record_function(name).__enter__()


def _each(one_or_more: Any) -> tuple[Any, ...]:
    return one_or_more if type(one_or_more) is tuple else (one_or_more,)


@attrs.define
class Undone:
    values: dict[int, Any] = attrs.Factory(dict)  # What had been written, by the serial of its node.
    redo: list[Callable[[], None]] = attrs.Factory(list)
    stand_ins: set[int] = attrs.Factory(set)  # The ids of tensors with only the metadata of freed ones.


@attrs.frozen
class Dropped:
    tensor: weakref.ref[torch.Tensor]
    fields: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Dropped:
        return cls(
            weakref.ref(tensor),
            (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad),
        )

    def revived(self, undone: Undone) -> torch.Tensor:
        tensor = self.tensor()
        if tensor is None:
            shape, strides, dtype, device, requires_grad = self.fields
            tensor = torch.empty_strided(
                shape, strides, dtype=dtype, device=device, requires_grad=requires_grad
            )
            undone.stand_ins.add(id(tensor))
        return tensor


def _with_early_writes(ir: CaptureIR) -> Graph:
    """The capture's graph with added nodes that store tensors into outside containers as it runs.

    That frees the tensors that they replace early. Each container is one more input.
    """
    graph = ir.graph
    containers, writes, present = [Node(graph) for _ in ir.rebound], [], {*graph.nodes, *graph.inputs}
    for cell, container in zip(ir.rebound, containers):
        cell.values[:] = [
            (serial, nodes) for serial, nodes in cell.values if present.issuperset(_each(nodes))
        ]
        for serial, nodes in cell.values:
            writes.append(
                Node(
                    graph,
                    cell.store,
                    (container, cell.key, nodes),
                    None,
                    [container, *_each(nodes)],
                    serial=serial,
                )
            )
    writes.sort(key=operator.attrgetter("serial"))
    merged = list(heapq.merge(writes, graph.nodes, key=operator.attrgetter("serial")))
    return Graph(inputs=[*graph.inputs, *containers], nodes=merged, outputs=graph.outputs)
