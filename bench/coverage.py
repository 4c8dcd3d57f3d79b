"""Runs a suite traced and in plain Python, each scenario in a forked process, and counts what agrees.

A scenario passes by giving the same result, or, if it is named refusable_*, by being refused.
The exit status is 1 if any is wrong or crashes, or if fewer pass than --min asks.
"""

import argparse
import collections
import gc
import sys
from typing import Any

import oracle
import torch
import treetrace

from .forking import ChildFailed, forked
from .suites import SUITES

SAME = "same"  # Captured whole, and indistinguishable from plain Python.
REFUSED = "refused"
WRONG = "WRONG"  # A different result, or the function was run instead of captured.
CRASH = "CRASH"  # Any other error, a dead process or a time-out.
INVALID = "invalid"  # Fails or varies in plain Python, so it is not counted.


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:200]


def verdict(scenario: oracle.Scenario, cold: bool) -> tuple[str, str]:
    """With `cold` the traced run comes first, and meets a library's empty caches as a user's does.

    Otherwise the plain run comes first, so that state which the tracer leaks cannot reach it.
    """
    plain_calls: list[Any] = []
    traced_calls: list[Any] = []

    def plain() -> Any:
        return oracle.seeded(scenario, lambda fn: oracle._recorded(plain_calls, fn))

    def traced() -> Any:
        try:
            return oracle.seeded(scenario, lambda fn: oracle._recorded(traced_calls, oracle._watched(fn, {})))
        except oracle.Stop as stop:
            return stop

    try:
        got, want = (traced(), plain()) if cold else (plain(), traced())[::-1]
    except BaseException as error:
        return CRASH, summary(error)
    if not isinstance(got, oracle.Stop):
        found = oracle.difference(want, got)
        return (WRONG, found) if found else (SAME, "")
    # A late refusal does not excuse an earlier wrong answer.
    if found := oracle.difference(plain_calls[: len(traced_calls)], traced_calls, "calls"):
        return WRONG, found
    (error,) = got.args
    if isinstance(error, treetrace.Unsupported):
        return REFUSED, f"{type(error).__name__}: {error.reason}"[:200]
    return WRONG, summary(error)


def repeats_in_plain_python(scenario: oracle.Scenario) -> bool:
    return oracle.difference(*(oracle.seeded(scenario, lambda fn: fn) for _ in range(2))) is None


def judged(scenario: oracle.Scenario, cold: bool, seconds: float) -> tuple[str, str]:
    """A failure counts only if plain Python, in a process of its own, runs the scenario well."""
    try:
        found, why = forked(lambda: verdict(scenario, cold), seconds=seconds, quiet=True)
    except ChildFailed as failure:
        found, why = CRASH, str(failure).splitlines()[-1]
    try:
        valid = found == SAME or forked(
            lambda: repeats_in_plain_python(scenario), seconds=seconds / 8, quiet=True
        )
    except ChildFailed:
        valid = False
    return (found, why) if valid else (INVALID, "")


def part(text: str) -> slice:
    first, step = map(int, text.split("/"))
    if not 1 <= first <= step:
        raise ValueError(text)
    return slice(first - 1, None, step)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.coverage", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("-k", default="", help="only the names that contain this")
    parser.add_argument("--part", type=part, default="1/1", metavar="I/N", help="every Nth, from the Ith")
    parser.add_argument("--min", type=float, default=0, help="the percentage that must pass")
    parser.add_argument("--seconds", type=float, default=300, help="the limit for one scenario")
    args = parser.parse_args()

    torch.set_num_threads(1)
    chosen = [(name, scenario) for name, scenario in SUITES[args.suite]() if args.k in name][args.part]
    treetrace.trace(lambda x: x.sin() + 1)(torch.ones(2))  # Pays for the lazy imports once, not in each fork.
    gc.freeze()

    tally: collections.Counter[str] = collections.Counter()
    passed = 0
    for name, scenario in chosen:
        found, why = judged(scenario, args.suite in ("transformers", "libraries"), args.seconds)
        tally[found] += 1
        if found == SAME or (found == REFUSED and ":refusable_" in name):
            passed += 1
        elif found != INVALID:
            print(f"{found:8} {name}  {why}", flush=True)
    gc.unfreeze()
    counted = len(chosen) - tally[INVALID]
    share = 100 * passed / max(counted, 1)
    print(
        f"{args.suite}: {passed}/{counted} pass ({share:.1f}%); {tally[SAME]} same, "
        f"{tally[REFUSED]} refused, {tally[WRONG]} wrong, {tally[CRASH]} crashed; "
        f"{tally[INVALID]} more fail or vary in plain Python"
    )
    return int(not counted or share < args.min or bool(tally[WRONG] + tally[CRASH]))


if __name__ == "__main__":
    sys.exit(main())
