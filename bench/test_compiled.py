"""Times what a user of Inductor waits for, with `treetrace.compile` and with `torch.compile`."""

import copy
import functools
import os
import shutil
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
import torch._inductor.config
import treetrace

from . import workloads
from .forking import forked
from .reporting import both_sides, by_reported_time, report
from .workloads import MODELS, Workload

COMPILERS = {"treetrace": functools.partial(treetrace.compile, background=False), "pytorch": torch.compile}

pytestmark = by_reported_time
torch.set_num_threads(1)
torch._inductor.config.compile_threads = 1


def seconds_with_children() -> float:
    return sum(os.times()[:4])


def step(run, work: Workload, trains: bool) -> list[torch.Tensor | None]:
    with torch.set_grad_enabled(trains):
        result = run(**work.inputs)[0]
    if not trains:
        return [result]
    work.fn.zero_grad()
    result.square().mean().backward()
    return [result, *[weight.grad for weight in work.fn.parameters()]]


def warm_up(side: str, cache: Path | str) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    small = workloads.unrelated_module()
    COMPILERS[side](small.fn)(**small.inputs).sum().backward()


def first_call(side: str, work: Workload, trains: bool, cache: str) -> float:
    warm_up(side, cache)
    compiled, began = COMPILERS[side](work.fn, fullgraph=True), seconds_with_children()
    results = step(compiled, work, trains)
    first = seconds_with_children() - began
    for got, want in zip(results, step(work.fn, work, trains), strict=True):
        # By the norm, since rounding flips a few ReLUs, and so changes single gradients by much.
        # torch.compile gives zeros to a weight that plain Python gives no gradient.
        assert want is None or (got - want).norm() <= 2e-2 * want.norm() + 1e-5
    return first


def in_turns(jobs: dict[str, Callable[[], object]]) -> dict[str, float]:
    """They take turns, since they differ by less than a machine's speed drifts.

    The median, since the fastest call is that of whichever side met a quiet moment.
    """
    timers = {name: timeit.Timer(job, timer=time.process_time) for name, job in jobs.items()}
    turns = [{name: min(timer.repeat(2, 1)) for name, timer in timers.items()} for _ in range(60)]
    return {name: statistics.median(turn[name] for turn in turns) for name in jobs}


def later_calls(work: Workload, trains: bool, caches: dict[str, str]) -> dict[str, float]:
    jobs = {}
    for side, cache in caches.items():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        jobs[side] = functools.partial(step, COMPILERS[side](work.fn, fullgraph=True), work, trains)
        jobs[side]()
    return in_turns(jobs)


@pytest.fixture(scope="module")
def figures(tmp_path_factory):
    """Each side's cache starts with Inductor's probes of the machine, and nothing of the model."""
    probes = tmp_path_factory.mktemp("probes")
    forked(lambda: warm_up("pytorch", probes))

    @functools.cache
    def measure(name: str, trains: bool) -> dict[str, dict[str, float]]:
        work = workloads.model(name) if name in MODELS else workloads.gpt2_small()
        with tempfile.TemporaryDirectory() as folder:
            caches = {side: shutil.copytree(probes, f"{folder}/{side}") for side in COMPILERS}
            jobs = {side: functools.partial(first_call, side, work, trains, caches[side]) for side in caches}
            cold, restart = ({side: forked(jobs[side], seconds=1800) for side in jobs} for _ in range(2))
            later = forked(lambda: later_calls(work, trains, caches), seconds=1800)
        return {"cold": cold, "restart": restart, "step": later}

    return measure


@both_sides
@pytest.mark.parametrize("figure", ["cold", "restart", "step"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("work", ["inference", "training"])
def test_model(benchmark, figures, work, name, figure, side):
    report(benchmark, f"{work} {figure}", name, side, [figures(name, work == "training")[figure][side]])


@both_sides
@pytest.mark.parametrize("figure", ["cold", "restart", "step"])
def test_full_width(benchmark, figures, figure, side):
    report(benchmark, "wide", figure, side, [figures("gpt2-small", False)[figure][side]])


def whole_step(way: str, name: str) -> Callable[[], torch.Tensor]:
    """A step with AdamW. `way` is a compiler for the whole function, or "plain" for the model alone."""
    work = copy.deepcopy(workloads.model(name))
    optimizer = torch.optim.AdamW(work.fn.parameters(), lr=1e-4)

    def train(model) -> torch.Tensor:
        loss = model(**work.inputs)[0].square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(work.fn.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    if way == "plain":
        job = functools.partial(train, torch.compile(work.fn))
    else:
        job = functools.partial(COMPILERS[way](train), work.fn)
    for _ in range(3):
        expected = work.fn(**work.inputs)[0].square().mean().detach()
        torch.testing.assert_close(job(), expected, rtol=1e-3, atol=0)
    return job


@functools.cache
def whole_steps(name: str) -> dict[str, float]:
    ways = *COMPILERS, "plain"
    return forked(lambda: in_turns({way: whole_step(way, name) for way in ways}), seconds=3600)


@both_sides
@pytest.mark.parametrize("peer", ["compiled", "plain"])
@pytest.mark.parametrize("name", ["bert-12", "llama-32"])
def test_whole_step(benchmark, name, peer, side):
    way = "plain" if (side, peer) == ("pytorch", "plain") else side
    report(benchmark, f"update {peer}", name, side, [whole_steps(name)[way]])
