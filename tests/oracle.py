"""Runs a scenario in plain Python and traced, and compares the two.

A scenario is a function of one argument, `wrap`. It builds its own state, calls `wrap(fn)` as a user
would call `trace(fn)`, and returns everything worth comparing.
"""

import collections
import dataclasses
import enum
import math
import random
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import pytest
import torch
import treetrace

TORCH = tuple(map(int, torch.__version__.split(".")[:2]))


def skip_on_old_torch(reason: str) -> None:
    """For what torch itself lacks, or gets wrong, in the oldest releases that we support."""
    if TORCH < (2, 13):
        pytest.skip(f"Before torch 2.13, {reason}.")


Scenario = Callable[[Callable[..., Any]], Any]


class Stop(BaseException):
    """Carries a refusal, or a failed check, past the scenario's own `except Exception`."""


def difference(want: Any, got: Any, at: str = "result", seen: set | None = None) -> str | None:
    """Where `got` first differs from `want`, or None. Classes compare by name."""
    seen = set() if seen is None else seen
    if type(want).__name__ != type(got).__name__:
        return f"{at}: {type(got).__name__} instead of {type(want).__name__}"
    if isinstance(want, torch.Tensor | numpy.ndarray):
        if getattr(want, "requires_grad", None) != getattr(got, "requires_grad", None):
            return f"{at}: requires_grad differs"
        inexact = any(kind in str(want.dtype) for kind in ("float", "complex"))
        rtol, atol = (1e-4, 1e-5) if inexact else (0, 0)
        try:
            torch.testing.assert_close(got, want, equal_nan=True, rtol=rtol, atol=atol)
        except AssertionError as error:
            return f"{at}: {' '.join(str(error).split())[:120]}"
        return None
    if isinstance(want, float):
        both_nan = math.isnan(want) and math.isnan(got)
        same_sign = math.copysign(1, want) == math.copysign(1, got)
        close = both_nan or (same_sign and math.isclose(want, got, rel_tol=1e-5))
        return None if close else f"{at}: {got!r} instead of {want!r}"
    if isinstance(want, type | types.FunctionType | types.MethodType | enum.Enum):
        name = "name" if isinstance(want, enum.Enum) else "__name__"
        return difference(getattr(want, name), getattr(got, name), at, seen)
    if (id(want), id(got)) in seen:
        return None
    want_parts, got_parts = _parts(want), _parts(got)
    if want_parts is None:
        return None if want == got else f"{at}: {got!r:.60} instead of {want!r:.60}"
    seen.add((id(want), id(got)))
    want_keys, got_keys = (repr([key for key, _ in parts]) for parts in (want_parts, got_parts))
    if want_keys != got_keys:
        return f"{at}: parts {got_keys:.70} instead of {want_keys:.70}"
    for (key, a), (_, b) in zip(want_parts, got_parts):
        if found := difference(a, b, f"{at}[{key!r}]", seen):
            return found
    return None


def _parts(value: Any) -> list | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | collections.deque):
        return list(enumerate(value))
    if isinstance(value, BaseException):
        return list(enumerate(value.args))
    if isinstance(value, torch.nn.Module):
        return list(value.state_dict().items())
    if dataclasses.is_dataclass(value):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    if hasattr(value, "__dict__") and not isinstance(value, types.ModuleType | str | int | set):
        return sorted(vars(value).items())
    return None


def seeded(scenario: Scenario, wrap: Callable[..., Any]) -> Any:
    torch.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)
    return scenario(wrap)


def _tensors(result: Any) -> list[torch.Tensor]:
    """A copy of the plain tensors at the top of a result, as they are at this moment."""
    with torch.no_grad():
        parts = [part for _, part in _parts(result) or []]
        return [t.clone() for t in (result, *parts) if type(t) is torch.Tensor]


def _recorded(results: list, fn: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = fn(*args, **kwargs)
        results.append(_tensors(result))
        return result

    return call


def _watched(fn: Any, options: dict[str, Any]) -> Callable[..., Any]:
    """`trace(fn)`, stopping on a refusal or when fn's own bytecode runs natively."""
    traced = treetrace.trace(fn, **options)
    body = fn.forward if isinstance(fn, torch.nn.Module) else getattr(fn, "func", fn)
    code = getattr(body, "__code__", None)

    def call(*args: Any, **kwargs: Any) -> Any:
        ran_natively = []

        def profile(frame: types.FrameType, event: str, _: Any) -> None:
            if event == "call" and frame.f_code is code:
                ran_natively.append(True)

        previous = sys.getprofile()
        sys.setprofile(profile)
        try:
            return traced(*args, **kwargs)
        except treetrace.Unsupported as refusal:
            raise Stop(refusal) from None
        finally:
            sys.setprofile(previous)
            if ran_natively:
                raise Stop(AssertionError("The function was run natively, not captured."))

    return call


def is_refusal(error: BaseException) -> bool:
    """A crash of ours is no fair answer."""
    return isinstance(error, treetrace.Unsupported) and not isinstance(error, treetrace.InternalError)


def assert_same(want: Any, got: Any) -> None:
    found = difference(want, got)
    assert found is None, found


def check(scenario: Scenario, *, refusable: bool = False, **options: Any) -> None:
    """Fail unless the scenario gives the same traced as plain. `options` go to `trace`."""
    plain_calls, traced_calls = [], []
    want = seeded(scenario, lambda fn: _recorded(plain_calls, fn))
    try:
        got = seeded(scenario, lambda fn: _recorded(traced_calls, _watched(fn, options)))
    except Stop as stop:
        # A late refusal does not excuse an earlier wrong answer.
        assert_same(plain_calls[: len(traced_calls)], traced_calls)
        if not (refusable and is_refusal(stop.args[0])):
            raise stop.args[0] from None
    else:
        assert_same(want, got)
