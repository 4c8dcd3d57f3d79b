"""Hands the seconds that a forked process has measured to pytest-benchmark, through a clock of our own."""

from typing import Any

import pytest


class ReportedTime:
    """A clock that moves only by what a forked process has measured."""

    now = 0.0

    def read(self) -> float:
        return self.now

    def record(self, benchmark: Any, rounds: list[float]) -> None:
        left = iter(rounds)

        def advance() -> None:
            self.now += next(left)

        benchmark.pedantic(advance, rounds=len(rounds))


clock = ReportedTime()
by_reported_time = pytest.mark.benchmark(timer=clock.read)
both_sides = pytest.mark.parametrize("side", ["treetrace", "pytorch"])


def report(benchmark: Any, kind: str, name: str, side: str, rounds: list[float]) -> None:
    benchmark.group = f"{kind} {name}"
    benchmark.extra_info.update(kind=kind, name=name, side=side)
    clock.record(benchmark, rounds)
