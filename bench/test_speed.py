"""Times each case for treetrace and for PyTorch. `python -m bench.run` pairs the two into a table.

This process never traces anything. Each side of a case is timed in a fork of it.
"""

import functools
import gc
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import oracle
import pytest
import torch
import torch._dynamo  # Imported once here, rather than by each fork.
import treetrace

from . import workloads
from .forking import forked
from .reporting import both_sides, by_reported_time, report
from .workloads import MODELS, Workload

ROUNDS = {"treetrace": 2, "pytorch": 1}
PROGRAMS = {
    "python_only": (1000,),
    "nested_conds": (4,),
    "tree_map": (1000, 10000),
    "value_branches": (2, 20),
    "layers": (20, 200),
    "loop": (200, 2000),
}

Start = Callable[[str, Workload], Callable[[], Any]]


pytestmark = by_reported_time
torch.set_num_threads(1)


def tracing(**options: Any) -> Start:
    def start(side: str, work: Workload) -> Callable[[], Any]:
        if side == "treetrace":
            traced = treetrace.trace(work.fn, **options)
        else:
            traced = torch.compile(work.for_pytorch or work.fn, fullgraph=True, **options)
        return lambda: traced(**work.inputs)

    return start


def exporting(side: str, work: Workload) -> Callable[[], Any]:
    export = treetrace.export if side == "treetrace" else torch.export.export
    return lambda: export(work.fn, (), work.inputs)


def stubbed(graph: torch.fx.GraphModule, _: Any) -> Callable[..., Any]:
    """A backend that runs the graph once, and from then on only hands back that result."""
    kept = []

    def run(*inputs: Any) -> Any:
        if not kept:
            kept.append(graph(*inputs))
        return kept[0]

    return run


def check(work: Workload, result: Any) -> None:
    if isinstance(result, torch.export.ExportedProgram):
        result = result.module()(**work.inputs)
    oracle.assert_same((work.plain or work.fn)(**work.inputs), result)


def first_calls(side: str, start: Start, work: Workload) -> list[float]:
    """Each round starts from a process that has paid for its imports but has never seen `work`."""

    def one_round(checked: bool) -> float:
        job = start(side, work)
        gc.collect()
        began = time.process_time()
        result = job()
        spent = time.process_time() - began
        if checked:
            check(work, result)
        return spent

    def all_rounds() -> list[float]:
        start(side, workloads.unrelated_module())()
        return [forked(lambda i=i: one_round(checked=i == 0)) for i in range(ROUNDS[side])]

    return forked(all_rounds)


@functools.cache
def later_calls(start: Start, name: str) -> dict[str, list[float]]:
    """The sides take turns, since a shared machine's speed drifts by as much as they differ."""

    def batches(side: str) -> Callable[[], float]:
        work = workloads.model(name) if name in MODELS else getattr(workloads, name)()
        job = start(side, work)
        check(work, [job() for _ in range(40)][-1])
        timer, number = timeit.Timer(job, timer=time.process_time), 1
        while timer.timeit(number) < 0.02:
            number *= 2
        return lambda: timer.timeit(number) / number

    def all_rounds() -> dict[str, list[float]]:
        sides = {side: batches(side) for side in ROUNDS}
        turns = [{side: batch() for side, batch in sides.items()} for _ in range(40)]
        return {side: [statistics.median(turn[side] for turn in turns)] for side in sides}

    return forked(all_rounds)


def stubbing(side: str, work: Workload) -> Callable[[], Any]:
    return tracing(backend=stubbed, dynamic=False)(side, work)


def traced_or_plain(side: str, work: Workload) -> Callable[[], Any]:
    fn = treetrace.trace(work.fn) if side == "treetrace" else work.fn
    return lambda: fn(**work.inputs)


@both_sides
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", ["capture", "dynamic", "export"])
def test_model(benchmark, kind, name, side):
    start = exporting if kind == "export" else tracing(backend="eager", dynamic=kind == "dynamic")
    report(benchmark, kind, name, side, first_calls(side, start, workloads.model(name)))


@both_sides
@pytest.mark.parametrize("name", [*MODELS, "add"])
def test_cached(benchmark, name, side):
    report(benchmark, "cached", "x + y" if name == "add" else name, side, later_calls(stubbing, name)[side])


@both_sides
@pytest.mark.parametrize("name", MODELS)
def test_whole(benchmark, name, side):
    report(benchmark, "whole", name, side, later_calls(traced_or_plain, name)[side])


@both_sides
@pytest.mark.parametrize("name, size", [(name, size) for name, sizes in PROGRAMS.items() for size in sizes])
def test_program(benchmark, name, size, side):
    work = getattr(workloads, name)(size)
    if name == "python_only" and side == "treetrace":
        count = forked(lambda: treetrace.capture(work.fn, (), work.inputs).stats.instructions)
        benchmark.extra_info["instructions"] = count
    rounds = first_calls(side, tracing(backend="eager", dynamic=False), work)
    report(benchmark, "program", f"{name}({size})", side, rounds)


def compiling(side: str, work: Workload) -> Callable[[], Any]:
    compiled = (treetrace.compile if side == "treetrace" else torch.compile)(work.fn, backend="eager")
    return lambda: compiled(**work.inputs)


@both_sides
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
@pytest.mark.parametrize("call", ["first call", "later call"])
def test_breaks(benchmark, call, side):
    if call == "first call":
        rounds = first_calls(side, compiling, workloads.ten_breaks())
    else:
        rounds = later_calls(compiling, "ten_breaks")[side]
    report(benchmark, "breaks", call, side, rounds)
